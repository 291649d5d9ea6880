//! `cargo xtask lab`: a QEMU guest with what veth cannot show, zero-copy NICs and two NUMA nodes.
//!
//! `apt` downloads packages, `parts` unpacks QEMU and the kernels from them, `initramfs` packs
//! `init.sh` with a job, and `guest` boots that. `boots` is the table of what to run, and `suite`
//! runs it.
//!
//! In the guest:
//!
//! - `Pair::new()` lends the two NICs, to one pair at a time, and resets them afterwards. A pair with
//!   chosen queues or MTU, and a thread's second pair, is a veth. So are a bond's further members.
//! - igb has four queues, which overtake each other, and virtio-net one.
//! - `pair.a` is on NUMA node 1 (CPUs 2-3) and `pair.b` on node 0. Each has 1 GiB and 64 huge pages.
//! - Programs run as root in the current folder, with our `XUDP_*` and `RUST_*` variables. Tests run
//!   one at a time and may not skip.
//! - `XUDP_TEST_ENDLESS_LEASE` is set, which only builds with `unstable-internals` heed. An emulated
//!   control thread is often late, and datagrams would then take the twin.
//! - The machine's files are all there, and writes are lost. Kernel modules load when first used.
//! - CPU mitigations are off, so the new kernel's verifier skips its speculation checks.

mod apt;
mod boots;
mod guest;
mod initramfs;
mod parts;
mod suite;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::packages;
use crate::process::announce;
use guest::{Guest, Job};
pub use parts::servers;

/// How long a guest may run. It only ends a hang, so it is far above any real run.
const DEFAULT_LIMIT: Duration = Duration::from_secs(1200);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kernel {
    /// The newest in Debian's backports. It has zero-copy on igb and virtio-net.
    New,
    /// Debian 12's 6.1, the oldest that xudp supports. It has copy mode only.
    Old,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Nic {
    Igb,
    Virtio,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Machine {
    kernel: Kernel,
    nic: Nic,
}

#[derive(Debug, PartialEq)]
enum Work {
    /// The boots of these names, or the usual ones.
    Table(Vec<String>),
    Program(Machine, Vec<OsString>),
}

/// Runs the command line that follows `lab`.
pub fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let (work, limit) = parse(arguments)?;
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the lab runs this machine's programs in an x86-64 Linux guest, so it needs such a machine"
    );
    packages::install(&[packages::TESTBED, packages::TEST, packages::LAB])?;

    match work {
        Work::Table(names) => match suite::run(&names, limit) {
            Err(error) if error.is::<apt::DownloadFailed>() => {
                announce(format!("THE LAB WAS SKIPPED, WHOLLY OR IN PART: {error:#}"));
                Ok(ExitCode::SUCCESS)
            }
            outcome => outcome.map(|()| ExitCode::SUCCESS),
        },
        Work::Program(machine, command_line) => {
            let mut job = Job::new();
            job.add(&std::env::current_dir()?, &command_line);
            Ok(Guest::prepare(machine)?.run(&job, "", limit)?.into())
        }
    }
}

fn parse(arguments: &[OsString]) -> Result<(Work, Duration)> {
    let mut machine = Machine {
        kernel: Kernel::New,
        nic: Nic::Igb,
    };
    let mut machine_chosen = false;
    let mut limit = DEFAULT_LIMIT;
    let mut names = Vec::new();

    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        let mut value = || {
            arguments
                .next()
                .and_then(|value| value.to_str())
                .unwrap_or_default()
        };
        match &*argument.to_string_lossy() {
            "--kernel" => {
                machine_chosen = true;
                machine.kernel = match value() {
                    "new" => Kernel::New,
                    "old" => Kernel::Old,
                    other => bail!("--kernel is `new` or `old`, not {other:?}"),
                }
            }
            "--nic" => {
                machine_chosen = true;
                machine.nic = match value() {
                    "igb" => Nic::Igb,
                    "virtio" => Nic::Virtio,
                    other => bail!("--nic is `igb` or `virtio`, not {other:?}"),
                }
            }
            "--limit" => {
                let seconds: u32 = value().parse().context("--limit is a number of seconds")?;
                limit = Duration::from_secs(seconds.into());
            }
            "--" => {
                ensure!(
                    names.is_empty(),
                    "give either names of boots or `-- PROGRAM`, not both"
                );
                ensure!(arguments.len() > 0, "a program must follow `--`");
                return Ok((Work::Program(machine, arguments.cloned().collect()), limit));
            }
            name if boots::BOOTS.iter().any(|boot| boot.name == name) => {
                names.push(name.to_owned())
            }
            other => {
                let known: Vec<_> = boots::BOOTS.iter().map(|boot| boot.name).collect();
                bail!(
                    "{other:?} is none of --kernel, --nic, --limit, `--` or the boots {}",
                    known.join(", ")
                );
            }
        }
    }
    ensure!(
        !machine_chosen,
        "--kernel and --nic go with `-- PROGRAM`: each boot of the table has its own"
    );
    Ok((Work::Table(names), limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Work> {
        let words: Vec<_> = line.split_whitespace().map(OsString::from).collect();
        parse(&words).map(|(work, _)| work)
    }

    #[test]
    fn words_after_the_dashes_belong_to_the_program() {
        let machine = Machine {
            kernel: Kernel::Old,
            nic: Nic::Igb,
        };
        let expected = Work::Program(machine, vec!["x".into(), "--nic".into()]);
        assert_eq!(parsed("--kernel old -- x --nic").unwrap(), expected);
    }

    #[test]
    fn mistakes_are_refused_with_the_allowed_values() {
        for (line, hint) in [
            ("--nic e1000 -- x", "`igb` or `virtio`"),
            ("--kernel", "`new` or `old`"),
            ("--kernel old", "-- PROGRAM"),
            ("--", "must follow"),
            ("igbb", "boots igb, "),
        ] {
            let message = parsed(line).unwrap_err().to_string();
            assert!(message.contains(hint), "{line}: {message}");
        }
    }
}
