use std::fs;
use std::process::Command;

use xudp_cli::report::{Run, TripKind};
use xudp_testbed::{Pair, allowed_cpus, privileged, require_privileges, require_tool};

use crate::{Scratch, XUDP, assert_stages, output, path, profile_peer};

const KERNEL: &[&str] = &[
    "send",
    "system call",
    "socket and IP",
    "qdisc",
    "driver",
    "receive",
    "receive stack",
    "dequeue and copy",
    "return",
];
const FAST: &[&str] = &[
    "send",
    "next hop",
    "frame",
    "copy and checksum",
    "headers",
    "ring",
    "kick",
    "receive",
    "XDP to pick-up",
    "parse",
    "verify and copy",
    "recycle",
];

fn has_note(run: &Run, words: &str) -> bool {
    run.notes.iter().any(|note| note.contains(words))
}

#[test]
fn the_demo_times_every_path_and_report_repeats_it() {
    require_privileges!();
    let folder = Scratch::new("demo");
    let table =
        output(&mut folder.xudp(
            "profile --demo -n 64 --json run.json --html a.html --hlog a.hlog --trace a.json",
        ));
    let run = Run::load(&folder.0.join("run.json")).unwrap();
    let paths = if allowed_cpus().unwrap().len() > 1 {
        3
    } else {
        2
    };
    assert_eq!(
        (run.trip, run.measurements.len()),
        (TripKind::OneWay, 2 * paths)
    );
    for measurement in &run.measurements {
        assert_stages(
            measurement,
            if measurement.path == "xudp" {
                FAST
            } else {
                KERNEL
            },
        );
    }
    assert_stages(path(&run, "kernel, blocking"), &["link", "wake-up"]);
    assert!(path(&run, "xudp").detail.contains("AF_XDP"));

    assert_eq!(
        output(&mut folder.xudp("report run.json --html b.html --hlog b.hlog --trace b.json")),
        table
    );
    for kind in ["html", "hlog", "json"] {
        assert!(
            folder.read(&format!("a.{kind}")) == folder.read(&format!("b.{kind}")),
            "{kind}"
        );
    }
}

/// Version 0.1.0 has saved it.
#[test]
fn a_run_of_format_1_opens_whole() {
    let bytes = include_bytes!("../saved/xudp-profile-1.json");
    let stored: serde_json::Value = serde_json::from_slice(bytes).unwrap();
    let again = serde_json::to_vec(&Run::parse(bytes).unwrap()).unwrap();
    assert!(serde_json::from_slice::<serde_json::Value>(&again).unwrap() == stored);

    let folder = Scratch::new("format-1");
    fs::write(folder.0.join("run.json"), bytes).unwrap();
    let table =
        output(&mut folder.xudp("report run.json --html a.html --hlog a.hlog --trace a.json"));
    for measurement in stored["measurements"].as_array().unwrap() {
        let median = format!(" {} ", measurement["trip_ns"]["p50"]);
        assert!(table.contains(&median), "{median} is not in {table}");
    }
}

#[test]
fn a_peer_is_one_stage() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let run = profile_peer(&pair, pair.b.command(XUDP), "64");
    assert_eq!(
        (run.trip, &run.machine.nic),
        (TripKind::RoundTrip, &pair.b.interface)
    );
    assert_stages(
        path(&run, "kernel, spinning"),
        &["driver", "network and peer", "polling"],
    );
    assert_stages(path(&run, "xudp"), FAST);
}

#[test]
fn without_the_privilege_to_trace_xudp_has_its_stages() {
    require_privileges!();
    require_tool!("setpriv");
    let pair = Pair::builder().veth().build().unwrap();
    let mut xudp = pair.b.command("setpriv");
    xudp.args(["--bounding-set", "-perfmon,-sys_admin", XUDP]);
    let run = profile_peer(&pair, xudp, "64");
    assert_stages(path(&run, "xudp"), FAST);
    assert_eq!(path(&run, "kernel, blocking").stages, []);
    assert!(has_note(&run, "CAP_PERFMON"), "{:?}", run.notes);
}

#[test]
fn with_no_privilege_and_one_cpu_it_runs_what_it_can() {
    require_tool!("setpriv");
    require_tool!("taskset");
    let mut command = Command::new("taskset");
    command.args(["-c", &allowed_cpus().unwrap()[0].to_string()]);
    if privileged() {
        command.args(["setpriv", "--bounding-set", "-all"]);
    }
    let json = output(command.args([XUDP, "profile", "--demo", "-r", "1", "-n", "64", "--json"]));
    let run = Run::parse(json.as_bytes()).unwrap();
    assert_eq!((&*run.machine.nic, run.measurements.len()), ("loopback", 2));
    assert_stages(path(&run, "xudp on the kernel"), &["send", "receive"]);
    assert!(
        has_note(&run, "stages are missing") && has_note(&run, "left out"),
        "{:?}",
        run.notes
    );
}

#[test]
fn mistakes_are_refused_and_cost_no_file() {
    let folder = Scratch::new("mistakes");
    fs::write(folder.0.join("run.json"), "{}").unwrap();
    fs::write(folder.0.join("old.html"), "old").unwrap();
    for (arguments, cause) in [
        (
            "report run.json --html old.html",
            "run.json: it is not a profile",
        ),
        ("report absent.json", "absent.json: No such file"),
        (
            "report run.json --trace ./run.json",
            "reads or writes that file already",
        ),
        (
            "profile --demo --json x --html x",
            "reads or writes that file already",
        ),
        (
            "profile --demo --html no/such.html",
            "cannot write no/such.html",
        ),
        ("profile --demo --html .", "it is a folder"),
        ("profile --demo -n 0 --html old.html", "use 1 to 250000"),
        ("profile --demo -r 5 -r 5", "given twice"),
    ] {
        let result = folder.xudp(arguments).output().unwrap();
        let message = String::from_utf8_lossy(&result.stderr);
        assert!(
            result.status.code() == Some(1) && message.contains(cause),
            "{arguments}: {message}"
        );
    }
    assert_eq!(
        (&*folder.read("run.json"), &*folder.read("old.html")),
        ("{}", "old")
    );
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
}
