//! Datagrams as the other host sees them on the wire.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::frame::pseudo_header;
use super::{Bytes, Checksum, internet_sum};

/// A captured datagram. It prints, and so enters a transcript, without the last four fields.
#[derive(Clone)]
pub struct Packet {
    pub to_mac: [u8; 6],
    pub from_mac: [u8; 6],
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub dont_fragment: bool,
    /// The length of each IP packet: more than one if it was fragmented.
    pub sizes: Vec<usize>,
    pub payload: Bytes,
    pub checksum: Checksum,
    /// IPv4's id or IPv6's flow label.
    pub label: u32,
    pub padding: Vec<u8>,
    pub first_packet: Vec<u8>,
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:02x?} > {:02x?}, {} > {}, class {:#x}, hops {}, DF {}, packets of {:?}, {:?}",
            self.from_mac,
            self.to_mac,
            self.from,
            self.to,
            self.traffic_class,
            self.hop_limit,
            self.dont_fragment,
            self.sizes,
            self.payload
        )
    }
}

/// A frame with a UDP datagram or a fragment of one.
pub(super) struct Piece {
    frame: Vec<u8>,
    header_len: usize,
    len: usize,
    offset: usize,
    more: bool,
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().unwrap()
}

impl Piece {
    /// `None` for other traffic, such as ARP and multicast reports.
    pub fn of(frame: &[u8]) -> Option<Self> {
        let ip = &frame[14..];
        let (header_len, len, offset, more) = match word(frame, 12) {
            0x0800 if ip[9] == 17 => {
                let header_len = usize::from(ip[0] & 15) * 4;
                let sum = internet_sum(&[&ip[..header_len]]);
                assert_eq!(sum, 0xffff, "a wrong IPv4 checksum was sent");
                let place = word(ip, 6);
                (header_len, word(ip, 2), place << 3, place & 1 << 13 != 0)
            }
            0x86dd if ip[6] == 17 => (40, 40 + word(ip, 4), 0, false),
            0x86dd if ip[6] == 44 && ip[40] == 17 => {
                (48, 40 + word(ip, 4), word(ip, 42) & !7, ip[43] & 1 != 0)
            }
            _ => return None,
        };
        Some(Self {
            frame: frame.to_vec(),
            header_len,
            len: len.into(),
            offset: offset.into(),
            more,
        })
    }

    fn body(&self) -> &[u8] {
        &self.frame[14..][self.header_len..self.len]
    }
}

impl Packet {
    /// The datagram, if `pieces` are all of it.
    pub(super) fn assemble(pieces: &mut [Piece]) -> Option<Self> {
        pieces.sort_by_key(|piece| piece.offset);
        let (first, last) = (pieces.first()?, pieces.last()?);
        let udp: Vec<u8> = pieces.iter().flat_map(Piece::body).copied().collect();
        if last.more || udp.len() != last.offset + last.body().len() {
            return None;
        }
        assert_eq!(usize::from(word(&udp, 4)), udp.len(), "the UDP length");

        let ip = &first.frame[14..];
        let v4 = ip[0] >> 4 == 4;
        let (from, to): (IpAddr, IpAddr) = match v4 {
            true => (array::<4>(ip, 12).into(), array::<4>(ip, 16).into()),
            false => (array::<16>(ip, 8).into(), array::<16>(ip, 24).into()),
        };
        let pseudo_header = pseudo_header(from, to, 17, udp.len());
        let start = u32::from_be_bytes(array(ip, 0));
        Some(Self {
            to_mac: array(&first.frame, 0),
            from_mac: array(&first.frame, 6),
            from: (from, word(&udp, 0)).into(),
            to: (to, word(&udp, 2)).into(),
            traffic_class: (start >> if v4 { 16 } else { 20 }) as u8,
            hop_limit: ip[if v4 { 8 } else { 7 }],
            dont_fragment: v4 && ip[6] & 0x40 != 0,
            sizes: pieces.iter().map(|piece| piece.len).collect(),
            payload: Bytes(udp[8..].to_vec()),
            checksum: match word(&udp, 6) {
                0 => Checksum::Zero,
                _ if internet_sum(&[&pseudo_header, &udp]) == 0xffff => Checksum::Valid,
                sum if sum == internet_sum(&[&pseudo_header]) => Checksum::Partial,
                _ => Checksum::Wrong,
            },
            label: if v4 {
                word(ip, 4).into()
            } else {
                start & 0xf_ffff
            },
            padding: ip[first.len..].to_vec(),
            first_packet: ip[..first.len].to_vec(),
        })
    }
}
