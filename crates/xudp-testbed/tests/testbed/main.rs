//! The testbed's own promises. `cargo xtask lab` runs some of these on the guest's NICs.
#![cfg(target_os = "linux")]

mod lab;
mod namespace;
mod pair;
mod raw_link;

use std::net::{IpAddr, UdpSocket};
use std::process::Command;

use xudp_testbed::{Namespace, PATIENCE};

fn bind(host: &Namespace, address: impl Into<IpAddr>) -> UdpSocket {
    let address = address.into();
    let socket = host.run(|| UdpSocket::bind((address, 0))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Sends one datagram each way, with no second try.
fn round_trip(client: &UdpSocket, server: &UdpSocket) {
    let mut buffer = [0; 16];
    client
        .send_to(b"ping", server.local_addr().unwrap())
        .unwrap();
    let (length, from) = server.recv_from(&mut buffer).unwrap();
    assert_eq!(&buffer[..length], b"ping");
    server.send_to(b"pong", from).unwrap();
    let length = client.recv(&mut buffer).unwrap();
    assert_eq!(&buffer[..length], b"pong");
}

/// This program again, running one test.
fn rerun(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--include-ignored", "--nocapture"]);
    command
}
