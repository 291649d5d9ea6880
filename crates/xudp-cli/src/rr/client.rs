//! The end that asks.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::time::{ClockId, clock_gettime};
use xudp_timing::{Clock, Ticks};

use super::ledger::{Ledger, Reply};
use super::{Outcome, Pace, Plan, Socket};
use crate::threads;

/// How soon a waiting client notices a deadline or Ctrl-C.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

/// Pads a request. It is not zero, so that no request looks like one of sockperf's.
const FILLER: u8 = b'x';

/// Runs `plan` on a connected socket, until it is done or `stop` is raised. `progress` follows the
/// number of transactions.
pub fn run<S: Socket>(
    socket: &mut S,
    plan: &Plan,
    stop: &AtomicBool,
    progress: &AtomicU64,
) -> Result<Outcome> {
    plan.check()?;
    socket.set_wait(match plan.pace {
        Pace::Replies { .. } => plan.timeout.min(LONGEST_WAIT),
        // A sleeper would miss the moment to send.
        Pace::Rate(_) => Duration::ZERO,
    })?;
    let mut client = Client {
        socket,
        plan,
        stop,
        progress,
        clock: Clock::new(),
        ledger: Ledger::new(plan.tag_len(), plan.in_flight()),
        request: vec![FILLER; plan.request_size.max(8)],
        buffer: vec![0; 1 << 16],
        answered: false,
    };
    if !plan.warmup.is_zero() {
        client.phase(plan.warmup, u64::MAX)?;
    }
    client.phase(plan.duration, plan.count)
}

/// The same on a thread of its own, pinned to `cpu`, for a caller that shows no progress.
pub(crate) fn run_pinned(
    socket: &mut impl Socket,
    plan: &Plan,
    cpu: Option<usize>,
    stop: &AtomicBool,
) -> Result<Outcome> {
    threads::pinned(cpu, || run(socket, plan, stop, &AtomicU64::new(0)))
}

struct Client<'a, S> {
    socket: &'a mut S,
    plan: &'a Plan,
    stop: &'a AtomicBool,
    progress: &'a AtomicU64,
    clock: Clock,
    ledger: Ledger,
    /// Long enough for a whole number, of which a short request sends a part.
    request: Vec<u8>,
    buffer: Vec<u8>,
    /// Until the server has answered once, trouble means a wrong set-up and ends the run.
    answered: bool,
}

impl<S: Socket> Client<'_, S> {
    /// Sends for `duration` or `count` requests, then waits until each is answered or given up.
    fn phase(&mut self, duration: Duration, mut count: u64) -> Result<Outcome> {
        let (clock, plan) = (self.clock, self.plan);
        let in_flight = plan.in_flight();
        let timeout = clock.nanos_to_ticks(nanos(plan.timeout));
        let mut sending = duration;
        let mut gap = None;
        if let Pace::Rate(rate) = plan.pace {
            count = count.min((duration.as_secs_f64() * rate).ceil() as u64);
            gap = Some(1e9 / rate);
            // A client that is behind gets as long to catch up as a server would.
            sending = duration.saturating_add(plan.timeout);
        }
        let mut outcome = Outcome::default();
        let first_number = self.ledger.next_number();
        let cpu_before = cpu_time()?;
        let start = clock.now();
        let end = clock.after(start, nanos(sending));
        let (mut now, mut last_reply, mut sent_until) = (start, start, start);

        loop {
            let more = outcome.sent < count && now < end;
            if more {
                sent_until = now;
            }
            // A client that was held up may have given up on replies that wait in its socket.
            let draining = last_reply == now && outcome.lost() > 0;
            if (!more && self.ledger.in_flight() == 0 && !draining) || self.stop.load(Relaxed) {
                break;
            }
            let due = gap.map(|gap| clock.after(start, (outcome.sent as f64 * gap) as u64));
            if more && self.ledger.in_flight() < in_flight && due.is_none_or(|due| due <= now) {
                if self.send(due, timeout)? {
                    outcome.sent += 1;
                }
                if due.is_none() && self.ledger.in_flight() < in_flight {
                    now = clock.now();
                    continue;
                }
            }

            let tag = self.receive()?;
            now = clock.now();
            match tag.map(|tag| tag.map_or(Reply::Stray, |tag| self.ledger.received(tag, now))) {
                None => {}
                Some(Reply::Stray) => outcome.stray += 1,
                Some(Reply::Duplicate) => outcome.duplicates += 1,
                Some(Reply::First { number, .. }) if number < first_number => {}
                Some(Reply::First {
                    start,
                    late,
                    overtaken,
                    ..
                }) => {
                    outcome.round_trips.record(clock.nanos_between(start, now));
                    outcome.transactions += u64::from(!late);
                    outcome.late += u64::from(late);
                    outcome.reordered += u64::from(overtaken);
                    self.progress.store(outcome.transactions, Relaxed);
                    last_reply = now;
                }
            }
            self.ledger.expire(now);
        }

        if self.stop.load(Relaxed) {
            // These had no fair chance, so they are not lost.
            outcome.sent -= (self.ledger.in_flight() as u64).min(outcome.lost());
        } else if gap.is_some() {
            outcome.unsent = count - outcome.sent;
        }
        outcome.elapsed =
            Duration::from_nanos(clock.nanos_between(start, last_reply.max(sent_until)));
        if let Some(gap) = gap {
            // Each request stands for one gap, the last one too.
            let scheduled = Duration::from_nanos((outcome.sent as f64 * gap) as u64);
            outcome.elapsed = outcome.elapsed.max(scheduled);
        }
        outcome.cpu_time = cpu_time()?.saturating_sub(cpu_before);
        Ok(outcome)
    }

    /// Returns whether the request left. If not, it is tried again and keeps its due time.
    #[inline]
    fn send(&mut self, due: Option<Ticks>, timeout: u64) -> Result<bool> {
        let number = self.ledger.next_number();
        self.request[..8].copy_from_slice(&number.to_le_bytes());
        let now = self.clock.now();
        if let Err(error) = self.socket.request(&self.request[..self.plan.request_size]) {
            self.tolerate(error).context("sending a request")?;
            return Ok(false);
        }
        let deadline = Ticks::from_raw(now.raw().saturating_add(timeout));
        self.ledger.sent(due.unwrap_or(now), deadline);
        Ok(true)
    }

    /// The next datagram, if any: its tag, if it has a reply's size.
    #[inline]
    fn receive(&mut self) -> Result<Option<Option<u64>>> {
        let (size, tag_len) = (self.plan.response_size, self.plan.tag_len());
        let received = self.socket.receive(&mut self.buffer, |reply| {
            let tag = reply.iter().take(tag_len).rev();
            let tag = tag.fold(0, |tag, &byte| tag << 8 | u64::from(byte));
            (reply.len(), tag)
        });
        match received {
            Ok(None) => Ok(None),
            Ok(Some((len, tag))) if len == size => {
                self.answered = true;
                Ok(Some(Some(tag)))
            }
            Ok(Some(_)) if self.answered => Ok(Some(None)),
            Ok(Some((len, _))) => bail!(
                "the server answers with {len} bytes, not {size}; start it as \
                 `xudp serve --response-size {size} ADDRESS`, or ask for {len}"
            ),
            Err(error) => self.tolerate(error).map(|()| None),
        }
    }

    /// A server that goes away during a run shows as loss.
    #[cold]
    fn tolerate(&self, error: io::Error) -> Result<()> {
        use ErrorKind::*;
        match error.kind() {
            WouldBlock | Interrupted => Ok(()),
            ConnectionRefused | HostUnreachable | NetworkUnreachable if self.answered => Ok(()),
            ConnectionRefused => Err(error)
                .context("nothing listens there; start `xudp serve ADDRESS` on the server"),
            _ => Err(error.into()),
        }
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn cpu_time() -> Result<Duration> {
    let time = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID);
    Ok(time.context("reading the process's CPU time")?.into())
}
