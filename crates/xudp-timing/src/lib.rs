//! Nanosecond timing that is cheap enough for a packet path.
//!
//! - [`Clock`] reads the CPU's counter and converts its ticks to nanoseconds.
//! - [`Histogram`] keeps a distribution of nanoseconds in fixed memory.
//! - A [`Stage`] names a piece of work. Its probes do nothing until a [`Recording`] runs.
//! - A [`Report`] merges what all threads have recorded.
//!
//! ```
//! use xudp_timing::{Recording, Stage};
//!
//! static REQUEST: Stage = Stage::new("request");
//! static PARSE: Stage = Stage::new("parse");
//! static ANSWER: Stage = Stage::new("answer");
//!
//! fn handle(request: &str) -> String {
//!     let mut span = REQUEST.enter();
//!     span.set_payload(request.len());
//!     let number: u64 = request.parse().unwrap_or(0);
//!     PARSE.lap();
//!     let answer = (number * 2).to_string();
//!     span.finish_with(&ANSWER);
//!     answer
//! }
//!
//! let recording = Recording::start()?;
//! for _ in 0..10_000 {
//!     handle("21");
//! }
//! let report = recording.report();
//! println!("{report}");
//! let parse = report.stage(&["request", "parse"]).unwrap();
//! assert_eq!(parse.all().histogram().count(), 10_000);
//! # Ok::<(), xudp_timing::AlreadyRecording>(())
//! ```
//!
//! A probe takes no lock and writes only memory of its own thread. It allocates only when its
//! thread first meets a stage or a payload size class.

mod clock;
mod histogram;
mod record;
mod report;

pub use clock::{Clock, ClockSource, Ticks};
pub use histogram::Histogram;
pub use record::{AlreadyRecording, Recording, RecordingBuilder, Span, Stage, is_recording};
pub use report::{Anomalies, Report, Sample, SizeClass, StageReport, Summary, Table, Unit};
