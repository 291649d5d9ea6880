//! One end of a link: a pinned thread that runs a tokio runtime.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use xudp_timing::Histogram;

pub struct Host {
    runtime: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Host {
    pub fn on(cpu: usize) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = thread::spawn(move || _ = runtime.block_on(stopped));
        let host = Self {
            runtime: handle,
            running: Some((stop, thread)),
        };
        host.run(async move { Ok(xudp_testbed::pin_to_cpu(cpu)?) })?;
        Ok(host)
    }

    /// Runs a task to its end. Those that it spawns go on until the host is dropped.
    pub fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (finished, outcome) = mpsc::channel();
        (self.runtime).spawn(async move { _ = finished.send(task.await) });
        let outcome = outcome.recv_timeout(Duration::from_secs(20));
        outcome.context("a round did not end; was a datagram lost?")?
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Times the turns of a loop, leaving out its first tenth.
pub struct Laps {
    warm: Instant,
    end: Instant,
    last: Instant,
    pub times: Histogram,
}

impl Laps {
    pub fn lasting(duration: Duration) -> Self {
        let (times, now) = (Histogram::new(), Instant::now());
        Self {
            warm: now + duration / 10,
            end: now + duration,
            last: now,
            times,
        }
    }

    /// Ends a turn, and returns whether there is time for another.
    pub fn lap(&mut self) -> bool {
        let start = std::mem::replace(&mut self.last, Instant::now());
        if start > self.warm {
            self.times.record((self.last - start).as_nanos() as u64);
        }
        self.last < self.end || self.times.is_empty()
    }
}

pub fn micros_at(percent: f64) -> impl Fn(&Histogram) -> f64 {
    move |times| times.percentile(percent) as f64 / 1e3
}
