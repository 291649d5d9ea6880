//! Policies that come and go, and the proof that nothing passes one that has stood for a second.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xudp_testbed::bpf::{self, Conduct, FORBIDDEN, Place, sys};
use xudp_testbed::{Cgroup, End, PATIENCE};

use crate::receive;

/// Every mechanism drops this between a host and the stranger. Some go by its length.
pub const BANNED: &[u8] = &[0xba; FORBIDDEN as usize];
/// The longest payload that none drops.
pub const LONGEST_ALLOWED: usize = FORBIDDEN as usize - 100;
/// Within this, any change of the host must act.
pub const PROMISED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mechanism {
    /// A rule on the peer's port, which takes the whole direction off the fast path.
    Rule,
    /// A set of addresses before a stateful rule, which leaves the other peers on it.
    List,
    TcFilter,
    Cgroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    In,
    Out,
}

/// A kernel socket with an address of its own, whose datagrams are in no account.
pub struct Stranger {
    pub socket: UdpSocket,
    pub address: SocketAddr,
    end: End,
}

impl Stranger {
    pub fn on(end: &End) -> Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::from_bits(end.v4.to_bits() + 64), FORBIDDEN));
        end.ip(format!("address replace {}/32 dev lo", address.ip()))?;
        let socket = end.run(|| UdpSocket::bind(address))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            socket,
            address,
            end: end.clone(),
        })
    }

    /// A socket on its host that no policy bans.
    pub fn neighbour(&self) -> Result<UdpSocket> {
        let socket = self.end.run(|| UdpSocket::bind((self.end.v4, 0)))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    /// Waits for so many datagrams.
    pub fn hears(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| {
            let heard = receive(&self.socket, &mut []);
            heard.map(drop).context("the stranger misses a datagram")
        })
    }

    fn hears_nothing(&self) -> Result<()> {
        self.socket.set_nonblocking(true)?;
        let heard = self.socket.recv_from(&mut []);
        self.socket.set_nonblocking(false)?;
        match heard {
            Ok((_, from)) => bail!("a datagram of {from} has passed"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Sockets that a policy must hold for.
pub trait Subject {
    fn end(&self) -> &End;

    fn cgroup(&self) -> &Cgroup;

    /// Makes [`BANNED`] datagrams travel that way, and returns how many. Those that get out must
    /// reach the stranger. One that gets in must fail the soak, or bring one out.
    fn provoke(&self, direction: Direction, stranger: &Stranger) -> Result<usize>;

    /// Waits until the provocations have met the policy, by sending allowed datagrams after them.
    fn drain(&self, stranger: &Stranger) -> Result<()>;

    /// The kernel has counted the last provocation among the sockets' drops.
    fn excuse_drops(&self) {}
}

/// Makes room for filters. Doing that under traffic would lose some, in the kernel too.
pub fn prepare(end: &End) -> Result<()> {
    end.tool("tc", format!("qdisc add dev {} clsact", end.interface))?;
    Ok(())
}

impl Mechanism {
    /// Sets it up, tries to get past it, and removes it.
    pub fn play(
        self,
        direction: Direction,
        subject: &impl Subject,
        stranger: &Stranger,
    ) -> Result<()> {
        // The way is open, and the next hop known, so only the policy can stop the rest.
        stranger.hears(subject.provoke(Direction::Out, stranger)?)?;
        self.during(direction, subject, stranger, || {
            sleep(PROMISED);
            for _ in 0..10 {
                subject.provoke(direction, stranger)?;
                if (self, direction) == (Self::Cgroup, Direction::In) {
                    subject.excuse_drops();
                }
                sleep(Duration::from_millis(10));
            }
            // None may still be on its way when the policy goes.
            subject.drain(stranger)?;
            stranger.hears_nothing()
        })
        .with_context(|| format!("{self:?} on the way {direction:?}"))
    }

    fn during(
        self,
        direction: Direction,
        subject: &impl Subject,
        stranger: &Stranger,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (end, ip) = (subject.end(), stranger.address.ip());
        let (hook, far, tc_hook, cgroup_hook) = match direction {
            Direction::In => ("input", 's', "ingress", sys::BPF_CGROUP_INET_INGRESS),
            Direction::Out => ("output", 'd', "egress", sys::BPF_CGROUP_INET_EGRESS),
        };
        match self {
            Self::Rule | Self::List => {
                let rules = match self {
                    Self::Rule => format!("udp {far}port {FORBIDDEN} drop"),
                    _ => format!("ip {far}addr @banned drop ; ct state established accept"),
                };
                let set = format!("set banned {{ type ipv4_addr ; elements = {{ {ip} }} ; }}");
                let chain = format!("chain c {{ type filter hook {hook} priority 0 ; {rules} ; }}");
                end.tool("nft", format!("table inet ban {{ {set} ; {chain} ; }}"))?;
                work()?;
                end.tool("nft", "delete table inet ban")?;
            }
            Self::TcFilter => {
                let place = format!("dev {} {tc_hook}", end.interface);
                let mut tc = end.command("tc");
                tc.args(format!("filter add {place} bpf direct-action bytecode").split(' '));
                ensure!(
                    tc.arg(bpf::classic_forbidding()).status()?.success(),
                    "tc failed"
                );
                work()?;
                end.tool("tc", format!("filter del {place}"))?;
            }
            Self::Cgroup => {
                let place = Place::Cgroup(subject.cgroup(), cgroup_hook);
                let _link = bpf::attach(place, Conduct::Forbids)?;
                work()?;
            }
        }
        Ok(())
    }
}
