//! What plain `cargo xtask lab` runs. To run a test in the lab, add it here.

use super::{Kernel, Machine, Nic};

/// One boot of the guest.
pub struct Boot {
    /// Selects it: `cargo xtask lab NAME`.
    pub name: &'static str,
    pub machine: Machine,
    pub tests: &'static [Tests],
}

/// Some tests of one test program. Matching none is a failure.
pub struct Tests {
    /// The target's name, as in `cargo test --test NAME`. For unit tests it is the library's.
    pub target: &'static str,
    /// Arguments for the test harness: filters first, then `--skip FILTER`, `--include-ignored`.
    pub filters: &'static [&'static str],
}

pub const BOOTS: &[Boot] = &[
    Boot {
        name: "igb",
        machine: Machine {
            kernel: Kernel::New,
            nic: Nic::Igb,
        },
        tests: &[Tests {
            target: "testbed",
            filters: &["lab::", "pair::default_", "--include-ignored"],
        }],
    },
    Boot {
        name: "virtio",
        machine: Machine {
            kernel: Kernel::New,
            nic: Nic::Virtio,
        },
        tests: &[Tests {
            target: "testbed",
            filters: &["lab::nics_do_zero_copy", "--include-ignored"],
        }],
    },
    Boot {
        name: "tracing",
        machine: Machine {
            kernel: Kernel::New,
            nic: Nic::Virtio,
        },
        tests: &[Tests {
            target: "profile",
            filters: &["kernel::", "--include-ignored"],
        }],
    },
    Boot {
        name: "old-kernel",
        machine: Machine {
            kernel: Kernel::Old,
            nic: Nic::Igb,
        },
        tests: &[
            Tests {
                target: "testbed",
                filters: &[
                    "lab::devices_",
                    "lab::nics_come_back_clean",
                    "--include-ignored",
                ],
            },
            Tests {
                target: "profile",
                filters: &["kernel::", "--include-ignored"],
            },
        ],
    },
];
