//! A thread's latest samples, in a ring that others can read while it is written.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::Tally;
use super::tree::NodeId;

/// The payload of a sample that has none.
pub(crate) const NO_PAYLOAD: u32 = u32::MAX;

/// One pass through one stage, in ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RawSample {
    pub start: u64,
    pub ticks: u64,
    pub payload: u32,
    pub node: NodeId,
}

impl RawSample {
    #[inline]
    pub fn payload_or(&self, other: u32) -> u32 {
        if self.payload == NO_PAYLOAD {
            other
        } else {
            self.payload
        }
    }
}

pub(crate) struct RawRing {
    /// A power of two, and more than `capacity`: the slot being written is never one to be read.
    slots: Box<[[Tally; 3]]>,
    capacity: u64,
    written: Tally,
}

impl RawRing {
    pub fn new(capacity: usize) -> Self {
        let slots = (capacity + 1).next_power_of_two();
        Self {
            slots: (0..slots).map(|_| Default::default()).collect(),
            capacity: capacity as u64,
            written: Tally::default(),
        }
    }

    #[inline]
    fn slot(&self, position: u64) -> &[Tally; 3] {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }

    #[inline]
    pub fn extend(&self, samples: &[RawSample], payload: u32) {
        if self.capacity == 0 {
            return;
        }
        for sample in samples {
            let position = self.written.get();
            let [start, ticks, rest] = self.slot(position);
            // A reader that sees any of these words also sees that `written` has reached the slot.
            fence(Release);
            start.set(sample.start);
            ticks.set(sample.ticks);
            rest.set(u64::from(sample.payload_or(payload)) << 32 | u64::from(sample.node));
            fence(Release);
            self.written.set(position + 1);
        }
    }

    /// The samples that are held, oldest first, and the number of earlier ones.
    pub fn read(&self) -> (Vec<RawSample>, u64) {
        let end = self.written.get();
        fence(Acquire);
        let first = end.saturating_sub(self.capacity);
        let mut samples: Vec<_> = (first..end)
            .map(|position| {
                let [start, ticks, rest] = self.slot(position).each_ref().map(Tally::get);
                RawSample {
                    start,
                    ticks,
                    payload: (rest >> 32) as u32,
                    node: rest as NodeId,
                }
            })
            .collect();
        fence(Acquire);
        let intact = (self.written.get() + 1).saturating_sub(self.slots.len() as u64);
        let intact = intact.clamp(first, end);
        samples.drain(..(intact - first) as usize);
        (samples, intact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(n: u64) -> RawSample {
        RawSample {
            start: n,
            ticks: n * 3,
            payload: n as u32,
            node: n as NodeId,
        }
    }

    #[test]
    fn keeps_the_latest() {
        let ring = RawRing::new(3);
        (0..10).for_each(|n| ring.extend(&[sample(n)], NO_PAYLOAD));
        assert_eq!(ring.read(), (vec![sample(7), sample(8), sample(9)], 7));
    }

    #[test]
    fn a_concurrent_reader_sees_no_torn_sample() {
        let ring = RawRing::new(7);
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (0..300_000).for_each(|n| ring.extend(&[sample(n)], NO_PAYLOAD)));
            while !writer.is_finished() {
                let (samples, first) = ring.read();
                assert!(
                    samples
                        .iter()
                        .zip(first..)
                        .all(|(seen, n)| *seen == sample(n))
                );
            }
        });
    }
}
