//! A one-way UDP relay that copies nothing, with a thread for each queue.
//!
//! ```text
//! forward                                              a demo on hosts of its own
//! forward 192.0.2.1:9000 198.51.100.2:9000             listen on the first, send to the second
//! forward 192.0.2.1:9000 198.51.100.2:9000 eth1 eth2   the same between two interfaces
//! ```
//!
//! A datagram leaves in the frame that it arrived in. Between two interfaces that needs common
//! memory, which naming them asks for.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xudp::{Interface, Mode, QueueHandle, UdpSocket};
use xudp_cli::console;
use xudp_cli::link::{source_for, unprivileged_notice};
use xudp_cli::threads::{RaiseOnDrop, join};
use xudp_testbed::{End, Namespace, PATIENCE, Pair, privileged};

const BATCH: usize = 64;

struct Relay {
    inbound: UdpSocket,
    outbound: UdpSocket,
    target: SocketAddr,
}

impl Relay {
    fn open(listen: SocketAddr, target: SocketAddr, between: Option<[&str; 2]>) -> Result<Self> {
        let (mut inbound, mut outbound) = (UdpSocket::builder(), UdpSocket::builder());
        if let Some([from, to]) = between {
            if let Err(error) = Interface::builder(from).open_sharing_memory(Interface::builder(to))
            {
                console::note(format_args!("{from} and {to} share no memory: {error}"));
            }
            (inbound, outbound) = (inbound.interface(from), outbound.interface(to));
        }
        let source = source_for(target).with_context(|| format!("cannot reach {target}"))?;
        Ok(Self {
            inbound: inbound
                .bind(listen)
                .with_context(|| format!("cannot bind {listen}"))?,
            outbound: outbound.bind(source)?,
            target,
        })
    }

    /// Relays until `stop` is raised, and then says what it did.
    fn run(&self, stop: &AtomicBool) -> Result<String> {
        // So that an idle or blocked thread notices `stop`.
        self.inbound
            .set_read_timeout(Some(Duration::from_millis(100)))?;
        self.outbound
            .set_write_timeout(Some(Duration::from_millis(100)))?;
        let failed = &AtomicBool::new(false);
        let running = || !stop.load(Relaxed) && !failed.load(Relaxed);
        let lines = thread::scope(|scope| {
            let _ends_the_threads = RaiseOnDrop(failed);
            let mut threads = Vec::new();
            for (position, from) in self.inbound.try_clone()?.split().into_iter().enumerate() {
                // Queues in the same position share their memory.
                let mut handles = self.outbound.try_clone()?.split();
                let to = handles.swap_remove(position % handles.len());
                threads.push(scope.spawn(move || {
                    let _ends_the_others = RaiseOnDrop(failed);
                    relay_queue(from, to, self.target, running)
                }));
            }
            threads.into_iter().map(join).collect::<Result<Vec<_>>>()
        })?;
        let (inbound, outbound) = (self.inbound.stats(), self.outbound.stats());
        Ok(format!(
            "{}\nIn:  {inbound}\nOut: {outbound}",
            lines.join("\n")
        ))
    }

    fn paths(&self) -> String {
        format!(
            "From {}\nTo   {}",
            self.inbound.path(),
            self.outbound.path()
        )
    }
}

fn relay_queue(
    mut from: QueueHandle,
    mut to: QueueHandle,
    target: SocketAddr,
    running: impl Fn() -> bool,
) -> Result<String> {
    let cpu = from.pin_thread()?;
    let mut batch = Vec::with_capacity(BATCH);
    let (mut received, mut refused) = (0, 0);
    while running() {
        match from.recv_datagrams(&mut batch, BATCH) {
            Ok(count) => received += count,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error).context("receiving"),
        }
        batch
            .iter_mut()
            .for_each(|datagram| datagram.set_peer(target));
        // What could not be sent stays in the batch. Dropping it recycles its frames.
        if to.send_datagrams(&mut batch).is_err() {
            refused += batch.len();
            batch.clear();
        }
    }
    let name = from
        .queue()
        .map_or("Kernel".into(), |queue| format!("Queue {queue}"));
    Ok(format!(
        "{name}, CPU {cpu}: {} forwarded, {refused} refused",
        received - refused
    ))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    console::main(|stop| {
        let (listen, target, between) = match arguments[..] {
            [] => return demo(stop).map(|()| console::measured(stop)),
            [listen, target] => (listen, target, None),
            [listen, target, from, to] => (listen, target, Some([from, to])),
            _ => bail!(
                "usage: forward [LISTEN_IP:PORT TARGET_IP:PORT [FROM_INTERFACE TO_INTERFACE]]"
            ),
        };
        let address = |text: &str| {
            text.parse()
                .with_context(|| format!("{text:?} is not IP:PORT"))
        };
        let relay = Relay::open(address(listen)?, address(target)?, between)?;
        console::note(relay.paths());
        console::print(relay.run(stop)?)?;
        Ok(ExitCode::SUCCESS)
    })
}

const DEMO_QUEUES: u32 = 2;
const DEMO_DATAGRAMS: u32 = 4096;

/// Few enough at a time that no buffer on the way overflows.
const DEMO_WINDOW: u32 = 32;

/// A source, the relay and a target in a row, each in a namespace of its own.
fn demo(stop: &AtomicBool) -> Result<()> {
    let bind = |ip: IpAddr| std::net::UdpSocket::bind((ip, 0));
    if !privileged() {
        let ip = Ipv4Addr::LOCALHOST.into();
        let (source, target) = (bind(ip)?, bind(ip)?);
        let on_kernel = UdpSocket::builder().mode(Mode::Kernel);
        let relay = Relay {
            inbound: on_kernel.bind((ip, 0))?,
            outbound: on_kernel.bind((ip, 0))?,
            target: target.local_addr()?,
        };
        exercise(&relay, &source, &target, None, stop)?;
        return console::print(unprivileged_notice().unwrap_or_default());
    }
    let pair = Pair::builder().queues(DEMO_QUEUES);
    let near = pair.clone().build()?;
    let far = pair.subnet(1).build_between(&near.b, &Namespace::new()?)?;
    let source = near.a.run(|| bind(near.a.v4.into()))?;
    let target = far.b.run(|| bind(far.b.v4.into()))?;
    let (listen, target_address) = ((near.b.v4, 9000).into(), target.local_addr()?);
    let between = [near.b.interface.as_str(), &far.a.interface];
    let relay = near
        .b
        .run(|| Relay::open(listen, target_address, Some(between)))?;
    exercise(&relay, &source, &target, Some(&near.a), stop)
}

/// Sends numbered datagrams through the relay, a share on each queue, and checks every byte.
fn exercise(
    relay: &Relay,
    source: &std::net::UdpSocket,
    target: &std::net::UdpSocket,
    steering: Option<&End>,
    stop: &AtomicBool,
) -> Result<()> {
    console::print(relay.paths())?;
    target.set_read_timeout(Some(PATIENCE))?;
    let (listen, done) = (relay.inbound.local_addr()?, AtomicBool::new(false));
    let payload = |number: u32| number.to_be_bytes().repeat(1 + number as usize % 350);
    thread::scope(|scope| {
        let ends_the_relay = RaiseOnDrop(&done);
        let relaying = scope.spawn(|| relay.run(&done));
        let (share, mut buffer) = (DEMO_DATAGRAMS / DEMO_QUEUES, [0; 2048]);
        let mut arrived = 0;
        while arrived < DEMO_DATAGRAMS && !stop.load(Relaxed) {
            if let Some(end) = steering.filter(|_| arrived % share == 0) {
                end.send_on_queue(arrived / share)?;
            }
            let mut window: Vec<_> = (arrived..arrived + DEMO_WINDOW).map(payload).collect();
            for payload in &window {
                source.send_to(payload, listen)?;
            }
            while !window.is_empty() {
                let len = target.recv(&mut buffer).context("waiting for the relay")?;
                let before = window.len();
                window.retain(|payload| *payload != buffer[..len]);
                ensure!(window.len() < before, "a datagram arrived changed or twice");
                arrived += 1;
            }
        }
        drop(ends_the_relay);
        console::print(join(relaying)?)?;
        console::print(format_args!(
            "{arrived} datagrams reached the target intact."
        ))
    })
}
