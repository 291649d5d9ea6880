use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::{Value, json};

use super::*;

const MARKUP: &str = "</text></svg><script>alert(\"&\")</script>\u{1b}[2J";

/// A trip of 1000 ns times `scale`, of which 7% lie in no stage.
fn run(scale: u64) -> Run {
    let time = |nanos: u64| Distribution::of([nanos * scale; 100]);
    let stage = |path: &[&str], nanos| Stage {
        path: path.iter().map(|name| name.to_string()).collect(),
        time: time(nanos),
    };
    let text = String::from;
    Run {
        format: text(FORMAT),
        version: VERSION,
        started: 1_700_000_000,
        machine: Machine {
            name: text("alpha"),
            cpu: text("Some CPU"),
            kernel: text("6.12.0"),
            nic: text("eth1 (ixgbe)"),
            clock: text("TSC at 2.000 GHz"),
            ticks_per_second: 2_000_000_000,
        },
        trip: TripKind::OneWay,
        probe_ns: 20.0,
        notes: vec![text("A note.")],
        measurements: vec![Measurement {
            path: text("xudp"),
            detail: text("AF_XDP copy"),
            payload: 1400,
            lost: 0,
            round_trip: time(1900),
            probed_round_trip: time(2000),
            send_call: time(700),
            trip: time(1000),
            stages: vec![
                stage(&["send"], 650),
                stage(&["send", "copy"], 100),
                stage(&["send", "kick"], 500),
                stage(&["link"], 330),
            ],
            examples: vec![Example {
                start: 0,
                duration: 1000,
                stages: vec![(0, 0, 650), (2, 150, 500)],
            }],
        }],
    }
}

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn refusal(bytes: &[u8]) -> String {
    format!("{:#}", Run::parse(bytes).unwrap_err())
}

#[test]
fn the_table_nests_and_shows_the_rest() {
    let text = table(&[run(1)], false);
    assert!(text.contains("\n      kick "), "{text}");
    let expected = "kick 100 500 500 500 500 500 500 (unaccounted) 50 link 100 330 330 330 330 330 330 (unaccounted) 20";
    assert!(words(&text).contains(expected), "{text}");
    assert!(
        text.contains("7.0% unaccounted") && text.contains("(+5.3%)"),
        "{text}"
    );
    assert!(words(&table(&[run(1)], true)).contains("kick 100 1000 1000"));
}

#[test]
fn several_runs_give_ranges_across_them() {
    let mut without_copy = run(1);
    without_copy.measurements[0].stages.remove(1);
    let runs = [without_copy, run(3)];
    let text = words(&table(&runs, false));
    assert!(
        text.contains("send 650 1950 650-1950 copy - 300 300-300 kick 500 1500 500-1500"),
        "{text}"
    );
    assert!(page(&runs).unwrap().contains("500–1,500"));
}

#[test]
fn a_saved_run_reads_back_in_any_encoding() {
    let text = serde_json::to_string_pretty(&run(1))
        .unwrap()
        .replace('\n', "\r\n");
    let marked = format!("\u{feff}{text}");
    let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
        assert_eq!(Run::parse(bytes).unwrap(), run(1));
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let good = serde_json::to_vec(&run(1)).unwrap();
    for (bytes, cause) in [
        (&b" \n"[..], "it is empty"),
        (b"\x89PNG\r\n", "not UTF-8"),
        (b"<!doctype html>", "not a JSON object"),
        (b"{\"traceEvents\": []}", "not a profile"),
        (b"{\"format\": 'x'}", "line 1 column 12"),
        (&good[..good.len() / 2], "cut short"),
        (&vec![b' '; (64 << 20) + 1], "larger than 64 MiB"),
    ] {
        assert!(refusal(bytes).contains(cause), "{}", refusal(bytes));
    }
    for (pointer, value, cause) in [
        ("/format_version", json!(2), "format version 2"),
        ("/machine", json!({}), "missing field `name`"),
        ("/measurements", json!([]), "0 measurements"),
        (
            "/measurements/0/trip_ns/count",
            json!(7),
            "bins hold 100 values",
        ),
        (
            "/measurements/0/trip_ns/mean",
            json!(-1),
            "a mean lies outside",
        ),
        (
            "/measurements/0/trip_ns/max",
            json!(u64::MAX),
            "above a day",
        ),
        ("/measurements/0/stages/0/path", json!([]), "1 to 8 names"),
        (
            "/measurements/0/stages/1/path/0",
            json!("other"),
            "does not follow its parent",
        ),
        (
            "/measurements/0/stages/2/path/1",
            json!("copy"),
            "there twice",
        ),
        (
            "/measurements/0/examples/0/stages/0/0",
            json!(99),
            "stage that is unknown",
        ),
        (
            "/notes/0",
            json!("x".repeat(1001)),
            "longer than 1000 bytes",
        ),
    ] {
        let mut file: Value = serde_json::from_slice(&good).unwrap();
        *file.pointer_mut(pointer).unwrap() = value;
        let message = refusal(file.to_string().as_bytes());
        assert!(message.contains(cause), "{pointer}: {message}");
    }
}

#[test]
fn extreme_runs_are_drawn() {
    let mut bare = run(40_000_000_000);
    bare.measurements[0].stages.clear();
    bare.measurements[0].examples.clear();
    bare.measurements[0].trip = Distribution::of([0, 80_000_000_000_000]);
    bare.started = u64::MAX;
    for runs in [vec![run(0)], vec![bare.clone()], vec![run(0), bare]] {
        for run in &runs {
            Run::parse(&serde_json::to_vec(run).unwrap()).unwrap();
        }
        assert!(page(&runs).unwrap().contains("<svg"));
        assert!(!histogram_log(&runs).unwrap().is_empty());
    }
}

#[test]
fn names_stay_text() {
    let mut hostile = run(1);
    let (machine, measurement) = (&mut hostile.machine, &mut hostile.measurements[0]);
    let (stage, note) = (&mut measurement.stages[1].path[1], &mut hostile.notes[0]);
    for text in [
        &mut machine.name,
        &mut machine.nic,
        &mut measurement.path,
        &mut measurement.detail,
        stage,
        note,
    ] {
        *text = MARKUP.into();
    }
    for count in [1, 2] {
        let (runs, tame) = (
            vec![hostile.clone(); count],
            page(&vec![run(1); count]).unwrap(),
        );
        let html = page(&runs).unwrap();
        assert!(html.contains("&lt;script&gt;") && !html.contains("<script"));
        assert_eq!(
            html.matches("</svg>").count(),
            tame.matches("</svg>").count()
        );
        assert!(!html.contains('\u{1b}') && !table(&runs, false).contains('\u{1b}'));
        let trace: Value = serde_json::from_str(&trace(&runs)).unwrap();
        assert!(
            trace["traceEvents"][0]["args"]["name"]
                .as_str()
                .unwrap()
                .contains(MARKUP)
        );
        assert_eq!(log_tags(&runs).len(), 8 * count);
    }
}

fn log_tags(runs: &[Run]) -> Vec<(String, f64)> {
    let log = histogram_log(runs).unwrap();
    let intervals = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => {
            Some((interval.tag().unwrap().as_str().to_owned(), interval.max()))
        }
        _ => None,
    });
    intervals.collect()
}

#[test]
fn exports_hold_the_runs_figures() {
    assert!(log_tags(&[run(1000)]).contains(&("xudp/1400_B/trip/send/kick".into(), 0.5)));
    let trace: Value = serde_json::from_str(&trace(&[run(1)])).unwrap();
    let kick = json!({"ph": "X", "pid": 1, "tid": 1, "name": "kick", "ts": 0.15, "dur": 0.5});
    assert!(trace["traceEvents"].as_array().unwrap().contains(&kick));
}

#[test]
fn the_page_loads_nothing() {
    let html = page(&[run(1)])
        .unwrap()
        .replace("xmlns=\"http://www.w3.org/2000/svg\"", "");
    assert!(
        ["src=", "href=", "url(", "http:", "https:"]
            .iter()
            .all(|reference| !html.contains(reference))
    );
}
