//! The summary of a program's sockets, from the file that the library's `report.rs` describes.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::console;

const RECORD_BYTES: usize = 1024;
const RECORDS: usize = 1024;
pub(super) const REPORT_BYTES: u64 = (RECORDS * RECORD_BYTES) as u64;
/// The sockets with a line of their own.
const MOST_LISTED: usize = 20;
/// The names of a socket's counts.
const KEYS: [&str; 5] = [
    "received_fast",
    "received_kernel",
    "sent_fast",
    "sent_kernel",
    "dropped",
];

struct Socket {
    counts: [u64; 5],
    program: String,
    address: String,
    path: String,
}

impl Socket {
    fn read(record: &[u8; RECORD_BYTES]) -> Self {
        // The program can write anything there.
        let text = |bytes: &[u8]| {
            let text =
                String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default());
            text.replace(char::is_control, "?")
        };
        let words = record.as_chunks().0;
        Self {
            counts: std::array::from_fn(|index| u64::from_ne_bytes(words[index])),
            program: text(&record[40..80]),
            address: text(&record[80..160]),
            path: text(&record[160..]),
        }
    }

    fn total(&self) -> u64 {
        self.counts.into_iter().fold(0, u64::saturating_add)
    }
}

/// Each socket's counts and path, the busiest first.
pub struct Summary {
    listed: Vec<Socket>,
    /// How many more there were, and the sums of their counts.
    others: (u64, [u64; 5]),
}

impl Summary {
    /// Reads the library's report.
    pub fn read(report: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(report)
            .and_then(|file| file.take(REPORT_BYTES).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", report.display()))?;
        Ok(Self::parse(&bytes))
    }

    fn parse(report: &[u8]) -> Self {
        let mut sockets: Vec<_> = report.as_chunks().0.iter().map(Socket::read).collect();
        let taken = sockets.first().map_or(0, |header| header.counts[0]);
        // The last record is shared by all that found no other.
        let sharers = taken.saturating_sub(RECORDS as u64 - 2);
        let mut others: Vec<_> = sockets.pop_if(|_| sharers > 0).into_iter().collect();
        let mut listed: Vec<_> = (sockets.into_iter().skip(1))
            .filter(|socket| !socket.address.is_empty() || socket.total() > 0)
            .collect();
        listed.sort_by_key(|socket| std::cmp::Reverse(socket.total()));
        others.extend(listed.drain(MOST_LISTED.min(listed.len())..));
        let sum = |index: usize| {
            let counts = others.iter().map(|socket| socket.counts[index]);
            counts.fold(0, u64::saturating_add)
        };
        let count = sharers
            .saturating_sub(1)
            .saturating_add(others.len() as u64);
        Self {
            listed,
            others: (count, std::array::from_fn(sum)),
        }
    }

    /// What `--summary` saves.
    pub fn to_json(&self) -> Value {
        let with_counts = |mut object: Value, counts: [u64; 5]| {
            for (key, count) in KEYS.into_iter().zip(counts) {
                object[key] = count.into();
            }
            object
        };
        let entry = |socket: &Socket| {
            let Socket {
                program,
                address,
                path,
                counts,
            } = socket;
            with_counts(
                json!({ "program": program, "address": address, "path": path }),
                *counts,
            )
        };
        let sockets: Vec<_> = self.listed.iter().map(entry).collect();
        let others = with_counts(json!({ "sockets": self.others.0 }), self.others.1);
        crate::json::document("run", json!({ "sockets": sockets, "others": others }))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (others, their_counts) = self.others;
        if self.listed.is_empty() && others == 0 {
            return f.write_str("xudp: the program used no UDP socket of its own");
        }
        let row = |label: String, counts: [u64; 5]| {
            [label]
                .into_iter()
                .chain(counts.map(console::count))
                .collect()
        };
        let heading = [
            "xudp: UDP sockets",
            "in fast",
            "in kernel",
            "out fast",
            "out kernel",
            "dropped",
        ];
        let mut rows = vec![heading.map(String::from).to_vec()];
        rows.extend(self.listed.iter().map(|socket| {
            row(
                format!("{} {}", socket.program, socket.address),
                socket.counts,
            )
        }));
        if others > 0 {
            let label = format!("{} more", console::count(others));
            rows.push(row(label, their_counts));
        }
        let table = console::table(1, &rows);
        let paths = [None]
            .into_iter()
            .chain(self.listed.iter().map(|socket| Some(&socket.path)))
            .chain([None]);
        let lines = table.lines().zip(paths).map(|(line, path)| match path {
            Some(path) => format!("{line}\n  {path}"),
            None => line.to_owned(),
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_that_the_program_has_overwritten_is_shown_without_its_escapes() {
        for byte in [0x1b, 0xff] {
            let text = Summary::parse(&vec![byte; REPORT_BYTES as usize]).to_string();
            assert!(!text.contains('\x1b'));
            assert_eq!(text.lines().count(), 2 + 2 * MOST_LISTED);
        }
        assert!(
            Summary::parse(&[0; 100])
                .to_string()
                .contains("no UDP socket")
        );
    }
}
