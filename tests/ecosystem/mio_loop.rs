//! The readiness descriptors under mio, which is edge-triggered.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::thread;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use xudp::{Mode, UdpSocket};
use xudp_testbed::{PATIENCE, Pair, require_privileges};

use crate::{MODES, SilentHost, bind, hold_sends, kernel, release_sends};

fn poll_of<'a>(descriptors: impl IntoIterator<Item = io::Result<BorrowedFd<'a>>>) -> Poll {
    let poll = Poll::new().unwrap();
    for (position, descriptor) in descriptors.into_iter().enumerate() {
        let mut source = SourceFd(&descriptor.unwrap().as_raw_fd());
        let registry = poll.registry();
        (registry.register(&mut source, Token(position), Interest::READABLE)).unwrap();
    }
    poll
}

fn signalled(poll: &mut Poll, within: Duration) -> Vec<usize> {
    let mut events = Events::with_capacity(16);
    poll.poll(&mut events, Some(within)).unwrap();
    events.iter().map(|event| event.token().0).collect()
}

fn unless_blocked<T>(outcome: io::Result<T>) -> Option<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        outcome => Some(outcome.unwrap()),
    }
}

fn nonblocking(socket: UdpSocket) -> UdpSocket {
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Each client waits for its echo, so one lost edge stops it for good.
#[test]
fn no_edge_is_lost_among_sockets_that_share_a_queue() {
    require_privileges!();
    const ROUNDS: u64 = 500;
    let pair = Pair::new().unwrap();
    let bind_one = |_| nonblocking(bind(&pair.a, Mode::Required));
    let sockets: Vec<_> = (0..7).map(bind_one).collect();
    let mut poll = poll_of(sockets.iter().map(UdpSocket::read_readiness));
    thread::scope(|scope| {
        for socket in &sockets {
            for client in [kernel(&pair.b), kernel(&pair.a)] {
                client.connect(socket.local_addr().unwrap()).unwrap();
                let ask = move |_| _ = client.send(b"x").and(client.recv(&mut [0])).unwrap();
                scope.spawn(move || (0..ROUNDS).for_each(ask));
            }
        }
        let mut left = 2 * ROUNDS * sockets.len() as u64;
        while left > 0 {
            let ready = signalled(&mut poll, PATIENCE);
            assert!(!ready.is_empty(), "no edge came, with {left} to go");
            for socket in ready.into_iter().map(|position| &sockets[position]) {
                while let Some(datagram) = unless_blocked(socket.recv_datagram()) {
                    socket.send_datagram(datagram).unwrap();
                    left -= 1;
                }
            }
        }
    });
    for stats in sockets.iter().map(UdpSocket::stats) {
        let received = (stats.fast_received(), stats.kernel_received());
        assert_eq!(received, (ROUNDS, ROUNDS), "{stats}");
    }
}

#[test]
fn an_error_is_an_edge_and_then_there_is_silence() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    for mode in MODES {
        let socket = nonblocking(bind(&pair.a, mode));
        socket.connect((pair.b.v4, 9)).unwrap();
        let mut poll = poll_of([socket.read_readiness()]);
        for _ in 0..3 {
            assert_eq!(unless_blocked(socket.recv(&mut [0])), None);
            assert!(signalled(&mut poll, Duration::ZERO).is_empty());
            socket.send(b"x").unwrap();
            assert_eq!(signalled(&mut poll, PATIENCE), [0]);
            let error = socket.recv(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
    }
}

#[test]
fn each_refusal_by_the_ring_is_followed_by_an_edge() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (nonblocking(bind(&pair.a, Mode::Required)), kernel(&pair.b));
    socket.connect(peer.local_addr().unwrap()).unwrap();
    let mut poll = poll_of([socket.write_readiness()]);
    for _ in 0..5 {
        assert_eq!(signalled(&mut poll, PATIENCE), [0]);
        hold_sends(&socket);
        let sends = (0..1000).map_while(|_| unless_blocked(socket.send(b"x")));
        assert_eq!(sends.count(), 16);
        release_sends(&socket);
        (0..16).for_each(|_| _ = peer.recv(&mut [0]).unwrap());
    }
    assert_eq!(socket.stats().fast_sent(), 80);
}

#[test]
fn a_full_twin_is_silent_until_it_has_room() {
    require_privileges!();
    for mode in MODES {
        let pair = Pair::new().unwrap();
        let (socket, host) = (bind(&pair.a, mode), SilentHost::beside(&pair.a));
        let socket = nonblocking(socket);
        socket.set_send_buffer_size(4096).unwrap();
        let mut poll = poll_of([socket.write_readiness()]);
        assert_eq!(signalled(&mut poll, PATIENCE), [0]);
        let sends = (0..1000).map_while(|_| unless_blocked(socket.send_to(b"x", host.address)));
        assert!((1..1000).contains(&sends.count()));
        assert!(signalled(&mut poll, Duration::from_millis(20)).is_empty());
        host.answer();
        assert_eq!(signalled(&mut poll, PATIENCE), [0]);
        socket.send_to(b"x", host.address).unwrap();
    }
}
