//! Captured traffic, readdressed to the test hosts, fares as it does with the kernel.
//!
//! `XUDP_CAPTURES` names a folder of `.pcap` files with Ethernet frames.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};

use crate::harness::*;
use crate::random_frames::{judge, listener};

const ETHERNET: usize = 14;

struct Capture {
    name: String,
    frames: Vec<Vec<u8>>,
}

impl Capture {
    fn read(name: &str, file: impl Read) -> Self {
        let mut reader = PcapReader::new(file).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(reader.header().datalink, DataLink::ETHERNET, "{name}");
        let mut frames = Vec::new();
        while let Some(packet) = reader.next_raw_packet() {
            frames.push(
                packet
                    .unwrap_or_else(|error| panic!("{name}: {error}"))
                    .data
                    .to_vec(),
            );
        }
        let name = name.to_owned();
        Self { name, frames }
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

/// Writes `new` at `at`, and returns what a checksum over those bytes must add to stay as right or
/// wrong as it was (RFC 1624).
fn replace(packet: &mut [u8], at: usize, new: &[u8]) -> Option<[u8; 2]> {
    let place = packet.get_mut(at..at + new.len())?;
    let change = internet_sum(&[place, &(!internet_sum(&[new])).to_be_bytes()]);
    place.copy_from_slice(new);
    Some(change.to_be_bytes())
}

fn adjust(packet: &mut [u8], at: usize, change: &[u8]) {
    let sum = internet_sum(&[&packet[at..at + 2], change]);
    packet[at..at + 2].copy_from_slice(&sum.to_be_bytes());
}

/// Where the UDP header lies, and whether the whole datagram follows it.
fn find_udp(ip: &[u8], family: Family) -> Option<(usize, bool)> {
    if family == V4 {
        let place = word(ip, 6)?;
        let first = *ip.get(9)? == 17 && place & 0x1fff == 0;
        return first.then_some((usize::from(ip[0] & 15) * 4, place & 0x2000 == 0));
    }
    let (mut next, mut at, mut whole) = (*ip.get(6)?, 40, true);
    while next != 17 {
        match next {
            0 | 43 | 60 => {}
            44 if word(ip, at + 2)? & !7 == 0 => whole = false,
            _ => return None,
        }
        (next, at) = (*ip.get(at)?, at + 8 + 8 * usize::from(*ip.get(at + 1)?));
    }
    Some((at, whole))
}

/// Addresses an IP packet from the far host to the socket, and returns the Ethernet address for it.
/// With `finish`, a whole datagram gets the checksum that the sender's NIC would have filled in.
fn readdress_ip(run: &Run, ip: &mut [u8], family: Family, finish: bool) -> Option<[u8; 6]> {
    let (at, len) = family.pick((12, 4), (8, 16));
    let mut model = run.frame_with(family, Vec::new());
    model = match (family, ip.get(at + len..at + 2 * len)?) {
        (V4, [255, 255, 255, 255]) => model.to(BROADCAST),
        (V4, [224..240, ..]) | (V6, [255, ..]) => model.to(family.group(1)),
        _ => model,
    };
    let addresses = [octets(model.from), octets(model.to)].concat();
    let change = replace(ip, at, &addresses)?;
    if family == V4 {
        adjust(ip, 10, &change);
    }
    if let Some((udp, whole)) = find_udp(ip, family).filter(|(udp, _)| udp + 8 <= ip.len()) {
        let port_change = replace(ip, udp + 2, &PORT.to_be_bytes())?;
        let udp_len = word(ip, udp + 4)?;
        let datagram = udp..udp + usize::from(udp_len);
        if finish && whole && udp_len >= 8 && datagram.end <= ip.len() {
            ip[udp + 6..udp + 8].fill(0);
            let sum = internet_sum(&[&addresses, &[0, 17], &udp_len.to_be_bytes(), &ip[datagram]]);
            let checksum = if sum == 0xffff { sum } else { !sum };
            ip[udp + 6..udp + 8].copy_from_slice(&checksum.to_be_bytes());
        } else if word(ip, udp + 6)? != 0 {
            adjust(ip, udp + 6, &[change, port_change].concat());
        }
    }
    Some(model.to_mac)
}

/// The frame for the test hosts. `plain` also removes its VLAN tags and finishes its checksum.
fn readdress(run: &Run, frame: &[u8], plain: bool) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame.resize(frame.len().max(60), 0);
    let mut start = ETHERNET;
    while matches!(word(&frame, start - 2), Some(0x8100 | 0x88a8)) && start + 4 <= frame.len() {
        start += 4;
    }
    let to_mac = match word(&frame, start - 2) {
        Some(0x0800) => readdress_ip(run, &mut frame[start..], V4, plain),
        Some(0x86dd) => readdress_ip(run, &mut frame[start..], V6, plain),
        _ => None,
    };
    frame[..12].copy_from_slice(&[to_mac.unwrap_or(run.a.mac), run.b.mac].concat());
    if plain {
        frame.drain(ETHERNET - 2..start - 2);
    }
    frame
}

/// Replays each capture as it is and made plain, and requires `at_least` datagrams to arrive.
fn replay(captures: &[Capture], at_least: usize) {
    let frames = captures.iter().flat_map(|capture| &capture.frames);
    let mtu = frames.map(Vec::len).fold(1500, usize::max).min(65_535);
    compare_on(Pair::builder().mtu(mtu as u32), |run| {
        let socket = listener(run);
        let mut delivered = 0;
        for (capture, plain) in captures.iter().flat_map(|one| [(one, false), (one, true)]) {
            for (number, frame) in (1..).zip(&capture.frames) {
                let frame = readdress(run, frame, plain);
                // Longer ones may not fit a frame of the fast path.
                let arrived = match frame.len() {
                    ..3300 => judge(run, &socket, &frame),
                    _ => socket.sift(&[frame]),
                };
                delivered += run.note((&capture.name, plain, number, arrived)).3.len();
            }
        }
        println!("{delivered} datagrams arrived");
        assert!(delivered >= at_least);
    });
}

/// A capture from some other network, with ten datagrams that arrive as they are, and two more
/// that do once they are made plain.
fn generate() -> Capture {
    let mut frames = Vec::new();
    for family in [V4, V6] {
        let ends = [1, 2].map(|host| ([2, 0, 0, 0, 0xee, host], family.far(host)));
        let frame = Frame::new(ends[0], ends[1], b"captured somewhere else".repeat(3));
        frames.extend([
            frame.bytes(),
            frame.unusual().bytes(),
            frame.to(family.group(9)).bytes(),
            frame.with(|frame| frame.padding = vec![0xee; 4]).bytes(),
        ]);
        frames.extend(frame.fragments(48));
        frames.push(match family {
            V4 => frame.with(|frame| frame.tags = vec![(0x8100, 7)]).bytes(),
            V6 => frame
                .with(|frame| frame.checksum = Checksum::Partial)
                .bytes(),
        });
    }
    let mut writer = PcapWriter::new(Vec::new()).unwrap();
    for frame in &frames {
        let packet = PcapPacket::new(
            Duration::ZERO,
            frame.len() as u32,
            Cow::Borrowed(&frame[..]),
        );
        writer.write_packet(&packet.unwrap()).unwrap();
    }
    Capture::read("generated", &writer.into_inner()[..])
}

#[test]
fn captures_fare_as_with_the_kernel() {
    replay(&[generate()], 10 + 12);

    let Some(folder) = std::env::var_os("XUDP_CAPTURES") else {
        return;
    };
    let entries =
        fs::read_dir(&folder).unwrap_or_else(|error| panic!("XUDP_CAPTURES={folder:?}: {error}"));
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "pcap")
    });
    paths.sort();
    assert!(
        !paths.is_empty(),
        "XUDP_CAPTURES={folder:?} has no .pcap file"
    );
    let read = |path: &std::path::PathBuf| {
        Capture::read(&path.to_string_lossy(), File::open(path).unwrap())
    };
    replay(&paths.iter().map(read).collect::<Vec<_>>(), 1);
}
