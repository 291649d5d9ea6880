//! Each step of opening an interface, made to fail in turn.

use std::io;

use libc::{SYS_bind, SYS_bpf, SYS_getsockopt, SYS_setsockopt, SYS_socket, c_long};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use xudp::{Interface, Reason};
use xudp_testbed::{End, require_privileges, wait_until};

use crate::support::*;
use crate::traffic::Traffic;

/// An argument's position, and its value.
type Argument = (u32, i32);

/// Makes a system call fail with `ENOMEM` in this thread and those that it starts, when it has
/// these arguments.
fn fail(call: c_long, arguments: &[Argument]) {
    fail_with(libc::ENOMEM, call, arguments);
}

fn fail_with(errno: i32, call: c_long, arguments: &[Argument]) {
    let instruction = |code: u32, skip: usize, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip as u8,
        k,
    };
    // The offsets are those of `struct seccomp_data`, on a little-endian machine.
    let conditions = arguments
        .iter()
        .map(|&(position, value)| (16 + 8 * position, value as u32));
    let mut filter = Vec::new();
    for (at, (offset, value)) in [(0, call as u32)].into_iter().chain(conditions).enumerate() {
        filter.push(instruction(
            libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
            0,
            offset,
        ));
        filter.push(instruction(
            libc::BPF_JMP | libc::BPF_JEQ,
            2 * (arguments.len() - at) + 1,
            value,
        ));
    }
    filter.push(instruction(
        libc::BPF_RET,
        0,
        libc::SECCOMP_RET_ERRNO | errno as u32,
    ));
    filter.push(instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the kernel copies the program, which is valid for its length.
    let status = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER as usize,
            &raw const program,
        )
    };
    assert_eq!(status, 0);
}

fn open(end: &End) -> io::Result<Interface> {
    Interface::builder(&end.interface).memory(1 << 20).open()
}

/// Runs `attempts` under host traffic. It gets a check for a refusal that must name `cause`.
fn with_failures(cause: &str, attempts: impl FnOnce(&End, &dyn Fn(&str, io::Error))) {
    let pair = veth();
    let (host_traffic, peer) = (
        Traffic::start(kernel(&pair.a), kernel(&pair.b)),
        kernel(&pair.b),
    );
    let before = belongings();
    // libbpf probes the kernel once, and would remember a probe that we made fail.
    pair.a.run(|| open(&pair.a)).unwrap().release();
    await_no_more_than(before);
    attempts(&pair.a, &|step, error| {
        let reason = error.downcast::<Reason>().unwrap();
        println!("{step}: {reason}");
        assert!(reason.to_string().contains(cause), "{step}: {reason}");
        await_no_more_than(before);
        wait_until("the program is detached", || !has_program(&pair.a));
    });
    assert!(echo_once(&bind(&pair.a), &peer));
    assert_frames_conserved(&interface(&pair.a), 0);
    host_traffic.await_replies();
    host_traffic.finish();
}

#[test]
fn a_sandbox_that_forbids_bpf_is_named() {
    require_privileges!();
    let pair = veth();
    pair.a.run(|| {
        fail_with(libc::EPERM, SYS_bpf, &[]);
        let path = xudp::UdpSocket::bind((pair.a.v4, 0)).unwrap().path();
        assert!(
            !path.is_fast() && path.to_string().contains("bpf()"),
            "{path}"
        );
    });
}

#[test]
fn each_system_call_fails_in_turn() {
    const fn xdp_option(name: i32) -> [Argument; 2] {
        [(1, libc::SOL_XDP), (2, name)]
    }
    const STEPS: &[(&str, c_long, &[Argument])] = &[
        ("netlink", SYS_socket, &[(0, libc::AF_NETLINK)]),
        ("epoll", libc::SYS_epoll_ctl, &[]),
        ("a thread", libc::SYS_clone3, &[]),
        ("a thread's capabilities", libc::SYS_capset, &[]),
        ("the AF_XDP socket", SYS_socket, &[(0, libc::AF_XDP)]),
        (
            "populating memory",
            libc::SYS_madvise,
            &[(2, libc::MADV_POPULATE_WRITE)],
        ),
        (
            "registering memory",
            SYS_setsockopt,
            &xdp_option(libc::XDP_UMEM_REG),
        ),
        (
            "the fill ring",
            SYS_setsockopt,
            &xdp_option(libc::XDP_UMEM_FILL_RING),
        ),
        (
            "the completion ring",
            SYS_setsockopt,
            &xdp_option(libc::XDP_UMEM_COMPLETION_RING),
        ),
        ("BPF_MAP_CREATE", SYS_bpf, &[(0, 0)]),
        ("BPF_PROG_LOAD", SYS_bpf, &[(0, 5)]),
        (
            "mapping the tables",
            libc::SYS_mmap,
            &[(3, libc::MAP_SHARED)],
        ),
        ("BPF_LINK_CREATE", SYS_bpf, &[(0, 28)]),
        (
            "the RX ring",
            SYS_setsockopt,
            &xdp_option(libc::XDP_RX_RING),
        ),
        (
            "the TX ring",
            SYS_setsockopt,
            &xdp_option(libc::XDP_TX_RING),
        ),
        (
            "binding the queue",
            SYS_bind,
            &[(2, size_of::<libc::sockaddr_xdp>() as i32)],
        ),
        (
            "reading the mode",
            SYS_getsockopt,
            &xdp_option(libc::XDP_OPTIONS),
        ),
        ("BPF_MAP_UPDATE_ELEM", SYS_bpf, &[(0, 2)]),
        ("the children's pipe", libc::SYS_pipe2, &[]),
        ("the courier's bell", libc::SYS_eventfd2, &[]),
    ];
    require_privileges!();
    if !alone(each_system_call_fails_in_turn) {
        return;
    }
    // `ENOMEM` is 12, and the C library turns it into `EAGAIN`, 11, for a thread.
    with_failures("(os error 1", |end, check| {
        for &(step, call, arguments) in STEPS {
            let outcome = end.run(|| {
                fail(call, arguments);
                open(end)
            });
            check(step, outcome.expect_err(step));
        }
    });
}

#[test]
fn each_descriptor_is_refused_in_turn() {
    require_privileges!();
    if !alone(each_descriptor_is_refused_in_turn) {
        return;
    }
    with_failures("os error 24", |end, check| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        for spare in 0..100 {
            let limit = (belongings()[0] + spare) as u64;
            let outcome = end.run(|| {
                setrlimit(Resource::RLIMIT_NOFILE, limit, hard).unwrap();
                open(end)
            });
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
            match outcome {
                Ok(_) => return assert!(spare > 10),
                Err(error) => check(&format!("{spare} spare"), error),
            }
        }
        panic!("100 descriptors are not enough");
    });
}

#[test]
fn without_linux_aio_a_thread_hears_the_twin() {
    require_privileges!();
    let pair = veth();
    let (peer, neighbour) = (kernel(&pair.b), kernel(&pair.a));
    let socket = bind_with(fast().wait(xudp::Wait::Spin), &pair.a, pair.a.v4);
    pair.a.run(|| {
        fail(libc::SYS_io_setup, &[]);
        assert!(echo_once(&socket, &peer));
        for _ in 0..3 {
            assert!(!echo_once(&socket, &neighbour));
            assert!(echo_once(&socket, &peer));
        }
    });
    assert_frames_conserved(&interface(&pair.a), 0);
}
