//! The host's interrupts and CPUs, as sysfs and procfs show them.
//!
//! Devices are found by their bus address: `/sys/class/net` may show another namespace.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: u32 = 8192;

/// The folder that `sys`, `proc` and `run` lie in.
#[derive(Clone, Debug)]
pub struct System(PathBuf);

/// One of a NIC's interrupts that serves a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interrupt {
    /// It changes when the driver restarts.
    pub number: u32,
    /// Such as `eth1-TxRx-0`.
    pub name: String,
    /// The CPUs that may handle it.
    pub cpus: Vec<u32>,
}

/// One of a CPU's sleep states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdleState {
    /// Its position among the CPU's.
    pub index: u32,
    /// How long waking up takes.
    pub latency_micros: u32,
    /// Whether it is forbidden.
    pub disabled: bool,
}

/// Reads a list such as `0-3,8`.
pub fn parse_cpus(list: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last >= MAX_CPUS {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus)
}

/// Writes sorted numbers as such a list.
pub fn list(numbers: &[u32]) -> String {
    let runs = numbers
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    runs.collect::<Vec<_>>().join(",")
}

pub(crate) fn affinity_file(interrupt: u32) -> String {
    format!("/proc/irq/{interrupt}/smp_affinity_list")
}

pub(crate) fn governor_file(cpu: u32) -> String {
    format!("/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor")
}

pub(crate) fn idle_file(cpu: u32, state: u32, name: &str) -> String {
    format!("/sys/devices/system/cpu/cpu{cpu}/cpuidle/state{state}/{name}")
}

pub(crate) const CLOCK_FOLDER: &str = "/sys/devices/system/clocksource/clocksource0";

impl System {
    /// The running one.
    pub fn real() -> Self {
        Self::at("/")
    }

    /// A copy, for tests.
    pub fn at(root: impl AsRef<Path>) -> Self {
        Self(root.as_ref().to_owned())
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.join(file.trim_start_matches('/'))
    }

    /// A file's text without the spaces around it.
    pub fn read(&self, file: &str) -> Option<String> {
        let bytes = fs::read(self.path(file)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    pub(crate) fn write(&self, file: &str, text: &str) -> Result<()> {
        let opened = OpenOptions::new()
            .write(true)
            .truncate(true)
            .open(self.path(file));
        let written = opened.and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {text:?} to {file}"))
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }

    /// Whether a bus address is a PCI device's.
    pub fn is_pci(&self, bus_address: &str) -> bool {
        self.names_in("/sys/bus/pci/devices")
            .iter()
            .any(|name| name == bus_address)
    }

    /// The CPUs that are online.
    pub fn online_cpus(&self) -> Vec<u32> {
        let cpus = self.read("/sys/devices/system/cpu/online");
        cpus.and_then(|cpus| parse_cpus(&cpus)).unwrap_or_default()
    }

    /// Those of them that are on a node, or all if none is.
    pub fn cpus_near(&self, node: Option<u32>) -> Vec<u32> {
        let online = self.online_cpus();
        let cpus = node
            .and_then(|node| self.read(&format!("/sys/devices/system/node/node{node}/cpulist")));
        let mut cpus = cpus.and_then(|cpus| parse_cpus(&cpus)).unwrap_or_default();
        cpus.retain(|cpu| online.contains(cpu));
        if cpus.is_empty() { online } else { cpus }
    }

    /// A PCI device's queue interrupts, by number.
    pub fn interrupts(&self, bus_address: &str) -> Vec<Interrupt> {
        let numbers = self.names_in(&format!("/sys/bus/pci/devices/{bus_address}/msi_irqs"));
        let table = self.read("/proc/interrupts").unwrap_or_default();
        let interrupt = |line: &str| {
            let (number, rest) = line.trim().split_once(':')?;
            let number = numbers.iter().find(|ours| *ours == number)?.parse().ok()?;
            let name = rest
                .split_whitespace()
                .last()
                .filter(|name| serves_a_queue(name))?;
            Some(Interrupt {
                number,
                name: name.to_owned(),
                cpus: parse_cpus(&self.read(&affinity_file(number))?)?,
            })
        };
        table.lines().filter_map(interrupt).collect()
    }

    /// Whether irqbalance runs, going by its socket.
    pub fn balances_interrupts(&self) -> bool {
        let names = self.names_in("/run/irqbalance");
        let mut pids = names
            .iter()
            .filter_map(|name| name.strip_prefix("irqbalance")?.strip_suffix(".sock"));
        pids.any(|pid| self.path(&format!("/proc/{pid}")).exists())
    }

    /// A CPU's frequency governor, if it has a choice that includes `performance`.
    pub fn governor(&self, cpu: u32) -> Option<String> {
        let file = governor_file(cpu);
        let choice = self.read(&file.replace("scaling_governor", "scaling_available_governors"))?;
        choice
            .split_whitespace()
            .find(|&name| name == "performance")?;
        self.read(&file)
    }

    /// A CPU's sleep states.
    pub fn idle_states(&self, cpu: u32) -> Vec<IdleState> {
        let state = |index| {
            Some(IdleState {
                index,
                latency_micros: self.read(&idle_file(cpu, index, "latency"))?.parse().ok()?,
                disabled: self.read(&idle_file(cpu, index, "disable"))? != "0",
            })
        };
        (0..).map_while(state).collect()
    }
}

/// The others are for the link and the firmware.
fn serves_a_queue(name: &str) -> bool {
    const MARKS: [&str; 7] = [
        "-TxRx-", "-Tx-Rx-", "-rx-", "-tx-", "-input.", "-output.", "_comp",
    ];
    MARKS.iter().any(|mark| name.contains(mark))
}

#[cfg(test)]
pub(crate) mod mock {
    use super::*;

    pub const BUS: &str = "0000:03:00.0";

    /// A host with two nodes of two CPUs, untuned, and a NIC with two queues on node 1.
    pub struct MockSystem(pub System);

    impl MockSystem {
        pub fn new(test: &str) -> Self {
            let folder = format!("xudp-system-{}-{test}", std::process::id());
            let this = Self(System::at(std::env::temp_dir().join(folder)));
            this.put("/sys/devices/system/cpu/online", "0-3");
            this.put("/sys/devices/system/node/online", "0-1");
            this.put("/sys/devices/system/node/node1/cpulist", "2-3,7");
            this.put(
                "/proc/interrupts",
                "  CPU0 CPU1\n 4: 1 0 IO-APIC 4-edge ttyS0\n 40: 9 0 PCI-MSIX 0-edge eth1-TxRx-0\n \
                 41: 0 9 PCI-MSIX 1-edge eth1-TxRx-1\n 42: 0 0 PCI-MSIX 2-edge eth1\n \
                 50: 0 0 PCI-MSIX 0-edge eth2-TxRx-0\nNMI: 0 0 Non-maskable interrupts",
            );
            for number in [40, 41, 42] {
                this.put(
                    &format!("/sys/bus/pci/devices/{BUS}/msi_irqs/{number}"),
                    "msix",
                );
            }
            for number in [40, 41, 42, 50] {
                this.put(&affinity_file(number), "0-3");
            }
            for cpu in 0..4 {
                let file = governor_file(cpu);
                this.put(&file, "powersave");
                let choice = file.replace("scaling_governor", "scaling_available_governors");
                this.put(&choice, "performance powersave");
                for (state, latency) in [(0, "0"), (1, "2"), (2, "133")] {
                    this.put(&idle_file(cpu, state, "latency"), latency);
                    this.put(&idle_file(cpu, state, "disable"), "0");
                }
            }
            this
        }

        pub fn path(&self, file: &str) -> PathBuf {
            self.0.path(file)
        }

        pub fn put(&self, file: &str, text: &str) {
            let path = self.path(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    impl Drop for MockSystem {
        fn drop(&mut self) {
            let _ = fs::remove_dir_all(&self.0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::mock::{BUS, MockSystem};
    use super::*;

    #[test]
    fn cpu_lists_go_both_ways() {
        assert_eq!(parse_cpus("0-2,5\n").unwrap(), [0, 1, 2, 5]);
        assert_eq!(list(&[0, 1, 2, 5]), "0-2,5");
        for bad in ["", "3-1", "a", "0-4000000000", "1,"] {
            assert_eq!(parse_cpus(bad), None, "{bad}");
        }
    }

    #[test]
    fn only_the_devices_queue_interrupts_and_online_cpus_count() {
        let mock = MockSystem::new("readers");
        let found: Vec<_> = mock
            .0
            .interrupts(BUS)
            .into_iter()
            .map(|irq| (irq.number, irq.name))
            .collect();
        assert_eq!(
            found,
            [(40, "eth1-TxRx-0".into()), (41, "eth1-TxRx-1".into())]
        );
        assert_eq!(mock.0.cpus_near(Some(1)), [2, 3]);
        assert_eq!(mock.0.cpus_near(Some(9)), [0, 1, 2, 3]);
        assert!(mock.0.is_pci(BUS) && !mock.0.is_pci(".."));

        mock.put("/run/irqbalance/irqbalance77.sock", "");
        assert!(!mock.0.balances_interrupts());
        mock.put("/proc/77/comm", "irqbalance");
        assert!(mock.0.balances_interrupts());
    }
}
