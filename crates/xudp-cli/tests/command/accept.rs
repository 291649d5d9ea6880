//! `xudp accept` on both ends of a pair.

use std::fs;
use std::thread;

use serde_json::Value;
use xudp_testbed::{End, Pair, require_privileges};

use crate::support::*;

/// So few fit every buffer on the way, however late their reader is.
const FEW: &str = "-n 40 -l 600";

fn accept(end: &End, scratch: &Scratch, arguments: &str) -> (i32, Value) {
    let file = scratch.0.join(&end.interface);
    let mut command = xudp_in(end, &format!("accept 192.0.2.1:9000 {arguments} --report"));
    // A busy machine must not cost the fast path a datagram.
    command.env("XUDP_TEST_ENDLESS_LEASE", "1");
    let output = command.arg(&file).output().unwrap();
    let report = fs::read(file).unwrap_or_else(|_| panic!("{output:?}"));
    (
        output.status.code().unwrap(),
        serde_json::from_slice(&report).unwrap(),
    )
}

/// The exit code and the report, which both hosts must agree on.
fn run(pair: &Pair, scratch: &Scratch, [listeners_flags, flags]: [&str; 2]) -> (i32, Value) {
    thread::scope(|scope| {
        let listener =
            scope.spawn(|| accept(&pair.a, scratch, &format!("--listen {listeners_flags}")));
        let client = accept(&pair.b, scratch, flags);
        let listener = listener.join().unwrap();
        assert_eq!(
            (listener.0, failures(&listener.1)),
            (client.0, failures(&client.1))
        );
        client
    })
}

fn failures(report: &Value) -> Vec<String> {
    let of = |host: &'static str| {
        let checks = report[host]["checks"].as_array().into_iter().flatten();
        let failed = checks.filter(|check| check["passed"] != true);
        failed.map(move |check| format!("{host} {}", check["check"].as_str().unwrap()))
    };
    of("client").chain(of("listener")).collect()
}

/// The text of a check that has passed.
#[track_caller]
fn passed<'a>(report: &'a Value, host: &str, name: &str) -> &'a str {
    let checks = report[host]["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["check"] == name).unwrap();
    assert_eq!(check["passed"], true, "{check}");
    check["text"].as_str().unwrap()
}

/// Drops what comes in, but for established flows and `rules`.
fn guard(end: &End, rules: &str) {
    let policy = "type filter hook input priority 0 ; policy drop";
    let usual = "ct state established,related accept ; meta l4proto { tcp, icmpv6 } accept";
    let table = format!("table inet host {{ chain input {{ {policy} ; {rules} ; {usual} ; }} ; }}");
    end.tool("nft", table).unwrap();
}

#[test]
fn a_sound_pair_is_accepted() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let (code, report) = run(&pair, &Scratch::new("accepted"), ["", FEW]);
    assert_eq!((code, &report["passed"]), (0, &true.into()), "{report:#}");
    assert_eq!(
        keys(&report),
        "address client command format_version listener passed"
    );
    assert_eq!(report["client"]["udp_rr"][1]["transactions"], 40);
    let floods = report["client"]["floods"].as_array().unwrap();
    assert!(floods.len() == 4 && floods.iter().all(|flood| flood["received"] == 40));
    let expected = if pair.is_veth() { "copy" } else { "zero_copy" };
    assert_eq!(report["listener"]["doctor"]["expected_transport"], expected);
    for host in ["client", "listener"] {
        for check in ["wildcard", "firewall", "run"] {
            let text = passed(&report, host, check);
            assert!(text.contains("80 datagrams through AF_XDP"), "{text}");
        }
        assert!(passed(&report, host, "firewall").contains("has no rules"));
    }
    // Only those that the firewall's check compares with.
    for end in [&pair.a, &pair.b] {
        let counters = end.udp_counters().unwrap();
        assert_eq!((counters.in_datagrams, counters.out_datagrams), (40, 40));
    }
}

#[test]
fn hosts_that_drop_by_default_are_accepted_in_a_mode_that_insists() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    guard(&pair.a, "udp dport 9000-9001 accept");
    guard(&pair.b, "udp dport 53 accept");
    // Enough to outweigh the datagrams that keep the flows tracked.
    let flags = "--mode required -n 3000 -l 600 --rate 20k --max-loss 100";
    let (code, report) = run(&pair, &Scratch::new("guarded"), ["--mode required", flags]);
    assert_eq!(code, 0, "{report:#}");
    for host in ["client", "listener"] {
        let text = passed(&report, host, "firewall");
        assert!(
            text.contains("rules, xudp-") && text.contains(": AF_XDP"),
            "{text}"
        );
    }
}

#[test]
fn a_rule_is_obeyed_in_its_check_though_the_rest_bypass_it() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    guard(&pair.a, "udp dport 9000 meta mark set 7 counter accept");
    let (code, report) = run(&pair, &Scratch::new("ruled"), ["--firewall bypass", FEW]);
    assert_eq!(code, 0, "{report:#}");
    assert!(passed(&report, "listener", "firewall").contains("chain input"));
    let rules = pair.a.tool("nft", "list ruleset").unwrap();
    // Those of the kernel's sockets, and those of xudp's.
    assert!(rules.contains("counter packets 80 "), "{rules}");
}

#[test]
fn a_banned_peer_gets_no_reply_and_a_veth_no_steering() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    guard(
        &pair.a,
        "meta l4proto udp ip saddr 192.0.2.2 drop ; udp dport 9000 accept",
    );
    let flags = ["--firewall bypass --steering on", "-n 2 -l 1"];
    let (code, report) = run(&pair, &Scratch::new("banned"), flags);
    assert!(passed(&report, "listener", "firewall").contains(" 0 datagrams through AF_XDP"));
    assert!(passed(&report, "client", "firewall").contains("kernel sockets, 64 B: 0 round trips"));
    assert_eq!(code, 4);
    assert!(failures(&report).contains(&"listener wildcard".into()));
    assert!(report.to_string().contains("NOT steered"));
}

#[test]
fn a_host_on_the_kernel_or_none_at_all_is_not() {
    require_privileges!();
    let (pair, scratch) = (
        Pair::builder().veth().build().unwrap(),
        Scratch::new("refused"),
    );
    let (code, report) = run(&pair, &scratch, ["--mode kernel", FEW]);
    assert_eq!(code, 4);
    assert_eq!(
        failures(&report),
        [
            "doctor",
            "path",
            "fast_share",
            "wildcard",
            "firewall",
            "run"
        ]
        .map(|check| format!("listener {check}"))
    );

    let (code, report) = accept(&pair.b, &scratch, "--timeout 0.2");
    assert_eq!(
        (code, failures(&report)),
        (4, vec!["client completed".to_owned()])
    );
    let (code, report) = accept(&pair.a, &scratch, "--listen --timeout 0.2");
    assert_eq!(
        (code, failures(&report)),
        (4, vec!["listener completed".to_owned()])
    );
}
