//! `xudp completions`

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;
use xudp_cli::console;

const EXAMPLES: &str = "\
Examples:
  xudp completions bash | sudo tee /etc/bash_completion.d/xudp
  xudp completions fish > ~/.config/fish/completions/xudp.fish";

/// Print a shell's completions for this command
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell
    shell: Shell,
}

impl Args {
    pub fn run(self, mut command: clap::Command) -> Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "xudp", &mut script);
        console::print(format_args!("{}", String::from_utf8_lossy(&script)))?;
        Ok(ExitCode::SUCCESS)
    }
}
