//! The thread that follows a namespace, and keeps its sockets in line with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::firewall::{self, Examiner};
use super::late::Opener;
use super::namespace::Namespace;
use super::route_errors::RouteErrors;
use super::sharing;
use crate::policy::Options;
use crate::process::capabilities::Peer;
use crate::process::{lock, monotonic_nanos};
use crate::twin::fallback::EVER_DUE;
use crate::{Reason, ReasonKind};

/// How often it looks at what must act within 100 ms, and raises no event.
const TICK: Duration = Duration::from_millis(40);
/// How often it asks for what must act within a second: BPF programs, legacy tables, sysctls and route
/// exceptions. That takes some 200 µs, which a spinning thread on the same CPU feels in its tail.
/// It also finds a carrier, whose event the kernel may hold back for a second.
const RECHECK: Duration = Duration::from_millis(200);
/// How long a redirected frame may take to reach its ring before it counts as lost. It takes
/// microseconds, but a hypervisor may stop a CPU in between.
const TICKS_PER_AUDIT: u64 = 10;
/// Between attempts to open an interface that sockets wait for.
const TICKS_PER_OPEN: u64 = 4;
/// Between sends that go through the twin to see if it refuses, while the policy cannot be asked for.
const TICKS_PER_SAMPLE: u64 = 20;

pub(crate) struct ControlThread {
    peer: Peer,
    next_tick: Instant,
    /// When the last recheck that succeeded began.
    rechecked: u64,
    ticks: u64,
    warnings_due: u64,
    route_errors: RouteErrors,
    opener: Opener,
    examiner: Examiner,
}

impl ControlThread {
    /// To be made by the application's thread that starts it.
    pub fn new() -> Self {
        Self {
            peer: Peer::current_thread(),
            next_tick: Instant::now() + TICK,
            rechecked: 0,
            ticks: 0,
            warnings_due: 0,
            route_errors: RouteErrors::default(),
            opener: Opener::default(),
            examiner: Examiner::new(),
        }
    }

    /// Waits for an event or the next tick, and acts on it.
    pub fn turn(&mut self, namespace: &Arc<Namespace>) {
        let until_tick = self.next_tick.saturating_duration_since(Instant::now());
        let events = PollFd::new(namespace.routing.host.events(), PollFlags::POLLIN);
        // Whatever ends the wait, the answer is to look.
        if ppoll(&mut [events], Some(until_tick.into()), None).is_err() {
            std::thread::sleep(until_tick);
        }
        self.peer.follow();
        if Instant::now() < self.next_tick {
            namespace.refresh();
        } else {
            self.tick(namespace);
            self.next_tick = Instant::now() + TICK;
        }
        self.examiner.start(namespace);
    }

    fn tick(&mut self, namespace: &Arc<Namespace>) {
        self.ticks += 1;
        let (now, interfaces) = (monotonic_nanos(), namespace.interfaces());
        let (routing, snapshot) = (&namespace.routing, namespace.routing.host.snapshot());
        if self
            .route_errors
            .call_for_recheck(&interfaces, &routing.host)
            | (now >= self.rechecked + RECHECK.as_nanos() as u64)
        {
            firewall::follow_mtu_reports(routing, &interfaces);
            match routing.host.recheck() {
                Ok(_) => self.rechecked = now,
                Err(error) => log::debug!("cannot recheck the network's state for now: {error}"),
            }
            namespace.find_prepared();
        }
        firewall::renew_entry_leases(routing);
        look_around(namespace);
        sharing::check(namespace, None);
        if namespace.refresh() {
            namespace.renew_lease(lease_start(now, self.rechecked));
        }
        namespace.resume_diverted();
        interfaces
            .iter()
            .for_each(|interface| interface.tend(self.ticks.is_multiple_of(TICKS_PER_AUDIT)));
        for interface in &interfaces {
            super::reports::answer(namespace, interface);
        }
        if self.ticks.is_multiple_of(TICKS_PER_SAMPLE) && snapshot.is_blind() {
            routing.ask_for_sample();
        }
        if self.ticks.is_multiple_of(TICKS_PER_OPEN) {
            self.opener.try_again(namespace);
        }
        let due = EVER_DUE.load(SeqCst);
        if std::mem::replace(&mut self.warnings_due, due) != due {
            warn_of_fallbacks(namespace);
        }
    }
}

/// Events were followed `now`, and the rest only at `rechecked`. If this thread never runs again, the
/// lease must still end within a second of that.
fn lease_start(now: u64, rechecked: u64) -> u64 {
    now.min(rechecked + RECHECK.as_nanos() as u64)
}

fn warn_of_fallbacks(namespace: &Namespace) {
    for entry in namespace.entries() {
        // The logger runs without the lock.
        let warning = lock(&entry)
            .as_mut()
            .and_then(|socket| socket.take_warning(|socket| namespace.path_of(socket)));
        warning.inspect(Reason::warn_once);
    }
}

/// Acts on what no snapshot shows: ports that sends have bound, forked children's claims, and NICs
/// that went and came back.
pub(crate) fn look_around(namespace: &Namespace) {
    if namespace.may_be_unbound.swap(false, SeqCst) {
        for entry in namespace.entries() {
            if let Some(socket) = lock(&entry)
                .as_mut()
                .filter(|socket| socket.state.options.local.port() == 0)
            {
                let options = Options::read(&socket.waiter.datapath.twin, false);
                socket.state.options = options.unwrap_or(socket.state.options);
                namespace.update(socket);
            }
        }
    }
    for id in namespace.children.claims() {
        let entry = lock(&namespace.sockets).get(&id).cloned();
        if let Some(socket) = entry
            .as_deref()
            .map(lock)
            .as_deref_mut()
            .and_then(Option::as_mut)
        {
            let text = "a forked child uses this socket too; bind after forking for the fast path";
            socket.state.veto = Some(Reason::new(ReasonKind::Forked, text));
            namespace.update(socket);
        }
    }
    if namespace
        .interfaces()
        .iter()
        .filter(|interface| interface.check_bound())
        .count()
        > 0
    {
        namespace.follow(true);
    }
}

/// For a caller that is about to describe a path, which must show all changes made before.
pub(crate) fn catch_up(namespace: &Namespace, shared_port: Option<u16>) {
    if let Err(error) = namespace.routing.host.recheck_policy() {
        log::debug!("cannot recheck the host's policy for now: {error}");
    }
    look_around(namespace);
    namespace.refresh();
    if shared_port.is_some() {
        sharing::check(namespace, shared_port);
    }
    namespace.resume_diverted();
}

#[test]
fn no_lease_outlasts_a_silent_change_by_a_second() {
    let rechecked = 5_000_000_000;
    for millis in [0, 40, 199, 390, 790, 60_000] {
        let start = lease_start(rechecked + millis * 1_000_000, rechecked);
        let end = Duration::from_nanos(start - rechecked) + super::namespace::LEASE;
        assert!(end <= Duration::from_millis(950), "{millis}: {end:?}");
    }
}
