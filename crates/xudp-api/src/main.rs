//! `xudp-api check|save LISTING JSON`: compares a crate's API, from rustdoc's JSON, with the listing
//! of the last release, or writes that listing. `cargo xtask api` runs it.
//!
//! cargo-semver-checks knows more rules, but takes 20 minutes of CPU time to build. This one is
//! stricter: it allows no change of a signature at all.

use std::collections::BTreeSet;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [verb, listing, json] = &arguments[..] else {
        bail!("run `cargo xtask api`");
    };
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true);
    let api = (api.build())
        .with_context(|| format!("reading {json}; for its format, run `cargo +1.95 xtask api`"))?;
    let mut today = String::new();
    // No program can rely on these: unstable modules and traits, and traits that a type lacks.
    let unstable = [
        "xudp::internals",
        "xudp::interpose",
        "xudp::operator",
        "::Freeze ",
        "::UnsafeUnpin ",
        " !core::",
    ];
    for line in api.items().map(ToString::to_string) {
        if !unstable.iter().any(|name| line.contains(name)) {
            today += &(line + "\n");
        }
    }
    if verb == "save" {
        return fs::write(listing, today).with_context(|| format!("writing {listing}"));
    }
    let release = fs::read_to_string(listing).with_context(|| format!("reading {listing}"))?;
    let breaks = breaks(&release, &today);
    ensure!(
        breaks.is_empty(),
        "programs for the release may no longer compile:\n{}\n\
         Undo that, or edit {listing} and give the upgrade step in CHANGELOG.md",
        breaks.join("\n")
    );
    println!(
        "all {} items of {listing} are unchanged",
        release.lines().count()
    );
    Ok(())
}

/// The items that are gone or changed, and the new ones that a `match`, a literal or an `impl` lacks.
fn breaks(release: &str, today: &str) -> Vec<String> {
    let [release, today] = [release, today].map(|text| text.lines().collect::<BTreeSet<_>>());
    let closed: BTreeSet<&str> = release
        .iter()
        .filter(|line| !line.contains("#[non_exhaustive]"))
        .filter_map(|line| declaration(line))
        .filter(|(kind, _)| ["enum", "struct", "trait", ""].contains(kind))
        .map(|(_, path)| path)
        .collect();
    let is_trait = |path: &str| {
        let mut declared = release.iter().filter_map(|line| declaration(line));
        declared.any(|declared| declared == ("trait", path))
    };
    let extends_closed = |line: &&&str| {
        let member =
            declaration(line).and_then(|(kind, path)| Some((kind, path.rsplit_once("::")?.0)));
        member.is_some_and(|(kind, parent)| match kind {
            "" => closed.contains(parent),
            _ => is_trait(parent),
        })
    };
    let gone = release.difference(&today).map(|line| format!("- {line}"));
    let added = today.difference(&release).filter(extends_closed);
    gone.chain(added.map(|line| format!("+ {line}"))).collect()
}

/// An item's last keyword and its path. Variants and fields have no keyword.
fn declaration(line: &str) -> Option<(&str, &str)> {
    let (_, rest) = line.split_once("pub ")?;
    let start = rest.find("xudp")?;
    let (keywords, rest) = rest.split_at(start);
    let end = rest.find(['(', '<', ' ']).unwrap_or(rest.len());
    let kind = keywords.split_whitespace().last().unwrap_or_default();
    Some((kind, rest[..end].trim_end_matches(':')))
}

#[test]
fn only_additions_that_no_program_must_follow_are_allowed() {
    let release = "pub enum xudp::Closed\npub xudp::Closed::A\npub xudp::Closed::A::x: u8\n\
        #[non_exhaustive] pub enum xudp::Open\npub struct xudp::Pair<'a>\npub trait xudp::Sink\n\
        pub fn xudp::Pair<'a>::len(&self) -> usize\nimpl core::marker::Send for xudp::Open\n";
    let with = |line: &str| breaks(release, &format!("{release}{line}"));
    for harmless in [
        "pub xudp::Open::B",
        "pub fn xudp::Closed::name(&self) -> &str",
        "pub enum xudp::New\npub xudp::New::A",
    ] {
        assert_eq!(with(harmless), [""; 0]);
    }
    for harmful in [
        "pub xudp::Closed::B(u8)",
        "pub xudp::Closed::A::y: u8",
        "pub xudp::Pair::third: u8",
        "pub fn xudp::Sink::flush(&self)",
    ] {
        assert_eq!(with(harmful), [format!("+ {harmful}")]);
    }
    for (old, new) in [("-> usize", "-> u32"), ("impl core", "impl !core")] {
        assert_eq!(breaks(release, &release.replace(old, new)).len(), 1);
    }
}
