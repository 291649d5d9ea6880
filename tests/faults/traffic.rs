//! Echo traffic that runs while a test does its damage, and its account.

use std::collections::HashSet;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use xudp::UdpSocket;
use xudp_testbed::wait_until;

const PAUSE: Duration = Duration::from_millis(2);
/// Ten minutes' worth.
const MOST_REQUESTS: u64 = 300_000;

#[derive(Default)]
struct Counts {
    requests: AtomicU64,
    served: AtomicU64,
    echoes: AtomicU64,
    replies: AtomicU64,
    quiet: AtomicBool,
    ending: AtomicBool,
}

/// One turn of a thread, which returns whether there is another.
type Step = Box<dyn FnMut(&UdpSocket, &Counts) -> bool + Send>;

pub struct Traffic {
    pub server: UdpSocket,
    client: UdpSocket,
    counts: Arc<Counts>,
    /// The last one sends the requests.
    threads: Vec<JoinHandle<()>>,
}

fn request(serial: u64) -> Vec<u8> {
    serial.to_be_bytes().repeat(1 + serial as usize % 100)
}

impl Traffic {
    /// `client` sends numbered requests, and `server` echoes them in place.
    pub fn start(server: UdpSocket, client: UdpSocket) -> Self {
        let (counts, to) = (Arc::new(Counts::default()), server.local_addr().unwrap());
        let spawn = |socket: &UdpSocket, mut step: Step| {
            let (socket, counts) = (socket.try_clone().unwrap(), Arc::clone(&counts));
            socket
                .set_read_timeout(Some(Duration::from_millis(50)))
                .unwrap();
            thread::spawn(move || {
                while step(&socket, &counts) {
                    if counts.ending.load(SeqCst) {
                        break;
                    }
                }
            })
        };
        let receive = |socket: &UdpSocket| match socket.recv_datagram() {
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => None,
            outcome => Some(outcome.unwrap()),
        };
        let serve = move |socket: &UdpSocket, counts: &Counts| {
            if let Some(datagram) = receive(socket) {
                match socket.send_datagram(datagram) {
                    Ok(()) => _ = counts.echoes.fetch_add(1, SeqCst),
                    Err(refused) => {
                        assert!(refused.io_error().raw_os_error().is_some(), "{refused}")
                    }
                }
                counts.served.fetch_add(1, SeqCst);
            }
            true
        };
        let mut seen = HashSet::new();
        let check = move |socket: &UdpSocket, counts: &Counts| {
            if let Some(reply) = receive(socket) {
                let serial = u64::from_be_bytes(*reply.payload().first_chunk().unwrap());
                assert!(seen.insert(serial), "{serial} came twice");
                assert_eq!(reply.payload(), request(serial));
                counts.replies.fetch_add(1, SeqCst);
            }
            true
        };
        let mut serials = 0..MOST_REQUESTS;
        let ask = move |socket: &UdpSocket, counts: &Counts| {
            let Some(serial) = serials.next() else {
                return false;
            };
            counts
                .requests
                .fetch_add(socket.send_to(&request(serial), to).is_ok().into(), SeqCst);
            thread::sleep(PAUSE);
            !counts.quiet.load(SeqCst)
        };
        let threads = vec![
            spawn(&server, Box::new(serve)),
            spawn(&client, Box::new(check)),
            spawn(&client, Box::new(ask)),
        ];
        Self {
            server,
            client,
            counts,
            threads,
        }
    }

    #[track_caller]
    pub fn await_replies(&self) {
        let goal = self.counts.replies.load(SeqCst) + 10;
        wait_until("replies come", || self.counts.replies.load(SeqCst) >= goal);
    }

    /// Waits for round trips on the fast path. It leaves `path` alone until then, because that
    /// would do the monitor's work.
    #[track_caller]
    pub fn await_fast(&self) {
        let before = self.server.stats();
        wait_until("the fast path carries traffic both ways", || {
            let now = self.server.stats();
            now.fast_received() > before.fast_received() + 10
                && now.fast_sent() > before.fast_sent() + 10
        });
        self.await_replies();
        wait_until("the path is fast", || self.server.path().is_fast());
    }

    /// Ends traffic that the network did not disturb: each request was answered, or counted.
    #[track_caller]
    pub fn finish_whole(mut self) -> UdpSocket {
        self.counts.quiet.store(true, SeqCst);
        self.threads.pop().unwrap().join().unwrap();
        wait_until("every request is answered or counted as dropped", || {
            let dropped = self.server.stats().dropped() + self.client.stats().dropped();
            self.counts.requests.load(SeqCst) == self.counts.replies.load(SeqCst) + dropped
        });
        self.finish()
    }

    /// Ends the traffic. The server's counters must agree with what it did.
    #[track_caller]
    pub fn finish(mut self) -> UdpSocket {
        self.counts.ending.store(true, SeqCst);
        self.threads
            .drain(..)
            .for_each(|thread| thread.join().unwrap());
        let (stats, counts) = (self.server.stats(), &self.counts);
        assert_eq!(
            stats.fast_received() + stats.kernel_received(),
            counts.served.load(SeqCst)
        );
        assert_eq!(
            stats.fast_sent() + stats.kernel_sent(),
            counts.echoes.load(SeqCst)
        );
        assert_eq!(stats.get(xudp::Counter::DroppedBadChecksum), 0);
        self.server.try_clone().unwrap()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.counts.ending.store(true, SeqCst);
    }
}
