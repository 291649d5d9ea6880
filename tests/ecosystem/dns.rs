//! The `dns` example against dig and dnsperf.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../examples/dns.rs"]
mod example;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{panic, thread};

use xudp::{Mode, Stats};
use xudp_testbed::{End, Pair, require_privileges, require_tool};

use crate::dnsperf::Statistics;
use crate::{MODES, assert_carried, bind_to, kernel};

/// Runs `client` against the example, and returns the server's counters.
fn serving(end: &End, mode: Mode, ip: IpAddr, client: impl FnOnce(SocketAddr)) -> Stats {
    let (socket, stop) = (bind_to(end, mode, ip), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| example::serve(&socket, &stop).unwrap());
        let client = panic::AssertUnwindSafe(|| client(socket.local_addr().unwrap()));
        let outcome = panic::catch_unwind(client);
        stop.store(true, Relaxed);
        outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
    });
    socket.stats()
}

#[test]
fn dig_gets_its_answers() {
    require_privileges!();
    require_tool!("dig");
    let pair = Pair::new().unwrap();
    let long = "x".repeat(250);
    let cases: [(&str, &[&str]); 9] = [
        ("www.example A", &["NOERROR", "qr aa rd;", "\t192.0.2.80"]),
        ("WwW.eXample AAAA", &["ANSWER: 1", "\t2001:db8::80"]),
        ("www.example MX", &["NOERROR", "ANSWER: 0", "\tSOA\t"]),
        ("nobody.example A", &["NXDOMAIN", "\tSOA\t"]),
        ("elsewhere.test A", &["REFUSED"]),
        ("long.example TXT", &["udp: 1232", &long]),
        ("long.example TXT +noedns", &["qr aa tc rd;", "ANSWER: 0"]),
        ("www.example A +edns=1 +noednsnegotiation", &["BADVERS"]),
        ("www.example A +opcode=status", &["NOTIMP"]),
    ];
    for ip in [pair.a.v4.into(), pair.a.v6.into()] {
        let stats = serving(&pair.a, Mode::Required, ip, |server| {
            let options = format!("-r @{ip} -p {} +tries=1 +time=60 +ignore", server.port());
            for (question, expected) in cases {
                let printed = pair.b.tool("dig", format!("{options} {question}")).unwrap();
                let is_as_expected = expected.iter().all(|part| printed.contains(part));
                assert!(is_as_expected, "wanted {expected:?} in:\n{printed}");
            }
        });
        assert_carried(&stats, Mode::Required, 9, 9);
    }
}

#[test]
fn dnsperf_loses_no_query() {
    require_privileges!();
    require_tool!("dnsperf");
    let pair = Pair::new().unwrap();
    for mode in MODES {
        let stats = serving(&pair.a, mode, pair.a.v4.into(), |server| {
            let (dnsperf, limits) = (pair.b.command("dnsperf"), "-n 2500 -c 4 -q 64 -t 60");
            let printed = Statistics::measure(dnsperf, server, limits).unwrap();
            let labels = ["Queries completed:", "Queries lost:", "NOERROR", "NXDOMAIN"];
            let figures = labels.map(|label| printed.figure(label).unwrap());
            assert_eq!(figures, [10_000.0, 0.0, 7500.0, 2500.0], "{}", printed.0);
        });
        assert_carried(&stats, mode, 10_000, 10_000);
    }
}

#[test]
fn scraps_and_responses_get_no_answer_and_a_broken_query_gets_an_error() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let stats = serving(&pair.a, Mode::Required, pair.a.v4.into(), |server| {
        let client = kernel(&pair.b);
        let response = [0, 1, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let lacks_its_question = [0, 2, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for datagram in [&[][..], &[0; 5], &response, &lacks_its_question] {
            client.send_to(datagram, server).unwrap();
        }
        let mut answer = [0; 512];
        assert_eq!(client.recv(&mut answer).unwrap(), 12);
        assert_eq!(answer[..4], [0, 2, 0x80, 1]);
    });
    assert_carried(&stats, Mode::Required, 4, 1);
}

#[test]
fn the_demo_runs_with_or_without_privileges() {
    let printed = example::demo().unwrap();
    assert!(printed.contains("AAAA: 2001:db8::80"), "{printed}");
    let is_fast = printed.contains("received_fast 3, sent_fast 3");
    assert_eq!(is_fast, xudp_testbed::privileged(), "{printed}");
}
