//! `xudp profile`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result};
use xudp_cli::console;
use xudp_cli::files::write_file;
use xudp_cli::link::{Cpus, source_for, unprivileged_notice};
use xudp_cli::profile::{Peer, Profile};

use super::flags::{self, SocketFlags};
use super::outputs::Outputs;

const EXAMPLES: &str = "\
Examples:
  sudo xudp profile --demo --html profile.html
  sudo xudp profile 192.0.2.1:9000 --cpu 2 --json here.json";

/// Time each stage of a datagram's way, through the kernel and through xudp
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The address and port of `xudp serve` or any UDP echo
    #[arg(value_parser = flags::peer, required_unless_present = "demo")]
    server: Option<SocketAddr>,

    /// Run and time both ends on a built-in pair of hosts
    #[arg(long, conflicts_with = "server")]
    demo: bool,

    /// Payload bytes; repeat it for several sizes
    #[arg(long = "size", short = 'r', value_name = "BYTES", value_parser = flags::payload_size, default_values = ["1", "1400"])]
    sizes: Vec<usize>,

    /// Round trips to time per path and size, up to 250000
    #[arg(long, short = 'n', default_value_t = 16_384)]
    count: usize,

    /// Start no further round after this long
    #[arg(long, short = 'l', value_name = "SECONDS", value_parser = flags::seconds, default_value = "60")]
    duration: Duration,

    /// Pin the client to this CPU [default: the last]
    #[arg(long, value_parser = flags::cpu)]
    cpu: Option<usize>,

    /// Pin the demo's server to this CPU [default: the last free one]
    #[arg(long, value_name = "CPU", value_parser = flags::cpu, conflicts_with = "server")]
    server_cpu: Option<usize>,

    /// Run the demo over IPv6
    #[arg(long, short = '6', conflicts_with = "server")]
    ipv6: bool,

    /// What reports call this machine [default: its host name]
    #[arg(long)]
    name: Option<String>,

    /// Save the run for `xudp report`; with no file, print it instead of the table
    #[arg(long, value_name = "FILE")]
    json: Option<Option<PathBuf>>,

    #[command(flatten)]
    outputs: Outputs,

    #[command(flatten)]
    socket: SocketFlags,
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let json_file = self.json.as_ref().and_then(Option::as_deref);
        self.outputs.check(&[], json_file)?;
        let (peer, builder) = match self.server {
            Some(address) => {
                let local =
                    source_for(address).with_context(|| format!("cannot reach {address}"))?;
                (Peer::Server { address, local }, self.socket.builder())
            }
            None => (Peer::Demo { ipv6: self.ipv6 }, self.socket.demo_builder()?),
        };
        let profile = Profile {
            peer,
            sizes: self.sizes,
            count: self.count,
            limit: self.duration,
            builder,
            cpus: Cpus::choose(self.cpu, self.server_cpu)?,
            name: self.name,
        };
        let runs = [profile.run(stop)?];

        // A file that fails must not cost the other results, so all are tried.
        let json = || serde_json::to_string(&runs[0]);
        let saved = json_file.map_or(Ok(()), |path| write_file(path, (json()? + "\n").as_bytes()));
        let written = self.outputs.write_files(&runs);
        match self.json {
            Some(None) => console::print(json()?)?,
            _ => self.outputs.print_table(&runs)?,
        }
        if let Some(notice) = unprivileged_notice().filter(|_| self.demo) {
            console::note(notice);
        }
        saved.and(written).map(|()| console::measured(stop))
    }
}
