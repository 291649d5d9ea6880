//! What the engine needs from a socket, and the sockets that have it.

use std::io::{self, ErrorKind, IoSliceMut};
use std::time::{Duration, Instant};

use xudp::{Message, RecvMeta};

/// One end of a run. A client's socket is connected.
///
/// Datagrams are lent to closures, so that a socket which needs no copy makes none. Those that do
/// use `buffer`.
pub trait Socket: Send {
    /// Sets how long a receive may wait. With zero it only looks.
    fn set_wait(&mut self, limit: Duration) -> io::Result<()>;

    /// Sends to the connected peer.
    fn request(&mut self, payload: &[u8]) -> io::Result<()>;

    /// Receives a datagram and shows it to `read`. Gives `None` if none came.
    fn receive<T>(
        &mut self,
        buffer: &mut [u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<Option<T>>;

    /// Receives a datagram and sends its sender what `respond` makes of it.
    ///
    /// `respond` gets memory that begins with the request, and the request's length. It returns the
    /// reply's length, or `None` for no reply. The inner result is that of the send, and is absent
    /// if nothing was sent.
    fn answer(
        &mut self,
        buffer: &mut [u8],
        respond: impl FnOnce(&mut [u8], usize) -> Option<usize>,
    ) -> io::Result<Option<io::Result<()>>>;
}

/// Turns the ways in which a receive comes back empty-handed into `None`.
#[inline]
pub fn unless_idle<T>(received: io::Result<T>) -> io::Result<Option<T>> {
    match received {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted => Ok(None),
            _ => Err(error),
        },
    }
}

/// The same text serves both types, which is the point of xudp.
macro_rules! standard_socket {
    ($type:ty) => {
        impl Socket for $type {
            fn set_wait(&mut self, limit: Duration) -> io::Result<()> {
                self.set_nonblocking(limit.is_zero())?;
                self.set_read_timeout((!limit.is_zero()).then_some(limit))
            }

            #[inline]
            fn request(&mut self, payload: &[u8]) -> io::Result<()> {
                self.send(payload).map(drop)
            }

            #[inline]
            fn receive<T>(
                &mut self,
                buffer: &mut [u8],
                read: impl FnOnce(&[u8]) -> T,
            ) -> io::Result<Option<T>> {
                Ok(unless_idle(self.recv(buffer))?.map(|len| read(&buffer[..len])))
            }

            #[inline]
            fn answer(
                &mut self,
                buffer: &mut [u8],
                respond: impl FnOnce(&mut [u8], usize) -> Option<usize>,
            ) -> io::Result<Option<io::Result<()>>> {
                let Some((len, peer)) = unless_idle(self.recv_from(buffer))? else {
                    return Ok(None);
                };
                Ok(respond(buffer, len).map(|len| self.send_to(&buffer[..len], peer).map(drop)))
            }
        }
    };
}

standard_socket!(std::net::UdpSocket);
standard_socket!(xudp::UdpSocket);

/// A kernel socket that never sleeps: the fastest that the kernel's UDP gets.
#[derive(Debug)]
pub struct Spinning {
    socket: std::net::UdpSocket,
    limit: Duration,
}

impl Spinning {
    /// Takes over `socket`.
    pub fn new(socket: std::net::UdpSocket) -> Self {
        Self {
            socket,
            limit: Duration::ZERO,
        }
    }

    #[inline]
    fn spin<T>(
        &self,
        mut receive: impl FnMut(&std::net::UdpSocket) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        // The clock is read seldom, and not at all before a quick reply.
        let looks = if self.limit.is_zero() { 1 } else { 256 };
        let mut since = None;
        loop {
            for _ in 0..looks {
                if let Some(received) = unless_idle(receive(&self.socket))? {
                    return Ok(Some(received));
                }
            }
            if since.get_or_insert_with(Instant::now).elapsed() >= self.limit {
                return Ok(None);
            }
        }
    }
}

impl Socket for Spinning {
    fn set_wait(&mut self, limit: Duration) -> io::Result<()> {
        self.limit = limit;
        self.socket.set_nonblocking(true)
    }

    #[inline]
    fn request(&mut self, payload: &[u8]) -> io::Result<()> {
        self.socket.request(payload)
    }

    #[inline]
    fn receive<T>(
        &mut self,
        buffer: &mut [u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<Option<T>> {
        let len = self.spin(|socket| socket.recv(buffer))?;
        Ok(len.map(|len| read(&buffer[..len])))
    }

    #[inline]
    fn answer(
        &mut self,
        buffer: &mut [u8],
        respond: impl FnOnce(&mut [u8], usize) -> Option<usize>,
    ) -> io::Result<Option<io::Result<()>>> {
        let Some((len, peer)) = self.spin(|socket| socket.recv_from(buffer))? else {
            return Ok(None);
        };
        Ok(respond(buffer, len).map(|len| self.socket.send_to(&buffer[..len], peer).map(drop)))
    }
}

/// A socket on a wildcard address, which answers from the address that was asked. A connected
/// client would ignore any other.
#[derive(Debug)]
pub struct Wildcard(pub xudp::UdpSocket);

impl Socket for Wildcard {
    fn set_wait(&mut self, limit: Duration) -> io::Result<()> {
        self.0.set_wait(limit)
    }

    fn request(&mut self, payload: &[u8]) -> io::Result<()> {
        self.0.request(payload)
    }

    fn receive<T>(
        &mut self,
        buffer: &mut [u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<Option<T>> {
        self.0.receive(buffer, read)
    }

    #[inline]
    fn answer(
        &mut self,
        buffer: &mut [u8],
        respond: impl FnOnce(&mut [u8], usize) -> Option<usize>,
    ) -> io::Result<Option<io::Result<()>>> {
        let mut meta = [RecvMeta::default()];
        let received = self.0.recv_batch(&mut [IoSliceMut::new(buffer)], &mut meta);
        if unless_idle(received)?.is_none() {
            return Ok(None);
        }
        Ok(respond(buffer, meta[0].len()).map(|len| {
            let reply = Message::reply(&buffer[..len], &meta[0]);
            Ok(self.0.send_batch(&[reply])?)
        }))
    }
}
