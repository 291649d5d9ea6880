//! The project's chores, from a machine that has only Rust: `cargo xtask help`.

mod api;
mod cargo;
mod checks;
mod demo;
mod lab;
mod package;
mod packages;
mod privileges;
mod process;
mod stress;
mod tables;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  demo [ARGS...]   Build and run the UDP_RR echo example between two throwaway namespaces
  test             Run rustfmt, clippy, rustdoc and all tests, as CI does
  layers           Only check the order of the crates' layers, and that no imports go in a circle
  lab [BOOT...]    Run tests in a QEMU guest with zero-copy NICs and two NUMA nodes
  lab [--kernel new|old] [--nic igb|virtio] [--limit SECONDS] -- PROGRAM [ARGS...]
                   Run one program in that guest, and exit as it does
  api [--release]  Compare the stable crates' API with the last release's, or record it as that
  package          Check `cargo package`, and `cargo add` and `cargo install` from git
  soak [--seconds N] [--seed N]
                   Run mixed traffic with random faults, and account for every datagram
  asan [FILTER...] Run the tests of the unsafe code under AddressSanitizer; needs nightly Rust
  tables           Write the manual's tables of figures from the last run of the benchmarks
  setup            Only install what building and testing need

Each installs missing Debian or Ubuntu packages, and says so first. Builds run as you; sudo is
used for apt and for the programs that make namespaces.";

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    run(&arguments).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let Some((command, rest)) = arguments.split_first() else {
        bail!("no command was given\n\n{USAGE}");
    };
    match (command.to_str(), rest) {
        (Some("demo"), _) => demo::run(rest)?,
        (Some("test"), []) => checks::run()?,
        (Some("layers"), []) => checks::layers()?,
        (Some("lab"), _) => return lab::run(rest),
        (Some("api"), []) => api::run("check")?,
        (Some("api"), [flag]) if flag == "--release" => api::run("save")?,
        (Some("package"), []) => package::run()?,
        (Some("soak"), _) => stress::soak(rest)?,
        (Some("asan"), _) => stress::asan(rest)?,
        (Some("tables"), []) => tables::run()?,
        (Some("setup"), []) => checks::set_up()?,
        (Some(privileges::RUNNER_COMMAND), [_, ..]) => return privileges::run_as_root(rest),
        (Some("help" | "--help" | "-h"), _) => println!("{USAGE}"),
        _ => bail!("{arguments:?} is not a command\n\n{USAGE}"),
    }
    Ok(ExitCode::SUCCESS)
}
