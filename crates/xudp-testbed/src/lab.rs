//! Lending the lab guest's two NICs to one [`Pair`](crate::Pair) at a time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::{env, io};

use nix::net::if_::if_nametoindex;

use crate::wait::try_wait_until;
use crate::{End, Namespace, context};

/// The Ethernet addresses of the two NICs, with a comma between them.
pub(crate) const NICS_VARIABLE: &str = "XUDP_TESTBED_NICS";

/// On the kernel's command line, where only whoever boots a machine can put it.
const MARKER: &str = "xudp_lab=1";

/// Locked while the NICs are lent. Until they are back, it lists their devices' sysfs folders.
const LEDGER: &str = "/run/xudp-testbed-nics";

/// The thread of this process that has the NICs.
static BORROWER: Mutex<Option<ThreadId>> = Mutex::new(None);

/// Whether this process runs in the guest that `cargo xtask lab` boots.
pub fn in_lab() -> bool {
    fs::read_to_string("/proc/cmdline")
        .is_ok_and(|line| line.split_whitespace().any(|word| word == MARKER))
}

/// The loan of both NICs, which dropping ends.
#[derive(Debug)]
pub(crate) struct Nics {
    ledger: File,
}

impl Nics {
    /// Moves the NICs to `ends` under their names, and corrects the ends' indexes and Ethernet
    /// addresses. `None` means that the caller should make a veth pair.
    pub(crate) fn borrow(ends: [&mut End; 2]) -> io::Result<Option<Self>> {
        let Some(variable) = env::var_os(NICS_VARIABLE) else {
            return Ok(None);
        };
        let macs = nics_to_take(&variable.to_string_lossy(), in_lab())?;
        if *borrower() == Some(thread::current().id()) {
            return Ok(None);
        }
        Self::take(ends, macs)
            .map(Some)
            .map_err(|error| context("borrowing the lab's NICs", error))
    }

    fn take(ends: [&mut End; 2], macs: [[u8; 6]; 2]) -> io::Result<Self> {
        let ledger = File::options().append(true).create(true).open(LEDGER)?;
        ledger.lock()?;
        *borrower() = Some(thread::current().id());
        let nics = Self { ledger };
        // The last borrower may have been killed.
        nics.reset()?;

        let home = Namespace::from_fd(File::open("/proc/1/ns/net")?.into());
        for (end, mac) in ends.into_iter().zip(macs) {
            end.mac = mac;
            let name = interface_with(&end.mac_text())?;
            let device = fs::canonicalize(format!("/sys/class/net/{name}/device"))?;
            writeln!(&nics.ledger, "{}", device.display())?;

            home.ip_towards(end, &format!("link set dev {name} name {}", end.interface))?;
            end.index = end.try_run(|| Ok(if_nametoindex(end.interface.as_str())?))?;
        }
        Ok(nics)
    }

    /// Has their driver let go of the lent devices and take them anew.
    ///
    /// Nothing less undoes all that a test may have done: `ip` cannot remove a program that a
    /// `bpf_link` holds, nor an AF_XDP socket. The old interface vanishes, as a deleted veth does,
    /// and a new one appears in the guest's first namespace.
    fn reset(&self) -> io::Result<()> {
        let devices = fs::read_to_string(LEDGER)?;
        // Side by side, since a driver spends most of the time asleep.
        thread::scope(|scope| {
            let resets: Vec<_> = devices
                .lines()
                .map(|device| scope.spawn(move || rebind(Path::new(device))))
                .collect();
            resets
                .into_iter()
                .try_for_each(|reset| reset.join().expect("rebinding does not panic"))
        })?;
        self.ledger.set_len(0)
    }
}

impl Drop for Nics {
    fn drop(&mut self) {
        // After a failure the ledger stays, and the next borrower tries again and reports it.
        let _ = self.reset();
        *borrower() = None;
        // Closing is not enough while a child between fork and exec shares the descriptor.
        let _ = self.ledger.unlock();
    }
}

fn rebind(device: &Path) -> io::Result<()> {
    let id = device.file_name().unwrap_or_default().as_encoded_bytes();
    let unbind = device.join("driver/unbind");
    if unbind.exists() {
        fs::write(unbind, id)?;
    }
    fs::write(device.join("subsystem/drivers_probe"), id)
}

fn borrower() -> MutexGuard<'static, Option<ThreadId>> {
    BORROWER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads the variable's value, which only the lab guest may set.
fn nics_to_take(variable: &str, in_lab: bool) -> io::Result<[[u8; 6]; 2]> {
    if !in_lab {
        let message = format!(
            "{NICS_VARIABLE} is set, but this is not the lab guest, so no NIC is taken: unset it"
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    let mac = |text: &str| {
        let bytes = text
            .split(':')
            .map(|byte| u8::from_str_radix(byte, 16).ok());
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
    };
    variable
        .split_once(',')
        .and_then(|(a, b)| Some([mac(a)?, mac(b)?]))
        .ok_or_else(|| {
            let message = format!(
                "{NICS_VARIABLE} must be two Ethernet addresses and a comma, not {variable:?}"
            );
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
}

/// The name of the NIC with this Ethernet address in the guest's first namespace.
fn interface_with(mac: &str) -> io::Result<String> {
    let has_it = |folder: &PathBuf| {
        fs::read_to_string(folder.join("address")).is_ok_and(|address| address.trim() == mac)
    };
    let mut found = None;
    try_wait_until(&format!("a NIC with the address {mac}"), || {
        found = fs::read_dir("/sys/class/net")?
            .flatten()
            .find(|entry| has_it(&entry.path()));
        Ok(found.is_some())
    })?;
    Ok(found
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "02:00:00:00:00:01,02:00:00:00:00:fe";

    #[test]
    fn no_nic_is_taken_outside_the_lab() {
        assert_eq!(
            nics_to_take(TWO, false).unwrap_err().kind(),
            io::ErrorKind::PermissionDenied
        );
    }

    #[test]
    fn the_variable_is_exactly_two_addresses() {
        assert_eq!(
            nics_to_take(TWO, true).unwrap(),
            [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 0xfe]]
        );
        for bad in [
            "",
            "02:00:00:00:00:01",
            "02:00,02:01",
            &format!("{TWO},{TWO}"),
        ] {
            assert_eq!(
                nics_to_take(bad, true).unwrap_err().kind(),
                io::ErrorKind::InvalidInput
            );
        }
    }
}
