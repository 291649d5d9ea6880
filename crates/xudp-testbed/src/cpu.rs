//! CPU affinity.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::context;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs on which the calling thread may run, in ascending order.
///
/// A new thread inherits its parent's set, so ask before pinning.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let set =
        sched_getaffinity(THIS_THREAD).map_err(|error| context("reading CPU affinity", error))?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .collect())
}

/// Confines the calling thread to one CPU.
pub fn pin_to_cpu(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)
        .and_then(|()| sched_setaffinity(THIS_THREAD, &set))
        .map_err(|error| {
            context(
                format!("pinning to CPU {cpu} (is it online and allowed?)"),
                error,
            )
        })
}
