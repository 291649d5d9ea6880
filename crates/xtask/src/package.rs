//! `cargo xtask package`: gets xudp in each way that a user does, outside the checkout.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::cargo;
use crate::checks::step;
use crate::packages;
use crate::privileges::{Privileges, root_command};
use crate::process::{Checked, announce};

const UNPUBLISHED: [&str; 6] = [
    "xtask",
    "xudp-api",
    "xudp-echo",
    "xudp-harness",
    "xudp-models",
    "xudp-workspace",
];

/// Uses the last commit, as the git forms cannot see anything newer.
pub fn run() -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, &["git"]])?;
    forget_earlier_packages()?;
    let mut package = cargo::command(&["package", "--workspace", "--locked", "--allow-dirty"]);
    step(package.args(UNPUBLISHED.map(|name| format!("--exclude={name}"))))?;

    let folder = env::temp_dir().join(format!("xudp-package-{}", std::process::id()));
    fs::create_dir(&folder)?;
    let outcome = add_and_install(&folder);
    fs::remove_dir_all(&folder)?;
    outcome
}

/// Cargo verifies each package against the others through a local registry, whose crates it unpacks
/// and builds once for each version. So a second run would verify against the first one's code.
fn forget_earlier_packages() -> Result<()> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    // A registry's folder starts with its host's name, and a local one has none.
    let local = (home.into_iter())
        .flat_map(|home| entries(home.join("registry/src")))
        .filter(|registry| registry.file_name().to_string_lossy().starts_with('-'));
    let mut stale = BTreeSet::new();
    for unpacked in local.flat_map(|registry| entries(registry.path())) {
        let folder = unpacked.file_name().to_string_lossy().into_owned();
        let name = folder.strip_suffix(concat!("-", env!("CARGO_PKG_VERSION")));
        if let Some(name) = name.filter(|&name| name == "xudp" || name.starts_with("xudp-")) {
            fs::remove_dir_all(unpacked.path())?;
            stale.insert(format!("--package={name}"));
        }
    }
    if !stale.is_empty() {
        step(cargo::command(&["clean"]).args(stale))?;
    }
    Ok(())
}

/// Whether this folder under `build` is that of a run of libbpf-sys's build script.
fn has_run_libbpf_build(folder: fs::DirEntry) -> bool {
    let is_libbpf = folder
        .file_name()
        .to_string_lossy()
        .starts_with("libbpf-sys-");
    is_libbpf && folder.path().join("invoked.timestamp").exists()
}

fn add_and_install(folder: &Path) -> Result<()> {
    let url = format!("file://{}", cargo::root().display());
    let outside = |arguments: &[&str]| {
        let mut command = cargo::command(arguments);
        // The dependencies that `cargo package` has built serve again.
        command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", cargo::root().join("target"));
        command
    };
    step(&mut outside(&[
        "init", "--name", "newcomer", "--vcs", "none",
    ]))?;
    fs::copy(
        cargo::root().join("crates/xtask/newcomer.rs"),
        folder.join("src/main.rs"),
    )?;
    // Today's newest dependencies are not what is tested here.
    fs::copy(cargo::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

    step(&mut outside(&[
        "add",
        "xudp",
        "--git",
        &url,
        "--no-default-features",
    ]))?;
    step(outside(&["run"]).envs([("CC", "false"), ("CLANG", "false")]))?;
    step(&mut outside(&[
        "add",
        "xudp",
        "--git",
        &url,
        "--default-features",
    ]))?;
    // With one job and nothing built, libbpf's build has its best chance to fail first.
    let mut without_tools = outside(&["build", "--jobs", "1", "--target-dir", "cold"]);
    let said = without_tools
        .envs([("CLANG", "false"), ("PKG_CONFIG", "false")])
        .output()?
        .stderr;
    let said = String::from_utf8_lossy(&said);
    ensure!(
        said.contains("`apt install clang libclang-dev llvm pkg-config libelf-dev zlib1g-dev`")
            && !folder
                .join("cold/debug/build")
                .read_dir()?
                .flatten()
                .any(has_run_libbpf_build),
        "a build without its tools does not begin by naming their packages: {said}"
    );
    step(&mut outside(&["build"]))?;
    // Cargo names a checkout's artefacts as it does the working tree's, and takes either for the
    // other. A wrapper's path goes into those names, and this one is new for each run.
    let wrapper = folder.join("env");
    std::os::unix::fs::symlink("/usr/bin/env", &wrapper)?;
    let mut install = outside(&[
        "install", "--git", &url, "xudp-cli", "--locked", "--debug", "--root", ".",
    ]);
    install.env("RUSTC_WORKSPACE_WRAPPER", wrapper);
    step(install.env("CARGO_INCREMENTAL", "0"))?;

    ensure!(
        Privileges::obtain() != Privileges::Unavailable,
        "the installed programs need root to show the fast path"
    );
    let mut demo = root_command(&folder.join("bin/xudp").to_string_lossy())?;
    step(demo.args(["rr", "--demo", "--mode", "required", "--duration", "1"]))?;

    // Both ends of a veth pair in a namespace that ends with the shell.
    const ON_A_VETH: &str = r#"PATH=$PATH:/usr/sbin:/sbin; ip link add veth0 type veth peer name veth1; ip link set lo up
        ip address add 192.0.2.1/24 dev veth0; ip link set veth0 up; ip link set veth1 up; XUDP_MODE=required exec "$0" "$@" 2>&1"#;
    let mut added = root_command("unshare")?;
    let said = added
        .args(["--net", "sh", "-ec", ON_A_VETH])
        .arg(cargo::root().join("target/debug/newcomer"))
        .arg("192.0.2.1:9000")
        .read()?;
    ensure!(
        said.contains("AF_XDP"),
        "the program that added xudp says: {said}"
    );
    let said = root_command("unshare")?
        .args(["--net", "sh", "-ec", ON_A_VETH])
        .arg(folder.join("bin/xudp"))
        .args([
            "run",
            "-i",
            "veth0",
            "--",
            "bash",
            "-c",
            "exec 3<>/dev/udp/192.0.2.2/9",
        ])
        .read()?;
    ensure!(
        said.contains("] 192.0.2.1:"),
        "the installed `xudp run` has not seen its program's socket: {said}"
    );
    announce("the packages build, and xudp runs when added or installed from git");
    Ok(())
}
