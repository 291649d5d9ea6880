//! Several queues, a handle for each, and workers that share a port.

use std::io::ErrorKind;

use xudp::{Counter, Flags};
use xudp_testbed::{Pair, require_privileges};

use super::*;

fn send_on(pair: &Pair, queue: u32, peer: &std::net::UdpSocket, to: SocketAddr) {
    pair.b.send_on_queue(queue).unwrap();
    peer.send_to(&[queue as u8], to).unwrap();
}

#[test]
fn one_socket_hears_every_queue_and_a_peek_holds() {
    require_privileges!();
    let pair = Pair::builder().queues(4).build().unwrap();
    let (socket, peer) = (bind(&pair.a), kernel(&pair.b));
    (0..8).for_each(|turn| send_on(&pair, turn % 4, &peer, address(&socket)));
    let mut queues = Vec::new();
    for _ in 0..8 {
        let mut peeked = [9];
        xudp::recvfrom(&socket, &mut peeked, Flags::PEEK).unwrap();
        let datagram = socket.recv_datagram().unwrap();
        assert_eq!(
            (datagram.payload(), datagram.meta().queue()),
            (&peeked[..], Some(peeked[0].into()))
        );
        queues.push(peeked[0]);
        socket.send_datagram(datagram).unwrap();
    }
    assert_eq!(queues, [0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(
        [Counter::ReceivedFast, Counter::SentFast].map(|counter| socket.stats().get(counter)),
        [8, 8]
    );
    assert_frames_conserved(&pair.a, 0);
}

#[test]
fn queues_that_were_not_taken_arrive_through_the_twin() {
    require_privileges!();
    let pair = Pair::builder().queues(4).build().unwrap();
    let (socket, peer) = (
        bind_with(fast().queues([1, 2]), &pair.a, pair.a.v4),
        kernel(&pair.b),
    );
    for queue in 0..4 {
        send_on(&pair, queue, &peer, address(&socket));
        assert_eq!(
            socket.recv_datagram().unwrap().meta().queue(),
            [None, Some(1), Some(2), None][queue as usize]
        );
    }
    assert_eq!(socket.stats().get(Counter::ReceivedOtherQueue), 2);
    assert!(socket.path().to_string().contains("queues 1-2"));
}

#[test]
fn each_handle_has_its_own_queue_and_the_first_the_twin() {
    require_privileges!();
    let pair = Pair::builder().queues(3).build().unwrap();
    let (socket, peer) = (bind(&pair.a), kernel(&pair.b));
    let to = address(&socket);
    let mut handles = socket.split();
    std::thread::scope(|threads| {
        for (handle, queue) in handles.iter_mut().zip(0..) {
            threads.spawn(move || {
                assert_eq!(
                    (handle.queue(), handle.reads_kernel()),
                    (Some(queue), queue == 0)
                );
                let cpu = handle.pin_thread().unwrap();
                assert_eq!(xudp_testbed::allowed_cpus().unwrap(), [cpu]);
                let datagram = handle.recv_datagram().unwrap();
                assert_eq!(datagram.payload(), [queue as u8]);
                handle.send_datagram(datagram).unwrap();
            });
        }
        for queue in [2, 0, 1] {
            send_on(&pair, queue, &peer, to);
            assert_eq!(peer.recv(&mut [0; 8]).unwrap(), 1);
        }
    });
    assert_eq!(handles[0].socket().stats().get(Counter::SentFast), 3);
    kernel(&pair.a).send_to(b"local", to).unwrap();
    assert_eq!(handles[0].socket().peek(&mut [0; 8]).unwrap(), 5);
    handles[0].socket().set_nonblocking(true).unwrap();
    assert_eq!(
        handles[1].recv_datagram().unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    assert_eq!(handles[0].recv_datagram().unwrap().payload(), b"local");
}

#[test]
fn a_socket_on_the_kernel_splits_into_one_handle() {
    let socket = UdpSocket::builder()
        .mode(Mode::Kernel)
        .bind("127.0.0.1:0")
        .unwrap();
    let to = address(&socket);
    let [handle] = &mut socket.split()[..] else {
        panic!("not one handle")
    };
    assert_eq!(
        (handle.queue(), handle.interface(), handle.reads_kernel()),
        (None, None, true)
    );
    handle.send_to(b"self", to).unwrap();
    assert_eq!(handle.recv_from(&mut [0; 8]).unwrap(), (4, to));
}

#[test]
fn reuse_port_workers_share_the_flows_on_the_fast_path() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let worker = || {
        pair.a
            .run(|| fast().reuse_port(true).bind((pair.a.v4, 9000)))
            .unwrap()
    };
    let mut workers = vec![worker(), worker(), worker()];
    let clients: Vec<_> = (0..90)
        .map(|client| {
            pair.b
                .run(|| std::net::UdpSocket::bind((pair.b.v4, 4000 + client)))
                .unwrap()
        })
        .collect();
    while !workers.is_empty() {
        clients
            .iter()
            .flat_map(|client| [client; 2])
            .for_each(|client| _ = client.send_to(b"x", (pair.a.v4, 9000)).unwrap());
        let mut flows = vec![Vec::new(); workers.len()];
        xudp_testbed::wait_until("all have arrived", || {
            for (worker, flows) in workers.iter().zip(&mut flows) {
                flows.extend(
                    std::iter::from_fn(|| {
                        xudp::recvfrom(worker, &mut [0; 8], Flags::DONTWAIT).ok()
                    })
                    .map(|(_, peer)| peer),
                );
            }
            flows.concat().len() == 180
        });
        for flows in &flows {
            assert!(
                flows.len() >= 30 && flows.chunks(2).all(|both| both[0] == both[1]),
                "{flows:?}"
            );
        }
        workers.pop();
    }
    assert_eq!(pair.a.udp_counters().unwrap().in_datagrams, 0);
}
