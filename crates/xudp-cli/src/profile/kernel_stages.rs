//! Divides a trip between kernel sockets at the points that BPF stamped.

use xudp_progs::trace::Point;

use super::trip::{Timeline, Trip};
use crate::report::{POLLING, WAKE_UP};

const SOCKET_AND_IP: &str = "socket and IP";
const LOCAL_OUT: &str = "ip_local_out";

/// `stamps` gives the rising times at which a socket passed a point.
pub(super) fn timeline<'a>(
    trip: &Trip,
    sleeps: bool,
    stamps: impl Fn(usize, Point) -> &'a [u64],
) -> Timeline {
    let within = |socket, point, first: u64, last: u64| {
        let later = stamps(socket, point);
        let later = &later[later.partition_point(|&nanos| nanos < first)..];
        &later[..later.partition_point(|&nanos| nanos <= last)]
    };
    // A qdisc may hold the datagram beyond the send call, and the call may outlast the trip.
    let all_sending = |point| within(trip.from, point, trip.start, trip.end.max(trip.sent));
    let sending = |point| all_sending(point).first().copied();
    let receiving = |point, first| within(trip.to, point, first, trip.end).first().copied();

    let data_ready = receiving(Point::DataReady, trip.start);
    let after_data = |point| receiving(point, data_ready?);
    let running = after_data(Point::Running);
    // A reader that was not asleep gets the datagram with its next call, or in the present one.
    let picked_up = running.or(data_ready).map(|nanos| nanos.max(trip.asked));
    let dequeued = receiving(Point::Dequeued, trip.start);
    let arrived = receiving(Point::ReceiveStack, trip.start);
    // The next step may begin on another CPU before this one has been stamped as done.
    let (data_ready, picked_up) = (
        not_after(data_ready, dequeued),
        not_after(picked_up, dequeued),
    );
    let left = not_after(sending(Point::DriverEnd), arrived);
    let [entered, queued, driver] =
        [Point::SystemCall, Point::Qdisc, Point::DriverStart].map(sending);

    let mut timeline = Timeline::default();
    let mut add = |path: &[_], start, end| timeline.add(trip, path, start, end);
    add(&["send"], Some(trip.start), left);
    add(&["send", "system call"], Some(trip.start), entered);
    add(&["send", SOCKET_AND_IP], entered, queued);
    let [allocating, allocated, copying, copied, local_out] = [
        Point::AllocationStart,
        Point::AllocationEnd,
        Point::CopyStart,
        Point::CopyEnd,
        Point::LocalOut,
    ]
    .map(sending);
    add(
        &["send", SOCKET_AND_IP, "socket and route"],
        entered,
        allocating,
    );
    add(
        &["send", SOCKET_AND_IP, "allocation"],
        allocating,
        allocated,
    );
    add(&["send", SOCKET_AND_IP, "copy"], copying, copied);
    add(&["send", SOCKET_AND_IP, LOCAL_OUT], local_out, queued);
    for (&start, &end) in all_sending(Point::NetfilterStart)
        .iter()
        .zip(all_sending(Point::NetfilterEnd))
    {
        // Later hooks belong to a datagram that comes in.
        if Some(start) < queued {
            add(
                &["send", SOCKET_AND_IP, LOCAL_OUT, "netfilter"],
                Some(start),
                Some(end),
            );
        }
    }
    add(&["send", "qdisc"], queued, driver);
    add(&["send", "driver"], driver, left);
    add(&[trip.between()], left, arrived);
    add(&["receive"], arrived, Some(trip.end));
    add(&["receive", "receive stack"], arrived, data_ready);
    add(
        &["receive", if sleeps { WAKE_UP } else { POLLING }],
        data_ready,
        picked_up,
    );
    if sleeps {
        let runnable = after_data(Point::Runnable);
        add(
            &["receive", WAKE_UP, "until runnable"],
            data_ready,
            runnable,
        );
        add(&["receive", WAKE_UP, "until running"], runnable, running);
    }
    add(&["receive", "dequeue and copy"], picked_up, dequeued);
    add(&["receive", "return"], dequeued, Some(trip.end));
    timeline
}

fn not_after(nanos: Option<u64>, limit: Option<u64>) -> Option<u64> {
    Some(nanos?.min(limit.unwrap_or(u64::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Point::*;

    fn durations(
        asked: u64,
        sleeps: bool,
        points: &[(usize, Point, &'static [u64])],
    ) -> Vec<(&'static str, u64)> {
        let trip = Trip {
            from: 0,
            to: 1,
            start: 1000,
            sent: 1700,
            asked,
            end: 2000,
        };
        let stamps = |socket, point| {
            let lane = points
                .iter()
                .find(|lane| (lane.0, lane.1) == (socket, point));
            lane.map_or(&[][..], |lane| lane.2)
        };
        timeline(&trip, sleeps, stamps).durations()
    }

    #[test]
    fn every_point_ends_its_stage() {
        let points: [(_, _, &[u64]); 16] = [
            (0, SystemCall, &[10, 1001, 2010]),
            (0, AllocationStart, &[1003]),
            (0, AllocationEnd, &[1006]),
            (0, CopyStart, &[1010]),
            (0, CopyEnd, &[1014]),
            (0, LocalOut, &[1020]),
            (0, NetfilterStart, &[1021, 1030, 1900]),
            (0, NetfilterEnd, &[1026, 1036, 1950]),
            (0, Qdisc, &[1050]),
            (0, DriverStart, &[1057]),
            (0, DriverEnd, &[1065]),
            (1, ReceiveStack, &[1100]),
            (1, DataReady, &[1200]),
            (1, Runnable, &[1500]),
            (1, Running, &[1005, 1700]),
            (1, Dequeued, &[1960]),
        ];
        #[rustfmt::skip]
        assert_eq!(durations(0, true, &points), [
            ("send", 65), ("system call", 1), ("socket and IP", 49), ("socket and route", 2),
            ("allocation", 3), ("copy", 4), ("ip_local_out", 30), ("netfilter", 5), ("netfilter", 6),
            ("qdisc", 7), ("driver", 8), ("link", 35), ("receive", 900), ("receive stack", 100),
            ("wake-up", 500), ("until runnable", 300), ("until running", 200),
            ("dequeue and copy", 260), ("return", 40),
        ]);
    }

    #[test]
    fn a_spinning_reader_may_overtake_the_stack() {
        let points: [(_, _, &[u64]); 3] = [
            (1, ReceiveStack, &[1100]),
            (1, DataReady, &[1990]),
            (1, Dequeued, &[1960]),
        ];
        let expected = [
            ("receive", 900),
            ("receive stack", 860),
            ("polling", 0),
            ("dequeue and copy", 0),
            ("return", 40),
        ];
        assert_eq!(durations(1900, false, &points), expected);
    }

    #[test]
    fn no_stamp_makes_no_stage() {
        assert_eq!(durations(0, true, &[]), []);
    }
}
