//! Saved runs of `xudp profile`, and all the ways to show them.

mod distribution;
mod export;
mod flow;
mod load;
mod page;
mod run;
mod table;
#[cfg(test)]
mod tests;
mod text;

pub use distribution::Distribution;
pub use export::{histogram_log, trace};
pub(crate) use flow::place;
pub use page::page;
pub use run::{Example, FORMAT, Machine, Measurement, Run, Stage, TripKind, VERSION};
pub use table::table;

pub(crate) const WAKE_UP: &str = "wake-up";
pub(crate) const POLLING: &str = "polling";
/// The stages in which a datagram is ready and waits for its reader.
const WAITING_STAGES: [&str; 4] = [WAKE_UP, POLLING, "XDP to pick-up", "stack to pick-up"];
