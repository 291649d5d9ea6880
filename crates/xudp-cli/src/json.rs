//! The parts that the JSON of all subcommands has in common.

use serde_json::{Value, json};
use xudp::{Path, Stats};
use xudp_timing::Histogram;

/// Raised when a field changes its meaning or goes. New fields do not raise it.
pub const FORMAT_VERSION: u32 = 1;

/// The object `body`, marked with the format's version and the subcommand.
pub fn document(command: &str, mut body: Value) -> Value {
    body["format_version"] = FORMAT_VERSION.into();
    body["command"] = command.into();
    body
}

/// Which way a socket's datagrams travel.
pub fn path(path: &Path) -> Value {
    json!({ "fast": path.is_fast(), "description": path.to_string() })
}

/// Every counter of a socket, by name.
pub fn stats(stats: &Stats) -> Value {
    let counters = stats.iter();
    counters
        .map(|(counter, count)| (counter.name(), count))
        .collect()
}

/// A distribution of nanoseconds, or null if it is empty.
pub fn distribution(nanos: &Histogram) -> Value {
    if nanos.is_empty() {
        return Value::Null;
    }
    json!({
        "count": nanos.count(),
        "min": nanos.min(),
        "mean": nanos.mean(),
        "p50": nanos.percentile(50.0),
        "p90": nanos.percentile(90.0),
        "p99": nanos.percentile(99.0),
        "p99_9": nanos.percentile(99.9),
        "p99_99": nanos.percentile(99.99),
        "max": nanos.max(),
    })
}
