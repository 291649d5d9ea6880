//! Sockets with no interface of their own, which use those that somebody has chosen.

use std::net::SocketAddr;

use crate::harness::*;

/// Binds as a program with no settings does.
fn plain(run: &Run, address: SocketAddr) -> Tested<'_> {
    run.try_bind(address, |setup| setup.interfaces.clear())
        .unwrap()
}

fn has_program(link: &Link) -> bool {
    link.ip("link show IF").contains("xdp")
}

#[test]
fn servers_use_an_interface_that_is_open_whether_before_or_after_their_bind() {
    compare_on_veth(|run| {
        let early = plain(run, V6.wildcard());
        early.is_on_kernel(ReasonKind::NoInterface, "xudp attach");
        early.exchanges(V4, ReceivedKernelOnly, SentKernelOnly);
        assert!(!has_program(run));

        drop(run.bind(with_port(run.ours(V4), 0)));
        let late = plain(run, with_port(V4.wildcard(), PORT + 1));
        early.becomes_fast(true);
        early.exchanges(V6, ReceivedFast, SentFast);
        for socket in [early, late] {
            socket.exchanges(V4, ReceivedFast, SentFast);
        }
    });
}

#[test]
fn a_server_follows_the_addresses_of_its_interface() {
    compare(|run| {
        let socket = run.bind(V4.wildcard());
        let (first, second) = (run.frame(V4), run.frame(V4).to(V4.far(7).ip()));
        socket.ignores(&second);
        run.ip(format!("address add {}/32 dev IF", second.to.ip()));
        socket.comes_to_receive(&second, ReceivedFast);
        socket.receives(&first, ReceivedFast);
        run.remove_address(first.to.ip());
        socket.marked_by(&second).comes_to_ignore(&first);
        socket
            .marked_by(&second)
            .comes_to_receive(&second, ReceivedFast);
    });
}

#[test]
fn a_client_chooses_no_interface_by_connecting_and_sends_from_the_kernels_source() {
    compare_on_veth(|run| {
        let other = run.add_link();
        drop(run.bind(with_port(run.ours(V4), 0)));
        for (family, connects) in [(V4, false), (V4, true), (V6, false), (V6, true)] {
            let socket = plain(run, with_port(family.wildcard(), 0));
            let port = socket.local_addr().unwrap().port();
            if connects {
                socket.connect(run.theirs(family)).unwrap();
            }
            let to = (!connects).then(|| run.theirs(family));
            let sent = socket.carries(&[(SentFast, 1)], || socket.transmit(b"ask", to));
            assert_eq!(run.note(sent.unwrap().from.ip()), run.ours(family).ip());
            socket.receives(&run.frame(family).to_port(port), ReceivedFast);

            let elsewhere = plain(run, with_port(family.wildcard(), 0));
            elsewhere.connect(other.theirs(family)).unwrap();
            let send = || elsewhere.over(&other).transmit(b"ask", None).unwrap();
            elsewhere.carries(&[(SentOtherInterface, 1)], send);
        }
        assert!(!has_program(&other));
    });
}

/// Puts a service's addresses on `device`, which is not the one that its datagrams come by.
pub fn serves_an_address_of(run: &Run, device: &str) {
    drop(run.bind(with_port(run.ours(V4), 0)));
    for family in [V4, V6] {
        let service = with_port(family.far(53), PORT);
        run.ip(format!("address add {} dev {device}", service.ip()));
        run.wait_for_address(service.ip());
        let socket = plain(run, service);
        socket.receives(&run.frame(family).to(service.ip()), ReceivedFast);
        assert_eq!(socket.sends(run.theirs(family), SentFast).from, service);
        socket.ignores(&run.frame(family));
    }
}

#[test]
fn a_service_address_on_lo_uses_the_chosen_interfaces() {
    compare(|run| serves_an_address_of(run, "lo"));
}

#[test]
fn naming_interfaces_means_those_and_no_others() {
    compare_on_veth(|run| {
        let other = run.add_link();
        let _opens = run.try_bind(with_port(other.ours(V4), 0), |_| {}).unwrap();
        let socket = run.bind(V4.wildcard());
        socket
            .over(&other)
            .exchanges(V4, ReceivedOtherInterface, SentOtherInterface);
        let unnamed = plain(run, with_port(V4.wildcard(), PORT + 1));
        unnamed.exchanges(V4, ReceivedFast, SentFast);
        unnamed.over(&other).exchanges(V4, ReceivedFast, SentFast);
    });
}

#[test]
fn a_subscriber_chooses_the_interface_that_it_joins_on() {
    for bound_to_group in [false, true] {
        compare_on_veth(|run| {
            for family in [V4, V6] {
                let group = family.group(1);
                let address = if bound_to_group {
                    (group, PORT).into()
                } else {
                    family.wildcard()
                };
                let usual = |setup: &mut Setup| {
                    setup.interfaces.clear();
                    setup.reuse_address = true;
                };
                let socket = run.try_bind(address, usual).unwrap();
                socket.join(group, None, &run.a).unwrap();
                socket.receives(&run.frame(family).to(group), ReceivedFast);
            }
        });
    }
}

#[test]
fn binding_to_a_device_chooses_it_and_shuts_out_the_others() {
    compare_on_veth(|run| {
        let other = run.add_link();
        let socket = plain(run, V4.wildcard());
        run.fails(socket.bind_device(Some("absent0")), Errno::ENODEV);
        socket.bind_device(Some(&run.a.interface)).unwrap();
        socket.exchanges(V4, ReceivedFast, SentFast);

        socket.bind_device(Some(&other.a.interface)).unwrap();
        socket.becomes_fast(true);
        socket.over(&other).exchanges(V4, ReceivedFast, SentFast);
        run.inject(&run.frame(V4));
        run.settle(V4);
        run.fails(socket.read(1, Flags::DONTWAIT), Errno::EAGAIN);

        socket.bind_device(None).unwrap();
        socket.exchanges(V4, ReceivedFast, SentFast);
    });
}
