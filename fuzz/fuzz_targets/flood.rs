//! A stream of the load tool's datagrams, as a sink reads and counts them.
#![no_main]
#![allow(dead_code)]

// Included by path, because the command's crate needs the C build.
#[path = "../../crates/xudp-cli/src/flood/format.rs"]
mod format;
#[path = "../../crates/xudp-cli/src/flood/tally.rs"]
mod tally;

use format::{CONTROL_LEN, Packet};
use tally::{Seen, Tally};

const MAX_FLOWS: usize = 256;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let (mut tally, mut data) = (Tally::default(), 0);
    for packet in stream.chunks(CONTROL_LEN).filter_map(Packet::decode) {
        assert_eq!(Packet::decode(&packet.encode()), Some(packet));
        if let Packet::Data {
            step,
            flow,
            sequence,
        } = packet
        {
            tally.note(step, flow, sequence);
            data += 1;
            let seen = tally.seen(step);
            assert!(seen.received + seen.duplicates <= data && seen.reordered <= seen.received);
        }
    }
});
