//! One source port of a flood.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, MultiHeaders, sendmmsg};
use xudp::{Message, Mode, UdpSocket};

/// What copy mode sends in one system call.
pub(super) const BATCH: usize = 32;

/// A socket that is connected to a sink.
#[derive(Debug)]
pub struct Flow {
    pub(super) socket: UdpSocket,
    /// The same socket, where the kernel is the contender and should get its fastest call.
    kernel: Option<std::net::UdpSocket>,
}

impl Flow {
    /// A flow from xudp's socket, which must be connected.
    pub fn xudp(socket: UdpSocket) -> Self {
        Self {
            socket,
            kernel: None,
        }
    }

    /// A flow from a kernel socket, which sends with `sendmmsg`.
    pub fn kernel(socket: std::net::UdpSocket, sink: SocketAddr) -> io::Result<Self> {
        socket.connect(sink)?;
        Ok(Self {
            kernel: Some(socket.try_clone()?),
            socket: UdpSocket::builder().mode(Mode::Kernel).from_std(socket)?,
        })
    }

    /// The socket, for its path and counters.
    pub fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    /// Sends the first `count` payloads, and returns how many of them left before the first failure.
    #[inline]
    pub(super) fn send(
        &self,
        payloads: &[Vec<u8>; BATCH],
        count: usize,
        headers: &mut MultiHeaders<()>,
    ) -> io::Result<usize> {
        let Some(kernel) = &self.kernel else {
            let messages = payloads.each_ref().map(|payload| Message::new(payload));
            return match self.socket.send_batch(&messages[..count]) {
                Ok(()) => Ok(count),
                // A full socket fails all that follow too.
                Err(error) => match &error.failures()[0] {
                    (sent, cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(*sent),
                    _ => Err(error.into()),
                },
            };
        };
        let slices = payloads.each_ref().map(|payload| [IoSlice::new(payload)]);
        let (fd, peers) = (kernel.as_raw_fd(), [None; BATCH]);
        match sendmmsg(fd, headers, &slices[..count], peers, [], MsgFlags::empty()) {
            Ok(sent) => Ok(sent.count()),
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }
}
