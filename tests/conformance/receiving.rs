//! Receiving: lengths, peeking, order, queues and a full buffer.

use crate::harness::*;

#[test]
fn datagrams_of_every_size_arrive_from_a_kernel_peer() {
    compare(|run| {
        for family in [V4, V6] {
            let (socket, peer) = (run.socket(family), run.peer(family));
            let room = family.room(1500);
            for len in [
                0,
                1,
                17,
                18,
                19,
                1024,
                room,
                room + 1,
                9000,
                family.largest(),
            ] {
                let counter = if len <= room {
                    ReceivedFast
                } else {
                    ReceivedFragmented
                };
                let payload = run.payload(len);
                let received = socket.carries(&[(counter, 1)], || {
                    peer.send_to(&payload, run.ours(family)).unwrap();
                    socket.next()
                });
                assert_eq!(run.note(received).payload.0, payload);
            }
        }
    });
}

#[test]
fn a_short_buffer_takes_the_start_and_loses_the_rest() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let plain = run.frame_of(family, 100);
            for (frame, counter) in [(plain.unusual(), ReceivedUnusual), (plain, ReceivedFast)] {
                for room in [0, 1, 33, 99, 100, 101] {
                    for flags in [Flags::NONE, Flags::TRUNC] {
                        let received = socket.carries(&[(counter, 1)], || {
                            run.inject(&frame);
                            socket.read(room, flags).unwrap()
                        });
                        let (got, fits) = (run.note(received).payload.0, room.min(100));
                        assert_eq!(got.len(), if flags == Flags::TRUNC { 100 } else { fits });
                        assert_eq!(got[..fits], frame.payload[..fits]);
                    }
                }
            }
            assert_eq!(socket.sift(&[]), []);
        }
    });
}

#[test]
fn a_receive_writes_nothing_beyond_the_datagram() {
    compare(|run| {
        let socket = run.socket(V4);
        for len in [0, 1, 7, 31, 33, 65, 1001] {
            let mut buffer = vec![0xee; 2000];
            let frame = run
                .frame_of(V4, len)
                .with(|frame| frame.padding = vec![1; 30]);
            socket.carries(&[(ReceivedFast, 1)], || {
                run.inject(&frame);
                assert_eq!(socket.recv(&mut buffer).unwrap(), len);
            });
            assert!(buffer[len..].iter().all(|&byte| byte == 0xee));
            run.note(Bytes(buffer));
        }
    });
}

#[test]
fn a_peek_leaves_the_whole_datagram_and_is_not_counted() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let plain = run.frame_of(family, 100);
            for (frame, counter) in [(plain.unusual(), ReceivedUnusual), (plain, ReceivedFast)] {
                socket.carries(&[(counter, 1)], || {
                    run.inject(&frame);
                    let len =
                        |room, flags| run.note(socket.read(room, flags)).unwrap().payload.0.len();
                    assert_eq!(len(10, Flags::PEEK), 10);
                    assert_eq!(len(0, Flags::PEEK), 0);
                    assert_eq!(len(10, Flags::PEEK | Flags::TRUNC), 100);
                    assert_eq!(len(200, Flags::PEEK | Flags::DONTWAIT), 100);
                    assert_eq!(socket.peek(&mut [0; 200]).unwrap(), 100);
                    socket.gets(&frame);
                });
            }
            assert_eq!(socket.sift(&[]), []);
        }
    });
}

#[test]
fn what_was_peeked_comes_next_whatever_arrives_on_the_other_path() {
    compare(|run| {
        let socket = run.socket(V4);
        for round in 0..8 {
            let mut frames = [run.frame(V4), run.frame(V4).unusual()];
            frames.rotate_left(round / 2 % 2);
            socket.carries(&[(ReceivedFast, 1), (ReceivedUnusual, 1)], || {
                run.inject(&frames[0]);
                let peeked = socket.read(100, Flags::PEEK).unwrap();
                run.inject(&frames[1]);
                run.settle(V4);
                assert_eq!(socket.read(100, Flags::PEEK).unwrap(), peeked);
                socket.gets(&frames[0]);
                socket.gets(&frames[1]);
            });
        }
    });
}

#[test]
fn a_bad_checksum_is_skipped_by_peeks_and_short_reads_too() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            for (room, flags) in [(200, Flags::PEEK), (1, Flags::PEEK), (0, Flags::PEEK)] {
                let (bad, good) = (run.frame_of(family, 150), run.frame(family));
                socket.carries(&[(ReceivedFast, 1), (DroppedBadChecksum, 1)], || {
                    run.inject(&bad.with(|frame| frame.checksum = Checksum::Wrong));
                    run.inject(&good);
                    let peeked = run.note(socket.read(room, flags | Flags::TRUNC)).unwrap();
                    assert_eq!(peeked.payload.0.len(), good.payload.len());
                    socket.gets(&good);
                });
                socket.carries(&[(ReceivedFast, 1), (DroppedBadChecksum, 1)], || {
                    run.inject(&bad.with(|frame| frame.checksum = Checksum::Wrong));
                    run.inject(&good);
                    let read = run.note(socket.read(room, Flags::TRUNC)).unwrap();
                    assert_eq!(read.payload.0.len(), good.payload.len());
                });
            }
        }
    });
}

#[test]
fn a_flow_keeps_its_order() {
    compare(|run| {
        for family in [V4, V6] {
            let socket = run.socket(family);
            let frames: Vec<_> = (0..40).map(|len| run.frame_of(family, len)).collect();
            socket.carries(&[(ReceivedFast, 40)], || {
                frames.iter().for_each(|frame| run.inject(frame));
                frames.iter().for_each(|frame| drop(socket.gets(frame)));
            });
        }
    });
}

#[test]
fn neither_path_starves_the_other() {
    compare(|run| {
        let socket = run.socket(V4);
        let (fast, twin) = (run.frame(V4), run.frame(V4).unusual());
        for (busy, lone) in [(&fast, &twin), (&twin, &fast)] {
            // The busy path always has datagrams waiting.
            (0..8).for_each(|_| run.inject(busy));
            run.inject(lone);
            let turns = (0..10_000).position(|_| {
                run.inject(busy);
                socket.next().payload.0 == lone.payload
            });
            assert!(turns.is_some(), "the lone datagram never had its turn");
            assert_eq!(run.note(socket.sift(&[]).len()), 9);
        }
    });
}

#[test]
fn a_full_buffer_keeps_the_oldest_and_counts_the_rest() {
    compare(|run| {
        const SENT: u64 = 100;
        let socket = run.socket(V4);
        socket.set(Setting::RecvBuffer(4096)).unwrap();
        let frames: Vec<_> = (0..SENT).map(|_| run.frame(V4)).collect();
        let (kept, counts) = socket.counting(|| {
            frames.iter().for_each(|frame| run.inject(frame));
            run.settle(V4);
            let waiting = std::iter::from_fn(|| socket.read(100, Flags::DONTWAIT).ok());
            waiting.map(|one| one.payload.0).collect::<Vec<_>>()
        });
        // How many fit depends on the kernel's overhead per datagram.
        assert!((2..=16).contains(&kept.len()), "{} were kept", kept.len());
        assert!(kept.iter().zip(&frames).all(|(a, b)| *a == b.payload));
        if let Some(counts) = counts {
            let kept = kept.len() as u64;
            assert_eq!(
                counts,
                [(ReceivedFast, kept), (DroppedBufferFull, SENT - kept)]
            );
        }
        socket.receives(&run.frame(V4), ReceivedFast);
    });
}

#[test]
fn every_queue_delivers() {
    compare_on(Pair::builder().queues(4), |run| {
        let sockets = [V4, V6].map(|family| (family, run.socket(family)));
        for queue in 0..4 {
            run.b.send_on_queue(queue).unwrap();
            for (family, socket) in &sockets {
                socket.exchanges(*family, ReceivedFast, SentFast);
            }
        }
    });
}

#[test]
fn queues_that_were_left_out_deliver_through_the_twin() {
    compare_on(Pair::builder().queues(3), |run| {
        let socket = run.bind_with(run.ours(V4), |setup| setup.queues = Some(vec![1]));
        for (queue, counter) in [
            (0, ReceivedOtherQueue),
            (1, ReceivedFast),
            (2, ReceivedOtherQueue),
        ] {
            run.b.send_on_queue(queue).unwrap();
            socket.exchanges(V4, counter, SentFast);
        }
    });
}
