//! `xudp stats`

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use xudp_cli::json;
use xudp_cli::watch::Watch;

use super::flags;

const EXAMPLES: &str = "\
Examples:
  sudo xudp stats eth1
  sudo xudp stats eth1 --interval 10 --count 1 --json";

/// Show the live counters of every process that uses xudp on an interface, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The NIC
    #[arg(value_name = "IFACE")]
    interface: String,

    /// The time between two looks
    #[arg(long, value_name = "SECONDS", value_parser = interval, default_value = "1")]
    interval: Duration,

    /// Stop after this many samples
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Print each sample as one line of JSON
    #[arg(long)]
    json: bool,
}

/// A queue's count could wrap in a longer one.
fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(60);
    let interval = flags::seconds(text)
        .ok()
        .filter(|interval| allowed.contains(interval));
    interval.ok_or_else(|| "use 0.01 to 60 seconds".into())
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let mut watch = Watch::start(&self.interface)?;
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            let due = Instant::now() + self.interval;
            while let Some(left) = due.checked_duration_since(Instant::now()) {
                if stop.load(Relaxed) {
                    return Ok(ExitCode::SUCCESS);
                }
                thread::sleep(left.min(Duration::from_millis(100)));
            }
            let sample = watch.sample()?;
            let text = match self.json {
                true => json::document("stats", serde_json::to_value(sample)?).to_string(),
                false => sample.to_string(),
            };
            match writeln!(io::stdout(), "{text}") {
                // The reader has left, as `head` does.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                written => written.context("writing to standard output")?,
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
