//! Policy routing rules (`ip rule`).

use std::io;

use crate::netlink::{Bytes, INET, INET6, Netlink, digest};
use crate::prefix::Prefix;

const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_FLOW: u16 = 11;
const FRA_TUN_ID: u16 = 12;
const FRA_SUPPRESS_IFGROUP: u16 = 13;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
const FRA_PAD: u16 = 18;
const FRA_L3MDEV: u16 = 19;
const FRA_UID_RANGE: u16 = 20;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FRA_DSCP: u16 = 25;
const FRA_DSCP_MASK: u16 = 30;
const FR_ACT_TO_TBL: u8 = 1;
const FIB_RULE_INVERT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub destination: Prefix,
    inverted: bool,
    /// The one table that it looks in; `None` if it rejects, jumps or does anything else.
    pub table: Option<u32>,
    /// Applies to every packet and keeps every result.
    pub unconditional: bool,
    /// Applies to no packet without a mark.
    pub needs_mark: bool,
    /// May apply to UDP, and looks at something that a route query cannot carry.
    pub opaque: bool,
    digest: u64,
}

impl Rule {
    /// The destinations that the rule may apply to.
    pub fn reach(&self) -> Prefix {
        if self.inverted {
            self.destination.whole_family()
        } else {
            self.destination
        }
    }
}

/// The rules of both families, each in the kernel's order.
pub(crate) fn dump(netlink: &mut Netlink) -> io::Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for family in [INET, INET6] {
        let mut request = [0; 12];
        request[0] = family;
        rules.extend(netlink.dump(libc::RTM_GETRULE, &request, parse)?);
    }
    Ok(rules)
}

fn parse(body: Bytes<'_>) -> Option<Rule> {
    let [family, destination_len, _, tos, _, _, _, action] = body.array(0)?;
    let inverted = body.u32(8)? & FIB_RULE_INVERT != 0;
    let attributes = body.skip(12);

    let (mut unconditional, mut opaque) = (tos == 0 && !inverted, false);
    for (kind, value) in attributes.attributes() {
        match kind {
            FRA_TABLE | FRA_PRIORITY | FRA_PROTOCOL | FRA_PAD | FRA_FLOW | FRA_GOTO => {}
            FRA_SUPPRESS_PREFIXLEN | FRA_SUPPRESS_IFGROUP => {
                unconditional &= value.u32(0) == Some(u32::MAX)
            }
            FRA_DST | FRA_SRC | FRA_IIFNAME | FRA_OIFNAME | FRA_FWMARK | FRA_FWMASK
            | FRA_TUN_ID | FRA_L3MDEV | FRA_UID_RANGE | FRA_IP_PROTO | FRA_DSCP | FRA_DSCP_MASK => {
                unconditional = false
            }
            // Ports, flow labels, and whatever later kernels add.
            _ => (unconditional, opaque) = (false, true),
        }
    }
    let protocol = attributes
        .get(FRA_IP_PROTO)
        .and_then(|protocol| protocol.u8(0));
    let other_protocol = protocol.is_some_and(|protocol| i32::from(protocol) != libc::IPPROTO_UDP);
    let mark =
        attributes.get_u32(FRA_FWMARK).unwrap_or(0) & attributes.get_u32(FRA_FWMASK).unwrap_or(0);

    Some(Rule {
        destination: Prefix::parse(family, attributes.get(FRA_DST), destination_len)?,
        inverted,
        table: attributes
            .get_u32(FRA_TABLE)
            .filter(|&table| action == FR_ACT_TO_TBL && table != 0),
        unconditional,
        needs_mark: mark != 0 && !inverted,
        opaque: opaque && !other_protocol,
        digest: digest(body),
    })
}
