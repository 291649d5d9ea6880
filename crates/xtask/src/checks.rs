//! `cargo xtask test` and `cargo xtask setup`

use std::env;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::cargo::{self, EVERYTHING};
use crate::packages;
use crate::privileges::Privileges;
use crate::process::{Checked, announce, describe, find};

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

/// Installs the system packages and toolchain components that [`run`] needs.
pub fn set_up() -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::TEST])?;
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo::command(&[subcommand, "--version"])
            .output()?
            .status
            .success()
        {
            announce(format!(
                "adding the missing toolchain component {component}"
            ));
            let added = Command::new("rustup")
                .args(["component", "add", component])
                .run();
            added.with_context(|| {
                format!("install {component} in the way that you installed Rust")
            })?;
        }
    }
    Ok(())
}

/// Runs every check and test that needs no lab, the quickest first.
pub fn run() -> Result<()> {
    set_up()?;
    step(&mut cargo::command(&["fmt", "--all", "--check"]))?;
    step(
        cargo::strict(&["clippy", "--all-targets"])
            .args(EVERYTHING)
            .args(DENY_WARNINGS),
    )?;
    step(
        cargo::strict(&["clippy", "--package", "xudp", "--no-default-features"])
            .args(DENY_WARNINGS),
    )?;
    step(
        cargo::strict(&[
            "clippy",
            "--package",
            "xudp",
            "--no-default-features",
            "--features",
            "timing,tokio",
        ])
        .args(DENY_WARNINGS),
    )?;
    // What other systems get, run on this one.
    let mut portable = cargo::strict(&[
        "test",
        "--package",
        "xudp",
        "--no-default-features",
        "--test",
        "loopback",
    ]);
    step(portable.env("XUDP_TEST_PORTABLE", "1"))?;
    step(&mut rustdoc())?;
    // Build first, so that sudo's memory of the password does not run out meanwhile.
    step(cargo::strict(&["test", "--no-run"]).args(EVERYTHING))?;

    let privileges = Privileges::obtain();
    let may_skip = privileges == Privileges::Unavailable
        && env::var_os("CI").is_none_or(|value| value != "true");
    let mut tests = cargo::strict(&["test", "--no-fail-fast"]);
    privileges.lend_to(tests.args(EVERYTHING))?;
    if !may_skip {
        tests.env("XUDP_REQUIRE_PRIVILEGES", "1");
    }
    if packages::UNPACKED.iter().any(|name| find(name).is_none()) {
        match crate::lab::servers() {
            Ok(folder) => _ = tests.env("XUDP_TEST_TOOLS", folder),
            Err(error) => {
                let names = packages::UNPACKED.join(", ");
                announce(format!("THE TESTS WITH {names} ARE SKIPPED: {error:#}"));
                tests.arg("--");
                for name in packages::UNPACKED {
                    tests.args(["--skip", &format!("::{name}_")]);
                }
            }
        }
    }
    step(&mut tests)?;

    announce(if may_skip {
        "passed, but every test that needs root was SKIPPED: run this where you have root or sudo"
    } else {
        "all checks and tests passed"
    });
    Ok(())
}

/// Runs the one test of [`run`] that holds the crates' layers, and builds nothing else for it.
pub fn layers() -> Result<()> {
    cargo::command(&["test", "--quiet", "--package=xtask", "--test=layers"]).run()
}

/// Libraries only: the `xudp` command's page would overwrite the `xudp` crate's.
pub fn rustdoc() -> Command {
    let mut doc = cargo::strict(&["doc", "--no-deps", "--lib"]);
    doc.args(EVERYTHING).env("RUSTDOCFLAGS", "-D warnings");
    doc
}

pub fn step(command: &mut Command) -> Result<()> {
    announce(describe(command));
    let start = Instant::now();
    command.run()?;
    announce(format!("took {} s", start.elapsed().as_secs()));
    Ok(())
}
