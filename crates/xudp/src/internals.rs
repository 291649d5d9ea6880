//! Switches for the project's own tests and benchmarks. They may change in any release.

use std::sync::atomic::Ordering::Relaxed;

use crate::{QueueHandle, UdpSocket};

/// While on, sends fill the rings and leave out the system call, so that a benchmark can keep the
/// kernel's work outside its clock. [`UdpSocket::flush`] makes the call.
pub fn hold_kicks(socket: &UdpSocket, on: bool) {
    for (queue, _) in socket
        .engine
        .fast()
        .into_iter()
        .flat_map(|fast| fast.queues())
    {
        queue.kicks_held.store(on, Relaxed);
    }
}

/// Charges the socket for `frames` on each queue, as if their redirects had failed.
pub fn lose_redirects(socket: &UdpSocket, frames: u32) {
    for (queue, slot) in socket
        .engine
        .fast()
        .into_iter()
        .flat_map(|fast| fast.queues())
    {
        queue.ledger.charge(slot, frames);
    }
}

/// Makes the system call that [`hold_kicks`] left out, on one queue. Unlike a flush it leaves the
/// sent frames for the next call to take back, as a driver does.
pub fn kick(handle: &QueueHandle) {
    let fast = handle.socket().engine.fast();
    for (queue, _) in fast.into_iter().flat_map(|fast| fast.queues()) {
        if Some(queue.id) == handle.queue() {
            let _ = queue.doorbell.kick();
        }
    }
}
