//! The end that answers.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Socket;
use crate::threads;

/// How soon [`serve_during`] notices that the time is over.
const WAIT: Duration = Duration::from_millis(100);

/// What a server has done so far. Other threads may read it while it runs.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Served {
    requests: AtomicU64,
    replies: AtomicU64,
    failed_sends: AtomicU64,
}

impl Served {
    /// Datagrams received.
    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Replies sent.
    pub fn replies(&self) -> u64 {
        self.replies.load(Relaxed)
    }

    /// Replies that the socket refused, for instance for lack of a route.
    pub fn failed_sends(&self) -> u64 {
        self.failed_sends.load(Relaxed)
    }
}

/// Counts without a locked instruction, as there is one writer.
#[inline]
fn raise(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}

/// Answers requests until `stop` is raised, which it notices within `wait`.
///
/// A reply is its request, cut or padded with zeros to `response_size` if there is one. sockperf's
/// messages are recognised and answered by its rules.
pub fn serve<S: Socket>(
    socket: &mut S,
    response_size: Option<usize>,
    wait: Duration,
    stop: &AtomicBool,
    served: &Served,
) -> io::Result<()> {
    socket.set_wait(wait)?;
    let mut buffer = vec![0; 1 << 16];
    while !stop.load(Relaxed) {
        let sent = socket.answer(&mut buffer, |memory, len| {
            raise(&served.requests);
            respond(memory, len, response_size)
        })?;
        match sent {
            None => {}
            Some(Ok(())) => raise(&served.replies),
            // One sender that cannot be reached must not end the service for the others.
            Some(Err(error)) => {
                if served.failed_sends() == 0 {
                    log::warn!("a reply could not be sent: {error}; further ones are only counted");
                }
                raise(&served.failed_sends);
            }
        }
    }
    Ok(())
}

/// Echoes requests on a thread of its own, pinned to `cpu`, for as long as `wait` takes.
pub(crate) fn serve_during<T>(
    mut socket: impl Socket,
    cpu: Option<usize>,
    wait: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let served = &Served::default();
    let echo = |over: &AtomicBool| {
        threads::pinned(cpu, || Ok(serve(&mut socket, None, WAIT, over, served)?))
    };
    threads::alongside(echo, wait)
}

/// sockperf's header is big-endian: a sequence number (8 bytes), flags (2), the whole length (4).
mod sockperf {
    pub const FLAGS: usize = 9;
    pub const FROM_CLIENT: u8 = 1;
    pub const WANTS_REPLY: u8 = 2;
    pub const WARM_UP: u8 = 4;

    /// The flags, if this is a message from a sockperf client.
    #[inline]
    pub fn flags(message: &[u8]) -> Option<u8> {
        let &[0, flags, a, b, c, d] = message.get(8..14)? else {
            return None;
        };
        let known = flags & !(WANTS_REPLY | WARM_UP) == FROM_CLIENT;
        (known && u32::from_be_bytes([a, b, c, d]) as usize == message.len()).then_some(flags)
    }
}

#[inline]
pub(super) fn respond(
    memory: &mut [u8],
    len: usize,
    response_size: Option<usize>,
) -> Option<usize> {
    if let Some(flags) = sockperf::flags(&memory[..len]) {
        memory[sockperf::FLAGS] &= !sockperf::FROM_CLIENT;
        return (flags == sockperf::FROM_CLIENT | sockperf::WANTS_REPLY).then_some(len);
    }
    let reply_len = response_size.unwrap_or(len);
    if reply_len > len {
        // What lies there is an earlier request, maybe of another sender.
        memory.get_mut(len..reply_len)?.fill(0);
    }
    Some(reply_len)
}
