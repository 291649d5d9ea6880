//! The thread that follows a namespace's links, routes, neighbours and firewall.

use std::io;
use std::sync::Weak;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::time::{ClockId, clock_gettime};

use super::network::Network;
use super::process;

/// How often it looks at what raises no event. Changes are promised to act within 100 ms.
const TICK: Duration = Duration::from_millis(40);
/// How often it reads route exceptions and sysctls unprompted: as soon and as late as that.
const TICKS_PER_RECHECK: [u64; 2] = [2, 25];
/// The CPU time per tick that this may take. With large routing tables it is therefore done less often.
const RECHECK_SHARE: Duration = Duration::from_micros(400);
/// How long a redirected frame may take to reach its ring before it counts as lost. It takes
/// microseconds, but a hypervisor may stop a CPU in between.
const TICKS_PER_AUDIT: u64 = 10;

/// The thread ends within a tick of the network's last user.
pub(super) fn start(network: Weak<Network>) -> io::Result<()> {
    process::spawn_helper("xudp-monitor", move || {
        let mut monitor = Monitor {
            next_tick: Instant::now() + TICK,
            ticks: 0,
            route_errors: 0,
            recheck_at: 0,
        };
        while let Some(network) = network.upgrade() {
            monitor.turn(&network);
        }
    })
    .map(drop)
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

struct Monitor {
    next_tick: Instant,
    ticks: u64,
    route_errors: u64,
    /// The tick of the next recheck.
    recheck_at: u64,
}

impl Monitor {
    fn turn(&mut self, network: &Network) {
        let until_tick = self.next_tick.saturating_duration_since(Instant::now());
        // Whatever ends the wait, the answer is to look.
        let _ = ppoll(
            &mut [PollFd::new(network.host.events(), PollFlags::POLLIN)],
            Some(until_tick.into()),
            None,
        );
        let _borrowing_devices = crate::lock(&network.monitoring);
        if Instant::now() >= self.next_tick {
            self.tick(network);
            self.next_tick = Instant::now() + TICK;
        }
        network.refresh();
    }

    fn tick(&mut self, network: &Network) {
        self.ticks += 1;
        let devices = network.devices();
        let route_errors = devices
            .iter()
            .map(|device| device.route_errors())
            .fold(0, u64::wrapping_add);
        let saw_error = std::mem::replace(&mut self.route_errors, route_errors) != route_errors;
        let outcome = if saw_error || self.ticks >= self.recheck_at {
            let (before, outcome) = (cpu_time(), network.host.recheck());
            let ticks =
                (cpu_time().saturating_sub(before).as_nanos() / RECHECK_SHARE.as_nanos()) as u64;
            let [soonest, latest] = TICKS_PER_RECHECK;
            // XDP counts a message before the kernel has acted on it, hence the second look.
            self.recheck_at = self.ticks
                + if saw_error {
                    1
                } else {
                    ticks.clamp(soonest, latest)
                };
            outcome
        } else {
            network.host.recheck_firewall()
        };
        if let Err(error) = outcome {
            log::debug!("cannot recheck the network's state for now: {error}");
        }
        devices.iter().for_each(|device| device.check_up());
        devices
            .iter()
            .for_each(|device| device.poller.notice(&device.queues));
        for queue in devices.iter().flat_map(|device| device.queues.iter()) {
            queue.doorbell.wake_receiver();
            if self.ticks.is_multiple_of(TICKS_PER_AUDIT) {
                queue.audit();
            }
        }
    }
}
