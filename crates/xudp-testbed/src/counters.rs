//! The kernel's own count of UDP datagrams.

use std::{fs, io};

use crate::context;

/// A namespace's kernel UDP counters, IPv4 and IPv6 summed.
///
/// Datagrams that travel through AF_XDP move none of them, so two equal readings prove that the
/// traffic in between bypassed the kernel's UDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UdpCounters {
    /// Datagrams *read* from kernel sockets. One that is still queued is not counted yet.
    pub in_datagrams: u64,
    /// Datagrams sent from kernel sockets.
    pub out_datagrams: u64,
    /// Datagrams for a port without a socket.
    pub no_ports: u64,
    /// Datagrams dropped for a bad length, a bad checksum or a full socket.
    pub in_errors: u64,
}

impl UdpCounters {
    /// Reads the counters of the calling thread's namespace.
    pub(crate) fn read() -> io::Result<Self> {
        // `/proc/net` would show the main thread's namespace.
        let read = |file| {
            let path = format!("/proc/thread-self/net/{file}");
            fs::read_to_string(&path).map_err(|error| context(format!("reading {path}"), error))
        };
        let (v4, v6) = (read("snmp")?, read("snmp6")?);
        let sum = |name| match (v4_counter(&v4, name), v6_counter(&v6, name)) {
            (Some(v4), Some(v6)) => Ok(v4 + v6),
            _ => Err(io::Error::other(format!(
                "the kernel reports no UDP counter {name}"
            ))),
        };
        Ok(Self {
            in_datagrams: sum("InDatagrams")?,
            out_datagrams: sum("OutDatagrams")?,
            no_ports: sum("NoPorts")?,
            in_errors: sum("InErrors")?,
        })
    }
}

/// `snmp` has a row of names and then a row of values for each protocol.
fn v4_counter(snmp: &str, name: &str) -> Option<u64> {
    let mut rows = snmp.lines().filter_map(|line| line.strip_prefix("Udp:"));
    let column = rows
        .next()?
        .split_whitespace()
        .position(|word| word == name)?;
    rows.next()?.split_whitespace().nth(column)?.parse().ok()
}

/// `snmp6` has one name and value a line.
fn v6_counter(snmp6: &str, name: &str) -> Option<u64> {
    snmp6.lines().find_map(|line| {
        let value = line.strip_prefix("Udp6")?.strip_prefix(name)?;
        value.trim().parse().ok()
    })
}
