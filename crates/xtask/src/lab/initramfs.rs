//! The archive from which the guest starts.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::parts::{self, KernelTree};

/// What `init.sh` needs to reach the host's files. From there, the kernel loads any other module
/// (veth, 8021q, bonding, nf_tables and so on) when it is first used.
const ROOT_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p", "overlay"];

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;

/// Packs busybox, the first modules, `init.sh`, and the shell fragments that it reads.
pub fn build(busybox: &Path, kernel: &KernelTree, fragments: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    append(&mut archive, "init", PROGRAM, include_bytes!("init.sh"));
    append(&mut archive, "busybox", PROGRAM, &fs::read(busybox)?);
    for (name, text) in fragments {
        append(&mut archive, name, PROGRAM, text);
    }
    append(&mut archive, "modules", FOLDER, &[]);
    for (order, file) in kernel.module_files(ROOT_MODULES)?.iter().enumerate() {
        append(
            &mut archive,
            &format!("modules/{order:03}.ko"),
            PROGRAM,
            &parts::read_module(file)?,
        );
    }
    append(&mut archive, "TRAILER!!!", 0, &[]);
    Ok(archive)
}

/// Adds an entry in cpio's "newc" format: a magic number, thirteen hexadecimal fields, the name and
/// the contents, both padded to four bytes.
fn append(archive: &mut Vec<u8>, name: &str, mode: u32, contents: &[u8]) {
    let (inode, links) = (archive.len(), 1);
    let fields = [
        inode,
        mode as usize,
        0,
        0,
        links,
        0,
        contents.len(),
        0,
        0,
        0,
        0,
        name.len() + 1,
        0,
    ];
    let header = format!(
        "070701{}{name}\0",
        fields.map(|field| format!("{field:08x}")).concat()
    );
    for piece in [header.as_bytes(), contents] {
        archive.extend_from_slice(piece);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
