//! A socket's place on one interface.

use std::ops::Range;
use std::sync::Arc;

use xudp_progs::Detour;

use super::device::Device;
use super::lane::{Lane, LaneState};
use super::profile::Profile;
use super::sleepers::Mailbox;
use crate::multicast::MembershipChange;
use crate::{InterfacePath, Reason};

pub(super) struct Seat {
    pub device: Arc<Device>,
    pub slot: u16,
    /// Its lanes' positions among the socket's.
    pub lanes: Range<usize>,
    /// The lane that the socket as a whole sends on: always the same, to keep the order.
    pub home_lane: usize,
    first_profile: Profile,
    /// The detours of the slot's earlier sockets.
    earlier_detours: [u64; Detour::ALL.len()],
}

impl Seat {
    /// Takes a slot, adds a lane per queue to `lanes`, and then lets datagrams come.
    pub fn take(
        device: &Arc<Device>,
        profile: &Profile,
        mailbox: &Arc<Mailbox>,
        position: usize,
        lanes: &mut Vec<Lane>,
    ) -> Result<Self, Reason> {
        let mut table = device.table();
        let (slot, generation) = table.reserve(profile)?;
        let first = lanes.len();
        for queue in &device.queues {
            queue.lock().add_lane(
                slot,
                LaneState::new(generation, profile, mailbox, lanes.len()),
            );
            lanes.push(Lane::new(
                device, queue, position, slot, generation, profile,
            ));
        }
        let earlier_detours = Detour::ALL.map(|reason| table.tables().detours(slot, reason));
        table.open(slot, profile.local.port());
        Ok(Self {
            device: Arc::clone(device),
            slot,
            lanes: first..lanes.len(),
            home_lane: first + usize::from(slot - 1) % device.queues.len(),
            first_profile: *profile,
            earlier_detours,
        })
    }

    pub fn profile(&self) -> Profile {
        self.device
            .table()
            .profile(self.slot)
            .unwrap_or(self.first_profile)
    }

    pub fn update(&self, profile: &Profile) {
        self.device.table().update(self.slot, profile);
        for queue in &self.device.queues {
            if let Some(lane) = queue.lock().lane(self.slot) {
                lane.set_profile(profile);
            }
        }
    }

    pub fn change_membership(&self, change: &MembershipChange, interface: Option<u32>) {
        self.device
            .table()
            .change_membership(self.slot, change, interface);
    }

    pub fn path(&self) -> InterfacePath {
        self.device.path_of(Some(self.slot))
    }

    /// How many of the socket's datagrams the program left to the kernel, by reason.
    pub fn detours(&self) -> [u64; Detour::ALL.len()] {
        let table = self.device.table();
        Detour::ALL.map(|reason| {
            table.tables().detours(self.slot, reason) - self.earlier_detours[reason as usize]
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut table = self.device.table();
        table.close(self.slot);
        self.device
            .queues
            .iter()
            .for_each(|queue| queue.remove_lane(self.slot));
        table.vacate(self.slot);
    }
}
