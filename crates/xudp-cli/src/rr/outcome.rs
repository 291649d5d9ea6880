//! What a run found.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};
use xudp_timing::Histogram;

use super::{Pace, Plan};
use crate::console::{count, micros};
use crate::json;

/// The result of a run. Every request that was sent is a transaction, late, or [lost](Self::lost).
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Requests sent.
    pub sent: u64,
    /// Requests answered within the timeout.
    pub transactions: u64,
    /// Requests answered after it.
    pub late: u64,
    /// Requests that were due at a fixed rate, but that the client never got to.
    pub unsent: u64,
    /// Replies that came after that of a later request.
    pub reordered: u64,
    /// Further replies to a request that was answered recently.
    pub duplicates: u64,
    /// Datagrams that fit no recent request, by their number or their size.
    pub stray: u64,
    /// The time of sending, or until the last reply if that is later.
    pub elapsed: Duration,
    /// The CPU time of the whole process.
    pub cpu_time: Duration,
    /// The round trip of every answered request, late ones too.
    pub round_trips: Histogram,
}

impl Outcome {
    /// Requests that were never answered.
    pub fn lost(&self) -> u64 {
        self.sent - self.transactions - self.late
    }

    /// Whether every request was sent and got one reply, in time and in order.
    pub fn is_clean(&self) -> bool {
        self.irregularities().is_empty()
    }

    /// netperf's figure.
    pub fn transactions_per_second(&self) -> f64 {
        self.per_second(self.transactions as f64)
    }

    /// The CPUs that the process kept busy: 1.0 is one.
    pub fn cpu_cores(&self) -> f64 {
        self.per_second(self.cpu_time.as_secs_f64())
    }

    fn per_second(&self, amount: f64) -> f64 {
        if self.elapsed.is_zero() {
            0.0
        } else {
            amount / self.elapsed.as_secs_f64()
        }
    }

    /// Adds another run of the same plan.
    pub fn merge(&mut self, other: &Self) {
        self.sent += other.sent;
        self.transactions += other.transactions;
        self.late += other.late;
        self.unsent += other.unsent;
        self.reordered += other.reordered;
        self.duplicates += other.duplicates;
        self.stray += other.stray;
        self.elapsed += other.elapsed;
        self.cpu_time += other.cpu_time;
        self.round_trips.merge(&other.round_trips);
    }

    /// Those counts of trouble that are not zero, in words.
    pub fn irregularities(&self) -> String {
        let counts = [
            (self.lost(), "lost"),
            (self.late, "late"),
            (self.unsent, "unsent"),
            (self.reordered, "reordered"),
            (self.duplicates, "duplicated"),
            (self.stray, "stray"),
        ];
        let nonzero = counts.iter().filter(|(number, _)| *number > 0);
        let words = nonzero.map(|(number, word)| format!("{} {word}", count(*number)));
        words.collect::<Vec<_>>().join(", ")
    }

    /// The outcome and its plan, as one entry of the command's `results`.
    pub fn to_json(&self, plan: &Plan) -> Value {
        let (burst, rate) = match plan.pace {
            Pace::Replies { burst } => (Some(burst), None),
            Pace::Rate(rate) => (None, Some(rate)),
        };
        json!({
            "request_bytes": plan.request_size,
            "response_bytes": plan.response_size,
            "burst": burst,
            "rate": rate,
            "seconds": self.elapsed.as_secs_f64(),
            "sent": self.sent,
            "transactions": self.transactions,
            "late": self.late,
            "lost": self.lost(),
            "unsent": self.unsent,
            "reordered": self.reordered,
            "duplicates": self.duplicates,
            "stray": self.stray,
            "transactions_per_second": self.transactions_per_second(),
            "cpu_cores": self.cpu_cores(),
            "round_trip_ns": json::distribution(&self.round_trips),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Transactions:  {} a second ({} in {:.2} s), using {:.2} CPUs",
            count(self.transactions_per_second().round() as u64),
            count(self.transactions),
            self.elapsed.as_secs_f64(),
            self.cpu_cores(),
        )?;
        if !self.round_trips.is_empty() {
            let [p50, p99, p999, max] =
                [50.0, 99.0, 99.9, 100.0].map(|at| micros(self.round_trips.percentile(at)));
            let min = micros(self.round_trips.min());
            writeln!(
                f,
                "Round trip:    min {min}, p50 {p50}, p99 {p99}, p99.9 {p999}, max {max} µs"
            )?;
        }
        let trouble = if self.is_clean() {
            "none lost or late".into()
        } else {
            self.irregularities()
        };
        write!(f, "Requests:      {} sent; {trouble}", count(self.sent))
    }
}
