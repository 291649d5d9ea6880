//! One socket, the threads that read it, and the account of what was sent to it.

use std::collections::HashMap;
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use xudp::{Datagram, RecvMeta, UdpSocket};

use crate::bans::BANNED;
use crate::dice::Dice;

pub const LONGEST: usize = 4000;
/// Longer ones are fragmented under some faults, and may then be overtaken.
const LONGEST_IN_ORDER: usize = 900;
/// How soon a reader notices that it should end. A timeout would hide a lost wake-up, so
/// `Single` and `EventLoop` wait without one.
const TIMEOUT: Duration = Duration::from_millis(200);

/// The payload with this serial number. It tells its own length.
pub fn payload(serial: u64, len: usize) -> Vec<u8> {
    let mut bytes = serial.to_le_bytes().to_vec();
    let word = Dice::new(serial ^ (len as u64) << 48).roll().to_le_bytes();
    // A period that is prime to the word's shows bytes that have moved by whole words.
    bytes.extend([&word[..], &word[..3]].concat().repeat(len / 11 + 1));
    bytes.truncate(len);
    bytes
}

/// How a station receives.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    Single,
    Batch,
    /// Zero-copy. It passes the datagrams to another thread.
    Owned,
    Split,
    EventLoop,
}

#[derive(Default)]
pub struct Account {
    /// Sent, and neither delivered nor settled: serial numbers, with their senders' ports.
    pub on_the_way: HashMap<u64, u16>,
    /// Given up when the link was last disturbed. They may still come.
    pub given_up: HashMap<u64, u16>,
    /// The last serial number from each port, while flows must keep their order.
    latest: Option<HashMap<u16, u64>>,
    pub delivered: u64,
    /// Of those, the ones whose order was checked.
    pub ordered: u64,
    /// Of those, the ones that had been given up.
    pub late: u64,
    /// The socket's count of drops, as far as it was set against missing datagrams.
    pub dropped: u64,
    /// Its further drops, which a policy has made.
    pub banned: u64,
    pub held: Vec<Datagram>,
    pub fault: Option<String>,
}

impl Account {
    fn check_order(&mut self, port: u16, serial: u64) {
        let Some(latest) = &mut self.latest else {
            return;
        };
        self.ordered += 1;
        if let Some(newer) = latest.insert(port, serial).filter(|&last| last > serial) {
            self.fault = Some(format!(
                "datagram {newer} of port {port} has overtaken {serial}"
            ));
        }
    }
}

#[derive(Default)]
struct Shared {
    account: Mutex<Account>,
    stalled: AtomicBool,
    ending: AtomicBool,
}

impl Shared {
    fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().expect("a reader panicked")
    }

    fn note(&self, bytes: &[u8]) {
        let serial = bytes
            .first_chunk()
            .map_or(0, |serial| u64::from_le_bytes(*serial));
        let is_intact = bytes.len() >= 8 && bytes == payload(serial, bytes.len());
        let mut account = self.account();
        account.delivered += 1;
        if bytes == BANNED {
            account.fault = Some("a datagram has passed a policy on its way in".into());
        } else if !is_intact {
            account.fault = Some(format!("datagram {serial} is corrupt: {bytes:02x?}"));
        } else if account.given_up.remove(&serial).is_some() {
            account.late += 1;
        } else if let Some(port) = account.on_the_way.remove(&serial) {
            if bytes.len() <= LONGEST_IN_ORDER {
                account.check_order(port, serial);
            }
        } else {
            account.fault = Some(format!(
                "datagram {serial} is a duplicate, or another socket's"
            ));
        }
    }

    /// Calls `receive` until the station ends.
    fn read(&self, mut receive: impl FnMut() -> io::Result<()>) {
        while !self.ending.load(Relaxed) {
            if self.stalled.load(Relaxed) {
                thread::sleep(Duration::from_millis(10));
                continue;
            }
            match receive() {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
                        && !self.ending.load(Relaxed) =>
                {
                    self.account().fault = Some(format!("a receive failed: {error}"));
                    return;
                }
                _ => {}
            }
        }
    }
}

type Receive = Box<dyn FnMut(&Shared) -> io::Result<()> + Send>;

pub struct Station {
    pub socket: UdpSocket,
    /// Where it is reached, also if it is bound to a wildcard.
    pub address: SocketAddr,
    pub style: Style,
    shared: Arc<Shared>,
    readers: Vec<JoinHandle<()>>,
}

impl Station {
    pub fn start(socket: UdpSocket, address: SocketAddr, style: Style) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let (own, mut readers) = (socket.try_clone()?, Vec::new());
        let mut spawn = |mut receive: Receive| {
            let shared = Arc::clone(&shared);
            readers.push(thread::spawn(move || shared.read(|| receive(&shared))));
        };
        let mut buffer = vec![0; 8 * LONGEST];
        if !matches!(style, Style::Single) {
            socket.set_read_timeout(Some(TIMEOUT))?;
        }
        match style {
            Style::Single => spawn(Box::new(move |shared| {
                own.recv(&mut buffer).map(|len| shared.note(&buffer[..len]))
            })),
            Style::Batch => spawn(Box::new(move |shared| {
                let mut slices: Vec<_> = buffer.chunks_mut(LONGEST).map(IoSliceMut::new).collect();
                let mut meta = [RecvMeta::default(); 8];
                let count = own.recv_batch(&mut slices, &mut meta)?;
                (0..count).for_each(|at| shared.note(&slices[at][..meta[at].len()]));
                Ok(())
            })),
            Style::Owned => spawn(Box::new(move |shared| {
                let mut batch = Vec::new();
                own.recv_datagrams(&mut batch, 16)?;
                batch
                    .iter()
                    .for_each(|datagram| shared.note(datagram.payload()));
                shared.account().held.extend(batch);
                Ok(())
            })),
            Style::Split => own.split().into_iter().for_each(|mut handle| {
                spawn(Box::new(move |shared| {
                    handle
                        .recv_datagram()
                        .map(|datagram| shared.note(datagram.payload()))
                }));
            }),
            Style::EventLoop => spawn(Box::new(move |shared| {
                poll(
                    &mut [PollFd::new(own.read_readiness()?, PollFlags::POLLIN)],
                    None::<u16>,
                )?;
                loop {
                    let (len, _) = xudp::recvfrom(&own, &mut buffer, xudp::Flags::DONTWAIT)?;
                    shared.note(&buffer[..len]);
                }
            })),
        }
        Ok(Self {
            address,
            socket,
            style,
            shared,
            readers,
        })
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.shared.account()
    }

    /// The socket's count of drops, without a policy's.
    pub fn dropped(&self) -> u64 {
        let banned = self.account().banned;
        self.socket.stats().dropped().saturating_sub(banned)
    }

    /// Only a single reader is promised the order.
    pub fn expect_order(&self, on: bool) {
        self.account().latest = (on && self.readers.len() == 1).then(HashMap::new);
    }

    pub fn stall(&self, on: bool) {
        self.shared.stalled.store(on, Relaxed);
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.shared.ending.store(true, Relaxed);
        if self.socket.send_to(b"wake up", self.address).is_ok() {
            self.readers.drain(..).for_each(|reader| _ = reader.join());
        }
    }
}
