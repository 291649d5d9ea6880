//! An interface's counters, read from outside the processes that use it.
//!
//! The program's counts wrap at 2^32 and outlive a socket, so only differences are shown.

use std::collections::HashMap;
use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use xudp_host::{LinkCounters, XskReport};
use xudp_progs::{Detour, MAX_SOCKETS, Occupant, Owner, SocketEntry, SocketFlags, Tables};

use crate::console::{count, table};
use crate::system::list;

/// One process's counts. Those that are zero are left out.
#[derive(Default)]
struct Counts {
    /// By queue.
    taken: HashMap<u32, u32>,
    /// Taken and dropped, by slot and queue.
    lanes: HashMap<(u16, u32), (u32, u64)>,
    /// By slot.
    detours: HashMap<u16, [u64; 3]>,
}

impl Counts {
    fn read(owner: &Owner, tables: &Tables) -> Self {
        let (mut counts, slots) = (Self::default(), 1..MAX_SOCKETS as u16);
        for (queue, ledger) in owner
            .queues
            .iter()
            .filter_map(|&queue| Some((queue, tables.ledger(queue)?)))
        {
            counts.taken.insert(queue, ledger.taken());
            let lanes = slots
                .clone()
                .map(|slot| ((slot, queue), (ledger.taken_by(slot), ledger.dropped(slot))));
            counts.lanes.extend(lanes.filter(|lane| lane.1 != (0, 0)));
        }
        let reasons = [Detour::OtherQueue, Detour::QueueFull, Detour::TooLarge];
        let detours = slots.map(|slot| (slot, reasons.map(|reason| tables.detours(slot, reason))));
        counts
            .detours
            .extend(detours.filter(|slot| slot.1 != [0; 3]));
        counts
    }

    fn lane(&self, slot: u16, queue: u32) -> (u32, u64) {
        self.lanes.get(&(slot, queue)).copied().unwrap_or_default()
    }

    fn dropped_on(&self, queue: u32) -> u64 {
        let lanes = self.lanes.iter().filter(|lane| lane.0.1 == queue);
        lanes.map(|lane| lane.1.1).sum()
    }
}

/// Datagrams that the program left to the kernel socket. The names are those of `xudp::Counter`.
#[derive(Debug, Serialize)]
struct Detours {
    received_other_queue: u64,
    received_queue_full: u64,
    received_too_large: u64,
}

impl From<[u64; 3]> for Detours {
    fn from(
        [
            received_other_queue,
            received_queue_full,
            received_too_large,
        ]: [u64; 3],
    ) -> Self {
        Self {
            received_other_queue,
            received_queue_full,
            received_too_large,
        }
    }
}

#[derive(Debug, Serialize)]
struct Traffic {
    queue: u32,
    redirected: u32,
    dropped_buffer_full: u64,
}

#[derive(Debug, Serialize)]
struct Lane {
    #[serde(flatten)]
    traffic: Traffic,
    /// Frames that are unread, or that the application holds.
    waiting: u32,
}

#[derive(Debug, Serialize)]
struct Socket {
    local: SocketAddr,
    peer: Option<SocketAddr>,
    paused: bool,
    budget: u32,
    queues: Vec<Lane>,
    #[serde(flatten)]
    detours: Detours,
}

#[derive(Debug, Serialize)]
struct Totals {
    dropped_buffer_full: u64,
    #[serde(flatten)]
    detours: Detours,
}

#[derive(Debug, Serialize)]
struct Process {
    pid: u32,
    name: String,
    zero_copy: bool,
    /// Why there are no counts.
    unreadable: Option<String>,
    queues: Vec<Traffic>,
    sockets: Vec<Socket>,
    since_opened: Totals,
}

#[derive(Debug, Serialize)]
struct Link {
    received: u64,
    sent: u64,
    receive_missed: u64,
    receive_dropped: u64,
    receive_errors: u64,
    send_dropped: u64,
}

/// The kernel's counts since the AF_XDP socket was made.
#[derive(Debug, Serialize)]
struct Xsk {
    queue: u32,
    zero_copy: bool,
    rx_dropped: u64,
    rx_ring_full: u64,
    fill_ring_empty: u64,
    tx_invalid: u64,
}

/// What happened between two looks.
#[derive(Debug, Serialize)]
pub struct Sample {
    interface: String,
    seconds: f64,
    resident: bool,
    link: Link,
    processes: Vec<Process>,
    xsks: Option<Vec<Xsk>>,
}

/// Follows one NIC of this thread's namespace.
pub struct Watch {
    name: String,
    index: u32,
    then: Instant,
    link: LinkCounters,
    /// By program id.
    counts: HashMap<u32, Counts>,
}

impl Watch {
    /// Takes the first look.
    pub fn start(interface: &str) -> Result<Self> {
        let nic = xudp::operator::find_nic(interface)?;
        xudp::operator::check_administrator()?;
        let mut watch = Self {
            name: nic.name,
            index: nic.index,
            then: Instant::now(),
            link: LinkCounters::default(),
            counts: HashMap::new(),
        };
        watch.sample().map(|_| watch)
    }

    /// Takes another.
    pub fn sample(&mut self) -> Result<Sample> {
        let gone = || format!("cannot read the counters of {:?}", self.name);
        let now = LinkCounters::read(self.index).with_context(gone)?;
        let xsks = XskReport::read(self.index).with_context(gone)?;
        let occupant = Occupant::of(self.index)?;
        let then = std::mem::replace(&mut self.then, Instant::now());
        let before = std::mem::replace(&mut self.link, now);
        // A driver's restart may clear its counters.
        let grown =
            |counter: fn(&LinkCounters) -> u64| counter(&now).saturating_sub(counter(&before));
        let mut earlier = std::mem::take(&mut self.counts);
        let process = |owner: Owner| {
            let tables = owner.tables();
            let counts = tables
                .as_ref()
                .map(|tables| Counts::read(&owner, tables))
                .unwrap_or_default();
            let before = earlier.remove(&owner.program).unwrap_or_default();
            let process = Process::new(&owner, &tables, &before, &counts);
            self.counts.insert(owner.program, counts);
            process
        };
        let xsk = |xsk: XskReport| Xsk {
            queue: xsk.queue,
            zero_copy: xsk.zero_copy,
            rx_dropped: xsk.rx_dropped,
            rx_ring_full: xsk.rx_ring_full,
            fill_ring_empty: xsk.fill_ring_empty,
            tx_invalid: xsk.tx_invalid,
        };
        Ok(Sample {
            processes: occupant.owners().into_iter().map(process).collect(),
            interface: self.name.clone(),
            seconds: (self.then - then).as_secs_f64(),
            resident: matches!(occupant, Occupant::Resident(_)),
            link: Link {
                received: grown(|link| link.received),
                sent: grown(|link| link.sent),
                receive_missed: grown(|link| link.receive_missed),
                receive_dropped: grown(|link| link.receive_dropped),
                receive_errors: grown(|link| link.receive_errors),
                send_dropped: grown(|link| link.send_dropped),
            },
            xsks: xsks.map(|xsks| xsks.into_iter().map(xsk).collect()),
        })
    }
}

impl Process {
    fn new(
        owner: &Owner,
        tables: &Result<Tables, xudp_progs::Error>,
        before: &Counts,
        now: &Counts,
    ) -> Self {
        let queue = |&queue: &u32| {
            let taken = |counts: &Counts| counts.taken.get(&queue).copied().unwrap_or(0);
            Traffic {
                queue,
                redirected: taken(now).wrapping_sub(taken(before)),
                dropped_buffer_full: now
                    .dropped_on(queue)
                    .saturating_sub(before.dropped_on(queue)),
            }
        };
        let sockets = tables.iter().flat_map(|tables| {
            let socket =
                move |(slot, entry)| Socket::new(slot, &entry, owner, tables, [before, now]);
            tables.sockets().into_iter().map(socket)
        });
        let detours = [0, 1, 2].map(|reason| now.detours.values().map(|slot| slot[reason]).sum());
        Self {
            pid: owner.pid,
            name: owner.command.clone(),
            zero_copy: owner.zero_copy,
            unreadable: tables.as_ref().err().map(ToString::to_string),
            queues: owner.queues.iter().map(queue).collect(),
            sockets: sockets.collect(),
            since_opened: Totals {
                dropped_buffer_full: now.lanes.values().map(|lane| lane.1).sum(),
                detours: Detours::from(detours),
            },
        }
    }
}

impl Socket {
    fn new(
        slot: u16,
        entry: &SocketEntry,
        owner: &Owner,
        tables: &Tables,
        [before, now]: [&Counts; 2],
    ) -> Self {
        let address = |(ip, port): (Ipv6Addr, u16)| SocketAddr::new(ip.to_canonical(), port);
        let lane = |&queue: &u32| {
            let (old, new) = (before.lane(slot, queue), now.lane(slot, queue));
            let ledger = tables.ledger(queue)?;
            let waiting = ledger.taken_by(slot).wrapping_sub(ledger.released(slot));
            Some(Lane {
                traffic: Traffic {
                    queue,
                    redirected: new.0.wrapping_sub(old.0),
                    dropped_buffer_full: new.1.saturating_sub(old.1),
                },
                // The reader may have moved on between those two reads.
                waiting: waiting.cast_signed().max(0).cast_unsigned(),
            })
        };
        let [old, new] =
            [before, now].map(|counts| counts.detours.get(&slot).copied().unwrap_or_default());
        Self {
            local: address(entry.local),
            peer: (entry.flags & SocketFlags::CONNECTED != 0).then(|| address(entry.peer)),
            paused: entry.flags & SocketFlags::PAUSED != 0,
            budget: entry.budget,
            queues: owner.queues.iter().filter_map(lane).collect(),
            detours: [0, 1, 2]
                .map(|reason| new[reason].saturating_sub(old[reason]))
                .into(),
        }
    }
}

impl Sample {
    fn rate(&self, events: u64) -> String {
        count((events as f64 / self.seconds.max(1e-9)).ceil() as u64)
    }

    fn show_process(&self, f: &mut fmt::Formatter<'_>, process: &Process) -> fmt::Result {
        let queues: Vec<u32> = process.queues.iter().map(|traffic| traffic.queue).collect();
        let mode = if process.zero_copy {
            "zero-copy"
        } else {
            "copy"
        };
        let name = process.name.escape_debug();
        writeln!(
            f,
            "\nProcess {} ({name}): {mode}, queues {}",
            process.pid,
            list(&queues)
        )?;
        if let Some(cause) = &process.unreadable {
            return writeln!(f, "{cause}");
        }
        let heading = [
            "socket",
            "queue",
            "redirected/s",
            "dropped/s",
            "waiting",
            "to kernel/s",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        let row = |socket: String, traffic: &Traffic| {
            let (redirected, dropped) = (traffic.redirected.into(), traffic.dropped_buffer_full);
            vec![
                socket,
                traffic.queue.to_string(),
                self.rate(redirected),
                self.rate(dropped),
            ]
        };
        for socket in &process.sockets {
            let peer = socket
                .peer
                .map(|peer| format!(" to {peer}"))
                .unwrap_or_default();
            let paused = if socket.paused {
                " (on the kernel)"
            } else {
                ""
            };
            let mut first = Some((
                format!("{}{peer}{paused}", socket.local),
                self.rate(socket.detours.total()),
            ));
            let is_busy = |lane: &&Lane| {
                lane.waiting > 0
                    || lane.traffic.redirected > 0
                    || lane.traffic.dropped_buffer_full > 0
            };
            let busy: Vec<&Lane> = socket.queues.iter().filter(is_busy).collect();
            for lane in socket
                .queues
                .first()
                .filter(|_| busy.is_empty())
                .into_iter()
                .chain(busy)
            {
                let (name, detours) = first.take().unwrap_or_default();
                let waiting = format!("{} of {}", lane.waiting, socket.budget);
                rows.push([row(name, &lane.traffic), vec![waiting, detours]].concat());
            }
        }
        rows.extend(
            process
                .queues
                .iter()
                .map(|traffic| row("all".into(), traffic)),
        );
        let Totals {
            dropped_buffer_full,
            detours,
        } = &process.since_opened;
        writeln!(
            f,
            "{}\nSince it opened: {} dropped; to the kernel, {} on other queues, {} past a full queue, {} too large",
            table(1, &rows),
            count(*dropped_buffer_full),
            count(detours.received_other_queue),
            count(detours.received_queue_full),
            count(detours.received_too_large),
        )
    }
}

impl Detours {
    fn total(&self) -> u64 {
        self.received_other_queue + self.received_queue_full + self.received_too_large
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let link = &self.link;
        writeln!(
            f,
            "{}{}, frames a second: {} received, {} missed, {} dropped, {} damaged; {} sent, {} dropped",
            self.interface.escape_debug(),
            if self.resident {
                " (resident program)"
            } else {
                ""
            },
            self.rate(link.received),
            self.rate(link.receive_missed),
            self.rate(link.receive_dropped),
            self.rate(link.receive_errors),
            self.rate(link.sent),
            self.rate(link.send_dropped),
        )?;
        if self.processes.is_empty() {
            writeln!(f, "No process uses xudp on it.")?;
        }
        self.processes
            .iter()
            .try_for_each(|process| self.show_process(f, process))?;
        let Some(xsks) = self.xsks.as_ref().filter(|xsks| !xsks.is_empty()) else {
            return Ok(());
        };
        let heading = [
            "AF_XDP queue",
            "dropped",
            "ring full",
            "fill ring empty",
            "invalid TX",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        rows.extend(xsks.iter().map(|xsk| {
            let counts = [
                xsk.queue.into(),
                xsk.rx_dropped,
                xsk.rx_ring_full,
                xsk.fill_ring_empty,
                xsk.tx_invalid,
            ];
            counts.map(count).to_vec()
        }));
        writeln!(f, "\n{}", table(1, &rows))
    }
}
