//! Calling cargo from inside `cargo run`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Checked;

/// Every check and test selects the same packages and features, so dependencies are built once.
pub const EVERYTHING: [&str; 2] = ["--workspace", "--all-features"];

/// The repository's top folder.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask
        .ancestors()
        .nth(2)
        .expect("xtask lies in crates/xtask")
}

/// `cargo ARGUMENTS` in the repository's top folder.
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).args(arguments);
    // These describe xtask itself. Build scripts that watch them would run again on every switch
    // between `cargo xtask` and plain cargo.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(describes_package) {
            command.env_remove(name);
        }
    }
    command
}

/// Like [`command`], with warnings in the BPF programs as errors.
pub fn strict(arguments: &[&str]) -> Command {
    let mut command = command(arguments);
    command.env("XUDP_DENY_C_WARNINGS", "1");
    command
}

/// This program's file. `current_exe` names a deleted one once cargo has linked it anew.
pub fn xtask() -> Result<PathBuf> {
    Ok(std::path::absolute(
        env::args_os().next().context("xtask has no name")?,
    )?)
}

/// Builds programs of the workspace, and returns the first one's file.
pub fn build_program(names: &[&str]) -> Result<PathBuf> {
    // With a test among the targets, the features are those of `cargo xtask test`, whose build serves.
    let mut build = strict(&["build", "--test=layers"]);
    build
        .args(EVERYTHING)
        .args(names.iter().map(|name| format!("--bin={name}")));
    build.run()?;
    Ok(xtask()?.with_file_name(names[0]))
}

/// Whether cargo sets this variable to tell a running program about its package.
pub fn describes_package(variable: &str) -> bool {
    ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}
