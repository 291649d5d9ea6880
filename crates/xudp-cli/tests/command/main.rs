//! The `xudp` command, run as a user runs it.

mod accept;
mod demo;
mod deploy;
mod doctor;
mod flags;
mod flood;
mod peers;
mod round_trips;
mod sharing;
mod stats;
mod support;
mod tune;
