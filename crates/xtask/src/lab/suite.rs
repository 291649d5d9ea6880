//! Running the table of boots.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::apt::DownloadFailed;
use super::boots::{BOOTS, Boot};
use super::guest::{EmulatorFailed, Guest, Job};
use super::parts;
use crate::process::{Checked, announce};
use crate::{cargo, packages};

/// A built test target.
struct TestProgram {
    target: String,
    executable: PathBuf,
    /// Its package's folder, where cargo would run it.
    folder: PathBuf,
}

/// One boot of a guest.
struct Session {
    name: String,
    guest: Guest,
    job: Job,
}

/// Runs the boots `names`, or the usual ones. A failed download is the error only if no test failed.
pub fn run(names: &[String], limit: Duration) -> Result<()> {
    let programs = build_tests()?;
    let is_chosen = |boot: &&Boot| match names {
        [] => boot.shards.is_none(),
        _ => names.iter().any(|name| name == boot.name),
    };
    let (mut sessions, mut skipped) = (Vec::new(), Ok(()));
    for boot in BOOTS.iter().filter(is_chosen) {
        for shard in 0..boot.shards.unwrap_or(1) {
            let name = match boot.shards {
                Some(2..) => format!("{} {}", boot.name, shard + 1),
                _ => boot.name.to_owned(),
            };
            let prepare = |job| {
                let guest = Guest::prepare(boot.machine)?;
                anyhow::Ok((guest, job))
            };
            match job(boot, shard, &programs).and_then(prepare) {
                Err(error) if error.is::<DownloadFailed>() => {
                    announce(format!("lab boot `{name}` SKIPPED"));
                    skipped = Err(error);
                    break;
                }
                prepared => {
                    let (guest, job) = prepared?;
                    sessions.push(Session { name, guest, job });
                }
            }
        }
    }

    announce("the lab is emulated: its timings say nothing about performance");
    let (waiting, failed) = (Mutex::new(sessions.iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().expect("nothing panics under it").next();
    thread::scope(|scope| {
        for _ in 0..guests_at_once() {
            scope.spawn(|| {
                for session in std::iter::from_fn(next) {
                    if let Err(error) = session.run(limit) {
                        let text = format!("{} ({error:#})", session.name);
                        failed.lock().expect("nothing panics under it").push(text);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "lab boots failed: {}", failed.join(", "));
    skipped
}

/// A guest spends a third of its time waiting for links, and may use 2 GiB.
fn guests_at_once() -> usize {
    thread::available_parallelism().map_or(1, |cpus| (cpus.get() * 3 / 2).min(4))
}

impl Session {
    fn run(&self, limit: Duration) -> Result<()> {
        let (name, start) = (&self.name, Instant::now());
        announce(format!("lab boot `{name}`"));
        let code = run_despite_crashes(|| self.guest.run(&self.job, &format!("[{name}] "), limit))?;
        ensure!(code == 0, "exit code {code}");
        announce(format!(
            "lab boot `{name}` passed in {} s",
            start.elapsed().as_secs()
        ));
        Ok(())
    }
}

/// QEMU 10 sometimes fails an assertion while a guest with several CPUs sets up its PCI buses.
fn run_despite_crashes(boot: impl Fn() -> Result<u8>) -> Result<u8> {
    for _ in 0..2 {
        match boot() {
            Err(error) if error.is::<EmulatorFailed>() => {
                announce(format!("{error}; booting again"))
            }
            outcome => return outcome,
        }
    }
    boot()
}

/// Builds what `cargo xtask test` builds, so that after it there is nothing to do.
fn build_tests() -> Result<Vec<TestProgram>> {
    packages::install(&[packages::BUILD])?;
    let messages = cargo::strict(&[
        "test",
        "--no-run",
        "--message-format=json-render-diagnostics",
    ])
    .args(cargo::EVERYTHING)
    .read()?;
    let program = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["profile"]["test"].as_bool().filter(|&test| test)?;
        Some(TestProgram {
            target: message["target"]["name"].as_str()?.to_owned(),
            executable: message["executable"].as_str()?.into(),
            folder: PathBuf::from(message["manifest_path"].as_str()?)
                .parent()?
                .to_owned(),
        })
    };
    Ok(messages.lines().filter_map(program).collect())
}

fn job(boot: &Boot, shard: usize, programs: &[TestProgram]) -> Result<Job> {
    let shards = boot.shards.unwrap_or(1);
    let mut job = Job::new();
    if !boot.packages.is_empty() {
        let copy = "tar -c . | tar -x -C / --keep-directory-symlink";
        job.add(&parts::overlay(boot.packages)?, &["sh", "-c", copy]);
    }
    for tests in boot.tests {
        let (boot, target) = (boot.name, tests.target);
        let matching: Vec<_> = programs
            .iter()
            .filter(|program| program.target == target)
            .collect();
        let [program] = matching[..] else {
            bail!(
                "boot `{boot}` names the test target `{target}`, of which there are {}",
                matching.len()
            );
        };
        // A filter that a renamed test has left behind would pass without testing anything.
        let names = selected_tests(program, tests.filters)?;
        ensure!(
            names.len() >= shards,
            "boot `{boot}` selects too few tests of `{target}`"
        );
        for filter in tests
            .filters
            .iter()
            .take_while(|word| !word.starts_with('-'))
        {
            ensure!(
                names.iter().any(|name| name.contains(filter)),
                "boot `{boot}`: `{filter}` matches no test of `{target}`"
            );
        }

        let mut command_line = vec![program.executable.as_os_str()];
        command_line.extend(["--exact", "--include-ignored"].map(OsStr::new));
        command_line.extend(names.iter().skip(shard).step_by(shards).map(OsStr::new));
        job.add(&program.folder, &command_line);
    }
    Ok(job)
}

/// The tests that would really run.
fn selected_tests(program: &TestProgram, filters: &[&str]) -> Result<Vec<String>> {
    let list = |options: &[&str]| -> Result<Vec<String>> {
        let listed = Command::new(&program.executable)
            .arg("--list")
            .args(options)
            .read()?;
        Ok(listed
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .map(str::to_owned)
            .collect())
    };
    let mut names = list(filters)?;
    if !filters
        .iter()
        .any(|word| ["--ignored", "--include-ignored"].contains(word))
    {
        let ignored = list(&["--ignored"])?;
        names.retain(|name| !ignored.contains(name));
    }
    Ok(names)
}
