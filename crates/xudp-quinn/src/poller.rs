//! One connection's wait for room to send.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use quinn::UdpPoller;
use tokio::io::Interest;

use crate::socket::Socket;

type Wait = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// It waits in a future of its own, since `poll_send_ready` would wake only one connection.
pub(crate) struct Poller {
    socket: Arc<Socket>,
    wait: Option<Wait>,
}

impl Poller {
    pub fn new(socket: Arc<Socket>) -> Self {
        Self { socket, wait: None }
    }
}

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Self { socket, wait } = self.get_mut();
        // Quinn asks before every send, so the usual answer must not allocate.
        if wait.is_none() && socket.io.try_io(Interest::WRITABLE, || Ok(())).is_ok() {
            return Poll::Ready(Ok(()));
        }
        let future = wait.get_or_insert_with(|| {
            let socket = Arc::clone(socket);
            Box::pin(async move { socket.io.writable().await })
        });
        let outcome = ready!(future.as_mut().poll(cx));
        *wait = None;
        Poll::Ready(outcome)
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").finish_non_exhaustive()
    }
}
