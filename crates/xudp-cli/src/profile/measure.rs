//! Runs the rounds, with and without probes, and collects their samples.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xudp_progs::trace::Tracer;
use xudp_timing::Recording;

use super::stamped::Kind;
use super::subject::{EXCHANGES, Round, Subject};
use super::trip::{Timeline, Trip, Trips};
use super::{Profile, kernel_stages, xudp_stages};
use crate::report::{Distribution, Measurement};

/// Room for a send and a receive with twice the stages that they have.
const SAMPLES_PER_EXCHANGE: usize = 30;

/// What one path has given at one payload size.
#[derive(Default)]
struct Samples {
    lost: u64,
    round_trips: Vec<u64>,
    probed_round_trips: Vec<u64>,
    trips: Trips,
}

/// Counts of what went wrong, over the whole run.
#[derive(Default)]
struct Irregular {
    backwards: u64,
    migrations: u64,
    out_of_range: u64,
    overflow: u64,
    confused_rounds: u64,
}

pub(super) struct Measurer<'a> {
    profile: &'a Profile,
    stop: &'a AtomicBool,
    progress: &'a AtomicU64,
    tracer: Option<Tracer>,
    irregular: Irregular,
    pub notes: Vec<String>,
    pub probe_costs: Vec<f64>,
    pub measurements: Vec<Measurement>,
}

impl<'a> Measurer<'a> {
    pub fn new(profile: &'a Profile, stop: &'a AtomicBool, progress: &'a AtomicU64) -> Self {
        let tracer = Tracer::load();
        let notes = match &tracer {
            Ok(tracer) => tracer
                .gaps()
                .iter()
                .map(|gap| format!("Some of the kernel's stages are missing: {gap}."))
                .collect(),
            Err(error) => vec![format!("The kernel's stages are missing: {error}.")],
        };
        Self {
            profile,
            stop,
            progress,
            tracer: tracer.ok(),
            irregular: Irregular::default(),
            notes,
            probe_costs: Vec::new(),
            measurements: Vec::new(),
        }
    }

    /// Lets the subjects take turns until each has its count, or `limit` has passed.
    pub fn measure(&mut self, mut subjects: Vec<Subject>, limit: Duration) -> Result<()> {
        let Profile { sizes, count, .. } = self.profile;
        let mut all: Vec<_> = (0..subjects.len())
            .flat_map(|subject| {
                sizes
                    .iter()
                    .map(move |&size| (subject, size, Samples::default()))
            })
            .collect();
        let started = Instant::now();
        let missing = |samples: &Samples| count.saturating_sub(samples.probed_round_trips.len());
        while all.iter().any(|(.., samples)| missing(samples) > 0) {
            for (subject, size, samples) in &mut all {
                let (subject, count) = (&mut subjects[*subject], missing(samples));
                if count > 0 && !self.stop.load(Relaxed) {
                    self.rounds(subject, *size, count, samples)
                        .with_context(|| name(subject, true))?;
                }
            }
            if self.stop.load(Relaxed) || started.elapsed() >= limit {
                break;
            }
        }

        for (subject, size, samples) in all {
            let subject = &subjects[subject];
            let (detail, fast) = subject.path()?;
            let (path, trip) = (name(subject, fast), samples.trips.total());
            if trip.count == 0 || samples.round_trips.is_empty() {
                ensure!(
                    self.stop.load(Relaxed),
                    "{path}: no round trip of {size} bytes could be timed, and {} requests were lost; \
                     check that `xudp serve` runs there and that `xudp rr` reaches it",
                    samples.lost
                );
                continue;
            }
            if missing(&samples) > 0 {
                let done = samples.probed_round_trips.len();
                self.notes.push(format!(
                    "{path}, {size} B, ended after {done} of {count} round trips."
                ));
            }
            self.measurements.push(Measurement {
                path: path.into(),
                detail,
                payload: size as u32,
                lost: samples.lost,
                round_trip: Distribution::of(samples.round_trips),
                probed_round_trip: Distribution::of(samples.probed_round_trips),
                send_call: samples.trips.send_call(),
                trip,
                stages: samples.trips.stages(),
                examples: samples.trips.examples(),
            });
        }
        Ok(())
    }

    /// One round with all probes off, and one with them on.
    fn rounds(
        &mut self,
        subject: &mut Subject,
        size: usize,
        count: usize,
        samples: &mut Samples,
    ) -> Result<()> {
        let (cpus, stop) = (self.profile.cpus, self.stop);
        let plain = subject.round(size, count, cpus, stop)?;
        samples.round_trips.extend(plain.round_trips());
        samples.lost += plain.lost;
        self.irregular.confused_rounds += u64::from(plain.confused);

        let sleeps = matches!(subject.client().kind, Kind::Blocking(_));
        if matches!(subject.client().kind, Kind::Xudp(_)) {
            let recording = Recording::builder()
                .raw_samples(EXCHANGES * SAMPLES_PER_EXCHANGE)
                .start()?;
            let round = subject.round(size, count, cpus, stop)?;
            let report = recording.report();
            let anomalies = report.anomalies();
            self.irregular.backwards += anomalies.backwards();
            self.irregular.migrations += anomalies.migrations();
            self.irregular.out_of_range += anomalies.out_of_range();
            self.irregular.overflow += anomalies.overwritten_samples() + anomalies.over_limit();
            self.probe_costs.push(report.probe_cost());
            let calls = xudp_stages::Calls::new(&report, &round.bridge);
            self.collect(&round, samples, |trip| calls.timeline(trip));
        } else if let Some(tracer) = &self.tracer {
            tracer.watch(subject.cookies()?)?;
            let attached = tracer.attach()?;
            let round = subject.round(size, count, cpus, stop)?;
            drop(attached);
            let stamps = tracer.take()?;
            self.irregular.overflow += stamps.overflow();
            let stamps = |socket, point| stamps.of(socket, point);
            self.collect(&round, samples, |trip| {
                kernel_stages::timeline(trip, sleeps, stamps)
            });
        } else {
            self.collect(&subject.round(size, count, cpus, stop)?, samples, |_| {
                Timeline::default()
            });
        }
        Ok(())
    }

    fn collect(
        &mut self,
        round: &Round,
        samples: &mut Samples,
        timeline: impl Fn(&Trip) -> Timeline,
    ) {
        let (trips, backwards) = round.trips();
        trips
            .into_iter()
            .for_each(|trip| samples.trips.add(trip, timeline(&trip)));
        samples.probed_round_trips.extend(round.round_trips());
        samples.lost += round.lost;
        self.irregular.backwards += backwards;
        self.irregular.confused_rounds += u64::from(round.confused);
        self.progress
            .fetch_add(round.round_trips().count() as u64, Relaxed);
    }

    pub fn note_irregularities(&mut self) {
        let Irregular {
            backwards,
            migrations,
            out_of_range,
            overflow,
            confused_rounds,
        } = self.irregular;
        for (count, what) in [
            (
                backwards,
                "Samples left out because their time ran backwards",
            ),
            (migrations, "Moves between CPUs"),
            (out_of_range, "Samples above a minute"),
            (
                overflow,
                "Samples that found no room, whose time is unaccounted",
            ),
            (
                confused_rounds,
                "Rounds left out because of late, repeated or foreign datagrams",
            ),
        ] {
            if count > 0 {
                self.notes.push(format!("{what}: {count}."));
            }
        }
    }
}

fn name(subject: &Subject, fast: bool) -> &'static str {
    match subject.client().kind {
        Kind::Blocking(_) => "kernel, blocking",
        Kind::Spinning(_) => "kernel, spinning",
        Kind::Xudp(_) if fast => "xudp",
        Kind::Xudp(_) => "xudp on the kernel",
    }
}
