//! `cargo xtask api`: holds the stable crates to the API of the last release, `bfed304`.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::checks::{rustdoc, step};
use crate::process::{Checked, remove_folder};
use crate::{cargo, packages};

const STABLE: [&str; 4] = ["xudp", "xudp_quinn", "xudp_timing", "xudp_umem"];

/// `verb` is `check`, or `save` to make today's API the release's.
pub fn run(verb: &str) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    let tool = cargo::build_program(&["xudp-api"])?;
    let doc = cargo::xtask()?.with_file_name("../doc");
    // Cargo runs rustdoc again only for the crates whose pages are missing.
    for name in STABLE {
        remove_folder(&doc.join(name))?;
    }
    step(rustdoc().env("RUSTDOC", cargo::root().join("crates/xtask/rustdoc-json")))?;
    for name in STABLE {
        let listing = cargo::root().join(format!("crates/xudp-api/release/{name}.txt"));
        let json = doc.join(name).with_extension("json");
        let outcome = Command::new(&tool).arg(verb).args([&listing, &json]).run();
        // No later run may take it for its own.
        let _ = fs::remove_file(json);
        outcome?;
    }
    Ok(())
}
