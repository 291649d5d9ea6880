//! Where received datagrams go: the shapes of the receive calls.

use std::io::{self, IoSliceMut};

use super::message::{Arrival, LARGEST, with_scratch};
use super::socket::Twin;
use crate::types::envelope::Target;
use crate::{Datagram, Flags, RecvMeta};

/// The most datagrams that one call takes from the twin.
const BATCH: usize = 32;

/// A receive call's destination.
pub(crate) trait Sink {
    /// Whether it takes datagrams as they lie, and not copies of them.
    const OWNS: bool;

    /// How many more datagrams it takes.
    fn room(&self) -> usize;

    /// The full length of the first datagram that it took.
    #[cfg(feature = "timing")]
    fn first_len(&self) -> usize;

    /// Takes a datagram, or copies it and hands it back. There is room.
    fn put(&mut self, datagram: Datagram) -> Option<Datagram>;

    /// Receives at least one datagram from the twin. It shows them to `accept`, with the buffers
    /// that they lie in, and takes them if that returns true.
    fn read_twin(&mut self, twin: &Twin, flags: Flags, accept: impl Accept) -> io::Result<()>;
}

pub(crate) trait Accept: FnOnce(&[Arrival], &[IoSliceMut<'_>]) -> bool {}

impl<F: FnOnce(&[Arrival], &[IoSliceMut<'_>]) -> bool> Accept for F {}

/// Returns how many bytes fitted.
fn copy(payload: &[u8], buffer: &mut [u8]) -> usize {
    let len = payload.len().min(buffer.len());
    buffer[..len].copy_from_slice(&payload[..len]);
    len
}

/// One datagram, copied.
pub(crate) struct OneBuffer<'a> {
    pub buffer: &'a mut [u8],
    /// The full length.
    pub received: Option<usize>,
    /// Not a `SocketAddr`, which is written in small pieces and then copied in large ones: a stall.
    pub sender: Target,
}

impl<'a> OneBuffer<'a> {
    #[inline(always)]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self {
            buffer,
            received: None,
            sender: Target::new(None),
        }
    }
}

impl Sink for OneBuffer<'_> {
    const OWNS: bool = false;

    #[inline(always)]
    fn room(&self) -> usize {
        self.received.is_none().into()
    }

    #[cfg(feature = "timing")]
    fn first_len(&self) -> usize {
        self.received.unwrap_or(0)
    }

    fn put(&mut self, datagram: Datagram) -> Option<Datagram> {
        copy(datagram.payload(), self.buffer);
        (self.received, self.sender) = (Some(datagram.payload().len()), datagram.envelope.target);
        Some(datagram)
    }

    fn read_twin(&mut self, twin: &Twin, flags: Flags, accept: impl Accept) -> io::Result<()> {
        let (mut buffers, mut arrivals) = ([IoSliceMut::new(self.buffer)], [Arrival::default()]);
        if twin.receive(&mut buffers, &mut arrivals, flags)? == 1 && accept(&arrivals, &buffers) {
            let meta = arrivals[0].meta;
            (self.received, self.sender) = (Some(meta.full_len), meta.envelope.target);
        }
        Ok(())
    }
}

/// Several datagrams, copied. The slices are equally long.
pub(crate) struct ManyBuffers<'a, 'b> {
    pub buffers: &'a mut [IoSliceMut<'b>],
    pub meta: &'a mut [RecvMeta],
    pub filled: usize,
}

impl Sink for ManyBuffers<'_, '_> {
    const OWNS: bool = false;

    #[inline(always)]
    fn room(&self) -> usize {
        self.meta.len() - self.filled
    }

    #[cfg(feature = "timing")]
    fn first_len(&self) -> usize {
        self.meta.first().map_or(0, RecvMeta::full_len)
    }

    fn put(&mut self, datagram: Datagram) -> Option<Datagram> {
        let len = copy(datagram.payload(), &mut self.buffers[self.filled]);
        self.meta[self.filled] = RecvMeta {
            len,
            ..datagram.meta()
        };
        self.filled += 1;
        Some(datagram)
    }

    fn read_twin(&mut self, twin: &Twin, flags: Flags, accept: impl Accept) -> io::Result<()> {
        let (buffers, mut arrivals) = (
            &mut self.buffers[self.filled..],
            [Arrival::default(); BATCH],
        );
        let count = twin.receive(buffers, &mut arrivals, flags)?;
        if accept(&arrivals[..count], buffers) {
            for arrival in &arrivals[..count] {
                self.meta[self.filled] = arrival.meta;
                self.filled += 1;
            }
        }
        Ok(())
    }
}

/// Takes up to `MOST` datagrams, and no more than the sink has room for, onto the heap.
fn read_owned<const MOST: usize>(
    sink: &mut impl Sink,
    twin: &Twin,
    flags: Flags,
    accept: impl Accept,
) -> io::Result<()> {
    with_scratch(sink.room().min(MOST), |scratch| {
        let wanted = scratch.len() / LARGEST;
        let mut chunks = scratch.chunks_mut(LARGEST);
        let mut buffers: [_; MOST] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let mut arrivals = [Arrival::default(); MOST];
        let count = twin.receive(&mut buffers[..wanted], &mut arrivals, flags)?;
        if accept(&arrivals[..count], &buffers) {
            for (Arrival { meta, .. }, buffer) in arrivals[..count].iter().zip(&buffers) {
                sink.put(Datagram::on_heap(
                    buffer[..meta.len].to_vec(),
                    meta.envelope,
                ));
            }
        }
        Ok(())
    })
}

/// One owned datagram.
impl Sink for Option<Datagram> {
    const OWNS: bool = true;

    #[inline(always)]
    fn room(&self) -> usize {
        self.is_none().into()
    }

    #[cfg(feature = "timing")]
    fn first_len(&self) -> usize {
        self.as_ref().map_or(0, |first| first.payload().len())
    }

    #[inline(always)]
    fn put(&mut self, datagram: Datagram) -> Option<Datagram> {
        self.replace(datagram)
    }

    fn read_twin(&mut self, twin: &Twin, flags: Flags, accept: impl Accept) -> io::Result<()> {
        read_owned::<1>(self, twin, flags, accept)
    }
}

/// Owned datagrams, added to `batch` from `start` on, until it is `end` long.
pub(crate) struct ManyOwned<'a> {
    pub batch: &'a mut Vec<Datagram>,
    pub start: usize,
    pub end: usize,
}

impl<'a> ManyOwned<'a> {
    #[inline(always)]
    pub fn new(batch: &'a mut Vec<Datagram>, limit: usize) -> Self {
        let start = batch.len();
        Self {
            batch,
            start,
            end: start.saturating_add(limit),
        }
    }
}

impl Sink for ManyOwned<'_> {
    const OWNS: bool = true;

    #[inline(always)]
    fn room(&self) -> usize {
        self.end - self.batch.len()
    }

    #[cfg(feature = "timing")]
    fn first_len(&self) -> usize {
        self.batch
            .get(self.start)
            .map_or(0, |first| first.payload().len())
    }

    #[inline(always)]
    fn put(&mut self, datagram: Datagram) -> Option<Datagram> {
        self.batch.push(datagram);
        None
    }

    fn read_twin(&mut self, twin: &Twin, flags: Flags, accept: impl Accept) -> io::Result<()> {
        read_owned::<BATCH>(self, twin, flags, accept)
    }
}
