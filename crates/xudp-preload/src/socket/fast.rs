//! A socket while xudp has it.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use socket2::SockRef;
use xudp::{InterfacePath, UdpSocket, interpose};

use super::interfaces;
use super::options::{self, Wanted};
use crate::base::descriptors::borrow;
use crate::base::report::{Count, Record};
use crate::base::sync::lock;
use crate::base::{clock, profile};

/// The calls between two updates of the report. A process that is killed while it is busy loses them.
const REPORT_PERIOD: u64 = 1024;

pub struct Fast {
    pub socket: UdpSocket,
    /// xudp's duplicate of the program's descriptor.
    pub twin: RawFd,
    pub wanted: Wanted,
    pub port: u16,
    pub is_nonblocking: AtomicBool,
    /// In nanoseconds, or 0.
    read_timeout: AtomicU64,
    /// Whether it is connected to a peer that IPv6 carries.
    pub has_ipv6_peer: AtomicBool,
    pub has_segment_size: bool,
    /// For IPv4 and for IPv6.
    pub traffic_class: [AtomicU8; 2],
    /// Its count of drops, and the coarse time of that.
    drops: Mutex<(u32, u64)>,
    pub record: Option<&'static Record>,
    calls: AtomicU64,
    calls_reported: AtomicU64,
    reported: Mutex<Reported>,
}

/// What the report has of a socket.
#[derive(Default)]
struct Reported {
    counts: [u64; 5],
    /// Whether its path is fast for receives, and for sends.
    is_fast: [bool; 2],
    /// The datagrams that have gone the other way since that last changed.
    contrary: u64,
}

impl Fast {
    /// The error is the reason why the socket can never be fast. Its options are then as they were.
    pub fn adopt(
        fd: RawFd,
        local: SocketAddr,
        wanted: Wanted,
        record: Option<&'static Record>,
    ) -> Result<Self, String> {
        let twin = borrow(fd).try_clone_to_owned().map_err(|error| {
            format!("cannot duplicate the socket: {error}; raise the limit with `ulimit -n`")
        })?;
        let number = twin.as_raw_fd();
        let timestamps = wanted.has(options::TIMESTAMP) || wanted.has(options::TIMESTAMPNS);
        let adopter = interfaces::adopter()?;
        // The program may ask for these while a datagram is unread.
        options::set(fd, options::RECVTTL, 1);
        options::set(fd, options::RECVHOPLIMIT, 1);
        let adopted = adopter.adopt(twin.into(), profile::start() || timestamps);
        let socket = match adopted {
            Ok(socket) if interpose::may_be_fast(&socket) => Ok(socket),
            Ok(socket) => Err(socket.path().reason().map(ToString::to_string)),
            Err(error) => Err(Some(error.to_string())),
        };
        let socket = socket.map_err(|reason| {
            wanted.restore(fd);
            reason.unwrap_or_default()
        })?;
        let fast = Self {
            socket,
            twin: number,
            wanted,
            port: local.port(),
            is_nonblocking: Default::default(),
            read_timeout: Default::default(),
            has_ipv6_peer: Default::default(),
            has_segment_size: options::get(fd, (libc::IPPROTO_UDP, libc::UDP_SEGMENT)) != Some(0),
            drops: Default::default(),
            traffic_class: Default::default(),
            record,
            calls: Default::default(),
            calls_reported: Default::default(),
            reported: Default::default(),
        };
        fast.read_state();
        fast.report_path();
        lock(&fast.reported).counts[Count::Dropped as usize] = fast.socket.stats().dropped();
        Ok(fast)
    }

    /// Learns what the calls need to know of the twin.
    pub fn read_state(&self) {
        self.read_blocking();
        let peer = self.socket.peer_addr();
        let is_ipv6 = peer.is_ok_and(|peer| peer.ip().to_canonical().is_ipv6());
        self.has_ipv6_peer.store(is_ipv6, Relaxed);
        let names = [
            (libc::IPPROTO_IP, libc::IP_TOS),
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
        ];
        for (class, name) in self.traffic_class.iter().zip(names) {
            class.store(options::get(self.twin, name).unwrap_or(0) as u8, Relaxed);
        }
    }

    pub fn read_blocking(&self) {
        let is_nonblocking = SockRef::from(&borrow(self.twin)).nonblocking();
        (self.is_nonblocking).store(is_nonblocking.unwrap_or(false), Relaxed);
        let timeout = self.socket.read_timeout().ok().flatten();
        let nanos = timeout.map_or(0, |timeout| timeout.as_nanos().try_into().unwrap_or(0));
        self.read_timeout.store(nanos, Relaxed);
    }

    #[inline]
    pub fn read_timeout(&self) -> Option<Duration> {
        let nanos = self.read_timeout.load(Relaxed);
        (nanos != 0).then(|| Duration::from_nanos(nanos))
    }

    /// What `SO_RXQ_OVFL` tells. Asking is too slow to do for each datagram.
    pub fn drops(&self) -> u32 {
        let (mut drops, now) = (lock(&self.drops), clock::coarse_millis());
        if drops.1 != now {
            *drops = (self.socket.stats().dropped() as u32, now);
        }
        drops.0
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// Follows a call that has moved datagrams. Threads may lose each other's counts, which only
    /// pace the report.
    #[inline]
    pub fn note_call(&self) {
        let calls = self.calls() + 1;
        self.calls.store(calls, Relaxed);
        if calls.is_multiple_of(REPORT_PERIOD) {
            self.report_counts();
        }
    }

    /// Before a sleep, which is where most servers are killed.
    pub fn report_if_behind(&self) {
        if self.calls() != self.calls_reported.load(Relaxed) {
            self.report_counts();
        }
    }

    #[cold]
    pub fn report_counts(&self) {
        self.calls_reported.store(self.calls(), Relaxed);
        // Asking for the path is slow.
        if self.add_counts() {
            self.report_path();
        }
        profile::save(false);
    }

    /// Returns whether they cast doubt on the reported path: the datagrams against it have doubled.
    pub fn add_counts(&self) -> bool {
        let Some(record) = self.record else {
            return false;
        };
        let reported = &mut *lock(&self.reported);
        let stats = self.socket.stats();
        let [receives_fast, sends_fast] = reported.is_fast;
        let counts = [
            (Count::FastReceived, stats.fast_received(), !receives_fast),
            (
                Count::KernelReceived,
                stats.kernel_received(),
                receives_fast,
            ),
            (Count::FastSent, stats.fast_sent(), !sends_fast),
            (Count::KernelSent, stats.kernel_sent(), sends_fast),
            (Count::Dropped, stats.dropped(), false),
        ];
        let earlier = reported.contrary;
        for ((count, now, is_contrary), before) in counts.into_iter().zip(&mut reported.counts) {
            let more = now.saturating_sub(*before);
            record.add(count, more);
            *before += more;
            if is_contrary {
                reported.contrary += more;
            }
        }
        reported.contrary.leading_zeros() < (earlier | 7).leading_zeros()
    }

    fn report_path(&self) {
        let Some(record) = self.record else {
            return;
        };
        let path = self.socket.path();
        let is_fast = [InterfacePath::receive_reason, InterfacePath::send_reason].map(|reason| {
            path.is_fast() && path.interfaces().iter().all(|part| reason(part).is_none())
        });
        let mut reported = lock(&self.reported);
        if reported.is_fast != is_fast {
            (reported.is_fast, reported.contrary) = (is_fast, 0);
        }
        record.set_path(&path.to_string());
    }
}
