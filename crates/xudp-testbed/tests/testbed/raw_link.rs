use std::time::Duration;

use xudp_testbed::{End, PATIENCE, Pair, RawLink, require_privileges, require_tool, wait_until};

/// The EtherType that is reserved for experiments.
const EXPERIMENTAL: [u8; 2] = [0x88, 0xb5];

fn frame(from: &End, to: &End) -> Vec<u8> {
    [&to.mac[..], &from.mac, &EXPERIMENTAL, &[0x5a; 60]].concat()
}

#[test]
fn a_frame_is_captured_whole_and_only_where_it_arrives() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let [sender, beside_sender, receiver] =
        [&pair.b, &pair.b, &pair.a].map(|end| RawLink::open(end).unwrap());
    let ours = |frame: &[u8]| frame[12..14] == EXPERIMENTAL;

    let sent = frame(&pair.b, &pair.a);
    sender.send(&sent).unwrap();
    assert_eq!(receiver.recv_matching(PATIENCE, ours).unwrap(), Some(sent));
    assert_eq!(
        beside_sender
            .recv_matching(Duration::from_millis(20), ours)
            .unwrap(),
        None
    );
}

#[test]
fn frames_arrive_on_the_chosen_queue() {
    require_privileges!();
    require_tool!("ethtool");
    const FRAMES: u64 = 100;
    let pair = Pair::builder().queues(4).build().unwrap();
    // A veth counts by queue only while it polls, which it does for GRO, and only the frames that
    // GRO could merge.
    pair.a
        .tool("ethtool", format!("-K {} gro on", pair.a.interface))
        .unwrap();
    pair.b
        .tool("ethtool", format!("-K {} tso off", pair.b.interface))
        .unwrap();
    let received = |queue: u32| -> u64 {
        let statistics = pair
            .a
            .tool("ethtool", format!("-S {}", pair.a.interface))
            .unwrap();
        let name = format!("rx_queue_{queue}_xdp_packets: ");
        statistics
            .lines()
            .find_map(|line| line.trim().strip_prefix(&name))
            .unwrap()
            .parse()
            .unwrap()
    };

    let link = RawLink::open(&pair.b).unwrap();
    for queue in [3, 0, 2, 1] {
        pair.b.send_on_queue(queue).unwrap();
        let before = received(queue);
        for _ in 0..FRAMES {
            link.send(&frame(&pair.b, &pair.a)).unwrap();
        }
        wait_until(&format!("frames on queue {queue}"), || {
            received(queue) >= before + FRAMES
        });
    }
    assert!(pair.b.send_on_queue(4).is_err());
}
