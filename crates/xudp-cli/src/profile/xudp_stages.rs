//! Divides a trip between xudp sockets by the raw samples of xudp's own probes.

use xudp_timing::Report;

use super::subject::Bridge;
use super::trip::{Interval, Timeline, Trip};

/// One of xudp's calls, with the stages inside it.
#[derive(Debug, Default)]
struct Call {
    start: u64,
    end: u64,
    stages: Vec<Interval>,
    /// Of a receive: from the datagram's time stamp until the call found it.
    arrival: Option<Interval>,
}

/// The calls of one round.
#[derive(Debug, Default)]
pub(super) struct Calls {
    /// By their start.
    sends: Vec<Call>,
    /// By their end.
    receives: Vec<Call>,
}

impl Calls {
    pub fn new(report: &Report, bridge: &Bridge) -> Self {
        let mut samples = report.samples().to_vec();
        // Now each call comes right after all that it contains.
        let depth = |sample: &xudp_timing::Sample| report.stages()[sample.stage()].path().len();
        samples.sort_by_key(|sample| {
            (
                sample.thread(),
                sample.end(),
                std::cmp::Reverse(depth(sample)),
            )
        });
        let mut calls = Self::default();
        let mut call = Call::default();
        for sample in samples {
            let path = report.stages()[sample.stage()].path();
            let (start, end) = (bridge.nanos(sample.start()), bridge.nanos(sample.end()));
            match path {
                ["send"] => calls.sends.push(Call {
                    start,
                    end,
                    ..std::mem::take(&mut call)
                }),
                ["receive"] => calls.receives.push(Call {
                    start,
                    end,
                    ..std::mem::take(&mut call)
                }),
                [arrival] => {
                    call.arrival = Some(Interval {
                        path: vec!["receive", arrival],
                        start,
                        end,
                    })
                }
                _ => call.stages.push(Interval {
                    path: path.to_vec(),
                    start,
                    end,
                }),
            }
        }
        calls.sends.sort_by_key(|call| call.start);
        calls.receives.sort_by_key(|call| call.end);
        calls
    }

    pub fn timeline(&self, trip: &Trip) -> Timeline {
        // The other end's next call may begin within the same time, but never first.
        let send = self
            .sends
            .get(self.sends.partition_point(|call| call.start < trip.start));
        let send = send.filter(|call| call.end <= trip.sent);
        let receive =
            self.receives[..self.receives.partition_point(|call| call.end <= trip.end)].last();
        let receive = receive.filter(|call| call.start >= trip.asked);
        let arrival = receive.and_then(|call| call.arrival.as_ref());

        let mut timeline = Timeline::default();
        let mut add = |path: &[_], start, end| timeline.add(trip, path, Some(start), Some(end));
        if let Some(send) = send {
            // On a veth the sender's CPU also delivers, so the call lasts beyond the arrival.
            let left = arrival.map_or(send.end, |arrival| arrival.start.min(send.end));
            add(&["send"], trip.start, left);
            send.stages
                .iter()
                .for_each(|stage| add(&stage.path, stage.start, stage.end));
            if let Some(arrival) = arrival.filter(|arrival| arrival.start > left) {
                add(&[trip.between()], left, arrival.start);
            }
        }
        if let (Some(receive), Some(arrival)) = (receive, arrival) {
            add(&["receive"], arrival.start, trip.end);
            // What the call did before it found the datagram lies within the arrival.
            let later = receive
                .stages
                .iter()
                .filter(|stage| stage.start >= arrival.end);
            [arrival]
                .into_iter()
                .chain(later)
                .for_each(|stage| add(&stage.path, stage.start, stage.end));
        }
        timeline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn durations(stamp: u64) -> Vec<(&'static str, u64)> {
        let part = |side, name, start, end| Interval {
            path: vec![side, name],
            start,
            end,
        };
        let call = |start, end, stages| Call {
            start,
            end,
            stages,
            arrival: None,
        };
        let calls = Calls {
            sends: vec![
                call(0, 90, vec![]),
                call(
                    105,
                    400,
                    vec![
                        part("send", "copy", 105, 130),
                        part("send", "kick", 130, 400),
                    ],
                ),
            ],
            receives: vec![Call {
                arrival: Some(part("receive", "pick-up", stamp, 460)),
                ..call(
                    50,
                    490,
                    vec![
                        part("receive", "wait", 50, 460),
                        part("receive", "copy", 460, 490),
                    ],
                )
            }],
        };
        calls
            .timeline(&Trip {
                from: 0,
                to: 1,
                start: 100,
                sent: 410,
                asked: 40,
                end: 500,
            })
            .durations()
    }

    #[test]
    fn the_kick_counts_until_the_datagram_arrives() {
        let expected = [
            ("send", 200),
            ("copy", 25),
            ("kick", 170),
            ("receive", 200),
            ("pick-up", 160),
            ("copy", 30),
        ];
        assert_eq!(durations(300), expected);
    }

    #[test]
    fn time_after_the_kick_belongs_to_the_link() {
        assert_eq!(
            durations(450)[2..5],
            [("kick", 270), ("link", 50), ("receive", 50)]
        );
    }
}
