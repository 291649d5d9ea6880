//! The figures of one stage.

use crate::{Histogram, SizeClass};

/// The durations of one stage, for one size class or for all.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    histogram: Histogram,
    window_means: Option<(f64, f64)>,
    pub(super) children_sum: Option<f64>,
}

impl Summary {
    /// The number of consecutive samples in a window.
    pub const WINDOW: u64 = 4096;

    pub(crate) fn new(histogram: Histogram, window_means: Option<(f64, f64)>) -> Self {
        Self {
            histogram,
            window_means,
            children_sum: None,
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.histogram.merge(&other.histogram);
        let ranges = self.window_means.into_iter().chain(other.window_means);
        self.window_means = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }

    /// Count, minimum, mean and maximum, which are exact, and percentiles, good to 0.5%.
    pub fn histogram(&self) -> &Histogram {
        &self.histogram
    }

    /// The lowest and the highest mean of a window, in nanoseconds: how steady the stage is.
    ///
    /// A window holds [`WINDOW`](Self::WINDOW) samples of one thread and size class. This is `None`
    /// until one is full.
    pub fn window_means(&self) -> Option<(f64, f64)> {
        self.window_means
    }

    /// The mean nanoseconds per pass that fell into no child. `None` if there are no children.
    pub fn unaccounted(&self) -> Option<f64> {
        let rest = (self.histogram.sum() - self.children_sum?).max(0.0);
        Some(rest / self.histogram.count().max(1) as f64)
    }
}

/// One stage at one place in the nesting, merged over all threads.
#[derive(Clone, Debug)]
pub struct StageReport {
    pub(super) path: Vec<&'static str>,
    pub(super) all: Summary,
    pub(super) by_size: std::collections::BTreeMap<SizeClass, Summary>,
}

impl StageReport {
    /// The stage's own name.
    pub fn name(&self) -> &'static str {
        self.path.last().copied().unwrap_or_default()
    }

    /// The names from the outermost stage down to this one.
    pub fn path(&self) -> &[&'static str] {
        &self.path
    }

    /// All samples, with or without a payload size.
    pub fn all(&self) -> &Summary {
        &self.all
    }

    /// The samples that have a payload size, by rising class.
    pub fn by_size(&self) -> impl Iterator<Item = (SizeClass, &Summary)> {
        self.by_size
            .iter()
            .map(|(class, summary)| (*class, summary))
    }
}
