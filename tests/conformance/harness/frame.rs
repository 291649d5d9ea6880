//! Frames to inject, right or wrong. They share no code with `xudp-wire`, which they put to the test.

use std::net::{IpAddr, SocketAddr};

use super::{Family, Packet, V4, V6};

const UDP: u8 = 17;
const FRAGMENT_HEADER: u8 = 44;

/// The folded one's complement sum of `parts`, of which only the last may have an odd length.
pub fn internet_sum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    words.fold(0, |sum: u16, word| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

pub(super) fn pseudo_header(from: IpAddr, to: IpAddr, protocol: u8, len: usize) -> Vec<u8> {
    let rest = [[0, protocol], (len as u16).to_be_bytes()].concat();
    [octets(from), octets(to), rest].concat()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

/// What stands in the UDP checksum field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Valid,
    Zero,
    /// The pseudo-header's sum, which a kernel leaves for the NIC to finish.
    Partial,
    Wrong,
}

/// An ICMP message about a datagram.
#[derive(Clone, Copy, Debug)]
pub enum Icmp {
    PortUnreachable,
    HostUnreachable,
    TooBig(u16),
    /// IPv4 only.
    Redirect([u8; 4]),
}

/// One UDP datagram in an Ethernet frame.
#[derive(Clone, Debug)]
pub struct Frame {
    pub to_mac: [u8; 6],
    pub from_mac: [u8; 6],
    /// Each VLAN tag's protocol, and its priority and id.
    pub tags: Vec<(u16, u16)>,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// IPv4 options.
    pub options: Vec<u8>,
    /// IPv6 extension headers: each one's type, and what follows its length.
    pub extensions: Vec<(u8, Vec<u8>)>,
    /// In place of the true length of what follows the IP header.
    pub ip_payload_len: Option<u16>,
    /// In place of the true length.
    pub udp_len: Option<u16>,
    pub checksum: Checksum,
    pub payload: Vec<u8>,
    /// Bytes after the datagram, within the IP packet.
    pub surplus: Vec<u8>,
    /// Bytes after the IP packet.
    pub padding: Vec<u8>,
}

impl Frame {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ROUTING: u8 = 43;
    pub const DESTINATION_OPTIONS: u8 = 60;
    /// The body of an IPv6 options header that says nothing.
    pub const NO_OPTIONS: [u8; 6] = [1, 4, 0, 0, 0, 0];

    pub fn new(from: ([u8; 6], SocketAddr), to: ([u8; 6], SocketAddr), payload: Vec<u8>) -> Self {
        Self {
            to_mac: to.0,
            from_mac: from.0,
            tags: Vec::new(),
            from: from.1,
            to: to.1,
            traffic_class: 0,
            hop_limit: 64,
            options: Vec::new(),
            extensions: Vec::new(),
            ip_payload_len: None,
            udp_len: None,
            checksum: Checksum::Valid,
            payload,
            surplus: Vec::new(),
            padding: Vec::new(),
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut frame = self.clone();
        change(&mut frame);
        frame
    }

    pub fn sent_by(&self, ip: IpAddr) -> Self {
        self.with(|frame| frame.from.set_ip(ip))
    }

    pub fn sent_by_port(&self, port: u16) -> Self {
        self.with(|frame| frame.from.set_port(port))
    }

    pub fn to_port(&self, port: u16) -> Self {
        self.with(|frame| frame.to.set_port(port))
    }

    /// To another address, with the Ethernet address to match if that is a group or a broadcast.
    pub fn to(&self, ip: IpAddr) -> Self {
        self.with(|frame| {
            frame.to.set_ip(ip);
            frame.to_mac = match octets(ip)[..] {
                [_, b, c, d] if ip.is_multicast() => [1, 0, 0x5e, b & 0x7f, c, d],
                [.., a, b, c, d] if ip.is_multicast() => [0x33, 0x33, a, b, c, d],
                [_, _, _, 255] => [255; 6],
                _ => frame.to_mac,
            };
        })
    }

    /// With a header that means nothing, but that only the kernel reads. So it takes the twin.
    pub fn unusual(&self) -> Self {
        self.with(|frame| match self.family() {
            V4 => frame.options = vec![1; 4],
            V6 => frame.extensions = vec![(Self::DESTINATION_OPTIONS, Self::NO_OPTIONS.into())],
        })
    }

    /// With the first two bytes of the payload set so that the checksum comes out as zero.
    pub fn summing_to_zero(&self) -> Self {
        let mut frame = self.with(|frame| frame.payload[..2].fill(0));
        let datagram = frame.datagram();
        frame.payload[..2].copy_from_slice(&datagram[6..8]);
        assert_eq!(frame.datagram()[6..8], [0xff; 2]);
        frame
    }

    pub fn family(&self) -> Family {
        if self.to.is_ipv4() { V4 } else { V6 }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let body = [self.datagram(), self.surplus.clone()].concat();
        [self.packet(UDP, &body, None), self.padding.clone()].concat()
    }

    /// The frames of fragments with `size` bytes each, a multiple of 8.
    pub fn fragments(&self, size: usize) -> Vec<Vec<u8>> {
        let datagram = self.datagram();
        let pieces = (0..).step_by(size).zip(datagram.chunks(size));
        pieces
            .map(|(offset, piece)| {
                let more = offset + size < datagram.len();
                self.packet(UDP, piece, Some((offset as u16, more)))
            })
            .collect()
    }

    /// A frame with these addresses that holds an ICMP message about `cause`.
    pub fn icmp(&self, icmp: Icmp, cause: &Packet) -> Vec<u8> {
        let family = self.family();
        let ([kind, code], detail) = match icmp {
            Icmp::PortUnreachable => (family.pick([3, 3], [1, 4]), [0; 4]),
            Icmp::HostUnreachable => (family.pick([3, 1], [1, 3]), [0; 4]),
            Icmp::TooBig(mtu) => (family.pick([3, 4], [2, 0]), u32::from(mtu).to_be_bytes()),
            Icmp::Redirect(gateway) => ([5, 1], gateway),
        };
        let quote = &cause.first_packet[..cause.first_packet.len().min(128)];
        let mut body = [&[kind, code, 0, 0], &detail, quote].concat();
        let pseudo_header = pseudo_header(self.from.ip(), self.to.ip(), 58, body.len());
        let sum = internet_sum(&[family.pick(&[], &pseudo_header[..]), &body]);
        body[2..4].copy_from_slice(&(!sum).to_be_bytes());
        self.packet(family.pick(1, 58), &body, None)
    }

    fn datagram(&self) -> Vec<u8> {
        let len = 8 + self.payload.len();
        let header = [
            self.from.port(),
            self.to.port(),
            self.udp_len.unwrap_or(len as u16),
            0,
        ];
        let mut datagram = [header.map(u16::to_be_bytes).as_flattened(), &self.payload].concat();
        let pseudo_header = pseudo_header(self.from.ip(), self.to.ip(), UDP, len);
        let partial = internet_sum(&[&pseudo_header]);
        let valid = match !internet_sum(&[&pseudo_header, &datagram]) {
            0 => 0xffff,
            sum => sum,
        };
        let checksum = match self.checksum {
            Checksum::Valid => valid,
            Checksum::Zero => 0,
            Checksum::Partial => partial,
            Checksum::Wrong => (1..).find(|sum| ![valid, partial].contains(sum)).unwrap(),
        };
        datagram[6..8].copy_from_slice(&checksum.to_be_bytes());
        datagram
    }

    /// Puts Ethernet and IP around `body`. A fragment has an offset, and maybe more behind it.
    fn packet(&self, protocol: u8, body: &[u8], fragment: Option<(u16, bool)>) -> Vec<u8> {
        let mut frame = [self.to_mac, self.from_mac].concat();
        for (protocol, control) in &self.tags {
            frame.extend([protocol.to_be_bytes(), control.to_be_bytes()].concat());
        }
        frame.extend(self.family().pick([0x08, 0x00], [0x86, 0xdd]));
        frame.extend(match self.family() {
            V4 => self.ipv4_header(protocol, body.len(), fragment),
            V6 => self.ipv6_headers(protocol, body.len(), fragment),
        });
        frame.extend(body);
        frame
    }

    /// Fragments of different payloads get different ids.
    fn id(&self) -> [u8; 2] {
        internet_sum(&[&self.payload]).to_be_bytes()
    }

    fn ipv4_header(&self, protocol: u8, len: usize, fragment: Option<(u16, bool)>) -> Vec<u8> {
        let header_len = 20 + self.options.len() as u16;
        let total_len = header_len.wrapping_add(self.ip_payload_len.unwrap_or(len as u16));
        let place = fragment.map_or(0, |(offset, more)| (offset / 8) | u16::from(more) << 13);
        let words = [
            [0x40 | (header_len / 4) as u8, self.traffic_class],
            total_len.to_be_bytes(),
            self.id(),
            place.to_be_bytes(),
            [self.hop_limit, protocol],
            [0, 0],
        ];
        let (from, to) = (octets(self.from.ip()), octets(self.to.ip()));
        let mut header = [words.as_flattened(), &from, &to, &self.options].concat();
        let checksum = !internet_sum(&[&header]);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        header
    }

    fn ipv6_headers(&self, protocol: u8, len: usize, fragment: Option<(u16, bool)>) -> Vec<u8> {
        let mut extensions = self.extensions.clone();
        extensions.extend(fragment.map(|(offset, more)| {
            let place = (offset | u16::from(more)).to_be_bytes();
            (FRAGMENT_HEADER, [place, [0, 0], self.id()].concat())
        }));
        let (mut next, mut chain) = (protocol, Vec::new());
        for (kind, body) in extensions.iter().rev() {
            chain = [&[next, (body.len() / 8) as u8], &body[..], &chain].concat();
            next = *kind;
        }
        let start = 6 << 28 | u32::from(self.traffic_class) << 20;
        let len = self.ip_payload_len.unwrap_or((chain.len() + len) as u16);
        [
            &start.to_be_bytes()[..],
            &len.to_be_bytes(),
            &[next, self.hop_limit],
            &octets(self.from.ip()),
            &octets(self.to.ip()),
            &chain,
        ]
        .concat()
    }
}
