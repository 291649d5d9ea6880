//! Sockets are fast where the firewall provably leaves them alone, and obey it everywhere else.

mod asymmetric;
mod containers;
mod filters;
mod generated;
mod large;
mod tracking;
mod wildcards;

use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;

use crate::harness::*;

/// A hand-written file of the usual kind.
const STATEFUL: &str = "table inet filter {
    set banned { type ipv4_addr; flags interval; }
    set banned6 { type ipv6_addr; flags interval; }
    chain input {
        type filter hook input priority filter; policy drop;
        ip saddr @banned drop
        ip6 saddr @banned6 drop
        ct state vmap { established : accept, related : accept, invalid : drop }
        iif lo accept
        meta l4proto { icmp, ipv6-icmp } counter accept
        udp dport { 53, 8990-9000 } counter accept
        limit rate 5/minute log
    }
}";

/// Gives `text` to a tool on our host, as its standard input.
#[track_caller]
fn feed(link: &Link, tool: &str, arguments: &[&str], text: &str) {
    let mut command = link.a.command(tool);
    command.args(arguments).stdin(Stdio::piped());
    let status = xudp_testbed::with_child(|| {
        let mut child = command.spawn()?;
        child.stdin.take().unwrap().write_all(text.as_bytes())?;
        child.wait()
    });
    assert!(status.unwrap().success(), "{tool} refused:\n{text}");
}

#[track_caller]
fn nft(link: &Link, text: &str) {
    feed(link, "nft", &["-f", "-"], text);
}

/// Adds rules that a real tool has made.
#[track_caller]
fn load(link: &Link, files: &[&str]) {
    for file in files {
        let path = format!(
            "{}/tests/conformance/rules/saved/{file}",
            env!("CARGO_MANIFEST_DIR")
        );
        let text = std::fs::read_to_string(path).unwrap();
        match file.rsplit('.').next() {
            Some("v4") => feed(link, "iptables-nft-restore", &[], &text),
            Some("v6") => feed(link, "ip6tables-nft-restore", &[], &text),
            _ => nft(link, &text),
        }
    }
}

/// A socket on one of our ports, whatever path it gets.
fn on_port(run: &Run, family: Family, port: u16) -> Tested<'_> {
    run.try_bind(with_port(run.ours(family), port), |_| {})
        .unwrap()
}

/// Answers requests like `request`, each with every datagram on the fast path.
#[track_caller]
fn serves_fast(socket: &Tested<'_>, request: &Frame) {
    socket.is_fast();
    for _ in 0..3 {
        let from = socket.receives(request, ReceivedFast).from;
        socket.sends(from, SentFast);
    }
}

/// Does `work`, of whose datagrams over 90% must take the fast path in each direction that it uses.
#[track_caller]
fn mostly_fast(socket: &Tested<'_>, work: impl FnOnce()) {
    let before = socket.stats();
    work();
    if let Some((before, after)) = before.zip(socket.stats()) {
        let risen = |count: fn(&xudp::Stats) -> u64| count(&after) - count(&before);
        let received = (
            risen(xudp::Stats::fast_received),
            risen(xudp::Stats::kernel_received),
        );
        let sent = (
            risen(xudp::Stats::fast_sent),
            risen(xudp::Stats::kernel_sent),
        );
        assert!(received.0 + sent.0 > 0, "{after:?}");
        assert!(
            received.0 >= 10 * received.1 && sent.0 >= 10 * sent.1,
            "{received:?} and {sent:?}: {after:?}"
        );
    }
}

fn from(frame: Frame, peer: SocketAddr) -> Frame {
    frame.sent_by(peer.ip()).sent_by_port(peer.port())
}

/// For a socket that gets no marker through: `frame` is dropped, as a later one to `witness` shows.
#[track_caller]
fn never_gets(run: &Run, socket: &Tested<'_>, frame: &Frame, witness: &Tested<'_>) {
    assert_eq!(witness.sift(&[frame.bytes()]), []);
    run.fails(socket.read(1, Flags::DONTWAIT), Errno::EAGAIN);
}
