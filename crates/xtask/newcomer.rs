//! What `cargo xtask package` builds outside the checkout.

use std::time::{Duration, Instant};

fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1);
    let socket = xudp::UdpSocket::bind(address.as_deref().unwrap_or("127.0.0.1:0"))?;
    socket.send_to(b"hello", socket.local_addr()?)?;
    assert_eq!(socket.recv(&mut [0; 16])?, 5);
    // A new link takes a moment to report its carrier.
    let start = Instant::now();
    while address.is_some() && !socket.path().is_fast() && start.elapsed().as_secs() < 60 {
        std::thread::sleep(Duration::from_millis(10));
    }
    println!("{}", socket.path());
    Ok(())
}
