//! What a run must show.

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use xudp::{Counter, InterfacePath, Path, Reason, ReasonKind, Stats, Transport};

use crate::console::{count, micros};
use crate::doctor::{Diagnosis, Level};
use crate::flood::Measured;
use crate::rr::Outcome;

/// The datagrams that a new socket may leave to the kernel, for its neighbour and its tracked flow.
const START: u64 = 10;
/// The payload of the trials' requests.
pub(super) const TRIAL_SIZE: usize = 64;

fn fast(stats: &Stats) -> u64 {
    stats.fast_received() + stats.fast_sent()
}

fn through_kernel(stats: &Stats) -> u64 {
    stats.kernel_received() + stats.kernel_sent()
}

/// Whether the kernel carried no more than the `excused` datagrams and 1% of the fast ones.
fn is_little(kernel: u64, excused: u64, fast: u64) -> bool {
    kernel <= excused + fast / 100
}

fn counts(fast: u64, kernel: u64) -> String {
    format!(
        "{} datagrams through AF_XDP, {} through the kernel",
        count(fast),
        count(kernel)
    )
}

/// One condition of acceptance.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// A name that never changes.
    pub check: &'static str,
    /// Whether it holds.
    pub passed: bool,
    /// What was seen, for people.
    pub text: String,
}

impl Check {
    pub(super) fn new(check: &'static str, passed: bool, text: String) -> Self {
        Self {
            check,
            passed,
            text,
        }
    }

    /// One check that holds if all of `parts` do.
    pub(super) fn all(check: &'static str, parts: impl IntoIterator<Item = Self>) -> Self {
        let (passed, texts): (Vec<_>, Vec<_>) =
            (parts.into_iter().map(|part| (part.passed, part.text))).unzip();
        Self::new(check, !passed.contains(&false), texts.join("; "))
    }

    pub(super) fn doctor(diagnosis: &Diagnosis) -> Self {
        let named = |level| {
            let findings = diagnosis
                .findings
                .iter()
                .filter(|finding| finding.level == level);
            let names: Vec<&str> = findings.map(|finding| finding.check).collect();
            if names.is_empty() {
                "none".into()
            } else {
                names.join(", ")
            }
        };
        let text = format!(
            "obstacles: {}; slowdowns: {}",
            named(Level::Obstacle),
            named(Level::Slowdown)
        );
        Self::new("doctor", diagnosis.level() != Level::Obstacle, text)
    }

    /// It is AF_XDP, and zero-copy where the driver should give that.
    pub(super) fn path(path: &Path, expected: Transport) -> Self {
        let is_zero_copy = path
            .interfaces()
            .iter()
            .all(|part| part.transport() == Transport::ZeroCopy);
        match expected == Transport::ZeroCopy && !is_zero_copy {
            true => Self::new(
                "path",
                false,
                format!("{path}, though the driver should give zero-copy"),
            ),
            false => Self::new("path", path.is_fast(), path.to_string()),
        }
    }

    pub(super) fn steering(path: &Path) -> Self {
        let is_steered = (path.interfaces().iter()).any(|part| part.steered_queue().is_some());
        let text = if is_steered { "steered" } else { "NOT steered" };
        Self::new("steering", is_steered, text.into())
    }

    /// The kernel carries a few datagrams, to learn and to check the neighbour. It may also carry
    /// the `overflow` of floods that are meant to be too fast.
    pub(super) fn fast_share(all: &[Stats], overflow: u64) -> Self {
        let sum = |of: fn(&Stats) -> u64| all.iter().map(of).sum::<u64>();
        let mut check = Self::share(sum(fast), sum(through_kernel), overflow);
        if overflow > 0 {
            check.text += &format!(", {} of them in full floods", count(overflow));
        }
        check
    }

    /// For one socket, whose first datagrams count for more.
    pub(super) fn mostly_fast(stats: &Stats) -> Self {
        let excused = START + stats.get(Counter::SentForTracking);
        Self::share(fast(stats), through_kernel(stats), excused)
    }

    fn share(fast: u64, kernel: u64, excused: u64) -> Self {
        let passed = fast > 0 && is_little(kernel, excused, fast);
        Self::new("fast_share", passed, counts(fast, kernel))
    }

    /// A direction that the host's rules may touch has had nothing on the fast path, and little has
    /// taken the kernel for any other reason.
    pub(super) fn verdict(has_rules: bool, path: &Path, stats: &Stats) -> Self {
        let is_filtered = |reason: fn(&InterfacePath) -> Option<&Reason>| {
            let mut kinds = path
                .interfaces()
                .iter()
                .map(|part| reason(part).map(Reason::kind));
            kinds.any(|kind| kind == Some(ReasonKind::Firewall))
        };
        let for_rules = [
            Counter::ReceivedFirewall,
            Counter::SentFirewall,
            Counter::SentForTracking,
        ];
        let mut excused: u64 = for_rules.iter().map(|&one| stats.get(one)).sum();
        let mut leaked = 0;
        if is_filtered(InterfacePath::receive_reason) {
            excused += stats.get(Counter::ReceivedKernelOnly);
            leaked += stats.fast_received();
        }
        if is_filtered(InterfacePath::send_reason) {
            excused += stats.get(Counter::SentKernelOnly);
            leaked += stats.fast_sent();
        }
        let (fast, kernel) = (fast(stats), through_kernel(stats));
        let passed = leaked == 0 && is_little(kernel, START + excused, fast);
        let counts = counts(fast, kernel);
        let text = match has_rules {
            true => format!("behind this host's rules, {path}; {counts}"),
            false => format!("this host has no rules; {counts}"),
        };
        Self::new("firewall", passed, text)
    }

    /// Ours were answered if and only if kernel sockets' were, and all of them if theirs were.
    pub(super) fn alike(ours: &Result<Outcome>, kernels: &Result<Outcome>) -> Self {
        let is_answered = |outcome: &Result<Outcome>| {
            (outcome.as_ref()).is_ok_and(|outcome| outcome.transactions + outcome.late > 0)
        };
        let (mut check, reference) = (Self::trial(ours), Self::trial(kernels));
        check.passed =
            is_answered(ours) == is_answered(kernels) && (check.passed || !reference.passed);
        check.text += &format!("; with kernel sockets, {}", reference.text);
        check
    }

    /// `socket` is from the summary of `xudp run`.
    pub(super) fn preloaded(socket: &Value, expected: Transport) -> [Self; 2] {
        let sum = |keys: [&str; 2]| keys.iter().filter_map(|key| socket[key].as_u64()).sum();
        let fast = sum(["received_fast", "sent_fast"]);
        let kernel = sum(["received_kernel", "sent_kernel"]);
        let path = socket["path"].as_str().unwrap_or("no socket was seen");
        let is_due = expected != Transport::ZeroCopy || path.contains(&expected.to_string());
        [
            Self::new("path", is_due, path.into()),
            Self::share(fast, kernel, START),
        ]
    }

    pub(super) fn trial(outcome: &Result<Outcome>) -> Self {
        match outcome {
            Ok(outcome) => Self::round_trips(outcome, TRIAL_SIZE),
            Err(error) => Self::new("udp_rr", false, format!("{error:#}")),
        }
    }

    pub(super) fn round_trips(outcome: &Outcome, size: usize) -> Self {
        let percentile = |percent| micros(outcome.round_trips.percentile(percent));
        let faults = if outcome.is_clean() {
            "none lost".into()
        } else {
            outcome.irregularities()
        };
        let text = format!(
            "{size} B: {} round trips, {faults}; p50 {} µs, p99 {} µs",
            count(outcome.transactions),
            percentile(50.0),
            percentile(99.0)
        );
        Self::new(
            "udp_rr",
            outcome.is_clean() && outcome.transactions > 0,
            text,
        )
    }

    /// Without a `max_loss`, in percent, the flood was sent as fast as possible.
    pub(super) fn flood(measured: &Measured, max_loss: Option<f64>) -> Self {
        let (seen, rate) = (
            &measured.seen,
            count(measured.received_rate().round() as u64),
        );
        let text = format!(
            "{} B frames: {rate} received a second, {} of {} lost, {} duplicates",
            measured.frame_size,
            count(measured.lost()),
            count(measured.sent),
            count(seen.duplicates)
        );
        let is_within = max_loss.is_none_or(|most| measured.loss_percent() <= most);
        let check = if max_loss.is_some() {
            "paced_flood"
        } else {
            "full_flood"
        };
        Self::new(
            check,
            is_within && seen.received > 0 && seen.duplicates == 0,
            text,
        )
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::flood::Seen;

    #[test]
    fn round_trips_must_fare_as_the_kernels_do() {
        let outcome = |transactions| {
            Ok(Outcome {
                sent: 10,
                transactions,
                ..Outcome::default()
            })
        };
        let passes = |ours, kernels| Check::alike(&outcome(ours), &outcome(kernels)).passed;
        assert!(passes(10, 10) && passes(0, 0) && passes(3, 5));
        assert!(!passes(10, 0) && !passes(0, 10) && !passes(9, 10));
    }

    #[test]
    fn a_flood_fails_by_loss_silence_or_duplicates() {
        let passes = |received, duplicates, max_loss| {
            let seen = Seen {
                received,
                duplicates,
                ..Seen::default()
            };
            let measured = Measured {
                frame_size: 64,
                sent: 1000,
                elapsed: Duration::from_secs(1),
                seen,
            };
            Check::flood(&measured, max_loss).passed
        };
        assert!(passes(1000, 0, Some(0.0)) && passes(999, 0, Some(0.2)) && passes(1, 0, None));
        assert!(!passes(999, 0, Some(0.0)) && !passes(0, 0, None) && !passes(1000, 1, None));
    }
}
