//! What one thread has recorded, readable by all.

use std::sync::OnceLock;

use super::Tally;
use super::raw::{NO_PAYLOAD, RawRing, RawSample};
use super::series::Series;
use super::tree::{NODES, NodeId, TOP};
use crate::{Anomalies, Clock, Sample, SizeClass, Summary, Ticks};

/// One per size class, and the last for samples with no payload.
const SERIES_PER_NODE: usize = SizeClass::COUNT + 1;

#[derive(Default)]
struct Node {
    parent_and_name: OnceLock<(NodeId, &'static str)>,
    series: [OnceLock<Box<Series>>; SERIES_PER_NODE],
}

#[repr(align(128))] // No two threads write the same pair of cache lines.
pub(crate) struct Ledger {
    nodes: Box<[Node; NODES]>,
    raw: RawRing,
    pub(super) backwards: Tally,
    pub(super) migrations: Tally,
    pub(super) over_limit: Tally,
}

impl Ledger {
    pub(super) fn new(raw_samples: usize) -> Self {
        Self {
            nodes: Box::new(std::array::from_fn(|_| Node::default())),
            raw: RawRing::new(raw_samples),
            backwards: Tally::default(),
            migrations: Tally::default(),
            over_limit: Tally::default(),
        }
    }

    pub(super) fn declare(&self, node: NodeId, parent: NodeId, name: &'static str) {
        self.nodes[usize::from(node)]
            .parent_and_name
            .get_or_init(|| (parent, name));
    }

    /// Samples that have no payload size get `payload`.
    #[inline]
    pub(super) fn book(&self, samples: &[RawSample], payload: u32) {
        let class_of = |payload| match payload {
            NO_PAYLOAD => SizeClass::COUNT,
            bytes => SizeClass::of(bytes as usize).index(),
        };
        let (nodes, common) = (&*self.nodes, class_of(payload));
        for sample in samples {
            let class = if sample.payload == NO_PAYLOAD {
                common
            } else {
                class_of(sample.payload)
            };
            let series = &nodes[usize::from(sample.node)].series[class % SERIES_PER_NODE];
            series.get_or_init(Series::new).record(sample.ticks);
        }
        self.raw.extend(samples, payload);
    }

    /// The names from the outermost stage down to `node`.
    fn path(&self, mut node: NodeId) -> Vec<&'static str> {
        let mut path = Vec::new();
        while let Some(&(parent, name)) = self.nodes[usize::from(node)].parent_and_name.get() {
            path.insert(0, name);
            node = parent;
        }
        path
    }

    /// Each stage in the order of first use, which puts a parent before its children.
    pub fn stages(&self) -> impl Iterator<Item = (NodeId, Vec<&'static str>)> {
        (TOP + 1..=NodeId::MAX)
            .map(|node| (node, self.path(node)))
            .take_while(|(_, path)| !path.is_empty())
    }

    pub fn summaries(
        &self,
        node: NodeId,
        clock: &Clock,
    ) -> impl Iterator<Item = (Option<SizeClass>, Summary)> {
        let series = self.nodes[usize::from(node)].series.iter().enumerate();
        series.filter_map(|(class, series)| {
            Some((SizeClass::from_index(class), series.get()?.summary(clock)))
        })
    }

    /// The raw samples, each with `stage` set to its node, and the number that were overwritten.
    pub fn samples(&self, thread: usize) -> (impl Iterator<Item = Sample> + use<>, u64) {
        let (samples, overwritten) = self.raw.read();
        let samples = samples.into_iter().map(move |raw| Sample {
            stage: raw.node.into(),
            thread,
            start: Ticks::from_raw(raw.start),
            end: Ticks::from_raw(raw.start.saturating_add(raw.ticks)),
            payload: (raw.payload != NO_PAYLOAD).then_some(raw.payload),
        });
        (samples, overwritten)
    }

    pub fn add_anomalies(&self, anomalies: &mut Anomalies) {
        anomalies.backwards += self.backwards.get();
        anomalies.migrations += self.migrations.get();
        anomalies.over_limit += self.over_limit.get();
    }
}
