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
        // This compiles to one multiplication and a comparison, which is less than a fold.
        self.0.is_multiple_of(MODULUS)
    }

    /// The checksum with 0xFFFF in place of 0, as UDP sends it.
    #[inline]
    pub(crate) fn nonzero_checksum(self) -> u16 {
        !((self.0 % MODULUS) as u16)
    }

    /// The same sum in 33 bits.
    #[inline]
    pub(crate) fn narrow(self) -> u64 {
        (self.0 >> 32) + (self.0 & 0xFFFF_FFFF)
    }

    /// The sum of `number`'s big-endian bytes.
    #[inline]
    pub(crate) fn of_number(number: u32) -> Self {
        // Times 256 is a byte swap, modulo 0xFFFF.
        Self(u64::from(number) << if cfg!(target_endian = "little") { 8 } else { 0 })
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
        let rest = rest
            .first_chunk()
            .map(|half| u32::from_ne_bytes(*half).into());
        self.plus_words(
            words
                .iter()
                .map(|word| u64::from_ne_bytes(*word))
                .chain(rest),
        )
    }

    /// Adds a few words in one chain of add-with-carry instructions.
    #[inline(always)]
    pub(crate) fn plus_words(self, words: impl IntoIterator<Item = u64>) -> Self {
        let (sum, carry) = words
            .into_iter()
            .fold((self.0, false), |(sum, carry), word| {
                let (sum, first) = sum.overflowing_add(word);
                let (sum, second) = sum.overflowing_add(carry.into());
                (sum, first | second)
            });
        // All ones with a carry can only follow from all ones with a carry, and the chain starts
        // without one: this cannot overflow.
        Self(sum + u64::from(carry))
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
