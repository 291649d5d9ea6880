//! Quinn's socket trait.
//!
//! Quinn ends the connection on any error from a send but `WouldBlock`, and the whole endpoint on
//! nearly any from a receive. An unreachable route or an ICMP message must do neither, so such
//! errors are logged, and QUIC recovers as it does from loss.

use std::io::{self, ErrorKind::WouldBlock, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use quinn::udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};
use xudp::{Ecn, Message};

use crate::poller::Poller;

/// The least time between two warnings of one socket. Errors in between are logged as debug lines.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Every QUIC path carries this much, so only a longer datagram can be a probe of its MTU.
const LEAST_MTU: usize = 1200;

#[derive(Debug)]
pub(crate) struct Socket {
    pub io: xudp::tokio::UdpSocket,
    may_fragment: bool,
    last_warning: Mutex<Option<Instant>>,
}

impl Socket {
    #[track_caller]
    pub fn new(socket: xudp::UdpSocket) -> io::Result<Self> {
        // A probe that the twin fragmented would arrive, and prove an MTU that the path lacks.
        let may_fragment = match socket.set_mtu_probing(true) {
            Ok(()) => false,
            Err(error) => {
                log::warn!("cannot forbid fragments ({error}); QUIC will not probe the path's MTU");
                true
            }
        };
        Ok(Self {
            io: xudp::tokio::UdpSocket::new(socket)?,
            may_fragment,
            last_warning: Mutex::new(None),
        })
    }

    fn send(&self, message: Message<'_>) -> io::Result<()> {
        Ok(self.io.try_send_batch(&[message])?)
    }

    /// Deals with a send that failed for another reason than a lack of room.
    #[cold]
    fn salvage(&self, transmit: &Transmit, size: usize, error: io::Error) {
        let mut error = Some(error);
        if size < transmit.contents.len() {
            // The kernel refuses segments on some routes, and beyond 64 KiB in all.
            let segments = transmit.contents.chunks(size);
            let messages: Vec<_> = segments.map(|one| message(transmit, one)).collect();
            error = self.io.try_send_batch(&messages).err().map(Into::into);
        }
        if let Some(error) = error {
            let is_probe = size > LEAST_MTU && error.raw_os_error() == Some(EMSGSIZE);
            let peer = transmit.destination;
            log::log!(
                self.level(is_probe || error.kind() == WouldBlock),
                "cannot send {size} bytes to {peer}: {error}; QUIC treats them as lost"
            );
        }
    }

    fn level(&self, is_expected: bool) -> log::Level {
        if !is_expected
            && let Ok(mut last) = self.last_warning.try_lock()
            && last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL)
        {
            *last = Some(Instant::now());
            return log::Level::Warn;
        }
        log::Level::Debug
    }
}

#[cfg(unix)]
const EMSGSIZE: i32 = libc::EMSGSIZE;
/// `WSAEMSGSIZE`
#[cfg(not(unix))]
const EMSGSIZE: i32 = 10040;

fn message<'a>(transmit: &Transmit, payload: &'a [u8]) -> Message<'a> {
    let ecn = match transmit.ecn {
        None => Ecn::NotEct,
        Some(EcnCodepoint::Ect0) => Ecn::Ect0,
        Some(EcnCodepoint::Ect1) => Ecn::Ect1,
        Some(EcnCodepoint::Ce) => Ecn::Ce,
    };
    let message = Message::new(payload).to(transmit.destination).ecn(ecn);
    transmit.src_ip.map_or(message, |ip| message.source(ip))
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller::new(self))
    }

    /// After `WouldBlock` quinn repeats the whole transmit, and it never flushes. A segmented
    /// message suits that: all of it leaves without a later call, or none.
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let size = transmit.segment_size.filter(|&size| size > 0);
        let whole = message(transmit, transmit.contents);
        let cut = size.and_then(|size| u16::try_from(size).ok());
        match self.send(whole.segment_size(cut.unwrap_or(0))) {
            Err(error) if error.kind() != WouldBlock => {
                self.salvage(transmit, size.unwrap_or(transmit.contents.len()), error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut ours = [xudp::RecvMeta::default(); BATCH_SIZE];
        let ours = &mut ours[..meta.len().min(BATCH_SIZE)];
        let count = loop {
            // This fails only when the runtime is ending, and yields when the budget is used up.
            ready!(self.io.poll_recv_ready(cx))?;
            match self.io.try_recv_batch(bufs, ours) {
                Ok(count) => break count,
                Err(error) if error.kind() == WouldBlock => {}
                Err(error) => log::log!(self.level(false), "QUIC ignores a receive error: {error}"),
            }
        };
        for (theirs, ours) in meta.iter_mut().zip(&ours[..count]) {
            theirs.addr = ours.peer();
            theirs.len = ours.len();
            // Quinn steps through the buffer by the stride, so it must never be 0.
            theirs.stride = ours.len().max(1);
            theirs.ecn = EcnCodepoint::from_bits(ours.traffic_class());
            theirs.dst_ip = ours.local_ip();
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        // Elsewhere segments leave one by one, so a full buffer could refuse only the last few.
        if cfg!(target_os = "linux") {
            Message::MAX_SEGMENTS
        } else {
            1
        }
    }

    fn may_fragment(&self) -> bool {
        self.may_fragment
    }
}
