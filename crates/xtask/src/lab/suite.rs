//! Running the table of boots.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::apt::DownloadFailed;
use super::boots::{BOOTS, Boot};
use super::guest::{Guest, Job};
use crate::process::{Checked, announce};
use crate::{cargo, packages};

/// A built test target.
struct TestProgram {
    target: String,
    executable: PathBuf,
    /// Its package's folder, where cargo would run it.
    folder: PathBuf,
}

/// Runs the boots `names`, or all of them. A failed download is the error only if no test failed.
pub fn run(names: &[String], limit: Duration) -> Result<()> {
    let programs = build_tests()?;
    let boots = BOOTS
        .iter()
        .filter(|boot| names.is_empty() || names.iter().any(|name| name == boot.name));
    let jobs = boots
        .map(|boot| Ok((boot, job(boot, &programs)?)))
        .collect::<Result<Vec<_>>>()?;

    let mut failed = Vec::new();
    let mut skipped = Ok(());
    for (boot, job) in jobs {
        let guest = match Guest::prepare(boot.machine) {
            Err(error) if error.is::<DownloadFailed>() => {
                announce(format!("lab boot `{}` SKIPPED", boot.name));
                skipped = Err(error);
                continue;
            }
            guest => guest?,
        };
        announce(format!(
            "lab boot `{}` (emulated: its timings say nothing about performance)",
            boot.name
        ));
        let start = Instant::now();
        match guest.run(&job, limit) {
            Ok(0) => announce(format!(
                "lab boot `{}` passed in {} s",
                boot.name,
                start.elapsed().as_secs()
            )),
            Ok(code) => failed.push(format!("{} (exit code {code})", boot.name)),
            Err(error) => failed.push(format!("{} ({error:#})", boot.name)),
        }
    }
    ensure!(failed.is_empty(), "lab boots failed: {}", failed.join(", "));
    skipped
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

fn job(boot: &Boot, programs: &[TestProgram]) -> Result<Job> {
    let mut job = Job::new();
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
            !names.is_empty(),
            "boot `{boot}` selects no test of `{target}`"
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
        command_line.extend(tests.filters.iter().map(OsStr::new));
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
