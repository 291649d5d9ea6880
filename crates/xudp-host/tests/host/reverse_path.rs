use std::net::{IpAddr, Ipv4Addr};

use xudp_host::{MAX_ACCEPTED_SOURCES, Snapshot};
use xudp_testbed::{End, Pair, require_privileges};

use crate::support::{Random, batch, feed, ip, open, prefix, refreshed, veth};

fn surely_accepts(snapshot: &Snapshot, end: &End, source: IpAddr) -> bool {
    let IpAddr::V4(v4) = source else {
        unreachable!()
    };
    let Some(table) = snapshot.accepted_sources(end.index) else {
        return !snapshot.is_local(source) && !snapshot.broadcast_addresses().contains(&v4);
    };
    let covers = |&&(first, len, _): &&(Ipv4Addr, u8, bool)| {
        (first.to_bits() ^ v4.to_bits()).leading_zeros() >= len.into()
    };
    table
        .iter()
        .filter(covers)
        .max_by_key(|entry| entry.1)
        .is_some_and(|entry| entry.2)
}

fn kernel_accepts(end: &End, source: IpAddr) -> bool {
    end.ip(format!(
        "route get {} from {source} iif {}",
        end.v4, end.interface
    ))
    .is_ok()
}

#[test]
fn no_source_is_accepted_that_the_kernel_refuses() {
    require_privileges!();
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..12 {
        let first = veth();
        let _second = Pair::between(&first.a, &first.b, 1).unwrap();
        let mut random = Random(seed);
        let hops = ["via 192.0.2.2", "via 198.51.100.2"];
        let mut script = format!("route add default {}\n", random.pick(&hops));
        let somewhere = |random: &mut Random| {
            let shared = 24 + random.below(3);
            random.near(ip("203.0.113.0"), shared)
        };
        let with_rules = seed >= 6;
        for _ in 0..12 {
            let to = prefix(somewhere(&mut random), 26 + random.below(4));
            let (table, hop, metric) = (
                random.pick(&["main", "main", "10"]),
                random.pick(&hops),
                random.below(2),
            );
            script += &match random.below(if with_rules { 9 } else { 7 }) {
                0 => format!(
                    "route add {} {to} table {table}\n",
                    random.pick(&["unreachable", "throw"])
                ),
                1 => format!("route add local {to} dev lo\n"),
                2 => format!("route add {to} nexthop {} nexthop {}\n", hops[0], hops[1]),
                3..=6 => format!("route add {to} table {table} metric {metric} {hop}\n"),
                _ => format!(
                    "rule add to {to} {}\n",
                    random.pick(&["table 10", "prohibit", "fwmark 1 prohibit"])
                ),
            };
        }
        // The kernel refuses some of the random lines, such as duplicates.
        feed(&first.a, "ip", &["-force", "-batch", "-"], &script);
        let mode = seed % 3;
        first
            .a
            .sysctl(
                random.pick(&[
                    "net.ipv4.conf.all.rp_filter",
                    "net.ipv4.conf.xudp-a0.rp_filter",
                ]),
                mode,
            )
            .unwrap();

        let snapshot = open(&first.a).snapshot();
        let fixed = ["192.0.2.9", "198.51.100.9", "198.51.100.1"].map(ip);
        for source in (0..30).map(|_| somewhere(&mut random)).chain(fixed) {
            let (ours, kernels) = (
                surely_accepts(&snapshot, &first.a, source),
                kernel_accepts(&first.a, source),
            );
            let exact = !with_rules && mode != 0;
            assert!(
                ours == kernels || kernels && !exact,
                "seed {seed}, source {source}: the kernel says {kernels} after\n{script}"
            );
            accepted += usize::from(ours);
            refused += usize::from(!kernels);
        }
    }
    assert!(
        accepted > 100 && refused > 50,
        "{accepted} accepted, {refused} refused"
    );
}

#[test]
fn there_is_a_table_only_where_the_kernel_checks() {
    require_privileges!();
    let pair = veth();
    let host = open(&pair.a);
    let table = || refreshed(&host).accepted_sources(pair.a.index);
    assert_eq!(table(), None);

    pair.a.sysctl("net.ipv4.conf.all.rp_filter", 2).unwrap();
    assert!(
        table()
            .unwrap()
            .contains(&(Ipv4Addr::new(192, 0, 2, 0), 24, true))
    );
    batch(&pair.a, "route add default via 192.0.2.2");
    assert_eq!(table(), None);
    batch(&pair.a, "route add blackhole 203.0.113.0/24");
    assert!(
        table()
            .unwrap()
            .contains(&(Ipv4Addr::new(203, 0, 113, 0), 24, false))
    );

    // The documentation ranges are too small for this, so it takes the one for benchmarks.
    let destination =
        |n: usize| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + n as u32);
    let script: String = (0..MAX_ACCEPTED_SOURCES)
        .map(|n| format!("route add blackhole {}\n", destination(n)))
        .collect();
    batch(&pair.a, &script);
    assert_eq!(table(), Some(Vec::new()));
}
