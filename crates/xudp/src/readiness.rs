//! Descriptors for event loops.

use std::io;
use std::os::fd::BorrowedFd;

use crate::UdpSocket;

/// Readiness, for `poll`, `epoll` and the runtimes on them.
///
/// Both descriptors signal by polling **readable**, level- or edge-triggered. Neither is to be read
/// or written. They may signal when there is nothing to do, and they only fall silent once a call
/// has failed with `WouldBlock`: so make the socket non-blocking, and call until it does.
impl UdpSocket {
    /// A descriptor that polls readable when a receive may succeed, or has an error to report.
    pub fn read_readiness(&self) -> io::Result<BorrowedFd<'_>> {
        let gate = self.engine.twin.read_gate()?;
        self.engine.claim_if_inherited();
        #[cfg(xdp)]
        if let Some(fast) = self.engine.fast() {
            fast.join_read_gate(gate);
        }
        Ok(gate.as_fd())
    }

    /// A descriptor that polls **readable** when a send may succeed.
    pub fn write_readiness(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.engine.twin.write_gate()?.as_fd())
    }
}
