//! xudp beside the kernel's sockets, on built-in links.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xudp::Builder;

use super::{Contender, Ends, Evidence, Outcome, Pace, Plan};
use crate::console::{self, count, micros};
use crate::link::{Cpus, Link, unprivileged_notice};

/// The contenders take turns this often, so that they meet the same machine.
const ROUND: Duration = Duration::from_millis(200);

/// Enough for a new thread's caches and for adaptive waiting to settle.
const ROUND_WARMUP: Duration = Duration::from_millis(5);

/// A comparison to run.
#[derive(Clone, Debug)]
pub struct Demo {
    /// What each contender runs.
    pub plans: Vec<Plan>,
    /// The settings of xudp's sockets.
    pub builder: Builder,
    /// Where the two ends run.
    pub cpus: Cpus,
    /// Whether to use IPv6.
    pub ipv6: bool,
}

#[derive(Clone, Copy, Debug)]
struct Name {
    json: &'static str,
    words: &'static str,
}

const XUDP: Name = Name {
    json: "xudp",
    words: "xudp",
};
const BLOCKING: Name = Name {
    json: "kernel",
    words: "kernel, blocking",
};
const SPINNING: Name = Name {
    json: "kernel_spinning",
    words: "kernel, spinning",
};

#[derive(Debug)]
struct Row {
    name: Name,
    plan: Plan,
    evidence: Evidence,
    outcome: Outcome,
}

/// The results of a [`Demo`].
#[derive(Debug)]
pub struct Comparison {
    cpus: Cpus,
    rows: Vec<Row>,
}

impl Demo {
    /// Runs it under a progress bar. If `stop` is raised, it returns what it has.
    pub fn run(&self, stop: &AtomicBool) -> Result<Comparison> {
        self.plans.iter().try_for_each(Plan::check)?;
        let mut contenders = self.contenders()?;
        let lengths = self.plans.iter().map(|plan| plan.warmup + plan.duration);
        let expected = lengths.sum::<Duration>() * contenders.len() as u32;
        let done = AtomicU64::new(0);
        let status = || format!("{} transactions", count(done.load(Relaxed)));
        console::with_progress(Some(expected), status, || {
            let mut rows = Vec::new();
            for plan in self.plans.iter().take_while(|_| !stop.load(Relaxed)) {
                let mut totals = vec![Outcome::default(); contenders.len()];
                for round in rounds(plan).take_while(|_| !stop.load(Relaxed)) {
                    for ((name, contender), total) in contenders.iter_mut().zip(&mut totals) {
                        let outcome = contender.round(&round, self.cpus, stop);
                        let outcome = outcome.context(name.words)?;
                        done.fetch_add(outcome.transactions, Relaxed);
                        total.merge(&outcome);
                    }
                }
                for ((name, contender), outcome) in contenders.iter().zip(totals) {
                    rows.push(Row {
                        name: *name,
                        plan: *plan,
                        evidence: contender.evidence()?,
                        outcome,
                    });
                }
            }
            Ok(Comparison {
                cpus: self.cpus,
                rows,
            })
        })
    }

    fn contenders(&self) -> Result<Vec<(Name, Box<dyn Contender>)>> {
        let link = || Link::new().map(|link| link.ipv6(self.ipv6));
        let mut contenders: Vec<(Name, Box<dyn Contender>)> = vec![
            (XUDP, Box::new(Ends::xudp(link()?, &self.builder)?)),
            (BLOCKING, Box::new(Ends::kernel(link()?)?)),
        ];
        if !self.cpus.shared() {
            contenders.push((SPINNING, Box::new(Ends::kernel(link()?)?.spinning())));
        }
        Ok(contenders)
    }
}

/// Cuts a plan into short ones that add up to it.
fn rounds(plan: &Plan) -> impl Iterator<Item = Plan> {
    // A pause would forgive a fixed rate its backlog, and a count cannot be shared out by time.
    let whole = matches!(plan.pace, Pace::Rate(_)) || plan.count != u64::MAX;
    let rounds = if whole {
        1
    } else {
        plan.duration.div_duration_f64(ROUND).ceil().max(1.0) as u32
    };
    (0..rounds).map(move |round| Plan {
        duration: plan.duration / rounds,
        warmup: if round == 0 {
            plan.warmup
        } else {
            plan.warmup.min(ROUND_WARMUP)
        },
        ..*plan
    })
}

impl Comparison {
    /// The command's `results`.
    pub fn to_json(&self) -> Value {
        let results = self.rows.iter().map(|row| {
            let mut result = row.outcome.to_json(&row.plan);
            result["socket"] = row.name.json.into();
            result["path"] = json!({ "fast": row.evidence.fast, "description": row.evidence.path });
            result["kernel_datagrams"] = row.evidence.kernel_datagrams.into();
            result
        });
        results.collect()
    }
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let Self { plan, outcome, .. } = self;
        let bytes = match (plan.request_size, plan.response_size) {
            (request, response) if request == response => format!("{request} B"),
            (request, response) => format!("{request},{response} B"),
        };
        let name = match (self.name.json, self.evidence.fast) {
            ("xudp", false) => "xudp on the kernel",
            _ => self.name.words,
        };
        let rate = count(outcome.transactions_per_second().round() as u64);
        let mut cells = vec![bytes, name.to_owned(), rate];
        cells.extend([50.0, 99.0, 99.9, 100.0].map(|percent| {
            if outcome.round_trips.is_empty() {
                "-".into()
            } else {
                micros(outcome.round_trips.percentile(percent))
            }
        }));
        cells.push(format!("{:.2}", outcome.cpu_cores()));
        cells.push(outcome.irregularities());
        cells
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cpus { client, server } = self.cpus;
        writeln!(
            f,
            "UDP_RR over {}, client on CPU {client}, server on CPU {server}",
            Link::describe()
        )?;
        if let Some(row) = self.rows.iter().rfind(|row| row.name.json == XUDP.json) {
            writeln!(f, "xudp's path: {}", row.evidence.path)?;
            if let (true, Some(datagrams)) = (row.evidence.fast, row.evidence.kernel_datagrams) {
                let datagrams = count(datagrams);
                writeln!(f, "The kernel's UDP counted {datagrams} of its datagrams.")?;
            }
        }
        let heading = [
            "payload",
            "socket",
            "trans/s",
            "p50 µs",
            "p99 µs",
            "p99.9 µs",
            "max µs",
            "CPUs",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        rows.extend(self.rows.iter().map(Row::cells));
        write!(f, "\n{}", console::table(2, &rows))?;
        match unprivileged_notice() {
            Some(notice) => write!(f, "\n\n{notice}"),
            None => Ok(()),
        }
    }
}
