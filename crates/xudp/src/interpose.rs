//! What it takes to stand in for the C library's socket calls, as `xudp run` does.
//!
//! The caller gives an [`Adopter`] a duplicate of a descriptor that
//! it goes on using: for options, and to wait for the twin beside descriptors of its own. The
//! functions here cover what that descriptor cannot see. Other programs have no use for them,
//! and they may change in any release.

use std::io::{self, IoSliceMut};
use std::net::{self, IpAddr};
use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::SigSet;

use crate::datapath::{Datapath, pinned};
use crate::process::{EventFd, would_block};
use crate::twin::Twin;
use crate::twin::sink::ManyBuffers;
use crate::types::membership::{MembershipChange, Via};
use crate::types::settings::Settings;
use crate::wait::many;
use crate::{Builder, Flags, Message, RecvMeta, UdpSocket, engine};

/// Does what [`Builder::from_std`] does, with the `XUDP_*` variables as they were when it was made.
#[derive(Clone, Debug)]
pub struct Adopter(Settings);

impl Adopter {
    /// Reads the variables.
    pub fn from_env() -> io::Result<Self> {
        Ok(Self(Settings {
            is_interposed: true,
            ..Builder::default().settings()?
        }))
    }

    /// The caller vouches that the socket's `SO_REUSEPORT` group has no selection program. Unless the
    /// mode insists, this does not wait for another process to leave an interface.
    pub fn adopt(&self, socket: net::UdpSocket, timestamps: bool) -> io::Result<UdpSocket> {
        let settings = Settings {
            timestamps,
            ..self.0.clone()
        };
        Builder::finish(Twin::adopt(socket, timestamps)?, &settings)
    }
}

fn datapath(socket: &UdpSocket) -> Option<&Datapath> {
    socket.engine.fast().map(|fast| &fast.waiter.datapath)
}

/// Receives one datagram with its metadata, like `recvmsg(2)`.
#[inline]
pub fn recvmsg(socket: &UdpSocket, buffer: &mut [u8], flags: Flags) -> io::Result<RecvMeta> {
    let mut meta = [RecvMeta::default()];
    let mut sink = ManyBuffers {
        buffers: &mut [IoSliceMut::new(buffer)],
        meta: &mut meta,
        filled: 0,
    };
    socket.engine.receive(socket.scope(), &mut sink, flags)?;
    match sink.filled {
        0 => Err(would_block()),
        _ => Ok(meta[0]),
    }
}

/// The address that a datagram was sent to, unless that is a broadcast or group address.
pub fn unicast_destination(meta: &RecvMeta) -> Option<IpAddr> {
    meta.envelope.target.source(true)
}

/// The TTL or hop limit that a datagram came with. The twin tells it only while it has `IP_RECVTTL`
/// or `IPV6_RECVHOPLIMIT`.
pub fn hop_limit(meta: &RecvMeta) -> u8 {
    meta.envelope.hop_limit
}

/// Whether the message would take the fast path of the interface with that index.
pub fn leaves_by(socket: &UdpSocket, message: &Message<'_>, interface: u32) -> bool {
    datapath(socket).is_some_and(|socket| pinned::leaves_by(socket, &message.target, interface))
}

/// Sends one message, like `sendmsg(2)`.
#[inline]
pub fn sendmsg(socket: &UdpSocket, message: &Message<'_>, flags: Flags) -> io::Result<usize> {
    socket.engine.send_one(socket.scope(), message, flags)?;
    Ok(message.payload.len())
}

/// Sends messages up to the first that fails. Returns how many left, and that one's error.
pub fn sendmmsg(
    socket: &UdpSocket,
    messages: &[Message<'_>],
    flags: Flags,
) -> (usize, io::Result<()>) {
    let mut sent = messages.len();
    let outcome = match socket.engine.fast().filter(|_| !messages.is_empty()) {
        Some(fast) => engine::send(
            &fast.waiter,
            socket.scope(),
            messages,
            flags,
            |at, error| {
                sent = at;
                ControlFlow::Break(error)
            },
        ),
        None => messages.iter().enumerate().try_for_each(|(at, message)| {
            let outcome = sendmsg(socket, message, flags);
            outcome.map(drop).inspect_err(|_| sent = at)
        }),
    };
    (sent, outcome)
}

/// Follows what was changed through another descriptor: the peer, the timeouts, `O_NONBLOCK`, and
/// the options that [`UdpSocket`] has methods for, other than memberships.
pub fn reread(socket: &UdpSocket) -> io::Result<()> {
    socket.engine.configure(Twin::read_state)
}

/// A multicast group, on the interface that the routes give and from any source unless it says otherwise.
#[derive(Clone, Copy)]
#[must_use]
pub struct Membership {
    group: IpAddr,
    source: Option<IpAddr>,
    via: Via,
}

impl Membership {
    /// That of this group.
    pub fn of(group: IpAddr) -> Self {
        let (source, via) = (None, Via::Index(0));
        Self { group, source, via }
    }

    /// On the interface with that index.
    pub fn on_index(self, index: u32) -> Self {
        let via = Via::Index(index);
        Self { via, ..self }
    }

    /// On the interface with that address.
    pub fn on_address(self, address: net::Ipv4Addr) -> Self {
        let via = Via::Address(address);
        Self { via, ..self }
    }

    /// For that sender alone.
    pub fn source(self, source: IpAddr) -> Self {
        let source = Some(source);
        Self { source, ..self }
    }

    /// Whether a change of one may end or narrow the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.group == other.group && self.source.zip(other.source).is_none_or(|(a, b)| a == b)
    }
}

/// Follows a join or a leave that was made through another descriptor.
pub fn follow_membership(socket: &UdpSocket, membership: Membership, join: bool) {
    let Membership { group, source, via } = membership;
    if let Some(fast) = socket.engine.fast() {
        fast.change_membership(&MembershipChange {
            join,
            group,
            source,
            via,
        });
    }
}

/// Whether the socket is fast or may become so.
pub fn may_be_fast(socket: &UdpSocket) -> bool {
    socket.engine.fast().is_some()
}

/// Leaves the socket to the twin for good. What is
/// [`unread`] can still be received, and nothing is added to it.
pub fn leave(socket: &UdpSocket) {
    socket.engine.leave_fast_path();
}

/// Datagrams that wait where the twin's descriptor does not show them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unread {
    /// The length of one that is first in its line.
    pub len: usize,
    /// Changes with each arrival, which makes it an edge for `EPOLLET`.
    pub arrivals: u64,
}

/// If this is `Some`, a receive does not wait, unless another thread comes first.
#[inline]
pub fn unread(socket: &UdpSocket) -> Option<Unread> {
    let (len, arrivals) = datapath(socket)?.unread()?;
    Some(Unread { len, arrivals })
}

/// Whether a receive is worth trying. It takes no lock, and may lag behind the twin.
#[inline]
pub fn may_be_readable(socket: &UdpSocket) -> bool {
    datapath(socket).is_none_or(|datapath| datapath.may_be_readable(socket.scope()))
}

/// Spins as a receive would by its [`Wait`](crate::Wait), and returns whether `check` ended that.
///
/// `check` is called with `true` when something may be [`unread`] or, with `watches_twins`, at a
/// twin. It is called with `false` every few microseconds otherwise.
pub fn spin(
    sockets: &[&UdpSocket],
    watches_twins: bool,
    timeout: Option<Duration>,
    check: impl FnMut(bool) -> bool,
) -> bool {
    let waiters = sockets
        .iter()
        .filter_map(|socket| Some((&*socket.engine.fast()?.waiter, socket.scope())));
    many::spin(waiters, watches_twins, timeout, check)
}

/// Ends a [`sleep`]. It serves one thread at a time, and only the process that made it.
pub struct Waker(Arc<EventFd>);

impl Waker {
    /// It takes one descriptor.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::new()?)))
    }

    /// Ends the present sleep or the next. A signal handler may call it.
    pub fn wake(&self) {
        self.0.signal();
    }
}

/// Sleeps like `ppoll(2)` on `others`, each with its events, and also until something may be
/// [`unread`]. It may end early, and does not watch the twins. Without a `waker` it ends after a
/// millisecond.
///
/// If something is unread already, it sleeps only if `wants_unread` returns false.
pub fn sleep(
    waker: Option<&Waker>,
    sockets: &[&UdpSocket],
    others: &[(BorrowedFd<'_>, i16)],
    timeout: Option<Duration>,
    signal_mask: Option<&libc::sigset_t>,
    wants_unread: impl FnOnce() -> bool,
) -> io::Result<()> {
    let sockets: Vec<_> = sockets.iter().copied().filter_map(datapath).collect();
    let poll_fd = |&(fd, events)| PollFd::new(fd, PollFlags::from_bits_retain(events));
    let others: Vec<_> = others.iter().map(poll_fd).collect();
    #[allow(unsafe_code)]
    // SAFETY: the set is initialised, as a reference to it exists.
    let mask = signal_mask.map(|mask| unsafe { SigSet::from_sigset_t_unchecked(*mask) });
    let eventfd = waker.map(|waker| &waker.0);
    Ok(many::sleep(
        eventfd,
        &sockets,
        &others,
        timeout,
        mask,
        wants_unread,
    )?)
}
