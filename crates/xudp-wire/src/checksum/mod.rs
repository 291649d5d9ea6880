//! The Internet checksum's one's-complement sum (RFC 1071).
//!
//! Inputs of up to 64 bytes are summed inline, without a loop. Longer ones go to the widest
//! vector code that the CPU has; [`implementation`] names it.

#[cfg(all(
    target_arch = "aarch64",
    target_feature = "neon",
    target_endian = "little"
))]
#[path = "neon.rs"]
mod long;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[path = "x86.rs"]
mod long;
#[cfg(not(any(
    all(
        target_arch = "aarch64",
        target_feature = "neon",
        target_endian = "little"
    ),
    all(target_arch = "x86_64", target_feature = "sse2"),
)))]
use portable as long;

mod portable;
mod short;
#[cfg(test)]
mod tests;
mod value;

pub use value::Sum;

/// Sums `bytes` as 16-bit words. An odd last byte is padded with a zero.
#[inline(always)]
pub fn sum(bytes: &[u8]) -> Sum {
    short::sum_or(bytes, long::sum)
}

/// Copies `src` to the start of `dst` and sums it, in one pass.
///
/// If `dst` is the shorter, only what fits is copied and summed.
#[inline(always)]
pub fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    short::copy_and_sum_or(dst, src, long::copy_and_sum)
}

/// The code that sums long inputs here: `"avx512"`, `"avx2"`, `"neon"` or `"portable"`.
pub fn implementation() -> &'static str {
    long::name()
}
