//! Checks a received datagram's UDP checksum.

use core::fmt;

use crate::checksum::{self, Sum};
use crate::layout::{Headers, PROTOCOL_UDP, UDP_LEN, get, ipv4, ipv6, rare, udp};
use crate::parse::Parsed;

/// The UDP checksum is wrong, or missing on IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadChecksum;

impl fmt::Display for BadChecksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the UDP checksum is wrong")
    }
}

impl core::error::Error for BadChecksum {}

/// A payload's sum if it is known, so that an untouched payload is not summed again to send it on.
#[derive(Clone, Copy, Debug, Default)]
pub struct PayloadSum {
    /// The sum's complement, or 0 if it is unknown. In a valid datagram that is the sum of the
    /// headers, which is never 0 and is ready before the payload has been read.
    complement: u64,
}

impl PayloadSum {
    /// The payload has changed, or was never summed.
    pub const UNKNOWN: Self = Self { complement: 0 };

    /// The payload's sum.
    #[inline]
    pub fn get(self) -> Option<Sum> {
        (self.complement != 0).then_some(Sum(!self.complement))
    }
}

impl From<Sum> for PayloadSum {
    #[inline]
    fn from(sum: Sum) -> Self {
        // All ones is the other way to write zero.
        let complement = if sum.0 == u64::MAX { sum.0 } else { !sum.0 };
        Self { complement }
    }
}

/// What the headers put into the UDP checksum.
#[derive(Clone, Copy)]
struct Covered {
    /// The pseudo-header and the UDP header.
    sum: Sum,
    udp_header: [u8; UDP_LEN],
}

impl Covered {
    #[inline(always)]
    fn checksum(self) -> u16 {
        u16::from_ne_bytes(get(&self.udp_header, udp::CHECKSUM))
    }

    #[inline(always)]
    fn check(self, payload: Sum, accept_partial: bool) -> Result<PayloadSum, BadChecksum> {
        if (self.sum + payload).is_zero() {
            return Ok(PayloadSum {
                complement: self.sum.0,
            });
        }
        rare();
        let pseudo_header = self.sum - Sum::of(&self.udp_header);
        if accept_partial && self.checksum() == pseudo_header.fold() {
            Ok(payload.into())
        } else {
            Err(BadChecksum)
        }
    }
}

impl Parsed {
    /// Checks the UDP checksum. A zero, which means none, passes on IPv4 and fails on IPv6.
    ///
    /// With `accept_partial`, the sum of the pseudo-header alone passes too. A kernel leaves that
    /// value for the hardware to finish, and on a virtual device such as veth nothing does.
    ///
    /// The payload's sum is known afterwards, unless the datagram had no checksum.
    #[inline(always)]
    pub fn verify(&self, frame: &[u8], accept_partial: bool) -> Result<PayloadSum, BadChecksum> {
        let (covered, payload) = self.split(frame)?;
        if covered.checksum() == 0 {
            return self.without_checksum();
        }
        covered.check(checksum::sum(payload), accept_partial)
    }

    /// Copies as much of the payload as fits into `out`, checks all of it as
    /// [`verify`](Self::verify) does, and returns the number of bytes copied.
    ///
    /// As with a kernel socket, a datagram that fails may still have been written to `out`.
    #[inline(always)]
    pub fn verify_and_copy(
        &self,
        frame: &[u8],
        out: &mut [u8],
        accept_partial: bool,
    ) -> Result<usize, BadChecksum> {
        let (covered, payload) = self.split(frame)?;
        let (copied, sum) = match out.get_mut(..payload.len()) {
            Some(out) => (out.len(), checksum::copy_and_sum(out, payload)),
            None => (out.len(), copy_part_and_sum_all(out, payload)),
        };
        if covered.checksum() == 0 {
            self.without_checksum()?;
        } else {
            covered.check(sum, accept_partial)?;
        }
        Ok(copied)
    }

    #[inline(always)]
    fn without_checksum(&self) -> Result<PayloadSum, BadChecksum> {
        rare();
        if self.is_ipv6() {
            Err(BadChecksum)
        } else {
            Ok(PayloadSum::UNKNOWN)
        }
    }

    #[inline(always)]
    fn split<'a>(&self, frame: &'a [u8]) -> Result<(Covered, &'a [u8]), BadChecksum> {
        let payload = frame.get(self.payload_start()..self.payload_start() + self.payload_len());
        let (Some(payload), Some(headers)) = (payload, self.headers(frame)) else {
            rare();
            return Err(BadChecksum);
        };
        let rest = Sum::of_number((usize::from(PROTOCOL_UDP) + UDP_LEN + payload.len()) as u32);
        // The addresses lie right in front of the UDP header.
        let covered = match headers {
            Headers::Ipv4(headers) => Covered {
                sum: rest.plus::<16>(&get(headers, ipv4::SOURCE)),
                udp_header: get(headers, ipv4::UDP),
            },
            Headers::Ipv6(headers) => Covered {
                sum: rest.plus::<40>(&get(headers, ipv6::SOURCE)),
                udp_header: get(headers, ipv6::UDP),
            },
        };
        Ok((covered, payload))
    }
}

#[cold]
fn copy_part_and_sum_all(out: &mut [u8], payload: &[u8]) -> Sum {
    let copied = checksum::copy_and_sum(out, payload);
    let rest = payload.get(out.len()..).unwrap_or_default();
    copied + checksum::sum(rest).at_offset(out.len())
}
