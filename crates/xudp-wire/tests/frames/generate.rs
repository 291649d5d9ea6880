//! Random datagrams, and the frames that `etherparse` makes of them.

use std::net::IpAddr;

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use fastrand::Rng;
use xudp_wire::{Endpoint, Flow};

#[derive(Debug)]
pub struct Datagram {
    pub flow: Flow,
    pub ip_id: u16,
    pub payload: Vec<u8>,
}

/// Runs `test` once for each of `count` seeds, and names the seed that fails.
pub fn for_seeds(count: u64, mut test: impl FnMut(&mut Rng)) {
    struct Seed(u64);
    impl Drop for Seed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("failed with seed {}", self.0);
            }
        }
    }
    for seed in (0..count).map(Seed) {
        test(&mut Rng::with_seed(seed.0));
    }
}

/// Random bytes, or at times only zeros or ones, where sums have their edge cases.
pub fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    match rng.u8(..8) {
        0 => vec![0; len],
        1 => vec![0xFF; len],
        _ => (0..len).map(|_| rng.u8(..)).collect(),
    }
}

fn array<const N: usize>(rng: &mut Rng) -> [u8; N] {
    bytes(rng, N).try_into().unwrap()
}

impl Datagram {
    pub fn random(rng: &mut Rng) -> Self {
        let is_ipv6 = rng.bool();
        let mut endpoint = || {
            let ip = if is_ipv6 {
                array::<16>(rng).into()
            } else {
                array::<4>(rng).into()
            };
            Endpoint::new(ip, u16::from_be_bytes(array(rng)))
        };
        let (source, destination) = (endpoint(), endpoint());
        let len = match rng.u8(..) {
            0 => rng.usize(..=65_507),
            1..64 => rng.usize(..1500),
            _ => rng.usize(..80),
        };
        Self {
            flow: Flow {
                source_mac: array(rng),
                destination_mac: array(rng),
                vlan: rng.bool().then(|| rng.u16(..)),
                source,
                destination,
                traffic_class: rng.u8(..),
                hop_limit: rng.u8(..),
                dont_fragment: rng.bool(),
            },
            ip_id: rng.u16(..),
            payload: bytes(rng, len),
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        let Self {
            flow,
            ip_id,
            payload,
        } = self;
        let ports = (flow.source.port(), flow.destination.port());
        let udp_len = (UdpHeader::LEN + payload.len()) as u16;
        let mut frame = [flow.destination_mac, flow.source_mac].concat();
        if let Some(tag) = flow.vlan {
            frame.extend([[0x81, 0x00], tag.to_be_bytes()].concat());
        }
        let udp = match (flow.source.ip(), flow.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip = Ipv4Header::new(
                    udp_len,
                    flow.hop_limit,
                    IpNumber::UDP,
                    from.octets(),
                    to.octets(),
                )
                .unwrap();
                ip.dscp = (flow.traffic_class >> 2).try_into().unwrap();
                ip.ecn = (flow.traffic_class & 3).try_into().unwrap();
                ip.identification = *ip_id;
                ip.dont_fragment = flow.dont_fragment;
                ip.header_checksum = ip.calc_header_checksum();
                frame.extend([0x08, 0x00]);
                frame.extend(ip.to_bytes());
                UdpHeader::with_ipv4_checksum(ports.0, ports.1, &ip, payload)
            }
            _ => {
                let ip = Ipv6Header {
                    traffic_class: flow.traffic_class,
                    payload_length: udp_len,
                    next_header: IpNumber::UDP,
                    hop_limit: flow.hop_limit,
                    source: flow.source.ipv6().octets(),
                    destination: flow.destination.ipv6().octets(),
                    ..Ipv6Header::default()
                };
                frame.extend([0x86, 0xDD]);
                frame.extend(ip.to_bytes());
                UdpHeader::with_ipv6_checksum(ports.0, ports.1, &ip, payload)
            }
        };
        frame.extend(udp.unwrap().to_bytes());
        frame.extend(payload);
        frame
    }
}

/// The folded sum of `parts`, as wire bytes.
pub fn plain_sum(parts: &[&[u8]]) -> [u8; 2] {
    let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&parts.concat());
    (!sum.ones_complement()).to_ne_bytes()
}

/// Corrects the checksum of the 20-byte IPv4 header at the start of `packet`.
pub fn fix_ip_checksum(packet: &mut [u8]) {
    packet[10..12].fill(0);
    let checksum = plain_sum(&[&packet[..20]]).map(|byte| !byte);
    packet[10..12].copy_from_slice(&checksum);
}
