//! Long sums in 256-bit vectors, 64 bytes a turn.

use core::arch::x86_64::*;

use crate::checksum::{Sum, portable, short};

const BLOCK: usize = 64;

type Block = [__m256i; 2];

/// Sums the 32-bit halves of 64-bit lanes, in three instructions a vector.
#[derive(Clone, Copy)]
struct Lanes {
    /// Whole lanes, wrapping. Taking `high` out of it leaves the sum of the low halves.
    whole: __m256i,
    high: __m256i,
}

impl Lanes {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new() -> Self {
        Self {
            whole: _mm256_setzero_si256(),
            high: _mm256_setzero_si256(),
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add(&mut self, [a, b]: Block) {
        let high = _mm256_add_epi64(_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
        self.whole = _mm256_add_epi64(self.whole, _mm256_add_epi64(a, b));
        self.high = _mm256_add_epi64(self.high, high);
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn total(self) -> Sum {
        let low = _mm256_sub_epi64(self.whole, _mm256_slli_epi64::<32>(self.high));
        let four = _mm256_add_epi64(low, self.high);
        let two = _mm_add_epi64(
            _mm256_castsi256_si128(four),
            _mm256_extracti128_si256::<1>(four),
        );
        Sum(_mm_cvtsi128_si64(_mm_add_epi64(two, _mm_unpackhi_epi64(two, two))) as u64)
    }
}

#[target_feature(enable = "avx2")]
pub(in crate::checksum) fn sum(bytes: &[u8]) -> Sum {
    let (blocks, tail) = bytes.as_chunks();
    let mut lanes = Lanes::new();
    for block in blocks {
        lanes.add(load(block));
    }
    lanes.total() + short::sum_or(tail, portable::sum)
}

#[target_feature(enable = "avx2")]
pub(in crate::checksum) fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    let len = dst.len().min(src.len());
    let (dst_blocks, dst_tail) = dst[..len].as_chunks_mut();
    let (src_blocks, src_tail) = src[..len].as_chunks();
    let mut lanes = Lanes::new();
    for (dst, src) in dst_blocks.iter_mut().zip(src_blocks) {
        let block = load(src);
        store(dst, block);
        lanes.add(block);
    }
    lanes.total() + short::copy_and_sum_or(dst_tail, src_tail, portable::copy_and_sum)
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(bytes: &[u8; BLOCK]) -> Block {
    let vectors = bytes.as_ptr().cast::<__m256i>();
    // SAFETY: the array is as long as two vectors, and the loads need no alignment.
    unsafe {
        [
            _mm256_loadu_si256(vectors),
            _mm256_loadu_si256(vectors.add(1)),
        ]
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(bytes: &mut [u8; BLOCK], [a, b]: Block) {
    let vectors = bytes.as_mut_ptr().cast::<__m256i>();
    // SAFETY: the array is as long as two vectors, and the stores need no alignment.
    unsafe {
        _mm256_storeu_si256(vectors, a);
        _mm256_storeu_si256(vectors.add(1), b);
    }
}
