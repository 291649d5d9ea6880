//! `xudp flood`

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use serde_json::json;
use xudp_cli::files::check_writable;
use xudp_cli::flood::{Demo, Flow, MAX_FLOWS, Series, Step, Sweep, frame_overhead};
use xudp_cli::link::{Cpus, Link, source_for, unprivileged_notice};
use xudp_cli::{console, json};

use super::flags::{self, SocketFlags};

const EXAMPLES: &str = "\
Examples:
  sudo xudp flood --demo --plot flood.svg
  sudo xudp flood 192.0.2.1:9000 --frame-sizes 64 --rate 1M -l 10 --flows 4
  sudo xudp flood 192.0.2.1:9000 --kernel-sink 192.0.2.1:9001 --plot flood.svg

The last needs two sinks on the other host:
  sudo xudp sink 192.0.2.1:9000
  xudp sink 192.0.2.1:9001 --mode kernel";

/// Send numbered datagrams to `xudp sink`, and report rate, loss, reordering and duplicates
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The sink's address and port
    #[arg(value_parser = flags::peer, required_unless_present = "demo")]
    sink: Option<SocketAddr>,

    /// Run flood and sink on a built-in pair of hosts, beside the kernel's sockets
    #[arg(long, conflicts_with_all = ["sink", "bind", "kernel_sink"])]
    demo: bool,

    /// Ethernet frame sizes, with the check sequence [default: 64,128,256,512,1024,1518]
    #[arg(long = "frame-sizes", value_name = "BYTES", value_delimiter = ',')]
    sizes: Vec<u16>,

    /// How long to send each size
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds, default_value = "1")]
    duration: Duration,

    /// End each size early, after this many datagrams
    #[arg(long, short = 'n', value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Datagrams a second, such as 200k [default: as many as possible]
    #[arg(long, value_name = "PER_SECOND", value_parser = flags::rate)]
    rate: Option<f64>,

    /// How many source ports to send from
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_FLOWS as i64))]
    flows: u16,

    /// For comparison, also flood this second sink from kernel sockets
    #[arg(long, value_name = "ADDRESS", value_parser = flags::peer)]
    kernel_sink: Option<SocketAddr>,

    /// The link's speed, whose limit is shown beside the results
    #[arg(long, value_name = "GBIT/S", value_parser = gigabits, default_value = "10")]
    link_speed: f64,

    /// Plot received rate and loss against frame size, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Pin the sender to this CPU [default: none; in a demo, the last]
    #[arg(long, value_parser = flags::cpu)]
    cpu: Option<usize>,

    /// Pin the demo's sink to this CPU [default: the last free one]
    #[arg(long, value_name = "CPU", value_parser = flags::cpu, conflicts_with = "sink")]
    sink_cpu: Option<usize>,

    /// Run the demo over IPv6
    #[arg(long, short = '6', conflicts_with = "sink")]
    ipv6: bool,

    /// The local address [default: the route's source address]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    socket: SocketFlags,
}

fn gigabits(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(speed) if (0.001..=1e4).contains(&speed) => Ok(speed),
        _ => Err("use Gbit/s from 0.001 to 10000, such as 2.5 or 100".into()),
    }
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let steps = self.steps()?;
        if let Some(file) = &self.plot {
            check_writable(file).with_context(|| format!("cannot write {}", file.display()))?;
        }
        let mut sweep = Sweep {
            link: match self.sink {
                Some(sink) => format!("to {sink}"),
                None => format!("over {}", Link::describe()),
            },
            gigabits: self.link_speed,
            series: Vec::new(),
        };
        let outcome = match self.sink {
            Some(sink) => self.flood(sink, &mut sweep, &steps, stop).map(|()| None),
            None => self.demo()?.run(&mut sweep, &steps, stop),
        };
        // What was measured before a failure is still worth having.
        if sweep.series.iter().any(|series| !series.results.is_empty()) {
            self.report(&sweep, *outcome.as_ref().unwrap_or(&None), stop)?;
        }
        outcome.map(|_| console::measured(stop))
    }

    fn steps(&self) -> Result<Vec<Step>> {
        let peer = match (self.sink, self.ipv6) {
            (Some(sink), _) => sink.ip(),
            (None, false) => Ipv4Addr::LOCALHOST.into(),
            (None, true) => Ipv6Addr::LOCALHOST.into(),
        };
        // IPv6 cannot carry a numbered datagram in 64 bytes, so it starts with the same payload.
        let default = [frame_overhead(peer) + 18, 128, 256, 512, 1024, 1518];
        let sizes = match &self.sizes[..] {
            [] => &default,
            sizes => sizes,
        };
        let step = |&frame_size| {
            let step = Step {
                frame_size,
                duration: self.duration,
                count: self.count.unwrap_or(u64::MAX),
                rate: self.rate,
            };
            step.payload_size(peer).map(|_| step)
        };
        sizes.iter().map(step).collect()
    }

    fn demo(&self) -> Result<Demo> {
        Ok(Demo {
            builder: self.socket.demo_builder()?,
            flows: self.flows.into(),
            cpus: Cpus::choose(self.cpu, self.sink_cpu)?,
            ipv6: self.ipv6,
        })
    }

    fn flood(
        &self,
        sink: SocketAddr,
        sweep: &mut Sweep,
        steps: &[Step],
        stop: &AtomicBool,
    ) -> Result<()> {
        let local = |sink| match self.bind {
            Some(ip) => Ok(SocketAddr::new(ip, 0)),
            None => source_for(sink).with_context(|| format!("cannot reach {sink}")),
        };
        let flows = self.flows.into();
        sweep.series.push(Series::new("xudp", flows, || {
            Ok(Flow::xudp(self.socket.connect(Some(local(sink)?), sink)?))
        })?);
        if let Some(sink) = self.kernel_sink {
            sweep.series.push(Series::new("kernel", flows, || {
                let socket = std::net::UdpSocket::bind(local(sink)?)?;
                Flow::kernel(socket, sink).with_context(|| format!("cannot reach {sink}"))
            })?);
        }
        sweep.run(steps, self.cpu, stop)
    }

    fn report(&self, sweep: &Sweep, by_kernel: Option<u64>, stop: &AtomicBool) -> Result<()> {
        if self.json {
            let body = json!({
                "sink": self.sink.map(|sink| sink.to_string()),
                "interrupted": stop.load(Relaxed),
                "kernel_datagrams": by_kernel,
                "results": sweep.to_json(),
            });
            console::print(format_args!("{:#}", json::document("flood", body)))?;
        } else {
            console::print(sweep)?;
        }
        if let Some(notice) = unprivileged_notice().filter(|_| self.demo) {
            console::note(format_args!("\n{notice}"));
        }
        if let Some(file) = &self.plot {
            fs::write(file, sweep.plot()?)
                .with_context(|| format!("cannot write {}", file.display()))?;
            console::note(format_args!("Wrote {}", file.display()));
        }
        Ok(())
    }
}
