//! What the driver and the bus know about a link.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::Path;

use crate::link::Link;
use crate::netlink::Bytes;
use crate::sys::{Ethtool, ethtool};

const ETH_FLAG_RXVLAN: u32 = 1 << 8;
const NETIF_F_HW_VLAN_CTAG_FILTER: u32 = 1 << 9;

/// Completes a link. What a device cannot change is taken from its `previous` description.
pub(crate) fn describe(socket: BorrowedFd<'_>, link: &mut Link, previous: Option<&Link>) {
    let ask = |command| ethtool(socket, &link.kernel_name, command).ok();
    let queues = ask(Ethtool::Channels).and_then(|channels| {
        let (receive_only, combined) = (Bytes(&channels).u32(20)?, Bytes(&channels).u32(32)?);
        receive_only
            .checked_add(combined)
            .filter(|&queues| queues > 0)
    });
    link.rx_queues = queues.unwrap_or(link.rx_queues);
    let flags = ask(Ethtool::Flags).and_then(|flags| Bytes(&flags).u32(4));
    link.strips_vlan_tags = flags.is_some_and(|flags| flags & ETH_FLAG_RXVLAN != 0);
    let active = ask(Ethtool::Features).and_then(|features| Bytes(&features).u32(16));
    link.filters_vlan_tags = active.is_some_and(|active| active & NETIF_F_HW_VLAN_CTAG_FILTER != 0);

    let same_device = |previous: &&Link| {
        previous.driver.is_some()
            && previous.name == link.name
            && previous.kind == link.kind
            && previous.mac == link.mac
    };
    if let Some(previous) = previous.filter(same_device) {
        link.driver.clone_from(&previous.driver);
        link.bus_address.clone_from(&previous.bus_address);
        link.numa_node = previous.numa_node;
    } else if let Some(info) = ask(Ethtool::DriverInfo) {
        let field = |at: usize| {
            Some(Bytes(&info[at..at + 32]).text()).filter(|text| !text.is_empty() && text != "N/A")
        };
        link.driver = field(4);
        link.bus_address = field(100);
        link.numa_node = link.bus_address.as_deref().and_then(numa_node);
    }
}

/// Goes by the bus, which all namespaces share: /sys/class/net shows the links of whichever
/// namespace mounted it. virtio-net reports the address of its PCI parent, which has the node.
fn numa_node(bus_address: &str) -> Option<u32> {
    let path = Path::new("/sys/bus/pci/devices")
        .join(bus_address)
        .join("numa_node");
    // "-1" stands for no node.
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
