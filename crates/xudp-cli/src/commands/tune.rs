//! `xudp tune`

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xudp_cli::system::System;
use xudp_cli::tune::{Change, Goal, Identity, Saved, Target};
use xudp_cli::{console, json};
use xudp_host::ethtool::Ethtool;
use xudp_host::{Link, quoted};

const EXAMPLES: &str = "\
Examples:
  xudp tune eth1 --for latency                  print the plan
  sudo xudp tune eth1 --for latency --apply     carry it out, and save what was there
  sudo xudp tune eth1 --revert                  put that back

Several changes restart the port. Run `xudp attach` first: attaching resets the interrupts' CPUs.";

/// Tune a NIC and the CPUs near it, or undo that
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The NIC
    #[arg(value_name = "IFACE")]
    interface: String,

    /// What to tune for
    #[arg(long = "for", value_name = "GOAL", required_unless_present = "revert")]
    goal: Option<Goal>,

    /// Make the changes, instead of printing them
    #[arg(long)]
    apply: bool,

    /// Put back the values from before the first --apply
    #[arg(long, conflicts_with_all = ["goal", "apply", "nic_only"])]
    revert: bool,

    /// Leave interrupts, governors and sleep states alone
    #[arg(long)]
    nic_only: bool,

    /// Where the old values are saved [default: in /run/xudp/tune]
    #[arg(long)]
    file: Option<PathBuf>,

    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, stop: &AtomicBool) -> Result<ExitCode> {
        let (link, system) = (xudp::operator::find_nic(&self.interface)?, System::real());
        let nic = Ethtool::open(&link.name)?;
        let target = Target::new(&nic, &link, &system);
        let topics = target.topics(self.nic_only);
        let (changes, heading) = match self.goal {
            Some(goal) if !self.apply => (target.plan(&topics, goal)?, "would change"),
            Some(goal) => (
                target.apply(&topics, goal, &mut self.saved(&link, &system)?, stop)?,
                "changed",
            ),
            None => (target.revert(&mut self.saved(&link, &system)?)?, "put back"),
        };
        let commands = target.commands(&changes);
        if self.json {
            let change = |(change, command): (&Change, Option<String>)| {
                let Change { from, to } = change;
                json!({ "subject": to.subject(), "from": from.value_beside(to), "to": to.value_beside(from), "commands": Vec::from_iter(command) })
            };
            let body = json!({
                "interface": link.name,
                "goal": self.goal,
                "applied": self.apply || self.revert,
                "changes": changes.iter().zip(commands).map(change).collect::<Value>(),
            });
            console::print(format_args!("{:#}", json::document("tune", body)))?;
            return Ok(ExitCode::SUCCESS);
        }
        let name = quoted(&link.name);
        if changes.is_empty() {
            console::print(format_args!("{name}: nothing to change"))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut rows = vec![[heading, "from", "command"].map(String::from).to_vec()];
        rows.extend(
            changes
                .iter()
                .zip(commands)
                .map(|(Change { from, to }, command)| {
                    vec![
                        to.subject(),
                        from.value_beside(to),
                        command.unwrap_or_default(),
                    ]
                }),
        );
        console::print(console::table(3, &rows))?;
        let file = self
            .file
            .iter()
            .map(|file| format!(" --file {}", quoted(&file.to_string_lossy())));
        match (self.apply, self.revert) {
            (true, _) => console::note(format_args!(
                "\n`xudp tune {name} --revert{}` undoes this.",
                file.collect::<String>()
            )),
            (_, false) => console::note(
                "\nNothing was changed: add --apply. The link may drop for some seconds.",
            ),
            _ => {}
        }
        if !self.revert && !self.nic_only && system.balances_interrupts() {
            console::note(
                "irqbalance will move the interrupts again; run `systemctl stop irqbalance`.",
            );
        }
        Ok(ExitCode::SUCCESS)
    }

    fn saved(&self, link: &Link, system: &System) -> Result<Saved> {
        let boot = system.read("/proc/sys/kernel/random/boot_id");
        let identity = Identity {
            name: link.name.clone(),
            boot: boot.context("cannot read the kernel's boot_id; mount /proc")?,
            namespace: xudp_host::current_namespace_id()?,
            index: link.index,
        };
        let file = self.file.clone().unwrap_or_else(|| identity.default_file());
        if let Some(folder) = file.parent().filter(|_| self.apply && self.file.is_none()) {
            let made = fs::create_dir_all(folder);
            made.with_context(|| {
                format!("cannot make {} (use sudo, or --file)", folder.display())
            })?;
        }
        let is_there = file
            .try_exists()
            .with_context(|| format!("cannot read {}", file.display()))?;
        ensure!(
            self.apply || is_there,
            "nothing is saved for {} in {}; it has not been tuned since the boot or the last --revert",
            quoted(&link.name),
            file.display()
        );
        Saved::open(&file, identity)
    }
}
