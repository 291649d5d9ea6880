//! Long sums in 512-bit vectors.
//!
//! A payload starts 42 or 62 bytes into a cache line, so every plain access would span two lines.
//! A masked access takes the bytes up to the first boundary, and another those behind the last.

use core::arch::x86_64::*;

use crate::checksum::{Sum, portable};

const WIDTH: usize = 64;

/// Sums the 32-bit halves of 64-bit lanes, in three instructions a vector.
#[derive(Clone, Copy)]
struct Lanes {
    /// Whole lanes, wrapping. Taking `high` out of it leaves the sum of the low halves.
    whole: __m512i,
    high: __m512i,
}

impl Lanes {
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn of(vector: __m512i) -> Self {
        Self {
            whole: vector,
            high: _mm512_srli_epi64::<32>(vector),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn add(self, other: Self) -> Self {
        Self {
            whole: _mm512_add_epi64(self.whole, other.whole),
            high: _mm512_add_epi64(self.high, other.high),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn total(self) -> Sum {
        let low = _mm512_sub_epi64(self.whole, _mm512_slli_epi64::<32>(self.high));
        Sum(_mm512_reduce_add_epi64(_mm512_add_epi64(low, self.high)) as u64)
    }
}

#[target_feature(enable = "avx512f,avx512bw,bmi2")]
pub(in crate::checksum) fn sum(bytes: &[u8]) -> Sum {
    let (head, body) = bytes.split_at(head_len(bytes));
    let (vectors, tail) = body.as_chunks();
    let mut lanes = Lanes::of(load_part(head)).add(Lanes::of(load_part(tail)));
    for vector in vectors {
        lanes = lanes.add(Lanes::of(load(vector)));
    }
    lanes.total()
}

#[target_feature(enable = "avx512f,avx512bw,bmi2")]
pub(in crate::checksum) fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    let len = dst.len().min(src.len());
    if len < WIDTH {
        return portable::copy_and_sum(dst, src);
    }
    let (dst, src) = (&mut dst[..len], &src[..len]);
    // Only one side can be aligned, and a store across two lines costs more than a load.
    let head_len = head_len(dst);
    let (src_head, src_body) = src.split_at(head_len);
    let (dst_vectors, _) = dst[head_len..].as_chunks_mut();
    let (src_vectors, src_tail) = src_body.as_chunks();

    let mut lanes = Lanes::of(load_part(src_head)).add(Lanes::of(load_part(src_tail)));
    let mut copy = |dst, src| {
        let vector = load(src);
        store(dst, vector);
        lanes = lanes.add(Lanes::of(vector));
    };
    // Two a turn: with one, the compiler splits the loop into a `memcpy` and a second pass.
    let (dst_pairs, dst_odd) = dst_vectors.as_chunks_mut();
    let (src_pairs, src_odd) = src_vectors.as_chunks();
    for ([dst_a, dst_b], [src_a, src_b]) in dst_pairs.iter_mut().zip(src_pairs) {
        copy(dst_a, src_a);
        copy(dst_b, src_b);
    }
    if let ([dst], [src]) = (dst_odd, src_odd) {
        copy(dst, src);
    }
    // Both ends go as whole vectors that overlap the rest. Unlike masked stores, those can be
    // forwarded to the loads that follow.
    dst[..WIDTH].copy_from_slice(&src[..WIDTH]);
    dst[len - WIDTH..].copy_from_slice(&src[len - WIDTH..]);
    lanes.total()
}

/// The bytes in front of the first cache line boundary, rounded down to whole 16-bit words.
#[inline]
fn head_len(bytes: &[u8]) -> usize {
    ((bytes.as_ptr().addr().wrapping_neg() % WIDTH) & !1).min(bytes.len())
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8; WIDTH]) -> __m512i {
    // SAFETY: the array is as long as the vector, and the load needs no alignment.
    unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn store(bytes: &mut [u8; WIDTH], vector: __m512i) {
    // SAFETY: the array is as long as the vector, and the store needs no alignment.
    unsafe { _mm512_storeu_si512(bytes.as_mut_ptr().cast(), vector) }
}

/// Loads fewer bytes than a vector holds, and zeros behind them.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,bmi2")]
fn load_part(bytes: &[u8]) -> __m512i {
    let mask = _bzhi_u64(u64::MAX, bytes.len() as u32);
    // SAFETY: the mask has at most the first `bytes.len()` bits set. The other bytes are not
    // accessed, and cannot fault.
    unsafe { _mm512_maskz_loadu_epi8(mask, bytes.as_ptr().cast()) }
}
