//! Sockets that share a port.

use std::collections::BTreeSet;

use crate::harness::*;

fn reuse_address(setup: &mut Setup) {
    setup.reuse_address = true;
}

fn reuse_port(setup: &mut Setup) {
    setup.reuse_port = true;
}

/// Injects `frame`, and tells which of `sockets` gets it.
fn taker(run: &Run, sockets: &[Tested<'_>], frame: &Frame) -> usize {
    run.inject(frame);
    let mut taker = None;
    wait_until("one of the sockets to get the datagram", || {
        taker = sockets.iter().position(|socket| {
            let received = socket.read(100, Flags::DONTWAIT);
            received.is_ok_and(|received| received.payload.0 == frame.payload)
        });
        taker.is_some()
    });
    taker.unwrap()
}

/// `heir` gets the flow of a socket that was just dropped, and soon on the fast path.
#[track_caller]
fn inherits(run: &Run, heir: &Tested<'_>, frame: &Frame) {
    run.inject(frame);
    heir.gets(frame);
    wait_until("no rival to be left", || {
        heir.path().is_none_or(|path| path.reason().is_none())
    });
    heir.receives(frame, ReceivedFast);
}

#[test]
fn sockets_on_different_addresses_each_get_their_own() {
    compare(|run| {
        for family in [V4, V6] {
            let other = family.on_link(11);
            run.add_address(other);
            let first = run.socket(family);
            let second = run.bind((other, PORT).into());
            first.receives(&run.frame(family), ReceivedFast);
            second.receives(&run.frame(family).to(other), ReceivedFast);
            assert_eq!(second.sends(run.theirs(family), SentFast).from.ip(), other);
            drop(second);
            first.ignores(&run.frame(family).to(other));
        }
    });
}

#[test]
fn a_kernel_socket_on_another_address_or_port_is_left_alone() {
    compare(|run| {
        for family in [V4, V6] {
            let other = family.on_link(11);
            run.add_address(other);
            let _socket = run.socket(family);
            for frame in [
                run.frame(family).to(other),
                run.frame(family).to_port(PORT + 1),
            ] {
                let bystander = run.bystander(frame.to, |_| {});
                run.inject(&frame);
                bystander.gets(&frame);
            }
        }
    });
}

#[test]
fn the_most_specific_socket_wins_in_any_order_of_binding() {
    compare(|run| {
        for (port, family, order) in [
            (PORT, V4, [0, 1, 2]),
            (PORT + 1, V4, [2, 1, 0]),
            (PORT + 2, V6, [1, 2, 0]),
        ] {
            let specific = with_port(run.ours(family), port);
            let addresses = [with_port(family.wildcard(), port), specific, specific];
            let mut sockets =
                order.map(|which| (which, run.bind_with(addresses[which], reuse_address)));
            sockets.sort_by_key(|(which, _)| *which);
            let [wildcard, bound, connected] = sockets.map(|(_, socket)| socket);
            connected.connect(run.theirs(family)).unwrap();

            let frame = run.frame(family).to_port(port);
            connected.receives(&frame, ReceivedFast);
            bound.receives(&frame.sent_by_port(1), ReceivedFast);
            drop(connected);
            inherits(run, &bound, &frame);
            drop(bound);
            inherits(run, &wildcard, &frame);
        }
    });
}

#[test]
fn an_ipv4_socket_wins_over_a_dual_stack_one() {
    compare(|run| {
        for (port, order) in [(PORT, [V4, V6]), (PORT + 1, [V6, V4])] {
            let sockets = order
                .map(|family| run.bind_with(with_port(family.wildcard(), port), reuse_address));
            for (family, socket) in order.into_iter().zip(&sockets) {
                socket.receives(&run.frame(family).to_port(port), ReceivedFast);
            }
        }
    });
}

#[test]
fn among_equals_that_reuse_the_address_the_last_wins() {
    compare(|run| {
        for family in [V4, V6] {
            let [first, last] = [(); 2].map(|()| run.bind_with(run.ours(family), reuse_address));
            last.receives(&run.frame(family), ReceivedFast);
            first.sends(run.theirs(family), SentFast);
            drop(last);
            inherits(run, &first, &run.frame(family));
        }
    });
}

#[test]
fn sockets_that_reuse_the_port_share_the_flows_and_keep_each_whole() {
    compare(|run| {
        for family in [V4, V6] {
            let sockets = [(); 3].map(|()| run.bind_with(run.ours(family), reuse_port));
            let mut takers = BTreeSet::new();
            // Which socket gets a flow is the hash's secret. One in 10^17 runs leaves a socket out.
            for port in 1..=100 {
                let frame = run.frame(family).sent_by_port(port);
                let first = taker(run, &sockets, &frame);
                assert_eq!(taker(run, &sockets, &frame), first);
                takers.insert(first);
            }
            assert_eq!(run.note(takers).len(), 3);
            let stats: Option<Vec<_>> = sockets.iter().map(|socket| socket.stats()).collect();
            assert!(stats.is_none_or(|all| all.iter().map(|one| one.fast_received()).sum::<u64>() == 200));

            let [survivor, rest @ ..] = sockets;
            drop(rest);
            for port in 1..=6 {
                inherits(run, &survivor, &run.frame(family).sent_by_port(port));
            }
        }
    });
}

#[test]
fn a_connected_socket_takes_its_flow_out_of_a_shared_port() {
    compare(|run| {
        let listener = run.bind_with(run.ours(V4), reuse_port);
        let sessions = [1, 2, 3].map(|port| {
            let session = run.bind_with(run.ours(V4), reuse_port);
            session.connect(with_port(run.theirs(V4), port)).unwrap();
            (port, session)
        });
        for (port, session) in &sessions {
            session.receives(&run.frame(V4).sent_by_port(*port), ReceivedFast);
        }
        for port in 4..20 {
            listener.receives(&run.frame(V4).sent_by_port(port), ReceivedFast);
        }
    });
}

#[test]
fn an_outsider_that_connects_gets_its_peer_and_the_fast_path_returns_when_it_leaves() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind_with(family.wildcard(), reuse_address);
            let frame = run.frame(family);
            socket.receives(&frame, ReceivedFast);
            let outsider = run.bystander(run.ours(family), reuse_address);
            outsider.connect(run.theirs(family)).unwrap();
            // Nobody asks for the path, which would make xudp look.
            let both = [socket, outsider];
            wait_until("the outsider to be noticed", || {
                taker(run, &both, &frame) == 1
            });
            let [socket, outsider] = both;
            run.inject(&frame);
            outsider.gets(&frame);
            socket.receives(&frame.sent_by_port(1), ReceivedKernelOnly);
            socket.sends(run.theirs(family), SentFast);
            drop(outsider);
            inherits(run, &socket, &frame);
        }
    });
}

#[test]
fn an_outsider_that_reuses_the_port_gets_its_share_of_the_flows() {
    compare(|run| {
        let outsider = run.bystander(run.ours(V4), reuse_port);
        let socket = run.try_bind(run.ours(V4), reuse_port).unwrap();
        socket.has_rival();
        let sockets = [socket, outsider];
        let takers: BTreeSet<_> = (1..=64)
            .map(|port| taker(run, &sockets, &run.frame(V4).sent_by_port(port)))
            .collect();
        assert_eq!(run.note(takers).len(), 2);
    });
}

#[test]
fn a_reuseport_program_chooses_among_adopted_sockets() {
    compare(|run| {
        let kernels = [(); 2].map(|()| {
            let socket =
                socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
            socket.set_reuse_port(true).unwrap();
            socket.bind(&run.ours(V4).into()).unwrap();
            socket
        });
        sys::always_choose(&kernels[0], 1).unwrap();
        let sockets = kernels.map(|socket| run.adopt(socket.into()));
        for port in 1..=32 {
            assert_eq!(
                run.note(taker(run, &sockets, &run.frame(V4).sent_by_port(port))),
                1
            );
        }
    });
}
