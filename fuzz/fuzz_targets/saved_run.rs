//! A saved run of `xudp profile`: what the reader accepts is safe to compute with.
//!
//! Start from `seeds/saved_run`, as chance does not find a valid run.
#![no_main]
#![allow(dead_code)]

// Included by path, because the command's crate needs the C build.
#[path = "../../crates/xudp-cli/src/report/distribution.rs"]
mod distribution;
#[path = "../../crates/xudp-cli/src/report/load.rs"]
mod load;
#[path = "../../crates/xudp-cli/src/report/run.rs"]
mod run;

use distribution::Distribution;
use run::{Measurement, Run};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(run) = Run::parse(bytes) else { return };
    for measurement in &run.measurements {
        assert!(measurement.unaccounted().is_finite());
        std::hint::black_box((measurement.unaccounted_share(), measurement.probe_effect()));
        for stage in &measurement.stages {
            std::hint::black_box((stage.name(), measurement.unaccounted_in(stage)));
        }
        let trip = &measurement.round_trip;
        assert!(trip.quantile(0.0) <= trip.quantile(1.0));
    }
    Run::parse(&serde_json::to_vec(&run).unwrap()).unwrap();
});
