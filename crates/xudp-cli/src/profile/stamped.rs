//! A socket for the UDP_RR engine that notes when each of its calls began and ended.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use xudp_timing::{Clock, Ticks};

use crate::rr::Socket;

/// The kinds of socket that a profile compares.
#[derive(Debug)]
pub(super) enum Kind {
    Blocking(std::net::UdpSocket),
    Spinning(std::net::UdpSocket),
    Xudp(xudp::UdpSocket),
}

macro_rules! on_socket {
    ($kind:expr, $socket:ident => $call:expr) => {
        match $kind {
            Kind::Blocking($socket) | Kind::Spinning($socket) => $call,
            Kind::Xudp($socket) => $call,
        }
    };
}

/// From the start of a call to its return.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub start: Ticks,
    pub end: Ticks,
}

/// A request and its reply, as one end saw them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exchange {
    pub send: Call,
    pub receive: Call,
}

#[derive(Debug)]
#[repr(align(128))] // The two ends lie side by side and are written from two CPUs.
pub(super) struct Stamped {
    pub kind: Kind,
    clock: Clock,
    wait: Duration,
    request: Option<Call>,
    /// Never grows, so that noting an exchange never allocates.
    exchanges: Vec<Exchange>,
}

impl Stamped {
    pub fn new(kind: Kind, capacity: usize) -> Self {
        Self {
            kind,
            clock: Clock::new(),
            wait: Duration::ZERO,
            request: None,
            exchanges: Vec::with_capacity(capacity),
        }
    }

    /// The exchanges since the last call.
    pub fn take(&mut self) -> Vec<Exchange> {
        self.request = None;
        let exchanges = self.exchanges.clone();
        self.exchanges.clear();
        exchanges
    }

    /// The socket's path in words, and whether that is AF_XDP.
    pub fn path(&self) -> (String, bool) {
        match &self.kind {
            Kind::Blocking(_) => ("kernel UDP; the reader sleeps".into(), false),
            Kind::Spinning(_) => ("kernel UDP; the reader polls".into(), false),
            Kind::Xudp(socket) => (socket.path().to_string(), socket.path().is_fast()),
        }
    }

    fn note(&mut self, send: Call, receive: Call) {
        if self.exchanges.len() < self.exchanges.capacity() {
            self.exchanges.push(Exchange { send, receive });
        }
    }

    /// The call is the one that got the datagram, not the polls before it.
    #[inline]
    fn receive_from(&self, buffer: &mut [u8]) -> io::Result<Option<(usize, SocketAddr, Call)>> {
        let mut first_poll = None;
        loop {
            let start = self.clock.now();
            match on_socket!(&self.kind, socket => socket.recv_from(buffer)) {
                Ok((len, peer)) => {
                    return Ok(Some((
                        len,
                        peer,
                        Call {
                            start,
                            end: self.clock.now(),
                        },
                    )));
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted => {}
                    _ => return Err(error),
                },
            }
            let waited = self
                .clock
                .nanos_between(*first_poll.get_or_insert(start), start);
            if !matches!(self.kind, Kind::Spinning(_)) || Duration::from_nanos(waited) >= self.wait
            {
                return Ok(None);
            }
        }
    }
}

impl Socket for Stamped {
    fn set_wait(&mut self, limit: Duration) -> io::Result<()> {
        self.wait = limit;
        match &mut self.kind {
            Kind::Spinning(socket) => socket.set_nonblocking(true),
            Kind::Blocking(socket) => socket.set_wait(limit),
            Kind::Xudp(socket) => socket.set_wait(limit),
        }
    }

    #[inline]
    fn request(&mut self, payload: &[u8]) -> io::Result<()> {
        let start = self.clock.now();
        on_socket!(&self.kind, socket => socket.send(payload))?;
        self.request = Some(Call {
            start,
            end: self.clock.now(),
        });
        Ok(())
    }

    #[inline]
    fn receive<T>(
        &mut self,
        buffer: &mut [u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<Option<T>> {
        let Some((len, _, receive)) = self.receive_from(buffer)? else {
            return Ok(None);
        };
        if let Some(send) = self.request.take() {
            self.note(send, receive);
        }
        Ok(Some(read(&buffer[..len])))
    }

    #[inline]
    fn answer(
        &mut self,
        buffer: &mut [u8],
        respond: impl FnOnce(&mut [u8], usize) -> Option<usize>,
    ) -> io::Result<Option<io::Result<()>>> {
        let Some((len, peer, receive)) = self.receive_from(buffer)? else {
            return Ok(None);
        };
        Ok(respond(buffer, len).map(|len| {
            on_socket!(&self.kind, socket => socket.send_to(&buffer[..len], peer))?;
            // One reading ends a trip and begins the next, so the two add up to the round trip.
            self.note(
                Call {
                    start: receive.end,
                    end: self.clock.now(),
                },
                receive,
            );
            Ok(())
        }))
    }
}
