//! Writing the files that users keep.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Finds out before a long run, and leaves an older file as it is.
pub fn check_writable(file: &Path) -> io::Result<()> {
    let existed = file.symlink_metadata().is_ok();
    OpenOptions::new().append(true).create(true).open(file)?;
    if existed {
        Ok(())
    } else {
        fs::remove_file(file)
    }
}

/// Replaces the file in one step, so that a failure leaves the old one whole.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        if is_device(path) {
            return fs::write(path, contents);
        }
        let target = resolve(path)?;
        let (draft, mut file) = create_draft(&target)?;
        let written = file
            .write_all(contents)
            .and_then(|()| fs::rename(&draft, &target));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Pipes and devices are written, never replaced.
pub fn is_device(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

/// The absolute path without links, also of a file that is yet to be made.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| {
        let path = std::path::absolute(path)?;
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(error)?;
        Ok(folder.canonicalize()?.join(name))
    })
}

/// A new, empty file beside `target`, and its name.
pub fn create_draft(target: &Path) -> io::Result<(PathBuf, File)> {
    let draft = target.with_file_name(format!(".xudp-{}.tmp", std::process::id()));
    File::create_new(&draft).map(|file| (draft, file))
}
