//! Measures the counter's rate against the raw monotonic clock.

use std::thread::sleep;
use std::time::Duration;

use super::{NANOS_PER_SECOND, os};

/// A pairing is good to about 30 ns, so one step of this length gives about 10 ppm.
const STEP: Duration = Duration::from_millis(4);
/// Further steps are taken only where the reference is slow to read, as under emulation.
const MAX_STEPS: usize = 4;
/// The worst-case error at which to stop early, in parts per million.
const GOOD_ENOUGH_PPM: u64 = 50;

/// Enough for a few undisturbed tries even with cold caches.
const TRIES: usize = 32;

/// One instant on two clocks.
pub(super) struct Pairing {
    pub ticks: u64,
    pub nanos: u64,
    /// The ticks between the two counter reads that enclose the reference read.
    width: u64,
}

/// The narrowest of several tries, which discards those that an interrupt stretched.
pub(super) fn pair(
    tries: usize,
    counter: impl Fn() -> u64,
    reference: impl Fn() -> u64,
) -> Pairing {
    let attempt = || {
        let (before, nanos, after) = (counter(), reference(), counter());
        let width = after.wrapping_sub(before);
        Pairing {
            ticks: before.wrapping_add(width / 2),
            nanos,
            width,
        }
    };
    (1..tries).map(|_| attempt()).fold(
        attempt(),
        |best, next| {
            if next.width < best.width { next } else { best }
        },
    )
}

/// `None` if the counter stands still, runs backwards or is too coarse to be of use.
pub(super) fn ticks_per_second(counter: impl Fn() -> u64) -> Option<u64> {
    let first = pair(TRIES, &counter, os::raw_nanos);
    let mut rate = None;
    for _ in 0..MAX_STEPS {
        sleep(STEP);
        let last = pair(TRIES, &counter, os::raw_nanos);
        let ticks = last.ticks.checked_sub(first.ticks)?;
        let nanos = last.nanos.checked_sub(first.nanos)?;
        rate = (u128::from(ticks) * u128::from(NANOS_PER_SECOND)).checked_div(nanos.into());
        let worst_error = first.width / 2 + last.width / 2 + 1;
        if worst_error.saturating_mul(1_000_000 / GOOD_ENOUGH_PPM) <= ticks {
            break;
        }
    }
    u64::try_from(rate?).ok().filter(|&rate| rate >= 1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_known_rate() {
        let rate = ticks_per_second(|| os::raw_nanos() * 3).unwrap();
        assert!((2_970_000_000..3_030_000_000).contains(&rate), "{rate}");
    }

    #[test]
    fn refuses_a_broken_counter() {
        assert_eq!(ticks_per_second(|| 7), None);
        assert_eq!(ticks_per_second(|| u64::MAX / 2 - os::raw_nanos()), None);
    }
}
