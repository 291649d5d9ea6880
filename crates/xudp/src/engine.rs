//! What stands behind a socket and its clones: the twin, and the fast path if there is one.
//!
//! Each receive wraps the caller's buffers in a *sink* and ends in `datapath::rx::receive`. Each send
//! ends in `datapath::tx::send`. In between, `wait` only repeats those while the call may block.
//! `recv_from` and `send_to` first try those routines' shortcuts alone.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock};

#[cfg(xdp)]
use crate::control::FastPath;
#[cfg(xdp)]
use crate::datapath::{FrameSink, Outgoing, rx, stops, tx};
use crate::process::{lock, would_block};
use crate::twin::Twin;
#[cfg(not(xdp))]
use crate::twin::sink::Sink as FrameSink;
use crate::twin::sink::{ManyBuffers, ManyOwned, OneBuffer};
use crate::types::envelope::{Envelope, Target};
use crate::types::interface::QueuePlace;
use crate::types::ipv4_peer::Ipv4Peer;
use crate::types::membership::MembershipChange;
use crate::types::message::Failures;
use crate::types::scope::Scope;
use crate::types::settings::Settings;
use crate::types::stats::SharedStats;
#[cfg(xdp)]
use crate::wait::{self, Waiter};
use crate::{
    BatchError, Counter, Datagram, Flags, Message, Mode, Path, Reason, RecvMeta, SendError, Stats,
};

pub(crate) struct Engine {
    // Declared first so that it is dropped first: the port must stay ours while XDP serves it.
    #[cfg(xdp)]
    fast: Option<FastPath>,
    pub twin: Arc<Twin>,
    /// That of the calls on the socket itself, and not on a handle.
    pub scope: Scope,
    /// Keeps an option's way to the twin and then to the fast path in one piece.
    configuring: Mutex<()>,
    /// The newest counters that a stats handle has seen, and in the end the final ones. It has no
    /// lock, which a forked child could inherit as locked.
    pub last_stats: OnceLock<Arc<SharedStats>>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(last) = self.last_stats.get() {
            last.raise_to(&self.stats());
        }
    }
}

/// Returns from the method with the fast path's answer, if there is a fast path.
macro_rules! prefer_fast {
    ($engine:ident, |$fast:ident| $answer:expr) => {
        #[cfg(xdp)]
        if let Some($fast) = $engine.fast() {
            return $answer;
        }
    };
}

#[cfg_attr(
    not(xdp),
    expect(unused_variables, reason = "only the fast path has scopes")
)]
impl Engine {
    pub fn new(twin: Twin, settings: &Settings) -> io::Result<Self> {
        let twin = Arc::new(twin);
        #[cfg(xdp)]
        let fast = (settings.mode != Mode::Kernel).then(|| FastPath::open(&twin, settings));
        #[cfg(not(xdp))]
        let fast = (settings.mode != Mode::Kernel).then(|| Err::<(), _>(Reason::not_built()));
        if let Some(Err(reason)) = &fast {
            if settings.mode.insists() {
                return Err(reason.clone().into());
            }
            twin.fallback.for_good.get_or_init(|| reason.clone());
        }
        Ok(Self {
            #[cfg(xdp)]
            fast: fast.and_then(Result::ok),
            twin,
            scope: Scope::whole_socket(),
            configuring: Mutex::new(()),
            last_stats: OnceLock::new(),
        })
    }

    /// The fast path, unless this process only inherited it.
    #[cfg(xdp)]
    #[inline(always)]
    pub fn fast(&self) -> Option<&FastPath> {
        self.fast.as_ref().filter(|fast| !fast.is_inherited())
    }

    /// For a receive, a wait for one or an option that `fast` has left to the twin.
    pub fn claim_if_inherited(&self) {
        #[cfg(xdp)]
        if let Some(fast) = self.fast.as_ref().filter(|fast| fast.is_inherited()) {
            fast.claim_from_parent();
        }
    }

    pub fn path(&self) -> Path {
        #[cfg(xdp)]
        if let Some(fast) = &self.fast {
            return fast.path();
        }
        let obstacle = self.twin.fallback.for_good.get().cloned();
        Path::kernel(obstacle.unwrap_or_else(Reason::requested))
    }

    pub fn stats(&self) -> Stats {
        prefer_fast!(self, |fast| fast.stats());
        self.twin.stats()
    }

    pub fn queue_places(&self) -> Vec<QueuePlace> {
        prefer_fast!(self, |fast| fast.queue_places());
        Vec::new()
    }

    pub fn flush(&self) -> io::Result<()> {
        prefer_fast!(self, |fast| fast.flush());
        Ok(())
    }

    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        prefer_fast!(self, |fast| fast.waiter.datapath.take_error());
        self.twin.std().take_error()
    }

    /// Changes the twin, and lets the fast path follow.
    pub fn configure(&self, change: impl FnOnce(&Twin) -> io::Result<()>) -> io::Result<()> {
        self.claim_if_inherited();
        let _one_at_a_time = lock(&self.configuring);
        let outcome = change(&self.twin);
        // Also after a failure: a refused connect may have changed the socket on its way.
        prefer_fast!(self, |fast| outcome.and(fast.follow_twin()));
        outcome
    }

    #[cfg(linux)]
    pub fn disconnect(&self) -> io::Result<()> {
        self.configure(|twin| {
            // An automatic port is about to be free for others.
            #[cfg(xdp)]
            self.fast().inspect(|fast| fast.forget_port());
            twin.disconnect()
        })
    }

    /// Leaves the socket to the twin for good. Returns whether the twin has all that is unread.
    pub fn leave_fast_path(&self) -> bool {
        self.claim_if_inherited();
        prefer_fast!(self, |fast| fast.leave());
        true
    }

    pub fn change_membership(&self, change: MembershipChange) -> io::Result<()> {
        self.claim_if_inherited();
        let _one_at_a_time = lock(&self.configuring);
        self.twin.change_membership(&change)?;
        prefer_fast!(self, |fast| {
            fast.change_membership(&change);
            Ok(())
        });
        Ok(())
    }

    /// The one way in, for every shape of call.
    #[inline(always)]
    pub fn receive(
        &self,
        scope: &Scope,
        sink: &mut impl FrameSink,
        flags: Flags,
    ) -> io::Result<()> {
        probe!(if on {
            let receive = move || {
                self.fill::<true>(scope, sink, flags)
                    .map(|()| sink.first_len())
            };
            return crate::process::probe::receive(receive);
        });
        self.fill::<false>(scope, sink, flags)
    }

    #[inline(always)]
    fn fill<const TIMED: bool>(
        &self,
        scope: &Scope,
        sink: &mut impl FrameSink,
        flags: Flags,
    ) -> io::Result<()> {
        prefer_fast!(self, |fast| wait::receive::<TIMED>(
            &fast.waiter,
            scope,
            sink,
            flags
        ));
        self.fill_from_twin::<TIMED>(sink, flags)
    }

    #[inline(never)]
    fn fill_from_twin<const TIMED: bool>(
        &self,
        sink: &mut impl FrameSink,
        flags: Flags,
    ) -> io::Result<()> {
        self.claim_if_inherited();
        sink.read_twin(
            &self.twin,
            flags,
            |arrivals: &[crate::twin::Arrival], _: &[IoSliceMut<'_>]| {
                for _arrival in arrivals {
                    probe!(KERNEL_SOCKET if TIMED);
                    probe!(STACK_TO_PICK_UP since _arrival.meta.envelope.stamp, if TIMED);
                    self.twin.count(
                        Counter::ReceivedKernelOnly,
                        (!flags.contains(Flags::PEEK)).into(),
                    );
                }
                true
            },
        )
    }

    #[inline(always)]
    pub fn recv_from(
        &self,
        scope: &Scope,
        buffer: &mut [u8],
        flags: Flags,
    ) -> io::Result<(usize, SocketAddr)> {
        let (len, sender) = 'received: {
            if !flags.contains(Flags::PEEK)
                && let (len, sender) = self.receive_at_once(scope, buffer)
                && sender.target().has(Target::HAS_PEER)
            {
                break 'received (len, sender.target());
            }
            let room = match flags.contains(Flags::TRUNC) {
                true => usize::MAX,
                false => buffer.len(),
            };
            let mut sink = OneBuffer::new(buffer);
            self.receive_one(scope, &mut sink, flags)?;
            (
                sink.received.ok_or_else(would_block)?.min(room),
                sink.sender,
            )
        };
        Ok((len, sender.peer()))
    }

    /// The first try of `recv_from`: an IPv4 datagram that is waiting, and fits. Its arguments and
    /// results are all in registers, which saves a fifth of the instructions.
    #[inline(never)]
    fn receive_at_once(&self, scope: &Scope, buffer: &mut [u8]) -> (usize, Ipv4Peer) {
        probe!(if on {
            return (0, Ipv4Peer::NONE);
        });
        #[cfg(xdp)]
        if let (Some(fast), mut sink) = (self.fast(), OneBuffer::new(buffer))
            && rx::receive_at_once(&fast.waiter.datapath, scope, &mut sink)
        {
            return (sink.received.unwrap_or(0), Ipv4Peer::of(&sink.sender));
        }
        missed((0, Ipv4Peer::NONE))
    }

    // Out of line, unlike its caller: the address that is returned then stays in registers.
    fn receive_one(&self, scope: &Scope, sink: &mut OneBuffer<'_>, flags: Flags) -> io::Result<()> {
        self.receive(scope, sink, flags)
    }

    pub fn recv_batch(
        &self,
        scope: &Scope,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let room = buffers.len().min(meta.len());
        let mut sink = ManyBuffers {
            buffers: &mut buffers[..room],
            meta: &mut meta[..room],
            filled: 0,
        };
        if room > 0 {
            self.receive(scope, &mut sink, Flags::NONE)?;
        }
        Ok(sink.filled)
    }

    pub fn recv_datagram(&self, scope: &Scope) -> io::Result<Datagram> {
        let mut sink = None;
        self.receive(scope, &mut sink, Flags::NONE)?;
        sink.ok_or_else(would_block)
    }

    pub fn recv_datagrams(
        &self,
        scope: &Scope,
        batch: &mut Vec<Datagram>,
        limit: usize,
    ) -> io::Result<usize> {
        let mut sink = ManyOwned::new(batch, limit);
        if limit > 0 {
            self.receive(scope, &mut sink, Flags::NONE)?;
        }
        Ok(sink.batch.len() - sink.start)
    }

    pub fn new_datagram(&self, scope: &Scope, peer: SocketAddr) -> io::Result<Datagram> {
        let envelope = Envelope::new(Target::new(Some(peer)));
        prefer_fast!(self, |fast| Ok(stops::new_datagram(
            &fast.waiter.datapath,
            scope,
            envelope
        )));
        Ok(Datagram::on_heap(Vec::new(), envelope))
    }

    #[inline(always)]
    pub fn send_to(
        &self,
        scope: &Scope,
        payload: &[u8],
        peer: Option<SocketAddr>,
        flags: Flags,
    ) -> io::Result<usize> {
        let mut target = Target::new(peer);
        if peer.is_none_or(|peer| peer.is_ipv4()) || target.peer.is_ipv4() && target.scope_id == 0 {
            let peer = Ipv4Peer::of(&target);
            if self.send_at_once(scope, payload, peer) {
                return Ok(payload.len());
            }
            // So that nothing but `peer` is kept across the call.
            target = peer.target();
        }
        self.send_one(scope, &Message::plain(payload, target), flags)?;
        Ok(payload.len())
    }

    /// The first try of `send_to`, likewise. Returns whether the datagram has left.
    #[inline(never)]
    fn send_at_once(&self, scope: &Scope, payload: &[u8], peer: Ipv4Peer) -> bool {
        probe!(if on {
            return false;
        });
        #[cfg(xdp)]
        if let (Some(fast), message) = (self.fast(), Message::plain(payload, peer.target()))
            && tx::send_at_once(&fast.waiter.datapath, scope, &message)
        {
            return true;
        }
        missed(false)
    }

    pub fn send_one(&self, scope: &Scope, message: &Message<'_>, flags: Flags) -> io::Result<()> {
        prefer_fast!(self, |fast| {
            send(&fast.waiter, scope, message, flags, |_, error| {
                ControlFlow::Break(error)
            })
        });
        probe!(send Some(message.payload.len()));
        self.twin.send(message, flags, Counter::SentKernelOnly)
    }

    pub fn send_batch(&self, scope: &Scope, messages: &[Message<'_>]) -> Result<(), BatchError> {
        prefer_fast!(self, |fast| send_batch(&fast.waiter, scope, messages));
        self.send_through_twin(messages.iter().copied())
    }

    pub fn send_datagram(&self, scope: &Scope, mut datagram: Datagram) -> Result<(), SendError> {
        let outcome = self.send_owned(scope, std::slice::from_mut(&mut datagram));
        outcome.map_err(|error| SendError {
            error: error.into(),
            datagram,
        })
    }

    pub fn send_datagrams(
        &self,
        scope: &Scope,
        batch: &mut Vec<Datagram>,
    ) -> Result<(), BatchError> {
        let outcome = self.send_owned(scope, batch);
        match &outcome {
            Ok(()) => batch.clear(),
            Err(error) => {
                let mut failed = error
                    .failures()
                    .iter()
                    .map(|&(position, _)| position)
                    .peekable();
                let mut positions = 0..;
                batch.retain(|_| {
                    positions
                        .next()
                        .is_some_and(|at| failed.next_if_eq(&at).is_some())
                });
            }
        }
        outcome
    }

    /// Sends the datagrams, taking the frames out of those that leave in place.
    fn send_owned(&self, scope: &Scope, batch: &mut [Datagram]) -> Result<(), BatchError> {
        prefer_fast!(self, |fast| send_batch(&fast.waiter, scope, batch));
        self.send_through_twin(batch.iter().map(Message::of))
    }

    fn send_through_twin<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = Message<'a>> + Clone,
    ) -> Result<(), BatchError> {
        probe!(send messages.clone().next().map(|first| first.payload.len()));
        let mut failures = Failures::of(messages.len());
        let _ = messages.enumerate().try_for_each(|(position, message)| {
            let outcome = self
                .twin
                .send(&message, Flags::NONE, Counter::SentKernelOnly);
            outcome.map_or_else(
                |error| failures.record(position, error),
                ControlFlow::Continue,
            )
        });
        failures.finish()
    }
}

/// Tells the compiler that the many ways out of a first try are rare, so that it keeps the registers
/// for the way through.
#[cold]
#[inline(never)]
fn missed<T>(outcome: T) -> T {
    std::hint::black_box(outcome)
}

/// The one way out, for every shape of call. There is one item at least.
#[cfg(xdp)]
#[inline(always)]
pub(crate) fn send(
    waiter: &Waiter,
    scope: &Scope,
    items: impl Outgoing,
    flags: Flags,
    failed: impl FnMut(usize, io::Error) -> ControlFlow<io::Error>,
) -> io::Result<()> {
    probe!(if on {
        let len = items.message(0).payload.len();
        return crate::process::probe::send(len, move || {
            wait::send::<true>(waiter, scope, items, flags, failed)
        });
    });
    wait::send::<false>(waiter, scope, items, flags, failed)
}

#[cfg(xdp)]
#[inline(always)]
fn send_batch(waiter: &Waiter, scope: &Scope, items: impl Outgoing) -> Result<(), BatchError> {
    let mut failures = Failures::of(items.count());
    if items.count() > 0 {
        // What it breaks off with is among the failures.
        let _ = send(waiter, scope, items, Flags::NONE, |position, error| {
            failures.record(position, error)
        });
    }
    failures.finish()
}
