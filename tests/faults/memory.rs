//! Binding and receiving under a limit on memory.

use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use xudp::{Counter, Mode, ReasonKind, UdpSocket};
use xudp_testbed::{PATIENCE, require_privileges};

use crate::support::*;

const PAGE: u64 = 4096;
/// Each limit, by the line of /proc/self/status that it applies to.
const LIMITS: [(&str, Resource); 2] = [
    ("VmSize:", Resource::RLIMIT_AS),
    ("VmData:", Resource::RLIMIT_DATA),
];

fn bytes_in_use(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kibibytes = line.unwrap().trim_end_matches("kB").trim();
    kibibytes.parse::<u64>().unwrap() << 10
}

/// Binds with `room` bytes to spare, and sends its path to the peer.
fn bind_within((name, resource): (&str, Resource), room: u64) {
    // A bind that hangs must fail the test.
    nix::unistd::alarm::set(60);
    setrlimit(resource, bytes_in_use(name) + room, RLIM_INFINITY).unwrap();
    let socket = fast().mode(Mode::Auto).bind("192.0.2.1:0").unwrap();
    socket.connect("192.0.2.2:7000").unwrap();
    socket.send(b"bound").unwrap();
    let path = socket.path();
    setrlimit(resource, RLIM_INFINITY, RLIM_INFINITY).unwrap();
    let kind = path.reason().map(|reason| reason.kind());
    assert!(
        matches!(kind, None | Some(ReasonKind::Memory | ReasonKind::System)),
        "{path}"
    );
    socket.send(path.to_string().as_bytes()).unwrap();
}

/// Tries the pages on both sides of each limit at which another step of the bind fails. That is
/// where one step just fits, and leaves nothing for the next.
fn bisect(path_with: &impl Fn(u64) -> String, low: (u64, &str), high: (u64, &str)) {
    if low.1 != high.1 && high.0 - low.0 > 1 {
        let pages = low.0.midpoint(high.0);
        let path = path_with(pages);
        bisect(path_with, low, (pages, &path));
        bisect(path_with, (pages, &path), high);
    }
}

#[test]
fn a_bind_works_however_little_memory_is_left() {
    // Before any other thread has ended, whose stack the C library would use again.
    if let Some(role) = role() {
        let (name, room) = role.split_once(' ').unwrap();
        let limit = LIMITS.into_iter().find(|limit| limit.0 == name);
        return bind_within(limit.unwrap(), room.parse().unwrap());
    }
    require_privileges!();
    let pair = veth();
    let peer = pair
        .b
        .run(|| std::net::UdpSocket::bind((pair.b.v4, 7000)))
        .unwrap();
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    let receive = || {
        let mut buf = [0; 1000];
        let len = peer.recv(&mut buf).unwrap();
        String::from_utf8_lossy(&buf[..len]).into_owned()
    };
    for (name, _) in LIMITS {
        let path_with = |pages: u64| {
            let program = pair.a.command(std::env::current_exe().unwrap());
            let role = format!("{name} {}", pages * PAGE);
            let mut child = rerun(program, a_bind_works_however_little_memory_is_left, &role);
            // With one heap, each allocation needs new address space, as a main thread's does.
            let output = child.env("MALLOC_ARENA_MAX", "1").output().unwrap();
            assert!(output.status.success(), "{role}: {output:?}");
            assert_eq!(receive(), "bound");
            receive()
        };
        let (least, most) = ((256 << 10) / PAGE, (64 << 20) / PAGE);
        let (starved, ample) = (path_with(least), path_with(most));
        assert!(starved.contains("raise `ulimit -v`"), "{starved}");
        assert!(ample.contains("AF_XDP copy"), "{ample}");
        bisect(&path_with, (least, &starved), (most, &ample));
    }
}

/// Runs `work` with too little address space left for a batch of the largest datagrams.
fn with_little_room<T>(work: impl FnOnce() -> T) -> T {
    let (name, resource) = LIMITS[0];
    setrlimit(resource, bytes_in_use(name) + (1 << 20), RLIM_INFINITY).unwrap();
    let outcome = work();
    setrlimit(resource, RLIM_INFINITY, RLIM_INFINITY).unwrap();
    outcome
}

fn send_serials(peer: &UdpSocket, socket: &UdpSocket, count: u8) {
    for serial in 0..count {
        peer.send_to(&[serial], socket.local_addr().unwrap())
            .unwrap();
    }
}

#[test]
fn a_full_queue_is_read_in_order_when_little_memory_is_left() {
    require_privileges!();
    if !alone(a_full_queue_is_read_in_order_when_little_memory_is_left) {
        return;
    }
    let pair = veth();
    let socket = bind_with(fast().memory(512 << 10), &pair.a, pair.a.v4);
    let peer = kernel(&pair.b);
    xudp::internals::hold_sorting(&socket, true);
    send_serials(&peer, &socket, 150);
    let read = with_little_room(|| {
        let next = |_| socket.recv_datagram().map(|datagram| datagram.payload()[0]);
        (0..150).map(next).collect::<Result<Vec<_>, _>>()
    });
    assert_eq!(read.unwrap(), Vec::from_iter(0..150));
    let stats = socket.stats();
    assert!(stats.get(Counter::ReceivedQueueFull) > 0, "{stats}");
    assert!(echo_once(&socket, &peer), "{}", socket.stats());
}

#[test]
fn a_batch_from_the_kernel_is_shorter_when_little_memory_is_left() {
    if !alone(a_batch_from_the_kernel_is_shorter_when_little_memory_is_left) {
        return;
    }
    let socket = fast().mode(Mode::Kernel).bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    send_serials(&socket, &socket, 40);
    let mut batch = Vec::new();
    while batch.len() < 40 {
        with_little_room(|| socket.recv_datagrams(&mut batch, 32)).unwrap();
    }
    let serials = batch.iter().map(|datagram| datagram.payload()[0]);
    assert!(serials.eq(0..40));
}
