//! What plain `cargo xtask lab` runs. To run a test in the lab, add it here.

use super::{Kernel, Machine, Nic};

/// One boot of the guest.
pub struct Boot {
    /// Selects it: `cargo xtask lab NAME`.
    pub name: &'static str,
    pub machine: Machine,
    /// For a boot that is too long to be a usual one: the number of guests that share its tests.
    pub shards: Option<usize>,
    /// Debian packages that are unpacked over the guest's files first.
    pub packages: &'static [&'static str],
    pub tests: &'static [Tests],
}

const USUAL: Boot = Boot {
    name: "",
    machine: Machine {
        kernel: Kernel::New,
        nic: Nic::Igb,
    },
    shards: None,
    packages: &[],
    tests: &[],
};

/// Some tests of one test program. Matching none is a failure.
pub struct Tests {
    /// The target's name, as in `cargo test --test NAME`. For unit tests it is the library's.
    pub target: &'static str,
    /// Arguments for the test harness: filters first, then `--skip FILTER`, `--include-ignored`.
    pub filters: &'static [&'static str],
}

/// The longest come first, as several run at once.
pub const BOOTS: &[Boot] = &[
    Boot {
        name: "igb",
        tests: &[Tests {
            target: "lab",
            filters: &["--include-ignored"],
        }],
        ..USUAL
    },
    // Each test resets the NICs, and a comparison does so twice. The whole suites would take half an
    // hour, so these are the tests in which a driver can make a difference.
    Boot {
        name: "conformance",
        tests: &[
            Tests {
                target: "conformance",
                filters: &[
                    "sending::datagrams_of_every_size",
                    "receiving::datagrams_of_every_size",
                    "frames::padding_and_trailing_bytes",
                    "frames::fragments_are_reassembled",
                    "multicast::a_group_arrives_from_its_join",
                    "refusals::bad_checksums",
                    "refusals::other_vlans",
                    "refusals::the_markers_overtake",
                    "devices::a_vlan_device",
                    "devices::a_bond",
                    "devices::a_service_address",
                    "framing::nor_behind_the_resident",
                    "framing::nor_with_a_hardened_jit",
                    "--include-ignored",
                ],
            },
            Tests {
                target: "fast_path",
                filters: &[
                    "echo::both_families",
                    "budgets::with_every_frame_held",
                    "capture::a_late_readers",
                ],
            },
        ],
        ..USUAL
    },
    Boot {
        name: "conformance-all",
        shards: Some(9),
        tests: &[Tests {
            target: "conformance",
            filters: &[],
        }],
        ..USUAL
    },
    Boot {
        name: "faults",
        tests: &[
            Tests {
                target: "testbed",
                filters: &["lab::", "pair::default_", "--include-ignored"],
            },
            Tests {
                target: "faults",
                filters: &[
                    "links::the_nic_resets",
                    "links::a_link_goes_down",
                    "links::the_mtu",
                    "--include-ignored",
                ],
            },
        ],
        ..USUAL
    },
    Boot {
        name: "operator",
        tests: &[
            Tests {
                target: "command",
                filters: &["::lab_", "accept::a_sound_pair", "--include-ignored"],
            },
            Tests {
                target: "host",
                filters: &["ethtool::lab_", "--include-ignored"],
            },
        ],
        ..USUAL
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
            Tests {
                target: "lab",
                filters: &["traffic::udp_rr", "--include-ignored"],
            },
            Tests {
                target: "sockets",
                filters: &["one_kick_sends"],
            },
            Tests {
                target: "fast_path",
                filters: &["opening::three_capabilities", "batches::a_long_train"],
            },
            Tests {
                target: "host",
                filters: &["cgroups::"],
            },
            Tests {
                target: "conformance",
                filters: &[
                    "mtu::the_paths_mtu_is_followed_on_a_route",
                    "framing::a_tag_beside",
                ],
            },
        ],
        ..USUAL
    },
    Boot {
        name: "systemd",
        packages: &["systemd", "udev"],
        tests: &[Tests {
            target: "command",
            filters: &["deploy::the_units", "--include-ignored"],
        }],
        ..USUAL
    },
    Boot {
        name: "pod",
        shards: Some(1),
        packages: &["podman", "crun", "netavark", "catatonit"],
        tests: &[Tests {
            target: "command",
            filters: &["deploy::the_pod", "--include-ignored"],
        }],
        ..USUAL
    },
    // Mechanisms that the machine's own kernel may lack, or that act on a whole machine.
    Boot {
        name: "policy",
        machine: Machine {
            kernel: Kernel::New,
            nic: Nic::Virtio,
        },
        tests: &[
            Tests {
                target: "host",
                filters: &[
                    "policy::lab_",
                    "labels::lab_",
                    "delivery::lab_",
                    "policy::legacy_",
                    "policy::cap_net_admin",
                    "--include-ignored",
                ],
            },
            Tests {
                target: "conformance",
                filters: &["policy::lab::", "--include-ignored"],
            },
            Tests {
                target: "faults",
                filters: &["policy::a_program_that_nothing", "--include-ignored"],
            },
        ],
        ..USUAL
    },
    Boot {
        name: "virtio",
        machine: Machine {
            kernel: Kernel::New,
            nic: Nic::Virtio,
        },
        tests: &[
            Tests {
                target: "testbed",
                filters: &["lab::nics_do_zero_copy", "--include-ignored"],
            },
            Tests {
                target: "lab",
                filters: &["traffic::udp_rr", "--include-ignored"],
            },
            Tests {
                target: "profile",
                filters: &["kernel::", "--include-ignored"],
            },
        ],
        ..USUAL
    },
];
