//! The `feed` example.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../examples/feed.rs"]
mod example;

use std::time::{Duration, Instant};

use example::{Event, Merger};

#[test]
fn only_what_both_lines_lost_is_a_gap() {
    // With this much patience, no delay of the publisher can look like a gap.
    let printed = example::demo(Duration::from_secs(60)).unwrap();
    let gaps = "\n\ngap: 103 to 104\ngap: 150 to 150\n197 delivered, 3 missing, 0 malformed;";
    assert!(printed.contains(gaps), "{printed}");
    if xudp_testbed::privileged() {
        for line in ["A: ", "B: "] {
            let counters = printed.lines().rfind(|text| text.starts_with(line));
            let count = counters.and_then(|text| text[3..].strip_prefix("received_fast "));
            assert!(count.unwrap().parse::<u32>().is_ok(), "{printed}");
        }
    }
}

#[test]
fn a_silent_line_delays_a_gap_only_for_a_while() {
    let (start, patience) = (Instant::now(), Duration::from_millis(50));
    let message = |number: u64| number.to_be_bytes().to_vec();
    let mut events = Vec::new();
    let mut merger = Merger::new(patience, |event| events.push(event));
    for number in [7, 9, 12, u64::MAX] {
        merger.take(0, message(number), start);
    }
    merger.take(0, vec![1, 2], start);
    merger.release(start + patience / 2);
    merger.take(1, message(8), start + patience / 2);
    merger.release(start + patience);
    merger.take(1, message(10), start + patience);
    drop(merger);
    let delivered = |number| Event::Message(message(number));
    let expected = [7, 8, 9].map(delivered).into_iter();
    let expected: Vec<_> = expected
        .chain([Event::Gap(10..12), delivered(12)])
        .collect();
    assert_eq!(events, expected);
}

#[test]
fn early_messages_cannot_fill_the_receive_buffer() {
    let mut gaps = Vec::new();
    let mut merger = Merger::new(Duration::MAX, |event| {
        if let Event::Gap(numbers) = event {
            gaps.push((numbers.start, numbers.end));
        }
    });
    for number in (0..300_u64).filter(|&number| number != 1) {
        merger.take(0, number.to_be_bytes(), Instant::now());
    }
    drop(merger);
    assert_eq!(gaps, [(1, 2)]);
}
