//! One network namespace, as far as this process uses the fast path in it.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use xudp_host::{Host, Snapshot};

use super::interface::Interface;
use super::interface_ref::InterfaceRef;
use super::socket::{Followed, SocketControl};
use super::{attaching, opening};
use crate::datapath::Routing;
use crate::datapath::order::{GRACE, Resumption};
use crate::policy::{self, HostState};
use crate::process::fork::ForkedChildren;
use crate::process::lock;
use crate::types::interface::InterfaceRequest;
use crate::{Path, Reason, ReasonKind};

/// How long after a look at the host the fast path may go on without another. A rule that comes
/// while the process is stopped acts within this time, and a control thread that is kept waiting
/// for longer costs speed.
pub(super) const LEASE: Duration = Duration::from_millis(750);
/// The sockets whose readers wait through one grace period together.
const RESUMED_AT_ONCE: usize = 256;

/// `None` once the socket has closed. Its owner closes it, whoever has borrowed the entry.
pub(crate) type SocketEntry = Arc<Mutex<Option<SocketControl>>>;

pub(crate) struct Namespace {
    pub id: u64,
    pub routing: Arc<Routing>,
    pub children: ForkedChildren,
    pub sockets: Mutex<HashMap<u64, SocketEntry>>,
    /// Those of them that can share their port, by the kernel's cookie.
    pub sharers: Mutex<HashMap<u64, SocketEntry>>,
    /// Why the interfaces that sockets wait for are not open.
    pub unopened: Mutex<Vec<(InterfaceRequest, Reason)>>,
    /// The NICs that our program was taken off, and that wait for `xudp attach`.
    pub taken_off: Mutex<Vec<u32>>,
    /// A socket may be waiting for an interface to open.
    pub may_be_waiting: AtomicBool,
    /// A disconnect may have left a socket without a port.
    pub may_be_unbound: AtomicBool,
    /// The NICs that have xudp's resident program.
    prepared: Mutex<Vec<u32>>,
    /// A socket may be waiting for the firewall to be read or judged.
    pub may_be_unjudged: AtomicBool,
    /// A socket may be diverted, though it could receive on the fast path.
    may_be_diverted: AtomicBool,
    diversions_seen: AtomicU64,
    /// An entry stays until its interface has finished closing.
    interfaces: Mutex<Vec<Arc<Interface>>>,
    followed: Mutex<Arc<Followed>>,
    /// Held while interfaces and sockets follow. It guards the snapshot's version that they last did.
    following: Mutex<u64>,
    /// Held while an interface opens, which may take seconds.
    opening: Mutex<()>,
}

impl Namespace {
    /// `now` is a time before `host` was opened.
    pub fn new(id: u64, host: Host, now: u64) -> io::Result<Self> {
        let state = HostState {
            snapshot: host.snapshot(),
            faults: Vec::new(),
            chosen: Vec::new(),
            has_hidden_policy: false,
        };
        let namespace = Self {
            id,
            children: ForkedChildren::new()?,
            sockets: Mutex::default(),
            sharers: Mutex::default(),
            unopened: Mutex::default(),
            taken_off: Mutex::default(),
            may_be_waiting: AtomicBool::new(false),
            may_be_unbound: AtomicBool::new(false),
            prepared: Mutex::default(),
            may_be_unjudged: AtomicBool::new(false),
            may_be_diverted: AtomicBool::new(false),
            diversions_seen: AtomicU64::new(0),
            interfaces: Mutex::default(),
            following: Mutex::new(state.snapshot.version()),
            followed: Mutex::new(Arc::new(Followed {
                host: state,
                interfaces: Vec::new(),
            })),
            opening: Mutex::new(()),

            routing: Arc::new(Routing::new(host)),
        };
        namespace.renew_lease(now);
        namespace.find_prepared();
        Ok(namespace)
    }

    pub fn followed(&self) -> Arc<Followed> {
        Arc::clone(&lock(&self.followed))
    }

    pub fn interfaces(&self) -> Vec<Arc<Interface>> {
        let mut interfaces = lock(&self.interfaces);
        interfaces.retain(|interface| !interface.has_closed.load(SeqCst));
        interfaces.clone()
    }

    pub fn entries(&self) -> Vec<SocketEntry> {
        lock(&self.sockets).values().cloned().collect()
    }

    /// Lets the fast path go on for a while after `looked_at`, a time before all was last followed.
    pub fn renew_lease(&self, looked_at: u64) {
        self.routing.set_lease(lease_from(looked_at));
        self.interfaces()
            .iter()
            .for_each(|interface| self.pass_lease_to(interface));
    }

    fn pass_lease_to(&self, interface: &Interface) {
        interface.renew_lease(match self.routing.lease() {
            u64::MAX => u64::MAX,
            lease => lease.wrapping_add_signed(-self.routing.clock_offset),
        });
    }

    /// Catches up with the kernel's events. Returns whether it could.
    pub fn refresh(&self) -> bool {
        let outcome = self.routing.host.refresh();
        self.follow(self.routing.host.take_translation_change());
        outcome
            .inspect_err(|error| log::debug!("cannot follow the network's state for now: {error}"))
            .is_ok()
    }

    /// Brings the interfaces and then the sockets in line with the newest snapshot. `is_stale` says
    /// that something else has changed.
    pub fn follow(&self, is_stale: bool) {
        let mut version = lock(&self.following);
        let (snapshot, last) = (self.routing.host.snapshot(), self.followed());
        if std::mem::replace(&mut *version, snapshot.version()) != snapshot.version() {
            self.routing.outdate_next_hops();
        }
        // A refusal that a known policy explains is no news.
        let is_refused = self.routing.take_refused_sample()
            && snapshot.policy_version() == last.host.snapshot.policy_version();
        // One that has closed is no longer chosen.
        let has_closed = last
            .interfaces
            .iter()
            .any(|interface| interface.has_closed.load(SeqCst));
        if !is_stale
            && !is_refused
            && !has_closed
            && only_neighbours_differ(&snapshot, &last.host.snapshot)
        {
            return;
        }
        let mut interfaces = self.interfaces();
        let fault = |interface: &Arc<Interface>| {
            Some((interface.index, interface.follow(&snapshot).err()?))
        };
        let mut faults: Vec<_> = interfaces.iter().filter_map(fault).collect();
        let gone: Vec<_> = interfaces
            .extract_if(.., |interface| interface.gone.get().is_some())
            .collect();
        faults.retain(|fault| gone.iter().all(|interface| interface.index != fault.0));
        let has_hidden_policy = is_refused || last.host.has_hidden_policy;
        let mut chosen = lock(&self.prepared).clone();
        chosen.extend(interfaces.iter().map(|interface| interface.index));
        let followed = Arc::new(Followed {
            host: HostState {
                snapshot,
                faults,
                chosen,
                has_hidden_policy,
            },
            interfaces,
        });
        *lock(&self.followed) = Arc::clone(&followed);
        for entry in self.entries() {
            if let Some(socket) = &mut *lock(&entry) {
                self.update(socket);
            }
        }
        for interface in &followed.interfaces {
            if interface.with(|open| open.table.admit_addresses()) == Some(true) {
                // After a failure, those addresses' datagrams take the kernel.
                let _ = interface.follow(&followed.host.snapshot);
            }
        }
        gone.iter().for_each(|interface| self.retire(interface));
    }

    /// Looks for the NICs that `xudp attach` has prepared.
    pub fn find_prepared(&self) {
        let mut known = lock(&self.prepared);
        let snapshot = self.routing.host.snapshot();
        let found = attaching::prepared(&snapshot);
        let has_changed = std::mem::replace(&mut *known, found.clone()) != found;
        drop(known);
        if has_changed {
            self.follow(true);
        }
    }

    /// Makes one socket follow, after a change of the host or of its own.
    pub fn update(&self, socket: &mut SocketControl) {
        socket.follow(&self.followed());
        self.note_needs(socket);
    }

    /// Has the control thread see to what the socket still lacks.
    pub fn note_needs(&self, socket: &SocketControl) {
        if !socket.wanted.is_empty() {
            self.may_be_waiting.store(true, SeqCst);
        }
        if socket.state.options.local.port() == 0 {
            self.may_be_unbound.store(true, SeqCst);
        }
        if socket.awaits_firewall {
            self.may_be_unjudged.store(true, SeqCst);
        }
        if Resumption::is_due(&socket.waiter.datapath) {
            self.may_be_diverted.store(true, SeqCst);
        }
    }

    fn retire(&self, interface: &Arc<Interface>) {
        InterfaceRef::new(interface).inspect(|last| last.keep(false));
        // Unlike a removed NIC, this one still has our sockets on its queues.
        if interface
            .gone
            .get()
            .is_some_and(|reason| reason.kind() != ReasonKind::InterfaceMissing)
        {
            lock(&self.taken_off).push(interface.index);
            interface.close();
        }
        // A new NIC may get the same index, and must not find this one.
        lock(&self.interfaces).retain(|other| !Arc::ptr_eq(other, interface));
    }

    /// Ends the diversions whose cause has gone, for the sockets whose readers have not.
    pub fn resume_diverted(&self) {
        let diversions = self
            .interfaces()
            .iter()
            .map(|interface| interface.tables.diversions())
            .fold(0, u64::wrapping_add);
        let are_new = self.diversions_seen.swap(diversions, SeqCst) != diversions;
        // Also keeps a second caller from returning before the first has finished.
        let _one_at_a_time = lock(&self.following);
        if !self.may_be_diverted.swap(false, SeqCst) && !are_new {
            return;
        }
        let is_due = |socket: &Option<SocketControl>| {
            socket
                .as_ref()
                .is_some_and(|socket| Resumption::is_due(&socket.waiter.datapath))
        };
        let mut due = self.entries();
        due.retain(|entry| is_due(&lock(entry)));
        for entries in due.chunks(RESUMED_AT_ONCE) {
            let sockets: Vec<_> = entries.iter().map(|entry| lock(entry)).collect();
            let begun = sockets
                .iter()
                .filter_map(|socket| Resumption::begin(&socket.as_ref()?.waiter.datapath));
            let resumptions: Vec<_> = begun.collect();
            if !resumptions.is_empty() {
                std::thread::sleep(GRACE);
            }
            drop(resumptions);
            if sockets.iter().any(|socket| is_due(socket)) {
                self.may_be_diverted.store(true, SeqCst);
            }
        }
    }

    /// Opens the NICs, on common memory if there are several. One alone may be open already.
    pub fn open(&self, requests: &[InterfaceRequest]) -> Result<Vec<InterfaceRef>, Reason> {
        if let Some(open) = self.find_open(requests)? {
            return Ok(vec![open]);
        }
        let _one_at_a_time = lock(&self.opening);
        if let Some(open) = self.find_open(requests)? {
            return Ok(vec![open]);
        }
        self.refresh();
        let opened = opening::open(self.id, &self.routing, requests)?;
        // An attach raises no event.
        let _ = self.routing.host.recheck();
        for interface in &opened {
            lock(&self.interfaces).push(Arc::clone(interface));
            lock(&self.taken_off).retain(|&index| index != interface.index);
            self.pass_lease_to(interface);
        }
        self.follow(true);
        Ok(opened)
    }

    /// If one of the interfaces is closing, this waits until it has closed.
    fn find_open(&self, requests: &[InterfaceRequest]) -> Result<Option<InterfaceRef>, Reason> {
        let snapshot = self.routing.host.snapshot();
        for request in requests {
            let nic = policy::find_link(&snapshot, &request.name)?;
            while let Some(listed) = self
                .interfaces()
                .into_iter()
                .find(|interface| interface.index == nic.index)
            {
                let is_followed = self
                    .followed()
                    .interfaces
                    .iter()
                    .any(|known| Arc::ptr_eq(known, &listed));
                match InterfaceRef::new(&listed).filter(|_| is_followed) {
                    Some(open) => return open.check_request(request).map(|()| Some(open)),
                    None => std::thread::sleep(Duration::from_millis(1)),
                }
            }
        }
        Ok(None)
    }

    pub fn note_unopened(&self, request: &InterfaceRequest, reason: Reason) {
        let mut unopened = lock(&self.unopened);
        unopened.retain(|(known, _)| known != request);
        unopened.push((request.clone(), reason));
    }

    pub fn path_of(&self, socket: &SocketControl) -> Path {
        socket.path(&self.followed().host, |request| self.why_unopened(request))
    }

    fn why_unopened(&self, request: &InterfaceRequest) -> Reason {
        let snapshot = self.routing.host.snapshot();
        let taken_off = snapshot
            .link_by_name(&request.name)
            .filter(|nic| nic.xdp_program.is_none() && lock(&self.taken_off).contains(&nic.index));
        if let Some(nic) = taken_off {
            return attaching::taken_off(nic);
        }
        let known = lock(&self.unopened)
            .iter()
            .find(|(known, _)| known == request)
            .map(|(_, reason)| reason.clone());
        known.unwrap_or_else(|| {
            Reason::new(
                ReasonKind::LinkDown,
                format!("{} is being opened", request.name),
            )
        })
    }
}

fn lease_from(looked_at: u64) -> u64 {
    // On a busy host an emulated tick outlasts the lease, and tests count each datagram's path.
    #[cfg(feature = "unstable-internals")]
    {
        static IS_ENDLESS: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            crate::types::settings::variable("XUDP_TEST_ENDLESS_LEASE").is_some()
        });
        if *IS_ENDLESS {
            return u64::MAX;
        }
    }
    looked_at + LEASE.as_nanos() as u64
}

fn only_neighbours_differ(new: &Snapshot, old: &Snapshot) -> bool {
    new.version() == old.version()
        || new.routing_version() == old.routing_version()
            && new.policy_version() == old.policy_version()
            && new.links() == old.links()
            && new.addresses() == old.addresses()
}
