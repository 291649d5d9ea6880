//! The output options of `xudp profile` and `xudp report`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xudp_cli::console;
use xudp_cli::files::{create_draft, is_device, resolve, write_file};
use xudp_cli::report::{self, Run};

/// The ways to show a run.
#[derive(clap::Args)]
pub struct Outputs {
    /// Write a self-contained page with the charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Write an HdrHistogram log with one histogram per stage
    #[arg(long, value_name = "FILE")]
    hlog: Option<PathBuf>,

    /// Write sample trips as a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Print the table in cycles of the clock instead of nanoseconds
    #[arg(long)]
    cycles: bool,
}

impl Outputs {
    /// Refuses, before any work, files that cannot be written or that would replace one another.
    pub fn check(&self, inputs: &[PathBuf], json: Option<&Path>) -> Result<()> {
        let mut taken: Vec<_> = inputs
            .iter()
            .filter_map(|input| input.canonicalize().ok())
            .collect();
        let outputs = [&self.html, &self.hlog, &self.trace].map(Option::as_deref);
        for path in outputs.into_iter().chain([json]).flatten() {
            let mut check = || {
                ensure!(!path.is_dir(), "it is a folder");
                if is_device(path) {
                    return Ok(());
                }
                let target = resolve(path)?;
                ensure!(
                    !taken.contains(&target),
                    "this command reads or writes that file already; choose another name"
                );
                let (draft, _) = create_draft(&target)?;
                taken.push(target);
                Ok(fs::remove_file(draft)?)
            };
            check().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn write_files(&self, runs: &[Run]) -> Result<()> {
        if let Some(path) = &self.html {
            write_file(path, report::page(runs)?.as_bytes())?;
        }
        if let Some(path) = &self.hlog {
            write_file(path, &report::histogram_log(runs)?)?;
        }
        if let Some(path) = &self.trace {
            write_file(path, report::trace(runs).as_bytes())?;
        }
        Ok(())
    }

    pub fn print_table(&self, runs: &[Run]) -> Result<()> {
        console::print(report::table(runs, self.cycles).trim_end())
    }
}
