use std::net::{IpAddr, UdpSocket};

use xudp_host::{Route, RouteKind, RouteQuery};
use xudp_testbed::{Namespace, Pair, require_privileges, wait_until};

use crate::support::{batch, ip, open, powerless, veth};

#[test]
fn answers_carry_the_effective_values() {
    require_privileges!();
    let pair = veth();
    batch(
        &pair.a,
        "route add 198.51.100.0/25 via 192.0.2.2 mtu lock 1400 hoplimit 9
         route add 198.51.100.128/25 via inet6 2001:db8::2
         route add 203.0.113.0/25 encap ip id 1 dst 192.0.2.2 dev xudp-a0",
    );
    let host = open(&pair.a);
    let route = |text| powerless(|| host.route(&RouteQuery::to(ip(text))));
    let direct = Route {
        kind: RouteKind::Unicast,
        interface: pair.a.index,
        gateway: None,
        source: Some(pair.a.v4.into()),
        mtu: 1500,
        mtu_locked: false,
        hop_limit: 64,
    };
    assert_eq!(route("192.0.2.9").unwrap(), direct);
    assert_eq!(
        route("198.51.100.1").unwrap(),
        Route {
            gateway: Some(ip("192.0.2.2")),
            mtu: 1400,
            mtu_locked: true,
            hop_limit: 9,
            ..direct
        }
    );
    assert_eq!(
        route("198.51.100.129").unwrap().gateway,
        Some(ip("2001:db8::2"))
    );
    assert_eq!(
        route("203.0.113.129").unwrap_err().raw_os_error(),
        Some(libc::ENETUNREACH)
    );
    for (destination, kind) in [
        ("192.0.2.1", RouteKind::Local),
        ("2001:db8::1", RouteKind::Local),
        ("192.0.2.255", RouteKind::Broadcast),
        ("ff0e::db8:0:1", RouteKind::Multicast),
        ("203.0.113.1", RouteKind::Other),
    ] {
        assert_eq!(route(destination).unwrap().kind, kind, "{destination}");
    }

    for (key, value) in [
        ("net.ipv4.ip_default_ttl", 33),
        ("net.ipv6.conf.xudp-a0.hop_limit", 44),
        ("net.ipv6.conf.xudp-a0.mtu", 1300),
    ] {
        pair.a.sysctl(key, value).unwrap();
        assert!(powerless(|| host.recheck()).unwrap().routes, "{key}");
    }
    assert_eq!(
        route("192.0.2.9").unwrap(),
        Route {
            hop_limit: 33,
            ..direct
        }
    );
    assert_eq!(
        route("2001:db8::9").unwrap(),
        Route {
            source: Some(pair.a.v6.into()),
            mtu: 1300,
            hop_limit: 44,
            ..direct
        }
    );
}

#[test]
fn every_part_of_a_query_reaches_the_rules() {
    require_privileges!();
    for (family, destination, router) in [
        ("-4", "203.0.113.1", "192.0.2.2"),
        ("-6", "2001:db8:2::1", "2001:db8::2"),
    ] {
        let pair = veth();
        let host = open(&pair.a);
        let plain = RouteQuery::to(ip(destination));
        let own: IpAddr = if family == "-4" {
            pair.a.v4.into()
        } else {
            pair.a.v6.into()
        };
        pair.a
            .ip(format!("route add {destination} via {router} table 10"))
            .unwrap();
        for (selector, query) in [
            ("fwmark 5".to_owned(), RouteQuery { mark: 5, ..plain }),
            ("uidrange 7-7".to_owned(), RouteQuery { uid: 7, ..plain }),
            ("tos 0x10".to_owned(), RouteQuery { tos: 0x12, ..plain }),
            (
                "oif xudp-a0".to_owned(),
                RouteQuery {
                    interface: Some(pair.a.index),
                    ..plain
                },
            ),
            (
                format!("from {own}"),
                RouteQuery {
                    source: Some(own),
                    ..plain
                },
            ),
            ("ipproto udp".to_owned(), plain),
        ] {
            let gateway = || host.route(&query).ok().and_then(|route| route.gateway);
            assert_eq!(gateway(), None, "{family} {selector}");
            pair.a
                .ip(format!("{family} rule add {selector} table 10"))
                .unwrap();
            assert_eq!(gateway(), Some(ip(router)), "{family} {selector}");
            assert!(host.refresh().unwrap().routes);
        }
    }
}

#[test]
fn a_path_mtu_splits_a_class_until_it_expires() {
    require_privileges!();
    let near = veth();
    let far = Pair::builder()
        .mtu(1300)
        .subnet(1)
        .build_between(&near.b, &Namespace::new().unwrap())
        .unwrap();
    near.b.sysctl("net.ipv4.ip_forward", 1).unwrap();
    near.b.sysctl("net.ipv6.conf.all.forwarding", 1).unwrap();
    near.a.sysctl("net.ipv6.route.mtu_expires", 2).unwrap();
    near.a.sysctl("net.ipv4.route.mtu_expires", 2).unwrap();
    batch(
        &near.a,
        "route add default via 192.0.2.2\nroute add default via 2001:db8::2",
    );
    let host = open(&near.a);

    let cases: [(IpAddr, IpAddr, _); 2] = [
        (near.a.v4.into(), far.b.v4.into(), ip("198.51.100.3")),
        (near.a.v6.into(), far.b.v6.into(), ip("2001:db8:1::3")),
    ];
    let state = |peer, other| {
        powerless(|| host.recheck()).unwrap();
        let snapshot = host.snapshot();
        let mtu = |to| host.route(&RouteQuery::to(to)).unwrap().mtu;
        (
            snapshot.class(peer) == snapshot.class(other),
            mtu(peer),
            mtu(other),
        )
    };
    for (own, peer, other) in cases {
        assert_eq!(state(peer, other), (true, 1500, 1500));
        let socket = near.a.run(|| UdpSocket::bind((own, 0))).unwrap();
        wait_until("the path MTU", || {
            socket.send_to(&[0; 1400], (peer, 9)).unwrap();
            state(peer, other) == (false, 1300, 1500)
        });
    }
    for (_, peer, other) in cases {
        wait_until("its expiry", || state(peer, other) == (true, 1500, 1500));
    }
}

#[test]
fn routes_that_vanish_without_an_event_are_forgotten() {
    require_privileges!();
    for cause in [
        "link set xudp-a0 down",
        "address delete 192.0.2.1/24 dev xudp-a0",
    ] {
        let pair = veth();
        batch(&pair.a, "route add 203.0.113.0/25 via 192.0.2.2");
        let host = open(&pair.a);
        let is_split = || {
            host.snapshot().class(ip("203.0.113.1")) != host.snapshot().class(ip("203.0.113.129"))
        };
        assert!(is_split());
        batch(&pair.a, cause);
        assert!(host.refresh().unwrap().routes);
        assert!(!is_split(), "{cause}");
    }
}

#[test]
fn an_expired_route_is_forgotten() {
    require_privileges!();
    let pair = veth();
    batch(
        &pair.a,
        "route add 2001:db8:5::/48 via 2001:db8::2 expires 1",
    );
    let host = open(&pair.a);
    wait_until("its expiry", || {
        host.recheck().unwrap();
        host.snapshot().class(ip("2001:db8:5::1")) == host.snapshot().class(ip("2001:db8:6::1"))
    });
    assert!(host.route(&RouteQuery::to(ip("2001:db8:5::1"))).is_err());
}

#[test]
fn an_ipv6_router_that_fails_or_returns_outdates_answers() {
    require_privileges!();
    let pair = veth();
    batch(
        &pair.a,
        "route add default via 2001:db8::3 metric 1\nroute add default via 2001:db8::2 metric 2",
    );
    let host = open(&pair.a);
    batch(
        &pair.a,
        "neighbour add 2001:db8::3 dev xudp-a0 lladdr 02:00:00:00:00:03",
    );
    host.refresh().unwrap();
    for (state, router) in [
        ("nud failed", "2001:db8::2"),
        ("lladdr 02:00:00:00:00:03 nud permanent", "2001:db8::3"),
    ] {
        batch(
            &pair.a,
            &format!("neighbour replace 2001:db8::3 dev xudp-a0 {state}"),
        );
        assert!(host.refresh().unwrap().routes, "{state}");
        let route = host.route(&RouteQuery::to(ip("2001:db8:5::1"))).unwrap();
        assert_eq!(route.gateway, Some(ip(router)));
    }
}
