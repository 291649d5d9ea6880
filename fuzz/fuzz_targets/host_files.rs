//! Files on the host: `xudp tune`'s saved settings, the journal of NIC changes, and lists of CPUs.
//!
//! Start from `seeds/host_files`.
#![no_main]
#![allow(dead_code)]

// Included by path, because the command's crate needs the C build.
#[path = "../../crates/xudp-cli/src/files.rs"]
mod files;
#[path = "../../crates/xudp-cli/src/tune/saved.rs"]
mod saved;
#[path = "../../crates/xudp-cli/src/tune/setting.rs"]
mod setting;
#[path = "../../crates/xudp-cli/src/system.rs"]
mod system;

use setting::{Change, Setting};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let interface = saved::Identity {
        name: "eth1".into(),
        boot: "b".into(),
        namespace: 1,
        index: 2,
    };
    let settings = saved::parse(bytes, &interface).unwrap_or_default();
    for (from, to) in settings.iter().cloned().zip(settings.iter().rev().cloned()) {
        assert!(!to.subject().contains('\n'));
        std::hint::black_box(Change { from, to }.command("eth1", &[]));
    }
    let Ok(text) = str::from_utf8(bytes) else {
        return;
    };
    xudp_host::nic::fuzz_journal(text);
    if let Some(cpus) = system::parse_cpus(text) {
        assert_eq!(system::parse_cpus(&system::list(&cpus)), Some(cpus));
    }
});
