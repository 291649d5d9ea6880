//! Request and response, like netperf's UDP_RR.
//!
//! [`run`] asks and [`serve`] answers, each on any [`Socket`]. Both are compiled anew for every
//! kind of socket, so the harness costs all of them the same. A [`Contender`] is both ends on a
//! link of their own, and [`Demo`] compares contenders.

mod client;
mod contender;
mod demo;
mod ledger;
mod outcome;
mod plan;
mod server;
mod socket;
#[cfg(test)]
mod tests;

pub use client::run;
pub(crate) use client::run_pinned;
pub use contender::{Contender, Ends, Evidence};
pub use demo::{Comparison, Demo};
pub use outcome::Outcome;
pub use plan::{MAX_PAYLOAD, Pace, Plan};
pub(crate) use server::serve_during;
pub use server::{Served, serve};
pub use socket::{Socket, Spinning, Wildcard, unless_idle};
