//! The conversions between endpoints and the standard library's addresses.

use std::collections::HashSet;
use std::net::SocketAddr;

use xudp_wire::{Endpoint, Endpoints};

fn endpoint(text: &str) -> Endpoint {
    text.parse::<SocketAddr>().unwrap().into()
}

#[test]
fn a_mapped_address_is_ipv4() {
    let (plain, mapped) = (endpoint("192.0.2.1:53"), endpoint("[::ffff:192.0.2.1]:53"));
    assert_eq!(HashSet::from([plain, mapped]).len(), 1);
    assert!(mapped.is_ipv4());
    assert_eq!(mapped.to_string(), "192.0.2.1:53");
    assert_eq!(plain.ipv6().to_string(), "::ffff:192.0.2.1");
}

#[test]
fn every_part_tells_endpoints_apart() {
    let texts = [
        "192.0.2.1:53",
        "192.0.2.1:54",
        "192.0.2.2:53",
        "0.0.0.0:53",
        "[::]:53",
        "[::c000:201]:53",
        "[2001:db8::ffff:c000:201]:53",
        "[::1:ffff:c000:201]:53",
    ];
    for a in texts {
        assert_eq!(endpoint(a).to_string(), a);
        assert_eq!(endpoint(a).is_ipv4(), !a.starts_with('['));
        for b in texts {
            assert_eq!(endpoint(a) == endpoint(b), a == b, "{a} and {b}");
        }
    }
}

#[test]
fn a_reply_swaps_the_ends() {
    let (source, destination) = (endpoint("192.0.2.1:1"), endpoint("192.0.2.2:2"));
    let reply = Endpoints {
        source,
        destination,
    }
    .reverse();
    assert_eq!((reply.source, reply.destination), (destination, source));
}
