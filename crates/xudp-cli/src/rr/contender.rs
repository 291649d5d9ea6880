//! Both ends of a run in one process.

use std::io;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use xudp::Builder;
use xudp_testbed::pin_to_cpu;

use super::{Outcome, Plan, Served, Socket, Spinning};
use crate::link::{Cpus, Link, Side};
use crate::threads::{RaiseOnDrop, join};

/// How soon the server's thread ends after a round.
const SERVER_WAIT: Duration = Duration::from_millis(8);

/// Which way a contender's datagrams really take.
#[derive(Clone, Debug)]
pub struct Evidence {
    /// The path, as its sockets tell it.
    pub path: String,
    /// Whether that is AF_XDP at both ends.
    pub fast: bool,
    /// The datagrams that the kernel's UDP has carried in the link's namespaces, by the kernel's own
    /// count. `None` on loopback, where others count too.
    pub kernel_datagrams: Option<u64>,
}

/// A client and a server with a link of their own, whatever their kind of socket.
pub trait Contender {
    /// Runs `plan` once, on two new threads. Between rounds a contender uses no CPU.
    fn round(&mut self, plan: &Plan, cpus: Cpus, stop: &AtomicBool) -> Result<Outcome>;

    /// Which way its datagrams have taken so far.
    fn evidence(&self) -> io::Result<Evidence>;
}

/// A [`Contender`] with sockets of type `S`.
#[derive(Debug)]
pub struct Ends<S> {
    /// The client's socket, connected to the server's.
    pub client: S,
    /// The server's socket.
    pub server: S,
    /// Tells a socket's path, and whether it is AF_XDP.
    pub path: fn(&S) -> (String, bool),
    /// The link, which is dropped after the sockets.
    pub link: Link,
}

impl Ends<xudp::UdpSocket> {
    /// xudp's sockets.
    pub fn xudp(link: Link, builder: &Builder) -> io::Result<Self> {
        let server = link.bind(Side::Server, builder)?;
        let client = link.bind(Side::Client, builder)?;
        client.connect(server.local_addr()?)?;
        Ok(Self {
            client,
            server,
            path: |socket| (socket.path().to_string(), socket.path().is_fast()),
            link,
        })
    }
}

impl Ends<std::net::UdpSocket> {
    /// Kernel sockets that block.
    pub fn kernel(link: Link) -> io::Result<Self> {
        let server = link.bind_kernel(Side::Server)?;
        let client = link.bind_kernel(Side::Client)?;
        client.connect(server.local_addr()?)?;
        Ok(Self {
            client,
            server,
            path: |_| ("kernel".into(), false),
            link,
        })
    }

    /// The same sockets, spinning.
    pub fn spinning(self) -> Ends<Spinning> {
        Ends {
            client: Spinning::new(self.client),
            server: Spinning::new(self.server),
            path: |_| ("kernel".into(), false),
            link: self.link,
        }
    }
}

impl<S: Socket> Contender for Ends<S> {
    fn round(&mut self, plan: &Plan, cpus: Cpus, stop: &AtomicBool) -> Result<Outcome> {
        // The server reads this flag all the time, so nothing that is written may lie near it.
        #[repr(align(128))]
        struct Alone(AtomicBool);

        let (done, pinned) = (Alone(AtomicBool::new(false)), Barrier::new(2));
        let start_on = |cpu| {
            let outcome = pin_to_cpu(cpu);
            pinned.wait();
            outcome
        };
        let Self { client, server, .. } = self;
        thread::scope(|scope| {
            let server = scope.spawn(|| {
                start_on(cpus.server)?;
                let (size, served) = (Some(plan.response_size), Served::default());
                super::serve(server, size, SERVER_WAIT, &done.0, &served)
            });
            let client = scope.spawn(|| {
                let _ends_the_server = RaiseOnDrop(&done.0);
                start_on(cpus.client)?;
                super::run(client, plan, stop, &AtomicU64::new(0))
            });
            let outcome = join(client);
            join(server).context("the server failed")?;
            outcome
        })
    }

    fn evidence(&self) -> io::Result<Evidence> {
        let ((path, server_fast), (client_path, client_fast)) =
            ((self.path)(&self.server), (self.path)(&self.client));
        Ok(Evidence {
            path: if server_fast && !client_fast {
                client_path
            } else {
                path
            },
            fast: server_fast && client_fast,
            kernel_datagrams: self.link.kernel_datagrams()?,
        })
    }
}
