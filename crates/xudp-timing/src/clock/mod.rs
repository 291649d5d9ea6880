//! The calibrated clock.

mod calibrate;
mod counter;
mod os;

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// What a [`Clock`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClockSource {
    /// The x86 time-stamp counter. It is used only where its rate is constant.
    Tsc,
    /// The aarch64 virtual counter, `CNTVCT_EL0`.
    VirtualCounter,
    /// The operating system's monotonic clock. One tick is one nanosecond.
    Os,
}

impl fmt::Display for ClockSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tsc => "TSC",
            Self::VirtualCounter => "virtual counter",
            Self::Os => "OS clock",
        })
    }
}

/// One reading of a [`Clock`]. Only the difference of two readings has a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticks(u64);

impl Ticks {
    /// A reading from its raw value, for instance one that travelled in a packet.
    #[inline]
    pub const fn from_raw(raw: u64) -> Self {
        Self(raw)
    }

    /// The counter's raw value.
    #[inline]
    pub const fn raw(self) -> u64 {
        self.0
    }
}

/// A monotonic clock that costs a few nanoseconds to read.
///
/// It reads the CPU's counter where that ticks at a constant rate, and the operating system's
/// clock elsewhere. [`source`](Self::source) says which. Copies are free and agree with each other.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    source: ClockSource,
    ticks_per_second: u64,
    /// 32.32 fixed point, both, so that a conversion is one multiplication.
    nanos_per_tick: u64,
    ticks_per_nano: u64,
    calibration_time: Duration,
}

impl Clock {
    /// The best clock of this machine.
    ///
    /// The first call in a process calibrates it against the raw monotonic clock, which takes
    /// about 5 ms. Later calls return a copy.
    pub fn new() -> Self {
        static CALIBRATED: OnceLock<Clock> = OnceLock::new();
        *CALIBRATED.get_or_init(|| {
            let started = Instant::now();
            let Some(source) = counter::detect() else {
                return Self::os();
            };
            match calibrate::ticks_per_second(counter::read) {
                Some(rate) => Self::with_rate(source, rate, started.elapsed()),
                None => Self::os(),
            }
        })
    }

    /// The operating system's clock, whatever the CPU offers. It needs no calibration.
    pub fn os() -> Self {
        Self::with_rate(ClockSource::Os, NANOS_PER_SECOND, Duration::ZERO)
    }

    fn with_rate(source: ClockSource, ticks_per_second: u64, calibration_time: Duration) -> Self {
        Self {
            source,
            ticks_per_second,
            nanos_per_tick: (NANOS_PER_SECOND << 32) / ticks_per_second,
            ticks_per_nano: saturate(
                (u128::from(ticks_per_second) << 32) / u128::from(NANOS_PER_SECOND),
            ),
            calibration_time,
        }
    }

    /// Reads the clock, after all earlier instructions have finished.
    #[inline]
    pub fn now(&self) -> Ticks {
        Ticks(match self.source {
            ClockSource::Os => os::raw_nanos(),
            _ => counter::read(),
        })
    }

    /// The reading, and a number that differs between CPUs where the counter tells them apart.
    #[inline]
    pub(crate) fn now_with_cpu(&self) -> (Ticks, u32) {
        let (raw, cpu) = match self.source {
            ClockSource::Os => (os::raw_nanos(), 0),
            _ => counter::read_with_cpu(),
        };
        (Ticks(raw), cpu)
    }

    /// Nanoseconds from `start` until now; 0 if `start` lies in the future.
    #[inline]
    pub fn nanos_since(&self, start: Ticks) -> u64 {
        self.nanos_between(start, self.now())
    }

    /// Nanoseconds from `start` to `end`; 0 if `end` is the earlier one.
    #[inline]
    pub fn nanos_between(&self, start: Ticks, end: Ticks) -> u64 {
        self.ticks_to_nanos(end.0.saturating_sub(start.0))
    }

    /// The reading that the clock will show `nanos` after `start`, for deadlines and pacing.
    #[inline]
    pub fn after(&self, start: Ticks, nanos: u64) -> Ticks {
        Ticks(start.0.saturating_add(self.nanos_to_ticks(nanos)))
    }

    /// Converts a number of ticks to the nearest number of nanoseconds, saturating.
    #[inline]
    pub fn ticks_to_nanos(&self, ticks: u64) -> u64 {
        scale(ticks, self.nanos_per_tick)
    }

    /// Converts nanoseconds to the nearest number of ticks, saturating.
    #[inline]
    pub fn nanos_to_ticks(&self, nanos: u64) -> u64 {
        scale(nanos, self.ticks_per_nano)
    }

    /// The present instant on this clock and in nanoseconds of `CLOCK_MONOTONIC`, the clock of
    /// BPF time stamps. NTP slews the latter, so a pair is good for milliseconds only.
    #[cfg(target_os = "linux")]
    pub fn now_with_monotonic(&self) -> (Ticks, u64) {
        let pairing = calibrate::pair(3, || self.now().0, os::monotonic_nanos);
        (Ticks(pairing.ticks), pairing.nanos)
    }

    /// What this clock reads.
    pub fn source(&self) -> ClockSource {
        self.source
    }

    /// The measured rate. For the TSC it is the CPU's nominal frequency, not its current one.
    pub fn ticks_per_second(&self) -> u64 {
        self.ticks_per_second
    }

    /// How long the calibration took.
    pub fn calibration_time(&self) -> Duration {
        self.calibration_time
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gigahertz = self.ticks_per_second as f64 / 1e9;
        match self.source {
            ClockSource::Os => write!(f, "{}", self.source),
            source => write!(f, "{source} at {gigahertz:.3} GHz"),
        }
    }
}

#[inline]
fn scale(value: u64, fixed_point: u64) -> u64 {
    saturate((u128::from(value) * u128::from(fixed_point) + (1 << 31)) >> 32)
}

#[inline]
fn saturate(value: u128) -> u64 {
    u64::try_from(value).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(rate: u64) -> Clock {
        Clock::with_rate(ClockSource::Tsc, rate, Duration::ZERO)
    }

    #[test]
    fn converts_both_ways() {
        let clock = at(2_500_000_000);
        assert_eq!(clock.ticks_to_nanos(2_500), 1_000);
        assert_eq!(clock.nanos_to_ticks(1_000), 2_500);
        assert_eq!(clock.after(Ticks(10), 4), Ticks(20));
        assert_eq!(at(24_000_000).ticks_to_nanos(24_000_000), 1_000_000_000);
    }

    #[test]
    fn extremes_saturate() {
        assert_eq!(at(24_000_000).ticks_to_nanos(u64::MAX), u64::MAX);
        assert_eq!(at(3_000_000_000).after(Ticks(1), u64::MAX), Ticks(u64::MAX));
        assert_eq!(at(3_000_000_000).nanos_between(Ticks(9), Ticks(3)), 0);
    }

    /// Brackets make this exact under any load: the clock's interval contains the inner
    /// reference interval and lies within the outer one.
    #[test]
    fn agrees_with_the_raw_monotonic_clock() {
        for clock in [Clock::new(), Clock::os()] {
            let bracket = || (os::raw_nanos(), clock.now(), os::raw_nanos());
            let (before_start, start, after_start) = bracket();
            std::thread::sleep(Duration::from_millis(50));
            let (before_end, end, after_end) = bracket();
            let measured = clock.nanos_between(start, end) as f64;
            assert!(
                measured >= (before_end - after_start) as f64 * 0.99,
                "{clock}"
            );
            assert!(
                measured <= (after_end - before_start) as f64 * 1.01,
                "{clock}"
            );
        }
    }

    #[test]
    fn calibrates_once() {
        assert_eq!(
            Clock::new().calibration_time(),
            Clock::new().calibration_time()
        );
    }
}
