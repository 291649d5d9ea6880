//! Plain sends and receives.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::Stdio;

use xudp::{Counter, Transport, Wait};
use xudp_testbed::{PATIENCE, Pair, RawLink, require_privileges, require_tool};

use super::*;

#[test]
fn both_families_and_all_waits_leave_the_kernels_udp_idle() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let families: [[IpAddr; 2]; 2] = [
        [pair.a.v4.into(), pair.b.v4.into()],
        [pair.a.v6.into(), pair.b.v6.into()],
    ];
    let (_a, _b) = (interface(&pair.a), interface(&pair.b));
    [&pair.a, &pair.b]
        .iter()
        .for_each(|end| end.wait_until_ready().unwrap());
    let before = [&pair.a, &pair.b].map(|end| end.udp_counters().unwrap());
    let sizes = [0, 1, 17, 18, 19, 63, 64, 65, 1399, 1400, 1452];
    for [a, b] in families {
        for wait in [Wait::Spin, Wait::Adaptive, Wait::Sleep] {
            let (client, server) = (
                bind_with(fast().wait(wait), &pair.a, a),
                bind_with(fast().wait(wait), &pair.b, b),
            );
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    let mut buf = [0; 2000];
                    for _ in sizes {
                        let (len, peer) = server.recv_from(&mut buf).unwrap();
                        assert_eq!(server.send_to(&buf[..len], peer).unwrap(), len);
                    }
                });
                let mut buf = [0; 2000];
                for size in sizes {
                    client.send_to(&pattern(size), address(&server)).unwrap();
                    let (len, peer) = client.recv_from(&mut buf).unwrap();
                    assert_eq!((&buf[..len], peer), (&pattern(size)[..], address(&server)));
                }
            });
            let stats = client.stats();
            assert_eq!(
                (stats.fast_sent(), stats.fast_received()),
                (11, 11),
                "{stats}"
            );
        }
    }
    assert_eq!(
        [&pair.a, &pair.b].map(|end| end.udp_counters().unwrap()),
        before
    );
    assert_frames_conserved(&pair.a, 0);
}

#[test]
fn the_path_names_the_mode_that_the_kernel_reports() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let path = bind(&pair.a).path();
    let [only] = path.interfaces() else {
        panic!("{path}")
    };
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let has_zero_copy = !pair.is_veth() && !release.starts_with("6.1.");
    assert_eq!(
        only.transport(),
        if has_zero_copy {
            Transport::ZeroCopy
        } else {
            Transport::Copy
        }
    );
    assert!(
        path.to_string()
            .starts_with(&format!("{}: AF_XDP ", pair.a.interface)),
        "{path}"
    );
    assert!(
        pair.a
            .ip(format!("link show {}", pair.a.interface))
            .unwrap()
            .contains("xudp_redirect")
    );
}

#[test]
fn socat_on_a_kernel_socket_with_default_offloads_gets_its_echo() {
    require_privileges!();
    require_tool!("socat");
    let pair = Pair::new().unwrap();
    let server = bind(&pair.a);
    let mut socat = pair.b.command("socat");
    socat
        .args(["-", &format!("UDP:{}", address(&server))])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut socat = socat.spawn().unwrap();
    socat.stdin.as_ref().unwrap().write_all(b"hello").unwrap();
    let mut buf = [0; 5];
    let (len, peer) = server.recv_from(&mut buf).unwrap();
    server
        .send_to(&buf[..len].to_ascii_uppercase(), peer)
        .unwrap();
    socat.stdout.as_mut().unwrap().read_exact(&mut buf).unwrap();
    assert!(socat.wait().unwrap().success());
    assert_eq!(&buf, b"HELLO");
    let counters = pair.a.udp_counters().unwrap();
    assert_eq!((counters.in_datagrams, counters.out_datagrams), (0, 0));
}

#[test]
fn arp_ping_tcp_and_other_ports_keep_working() {
    require_privileges!();
    require_tool!("ping");
    let pair = Pair::builder().static_neighbours(false).build().unwrap();
    let socket = bind(&pair.a);
    pair.b
        .tool("ping", format!("-c 1 -w 30 {}", pair.a.v4))
        .unwrap();
    let listener = pair.a.run(|| TcpListener::bind(address(&socket))).unwrap();
    pair.b
        .run(|| TcpStream::connect(address(&socket)))
        .unwrap()
        .write_all(b"tcp")
        .unwrap();
    assert_eq!(
        std::io::read_to_string(listener.accept().unwrap().0).unwrap(),
        "tcp"
    );
    let other = kernel(&pair.a);
    kernel(&pair.b)
        .send_to(b"udp", other.local_addr().unwrap())
        .unwrap();
    assert_eq!(other.recv(&mut [0; 9]).unwrap(), 3);
    assert_eq!(socket.stats(), xudp::Stats::default());
}

#[test]
fn malformed_frames_are_counted_and_recycled() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (bind(&pair.a), bind(&pair.b));
    // Captured on its way to a port that nobody has, and then aimed at ours.
    let (tap, wire) = (
        RawLink::open(&pair.a).unwrap(),
        RawLink::open(&pair.b).unwrap(),
    );
    let port = address(&socket).port();
    peer.send_to(b"payload", (pair.a.v4, port ^ 1)).unwrap();
    let mut good = tap
        .recv_matching(PATIENCE, |frame| {
            frame.windows(7).any(|bytes| bytes == b"payload")
        })
        .unwrap()
        .unwrap();
    good[36..38].copy_from_slice(&port.to_be_bytes());
    good[40..42].fill(0);
    let mut buf = [0; 16];
    // More of them than there are frames.
    for _ in 0..1200 {
        for (offset, value) in [(39, 7), (22, 1), (41, 1)] {
            let mut bad = good.clone();
            bad[offset] = value;
            wire.send(&bad).unwrap();
        }
        wire.send(&good).unwrap();
        assert_eq!(
            socket.recv(&mut buf).map(|len| &buf[..len]).unwrap(),
            b"payload"
        );
    }
    let counted = [
        Counter::ReceivedFast,
        Counter::DroppedMalformed,
        Counter::DroppedBadChecksum,
    ];
    assert_eq!(
        counted.map(|counter| socket.stats().get(counter)),
        [1200, 2400, 1200]
    );
    assert_frames_conserved(&pair.a, 0);
}
