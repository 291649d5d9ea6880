//! What a run is asked to do.

use std::time::Duration;

use anyhow::{Result, ensure};

/// The longest UDP payload that IPv4 can carry.
pub const MAX_PAYLOAD: usize = 65_507;

/// When requests leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Each reply releases the next request. As in netperf, `burst + 1` are in flight.
    Replies {
        /// The requests in flight beyond the first.
        burst: usize,
    },
    /// So many a second, whatever the replies do. A round trip counts from the moment when its
    /// request was due, so a stall shows in every request that it held up.
    Rate(f64),
}

/// One run of the client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The payload of a request, in bytes.
    pub request_size: usize,
    /// The payload that a reply must have.
    pub response_size: usize,
    /// When requests leave.
    pub pace: Pace,
    /// How long to send.
    pub duration: Duration,
    /// How many requests to send at most.
    pub count: u64,
    /// How long to run beforehand without counting.
    pub warmup: Duration,
    /// How long after its request a reply is late.
    pub timeout: Duration,
}

impl Plan {
    /// An echo of `size` bytes, with one request in flight.
    pub fn echo(size: usize, duration: Duration) -> Self {
        Self {
            request_size: size,
            response_size: size,
            pace: Pace::Replies { burst: 0 },
            duration,
            count: u64::MAX,
            warmup: Duration::ZERO,
            timeout: Duration::from_secs(1),
        }
    }

    /// The bytes of a request's number that come back in its reply.
    pub(super) fn tag_len(&self) -> usize {
        self.request_size.min(self.response_size).min(8)
    }

    /// The most requests that can be in flight and still be told apart, with numbers to spare.
    fn in_flight_limit(&self) -> usize {
        if self.tag_len() == 1 { 128 } else { 32_768 }
    }

    pub(super) fn in_flight(&self) -> usize {
        match self.pace {
            Pace::Replies { burst } => burst.saturating_add(1),
            Pace::Rate(_) => self.in_flight_limit(),
        }
    }

    /// Refuses a plan that cannot be run.
    pub fn check(&self) -> Result<()> {
        for size in [self.request_size, self.response_size] {
            ensure!(
                (1..=MAX_PAYLOAD).contains(&size),
                "a payload of {size} bytes is not possible; use 1 to {MAX_PAYLOAD}"
            );
        }
        let limit = self.in_flight_limit();
        ensure!(
            self.in_flight() <= limit,
            "replies of these sizes tell only {limit} requests apart; use a burst below that{}",
            if self.tag_len() == 1 {
                ", or sizes of at least 2 bytes"
            } else {
                ""
            }
        );
        if let Pace::Rate(rate) = self.pace {
            ensure!(
                rate > 0.0 && rate <= 1e9,
                "a rate of {rate} is not possible; use more than 0 and at most 1e9 a second"
            );
        }
        Ok(())
    }
}
