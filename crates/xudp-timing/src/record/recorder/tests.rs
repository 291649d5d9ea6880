use super::*;
use crate::{Clock, Histogram, Report, SizeClass, Unit};

static OUTER: Stage = Stage::new("outer");
static INNER: Stage = Stage::new("inner");
static A: Stage = Stage::new("a");
static B: Stage = Stage::new("b");

fn recorder(one_in: u32) -> Recorder {
    Recorder::new(Arc::new(Ledger::new(8)), one_in)
}

fn at(ticks: u64) -> impl FnOnce() -> Reading {
    move || Reading { ticks, cpu: 0 }
}

fn report(recorders: &[&Recorder]) -> Report {
    let ledgers: Vec<_> = recorders.iter().map(|r| r.ledger.clone()).collect();
    Report::merge(&ledgers, Clock::os(), 1, 20.0)
}

/// Each stage as its path, count and mean.
fn rows(recorder: &Recorder) -> Vec<String> {
    let report = report(&[recorder]);
    let rows = report.stages().iter().map(|stage| {
        let all = stage.all().histogram();
        format!("{} {}x{}", stage.path().join("/"), all.count(), all.mean())
    });
    rows.collect()
}

/// `outer` holds `a`, then 5 ticks in no stage, then `inner`, which is all `b`.
fn nested(recorder: &mut Recorder, a: u64, payload: u32) {
    let outer = recorder.enter(&OUTER, || 1000).unwrap();
    recorder.lap(&A, || 1000 + a);
    if let Some(inner) = recorder.enter(&INNER, || 1005 + a) {
        recorder.close(inner, NO_PAYLOAD, Some(&B), at(1035 + a));
    }
    recorder.close(outer, payload, None, at(1035 + a));
}

#[test]
fn stages_nest_and_the_rest_is_unaccounted() {
    let mut recorder = recorder(1);
    nested(&mut recorder, 10, 1);
    assert_eq!(
        rows(&recorder),
        [
            "outer 1x45",
            "outer/a 1x10",
            "outer/inner 1x30",
            "outer/inner/b 1x30"
        ]
    );
    let report = report(&[&recorder]);
    let unaccounted: Vec<_> = report
        .stages()
        .iter()
        .map(|s| s.all().unaccounted())
        .collect();
    assert_eq!(unaccounted, [Some(5.0), None, Some(0.0), None]);
    let samples = report.samples().iter().map(|s| {
        (
            report.stages()[s.stage()].name(),
            s.start().raw(),
            s.end().raw(),
        )
    });
    assert!(samples.eq([
        ("outer", 1000, 1045),
        ("a", 1000, 1010),
        ("inner", 1015, 1045),
        ("b", 1015, 1045)
    ]));
}

#[test]
fn a_delay_shows_in_its_stage_and_nowhere_else() {
    let mut recorder = recorder(1);
    nested(&mut recorder, 10 + 5000, 1);
    assert_eq!(
        rows(&recorder),
        [
            "outer 1x5045",
            "outer/a 1x5010",
            "outer/inner 1x30",
            "outer/inner/b 1x30"
        ]
    );
}

#[test]
fn threads_merge_and_sizes_split() {
    let (mut one, mut two) = (recorder(1), recorder(1));
    nested(&mut one, 10, 1);
    nested(&mut two, 20, 63);
    nested(&mut two, 90, 1400);
    let report = report(&[&one, &two]);
    let a = report.stage(&["outer", "a"]).unwrap();
    assert_eq!(a.all().histogram().mean(), 40.0);
    let by_size = a
        .by_size()
        .map(|(class, summary)| (class, summary.histogram().mean()));
    assert!(by_size.eq([(SizeClass::of(1), 15.0), (SizeClass::of(1400), 90.0)]));
    let table = report.table(Unit::Nanoseconds).to_string();
    let words: Vec<_> = table.split_whitespace().collect();
    assert!(
        words.join(" ").contains("a 2 10 15 10 20 20 20 -"),
        "{table}"
    );
    assert!(
        table.contains("1024-2047 B") && table.contains("(unaccounted)"),
        "{table}"
    );
}

#[test]
fn sampling_is_fair_to_stages_that_alternate() {
    let mut recorder = recorder(4);
    for _ in 0..20 {
        nested(&mut recorder, 10, 1);
        // A poll that finds nothing must not use up a turn.
        let empty = recorder.enter(&B, || 0).unwrap();
        recorder.discard(empty);
        let span = recorder.enter(&B, || 0).unwrap();
        recorder.close(span, NO_PAYLOAD, None, at(7));
    }
    assert_eq!(
        rows(&recorder),
        [
            "outer 5x45",
            "outer/a 5x10",
            "outer/inner 5x30",
            "outer/inner/b 5x30",
            "b 5x7"
        ]
    );
}

#[test]
fn a_discarded_span_leaves_its_time_to_the_next_lap() {
    let mut recorder = recorder(1);
    let outer = recorder.enter(&OUTER, || 0).unwrap();
    let inner = recorder.enter(&INNER, || 10).unwrap();
    recorder.lap(&B, || 20);
    recorder.discard(inner);
    recorder.close(outer, NO_PAYLOAD, Some(&A), at(50));
    assert_eq!(rows(&recorder), ["outer 1x50", "outer/a 1x50"]);
}

#[test]
fn spans_may_end_out_of_order() {
    let mut recorder = recorder(1);
    let outer = recorder.enter(&OUTER, || 0).unwrap();
    let inner = recorder.enter(&INNER, || 10).unwrap();
    recorder.close(outer, NO_PAYLOAD, None, at(50));
    recorder.close(inner, NO_PAYLOAD, None, at(60));
    recorder.lap(&A, || 70);
    assert_eq!(rows(&recorder), ["outer 1x50"]);
}

#[test]
fn a_long_span_loses_nothing() {
    for laps in [MAX_PENDING as u64 - 1, MAX_PENDING as u64, 1000] {
        let mut recorder = recorder(1);
        let outer = recorder.enter(&OUTER, || 0).unwrap();
        (1..=laps).for_each(|n| recorder.lap(&A, || n * 2));
        recorder.close(outer, 1, None, at(laps * 2));
        assert_eq!(
            rows(&recorder),
            [format!("outer 1x{}", laps * 2), format!("outer/a {laps}x2")]
        );
        assert_eq!(
            report(&[&recorder]).anomalies().overwritten_samples(),
            laps + 1 - 8
        );
    }
}

#[test]
fn bad_time_is_counted() {
    let mut recorder = recorder(1);
    let on_cpu_0 = recorder.enter(&INNER, || 0).unwrap();
    recorder.close(on_cpu_0, NO_PAYLOAD, None, at(1));
    let outer = recorder.enter(&OUTER, || 100).unwrap();
    recorder.lap(&A, || 90);
    recorder.lap(&B, || 95);
    recorder.close(outer, NO_PAYLOAD, None, || Reading {
        ticks: u64::MAX,
        cpu: 1,
    });
    let report = report(&[&recorder]);
    let anomalies = report.anomalies();
    assert_eq!(
        [
            anomalies.backwards(),
            anomalies.migrations(),
            anomalies.out_of_range()
        ],
        [1, 1, 1]
    );
    assert!(report.stage(&["outer", "a"]).is_none());
    assert!(report.stage(&["outer"]).unwrap().all().histogram().max() > Histogram::MAX_NANOS);
    assert!(report.to_string().contains("ran backwards: 1"));
}

#[test]
fn limits_are_counted() {
    let mut deep = recorder(1);
    let spans: Vec<_> = (0..MAX_DEPTH + 5)
        .filter_map(|_| deep.enter(&A, || 0))
        .collect();
    spans
        .into_iter()
        .rev()
        .for_each(|id| deep.close(id, NO_PAYLOAD, None, at(1)));
    assert_eq!(
        (rows(&deep).len(), deep.ledger.over_limit.get()),
        (MAX_DEPTH, 1)
    );

    static MANY: [Stage; 300] = [const { Stage::new("same name") }; 300];
    let mut wide = recorder(1);
    for stage in &MANY {
        let span = wide.enter(stage, || 0).unwrap();
        wide.close(span, NO_PAYLOAD, None, at(1));
    }
    assert_eq!(rows(&wide), ["same name 255x1"]);
    assert_eq!(wide.ledger.over_limit.get(), 45);
}
