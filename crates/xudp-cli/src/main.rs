//! The `xudp` command. Each subcommand has a module in `commands`, and a line in the list below.

use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use clap::{CommandFactory, Parser, Subcommand};

mod commands {
    pub mod accept;
    pub mod attach;
    pub mod completions;
    pub mod doctor;
    pub mod flags;
    pub mod flood;
    #[cfg(feature = "timing")]
    pub mod outputs;
    #[cfg(feature = "timing")]
    pub mod profile;
    #[cfg(feature = "timing")]
    pub mod report;
    pub mod rr;
    #[cfg(feature = "run")]
    pub mod run;
    pub mod serve;
    pub mod sink;
    pub mod stats;
    pub mod tune;
}

const EXAMPLES: &str = "\
Examples:
  sudo xudp run -- netserver -D       an unmodified program on the fast path
  sudo xudp rr --demo                 xudp beside the kernel, on a built-in pair of hosts
  sudo xudp serve 192.0.2.1:9000      on one host,
  sudo xudp rr 192.0.2.1:9000         and on the other
  sudo xudp flood --demo --plot f.svg rate and loss against frame size
  sudo xudp profile --demo            where the nanoseconds go, stage by stage
  sudo xudp doctor eth1               which path a socket would get, and the cures

`xudp help COMMAND` has more.";

/// Runs programs on AF_XDP, measures UDP on it, and gets a host ready for it.
#[derive(Parser)]
#[command(name = "xudp", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "run")]
    Run(commands::run::Args),
    Serve(commands::serve::Args),
    Rr(commands::rr::Args),
    Flood(commands::flood::Args),
    Sink(commands::sink::Args),
    #[cfg(feature = "timing")]
    Profile(commands::profile::Args),
    #[cfg(feature = "timing")]
    Report(commands::report::Args),
    Doctor(commands::doctor::Args),
    Tune(commands::tune::Args),
    Attach(commands::attach::Attach),
    Detach(commands::attach::Detach),
    Stats(commands::stats::Args),
    Accept(commands::accept::Args),
    Completions(commands::completions::Args),
    /// The program that `accept` starts under `xudp run`
    #[command(hide = true)]
    Plain {
        orders: String,
    },
}

impl Command {
    /// `stop` is raised by Ctrl-C.
    fn run(self, stop: &AtomicBool) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "run")]
            Self::Run(args) => Ok(args.run()),
            Self::Serve(args) => args.run(stop),
            Self::Rr(args) => args.run(stop),
            Self::Flood(args) => args.run(stop),
            Self::Sink(args) => args.run(stop),
            #[cfg(feature = "timing")]
            Self::Profile(args) => args.run(stop),
            #[cfg(feature = "timing")]
            Self::Report(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Tune(args) => args.run(stop),
            Self::Attach(args) => args.run(),
            Self::Detach(args) => args.run(),
            Self::Stats(args) => args.run(stop),
            Self::Accept(args) => args.run(stop),
            Self::Completions(args) => args.run(Cli::command()),
            Self::Plain { orders } => xudp_cli::accept::plain(&orders, stop).map(|()| 0.into()),
        }
    }
}

fn main() -> ExitCode {
    match Cli::parse().command {
        // Signals are its program's, which must inherit them as they are.
        #[cfg(feature = "run")]
        Command::Run(args) => args.run(),
        command => xudp_cli::console::main(|stop| command.run(stop)),
    }
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}
