//! Where the headers lie in a frame.
//!
//! ```text
//! | MACs 12 | tag 0 or 4 | EtherType 2 | IPv4 20 or IPv6 40 | UDP 8 | payload | padding |
//!                        |<------ Ipv4Headers or Ipv6Headers ------>|
//! ```
//!
//! Everything behind the tag is found by counting back from the payload, so tagged and untagged
//! frames share their code.

/// The longest headers in front of a payload: Ethernet, a VLAN tag, IPv6 and UDP.
pub const MAX_HEADER_LEN: usize = Layout::TaggedIpv6 as usize;

/// The shortest Ethernet frame, without its check sequence. Shorter ones are padded to this.
pub const MIN_FRAME_LEN: usize = 60;

pub(crate) const MACS_LEN: usize = 12;
pub(crate) const TAG_LEN: usize = 4;
pub(crate) const ETHERTYPE_LEN: usize = 2;
pub(crate) const UDP_LEN: usize = 8;

pub(crate) const ETHERTYPE_VLAN: u16 = 0x8100;
pub(crate) const PROTOCOL_UDP: u8 = 17;

/// The EtherType and the IPv4 and UDP headers.
pub(crate) type Ipv4Headers = [u8; ETHERTYPE_LEN + ipv4::LEN + UDP_LEN];
/// The EtherType and the IPv6 and UDP headers.
pub(crate) type Ipv6Headers = [u8; ETHERTYPE_LEN + ipv6::LEN + UDP_LEN];

/// IPv4's constants, and offsets into [`Ipv4Headers`].
pub(crate) mod ipv4 {
    pub const ETHERTYPE: u16 = 0x0800;
    pub const LEN: usize = 20;
    /// Version 4, and a header of five words: no options.
    pub const PLAIN: u8 = 0x45;

    pub const VERSION: usize = 2;
    pub const TOS: usize = 3;
    pub const TOTAL_LEN: usize = 4;
    pub const FRAGMENT: usize = 8;
    pub const TTL: usize = 10;
    pub const CHECKSUM: usize = 12;
    pub const SOURCE: usize = 14;
    pub const DESTINATION: usize = 18;
    pub const UDP: usize = 22;
}

/// IPv6's constants, and offsets into [`Ipv6Headers`].
pub(crate) mod ipv6 {
    pub const ETHERTYPE: u16 = 0x86DD;
    pub const LEN: usize = 40;

    pub const VERSION: usize = 2;
    pub const PAYLOAD_LEN: usize = 6;
    pub const NEXT_HEADER: usize = 8;
    pub const HOP_LIMIT: usize = 9;
    pub const SOURCE: usize = 10;
    pub const DESTINATION: usize = 26;
    pub const UDP: usize = 42;
}

/// Offsets into the UDP header.
pub(crate) mod udp {
    pub const SOURCE_PORT: usize = 0;
    pub const DESTINATION_PORT: usize = 2;
    pub const LENGTH: usize = 4;
    pub const CHECKSUM: usize = 6;
}

/// The headers that a frame has. The value is their length, and as an enum it tells the compiler
/// its range, which removes bounds checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Layout {
    Ipv4 = 42,
    TaggedIpv4 = 46,
    Ipv6 = 62,
    TaggedIpv6 = 66,
}

impl Layout {
    #[inline]
    pub fn new(is_ipv6: bool, is_tagged: bool) -> Self {
        match (is_ipv6, is_tagged) {
            (false, false) => Self::Ipv4,
            (false, true) => Self::TaggedIpv4,
            (true, false) => Self::Ipv6,
            (true, true) => Self::TaggedIpv6,
        }
    }

    #[inline]
    pub fn header_len(self) -> usize {
        self as usize
    }

    #[inline]
    pub fn is_ipv6(self) -> bool {
        self.header_len() >= Self::Ipv6.header_len()
    }

    #[inline]
    pub fn is_tagged(self) -> bool {
        matches!(self, Self::TaggedIpv4 | Self::TaggedIpv6)
    }
}

/// A received frame's headers, from the EtherType on.
#[derive(Clone, Copy)]
pub(crate) enum Headers<'a> {
    Ipv4(&'a Ipv4Headers),
    Ipv6(&'a Ipv6Headers),
}

/// Reads a field. Offsets are constants, so the bounds check is settled at compile time.
#[inline(always)]
pub(crate) fn get<const N: usize, const LEN: usize>(bytes: &[u8; LEN], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}

/// Writes a field. Offsets are constants, so the bounds check is settled at compile time.
#[inline(always)]
pub(crate) fn put<const N: usize, const LEN: usize>(
    bytes: &mut [u8; LEN],
    at: usize,
    field: [u8; N],
) {
    bytes[at..at + N].copy_from_slice(&field);
}

/// Joins two words so that `first` comes first in memory.
#[inline(always)]
pub(crate) fn join(first: u32, second: u32) -> u64 {
    u64::from_le(u64::from(first.to_le()) | u64::from(second.to_le()) << 32)
}

/// The half of `word` that comes second in memory.
#[inline(always)]
pub(crate) fn second_half(word: u64) -> u32 {
    u32::from_le((word.to_le() >> 32) as u32)
}

/// Marks the branch that calls it as rare, which keeps its code out of the common path.
#[cold]
#[inline]
pub(crate) fn rare() {}
