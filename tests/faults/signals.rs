//! Signals during a blocked call.

use std::io::{self, ErrorKind};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use xudp::Wait;
use xudp_testbed::{PATIENCE, require_privileges, wait_until};

use crate::support::*;
use crate::traffic::Traffic;

static HANDLED: AtomicU32 = AtomicU32::new(0);

extern "C" fn count(_: libc::c_int) {
    HANDLED.fetch_add(1, SeqCst);
}

/// Signals a blocked `call` until it ends or has borne fifty, and then calls `feed`.
fn pester(
    call: impl FnOnce() -> io::Result<usize> + Send + 'static,
    feed: impl FnOnce(),
) -> Result<usize, ErrorKind> {
    let receiver = thread::spawn(call);
    for _ in 0..50 {
        let before = HANDLED.load(SeqCst);
        thread::sleep(Duration::from_millis(1));
        // SAFETY: the thread has not been joined, so its id is valid.
        unsafe { libc::pthread_kill(receiver.as_pthread_t(), libc::SIGUSR1) };
        wait_until("the signal is handled", || {
            HANDLED.load(SeqCst) > before || receiver.is_finished()
        });
    }
    feed();
    receiver.join().unwrap().map_err(|error| error.kind())
}

#[test]
fn a_signal_ends_or_restarts_a_receive_as_with_std() {
    require_privileges!();
    if !alone(a_signal_ends_or_restarts_a_receive_as_with_std) {
        return;
    }
    let pair = veth();
    let (traffic, peer) = (
        Traffic::start(bind(&pair.a), kernel(&pair.b)),
        kernel(&pair.b),
    );
    for (flags, timeout, expected) in [
        (SaFlags::empty(), None, Err(ErrorKind::Interrupted)),
        (SaFlags::SA_RESTART, None, Ok(4)),
        (
            SaFlags::SA_RESTART,
            Some(PATIENCE),
            Err(ErrorKind::Interrupted),
        ),
    ] {
        let action = SigAction::new(SigHandler::Handler(count), flags, SigSet::empty());
        // SAFETY: the handler only adds to an atomic.
        unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
        let feed = |to| _ = peer.send_to(b"food", to).unwrap();
        let reference = pair
            .a
            .run(|| std::net::UdpSocket::bind((pair.a.v4, 0)))
            .unwrap();
        reference.set_read_timeout(timeout).unwrap();
        let to = reference.local_addr().unwrap();
        assert_eq!(
            pester(move || reference.recv(&mut [0; 8]), || feed(to)),
            expected
        );
        for wait in [Wait::Adaptive, Wait::Sleep] {
            let socket = bind_with(fast().wait(wait), &pair.a, pair.a.v4);
            socket.set_read_timeout(timeout).unwrap();
            let (to, receiver) = (socket.local_addr().unwrap(), socket.try_clone().unwrap());
            let outcome = pester(move || receiver.recv(&mut [0; 8]), || feed(to));
            assert_eq!(outcome, expected, "{wait}, {flags:?}, {timeout:?}");
            assert_eq!(outcome.or_else(|_| socket.recv(&mut [0; 8])).unwrap(), 4);
            assert_eq!(socket.stats().fast_received(), 1);
        }
    }
    traffic.finish_whole();
    assert_frames_conserved(&interface(&pair.a), 0);
}

#[test]
fn a_signal_ends_or_restarts_a_send_that_waits_for_room() {
    require_privileges!();
    if !alone(a_signal_ends_or_restarts_a_send_that_waits_for_room) {
        return;
    }
    let pair = veth();
    let to = kernel(&pair.b).local_addr().unwrap();
    for (flags, timeout, expected) in [
        (SaFlags::empty(), None, Err(ErrorKind::Interrupted)),
        (SaFlags::SA_RESTART, None, Ok(1)),
        (
            SaFlags::SA_RESTART,
            Some(PATIENCE),
            Err(ErrorKind::Interrupted),
        ),
    ] {
        let action = SigAction::new(SigHandler::Handler(count), flags, SigSet::empty());
        // SAFETY: the handler only adds to an atomic.
        unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
        let socket = bind(&pair.a);
        socket.set_send_buffer_size(4096).unwrap();
        socket.set_write_timeout(timeout).unwrap();
        xudp::internals::hold_kicks(&socket, true);
        (0..16).for_each(|_| _ = socket.send_to(b"x", to).unwrap());
        let sender = socket.try_clone().unwrap();
        let outcome = pester(
            move || sender.send_to(b"x", to),
            || xudp::internals::hold_kicks(&socket, false),
        );
        assert_eq!(outcome, expected, "{flags:?}, {timeout:?}");
        assert_eq!(socket.stats().fast_sent(), 16 + u64::from(outcome.is_ok()));
        socket.flush().unwrap();
    }
    assert_frames_conserved(&interface(&pair.a), 0);
}
