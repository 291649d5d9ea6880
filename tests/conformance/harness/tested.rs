//! The socket under test, and the claims that scenarios make about it.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xudp::{Counter, Stats};

use super::*;

/// Counters with how much each rose, in the order of [`Counter::ALL`].
pub type Counts = Vec<(Counter, u64)>;

const MARKERS: [&[u8]; 2] = [b"the marker of the fast path", b"the marker of the twin"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Received {
    pub from: SocketAddr,
    pub payload: Bytes,
}

/// It dereferences to its [`Socket`]. Checks of counters and paths apply where the socket has them.
#[derive(Clone)]
pub struct Tested<'a> {
    run: &'a Run,
    link: &'a Link,
    socket: Arc<dyn Socket>,
    marker: Option<Frame>,
    /// After `socket`, so that it is dropped later.
    _closing: Arc<Closing>,
}

/// Makes the last drop of a socket return only when it has left its port.
struct Closing;

impl Drop for Closing {
    fn drop(&mut self) {
        xudp_testbed::wait_for_children();
    }
}

fn tidy(counts: &[(Counter, u64)]) -> Counts {
    let total = |counter| counts.iter().filter(|c| c.0 == counter).map(|c| c.1).sum();
    let totals = Counter::ALL.iter().map(|&c| (c, total(c)));
    totals.filter(|&(_, count)| count > 0).collect()
}

impl<'a> Tested<'a> {
    pub(super) fn new(run: &'a Run, socket: Arc<dyn Socket>) -> Self {
        Self {
            run,
            link: run,
            socket,
            marker: None,
            _closing: Arc::new(Closing),
        }
    }

    /// The same socket, with frames injected and captured on another link.
    pub fn over(&self, link: &'a Link) -> Self {
        Self {
            link,
            ..self.clone()
        }
    }

    /// The same socket, with markers addressed like `frame`.
    pub fn marked_by(&self, frame: &Frame) -> Self {
        Self {
            marker: Some(frame.clone()),
            ..self.clone()
        }
    }

    /// The outcome of `try_clone`.
    pub fn duplicate(&self) -> Self {
        Self::new(self.run, self.socket.try_clone().unwrap())
    }

    /// A handle for a thread that outlives no borrow.
    pub fn shared(&self) -> Arc<dyn Socket> {
        Arc::clone(&self.socket)
    }

    #[track_caller]
    pub fn is_fast(&self) {
        if let Some(path) = self.path() {
            assert!(path.is_fast() && path.reason().is_none(), "{path}");
        }
    }

    /// The socket is on the kernel, for this kind of reason and in words that include `word`.
    #[track_caller]
    pub fn is_on_kernel(&self, kind: ReasonKind, word: &str) {
        if let Some(path) = self.path() {
            assert!(!path.is_fast(), "{path}");
            assert_eq!(path.reason().map(xudp::Reason::kind), Some(kind), "{path}");
            assert!(path.to_string().contains(word), "no {word:?} in: {path}");
        }
    }

    /// Another socket on its port keeps its receiving on the kernel.
    #[track_caller]
    pub fn has_rival(&self) {
        if let Some(path) = self.path() {
            let reason = path.interfaces()[0].receive_reason();
            assert_eq!(
                reason.map(xudp::Reason::kind),
                Some(ReasonKind::SharedPort),
                "{path}"
            );
        }
    }

    /// The firewall keeps at least its receiving on the kernel, in words that include `word`.
    #[track_caller]
    pub fn receives_behind(&self, word: &str) {
        if let Some(path) = self.path() {
            let reason = path.interfaces()[0].receive_reason();
            assert_eq!(
                reason.map(xudp::Reason::kind),
                Some(ReasonKind::Firewall),
                "{path}"
            );
            assert!(
                reason.unwrap().to_string().contains(word),
                "no {word:?} in: {path}"
            );
        }
    }

    /// Waits until the path is fast, or until it is not.
    #[track_caller]
    pub fn becomes_fast(&self, fast: bool) {
        wait_until("the path to change", || {
            self.path().is_none_or(|path| path.is_fast() == fast)
        });
    }

    fn counts_since(&self, before: &Stats) -> Counts {
        let now = self.stats().unwrap();
        let risen = now.iter().map(|(c, count)| (c, count - before.get(c)));
        risen.filter(|&(_, count)| count > 0).collect()
    }

    /// Does `work`, and tells what it added to the counters.
    pub fn counting<T>(&self, work: impl FnOnce() -> T) -> (T, Option<Counts>) {
        let before = self.stats();
        let value = work();
        (value, before.map(|before| self.counts_since(&before)))
    }

    /// Does `work`, which must add exactly `expected` to the counters. If that is all fast path,
    /// the kernel's UDP counters must stand still for xudp, and move for the reference.
    #[track_caller]
    pub fn carries<T>(&self, expected: &[(Counter, u64)], work: impl FnOnce() -> T) -> T {
        // A panic inside `work` does not name the scenario's line.
        println!("at {}", std::panic::Location::caller());
        let expected = tidy(expected);
        let kernel_counters = || self.run.a.udp_counters().unwrap();
        let all_fast = !expected.is_empty()
            && (expected.iter()).all(|(counter, _)| matches!(counter, ReceivedFast | SentFast));
        let kernel_before = all_fast.then(kernel_counters);
        let before = self.stats();
        let value = work();
        if let Some(before) = &before {
            // No call returns for a drop, so its count may come later.
            let is_loss = |counter: Counter| counter.name().starts_with('d');
            let still_due = |counts: &Counts| {
                let has = |counter| counts.iter().find(|c| c.0 == counter).map_or(0, |c| c.1);
                (expected.iter()).any(|&(counter, count)| is_loss(counter) && has(counter) < count)
            };
            comes_true(|| !still_due(&self.counts_since(before)));
            let path = self.path().unwrap();
            assert_eq!(self.counts_since(before), expected, "counters, on {path}");
        }
        if let Some(kernel_before) = kernel_before {
            let stood_still = kernel_counters() == kernel_before;
            assert_eq!(stood_still, before.is_some(), "the kernel's UDP counters");
        }
        value
    }

    /// Waits for the next datagram.
    #[track_caller]
    pub fn next(&self) -> Received {
        self.read(1 << 16, Flags::NONE).expect("nothing arrived")
    }

    /// Receives into `room` bytes. With `TRUNC`, zeros stand for what did not fit.
    pub fn read(&self, room: usize, flags: Flags) -> io::Result<Received> {
        let mut buffer = vec![0; room];
        let (len, from) = match flags {
            Flags::NONE => self.recv_from(&mut buffer),
            Flags::PEEK => self.peek_from(&mut buffer),
            _ => self.recvfrom(&mut buffer, flags),
        }?;
        buffer.resize(len, 0);
        let payload = Bytes(buffer);
        Ok(Received { from, payload })
    }

    /// The next datagram is the one in `frame`.
    #[track_caller]
    pub fn gets(&self, frame: &Frame) -> Received {
        let received = self.run.note(self.next());
        assert_eq!(received.payload, Bytes(frame.payload.clone()));
        assert_eq!(received.from.port(), frame.from.port());
        assert_eq!(
            received.from.ip().to_canonical(),
            frame.from.ip().to_canonical()
        );
        received
    }

    /// Injects `frame`, whose datagram must arrive under `counter`.
    #[track_caller]
    pub fn receives(&self, frame: &Frame, counter: Counter) -> Received {
        self.carries(&[(counter, 1)], || {
            self.link.inject(frame);
            self.gets(frame)
        })
    }

    /// An ordinary frame that the socket accepts.
    fn marker(&self) -> Frame {
        self.marker.clone().unwrap_or_else(|| {
            let local = self.local_addr().unwrap();
            let mut frame = self.link.frame_with(Family::of(local), Vec::new());
            if !local.ip().to_canonical().is_unspecified() {
                frame = frame.to(local.ip().to_canonical());
            }
            if let Ok(peer) = self.peer_addr() {
                frame.from = (peer.ip().to_canonical(), peer.port()).into();
            }
            frame.to_port(local.port())
        })
    }

    /// Injects `frames` and then a marker for each path, and returns all else that arrives.
    #[track_caller]
    pub fn sift(&self, frames: &[Vec<u8>]) -> Vec<Received> {
        if !frames.is_empty() {
            self.link.keep_order_across_flows();
        }
        frames.iter().for_each(|one| self.link.inject_bytes(one));
        let [fast, twin] = MARKERS.map(|text| self.marker().with(|f| f.payload = text.to_vec()));
        self.link.inject(&fast);
        self.link.inject(&twin.unusual());
        let (mut missing, mut delivered) = (MARKERS.len(), Vec::new());
        while missing > 0 {
            let received = self.next();
            match MARKERS.contains(&&received.payload.0[..]) {
                true => missing -= 1,
                false => delivered.push(received),
            }
        }
        delivered
    }

    /// What the markers of one [`sift`](Self::sift) add to the counters.
    pub fn marker_counts(&self) -> Counts {
        let is_this =
            |one: &xudp::InterfacePath| one.member().unwrap_or(one.name()) == self.link.a.interface;
        match self.path() {
            Some(path) if !path.is_fast() => vec![(ReceivedKernelOnly, 2)],
            Some(path) if !path.interfaces().iter().any(is_this) => {
                vec![(ReceivedOtherInterface, 2)]
            }
            _ => vec![(ReceivedFast, 1), (ReceivedUnusual, 1)],
        }
    }

    /// Injects `frame`, which must not arrive, nor be counted: it is not this socket's.
    #[track_caller]
    pub fn ignores(&self, frame: &Frame) {
        self.refuses(&frame.bytes(), None);
    }

    /// Injects a frame that must not arrive, and be counted under `counter` or not at all.
    #[track_caller]
    pub fn refuses(&self, frame: &[u8], counter: Option<Counter>) {
        let mut expected = self.marker_counts();
        expected.extend(counter.map(|counter| (counter, 1)));
        let delivered = self.carries(&expected, || {
            let delivered = self.sift(&[frame.to_vec()]);
            assert_eq!(delivered, [], "{frame:02x?}");
            delivered
        });
        self.run.note(delivered);
    }

    /// After a change: repeats `frame` until it arrives under `counter`.
    #[track_caller]
    pub fn comes_to_receive(&self, frame: &Frame, counter: Counter) -> Received {
        wait_until(&format!("a datagram to be {counter}"), || {
            let expected = tidy(&[self.marker_counts(), vec![(counter, 1)]].concat());
            let (delivered, counts) = self.counting(|| self.sift(&[frame.bytes()]));
            delivered.len() == 1 && counts.is_none_or(|counts| counts == expected)
        });
        self.receives(frame, counter)
    }

    /// After a change: repeats `frame` until it no longer arrives.
    #[track_caller]
    pub fn comes_to_ignore(&self, frame: &Frame) {
        wait_until("a datagram to be refused", || {
            self.sift(&[frame.bytes()]).is_empty()
        });
        assert_eq!(self.run.note(self.sift(&[frame.bytes()])), []);
    }

    /// Sends `payload`, to the connected peer if `to` is `None`, and returns it as captured.
    #[track_caller]
    pub fn transmit(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<Packet> {
        let sent = match to {
            Some(to) => self.send_to(payload, to),
            None => self.send(payload),
        }?;
        assert_eq!(sent, payload.len());
        let packet = self.link.capture();
        assert_eq!(packet.payload, Bytes(payload.to_vec()));
        Ok(packet)
    }

    /// Sends a small datagram, which must leave under `counter`.
    #[track_caller]
    pub fn sends(&self, to: impl Into<Option<SocketAddr>>, counter: Counter) -> Packet {
        self.sends_bytes(&self.run.payload(40), to, counter)
    }

    #[track_caller]
    pub fn sends_bytes(
        &self,
        payload: &[u8],
        to: impl Into<Option<SocketAddr>>,
        counter: Counter,
    ) -> Packet {
        let outcome = self.carries(&[(counter, 1)], || {
            self.transmit(payload, to.into()).unwrap()
        });
        self.check_and_note(outcome, counter)
    }

    #[track_caller]
    fn check_and_note(&self, packet: Packet, counter: Counter) -> Packet {
        let by_kernel = counter != SentFast || self.stats().is_none();
        let unfinished = by_kernel && packet.checksum == Checksum::Partial;
        assert!(
            packet.checksum == Checksum::Valid || unfinished,
            "{:?}",
            packet.checksum
        );
        assert!(packet.padding.iter().all(|&byte| byte == 0), "old bytes");
        self.run.note(packet)
    }

    /// After a change: sends `len` bytes until they leave under `counter` and look `right`.
    ///
    /// The second such send in a row is noted, as the first may have met the change halfway: when
    /// a path's MTU expires during a send, the kernel neither fragments nor sets don't-fragment.
    #[track_caller]
    pub fn comes_to_send(
        &self,
        len: usize,
        to: impl Into<Option<SocketAddr>>,
        counter: Counter,
        right: impl Fn(&Packet) -> bool,
    ) -> Packet {
        let (payload, to) = (self.run.payload(len), to.into());
        let mut last = None;
        let mut sends_right = || {
            let (outcome, counts) = last.insert(self.counting(|| self.transmit(&payload, to)));
            outcome.as_ref().is_ok_and(&right)
                && counts
                    .as_ref()
                    .is_none_or(|counts| counts == &[(counter, 1)])
        };
        // Such a send itself ends the state that it is counted for.
        let happens_once = matches!(counter, SentNeighbourUnknown | SentNeighbourCheck);
        let came = comes_true(|| sends_right() && (happens_once || sends_right()));
        assert!(came, "waiting for {counter}, the last send gave {last:?}");
        self.check_and_note(last.unwrap().0.unwrap(), counter)
    }

    /// A send fails with `error`, and is not counted.
    #[track_caller]
    pub fn cannot_send(&self, len: usize, to: impl Into<Option<SocketAddr>>, error: Errno) {
        let outcome = self.carries(&[], || self.transmit(&vec![0; len], to.into()));
        self.run.fails(outcome, error);
    }

    /// After a change: sends `len` bytes until that fails with `error`.
    #[track_caller]
    pub fn comes_to_fail(&self, len: usize, to: SocketAddr, error: Errno) {
        wait_until(&format!("a send to fail with {error}"), || {
            let outcome = self.transmit(&vec![0; len], Some(to));
            outcome.is_err_and(|failure| failure.raw_os_error() == Some(error as i32))
        });
        self.cannot_send(len, to, error);
    }

    /// One datagram each way between the usual addresses, under the counters given.
    #[track_caller]
    pub fn exchanges(&self, family: Family, received: Counter, sent: Counter) {
        let port = self.local_addr().unwrap().port();
        let from = self
            .receives(&self.link.frame(family).to_port(port), received)
            .from;
        self.sends(from, sent);
    }
}

/// Like [`wait_until`], for callers that have more to say about a failure.
fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let expired = Instant::now() > deadline;
        match condition() {
            false if !expired => std::thread::sleep(Duration::from_millis(2)),
            held => return held,
        }
    }
}

impl Deref for Tested<'_> {
    type Target = dyn Socket;

    fn deref(&self) -> &Self::Target {
        &*self.socket
    }
}

impl fmt::Debug for Tested<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a socket on {:?}", self.local_addr())
    }
}
