//! Sending: what reaches the wire, and what fails how.

use std::thread;

use crate::harness::*;

#[test]
fn datagrams_of_every_size_leave_with_the_kernels_headers() {
    compare(|run| {
        for family in [V4, V6] {
            let (socket, peer) = (run.socket(family), run.peer(family));
            let (room, to) = (family.room(1500), peer.local_addr().unwrap());
            // Short ones follow long ones, whose bytes must not show in the padding.
            for len in [
                room,
                0,
                1,
                17,
                18,
                19,
                1023,
                room + 1,
                9000,
                family.largest(),
            ] {
                let payload = run.payload(len);
                socket.sends_bytes(
                    &payload,
                    to,
                    if len <= room { SentFast } else { SentTooLarge },
                );
                let mut buffer = vec![0; 1 << 16];
                assert_eq!(
                    peer.recv_from(&mut buffer).unwrap(),
                    (len, run.ours(family))
                );
                assert_eq!(buffer[..len], payload);
            }
            for len in [family.largest() + 1, 1 << 16, (1 << 16) + 40, 1 << 20] {
                socket.cannot_send(len, to, Errno::EMSGSIZE);
            }
        }
    });
}

#[test]
fn a_checksum_that_comes_out_as_zero_is_sent_as_ones() {
    compare(|run| {
        for family in [V4, V6] {
            // The sum does not depend on the direction.
            let frame = run.frame(family).summing_to_zero();
            let socket = run.socket(family);
            socket.receives(&frame, ReceivedFast);
            socket.sends_bytes(&frame.payload, run.theirs(family), SentFast);
        }
    });
}

#[test]
fn bad_destinations_fail_at_once() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            // A good send first, so that whatever it leaves in a cache is put to the test.
            socket.sends(run.theirs(family), SentFast);
            socket.cannot_send(1, None, Errno::EDESTADDRREQ);
            socket.cannot_send(1, with_port(run.theirs(family), 0), Errno::EINVAL);
            socket.cannot_send(1, family.far(1), Errno::ENETUNREACH);
            for other in match family {
                V4 => [run.theirs(V6), mapped(run.theirs(V4))],
                V6 => [run.theirs(V4), mapped(run.theirs(V4))],
            } {
                let error = family.pick(Errno::EAFNOSUPPORT, Errno::ENETUNREACH);
                socket.cannot_send(1, other, error);
            }
            socket.sends(run.theirs(family), SentFast);
        }
    });
}

#[test]
fn flags_for_receiving_do_not_change_a_send() {
    compare(|run| {
        let socket = run.socket(V4);
        for flags in [Flags::DONTWAIT, Flags::PEEK, Flags::TRUNC] {
            socket.carries(&[(SentFast, 1)], || {
                run.note(socket.sendto(b"flagged", flags, Some(run.theirs(V4))))
                    .unwrap();
                run.note(run.capture());
            });
        }
    });
}

#[test]
fn peers_on_the_same_host_are_reached_through_the_twin() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            let local = run.bystander(with_port(family.wildcard(), PEER_PORT), |_| {});
            let loopback = family.ip("127.0.0.1", "::1");
            for ip in [run.ours(family).ip(), loopback, family.wildcard().ip()] {
                socket.carries(&[(SentLocal, 2), (ReceivedLocal, 2)], || {
                    socket.send_to(b"ping", (ip, PEER_PORT).into()).unwrap();
                    local.send_to(b"pong", run.note(local.next()).from).unwrap();
                    run.note(socket.next());
                    socket.send_to(b"to itself", (ip, PORT).into()).unwrap();
                    run.note(socket.next());
                });
            }
            socket.exchanges(family, ReceivedFast, SentFast);
        }
    });
}

#[test]
fn what_was_sent_leaves_although_the_socket_is_dropped() {
    compare(|run| {
        let socket = run.socket(V4);
        let payloads: Vec<_> = (0..100).map(|_| run.payload(64)).collect();
        socket.carries(&[(SentFast, 100)], || {
            for payload in &payloads {
                socket.send_to(payload, run.theirs(V4)).unwrap();
            }
        });
        drop(socket);
        for payload in payloads {
            assert_eq!(run.note(run.capture()).payload.0, payload);
        }
    });
}

#[test]
fn threads_that_send_at_once_each_keep_their_order() {
    compare(|run| {
        let socket = run.socket(V4);
        socket.carries(&[(SentFast, 4 * 30)], || {
            thread::scope(|scope| {
                for sender in 0..4 {
                    let socket = &socket;
                    scope.spawn(move || {
                        // The kernel keeps the order only of what one CPU sends.
                        let cpus = xudp_testbed::allowed_cpus().unwrap();
                        xudp_testbed::pin_to_cpu(cpus[usize::from(sender) % cpus.len()]).unwrap();
                        for number in 0..30 {
                            socket.send_to(&[sender, number], run.theirs(V4)).unwrap();
                        }
                    });
                }
            });
        });
        let mut seen: Vec<_> = (0..4 * 30).map(|_| run.capture().payload.0).collect();
        seen.sort_by_key(|payload| payload[0]);
        assert!(run.note(seen).is_sorted_by(|a, b| a < b));
    });
}

#[test]
fn a_send_succeeds_although_the_device_drops_it() {
    compare_on_veth(|run| {
        let socket = run.socket(V4);
        run.b
            .ip(format!("link set {} mtu 1280", run.b.interface))
            .unwrap();
        socket.carries(&[(SentFast, 1), (DiscardedByDevice, 1)], || {
            run.note(socket.send_to(&[0; 1400], run.theirs(V4)))
                .unwrap();
        });
        socket.sends(run.theirs(V4), SentFast);
    });
}

#[test]
fn a_link_that_goes_down_fails_sends_until_it_is_back() {
    compare_on_veth(|run| {
        let sockets = [V4, V6].map(|family| (family, run.socket(family)));
        for (family, socket) in &sockets {
            socket.exchanges(*family, ReceivedFast, SentFast);
        }
        run.ip("link set IF down");
        for (family, socket) in &sockets {
            socket.becomes_fast(false);
            socket.is_on_kernel(ReasonKind::LinkDown, "down");
            socket.cannot_send(1, run.theirs(*family), Errno::ENETUNREACH);
        }
        run.ip("link set IF up");
        run.a.wait_until_ready().unwrap();
        run.b.wait_until_ready().unwrap();
        for (family, socket) in &sockets {
            socket.comes_to_send(40, run.theirs(*family), SentFast, |_| true);
            socket.comes_to_receive(&run.frame(*family), ReceivedFast);
        }
    });
}

#[test]
fn a_socket_outlives_its_interface() {
    compare(|run| {
        let second = run.add_link();
        let socket = run.bind_with(V4.wildcard(), |setup| {
            setup.interfaces.push(second.a.interface.clone());
        });
        socket.over(&second).exchanges(V4, ReceivedFast, SentFast);
        second.ip("link delete IF");
        wait_until("sends to the lost network to fail", || {
            socket.send_to(b"lost", second.theirs(V4)).is_err()
        });
        socket.cannot_send(1, second.theirs(V4), Errno::ENETUNREACH);
        socket.exchanges(V4, ReceivedFast, SentFast);
    });
}
