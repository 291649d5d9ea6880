//! Every level of the API on a kernel socket, which is all that systems without AF_XDP have.

use std::io::{ErrorKind, IoSliceMut};
use std::time::Duration;

use xudp::{Flags, Message, RecvMeta, UdpSocket};

#[test]
fn every_level_works_without_the_fast_path() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let own = socket.local_addr().unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    assert!(!socket.path().is_fast() && socket.path().reason().is_some());

    let mut buf = [0; 4];
    socket.send_to(b"too long", own).unwrap();
    assert_eq!(
        xudp::recvfrom(&socket, &mut buf, Flags::PEEK | Flags::TRUNC).unwrap(),
        (8, own)
    );
    assert_eq!(
        (socket.recv_from(&mut buf).unwrap(), &buf),
        ((4, own), b"too ")
    );
    if cfg!(unix) {
        assert_eq!(
            xudp::recvfrom(&socket, &mut buf, Flags::DONTWAIT)
                .unwrap_err()
                .kind(),
            ErrorKind::WouldBlock
        );
    }

    socket
        .send_batch(&[Message::new(b"abc").to(own).segment_size(2)])
        .unwrap();
    let mut meta = [RecvMeta::default()];
    assert_eq!(
        socket
            .recv_batch(&mut [IoSliceMut::new(&mut buf)], &mut meta)
            .unwrap(),
        1
    );
    assert_eq!(
        (&buf[..meta[0].len()], meta[0].peer(), meta[0].queue()),
        (&b"ab"[..], own, None)
    );

    let mut datagram = socket.recv_datagram().unwrap();
    datagram.prepend(b">");
    socket.send_datagram(datagram).unwrap();
    let [handle] = &mut socket.split()[..] else {
        panic!("not one handle")
    };
    assert_eq!(handle.recv_datagram().unwrap().payload(), b">c");
    let stats = handle.socket().stats();
    assert_eq!((stats.kernel_sent(), stats.kernel_received()), (4, 4));
}

#[test]
fn owned_batches_and_a_connected_handle_work_without_the_fast_path() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let handle = &mut socket.split()[0];
    let payloads = [&b"a"[..], &[7; 9000], b"", b"last"];
    for payload in payloads {
        assert_eq!(handle.send(payload).unwrap(), payload.len());
    }
    assert_eq!(handle.peek(&mut [0; 8]).unwrap(), 1);
    let (mut batch, mut calls) = (Vec::new(), 0);
    while batch.len() < 3 {
        let missing = 3 - batch.len();
        calls += 1;
        handle.recv_datagrams(&mut batch, missing).unwrap();
    }
    // Other systems have no call that receives several.
    assert!(
        calls < 3 || option_env!("XUDP_TEST_PORTABLE").is_some() || cfg!(not(target_os = "linux"))
    );
    assert!(
        batch
            .iter()
            .map(xudp::Datagram::payload)
            .eq(payloads[..3].iter().copied())
    );
    assert_eq!(handle.recv(&mut [0; 8]).unwrap(), 4);
}

#[test]
fn flags_print_by_name() {
    let printed = format!("{:?}", [Flags::NONE, Flags::TRUNC | Flags::DONTWAIT]);
    assert_eq!(printed, "[NONE, DONTWAIT | TRUNC]");
}

/// Compiled with and without the features, none of which may take a trait away.
const _: fn() = || {
    use std::panic::{RefUnwindSafe, UnwindSafe};
    fn shared<T: Send + Sync + Unpin + 'static>() {}
    fn like_std<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    like_std::<(
        UdpSocket,
        xudp::QueueHandle,
        xudp::Datagram,
        xudp::Interface,
        xudp::StatsHandle,
    )>();
    like_std::<(
        xudp::Builder,
        xudp::InterfaceBuilder,
        xudp::Path,
        xudp::Reason,
        xudp::Stats,
    )>();
    like_std::<(Message<'static>, RecvMeta)>();
    shared::<(xudp::BatchError, xudp::SendError)>();
};
