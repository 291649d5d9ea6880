//! An unmodified echo server under `xudp run`, on a link of its own, for the whole soak.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use xudp_harness::usage::Usage;
use xudp_testbed::{Cgroup, End, PATIENCE, Pair};

use crate::bans::{self, BANNED, Direction, LONGEST_ALLOWED, Stranger, Subject};
use crate::guests::{Guest, Role};
use crate::station::payload;
use crate::{patiently, receive};

pub struct Preloaded {
    server: Guest,
    address: SocketAddr,
    client: UdpSocket,
    pub stranger: Stranger,
    cgroup: Cgroup,
    pair: Pair,
}

impl Preloaded {
    pub fn start() -> Result<Self> {
        let xudp = std::env::current_exe()?.with_file_name("xudp");
        ensure!(
            xudp.exists(),
            "{} is missing; `cargo xtask soak` builds it",
            xudp.display()
        );
        let (pair, cgroup) = (Pair::builder().veth().build()?, Cgroup::new()?);
        bans::prepare(&pair.a)?;
        let address = SocketAddr::from((pair.a.v4, 9000));
        let wildcard = Role::Echo(([0, 0, 0, 0], address.port()).into());
        let server = cgroup.run(|| Guest::start(&pair.a, wildcard, Some(&xudp)))?;
        let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0)))?;
        client.connect(address)?;
        client.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            server,
            address,
            client,
            stranger: Stranger::on(&pair.b)?,
            cgroup,
            pair,
        })
    }

    /// Each must come back once, whole, and in order.
    pub fn exchange(&self, mut serials: Range<u64>) -> Result<()> {
        let request = |serial| payload(serial, 8 + serial as usize % (LONGEST_ALLOWED - 8));
        for serial in serials.clone() {
            self.client.send(&request(serial))?;
        }
        serials.try_for_each(|serial| {
            let mut reply = [0; 2048];
            let len = receive(&self.client, &mut reply);
            let len = len.with_context(|| format!("the preloaded program has lost {serial}"))?;
            ensure!(
                reply[..len] == request(serial),
                "the preloaded program's reply {serial} is {:02x?}",
                &reply[..len]
            );
            Ok(())
        })
    }

    /// Echoes until a datagram has bypassed the kernel both ways. `echoed` counts them.
    pub fn await_fast_path(&self, echoed: &mut u64) -> Result<()> {
        patiently("the preloaded program is fast", || {
            let before = self.pair.a.udp_counters()?;
            *echoed += 1;
            self.exchange(*echoed - 1..*echoed)?;
            Ok(self.pair.a.udp_counters()? == before)
        })
    }

    pub fn usage(&self) -> Result<Usage> {
        Ok(Usage::of(self.server.id)?)
    }

    pub fn finish(self, echoed: u64) -> Result<()> {
        self.server.end()?;
        let counters = self.pair.a.udp_counters()?;
        let by_kernel = counters.in_datagrams + counters.out_datagrams;
        println!(
            "the preloaded program echoed {echoed}; the kernel carried {by_kernel} either way"
        );
        Ok(())
    }
}

impl Subject for Preloaded {
    fn end(&self) -> &End {
        &self.pair.a
    }

    fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// An echo takes both directions.
    fn provoke(&self, _: Direction, stranger: &Stranger) -> Result<usize> {
        stranger.socket.send_to(BANNED, self.address)?;
        Ok(1)
    }

    fn drain(&self, stranger: &Stranger) -> Result<()> {
        let socket = stranger.neighbour()?;
        socket.send_to(b"last", self.address)?;
        Ok(receive(&socket, &mut []).map(drop)?)
    }
}
