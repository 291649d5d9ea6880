//! Long sums in plain integers, for any CPU.

use super::{Sum, short};

#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub(super) fn name() -> &'static str {
    "portable"
}

#[inline(never)]
pub(super) fn sum(bytes: &[u8]) -> Sum {
    let (blocks, rest) = bytes.as_chunks::<64>();
    blocks
        .iter()
        .fold(short::sum_or(rest, sum), |total, block| {
            total + Sum::of(block)
        })
}

#[inline(never)]
pub(super) fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    let len = dst.len().min(src.len());
    dst[..len].copy_from_slice(&src[..len]);
    sum(&src[..len])
}
