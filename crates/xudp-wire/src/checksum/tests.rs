//! Compares every implementation that this CPU can run with RFC 1071's definition.

use std::vec::Vec;
use std::{eprintln, vec};

use fastrand::Rng;

use super::{Sum, copy_and_sum, implementation, portable, sum};

const MAX_LEN: usize = 65_535;
const LINE: usize = 64;

pub(super) struct Implementation {
    pub name: &'static str,
    pub sum: fn(&[u8]) -> Sum,
    pub copy_and_sum: fn(&mut [u8], &[u8]) -> Sum,
}

fn implementations() -> Vec<Implementation> {
    #[allow(unused_mut)]
    let mut all = vec![
        Implementation {
            name: "dispatched",
            sum,
            copy_and_sum,
        },
        Implementation {
            name: "portable",
            sum: portable::sum,
            copy_and_sum: portable::copy_and_sum,
        },
    ];
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    all.extend(super::long::supported());
    let names: Vec<_> = all.iter().map(|each| each.name).collect();
    eprintln!("testing {names:?}; dispatching to {}", implementation());
    all
}

/// The folded sum of each prefix of `bytes`, from the empty one on, a byte at a time.
fn reference(bytes: &[u8]) -> Vec<u16> {
    let mut total = 0_u32;
    let mut sums = vec![0];
    for (index, &byte) in bytes.iter().enumerate() {
        total += u32::from(byte) << if index % 2 == 0 { 8 } else { 0 };
        if total > 0xFFFF {
            total -= 0xFFFF;
        }
        sums.push((total as u16).to_be());
    }
    sums
}

fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Runs of ones, in which every addition carries, with a few other bytes between them.
fn mostly_ones(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len)
        .map(|_| if rng.u8(..) < 8 { rng.u8(..2) } else { 0xFF })
        .collect()
}

/// Checks both functions on `src`, copying it `offset` bytes behind a guard.
fn check(each: &Implementation, src: &[u8], expected: u16, scratch: &mut [u8], offset: usize) {
    const GUARD: [u8; LINE] = [0xA5; LINE];
    let (name, len) = (each.name, src.len());
    assert_eq!((each.sum)(src).fold(), expected, "{name} sums {len} bytes");

    let area = &mut scratch[offset..][..len + 2 * LINE];
    area.fill(GUARD[0]);
    // The destination is longer than the source, and its end must stay as it is.
    let folded = (each.copy_and_sum)(&mut area[LINE..], src).fold();
    assert_eq!(folded, expected, "{name} sums {len} copied bytes");
    assert!(area[LINE..][..len] == *src, "{name} copies {len} bytes");
    assert!(
        area.starts_with(&GUARD) && area.ends_with(&GUARD),
        "{name} overruns {len} bytes"
    );
}

#[test]
fn every_length() {
    let mut rng = Rng::with_seed(1);
    let bytes = random(&mut rng, MAX_LEN + LINE);
    let expected: Vec<_> = (0..LINE).map(|start| reference(&bytes[start..])).collect();
    let mut scratch = vec![0; MAX_LEN + 3 * LINE];
    let all = implementations();
    for len in 0..=MAX_LEN {
        let (from, to) = (rng.usize(..LINE), rng.usize(..LINE));
        for each in &all {
            check(
                each,
                &bytes[from..][..len],
                expected[from][len],
                &mut scratch,
                to,
            );
        }
    }
}

#[test]
fn every_alignment() {
    const LEN: usize = 5 * LINE;
    let mut rng = Rng::with_seed(2);
    let mut scratch = vec![0; LEN + 3 * LINE];
    let all = implementations();
    for bytes in [
        random(&mut rng, LEN + LINE),
        mostly_ones(&mut rng, LEN + LINE),
    ] {
        for from in 0..LINE {
            let expected = reference(&bytes[from..]);
            for to in 0..LINE {
                for len in 0..=LEN {
                    for each in &all {
                        check(each, &bytes[from..][..len], expected[len], &mut scratch, to);
                    }
                }
            }
        }
    }
}

#[test]
fn no_carry_is_lost() {
    const LEN: usize = 1 << 20;
    let mut scratch = vec![0; LEN + 3 * LINE];
    let all = implementations();
    for bytes in [
        vec![0; LEN],
        vec![0xFF; LEN],
        mostly_ones(&mut Rng::with_seed(3), LEN),
    ] {
        let expected = reference(&bytes);
        for len in (0..200).chain([1400, MAX_LEN, LEN - 1, LEN]) {
            for each in &all {
                check(each, &bytes[..len], expected[len], &mut scratch, 0);
            }
        }
    }
}

#[test]
fn a_short_destination_takes_what_fits() {
    let bytes = random(&mut Rng::with_seed(4), 300);
    let expected = reference(&bytes);
    for each in implementations() {
        for len in 0..bytes.len() {
            let mut dst = vec![0; len];
            assert_eq!((each.copy_and_sum)(&mut dst, &bytes).fold(), expected[len]);
            assert_eq!(dst, bytes[..len]);
        }
    }
}

#[test]
fn the_example_of_rfc_1071() {
    let bytes = [0x00, 0x01, 0xF2, 0x03, 0xF4, 0xF5, 0xF6, 0xF7];
    assert_eq!(sum(&bytes).fold().to_ne_bytes(), [0xDD, 0xF2]);
}

#[test]
fn parts_add_up_and_subtract() {
    let bytes = random(&mut Rng::with_seed(5), 200);
    let whole = sum(&bytes);
    for split in 0..=bytes.len() {
        let (front, back) = (sum(&bytes[..split]), sum(&bytes[split..]));
        assert_eq!((front + back.at_offset(split)).fold(), whole.fold());
        assert_eq!((whole - front).at_offset(split), back);
        assert_ne!(whole - front + sum(&[1]), back.at_offset(split));
    }
}

#[test]
fn arithmetic_holds_at_the_edges() {
    let edges = [
        0,
        1,
        0xFFFE,
        0xFFFF,
        0x1_0000,
        0xFFFF_FFFF,
        1 << 32,
        1 << 63,
    ];
    let edges: Vec<u64> = edges.into_iter().flat_map(|edge| [edge, !edge]).collect();
    for &a in &edges {
        for &b in &edges {
            for &c in &edges {
                let exact = u128::from(a) + u128::from(b) + u128::from(c);
                let folded = if exact == 0 {
                    0
                } else {
                    ((exact - 1) % 0xFFFF + 1) as u16
                };
                let chained = Sum(a).plus(&(u128::from(b) << 64 | u128::from(c)).to_ne_bytes());
                for total in [Sum(a) + Sum(b) + Sum(c), chained] {
                    assert_eq!(total.fold(), folded);
                    assert_eq!(Sum(total.narrow()).fold(), folded);
                    assert_eq!(total.is_zero(), exact % 0xFFFF == 0);
                    let checksum = if folded == 0xFFFF { 0xFFFF } else { !folded };
                    assert_eq!(total.nonzero_checksum(), checksum);
                }
            }
        }
    }
}

#[test]
fn the_narrow_checksum_equals_the_folded_one() {
    for remainder in 1..=0xFFFF {
        for quotient in [0, 1, 0xFFFF, 1 << 20, (1 << 32) - 1, 1 << 32] {
            let total = Sum(0xFFFF * quotient + remainder);
            assert_eq!(total.narrow_checksum(), !total.fold(), "{total:?}");
        }
    }
}
