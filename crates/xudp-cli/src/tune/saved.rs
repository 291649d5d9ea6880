//! The file that says what to put back.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Setting;
use crate::files;

const FORMAT: &str = "xudp-tune";
const FORMAT_VERSION: u32 = 1;
/// Several times what a host of 8192 CPUs needs.
const MOST_BYTES: u64 = 32 << 20;

/// Which interface a file is about. Settings do not outlast a boot, and names may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    /// The interface's name, for messages.
    pub name: String,
    /// The kernel's `boot_id`.
    pub boot: String,
    /// The id of its network namespace.
    pub namespace: u64,
    /// Its index there.
    pub index: u32,
}

impl Identity {
    /// In `/run`, which is emptied when the settings are.
    pub fn default_file(&self) -> PathBuf {
        format!("/run/xudp/tune/{}-{}.json", self.namespace, self.index).into()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    format: String,
    format_version: u32,
    interface: Identity,
    before: Vec<Setting>,
}

/// The values from before the first `--apply`, in the order of their changes.
#[derive(Debug)]
pub struct Saved {
    path: PathBuf,
    interface: Identity,
    pub(super) before: Vec<Setting>,
    /// The folder, locked: two runs at once would save each other's values.
    _turn: File,
}

impl Saved {
    /// Reads the file, if there is one. It is never changed or removed unless it is this interface's.
    pub fn open(path: &Path, interface: Identity) -> Result<Self> {
        let folder = path
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty());
        let open = || {
            let turn = File::open(folder.unwrap_or(Path::new(".")))?;
            turn.try_lock()
                .map_err(|_| anyhow!("another `xudp tune` is at work in that folder; try again"))?;
            let before = match fs::metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                found => {
                    ensure!(found?.is_file(), "it is not a plain file");
                    let mut bytes = Vec::new();
                    File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
                    parse(&bytes, &interface)?
                }
            };
            anyhow::Ok(Self {
                path: path.to_owned(),
                interface: interface.clone(),
                before,
                _turn: turn,
            })
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Whether nothing is to be put back.
    pub fn is_empty(&self) -> bool {
        self.before.is_empty()
    }

    /// Adds a value, unless an earlier one of that setting is there.
    pub(super) fn remember(&mut self, setting: &Setting) -> Result<()> {
        if self
            .before
            .iter()
            .any(|known| known.subject() == setting.subject())
        {
            return Ok(());
        }
        self.before.push(setting.clone());
        self.store()
    }

    /// Replaces the file in one step, or removes it if nothing is left.
    pub(super) fn store(&self) -> Result<()> {
        if self.is_empty() {
            return match fs::remove_file(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => {
                    removed.with_context(|| format!("cannot remove {}", self.path.display()))
                }
            };
        }
        let contents = Contents {
            format: FORMAT.into(),
            format_version: FORMAT_VERSION,
            interface: self.interface.clone(),
            before: self.before.clone(),
        };
        files::write_file(
            &self.path,
            (serde_json::to_string_pretty(&contents)? + "\n").as_bytes(),
        )
    }
}

pub(super) fn parse(bytes: &[u8], interface: &Identity) -> Result<Vec<Setting>> {
    let damaged = |fault: &dyn std::fmt::Display| {
        anyhow!("it is damaged ({fault}); repair it, or remove it to accept the present settings")
    };
    let is_utf16 = matches!(
        bytes,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..]
    );
    ensure!(!is_utf16, "it is in UTF-16; save it as UTF-8");
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let value: Value = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
    ensure!(
        value["format"] == FORMAT,
        "it was not written by `xudp tune`; name another with --file"
    );
    ensure!(
        value["format_version"]
            .as_u64()
            .is_none_or(|version| version == u64::from(FORMAT_VERSION)),
        "it has format version {}, and this xudp reads {FORMAT_VERSION}; use the xudp that wrote it",
        value["format_version"]
    );
    let contents: Contents = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
    let theirs = &contents.interface;
    ensure!(
        theirs.boot == interface.boot,
        "it is from another host or an earlier boot, whose settings are gone; remove it"
    );
    ensure!(
        (theirs.namespace, theirs.index) == (interface.namespace, interface.index),
        "it belongs to another interface: {:?}, index {} in network namespace {}",
        theirs.name,
        theirs.index,
        theirs.namespace
    );
    let mut subjects: Vec<String> = contents.before.iter().map(Setting::subject).collect();
    subjects.sort();
    match subjects.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(twice) => Err(damaged(&format_args!("it has the {} twice", twice[0]))),
        None => Ok(contents.before),
    }
}
