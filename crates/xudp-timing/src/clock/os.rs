//! The operating system's clock: the reference for calibration, and the fallback.
#![allow(unsafe_code)]

/// Nanoseconds on a clock that NTP does not slew.
#[cfg(target_os = "linux")]
#[inline(never)] // Keeps the fallback out of the way of counter reads.
pub(super) fn raw_nanos() -> u64 {
    nanos(libc::CLOCK_MONOTONIC_RAW)
}

/// Nanoseconds on the clock that BPF programs read.
#[cfg(target_os = "linux")]
#[inline]
pub(super) fn monotonic_nanos() -> u64 {
    nanos(libc::CLOCK_MONOTONIC)
}

#[cfg(target_os = "linux")]
#[inline]
fn nanos(clock: libc::clockid_t) -> u64 {
    // SAFETY: a timespec holds only integers, for which zero is a valid value.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: `time` is a live timespec that nothing else refers to during the call.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds since the first call.
#[cfg(not(target_os = "linux"))]
#[inline(never)] // Keeps the fallback out of the way of counter reads.
pub(super) fn raw_nanos() -> u64 {
    use std::{sync::OnceLock, time::Instant};
    static ORIGIN: OnceLock<Instant> = OnceLock::new();
    ORIGIN.get_or_init(Instant::now).elapsed().as_nanos() as u64
}
