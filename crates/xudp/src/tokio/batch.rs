//! Batches and owned datagrams.

use std::io::{self, ErrorKind::WouldBlock, IoSliceMut};
use std::net::SocketAddr;
use std::task::{Context, Poll};

use super::UdpSocket;
use super::direction::Direction::{Receive, Send};
use crate::{BatchError, Datagram, Message, RecvMeta, SendError};

/// Batches, like those of [`xudp::UdpSocket`](crate::UdpSocket::recv_batch). A batch costs one unit
/// of tokio's budget.
impl UdpSocket {
    /// Waits for one datagram, takes along others that are ready, and returns how many. Each fills
    /// one of `buffers` and the matching entry of `meta`.
    pub async fn recv_batch(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        if buffers.is_empty() || meta.is_empty() {
            return Ok(0);
        }
        let call = || self.socket.recv_batch(buffers, meta);
        self.registration.async_io(Receive, call).await
    }

    /// Like [`recv_batch`](Self::recv_batch), without waiting.
    pub fn try_recv_batch(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let call = || self.socket.recv_batch(buffers, meta);
        self.registration.try_io(Receive, call)
    }

    /// Like [`recv_batch`](Self::recv_batch), for a hand-written future.
    pub fn poll_recv_batch(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let call = || self.socket.recv_batch(buffers, meta);
        self.registration.poll_io(Receive, cx, call)
    }

    /// Sends the messages in order, waiting for room. A message that cannot be sent fails alone.
    ///
    /// Dropped while it waits, it may have sent the first few. To know how many, use
    /// [`try_send_batch`](Self::try_send_batch) with [`writable`](Self::writable), or
    /// [`send_datagrams`](Self::send_datagrams).
    pub async fn send_batch(&self, messages: &[Message<'_>]) -> Result<(), BatchError> {
        let mut progress = Progress::of(messages.len());
        let call = || progress.note(self.socket.send_batch(&messages[progress.done..]));
        let outcome = self.registration.async_io(Send, call).await;
        progress.finish(outcome)
    }

    /// Like [`send_batch`](Self::send_batch), but the first message that finds no room fails with
    /// `WouldBlock`, and so do those behind it.
    pub fn try_send_batch(&self, messages: &[Message<'_>]) -> Result<(), BatchError> {
        let mut progress = Progress::of(messages.len());
        let call = || progress.note(self.socket.send_batch(messages));
        let outcome = self.registration.try_io(Send, call);
        progress.finish(outcome)
    }
}

/// Zero copy. See [`Datagram`].
impl UdpSocket {
    /// Receives one datagram, like
    /// [`xudp::UdpSocket::recv_datagram`](crate::UdpSocket::recv_datagram).
    pub async fn recv_datagram(&self) -> io::Result<Datagram> {
        let call = || self.socket.recv_datagram();
        self.registration.async_io(Receive, call).await
    }

    /// Like [`recv_datagram`](Self::recv_datagram), without waiting.
    pub fn try_recv_datagram(&self) -> io::Result<Datagram> {
        let call = || self.socket.recv_datagram();
        self.registration.try_io(Receive, call)
    }

    /// Waits for one datagram, takes along others that are ready, up to `limit` in all, and
    /// returns how many it added to the end of `batch`.
    pub async fn recv_datagrams(
        &self,
        batch: &mut Vec<Datagram>,
        limit: usize,
    ) -> io::Result<usize> {
        if limit == 0 {
            return Ok(0);
        }
        let call = || self.socket.recv_datagrams(batch, limit);
        self.registration.async_io(Receive, call).await
    }

    /// Like [`recv_datagrams`](Self::recv_datagrams), without waiting.
    pub fn try_recv_datagrams(&self, batch: &mut Vec<Datagram>, limit: usize) -> io::Result<usize> {
        let call = || self.socket.recv_datagrams(batch, limit);
        self.registration.try_io(Receive, call)
    }

    /// An empty datagram for `peer`. See
    /// [`xudp::UdpSocket::new_datagram`](crate::UdpSocket::new_datagram).
    pub fn new_datagram(&self, peer: SocketAddr) -> io::Result<Datagram> {
        self.socket.new_datagram(peer)
    }

    /// Sends a datagram to its [`peer`](Datagram::peer), or hands it back. Dropped while it waits,
    /// it drops the datagram unsent.
    pub async fn send_datagram(&self, datagram: Datagram) -> Result<(), SendError> {
        let mut unsent = Some(datagram);
        let call = || self.send_taken(&mut unsent);
        let outcome = self.registration.async_io(Send, call).await;
        hand_back(outcome, unsent)
    }

    /// Like [`send_datagram`](Self::send_datagram), without waiting.
    pub fn try_send_datagram(&self, datagram: Datagram) -> Result<(), SendError> {
        let mut unsent = Some(datagram);
        let call = || self.send_taken(&mut unsent);
        let outcome = self.registration.try_io(Send, call);
        hand_back(outcome, unsent)
    }

    /// Leaves the datagram in `unsent` if it is refused.
    fn send_taken(&self, unsent: &mut Option<Datagram>) -> io::Result<()> {
        let outcome = unsent.take().map(|one| self.socket.send_datagram(one));
        outcome.unwrap_or(Ok(())).map_err(|refused| {
            *unsent = Some(refused.datagram);
            refused.error
        })
    }

    /// Sends and removes the datagrams of `batch`, in order, waiting for room. Those that fail stay
    /// in it, in the order of [`BatchError::failures`].
    ///
    /// Dropped while it waits, it leaves in `batch` exactly those that were not sent.
    pub async fn send_datagrams(&self, batch: &mut Vec<Datagram>) -> Result<(), BatchError> {
        let mut progress = Progress::of(batch.len());
        let call = || {
            if progress.failures.is_empty() {
                return progress.note(self.socket.send_datagrams(batch));
            }
            // Those that failed before the wait are not tried again.
            let mut rest = batch.split_off(progress.failures.len());
            let outcome = self.socket.send_datagrams(&mut rest);
            batch.append(&mut rest);
            progress.note(outcome)
        };
        let outcome = self.registration.async_io(Send, call).await;
        progress.finish(outcome)
    }

    /// Like [`send_datagrams`](Self::send_datagrams), but the first datagram that finds no room
    /// fails with `WouldBlock`, and so do those behind it.
    pub fn try_send_datagrams(&self, batch: &mut Vec<Datagram>) -> Result<(), BatchError> {
        let mut progress = Progress::of(batch.len());
        let call = || progress.note(self.socket.send_datagrams(batch));
        let outcome = self.registration.try_io(Send, call);
        progress.finish(outcome)
    }
}

fn hand_back(outcome: io::Result<()>, unsent: Option<Datagram>) -> Result<(), SendError> {
    match (outcome, unsent) {
        (Err(error), Some(datagram)) => Err(SendError { error, datagram }),
        _ => Ok(()),
    }
}

/// A batch that may take several attempts to send.
struct Progress {
    count: usize,
    /// How many have been sent, or have failed for good.
    done: usize,
    failures: Vec<(usize, io::Error)>,
}

impl Progress {
    fn of(count: usize) -> Self {
        Self {
            count,
            done: 0,
            failures: Vec::new(),
        }
    }

    /// Books an attempt at all that were left. Fails with `WouldBlock` if some still are.
    fn note(&mut self, attempt: Result<(), BatchError>) -> io::Result<()> {
        for (position, error) in attempt.err().into_iter().flat_map(|error| error.failures) {
            if error.kind() == WouldBlock {
                self.done += position;
                return Err(error);
            }
            self.failures.push((self.done + position, error));
        }
        self.done = self.count;
        Ok(())
    }

    /// Those that are left fail with the error that ended the attempts.
    fn finish(mut self, outcome: io::Result<()>) -> Result<(), BatchError> {
        if let Err(error) = outcome {
            let again = || match error.kind() {
                WouldBlock => crate::process::would_block(),
                kind => io::Error::new(kind, error.to_string()),
            };
            let left = (self.done..self.count).map(|position| (position, again()));
            self.failures.extend(left);
        }
        match self.failures {
            failures if failures.is_empty() => Ok(()),
            failures => Err(BatchError { failures }),
        }
    }
}
