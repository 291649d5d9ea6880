//! On random frames, the kernel, the XDP program and `xudp-wire` agree.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use xudp_wire::Malformed;

use crate::harness::*;

/// A datagram, and the harm that comes to it.
#[derive(Clone, Debug)]
struct Recipe {
    family: Family,
    len: usize,
    flaws: Vec<Flaw>,
    /// Bits to flip in the headers.
    flips: Vec<(Index, u8)>,
    /// Whether the IPv4 header's checksum hides the flips.
    mend: bool,
    cut: Option<Index>,
}

#[derive(Clone, Debug)]
enum Flaw {
    Tag(u16, u16),
    Unusual,
    Checksum(Checksum),
    UdpLen(i16),
    IpLen(i16),
    ZeroUdpLen,
    Surplus(usize),
    Padding(usize),
    Group,
}

fn recipe() -> impl Strategy<Value = Recipe> {
    let flaw = prop_oneof![
        (
            select(&[0x8100_u16, 0x88a8][..]),
            select(&[0_u16, 0xa000, 7][..])
        )
            .prop_map(|(a, b)| Flaw::Tag(a, b)),
        Just(Flaw::Unusual),
        select(&[Checksum::Zero, Checksum::Zero, Checksum::Wrong][..]).prop_map(Flaw::Checksum),
        (-12..12_i16).prop_map(Flaw::UdpLen),
        (-12..12_i16).prop_map(Flaw::IpLen),
        Just(Flaw::ZeroUdpLen),
        (1..30_usize).prop_map(Flaw::Surplus),
        (1..30_usize).prop_map(Flaw::Padding),
        Just(Flaw::Group),
    ];
    let flips = prop_oneof![Just(Vec::new()), vec((any::<Index>(), 0..8_u8), 1..3)];
    (
        select(&[V4, V6][..]),
        prop_oneof![3 => 0..24_usize, 1 => 0..1300_usize],
        vec(flaw, 0..4),
        flips,
        prop::bool::weighted(0.8),
        prop::option::weighted(0.05, any::<Index>()),
    )
        .prop_map(|(family, len, flaws, flips, mend, cut)| Recipe {
            family,
            len,
            flaws,
            flips,
            mend,
            cut,
        })
}

fn build(run: &Run, recipe: &Recipe) -> Vec<u8> {
    let mut frame = run.frame_of(recipe.family, recipe.len);
    let near_true_len = |offset| Some((recipe.len as u16 + 8).saturating_add_signed(offset));
    for flaw in &recipe.flaws {
        match *flaw {
            Flaw::Tag(protocol, control) => frame.tags.push((protocol, control)),
            Flaw::Unusual => frame = frame.unusual(),
            Flaw::Checksum(checksum) => frame.checksum = checksum,
            Flaw::UdpLen(offset) => frame.udp_len = near_true_len(offset),
            Flaw::IpLen(offset) => frame.ip_payload_len = near_true_len(offset),
            Flaw::ZeroUdpLen => frame.udp_len = Some(0),
            Flaw::Surplus(len) => frame.surplus = run.payload(len),
            Flaw::Padding(len) => frame.padding = run.payload(len),
            Flaw::Group => frame = frame.to(recipe.family.group(1)),
        }
    }
    let mut bytes = frame.bytes();
    let headers = bytes.len() - recipe.len - frame.surplus.len() - frame.padding.len();
    for (place, bit) in &recipe.flips {
        bytes[place.index(headers)] ^= 1 << bit;
    }
    if recipe.mend && recipe.family == V4 {
        let header = &mut bytes[14 + 4 * frame.tags.len()..][..20 + frame.options.len()];
        header[10..12].fill(0);
        let checksum = !internet_sum(&[header]);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
    }
    if let Some(cut) = recipe.cut {
        // A packet socket sends nothing shorter.
        bytes.truncate(cut.index(bytes.len()).max(22));
    }
    bytes
}

/// What `xudp-wire` makes of a frame.
pub enum Verdict {
    /// A plain datagram from the far host to us.
    Ordinary(Vec<u8>),
    /// A sound datagram, whose addresses or tag others must judge.
    Sound(Vec<u8>),
    Broken,
    ForTheKernel,
}

impl Verdict {
    pub fn of(run: &Run, frame: &[u8]) -> Self {
        // Kernels disagree on whether an IPv6 datagram may give its length as zero.
        if frame[12..14] == [0x86, 0xdd] && frame.get(58..60) == Some(&[0, 0]) {
            return Self::ForTheKernel;
        }
        let parsed = match xudp_wire::parse(frame) {
            Ok(parsed) if parsed.verify(frame, false).is_ok() => parsed,
            Ok(_) | Err(Malformed::Truncated | Malformed::IpChecksum | Malformed::UdpLength) => {
                return Self::Broken;
            }
            Err(_) => return Self::ForTheKernel,
        };
        let payload = frame[parsed.payload_start()..][..parsed.payload_len()].to_vec();
        let family = if parsed.is_ipv6() { V6 } else { V4 };
        let unicast = run.frame_with(family, Vec::new());
        let is_for = |us: Frame| frame[..6] == us.to_mac && parsed.destination(frame) == us.to;
        let ordinary = parsed.vlan().is_none()
            && parsed.source(frame).ip() == unicast.from.ip()
            && (is_for(unicast.to(family.group(1))) || is_for(unicast));
        if ordinary {
            Self::Ordinary(payload)
        } else {
            Self::Sound(payload)
        }
    }
}

/// A socket that takes both families and their first group.
pub fn listener(run: &Run) -> Tested<'_> {
    let socket = run.bind(V6.wildcard());
    for family in [V4, V6] {
        socket.join(family.group(1), None, &run.a).unwrap();
    }
    socket
}

/// Injects `frame`, checks the outcome against `xudp-wire`'s verdict, and returns what arrived.
pub fn judge(run: &Run, socket: &Tested<'_>, frame: &[u8]) -> Vec<Received> {
    let (delivered, counts) = socket.counting(|| socket.sift(&[frame.to_vec()]));
    // One of the two markers takes the fast path.
    let fast = counts.map(|counts| counts.contains(&(ReceivedFast, 2)));
    let payloads: Vec<_> = delivered.iter().map(|one| one.payload.0.clone()).collect();
    let agreed = match Verdict::of(run, frame) {
        Verdict::Ordinary(payload) => payloads == [payload] && fast != Some(false),
        Verdict::Sound(payload) => payloads.is_empty() || payloads == [payload],
        Verdict::Broken => payloads.is_empty(),
        Verdict::ForTheKernel => fast != Some(true),
    };
    assert!(
        agreed,
        "{frame:02x?} gave {delivered:?}; on the fast path: {fast:?}"
    );
    delivered
}

#[test]
fn all_three_agree_on_random_frames() {
    let recipes = draw(recipe(), 6000);
    compare_on_veth(|run| {
        let socket = listener(run);
        let mut delivered = 0;
        for recipe in &recipes {
            let frame = build(run, recipe);
            let start = format!("{:02x?}", &frame[..frame.len().min(80)]);
            delivered += run.note((start, judge(run, &socket, &frame))).1.len();
        }
        let share = delivered * 100 / recipes.len();
        assert!(
            (20..80).contains(&share),
            "{share}% arrived: the mix is lopsided"
        );
    });
}
