//! What a call on the twin takes and gives besides the payload.

use std::cell::Cell;
use std::net::IpAddr;

use crate::RecvMeta;

/// Room for any datagram.
pub(crate) const LARGEST: usize = 1 << 16;

thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

/// For rare work, whose buffer of megabytes each thread that happens on it must not keep.
#[cfg(xdp)]
pub(crate) fn without_keeping_scratch(work: impl FnOnce()) {
    let kept = SCRATCH.try_with(Cell::take).unwrap_or_default();
    work();
    let _ = SCRATCH.try_with(|scratch| scratch.set(kept));
}

/// Lends `read` a buffer that holds any `count` datagrams.
pub(crate) fn with_scratch<T>(count: usize, read: impl FnOnce(&mut [u8]) -> T) -> T {
    // Taken out for the call, and made afresh if it is in use or the thread is ending.
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    if scratch.len() < count * LARGEST {
        // Unlike a resize, this touches no page.
        scratch = vec![0; count * LARGEST];
    }
    let outcome = read(&mut scratch[..count * LARGEST]);
    let _ = SCRATCH.try_with(|kept| kept.set(scratch));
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
    with_scratch(1, |_| ());
    without_keeping_scratch(|| with_scratch(32, |buffer| assert_eq!(buffer.len(), 32 * LARGEST)));
    assert_eq!(SCRATCH.take().len(), LARGEST);
}
