//! Multicast, received and sent.

use std::net::{SocketAddr, SocketAddrV6};

use crate::harness::Setting::*;
use crate::harness::*;

fn loop_back(family: Family, on: bool) -> Setting {
    family.pick(LoopV4(on), LoopV6(on))
}

fn leave_by(link: &Link, family: Family) -> Setting {
    family.pick(MulticastIfV4(link.a.v4), MulticastIfV6(link.a.index))
}

#[test]
fn a_group_arrives_from_its_join_to_its_leave() {
    compare(|run| {
        for (bound, family) in [(V4, V4), (V6, V6), (V6, V4)] {
            let socket = run.bind(bound.wildcard());
            let (group, other) = (family.group(1 + bound as u8), family.group(9));
            socket.ignores(&run.frame(family).to(group));
            socket.join(group, None, &run.a).unwrap();
            socket.receives(&run.frame(family).to(group), ReceivedFast);
            socket.ignores(&run.frame(family).to(other));
            socket.ignores(&run.frame(family).to(group).to_port(PORT + 1));

            run.fails(socket.join(group, None, &run.a), Errno::EADDRINUSE);
            run.fails(socket.leave(other, None, &run.a), Errno::EADDRNOTAVAIL);
            run.fails(
                socket.join(run.theirs(family).ip(), None, &run.a),
                Errno::EINVAL,
            );
            socket.receives(&run.frame(family).to(group), ReceivedFast);

            socket.leave(group, None, &run.a).unwrap();
            socket.ignores(&run.frame(family).to(group));
        }
    });
}

#[test]
fn a_socket_that_is_bound_to_a_group_gets_nothing_else() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind((family.group(1), PORT).into());
            socket.join(family.group(1), None, &run.a).unwrap();
            socket.join(family.group(2), None, &run.a).unwrap();
            socket.receives(&run.frame(family).to(family.group(1)), ReceivedFast);
            let others = [run.frame(family).to(family.group(2)), run.frame(family)];
            assert_eq!(
                run.note(socket.sift(&others.map(|frame| frame.bytes()))),
                []
            );
            assert_eq!(
                socket.sends(run.theirs(family), SentFast).from,
                run.ours(family)
            );
        }
    });
}

#[test]
fn a_socket_that_is_bound_to_an_address_gets_no_group() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            socket.join(family.group(1), None, &run.a).unwrap();
            socket.ignores(&run.frame(family).to(family.group(1)));
        }
    });
}

#[test]
fn a_source_specific_join_admits_its_sources_only() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            let group = family.group(1);
            let [first, second] = [3, 4].map(|host| family.on_link(host));
            let from = |source| run.frame(family).to(group).sent_by(source);
            socket.join(group, Some(first), &run.a).unwrap();
            socket.receives(&from(first), ReceivedFast);
            socket.ignores(&from(second));

            socket.join(group, Some(second), &run.a).unwrap();
            socket.receives(&from(second), ReceivedFast);
            socket.leave(group, Some(first), &run.a).unwrap();
            socket.ignores(&from(first));
            socket.receives(&from(second), ReceivedFast);

            // Leaving the group leaves all its sources.
            socket.leave(group, None, &run.a).unwrap();
            socket.ignores(&from(second));

            // A source narrows a join that had none.
            socket.join(group, None, &run.a).unwrap();
            socket.join(group, Some(first), &run.a).unwrap();
            socket.receives(&from(first), ReceivedFast);
            socket.ignores(&from(second));
            socket.leave(group, Some(first), &run.a).unwrap();
            socket.ignores(&from(first));
        }
    });
}

#[test]
fn a_join_holds_on_its_own_interface() {
    compare(|run| {
        let second = run.add_link();
        for family in [V4, V6] {
            let socket = run.bind_with(family.wildcard(), |setup| {
                setup.interfaces.push(second.a.interface.clone());
            });
            let group = family.group(1);
            socket.join(group, None, &second.a).unwrap();
            socket
                .over(&second)
                .receives(&second.frame(family).to(group), ReceivedFast);
            socket.ignores(&run.frame(family).to(group));
        }
    });
}

#[test]
fn a_join_without_an_interface_follows_the_routes() {
    compare(|run| {
        run.add_default_routes();
        let mut anywhere = run.a.clone();
        (anywhere.v4, anywhere.index) = (0.into(), 0);
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            let group = family.group(1);
            socket.join(group, None, &anywhere).unwrap();
            socket.receives(&run.frame(family).to(group), ReceivedFast);
            socket.leave(group, None, &anywhere).unwrap();
            socket.ignores(&run.frame(family).to(group));
        }
    });
}

#[test]
fn a_connected_subscriber_hears_only_its_peer() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind((family.group(1), PORT).into());
            socket.join(family.group(1), None, &run.a).unwrap();
            socket.connect(run.theirs(family)).unwrap();
            let frame = run.frame(family).to(family.group(1));
            let frames = [frame.sent_by_port(1).bytes(), frame.bytes()];
            assert_eq!(run.note(socket.sift(&frames)).len(), 1);
        }
    });
}

#[test]
fn groups_that_only_the_host_has_joined_arrive_through_the_twin() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            let other = run.bystander(with_port(family.wildcard(), PORT + 1), |_| {});
            other.join(family.group(1), None, &run.a).unwrap();
            for group in [family.group(1), family.ip("224.0.0.1", "ff02::1")] {
                socket.receives(&run.frame(family).to(group), ReceivedSharedMulticast);
            }
        }
    });
}

#[test]
fn a_socket_that_shares_its_port_starves_no_other_subscriber() {
    compare(|run| {
        let ways: [fn(&mut Setup); 2] = [|s| s.reuse_address = true, |s| s.reuse_port = true];
        for (port, (family, share)) in
            (PORT..).zip([V4, V6].into_iter().flat_map(|f| ways.map(|w| (f, w))))
        {
            let address = with_port(family.wildcard(), port);
            let socket = run.bind_with(address, share);
            socket.join(family.group(1), None, &run.a).unwrap();
            let frame = run.frame(family).to(family.group(1)).to_port(port);
            socket.receives(&frame, ReceivedFast);
            let _elsewhere = run.bystander((family.group(2), port).into(), share);
            socket.is_fast();
            socket.receives(&frame, ReceivedFast);

            // It hears the host's groups without joining.
            let other = run.bystander((family.group(1), port).into(), share);
            socket.is_fast();
            socket.receives(&frame, ReceivedSharedMulticast);
            other.gets(&frame);
            drop(other);
            socket.comes_to_receive(&frame, ReceivedFast);

            let other = run.bystander(address, share);
            other.join(family.group(1), None, &run.a).unwrap();
            socket.has_rival();
            socket.receives(&frame, ReceivedKernelOnly);
            other.gets(&frame);
        }
    });
}

#[test]
fn the_opt_in_takes_a_shared_group_fast_and_serves_the_whole_process() {
    compare(|run| {
        for (port, family) in [(PORT, V4), (PORT + 1, V6)] {
            let subscribe = |exclusive| {
                let socket = run.bind_with(with_port(family.wildcard(), port), |setup| {
                    (setup.reuse_address, setup.exclusive_multicast) = (true, exclusive);
                });
                socket.join(family.group(1), None, &run.a).unwrap();
                socket
            };
            let frame = || run.frame(family).to(family.group(1)).to_port(port);
            let first = subscribe(true);
            first.receives(&frame(), ReceivedFast);
            for exclusive in [true, false] {
                let (second, frame) = (subscribe(exclusive), frame());
                run.inject(&frame);
                first.gets(&frame);
                second.gets(&frame);
            }
            // A look at the port may have met the second while it closed, and taken it for a rival.
            first.comes_to_receive(&frame(), ReceivedFast);
        }
    });
}

#[test]
fn a_send_is_fast_once_this_host_need_not_hear_it() {
    compare(|run| {
        for (bound, family) in [(V4, V4), (V6, V6)] {
            let socket = run.bind(bound.wildcard());
            let to: SocketAddr = (family.group(1), PEER_PORT).into();
            let listener = run.bystander(with_port(family.wildcard(), PEER_PORT), |_| {});
            listener.join(to.ip(), None, &run.a).unwrap();
            socket.set(leave_by(run, family)).unwrap();
            for (looped, counter) in [(true, SentLoopedMulticast), (false, SentFast)] {
                socket.set(loop_back(family, looped)).unwrap();
                for hops in [1, 9] {
                    socket
                        .set(family.pick(MulticastTtl(hops), MulticastHops(hops)))
                        .unwrap();
                    let packet = socket.sends(to, counter);
                    assert_eq!(u32::from(packet.hop_limit), hops);
                    assert_eq!(packet.to_mac, run.frame(family).to(to.ip()).to_mac);
                    if looped {
                        assert_eq!(run.note(listener.next()).payload, packet.payload);
                    }
                    assert_eq!(listener.sift(&[]), []);
                }
            }
            socket.sends_bytes(&run.payload(2000), to, SentTooLarge);
            socket.connect(to).unwrap();
            socket.sends(None, SentFast);
        }
    });
}

#[test]
fn a_send_leaves_by_the_interface_that_the_kernel_would_choose() {
    compare(|run| {
        let second = run.add_link();
        for family in [V4, V6] {
            let socket = run.bind(family.wildcard());
            socket.set(loop_back(family, false)).unwrap();
            let to: SocketAddr = (family.group(1), PEER_PORT).into();
            if family == V4 {
                socket.cannot_send(1, to, Errno::ENETUNREACH);
            }
            let host = format!("{}/{}", to.ip(), family.pick("32", "128 table local"));
            run.ip(format!("route add {host} dev IF"));
            socket.comes_to_send(40, to, SentFast, |_| true);
            socket.set(leave_by(&second, family)).unwrap();
            socket.over(&second).sends(to, SentOtherInterface);
            socket.set(leave_by(run, family)).unwrap();
            socket.sends(to, SentFast);
        }

        // The bound address names the interface, and so does a scope.
        let socket = run.bind(with_port(run.ours(V4), PORT + 1));
        socket.set(LoopV4(false)).unwrap();
        socket.sends(SocketAddr::from((V4.group(2), PEER_PORT)), SentFast);
        let socket = run.bind(with_port(V6.wildcard(), PORT + 2));
        socket.set(LoopV6(false)).unwrap();
        let group = "ff02::db8:0:1".parse().unwrap();
        let scoped =
            |link: &Link| SocketAddr::V6(SocketAddrV6::new(group, PEER_PORT, 0, link.a.index));
        socket.sends(scoped(run), SentFast);
        socket
            .over(&second)
            .sends(scoped(&second), SentOtherInterface);
    });
}

#[test]
fn what_must_not_leave_the_host_does_not() {
    compare_on_veth(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            socket.set(loop_back(family, false)).unwrap();
            socket.set(leave_by(run, family)).unwrap();
            if family == V6 {
                let interface_local = "ff01::db8:0:1".parse().unwrap();
                let to = SocketAddrV6::new(interface_local, PEER_PORT, 0, run.a.index);
                run.note(socket.send_to(b"stays here", to.into())).unwrap();
            }
            socket
                .set(family.pick(MulticastTtl(0), MulticastHops(0)))
                .unwrap();
            let to = (family.group(1), PEER_PORT).into();
            run.note(socket.send_to(b"no hops", to)).unwrap();
            // The kernel decides what becomes of these. The marker ends the capture.
            socket.send_to(&[0; 2000], run.theirs(family)).unwrap();
            while run.note(run.capture()).to != run.theirs(family) {}
        }
    });
}
