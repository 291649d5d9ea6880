//! The end that receives.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use xudp::{Message, QueueHandle, RecvMeta, UdpSocket};

use super::format::{CONTROL_LEN, Packet, Question};
use super::tally::Tally;
use super::{Measured, Seen};
use crate::rr::unless_idle;

const BATCH: usize = 64;

/// Rides out some milliseconds without a CPU, where `net.core.rmem_max` allows it.
const RECEIVE_BUFFER: usize = 4 << 20;

/// How soon an idle sink notices that it should stop.
const WAIT: Duration = Duration::from_millis(50);

/// A step that its sender has declared over.
#[derive(Clone, Copy, Debug)]
pub struct Finished {
    /// The sender's first flow.
    pub sender: SocketAddr,
    /// What it says that it sent, and what arrived.
    pub measured: Measured,
}

/// Keeps each queue's lock on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Lane(Mutex<Tally>);

/// Counts floods, with a thread for each queue.
pub struct Sink {
    socket: UdpSocket,
    lanes: Vec<Lane>,
    /// The steps that were reported lately, since a last question may be repeated.
    reported: Mutex<VecDeque<u32>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sink {
    /// Takes over a bound socket.
    pub fn new(socket: UdpSocket) -> Result<Self> {
        socket.set_read_timeout(Some(WAIT))?;
        socket.set_write_timeout(Some(WAIT))?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
        let handles = socket.try_clone()?.split();
        Ok(Self {
            socket,
            lanes: handles.iter().map(|_| Lane::default()).collect(),
            reported: Mutex::default(),
        })
    }

    /// The socket, for its path and counters.
    pub fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    /// The datagrams of floods so far, and those of no flood.
    pub fn totals(&self) -> (u64, u64) {
        self.lanes.iter().fold((0, 0), |sums, lane| {
            let tally = lock(&lane.0);
            (sums.0 + tally.datagrams, sums.1 + tally.foreign)
        })
    }

    /// Receives until `stop` is raised, and calls `report` once for each step that ends.
    ///
    /// The threads take `cpus` in turn. Without any, those of the fast path go near the NIC.
    pub fn run(
        &self,
        cpus: &[usize],
        stop: &AtomicBool,
        report: impl Fn(Finished) + Sync,
    ) -> Result<()> {
        let (failed, report) = (&AtomicBool::new(false), &report);
        let handles = self.socket.try_clone()?.split();
        thread::scope(|scope| {
            let start = |(position, (mut handle, lane)): (usize, (QueueHandle, _))| {
                let mut work = move || {
                    match cpus.iter().cycle().nth(position) {
                        Some(&cpu) => xudp_testbed::pin_to_cpu(cpu)?,
                        None if handle.queue().is_some() => drop(handle.pin_thread()?),
                        None => {}
                    }
                    let running = || !stop.load(Relaxed) && !failed.load(Relaxed);
                    self.drain(&mut handle, lane, running, report)
                };
                scope.spawn(move || work().inspect_err(|_| failed.store(true, Relaxed)))
            };
            let lanes = handles.into_iter().zip(&self.lanes).enumerate();
            let threads: Vec<_> = lanes.map(start).collect();
            threads.into_iter().try_for_each(crate::threads::join)
        })
    }

    fn drain(
        &self,
        handle: &mut QueueHandle,
        lane: &Lane,
        running: impl Fn() -> bool,
        report: &impl Fn(Finished),
    ) -> Result<()> {
        // Only the head of a datagram says anything.
        let mut heads = [[0; CONTROL_LEN]; BATCH];
        let mut buffers = heads.each_mut().map(|head| IoSliceMut::new(head));
        let mut meta = [RecvMeta::default(); BATCH];
        let mut questions = Vec::with_capacity(BATCH);
        while running() {
            let received = unless_idle(handle.recv_batch(&mut buffers, &mut meta));
            let count = received.context("receiving a flood")?.unwrap_or(0);
            let mut tally = lock(&lane.0);
            for (head, meta) in buffers.iter().zip(&meta[..count]) {
                match Packet::decode(&head[..meta.len()]) {
                    Some(Packet::Data {
                        step,
                        flow,
                        sequence,
                    }) => tally.note(step, flow, sequence),
                    Some(Packet::Question(question)) => questions.push((question, *meta)),
                    _ => tally.foreign += 1,
                }
            }
            drop(tally);
            for (question, meta) in questions.drain(..) {
                let Question { step, number, .. } = question;
                let lanes = self.lanes.iter().map(|lane| lock(&lane.0).seen(step));
                let seen = lanes.fold(Seen::default(), |sum, seen| sum + seen);
                if question.last && self.is_news(step) {
                    report(finished(question, seen, meta.peer()));
                }
                let answer = Packet::Answer { step, number, seen }.encode();
                // The sender asks again if this is lost.
                let _ = handle.send_batch(&[Message::reply(&answer, &meta)]);
            }
        }
        Ok(())
    }

    fn is_news(&self, step: u32) -> bool {
        let mut reported = lock(&self.reported);
        let news = !reported.contains(&step);
        if news {
            reported.truncate(63);
            reported.push_front(step);
        }
        news
    }
}

fn finished(question: Question, seen: Seen, sender: SocketAddr) -> Finished {
    Finished {
        sender,
        measured: Measured {
            frame_size: question.frame_size,
            sent: question.sent,
            elapsed: Duration::from_nanos(question.nanos),
            seen,
        },
    }
}
