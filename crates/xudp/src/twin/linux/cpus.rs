//! Which CPUs a thread should run on.

use std::io;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs that this thread may use: those on `node`, if there are any.
pub(crate) fn cpus_near(node: Option<u32>) -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(THIS_THREAD)?;
    let allowed: Vec<usize> = (0..CpuSet::count())
        .filter(|&cpu| mask.is_set(cpu) == Ok(true))
        .collect();
    let on_node = |cpu: &usize| {
        node.is_some_and(|node| {
            Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}/node{node}")).exists()
        })
    };
    let near: Vec<usize> = allowed.iter().copied().filter(on_node).collect();
    Ok(if near.is_empty() { allowed } else { near })
}

pub(crate) fn pin_thread(cpu: usize) -> io::Result<()> {
    let mut mask = CpuSet::new();
    mask.set(cpu)?;
    Ok(sched_setaffinity(THIS_THREAD, &mask)?)
}
