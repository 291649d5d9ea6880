//! The twin on Linux.

mod cpus;
mod gate;
mod messages;
mod options;

use std::io;
use std::sync::OnceLock;

use nix::time::{ClockId, clock_gettime};

pub(crate) use cpus::{cpus_near, pin_thread};
#[cfg(xdp)]
pub(crate) use gate::Bell;
pub(crate) use gate::Gate;
#[cfg(fuzzing)]
pub(crate) use messages::fuzz;
pub(crate) use messages::{Extras, receive, send};
pub(crate) use options::*;

/// What a twin keeps on this system only.
#[derive(Default)]
pub(crate) struct State {
    read_gate: OnceLock<Gate>,
    write_gate: OnceLock<Gate>,
}

/// The error that the kernel gives when a call would have to wait, or waited too long.
pub(crate) fn would_block() -> io::Error {
    io::Error::from_raw_os_error(libc::EAGAIN)
}

pub(crate) fn monotonic_nanos() -> u64 {
    nanos(ClockId::CLOCK_MONOTONIC)
}

fn nanos(clock: ClockId) -> u64 {
    clock_gettime(clock).map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
