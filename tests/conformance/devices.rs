//! Stacked devices and tunnels work, on the fast path or on the kernel with a reason.

use std::io::{Read, Write};
use std::net::{SocketAddr, UdpSocket};

use crate::harness::*;

/// Moves our IPv4 address from the link's interface to `device`, which takes on its MAC address.
fn move_address_to(run: &Run, device: &str) {
    let (ours, theirs) = (run.a.v4, run.b.v4);
    run.ip(format!("address del {ours}/24 dev IF"));
    run.ip(format!("address add {ours}/24 dev {device}"));
    run.ip(format!("link set {device} up"));
    run.ip(format!(
        "neighbour replace {theirs} lladdr {} dev {device}",
        run.b.mac_text()
    ));
    wait_until("the device to be up", || {
        run.ip(format!("link show {device}")).contains("state UP")
    });
}

#[test]
fn a_macvlan_keeps_its_own_traffic() {
    compare(|run| {
        let parent = run.bind(V4.wildcard());
        let [ours, theirs] = [1, 2].map(|host| V4.far(host).ip());
        run.ip("link add upper0 link IF address 02:00:00:00:cc:01 type macvlan");
        run.ip(format!("address add {ours}/24 dev upper0"));
        run.ip("link set upper0 up");
        run.ip(format!(
            "neighbour replace {theirs} lladdr {} dev upper0",
            run.b.mac_text()
        ));
        let frame = run
            .frame(V4)
            .sent_by(theirs)
            .to(ours)
            .with(|frame| frame.to_mac = [2, 0, 0, 0, 0xcc, 1]);

        parent.receives(&frame, ReceivedOtherInterface);
        parent.comes_to_send(40, frame.from, SentOtherInterface, |packet| {
            packet.from_mac == frame.to_mac
        });
        parent.exchanges(V4, ReceivedFast, SentFast);

        let upper = run.try_bind((ours, PORT + 1).into(), |setup| setup.interfaces.clear());
        let upper = upper.unwrap();
        let (received, sent) = counters_of(&upper);
        upper.receives(&frame.to_port(PORT + 1), received);
        upper.sends(frame.from, sent);
    });
}

/// The counters of a socket that may be on either path, but must say why it is on the kernel.
fn counters_of(socket: &Tested<'_>) -> (xudp::Counter, xudp::Counter) {
    if socket.path().is_some_and(|path| path.is_fast()) {
        return (ReceivedFast, SentFast);
    }
    socket.is_on_kernel(ReasonKind::InterfaceUnsuitable, "");
    (ReceivedKernelOnly, SentKernelOnly)
}

#[test]
fn a_vxlan_tunnel_works_over_and_beside_the_fast_path() {
    compare(|run| {
        run.spare_the_emulator_offloads();
        let underlay = run.bind(V4.wildcard());
        for (end, other, host) in [(&run.a, &run.b, 1), (&run.b, &run.a, 2)] {
            let (mac, other_mac) = (
                format!("02:00:00:00:dd:0{host}"),
                format!("02:00:00:00:dd:0{}", 3 - host),
            );
            let ends = format!("local {} remote {} dev {}", end.v4, other.v4, end.interface);
            for command in [
                format!("link add tunnel0 address {mac} type vxlan id 7 dstport 4789 {ends}"),
                format!("address add 203.0.113.{host}/24 dev tunnel0"),
                format!(
                    "neighbour replace 203.0.113.{} lladdr {other_mac} dev tunnel0",
                    3 - host
                ),
            ] {
                end.ip(command).unwrap();
            }
            // Its own IPv6 messages would move the kernel's UDP counters at any moment.
            end.sysctl("net.ipv6.conf.tunnel0.disable_ipv6", 1).unwrap();
            end.ip("link set tunnel0 up").unwrap();
        }
        let peer = run
            .b
            .run(|| UdpSocket::bind(with_port(V4.far(2), PEER_PORT + 1)))
            .unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        let inside = |port| with_port(V4.far(1), port);
        let overlay = run.try_bind(inside(PORT + 1), |_| {}).unwrap();
        overlay.is_on_kernel(ReasonKind::InterfaceUnsuitable, "vxlan");
        for (socket, port, received, sent) in [
            (&underlay, PORT, ReceivedOtherInterface, SentOtherInterface),
            (&overlay, PORT + 1, ReceivedKernelOnly, SentKernelOnly),
        ] {
            socket.carries(&[(received, 1), (sent, 1)], || {
                peer.send_to(b"inward", inside(port)).unwrap();
                socket
                    .send_to(b"outward", run.note(socket.next()).from)
                    .unwrap();
                assert_eq!(peer.recv_from(&mut [0; 100]).unwrap(), (7, inside(port)));
            });
        }
        underlay.receives(&run.frame(V4), ReceivedFast);
    });
}

#[test]
fn a_tun_device_stays_on_the_kernel() {
    compare_on_veth(|run| {
        let mut tun = sys::open_tun("tunnel0").unwrap();
        run.a
            .sysctl("net.ipv6.conf.tunnel0.disable_ipv6", 1)
            .unwrap();
        run.ip("address add 203.0.113.1/24 dev tunnel0");
        run.ip("link set tunnel0 up");
        let ours: SocketAddr = with_port(V4.far(1), PORT);
        let socket = run.try_bind(ours, |_| {}).unwrap();
        socket.is_on_kernel(ReasonKind::InterfaceUnsuitable, "tunnel0");

        let frame = run.frame(V4).sent_by(V4.far(2).ip()).to(ours.ip());
        socket.carries(&[(ReceivedKernelOnly, 1), (SentKernelOnly, 1)], || {
            tun.write_all(&frame.bytes()[14..]).unwrap();
            socket
                .send_to(b"outward", socket.gets(&frame).from)
                .unwrap();
        });
        let mut packet = [0; 100];
        let len = tun.read(&mut packet).unwrap();
        assert_eq!(&packet[28..len], b"outward");
    });
}

/// Whether this kernel has devices of a kind. The lab guest's must, so that is where a test that
/// leaves here gets its run.
fn kernel_has(kind: &str) -> bool {
    use std::io::stderr;

    xudp_testbed::require_privileges!(false);
    let pair = Pair::builder().veth().build().unwrap();
    let rest = if kind == "vlan" { "id 7" } else { "" };
    let command = format!(
        "link add probe0 link {} type {kind} {rest}",
        pair.a.interface
    );
    let missing = pair
        .a
        .ip(command)
        .is_err_and(|error| error.to_string().contains("Unknown device type"));
    assert!(
        !(missing && xudp_testbed::in_lab()),
        "the lab has no {kind} devices"
    );
    if missing {
        // The test harness would hide `eprintln!`.
        let line = format!("NOT RUN: this kernel has no {kind} devices; `cargo xtask lab` has\n");
        stderr().write_all(line.as_bytes()).unwrap();
    }
    !missing
}

#[test]
fn a_service_address_on_a_dummy_device_uses_the_chosen_interfaces() {
    if !kernel_has("dummy") {
        return;
    }
    compare(|run| {
        run.ip("link add service0 up type dummy");
        crate::wildcards::serves_an_address_of(run, "service0");
    });
}

#[test]
fn a_vlan_device_keeps_its_own_traffic() {
    if !kernel_has("vlan") {
        return;
    }
    compare(|run| {
        let parent = run.bind(V4.wildcard());
        let [ours, theirs] = [1, 2].map(|host| V4.far(host).ip());
        run.ip("link add upper0 link IF type vlan id 7");
        run.ip(format!("address add {ours}/24 dev upper0"));
        run.ip("link set upper0 up");
        run.ip(format!(
            "neighbour replace {theirs} lladdr {} dev upper0",
            run.b.mac_text()
        ));
        let frame = run
            .frame(V4)
            .sent_by(theirs)
            .to(ours)
            .with(|frame| frame.tags = vec![(0x8100, 7)]);

        // A NIC may strip the tag before XDP sees it, so the datagram must tell its device.
        let upper: u32 = run
            .ip("-oneline link show upper0")
            .split(':')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        wait_until("the VLAN to be seen", || {
            run.inject(&frame);
            parent.recv_batch(1, 100).unwrap()[0].interface == Some(upper)
        });
        let upper = run.try_bind((ours, PORT + 1).into(), |_| {}).unwrap();
        let (received, sent) = counters_of(&upper);
        upper.receives(&frame.to_port(PORT + 1), received);
        upper.sends(frame.from, sent);
    });
}

#[test]
fn a_bond_is_fast_unless_only_the_kernel_can_choose_its_member() {
    if !kernel_has("bond") {
        return;
    }
    compare_once_on_veth(|run| {
        run.ip("link add bond0 type bond mode balance-rr");
        run.ip("link set IF down");
        run.ip("link set IF master bond0");
        move_address_to(run, "bond0");
        run.b.wait_until_ready().unwrap();
        let sockets = [run.ours(V4), with_port(V4.wildcard(), PORT + 1)]
            .map(|address| run.try_bind(address, |_| {}).unwrap());
        for socket in &sockets {
            socket.is_on_kernel(ReasonKind::InterfaceUnsuitable, "balance-rr");
            socket.exchanges(V4, ReceivedKernelOnly, SentKernelOnly);
        }

        run.ip("link delete bond0");
        run.ip("link add bond0 type bond mode balance-xor");
        run.ip("link set IF master bond0");
        run.add_address(run.a.v4.into());
        move_address_to(run, "bond0");
        run.b.wait_until_ready().unwrap();
        for socket in &sockets {
            socket.becomes_fast(true);
            socket.exchanges(V4, ReceivedFast, SentFast);
        }
    });
}
