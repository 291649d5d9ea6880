//! The kernel's stages. The ignored tests need the lab's kernels, which allow fentry and have netem.

use std::net::UdpSocket;

use socket2::SockRef;
use xudp_progs::trace::{Point, Tracer};
use xudp_testbed::{PATIENCE, Pair, require_privileges};

use crate::{XUDP, assert_stages, path, profile_peer};

fn connected(pair: &Pair) -> [UdpSocket; 2] {
    let [a, b] = [&pair.a, &pair.b].map(|end| end.run(|| UdpSocket::bind((end.v6, 0))).unwrap());
    a.connect(b.local_addr().unwrap()).unwrap();
    b.set_read_timeout(Some(PATIENCE)).unwrap();
    [a, b]
}

fn pass_datagrams([a, b]: &[UdpSocket; 2], count: usize) {
    for _ in 0..count {
        a.send(b"x").unwrap();
        b.recv(&mut [0]).unwrap();
    }
}

#[test]
fn only_the_watched_sockets_are_recorded() {
    require_privileges!();
    let pair = Pair::builder()
        .veth()
        .static_neighbours(true)
        .build()
        .unwrap();
    let (watched, other) = (connected(&pair), connected(&pair));
    let tracer = Tracer::load().unwrap();
    tracer
        .watch(
            watched
                .each_ref()
                .map(|socket| SockRef::from(socket).cookie().unwrap()),
        )
        .unwrap();
    let attached = tracer.attach().unwrap();
    for _ in 0..5 {
        pass_datagrams(&other, 20);
        pass_datagrams(&watched, 1);
    }
    drop(attached);
    pass_datagrams(&watched, 1);

    let stamps = tracer.take().unwrap();
    let sending = [Point::Qdisc, Point::DriverStart, Point::DriverEnd].map(|point| (0, point));
    let receiving =
        [Point::ReceiveStack, Point::DataReady, Point::Dequeued].map(|point| (1, point));
    for (socket, point) in sending.into_iter().chain(receiving) {
        let counts = [socket, 1 - socket].map(|socket| stamps.of(socket, point).len());
        assert_eq!(counts, [5, 0], "{point:?}");
    }
    assert!(tracer.take().unwrap().of(0, Point::Qdisc).is_empty());
}

#[test]
#[ignore = "needs a kernel that allows fentry and has netem: cargo xtask lab"]
fn fentry_gives_the_finer_stages_and_a_delay_shows_where_it_is() {
    const DELAY: u64 = 200_000_000;
    let pair = Pair::builder()
        .veth()
        .static_neighbours(true)
        .build()
        .unwrap();
    let interface = &pair.b.interface;
    pair.b
        .tool(
            "tc",
            format!("qdisc add dev {interface} root netem delay 200ms"),
        )
        .unwrap();
    pair.b
        .tool(
            "nft",
            "add table ip t ; add chain ip t c { type filter hook output priority 0 ; }",
        )
        .unwrap();
    let mut xudp = pair.b.command(XUDP);
    xudp.env("XUDP_MODE", "kernel");
    let run = profile_peer(&pair, xudp, "4");
    println!(
        "{}",
        xudp_cli::report::table(std::slice::from_ref(&run), false)
    );

    let blocking = path(&run, "kernel, blocking");
    let expected = [
        "socket and route",
        "allocation",
        "copy",
        "ip_local_out",
        "netfilter",
        "qdisc",
        "wake-up",
        "return",
    ];
    assert_stages(blocking, &expected);
    for stage in blocking.parts() {
        match stage.name() {
            "qdisc" => assert!(stage.time.p50 >= DELAY * 99 / 100, "{:?}", stage.time),
            other => assert!(stage.time.min < DELAY / 2, "{other}: {:?}", stage.time),
        }
    }
}
