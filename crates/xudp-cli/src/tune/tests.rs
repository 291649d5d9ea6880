use std::cell::{Cell, RefCell};
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;

use super::*;
use crate::system::mock::{BUS, MockSystem};

/// An ixgbe as its driver starts it.
pub struct MockNic {
    settings: RefCell<Vec<Setting>>,
    /// The calls that succeed before one is refused.
    patience: Cell<usize>,
    /// Whether the process then dies just after that call, instead.
    dies: Cell<bool>,
    steered: Cell<bool>,
}

impl MockNic {
    pub fn new() -> Self {
        let hash = |ipv6| Setting::UdpHash { ipv6, fields: 0x30 };
        Self {
            settings: RefCell::new(vec![
                Setting::Pause {
                    autoneg: true,
                    rx: true,
                    tx: true,
                },
                Setting::Lro { on: true },
                Setting::Channels {
                    rx: 0,
                    tx: 0,
                    combined: 4,
                },
                Setting::Rings { rx: 512, tx: 512 },
                hash(false),
                hash(true),
                Setting::Moderation {
                    rx_usecs: 1,
                    tx_usecs: 0,
                    adaptive_rx: false,
                    adaptive_tx: false,
                },
            ]),
            patience: Cell::new(usize::MAX),
            dies: Cell::new(false),
            steered: Cell::new(false),
        }
    }
}

impl Nic for MockNic {
    fn settings(&self) -> Result<Vec<Setting>> {
        Ok(self.settings.borrow().clone())
    }

    fn set(&self, setting: &Setting) -> Result<()> {
        let is_last = self.patience.replace(self.patience.get().wrapping_sub(1)) == 0;
        ensure!(!is_last || self.dies.get(), "the driver refuses");
        let mut settings = self.settings.borrow_mut();
        *settings
            .iter_mut()
            .find(|old| old.subject() == setting.subject())
            .unwrap() = setting.clone();
        if is_last {
            resume_unwind(Box::new("killed"));
        }
        Ok(())
    }

    fn limits(&self) -> (u32, u32) {
        (63, 4096)
    }

    fn is_steered(&self) -> bool {
        self.steered.get()
    }
}

pub fn target<'a>(nic: &'a MockNic, system: &'a MockSystem) -> Target<'a> {
    Target {
        nic,
        system: &system.0,
        name: "eth1".into(),
        bus_address: Some(BUS.into()),
        cpus: system.0.cpus_near(Some(1)),
        rss_queues: Some(16),
        moderates: true,
    }
}

fn identity() -> Identity {
    Identity {
        name: "eth1".into(),
        boot: "b".into(),
        namespace: 1,
        index: 2,
    }
}

fn file(system: &MockSystem) -> PathBuf {
    system.path("saved.json")
}

fn saved(system: &MockSystem) -> Saved {
    Saved::open(&file(system), identity()).unwrap()
}

fn state(target: &Target) -> Vec<Setting> {
    Topic::ALL
        .map(|topic| target.current(topic).unwrap())
        .concat()
}

fn apply(target: &Target, system: &MockSystem, goal: Goal) -> Result<Vec<Change>> {
    target.apply(
        &Topic::ALL,
        goal,
        &mut saved(system),
        &AtomicBool::new(false),
    )
}

fn commands(target: &Target, goal: Goal) -> Vec<String> {
    let plan = target.plan(&Topic::ALL, goal).unwrap();
    target.commands(&plan).into_iter().flatten().collect()
}

#[test]
fn the_plans_for_an_untuned_ixgbe() {
    let (nic, system) = (MockNic::new(), MockSystem::new("plans"));
    let mut target = target(&nic, &system);
    assert_eq!(
        commands(&target, Goal::Latency),
        [
            "ethtool -A eth1 autoneg off rx off tx off",
            "ethtool -K eth1 lro off",
            "ethtool -L eth1 combined 2",
            "ethtool -N eth1 rx-flow-hash udp4 sdfn",
            "ethtool -N eth1 rx-flow-hash udp6 sdfn",
            "ethtool -C eth1 rx-usecs 0",
            "echo 2 > /proc/irq/40/smp_affinity_list",
            "echo 3 > /proc/irq/41/smp_affinity_list",
            "echo performance > /sys/devices/system/cpu/cpu2/cpufreq/scaling_governor",
            "echo performance > /sys/devices/system/cpu/cpu3/cpufreq/scaling_governor",
            "echo 1 > /sys/devices/system/cpu/cpu2/cpuidle/state2/disable",
            "echo 1 > /sys/devices/system/cpu/cpu3/cpuidle/state2/disable",
        ]
    );
    target.name = "a;b".into();
    nic.steered.set(true);
    let plan = commands(&target, Goal::Throughput).join("\n");
    assert!(
        plan.contains("ethtool -G 'a;b' rx 1024\n") && plan.contains("-C 'a;b' rx-usecs 50\n"),
        "{plan}"
    );
    assert!(!plan.contains("cpuidle") && !plan.contains("-L"), "{plan}");

    assert_eq!(target.topics(true).len(), 7);
    target.bus_address = None;
    assert_eq!(target.topics(false), target.topics(true));
}

#[test]
fn revert_goes_back_to_before_the_first_apply() {
    let (nic, system) = (MockNic::new(), MockSystem::new("revert"));
    let target = target(&nic, &system);
    let before = state(&target);
    for goal in [Goal::Latency, Goal::Throughput] {
        let plan = target.plan(&Topic::ALL, goal).unwrap();
        assert_eq!(apply(&target, &system, goal).unwrap(), plan);
        assert_eq!(target.plan(&Topic::ALL, goal).unwrap(), []);
    }
    assert_eq!(
        system.0.read(&system::governor_file(0)).unwrap(),
        "powersave"
    );
    assert_eq!(target.revert(&mut saved(&system)).unwrap().len(), 13);
    assert_eq!(state(&target), before);
    assert!(!file(&system).exists());
}

#[test]
fn a_refusal_or_death_at_any_call_is_undone() {
    for (calls, dies) in (0..6).flat_map(|calls| [(calls, false), (calls, true)]) {
        let (nic, system) = (MockNic::new(), MockSystem::new("refusal"));
        let target = target(&nic, &system);
        let before = state(&target);
        nic.patience.set(calls);
        nic.dies.set(dies);
        match catch_unwind(AssertUnwindSafe(|| apply(&target, &system, Goal::Latency))) {
            Ok(outcome) => assert_eq!(
                outcome.unwrap_err().to_string(),
                "the driver refuses; nothing was left changed"
            ),
            Err(_) => assert_eq!(target.revert(&mut saved(&system)).unwrap().len(), calls + 1),
        }
        assert_eq!(state(&target), before);
        assert!(!file(&system).exists());
    }
}

#[test]
fn what_cannot_be_put_back_stays_saved() {
    let (nic, system) = (MockNic::new(), MockSystem::new("stays"));
    let target = target(&nic, &system);
    let before = state(&target);
    apply(&target, &system, Goal::Latency).unwrap();
    nic.patience.set(2);
    assert!(target.revert(&mut saved(&system)).is_err());
    assert_eq!(target.revert(&mut saved(&system)).unwrap().len(), 1);
    assert_eq!(state(&target), before);
}

#[test]
fn a_file_of_format_1_opens_whole() {
    let bytes = include_bytes!("../../tests/saved/xudp-tune-1.json");
    let stored: serde_json::Value = serde_json::from_slice(bytes).unwrap();
    let settings = saved::parse(bytes, &identity()).unwrap();
    assert_eq!(settings.len(), 9);
    assert_eq!(serde_json::json!(settings), stored["before"]);
}

#[test]
fn damaged_and_foreign_files_are_named_and_kept() {
    let (nic, system) = (MockNic::new(), MockSystem::new("files"));
    apply(&target(&nic, &system), &system, Goal::Latency).unwrap();
    let good = fs::read_to_string(file(&system)).unwrap();
    let cases = [
        (good[..good.len() / 2].to_owned(), "damaged (EOF"),
        (String::new(), "damaged"),
        (good.replace("_version\": 1", "_version\": 1.0"), "damaged"),
        ("[1]".into(), "not written by `xudp tune`"),
        (
            good.replace("\"format_version\": 1", "\"format_version\": 2"),
            "format version 2",
        ),
        (
            good.replace("\"boot\": \"b\"", "\"boot\": \"c\""),
            "earlier boot",
        ),
        (
            good.replace("\"index\": 2", "\"index\": 3"),
            "another interface: \"eth1\", index 3",
        ),
        (
            good.replace("\"combined\": 4", "\"combined\": -4"),
            "damaged",
        ),
        (
            good.replace("\"ipv6\": true", "\"ipv6\": false"),
            "UDP/IPv4 twice",
        ),
    ];
    for (text, named) in cases {
        fs::write(file(&system), &text).unwrap();
        let error = format!("{:#}", Saved::open(&file(&system), identity()).unwrap_err());
        assert!(
            error.contains("saved.json") && error.contains(named),
            "{error}"
        );
        assert_eq!(fs::read_to_string(file(&system)).unwrap(), text);
    }
    fs::write(
        file(&system),
        format!("\u{feff}{}", good.replace('\n', "\r\n")),
    )
    .unwrap();
    let open = saved(&system);
    assert_eq!(open.before.len(), 12);
    let second = Saved::open(&file(&system), identity()).unwrap_err();
    assert!(format!("{second:#}").contains("another `xudp tune`"));
}
