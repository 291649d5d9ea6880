//! What a recording found.

mod size;
mod summary;
mod table;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub use size::SizeClass;
pub use summary::{StageReport, Summary};
pub use table::{Table, Unit};

use crate::record::Ledger;
use crate::{Clock, Ticks};

/// A snapshot of a [`Recording`](crate::Recording). It prints as a nested table in nanoseconds.
#[derive(Clone, Debug)]
pub struct Report {
    clock: Clock,
    one_in: u32,
    probe_cost: f64,
    stages: Vec<StageReport>,
    samples: Vec<Sample>,
    anomalies: Anomalies,
}

impl Report {
    pub(crate) fn merge(
        ledgers: &[Arc<Ledger>],
        clock: Clock,
        one_in: u32,
        probe_cost: f64,
    ) -> Self {
        let mut anomalies = Anomalies::default();
        // Samples are read first, so that each one's stage is there when the stages are read.
        let mut samples = Vec::new();
        for (thread, ledger) in ledgers.iter().enumerate() {
            let (held, overwritten) = ledger.samples(thread);
            samples.extend(held);
            anomalies.overwritten_samples += overwritten;
            ledger.add_anomalies(&mut anomalies);
        }

        let mut stages = Vec::new();
        let mut paths = HashMap::new();
        for (thread, ledger) in ledgers.iter().enumerate() {
            for (node, path) in ledger.stages() {
                let stage = find_or_insert(&mut stages, &path);
                for (class, summary) in ledger.summaries(node, &clock) {
                    stage.all.merge(&summary);
                    if let Some(class) = class {
                        stage.by_size.entry(class).or_default().merge(&summary);
                    }
                }
                paths.insert((thread, usize::from(node)), path);
            }
        }
        let stages = without_unused(stages);
        let stages = with_children_sums(stages);
        anomalies.out_of_range = stages
            .iter()
            .map(|s| s.all.histogram().out_of_range())
            .sum();

        let indices: HashMap<_, _> = (paths.into_iter())
            .filter_map(|(key, path)| Some((key, stages.iter().position(|s| s.path == path)?)))
            .collect();
        samples.retain_mut(|sample| {
            let index = indices.get(&(sample.thread, sample.stage));
            index.map(|&index| sample.stage = index).is_some()
        });
        samples.sort_by_key(|sample| (sample.start, Reverse(sample.end), sample.stage));
        Self {
            clock,
            one_in,
            probe_cost,
            stages,
            samples,
            anomalies,
        }
    }

    /// All stages, each followed by its children, in the order of their first use.
    pub fn stages(&self) -> &[StageReport] {
        &self.stages
    }

    /// The stage with these names, from the outermost down.
    pub fn stage(&self, path: &[&str]) -> Option<&StageReport> {
        self.stages.iter().find(|stage| stage.path == path)
    }

    /// The raw samples of all threads, by their start. Empty unless the recording asked for them.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// The nanoseconds that one probe costs, measured with warm caches.
    ///
    /// Each lap contains about one probe. Nothing is subtracted from the figures.
    pub fn probe_cost(&self) -> f64 {
        self.probe_cost
    }

    /// One in this many passes was timed.
    pub fn sampled_one_in(&self) -> u32 {
        self.one_in
    }

    /// The clock that was read. It converts the report's nanoseconds to cycles.
    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// What went wrong while recording.
    pub fn anomalies(&self) -> &Anomalies {
        &self.anomalies
    }

    /// The nested table in `unit`, with one section per payload size class.
    pub fn table(&self, unit: Unit) -> Table<'_> {
        Table { report: self, unit }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table(Unit::Nanoseconds).fmt(f)
    }
}

/// A new stage goes behind the last descendant of its parent.
fn find_or_insert<'a>(
    stages: &'a mut Vec<StageReport>,
    path: &[&'static str],
) -> &'a mut StageReport {
    let index = stages
        .iter()
        .position(|stage| stage.path == path)
        .unwrap_or_else(|| {
            let parent = &path[..path.len() - 1];
            let index = stages
                .iter()
                .rposition(|stage| stage.path.starts_with(parent))
                .map_or(0, |last| last + 1);
            let stage = StageReport {
                path: path.to_vec(),
                all: Summary::default(),
                by_size: Default::default(),
            };
            stages.insert(index, stage);
            index
        });
    &mut stages[index]
}

/// Drops stages with no sample in or below them, such as those of discarded spans.
fn without_unused(mut stages: Vec<StageReport>) -> Vec<StageReport> {
    let used = stages
        .iter()
        .filter(|stage| !stage.all.histogram().is_empty());
    let used: Vec<_> = used.map(|stage| stage.path.clone()).collect();
    stages.retain(|stage| used.iter().any(|path| path.starts_with(&stage.path)));
    stages
}

fn with_children_sums(mut stages: Vec<StageReport>) -> Vec<StageReport> {
    let add = |parent: &mut Summary, child: &Summary| {
        *parent.children_sum.get_or_insert(0.0) += child.histogram().sum();
    };
    for index in 0..stages.len() {
        let (earlier, rest) = stages.split_at_mut(index);
        let child = &rest[0];
        let Some(parent) = earlier
            .iter_mut()
            .rfind(|s| s.path.len() + 1 == child.path.len())
        else {
            continue;
        };
        add(&mut parent.all, &child.all);
        for (class, summary) in &mut parent.by_size {
            if let Some(part) = child.by_size.get(class) {
                add(summary, part);
            }
        }
    }
    stages
}

/// One pass through one stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub(crate) stage: usize,
    pub(crate) thread: usize,
    pub(crate) start: Ticks,
    pub(crate) end: Ticks,
    pub(crate) payload: Option<u32>,
}

impl Sample {
    /// The stage's index in [`Report::stages`].
    pub fn stage(&self) -> usize {
        self.stage
    }

    /// A small number for the thread. A thread that has ended passes its number on.
    pub fn thread(&self) -> usize {
        self.thread
    }

    /// When the stage began.
    pub fn start(&self) -> Ticks {
        self.start
    }

    /// When the stage ended.
    pub fn end(&self) -> Ticks {
        self.end
    }

    /// The payload size in bytes, if one was set.
    pub fn payload(&self) -> Option<usize> {
        self.payload.map(|bytes| bytes as usize)
    }
}

/// Counts of samples that were doubtful or lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Anomalies {
    pub(crate) backwards: u64,
    pub(crate) migrations: u64,
    pub(crate) over_limit: u64,
    out_of_range: u64,
    overwritten_samples: u64,
}

impl Anomalies {
    /// Samples that ended before they began. They are left out.
    pub fn backwards(&self) -> u64 {
        self.backwards
    }

    /// How often a thread ended a span on another CPU than its last. Only the TSC can tell.
    pub fn migrations(&self) -> u64 {
        self.migrations
    }

    /// Samples above [`Histogram::MAX_NANOS`](crate::Histogram::MAX_NANOS). They are kept.
    pub fn out_of_range(&self) -> u64 {
        self.out_of_range
    }

    /// Passes that were not timed, because their thread had too many stages or nested too deeply.
    pub fn over_limit(&self) -> u64 {
        self.over_limit
    }

    /// Raw samples that gave way to newer ones. The histograms still hold them.
    pub fn overwritten_samples(&self) -> u64 {
        self.overwritten_samples
    }
}
