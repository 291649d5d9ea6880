//! Arithmetic on unfolded sums.

use core::ops::{Add, AddAssign, Neg, Sub, SubAssign};

/// A one's-complement sum of 16-bit words in native byte order, not yet folded to 16 bits.
///
/// Such a sum is a number modulo 0xFFFF. That divides 2⁶⁴ − 1, so words can be added 64 bits at a
/// time, with the carry brought around. Sums are equal if they give the same checksum; 0 and
/// 0xFFFF both count as zero.
#[derive(Clone, Copy, Debug, Default, Eq)]
#[must_use]
pub struct Sum(pub(crate) u64);

const MODULUS: u64 = 0xFFFF;
/// The inverse of [`MODULUS`] in 64 bits: −0x0001_0001_0001_0001.
const INVERSE: u64 = (u64::MAX / MODULUS).wrapping_neg();

impl Sum {
    /// The sum of no bytes.
    pub const ZERO: Self = Self(0);

    /// Folds the sum to 16 bits. `(!sum.fold()).to_ne_bytes()` is the checksum as it is sent.
    #[inline]
    pub fn fold(self) -> u16 {
        // Adding a number to its own rotation leaves both halves and their carry in the top half.
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
    }

    /// What these bytes add to a sum when they stand `offset` bytes into it.
    #[inline]
    pub fn at_offset(self, offset: usize) -> Self {
        // A rotation by 8 bits swaps the bytes of every word, and one by 16 changes nothing.
        Self(self.0.rotate_left((offset as u32).wrapping_mul(8)))
    }

    /// Whether the sum is zero, as it is over bytes that include their correct checksum.
    #[inline]
    pub(crate) fn is_zero(self) -> bool {
        // Multiplying by the inverse divides the multiples exactly. Being one-to-one, it maps all
        // other numbers above those quotients.
        self.0.wrapping_mul(INVERSE) <= u64::MAX / MODULUS
    }

    /// The checksum with 0xFFFF in place of 0, as UDP sends it.
    #[inline]
    pub(crate) fn nonzero_checksum(self) -> u16 {
        !((self.0 % MODULUS) as u16)
    }

    /// `!self.fold()` in two instructions, for a sum from 1 to 2⁴⁸ − 1.
    #[inline]
    pub(crate) fn narrow_checksum(self) -> u16 {
        // For a sum 0xFFFF·q + r the product is q − r·0x0001_0001_0001_0001. That has !r in its top
        // 16 bits, or 0 if r is 0, and q is too small to reach them.
        (self.0.wrapping_mul(INVERSE) >> 48) as u16
    }

    /// The same sum in 33 bits.
    #[inline]
    pub(crate) fn narrow(self) -> u64 {
        (self.0 >> 32) + (self.0 & 0xFFFF_FFFF)
    }

    /// The sum of a few bytes. `N` is a multiple of 4.
    #[inline(always)]
    pub(crate) fn of<const N: usize>(bytes: &[u8; N]) -> Self {
        Self::ZERO.plus(bytes)
    }

    /// Adds a few bytes. `N` is a multiple of 4.
    #[inline(always)]
    pub(crate) fn plus<const N: usize>(self, bytes: &[u8; N]) -> Self {
        const { assert!(N.is_multiple_of(4)) };
        let (words, rest) = bytes.as_chunks();
        let mut chain = CarryChain::new(self);
        for word in words {
            chain.add(u64::from_ne_bytes(*word));
        }
        if let Some(half) = rest.first_chunk() {
            chain.add(u32::from_ne_bytes(*half).into());
        }
        chain.finish()
    }
}

/// Adds words with one add-with-carry instruction each.
pub(crate) struct CarryChain {
    sum: u64,
    carry: bool,
}

impl CarryChain {
    #[inline(always)]
    pub fn new(start: Sum) -> Self {
        Self {
            sum: start.0,
            carry: false,
        }
    }

    #[inline(always)]
    pub fn add(&mut self, word: u64) {
        let (sum, first) = self.sum.overflowing_add(word);
        let (sum, second) = sum.overflowing_add(self.carry.into());
        *self = Self {
            sum,
            carry: first | second,
        };
    }

    #[inline(always)]
    pub fn finish(self) -> Sum {
        // All ones with a carry can only follow from all ones with a carry, and a chain starts
        // without one: this cannot overflow.
        Sum(self.sum + u64::from(self.carry))
    }
}

impl PartialEq for Sum {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (*self - *other).is_zero()
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let (sum, carry) = self.0.overflowing_add(other.0);
        Self(sum + u64::from(carry))
    }
}

impl Neg for Sum {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        Self(!self.0)
    }
}

impl Sub for Sum {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.add(-other)
    }
}

impl AddAssign for Sum {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Sum {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
