//! The `xudp` command, run as a user runs it.

mod demo;
mod flags;
mod flood;
mod peers;
mod round_trips;
mod support;
