//! Tuning a NIC and the CPUs near it, and undoing that.
//!
//! Each old value is [`Saved`] before its change is made, so a run can be reverted wherever it ends.

mod nic;
mod plan;
mod saved;
mod setting;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail, ensure};
use xudp_host::{Driver, Link};

pub use nic::Nic;
pub use plan::Topic;
pub use saved::{Identity, Saved};
pub use setting::{Change, Setting};

use crate::system::{self, Interrupt, System};

/// What to tune for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// The shortest round trip
    Latency,
    /// The most datagrams a second
    Throughput,
}

/// A NIC in its host.
pub struct Target<'a> {
    nic: &'a dyn Nic,
    system: &'a System,
    name: String,
    /// Only that of a PCI device.
    bus_address: Option<String>,
    /// The CPUs near it.
    cpus: Vec<u32>,
    rss_queues: Option<u32>,
    /// virtio-net shows a moderation that most hypervisors do not let it set.
    moderates: bool,
}

impl<'a> Target<'a> {
    /// `nic` is that of `link`.
    pub fn new(nic: &'a dyn Nic, link: &Link, system: &'a System) -> Self {
        Self {
            nic,
            system,
            name: link.name.clone(),
            bus_address: link
                .bus_address
                .clone()
                .filter(|address| system.is_pci(address)),
            cpus: system.cpus_near(link.numa_node),
            rss_queues: Driver::of(link).and_then(|driver| driver.rss_queues),
            moderates: link.driver.as_deref() != Some("virtio_net"),
        }
    }

    /// The CPUs near the NIC.
    pub fn cpus(&self) -> &[u32] {
        &self.cpus
    }

    /// The topics to tune. The host's CPUs are left alone for a virtual device, which any container
    /// may have.
    pub fn topics(&self, nic_only: bool) -> Vec<Topic> {
        let with_host = !nic_only && self.bus_address.is_some();
        let is_nics =
            |topic: &Topic| !matches!(topic, Topic::Affinity | Topic::Governor | Topic::IdleStates);
        Topic::ALL
            .into_iter()
            .filter(|topic| with_host || is_nics(topic))
            .collect()
    }

    fn interrupts(&self) -> Vec<Interrupt> {
        let address = self.bus_address.as_deref();
        address
            .map(|address| self.system.interrupts(address))
            .unwrap_or_default()
    }

    /// The shell commands that make those changes.
    pub fn commands(&self, changes: &[Change]) -> Vec<Option<String>> {
        let interrupts = self.interrupts();
        changes
            .iter()
            .map(|change| change.command(&self.name, &interrupts))
            .collect()
    }

    /// All that must change, as far as can be told before the first change.
    pub fn plan(&self, topics: &[Topic], goal: Goal) -> Result<Vec<Change>> {
        let changes = topics.iter().map(|&topic| self.changes(topic, goal));
        Ok(changes.collect::<Result<Vec<_>>>()?.concat())
    }

    fn write(&self, setting: &Setting) -> Result<()> {
        match setting {
            Setting::Affinity { interrupt, cpus } => {
                let found = self
                    .interrupts()
                    .into_iter()
                    .find(|found| found.name == *interrupt);
                let found =
                    found.with_context(|| format!("the interrupt {interrupt:?} is gone"))?;
                self.system
                    .write(&system::affinity_file(found.number), &system::list(cpus))
            }
            Setting::Governor { cpu, name } => {
                self.system.write(&system::governor_file(*cpu), name)
            }
            Setting::IdleState {
                cpu,
                state,
                disabled,
            } => {
                let file = system::idle_file(*cpu, *state, "disable");
                self.system.write(&file, if *disabled { "1" } else { "0" })
            }
            _ => self.nic.set(setting),
        }
    }

    /// Makes the changes, and returns them. After a failure or `stop`, all is as it was.
    pub fn apply(
        &self,
        topics: &[Topic],
        goal: Goal,
        saved: &mut Saved,
        stop: &AtomicBool,
    ) -> Result<Vec<Change>> {
        let (earlier, mut undo, mut done) = (saved.before.len(), Vec::new(), Vec::new());
        let mut work = || {
            // Each topic is planned anew, since a change of channels changes other things.
            for &topic in topics {
                for change in self.changes(topic, goal)? {
                    ensure!(!stop.load(Relaxed), "a signal came");
                    // New channels come with new interrupts, which forget their CPUs.
                    let lost = (topic == Topic::Channels).then(|| self.current(Topic::Affinity));
                    for setting in lost.transpose()?.iter().flatten().chain([&change.from]) {
                        saved.remember(setting)?;
                        undo.push(setting.clone());
                    }
                    self.write(&change.to)?;
                    done.push(change);
                }
            }
            Ok(())
        };
        let Err(error) = work() else {
            return Ok(done);
        };
        if let Some((_, cause)) = self.restore(&undo).failed.first() {
            bail!("{error:#}; undoing the earlier changes failed too ({cause:#}); run --revert");
        }
        saved.before.truncate(earlier);
        // If that fails, the file lists values that are in force.
        let _ = saved.store();
        Err(anyhow!("{error:#}; nothing was left changed"))
    }

    /// Puts back what was saved, and returns those changes. What fails stays saved.
    pub fn revert(&self, saved: &mut Saved) -> Result<Vec<Change>> {
        let Restored { done, failed } = self.restore(&saved.before);
        saved
            .before
            .retain(|setting| failed.iter().any(|(failed, _)| failed == setting));
        saved.store()?;
        let causes: Vec<String> = failed
            .iter()
            .map(|(_, cause)| format!("{cause:#}"))
            .collect();
        ensure!(
            causes.is_empty(),
            "{}; the rest was put back, and --revert can be run again",
            causes.join("; ")
        );
        Ok(done)
    }

    /// The NIC's settings go back newest first, and then the host's, which a restart may reset.
    fn restore(&self, before: &[Setting]) -> Restored {
        let mut settings: Vec<&Setting> = before.iter().rev().collect();
        settings.sort_by_key(|setting| !setting.is_nics());
        let mut restored = Restored::default();
        for to in settings {
            let put_back = || match self.read(to)? {
                Some(from) if from == *to => Ok(None),
                Some(from) => self.write(to).map(|()| {
                    Some(Change {
                        from,
                        to: to.clone(),
                    })
                }),
                // It came with channels that are gone again.
                None if matches!(to, Setting::Affinity { .. }) => Ok(None),
                None => bail!("the {} cannot be set here now", to.subject()),
            };
            match put_back() {
                Ok(change) => restored.done.extend(change),
                Err(cause) => restored.failed.push((to.clone(), cause)),
            }
        }
        restored
    }
}

#[derive(Default)]
struct Restored {
    done: Vec<Change>,
    failed: Vec<(Setting, anyhow::Error)>,
}
