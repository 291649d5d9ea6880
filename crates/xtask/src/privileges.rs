//! Building as the user and running as root.

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cargo;
use crate::process::{Checked, announce, find};

/// The xtask command that cargo calls as its runner.
pub const RUNNER_COMMAND: &str = "as-root";

/// CAP_NET_ADMIN, CAP_NET_RAW and CAP_SYS_ADMIN. Root in a container often lacks them.
const NEEDED_CAPABILITIES: u64 = 1 << 12 | 1 << 13 | 1 << 21;

const STATUS: &str = "/proc/self/status";

/// How built programs get the privileges to make namespaces and AF_XDP sockets.
#[derive(Clone, Copy, PartialEq)]
pub enum Privileges {
    Held,
    ThroughSudo,
    Unavailable,
}

impl Privileges {
    /// Finds out, which may ask for the user's password.
    pub fn obtain() -> Self {
        let Ok(status) = fs::read_to_string(STATUS) else {
            return Self::Unavailable;
        };
        if capable(&status) {
            return Self::Held;
        }
        if is_root(&status) || find("sudo").is_none() {
            return Self::Unavailable;
        }
        announce("namespaces and AF_XDP need root: the built programs will run under sudo");
        match Command::new("sudo").args(["cat", STATUS]).read() {
            Ok(status) if capable(&status) => Self::ThroughSudo,
            _ => Self::Unavailable,
        }
    }

    /// Makes a `cargo run` or `cargo test` command run its programs with the privileges.
    pub fn lend_to(self, cargo: &mut Command) -> Result<()> {
        if self == Self::ThroughSudo {
            let xtask = cargo::xtask()?;
            let xtask = xtask.to_str().context("xtask's path is not UTF-8")?;
            let xtask = xtask.replace('\\', r"\\").replace('"', r#"\""#);
            let runner = format!(r#"target.'cfg(unix)'.runner = ["{xtask}", "{RUNNER_COMMAND}"]"#);
            cargo.args(["--config", &runner]);
        }
        Ok(())
    }
}

/// A command that runs as root, through sudo unless we are root already.
pub fn root_command(program: &str) -> Result<Command> {
    if is_root(&fs::read_to_string(STATUS).context(STATUS)?) {
        return Ok(Command::new(program));
    }
    let mut command = Command::new(find("sudo").context("this needs root, and there is no sudo")?);
    command.arg(program);
    Ok(command)
}

/// Runs a program as root, with those of our variables that matter to it.
pub fn run_as_root(command_line: &[OsString]) -> Result<ExitCode> {
    // Not every sudo allows `--preserve-env`, and root has no need of the user's secrets.
    let mut command = root_command("env")?;
    for (mut assignment, value) in env::vars_os() {
        if assignment.to_str().is_some_and(|name| {
            is_setting(name) || cargo::describes_package(name) || name == "LD_LIBRARY_PATH"
        }) {
            assignment.push("=");
            assignment.push(value);
            command.arg(assignment);
        }
    }
    // `env` would take a program whose path contains `=` for one more variable.
    command
        .args(["sh", "-c", r#"exec "$@""#, "sh"])
        .args(command_line);
    let status = command.status().context("starting sudo")?;
    Ok(ExitCode::from(
        status
            .code()
            .and_then(|code| code.try_into().ok())
            .unwrap_or(1),
    ))
}

/// Whether a variable is a setting of xudp or of its tests.
pub fn is_setting(variable: &str) -> bool {
    ["XUDP_", "RUST_", "PROPTEST_", "ASAN_"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
        || ["CI", "NO_COLOR"].contains(&variable)
}

fn capable(status: &str) -> bool {
    let set = field(status, "CapEff:")
        .next()
        .and_then(|set| u64::from_str_radix(set, 16).ok());
    set.is_some_and(|set| set & NEEDED_CAPABILITIES == NEEDED_CAPABILITIES)
}

fn is_root(status: &str) -> bool {
    let effective_user = field(status, "Uid:").nth(1);
    effective_user == Some("0")
}

fn field<'a>(status: &'a str, name: &str) -> impl Iterator<Item = &'a str> {
    status
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap_or_default()
        .split_whitespace()
}

#[cfg(test)]
mod tests {
    use super::{capable, is_root};

    #[test]
    fn root_in_a_default_container_is_not_capable() {
        let container = "Uid:\t0\t0\t0\t0\nCapEff:\t00000000a80425fb\n";
        assert!(is_root(container) && !capable(container));
        assert!(capable("CapEff:\t000001ffffffffff\n"));
        assert!(!is_root("Uid:\t1000\t1000\t1000\t1000\n"));
    }
}
