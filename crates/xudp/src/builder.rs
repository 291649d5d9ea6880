//! Choosing settings, and binding.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use crate::engine::Engine;
use crate::twin::{Twin, system};
use crate::types::settings::{Names, Settings, Switch, memory_or_env, or_env};
use crate::{Firewall, Mode, Polling, Queues, UdpSocket, Wait};

/// Settings for a [`UdpSocket`]. What is not set here comes from the `XUDP_*` variables.
///
/// ```no_run
/// use xudp::{Mode, UdpSocket, Wait};
///
/// let socket = UdpSocket::builder()
///     .interface("eth1")
///     .mode(Mode::Required)
///     .wait(Wait::Spin)
///     .bind("0.0.0.0:9000")?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    mode: Option<Mode>,
    interfaces: Option<Vec<String>>,
    queues: Option<Queues>,
    memory: Option<usize>,
    wait: Option<Wait>,
    firewall: Option<Firewall>,
    polling: Option<Polling>,
    steering: Option<bool>,
    timestamps: bool,
    exclusive_multicast: bool,
    reuse_address: bool,
    reuse_port: bool,
    only_v6: Option<bool>,
}

impl UdpSocket {
    /// Binds to the first of the addresses that works, with the settings of the environment.
    ///
    /// A specific address gets the fast path on its interface. A wildcard gets it on those that
    /// are named, by [`Builder::interface`] or `XUDP_INTERFACE`, or else on all that the process has
    /// open or that `xudp attach` prepared. The first
    /// bind on an interface opens it, which on some NICs drops the link for seconds: see
    /// [`Interface`](crate::Interface).
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<UdpSocket> {
        Self::builder().bind(addr)
    }

    /// Chooses settings before binding.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Accelerates a bound kernel socket, such as one from socket2 or systemd. See
    /// [`Builder::from_std`].
    pub fn from_std(socket: std::net::UdpSocket) -> io::Result<UdpSocket> {
        Self::builder().from_std(socket)
    }
}

impl Builder {
    /// Sets how much of the fast path to insist on.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Adds an interface to accelerate. The socket still works on all others, through the kernel.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interfaces.get_or_insert_default().push(name.into());
        self
    }

    /// Sets the receive queues to take, if this bind opens the interface. If it is open already,
    /// they must be the ones that it has.
    pub fn queues(mut self, queues: impl IntoIterator<Item = u32>) -> Self {
        self.queues = Some(queues.into_iter().collect());
        self
    }

    /// Sets the bytes for the interface's [frames](crate::InterfaceBuilder::memory), if this bind opens
    /// it. If it is open already, this must be what it was opened with.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Sets how a blocking receive waits.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = Some(wait);
        self
    }

    /// Sets what to do about the host's rules, filters and other policy on packets.
    pub fn firewall(mut self, firewall: Firewall) -> Self {
        self.firewall = Some(firewall);
        self
    }

    /// Sets what runs the driver's receive loop, if this bind opens the interface. If it is open
    /// already, this must be what it was opened with.
    pub fn polling(mut self, polling: Polling) -> Self {
        self.polling = Some(polling);
        self
    }

    /// Gives the socket's IPv4 port a receive queue of its own, until the socket closes.
    ///
    /// An ntuple rule sends the port to the last free one of the interface's [queues](Self::queues),
    /// and RSS leaves that queue out. No other rule is changed. IPv6 is not steered, and arrives on
    /// all queues. It needs `CAP_NET_ADMIN` and write access to `/run/xudp`. If it is refused, the
    /// path has a note, or in a [`Mode`] that insists, the bind fails.
    #[doc(alias = "Flow Director")]
    pub fn steering(mut self, on: bool) -> Self {
        self.steering = Some(on);
        self
    }

    /// Records when each datagram arrives, for [`RecvMeta::timestamp`](crate::RecvMeta::timestamp).
    pub fn timestamps(mut self, on: bool) -> Self {
        self.timestamps = on;
        self
    }

    /// Takes joined groups on the fast path although the socket shares its port.
    ///
    /// A datagram on the fast path reaches one socket only, so with this, subscribers of the same
    /// group and port in other processes get nothing. Those in this process still do.
    pub fn exclusive_multicast(mut self, on: bool) -> Self {
        self.exclusive_multicast = on;
        self
    }

    /// Lets other sockets that also ask for this bind the same address.
    #[doc(alias = "SO_REUSEADDR")]
    pub fn reuse_address(mut self, on: bool) -> Self {
        self.reuse_address = on;
        self
    }

    /// Shares the address with other sockets that also ask for this, each flow going to one of
    /// them. On an accelerated interface, the sockets of this process get all flows.
    #[doc(alias = "SO_REUSEPORT")]
    pub fn reuse_port(mut self, on: bool) -> Self {
        self.reuse_port = on;
        self
    }

    /// Sets whether an IPv6 socket refuses IPv4. The default is the system's.
    #[doc(alias = "IPV6_V6ONLY")]
    pub fn only_v6(mut self, on: bool) -> Self {
        self.only_v6 = Some(on);
        self
    }

    /// Binds to the first of the addresses that the kernel accepts.
    pub fn bind<A: ToSocketAddrs>(&self, addr: A) -> io::Result<UdpSocket> {
        let settings = self.settings()?;
        let mut outcome = Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "could not resolve to any addresses",
        ));
        for address in addr.to_socket_addrs()? {
            outcome = self.bind_twin(address);
            if outcome.is_ok() {
                break;
            }
        }
        Self::finish(outcome?, &settings)
    }

    /// Makes a bound kernel socket the twin.
    ///
    /// Its options are honoured; if it has one that the fast path cannot honour, it stays on the
    /// kernel and the path says so. Options that precede a bind, such as
    /// [`reuse_port`](Self::reuse_port), are the socket's and not the builder's. Groups that it has
    /// joined already arrive through the kernel. What is later set through a duplicate of its
    /// descriptor does not reach the fast path.
    pub fn from_std(&self, socket: std::net::UdpSocket) -> io::Result<UdpSocket> {
        let settings = self.settings()?;
        Self::finish(Twin::adopt(socket, self.timestamps)?, &settings)
    }

    pub(crate) fn finish(twin: Twin, settings: &Settings) -> io::Result<UdpSocket> {
        Ok(UdpSocket {
            engine: Arc::new(Engine::new(twin, settings)?),
        })
    }

    fn bind_twin(&self, address: SocketAddr) -> io::Result<Twin> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if self.reuse_address {
            socket.set_reuse_address(true)?;
        }
        if self.reuse_port {
            system::set_reuse_port(&socket)?;
        }
        if let Some(only_v6) = self.only_v6.filter(|_| address.is_ipv6()) {
            socket.set_only_v6(only_v6)?;
        }
        Twin::bind(socket, address, self.timestamps)
    }

    pub(crate) fn settings(&self) -> io::Result<Settings> {
        let interfaces = or_env(self.interfaces.clone().map(Names), "XUDP_INTERFACE")?;
        let steering = self
            .steering
            .map(|on| if on { Switch::On } else { Switch::Off });
        Ok(Settings {
            mode: or_env(self.mode, "XUDP_MODE")?.unwrap_or_default(),
            interfaces: interfaces.map(|names| names.0).unwrap_or_default(),
            queues: or_env(self.queues.clone(), "XUDP_QUEUES")?,
            memory: memory_or_env(self.memory)?,
            wait: or_env(self.wait, "XUDP_WAIT")?.unwrap_or_default(),
            firewall: or_env(self.firewall, "XUDP_FIREWALL")?.unwrap_or_default(),
            polling: or_env(self.polling, "XUDP_POLLING")?,
            steering: or_env(steering, "XUDP_STEERING")? == Some(Switch::On),
            timestamps: self.timestamps,
            exclusive_multicast: self.exclusive_multicast,
            shares_port: self.reuse_address || self.reuse_port,
            is_interposed: false,
        })
    }
}
