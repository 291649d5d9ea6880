//! Receives a feed that is sent twice, to multicast groups A and B, and reports what both lost.
//!
//! ```text
//! feed                        publishes a lossy feed on a built-in link, and receives it
//! feed listen LINE_A LINE_B   a line is INTERFACE,LOCAL_IP,GROUP:PORT,
//!                             such as eth1,192.0.2.1,233.252.0.1:9001
//! ```
//!
//! A message starts with its sequence number: eight bytes, big-endian. One thread serves both lines
//! under mio. A message that comes early waits in the frame that it arrived in.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use xudp::{Builder, Datagram, Mode, UdpSocket};
use xudp_cli::console;
use xudp_cli::link::{Link, Side, unprivileged_notice};

const USAGE: &str =
    "usage: feed [listen LINE_A LINE_B], with lines like eth1,192.0.2.1,233.252.0.1:9001";
/// How long a message waits for earlier ones that a silent line may still bring.
const PATIENCE: Duration = Duration::from_millis(50);
/// The most messages that wait. They count against their socket's receive buffer, which holds some
/// 400 by default.
const MOST_WAITING: usize = 256;
const BATCH: usize = 32;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    console::main(|stop| {
        match arguments[..] {
            [] => console::print(demo(PATIENCE)?)?,
            ["listen", a, b] => {
                let lines = [subscribe_by_text(a)?, subscribe_by_text(b)?];
                console::note(paths(&lines));
                let mut merger = Merger::new(PATIENCE, |event| {
                    if let Event::Gap(numbers) = event {
                        let _ = console::print(describe_gap(&numbers));
                    }
                });
                receive(&lines, &mut merger, |_| stop.load(Relaxed))?;
                console::print(merger.tally)?;
            }
            ["--help" | "-h"] => console::print(USAGE)?,
            _ => bail!(USAGE),
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn subscribe_by_text(line: &str) -> Result<UdpSocket> {
    let open = || {
        let [interface, local, group] = line.split(',').collect::<Vec<_>>()[..] else {
            bail!(USAGE);
        };
        let builder = UdpSocket::builder().interface(interface);
        subscribe(&builder, local.parse()?, group.parse()?)
    };
    open().with_context(|| format!("cannot subscribe to {line:?}"))
}

fn subscribe(builder: &Builder, local: Ipv4Addr, group: SocketAddrV4) -> Result<UdpSocket> {
    let socket = builder.bind(group)?;
    socket.join_multicast_v4(group.ip(), &local)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn paths([a, b]: &[UdpSocket; 2]) -> String {
    format!("A: {}\nB: {}", a.path(), b.path())
}

fn describe_gap(numbers: &Range<u64>) -> String {
    format!("gap: {} to {}", numbers.start, numbers.end - 1)
}

/// Feeds both lines to `merger` until `is_over` says so.
fn receive(
    lines: &[UdpSocket; 2],
    merger: &mut Merger<Datagram, impl FnMut(Event<Datagram>)>,
    mut is_over: impl FnMut(&Tally) -> bool,
) -> Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(2));
    for (line, socket) in lines.iter().enumerate() {
        let mut source = SourceFd(&socket.read_readiness()?.as_raw_fd());
        (poll.registry()).register(&mut source, Token(line), Interest::READABLE)?;
    }
    let mut batch = Vec::with_capacity(BATCH);
    while !is_over(&merger.tally) {
        // The lines take turns. Mio is edge-triggered, so we may only sleep when both are empty.
        let (mut are_empty, now) = (true, Instant::now());
        for (line, socket) in lines.iter().enumerate() {
            match socket.recv_datagrams(&mut batch, BATCH) {
                Ok(_) => are_empty = false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("receiving"),
            }
            batch.drain(..).for_each(|one| merger.take(line, one, now));
        }
        if are_empty {
            merger.release(now);
            match poll.poll(&mut events, Some(PATIENCE / 5)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

/// What the application is told, in the order of the sequence numbers.
#[derive(Debug, PartialEq)]
pub enum Event<M> {
    /// The next message.
    Message(M),
    /// Messages that neither line brought.
    Gap(Range<u64>),
}

/// What became of the messages.
#[derive(Debug, Default)]
pub struct Tally {
    /// The number that is due, once one has come.
    next: Option<u64>,
    /// By line: messages that it was the first to bring.
    first_on: [u64; 2],
    missing: u64,
    /// Second copies, and those that came after their gap was reported.
    surplus: u64,
    malformed: u64,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.first_on;
        write!(
            f,
            "{} delivered, {} missing, {} malformed; first on A {a}, on B {b}; {} surplus",
            a + b,
            self.missing,
            self.malformed,
            self.surplus
        )
    }
}

/// Makes one ordered stream of two lines that each keep their order but may lose messages.
pub struct Merger<M, F> {
    patience: Duration,
    tell: F,
    /// By line: the highest number seen.
    reached: [u64; 2],
    /// Messages that came early, with when.
    waiting: BTreeMap<u64, (M, Instant)>,
    tally: Tally,
}

impl<M: AsRef<[u8]>, F: FnMut(Event<M>)> Merger<M, F> {
    /// The stream starts with the first message that comes.
    pub fn new(patience: Duration, tell: F) -> Self {
        Self {
            patience,
            tell,
            reached: [0; 2],
            waiting: BTreeMap::new(),
            tally: Tally::default(),
        }
    }

    /// Takes a message from line 0 or 1.
    pub fn take(&mut self, line: usize, message: M, now: Instant) {
        let number = message.as_ref().first_chunk().copied();
        let Some(number) = number.map(u64::from_be_bytes).filter(|&n| n < u64::MAX) else {
            self.tally.malformed += 1;
            return;
        };
        self.reached[line] = self.reached[line].max(number);
        if number < *self.tally.next.get_or_insert(number) || self.waiting.contains_key(&number) {
            self.tally.surplus += 1;
        } else {
            self.tally.first_on[line] += 1;
            self.waiting.insert(number, (message, now));
        }
        self.release_while(|_| false);
    }

    /// Gives up on messages that are overdue. Call it when both lines are empty.
    pub fn release(&mut self, now: Instant) {
        let patience = self.patience;
        self.release_while(|since| now.duration_since(since) >= patience);
    }

    fn release_while(&mut self, is_overdue: impl Fn(Instant) -> bool) {
        while let (Some(next), count) = (self.tally.next, self.waiting.len())
            && let Some(first) = self.waiting.first_entry()
        {
            let number = *first.key();
            if number > next {
                let both_are_past = self.reached.iter().all(|&reached| reached >= number);
                if !(both_are_past || count > MOST_WAITING || is_overdue(first.get().1)) {
                    return;
                }
                self.tally.missing += number - next;
                (self.tell)(Event::Gap(next..number));
            }
            self.tally.next = Some(number + 1);
            (self.tell)(Event::Message(first.remove().0));
        }
    }
}

/// Publishes on a link of our own making, and returns what a subscriber saw.
pub fn demo(patience: Duration) -> Result<String> {
    const COUNT: u64 = 200;
    const LOST: [&[Range<u64>]; 2] = [&[20..30, 100..105, 150..151], &[60..70, 103..110, 150..151]];
    let link = Link::new()?;
    let (IpAddr::V4(local), IpAddr::V4(remote)) = (link.ip(Side::Server), link.ip(Side::Client))
    else {
        bail!("the built-in link has no IPv4 addresses");
    };
    let builder = match link.end(Side::Server) {
        Some(end) => UdpSocket::builder().interface(&end.interface),
        None => UdpSocket::builder().mode(Mode::Kernel),
    };
    let [a, b] = [1, 2].map(|last| SocketAddrV4::new(Ipv4Addr::new(233, 252, 0, last), 0));
    let subscribe = |group| link.run(Side::Server, || subscribe(&builder, local, group));
    let lines = [subscribe(a)?, subscribe(b)?];
    let groups = [lines[0].local_addr()?, lines[1].local_addr()?];

    let publisher = link.bind(Side::Client, &UdpSocket::builder().mode(Mode::Kernel))?;
    publisher.set_multicast_if_v4(&remote)?;
    let publish = || {
        for number in 0..COUNT {
            for (group, lost) in groups.iter().zip(LOST) {
                if !lost.iter().any(|numbers| numbers.contains(&number)) {
                    publisher.send_to(&number.to_be_bytes(), group)?;
                }
            }
        }
        anyhow::Ok(())
    };

    let mut report = vec![paths(&lines), String::new()];
    let mut merger = Merger::new(patience, |event| {
        if let Event::Gap(numbers) = event {
            report.push(describe_gap(&numbers));
        }
    });
    thread::scope(|scope| {
        let (publishing, deadline) = (scope.spawn(publish), Instant::now() + 100 * patience);
        let is_over = |tally: &Tally| tally.next == Some(COUNT) || Instant::now() > deadline;
        receive(&lines, &mut merger, is_over)?;
        publishing.join().expect("the publisher panicked")
    })?;
    let tally = merger.tally.to_string();
    drop(merger);
    let [a, b] = lines.map(|line| line.stats());
    report.push(format!("{tally}\n\nA: {a}\nB: {b}"));
    report.extend(unprivileged_notice().map(|notice| format!("\n{notice}")));
    Ok(report.join("\n"))
}
