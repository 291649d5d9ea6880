//! The limits in docs/limits.md: what is within them works, and what is beyond is refused or
//! takes the kernel.

use std::io::{ErrorKind, Write};
use std::process::Stdio;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use xudp::{Interface, InterfaceBuilder, Message, Mode, Reason, ReasonKind, UdpSocket};
use xudp_testbed::{require_privileges, wait_until};

use crate::support::*;

#[test]
fn an_interface_has_16383_sockets() {
    require_privileges!();
    if !alone(an_interface_has_16383_sockets) {
        return;
    }
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 17_000, hard.max(17_000)).unwrap();
    let pair = veth();
    let peer = kernel(&pair.b);
    pair.a.enter().unwrap();
    let bind = |port| fast().bind((pair.a.v4, port));
    let mut sockets: Vec<_> = (1..=16383).map(|port| bind(port).unwrap()).collect();
    // On a busy machine, the control thread's round of so many may outlast the lease.
    let is_fast = |socket: &UdpSocket| wait_until("a fast echo", || echo_once(socket, &peer));
    is_fast(&sockets[0]);
    is_fast(&sockets[16382]);
    let reason: Reason = bind(0).unwrap_err().downcast().unwrap();
    assert!(reason.to_string().contains("16383 sockets"), "{reason}");
    let beyond = fast().mode(Mode::Auto).bind((pair.a.v4, 0)).unwrap();
    assert_eq!(obstacle(&beyond), Some(ReasonKind::Setting));
    assert!(!echo_once(&beyond, &peer));
    sockets.swap_remove(5000);
    is_fast(&bind(0).unwrap());
    assert_frames_conserved(&interface(&pair.a), 0);
}

#[test]
fn beyond_64_sockets_on_a_port_the_twin_delivers() {
    require_privileges!();
    let pair = veth();
    let connected = |_| {
        let socket = pair
            .a
            .run(|| fast().reuse_address(true).bind((pair.a.v4, 9000)))
            .unwrap();
        let peer = kernel(&pair.b);
        socket.connect(peer.local_addr().unwrap()).unwrap();
        socket
            .set_read_timeout(Some(xudp_testbed::PATIENCE))
            .unwrap();
        (socket, peer)
    };
    let flows: Vec<_> = (0..70).map(connected).collect();
    assert_eq!(
        flows
            .iter()
            .filter(|(socket, peer)| echo_once(socket, peer))
            .count(),
        64
    );
    assert_frames_conserved(&interface(&pair.a), 0);
}

#[test]
fn with_more_than_8192_addresses_the_twin_delivers() {
    require_privileges!();
    let pair = veth();
    let (socket, peer) = (bind(&pair.a), kernel(&pair.b));
    let mut ip = pair.a.command(xudp_testbed::find_tool("ip").unwrap());
    let mut ip = ip
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut batch = ip.stdin.take().unwrap();
    for number in 0..8192 {
        // The kernel walks a device's addresses for each new one, so they are spread out.
        if number % 128 == 0 {
            writeln!(batch, "link add spare{} type bridge", number / 128).unwrap();
        }
        writeln!(
            batch,
            "address add 2001:db8:1::{number:x}/128 dev spare{} nodad noprefixroute",
            number / 128
        )
        .unwrap();
    }
    drop(batch);
    assert!(ip.wait().unwrap().success());
    await_obstacle(&socket, ReasonKind::Setting);
    assert!(socket.path().to_string().contains("can know 8192"));
    assert!(!echo_once(&socket, &peer));
    pair.a.ip("link del spare0").unwrap();
    wait_until("the path is fast again", || echo_once(&socket, &peer));
}

#[test]
fn absurd_settings_are_refused_before_the_nic_is_touched() {
    require_privileges!();
    let pair = veth();
    let builder = || Interface::builder(&pair.a.interface);
    let refusal = |builder: InterfaceBuilder| {
        let reason: Reason = pair
            .a
            .run(|| builder.open())
            .unwrap_err()
            .downcast()
            .unwrap();
        assert_eq!(reason.kind(), ReasonKind::Setting);
        reason.to_string()
    };
    for bytes in [0, (512 << 10) - 1, (256 << 20) + 1, usize::MAX] {
        assert!(refusal(builder().memory(bytes)).ends_with("use 524288 to 268435456"));
    }
    for builder in [
        builder().queues(0..),
        builder().queues([u32::MAX]),
        builder().queues([]),
    ] {
        assert!(refusal(builder).ends_with("choose from 0"));
    }
    let declined = pair
        .a
        .run(|| builder().mode(Mode::Kernel).open())
        .unwrap_err();
    assert_eq!(
        declined.downcast::<Reason>().unwrap().kind(),
        ReasonKind::Requested
    );
    let refused = pair
        .a
        .run(|| builder().mode(Mode::ZeroCopy).open())
        .unwrap_err();
    assert_eq!(
        refused.downcast::<Reason>().unwrap().kind(),
        ReasonKind::NoZeroCopy
    );
    assert!(!has_program(&pair.a));
}

#[test]
fn absurd_calls_are_refused_or_cut_to_size() {
    require_privileges!();
    let pair = veth();
    let (socket, peer) = (bind(&pair.a), kernel(&pair.b));
    let to = peer.local_addr().unwrap();
    let segments =
        |count| socket.send_batch(&[Message::new(&vec![0; count]).to(to).segment_size(1)]);
    assert_eq!(
        segments(65).unwrap_err().failures()[0].1.kind(),
        ErrorKind::InvalidInput
    );
    let refused = socket.send_to(&vec![0; 65508], to).unwrap_err();
    assert_eq!(refused.raw_os_error(), Some(libc::EMSGSIZE));
    socket
        .set_read_timeout(Some(std::time::Duration::MAX))
        .unwrap();
    socket
        .set_write_timeout(Some(std::time::Duration::MAX))
        .unwrap();
    assert!(echo_once(&socket, &peer));
    segments(64).unwrap();
    socket.flush().unwrap();
    peer.send_to(b"x", socket.local_addr().unwrap()).unwrap();
    assert_eq!(
        socket.recv_datagrams(&mut Vec::new(), usize::MAX).unwrap(),
        1
    );
    let stats = socket.stats();
    assert_eq!(
        (stats.fast_sent(), stats.get(xudp::Counter::SentSegmented)),
        (1, 64)
    );
    assert_frames_conserved(&interface(&pair.a), 0);
}
