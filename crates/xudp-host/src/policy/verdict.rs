//! What was found, in words and with its cure.

use std::sync::Arc;
use std::{fmt, io};

pub use xudp_firewall::Direction;

use crate::os::shell::quoted;
use crate::os::sys;

fn tc_hook(direction: Direction) -> &'static str {
    match direction {
        Direction::Receive => "ingress",
        Direction::Send => "egress",
    }
}

/// Something that may filter, redirect, rewrite or shape datagrams in the kernel, and that AF_XDP
/// would bypass. It displays as a noun phrase, to follow "AF_XDP would bypass".
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// A legacy table has a rule or does not accept by default.
    Iptables {
        /// Whether it belongs to ip6tables.
        ipv6: bool,
        /// The name of one such table.
        table: Arc<str>,
    },

    /// An operator configured a queueing discipline that does more than queue.
    Qdisc {
        /// The name of its interface.
        interface: Arc<str>,
        /// Its kind, such as `tbf`.
        kind: Arc<str>,
    },
    /// There is a tc filter.
    TcFilter {
        /// The name of its interface.
        interface: Arc<str>,
        /// What `tc filter` takes to select it, such as `dev eth1 ingress` or `block 7`.
        place: Arc<str>,
    },
    /// A BPF program is attached by tcx.
    Tcx {
        /// The name of its interface.
        interface: Arc<str>,
        /// What it sees.
        direction: Direction,
    },
    /// A macvlan in passthru or source mode takes frames from the interface under it.
    Macvlan {
        /// The macvlan's name.
        name: Arc<str>,
    },
    /// A BPF program is effective in the socket's cgroup.
    Cgroup {
        /// The cgroup's path.
        path: Arc<str>,
        /// The attach type, as bpftool names it.
        hook: &'static str,
    },
    /// Legacy ebtables has a table, whose rules are not read.
    Ebtables,
    /// A BPF program chooses the namespace's sockets.
    SkLookup,
    /// IPVS has a virtual service for UDP or for a mark.
    Ipvs,
    /// A BPF program is on a netfilter hook.
    NetfilterBpf,
    /// A kernel module that we do not know is on a netfilter hook.
    NetfilterModule {
        /// The module's name.
        module: Arc<str>,
    },
    /// A BPF program is on a security hook that each datagram passes.
    BpfLsm {
        /// The hook's name.
        hook: &'static str,
    },
    /// NetLabel labels packets, or refuses those without a label.
    NetLabel,
    /// The SELinux policy has every packet checked.
    Selinux,
    /// Smack is active, and checks every packet.
    Smack,
    /// There may be a policy.
    Unknown {
        /// Why that cannot be told.
        cause: Arc<str>,
        /// What would help.
        cure: &'static str,
    },
}

impl Policy {
    pub(crate) fn unreadable(what: &str, error: &io::Error) -> Self {
        match error.raw_os_error() {
            // Some container runtimes forbid the call whatever the capabilities.
            Some(libc::EPERM) if sys::has_seccomp_filter() => Self::unknown(
                format!("reading {what} needs CAP_NET_ADMIN, and the seccomp filter's consent"),
                "let the process keep CAP_NET_ADMIN and call bpf()",
            ),
            Some(libc::EPERM) => Self::unknown(
                format!("reading {what} needs CAP_NET_ADMIN"),
                "let the process keep CAP_NET_ADMIN",
            ),
            _ => Self::unknown(
                format!("cannot read {what}: {error}"),
                "remove the cause of that error",
            ),
        }
    }

    pub(crate) fn unknown(cause: String, cure: &'static str) -> Self {
        let cause = cause.into();
        Self::Unknown { cause, cure }
    }

    /// The first that is known, or else the first that may be.
    pub(crate) fn foremost<'a>(found: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let is_unknown = |policy: &&Self| matches!(policy, Self::Unknown { .. });
        found.into_iter().min_by_key(is_unknown).cloned()
    }

    /// What an operator can do about it, as an imperative.
    pub fn cure(&self) -> String {
        match self {
            Self::Iptables { ipv6, table } => format!(
                "remove them (`ip{}tables-legacy -t {} -S` shows them)",
                if *ipv6 { "6" } else { "" },
                quoted(table)
            ),
            Self::Qdisc { interface, .. } => {
                format!(
                    "remove it with `tc qdisc del dev {} root`",
                    quoted(interface)
                )
            }
            Self::TcFilter { place, .. } => format!("remove them with `tc filter del {place}`"),
            Self::Tcx { interface, .. } => format!(
                "detach it (`bpftool net show dev {}` names it)",
                quoted(interface)
            ),
            Self::Macvlan { name } => format!("remove it with `ip link del {}`", quoted(name)),
            Self::Cgroup { .. } => "run the program in a cgroup without it (`bpftool cgroup tree` \
                shows it; systemd adds one for IPAddressDeny=, IPAccounting= and \
                RestrictNetworkInterfaces=)"
                .into(),
            Self::SkLookup | Self::NetfilterBpf | Self::BpfLsm { .. } => {
                "stop its owner (`bpftool link` names it)".into()
            }
            Self::Ebtables => "use ebtables-nft, and unload the `ebtable_` modules".into(),
            Self::Ipvs => "remove them (`ipvsadm -L -n` shows them)".into(),
            Self::NetfilterModule { module } => {
                format!("unload it with `rmmod {}`", quoted(module))
            }
            Self::NetLabel => "remove its configuration with `netlabel-config reset`".into(),
            Self::Selinux => "load a policy without always_check_network".into(),
            Self::Smack => "boot without smack in `lsm=`".into(),
            Self::Unknown { cure, .. } => (*cure).into(),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Iptables { ipv6: false, table } => {
                write!(f, "legacy iptables rules (table {table})")
            }
            Self::Iptables { ipv6: true, table } => {
                write!(f, "legacy ip6tables rules (table {table})")
            }

            Self::Qdisc { interface, kind } => {
                let (kind, interface) = (kind.escape_debug(), interface.escape_debug());
                write!(f, "the {kind} qdisc on {interface}")
            }
            Self::TcFilter { interface, .. } => {
                write!(f, "tc filters on {}", interface.escape_debug())
            }
            Self::Tcx {
                interface,
                direction,
            } => {
                let (hook, interface) = (tc_hook(*direction), interface.escape_debug());
                write!(f, "a tcx {hook} program on {interface}")
            }
            Self::Macvlan { name } => {
                let name = name.escape_debug();
                write!(f, "the macvlan {name}, which takes the interface's frames")
            }
            Self::Cgroup { path, hook } => {
                write!(f, "a {hook} program of the cgroup {}", path.escape_debug())
            }
            Self::SkLookup => f.write_str("an sk_lookup program"),
            Self::Ebtables => f.write_str("the tables of legacy ebtables"),
            Self::Ipvs => f.write_str("IPVS services"),
            Self::NetfilterBpf => f.write_str("a netfilter BPF program"),
            Self::NetfilterModule { module } => {
                let module = module.escape_debug();
                write!(f, "the netfilter hook of the kernel module {module}")
            }
            Self::BpfLsm { hook } => write!(f, "a BPF LSM program on {hook}"),
            Self::NetLabel => f.write_str("NetLabel's packet labelling"),
            Self::Selinux => f.write_str("SELinux's packet checks"),
            Self::Smack => f.write_str("Smack's packet checks"),
            Self::Unknown { cause, .. } => write!(f, "possible firewall rules ({cause})"),
        }
    }
}

/// What stands in the way of each direction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Verdicts([Option<Policy>; 2]);

impl Verdicts {
    pub fn both(policy: Policy) -> Self {
        Self([Some(policy.clone()), Some(policy)])
    }

    pub fn get(&self, direction: Direction) -> Option<&Policy> {
        self.0[direction as usize].as_ref()
    }

    pub fn add(&mut self, direction: Direction, policy: &Policy) {
        self.0[direction as usize] =
            Policy::foremost(self.get(direction).into_iter().chain([policy]));
    }

    pub fn add_both(&mut self, policy: &Policy) {
        for direction in Direction::ALL {
            self.add(direction, policy);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for direction in Direction::ALL {
            if let Some(policy) = other.get(direction) {
                self.add(direction, policy);
            }
        }
    }
}

/// Whether the error means that the question cannot be put now, and says nothing of the answer.
pub(crate) fn cannot_ask(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EPERM | libc::EACCES | libc::EMFILE | libc::ENFILE | libc::ENOMEM)
    )
}
