//! Nanosecond timing that is cheap enough for a packet path.
//!
//! - [`Clock`] reads the CPU's counter and converts its ticks to nanoseconds.
//! - [`Histogram`] keeps a distribution of nanoseconds in fixed memory.
//!
//! ```
//! use xudp_timing::{Clock, Histogram};
//!
//! let clock = Clock::new();
//! let mut latency = Histogram::new();
//! for _ in 0..1000 {
//!     let start = clock.now();
//!     std::hint::black_box(2 + 2);
//!     latency.record(clock.nanos_since(start));
//! }
//! println!("p99 {} ns, by the {}", latency.percentile(99.0), clock.source());
//! ```

mod clock;
mod histogram;

pub use clock::{Clock, ClockSource, Ticks};
pub use histogram::Histogram;
