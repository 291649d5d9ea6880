//! Waiting for a condition instead of a time.

use std::time::{Duration, Instant};
use std::{io, thread};

/// How long to wait for something that must happen. Only a failing test waits this long, so it is
/// sized for an emulated guest on an overloaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls `condition` until it holds.
///
/// # Panics
///
/// After [`PATIENCE`], with a message that names `what`.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    if let Err(error) = try_wait_until(what, || Ok(condition())) {
        panic!("{error}");
    }
}

pub(crate) fn try_wait_until(
    what: &str,
    mut condition: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(100);
    loop {
        // Read the clock first: a thread that was held up still gets a last look.
        let expired = start.elapsed() > PATIENCE;
        if condition()? {
            return Ok(());
        }
        if expired {
            let message = format!("gave up after {PATIENCE:?} of waiting for: {what}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
}
