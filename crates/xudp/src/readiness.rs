//! Descriptors for event loops.

use std::io;
use std::os::fd::BorrowedFd;

use nix::sys::epoll::EpollFlags;

use crate::UdpSocket;

/// Readiness, for `poll`, `epoll` and the runtimes on them.
///
/// Both descriptors signal by polling **readable**, level- or edge-triggered. Neither is to be read
/// or written. They may signal when there is nothing to do, and they only fall silent once a call
/// has failed with `WouldBlock`: so make the socket non-blocking, and call until it does.
impl UdpSocket {
    /// A descriptor that polls readable when a receive may succeed, or has an error to report.
    pub fn read_readiness(&self) -> io::Result<BorrowedFd<'_>> {
        let twin = &self.engine.twin;
        let set = twin
            .read_readiness
            .get_or_make(twin.std(), EpollFlags::EPOLLIN)?;
        self.engine.claim_if_inherited();
        #[cfg(xdp)]
        if let Some(fast) = self.engine.fast() {
            fast.waiter.follow_queues();
        }
        Ok(set.as_fd())
    }

    /// A descriptor that polls **readable** when a send may succeed. After a send has found its ring
    /// full, it signals again in about 200 µs, whether there is room or not.
    pub fn write_readiness(&self) -> io::Result<BorrowedFd<'_>> {
        let twin = &self.engine.twin;
        Ok(twin
            .write_readiness
            .get_or_make(twin.std(), EpollFlags::EPOLLOUT)?
            .as_fd())
    }
}
