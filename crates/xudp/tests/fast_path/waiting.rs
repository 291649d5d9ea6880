//! Sleeping readers and event loops are woken, whoever reads the ring.

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use xudp::{Counter, Wait};
use xudp_testbed::{Pair, require_privileges};

use super::*;

fn is_ready(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    ppoll(
        &mut [PollFd::new(descriptor, PollFlags::POLLIN)],
        Some(within.into()),
        None,
    )
    .unwrap()
        == 1
}

#[test]
fn many_sleepers_on_one_queue_each_get_their_own() {
    require_privileges!();
    const ROUNDS: u16 = 40;
    let pair = Pair::new().unwrap();
    let sockets: Vec<_> = (0..12)
        .map(|_| bind_with(fast().wait(Wait::Sleep), &pair.a, pair.a.v4))
        .collect();
    let peer = kernel(&pair.b);
    std::thread::scope(|threads| {
        for socket in sockets.iter().flat_map(|socket| [socket; 2]) {
            threads.spawn(move || {
                (0..ROUNDS).for_each(|_| {
                    socket
                        .send_datagram(socket.recv_datagram().unwrap())
                        .unwrap()
                })
            });
        }
        for round in 0..ROUNDS {
            for socket in &sockets {
                (0..2)
                    .for_each(|_| _ = peer.send_to(&round.to_be_bytes(), address(socket)).unwrap());
                for _ in 0..2 {
                    let mut buf = [0; 2];
                    assert_eq!(
                        (peer.recv_from(&mut buf).unwrap().1, u16::from_be_bytes(buf)),
                        (address(socket), round)
                    );
                }
            }
        }
    });
    assert!(
        sockets
            .iter()
            .all(|socket| socket.stats().fast_received() == 2 * u64::from(ROUNDS))
    );
}

#[test]
fn every_wait_hears_the_twin_and_ends_at_the_timeout() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let local = kernel(&pair.a);
    for wait in [Wait::Spin, Wait::Adaptive, Wait::Sleep] {
        let socket = bind_with(fast().wait(wait), &pair.a, pair.a.v4);
        for _ in 0..3 {
            std::thread::scope(|threads| {
                threads.spawn(|| socket.recv(&mut [0; 8]).unwrap());
                std::thread::sleep(Duration::from_millis(5));
                local.send_to(b"local", address(&socket)).unwrap();
            });
        }
        assert_eq!(socket.stats().get(Counter::ReceivedLocal), 3);
        let (timeout, start) = (Duration::from_millis(30), Instant::now());
        socket.set_read_timeout(Some(timeout)).unwrap();
        assert_eq!(
            socket.recv(&mut [0; 8]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
        assert!(start.elapsed() >= timeout);
    }
}

#[test]
fn neither_path_starves_the_other() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, local, remote) = (bind(&pair.a), kernel(&pair.a), kernel(&pair.b));
    for sender in [&remote, &local] {
        (0..100).for_each(|_| _ = sender.send_to(b"x", address(&socket)).unwrap());
    }
    (0..20).for_each(|_| _ = socket.recv(&mut [0; 8]).unwrap());
    assert_eq!(
        (
            socket.stats().fast_received(),
            socket.stats().kernel_received()
        ),
        (10, 10)
    );
}

#[test]
fn readiness_follows_both_paths_and_falls_silent() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    // More than may poll the queue themselves.
    let sockets: Vec<_> = (0..7).map(|_| bind(&pair.a)).collect();
    let (reader, remote, local) = (bind(&pair.a), kernel(&pair.b), kernel(&pair.a));
    for socket in &sockets {
        socket.set_nonblocking(true).unwrap();
        let gate = socket.read_readiness().unwrap();
        for (sender, handed_over) in [(&remote, false), (&remote, true), (&local, false)] {
            assert_eq!(
                socket.recv(&mut [0; 8]).unwrap_err().kind(),
                ErrorKind::WouldBlock
            );
            assert!(!is_ready(gate, Duration::ZERO));
            sender.send_to(b"x", address(socket)).unwrap();
            if handed_over {
                remote
                    .send_to(b"y", address(&reader))
                    .and_then(|_| reader.recv(&mut [0; 8]))
                    .unwrap();
            }
            assert!(is_ready(gate, PATIENCE));
            assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 1);
        }
        assert_eq!(socket.stats().fast_received(), 2);
        assert!(is_ready(socket.write_readiness().unwrap(), Duration::ZERO));
    }
}

#[test]
fn a_full_ring_blocks_sends_until_it_drains() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (bind(&pair.a), kernel(&pair.b));
    let to = peer.local_addr().unwrap();
    socket.set_send_buffer_size(4096).unwrap();
    socket.set_nonblocking(true).unwrap();
    let gate = socket.write_readiness().unwrap();
    xudp::internals::hold_kicks(&socket, true);
    assert_eq!(
        std::iter::from_fn(|| socket.send_to(b"x", to).ok()).count(),
        16
    );
    socket.set_nonblocking(false).unwrap();
    socket
        .set_write_timeout(Some(Duration::from_millis(10)))
        .unwrap();
    assert_eq!(
        socket.send_to(b"x", to).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    assert!(is_ready(gate, PATIENCE));
    xudp::internals::hold_kicks(&socket, false);
    socket.set_write_timeout(None).unwrap();
    socket.send_to(b"x", to).unwrap();
    (0..17).for_each(|_| _ = peer.recv(&mut [0; 8]).unwrap());
    assert_eq!(socket.stats().fast_sent(), 17);
}
