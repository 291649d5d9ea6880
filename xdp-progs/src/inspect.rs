//! Reading another process's tables. It costs that process nothing: the program keeps these counts
//! for its budgets anyway.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;

use libbpf_rs::MapCore;

use crate::kernel::Program;
use crate::{Error, Occupant, Owner, Tables, layout};

impl Occupant {
    /// The live processes that use xudp on the interface, by their first queue. It needs
    /// CAP_SYS_ADMIN, and finds none without.
    pub fn owners(&self) -> Vec<Owner> {
        match self {
            Self::Resident(resident) => Owner::of(&resident.tenants()),
            Self::Process(id) => Owner::of(&[*id]),
            Self::Dispatcher(dispatcher) => {
                let members = dispatcher.redirects().unwrap_or_default();
                Owner::of(&members.iter().map(|member| member.id).collect::<Vec<_>>())
            }
            _ => Vec::new(),
        }
    }
}

impl Owner {
    /// Its program's tables. They are for reading: the owner is their one writer.
    pub fn tables(&self) -> Result<Tables, Error> {
        let open = || {
            let other_version = || io::Error::other("it uses another version of xudp");
            let program = Program::by_id(self.program)?;
            let map = |name, size| {
                let map = program.map(name);
                map.filter(|map| self.same_version && map.value_size() as usize == size)
                    .ok_or_else(other_version)
            };
            let interface = map("xudp_interface", size_of::<layout::Interface>())?;
            let queues = map("xudp_queues", size_of::<layout::Queue>())?;
            // SAFETY: these are the two maps, their values have our sizes, and that is the count.
            unsafe { Tables::map(interface.as_fd(), queues.as_fd(), queues.max_entries()) }
        };
        open().map_err(|cause| Error {
            what: "read a process's counters",
            cause,
        })
    }
}
