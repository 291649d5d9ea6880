//! The datagrams of a flood. All numbers are big-endian.
//!
//! | Bytes | Data | Question, last question | Answer |
//! |---|---|---|---|
//! | 0-1 | `xD` | `xQ`, `xL` | `xA` |
//! | 2-5 | step | step | step |
//! | 6-7 | flow | frame size | the question's number |
//! | 8-15 | sequence number | datagrams sent | datagrams received |
//! | 16-23 | | nanoseconds of sending | reordered |
//! | 24-31 | | the question's number | duplicates |
//!
//! An answer is no longer than its question, so a sink amplifies nothing.

use super::Seen;

pub(super) const DATA_LEN: usize = 16;
pub(super) const CONTROL_LEN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packet {
    Data { step: u32, flow: u16, sequence: u64 },
    Question(Question),
    Answer { step: u32, number: u16, seen: Seen },
}

/// Asks what the sink saw of a step, and tells it what was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Question {
    pub step: u32,
    pub number: u16,
    /// The step is over, and the sink may report it.
    pub last: bool,
    pub frame_size: u16,
    pub sent: u64,
    pub nanos: u64,
}

impl Packet {
    /// A data packet is the first [`DATA_LEN`] bytes of this, and any padding.
    #[inline]
    pub fn encode(self) -> [u8; CONTROL_LEN] {
        let (kind, step, short, long) = match self {
            Self::Data {
                step,
                flow,
                sequence,
            } => (b'D', step, flow, [sequence, 0, 0]),
            Self::Question(question) => (
                if question.last { b'L' } else { b'Q' },
                question.step,
                question.frame_size,
                [question.sent, question.nanos, question.number.into()],
            ),
            Self::Answer { step, number, seen } => (
                b'A',
                step,
                number,
                [seen.received, seen.reordered, seen.duplicates],
            ),
        };
        let mut bytes = [0; CONTROL_LEN];
        bytes[..2].copy_from_slice(&[b'x', kind]);
        bytes[2..6].copy_from_slice(&step.to_be_bytes());
        bytes[6..8].copy_from_slice(&short.to_be_bytes());
        bytes[8..].copy_from_slice(long.map(u64::to_be_bytes).as_flattened());
        bytes
    }

    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let &[b'x', kind, a, b, c, d, e, f] = bytes.first_chunk()? else {
            return None;
        };
        let (step, short) = (u32::from_be_bytes([a, b, c, d]), u16::from_be_bytes([e, f]));
        let long = |at: usize| Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        Some(match kind {
            b'D' => Self::Data {
                step,
                flow: short,
                sequence: long(8)?,
            },
            b'Q' | b'L' => Self::Question(Question {
                step,
                number: long(24)? as u16,
                last: kind == b'L',
                frame_size: short,
                sent: long(8)?,
                nanos: long(16)?,
            }),
            b'A' => Self::Answer {
                step,
                number: short,
                seen: Seen {
                    received: long(8)?,
                    reordered: long(16)?,
                    duplicates: long(24)?,
                },
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_survive_the_wire_unless_cut_short() {
        let data = Packet::Data {
            step: 1,
            flow: 2,
            sequence: 3,
        };
        assert_eq!(
            data.encode()[..DATA_LEN],
            *b"xD\0\0\0\x01\0\x02\0\0\0\0\0\0\0\x03"
        );
        let question = Packet::Question(Question {
            step: 1,
            number: 2,
            last: true,
            frame_size: 3,
            sent: 4,
            nanos: 5,
        });
        let answer = Packet::Answer {
            step: 1,
            number: 2,
            seen: Seen {
                received: 3,
                reordered: 4,
                duplicates: 5,
            },
        };
        for (packet, len) in [
            (data, DATA_LEN),
            (question, CONTROL_LEN),
            (answer, CONTROL_LEN),
        ] {
            assert_eq!(Packet::decode(&packet.encode()[..len]), Some(packet));
            assert!((0..len).all(|cut| Packet::decode(&packet.encode()[..cut]).is_none()));
        }
    }
}
