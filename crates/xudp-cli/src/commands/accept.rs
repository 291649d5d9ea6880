//! `xudp accept`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use xudp_cli::accept::{Load, Run};
use xudp_cli::{console, files};

use super::flags::{self, SocketFlags};

const EXAMPLES: &str = "\
Examples:
  sudo xudp accept --listen 192.0.2.1:9000      on one host,
  sudo xudp accept 192.0.2.1:9000               and on the other

It uses the port for TCP and UDP, and the next one for UDP.
Exit codes, on both hosts: 0 accepted, 4 a check failed.";

#[cfg(feature = "run")]
const CAN_PRELOAD: bool = !super::run::LIBRARY.is_empty();
#[cfg(not(feature = "run"))]
const CAN_PRELOAD: bool = false;

/// Check two hosts end to end: doctor, UDP_RR, floods, wildcards, rules and `xudp run`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The listening host's address and port
    #[arg(value_parser = address)]
    address: SocketAddr,

    /// Be the host that has that address
    #[arg(long, conflicts_with_all = ["duration", "count", "rate", "max_loss"])]
    listen: bool,

    /// Where to save the report, as JSON
    #[arg(long, value_name = "FILE", default_value = "xudp-accept.json")]
    report: PathBuf,

    /// How long each of the ten runs sends
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds, default_value = "5")]
    duration: Duration,

    /// End each run early, after this many requests or datagrams
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Datagrams a second of the floods whose loss is checked
    #[arg(long, value_name = "PER_SECOND", value_parser = flags::rate, default_value = "100k")]
    rate: f64,

    /// How much of those may be lost
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "0")]
    max_loss: f64,

    /// How long to wait for the other host
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "300")]
    timeout: Duration,

    /// Pin UDP_RR and the floods' sender to this CPU
    #[arg(long, value_parser = flags::cpu)]
    cpu: Option<usize>,

    #[command(flatten)]
    socket: SocketFlags,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    match flags::peer(text)? {
        address if address.port() == u16::MAX => {
            Err("the next port is needed too; use a lower one".into())
        }
        address if address.ip().is_unspecified() => {
            Err("use the address of the listening host's NIC".into())
        }
        address => Ok(address),
    }
}

fn percent(text: &str) -> Result<f64, String> {
    let percent = text
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent));
    percent.ok_or_else(|| "use a number from 0 to 100".into())
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let file = self.report.display();
        files::check_writable(&self.report).with_context(|| format!("cannot write {file}"))?;
        let load = Load {
            duration: self.duration,
            count: self.count.unwrap_or(u64::MAX),
            rate: self.rate,
            max_loss: self.max_loss,
        };
        let run = Run {
            address: self.address,
            builder: self.socket.builder(),
            variables: CAN_PRELOAD.then(|| self.socket.variables()),
            steering: self.socket.steering == Some(true),
            cpu: self.cpu,
            patience: self.timeout,
            stop,
        };
        let report = run.report((!self.listen).then_some(load));
        files::write_file(&self.report, format!("{report:#}\n").as_bytes())?;
        let passed = report["passed"] == true;
        let verdict = if passed { "Accepted" } else { "NOT accepted" };
        console::print(format_args!("\n{verdict}. The report is in {file}."))?;
        Ok(if passed || stop.load(Relaxed) {
            console::measured(stop)
        } else {
            4.into()
        })
    }
}
