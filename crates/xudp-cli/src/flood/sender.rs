//! The end that sends.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{array, io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::MultiHeaders;
use serde_json::{Value, json};
use xudp::UdpSocket;
use xudp_timing::Clock;

use super::Seen;
use super::flow::{BATCH, Flow};
use super::format::{CONTROL_LEN, DATA_LEN, Packet, Question};
use crate::rr::{MAX_PAYLOAD, unless_idle};

/// The most flows of one step.
pub const MAX_FLOWS: usize = 256;

/// A question that is not answered in this time is asked again.
const ANSWER_WAIT: Duration = Duration::from_millis(100);

/// A link that was just attached to may be down for some seconds.
const SINK_PATIENCE: Duration = Duration::from_secs(10);

/// A sink whose count stands still for so long has got all that it will.
const SETTLING: Duration = Duration::from_millis(100);

/// The bytes of an Ethernet frame around a UDP payload, the frame check sequence included.
pub fn frame_overhead(peer: IpAddr) -> u16 {
    if peer.to_canonical().is_ipv4() {
        46
    } else {
        66
    }
}

/// One frame size of a flood.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The bytes of each Ethernet frame, with its frame check sequence.
    pub frame_size: u16,
    /// How long to send.
    pub duration: Duration,
    /// How many datagrams to send at most.
    pub count: u64,
    /// Datagrams a second over all flows, or `None` for as many as possible.
    pub rate: Option<f64>,
}

impl Step {
    /// The size of the payload on the way to `peer`, if there can be such a frame.
    pub fn payload_size(&self, peer: IpAddr) -> Result<usize> {
        let [size, overhead] = [self.frame_size, frame_overhead(peer)].map(usize::from);
        let smallest = (DATA_LEN + overhead).max(64);
        ensure!(
            size >= smallest,
            "a frame of {size} bytes is too small; with this IP version, use at least {smallest}"
        );
        Ok((size - overhead).min(MAX_PAYLOAD))
    }
}

/// What became of a [`Step`].
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// The bytes of each Ethernet frame.
    pub frame_size: u16,
    /// Datagrams that the sockets accepted.
    pub sent: u64,
    /// The time of sending.
    pub elapsed: Duration,
    /// What the sink saw.
    pub seen: Seen,
}

impl Measured {
    /// Datagrams that did not arrive.
    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.seen.received)
    }

    /// The same, in percent of those sent.
    pub fn loss_percent(&self) -> f64 {
        100.0 * self.lost() as f64 / self.sent.max(1) as f64
    }

    /// Datagrams sent a second.
    pub fn sent_rate(&self) -> f64 {
        self.per_second(self.sent)
    }

    /// Datagrams received a second of sending.
    pub fn received_rate(&self) -> f64 {
        self.per_second(self.seen.received)
    }

    fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    /// One entry of the command's `results`.
    pub fn to_json(&self) -> Value {
        json!({
            "frame_bytes": self.frame_size,
            "seconds": self.elapsed.as_secs_f64(),
            "sent": self.sent,
            "received": self.seen.received,
            "lost": self.lost(),
            "reordered": self.seen.reordered,
            "duplicates": self.seen.duplicates,
            "sent_per_second": self.sent_rate(),
            "received_per_second": self.received_rate(),
        })
    }
}

/// Sends one step, over `flows` in turn.
///
/// Nothing but questions is sent before the sink has answered one. `progress` is raised by each
/// datagram.
pub fn send(
    flows: &[Flow],
    step: &Step,
    stop: &AtomicBool,
    progress: &AtomicU64,
) -> Result<Measured> {
    ensure!(
        (1..=MAX_FLOWS).contains(&flows.len()),
        "use 1 to {MAX_FLOWS} flows"
    );
    let first = &flows[0].socket;
    let payload_size = step.payload_size(first.peer_addr()?.ip())?;
    for flow in flows.iter().map(|flow| &flow.socket) {
        flow.set_read_timeout(Some(ANSWER_WAIT))?;
        flow.set_write_timeout(Some(ANSWER_WAIT))?;
        // Fragments would not be frames of the stated size.
        flow.set_dont_fragment(true)?;
    }
    let mut question = Question {
        step: RandomState::new().hash_one(Instant::now()) as u32,
        frame_size: step.frame_size,
        ..Question::default()
    };
    ask(first, &mut question, stop)?;

    let (sent, elapsed) = pour(flows, step, question.step, payload_size, stop, progress)?;
    (question.sent, question.nanos) = (sent, elapsed.as_nanos() as u64);
    // The sink's answer is wanted after Ctrl-C too.
    let never = AtomicBool::new(false);
    let mut seen = ask(first, &mut question, &never)?;
    // Other queues of the sink may still be at work.
    while seen.received < sent {
        thread::sleep(SETTLING);
        let before = std::mem::replace(&mut seen, ask(first, &mut question, &never)?);
        if seen.received <= before.received {
            break;
        }
    }
    question.last = true;
    Ok(Measured {
        frame_size: step.frame_size,
        sent,
        elapsed,
        seen: ask(first, &mut question, &never)?,
    })
}

/// Returns how many datagrams were sent, and in what time.
fn pour(
    flows: &[Flow],
    step: &Step,
    id: u32,
    payload_size: usize,
    stop: &AtomicBool,
    progress: &AtomicU64,
) -> Result<(u64, Duration)> {
    let mut payloads: [Vec<u8>; BATCH] = array::from_fn(|_| vec![b'x'; payload_size]);
    let mut sequences = vec![0; flows.len()];
    let mut headers = MultiHeaders::preallocate(BATCH, None);
    let mut turns = (0..flows.len()).cycle();
    let (clock, mut sent) = (Clock::new(), 0);
    let start = clock.now();
    let elapsed = || Duration::from_nanos(clock.nanos_since(start));

    while let now = elapsed()
        && now < step.duration
        && sent < step.count
        && !stop.load(Relaxed)
    {
        let due = step
            .rate
            .map_or(u64::MAX, |rate| (now.as_secs_f64() * rate) as u64 + 1);
        let count = due.min(step.count).saturating_sub(sent).min(BATCH as u64) as usize;
        if count == 0 {
            continue;
        }
        let flow = turns.next().unwrap_or(0);
        for (payload, sequence) in payloads[..count].iter_mut().zip(sequences[flow]..) {
            let packet = Packet::Data {
                step: id,
                flow: flow as u16,
                sequence,
            };
            payload[..DATA_LEN].copy_from_slice(&packet.encode()[..DATA_LEN]);
        }
        let left = flows[flow].send(&payloads, count, &mut headers);
        let left = left.map_err(|error| explain(error, step))? as u64;
        sequences[flow] += left;
        sent += left;
        progress.fetch_add(left, Relaxed);
    }
    // At a fixed rate each datagram stands for one gap, the last one too.
    let scheduled = step.rate.map_or(0.0, |rate| sent as f64 / rate);
    Ok((sent, elapsed().max(Duration::from_secs_f64(scheduled))))
}

#[cold]
fn explain(error: io::Error, step: &Step) -> anyhow::Error {
    match error.raw_os_error() {
        Some(nix::libc::EMSGSIZE) => anyhow!(
            "a frame of {} bytes exceeds the path's MTU; use at most the MTU plus 18",
            step.frame_size
        ),
        _ => anyhow!("sending: {error}"),
    }
}

fn ask(socket: &UdpSocket, question: &mut Question, stop: &AtomicBool) -> Result<Seen> {
    const CURE: &str = "check that `xudp sink ADDRESS` runs there";
    question.number = question.number.wrapping_add(1);
    let start = Instant::now();
    let (mut asked, mut buffer) = (None::<Instant>, [0; CONTROL_LEN]);
    while start.elapsed() < SINK_PATIENCE && !stop.load(Relaxed) {
        if asked.is_none_or(|asked| asked.elapsed() >= ANSWER_WAIT) {
            asked = Some(Instant::now());
            unless_idle(socket.send(&Packet::Question(*question).encode())).context(CURE)?;
        }
        if let Some(len) = unless_idle(socket.recv(&mut buffer)).context(CURE)?
            && let Some(Packet::Answer { step, number, seen }) = Packet::decode(&buffer[..len])
            && (step, number) == (question.step, question.number)
        {
            return Ok(seen);
        }
    }
    bail!("the sink does not answer; {CURE}")
}
