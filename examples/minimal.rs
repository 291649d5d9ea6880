//! A UDP echo server: `cargo run --example minimal 192.0.2.1:9000`

use xudp::UdpSocket; // instead of std::net::UdpSocket

fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).expect("usage: minimal IP:PORT");
    let socket = UdpSocket::bind(address)?;
    println!("{}", socket.path());
    let mut buf = [0; 65_536];
    loop {
        let (len, peer) = socket.recv_from(&mut buf)?;
        socket.send_to(&buf[..len], peer)?;
    }
}
