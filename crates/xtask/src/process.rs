//! Running other programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Tells the user what happens next.
pub fn announce(message: impl AsRef<str>) {
    eprintln!("xtask: {}", message.as_ref());
}

/// Finds a program on `PATH` or in the system folders that a user's `PATH` often lacks.
pub fn find(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_file())
}

/// A command for a program that [`find`] looks up.
pub fn tool(name: &str) -> Command {
    Command::new(find(name).unwrap_or_else(|| name.into()))
}

/// Runs a [`Command`] that has to succeed.
pub trait Checked {
    /// Runs it with our own input and output.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn read_bytes(&mut self) -> Result<Vec<u8>>;
    /// Runs it and returns its standard output as text.
    fn read(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read_bytes()?).into_owned())
    }
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("starting `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read_bytes(&mut self) -> Result<Vec<u8>> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("starting `{}`", describe(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed ({})",
            describe(self),
            output.status
        );
        Ok(output.stdout)
    }
}

/// The command line, for people to read.
pub fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    let words: Vec<_> = [program]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    words.join(" ")
}

/// Removes a folder with all in it, if it is there.
pub fn remove_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("removing {}", folder.display()))?;
    }
    Ok(())
}
