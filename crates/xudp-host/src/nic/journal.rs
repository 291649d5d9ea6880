//! What a process has changed on a NIC, written down so that another can undo it after a crash.
//!
//! An entry is a file that its process keeps locked. The kernel lifts the lock when the process
//! ends, however it ends, and `/run` is emptied when the NIC's settings are: at boot.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process;

use super::Rule;

const FOLDER: &str = "/run/xudp/journal";
const HEADING: &str = "xudp-journal 1 ";

/// The entries about one interface.
#[derive(Clone, Debug)]
pub struct Journal {
    folder: PathBuf,
    prefix: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Record {
    /// Our rule, and the RSS table as it was before any queue was taken out of it.
    Steering(Box<Rule>, Vec<u32>),
    /// The user's rules, which the detach will erase.
    UsersRules(Vec<Rule>),
    /// The queues whose polling we made threaded, each followed by its earlier mode.
    Polling(Vec<u32>),
}

/// An entry of this process. Dropping it leaves it for a later clean-up.
#[derive(Debug)]
pub(super) struct Entry {
    path: PathBuf,
    locked: File,
    owner: u32,
}

/// The right to read and add entries, which one thread of the host has at a time.
pub(super) struct Turn<'a> {
    journal: &'a Journal,
    folder: File,
}

impl Journal {
    /// For the interface with that index, in the namespace with that [id](crate::namespace_id).
    pub fn of(namespace: u64, interface: u32) -> Self {
        Self {
            folder: FOLDER.into(),
            prefix: format!("{namespace}-{interface}-"),
        }
    }

    #[cfg(test)]
    pub(super) fn in_folder(folder: PathBuf) -> Self {
        Self {
            folder,
            prefix: "1-1-".into(),
        }
    }

    /// Whether it surely has no entry that we could read. This creates nothing.
    pub(super) fn is_empty(&self) -> bool {
        self.paths().is_empty()
    }

    fn paths(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = files.filter(|file| {
            let name = file.file_name();
            name.to_string_lossy().starts_with(&self.prefix)
        });
        ours.map(|file| file.path()).collect()
    }

    pub(super) fn turn(&self) -> io::Result<Turn<'_>> {
        let open = || {
            self.folder.parent().map_or(Ok(()), fs::create_dir_all)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.folder)?;
            let folder = File::open(&self.folder)?;
            folder.lock().map(|()| folder)
        };
        Ok(Turn {
            journal: self,
            folder: open().map_err(|error| self.unwritable(&error))?,
        })
    }

    fn unwritable(&self, error: &io::Error) -> io::Error {
        let text = format!(
            "cannot record the change in {}: {error}; make that folder, owned by this user",
            self.folder.display()
        );
        io::Error::new(error.kind(), text)
    }
}

impl Turn<'_> {
    /// All records. One whose process has ended comes with its entry.
    pub fn records(&self) -> Vec<(Record, Option<Entry>)> {
        let read = |path: PathBuf| {
            let (mut file, mut text) = (File::open(&path).ok()?, String::new());
            file.read_to_string(&mut text).ok()?;
            let is_orphan = file.try_lock().is_ok();
            let entry = is_orphan.then(|| Entry::new(path, file));
            Some((Record::parse(&text)?, entry))
        };
        self.journal.paths().into_iter().filter_map(read).collect()
    }

    pub fn add(&self, record: &Record) -> io::Result<Entry> {
        let Journal { folder, prefix } = self.journal;
        let taken = self.journal.paths();
        let mut paths = (0..).map(|number: u32| folder.join(format!("{prefix}{number}")));
        let path = paths.find(|path| !taken.contains(path)).unwrap_or_default();
        let write = || {
            let mut file = File::create_new(&path)?;
            file.lock()?;
            file.write_all(record.text().as_bytes()).map(|()| file)
        };
        let file = write().map_err(|error| self.journal.unwritable(&error))?;
        Ok(Entry::new(path, file))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // Closing is not enough while a forked child shares the descriptor.
        let _ = self.folder.unlock();
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // As for a turn. But a child's copy must not give up the parent's entry.
        if self.owner == process::id() {
            let _ = self.locked.unlock();
        }
    }
}

impl Entry {
    fn new(path: PathBuf, locked: File) -> Self {
        Self {
            path,
            locked,
            owner: process::id(),
        }
    }

    /// Says that the change is undone.
    pub fn settle(self) {
        // If it stays, a later clean-up finds nothing to do and removes it.
        let _ = fs::remove_file(&self.path);
    }
}

/// What is read as a record is written as text that reads back the same.
#[cfg(fuzzing)]
pub fn fuzz(text: &str) {
    if let Some(record) = Record::parse(text) {
        assert_eq!(Record::parse(&record.text()), Some(record));
    }
}

impl Record {
    fn text(&self) -> String {
        let (kind, words) = match self {
            Self::Steering(rule, table) => ("steering", [&rule.0[..], table].concat()),
            Self::UsersRules(rules) => ("rules", rules.iter().flat_map(|rule| rule.0).collect()),
            Self::Polling(words) => ("polling", words.clone()),
        };
        let words: String = words.iter().map(|word| format!(" {word}")).collect();
        format!("{HEADING}{kind}{words}\n")
    }

    /// `None` for another version's entry, or one that was cut short before the change was made.
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.strip_prefix(HEADING)?.strip_suffix('\n')?.split(' ');
        let kind = words.next()?;
        let words: Vec<u32> = words.map(str::parse).collect::<Result<_, _>>().ok()?;
        Some(match kind {
            "steering" => {
                let (rule, table) = words.split_first_chunk()?;
                Self::Steering(Box::new(Rule(*rule)), table.to_vec())
            }
            "rules" => Self::UsersRules(words.as_chunks().0.iter().copied().map(Rule).collect()),
            "polling" => Self::Polling(words),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_owner_gives_an_entry_up_though_a_child_shares_the_descriptor() {
        let folder = std::env::temp_dir().join(format!("xudp-journal-{}", process::id()));
        let journal = Journal::in_folder(folder.clone());
        let turn = journal.turn().unwrap();
        let is_orphan = || turn.records()[0].1.is_some();
        let entry = turn.add(&Record::Polling(vec![0, 1])).unwrap();
        let childs_copy = || Entry {
            path: entry.path.clone(),
            locked: entry.locked.try_clone().unwrap(),
            owner: entry.owner + 1,
        };
        drop(childs_copy());
        assert!(!is_orphan());
        let _held = childs_copy();
        drop(entry);
        assert!(is_orphan());
        fs::remove_dir_all(folder).unwrap();
    }
}
