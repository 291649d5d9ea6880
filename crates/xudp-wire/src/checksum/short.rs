//! Sums of up to 64 bytes, without a loop.
//!
//! An input of `N` to `2 * N` bytes is read as its first `N` and its last `N`, and the bytes that
//! both cover are masked out of the last.

use super::value::{CarryChain, Sum};
use crate::layout::get;

/// Any window into this is some zeros, then ones.
const MASKS: &[u8; 64] = &{
    let mut masks = [0; 64];
    let mut index = 32;
    while index < 64 {
        masks[index] = 0xFF;
        index += 1;
    }
    masks
};

/// Sums `bytes`, or leaves them to `long` if there are more than 64.
#[inline(always)]
pub(super) fn sum_or(bytes: &[u8], long: impl FnOnce(&[u8]) -> Sum) -> Sum {
    match bytes.len() {
        16..=32 => sum_ends::<16>(bytes),
        65.. => long(bytes),
        33.. => sum_ends::<32>(bytes),
        8.. => sum_ends::<8>(bytes),
        4.. => sum_ends::<4>(bytes),
        _ => sum_tiny(bytes),
    }
}

/// Copies and sums what fits, or leaves it to `long` if that is more than 64 bytes.
#[inline(always)]
pub(super) fn copy_and_sum_or(
    dst: &mut [u8],
    src: &[u8],
    long: impl FnOnce(&mut [u8], &[u8]) -> Sum,
) -> Sum {
    let len = dst.len().min(src.len());
    let (dst, src) = (&mut dst[..len], &src[..len]);
    match len {
        16..=32 => copy_ends::<16>(dst, src),
        65.. => long(dst, src),
        33.. => copy_ends::<32>(dst, src),
        8.. => copy_ends::<8>(dst, src),
        4.. => copy_ends::<4>(dst, src),
        1.. => {
            for index in [0, len / 2, len - 1] {
                dst[index] = src[index];
            }
            sum_tiny(src)
        }
        0 => Sum::ZERO,
    }
}

/// `bytes` is `N` to `2 * N` long.
#[inline(always)]
fn sum_ends<const N: usize>(bytes: &[u8]) -> Sum {
    let len = bytes.len();
    let first: [u8; N] = array(bytes);
    let last: [u8; N] = array(&bytes[len - N..]);
    let mask: [u8; N] = array(&MASKS[32 + len - 2 * N..]);
    let fresh = if N == 4 {
        Sum((u32::from_ne_bytes(get(&last, 0)) & u32::from_ne_bytes(get(&mask, 0))).into())
    } else {
        let mut chain = CarryChain::new(Sum::ZERO);
        for at in 0..N / 8 {
            chain.add(
                u64::from_ne_bytes(get(&last, 8 * at)) & u64::from_ne_bytes(get(&mask, 8 * at)),
            );
        }
        chain.finish()
    };
    // `last` starts at `len - N`, and `N` is even.
    fresh.at_offset(len).plus(&first)
}

/// Both are equally long, `N` to `2 * N`.
#[inline(always)]
fn copy_ends<const N: usize>(dst: &mut [u8], src: &[u8]) -> Sum {
    let last = src.len() - N;
    let sum = sum_ends::<N>(src);
    dst[..N].copy_from_slice(&src[..N]);
    dst[last..][..N].copy_from_slice(&src[last..][..N]);
    sum
}

/// `bytes` is at most 3 long.
#[inline(always)]
fn sum_tiny(bytes: &[u8]) -> Sum {
    let word = |first, second| u64::from(u16::from_ne_bytes([first, second]));
    Sum(match *bytes {
        [] => 0,
        [a] => word(a, 0),
        [a, b] => word(a, b),
        [a, b, c, ..] => word(a, b) + word(c, 0),
    })
}

#[inline(always)]
fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[..N]);
    array
}
