//! Support code shared by the examples, benchmarks and end-to-end tests.

pub mod bench;
pub mod floor;
pub mod rig;
pub mod usage;

/// Compiles the examples in the manual.
#[cfg(all(doctest, feature = "timing"))]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/api.md")]
    mod api {}
    #[doc = include_str!("../docs/async.md")]
    mod asynchronous {}
    #[doc = include_str!("../docs/deployment.md")]
    mod deployment {}
    #[doc = include_str!("../docs/ixgbe.md")]
    mod ixgbe {}
    #[doc = include_str!("../docs/monitoring.md")]
    mod monitoring {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
    #[doc = include_str!("../docs/timing.md")]
    mod timing {}
}
