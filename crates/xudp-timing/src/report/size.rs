//! Payload size classes.

use std::fmt;
use std::ops::RangeInclusive;

/// A range of payload sizes: below 64 bytes, each power of two up to 2047, and all above.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SizeClass(u8);

impl SizeClass {
    pub(crate) const COUNT: usize = 7;

    /// The class of a payload of `bytes`.
    #[inline]
    pub fn of(bytes: usize) -> Self {
        // A table is faster than the bit scan of baseline x86-64.
        const BY_64_BYTES: [u8; 33] = {
            let (mut classes, mut index) = ([0; 33], 1usize);
            while index < classes.len() {
                classes[index] = index.ilog2() as u8 + 1;
                index += 1;
            }
            classes
        };
        Self(BY_64_BYTES[(bytes / 64).min(32)])
    }

    /// The sizes in this class.
    pub fn bytes(self) -> RangeInclusive<usize> {
        let low = if self.0 == 0 { 0 } else { 32 << self.0 };
        let is_last = self.index() == Self::COUNT - 1;
        low..=if is_last {
            usize::MAX
        } else {
            (64 << self.0) - 1
        }
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn from_index(index: usize) -> Option<Self> {
        (index < Self::COUNT).then_some(Self(index as u8))
    }
}

impl fmt::Display for SizeClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes().into_inner() {
            (low, usize::MAX) => write!(f, "{low} B and more"),
            (low, high) => write!(f, "{low}-{high} B"),
        }
    }
}

#[test]
fn every_size_lies_in_its_class() {
    for bytes in (0..5000).chain([usize::MAX]) {
        assert!(SizeClass::of(bytes).bytes().contains(&bytes));
    }
    assert_eq!(SizeClass::of(1400).bytes(), 1024..=2047);
}
