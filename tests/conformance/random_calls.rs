//! Random sequences of calls give the kernel's results.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::harness::*;

/// One of the far host's addresses and ports.
#[derive(Clone, Copy, Debug)]
struct Peer {
    family: Family,
    other_port: bool,
    /// Whether a call names it by its mapped address.
    mapped: bool,
}

#[derive(Clone, Debug)]
enum Call {
    Arrive(Peer, usize),
    Receive(usize, Flags),
    ReceiveBatch(usize, usize),
    Send(Option<Peer>, usize),
    SendUnrouted(Family),
    /// The far host refuses the last datagram that was sent.
    Refuse,
    Connect(Peer),
    Set(Setting),
    ReplaceByClone,
    Ask,
}

fn family() -> impl Strategy<Value = Family> {
    select(&[V4, V6][..])
}

fn peer() -> impl Strategy<Value = Peer> {
    (family(), prop::bool::weighted(0.3), any::<bool>()).prop_map(|(family, other_port, mapped)| {
        Peer {
            family,
            other_port,
            mapped,
        }
    })
}

fn call() -> impl Strategy<Value = Call> {
    let len = || prop_oneof![0..20_usize, 0..1453_usize];
    let flags = select(vec![
        Flags::NONE,
        Flags::PEEK,
        Flags::TRUNC,
        Flags::PEEK | Flags::TRUNC,
    ]);
    let send_len = prop_oneof![6 => len(), 2 => 1450..1480_usize, 1 => Just(66_000)];
    let setting = prop_oneof![
        (0..258_u32).prop_map(Setting::Ttl),
        (0..258_u32).prop_map(Setting::Hops),
        any::<u8>().prop_map(Setting::TrafficClass),
        any::<bool>().prop_map(Setting::DontFragment),
    ];
    prop_oneof![
        12 => (peer(), len()).prop_map(|(peer, len)| Call::Arrive(peer, len)),
        8 => (len(), flags).prop_map(|(room, flags)| Call::Receive(room, flags)),
        2 => (1..5_usize, len()).prop_map(|(count, room)| Call::ReceiveBatch(count, room)),
        12 => (prop::option::weighted(0.7, peer()), send_len).prop_map(|(to, len)| Call::Send(to, len)),
        1 => family().prop_map(Call::SendUnrouted),
        2 => Just(Call::Refuse),
        1 => peer().prop_map(Call::Connect),
        4 => setting.prop_map(Call::Set),
        1 => Just(Call::ReplaceByClone),
        1 => Just(Call::Ask),
    ]
}

fn address(run: &Run, peer: Peer) -> std::net::SocketAddr {
    let address = with_port(
        run.theirs(peer.family),
        PEER_PORT + u16::from(peer.other_port),
    );
    if peer.mapped {
        mapped(address)
    } else {
        address
    }
}

fn perform(run: &Run, bound: std::net::SocketAddr, calls: &[Call]) {
    let mut socket = run.bind(bound);
    socket.set_nonblocking(true).unwrap();
    // Once a marker has reached this socket, what was injected before it has reached the other.
    let fence = run.bind(with_port(run.ours(V4), 0));
    let (mut last_sent, mut received, mut sent) = (None, 0, [0; 3]);
    for call in calls {
        match *run.note(call) {
            Call::Arrive(peer, len) => {
                let frame = run
                    .frame_of(peer.family, len)
                    .sent_by_port(address(run, peer).port());
                fence.sift(&[frame.to_port(bound.port()).bytes()]);
            }
            Call::Receive(room, flags) => {
                let outcome = run.note(socket.read(room, flags));
                received += u64::from(outcome.is_ok() && !flags.contains(Flags::PEEK));
            }
            Call::ReceiveBatch(count, room) => {
                let outcome = run.note(socket.recv_batch(count, room));
                received += outcome.map_or(0, |batch| batch.len() as u64);
            }
            Call::Send(to, len) => {
                let to = to.map(|peer| address(run, peer));
                if let Ok(packet) = run.note(socket.transmit(&run.payload(len), to)) {
                    // Connecting gives a dual-stack socket an address of one family only.
                    let local = socket.local_addr().unwrap();
                    let foreign =
                        !local.ip().is_unspecified() && Family::of(local) != Family::of(packet.to);
                    sent[if foreign {
                        2
                    } else {
                        usize::from(packet.sizes.len() > 1)
                    }] += 1;
                    last_sent = Some(packet);
                }
            }
            Call::SendUnrouted(family) => drop(run.note(socket.send_to(b"lost", family.far(1)))),
            Call::Refuse => {
                if let Some(packet) = &last_sent {
                    fence.sift(&[run
                        .frame(Family::of(packet.to))
                        .icmp(Icmp::PortUnreachable, packet)]);
                }
            }
            Call::Connect(peer) => drop(run.note(socket.connect(address(run, peer)))),
            Call::Set(setting) => drop(run.note(socket.set(setting))),
            Call::ReplaceByClone => socket = socket.duplicate(),
            Call::Ask => drop(run.note((
                socket.local_addr(),
                socket.peer_addr(),
                socket.take_error(),
                socket.settings(),
            ))),
        }
    }
    if let Some(stats) = socket.stats() {
        let counted = [SentFast, SentTooLarge, SentComplexRoute].map(|counter| stats.get(counter));
        assert_eq!(
            (stats.fast_received(), counted),
            (received, sent),
            "{stats} on {bound} after {calls:?}"
        );
    }
}

#[test]
fn random_calls_give_the_kernels_results() {
    let sequences = draw((0..5_usize, vec(call(), 20..60)), 150);
    compare_on_veth(|run| {
        let _sinks = [V4, V6].map(|family| run.peer(family));
        let addresses = [
            run.ours(V4),
            run.ours(V6),
            V4.wildcard(),
            V6.wildcard(),
            mapped(run.ours(V4)),
        ];
        for (port, (which, calls)) in (PORT..).zip(&sequences) {
            perform(run, run.note(with_port(addresses[*which], port)), calls);
        }
    });
}
