//! One path under test, and one round on it.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use socket2::SockRef;
use xudp::Builder;
use xudp_timing::{Clock, Ticks};

use super::stamped::{Exchange, Kind, Stamped};
use super::trip::Trip;
use crate::link::{Cpus, Link};
use crate::rr::{self, Contender, Ends, Plan};

/// A round's first exchanges meet cold caches and new threads, and are left out.
const WARM_UP: usize = 64;
/// Short, so that paths and rounds with and without probes meet the same machine.
pub(super) const ROUND_TRIPS: usize = 1024;
pub(super) const EXCHANGES: usize = WARM_UP + ROUND_TRIPS;
/// Ends a round on a slow link. It also bounds how far NTP bends the monotonic clock within one.
const LONGEST_ROUND: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) enum Subject {
    BothEnds(Box<Ends<Stamped>>),
    Client(Box<Stamped>),
}

/// Makes one of the kernel's kinds from a socket.
pub(super) type KernelKind = fn(UdpSocket) -> Kind;

impl Subject {
    pub fn kernel_on(link: Link, kind: KernelKind) -> io::Result<Self> {
        Ok(Self::both(Ends::kernel(link)?, kind))
    }

    pub fn xudp_on(link: Link, builder: &Builder) -> io::Result<Self> {
        Ok(Self::both(Ends::xudp(link, builder)?, Kind::Xudp))
    }

    fn both<S>(
        Ends {
            client,
            server,
            link,
            ..
        }: Ends<S>,
        kind: fn(S) -> Kind,
    ) -> Self {
        let [client, server] = [client, server].map(|socket| Stamped::new(kind(socket), EXCHANGES));
        Self::BothEnds(Box::new(Ends {
            client,
            server,
            path: Stamped::path,
            link,
        }))
    }

    pub fn kernel_to(local: SocketAddr, peer: SocketAddr, kind: KernelKind) -> io::Result<Self> {
        let socket = UdpSocket::bind(local)?;
        socket.connect(peer)?;
        Ok(Self::Client(Box::new(Stamped::new(
            kind(socket),
            EXCHANGES,
        ))))
    }

    pub fn xudp_to(local: SocketAddr, peer: SocketAddr, builder: &Builder) -> anyhow::Result<Self> {
        Ok(Self::Client(Box::new(Stamped::new(
            Kind::Xudp(crate::link::connect(builder, local, peer)?),
            EXCHANGES,
        ))))
    }

    pub fn client(&self) -> &Stamped {
        match self {
            Self::BothEnds(ends) => &ends.client,
            Self::Client(client) => client,
        }
    }

    /// The path in words, and whether all timed ends are on AF_XDP.
    pub fn path(&self) -> io::Result<(String, bool)> {
        match self {
            Self::BothEnds(ends) => ends
                .evidence()
                .map(|evidence| (evidence.path, evidence.fast)),
            Self::Client(client) => Ok(client.path()),
        }
    }

    /// The kernel's names for the client's and the server's socket; 0 where there is none.
    pub fn cookies(&self) -> io::Result<[u64; 2]> {
        let cookie = |end: &Stamped| match &end.kind {
            Kind::Blocking(socket) | Kind::Spinning(socket) => SockRef::from(socket).cookie(),
            Kind::Xudp(_) => Ok(0),
        };
        match self {
            Self::BothEnds(ends) => Ok([cookie(&ends.client)?, cookie(&ends.server)?]),
            Self::Client(client) => Ok([cookie(client)?, 0]),
        }
    }

    /// Up to `count` round trips of `size` bytes, after a warm-up.
    pub fn round(
        &mut self,
        size: usize,
        count: usize,
        cpus: Cpus,
        stop: &AtomicBool,
    ) -> Result<Round> {
        let plan = Plan {
            count: (WARM_UP + count.min(ROUND_TRIPS)) as u64,
            ..Plan::echo(size, LONGEST_ROUND)
        };
        let clock = Clock::new();
        let before = clock.now_with_monotonic();
        let (outcome, mut client, server) = match self {
            Self::BothEnds(ends) => (
                ends.round(&plan, cpus, stop)?,
                ends.client.take(),
                Some(ends.server.take()),
            ),
            Self::Client(client) => (
                rr::run_pinned(&mut **client, &plan, Some(cpus.client), stop)?,
                client.take(),
                None,
            ),
        };
        let bridge = Bridge([before, clock.now_with_monotonic()]);
        // After a late or foreign datagram it is unknown which reply belongs to which request.
        let confused = outcome.late + outcome.duplicates + outcome.stray > 0;
        let warm_up = if confused {
            client.len()
        } else {
            WARM_UP.min(client.len() / 2)
        };
        client.drain(..warm_up);
        Ok(Round {
            lost: outcome.lost() + outcome.late,
            confused,
            bridge,
            client,
            server,
        })
    }
}

/// Converts ticks to `CLOCK_MONOTONIC`, between two instants that are known on both clocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bridge([(Ticks, u64); 2]);

impl Bridge {
    pub fn nanos(&self, ticks: Ticks) -> u64 {
        let [(first_ticks, first), (last_ticks, last)] = self.0;
        let since = |ticks: Ticks| ticks.raw().wrapping_sub(first_ticks.raw()) as i64 as f64;
        let rate = last.saturating_sub(first) as f64 / since(last_ticks).max(1.0);
        first.saturating_add_signed((since(ticks) * rate).round() as i64)
    }
}

/// What the application saw of one round.
pub(super) struct Round {
    pub lost: u64,
    /// Its samples were dropped, because requests and replies could not be matched.
    pub confused: bool,
    pub bridge: Bridge,
    client: Vec<Exchange>,
    server: Option<Vec<Exchange>>,
}

impl Round {
    pub fn round_trips(&self) -> impl Iterator<Item = u64> {
        let nanos = |ticks| self.bridge.nanos(ticks);
        self.client.iter().map(move |exchange| {
            nanos(exchange.receive.end).saturating_sub(nanos(exchange.send.start))
        })
    }

    /// The trips in their order, and how many round trips had times that contradict each other.
    pub fn trips(&self) -> (Vec<Trip>, u64) {
        let trip = |(from, sender): (usize, &Exchange), (to, receiver): (usize, &Exchange)| {
            let ticks = [
                sender.send.start,
                sender.send.end,
                receiver.receive.start,
                receiver.receive.end,
            ];
            let [start, sent, asked, end] = ticks.map(|ticks| self.bridge.nanos(ticks));
            Trip {
                from,
                to,
                start,
                sent,
                asked,
                end,
            }
        };
        let (mut trips, mut backwards) = (Vec::new(), 0);
        for client in &self.client {
            let (start, end) = (client.send.start, client.receive.end);
            let Some(servers) = &self.server else {
                match start <= end {
                    true => trips.push(trip((0, client), (0, client))),
                    false => backwards += 1,
                }
                continue;
            };
            let server = servers.get(servers.partition_point(|server| server.receive.end < start));
            match server.filter(|server| server.receive.end <= end) {
                Some(server) => trips.extend([
                    trip((0, client), (1, server)),
                    trip((1, server), (0, client)),
                ]),
                None => backwards += 1,
            }
        }
        (trips, backwards)
    }
}

#[cfg(test)]
mod tests {
    use super::super::stamped::Call;
    use super::*;

    fn exchange(send: [u64; 2], receive: [u64; 2]) -> Exchange {
        let call = |[start, end]: [u64; 2]| Call {
            start: Ticks::from_raw(start),
            end: Ticks::from_raw(end),
        };
        Exchange {
            send: call(send),
            receive: call(receive),
        }
    }

    #[test]
    fn two_trips_make_a_round_trip_and_impossible_ones_are_counted() {
        let round = Round {
            lost: 0,
            confused: false,
            bridge: Bridge([(Ticks::from_raw(0), 5000), (Ticks::from_raw(2000), 6000)]),
            client: vec![
                exchange([100, 140], [140, 300]),
                exchange([400, 440], [440, 600]),
            ],
            // The first belongs to the warm-up; the last comes from a CPU whose counter is ahead.
            server: Some(vec![
                exchange([50, 60], [0, 50]),
                exchange([180, 320], [60, 180]),
                exchange([900, 920], [320, 900]),
            ]),
        };
        let (trips, backwards) = round.trips();
        let trips: Vec<_> = trips
            .iter()
            .map(|trip| (trip.from, trip.start, trip.end))
            .collect();
        assert_eq!(
            (trips, backwards),
            (vec![(0, 5050, 5090), (1, 5090, 5150)], 1)
        );
        assert_eq!(round.round_trips().next(), Some(100));
    }
}
