//! Counting by sequence number.

use std::collections::VecDeque;

use super::MAX_FLOWS;

/// How far behind a flow's newest datagram a duplicate is still recognised: 4 ms of 10 GbE's
/// smallest frames. An older one counts as received and reordered.
const WINDOW: u64 = 1 << 16;

/// With [`MAX_FLOWS`], this bounds a queue's memory at 32 MiB, whatever arrives.
const REMEMBERED_STEPS: usize = 16;

/// What a sink saw of one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    /// Different datagrams.
    pub received: u64,
    /// Those of them that came after a later one of their flow.
    pub reordered: u64,
    /// Further copies.
    pub duplicates: u64,
}

impl std::ops::Add for Seen {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            received: self.received + other.received,
            reordered: self.reordered + other.reordered,
            duplicates: self.duplicates + other.duplicates,
        }
    }
}

/// The recent sequence numbers of one flow.
struct Window {
    newest: u64,
    /// A ring of bits, which is cleared a word at a time as `newest` advances.
    words: [u64; Self::WORDS as usize],
}

impl Window {
    const WORDS: u64 = WINDOW / 64;

    #[inline]
    fn note(&mut self, sequence: u64, seen: &mut Seen) {
        let (word, newest_word) = (sequence / 64, self.newest / 64);
        for passed in newest_word..word.min(newest_word + Self::WORDS) {
            self.words[((passed + 1) % Self::WORDS) as usize] = 0;
        }
        if word + Self::WORDS > newest_word {
            let bits = &mut self.words[(word % Self::WORDS) as usize];
            let bit = 1 << (sequence % 64);
            if *bits & bit != 0 {
                seen.duplicates += 1;
                return;
            }
            *bits |= bit;
        }
        seen.received += 1;
        seen.reordered += u64::from(sequence < self.newest);
        self.newest = self.newest.max(sequence);
    }
}

struct StepTally {
    step: u32,
    seen: Seen,
    flows: [Option<Box<Window>>; MAX_FLOWS],
}

/// The latest steps, as one queue saw them.
#[derive(Default)]
pub(super) struct Tally {
    /// Newest first.
    steps: VecDeque<StepTally>,
    /// Every flood's datagrams so far.
    pub datagrams: u64,
    /// Datagrams that belong to no flood.
    pub foreign: u64,
}

impl Tally {
    #[inline]
    pub fn note(&mut self, step: u32, flow: u16, sequence: u64) {
        if usize::from(flow) >= MAX_FLOWS {
            self.foreign += 1;
            return;
        }
        self.datagrams += 1;
        let position = self.steps.iter().position(|tally| tally.step == step);
        let position = position.unwrap_or_else(|| self.begin(step));
        let tally = &mut self.steps[position];
        let window = tally.flows[usize::from(flow)].get_or_insert_with(|| {
            Box::new(Window {
                newest: 0,
                words: [0; _],
            })
        });
        window.note(sequence, &mut tally.seen);
    }

    #[cold]
    fn begin(&mut self, step: u32) -> usize {
        self.steps.truncate(REMEMBERED_STEPS - 1);
        self.steps.push_front(StepTally {
            step,
            seen: Seen::default(),
            flows: [const { None }; _],
        });
        0
    }

    pub fn seen(&self, step: u32) -> Seen {
        let tally = self.steps.iter().find(|tally| tally.step == step);
        tally.map(|tally| tally.seen).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(sequences: impl IntoIterator<Item = u64>) -> [u64; 3] {
        let mut tally = Tally::default();
        sequences
            .into_iter()
            .for_each(|sequence| tally.note(7, 0, sequence));
        let seen = tally.seen(7);
        [seen.received, seen.reordered, seen.duplicates]
    }

    #[test]
    fn gaps_reordering_and_duplicates_are_told_apart() {
        assert_eq!(counts([0, 1, 5, 6]), [4, 0, 0]);
        assert_eq!(counts([0, 2, 1, 3]), [4, 1, 0]);
        assert_eq!(counts([0, 0, 2, 1, 1, 2]), [3, 1, 3]);
    }

    #[test]
    fn the_window_wraps_and_jumps_without_false_duplicates() {
        assert_eq!(counts(0..3 * WINDOW), [3 * WINDOW, 0, 0]);
        assert_eq!(counts([5, 5 + WINDOW, 5 + 9 * WINDOW]), [3, 0, 0]);
        assert_eq!(counts([0, u64::MAX, u64::MAX, 63]), [3, 1, 1]);
        assert_eq!(counts([100, 100 + WINDOW - 64, 100]), [2, 0, 1]);
    }

    #[test]
    fn flows_and_steps_count_apart_in_bounded_memory() {
        let mut tally = Tally::default();
        for step in 0..100 {
            tally.note(step, 0, 9);
            tally.note(step, 1, 0);
        }
        tally.note(99, MAX_FLOWS as u16, 0);
        let two = Seen {
            received: 2,
            ..Seen::default()
        };
        assert_eq!((tally.seen(99), tally.foreign), (two, 1));
        assert_eq!(tally.steps.len(), REMEMBERED_STEPS);
    }
}
