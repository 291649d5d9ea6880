//! Throwaway networks for xudp's tests, benchmarks and demo.
//!
//! **This crate is internal to xudp.** Its API may change in any release. Off Linux it is empty.
//!
//! A [`Namespace`] is a host. A [`Pair`] is a link between two of them, with an [`End`] in each.
//! Namespaces have no name and are held only by descriptors, so the kernel removes them and their
//! links however the process ends.
//!
//! ```
//! use std::net::UdpSocket;
//! use xudp_testbed::{Pair, require_privileges};
//!
//! # fn test() {
//! require_privileges!();
//! let pair = Pair::new().unwrap();
//! // A socket stays in the namespace in which it was made, whichever thread uses it.
//! let server = pair.a.run(|| UdpSocket::bind((pair.a.v4, 9000))).unwrap();
//! let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();
//!
//! client.send_to(b"ping", (pair.a.v4, 9000)).unwrap();
//! assert_eq!(server.recv(&mut [0; 16]).unwrap(), 4);
//! assert_eq!(pair.a.udp_counters().unwrap().in_datagrams, 1);
//! # }
//! # test();
//! ```
#![cfg(target_os = "linux")]

mod background;
pub mod bpf;
mod cgroup;
mod children;
mod counters;
mod cpu;
mod end;
mod lab;
mod namespace;
mod pair;
mod raw_link;
mod requirements;
mod sys;
mod wait;

pub use background::Background;
pub use cgroup::Cgroup;
pub use children::{wait_for_children, with_child};
pub use counters::UdpCounters;
pub use cpu::{allowed_cpus, pin_to_cpu};
pub use end::End;
pub use lab::in_lab;
pub use namespace::Namespace;
pub use pair::{Pair, PairBuilder, xdp_sees_veth_tags};
pub use raw_link::RawLink;
#[doc(hidden)]
pub use requirements::skip;
pub use requirements::{find_tool, privileged};
pub use wait::{PATIENCE, wait_until};

use std::{fmt::Display, io};

/// Prefixes an error with what was being done, and keeps its kind.
fn context(doing: impl Display, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{doing}: {error}"))
}
