//! Whole Ethernet frames, in and out.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{LinkAddr, MsgFlags, recvfrom, send, setsockopt, sockopt};

use crate::{End, context, sys};

/// Room for a 64 KiB packet that segmentation offload left whole, and its headers.
const LONGEST_FRAME: usize = 66 * 1024;

/// Room for some thousands of frames, so that a test can send first and capture afterwards.
const CAPTURE_BUFFER: usize = 8 << 20;

/// A packet socket on one end of a link, which injects and captures whole frames.
///
/// It sits in the kernel's stack. So it captures what the other end sends, less what an XDP program
/// on this end takes, and the kernel has removed the outer VLAN tag. To aim at one of the other
/// end's queues, see [`End::send_on_queue`].
#[derive(Debug)]
pub struct RawLink {
    socket: OwnedFd,
}

impl RawLink {
    /// Starts capturing on `end`.
    pub fn open(end: &End) -> io::Result<Self> {
        end.try_run(|| {
            let socket = sys::packet_socket(end.index)?;
            setsockopt(&socket, sockopt::RcvBufForce, &CAPTURE_BUFFER)?;
            Ok(Self { socket })
        })
        .map_err(|error| {
            context(
                format!("opening a packet socket on {}", end.interface),
                error,
            )
        })
    }

    /// Sends `frame` to the other end as it is.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        send(self.socket.as_raw_fd(), frame, MsgFlags::empty())
            .map(drop)
            .map_err(|error| context(format!("injecting a frame of {} bytes", frame.len()), error))
    }

    /// The next frame that arrives, or `None` after `timeout`.
    ///
    /// A new link also carries the kernel's own multicast reports, which [`Self::recv_matching`]
    /// can pass over.
    pub fn recv(&self, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.recv_matching(timeout, |_| true)
    }

    /// The next arriving frame that is `wanted`, or `None` after `timeout`. Others are discarded.
    pub fn recv_matching(
        &self,
        timeout: Duration,
        mut wanted: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<Option<Vec<u8>>> {
        let start = Instant::now();
        let mut buffer = vec![0; LONGEST_FRAME];
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            let milliseconds =
                PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX);
            match poll(
                &mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)],
                milliseconds,
            ) {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(Errno::EINTR) => continue,
                Err(error) => return Err(context("waiting for a frame", error)),
            }
            let (length, from) = recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut buffer)
                .map_err(|error| context("capturing a frame", error))?;
            let outgoing = from.is_some_and(|from| from.pkttype() == libc::PACKET_OUTGOING);
            if !outgoing && wanted(&buffer[..length]) {
                return Ok(Some(buffer[..length].to_vec()));
            }
        }
    }
}
