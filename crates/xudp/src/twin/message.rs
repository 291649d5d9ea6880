//! What a call on the twin takes and gives besides the payload.

use std::cell::Cell;
use std::io;
use std::net::IpAddr;

use memmap2::MmapMut;

use crate::RecvMeta;

/// Room for any datagram.
pub(crate) const LARGEST: usize = 1 << 16;

thread_local! {
    /// A mapping costs only the pages that datagrams touch, and returns them at its end. An allocator
    /// may clear all of a block, and keep a freed one for each thread.
    static SCRATCH: Cell<Option<MmapMut>> = const { Cell::new(None) };
}

/// For rare work, whose buffer of megabytes each thread that happens on it must not keep.
#[cfg(xdp)]
pub(crate) fn without_keeping_scratch(work: impl FnOnce()) {
    let kept = SCRATCH.try_with(Cell::take).unwrap_or_default();
    work();
    let _ = SCRATCH.try_with(|scratch| scratch.set(kept));
}

/// Lends `read` a buffer that holds any `count` datagrams, or any one if memory is short.
pub(crate) fn with_scratch<T>(
    count: usize,
    read: impl FnOnce(&mut [u8]) -> io::Result<T>,
) -> io::Result<T> {
    let len = count * LARGEST;
    // Taken out for the call, and made afresh if it is in use or the thread is ending.
    let mut scratch = match SCRATCH.try_with(Cell::take) {
        Ok(Some(kept)) if kept.len() >= len => kept,
        _ => MmapMut::map_anon(len).or_else(|_| MmapMut::map_anon(LARGEST))?,
    };
    let len = len.min(scratch.len());
    let outcome = read(&mut scratch[..len]);
    let _ = SCRATCH.try_with(|kept| kept.set(Some(scratch)));
    outcome
}

/// A datagram from the twin, with what tells why it came that way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrival {
    pub meta: RecvMeta,
    pub reassembled: bool,
}

/// What one send overrides.
pub(crate) struct Extras {
    pub source: Option<IpAddr>,
    /// Whether it goes over IPv6, and the value.
    #[cfg_attr(not(linux), expect(dead_code))]
    pub traffic_class: Option<(bool, u8)>,
    pub segment_size: u16,
}

#[cfg(all(test, xdp))]
#[test]
fn a_thread_keeps_its_own_scratch_and_not_that_of_rare_work() {
    let lent = |count| with_scratch(count, |buffer| Ok(buffer.len())).unwrap();
    assert_eq!([lent(0), lent(1)], [0, LARGEST]);
    without_keeping_scratch(|| assert_eq!(lent(32), 32 * LARGEST));
    assert_eq!(SCRATCH.take().unwrap().len(), LARGEST);
}
