use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::error::Error;
use crate::follower::Follower;
use crate::netlink::Netlink;
use crate::route::{self, Route, RouteQuery};
use crate::snapshot::{Changes, Snapshot};

/// Follows one network namespace, and keeps it alive.
///
/// Once it is open, every method works from any thread, in any namespace, with no capability. See
/// [`Firewall`](crate::Firewall) for what a thread without `CAP_NET_ADMIN` cannot see. A forked
/// child shares the sockets and must not use its copy: it would take the parent's events.
pub struct Host {
    events: Epoll,
    follower: Mutex<Follower>,
    published: Mutex<Arc<Snapshot>>,
    /// A socket of its own, so that a query never waits for a dump.
    queries: Mutex<Netlink>,
}

impl Host {
    /// Starts to follow the namespace of the calling thread.
    pub fn open() -> Result<Self, Error> {
        let follower = Follower::open()?;
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(Error::during("create an epoll set"))?;
        for source in follower.event_sources() {
            events
                .add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))
                .map_err(Error::during("watch a netlink socket"))?;
        }
        let queries =
            Netlink::open(libc::NETLINK_ROUTE).map_err(Error::during("open a netlink socket"))?;
        Ok(Self {
            events,
            published: Mutex::new(Arc::new(follower.snapshot().clone())),
            follower: Mutex::new(follower),
            queries: Mutex::new(queries),
        })
    }

    /// The latest snapshot. It makes no system call and never waits for a refresh.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        lock(&self.published).clone()
    }

    /// A descriptor that polls readable while [`refresh`](Self::refresh) has events to apply.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.events.0.as_fd()
    }

    /// Applies all events that were queued before the call. With none, it costs one system call.
    ///
    /// It waits for no event, but does wait for another thread's refresh. After an error, the next
    /// refresh or recheck does what was left undone.
    pub fn refresh(&self) -> io::Result<Changes> {
        self.update(|follower| {
            if self
                .events
                .wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)
                != Ok(0)
            {
                follower.take_events();
            }
            follower.catch_up()
        })
    }

    /// Reads again what changes without an event: path MTUs and redirects, expired routes,
    /// sysctls, address labels, queue counts, offloads, XDP programs and legacy iptables.
    ///
    /// Call it about once a second, and after an ICMP error.
    pub fn recheck(&self) -> io::Result<Changes> {
        self.update(|follower| {
            follower.recheck_firewall();
            follower.suspect_silent_changes();
            follower.catch_up()
        })
    }

    /// The part of [`recheck`](Self::recheck) that reads legacy iptables. It takes microseconds.
    pub fn recheck_firewall(&self) -> io::Result<Changes> {
        self.update(|follower| {
            follower.recheck_firewall();
            Ok(())
        })
    }

    /// Asks the kernel how it would send a UDP datagram. Its refusal, such as `ENETUNREACH`, is
    /// the error.
    ///
    /// To keep an answer for a class, take the snapshot first: an answer newer than the snapshot
    /// is then outdated by the next routing version.
    pub fn route(&self, query: &RouteQuery) -> io::Result<Route> {
        route::ask(&mut lock(&self.queries), query, &self.snapshot())
    }

    /// Publishes what `step` achieved, even if it failed half-way.
    fn update(&self, step: impl FnOnce(&mut Follower) -> io::Result<()>) -> io::Result<Changes> {
        let mut follower = lock(&self.follower);
        let outcome = step(&mut follower);
        let changes = follower.conclude();
        if changes.any() {
            let next = Arc::new(follower.snapshot().clone());
            // Freed only after the lock is released: it may hold large tables.
            let _previous = std::mem::replace(&mut *lock(&self.published), next);
        }
        outcome.map(|()| changes)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("version", &self.snapshot().version)
            .finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
