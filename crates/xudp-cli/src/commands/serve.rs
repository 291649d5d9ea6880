//! `xudp serve`

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use xudp_cli::console::{self, count};
use xudp_cli::json;
use xudp_cli::rr::{self, Served, Wildcard};

use super::flags::{self, SocketFlags};

/// How soon an idle server notices that it should stop.
const WAIT: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
Examples:
  sudo xudp serve 192.0.2.1:9000 --cpu 2 --wait spin
  sudo xudp serve [::]:9000 --interface eth1

Clients:
  xudp rr 192.0.2.1:9000
  netperf -N -H 192.0.2.1 -t UDP_RR -- -P ,9000 -r 64,64
  sockperf ping-pong -i 192.0.2.1 -p 9000 --full-rtt";

/// Answer the requests of `xudp rr`, netperf or sockperf, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The address and port to listen on
    #[arg(value_parser = flags::address)]
    address: SocketAddr,

    /// Cut or pad each reply to this size [default: echo the request]
    #[arg(long, value_name = "BYTES", value_parser = flags::payload_size)]
    response_size: Option<usize>,

    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds)]
    duration: Option<Duration>,

    /// Pin the server to this CPU
    #[arg(long, value_parser = flags::cpu)]
    cpu: Option<usize>,

    /// Print the totals as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    socket: SocketFlags,
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let socket = self.socket.bind(self.address)?;
        let address = socket.local_addr()?;
        console::note(format_args!("Serving on {address}; {}", socket.path()));

        let served = Served::default();
        let status = || format!("{} requests", count(served.requests()));
        console::with_progress(self.duration, status, || {
            console::with_deadline(self.duration, stop, |stop| {
                flags::pinned(self.cpu, || {
                    let (mut socket, size) = (socket.try_clone()?, self.response_size);
                    if address.ip().is_unspecified() {
                        rr::serve(&mut Wildcard(socket), size, WAIT, stop, &served)
                    } else {
                        rr::serve(&mut socket, size, WAIT, stop, &served)
                    }
                    .context("receiving a request")
                })
            })
        })?;

        if self.json {
            let totals = json!({
                "address": address.to_string(),
                "path": json::path(&socket.path()),
                "requests": served.requests(),
                "replies": served.replies(),
                "failed_sends": served.failed_sends(),
                "stats": json::stats(&socket.stats()),
            });
            console::print(format_args!("{:#}", json::document("serve", totals)))?;
        } else {
            console::print(format_args!(
                "Requests:  {} received, {} answered, {} replies refused\nCounters:  {}",
                count(served.requests()),
                count(served.replies()),
                count(served.failed_sends()),
                socket.stats(),
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
