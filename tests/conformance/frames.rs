//! Frames as real networks send them, all of which a kernel socket accepts.

use crate::harness::*;

#[test]
fn padding_and_trailing_bytes_are_not_payload() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for len in [0, 1, 17, 40] {
                for (surplus, padding) in [(0, 18), (0, 1), (5, 0), (8, 4), (900, 300)] {
                    let frame = run.frame_of(family, len).with(|frame| {
                        (frame.surplus, frame.padding) =
                            (run.payload(surplus), run.payload(padding));
                    });
                    socket.receives(&frame, ReceivedFast);
                }
            }
        }
    });
}

#[test]
fn only_ipv4_may_go_without_a_checksum() {
    compare(|run| {
        let without = |family| {
            run.frame(family)
                .with(|frame| frame.checksum = Checksum::Zero)
        };
        let socket = run.bind(V6.wildcard());
        socket.receives(&without(V4), ReceivedFast);
        socket.refuses(&without(V6).bytes(), Some(DroppedBadChecksum));
        // Not even where zero would add up.
        let adds_up = run
            .frame(V6)
            .summing_to_zero()
            .with(|frame| frame.checksum = Checksum::Zero);
        socket.refuses(&adds_up.bytes(), Some(DroppedBadChecksum));
    });
}

#[test]
fn a_kernel_peers_offloads_make_no_difference() {
    xudp_testbed::require_tool!("ethtool");
    compare_on_veth(|run| {
        for family in [V4, V6] {
            let (socket, peer) = (run.socket(family), run.peer(family));
            for state in ["off", "on"] {
                run.b
                    .tool("ethtool", format!("-K {} tx {state}", run.b.interface))
                    .unwrap();
                let message = Outgoing {
                    payload: run.payload(2500),
                    to: Some(run.ours(family)),
                    segment_size: 1000,
                    ..Outgoing::default()
                };
                socket.carries(&[(ReceivedFast, 3)], || {
                    assert_eq!(peer.send_batch(std::slice::from_ref(&message)), []);
                    for segment in message.payload.chunks(1000) {
                        assert_eq!(run.note(socket.next()).payload.0, segment);
                    }
                });
            }
        }
    });
}

#[test]
fn odd_but_legal_header_values_are_accepted() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let changes: [fn(&mut Frame); 5] = [
                |frame| frame.hop_limit = 0,
                |frame| frame.hop_limit = 255,
                |frame| frame.traffic_class = 0xff,
                |frame| frame.from.set_port(0),
                |frame| frame.from_mac = [2, 9, 9, 9, 9, 9],
            ];
            for change in changes {
                socket.receives(&run.frame(family).with(change), ReceivedFast);
            }
        }
    });
}

#[test]
fn ip_options_and_extension_headers_arrive_through_the_twin() {
    compare(|run| {
        let socket = run.bind(V6.wildcard());
        let router_alert = vec![148, 4, 0, 0];
        let record_route = vec![7, 7, 4, 0, 0, 0, 0, 0];
        for options in [vec![0; 4], vec![1; 40], router_alert, record_route] {
            socket.receives(
                &run.frame(V4).with(|frame| frame.options = options),
                ReceivedUnusual,
            );
        }
        let empty = |kind| (kind, Frame::NO_OPTIONS.to_vec());
        let (hop_by_hop, destination) =
            (empty(Frame::HOP_BY_HOP), empty(Frame::DESTINATION_OPTIONS));
        let spent_route = (Frame::ROUTING, vec![0; 6]);
        for extensions in [
            vec![hop_by_hop.clone()],
            vec![spent_route.clone()],
            vec![hop_by_hop, destination.clone(), spent_route, destination],
        ] {
            socket.receives(
                &run.frame(V6).with(|frame| frame.extensions = extensions),
                ReceivedUnusual,
            );
        }
    });
}

#[test]
fn fragments_are_reassembled_in_any_order() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for (len, size) in [(100, 48), (3000, 1280), (20_000, 1400)] {
                for turn in 0..3 {
                    let frame = run.frame_of(family, len);
                    let mut fragments = frame.fragments(size);
                    fragments.rotate_left(turn);
                    socket.carries(&[(ReceivedFragmented, 1)], || {
                        fragments.iter().for_each(|one| run.inject_bytes(one));
                        socket.gets(&frame);
                    });
                }
            }
            // Neither a first fragment nor a later one that looks like a datagram is one.
            socket.refuses(&run.frame_of(family, 3000).fragments(1280)[0], None);
            let inner = run.frame(family).bytes()[family.pick(34, 54)..].to_vec();
            let outer = run.frame_with(family, [vec![0; 56], inner].concat());
            socket.refuses(&outer.fragments(64)[1], None);
        }
    });
}

#[test]
fn a_priority_tag_arrives_through_the_twin() {
    compare_on_veth(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for tags in [
                vec![(0x8100, 0)],
                vec![(0x8100, 0xe000)],
                vec![(0x88a8, 0), (0x8100, 0x2000)],
            ] {
                socket.receives(
                    &run.frame(family).with(|frame| frame.tags = tags),
                    ReceivedUnusual,
                );
            }
        }
    });
}

#[test]
fn our_address_in_a_broadcast_frame_arrives_through_the_twin() {
    compare(|run| {
        for family in [V4, V6] {
            let frame = run.frame(family).with(|frame| frame.to_mac = [255; 6]);
            run.socket(family).receives(&frame, ReceivedUnusual);
        }
    });
}
