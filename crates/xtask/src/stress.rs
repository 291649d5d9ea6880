//! `cargo xtask soak` and `cargo xtask asan`

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::privileges::Privileges;
use crate::process::Checked;
use crate::{cargo, packages};

/// The tests that reach the unsafe code.
const SANITISED: [&[&str]; 2] = [
    &[
        "-p",
        "xudp",
        "-p",
        "xudp-umem",
        "-p",
        "xudp-progs",
        "--all-features",
        "--tests",
    ],
    &["-p", "xudp-workspace", "--test", "faults"],
];

/// Runs `build`, and then `command` with its programs as root.
fn build_and_run(mut command: Command, mut build: Command, arguments: &[OsString]) -> Result<()> {
    build.run()?;
    // Only now, so that sudo's memory of the password does not run out during the build.
    let privileges = Privileges::obtain();
    ensure!(
        privileges != Privileges::Unavailable,
        "this needs root, or sudo"
    );
    privileges.lend_to(&mut command)?;
    command
        .env("XUDP_REQUIRE_PRIVILEGES", "1")
        .arg("--")
        .args(arguments)
        .run()
}

/// Runs the soak, in a debug build for its overflow checks.
pub fn soak(arguments: &[OsString]) -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::TEST])?;
    let soak = |verb| {
        let mut command = cargo::strict(&[verb, "--bin", "soak"]);
        command.arg("--all-features");
        command
    };
    build_and_run(soak("run"), soak("build"), arguments)
}

/// Runs the tests under AddressSanitizer, with `arguments` for their harness.
pub fn asan(arguments: &[OsString]) -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::TEST])?;
    let nightly = |program| {
        let mut command = Command::new("rustup");
        command
            .current_dir(cargo::root())
            .args(["run", "nightly", program]);
        command
    };
    let host = nightly("rustc").args(["--print", "host-tuple"]).read();
    let host = host.context("the sanitiser needs `rustup toolchain install nightly`")?;
    for selection in SANITISED {
        let test = || {
            let mut command = nightly("cargo");
            // Naming the target keeps the flag away from build scripts.
            command
                .args(["test", "--no-fail-fast", "--target", host.trim()])
                .args(selection);
            command.env("RUSTFLAGS", "-Zsanitizer=address");
            // Interfaces stay open until the exit by design, and some tests forget things.
            command.env("ASAN_OPTIONS", "detect_leaks=0");
            command
        };
        let mut build = test();
        build.arg("--no-run");
        build_and_run(test(), build, arguments)?;
    }
    Ok(())
}
