//! The built-in pair of hosts: two namespaces on a veth, or loopback where that is not allowed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{env, io};

use anyhow::Context;
use xudp::{Builder, Mode, Reason, ReasonKind};
use xudp_testbed::{End, Pair, allowed_cpus, privileged};

/// One of a [`Link`]'s two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that answers or receives.
    Server,
    /// The one that asks or sends.
    Client,
}

/// Two hosts that reach each other and nothing else. Nothing of it outlives the process.
#[derive(Debug)]
pub struct Link {
    pair: Option<Pair>,
    ipv6: bool,
}

impl Link {
    /// Two new namespaces, or loopback without the privileges for them.
    pub fn new() -> io::Result<Self> {
        let pair = privileged().then(|| Pair::builder().veth().build());
        Ok(Self {
            pair: pair.transpose()?,
            ipv6: false,
        })
    }

    /// A link on a pair of the caller's making.
    pub fn on(pair: Pair) -> Self {
        Self {
            pair: Some(pair),
            ipv6: false,
        }
    }

    /// Chooses the family of the addresses.
    #[must_use]
    pub fn ipv6(mut self, ipv6: bool) -> Self {
        self.ipv6 = ipv6;
        self
    }

    /// A side's interface and namespace, or `None` on loopback.
    pub fn end(&self, side: Side) -> Option<&End> {
        self.pair.as_ref().map(|pair| match side {
            Side::Server => &pair.a,
            Side::Client => &pair.b,
        })
    }

    /// A side's address.
    pub fn ip(&self, side: Side) -> IpAddr {
        match (self.end(side), self.ipv6) {
            (Some(end), false) => end.v4.into(),
            (Some(end), true) => end.v6.into(),
            (None, false) => Ipv4Addr::LOCALHOST.into(),
            (None, true) => Ipv6Addr::LOCALHOST.into(),
        }
    }

    /// Runs `work` on a side. Sockets that it makes stay there.
    pub fn run<T: Send>(&self, side: Side, work: impl FnOnce() -> T + Send) -> T {
        match self.end(side) {
            Some(end) => end.run(work),
            None => work(),
        }
    }

    /// Binds an xudp socket to a free port of a side.
    pub fn bind(&self, side: Side, builder: &Builder) -> io::Result<xudp::UdpSocket> {
        // Either setting overrules `XUDP_INTERFACE`, which names one of the machine's own.
        let builder = match self.end(side) {
            Some(end) => builder.clone().interface(&end.interface),
            None => builder.clone().mode(Mode::Kernel),
        };
        self.run(side, || builder.bind((self.ip(side), 0)))
    }

    /// Binds a kernel socket to a free port of a side.
    pub fn bind_kernel(&self, side: Side) -> io::Result<std::net::UdpSocket> {
        self.run(side, || std::net::UdpSocket::bind((self.ip(side), 0)))
    }

    /// The datagrams that the kernel's UDP has sent and delivered on both sides, by its own count.
    /// `None` on loopback, where other programs count too.
    pub fn kernel_datagrams(&self) -> io::Result<Option<u64>> {
        let Some(pair) = &self.pair else {
            return Ok(None);
        };
        let (a, b) = (pair.a.udp_counters()?, pair.b.udp_counters()?);
        Ok(Some(
            a.in_datagrams + a.out_datagrams + b.in_datagrams + b.out_datagrams,
        ))
    }

    /// What [`Link::new`] gives in this process, in words.
    pub fn describe() -> &'static str {
        if privileged() {
            "a veth pair between two namespaces"
        } else {
            "loopback"
        }
    }
}

/// For a process that only got loopback: what its figures mean, and the command for the real thing.
pub fn unprivileged_notice() -> Option<String> {
    if privileged() {
        return None;
    }
    let program = env::current_exe().unwrap_or_else(|_| "xudp".into());
    let words = [program.into_os_string()]
        .into_iter()
        .chain(env::args_os().skip(1));
    let words: Vec<String> = words
        .map(|word| xudp_host::quoted(&word.to_string_lossy()).into_owned())
        .collect();
    Some(format!(
        "These figures are the kernel's UDP on loopback: namespaces and AF_XDP need root (in a \
         container, CAP_SYS_ADMIN, CAP_NET_ADMIN and CAP_NET_RAW).\nFor the fast path, run:\n  sudo {}",
        words.join(" ")
    ))
}

/// The wildcard address of `peer`'s family.
pub fn wildcard_for(peer: SocketAddr) -> IpAddr {
    match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// A socket on `local` that is connected to `peer`.
pub fn connect(
    builder: &Builder,
    local: SocketAddr,
    peer: SocketAddr,
) -> anyhow::Result<xudp::UdpSocket> {
    let (unbound, unreachable) = (
        || format!("cannot bind {local}"),
        || format!("cannot reach {peer}"),
    );
    let kind = |error: &io::Error| Some(error.get_ref()?.downcast_ref::<Reason>()?.kind());
    match builder.bind(local) {
        // The mode insists, and most firewalls clear a client only once it is connected.
        Err(error) if kind(&error) == Some(ReasonKind::Firewall) => {
            let socket = std::net::UdpSocket::bind(local).with_context(unbound)?;
            socket.connect(peer).with_context(unreachable)?;
            builder.from_std(socket).with_context(unbound)
        }
        bound => {
            let socket = bound.with_context(unbound)?;
            socket.connect(peer).with_context(unreachable)?;
            Ok(socket)
        }
    }
}

/// The local address that the route to `peer` gives, with port 0. Nothing is sent.
pub fn source_for(peer: SocketAddr) -> io::Result<SocketAddr> {
    let probe = std::net::UdpSocket::bind((wildcard_for(peer), 0))?;
    probe.connect(peer)?;
    let mut source = probe.local_addr()?;
    source.set_port(0);
    Ok(source)
}

/// The CPUs that the two sides of a link are pinned to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpus {
    /// The client's.
    pub client: usize,
    /// The server's.
    pub server: usize,
}

impl Cpus {
    /// The chosen CPUs, and for the others the last that this thread may use, since interrupts
    /// gather on the first. They are the same only if chosen so or if there is no other.
    pub fn choose(client: Option<usize>, server: Option<usize>) -> io::Result<Self> {
        let allowed = allowed_cpus()?;
        let last_but = |taken: Option<usize>| {
            let free = allowed.iter().copied().rfind(|&cpu| Some(cpu) != taken);
            free.or(taken).unwrap_or(0)
        };
        let client = client.unwrap_or_else(|| last_but(server));
        let server = server.unwrap_or_else(|| last_but(Some(client)));
        Ok(Self { client, server })
    }

    /// Whether both sides share one CPU, where spinning only starves the other.
    pub fn shared(self) -> bool {
        self.client == self.server
    }
}
