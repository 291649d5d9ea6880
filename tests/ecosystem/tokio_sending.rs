//! Sends that have to wait for room, and are cancelled or fail in part.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::task::JoinSet;
use xudp::{BatchError, Datagram, Message, Mode};
use xudp_testbed::{Pair, require_privileges};

use crate::{
    MODES, SilentHost, assert_carried, bind_async, hold_sends, in_time, kernel, release_sends,
};

const TOO_LONG: &[u8] = &[0; 70_000];

async fn is_pending(mut future: Pin<&mut impl Future>) -> bool {
    poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx).is_pending())).await
}

fn first_bytes(peer: &std::net::UdpSocket, count: usize) -> Vec<u8> {
    let one = |_| {
        let mut byte = [0];
        peer.recv(&mut byte).map(|_| byte[0]).unwrap()
    };
    (0..count).map(one).collect()
}

fn positions(error: &BatchError) -> Vec<usize> {
    error.failures().iter().map(|failure| failure.0).collect()
}

#[tokio::test]
async fn every_task_that_waits_for_the_ring_gets_to_send() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (bind_async(&pair.a, Mode::Required), kernel(&pair.b));
    let (socket, to) = (Arc::new(socket), peer.local_addr().unwrap());
    hold_sends(socket.get_ref());
    let mut tasks = JoinSet::new();
    for number in 0..100 {
        let socket = Arc::clone(&socket);
        tasks.spawn(async move { socket.send_to(&[number], to).await.unwrap() });
    }
    for _ in 0..16 {
        in_time(tasks.join_next()).await.unwrap().unwrap();
    }
    let refusal = socket.try_send_to(b"x", to).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::WouldBlock);

    release_sends(socket.get_ref());
    in_time(tasks.join_all()).await;
    let mut numbers = first_bytes(&peer, 100);
    numbers.sort();
    assert!(numbers.into_iter().eq(0..100));
    assert_carried(&socket.stats(), Mode::Required, 0, 100);
}

#[tokio::test]
async fn a_send_waits_for_room_in_the_twin() {
    require_privileges!();
    for mode in MODES {
        let pair = Pair::new().unwrap();
        let (socket, host) = (bind_async(&pair.a, mode), SilentHost::beside(&pair.a));
        socket.get_ref().set_send_buffer_size(4096).unwrap();
        in_time(socket.writable()).await.unwrap();
        let sends = (0..1000).map_while(|_| socket.try_send_to(b"x", host.address).ok());
        assert!((1..1000).contains(&sends.count()));

        let mut send = pin!(poll_fn(|cx| socket.poll_send_to(cx, b"x", host.address)));
        assert!(is_pending(send.as_mut()).await);
        host.answer();
        assert_eq!(in_time(send).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_batch_goes_on_after_a_wait_and_names_its_failures() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (bind_async(&pair.a, Mode::Required), kernel(&pair.b));
    socket.connect(peer.local_addr().unwrap()).await.unwrap();
    let payloads: Vec<[u8; 1]> = (0..50).map(|number| [number]).collect();
    let mut messages: Vec<_> = payloads.iter().map(|one| Message::new(one)).collect();
    (messages[3], messages[40]) = (Message::new(TOO_LONG), Message::new(TOO_LONG));

    hold_sends(socket.get_ref());
    in_time(socket.writable()).await.unwrap();
    let mut send = pin!(socket.send_batch(&messages));
    assert!(is_pending(send.as_mut()).await);
    assert_eq!(socket.stats().fast_sent(), 16);
    let refusal = socket.try_send_batch(&messages[..2]).unwrap_err();
    assert_eq!(positions(&refusal), [0, 1]);
    assert_eq!(refusal.failures()[1].1.kind(), ErrorKind::WouldBlock);

    release_sends(socket.get_ref());
    assert_eq!(positions(&in_time(send).await.unwrap_err()), [3, 40]);
    let expected = (0..50).filter(|number| ![3, 40].contains(number));
    assert!(first_bytes(&peer, 48).into_iter().eq(expected));
    assert_carried(&socket.stats(), Mode::Required, 0, 48);
}

#[tokio::test]
async fn owned_datagrams_that_were_not_sent_stay_with_the_caller() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (bind_async(&pair.a, Mode::Required), kernel(&pair.b));
    let datagram = |number: u8| {
        let mut datagram = socket.new_datagram(peer.local_addr().unwrap()).unwrap();
        datagram.append(&[number]);
        if [3, 20, 45].contains(&number) {
            datagram.append(TOO_LONG);
        }
        datagram
    };
    let numbers = |batch: &[Datagram]| batch.iter().map(|one| one.payload()[0]).collect::<Vec<_>>();
    let mut batch: Vec<_> = (0..50).map(datagram).collect();

    hold_sends(socket.get_ref());
    in_time(socket.writable()).await.unwrap();
    assert!(is_pending(pin!(socket.send_datagrams(&mut batch))).await);
    let unsent: Vec<u8> = [3].into_iter().chain(17..50).collect();
    assert_eq!(numbers(&batch), unsent);
    let refusal = socket.try_send_datagram(datagram(99)).unwrap_err();
    assert_eq!(refusal.io_error().kind(), ErrorKind::WouldBlock);
    assert_eq!(refusal.into_datagram().payload(), [99]);

    // Again, and this time to the end: two fail before the wait, and one after it.
    release_sends(socket.get_ref());
    hold_sends(socket.get_ref());
    in_time(socket.writable()).await.unwrap();
    let error = {
        let mut send = pin!(socket.send_datagrams(&mut batch));
        assert!(is_pending(send.as_mut()).await);
        release_sends(socket.get_ref());
        in_time(send).await.unwrap_err()
    };
    assert_eq!(positions(&error), [0, 4, 29]);
    assert_eq!(numbers(&batch), [3, 20, 45]);
    let expected = (0..50).filter(|number| ![3, 20, 45].contains(number));
    assert!(first_bytes(&peer, 47).into_iter().eq(expected));
    assert_carried(&socket.stats(), Mode::Required, 0, 47);
}
