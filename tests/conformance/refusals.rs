//! Frames that a kernel socket never sees.

use std::net::{IpAddr, UdpSocket};

use crate::harness::*;

/// A frame that they overtook would pass for refused.
#[test]
fn the_markers_overtake_no_frame_of_another_flow() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let from = |host| run.frame(family).sent_by(family.on_link(host)).bytes();
            let frames: Vec<_> = (10..74).map(from).collect();
            for _ in 0..20 {
                assert_eq!(run.note(socket.sift(&frames).len()), frames.len());
            }
        }
    });
}

#[test]
fn frames_for_other_hosts_are_ignored_even_in_promiscuous_mode() {
    compare(|run| {
        if !run.is_veth() {
            // A promiscuous NIC that strips VLAN tags is left to the kernel.
            let arguments = format!("-K {} rxvlan off", run.a.interface);
            run.a.tool("ethtool", arguments).unwrap();
        }
        run.ip("link set IF promisc on");
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            for byte in [0, 3, 5] {
                socket.ignores(&run.frame(family).with(|frame| frame.to_mac[byte] ^= 0x10));
            }
            socket.ignores(&run.frame(family).to(family.on_link(3)));
            socket.ignores(&run.frame(family).to(family.far(1).ip()));
            socket.ignores(&run.frame(family).to(family.ip("127.0.0.1", "::1")));
            socket.ignores(&run.frame(family).to_port(PORT + 1));
            socket.ignores(&run.frame(family).to_port(PORT.swap_bytes()));
        }
    });
}

#[test]
fn other_vlans_are_ignored() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for tags in [
                vec![(0x8100, 7)],
                vec![(0x88a8, 7)],
                vec![(0x88a8, 7), (0x8100, 8)],
                vec![(0x8100, 0), (0x8100, 7)],
            ] {
                socket.ignores(&run.frame(family).with(|frame| frame.tags = tags));
            }
        }
    });
}

#[test]
fn martian_sources_are_ignored() {
    compare(|run| {
        let second = run.add_link();
        let socket = run.bind(V6.wildcard());
        socket.join(V4.group(1), None, &run.a).unwrap();
        socket.join(V6.group(1), None, &run.a).unwrap();
        let own = [run.a.v4, second.a.v4].map(IpAddr::V4);
        let martians = [
            "0.0.0.0",
            "127.0.0.1",
            "127.9.9.9",
            "233.252.0.9",
            "255.255.255.255",
            "::1",
            "ff0e::db8:0:9",
        ];
        for source in martians
            .map(|ip| ip.parse().unwrap())
            .into_iter()
            .chain(own)
        {
            let family = Family::of((source, 0).into());
            socket.ignores(&run.frame(family).sent_by(source));
            socket.ignores(&run.frame(family).sent_by(source).to(family.group(1)));
        }
    });
}

#[test]
fn doubtful_sources_fare_as_with_the_kernel() {
    compare(|run| {
        let socket = run.bind(V6.wildcard());
        let doubtful = [
            "0.0.0.9",
            "192.0.2.0",
            "192.0.2.255",
            "169.254.0.9",
            "240.0.0.9",
            "::",
            "::9",
            "::ffff:192.0.2.2",
            "::ffff:127.0.0.1",
            "2001:db8::1",
            "fec0::9",
        ];
        for source in doubtful.map(|ip| ip.parse::<IpAddr>().unwrap()) {
            let frame = run
                .frame(if source.is_ipv4() { V4 } else { V6 })
                .sent_by(source);
            run.note((
                source,
                socket
                    .marked_by(&run.frame(frame.family()))
                    .sift(&[frame.bytes()]),
            ));
        }
        // An IPv6 packet for the mapped form of our address is not for our address.
        socket.ignores(&run.frame(V6).to(mapped(run.ours(V4)).ip()));
        drop(socket);
        run.socket(V4)
            .ignores(&run.frame(V6).to(mapped(run.ours(V4)).ip()));
    });
}

#[test]
fn the_reverse_path_filter_is_obeyed_as_it_changes() {
    compare(|run| {
        let second = run.add_link();
        let socket = run.socket(V4);
        let filter = |scope: &str, mode: u8| {
            run.a
                .sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), mode)
                .unwrap();
        };
        let unrouted = run.frame(V4).sent_by(V4.far(1).ip());
        let misrouted = run.frame(V4).sent_by(second.b.v4.into());
        socket.receives(&unrouted, ReceivedFast);
        socket.receives(&misrouted, ReceivedFast);

        filter("all", 2);
        socket.comes_to_ignore(&unrouted);
        socket.comes_to_receive(&misrouted, ReceivedFast);

        // One change at a time: between two, a datagram may be refused and the next one pass.
        filter("all", 0);
        socket.comes_to_receive(&unrouted, ReceivedFast);
        filter(&run.a.interface, 1);
        socket.comes_to_ignore(&misrouted);
        socket.comes_to_ignore(&unrouted);
        socket.comes_to_receive(&run.frame(V4), ReceivedFast);

        run.add_default_routes();
        socket.comes_to_receive(&unrouted, ReceivedFast);
        socket.ignores(&misrouted);

        filter(&run.a.interface, 0);
        socket.comes_to_receive(&misrouted, ReceivedFast);
    });
}

#[test]
fn bad_checksums_are_dropped_and_counted() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for len in [0, 1, 40, 1400] {
                let frame = run
                    .frame_of(family, len)
                    .with(|frame| frame.checksum = Checksum::Wrong);
                socket.refuses(&frame.bytes(), Some(DroppedBadChecksum));
            }
            let mut damaged = run.frame_of(family, 1001).bytes();
            *damaged.last_mut().unwrap() ^= 1;
            socket.refuses(&damaged, Some(DroppedBadChecksum));
            let twin = run
                .frame_of(family, 200)
                .unusual()
                .with(|frame| frame.checksum = Checksum::Wrong);
            socket.refuses(&twin.bytes(), Some(DroppedByKernel));
        }
    });
}

#[test]
fn bad_lengths_and_headers_are_dropped_and_counted() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            // On IPv4 no checksum gives them away.
            let frame = run
                .frame(family)
                .with(|f| f.checksum = family.pick(Checksum::Zero, Checksum::Valid));
            let changes: [fn(&mut Frame); 5] = [
                |frame| frame.udp_len = Some(7),
                |frame| frame.udp_len = Some(49),
                |frame| frame.udp_len = Some(u16::MAX),
                |frame| frame.ip_payload_len = Some(47),
                |frame| frame.ip_payload_len = Some(4),
            ];
            for change in changes {
                socket.refuses(&frame.with(change).bytes(), Some(DroppedMalformed));
            }
            // The kernel drops a packet that is cut short before it belongs to any socket.
            let bytes = frame.bytes();
            socket.refuses(&bytes[..bytes.len() - 1], None);
            socket.ignores(&frame.with(|frame| frame.ip_payload_len = Some(49)));
        }
        let mut bytes = run.frame(V4).bytes();
        bytes[24] ^= 1;
        run.socket(V4).refuses(&bytes, Some(DroppedMalformed));
    });
}

#[test]
fn forwarded_traffic_is_never_taken() {
    compare(|run| {
        let second = run.add_link();
        run.a.sysctl("net.ipv4.ip_forward", 1).unwrap();
        run.a.sysctl("net.ipv6.conf.all.forwarding", 1).unwrap();
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            let frame = run.frame(family).to(second.theirs(family).ip());
            let addressee = second.b.run(|| UdpSocket::bind(frame.to)).unwrap();
            addressee.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.ignores(&frame);
            assert_eq!(run.note(second.capture()).payload.0, frame.payload);
            assert_eq!(addressee.recv(&mut [0; 100]).unwrap(), frame.payload.len());
        }
    });
}

#[test]
fn an_address_that_is_still_being_probed_receives_nothing() {
    compare(|run| {
        let interface = &run.a.interface;
        for (key, value) in [
            ("conf.IF.accept_dad", 1),
            ("conf.IF.dad_transmits", 1),
            ("neigh.IF.retrans_time_ms", 600_000),
        ] {
            run.a
                .sysctl(&format!("net.ipv6.{}", key.replace("IF", interface)), value)
                .unwrap();
        }
        let tentative = V6.on_link(11);
        run.ip(format!("address add {tentative}/64 dev IF"));
        run.bind(V6.wildcard())
            .ignores(&run.frame(V6).to(tentative));
    });
}

#[test]
fn tcp_on_the_same_port_is_left_alone() {
    compare(|run| {
        let _socket = run.bind(V6.wildcard());
        let listener = std::net::TcpListener::bind(V6.wildcard()).unwrap();
        for family in [V4, V6] {
            let connect = || std::net::TcpStream::connect_timeout(&run.ours(family), PATIENCE);
            let _stream = run.b.run(connect).unwrap();
            run.note(listener.accept().unwrap().1.ip());
        }
    });
}
