//! Whole frames, in both directions, against fixed bytes and against `etherparse`.

mod endpoints;
mod generate;
mod known;
mod properties;
mod refusals;
