//! `xudp profile` and `xudp report`, as a user runs them. Figures are the benchmark's business.

mod command;
mod kernel;

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, process, thread};

use xudp_cli::report::{Measurement, Run};
use xudp_cli::rr::{self, Served};
use xudp_testbed::Pair;

const XUDP: &str = env!("CARGO_BIN_EXE_xudp");

/// Runs a command that must succeed, and returns what it printed.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Profiles from `pair.b`, against a kernel socket in `pair.a`. `xudp` is the program to run there.
fn profile_peer(pair: &Pair, mut xudp: Command, count: &str) -> Run {
    let mut server = pair
        .a
        .run(|| std::net::UdpSocket::bind((pair.a.v4, 0)))
        .unwrap();
    let address = server.local_addr().unwrap().to_string();
    let done = AtomicBool::new(false);
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            rr::serve(
                &mut server,
                None,
                Duration::from_millis(20),
                &done,
                &Served::default(),
            )
        });
        let result = xudp
            .args(["profile", &address, "-r", "100", "-n", count, "--json"])
            .output();
        done.store(true, Relaxed);
        result.unwrap()
    });
    assert!(
        result.status.success(),
        "{}",
        String::from_utf8_lossy(&result.stderr)
    );
    Run::parse(&result.stdout).unwrap()
}

fn path<'a>(run: &'a Run, name: &str) -> &'a Measurement {
    let found = run
        .measurements
        .iter()
        .find(|measurement| measurement.path == name);
    found.unwrap_or_else(|| {
        panic!(
            "no {name} in\n{}",
            xudp_cli::report::table(std::slice::from_ref(run), false)
        )
    })
}

/// Asserts that these stages are there, in this order, and that the parts fit into the whole.
#[track_caller]
fn assert_stages(measurement: &Measurement, expected: &[&str]) {
    let names: Vec<_> = measurement
        .stages
        .iter()
        .map(|stage| stage.name())
        .collect();
    let mut rest = names.iter();
    assert!(
        expected.iter().all(|name| rest.any(|found| found == name)),
        "{names:?}"
    );
    let sum: f64 = measurement.parts().map(|stage| stage.time.mean).sum();
    assert!(
        sum > 0.0 && sum <= measurement.trip.mean + 1.0,
        "{sum} of {}",
        measurement.trip.mean
    );
}

/// A folder that is removed with all in it.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let folder = env::temp_dir().join(format!("xudp-{name}-{}", process::id()));
        fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    fn xudp(&self, arguments: &str) -> Command {
        let mut command = Command::new(XUDP);
        command.current_dir(&self.0).args(arguments.split(' '));
        command
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
