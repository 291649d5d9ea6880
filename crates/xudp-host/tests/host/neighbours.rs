use std::net::{IpAddr, UdpSocket};

use xudp_testbed::{Pair, require_privileges, wait_until};

use crate::support::{batch, ip, open, refreshed, veth};

#[test]
fn each_time_an_entry_turns_stale_one_caller_probes() {
    require_privileges!();
    let pair = veth();
    let host = open(&pair.a);
    for peer in [ip("192.0.2.9"), ip("2001:db8::9")] {
        let set = |rest: &str| {
            batch(
                &pair.a,
                &format!("neighbour replace {peer} dev xudp-a0 {rest}"),
            )
        };
        set("lladdr 02:00:00:00:00:09 nud permanent");
        let early = refreshed(&host);
        let entry = early.neighbour(pair.a.index, peer).unwrap();
        assert_eq!(entry.mac(), [2, 0, 0, 0, 0, 9]);
        assert!(!entry.claim_probe());
        assert!(early.neighbour(pair.a.index + 1, peer).is_none());

        for _ in 0..2 {
            let version = host.snapshot().version();
            set("lladdr 02:00:00:00:00:09 nud noarp");
            set("lladdr 02:00:00:00:00:09 nud stale");
            assert!(host.refresh().unwrap().neighbours);
            assert!(host.snapshot().version() > version);
            assert!(entry.claim_probe(), "snapshots share the claim");
            assert!(
                !host
                    .snapshot()
                    .neighbour(pair.a.index, peer)
                    .unwrap()
                    .claim_probe()
            );
        }

        set("lladdr 02:00:00:00:00:0a nud permanent");
        assert_eq!(
            refreshed(&host)
                .neighbour(pair.a.index, peer)
                .unwrap()
                .mac()[5],
            10
        );
        assert_eq!(entry.mac()[5], 9);
        set("nud failed");
        assert!(refreshed(&host).neighbour(pair.a.index, peer).is_none());
    }
}

#[test]
fn probing_on_each_claim_finds_a_changed_mac() {
    require_privileges!();
    let pair = Pair::builder()
        .veth()
        .static_neighbours(false)
        .build()
        .unwrap();
    for (key, value) in [
        ("base_reachable_time_ms", 100),
        ("retrans_time_ms", 50),
        ("delay_first_probe_time", 0),
    ] {
        pair.a
            .sysctl(&format!("net.ipv4.neigh.xudp-a0.{key}"), value)
            .unwrap();
    }
    let host = open(&pair.a);
    let peer = IpAddr::from(pair.b.v4);
    let socket = pair.a.run(|| UdpSocket::bind((pair.a.v4, 0))).unwrap();
    // Keeps the peer from answering, which would tell its address without any probe.
    let _sink = pair.b.run(|| UdpSocket::bind((peer, 9))).unwrap();
    let next_hop = || {
        let snapshot = refreshed(&host);
        let entry = snapshot.neighbour(pair.a.index, peer);
        if entry.is_none_or(|entry| entry.claim_probe()) {
            socket.send_to(b"probe", (peer, 9)).unwrap();
        }
        entry.map(|entry| entry.mac())
    };
    wait_until("the first address", || next_hop() == Some(pair.b.mac));
    batch(&pair.b, "link set xudp-b0 address 02:00:00:00:00:77");
    wait_until("the new address", || {
        next_hop() == Some([2, 0, 0, 0, 0, 0x77])
    });
}
