//! `xudp sink`

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use xudp_cli::console::{self, count};
use xudp_cli::flood::{Finished, Sink};
use xudp_cli::json;

use super::flags::{self, SocketFlags};

/// The JSON holds the latest steps, so that a sink's memory is bounded.
const REMEMBERED_STEPS: usize = 10_000;

const EXAMPLES: &str = "\
Examples:
  sudo xudp sink 192.0.2.1:9000
  sudo xudp sink 192.0.2.1:9000 --queues 0-1 --cpu 2,3 --wait spin

`xudp flood --demo` runs a sink too.";

/// Count the datagrams of `xudp flood`, with a thread for each queue, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The address and port to listen on
    #[arg(value_parser = flags::address)]
    address: SocketAddr,

    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds)]
    duration: Option<Duration>,

    /// Pin the threads to these CPUs in turn [default: those near the NIC]
    #[arg(long, value_name = "CPUS", value_delimiter = ',', value_parser = flags::cpu)]
    cpu: Vec<usize>,

    /// Print the results as JSON, at the end
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    socket: SocketFlags,
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let sink = Sink::new(self.socket.bind(self.address)?)?;
        let socket = sink.socket();
        let address = socket.local_addr()?;
        console::note(format_args!("Counting on {address}; {}", socket.path()));

        let steps = Mutex::new(VecDeque::new());
        let report = |step: Finished| {
            if self.json {
                let mut steps = steps.lock().unwrap_or_else(PoisonError::into_inner);
                steps.truncate(REMEMBERED_STEPS - 1);
                steps.push_front(step);
            } else {
                // A failure shows again with the totals.
                let _ = console::print(describe(&step));
            }
        };
        let status = console::rate_meter("received", || sink.totals().0);
        console::with_progress(self.duration, status, || {
            console::with_deadline(self.duration, stop, |stop| {
                sink.run(&self.cpu, stop, report)
            })
        })?;

        let (datagrams, foreign) = sink.totals();
        if self.json {
            let steps = steps.into_inner().unwrap_or_else(PoisonError::into_inner);
            let results = steps.iter().rev().map(|step| {
                let mut result = step.measured.to_json();
                result["sender"] = step.sender.to_string().into();
                result
            });
            let body = json!({
                "address": address.to_string(),
                "path": json::path(&socket.path()),
                "datagrams": datagrams,
                "foreign": foreign,
                "results": results.collect::<Value>(),
                "stats": json::stats(&socket.stats()),
            });
            console::print(format_args!("{:#}", json::document("sink", body)))?;
        } else {
            console::print(format_args!(
                "Datagrams:  {} of floods, {} others\nCounters:   {}",
                count(datagrams),
                count(foreign),
                socket.stats()
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(Finished { sender, measured }: &Finished) -> String {
    format!(
        "{sender}, {} B frames: {} a second; {} received, {} lost ({:.3}%), {} reordered, {} duplicates",
        measured.frame_size,
        count(measured.received_rate().round() as u64),
        count(measured.seen.received),
        count(measured.lost()),
        measured.loss_percent(),
        count(measured.seen.reordered),
        count(measured.seen.duplicates),
    )
}
