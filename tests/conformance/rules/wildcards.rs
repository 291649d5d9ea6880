//! Sockets with several interfaces or addresses, and sockets that change what they are judged by.

use xudp_testbed::require_tool;

use super::*;

fn on_chosen_interfaces(run: &Run, address: SocketAddr) -> Tested<'_> {
    run.try_bind(address, |setup| setup.interfaces.clear())
        .unwrap()
}

fn drop_on_input(link: &Link, test: &str) {
    nft(
        link,
        &format!(
            "table inet t {{ chain in {{ type filter hook input priority 0; {test} drop; }}; }}"
        ),
    );
}

/// Opens the link, which chooses it for sockets that have none of their own.
fn choose(run: &Run, link: &Link) {
    let name = |setup: &mut Setup| setup.interfaces = vec![link.a.interface.clone()];
    drop(run.try_bind(with_port(link.ours(V4), 0), name).unwrap());
}

#[test]
fn each_interface_is_judged_alone() {
    require_tool!("nft");
    compare_on_veth(|run| {
        let other = run.add_link();
        let shut = &other.a.interface;
        drop_on_input(run, &format!("iifname {shut} udp dport {PORT}"));
        choose(run, run);
        let socket = on_chosen_interfaces(run, V4.wildcard());
        let witness = on_chosen_interfaces(run, with_port(V4.wildcard(), PORT + 1));
        // This one comes after the bind.
        choose(run, &other);
        let witness = witness
            .over(&other)
            .marked_by(&other.frame(V4).to_port(PORT + 1));
        witness.comes_to_receive(&other.frame(V4).to_port(PORT + 1), ReceivedFast);
        socket.comes_to_receive(&run.frame(V4), ReceivedFast);

        // The interface decides, and not the address.
        for address in [other.ours(V4), run.ours(V4)] {
            never_gets(run, &socket, &other.frame(V4).to(address.ip()), &witness);
        }
        socket.receives(&run.frame(V4).to(other.ours(V4).ip()), ReceivedFast);
    });
}

#[test]
fn each_address_of_a_wildcard_is_judged_also_one_that_comes_later() {
    require_tool!("nft");
    compare(|run| {
        for family in [V4, V6] {
            let [shut, open] = [53, 54].map(|host| family.far(host).ip());
            drop_on_input(run, &format!("{} daddr {shut}", family.pick("ip", "ip6")));
            let socket = run.bind(family.wildcard());
            for ip in [shut, open] {
                run.ip(format!("address add {ip} dev lo"));
                run.wait_for_address(ip);
                assert_eq!(socket.sift(&[run.frame(family).to(shut).bytes()]), []);
            }
            socket.comes_to_receive(&run.frame(family).to(open), ReceivedFast);
            socket.ignores(&run.frame(family).to(shut));
            serves_fast(&socket, &run.frame(family));
        }
    });
}

/// Such a rule accepts what comes by `lo`, and not what is for an address on it.
#[test]
fn an_address_on_lo_is_judged_by_the_interface_that_datagrams_come_by() {
    require_tool!("nft");
    compare(|run| {
        choose(run, run);
        nft(run, STATEFUL);
        for family in [V4, V6] {
            let ip = family.far(53).ip();
            run.ip(format!("address add {ip} dev lo"));
            run.wait_for_address(ip);
            let open = on_chosen_interfaces(run, (ip, PORT).into());
            let request = run.frame(family).to(ip);
            open.comes_to_receive(&request, ReceivedFast);
            serves_fast(&open, &request);
            let closed = on_chosen_interfaces(run, (ip, 9004).into());
            closed.is_on_kernel(ReasonKind::Firewall, "table inet filter, chain input");
            never_gets(run, &closed, &request.to_port(9004), &open);
        }
    });
}

#[test]
fn a_disconnect_brings_the_bans_back() {
    require_tool!("nft");
    compare(|run| {
        drop_on_input(run, "ip saddr 192.0.2.66");
        let (socket, banned) = (run.socket(V4), run.frame(V4).sent_by(V4.on_link(66)));
        socket.connect(run.theirs(V4)).unwrap();
        socket.receives(&run.frame(V4), ReceivedFast);
        socket.disconnect().unwrap();
        socket.ignores(&banned);
        socket.receives(&run.frame(V4).sent_by(V4.on_link(67)), ReceivedFast);
    });
}

#[test]
fn the_port_that_follows_a_disconnect_is_judged_anew() {
    require_tool!("nft");
    compare(|run| {
        let witness = run.socket(V4);
        let socket = run.bind(with_port(V4.wildcard(), 0));
        let port = || socket.local_addr().unwrap().port();
        let first = port();
        drop_on_input(run, &format!("udp dport != {{ {PORT}, {first} }}"));
        socket.comes_to_receive(&run.frame(V4).to_port(first), ReceivedFast);

        socket.disconnect().unwrap();
        let _heir = run.bystander(with_port(V4.wildcard(), first), |_| {});
        socket.transmit(b"x", Some(run.theirs(V4))).unwrap();
        socket.receives_behind("table inet t, chain in");
        never_gets(run, &socket, &run.frame(V4).to_port(port()), &witness);
    });
}

#[test]
fn binding_to_another_device_is_judged_anew() {
    require_tool!("nft");
    compare_on_veth(|run| {
        let other = run.add_link();
        let banned = |link: &Link| link.frame(V4).sent_by(V4.far(66).ip());
        for key in ["all", &run.a.interface, &other.a.interface] {
            let key = format!("net.ipv4.conf.{key}.rp_filter");
            run.a.sysctl(&key, 0).unwrap();
        }
        let name = &other.a.interface;
        drop_on_input(run, &format!("iifname {name} ip saddr {}", V4.far(66).ip()));
        let socket = on_chosen_interfaces(run, V4.wildcard());
        socket.bind_device(Some(&run.a.interface)).unwrap();
        socket.receives(&banned(run), ReceivedFast);

        socket.bind_device(Some(name)).unwrap();
        socket.becomes_fast(true);
        let socket = socket.over(&other);
        socket.ignores(&banned(&other));
        socket.exchanges(V4, ReceivedFast, SentFast);
    });
}

/// No event tells that such a table has gone.
#[test]
fn notrack_in_a_table_that_ends_with_its_process_is_not_relied_on() {
    require_tool!("nft");
    on_xudp_alone(|run| {
        nft(
            run,
            "table ip t { chain in { type filter hook input priority 0; udp dport 9000 ct state != untracked drop; }; }",
        );
        let mut command = run.a.command("nft");
        let command = command
            .arg("-i")
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        let table = "table ip o { flags owner; chain pre { type filter hook prerouting priority raw; notrack; }; }";
        let mut owner = xudp_testbed::with_child(|| {
            let mut owner = command.spawn().unwrap();
            writeln!(owner.stdin.as_mut().unwrap(), "{table}").unwrap();
            wait_until("the table", || {
                run.a.tool("nft", "list tables").unwrap().contains("ip o")
            });
            owner
        });
        let (socket, witness) = (on_port(run, V4, PORT), on_port(run, V4, PORT + 1));
        socket.receives(&run.frame(V4), ReceivedKernelOnly);
        assert!(owner.wait().unwrap().success());
        never_gets(run, &socket, &run.frame(V4), &witness);
    });
}
