//! A distribution of nanoseconds.

use std::fmt;

/// A distribution of durations in nanoseconds, in 216 KiB that are allocated once.
///
/// Percentiles are exact below 2048 ns and good to 0.1% above. The count, minimum, mean and
/// maximum are always exact. All figures of an empty histogram are 0.
#[derive(Clone, PartialEq)]
pub struct Histogram {
    buckets: hdrhistogram::Histogram<u64>,
    sum: u128,
    min: u64,
    max: u64,
    out_of_range: u64,
}

impl Histogram {
    /// The largest value that percentiles resolve: one minute.
    pub const MAX_NANOS: u64 = 60_000_000_000;

    /// An empty histogram.
    pub fn new() -> Self {
        Self {
            buckets: hdrhistogram::Histogram::new_with_bounds(1, Self::MAX_NANOS, 3)
                .expect("the bounds are valid constants"),
            sum: 0,
            min: u64::MAX,
            max: 0,
            out_of_range: 0,
        }
    }

    /// Records one value, without allocating.
    ///
    /// A value above [`MAX_NANOS`](Self::MAX_NANOS) goes into the top bucket and is also counted
    /// in [`out_of_range`](Self::out_of_range).
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        self.record_n(nanos, 1);
    }

    /// Records one value `count` times.
    #[inline]
    pub fn record_n(&mut self, nanos: u64, count: u64) {
        if count == 0 {
            return;
        }
        if nanos > Self::MAX_NANOS {
            self.out_of_range = self.out_of_range.saturating_add(count);
        }
        self.buckets
            .saturating_record_n(nanos.min(Self::MAX_NANOS), count);
        self.sum = self
            .sum
            .saturating_add(u128::from(nanos) * u128::from(count));
        self.min = self.min.min(nanos);
        self.max = self.max.max(nanos);
    }

    /// A histogram from coarser buckets and the exact figures that were kept beside them.
    pub(crate) fn from_buckets(
        buckets: impl Iterator<Item = (u64, u64)>,
        (min, max): (u64, u64),
        sum: u64,
    ) -> Self {
        let mut histogram = Self::new();
        for (nanos, count) in buckets {
            histogram.record_n(nanos.max(min).min(max), count);
        }
        if !histogram.is_empty() {
            (histogram.min, histogram.max, histogram.sum) = (min, max, sum.into());
        }
        histogram
    }

    pub(crate) fn sum(&self) -> f64 {
        self.sum as f64
    }

    /// Adds all values of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.buckets
            .add(&other.buckets)
            .expect("all histograms have the same bounds");
        self.sum = self.sum.saturating_add(other.sum);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.out_of_range = self.out_of_range.saturating_add(other.out_of_range);
    }

    /// Forgets all values and keeps the memory.
    pub fn clear(&mut self) {
        self.buckets.reset();
        (self.sum, self.min, self.max, self.out_of_range) = (0, u64::MAX, 0, 0);
    }

    /// The number of values, those out of range included.
    pub fn count(&self) -> u64 {
        self.buckets.len()
    }

    /// Whether nothing was recorded.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// The number of values above [`MAX_NANOS`](Self::MAX_NANOS).
    pub fn out_of_range(&self) -> u64 {
        self.out_of_range
    }

    /// The smallest value.
    pub fn min(&self) -> u64 {
        self.min.min(self.max)
    }

    /// The largest value.
    pub fn max(&self) -> u64 {
        self.max
    }

    /// The arithmetic mean.
    pub fn mean(&self) -> f64 {
        self.sum as f64 / self.count().max(1) as f64
    }

    /// The value that `percent` of all values do not exceed: 50.0 gives the median.
    ///
    /// `percent` is clamped to the range from 0 to 100.
    pub fn percentile(&self, percent: f64) -> u64 {
        if percent >= 100.0 {
            return self.max;
        }
        // Division can round up, and 99.9% of 1000 values would then reach the last one.
        let quantile = (percent.max(0.0) / 100.0) * (1.0 - 4.0 * f64::EPSILON);
        self.buckets
            .value_at_quantile(quantile)
            .clamp(self.min(), self.max)
    }

    /// The buckets that hold values, in rising order, each as its middle value and its count.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        self.buckets.iter_recorded().map(|bucket| {
            let middle = self.buckets.median_equivalent(bucket.value_iterated_to());
            (middle.clamp(self.min(), self.max), bucket.count_at_value())
        })
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new()
    }
}

impl Extend<u64> for Histogram {
    fn extend<I: IntoIterator<Item = u64>>(&mut self, values: I) {
        values.into_iter().for_each(|nanos| self.record(nanos));
    }
}

impl FromIterator<u64> for Histogram {
    fn from_iter<I: IntoIterator<Item = u64>>(values: I) -> Self {
        let mut histogram = Self::new();
        histogram.extend(values);
        histogram
    }
}

impl fmt::Debug for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Histogram")
            .field("count", &self.count())
            .field("min", &self.min())
            .field("p50", &self.percentile(50.0))
            .field("p99", &self.percentile(99.0))
            .field("max", &self.max)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_are_exact() {
        let histogram: Histogram = (1..=1000).collect();
        assert_eq!(
            (histogram.count(), histogram.min(), histogram.max()),
            (1000, 1, 1000)
        );
        assert_eq!(histogram.mean(), 500.5);
        let percentiles =
            [-1.0, f64::NAN, 50.0, 99.0, 99.9, 200.0].map(|p| histogram.percentile(p));
        assert_eq!(percentiles, [1, 1, 500, 990, 999, 1000]);
        assert!(histogram.buckets().eq((1..=1000).map(|value| (value, 1))));
    }

    #[test]
    fn empty_is_all_zero() {
        let mut histogram: Histogram = [5, u64::MAX].into_iter().collect();
        histogram.clear();
        assert_eq!(histogram, Histogram::new());
        assert_eq!(
            [histogram.min(), histogram.percentile(50.0), histogram.max()],
            [0; 3]
        );
        assert_eq!(histogram.mean(), 0.0);
    }

    #[test]
    fn out_of_range_is_counted_and_merged() {
        let mut all: Histogram = [0, Histogram::MAX_NANOS].into_iter().collect();
        all.merge(&[u64::MAX].into_iter().collect());
        assert_eq!((all.count(), all.out_of_range()), (3, 1));
        assert_eq!((all.min(), all.max()), (0, u64::MAX));
    }
}
