//! Long sums in 128-bit vectors, 64 bytes a turn. This module is built only where the target
//! guarantees NEON, so there is nothing to detect.

#![allow(unsafe_code)]

use core::arch::aarch64::*;

use super::{Sum, portable, short};

const BLOCK: usize = 64;

/// The vector code adds 32-bit words in 64 bits and drops carries. None arises below 16 GiB.
const MAX_VECTOR_LEN: usize = 1 << 30;

pub(super) fn name() -> &'static str {
    "neon"
}

#[inline(never)]
pub(super) fn sum(bytes: &[u8]) -> Sum {
    if bytes.len() > MAX_VECTOR_LEN {
        return portable::sum(bytes);
    }
    let (blocks, tail) = bytes.as_chunks();
    // SAFETY: the target has NEON.
    let body = unsafe { sum_blocks(blocks.iter().copied()) };
    body + short::sum_or(tail, portable::sum)
}

#[inline(never)]
pub(super) fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    let len = dst.len().min(src.len());
    if len > MAX_VECTOR_LEN {
        return portable::copy_and_sum(dst, src);
    }
    let (dst_blocks, dst_tail) = dst[..len].as_chunks_mut();
    let (src_blocks, src_tail) = src[..len].as_chunks();
    let copied = dst_blocks.iter_mut().zip(src_blocks).map(|(dst, &block)| {
        *dst = block;
        block
    });
    // SAFETY: the target has NEON.
    let body = unsafe { sum_blocks(copied) };
    body + short::copy_and_sum_or(dst_tail, src_tail, portable::copy_and_sum)
}

#[inline]
#[target_feature(enable = "neon")]
fn sum_blocks(blocks: impl Iterator<Item = [u8; BLOCK]>) -> Sum {
    // Four accumulators, so that no addition waits for the one before.
    let mut lanes = [vdupq_n_u64(0); 4];
    for block in blocks {
        for (lane, bytes) in lanes.iter_mut().zip(block.as_chunks::<16>().0) {
            // SAFETY: the array is as long as the vector, and the load needs no alignment.
            let vector = unsafe { vld1q_u8(bytes.as_ptr()) };
            *lane = vpadalq_u32(*lane, vreinterpretq_u32_u8(vector));
        }
    }
    let [a, b, c, d] = lanes;
    Sum(vaddvq_u64(vaddq_u64(vaddq_u64(a, b), vaddq_u64(c, d))))
}
