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
const BUCKETS: usize = ((RANGE_BITS - PRECISION_BITS + 1) as usize) << PRECISION_BITS;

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
    #[inline(never)] // Keeps a 34 KiB temporary out of the probes' stack frames.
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
        let sum = self.sum.add(ticks);
        self.min.set(self.min.get().min(ticks));
        self.max.set(self.max.get().max(ticks));
        // A reader that sees the bucket also sees the extremes that go with it.
        fence(Release);
        self.buckets[bucket_of(ticks)].add(1);
        if self.count.add(1).is_multiple_of(Summary::WINDOW) {
            let window = sum - self.sum_at_window_start.get();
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

#[inline]
fn bucket_of(ticks: u64) -> usize {
    let ticks = ticks.min((1 << RANGE_BITS) - 1);
    let shift = (ticks | 1 << PRECISION_BITS).ilog2() - PRECISION_BITS;
    ((shift as usize) << PRECISION_BITS) + (ticks >> shift) as usize
}

fn middle_of(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    let lowest = ((bucket - (shift << PRECISION_BITS)) as u64) << shift;
    lowest + (1 << shift) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_dense_and_precise() {
        for bucket in 0..BUCKETS {
            assert_eq!(bucket_of(middle_of(bucket)), bucket);
        }
        for ticks in (0..RANGE_BITS).flat_map(|bit| [(1u64 << bit) - 1, 1 << bit]) {
            assert!(middle_of(bucket_of(ticks)).abs_diff(ticks) <= ticks / 256);
        }
        assert_eq!(bucket_of(u64::MAX), BUCKETS - 1);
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
