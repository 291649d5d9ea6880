//! `xudp run`

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use xudp_cli::run::{self, Folder, Refusal, Summary};
use xudp_cli::{console, files};

use super::flags::SocketFlags;

/// Empty where the library cannot be built.
pub const LIBRARY: &[u8] = if cfg!(all(
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
)) {
    xudp_embed::shared_library!(xudp_preload)
} else {
    &[]
};

/// As for `env` and `timeout`, since the low numbers are the program's.
const FAILED: u8 = 125;

const EXAMPLES: &str = "\
Examples:
  sudo xudp run -- netserver -D
  sudo xudp run -i eth1 --user dns -- unbound -d
  sudo xudp run --save-library /usr/local/lib/libxudp_preload.so     for LD_PRELOAD in a service file

Without --interface it uses those that `xudp attach` has prepared, or else the only suitable one.

Exit codes: the program's, or 128 and the signal that ended it; 125 xudp failed, 126 it cannot
help this program, 127 there is no such program.";

/// Run an unmodified program with its UDP sockets on the fast path
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The program and its arguments
    #[arg(
        value_name = "PROGRAM",
        required_unless_present = "save_library",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,

    /// Run it as this user, with the capabilities for AF_XDP and for low ports: a name or a number
    #[arg(long, value_parser = user)]
    user: Option<User>,

    /// Leave out the summary of its sockets
    #[arg(long, short)]
    quiet: bool,

    /// Save that summary as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,

    /// Save the stage timings of its sends and receives, for `xudp report`
    #[cfg(feature = "timing")]
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,

    /// Only write the preloaded library to a file
    #[arg(long, value_name = "FILE", exclusive = true)]
    save_library: Option<PathBuf>,

    #[command(flatten)]
    socket: SocketFlags,
}

fn user(text: &str) -> Result<User, String> {
    let found = match text.parse() {
        Ok(id) => User::from_uid(Uid::from_raw(id)),
        Err(_) => User::from_name(text),
    };
    found
        .ok()
        .flatten()
        .ok_or_else(|| "there is no such user".into())
}

impl Args {
    pub fn run(self) -> ExitCode {
        self.try_run()
            .unwrap_or_else(|error| {
                console::note(format_args!("error: {error:#}"));
                error.downcast_ref().map_or(FAILED, Refusal::exit_code)
            })
            .into()
    }

    fn try_run(self) -> Result<u8> {
        ensure!(
            !LIBRARY.is_empty(),
            "this build has no library to preload; build for x86-64 or AArch64 with glibc"
        );
        if let Some(file) = &self.save_library {
            return files::write_file(file, LIBRARY).map(|()| 0);
        }
        if let Some(file) = &self.summary {
            let writable = files::check_writable(file);
            writable.with_context(|| format!("cannot write {}", file.display()))?;
        }
        let program = run::examine(&self.command[0], self.user.as_ref())?;
        let mut variables: Vec<(_, OsString)> = (self.socket.variables().into_iter())
            .map(|(name, value)| (name, value.into()))
            .collect();
        let interfaces = run::choose_interfaces(&self.socket.builder())?;
        variables.extend(
            interfaces
                .to_name
                .iter()
                .map(|name| ("XUDP_INTERFACE", name.into())),
        );

        let folder = Folder::create(LIBRARY, self.user.as_ref())?;
        variables.push(("LD_PRELOAD", folder.preload()));
        let wants_summary = !self.quiet || self.summary.is_some();
        if wants_summary {
            variables.push(("XUDP_RUN_REPORT", folder.create_report()?.into()));
        }
        #[cfg(feature = "timing")]
        let profile = self
            .profile
            .as_deref()
            .map(|file| run::Profile::begin(file, &folder))
            .transpose()?;
        #[cfg(feature = "timing")]
        variables.extend(
            profile
                .iter()
                .map(|profile| ("XUDP_RUN_PROFILE", profile.folder().into())),
        );

        let ending = run::supervise(&program, &self.command, &variables, self.user.as_ref())?;
        // The program has run, so from here on its exit code stands.
        let mut remarks = Vec::new();
        match wants_summary.then(|| Summary::read(&folder.report())) {
            Some(Ok(summary)) => {
                remarks.extend((!self.quiet).then(|| Ok(summary.to_string())));
                let json = format!("{:#}\n", summary.to_json());
                let save = |file: &PathBuf| files::write_file(file, json.as_bytes()).err();
                remarks.extend(self.summary.as_ref().and_then(save).map(Err));
            }
            Some(Err(error)) => remarks.push(Err(error)),
            None => {}
        }
        #[cfg(feature = "timing")]
        remarks.extend(
            profile
                .and_then(|profile| profile.save(&interfaces.all).err())
                .map(Err),
        );
        if ending.has_survivors {
            let kept = folder.keep();
            let text = format!(
                "xudp: processes of the program are still running; remove {} when they have ended",
                kept.display()
            );
            remarks.extend((!self.quiet).then_some(Ok(text)));
        }
        for remark in remarks {
            console::note(remark.unwrap_or_else(|error| format!("error: {error:#}")));
        }
        Ok(ending.code)
    }
}
