//! One end of the link with its stations.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use xudp::{FrameCounts, Interface, Mode, UdpSocket, Wait};
use xudp_cli::link::wildcard_for;
use xudp_testbed::{Cgroup, End, PATIENCE};

use crate::bans::{BANNED, Direction, Stranger, Subject};
use crate::receive;
use crate::station::{Station, Style};
use crate::wiring::QUEUES;

/// Little, so that queues run out of frames.
const MEMORY: usize = (QUEUES as usize) << 20;

#[derive(Clone, Copy, PartialEq)]
enum Binding {
    Address,
    Wildcard,
    Kernel,
}

/// The style, the way to wait, the binding, and whether it is IPv6.
const STATIONS: [(Style, Wait, Binding, bool); 11] = [
    (Style::Single, Wait::Adaptive, Binding::Address, false),
    (Style::Batch, Wait::Sleep, Binding::Address, false),
    (Style::Owned, Wait::Sleep, Binding::Address, false),
    (Style::EventLoop, Wait::Sleep, Binding::Address, false),
    (Style::Single, Wait::Sleep, Binding::Kernel, false),
    (Style::Split, Wait::Sleep, Binding::Address, true),
    (Style::Single, Wait::Sleep, Binding::Address, true),
    (Style::Owned, Wait::Adaptive, Binding::Address, true),
    (Style::Batch, Wait::Sleep, Binding::Kernel, true),
    (Style::Single, Wait::Sleep, Binding::Wildcard, false),
    (Style::EventLoop, Wait::Sleep, Binding::Wildcard, true),
];

pub struct Host {
    pub end: End,
    pub stations: Vec<Station>,
    pub stranger: Stranger,
    cgroup: Cgroup,
}

impl Host {
    pub fn open(end: &End, mode: Mode) -> Result<Self> {
        let start = |((style, wait, binding, is_v6), port)| {
            let ip: IpAddr = if is_v6 { end.v6.into() } else { end.v4.into() };
            let address = SocketAddr::new(ip, port);
            let builder = UdpSocket::builder().memory(MEMORY).wait(wait);
            // The first one's port is shared now and then.
            let builder = builder.reuse_address(port == 9000);
            let socket = match binding {
                Binding::Address => builder.mode(mode).bind(address),
                Binding::Wildcard => builder.mode(mode).bind((wildcard_for(address), port)),
                Binding::Kernel => builder.mode(Mode::Kernel).bind(address),
            }?;
            // Half of them run out of their own budget before the queue's.
            if port % 2 == 1 {
                socket.set_recv_buffer_size(24 << 10)?;
            }
            Station::start(socket, address, style)
        };
        let cgroup = Cgroup::new()?;
        let start_all = || {
            STATIONS
                .into_iter()
                .zip(9000..)
                .map(start)
                .collect::<Result<_, _>>()
        };
        Ok(Self {
            end: end.clone(),
            stations: cgroup.run(|| end.run(start_all))?,
            stranger: Stranger::on(end)?,
            cgroup,
        })
    }

    fn ipv4_stations(&self) -> impl Iterator<Item = &Station> {
        self.stations.iter().filter(|one| one.address.is_ipv4())
    }

    /// The interface, if the stations have opened it.
    fn interface(&self) -> Option<Interface> {
        let open = || {
            Interface::builder(&self.end.interface)
                .memory(MEMORY)
                .open()
                .ok()
        };
        let is_open = self.stations[0].socket.path().is_fast();
        is_open.then(|| self.end.run(open)).flatten()
    }

    pub fn frames(&self) -> Option<FrameCounts> {
        self.interface().map(|interface| interface.frames())
    }

    /// Frames that the veth has refused to take from this end.
    pub fn device_drops(&self) -> Result<u64> {
        let table = self
            .end
            .run(|| fs::read_to_string("/proc/thread-self/net/dev"))?;
        let name = format!("{}:", self.end.interface);
        let row = table.lines().find_map(|row| row.trim().strip_prefix(&name));
        let drops = row.and_then(|row| row.split_whitespace().nth(11)?.parse().ok());
        drops.context("reading the veth's counters")
    }

    /// Whether no socket is held back, and every frame is free or lent, as it must be once all
    /// datagrams are read and dropped.
    pub fn is_at_rest(&self) -> bool {
        let is_fast = |(station, (_, _, binding, _)): (&Station, _)| {
            binding == Binding::Kernel || station.socket.path().reason().is_none()
        };
        let are_home = |frames: FrameCounts| {
            frames.free() + frames.lent() == frames.total() && frames.unread() + frames.held() == 0
        };
        self.stations.iter().zip(STATIONS).all(is_fast) && self.frames().is_some_and(are_home)
    }
}

impl Subject for Host {
    fn end(&self) -> &End {
        &self.end
    }

    fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    fn provoke(&self, direction: Direction, stranger: &Stranger) -> Result<usize> {
        for station in self.ipv4_stations() {
            match direction {
                Direction::In => _ = stranger.socket.send_to(BANNED, station.address)?,
                // The policy may fail it.
                Direction::Out => _ = station.socket.send_to(BANNED, stranger.address),
            }
        }
        Ok(self.ipv4_stations().count())
    }

    /// With so many flows, one is behind the provocations on each queue.
    fn drain(&self, stranger: &Stranger) -> Result<()> {
        let sink = self
            .end
            .run(|| std::net::UdpSocket::bind((self.end.v4, 0)))?;
        sink.set_read_timeout(Some(PATIENCE))?;
        (0..40).try_for_each(|_| {
            stranger.neighbour()?.send_to(b"last", sink.local_addr()?)?;
            Ok(receive(&sink, &mut []).map(drop)?)
        })
    }

    fn excuse_drops(&self) {
        self.ipv4_stations()
            .for_each(|station| station.account().banned += 1);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some(interface) = self.interface() {
            interface.release();
        }
    }
}
