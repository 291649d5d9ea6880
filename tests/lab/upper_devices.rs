//! Bonds, and bridges that filter VLANs.
//!
//! They load the `8021q` module, so their names must sort after that of the first test in `stacked`.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use xudp_testbed::{Namespace, RawLink, wait_until};

use super::*;

/// Runs `ip` once for all the commands, as starting a program is slow here.
#[track_caller]
fn ip(host: &Namespace, commands: &str) {
    let commands: Vec<String> = commands.split(';').map(|one| one.trim().into()).collect();
    host.ip_batch(&commands).unwrap();
}

/// The MAC address of an end's bond or bridge.
fn mac_of(end: &End) -> String {
    format!("02:00:00:00:bb:{:02x}", end.v4.octets()[3])
}

/// Makes `bond7` of the ends, which are of one host.
fn make_bond(members: &[&End], options: &str) {
    let mac = mac_of(members[0]);
    let mut commands = format!("link add bond7 address {mac} type bond miimon 50 {options}");
    for End { interface, .. } in members {
        commands += &format!(
            "; address flush dev {interface}; link set {interface} down; link set {interface} master bond7"
        );
    }
    ip(members[0], &(commands + "; link set bond7 up"));
}

/// Waits until LACP has settled for all members of both hosts' bonds. Before that, a member may
/// carry traffic for a while and then stop again.
fn wait_for_lacp(hosts: [&End; 2]) {
    /// All of a port's state but the bits for defaulted and expired.
    const SETTLED: u64 = 0x3f;
    let is_settled = |host: &End| {
        let shown = host.ip("-j -d link show master bond7").unwrap();
        let links: Vec<serde_json::Value> = serde_json::from_str(&shown).unwrap();
        assert!(!links.is_empty(), "bond7 has no member");
        links.iter().all(|link| {
            let member = &link["linkinfo"]["info_slave_data"];
            member["state"] == "ACTIVE"
                && member["ad_actor_oper_port_state"] == SETTLED
                && member["ad_partner_oper_port_state"] == SETTLED
        })
    };
    wait_until("LACP to settle", || hosts.into_iter().all(is_settled));
}

/// An end's address on VLAN 7.
fn on_vlan(end: &End) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, end.v4.octets()[3])
}

fn add_vlan(end: &End, lower: &str) {
    let address = on_vlan(end);
    ip(
        end,
        &format!(
            "link add link {lower} name vlan7 up type vlan id 7; address add {address}/24 dev vlan7"
        ),
    );
}

fn add_addresses(end: &End, device: &str) {
    let End { v4, v6, .. } = end;
    ip(
        end,
        &format!("address add {v4}/24 dev {device}; address add {v6}/64 dev {device} nodad"),
    );
    wait_until("the IPv6 address", || {
        end.ip("-6 route show table local")
            .unwrap()
            .contains(&format!("local {v6} "))
    });
}

/// The NICs that carry the socket's traffic, or none while any of it takes the kernel.
fn members(socket: &UdpSocket) -> Vec<(String, Transport)> {
    let path = socket.path();
    let each = path.interfaces().iter().filter(|_| path.reason().is_none());
    each.map(|one| (one.member().unwrap().into(), one.transport()))
        .collect()
}

/// Waits until datagrams pass both ways on the fast path, by that NIC. Then a run of them must.
#[track_caller]
fn comes_to_be_fast(socket: &UdpSocket, peer: &UdpSocket, nic: &End, transport: Transport) {
    println!(
        "waiting for {} on {}",
        socket.local_addr().unwrap(),
        nic.interface
    );
    wait_until("the path", || {
        members(socket) == [(nic.interface.clone(), transport)]
    });
    let passes = |from: &UdpSocket, to: &UdpSocket, probe: &[u8]| {
        to.set_read_timeout(Some(Duration::from_millis(300)))
            .unwrap();
        let mut buffer = [0; 2000];
        let _ = from.send_to(probe, to.local_addr().unwrap());
        let has_passed =
            std::iter::from_fn(|| to.recv(&mut buffer).ok().map(|len| buffer[..len] == *probe))
                .any(|is_it| is_it);
        to.set_read_timeout(Some(PATIENCE)).unwrap();
        has_passed
    };
    let mut attempt = 0_u32;
    wait_until("datagrams to pass", || {
        attempt += 1;
        let (probe, (sent, received)) = (attempt.to_be_bytes(), fast_counts(socket));
        passes(socket, peer, &probe)
            && passes(peer, socket, &probe)
            && fast_counts(socket) == (sent + 1, received + 1)
    });
    comes_to_carry(socket, (20, 20), || {
        (0..20).for_each(|round| round_trip(socket, peer, 1 + round * 72))
    });
}

/// Repeats `work` until the fast path has sent and received so many of its datagrams. On a busy
/// machine the emulated control thread can fall behind, which leaves some to the kernel.
#[track_caller]
fn comes_to_carry(socket: &UdpSocket, (sent, received): (u64, u64), mut work: impl FnMut()) {
    wait_until("all of a run to be fast", || {
        let before = fast_counts(socket);
        work();
        println!("{}", socket.stats());
        fast_counts(socket) == (before.0 + sent, before.1 + received)
    });
}

#[track_caller]
fn comes_to_say(socket: &UdpSocket, words: &str) {
    wait_until(words, || {
        let path = socket.path();
        !path.is_fast() && path.to_string().contains(words)
    });
}

/// The guest has one cable, so a veth is the second member. One test has all that needs the NICs,
/// as attaching to them and resetting them take longest.
#[test]
#[ignore = "needs the lab guest's igb"]
fn bonds_use_their_members_in_zero_copy_and_follow_a_failover() {
    let pair = nics();
    let (a, b, best) = (&pair.a, &pair.b, best_transport(&pair));
    let second = Pair::between(a, b, 1).unwrap();
    for (nic, veth) in [(a, &second.a), (b, &second.b)] {
        nic.stop_vlan_offloads().unwrap();
        veth.stop_vlan_offloads().unwrap();
        make_bond(
            &[nic, veth],
            &format!("mode active-backup primary {}", nic.interface),
        );
        add_addresses(nic, "bond7");
        add_vlan(nic, "bond7");
    }
    let attached = a.run(|| xudp::operator::attach("bond7", None)).unwrap();
    assert!(
        attached
            .iter()
            .map(|(nic, ..)| nic.index)
            .eq([a.index, second.a.index])
    );
    let cases: [(IpAddr, IpAddr); 3] = [
        (a.v4.into(), b.v4.into()),
        (a.v6.into(), b.v6.into()),
        (on_vlan(a).into(), on_vlan(b).into()),
    ];
    let sockets = cases.map(|(ours, theirs)| (bind(fast(), a, ours), kernel(b, theirs)));
    // The far bond hears only its active member, so each arrival shows the way that it took.
    let all_use = |nic, transport| {
        for (socket, peer) in &sockets {
            comes_to_be_fast(socket, peer, nic, transport);
        }
    };
    all_use(a, best);
    let (socket, peer) = &sockets[0];
    assert!(
        socket.path().to_string().contains("xudp-a1 stands by"),
        "{}",
        socket.path()
    );

    assert_eq!(path(socket).spare_members(), [&*second.a.interface]);
    let surveys = a
        .run(|| xudp::operator::survey("vlan7", 9000, &fast()))
        .unwrap();
    let roles = surveys
        .iter()
        .map(|one| (&one.nic.name, one.link.is_ok(), one.spare.is_some()));
    assert!(
        roles.eq([
            (&a.interface, true, false),
            (&second.a.interface, true, true)
        ]),
        "{surveys:?}"
    );
    let bond = a.run(|| xudp::Interface::open("bond7")).unwrap();
    assert_eq!(bond.path().member(), Some(&*a.interface));

    // What arrives on the spare member is dropped, as the bond would.
    let set_primary = |end: &End| {
        ip(
            end,
            &format!("link set bond7 type bond primary {}", end.interface),
        )
    };
    set_primary(&second.b);
    let spare = RawLink::open(&second.a).unwrap();
    peer.send_to(b"on the spare", socket.local_addr().unwrap())
        .unwrap();
    let passed = spare.recv_matching(PATIENCE, |frame| frame.ends_with(b"on the spare"));
    assert!(passed.unwrap().is_some());
    set_primary(b);
    deliver(peer, socket, b"on the active one");

    ip(a, &format!("link set {} down", a.interface));
    ip(b, &format!("link set {} down", b.interface));
    all_use(&second.a, Transport::Copy);
    assert_eq!(bond.path().member(), Some(&*second.a.interface));

    for end in [a, b] {
        ip(end, "link delete bond7");
        make_bond(&[end], "mode 802.3ad lacp_rate fast");
        add_vlan(end, "bond7");
    }
    drop(sockets);
    let (socket, peer) = (bind(fast(), a, on_vlan(a)), kernel(b, on_vlan(b)));
    wait_for_lacp([a, b]);
    comes_to_be_fast(&socket, &peer, a, best);

    // As on a hypervisor: a bridge over the bond, beside the VLAN and with a MAC address of its own.
    ip(
        a,
        "link add bridge7 address 02:00:00:00:cc:01 up type bridge; link set bond7 master bridge7",
    );
    add_addresses(a, "bridge7");
    add_addresses(b, "bond7");
    comes_to_be_fast(&bind(fast(), a, a.v4), &kernel(b, b.v4), a, best);
    comes_to_be_fast(&socket, &peer, a, best);
}

/// For each of 24 flows, the cable by which the socket sends it.
fn cables_taken(socket: &UdpSocket, wires: &[RawLink]) -> Vec<usize> {
    let peers = (0..24_u16).map(|flow| {
        let ip = match (flow / 8, 10 + flow % 8 / 2) {
            (0, host) => format!("198.51.100.{host}"),
            (1, host) => format!("2001:db8:1::{host}"),
            (_, host) => format!("203.0.113.{host}"),
        };
        SocketAddr::new(ip.parse().unwrap(), 7000 + flow * 6)
    });
    let cable = |peer: SocketAddr| {
        let payload = format!("to {peer}, which is long enough");
        socket.send_to(payload.as_bytes(), peer).unwrap();
        let has_it = |wire: &RawLink| {
            let wanted = |frame: &[u8]| frame.ends_with(payload.as_bytes());
            wire.recv_matching(Duration::ZERO, wanted)
                .unwrap()
                .is_some()
        };
        let mut cable = None;
        wait_until("the datagram", || {
            cable = wires.iter().position(has_it);
            cable.is_some()
        });
        cable.unwrap()
    };
    peers.map(cable).collect()
}

#[test]
#[ignore = "needs the lab guest"]
fn an_aggregate_sends_each_flow_by_the_member_that_the_kernel_chooses() {
    let first = Pair::builder().veth().build().unwrap();
    let more = [1, 2].map(|subnet| Pair::between(&first.a, &first.b, subnet).unwrap());
    // Not in the order of their indexes.
    let cables = [&more[1], &first, &more[0]];
    let (a, b) = (&first.a, &first.b);
    for ends in [cables.map(|pair| &pair.a), cables.map(|pair| &pair.b)] {
        ends.iter()
            .for_each(|end| end.stop_vlan_offloads().unwrap());
        make_bond(&ends, "mode 802.3ad lacp_rate fast");
    }
    wait_for_lacp([a, b]);
    add_addresses(a, "bond7");
    add_vlan(a, "bond7");
    // Two networks lie behind gateways, and the VLAN's peers have MAC addresses of their own.
    let mut commands = format!(
        "route add 198.51.100.0/24 via {}; route add 2001:db8:1::/64 via {}",
        b.v4, b.v6
    );
    let vlan_peers = (10..14).map(|host| (format!("203.0.113.{host}"), "vlan7"));
    let gateways = [(b.v4.to_string(), "bond7"), (b.v6.to_string(), "bond7")];
    for (tail, (peer, device)) in vlan_peers.chain(gateways).enumerate() {
        commands +=
            &format!("; neighbour replace {peer} lladdr 02:00:00:00:aa:0{tail} dev {device}");
    }
    ip(a, &commands);
    let wires = cables.map(|pair| RawLink::open(&pair.b).unwrap());
    let watcher = bind(fast(), a, a.v4);

    let compare = |policy: &str, count: usize| {
        ip(
            a,
            &format!("link set bond7 type bond xmit_hash_policy {policy}"),
        );
        wait_until("the aggregate", || members(&watcher).len() == count);
        let sender = |builder: Builder| a.run(|| builder.bind("[::]:9000")).unwrap();
        let expected = cables_taken(&sender(UdpSocket::builder().mode(Mode::Kernel)), &wires);
        assert_eq!(
            HashSet::<&usize>::from_iter(&expected).len(),
            count,
            "{expected:?}"
        );
        let socket = sender(fast());
        comes_to_carry(&socket, (24, 0), || {
            assert_eq!(cables_taken(&socket, &wires), expected, "{policy}")
        });
    };
    for policy in ["layer2", "layer2+3", "layer3+4"] {
        compare(policy, 3);
    }

    // The far bond spreads its flows too.
    add_addresses(b, "bond7");
    ip(b, "link set bond7 type bond xmit_hash_policy layer3+4");
    ip(
        b,
        &format!("neighbour replace {} lladdr {} dev bond7", a.v4, mac_of(a)),
    );
    comes_to_carry(&watcher, (0, 20), || {
        (0..20).for_each(|_| deliver(&kernel(b, b.v4), &watcher, b"inward"))
    });

    ip(a, &format!("link set {} down", a.interface));
    compare("layer3+4", 2);

    let tagged = bind(fast(), a, on_vlan(a));
    ip(a, "link set vlan7 type vlan reorder_hdr off");
    comes_to_say(&tagged, "reorder_hdr on");
    ip(a, "link set bond7 type bond xmit_hash_policy encap3+4");
    comes_to_say(&watcher, "xmit_hash_policy layer3+4");
}

#[test]
#[ignore = "needs the lab guest"]
fn a_bridges_vlan_filter_decides_the_tag_and_what_passes() {
    let pair = Pair::builder().veth().build().unwrap();
    let (a, b, port) = (&pair.a, &pair.b, &pair.a.interface);
    for end in [a, b] {
        end.stop_vlan_offloads().unwrap();
    }
    let vlan = |arguments: &str| {
        a.tool(
            "bridge",
            format!("vlan {}", arguments.replace("PORT", port)),
        )
        .unwrap()
    };
    ip(
        a,
        &format!(
            "address flush dev {port}; link add bridge7 address {} up type bridge vlan_filtering 1; link set {port} master bridge7",
            a.mac_text()
        ),
    );
    add_addresses(a, "bridge7");
    add_vlan(a, "bridge7");
    add_vlan(b, &b.interface);
    let (plain, plain_peer) = (bind(fast(), a, a.v4), kernel(b, b.v4));
    comes_to_be_fast(&plain, &plain_peer, a, Transport::Copy);

    let (tagged, tagged_peer) = (
        bind(UdpSocket::builder(), a, on_vlan(a)),
        kernel(b, on_vlan(b)),
    );
    comes_to_say(&tagged, "VLAN filter");
    vlan("add vid 7 dev bridge7 self");
    vlan("add vid 7 dev PORT");
    comes_to_be_fast(&tagged, &tagged_peer, a, Transport::Copy);

    // Neither a VLAN that the port has lost nor one that is blocked lets a datagram in.
    for (change, words, undo) in [
        ("del vid 7 dev PORT", "VLAN filter", "add vid 7 dev PORT"),
        (
            "set vid 7 dev PORT state blocking",
            "VLAN filter",
            "set vid 7 dev PORT state forwarding",
        ),
    ] {
        vlan(change);
        comes_to_say(&tagged, words);
        tagged_peer
            .send_to(b"filtered", tagged.local_addr().unwrap())
            .unwrap();
        deliver(&plain_peer, &plain, b"behind it");
        vlan(undo);
        deliver(&tagged_peer, &tagged, b"let in");
    }

    // The port becomes an access port of VLAN 7, whose frames then have no tag.
    vlan("add vid 7 dev PORT pvid untagged");
    comes_to_say(&plain, "VLAN filter");
    ip(
        b,
        &format!(
            "link delete vlan7; address add {}/24 dev {}",
            on_vlan(b),
            b.interface
        ),
    );
    comes_to_be_fast(&tagged, &tagged_peer, a, Transport::Copy);

    // And the bridge's own untagged frames get the tag on a trunk.
    ip(a, "link delete vlan7");
    vlan("add vid 7 dev PORT");
    vlan("add vid 7 dev bridge7 self pvid untagged");
    let trunk = &b.interface;
    ip(
        b,
        &format!(
            "address flush dev {trunk}; link add link {trunk} name vlan7 up type vlan id 7; address add {}/24 dev vlan7",
            b.v4
        ),
    );
    comes_to_be_fast(&plain, &plain_peer, a, Transport::Copy);
}
