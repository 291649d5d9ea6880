//! The shapes of the receive calls, as the rings fill them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use xudp_progs::Label;
use xudp_umem::Frame;
use xudp_wire::Parsed;

use crate::datagram::Buffer;
use crate::envelope::{Envelope, Target};
use crate::sink::{ManyBuffers, ManyOwned, OneBuffer, Sink};
use crate::{Datagram, RecvMeta};

/// What all datagrams of one lane have in common.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub slot: u16,
    pub interface: u32,
    pub queue: u16,
    pub target_flags: u32,
    pub accepts_partial_checksums: bool,
    pub timestamps: bool,
}

impl Origin {
    /// The scope that the kernel gives a sender's address.
    #[inline(always)]
    fn scope_of(&self, sender: std::net::Ipv6Addr) -> u32 {
        if sender.is_unicast_link_local() {
            self.interface
        } else {
            0
        }
    }

    #[inline(always)]
    fn sender(&self, frame: &[u8], parsed: Parsed) -> SocketAddr {
        let sender = parsed.source(frame);
        match sender.ip() {
            IpAddr::V6(ip) => SocketAddrV6::new(ip, sender.port(), 0, self.scope_of(ip)).into(),
            IpAddr::V4(ip) if self.target_flags & Target::PEER_AS_V6 != 0 => {
                (ip.to_ipv6_mapped(), sender.port()).into()
            }
            IpAddr::V4(_) => sender,
        }
    }

    #[inline(always)]
    fn envelope(&self, frame: &[u8], parsed: Parsed) -> Envelope {
        let ends = parsed.endpoints(frame);
        let scope_id = if parsed.is_ipv6() {
            self.scope_of(ends.source.ipv6())
        } else {
            0
        };
        let flags = self.target_flags | Target::REPLY_FROM_LOCAL;
        Envelope {
            target: Target {
                peer: ends.source,
                local: ends.destination,
                scope_id,
                flags,
            },
            stamp: if self.timestamps { stamp(frame) } else { 0 },
            interface: self.interface,
            queue: self.queue,
            traffic_class: parsed.traffic_class(),
        }
    }
}

#[cold]
fn stamp(frame: &[u8]) -> u64 {
    Label::of(frame).map_or(0, |label| label.nanos(crate::twin::monotonic_nanos()))
}

/// What a sink did with a frame.
pub(crate) enum Accepted {
    Copied(Frame),
    Kept,
    BadChecksum(Frame),
}

/// A receive call's destination.
pub(crate) trait FrameSink: Sink {
    fn is_full(&self) -> bool;

    /// Hears of a frame before it is parsed. Only timing cares.
    #[inline(always)]
    fn picked_up(&self, _frame: &[u8], _origin: &Origin) {}

    /// Checks and takes one datagram. The sink is not full.
    fn accept(&mut self, frame: Frame, parsed: Parsed, origin: &Origin) -> Accepted;
}

impl FrameSink for OneBuffer<'_> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.received.is_some()
    }

    #[inline(always)]
    fn accept(&mut self, frame: Frame, parsed: Parsed, origin: &Origin) -> Accepted {
        if parsed
            .verify_and_copy(frame.bytes(), self.buffer, origin.accepts_partial_checksums)
            .is_err()
        {
            return Accepted::BadChecksum(frame);
        }
        self.received = Some((parsed.payload_len(), origin.sender(frame.bytes(), parsed)));
        Accepted::Copied(frame)
    }
}

impl FrameSink for ManyBuffers<'_, '_> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.filled >= self.meta.len()
    }

    #[inline(always)]
    fn accept(&mut self, frame: Frame, parsed: Parsed, origin: &Origin) -> Accepted {
        let buffer = &mut self.buffers[self.filled];
        let Ok(len) =
            parsed.verify_and_copy(frame.bytes(), buffer, origin.accepts_partial_checksums)
        else {
            return Accepted::BadChecksum(frame);
        };
        self.meta[self.filled] = RecvMeta {
            envelope: origin.envelope(frame.bytes(), parsed),
            len,
            full_len: parsed.payload_len(),
        };
        self.filled += 1;
        Accepted::Copied(frame)
    }
}

#[inline(always)]
fn keep(
    mut frame: Frame,
    parsed: Parsed,
    origin: &Origin,
    store: impl FnOnce(Datagram),
) -> Accepted {
    let Ok(sum) = parsed.verify(frame.bytes(), origin.accepts_partial_checksums) else {
        return Accepted::BadChecksum(frame);
    };
    let envelope = origin.envelope(frame.bytes(), parsed);
    frame.trim_front(parsed.payload_start());
    frame.truncate(parsed.payload_len());
    // It counts against the socket's budget until the tag comes off.
    frame.set_tag(origin.slot.into());
    store(Datagram {
        buffer: Buffer::Frame(frame),
        envelope,
        sum,
    });
    Accepted::Kept
}

impl FrameSink for Option<Datagram> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.is_some()
    }

    #[inline(always)]
    fn accept(&mut self, frame: Frame, parsed: Parsed, origin: &Origin) -> Accepted {
        keep(frame, parsed, origin, |datagram| *self = Some(datagram))
    }
}

impl FrameSink for ManyOwned<'_> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.batch.len() >= self.end
    }

    #[inline(always)]
    fn accept(&mut self, frame: Frame, parsed: Parsed, origin: &Origin) -> Accepted {
        keep(frame, parsed, origin, |datagram| self.batch.push(datagram))
    }
}
