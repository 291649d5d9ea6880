//! Two hosts, and the rounds of traffic between them.

use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xudp::Mode;

use crate::bans::LONGEST_ALLOWED;
use crate::dice::Dice;
use crate::faults::{Fault, Stage};
use crate::guests::{Guest, Role};
use crate::host::Host;
use crate::patiently;
use crate::preloaded::Preloaded;
use crate::station::{LONGEST, Station};
use crate::totals::Totals;
use crate::traffic::Traffic;
use crate::wiring::{Kind, Wiring};

const BURSTS_PER_ROUND: usize = 24;
const LONGEST_BURST: usize = 64;
const BURST_PAUSE: Duration = Duration::from_millis(20);

pub struct Link {
    pub hosts: Vec<Host>,
    pub wiring: Wiring,
}

impl Link {
    pub fn new(kind: Kind) -> Result<Self> {
        let wiring = Wiring::new(kind)?;
        let hosts = wiring
            .ends
            .iter()
            .map(|end| Host::open(end, Mode::Required));
        Ok(Self {
            hosts: hosts.collect::<Result<_>>()?,
            wiring,
        })
    }

    fn stations(&self) -> impl Iterator<Item = &Station> {
        self.hosts.iter().flat_map(|host| &host.stations)
    }

    fn device_drops(&self) -> Result<u64> {
        self.hosts.iter().map(Host::device_drops).sum()
    }

    /// Closes a host and opens it again. For a takeover, another process gets its interface first.
    fn reopen(&mut self, fault: Fault, totals: &mut Totals) -> Result<Option<Guest>> {
        // Always the same host, so that the other's sockets live for the whole run.
        totals.add(&self.hosts.remove(1))?;
        let end = &self.wiring.ends[1];
        if fault == Fault::Reopen {
            self.hosts.push(Host::open(end, Mode::Required)?);
            return Ok(None);
        }
        let holder = Guest::start(end, Role::Holder((end.v4, 0).into()), None)?;
        self.hosts.push(Host::open(end, Mode::Auto)?);
        let path = self.hosts[1].stations[0].socket.path();
        ensure!(!path.is_fast(), "two processes have one interface: {path}");
        Ok(Some(holder))
    }

    pub fn round(
        &mut self,
        fault: Fault,
        mut dice: Dice,
        preloaded: &Preloaded,
        traffic: &mut Traffic,
        totals: &mut Totals,
    ) -> Result<()> {
        *totals.faults.entry(fault).or_default() += 1;
        let holder = match fault {
            Fault::Reopen | Fault::Takeover => self.reopen(fault, totals)?,
            _ => None,
        };
        let device_drops = self.device_drops()?;
        let side = dice.below(2);
        let (host, other) = (&self.hosts[side], &self.hosts[1 - side]);
        if fault == Fault::Neighbours {
            host.end
                .ip(format!("neighbour flush dev {}", host.end.interface))?;
        }
        let keeps_order = self.wiring.kind != Kind::Queues && !fault.disturbs_link();
        self.stations()
            .for_each(|station| station.expect_order(keeps_order));
        let stalled = (fault == Fault::Stall).then(|| dice.pick(&host.stations));
        traffic.may_fail = fault.disturbs_link();
        traffic.longest = match fault {
            Fault::Ban(..) => LONGEST_ALLOWED,
            _ => LONGEST,
        };
        stalled.inspect(|station| station.stall(true));
        let stage = Stage {
            host,
            other,
            wiring: &self.wiring,
            preloaded,
            holder,
        };
        thread::scope(|scope| {
            let player = scope.spawn(|| fault.play(stage, &mut dice));
            let mut bursts = 0;
            // After a disturbance, the time to recover is measured instead.
            while !player.is_finished() || bursts < BURSTS_PER_ROUND && !fault.disturbs_link() {
                let &(from, to) = traffic.dice.pick(&[(host, other), (other, host)]);
                let (to, count) = (
                    traffic.dice.pick(&to.stations),
                    1 + traffic.dice.below(LONGEST_BURST),
                );
                traffic.burst(from, to, count)?;
                stalled.map_or(Ok(()), |station| {
                    traffic.burst(other, station, LONGEST_BURST)
                })?;
                let first = totals.echoed;
                totals.echoed += 1 + count as u64 / 4;
                preloaded.exchange(first..totals.echoed)?;
                bursts += 1;
                ensure!(bursts < 10_000, "the fault does not end");
                sleep(BURST_PAUSE);
            }
            let cured = player.join().expect("the fault panicked")?;
            stalled.inspect(|station| station.stall(false));
            await_fast_path(traffic, [host, other]).with_context(|| self.describe())?;
            (totals.recoveries).extend((fault == Fault::LinkDown).then(|| cured.elapsed()));
            match fault.disturbs_link() {
                true => await_every_station(traffic, [host, other]),
                false => Ok(()),
            }
        })?;
        preloaded.await_fast_path(&mut totals.echoed)?;
        self.settle(fault.disturbs_link(), device_drops, totals)
    }

    /// Waits until the books balance, and closes them.
    fn settle(
        &self,
        was_disturbed: bool,
        earlier_device_drops: u64,
        totals: &mut Totals,
    ) -> Result<()> {
        let unexplained = |station: &Station| {
            let dropped = station.dropped();
            let mut account = station.account();
            account.held.clear();
            if let Some(fault) = &account.fault {
                bail!("{} ({:?}): {fault}", station.address, station.style);
            }
            let missing = account.on_the_way.len() as u64;
            missing
                .checked_sub(dropped - account.dropped)
                .with_context(|| {
                    format!(
                        "{} counts more drops than the {missing} datagrams that it misses",
                        station.address
                    )
                })
        };
        let balanced = patiently("every datagram is delivered or counted", || {
            let missing = self.stations().map(unexplained).sum::<Result<u64>>()?;
            Ok(was_disturbed
                || missing == 0
                || missing <= self.device_drops()? - earlier_device_drops)
        });
        balanced.with_context(|| self.describe())?;
        let mut lost = 0;
        for station in self.stations() {
            let dropped = station.dropped();
            let account = &mut *station.account();
            let missing = account.on_the_way.len() as u64 - (dropped - account.dropped);
            account.dropped = dropped;
            if missing > 0 {
                account.given_up = std::mem::take(&mut account.on_the_way);
            }
            account.on_the_way = Default::default();
            lost += missing;
        }
        match was_disturbed {
            true => totals.lost_on_disturbed_link += lost,
            false => totals.dropped_by_veth += lost,
        }
        let at_rest = patiently(
            "every socket is fast, every frame is home, and the counters agree with the readers",
            || {
                let agrees = |station: &Station| {
                    let (stats, mut account) = (station.socket.stats(), station.account());
                    account.held.clear();
                    stats.fast_received() + stats.kernel_received() == account.delivered
                };
                Ok(self.stations().all(agrees) && self.hosts.iter().all(Host::is_at_rest))
            },
        );
        at_rest.with_context(|| self.describe())
    }

    fn describe(&self) -> String {
        let line = |station: &Station| {
            let (path, stats) = (station.socket.path(), station.socket.stats());
            let missing = station.account().on_the_way.len();
            format!(
                "\n{} ({:?}) misses {missing}; {path}; {stats}",
                station.address, station.style
            )
        };
        let frames = self
            .hosts
            .iter()
            .map(|host| format!("\n{:?}", host.frames()));
        self.stations().map(line).chain(frames).collect()
    }
}

/// Sends both ways until both first stations have sent and received on the fast path. It does not
/// ask for the path, which would do the monitor's work.
fn await_fast_path(traffic: &mut Traffic, [a, b]: [&Host; 2]) -> Result<()> {
    let counts = || {
        let stats = [a, b].map(|host| host.stations[0].socket.stats());
        stats
            .map(|stats| [stats.fast_sent(), stats.fast_received()])
            .concat()
    };
    let before = counts();
    patiently("the fast path is back", || {
        traffic.send(a, &a.stations[0], &b.stations[0], 1)?;
        traffic.send(b, &b.stations[0], &a.stations[0], 1)?;
        Ok(counts()
            .iter()
            .zip(&before)
            .all(|(now, before)| now > before))
    })
}

/// Sends to all stations until the link carries a datagram to each.
fn await_every_station(traffic: &mut Traffic, [a, b]: [&Host; 2]) -> Result<()> {
    for (from, to) in [(a, b), (b, a)] {
        to.end.wait_until_ready()?;
        for station in &to.stations {
            let first = traffic.next_serial();
            let mut accepted = 0;
            patiently("every station is reachable", || {
                let mut account = station.account();
                account.held.clear();
                let missing = account
                    .on_the_way
                    .keys()
                    .filter(|&&serial| serial >= first)
                    .count();
                drop(account);
                if (missing as u64) < accepted {
                    return Ok(true);
                }
                let before = traffic.sent;
                traffic.burst(from, station, 1)?;
                accepted += traffic.sent - before;
                Ok(false)
            })?;
        }
    }
    Ok(())
}
