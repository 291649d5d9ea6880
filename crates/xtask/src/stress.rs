//! `cargo xtask soak` and `cargo xtask asan`

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::privileges::{self, Privileges};
use crate::process::{Checked, announce};
use crate::{cargo, packages};

/// The packages whose tests reach the unsafe code. The preloaded library's cannot be among them: it
/// has an allocator of its own, and its programs have no sanitiser.
const SANITISED: [&str; 8] = [
    "xudp",
    "xudp-echo",
    "xudp-host",
    "xudp-progs",
    "xudp-timing",
    "xudp-umem",
    "xudp-wire",
    "xudp-workspace",
];

/// Runs the soak, in a debug build for its overflow checks.
pub fn soak(arguments: &[OsString]) -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::TEST])?;
    let soak = cargo::build_program(&["soak", "xudp"])?;
    privileges::root_command(&soak.to_string_lossy())?
        .args(arguments)
        .run()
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
    let test = || {
        let mut command = nightly("cargo");
        // Naming the target keeps the flag away from build scripts.
        command.args(["test", "--no-fail-fast", "--target", host.trim()]);
        command.args(SANITISED.map(|name| format!("--package={name}")));
        command.arg("--all-features");
        command.envs(["RUSTFLAGS", "RUSTDOCFLAGS"].map(|name| (name, "-Zsanitizer=address")));
        // Interfaces stay open until the exit by design, and some tests forget things.
        command.env("ASAN_OPTIONS", "detect_leaks=0");
        command
    };
    test().arg("--no-run").run()?;
    // Only now, so that sudo's memory of the password does not run out during the build.
    let (privileges, mut tests) = (Privileges::obtain(), test());
    ensure!(
        privileges != Privileges::Unavailable,
        "this needs root, or sudo"
    );
    privileges.lend_to(&mut tests)?;
    tests.env("XUDP_REQUIRE_PRIVILEGES", "1");
    announce("the tests under `ulimit -v` are SKIPPED, as the sanitiser itself runs out of memory");
    tests.args(["--", "--skip", "little_memory_is_left"]);
    tests.args(arguments).run()
}
