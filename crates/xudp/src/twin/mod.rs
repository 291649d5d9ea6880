//! The twin: the kernel socket behind every socket of ours.
//!
//! It reserves the port, checks and stores the options, joins groups, hears ICMP errors, and
//! carries whatever the fast path declines. All that differs between systems is under `system`.

#[cfg(xdp)]
mod aio;
pub(crate) mod fallback;
mod message;
pub mod sink;
mod socket;
#[cfg_attr(linux, path = "linux/mod.rs")]
#[cfg_attr(not(linux), path = "portable.rs")]
pub mod system;
#[cfg(xdp)]
pub mod watch;

pub(crate) use message::Arrival;
#[cfg(xdp)]
pub(crate) use message::without_keeping_scratch;
pub(crate) use socket::Twin;
