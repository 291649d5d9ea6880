//! One-way floods of numbered datagrams.
//!
//! A flood is a series of [`Step`]s, each at one frame size. After a step, [`send`] asks the
//! [`Sink`] what it saw, so the sender knows the exact loss, that of the last datagrams included.

mod demo;
mod flow;
mod format;
mod plot;
mod sender;
mod sink;
mod sweep;
mod tally;

pub use demo::Demo;
pub use flow::Flow;
pub use sender::{MAX_FLOWS, Measured, Step, frame_overhead, send};
pub use sink::{Finished, Sink};
pub use sweep::{Series, Sweep};
pub use tally::Seen;
