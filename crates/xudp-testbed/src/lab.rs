//! The lab guest's two NICs.

use std::{fs, io};

use crate::End;

pub(crate) const NICS_VARIABLE: &str = "XUDP_TESTBED_NICS";

/// Whether this process runs in the guest that `cargo xtask lab` boots.
pub fn in_lab() -> bool {
    fs::read_to_string("/proc/cmdline")
        .is_ok_and(|line| line.split_whitespace().any(|word| word == "xudp_lab=1"))
}

#[derive(Debug)]
pub(crate) struct Nics;

impl Nics {
    pub(crate) fn borrow(_: [&mut End; 2]) -> io::Result<Option<Self>> {
        match std::env::var_os(NICS_VARIABLE) {
            None => Ok(None),
            Some(_) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "lending the lab's NICs is not supported",
            )),
        }
    }
}
