//! What each driver does and refuses, so that a bare errno can be given its cause and cure.
//!
//! The facts are read from the drivers' sources in Linux 6.12 and 7.3. Those of ixgbe that have no
//! field here shape xudp for every driver. None has been seen on a real card: *lab* is an emulated
//! igb, and *model* is `nic/model.rs` or `xudp-umem`'s model of the data path.
//!
//! | The driver | So xudp | Tested |
//! |---|---|---|
//! | Accepts a zero-copy bind without a program, and then cannot send | Attaches first, and sends through the kernel if the program is removed | lab, model |
//! | Rounds a buffer down to whole KiB (82599) | Uses chunks of 4096 bytes | model |
//! | Blocks a queue that has no buffers, and with pause frames the port | Leaves the driver a share | lab, model; not pause frames |
//! | Can deliver a chunk twice if the RX ring overflows | Never lends more than that ring holds | model |
//! | Never clears its TX wake-up flag, so each `poll` raises an interrupt | Kicks once per batch, and sleeps on an epoll set | lab, model |
//! | Completes no send without a carrier | Keeps the frames, in order | model |
//! | Neither pads nor checksums in zero-copy | Does both | lab |
//! | Refuses `ethtool -L` once an RSS table was chosen | Puts a default table back as the default | model |

use std::fmt;
use std::fs;
use std::path::Path;

use crate::device::ethtool::Ethtool;
use crate::os::netlink::{Netlink, put};
use crate::os::shell::quoted;
use crate::tables::link::Link;

/// Whether a driver lets the NIC use the UMEM directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroCopy {
    /// In every kernel that xudp supports.
    Yes,
    /// In Linux 7.3, and not in 6.12.
    RecentKernels,
    /// Copy mode, from the driver's XDP hook.
    No,
    /// Its XDP hook cannot even redirect, so only generic XDP works.
    GenericOnly,
}

/// One driver's behaviour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Driver {
    /// As `ethtool -i` prints it.
    pub name: &'static str,
    /// Whether it has zero-copy.
    pub zero_copy: ZeroCopy,
    /// Whether attaching and detaching restart the port, which may drop the link.
    pub attach_restarts: bool,
    /// Whether they also erase all ntuple rules.
    pub attach_erases_rules: bool,
    /// Whether the RSS table must be written again after them.
    pub attach_loses_rss_table: bool,
    /// Whether it then still shows the table that it has stopped following.
    pub hides_lost_rss_table: bool,
    /// Whether ntuple rules can match IPv6.
    pub steers_ipv6: bool,
    /// Whether it tells the kernel each queue's NAPI, without which recent kernels cannot busy poll.
    pub links_napi: bool,
    /// The most queues that RSS reaches on every model, where that is fewer than it can have.
    pub rss_queues: Option<u32>,
    /// For a driver that deals one XDP transmit ring for each possible CPU out to one interrupt vector
    /// for each online CPU: the most such vectors.
    pub xdp_vectors: Option<u32>,
    /// What makes it refuse native XDP or zero-copy.
    pub limits: &'static [Limit],
}

/// A condition under which a driver refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// An MTU above this.
    Mtu(u32),
    /// Large receive offload.
    Lro,
    /// Hardware GRO.
    HardwareGro,
    /// SR-IOV.
    VirtualFunctions,
    /// Data centre bridging.
    Dcb,
    /// More possible CPUs than this, for each of which it wants a transmit ring.
    PossibleCpus(u32),
    /// More than half of the queues in use.
    HalfTheQueues,
}

const PLAIN: Driver = Driver {
    name: "",
    zero_copy: ZeroCopy::Yes,
    attach_restarts: true,
    attach_erases_rules: false,
    attach_loses_rss_table: false,
    hides_lost_rss_table: false,
    steers_ipv6: false,
    links_napi: true,
    rss_queues: None,
    xdp_vectors: None,
    limits: &[Limit::CHUNK_MTU],
};

/// The drivers that are known.
pub const DRIVERS: &[Driver] = &[
    Driver {
        name: "ixgbe",
        attach_erases_rules: true,
        attach_loses_rss_table: true,
        links_napi: false,
        rss_queues: Some(16),
        xdp_vectors: Some(63),
        limits: &[
            Limit::VirtualFunctions,
            Limit::Dcb,
            Limit::Lro,
            Limit::Mtu(3046),
            Limit::PossibleCpus(128),
        ],
        ..PLAIN
    },
    Driver {
        name: "ixgbevf",
        zero_copy: ZeroCopy::GenericOnly,
        links_napi: false,
        limits: &[],
        ..PLAIN
    },
    Driver {
        name: "i40e",
        steers_ipv6: true,
        links_napi: false,
        ..PLAIN
    },
    Driver {
        name: "ice",
        steers_ipv6: true,
        ..PLAIN
    },
    Driver {
        name: "igb",
        zero_copy: ZeroCopy::RecentKernels,
        limits: &[Limit::Mtu(3046)],
        ..PLAIN
    },
    Driver {
        name: "igc",
        limits: &[Limit::Mtu(1500)],
        ..PLAIN
    },
    Driver {
        name: "mlx5_core",
        steers_ipv6: true,
        limits: &[Limit::Lro, Limit::HardwareGro, Limit::CHUNK_MTU],
        ..PLAIN
    },
    Driver {
        name: "virtio_net",
        zero_copy: ZeroCopy::RecentKernels,
        attach_restarts: false,
        attach_loses_rss_table: true,
        hides_lost_rss_table: true,
        ..PLAIN
    },
    Driver {
        name: "ena",
        zero_copy: ZeroCopy::No,
        limits: &[Limit::HalfTheQueues, Limit::Mtu(3498)],
        ..PLAIN
    },
    Driver {
        name: "veth",
        zero_copy: ZeroCopy::No,
        attach_restarts: false,
        links_napi: false,
        limits: &[],
        ..PLAIN
    },
];

/// The state of a NIC and its host, as far as a [`Limit`] depends on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Conditions {
    pub interface: String,
    pub bus_address: String,
    pub mtu: u32,
    pub lro: bool,
    pub hardware_gro: bool,
    pub virtual_functions: u32,
    pub dcb: bool,
    pub possible_cpus: u32,
    pub online_cpus: u32,
    pub queues: u32,
    pub max_queues: u32,
}

/// Why a driver refuses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The limit that is passed.
    pub limit: Limit,
    /// All that the driver says.
    pub errno: i32,
    /// The cause, as a clause.
    pub cause: String,
    /// What to do, as an order.
    pub cure: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.cure)
    }
}

#[cfg(feature = "unstable-internals")]
static IGB_IS_IXGBE: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

impl Driver {
    /// While on, an igb gets all the care that an ixgbe needs. No emulator has the latter.
    #[cfg(feature = "unstable-internals")]
    pub fn take_igb_for_ixgbe(on: bool) {
        IGB_IS_IXGBE.store(on, std::sync::atomic::Ordering::SeqCst);
    }

    /// The driver of that name.
    pub fn named(name: &str) -> Option<&'static Self> {
        #[cfg(feature = "unstable-internals")]
        if name == "igb" && IGB_IS_IXGBE.load(std::sync::atomic::Ordering::SeqCst) {
            return Self::named("ixgbe");
        }
        DRIVERS.iter().find(|driver| driver.name == name)
    }

    /// The driver of a link.
    pub fn of(link: &Link) -> Option<&'static Self> {
        Self::named(link.driver.as_deref()?)
    }

    /// All that would make it refuse, in the order in which it checks.
    pub fn refusals(&self, conditions: &Conditions) -> Vec<Refusal> {
        let refusal = |&limit: &Limit| limit.check(self.name, conditions);
        self.limits.iter().filter_map(refusal).collect()
    }

    /// Why only queue 0 is fit for zero-copy on this host, with the cure.
    ///
    /// With more XDP transmit rings than vectors, each later queue sends on another vector than it
    /// receives on. A fill wake-up then goes to the wrong one. Worse, a zero-copy bind or unbind stops
    /// only the receiving vector, and resets the transmit ring while the other may be working on it.
    pub fn unpaired_queues(&self, now: &Conditions) -> Option<String> {
        let vectors = self.xdp_vectors?.min(now.online_cpus);
        let boot = match vectors {
            // The counts could not be read.
            0 => "mount /sys".into(),
            _ if now.possible_cpus <= vectors => return None,
            _ => format!("boot with `nr_cpus={vectors}` and keep all CPUs online"),
        };
        Some(format!(
            "with {} possible and {} online CPUs, {} has safe zero-copy only on queue 0; to send all flows \
             there, run `ethtool -X {} equal 1`, or {boot}",
            now.possible_cpus,
            now.online_cpus,
            self.name,
            quoted(&now.interface)
        ))
    }
}

impl Limit {
    /// The largest MTU whose frames, with two VLAN tags, fit a chunk of 4096 bytes.
    pub const CHUNK_MTU: Self = Self::Mtu(3814);

    fn check(self, driver: &str, now: &Conditions) -> Option<Refusal> {
        let (name, bus) = (quoted(&now.interface), quoted(&now.bus_address));
        let (cause, cure) = match self {
            Self::Mtu(most) if now.mtu > most => (
                format!("takes an MTU of at most {most}, and {name} has {}", now.mtu),
                format!("run `ip link set {name} mtu {most}`"),
            ),
            Self::Lro if now.lro => (
                format!("refuses LRO, which {name} has on"),
                format!("run `ethtool -K {name} lro off`"),
            ),
            Self::HardwareGro if now.hardware_gro => (
                format!("refuses hardware GRO, which {name} has on"),
                format!("run `ethtool -K {name} rx-gro-hw off`"),
            ),
            Self::VirtualFunctions if now.virtual_functions > 0 => (
                format!("refuses SR-IOV, which {name} has on"),
                format!("run `echo 0 > /sys/bus/pci/devices/{bus}/sriov_numvfs`"),
            ),
            Self::Dcb if now.dcb => (
                format!("refuses DCB, which {name} has on"),
                format!("run `dcbtool sc {name} dcb off`"),
            ),
            Self::PossibleCpus(most) if now.possible_cpus > most => (
                format!(
                    "serves at most {most} possible CPUs, and this host has {}",
                    now.possible_cpus
                ),
                format!("boot with `nr_cpus={most}`"),
            ),
            Self::HalfTheQueues if now.max_queues > 1 && now.queues > now.max_queues / 2 => (
                format!("keeps half of the {} queues of {name}", now.max_queues),
                format!("run `ethtool -L {name} combined {}`", now.max_queues / 2),
            ),
            _ => return None,
        };
        Some(Refusal {
            limit: self,
            errno: match self {
                Self::PossibleCpus(_) => libc::ENOMEM,
                _ => libc::EINVAL,
            },
            cause: format!("for XDP, {driver} {cause}"),
            cure,
        })
    }
}

impl Conditions {
    /// Reads them for a link of the calling thread's namespace. What cannot be read counts as off.
    pub fn read(link: &Link) -> Self {
        let ethtool = Ethtool::open(&link.name).ok();
        let is_on = |name| Some(ethtool.as_ref()?.feature(name).ok()?.on);
        let channels = ethtool.as_ref().and_then(|ethtool| ethtool.channels().ok());
        let bus_address = link.bus_address.clone().unwrap_or_default();
        let device = Path::new("/sys/bus/pci/devices").join(&bus_address);
        Self {
            interface: link.name.clone(),
            mtu: link.mtu,
            lro: is_on("rx-lro") == Some(true),
            hardware_gro: is_on("rx-gro-hw") == Some(true),
            virtual_functions: last_number(device.join("sriov_numvfs")).unwrap_or(0),
            dcb: has_dcb(link) == Some(true),
            possible_cpus: last_number("/sys/devices/system/cpu/possible").map_or(0, |cpu| cpu + 1),
            online_cpus: count_list("/sys/devices/system/cpu/online").unwrap_or(0),
            queues: link.rx_queues,
            max_queues: channels.map_or(0, |channels| channels.max.combined),
            bus_address,
        }
    }
}

/// The last number of a file such as `7` or `0-127`.
fn last_number(path: impl AsRef<Path>) -> Option<u32> {
    let text = fs::read_to_string(path).ok()?;
    text.trim().rsplit(['-', ',']).next()?.parse().ok()
}

/// How many numbers a file such as `0-3,8` lists.
fn count_list(path: &str) -> Option<u32> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    fs::read_to_string(path)
        .ok()?
        .trim()
        .split(',')
        .map(count)
        .sum()
}

fn has_dcb(link: &Link) -> Option<bool> {
    const RTM_GETDCB: u16 = 78;
    const DCB_CMD_GSTATE: u8 = 1;
    const DCB_ATTR_IFNAME: u16 = 1;
    const DCB_ATTR_STATE: u16 = 2;
    let mut request = vec![0, DCB_CMD_GSTATE, 0, 0];
    put(&mut request, DCB_ATTR_IFNAME, &link.kernel_name);
    let mut netlink = Netlink::open(libc::NETLINK_ROUTE).ok()?;
    let state = netlink.ask(RTM_GETDCB, &request, |reply| {
        reply.skip(4).get(DCB_ATTR_STATE)?.u8(0)
    });
    Some(state.ok()? != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cures(driver: &str, change: impl FnOnce(&mut Conditions)) -> Vec<String> {
        let mut conditions = Conditions {
            interface: "eth1".into(),
            bus_address: "0000:03:00.0".into(),
            mtu: 1500,
            possible_cpus: 128,
            queues: 4,
            max_queues: 8,
            ..Conditions::default()
        };
        change(&mut conditions);
        let refusals = Driver::named(driver).unwrap().refusals(&conditions);
        refusals.into_iter().map(|refusal| refusal.cure).collect()
    }

    #[test]
    fn no_driver_refuses_an_ordinary_set_up() {
        for driver in DRIVERS {
            assert_eq!(cures(driver.name, |_| ()), [""; 0], "{}", driver.name);
        }
    }

    #[test]
    fn each_limit_has_its_cure() {
        assert_eq!(cures("ixgbe", |now| now.mtu = 3046), [""; 0]);
        assert_eq!(
            cures("ixgbe", |now| {
                (now.mtu, now.lro, now.dcb) = (3047, true, true);
                (now.virtual_functions, now.possible_cpus) = (2, 129);
            }),
            [
                "run `echo 0 > /sys/bus/pci/devices/0000:03:00.0/sriov_numvfs`",
                "run `dcbtool sc eth1 dcb off`",
                "run `ethtool -K eth1 lro off`",
                "run `ip link set eth1 mtu 3046`",
                "boot with `nr_cpus=128`",
            ]
        );
        assert_eq!(
            cures("ena", |now| now.queues = 5),
            ["run `ethtool -L eth1 combined 4`"]
        );
        assert_eq!(
            cures("mlx5_core", |now| now.hardware_gro = true),
            ["run `ethtool -K eth1 rx-gro-hw off`"]
        );
    }
}
