//! Waiting: timeouts, non-blocking calls, threads, clones and signals.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGUSR1, SIGUSR2};
use xudp::Wait;

use crate::harness::*;

const WAYS: [Wait; 3] = [Wait::Adaptive, Wait::Spin, Wait::Sleep];

fn bind_waiting(run: &Run, wait: Wait) -> Tested<'_> {
    run.bind_with(run.ours(V4), |setup| setup.wait = wait)
}

/// Makes it likely that another thread has gone to sleep. Nothing depends on it.
fn pause() {
    thread::sleep(Duration::from_millis(5));
}

#[test]
fn a_timeout_ends_the_wait_and_no_sooner() {
    compare(|run| {
        for wait in WAYS {
            let socket = bind_waiting(run, wait);
            socket
                .set_read_timeout(Some(Duration::from_millis(40)))
                .unwrap();
            for flags in [Flags::NONE, Flags::PEEK] {
                let start = Instant::now();
                run.fails(socket.read(10, flags), Errno::EAGAIN);
                // The kernel counts in ticks of up to 10 ms.
                assert!(start.elapsed() >= Duration::from_millis(30));
            }
            socket
                .set_read_timeout(Some(Duration::from_nanos(1)))
                .unwrap();
            run.fails(socket.recv_batch(4, 10), Errno::EAGAIN);
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.exchanges(V4, ReceivedFast, SentFast);
        }
    });
}

#[test]
fn timeouts_read_back_as_the_kernel_rounds_them() {
    compare(|run| {
        let socket = run.socket(V4);
        let micros = [0, 1, 1500, 2_000_001].map(Duration::from_micros);
        for timeout in micros
            .into_iter()
            .chain([Duration::MAX])
            .map(Some)
            .chain([None])
        {
            let refused = timeout == Some(Duration::ZERO);
            assert_eq!(run.note(socket.set_read_timeout(timeout)).is_err(), refused);
            assert_eq!(
                run.note(socket.set_write_timeout(timeout)).is_err(),
                refused
            );
            run.note((
                socket.read_timeout().unwrap(),
                socket.write_timeout().unwrap(),
            ));
        }
        socket.set_read_timeout(Some(Duration::MAX)).unwrap();
        socket.set_write_timeout(Some(Duration::MAX)).unwrap();
        thread::scope(|scope| {
            let frame = run.frame(V4);
            scope.spawn(move || {
                pause();
                run.inject(&frame);
            });
            socket.carries(&[(ReceivedFast, 1)], || run.note(socket.next()));
        });
        socket.sends(run.theirs(V4), SentFast);
    });
}

#[test]
fn a_non_blocking_receive_takes_what_has_arrived_on_either_path() {
    compare(|run| {
        let socket = run.socket(V4);
        for flags in [Flags::DONTWAIT, Flags::NONE] {
            socket.set_nonblocking(flags == Flags::NONE).unwrap();
            let plain = run.frame(V4);
            for (frame, counter) in [(plain.unusual(), ReceivedUnusual), (plain, ReceivedFast)] {
                run.fails(socket.read(100, flags), Errno::EAGAIN);
                run.fails(socket.read(100, flags | Flags::PEEK), Errno::EAGAIN);
                run.inject(&frame);
                run.settle(V4);
                socket.carries(&[(counter, 1)], || {
                    run.note(socket.read(100, flags)).unwrap()
                });
            }
            socket.sends(run.theirs(V4), SentFast);
        }
        socket.set_nonblocking(false).unwrap();
        socket.receives(&run.frame(V4), ReceivedFast);
    });
}

#[test]
fn a_blocked_reader_hinders_no_sender_and_wakes_for_either_path() {
    compare(|run| {
        for wait in WAYS {
            let socket = bind_waiting(run, wait);
            let plain = run.frame(V4);
            for (frame, counter) in [(plain.unusual(), ReceivedUnusual), (plain, ReceivedFast)] {
                thread::scope(|scope| {
                    let reader = scope.spawn(|| socket.next());
                    pause();
                    socket.set(Setting::Ttl(33)).unwrap();
                    socket.sends(run.theirs(V4), SentFast);
                    socket.sends_bytes(&run.payload(2000), run.theirs(V4), SentTooLarge);
                    let received = socket.carries(&[(counter, 1)], || {
                        run.inject(&frame);
                        reader.join().unwrap()
                    });
                    assert_eq!(run.note(received).payload.0, frame.payload);
                });
            }
        }
    });
}

#[test]
fn blocked_readers_share_the_datagrams_without_loss_or_repeat() {
    compare(|run| {
        const READERS: usize = 4;
        let socket = run.socket(V4);
        let frames: Vec<_> = (0..READERS * 8).map(|_| run.frame(V4)).collect();
        let half = frames.len() as u64 / 2;
        let mut received = socket.carries(&[(ReceivedFast, half), (ReceivedUnusual, half)], || {
            thread::scope(|scope| {
                let read_eight = || (0..8).map(|_| socket.next().payload).collect::<Vec<_>>();
                let readers = [(); READERS].map(|()| scope.spawn(read_eight));
                pause();
                for pair in frames.chunks(2) {
                    run.inject(&pair[0]);
                    run.inject(&pair[1].unusual());
                }
                readers.map(|reader| reader.join().unwrap()).concat()
            })
        });
        let mut sent: Vec<_> = frames.into_iter().map(|one| Bytes(one.payload)).collect();
        sent.sort();
        received.sort();
        assert_eq!(run.note(received), sent);
    });
}

#[test]
fn each_socket_wakes_for_its_own_datagrams() {
    compare(|run| {
        let ports = [PORT, PORT + 1, PORT + 2, PORT + 3];
        let sockets = ports.map(|port| run.bind(with_port(run.ours(V4), port)));
        for order in [[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2]] {
            thread::scope(|scope| {
                let mut readers = sockets
                    .each_ref()
                    .map(|one| Some(scope.spawn(|| one.next())));
                pause();
                for which in order {
                    let frame = run.frame(V4).to_port(ports[which]);
                    let received = sockets[which].carries(&[(ReceivedFast, 1)], || {
                        run.inject(&frame);
                        readers[which].take().unwrap().join().unwrap()
                    });
                    assert_eq!(run.note(received).payload.0, frame.payload);
                }
            });
        }
    });
}

#[test]
fn clones_share_datagrams_and_options_and_outlive_each_other() {
    compare(|run| {
        let socket = run.socket(V4);
        let clone = socket.duplicate();
        let frame = run.frame(V4);
        socket.carries(&[(ReceivedFast, 1)], || {
            run.inject(&frame);
            run.note(socket.read(100, Flags::PEEK)).unwrap();
            clone.gets(&frame);
        });
        clone.set_nonblocking(true).unwrap();
        run.fails(socket.read(100, Flags::NONE), Errno::EAGAIN);
        socket.set_nonblocking(false).unwrap();
        socket.set(Setting::Ttl(9)).unwrap();
        socket.connect(run.theirs(V4)).unwrap();
        drop(socket);
        assert_eq!(clone.sends(None, SentFast).hop_limit, 9);
        clone.receives(&run.frame(V4), ReceivedFast);
    });
}

/// Handlers belong to the process, so all that depends on them is in this one test.
#[test]
fn a_signal_interrupts_a_wait_unless_it_may_restart() {
    compare_blocking(|run| {
        for wait in [Wait::Adaptive, Wait::Sleep] {
            let socket = bind_waiting(run, wait);
            for (timeout, restart, other_restarts) in [
                (true, true, true),
                (true, false, true),
                (false, false, true),
                (false, true, false),
                (false, true, true),
            ] {
                sys::handle(SIGUSR1, restart);
                sys::handle(SIGUSR2, other_restarts);
                socket
                    .set_read_timeout(timeout.then_some(PATIENCE))
                    .unwrap();
                let shared = socket.shared();
                let reader = thread::spawn(move || shared.recv(&mut [0; 100]));
                // A difference: xudp cannot tell which signal came, so it asks all handlers.
                if timeout || !restart || run.is_xudp() && !other_restarts {
                    wait_until("a signal to end the wait", || {
                        sys::interrupt(&reader, SIGUSR1);
                        reader.is_finished()
                    });
                    assert_eq!(
                        reader.join().unwrap().unwrap_err().raw_os_error(),
                        Some(libc::EINTR)
                    );
                } else {
                    for _ in 0..5 {
                        pause();
                        sys::interrupt(&reader, SIGUSR1);
                    }
                    socket.carries(&[(ReceivedFast, 1)], || {
                        run.inject(&run.frame_with(V4, vec![1; 40]));
                        assert_eq!(reader.join().unwrap().unwrap(), 40);
                    });
                }
            }
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.receives(&run.frame(V4), ReceivedFast);
        }
    });
}
