//! Keeps a snapshot in step with the kernel.
//!
//! Neighbours are patched from their events. Any other event only marks tables as outdated, to be
//! dumped again, because the kernel removes routes silently when a link, an address or a next-hop
//! object goes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{
    NETLINK_ROUTE, RTM_DELNEIGH, RTM_DELROUTE, RTM_DELRULE, RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE,
};

use crate::device::describe::{describe, describe_vlan_sources};
use crate::device::members::describe_bonds;
use crate::os::error::Error;
use crate::os::netlink::Netlink;
use crate::os::procfs::SysctlFiles;
use crate::policy::watch::Watch;
use crate::routing::class::Classes;
use crate::snapshot::{Changes, Snapshot};
use crate::tables::address::{self, Addresses, Label};
use crate::tables::fdb::{self, Fdb, Place};
use crate::tables::fib::{self, Exception, Fib};
use crate::tables::link::{self, Link};
use crate::tables::neighbour::Update;

const GROUPS: [u32; 14] = [
    libc::RTNLGRP_TC,
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_IFINFO,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_BRVLAN,
];

const RTM_NEWCHAIN: u16 = 100;
const RTM_DELCHAIN: u16 = 101;

/// Tables with too many routes are counted again after this many times as long as the count took,
/// so that a router's stream of updates costs at most about 5% of a core.
const RECOUNT_PAUSE: u32 = 20;
/// For a count during which the process was stopped or starved.
const LONGEST_RECOUNT_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default)]
struct Outdated {
    /// With the sysctls.
    links: bool,
    addresses: bool,
    /// With the rules and next-hop objects.
    routes: bool,
    /// With the address labels.
    exceptions: bool,
    /// With the forwarding databases.
    neighbours: bool,
    /// Queueing disciplines and filters.
    tc: bool,
}

impl Outdated {
    const ALL: Self = Self {
        links: true,
        addresses: true,
        routes: true,
        exceptions: true,
        neighbours: true,
        tc: true,
    };
}

pub(crate) struct Follower {
    events: Netlink,
    dumps: Netlink,
    sysctls: SysctlFiles,
    pub policy: Watch,

    snapshot: Snapshot,
    exceptions: Option<Vec<Exception>>,
    labels: Vec<Label>,

    outdated: Outdated,
    /// When the routes must be dumped again, even without an event.
    routes_due: Option<Instant>,
    /// While there are too many routes, they are not counted again before this.
    next_count: Instant,
    changes: Changes,
}

impl Follower {
    pub fn open() -> Result<Self, Error> {
        // Subscribing comes before dumping, so that nothing falls between the two.
        let mut follower = Self {
            events: Netlink::subscribe(NETLINK_ROUTE, &GROUPS)
                .map_err(Error::during("subscribe to routing events"))?,
            dumps: Netlink::open(NETLINK_ROUTE).map_err(Error::during("open a netlink socket"))?,
            sysctls: SysctlFiles::open()
                .map_err(Error::during("open the settings in /proc/sys/net/ipv4"))?,
            policy: Watch::open().map_err(Error::during("watch the packet policy"))?,
            snapshot: Snapshot::empty(),
            exceptions: None,
            labels: Vec::new(),
            outdated: Outdated::ALL,
            routes_due: None,
            next_count: Instant::now(),
            changes: Changes {
                routes: true,
                ..Changes::default()
            },
        };
        follower
            .catch_up()
            .map_err(Error::during("read the links, routes and neighbours"))?;
        follower.conclude();
        Ok(follower)
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn event_sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.policy.event_sources().chain([self.events.as_fd()])
    }

    pub fn take_events(&mut self) {
        self.policy.take_events();
        let complete = self.events.drain(|event| match event.kind {
            RTM_NEWNEIGH | RTM_DELNEIGH => {
                if let Some(update) = Update::parse(event.body, event.kind == RTM_DELNEIGH) {
                    let Snapshot {
                        fib, neighbours, ..
                    } = &mut self.snapshot;
                    self.changes.routes |= fib.rival_routers.binary_search(&update.ip).is_ok()
                        && !neighbours.stays_usable(&update);
                    self.changes.neighbours |= neighbours.apply(&update);
                } else if let Some(update) =
                    fdb::Update::parse(event.body, event.kind == RTM_DELNEIGH)
                {
                    let places @ [old, new] = self.snapshot.fdb.apply(&update);
                    self.changes.neighbours |= old != new;
                    self.changes.policy |= old != new && places.contains(&Some(Place::Host));
                }
            }
            // A request to a resolver daemon.
            libc::RTM_GETNEIGH => {}
            RTM_NEWROUTE | RTM_DELROUTE | RTM_NEWRULE | RTM_DELRULE => self.outdated.routes = true,
            libc::RTM_NEWQDISC..=libc::RTM_GETACTION | RTM_NEWCHAIN | RTM_DELCHAIN => {
                self.outdated.tc = true
            }
            _ => {
                self.outdated = Outdated {
                    neighbours: self.outdated.neighbours,
                    ..Outdated::ALL
                }
            }
        });
        if !complete {
            self.outdated = Outdated::ALL;
        }
    }

    pub fn suspect_silent_changes(&mut self) {
        self.outdated.links = true;
        self.outdated.exceptions = true;
        self.outdated.routes |= self.routes_due.is_some_and(|due| due <= Instant::now());
    }

    pub fn recheck_policy(&mut self) {
        self.policy.recheck(&self.snapshot.links);
    }

    /// Dumps what is outdated. What fails stays outdated.
    pub fn catch_up(&mut self) -> io::Result<()> {
        let outcome = self.reload_outdated();
        self.policy.catch_up(&self.snapshot.links);
        outcome
    }

    fn reload_outdated(&mut self) -> io::Result<()> {
        // Links come first. The kernel announces a change before it removes the routes concerned,
        // and dumps routes without its lock; but our ethtool calls wait for that lock.
        if self.outdated.links {
            self.reload_links()?;
            self.outdated.links = false;
        }
        if self.outdated.tc {
            self.policy
                .reload_tc(&mut self.dumps, &self.snapshot.links)?;
            self.outdated.tc = false;
        }
        if self.outdated.addresses {
            self.changes.addresses |= replace_shared(
                &mut self.snapshot.addresses,
                Addresses::dump(&mut self.dumps)?,
            );
            self.outdated.addresses = false;
        }
        if self.outdated.routes {
            self.reload_routes()?;
            (self.outdated.routes, self.outdated.exceptions) = (false, true);
        }
        if self.outdated.exceptions {
            self.reload_exceptions()?;
            self.outdated.exceptions = false;
        }
        if self.outdated.neighbours {
            self.changes.neighbours |= self.snapshot.neighbours.reload(&mut self.dumps)?;
            self.changes.routes |= !self.snapshot.fib.rival_routers.is_empty();
            self.reload_fdb()?;
            self.outdated.neighbours = false;
        }
        Ok(())
    }

    /// Makes the snapshot whole, and returns the changes since the last call.
    pub fn conclude(&mut self) -> Changes {
        let snapshot = &mut self.snapshot;
        let mut changes = std::mem::take(&mut self.changes);
        if let Some(findings) = self.policy.take_findings(&snapshot.links) {
            changes.policy |= replace_shared(&mut snapshot.findings, findings);
        }
        changes.policy |= changes.links || changes.addresses;
        snapshot.policy_version += u64::from(changes.policy);
        changes.routes |= changes.addresses;
        if changes.routes {
            let classes = Classes::new(
                &snapshot.fib,
                self.exceptions.as_deref(),
                &snapshot.addresses.list,
                &self.labels,
            );
            snapshot.classes = Arc::new(classes);
            snapshot.routing_version += 1;
        }
        snapshot.version += u64::from(changes.any());
        changes
    }

    fn reload_links(&mut self) -> io::Result<()> {
        self.changes.routes |= replace(&mut self.snapshot.sysctls, self.sysctls.read()?);
        let mut links = link::dump(&mut self.dumps)?;
        for link in &mut links {
            let previous = self.snapshot.link(link.index);
            describe(self.events.as_fd(), link, previous);
        }
        describe_bonds(self.events.as_fd(), &mut links);
        describe_vlan_sources(&mut links);
        let is_renamed = |link: &Link| {
            self.snapshot
                .link(link.index)
                .is_some_and(|old| old.name != link.name)
        };
        if links.iter().any(is_renamed) {
            self.policy.note_renamed_link();
        }
        let digest = |link: &Link| link.routing_digest;
        self.changes.routes |= links
            .iter()
            .map(digest)
            .ne(self.snapshot.links.iter().map(digest));
        if replace_shared(&mut self.snapshot.links, links) {
            (self.changes.links, self.outdated.tc) = (true, true);
        }
        Ok(())
    }

    fn reload_fdb(&mut self) -> io::Result<()> {
        let fdb = match self.snapshot.links.iter().any(|link| link.bridge.is_some()) {
            true => Fdb::dump(&mut self.dumps)?,
            false => Fdb::default(),
        };
        if replace_shared(&mut self.snapshot.fdb, fdb) {
            (self.changes.neighbours, self.changes.policy) = (true, true);
        }
        Ok(())
    }

    fn reload_routes(&mut self) -> io::Result<()> {
        let start = Instant::now();
        let fib;
        if self.snapshot.fib.overfull && start < self.next_count {
            (fib, self.routes_due) = (Fib::dump_overfull(&mut self.dumps)?, Some(self.next_count));
        } else {
            (fib, self.routes_due) = Fib::dump(&mut self.dumps)?;
            self.next_count = start + LONGEST_RECOUNT_PAUSE.min(start.elapsed() * RECOUNT_PAUSE);
        }
        // Of routes that we do not keep, any may have changed.
        self.changes.routes |= fib.overfull;
        if replace_shared(&mut self.snapshot.fib, fib) {
            (self.changes.routes, self.changes.policy) = (true, true);
            self.snapshot.fib_version += 1;
        }
        Ok(())
    }

    fn reload_exceptions(&mut self) -> io::Result<()> {
        // To list the exceptions, the kernel walks all routes.
        let exceptions = if self.snapshot.fib.overfull {
            None
        } else {
            fib::dump_exceptions(&mut self.dumps)?
        };
        self.changes.routes |= replace(&mut self.exceptions, exceptions);
        self.changes.routes |= replace(&mut self.labels, address::dump_labels(&mut self.dumps)?);
        Ok(())
    }
}

/// Returns whether the value is a different one.
fn replace<T: PartialEq>(slot: &mut T, value: T) -> bool {
    std::mem::replace(slot, value) != *slot
}

fn replace_shared<T: PartialEq>(slot: &mut Arc<T>, value: T) -> bool {
    let differs = **slot != value;
    if differs {
        *slot = Arc::new(value);
    }
    differs
}
