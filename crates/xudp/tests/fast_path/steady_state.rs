//! What a datagram costs once a socket is warm: no allocation, and no needless system call.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::IoSliceMut;

use xudp::{Message, RecvMeta, Wait};
use xudp_testbed::{Pair, require_privileges, require_tool};

use super::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The fewest allocations in any of several runs, since a network event may cost a route query.
fn allocations(mut work: impl FnMut()) -> u64 {
    let mut run = || {
        let before = ALLOCATIONS.get();
        (0..1100).for_each(|_| work());
        ALLOCATIONS.get() - before
    };
    (0..4).map(|_| run()).min().unwrap()
}

#[test]
fn no_level_of_the_api_allocates() {
    require_privileges!();
    assert_eq!(
        allocations(|| drop(std::hint::black_box(Box::new(1)))),
        1100
    );
    let pair = Pair::builder().veth().build().unwrap();
    let (a, b) = (bind(&pair.a), bind(&pair.b));
    let (to_b, mut buf, mut meta, mut batch) =
        (address(&b), [0; 1400], [RecvMeta::default()], Vec::new());
    let every_level = || {
        a.send_to(&buf, to_b).unwrap();
        b.recv_datagrams(&mut batch, 8).unwrap();
        b.send_datagrams(&mut batch).unwrap();
        a.recv_batch(&mut [IoSliceMut::new(&mut buf)], &mut meta)
            .unwrap();
        a.send_batch(&[Message::reply(&buf, &meta[0])]).unwrap();
        let (_, peer) = b.recv_from(&mut buf).unwrap();
        let mut fresh = b.new_datagram(peer).unwrap();
        fresh.append(&buf);
        b.send_datagram(fresh).unwrap();
        drop(a.recv_datagram().unwrap());
    };
    assert_eq!(allocations(every_level), 0);
    assert_eq!(
        (a.stats().kernel_sent(), a.stats().kernel_received()),
        (0, 0)
    );
}

#[test]
fn sleeping_does_not_allocate() {
    require_privileges!();
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (
        bind_with(fast().wait(Wait::Sleep), &pair.a, pair.a.v4),
        kernel(&pair.b),
    );
    let to = peer.local_addr().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            (0..4400).for_each(|_| {
                _ = peer
                    .recv_from(&mut [])
                    .and_then(|(_, from)| peer.send_to(b"x", from))
                    .unwrap()
            })
        });
        assert_eq!(
            allocations(|| _ = socket
                .send_to(b"x", to)
                .and_then(|_| socket.recv(&mut [0; 8]))
                .unwrap()),
            0
        );
    });
}

const ROUNDS: usize = 50;

/// The reader really spins: each reply comes from a thread that first sleeps.
fn traced_round_trips() {
    let pair = Pair::builder().veth().build().unwrap();
    let (socket, peer) = (
        bind_with(fast().wait(Wait::Spin), &pair.a, pair.a.v4),
        kernel(&pair.b),
    );
    let to = peer.local_addr().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            for _ in 0..ROUNDS * 4 {
                let (_, from) = peer.recv_from(&mut []).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
                peer.send_to(b"x", from).unwrap();
            }
        });
        for _ in 0..4 {
            nix::unistd::getppid();
            (0..ROUNDS).for_each(|_| {
                _ = socket
                    .send_to(b"x", to)
                    .and_then(|_| socket.recv(&mut [0; 8]))
                    .unwrap()
            });
        }
        nix::unistd::getppid();
    });
}

#[test]
fn a_spinning_round_trip_makes_one_system_call() {
    require_privileges!();
    require_tool!("strace");
    const NAME: &str = "steady_state::a_spinning_round_trip_makes_one_system_call";
    if std::env::var_os("XUDP_TEST_CHILD").is_some() {
        return traced_round_trips();
    }
    let mut strace = std::process::Command::new("strace");
    // Where the clock needs a system call, so does any timeout.
    strace.args([
        "-f",
        "-qq",
        "-o",
        "/dev/stderr",
        "-e",
        "trace=!clock_gettime",
    ]);
    let output = strace
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env("XUDP_TEST_CHILD", "1")
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
    let trace = String::from_utf8_lossy(&output.stderr);
    let calls = trace
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(_, call)| !call.contains("resumed>"));
    let calls: Vec<_> = calls
        .filter_map(|(thread, call)| Some((thread, call.trim().split_once('(')?.0)))
        .collect();
    let reader = calls.iter().rfind(|call| call.1 == "getppid").unwrap().0;
    let own: Vec<&str> = calls
        .iter()
        .filter(|call| call.0 == reader)
        .map(|call| call.1)
        .collect();
    let spans: Vec<_> = own
        .split(|&call| call == "getppid")
        .skip(1)
        .take(4)
        .collect();
    // The first span warms up, and a network event may cost another a route query.
    assert!(
        spans.iter().any(|span| *span == ["sendto"; ROUNDS]),
        "{spans:?}"
    );
}
