//! Whether the namespace has rules that AF_XDP would bypass.

mod ipsec;
mod legacy;
mod mirror;
mod nftables;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, io};

use mirror::Mirror;

/// Something that filters or transforms packets in the kernel, and that AF_XDP would bypass.
///
/// Only a thread with `CAP_NET_ADMIN` can read rules. Without it, nftables and IPsec are still
/// followed through their events, if the host was opened with it. Legacy iptables raises no
/// events: a table that appears then counts as a firewall, but a rule added to a table that was
/// seen empty goes unnoticed until a thread with the capability rechecks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Firewall {
    /// An nftables table has a rule, or a base chain that drops by default.
    Nftables {
        /// The family and name of one such table, as in `inet filter`.
        table: Arc<str>,
    },
    /// A legacy table has a rule or does not accept by default, or it appeared and is unreadable.
    Iptables {
        /// Whether it belongs to ip6tables.
        ipv6: bool,
        /// The name of one such table.
        table: Arc<str>,
    },
    /// There is an IPsec policy, or the default policy blocks.
    Ipsec,
    /// There may be rules.
    Unknown {
        /// Why they cannot be read.
        cause: Arc<str>,
    },
}

impl Firewall {
    fn unreadable(what: &str, error: &io::Error) -> Self {
        let cause = match error.raw_os_error() {
            Some(libc::EPERM) => format!("reading {what} needs CAP_NET_ADMIN"),
            _ => format!("cannot read {what}: {error}"),
        };
        Self::Unknown {
            cause: cause.into(),
        }
    }
}

/// A noun phrase, to follow words such as "AF_XDP would bypass".
impl fmt::Display for Firewall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nftables { table } => {
                write!(f, "nftables rules (table {})", table.escape_debug())
            }
            Self::Iptables { ipv6: false, table } => {
                write!(f, "legacy iptables rules (table {table})")
            }
            Self::Iptables { ipv6: true, table } => {
                write!(f, "legacy ip6tables rules (table {table})")
            }
            Self::Ipsec => f.write_str("IPsec policies"),
            Self::Unknown { cause } => write!(f, "possible firewall rules ({cause})"),
        }
    }
}

pub(crate) struct Watch {
    nftables: Mirror<nftables::Ruleset>,
    ipsec: Mirror<ipsec::Policies>,
    legacy: [legacy::Tables; 2],
}

impl Watch {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            nftables: Mirror::open()?,
            ipsec: Mirror::open()?,
            legacy: [
                legacy::Tables::open(&legacy::IPV4)?,
                legacy::Tables::open(&legacy::IPV6)?,
            ],
        })
    }

    pub fn event_sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.nftables
            .events()
            .into_iter()
            .chain(self.ipsec.events())
    }

    pub fn take_events(&mut self) {
        self.nftables.take_events();
        self.ipsec.take_events();
    }

    /// Tries to recover from lost events. If none were lost, it makes no system call.
    pub fn catch_up(&mut self) {
        self.nftables.catch_up();
        self.ipsec.catch_up();
    }

    pub fn recheck_legacy(&mut self) {
        self.legacy.iter_mut().for_each(legacy::Tables::recheck);
    }

    /// Rules that are known come before those that may be.
    pub fn verdict(&self) -> Option<Firewall> {
        let verdicts = [
            self.nftables.verdict(),
            self.legacy[0].verdict(),
            self.legacy[1].verdict(),
            self.ipsec.verdict(),
        ];
        verdicts
            .into_iter()
            .flatten()
            .min_by_key(|verdict| matches!(verdict, Firewall::Unknown { .. }))
            .cloned()
    }
}

/// Dumps both mirrors, and applies what events follow.
#[cfg(fuzzing)]
pub(crate) fn fuzz(netlink: &mut crate::netlink::Netlink) -> io::Result<()> {
    use mirror::Mirrored;
    let mut rules = nftables::Ruleset::dump(netlink)?;
    let mut policies = ipsec::Policies::dump(netlink)?;
    crate::fuzzing::queue_events();
    netlink.drain(|event| {
        rules.apply(event);
        policies.apply(event);
    });
    for verdict in rules.verdict().into_iter().chain(policies.verdict()) {
        assert!(!verdict.to_string().contains('\n'));
    }
    Ok(())
}
