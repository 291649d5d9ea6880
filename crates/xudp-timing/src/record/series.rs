//! The durations of one stage and size class in one thread.
//!
//! hdrhistogram cannot be read while it is written, so this keeps the same kind of buckets in
//! atomics, in ticks. A report converts them.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::Tally;
use crate::{Clock, Histogram, Summary};

/// 128 buckets per power of two: a bucket's middle is within 0.4% of its values.
const PRECISION_BITS: u32 = 7;
/// Minutes at any counter's rate, so always beyond `Histogram::MAX_NANOS`.
const RANGE_BITS: u32 = 40;
const MAX_TICKS: u64 = (1 << RANGE_BITS) - 2;
const BUCKETS: usize = (RANGE_BITS as usize) << PRECISION_BITS;
/// The bits of an `f64` below those that name a bucket.
const FINER_BITS: u32 = f64::MANTISSA_DIGITS - 1 - PRECISION_BITS;

#[repr(C, align(64))] // The figures that every sample updates share one cache line.
pub(crate) struct Series {
    count: Tally,
    sum: Tally,
    min: Tally,
    max: Tally,
    sum_at_window_start: Tally,
    min_window_sum: Tally,
    max_window_sum: Tally,
    buckets: [Tally; BUCKETS],
}

impl Series {
    #[cold]
    #[inline(never)] // Keeps a 40 KiB temporary out of the probes' stack frames.
    pub fn new() -> Box<Self> {
        Box::new(Self {
            count: Tally::default(),
            sum: Tally::default(),
            min: Tally(u64::MAX.into()),
            max: Tally::default(),
            sum_at_window_start: Tally::default(),
            min_window_sum: Tally(u64::MAX.into()),
            max_window_sum: Tally::default(),
            buckets: std::array::from_fn(|_| Tally::default()),
        })
    }

    #[inline]
    pub fn record(&self, ticks: u64) {
        if ticks < self.min.get() {
            self.min.set(ticks);
        }
        if ticks > self.max.get() {
            self.max.set(ticks);
        }
        let ticks = ticks.min(MAX_TICKS);
        let sum = self.sum.add(ticks);
        // A reader that sees the bucket also sees the extremes that go with it.
        fence(Release);
        self.buckets[bucket_of(ticks)].add(1);
        if self.count.add(1).is_multiple_of(Summary::WINDOW) {
            let window = sum.wrapping_sub(self.sum_at_window_start.get());
            self.sum_at_window_start.set(sum);
            self.min_window_sum
                .set(self.min_window_sum.get().min(window));
            self.max_window_sum
                .set(self.max_window_sum.get().max(window));
        }
    }

    /// While the thread records, the figures may differ by the samples of that moment.
    pub fn summary(&self, clock: &Clock) -> Summary {
        let nanos = |tally: &Tally| clock.ticks_to_nanos(tally.get());
        let buckets: Vec<_> = (self.buckets.iter().map(Tally::get).enumerate())
            .filter(|&(_, count)| count > 0)
            .map(|(bucket, count)| (clock.ticks_to_nanos(middle_of(bucket)), count))
            .collect();
        fence(Acquire);
        let extremes = (nanos(&self.min), nanos(&self.max));
        let histogram = Histogram::from_buckets(buckets.into_iter(), extremes, nanos(&self.sum));
        let [low, high] = [&self.min_window_sum, &self.max_window_sum]
            .map(|sum| nanos(sum) as f64 / Summary::WINDOW as f64);
        Summary::new(histogram, (low <= high).then_some((low, high)))
    }
}

/// A float's exponent and leading digits are just such a bucket number, and the conversion is
/// faster than the bit scan of baseline x86-64.
#[inline]
fn bucket_of(ticks: u64) -> usize {
    let float = (ticks + 1) as i64 as f64;
    ((float.to_bits() - 1f64.to_bits()) >> FINER_BITS) as usize
}

fn middle_of(bucket: usize) -> u64 {
    let middle = (2 * bucket as u64 + 1) << (FINER_BITS - 1);
    f64::from_bits(1f64.to_bits() + middle) as u64 - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_precise() {
        for ticks in (0..5000)
            .chain((0..RANGE_BITS).map(|bit| (1 << bit) - 1))
            .chain([MAX_TICKS])
        {
            assert!(
                middle_of(bucket_of(ticks)).abs_diff(ticks) <= (ticks + 1) / 256,
                "{ticks}"
            );
        }
        assert_eq!(bucket_of(MAX_TICKS), BUCKETS - 1);
    }

    #[test]
    fn windows_give_the_range_of_means() {
        let series = Series::new();
        let record = |ticks, count| (0..count).for_each(|_| series.record(ticks));
        record(100, Summary::WINDOW - 1);
        assert_eq!(series.summary(&Clock::os()).window_means(), None);
        record(100, 1);
        record(300, Summary::WINDOW);
        record(200, Summary::WINDOW);
        record(9000, 10);
        assert_eq!(
            series.summary(&Clock::os()).window_means(),
            Some((100.0, 300.0))
        );
    }
}
