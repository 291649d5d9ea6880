//! Scoped threads that are pinned, told to end, and joined.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};

use anyhow::Result;

/// Runs `work` on a thread of its own, so that threads which start later are not pinned with it.
pub fn pinned<T: Send>(cpu: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let thread = || {
        cpu.map_or(Ok(()), xudp_testbed::pin_to_cpu)?;
        work()
    };
    thread::scope(|scope| join(scope.spawn(thread)))
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Tells other threads to end, however its owner does.
#[derive(Debug)]
pub struct RaiseOnDrop<'a>(pub &'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs `serve` on another thread for as long as `wait` takes.
pub fn alongside<T>(
    serve: impl FnOnce(&AtomicBool) -> Result<()> + Send,
    wait: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let (server, raise) = (scope.spawn(move || serve(over)), RaiseOnDrop(over));
        let outcome = wait();
        drop(raise);
        join(server).and(outcome)
    })
}
