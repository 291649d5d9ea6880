//! Which request a reply belongs to.
//!
//! A request begins with the low bytes of its number, as many as fit, up to eight. One byte gives
//! only 256 tags, so a number is skipped while its tag is in use: by a request in flight, or by one
//! that was given up and whose reply may yet come. Two mistakes remain possible with so short a
//! tag, and only if the tag is in flight again at that moment: a duplicate, or a reply that comes
//! after 64 later losses, passes for the newer request's reply.

use std::collections::VecDeque;

use xudp_timing::Ticks;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unused,
    InFlight,
    GivenUp,
    /// Given up so long ago that its tag may be used again.
    Forgotten,
    Answered,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    number: u64,
    start: Ticks,
    deadline: Ticks,
    state: State,
}

/// What a reply turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// The first one for a request.
    First {
        number: u64,
        start: Ticks,
        late: bool,
        /// A later request was answered before.
        overtaken: bool,
    },
    Duplicate,
    /// For no request that is remembered.
    Stray,
}

pub(super) struct Ledger {
    /// Indexed by a number's low bits.
    entries: Box<[Entry]>,
    tag_mask: u64,
    next: u64,
    highest_answered: u64,
    /// Numbers in rising order, which is also the order of their deadlines.
    in_flight: VecDeque<u64>,
    given_up: VecDeque<u64>,
}

impl Ledger {
    /// For tags of `tag_len` bytes, of which `in_flight` may be at most half.
    pub fn new(tag_len: usize, in_flight: usize) -> Self {
        // Half are for requests in flight and a quarter for those given up, so one is always free.
        let entries = (2 * in_flight).next_power_of_two().max(256);
        Self {
            entries: vec![Entry::default(); entries].into(),
            tag_mask: u64::MAX >> (64 - 8 * tag_len),
            next: 0,
            highest_answered: 0,
            in_flight: VecDeque::with_capacity(in_flight),
            given_up: VecDeque::with_capacity(entries / 4 + 1),
        }
    }

    #[inline]
    fn entry(&mut self, number: u64) -> &mut Entry {
        let position = number as usize & (self.entries.len() - 1);
        &mut self.entries[position]
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The number that the next request gets.
    #[inline]
    pub fn next_number(&mut self) -> u64 {
        while matches!(
            self.entry(self.next).state,
            State::InFlight | State::GivenUp
        ) {
            self.next += 1;
        }
        self.next
    }

    /// Notes that the request with the [`next_number`](Self::next_number) has left.
    #[inline]
    pub fn sent(&mut self, start: Ticks, deadline: Ticks) {
        let number = self.next_number();
        *self.entry(number) = Entry {
            number,
            start,
            deadline,
            state: State::InFlight,
        };
        self.in_flight.push_back(number);
        self.next += 1;
    }

    /// Gives up the requests whose deadline has passed.
    #[inline]
    pub fn expire(&mut self, now: Ticks) {
        while let Some(&number) = self.in_flight.front()
            && self.entry(number).deadline < now
        {
            self.in_flight.pop_front();
            self.entry(number).state = State::GivenUp;
            self.given_up.push_back(number);
            if self.given_up.len() > self.entries.len() / 4
                && let Some(oldest) = self.given_up.pop_front()
            {
                self.entry(oldest).state = State::Forgotten;
            }
        }
    }

    #[inline]
    pub fn received(&mut self, tag: u64, now: Ticks) -> Reply {
        let entry = *self.entry(tag);
        if entry.number & self.tag_mask != tag {
            return Reply::Stray;
        }
        match entry.state {
            State::Unused => return Reply::Stray,
            State::Answered => return Reply::Duplicate,
            State::InFlight => remove(&mut self.in_flight, entry.number),
            State::GivenUp => remove(&mut self.given_up, entry.number),
            State::Forgotten => {}
        }
        self.entry(tag).state = State::Answered;
        self.highest_answered = self.highest_answered.max(entry.number);
        Reply::First {
            number: entry.number,
            start: entry.start,
            late: now > entry.deadline,
            overtaken: entry.number < self.highest_answered,
        }
    }
}

#[inline]
fn remove(rising: &mut VecDeque<u64>, number: u64) {
    if rising.front() == Some(&number) {
        rising.pop_front();
    } else if let Ok(position) = rising.binary_search(&number) {
        rising.remove(position);
    }
}
