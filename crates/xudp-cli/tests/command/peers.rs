//! Other people's programs against `xudp serve` on the fast path.

use std::io::{Read, Write};
use std::process::Stdio;

use xudp_testbed::{Pair, require_privileges, require_tool};

use crate::support::*;

fn serving() -> (Pair, Running) {
    let pair = Pair::new().unwrap();
    let server = Running::listening(&pair.a, "serve 192.0.2.1:9000");
    (pair, server)
}

/// Ends the server, and returns how many replies it sent.
fn fast_replies(pair: &Pair, server: Running) -> u64 {
    let totals = server.totals();
    assert_eq!(totals["stats"]["sent_fast"], totals["replies"]);
    assert_bypassed_the_kernel(&pair.a);
    totals["replies"].as_u64().unwrap()
}

#[test]
fn socat_gets_its_line_back() {
    require_privileges!();
    require_tool!("socat");
    let (pair, server) = serving();
    let mut command = pair.b.command("socat");
    command.args(["-T", "60", "-t", "0", "-", "UDP4:192.0.2.1:9000"]);
    let mut socat = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (line, mut echo) = (b"through the rings\n", [0; 18]);
    socat.stdin.as_mut().unwrap().write_all(line).unwrap();
    socat
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut echo)
        .unwrap();
    assert!(socat.wait().unwrap().success());
    assert_eq!(&echo, line);
    assert_eq!(fast_replies(&pair, server), 1);
}

#[test]
fn sockperf_plays_ping_pong() {
    require_privileges!();
    require_tool!("sockperf");
    let (pair, server) = serving();
    let arguments = "ping-pong -i 192.0.2.1 -p 9000 -t 2 -m 64 --mps 2000 --full-rtt";
    let report = pair.b.tool("sockperf", arguments).unwrap();
    // The first of these is the whole run's.
    let after = report.split("ReceivedMessages=").nth(1).expect(&report);
    let received: u64 = after.split_whitespace().next().unwrap().parse().unwrap();
    assert!(received > 0, "{report}");
    // It may stop with a reply on its way.
    let replies = fast_replies(&pair, server);
    assert!(
        (received..=received + 1).contains(&replies),
        "{replies} replies\n{report}"
    );
}

#[test]
fn netperf_runs_udp_rr() {
    require_privileges!();
    require_tool!("netperf");
    let (pair, server) = serving();
    // A negative length counts transactions.
    let arguments = "-N -H 192.0.2.1 -t UDP_RR -l -500 -- -P ,9000 -r 64,64 -e 60";
    pair.b.tool("netperf", arguments).unwrap();
    // It ends with three empty datagrams, and does not wait for their echo.
    let replies = fast_replies(&pair, server);
    assert!((500..=503).contains(&replies), "{replies} replies");
}
