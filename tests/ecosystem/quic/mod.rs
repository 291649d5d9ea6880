//! `xudp-quinn`: the socket against quinn's contract, and whole connections against stock quinn.

mod connections;
mod contract;
mod peers;
