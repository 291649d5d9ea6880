//! The books of the whole run.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use xudp::Counter;

use crate::faults::Fault;
use crate::host::Host;
use crate::traffic::Traffic;

#[derive(Default)]
pub struct Totals {
    delivered: u64,
    /// Of those, the ones whose order was checked.
    ordered: u64,
    dropped: u64,
    /// Missing in a calm round, and in the veth's count of drops.
    pub dropped_by_veth: u64,
    pub lost_on_disturbed_link: u64,
    late: u64,
    /// By the preloaded program.
    pub echoed: u64,
    counters: BTreeMap<&'static str, u64>,
    /// Received fast on a wildcard address.
    fast_on_wildcards: u64,
    pub faults: BTreeMap<Fault, u32>,
    /// From the command that brings the link up to a datagram each way on the fast path.
    pub recoveries: Vec<Duration>,
}

impl Totals {
    /// Adds the books of a host that is about to close.
    pub fn add(&mut self, host: &Host) -> Result<()> {
        for station in &host.stations {
            for (counter, count) in station
                .socket
                .stats()
                .iter()
                .filter(|counted| counted.1 > 0)
            {
                *self.counters.entry(counter.name()).or_default() += count;
            }
            if station.socket.local_addr()?.ip().is_unspecified() {
                self.fast_on_wildcards += station.socket.stats().fast_received();
            }
            let account = station.account();
            ensure!(
                account.fault.is_none(),
                "{}: {:?}",
                station.address,
                account.fault
            );
            self.delivered += account.delivered;
            self.ordered += account.ordered;
            self.dropped += account.dropped;
            self.late += account.late;
        }
        Ok(())
    }

    pub fn report(mut self, traffic: &Traffic) -> Result<()> {
        let Traffic { sent, refused, .. } = *traffic;
        let Self {
            delivered,
            ordered,
            dropped,
            dropped_by_veth,
            lost_on_disturbed_link: lost,
            late,
            fast_on_wildcards,
            ..
        } = self;
        println!("faults: {:?}", self.faults);
        println!("counters: {:?}", self.counters);
        println!(
            "{sent} sent = {delivered} delivered + {dropped} dropped and counted + {dropped_by_veth} dropped by the veth \
             + {lost} missed on a disturbed link - {late} of those that came late; {refused} sends refused on a disturbed link"
        );
        println!(
            "{ordered} checked for their order; {fast_on_wildcards} received fast on wildcard addresses"
        );
        self.recoveries.sort();
        if let [.., worst] = self.recoveries[..] {
            let median = self.recoveries[self.recoveries.len() / 2];
            println!(
                "back on the fast path after `ip link set up`: median {median:.2?}, worst {worst:.2?}"
            );
        }
        ensure!(
            sent + late == delivered + dropped + dropped_by_veth + lost,
            "the sums differ"
        );
        let fast = self.counters.get(Counter::ReceivedFast.name());
        ensure!(
            fast.is_some_and(|&fast| fast > delivered / 3) && fast_on_wildcards > 0,
            "too few datagrams took the fast path"
        );
        println!("none lost without a reason, doubled, damaged, out of order or past a policy");
        Ok(())
    }
}
