//! Switches for the project's own tests and benchmarks.
