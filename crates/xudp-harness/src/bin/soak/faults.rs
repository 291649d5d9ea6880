//! What goes wrong while the traffic runs.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xudp::{Mode, UdpSocket};

use crate::bans::{Direction, Mechanism, PROMISED};
use crate::dice::Dice;
use crate::guests::{Guest, Role};
use crate::host::Host;
use crate::preloaded::Preloaded;
use crate::wiring::{Kind, QUEUES, Wiring};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    None,
    /// One socket is flooded, and does not read.
    Stall,
    /// Sockets are bound and dropped with datagrams unread.
    Churn,
    /// Rules that touch every datagram and drop none.
    Firewall,
    /// A policy that drops a stranger's datagrams, also on the preloaded program's host.
    Ban(Mechanism, Direction),
    /// A second process connects a kernel socket on a station's port.
    SharedPort,
    /// They are forgotten just before the round: the kernel drops, uncounted, a datagram whose
    /// neighbour is deleted under it.
    Neighbours,
    Routes,
    Steering,
    Fork,
    /// Between two rounds, an interface closes with all its sockets and opens again.
    Reopen,
    /// The same, but another process has the interface until it exits or is killed.
    Takeover,
    LinkDown,
    Address,
    Mtu,
    Failover,
}

/// What a fault acts on.
pub struct Stage<'a> {
    pub host: &'a Host,
    pub other: &'a Host,
    pub wiring: &'a Wiring,
    pub preloaded: &'a Preloaded,
    /// The process that is to be taken over from.
    pub holder: Option<Guest>,
}

impl Fault {
    pub fn all() -> Vec<Self> {
        let mut all = vec![
            Self::None,
            Self::Stall,
            Self::Churn,
            Self::Firewall,
            Self::SharedPort,
            Self::Neighbours,
            Self::Routes,
            Self::Steering,
            Self::Fork,
            Self::Reopen,
            Self::Takeover,
            Self::LinkDown,
            Self::Address,
            Self::Mtu,
            Self::Failover,
        ];
        for mechanism in [
            Mechanism::Rule,
            Mechanism::List,
            Mechanism::TcFilter,
            Mechanism::Cgroup,
        ] {
            all.extend([Direction::In, Direction::Out].map(|way| Self::Ban(mechanism, way)));
        }
        all
    }

    pub fn suits(self, kind: Kind) -> bool {
        match self {
            Self::Steering => kind == Kind::Queues,
            Self::Failover => kind == Kind::Bond,
            _ => true,
        }
    }

    /// Whether the network itself loses datagrams, as it would a kernel socket's.
    pub fn disturbs_link(self) -> bool {
        matches!(
            self,
            Self::LinkDown | Self::Address | Self::Mtu | Self::Failover
        )
    }

    /// Brings the fault about and ends it. Returns when the cure began.
    pub fn play(self, stage: Stage<'_>, dice: &mut Dice) -> Result<Instant> {
        let Stage {
            host,
            other,
            preloaded,
            ..
        } = stage;
        let (end, name) = (&host.end, &host.end.interface);
        sleep(Duration::from_millis(dice.below(100) as u64));
        let lasting = Duration::from_millis(dice.below(200) as u64);
        let for_a_while = |tool, begin: &str, cure: &str| {
            end.tool(tool, begin)?;
            sleep(lasting);
            let cured = Instant::now();
            end.tool(tool, cure)?;
            Ok(cured)
        };
        let address = format!("{}/24 broadcast + dev {name}", end.v4);
        match self {
            Self::None | Self::Stall | Self::Neighbours | Self::Reopen => {}
            Self::Churn => churn(host, other)?,
            Self::Firewall => {
                let begin = "table inet soak { \
                    chain in { type filter hook input priority 0 ; meta mark set 0 ; } ; \
                    chain out { type filter hook output priority 0 ; meta mark set 0 ; } ; }";
                return for_a_while("nft", begin, "delete table inet soak");
            }
            Self::Ban(mechanism, direction) => {
                thread::scope(|scope| {
                    let there = || mechanism.play(direction, preloaded, &preloaded.stranger);
                    let there = scope.spawn(there);
                    mechanism.play(direction, host, &other.stranger)?;
                    there.join().expect("the ban panicked")
                })?;
            }
            Self::SharedPort => share_port(host, other)?,
            Self::Takeover => {
                sleep(lasting);
                let ending = [Guest::end, Guest::kill][dice.below(2)];
                stage.holder.map_or(Ok(()), ending)?;
            }
            Self::Failover => stage.wiring.fail_over(|| sleep(lasting))?,
            Self::Routes => {
                let route = format!("{}/32 dev {name} mtu 1000", other.end.v4);
                return for_a_while(
                    "ip",
                    &format!("route add {route}"),
                    &format!("route del {route}"),
                );
            }
            Self::Steering => end.send_on_queue(dice.below(QUEUES as usize) as u32)?,
            Self::Fork => ensure!(end.command("true").status()?.success(), "a child failed"),
            Self::LinkDown => {
                return for_a_while(
                    "ip",
                    &format!("link set {name} down"),
                    &format!("link set {name} up"),
                );
            }
            Self::Address => {
                return for_a_while(
                    "ip",
                    &format!("address del {address}"),
                    &format!("address add {address}"),
                );
            }
            Self::Mtu => {
                let mtu = |mtu| format!("link set {name} mtu {mtu}");
                return for_a_while("ip", &mtu(*dice.pick(&[1280, 3000])), &mtu(1500));
            }
        }
        Ok(Instant::now())
    }
}

/// The station must leave that socket its peer's datagrams, and keep all others.
fn share_port(host: &Host, other: &Host) -> Result<()> {
    let (shared, stranger) = (host.stations[0].address, &other.stranger);
    let sharer = Guest::start(&host.end, Role::Sharer(shared, stranger.address), None)?;
    sleep(PROMISED);
    for _ in 0..20 {
        stranger.socket.send_to(b"for the other process", shared)?;
        stranger.hears(1)?;
    }
    sharer.end()
}

fn churn(host: &Host, other: &Host) -> Result<()> {
    let sender = other
        .end
        .run(|| std::net::UdpSocket::bind((other.end.v4, 0)))?;
    host.end.run(|| {
        for _ in 0..50 {
            let socket = UdpSocket::builder()
                .mode(Mode::Required)
                .bind((host.end.v4, 0))?;
            sender.send_to(b"never read", socket.local_addr()?)?;
        }
        Ok(())
    })
}
