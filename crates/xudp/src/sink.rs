//! Where received datagrams go: the shapes of the receive calls.

use std::io::{self, IoSliceMut};

use crate::envelope::Target;
use crate::twin::{self, Arrival, Twin};
use crate::{Datagram, Flags, RecvMeta};

/// A receive call's destination, as the twin fills it.
pub(crate) trait Sink {
    /// Takes at least one datagram from the twin, and shows each to `note`.
    fn read_twin(
        &mut self,
        twin: &Twin,
        flags: Flags,
        note: impl FnMut(&Arrival),
    ) -> io::Result<()>;
}

/// One datagram, copied.
pub(crate) struct OneBuffer<'a> {
    pub buffer: &'a mut [u8],
    /// The full length.
    pub received: Option<usize>,
    /// Not a `SocketAddr`, which is written in small pieces and then copied in large ones: a stall.
    pub sender: Target,
}

impl Sink for OneBuffer<'_> {
    fn read_twin(
        &mut self,
        twin: &Twin,
        flags: Flags,
        mut note: impl FnMut(&Arrival),
    ) -> io::Result<()> {
        twin.receive(&mut [IoSliceMut::new(self.buffer)], flags, |arrival| {
            note(arrival);
            self.received = Some(arrival.meta.full_len);
            self.sender = arrival.meta.envelope.target;
        })
    }
}

/// Several datagrams, copied. The slices are equally long.
pub(crate) struct ManyBuffers<'a, 'b> {
    pub buffers: &'a mut [IoSliceMut<'b>],
    pub meta: &'a mut [RecvMeta],
    pub filled: usize,
}

impl Sink for ManyBuffers<'_, '_> {
    fn read_twin(
        &mut self,
        twin: &Twin,
        flags: Flags,
        mut note: impl FnMut(&Arrival),
    ) -> io::Result<()> {
        twin.receive(&mut self.buffers[self.filled..], flags, |arrival| {
            note(arrival);
            self.meta[self.filled] = arrival.meta;
            self.filled += 1;
        })
    }
}

/// One owned datagram.
impl Sink for Option<Datagram> {
    fn read_twin(
        &mut self,
        twin: &Twin,
        flags: Flags,
        mut note: impl FnMut(&Arrival),
    ) -> io::Result<()> {
        twin::with_scratch(|scratch| {
            let mut meta = RecvMeta::default();
            twin.receive(&mut [IoSliceMut::new(scratch)], flags, |arrival| {
                note(arrival);
                meta = arrival.meta;
            })?;
            *self = Some(Datagram::on_heap(
                scratch[..meta.len].to_vec(),
                meta.envelope,
            ));
            Ok(())
        })
    }
}

/// Owned datagrams, added to `batch` until it is `end` long.
pub(crate) struct ManyOwned<'a> {
    pub batch: &'a mut Vec<Datagram>,
    pub end: usize,
}

impl Sink for ManyOwned<'_> {
    fn read_twin(
        &mut self,
        twin: &Twin,
        flags: Flags,
        note: impl FnMut(&Arrival),
    ) -> io::Result<()> {
        let mut one: Option<Datagram> = None;
        one.read_twin(twin, flags, note)?;
        self.batch.extend(one);
        Ok(())
    }
}
