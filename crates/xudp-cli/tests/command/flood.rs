//! `xudp flood` and `xudp sink`

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use xudp_cli::threads::RaiseOnDrop;
use xudp_testbed::{Pair, require_privileges};

use crate::support::*;

#[test]
fn flood_and_sink_agree_on_the_fast_path() {
    require_privileges!();
    let pair = Pair::builder().queues(2).build().unwrap();
    let sink = Running::listening(&pair.a, "sink 192.0.2.1:9000");
    let arguments = "flood 192.0.2.1:9000 --frame-sizes 64,1518 --flows 3 -n 100 -l 600 --json";
    let report = json(xudp_in(&pair.b, arguments));
    let totals = sink.totals();
    assert_eq!([&totals["datagrams"], &totals["foreign"]], [200, 0]);
    for (step, size) in [64, 1518].into_iter().enumerate() {
        for result in [&report["results"][step], &totals["results"][step]] {
            let figures = ["frame_bytes", "sent", "duplicates"].map(|key| &result[key]);
            assert_eq!(figures, [size, 100, 0], "{result:#}");
        }
        assert_eq!(
            report["results"][step]["received"],
            totals["results"][step]["received"]
        );
    }
    assert_bypassed_the_kernel(&pair.a);
    assert_bypassed_the_kernel(&pair.b);

    assert_eq!(
        keys(&report),
        "command format_version interrupted kernel_datagrams results sink"
    );
    assert_eq!(
        keys(&report["results"][0]),
        "duplicates flows frame_bytes link_limit_per_second lost path received \
         received_per_second reordered seconds sent sent_per_second socket"
    );
    let limit = report["results"][0]["link_limit_per_second"]
        .as_f64()
        .unwrap();
    assert_eq!(limit.floor(), 14_880_952.0);
}

/// Passes datagrams between a flood and `sink`, and mistreats some by their sequence number.
fn mistreat(relay: &UdpSocket, sink: SocketAddr, done: &AtomicBool) {
    relay
        .set_read_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    let (mut buffer, mut flood, mut held) = ([0; 128], None, Vec::new());
    while !done.load(Relaxed) {
        let Ok((len, from)) = relay.recv_from(&mut buffer) else {
            continue;
        };
        let datagram = &buffer[..len];
        let pass = |datagram: &[u8], to| assert!(relay.send_to(datagram, to).is_ok());
        if from == sink {
            pass(datagram, flood.unwrap());
            continue;
        }
        flood = Some(from);
        match datagram.starts_with(b"xD").then(|| datagram[15]) {
            Some(0 | 20 | 48 | 49) => {}
            Some(10) => held = datagram.to_vec(),
            Some(12) => [datagram, &held]
                .into_iter()
                .for_each(|one| pass(one, sink)),
            Some(30 | 31) => (0..2).for_each(|_| pass(datagram, sink)),
            _ => pass(datagram, sink),
        }
    }
}

#[test]
fn loss_at_either_end_reordering_and_duplicates_are_exact() {
    let mut sink = Running::start(xudp("sink 127.0.0.1:0 --mode kernel -l 600 --json"));
    let address = sink
        .remark()
        .split([' ', ';'])
        .nth(2)
        .unwrap()
        .parse()
        .unwrap();
    let (relay, done) = (
        UdpSocket::bind("127.0.0.1:0").unwrap(),
        AtomicBool::new(false),
    );
    relay.send_to(b"not a flood", address).unwrap();
    let via = relay.local_addr().unwrap();
    let report = thread::scope(|scope| {
        let _ends_the_relay = RaiseOnDrop(&done);
        scope.spawn(|| mistreat(&relay, address, &done));
        json(xudp(&format!(
            "flood {via} --mode kernel --frame-sizes 64 -n 50 -l 600 --json"
        )))
    });
    let figures = ["sent", "received", "lost", "reordered", "duplicates"];
    assert_eq!(
        figures.map(|key| &report["results"][0][key]),
        [50, 46, 4, 1, 2]
    );
    assert_eq!(sink.totals()["foreign"], 1);
}

#[test]
fn no_sink_means_no_flood_and_an_oversized_frame_keeps_earlier_results() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let arguments = "flood 192.0.2.1:9000 --frame-sizes 64,1519 -n 10 -l 600";
    assert!(complaint(xudp_in(&pair.b, arguments)).contains("xudp sink"));

    let _sink = Running::listening(&pair.a, "sink 192.0.2.1:9000");
    let output = xudp_in(&pair.b, arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("1519 bytes exceeds the path's MTU"));
    assert!(text(&output.stdout).contains("64 B"));
}

#[test]
fn the_demo_plots_both_sockets_and_the_limit() {
    require_privileges!();
    let file = std::env::temp_dir().join(format!("xudp-flood-{}.svg", std::process::id()));
    let mut command = xudp("flood --demo --frame-sizes 64,512 -n 64 -l 600 --json --plot");
    command.arg(&file);
    let report = json(command);
    let plot = fs::read_to_string(&file).unwrap();
    fs::remove_file(file).unwrap();

    assert_eq!(report["kernel_datagrams"], 0);
    for result in report["results"].as_array().unwrap() {
        assert_eq!(result["path"]["fast"], result["socket"] == "xudp");
        assert_eq!(result["received"], 64);
    }
    // Two sizes, for two sockets, in two panels.
    assert_eq!(plot.matches("<circle").count(), 8);
    assert!(plot.contains("limit of 10 Gbit/s") && plot.contains(": AF_XDP"));
}

#[test]
fn without_privileges_the_demo_labels_the_kernel() {
    let output = succeed(unprivileged("flood --demo --frame-sizes 64 -n 64 -l 600"));
    assert!(text(&output.stdout).contains("xudp on the kernel"));
    assert!(text(&output.stderr).contains("  sudo /"));
}
