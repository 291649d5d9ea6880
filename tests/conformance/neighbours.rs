//! Neighbours that are unknown, stale, changed or dead.

use std::net::SocketAddr;
use std::time::Duration;

use crate::harness::*;

fn compare_with_arp(scenario: impl Fn(&Run) + Sync) {
    compare_on(Pair::builder().static_neighbours(false), scenario);
}

fn tune(run: &Run, family: Family, name: &str, value: u32) {
    let (family, interface) = (family.pick("ipv4", "ipv6"), &run.a.interface);
    let key = format!("net.{family}.neigh.{interface}.{name}");
    run.a.sysctl(&key, value).unwrap();
}

#[test]
fn the_first_datagram_to_an_unresolved_neighbour_arrives() {
    compare_with_arp(|run| {
        for family in [V4, V6] {
            let (socket, to) = (run.socket(family), run.theirs(family));
            assert_eq!(socket.sends(to, SentNeighbourUnknown).to_mac, run.b.mac);
            socket.comes_to_send(40, to, SentFast, |_| true);

            run.ip(format!("neighbour del {} dev IF", to.ip()));
            socket.comes_to_send(40, to, SentNeighbourUnknown, |_| true);
            socket.comes_to_send(40, to, SentFast, |_| true);
        }
    });
}

#[test]
fn a_peer_can_resolve_us_and_an_unresolved_gateway_is_resolved() {
    compare_with_arp(|run| {
        run.add_default_routes();
        for family in [V4, V6] {
            let (socket, peer) = (run.socket(family), run.peer(family));
            socket.sends(family.far(1), SentNeighbourUnknown);
            socket.comes_to_send(40, family.far(2), SentFast, |_| true);

            run.b
                .ip(format!("neighbour flush dev {}", run.b.interface))
                .unwrap();
            socket.carries(&[(ReceivedFast, 1)], || {
                peer.send_to(b"found you", run.ours(family)).unwrap();
                run.note(socket.next());
            });
        }
    });
}

#[test]
fn a_dead_neighbour_delays_no_other() {
    compare(|run| {
        for family in [V4, V6] {
            // It stays unresolved for longer than a send is given.
            tune(run, family, "retrans_time_ms", 600_000);
            let socket = run.socket(family);
            socket.set_write_timeout(Some(PATIENCE)).unwrap();
            let dead = SocketAddr::new(family.on_link(66), PEER_PORT);
            for _ in 0..20 {
                socket.carries(&[(SentNeighbourUnknown, 1)], || {
                    run.note(socket.send_to(b"anybody?", dead)).unwrap();
                });
                socket.exchanges(family, ReceivedFast, SentFast);
            }
        }
    });
}

#[test]
fn a_neighbour_that_failed_is_tried_again() {
    compare(|run| {
        for family in [V4, V6] {
            tune(run, family, "retrans_time_ms", 20);
            let (socket, late) = (run.socket(family), family.on_link(66));
            let to = SocketAddr::new(late, PEER_PORT);
            socket.send_to(b"too early", to).unwrap();
            wait_until("the neighbour to fail", || {
                run.ip(format!("neighbour show {late}")).contains("FAILED")
            });
            tune(run, family, "retrans_time_ms", 200);
            tune(run, family, "mcast_solicit", 1000);
            let rest = family.pick("24", "64 nodad");
            run.b
                .ip(format!("address add {late}/{rest} dev {}", run.b.interface))
                .unwrap();
            socket.sends(to, SentNeighbourUnknown);
            socket.comes_to_send(40, to, SentFast, |packet| packet.to_mac == run.b.mac);
        }
    });
}

#[test]
fn a_changed_entry_is_followed() {
    compare(|run| {
        run.add_default_routes();
        for family in [V4, V6] {
            let socket = run.socket(family);
            for tail in [1, 2] {
                let mac = run.add_neighbour(run.theirs(family).ip(), tail);
                for to in [run.theirs(family), family.far(1)] {
                    socket.comes_to_send(40, to, SentFast, |packet| packet.to_mac == mac);
                }
            }
        }
    });
}

#[test]
fn a_stale_neighbour_is_checked_by_one_datagram_each_time() {
    compare_with_arp(|run| {
        for family in [V4, V6] {
            let (socket, to) = (run.socket(family), run.theirs(family));
            // The entry stays in the state that one datagram puts it in.
            tune(run, family, "delay_first_probe_time", 600);
            socket.comes_to_send(40, to, SentFast, |_| true);
            for _ in 0..2 {
                let (ip, mac) = (to.ip(), run.b.mac_text());
                run.ip(format!(
                    "neighbour replace {ip} lladdr {mac} dev IF nud stale"
                ));
                socket.comes_to_send(40, to, SentNeighbourCheck, |_| true);
                assert!(run.ip(format!("neighbour show {ip}")).contains("DELAY"));
                for _ in 0..5 {
                    socket.sends(to, SentFast);
                }
            }
        }
    });
}

#[test]
fn sending_alone_finds_a_neighbours_new_address() {
    compare_with_arp(|run| {
        for family in [V4, V6] {
            tune(run, family, "delay_first_probe_time", 0);
            tune(run, family, "retrans_time_ms", 50);
            tune(run, family, "mcast_solicit", 1000);
            let (socket, to) = (run.socket(family), run.theirs(family));
            run.ip(format!(
                "neighbour replace {} lladdr 02:00:00:00:de:ad dev IF nud stale",
                to.ip()
            ));
            // The kernel may hold back or lose what is sent while it has no address.
            wait_until("the new address to be found", || {
                socket.send_to(b"probe", to).unwrap();
                let captured = std::iter::from_fn(|| run.capture_within(Duration::from_millis(5)));
                captured
                    .last()
                    .is_some_and(|packet| packet.to_mac == run.b.mac)
            });
            socket.send_to(&[0; 2000], to).unwrap();
            while run.capture().sizes.len() == 1 {}
            socket.comes_to_send(40, to, SentFast, |packet| packet.to_mac == run.b.mac);
        }
    });
}
