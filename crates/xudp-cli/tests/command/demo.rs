//! `xudp rr --demo`

use std::fs::{self, File};
use std::thread;

use nix::sched::{CloneFlags, setns};
use xudp_testbed::{require_privileges, wait_until};

use crate::support::*;

#[test]
fn xudp_takes_the_fast_path_and_its_peers_the_kernel() {
    require_privileges!();
    for family in ["", "--ipv6"] {
        let report = json(xudp(&format!("rr --demo -n 50 {PATIENT} --json {family}")));
        let results = report["results"].as_array().unwrap();
        let ours: Vec<_> = results
            .iter()
            .filter(|row| row["socket"] == "xudp")
            .collect();
        assert_eq!(
            [&ours[0]["request_bytes"], &ours[1]["request_bytes"]],
            [1, 1400]
        );
        assert!(results.len() >= 4);
        for result in results {
            let is_ours = result["socket"] == "xudp";
            assert_eq!(result["transactions"], 50, "{result:#}");
            assert_eq!(result["path"]["fast"], is_ours, "{result:#}");
            assert_eq!(result["kernel_datagrams"] == 0, is_ours, "{result:#}");
        }
    }
}

#[test]
fn without_privileges_it_labels_the_kernel_and_prints_the_real_command() {
    let arguments = format!("rr --demo -n 20 {PATIENT}");
    let output = text(&succeed(unprivileged(&arguments)).stdout);
    for expected in [
        "over loopback",
        "xudp on the kernel",
        "  sudo /",
        &arguments,
    ] {
        assert!(output.contains(expected), "{output}");
    }
}

/// The process's open descriptors whose target contains `kind`.
fn descriptors(process: u32, kind: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(format!("/proc/{process}/fd"))
        .unwrap()
        .flatten();
    let is_kind =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains(kind));
    entries.map(|entry| entry.path()).filter(is_kind).collect()
}

#[test]
fn ctrl_c_leaves_no_link_behind() {
    require_privileges!();
    for arguments in ["rr --demo -l 600", "flood --demo -l 600 --rate 1k"] {
        let demo = Running::start(xudp(arguments));
        wait_until("both XDP programs", || {
            descriptors(demo.id(), "bpf_link").len() >= 2
        });
        // Held open, the namespaces outlive the demo and can be searched.
        let namespaces = descriptors(demo.id(), "net:[");
        let namespaces: Vec<_> = namespaces.iter().flat_map(File::open).collect();
        let links = || {
            let count = |namespace| {
                setns(namespace, CloneFlags::CLONE_NEWNET).ok()?;
                let devices = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
                Some(devices.matches("xudp-").count())
            };
            let all = || namespaces.iter().filter_map(count).sum::<usize>();
            thread::scope(|scope| scope.spawn(all).join().unwrap())
        };
        assert!(links() >= 2);
        assert_eq!(demo.interrupt().0, Some(130));
        assert_eq!(links(), 0);
    }
}
