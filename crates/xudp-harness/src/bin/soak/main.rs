//! Mixed traffic between namespaces, with a random fault in every round: `cargo xtask soak`.
//!
//! Each datagram has a serial number. A round ends when every one that was sent is delivered or in
//! a socket's count of drops, the fast path is back, and every frame is home. Only in rounds that
//! disturb the link itself may datagrams be missing or out of order, and those are counted apart.

mod bans;
mod dice;
mod faults;
mod guests;
mod host;
mod link;
mod preloaded;
mod station;
mod totals;
mod traffic;
mod wiring;

use std::io;
use std::net::UdpSocket;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use xudp_harness::usage::{CountingAllocator, Usage, trim_heap};
use xudp_testbed::PATIENCE;

use crate::dice::Dice;
use crate::faults::Fault;
use crate::link::Link;
use crate::preloaded::Preloaded;
use crate::totals::Totals;
use crate::traffic::Traffic;
use crate::wiring::{Kind, QUEUES};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const USAGE: &str = "Usage: cargo xtask soak [--seconds 1..=604800] [--seed NUMBER]";
/// Samples of the processes' resources in a run.
const SAMPLES: usize = 10;

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    // Ctrl-C must leave the time to remove the cgroups.
    xudp_cli::console::main(|stop| {
        match words.split_first() {
            Some((flag, role)) if flag == guests::FLAG => guests::play(role),
            _ => arguments(&words).and_then(|(length, seed)| soak(length, seed, stop)),
        }
        .map(|()| ExitCode::SUCCESS)
    })
}

fn soak(length: Duration, seed: u64, stop: &AtomicBool) -> Result<()> {
    println!("soaking for {} s with --seed {seed}", length.as_secs());
    // One for each stack and each of malloc's arenas would pass for growth.
    nix::sys::prctl::set_thp_disable(true).context("declining transparent huge pages")?;
    let kinds = Kind::available()?;
    let links = kinds.iter().map(|&kind| Link::new(kind));
    let mut links = links.collect::<Result<Vec<_>>>()?;
    for link in &links {
        println!("{}", link.hosts[0].stations[0].socket.path());
    }
    let preloaded = Preloaded::start()?;
    let (mut traffic, mut totals) = (Traffic::new(!seed), Totals::default());
    let (start, mut dice) = (Instant::now(), Dice::new(seed));
    let (mut deck, mut ours, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
    let mut faults = Fault::all();
    faults.retain(|fault| kinds.iter().any(|&kind| fault.suits(kind)));
    for round in 1.. {
        ensure!(!stop.load(Relaxed), "before round {round}");
        // Drawn like cards, so that a short run has every fault too.
        if deck.is_empty() {
            deck.clone_from(&faults);
        }
        let fault = deck.swap_remove(dice.below(deck.len()));
        let mut suitable: Vec<_> = links
            .iter_mut()
            .filter(|link| fault.suits(link.wiring.kind))
            .collect();
        let link = suitable.swap_remove(dice.below(suitable.len()));
        let (kind, dice) = (link.wiring.kind, Dice::new(dice.roll()));
        link.round(fault, dice, &preloaded, &mut traffic, &mut totals)
            .with_context(|| format!("round {round} ({fault:?}, {kind:?}) of --seed {seed}"))?;

        let share = (ours.len() + 1) as f64 / SAMPLES as f64;
        if start.elapsed() >= length.mul_f64(share) && round as f64 >= share * faults.len() as f64 {
            trim_heap();
            let (usage, seconds) = (Usage::now()?, start.elapsed().as_secs());
            let other = preloaded.usage()?;
            println!(
                "{seconds:>6} s: {} sent; {usage}; preloaded: {other}",
                traffic.sent
            );
            ours.push(usage);
            theirs.push(other);
        }
        if ours.len() == SAMPLES {
            break;
        }
    }
    preloaded.finish(totals.echoed)?;
    for host in links.iter().flat_map(|link| &link.hosts) {
        totals.add(host)?;
    }
    totals.report(&traffic)?;
    check_flat(&ours)?;
    check_flat(&theirs).context("in the preloaded program")
}

fn arguments(words: &[String]) -> Result<(Duration, u64)> {
    let (mut seconds, mut seed) = (30, SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let mut words = words.iter();
    while let Some(flag) = words.next() {
        match (
            flag.as_str(),
            words.next().and_then(|value| value.parse().ok()),
        ) {
            ("--seconds", Some(value @ 1..=604_800)) => seconds = value,
            ("--seed", Some(value)) => seed = value,
            _ => bail!("cannot understand {flag:?} and its value\n{USAGE}"),
        }
    }
    Ok((Duration::from_secs(seconds), seed))
}

/// The end must not be far above the most of the first half.
fn check_flat(samples: &[Usage]) -> Result<()> {
    let (early, late) = samples.split_at(samples.len() / 2);
    let check = |name, of: fn(&Usage) -> usize, slack| {
        let (before, after) = (
            early.iter().map(of).max(),
            late.iter().rev().take(2).map(of).min(),
        );
        ensure!(
            after <= before.map(|before| before + slack),
            "{name} grew from {before:?} to {after:?}"
        );
        Ok(())
    };
    check("resident KiB", |usage| usage.resident_kib, 8192)?;
    check("heap KiB", |usage| usage.heap_kib, 1024)?;
    check("descriptors", |usage| usage.descriptors, 8)?;
    // A socket that is split before a takeover has one reader for all queues.
    check("threads", |usage| usage.threads, QUEUES as usize)?;
    check("rings and maps", |usage| usage.kernel_mappings, 0)
}

fn patiently(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// A socket with a timeout is interrupted even by a child's end, if another thread blocks that signal.
fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match socket.recv(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
