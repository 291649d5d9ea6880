use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};

use xudp_testbed::{
    End, Namespace, PATIENCE, Pair, UdpCounters, in_lab, require_privileges, wait_until,
};

use crate::{bind, round_trip};

#[test]
fn default_pair_carries_the_first_datagrams_and_counts_them() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let Pair { a, b, .. } = &pair;
    assert_eq!(pair.is_veth(), !in_lab());
    assert_eq!(
        format!("{} {} {} {}", a.v4, b.v4, a.v6, b.v6),
        "192.0.2.1 192.0.2.2 2001:db8::1 2001:db8::2"
    );
    assert_eq!(a.udp_counters().unwrap(), UdpCounters::default());

    round_trip(&bind(b, b.v4), &bind(a, a.v4));
    round_trip(&bind(b, b.v6), &bind(a, a.v6));
    let two_each_way = UdpCounters {
        in_datagrams: 2,
        out_datagrams: 2,
        ..Default::default()
    };
    assert_eq!(a.udp_counters().unwrap(), two_each_way);

    bind(b, b.v4).send_to(b"", (a.v4, 9)).unwrap();
    bind(b, b.v6).send_to(b"", (a.v6, 9)).unwrap();
    wait_until("both strays to be counted", || {
        a.udp_counters().unwrap().no_ports == 2
    });
}

#[test]
fn default_pair_describes_its_ends_as_the_kernel_does() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    for (end, peer) in [(&pair.a, &pair.b), (&pair.b, &pair.a)] {
        let link = end
            .ip(format!("-oneline link show dev {}", end.interface))
            .unwrap();
        assert!(
            link.starts_with(&format!("{}: ", end.index)) && link.contains(&end.mac_text()),
            "{link}"
        );
        let neighbours = end.ip("neighbour show nud permanent").unwrap();
        assert_eq!(
            neighbours.matches(&peer.mac_text()).count(),
            3,
            "{neighbours}"
        );
    }

    let scoped = |address: Ipv6Addr, end: &End| SocketAddrV6::new(address, 9000, 0, end.index);
    let open = |end: &End| {
        end.run(|| UdpSocket::bind(scoped(end.link_local(), end)))
            .unwrap()
    };
    let (server, client) = (open(&pair.a), open(&pair.b));
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    client
        .send_to(b"x", scoped(pair.a.link_local(), &pair.b))
        .unwrap();
    assert_eq!(
        server.recv_from(&mut [0; 4]).unwrap(),
        (1, scoped(pair.b.link_local(), &pair.a).into())
    );
}

#[test]
fn default_pair_takes_its_link_along_when_dropped() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let ends = [pair.a.clone(), pair.b.clone()];
    drop(pair);
    for end in ends {
        assert!(!end.ip("link show").unwrap().contains(&end.interface));
    }
}

#[test]
fn the_builder_sets_mtu_queues_and_neighbours() {
    require_privileges!();
    let pair = Pair::builder()
        .mtu(9000)
        .queues(3)
        .static_neighbours(false)
        .build()
        .unwrap();
    for end in [&pair.a, &pair.b] {
        let link = end
            .ip(format!("-details link show dev {}", end.interface))
            .unwrap();
        assert!(
            link.contains("mtu 9000") && link.contains("numrxqueues 3"),
            "{link}"
        );
        assert_eq!(end.ip("neighbour show").unwrap(), "");
    }
    round_trip(&bind(&pair.b, pair.b.v4), &bind(&pair.a, pair.a.v4));
    round_trip(&bind(&pair.b, pair.b.v6), &bind(&pair.a, pair.a.v6));

    assert!(
        Pair::builder()
            .subnet(3)
            .build()
            .unwrap_err()
            .to_string()
            .contains("0, 1 or 2")
    );
}

#[test]
fn a_further_link_makes_a_gateway() {
    require_privileges!();
    let near = Pair::new().unwrap();
    let far = Pair::between(&near.b, &Namespace::new().unwrap(), 1).unwrap();
    near.b.sysctl("net.ipv4.ip_forward", 1).unwrap();
    near.b.sysctl("net.ipv6.conf.all.forwarding", 1).unwrap();
    for (host, gateway) in [(&near.a, &near.b), (&far.b, &far.a)] {
        host.ip(format!("route add default via {}", gateway.v4))
            .unwrap();
        host.ip(format!("route add default via {}", gateway.v6))
            .unwrap();
    }
    round_trip(&bind(&near.a, near.a.v4), &bind(&far.b, far.b.v4));
    round_trip(&bind(&near.a, near.a.v6), &bind(&far.b, far.b.v6));
}
