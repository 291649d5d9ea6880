//! Keeping a flow in order while it moves between the rings and the twin.
//!
//! When the XDP program passes a datagram because the socket is paused or the queue is full, it
//! *diverts* the socket on that queue: all later datagrams go to the twin too. A reader then reads
//! that queue to its end before the twin. To end the diversion, the twin is emptied into the
//! *stash*, which is read before anything that the rings get from then on:
//!
//! ```text
//! arrival  ── ring ──┤ diverted: twin ├── ring ──►
//! reading  ── ring ──┤ twin, then stash ├── ring ──►
//! ```

use std::io::{self, IoSliceMut};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use super::attribution::counter_for;
use super::socket::Datapath;
use super::socket_queue::SocketQueue;
use super::stash::Stashed;
use crate::policy::BYTES_PER_FRAME;
use crate::twin::sink::{ManyOwned, Sink};
use crate::twin::{Arrival, system, without_keeping_scratch};
use crate::types::scope::Scope;
use crate::{Counter, Datagram, Flags, Stats};

/// How long a datagram that the XDP program has passed may take to reach the twin. It does within
/// the same run of the driver's receive loop, which takes microseconds.
pub(crate) const GRACE: Duration = Duration::from_millis(1);
/// A send that changes its path waits for earlier ones until none has left for this long. A NIC
/// may report late: ixgbe's interrupts are up to 126 µs apart.
const SEND_PATIENCE: Duration = Duration::from_micros(500);
/// The same in all, for a ring. At 1 Gbit/s a full one takes 12 ms.
const RING_PATIENCE: Duration = Duration::from_millis(50);

/// What came of a look at the twin, or at the queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Read {
    Delivered,
    Nothing,
    /// The other of the two has, or may have, older datagrams.
    OtherFirst,
}

/// Fills the sink from the stash or the twin, unless that would overtake. It does not wait for traffic.
pub(super) fn read_twin<const TIMED: bool>(
    socket: &Datapath,
    scope: &Scope,
    sink: &mut impl Sink,
    flags: Flags,
) -> io::Result<Read> {
    let (pending, peek) = (&socket.watched.pending, flags.contains(Flags::PEEK));
    let would_overtake = || {
        scope
            .among(socket.queues())
            .any(|(_, own)| own.is_ahead_of_twin())
    };
    let mut stash = socket.stash.lock();
    if let Some(error) = stash.error.take() {
        socket.stash.publish(&stash);
        return Err(error);
    }
    if !socket.stash.is_ahead() {
        // The kernel reports an error before any datagram.
        if would_overtake() && !(stash.is_empty() && pending.error.load(Relaxed)) {
            return Ok(Read::OtherFirst);
        }
        if Resumption::is_due(socket) {
            let resumption = Resumption::begin_locked(socket, stash);
            if resumption.is_some() {
                std::thread::sleep(GRACE);
                return Ok(Read::OtherFirst);
            }
            drop(resumption);
            stash = socket.stash.lock();
        }
    }
    if !stash.datagrams.is_empty() {
        deliver_stashed::<TIMED>(socket, &mut stash, sink, peek);
        return Ok(Read::Delivered);
    }
    // Cleared before the call, so that what arrives during it sets them again.
    if socket.receives_fast() && socket.watch_twin() {
        pending.readable.store(false, SeqCst);
        pending.error.store(false, SeqCst);
    }
    let mut outcome = Read::Delivered;
    let received = sink.read_twin(
        &socket.twin,
        flags | Flags::DONTWAIT,
        |arrivals: &[Arrival], buffers: &[IoSliceMut<'_>]| {
            // A diversion may have begun since the look above. What was cut short cannot be kept.
            if (peek || arrivals.iter().all(|arrival| !arrival.meta.is_truncated()))
                && would_overtake()
            {
                outcome = Read::OtherFirst;
            }
            let snapshot = socket.routing.host.snapshot();
            for (arrival, buffer) in arrivals.iter().zip(buffers).filter(|_| !peek) {
                let counter = counter_for(socket, &snapshot, arrival, |_| 0);
                if outcome == Read::Delivered {
                    probe!(KERNEL_SOCKET if TIMED);
                    probe!(STACK_TO_PICK_UP since arrival.meta.envelope.stamp, if TIMED);
                    socket.twin.count(counter, 1);
                } else {
                    let datagram = Datagram::on_heap(
                        buffer[..arrival.meta.len].to_vec(),
                        arrival.meta.envelope,
                    );
                    stash.datagrams.push_back((datagram, counter));
                }
            }
            outcome == Read::Delivered
        },
    );
    if received
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    {
        return Ok(Read::Nothing);
    }
    socket.note_twin_readable();
    if !stash.is_empty() {
        socket.stash.publish(&stash);
        socket.sleepers.wake_all();
    }
    drop(stash);
    received
        .map(|()| outcome)
        .inspect_err(|error| socket.routing.note_error(error))
}

fn deliver_stashed<const TIMED: bool>(
    socket: &Datapath,
    stash: &mut Stashed,
    sink: &mut impl Sink,
    peek: bool,
) {
    while sink.room() > 0
        && let Some((datagram, counter)) = stash.datagrams.pop_front()
    {
        probe!(KERNEL_SOCKET if TIMED);
        match sink.put(datagram).filter(|_| peek) {
            Some(peeked) => stash.datagrams.push_front((peeked, counter)),
            None => socket.twin.count(counter, 1),
        }
    }
    if stash.is_empty() {
        stash.datagrams.shrink_to_fit();
    }
    socket.stash.publish(stash);
}

/// The end of a socket's diversions. Its readers wait while this lives, which must be for a
/// [`GRACE`] if datagrams may be on their way to the twin.
pub(crate) struct Resumption<'a> {
    socket: &'a Datapath,
    stash: MutexGuard<'a, Stashed>,
    /// Those whose diversion has ended.
    queues: Vec<&'a SocketQueue>,
    /// The counters of what it has stashed.
    stashed: Stats,
}

impl<'a> Resumption<'a> {
    /// Whether the socket is diverted on a queue on which it may receive again.
    pub fn is_due(socket: &Datapath) -> bool {
        socket.queues().iter().any(|own| own.may_resume())
    }

    /// `None` while the readers are behind, or the cause is still there.
    pub fn begin(socket: &'a Datapath) -> Option<Self> {
        Self::begin_locked(socket, socket.stash.lock())
    }

    fn begin_locked(socket: &'a Datapath, stash: MutexGuard<'a, Stashed>) -> Option<Self> {
        let may_end = |own: &&SocketQueue| {
            let has_room = own.queue.ledger.room() > (own.queue.capacity / 4).cast_signed();
            own.may_resume() && has_room
        };
        // Listed first: one that is diverted during the checks may not be drained.
        let queues: Vec<_> = socket
            .queues()
            .iter()
            .map(|own| &**own)
            .filter(may_end)
            .collect();
        if queues.is_empty()
            || socket.stash.is_ahead()
            || socket.has_peeked.load(Relaxed)
            || !socket.routing.holds_lease()
            || socket.queues().iter().any(|own| own.is_ahead_of_twin())
        {
            return None;
        }
        // An error is left with the kernel, for a send to report too.
        let events = twin_events(socket);
        if events.contains(PollFlags::POLLERR) {
            return None;
        }
        socket.stash.put_ahead(&stash);
        socket.note_twin_readable();
        let mut this = Self {
            socket,
            stash,
            queues: Vec::new(),
            stashed: Stats::default(),
        };
        // Most of it first, so that the rings fill for as short a time as can be.
        if !events.is_empty() {
            this.empty_twin();
        }
        if !this.is_diverted_anew() {
            queues.iter().for_each(|own| own.end_diversion());
            this.queues = queues;
        }
        Some(this)
    }

    /// Whether the twin had datagrams, so that more may be on their way.
    pub fn found_any(&self) -> bool {
        !self.stash.is_empty()
    }

    /// The twin's datagrams are then newer than some in the rings.
    fn is_diverted_anew(&self) -> bool {
        self.queues.iter().any(|own| own.diversion().is_some())
            || self
                .socket
                .queues()
                .iter()
                .any(|own| own.is_ahead_of_twin())
    }

    /// Any thread may come here, also one that never reads a batch again.
    fn empty_twin(&mut self) {
        without_keeping_scratch(|| self.stash_from_twin());
    }

    /// Stashes up to a receive buffer's worth, which is all that the twin can have held at the start.
    fn stash_from_twin(&mut self) {
        let (socket, snapshot) = (self.socket, self.socket.routing.host.snapshot());
        let (mut batch, mut counters, mut bytes) = (Vec::new(), Vec::new(), 0);
        while bytes <= socket.receive_buffer.load(Relaxed)
            && !self.is_diverted_anew()
            && twin_events(socket) == PollFlags::POLLIN
        {
            let sink = &mut ManyOwned::new(&mut batch, usize::MAX);
            let outcome = sink.read_twin(
                &socket.twin,
                Flags::DONTWAIT,
                |arrivals: &[Arrival], _: &[IoSliceMut<'_>]| {
                    for arrival in arrivals {
                        let counter = counter_for(socket, &snapshot, arrival, |counter| {
                            self.stashed.get(counter)
                        });
                        // The diversion that explains it may have ended.
                        let is_late =
                            counter == Counter::ReceivedUnusual && !self.queues.is_empty();
                        let counter = if is_late {
                            Counter::ReceivedKernelOnly
                        } else {
                            counter
                        };
                        self.stashed.add(counter, 1);
                        counters.push(counter);
                        bytes += arrival.meta.full_len.max(BYTES_PER_FRAME);
                    }
                    true
                },
            );
            self.stash
                .datagrams
                .extend(batch.drain(..).zip(counters.drain(..)));
            if let Err(error) = outcome {
                self.stash.error =
                    Some(error).filter(|error| error.kind() != io::ErrorKind::WouldBlock);
                break;
            }
        }
    }
}

impl Drop for Resumption<'_> {
    fn drop(&mut self) {
        self.empty_twin();
        self.socket.stash.publish(&self.stash);
        self.socket.sleepers.wake_all();
    }
}

fn twin_events(socket: &Datapath) -> PollFlags {
    match socket.has_error_queue.load(Relaxed) {
        true => socket.twin.poll() - PollFlags::POLLERR,
        false => socket.twin.poll(),
    }
}

/// Lets the rings' frames leave before a send on the twin.
pub(super) fn drain_rings(socket: &Datapath, scope: &Scope) {
    let deadline = Instant::now() + RING_PATIENCE;
    let sends_on = socket.queues().get(scope.sends_on.load(Relaxed));
    for own in scope
        .among(socket.queues())
        .map(|(_, own)| own)
        .chain(sends_on)
    {
        own.queue.flush(deadline);
    }
}

/// Lets what the twin has sent leave the qdisc and the NIC before a send on a ring. What waits for a
/// neighbour does not move, and belongs to no flow that has a next hop.
pub(super) fn drain_twin(socket: &Datapath) {
    socket.twin_has_sent.store(false, Relaxed);
    let (mut least, mut since) = (u32::MAX, Instant::now());
    while least > 0 && since.elapsed() < SEND_PATIENCE {
        let unsent = system::unsent_bytes(&socket.twin.socket());
        if unsent < least {
            (least, since) = (unsent, Instant::now());
        }
    }
}
