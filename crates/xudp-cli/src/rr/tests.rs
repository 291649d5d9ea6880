//! The engine against scripted servers. No test sets an upper limit on a time.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use xudp_timing::Ticks;

use super::ledger::{Ledger, Reply};
use super::server::respond;
use super::{Outcome, Pace, Plan, Socket};

const FOREVER: Duration = Duration::from_secs(600);

type Replies = VecDeque<Vec<u8>>;

/// Shows each request and its position to a script, which queues the replies.
struct Scripted<F> {
    script: F,
    requests: u64,
    replies: Replies,
}

impl<F: FnMut(u64, Vec<u8>, &mut Replies) + Send> Socket for Scripted<F> {
    fn set_wait(&mut self, _: Duration) -> io::Result<()> {
        Ok(())
    }

    fn request(&mut self, payload: &[u8]) -> io::Result<()> {
        (self.script)(self.requests, payload.to_vec(), &mut self.replies);
        self.requests += 1;
        Ok(())
    }

    fn receive<T>(&mut self, _: &mut [u8], read: impl FnOnce(&[u8]) -> T) -> io::Result<Option<T>> {
        Ok(self.replies.pop_front().map(|reply| read(&reply)))
    }

    fn answer(
        &mut self,
        _: &mut [u8],
        _: impl FnOnce(&mut [u8], usize) -> Option<usize>,
    ) -> io::Result<Option<io::Result<()>>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn plan(size: usize, count: u64, pace: Pace, timeout: Duration) -> Plan {
    Plan {
        count,
        pace,
        timeout,
        ..Plan::echo(size, FOREVER)
    }
}

fn run(
    plan: &Plan,
    script: impl FnMut(u64, Vec<u8>, &mut Replies) + Send,
) -> anyhow::Result<Outcome> {
    let mut socket = Scripted {
        script,
        requests: 0,
        replies: Replies::new(),
    };
    super::run(
        &mut socket,
        plan,
        &AtomicBool::new(false),
        &AtomicU64::new(0),
    )
}

const ONE_AT_A_TIME: Pace = Pace::Replies { burst: 0 };
const SHORT: Duration = Duration::from_millis(1);

#[test]
fn every_size_of_tag_survives_its_wrap() {
    for size in [1, 2, 3, 8, 1400] {
        let plan = plan(size, 70_000, Pace::Replies { burst: 3 }, FOREVER);
        let outcome = run(&plan, |_, request, replies| {
            assert_eq!(request.len(), size);
            replies.push_back(request);
        });
        let outcome = outcome.unwrap();
        assert_eq!(outcome.irregularities(), "");
        assert_eq!(outcome.transactions, 70_000);
        assert_eq!(outcome.round_trips.count(), 70_000);
    }
}

#[test]
fn losses_are_counted_and_do_not_stall_the_run() {
    for size in [1, 64] {
        let plan = plan(size, 1000, ONE_AT_A_TIME, SHORT);
        let outcome = run(&plan, |position, request, replies| {
            if position % 10 != 9 {
                replies.push_back(request);
            }
        });
        let outcome = outcome.unwrap();
        assert_eq!((outcome.sent, outcome.lost()), (1000, 100));
        assert_eq!((outcome.duplicates, outcome.stray), (0, 0));
    }
}

#[test]
fn a_late_reply_is_not_taken_for_a_newer_request_even_with_one_byte() {
    let mut held = None;
    let plan = plan(1, 1000, ONE_AT_A_TIME, SHORT);
    let outcome = run(&plan, |position, request, replies| match position {
        5 => held = Some(request),
        // Plain counting would give this request the held one's tag.
        261 => replies.extend([held.take().unwrap(), request]),
        _ => replies.push_back(request),
    });
    let outcome = outcome.unwrap();
    assert!(outcome.late >= 1);
    assert_eq!(
        (outcome.lost(), outcome.duplicates, outcome.reordered),
        (0, 0, 1)
    );
    assert_eq!(outcome.round_trips.count(), 1000);
}

#[test]
fn replies_that_wait_for_a_held_up_client_are_late_and_not_lost() {
    let plan = plan(8, 4, Pace::Replies { burst: 3 }, SHORT);
    let outcome = run(&plan, |_, request, replies| {
        replies.push_back(request);
        std::thread::sleep(2 * SHORT);
    });
    assert_eq!(outcome.unwrap().irregularities(), "4 late");
}

#[test]
fn reordering_duplicates_and_strays_are_told_apart() {
    for size in [1, 64] {
        let mut held = None;
        let plan = plan(size, 100, Pace::Replies { burst: 1 }, FOREVER);
        let outcome = run(&plan, |position, request, replies| match position {
            10 | 20 => held = Some(request),
            11 | 21 => replies.extend([request, held.take().unwrap()]),
            30..33 => replies.extend([request.clone(), request]),
            40 => replies.extend([vec![0; size + 1], vec![0xee; size], request]),
            41 => replies.extend([Vec::new(), vec![0xdd; size], request]),
            _ => replies.push_back(request),
        });
        let outcome = outcome.unwrap();
        assert_eq!(outcome.transactions, 100);
        assert_eq!(
            outcome.irregularities(),
            "2 reordered, 3 duplicated, 4 stray"
        );
    }
}

#[test]
fn a_burst_keeps_exactly_so_many_more_in_flight() {
    let mut most = 0;
    let plan = plan(1, 1000, Pace::Replies { burst: 127 }, FOREVER);
    let outcome = run(&plan, |_, request, replies| {
        replies.push_back(request);
        most = most.max(replies.len());
    });
    assert!(outcome.unwrap().is_clean());
    assert_eq!(most, 128);
}

/// How many round trips took at least so many milliseconds.
fn slower_than(outcome: &Outcome, milliseconds: u64) -> u64 {
    let buckets = outcome.round_trips.buckets();
    let slow = buckets.filter(|(nanos, _)| *nanos >= milliseconds * 1_000_000);
    slow.map(|(_, count)| count).sum()
}

#[test]
fn a_fixed_rate_goes_on_sending_to_a_stalled_server() {
    let mut held = Vec::new();
    let plan = plan(8, 100, Pace::Rate(1000.0), FOREVER);
    let outcome = run(&plan, |position, request, replies| {
        held.push(request);
        if position == 99 {
            replies.extend(held.drain(..));
        }
    });
    let outcome = outcome.unwrap();
    assert_eq!(outcome.transactions, 100);
    assert!(slower_than(&outcome, 49) >= 50, "{outcome}");
    assert!(outcome.elapsed >= Duration::from_millis(100));
}

#[test]
fn a_stall_that_holds_up_the_sender_counts_against_every_request_that_was_due() {
    let plan = plan(1, 120, Pace::Rate(1000.0), FOREVER);
    let outcome = run(&plan, |position, request, replies| {
        if position == 10 {
            std::thread::sleep(Duration::from_millis(100));
        }
        replies.push_back(request);
    });
    let outcome = outcome.unwrap();
    assert_eq!(outcome.transactions, 120);
    assert!(slower_than(&outcome, 49) >= 50, "{outcome}");
}

#[test]
fn a_rate_beyond_reach_ends_and_says_what_was_not_sent() {
    let plan = Plan {
        duration: Duration::from_millis(20),
        ..plan(8, u64::MAX, Pace::Rate(1e9), SHORT)
    };
    let outcome = run(&plan, |_, request, replies| replies.push_back(request)).unwrap();
    assert!(outcome.unsent > 0);
    assert_eq!(outcome.sent + outcome.unsent, 20_000_000);
}

#[test]
fn a_server_with_another_response_size_is_named_with_the_cure() {
    let plan = Plan {
        response_size: 1400,
        ..Plan::echo(1, FOREVER)
    };
    let error = run(&plan, |_, request, replies| replies.push_back(request)).unwrap_err();
    assert!(
        error.to_string().contains("--response-size 1400"),
        "{error}"
    );
}

#[test]
fn a_full_ledger_of_one_byte_tags_still_has_a_free_one() {
    let (mut ledger, at) = (Ledger::new(1, 128), Ticks::from_raw);
    for round in 0..10 {
        (0..128).for_each(|_| ledger.sent(at(round), at(round)));
        ledger.expire(at(round + 1));
        assert_eq!(ledger.in_flight(), 0);
    }
    let last = (ledger.next_number() - 1) & 0xff;
    assert!(matches!(
        ledger.received(last, at(99)),
        Reply::First { late: true, .. }
    ));
    assert_eq!(ledger.received(last, at(99)), Reply::Duplicate);
}

#[test]
fn padding_never_shows_an_earlier_request() {
    let mut memory = *b"hi, secret";
    assert_eq!(respond(&mut memory, 2, Some(6)), Some(6));
    assert_eq!(&memory[..6], b"hi\0\0\0\0");
    assert_eq!(respond(&mut memory, 6, Some(1)), Some(1));
    assert_eq!(respond(&mut memory, 0, None), Some(0));
}

#[test]
fn sockperf_gets_its_own_rules_and_look_alikes_get_an_echo() {
    let message = |flags: u8, len: u8| [0, 0, 0, 0, 0, 0, 0, 7, 0, flags, 0, 0, 0, len];
    let reply = |mut request: [u8; 14]| respond(&mut request, 14, None).map(|_| request);
    assert_eq!(reply(message(3, 14)), Some(message(2, 14)));
    assert_eq!(reply(message(1, 14)), None);
    assert_eq!(reply(message(7, 14)), None);
    for other in [message(3, 15), message(2, 14), message(11, 14)] {
        assert_eq!(reply(other), Some(other));
    }
}
