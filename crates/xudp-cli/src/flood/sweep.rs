//! Several steps, for several kinds of socket side by side.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Flow, Measured, Step};
use crate::console::{self, count};
use crate::json;

/// One kind of socket, and its results.
#[derive(Debug)]
pub struct Series {
    /// `xudp` or `kernel`.
    pub name: &'static str,
    /// Its source ports.
    pub flows: Vec<Flow>,
    /// One result for each step so far.
    pub results: Vec<Measured>,
    /// The path after the last step.
    pub path: xudp::Path,
}

impl Series {
    /// Makes `count` flows with `connect`.
    pub fn new(
        name: &'static str,
        count: usize,
        connect: impl FnMut() -> Result<Flow>,
    ) -> Result<Self> {
        let flows = std::iter::repeat_with(connect).take(count);
        let flows: Vec<_> = flows.collect::<Result<_>>()?;
        Ok(Self {
            name,
            path: flows.first().context("there is no flow")?.socket.path(),
            flows,
            results: Vec::new(),
        })
    }

    pub(super) fn label(&self) -> &'static str {
        match (self.name, self.path.is_fast()) {
            ("xudp", false) => "xudp on the kernel",
            (name, _) => name,
        }
    }
}

/// A flood's results.
#[derive(Debug)]
pub struct Sweep {
    /// What the datagrams crossed, in words.
    pub link: String,
    /// The speed whose limit is shown, in Gbit/s.
    pub gigabits: f64,
    /// The sockets that took part.
    pub series: Vec<Series>,
}

impl Sweep {
    /// Runs each step for each series in turn, under a progress bar, until `stop` is raised.
    ///
    /// After an error, the results so far remain.
    pub fn run(&mut self, steps: &[Step], cpu: Option<usize>, stop: &AtomicBool) -> Result<()> {
        let one_series: Duration = steps.iter().map(|step| step.duration).sum();
        let sent = &AtomicU64::new(0);
        let status = console::rate_meter("sent", || sent.load(Relaxed));
        console::with_progress(Some(one_series * self.series.len() as u32), status, || {
            crate::threads::pinned(cpu, || {
                for step in steps {
                    for series in self.series.iter_mut().take_while(|_| !stop.load(Relaxed)) {
                        let measured = super::send(&series.flows, step, stop, sent);
                        let peer = series.flows[0].socket.peer_addr()?;
                        let measured = measured.with_context(|| format!("flooding {peer}"))?;
                        series.results.push(measured);
                        series.path = series.flows[0].socket.path();
                    }
                }
                Ok(())
            })
        })
    }

    /// The most frames of a size that the link carries in a second. Each takes 20 more bytes on the
    /// wire, for its preamble and the gap.
    pub(super) fn limit(&self, frame_size: f64) -> f64 {
        self.gigabits * 1e9 / (8.0 * (frame_size + 20.0))
    }

    /// Every result with its series, step by step.
    pub(super) fn rows(&self) -> impl Iterator<Item = (&Series, &Measured)> {
        let steps = self.series.first().map_or(0, |first| first.results.len());
        (0..steps).flat_map(|step| {
            let all = self.series.iter();
            all.filter_map(move |series| Some((series, series.results.get(step)?)))
        })
    }

    /// The command's `results`.
    pub fn to_json(&self) -> Value {
        let results = self.rows().map(|(series, measured)| {
            let mut result = measured.to_json();
            result["socket"] = series.name.into();
            result["path"] = json::path(&series.path);
            result["flows"] = series.flows.len().into();
            result["link_limit_per_second"] = self.limit(measured.frame_size.into()).into();
            result
        });
        results.collect()
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Flood {}", self.link)?;
        if let Some(series) = self.series.first() {
            writeln!(f, "{}'s path: {}", series.name, series.path)?;
        }
        let share = format!("of {} Gbit/s", self.gigabits);
        let heading = [
            "frame",
            "socket",
            "sent/s",
            "received/s",
            &share,
            "lost",
            "loss",
            "reordered",
            "duplicates",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        rows.extend(self.rows().map(|(series, measured)| {
            let share = measured.received_rate() / self.limit(measured.frame_size.into());
            vec![
                format!("{} B", measured.frame_size),
                series.label().to_owned(),
                count(measured.sent_rate().round() as u64),
                count(measured.received_rate().round() as u64),
                format!("{:.1}%", 100.0 * share),
                count(measured.lost()),
                format!("{:.3}%", measured.loss_percent()),
                count(measured.seen.reordered),
                count(measured.seen.duplicates),
            ]
        }));
        write!(f, "\n{}", console::table(2, &rows))
    }
}
