//! Flags and value formats that subcommands share.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xudp::{Builder, Firewall, Mode, Polling, Queues, UdpSocket, Wait};
use xudp_cli::link::{connect, source_for, unprivileged_notice};
use xudp_cli::rr::MAX_PAYLOAD;
pub use xudp_cli::threads::pinned;

/// The settings of xudp's sockets. Each overrules its variable.
#[derive(clap::Args)]
#[command(next_help_heading = "Socket")]
pub struct SocketFlags {
    /// auto, required, zero-copy or kernel [default: $XUDP_MODE, or auto]
    #[arg(long)]
    mode: Option<Mode>,

    /// Interfaces to accelerate [default: $XUDP_INTERFACE, or the one with the local address]
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',')]
    interface: Vec<String>,

    /// Receive queues to take, such as 0-3,6 [default: $XUDP_QUEUES, or all that RSS or a rule can reach]
    #[arg(long, value_name = "LIST")]
    queues: Option<Queues>,

    /// An interface's frames, such as 64M [default: $XUDP_MEMORY, or 12M a queue]
    #[arg(long, value_name = "SIZE", value_parser = xudp::operator::parse_memory)]
    memory: Option<usize>,

    /// adaptive, spin or sleep [default: $XUDP_WAIT, or adaptive]
    #[arg(long)]
    wait: Option<Wait>,

    /// respect or bypass [default: $XUDP_FIREWALL, or respect]
    #[arg(long, value_name = "POLICY")]
    firewall: Option<Firewall>,

    /// interrupts, busy or threaded [default: $XUDP_POLLING, or interrupts]
    #[arg(long)]
    polling: Option<Polling>,

    /// on or off: a receive queue for the port alone [default: $XUDP_STEERING, or off]
    #[arg(long, value_name = "SWITCH", value_parser = switch)]
    pub steering: Option<bool>,
}

impl SocketFlags {
    pub fn builder(&self) -> Builder {
        let mut builder = self
            .interface
            .iter()
            .fold(UdpSocket::builder(), Builder::interface);
        if let Some(mode) = self.mode {
            builder = builder.mode(mode);
        }
        if let Some(queues) = &self.queues {
            builder = builder.queues(queues.clone());
        }
        if let Some(bytes) = self.memory {
            builder = builder.memory(bytes);
        }
        if let Some(wait) = self.wait {
            builder = builder.wait(wait);
        }
        if let Some(firewall) = self.firewall {
            builder = builder.firewall(firewall);
        }
        if let Some(polling) = self.polling {
            builder = builder.polling(polling);
        }
        if let Some(on) = self.steering {
            builder = builder.steering(on);
        }
        builder
    }

    /// The same as variables, for another process.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        fn text(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let names = Some(self.interface.join(",")).filter(|names| !names.is_empty());
        let all = [
            ("XUDP_MODE", text(self.mode)),
            ("XUDP_INTERFACE", names),
            ("XUDP_QUEUES", text(self.queues.as_ref())),
            ("XUDP_MEMORY", text(self.memory)),
            ("XUDP_WAIT", text(self.wait)),
            ("XUDP_FIREWALL", text(self.firewall)),
            ("XUDP_POLLING", text(self.polling)),
            (
                "XUDP_STEERING",
                text(self.steering.map(|on| if on { "on" } else { "off" })),
            ),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }

    /// The builder for a demo, unless the flags ask for what a demo cannot give.
    pub fn demo_builder(&self) -> Result<Builder> {
        ensure!(
            self.interface.is_empty(),
            "--demo makes its own interfaces; leave out --interface"
        );
        let mode = self
            .mode
            .or_else(|| std::env::var("XUDP_MODE").ok()?.parse().ok());
        if let Some(mode @ (Mode::Required | Mode::ZeroCopy)) = mode {
            ensure!(
                unprivileged_notice().is_none(),
                "a demo in mode {mode} needs root for namespaces and AF_XDP; run it with sudo"
            );
        }
        Ok(self.builder())
    }

    pub fn bind(&self, address: SocketAddr) -> Result<UdpSocket> {
        let socket = self.builder().bind(address);
        socket.with_context(|| format!("cannot bind {address}"))
    }

    /// A socket connected to `peer`, by default from the address that the route gives. A wildcard
    /// would stay on the kernel.
    pub fn connect(&self, local: Option<SocketAddr>, peer: SocketAddr) -> Result<UdpSocket> {
        let local = match local {
            Some(local) => local,
            None => source_for(peer).with_context(|| format!("cannot reach {peer}"))?,
        };
        connect(&self.builder(), local, peer)
    }
}

fn switch(text: &str) -> Result<bool, String> {
    match text {
        "on" | "off" => Ok(text == "on"),
        _ => Err("use on or off".into()),
    }
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let cure = "use HOST:PORT, such as 192.0.2.1:9000 or [2001:db8::1]:9000";
    let mut addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; {cure}"))?;
    addresses.next().ok_or_else(|| cure.to_owned())
}

/// An address to send to.
pub fn peer(text: &str) -> Result<SocketAddr, String> {
    match address(text)? {
        peer if peer.port() == 0 => Err("nothing can listen on port 0".into()),
        peer => Ok(peer),
    }
}

/// Seconds, from 0 to a year.
pub fn seconds_or_zero(text: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86_400.0;
    match text.parse() {
        Ok(seconds) if (0.0..=YEAR).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("use a number of seconds up to a year's, such as 10 or 0.5".into()),
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    match seconds_or_zero(text)? {
        Duration::ZERO => Err("use more than 0 seconds".into()),
        duration => Ok(duration),
    }
}

/// So many a second, with an optional `k` or `M`.
pub fn rate(text: &str) -> Result<f64, String> {
    let (digits, factor) = match (text.strip_suffix('k'), text.strip_suffix('M')) {
        (Some(digits), _) => (digits, 1e3),
        (_, Some(digits)) => (digits, 1e6),
        _ => (text, 1.0),
    };
    match digits.parse::<f64>().map(|number| number * factor) {
        Ok(rate) if (0.001..=1e9).contains(&rate) => Ok(rate),
        _ => Err("use a number a second from 0.001 to 1000M, such as 500, 20k or 1.5M".into()),
    }
}

pub fn payload_size(text: &str) -> Result<usize, String> {
    match text.trim().parse() {
        Ok(size @ 1..=MAX_PAYLOAD) => Ok(size),
        _ => Err(format!("use a number of bytes from 1 to {MAX_PAYLOAD}")),
    }
}

/// A CPU that this process may use.
pub fn cpu(text: &str) -> Result<usize, String> {
    let allowed = xudp_testbed::allowed_cpus().map_err(|error| error.to_string())?;
    let cpu = text.parse().ok().filter(|cpu| allowed.contains(cpu));
    cpu.ok_or_else(|| format!("this process may use the CPUs {allowed:?}"))
}
