//! xudp's stages, and the probes that time them. Without the `timing` feature the macros expand to
//! nothing.
//!
//! A probe ends the stage that it names, so it stands *after* that stage's work.

#[cfg(feature = "timing")]
pub(crate) use enabled::*;

#[cfg(feature = "timing")]
#[cfg_attr(not(xdp), allow(dead_code))]
mod enabled {
    use xudp_timing::{Span, Stage};

    pub static SEND: Stage = Stage::new("send");
    pub static NEXT_HOP: Stage = Stage::new("next hop");
    pub static FRAME: Stage = Stage::new("frame");
    pub static COPY_AND_CHECKSUM: Stage = Stage::new("copy and checksum");
    pub static HEADERS: Stage = Stage::new("headers");
    pub static RING: Stage = Stage::new("ring");
    pub static KICK: Stage = Stage::new("kick");

    pub static RECEIVE: Stage = Stage::new("receive");
    pub static WAIT: Stage = Stage::new("wait");
    pub static PARSE: Stage = Stage::new("parse");
    pub static VERIFY_AND_COPY: Stage = Stage::new("verify and copy");
    pub static RECYCLE: Stage = Stage::new("recycle");
    pub static XDP_TO_PICK_UP: Stage = Stage::new("XDP to pick-up");

    pub static KERNEL_SOCKET: Stage = Stage::new("kernel socket");
    pub static STACK_TO_PICK_UP: Stage = Stage::new("stack to pick-up");

    /// A receive call. One that ends empty-handed leaves no trace, or polling would drown the rest.
    pub struct Receiving(Option<Span>);

    impl Receiving {
        #[inline(always)]
        pub fn begin() -> Self {
            Self(xudp_timing::is_recording().then(|| RECEIVE.enter()))
        }

        #[inline(always)]
        pub fn succeed(mut self, payload_len: impl FnOnce() -> Option<usize>) {
            if self.0.is_some()
                && let Some(len) = payload_len()
                && let Some(mut span) = self.0.take()
            {
                span.set_payload(len);
                span.finish_with(&RECYCLE);
            }
        }
    }

    impl Drop for Receiving {
        #[inline(always)]
        fn drop(&mut self) {
            if let Some(span) = self.0.take() {
                span.discard();
            }
        }
    }
}

/// - `probe!(STAGE)` ends a stage.
/// - `probe!(STAGE since stamp)` adds one that began at an `Option` of a monotonic time stamp, of
///   which the low 48 bits count.
/// - `probe!(send len)` times the rest of the block as a send call.
/// - `probe!(receive call)` begins a receive call, and `probe!(received call, len)` ends it.
///
/// Lengths are `Option`s, of the call's first payload. No argument is evaluated while timing is off.
#[cfg(feature = "timing")]
macro_rules! probe {
    ($stage:ident) => {
        $crate::probe::$stage.lap()
    };
    ($stage:ident since $stamp:expr) => {
        #[cfg(linux)]
        if xudp_timing::is_recording()
            && let Some(nanos) = $stamp
        {
            $crate::probe::$stage.since_monotonic(nanos)
        }
    };
    (send $len:expr) => {
        let _span = match xudp_timing::is_recording() {
            true => $len.map(|len| {
                let mut span = $crate::probe::SEND.enter();
                span.set_payload(len);
                span
            }),
            false => None,
        };
    };
    (receive $call:ident) => {
        let $call = $crate::probe::Receiving::begin();
    };
    (received $call:ident, $len:expr) => {
        $call.succeed(|| $len)
    };
}

#[cfg(not(feature = "timing"))]
macro_rules! probe {
    ($($anything:tt)*) => {};
}
