//! `xudp accept` on both ends of a pair.

use std::fs;
use std::thread;

use serde_json::Value;
use xudp_testbed::{End, Pair, require_privileges};

use crate::support::*;

fn accept(end: &End, scratch: &Scratch, arguments: &str) -> (i32, Value) {
    let file = scratch.0.join(&end.interface);
    let mut command = xudp_in(end, &format!("accept 192.0.2.1:9000 {arguments} --report"));
    let output = command.arg(&file).output().unwrap();
    let report = fs::read(file).unwrap_or_else(|_| panic!("{output:?}"));
    (
        output.status.code().unwrap(),
        serde_json::from_slice(&report).unwrap(),
    )
}

/// The exit code and the report, which both hosts must agree on.
fn run(pair: &Pair, scratch: &Scratch, listeners_flags: &str) -> (i32, Value) {
    thread::scope(|scope| {
        let listener =
            scope.spawn(|| accept(&pair.a, scratch, &format!("--listen {listeners_flags}")));
        // So few fit every buffer on the way, however late their reader is.
        let client = accept(&pair.b, scratch, "-n 40 -l 600");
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

#[test]
fn a_sound_pair_is_accepted() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let (code, report) = run(&pair, &Scratch::new("accepted"), "");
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
    assert_bypassed_the_kernel(&pair.a);
    assert_bypassed_the_kernel(&pair.b);
}

#[test]
fn a_host_on_the_kernel_or_none_at_all_is_not() {
    require_privileges!();
    let (pair, scratch) = (
        Pair::builder().veth().build().unwrap(),
        Scratch::new("refused"),
    );
    let (code, report) = run(&pair, &scratch, "--mode kernel");
    assert_eq!(code, 4);
    assert_eq!(
        failures(&report),
        ["listener doctor", "listener path", "listener fast_share"]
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
