use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

use xudp_host::{Certainty, Host, MAX_ROUTES, RouteKind, RouteQuery};
use xudp_testbed::{Pair, require_privileges, wait_until};

use crate::support::{Random, batch, feed, ip, open, prefix, refreshed, veth};

/// Random addresses, routes, rules and labels on a host with two links.
struct Setup<'a> {
    random: Random,
    links: [&'a Pair; 2],
    /// Addresses around which something was configured.
    landmarks: Vec<IpAddr>,
    script: String,
}

impl Setup<'_> {
    fn landmark(&mut self, v6: bool) -> (IpAddr, u32) {
        let (fixed, bits) = if v6 { (32, 128) } else { (24, 32) };
        let documentation = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => !v6 && ip.is_documentation(),
            IpAddr::V6(ip) => v6 && ip.segments()[..2] == [0x2001, 0xdb8],
        };
        let known: Vec<_> = self
            .landmarks
            .iter()
            .copied()
            .filter(documentation)
            .collect();
        let (base, shared) = (
            self.random.pick(&known),
            fixed + self.random.below(bits - fixed),
        );
        let landmark = self.random.near(base, shared);
        self.landmarks.push(landmark);
        (landmark, fixed + self.random.below(bits - fixed + 1))
    }

    fn hop(&mut self, v6: bool) -> String {
        let link = self.random.pick(&self.links);
        let router: IpAddr = if v6 {
            link.b.v6.into()
        } else {
            link.b.v4.into()
        };
        format!("via {router} dev {}", link.a.interface)
    }

    fn add_something(&mut self, v6: bool) {
        let (landmark, len) = self.landmark(v6);
        let to = prefix(landmark, len);
        let device = &self.random.pick(&self.links).a.interface;
        let table = self.random.pick(&["main", "main", "10", "20"]);
        let (hop, other_hop) = (self.hop(v6), self.hop(v6));
        // A distinct MTU makes each route's answer differ from every other's.
        let mtu = 1280 + self.landmarks.len();
        let line = match self.random.below(14) {
            0..=2 => {
                let flags =
                    self.random
                        .pick(&["", "noprefixroute", "noprefixroute", "preferred_lft 0"]);
                format!("address add {landmark}/{len} dev {device} {flags}")
            }
            3..=5 => format!("route add {to} table {table} mtu {mtu} {hop}"),
            6 => format!("route add {to} table {table} mtu {mtu} dev {device}"),
            7 => {
                let kind = self
                    .random
                    .pick(&["unreachable", "prohibit", "blackhole", "throw"]);
                format!("route add {kind} {to} table {table}")
            }
            8 => format!("route add {to} table {table} nexthop {hop} nexthop {other_hop}"),
            9 if v6 => format!("addrlabel add prefix {to} label {}", self.random.below(3)),
            9 => format!("route add {to} table {table} tos 0x10 mtu {mtu} {hop}"),
            10 => format!("route add local {to} table {table} dev lo"),
            _ => {
                let not = self.random.pick(&["", "", "", "not"]);
                let selector =
                    self.random
                        .pick(&["", "", "fwmark 1", "uidrange 5-9", "ipproto udp"]);
                let action = self.random.pick(&[
                    "table 10",
                    "table 20",
                    "table main suppress_prefixlength 26",
                ]);
                format!("rule add {not} to {to} {selector} {action}")
            }
        };
        self.script += &format!("{line}\n");
    }
}

#[test]
fn the_kernel_routes_all_members_of_a_class_alike() {
    require_privileges!();
    let (mut compared, mut classes) = (0, 0);
    for seed in 0..12 {
        let first = veth();
        let second = Pair::between(&first.a, &first.b, 1).unwrap();
        let landmarks = [
            "192.0.2.1",
            "198.51.100.1",
            "203.0.113.1",
            "0.0.0.0",
            "127.0.0.1",
            "224.0.0.1",
            "255.255.255.255",
            "2001:db8::1",
            "2001:db8:1::1",
            "::",
            "::ffff:0:0",
            "fd00::",
            "fe80::",
            "fec0::",
            "ff02::1",
            "ff3e::1",
        ];
        let mut setup = Setup {
            random: Random(seed),
            links: [&first, &second],
            landmarks: landmarks.map(ip).into(),
            script: String::new(),
        };
        setup.landmarks.push(first.a.link_local().into());
        let host = open(&first.a);
        for v6 in [false, true] {
            if seed % 4 != 0 {
                let hop = setup.hop(v6);
                batch(&first.a, &format!("route add default {hop}"));
            }
            setup.script.clear();
            (0..40).for_each(|_| setup.add_something(v6));
            // The kernel refuses some of the random lines, such as duplicates.
            feed(
                &first.a,
                "ip",
                &[if v6 { "-6" } else { "-4" }, "-force", "-batch", "-"],
                &setup.script,
            );
        }

        // A kernel worker finishes new IPv6 addresses, so a round counts only if nothing moved.
        wait_until("a round without changes", || {
            host.refresh().unwrap();
            host.recheck().unwrap();
            let version = host.snapshot().routing_version();
            let outcome = compare_members(&host, &mut setup);
            // Waits for the kernel's lock, and so for the events of a change in progress.
            host.recheck().unwrap();
            let settled = refreshed(&host).routing_version() == version;
            if settled {
                let round =
                    outcome.unwrap_or_else(|difference| panic!("seed {seed}: {difference}"));
                (compared, classes) = (compared + round.0, classes + round.1);
            }
            settled
        });
    }
    assert!(classes > 1_000, "only {classes} classes were met");
    assert!(
        compared > 20 * classes,
        "only {compared} answers were compared"
    );
}

/// Returns how many answers it compared, and how many classes it met.
fn compare_members(host: &Host, setup: &mut Setup<'_>) -> Result<(usize, usize), String> {
    let snapshot = host.snapshot();
    let end = &setup.links[0].a;
    let mut answers = HashMap::new();
    let mut compared = 0;
    for _ in 0..12_000 {
        let landmark = setup.random.pick(&setup.landmarks);
        let shared = setup
            .random
            .below(if landmark.is_ipv4() { 33 } else { 129 });
        let destination = setup.random.near(landmark, shared);
        let class = snapshot.class(destination);
        if class.certainty != Certainty::Exact {
            continue;
        }
        let mut query = RouteQuery::to(destination);
        let variant = setup.random.below(6);
        match variant {
            0 => (query.mark, query.tos, query.uid) = (1, 0x10, 7),
            1 => query.interface = Some(end.index),
            2 if destination.is_ipv4() => query.source = Some(end.v4.into()),
            2 => query.source = Some(end.v6.into()),
            _ => {}
        }
        let answer = host
            .route(&query)
            .map_err(|error| error.raw_os_error())
            .map(|mut route| {
                route.source = route.source.filter(|_| route.kind != RouteKind::Local);
                route
            });
        let (member, expected) = *answers
            .entry((class.id, variant.min(3)))
            .or_insert((destination, answer));
        if answer != expected || member.is_ipv4() != destination.is_ipv4() {
            return Err(format!(
                "{query:?} gets {answer:?}, but {member} gets {expected:?}"
            ));
        }
        compared += usize::from(member != destination);
    }
    Ok((
        compared,
        answers.keys().filter(|(_, variant)| *variant == 3).count(),
    ))
}

#[test]
fn peers_behind_one_gateway_share_a_class() {
    require_privileges!();
    let pair = veth();
    batch(
        &pair.a,
        "route add default via 192.0.2.2\nroute add default via 2001:db8::2",
    );
    let snapshot = open(&pair.a).snapshot();
    let class = |text| snapshot.class(ip(text));
    assert_eq!(class("198.51.100.1"), class("203.0.113.200"));
    assert_eq!(class("2001:db8:7::1"), class("2001:db8:ffff::2"));
    assert_eq!(class("192.0.2.7"), class("192.0.2.200"));
    assert_ne!(class("192.0.2.7"), class("198.51.100.1"));
    assert_eq!(class("198.51.100.1").certainty, Certainty::Exact);
}

#[test]
fn multipath_and_port_rules_are_doubted_only_where_they_reach() {
    require_privileges!();
    let pair = veth();
    let host = open(&pair.a);
    pair.a.sysctl("net.ipv4.nexthop_compat_mode", 0).unwrap();
    batch(
        &pair.a,
        "route add default nexthop via 192.0.2.2 nexthop via 192.0.2.3
         route add 198.51.100.0/24 via 192.0.2.2
         rule add to 198.51.100.128/25 dport 53 table 10
         rule add ipproto tcp dport 80 table 10
         nexthop add id 1 via 2001:db8::2 dev xudp-a0
         nexthop add id 2 via 2001:db8::3 dev xudp-a0
         nexthop add id 3 group 1/2
         route add 2001:db8:1::/48 nhid 3
         route add 2001:db8:2::/48 nhid 1",
    );
    let certainty = |text| refreshed(&host).class(ip(text)).certainty;
    assert_eq!(certainty("203.0.113.1"), Certainty::Multipath);
    assert_eq!(certainty("192.0.2.9"), Certainty::Exact);
    assert_eq!(certainty("198.51.100.127"), Certainty::Exact);
    assert_eq!(certainty("198.51.100.128"), Certainty::Policy);
    assert_eq!(certainty("2001:db8:1::1"), Certainty::Multipath);
    assert_eq!(certainty("2001:db8:2::1"), Certainty::Exact);

    batch(&pair.a, "nexthop delete id 2");
    assert_eq!(certainty("2001:db8:1::1"), Certainty::Exact);
    batch(&pair.a, "nexthop replace id 1 via 2001:db8::4 dev xudp-a0");
    assert!(host.refresh().unwrap().routes);
}

#[test]
fn too_many_routes_are_reported_until_they_go() {
    require_privileges!();
    let pair = veth();
    let host = open(&pair.a);
    let destination = |n: usize| Ipv6Addr::from_bits(0x2001_0db8_0005 << 80 | n as u128);
    let mut script = String::from("nexthop add id 1 blackhole\n");
    script.extend((0..MAX_ROUTES).map(|n| format!("route add {} nhid 1\n", destination(n))));
    assert!(feed(&pair.a, "ip", &["-6", "-batch", "-"], &script));

    let snapshot = refreshed(&host);
    assert_eq!(
        snapshot.class(ip("192.0.2.9")).certainty,
        Certainty::TooManyRoutes
    );
    assert_eq!(snapshot.broadcast_addresses().len(), 2);

    batch(&pair.a, "nexthop delete id 1");
    host.refresh().unwrap();
    wait_until("the routes to be counted again", || {
        host.recheck().unwrap();
        host.snapshot().class(ip("192.0.2.9")).certainty == Certainty::Exact
    });
}
