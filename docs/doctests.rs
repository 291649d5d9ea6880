//! Compiles the examples in the manual.
#![cfg(all(doctest, feature = "timing"))]

#[doc = include_str!("../README.md")]
mod readme {}
#[doc = include_str!("api.md")]
mod api {}
#[doc = include_str!("deployment.md")]
mod deployment {}
#[doc = include_str!("ixgbe.md")]
mod ixgbe {}
#[doc = include_str!("timing.md")]
mod timing {}
#[doc = include_str!("troubleshooting.md")]
mod troubleshooting {}
