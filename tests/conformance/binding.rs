//! Binding: wildcards, dual stack, several interfaces, ephemeral ports and errors.

use crate::harness::*;

#[test]
fn binds_fail_as_the_kernels_do() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let bind = |address| run.try_bind(address, |_| {});
            run.fails(bind(run.ours(family)), Errno::EADDRINUSE);
            run.fails(bind(family.wildcard()), Errno::EADDRINUSE);
            run.fails(bind(run.theirs(family)), Errno::EADDRNOTAVAIL);
            socket.exchanges(family, ReceivedFast, SentFast);
        }
        let unscoped = (run.a.link_local(), PORT).into();
        run.fails(run.try_bind(unscoped, |_| {}), Errno::EINVAL);
    });
}

#[test]
fn ephemeral_ports_come_from_the_kernels_range_until_it_runs_out() {
    compare(|run| {
        run.a
            .sysctl("net.ipv4.ip_local_port_range", "40000 40003")
            .unwrap();
        for family in [V4, V6] {
            let any_port = with_port(run.ours(family), 0);
            let mut sockets = [(); 4].map(|()| run.bind(any_port));
            run.fails(run.try_bind(any_port, |_| {}), Errno::EADDRINUSE);
            sockets.sort_by_key(|socket| socket.local_addr().unwrap());
            for (socket, port) in sockets.iter().zip(40_000..) {
                assert_eq!(socket.local_addr().unwrap().port(), port);
                socket.exchanges(family, ReceivedFast, SentFast);
            }
        }
    });
}

#[test]
fn a_dual_stack_socket_speaks_both_families() {
    compare(|run| {
        let socket = run.bind(V6.wildcard());
        socket.exchanges(V6, ReceivedFast, SentFast);
        let from = socket.receives(&run.frame(V4), ReceivedFast).from;
        assert_eq!(from, mapped(run.theirs(V4)));
        assert_eq!(
            socket
                .receives(&run.frame(V4).unusual(), ReceivedUnusual)
                .from,
            from
        );
        for to in [from, run.theirs(V4)] {
            assert_eq!(socket.sends(to, SentFast).from, run.ours(V4));
            socket.cannot_send(V4.largest() + 1, to, Errno::EMSGSIZE);
        }
        socket.sends_bytes(&run.payload(V4.room(1500)), from, SentFast);
    });
}

#[test]
fn a_socket_on_a_mapped_address_speaks_ipv4_only() {
    compare(|run| {
        for bound in [run.ours(V4), V4.wildcard()] {
            let socket = run.bind(mapped(bound));
            socket.exchanges(V4, ReceivedFast, SentFast);
            socket.ignores(&run.frame(V6));
            run.note(socket.transmit(b"other family", Some(run.theirs(V6))))
                .ok();
        }
    });
}

#[test]
fn an_ipv6_only_socket_leaves_ipv4_to_another() {
    compare(|run| {
        let v6 = run.bind_with(V6.wildcard(), |setup| setup.only_v6 = true);
        v6.exchanges(V6, ReceivedFast, SentFast);
        v6.ignores(&run.frame(V4));
        v6.cannot_send(1, mapped(run.theirs(V4)), Errno::ENETUNREACH);
        v6.cannot_send(1, run.theirs(V4), Errno::ENETUNREACH);

        let v4 = run.bind(V4.wildcard());
        v4.exchanges(V4, ReceivedFast, SentFast);
        v6.exchanges(V6, ReceivedFast, SentFast);
        drop(v6);
        v4.ignores(&run.frame(V6));
    });
}

#[test]
fn a_wildcard_socket_is_fast_on_each_named_interface() {
    compare(|run| {
        let second = run.add_link();
        for (bound, family) in [(V4, V4), (V6, V6), (V6, V4)] {
            let socket = run.bind_with(bound.wildcard(), |setup| {
                setup.interfaces.push(second.a.interface.clone());
            });
            for _ in 0..2 {
                socket.exchanges(family, ReceivedFast, SentFast);
                socket
                    .over(&second)
                    .exchanges(family, ReceivedFast, SentFast);
            }
        }
    });
}

#[test]
fn interfaces_that_were_not_named_work_through_the_twin() {
    compare(|run| {
        let second = run.add_link();
        // Another socket has the second interface open, which must change nothing.
        let _other = run.bind(with_port(second.ours(V4), PORT + 1));
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            socket.exchanges(family, ReceivedFast, SentFast);
            socket
                .over(&second)
                .exchanges(family, ReceivedOtherInterface, SentOtherInterface);
        }
    });
}

#[test]
fn a_specific_address_is_reached_through_any_interface() {
    compare(|run| {
        let second = run.add_link();
        for family in [V4, V6] {
            let socket = run.socket(family);
            let frame = second.frame(family).to(run.ours(family).ip());
            socket
                .over(&second)
                .receives(&frame, ReceivedOtherInterface);
            let reply = socket.over(&second).sends(frame.from, SentOtherInterface);
            assert_eq!(reply.from, run.ours(family));
        }
    });
}

#[test]
fn a_wildcard_or_loopback_address_alone_stays_on_the_kernel() {
    // The harness opens the lab's NIC beforehand, which chooses it.
    compare_on_veth(|run| {
        let socket = run
            .try_bind(V4.wildcard(), |setup| setup.interfaces.clear())
            .unwrap();
        socket.is_on_kernel(ReasonKind::NoInterface, "XUDP_INTERFACE");
        socket.exchanges(V4, ReceivedKernelOnly, SentKernelOnly);

        let loopback = ([127, 0, 0, 1], PORT + 1).into();
        let socket = run.try_bind(loopback, |_| {}).unwrap();
        assert!(socket.path().is_none_or(|path| path.reason().is_some()));
        socket.carries(&[(ReceivedKernelOnly, 1), (SentKernelOnly, 1)], || {
            socket.send_to(b"to itself", loopback).unwrap();
            run.note(socket.next());
        });
        socket.cannot_send(1, run.theirs(V4), Errno::EINVAL);
    });
}

#[test]
fn a_new_socket_gets_nothing_that_was_sent_to_the_last() {
    compare(|run| {
        for _ in 0..5 {
            let socket = run.socket(V4);
            assert_eq!(socket.sift(&[]), []);
            socket.exchanges(V4, ReceivedFast, SentFast);
            run.inject(&run.frame(V4));
            run.inject(&run.frame(V4).unusual());
            socket.read(1, Flags::PEEK).unwrap();
            run.inject(&run.frame(V4));
            run.settle(V4);
        }
    });
}

#[test]
fn a_thousand_sockets_are_all_fast() {
    compare(|run| {
        use nix::sys::resource::{Resource, getrlimit, setrlimit};
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();

        let ports = 10_000..11_000;
        let bind = |port| run.bind(with_port(run.ours(V4), port));
        let sockets: Vec<_> = ports.clone().map(bind).collect();
        for (socket, port) in sockets.iter().zip(ports) {
            let frame = run.frame(V4).to_port(port);
            let (_, counts) = socket.counting(|| {
                run.inject(&frame);
                let from = socket.gets(&frame).from;
                run.note(socket.transmit(b"reply", Some(from))).unwrap()
            });
            assert!(counts.is_none_or(|counts| counts == [(ReceivedFast, 1), (SentFast, 1)]));
        }
    });
}
