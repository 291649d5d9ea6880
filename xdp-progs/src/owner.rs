//! Who a redirect program belongs to.
//!
//! The process keeps that in a small map which it alone holds, so the kernel removes it however the
//! process ends. The program itself may stay in the resident program's table.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::kernel::{self, Program};

const NAME: &str = "xudp_owner_1";

// Where its fields lie. The mode has a byte for each queue.
const PROGRAM: usize = 0;
const PID: usize = 4;
const LAYOUT: usize = 8;
const COMMAND: usize = 16;
const MODES: usize = 32;
const LEN: usize = MODES + 1024;

const COPY: u8 = 1;
const ZERO_COPY: u8 = 2;

/// FNV-1a of the header that lays out the program's tables.
fn layout_digest() -> [u8; 8] {
    let header = include_bytes!("../bpf/redirect.h").iter();
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    header.fold(0xcbf2_9ce4_8422_2325, step).to_ne_bytes()
}

/// The process's own end of it.
pub(crate) struct Nameplate(MapHandle);

impl Nameplate {
    /// Only `xudp stats` and its like would miss one that cannot be made.
    pub fn new(program: BorrowedFd<'_>) -> Option<Self> {
        let id = Program::new(program.try_clone_to_owned().ok()?).ok()?.id;
        let options = libbpf_sys::bpf_map_create_opts {
            sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
            ..Default::default()
        };
        let map = MapHandle::create(MapType::Array, Some(NAME), 4, LEN as u32, 1, &options).ok()?;
        let plate = Self(map);
        let command = fs::read("/proc/self/comm").unwrap_or_default();
        let command = command.trim_ascii_end();
        plate.write(PID, &std::process::id().to_ne_bytes())?;
        plate.write(LAYOUT, &layout_digest())?;
        plate.write(COMMAND, &command[..command.len().min(MODES - COMMAND)])?;
        plate.write(PROGRAM, &id.to_ne_bytes())?;
        Some(plate)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn add_queue(&self, queue: u32, xsk: BorrowedFd<'_>) {
        let mode = if kernel::is_zero_copy(xsk) {
            ZERO_COPY
        } else {
            COPY
        };
        self.write(MODES + queue as usize, &[mode]);
    }

    fn write(&self, at: usize, bytes: &[u8]) -> Option<()> {
        let mut value = self.0.lookup(&[0; 4], MapFlags::ANY).ok()??;
        value.get_mut(at..at + bytes.len())?.copy_from_slice(bytes);
        self.0.update(&[0; 4], &value, MapFlags::ANY).ok()
    }
}

/// A live process that has an interface open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The id of its redirect program.
    pub program: u32,
    /// Its process id, as it sees that itself.
    pub pid: u32,
    /// Its name, as `ps` shows it.
    pub command: String,
    /// The queues that it holds.
    pub queues: Vec<u32>,
    /// Whether all of them are in zero-copy mode.
    pub zero_copy: bool,
    /// Whether its tables are laid out as this version's are.
    pub same_version: bool,
}

impl Owner {
    /// The owners of those programs. It needs CAP_SYS_ADMIN, and finds none without.
    pub(crate) fn of(programs: &[u32]) -> Vec<Self> {
        let read = |map: MapHandle| Self::parse(&map.lookup(&[0; 4], MapFlags::ANY).ok()??);
        let all = kernel::maps_named(NAME).filter_map(read);
        let mut owners: Vec<Self> = all
            .filter(|owner| programs.contains(&owner.program))
            .collect();
        owners.sort_by_key(|owner| owner.queues.first().copied());
        owners
    }

    fn parse(value: &[u8]) -> Option<Self> {
        let value: &[u8; LEN] = value.try_into().ok()?;
        let word = |at: usize| value[at..].first_chunk().copied().map(u32::from_ne_bytes);
        let command = value[COMMAND..MODES].split(|&byte| byte == 0).next()?;
        let modes = &value[MODES..];
        let held = (0..).zip(modes).filter(|&(_, &mode)| mode != 0);
        Some(Self {
            program: word(PROGRAM)?,
            pid: word(PID)?,
            command: String::from_utf8_lossy(command).into_owned(),
            queues: held.map(|(queue, _)| queue).collect(),
            zero_copy: modes.contains(&ZERO_COPY) && !modes.contains(&COPY),
            same_version: value[LAYOUT..COMMAND] == layout_digest(),
        })
    }
}
