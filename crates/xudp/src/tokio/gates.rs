//! The fast path's readiness descriptors, in tokio's reactor. Only this part needs Linux.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::reactor::Direction;
use crate::UdpSocket;
use crate::engine::Engine;

/// A descriptor, with what keeps it open.
pub(super) enum Descriptor {
    Shared { raw: RawFd, _owner: Arc<Engine> },
    Duplicate(OwnedFd),
}

impl Descriptor {
    #[track_caller]
    fn register(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: `self` never changes, and either owns the descriptor or holds the engine, which
        // closes its gates only when it is dropped.
        Ok(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?)
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        match self {
            Self::Shared { raw, .. } => *raw,
            Self::Duplicate(owned) => owned.as_raw_fd(),
        }
    }
}

/// Both signal by polling readable.
pub(super) struct Gates {
    receive: AsyncFd<Descriptor>,
    send: AsyncFd<Descriptor>,
}

impl Gates {
    #[track_caller]
    pub fn new(socket: &UdpSocket) -> io::Result<Self> {
        Ok(Self {
            receive: register(socket, UdpSocket::read_readiness)?,
            send: register(socket, UdpSocket::write_readiness)?,
        })
    }

    #[inline]
    pub fn of(&self, direction: Direction) -> &AsyncFd<Descriptor> {
        match direction {
            Direction::Receive => &self.receive,
            Direction::Send => &self.send,
        }
    }
}

#[track_caller]
fn register(
    socket: &UdpSocket,
    gate: fn(&UdpSocket) -> io::Result<BorrowedFd<'_>>,
) -> io::Result<AsyncFd<Descriptor>> {
    let gate = gate(socket)?;
    let shared = Descriptor::Shared {
        raw: gate.as_raw_fd(),
        _owner: Arc::clone(&socket.engine),
    };
    match shared.register() {
        // A reactor takes each descriptor once, and a clone of the socket was there first.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Descriptor::Duplicate(gate.try_clone_to_owned()?).register()
        }
        outcome => outcome,
    }
}
