//! Support code shared by the examples, benchmarks and end-to-end tests.

pub mod bench;
pub mod floor;
pub mod rig;
pub mod usage;
