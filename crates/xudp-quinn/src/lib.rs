//! QUIC over AF_XDP: runs the endpoints of [`quinn`] 0.11 on the sockets of [`xudp`], under tokio.
//!
//! ```no_run
//! # async fn serve(server_config: quinn::ServerConfig) -> std::io::Result<()> {
//! let socket = xudp::UdpSocket::bind("192.0.2.1:4433")?;
//! println!("{}", socket.path());
//! let endpoint = xudp_quinn::endpoint(Default::default(), Some(server_config), socket)?;
//! while let Some(incoming) = endpoint.accept().await {
//!     // As with any other endpoint.
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A client is the same without a server configuration. Code that calls [`Endpoint::new`] already
//! only needs to pass [`XudpRuntime`].
//!
//! - Each send has its own source address, ECN codepoint and segment size. Its segments all leave,
//!   or none. On a veth, long trains of them are left to the kernel.
//! - Nothing is fragmented, so MTU discovery is on. An ICMP message or a route that claims a smaller
//!   MTU stops no datagram: longer ones then go through the kernel, as `sent_too_large`.
//! - No socket error ends a connection. QUIC recovers as from loss, and the socket logs at most one
//!   warning a minute.

mod poller;
mod socket;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use quinn::{
    AsyncTimer, AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime,
};

/// Like [`Endpoint::new`], on a socket of xudp's.
///
/// To read the socket's counters later, keep its [`stats_handle`](xudp::UdpSocket::stats_handle).
///
/// # Panics
///
/// Outside a tokio runtime that has I/O enabled.
#[track_caller]
pub fn endpoint(
    config: EndpointConfig,
    server_config: Option<ServerConfig>,
    socket: xudp::UdpSocket,
) -> io::Result<Endpoint> {
    Endpoint::new_with_abstract_socket(config, server_config, wrap(socket)?, Arc::new(XudpRuntime))
}

/// Prepares a socket for [`Endpoint::new_with_abstract_socket`] or [`Endpoint::rebind_abstract`].
/// It becomes non-blocking, and never fragments.
///
/// # Panics
///
/// Outside a tokio runtime that has I/O enabled.
#[track_caller]
pub fn wrap(socket: xudp::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    Ok(Arc::new(socket::Socket::new(socket)?))
}

/// Quinn's [`TokioRuntime`], except that it accelerates the kernel sockets given to
/// [`Endpoint::new`] and [`Endpoint::rebind`], as [`xudp::UdpSocket::from_std`] does.
#[derive(Clone, Copy, Debug, Default)]
pub struct XudpRuntime;

impl Runtime for XudpRuntime {
    fn new_timer(&self, expiry: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(expiry)
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        TokioRuntime.spawn(future);
    }

    fn wrap_udp_socket(&self, socket: std::net::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        wrap(xudp::UdpSocket::from_std(socket)?)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}
