//! `xudp rr`

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xudp_cli::console::{self, count};
use xudp_cli::json;
use xudp_cli::link::{Cpus, unprivileged_notice};
use xudp_cli::rr::{self, Demo, Pace, Plan};

use super::flags::{self, SocketFlags};

const EXAMPLES: &str = "\
Examples:
  sudo xudp rr --demo
  sudo xudp rr 192.0.2.1:9000 -r 64 -l 30 --cpu 2 --wait spin
  sudo xudp rr 192.0.2.1:9000 -r 64 --rate 50k --json
  xudp rr 192.0.2.1:9000 --mode kernel";

/// Measure round trips to `xudp serve` or any UDP echo, like netperf's UDP_RR
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The server's address and port
    #[arg(value_parser = flags::peer, required_unless_present = "demo")]
    server: Option<SocketAddr>,

    /// Run both ends on a built-in pair of hosts, beside the kernel's sockets
    #[arg(long, conflicts_with_all = ["server", "bind"])]
    demo: bool,

    /// Payload bytes; repeat it for several runs [default: 1; in a demo, 1 and 1400]
    #[arg(long = "size", short = 'r', value_name = "REQUEST[,RESPONSE]", value_parser = sizes)]
    sizes: Vec<(usize, usize)>,

    /// How long each run sends [default: 10; in a demo, 1]
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds)]
    duration: Option<Duration>,

    /// End a run early, after this many requests
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Keep this many more requests in flight than one
    #[arg(long, short, value_name = "COUNT", default_value_t = 0)]
    burst: usize,

    /// Send at this fixed rate, such as 20k, and time each request from when it was due
    #[arg(long, value_name = "PER_SECOND", value_parser = flags::rate, conflicts_with = "burst")]
    rate: Option<f64>,

    /// After this long without a reply, a request is late or lost
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "1")]
    timeout: Duration,

    /// Run this long before counting
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds_or_zero, default_value = "0.1")]
    warmup: Duration,

    /// Pin the client to this CPU [default: none; in a demo, the last]
    #[arg(long, value_parser = flags::cpu)]
    cpu: Option<usize>,

    /// Pin the demo's server to this CPU [default: the last free one]
    #[arg(long, value_name = "CPU", value_parser = flags::cpu, conflicts_with = "server")]
    server_cpu: Option<usize>,

    /// Run the demo over IPv6
    #[arg(long, short = '6', conflicts_with = "server")]
    ipv6: bool,

    /// The local address and port [default: the route's source address, any port]
    #[arg(long, value_name = "ADDRESS", value_parser = flags::address)]
    bind: Option<SocketAddr>,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    socket: SocketFlags,
}

fn sizes(text: &str) -> Result<(usize, usize), String> {
    let (request, response) = text.split_once(',').unwrap_or((text, text));
    Ok((
        flags::payload_size(request)?,
        flags::payload_size(response)?,
    ))
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let plans = self.plans();
        plans.iter().try_for_each(Plan::check)?;
        match self.server {
            Some(server) => self.ask(server, &plans, stop)?,
            None => self.demo(plans, stop)?,
        }
        Ok(console::measured(stop))
    }

    fn plans(&self) -> Vec<Plan> {
        let (default_sizes, default_seconds): (&[_], _) = if self.demo {
            (&[(1, 1), (1400, 1400)], 1)
        } else {
            (&[(1, 1)], 10)
        };
        let sizes = match &self.sizes[..] {
            [] => default_sizes,
            sizes => sizes,
        };
        let plan = |&(request_size, response_size)| Plan {
            request_size,
            response_size,
            pace: self
                .rate
                .map_or(Pace::Replies { burst: self.burst }, Pace::Rate),
            duration: self
                .duration
                .unwrap_or(Duration::from_secs(default_seconds)),
            count: self.count.unwrap_or(u64::MAX),
            warmup: self.warmup,
            timeout: self.timeout,
        };
        sizes.iter().map(plan).collect()
    }

    fn demo(&self, plans: Vec<Plan>, stop: &AtomicBool) -> Result<()> {
        let demo = Demo {
            plans,
            builder: self.socket.demo_builder()?,
            cpus: Cpus::choose(self.cpu, self.server_cpu)?,
            ipv6: self.ipv6,
        };
        let comparison = demo.run(stop)?;
        if !self.json {
            return console::print(comparison);
        }
        unprivileged_notice().inspect(|notice| console::note(notice));
        self.print_json(comparison.to_json(), stop)
    }

    fn ask(&self, server: SocketAddr, plans: &[Plan], stop: &AtomicBool) -> Result<()> {
        let (mut results, mut silent) = (Vec::new(), false);
        for plan in plans.iter().take_while(|_| !stop.load(Relaxed)) {
            // A socket for each run, so that none meets the late replies of another.
            let mut socket = self.socket.connect(self.bind, server)?;
            let done = AtomicU64::new(0);
            let status = || format!("{} transactions", count(done.load(Relaxed)));
            let outcome = console::with_progress(Some(plan.warmup + plan.duration), status, || {
                flags::pinned(self.cpu, || rr::run(&mut socket, plan, stop, &done))
            });
            let outcome = outcome.with_context(|| format!("UDP_RR with {server}"))?;
            silent |= outcome.round_trips.is_empty();

            let (path, stats) = (socket.path(), socket.stats());
            if !self.json {
                console::print(format_args!(
                    "UDP_RR with {server}: {} B requests, {} B responses\n\
                     Path:          {path}\n{outcome}\nCounters:      {stats}",
                    plan.request_size, plan.response_size,
                ))?;
            }
            let mut result = outcome.to_json(plan);
            result["socket"] = "xudp".into();
            result["path"] = json::path(&path);
            result["stats"] = json::stats(&stats);
            results.push(result);
        }
        if self.json {
            self.print_json(results.into(), stop)?;
        }
        ensure!(
            !silent || stop.load(Relaxed),
            "no reply came from {server}; check that `xudp serve` runs there and that no firewall \
             is in the way"
        );
        Ok(())
    }

    fn print_json(&self, results: Value, stop: &AtomicBool) -> Result<()> {
        let body = json!({
            "server": self.server.map(|server| server.to_string()),
            "interrupted": stop.load(Relaxed),
            "results": results,
        });
        console::print(format_args!("{:#}", json::document("rr", body)))
    }
}
