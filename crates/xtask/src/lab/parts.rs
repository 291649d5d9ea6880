//! QEMU, busybox, the kernels and some servers, unpacked once into the user's cache folder.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Kernel;
use super::apt::{Apt, Archive};
use crate::packages;
use crate::process::{Checked, announce, remove_folder, tool};

/// Changes with the way in which a part is unpacked.
const CACHE_FORMAT: &str = "v1";

/// Modules that the guest has no use for. Leaving them out saves most of `depmod`'s time.
const UNUSED_MODULES: &[&str] = &[
    "drivers/comedi",
    "drivers/gpu",
    "drivers/hid",
    "drivers/hwmon",
    "drivers/iio",
    "drivers/infiniband",
    "drivers/input",
    "drivers/media",
    "drivers/net/wireless",
    "drivers/platform",
    "drivers/scsi",
    "drivers/staging",
    "drivers/usb",
    "sound",
];

/// The folder that holds the parts, and the files of running guests.
pub fn cache() -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|folder| folder.is_absolute());
    let base = configured.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = base
        .context("there is no cache folder: set XDG_CACHE_HOME")?
        .join("xudp/lab")
        .join(CACHE_FORMAT);
    fs::create_dir_all(&folder)
        .with_context(|| format!("creating {} (XDG_CACHE_HOME moves it)", folder.display()))?;
    Ok(folder)
}

/// A tree with `usr/bin/qemu-system-x86_64`, and the libraries that the system lacks for it.
pub fn qemu() -> Result<PathBuf> {
    let (archive, release) = Archive::of_this_system()?;
    cached(&format!("qemu-{release}"), |scratch, tree| {
        // igb came with QEMU 8.0, and Debian 12 has 7.2.
        let suite = if release == "bookworm" {
            "bookworm-backports"
        } else {
            &release
        };
        let mut suites = vec![&release, suite];
        suites.dedup();
        let packages = [
            "qemu-system-x86",
            "qemu-system-common",
            "qemu-system-data",
            "seabios",
        ];
        let packages = packages.map(|name| format!("{name}/{suite}"));
        Apt::new(scratch, &archive, &suites)?.unpack_with_dependencies(&packages, tree)
    })
}

/// A statically linked busybox.
pub fn busybox() -> Result<PathBuf> {
    let tree = cached("busybox", |scratch, tree| {
        Apt::new(scratch, &Archive::debian()?, &["bookworm"])?
            .unpack(&["busybox-static".into()], tree)
    })?;
    Ok(tree.join("bin/busybox"))
}

/// A folder with the programs of [`packages::UNPACKED`]. The libraries that the system lacks for them
/// are in `../lib`.
pub fn servers() -> Result<PathBuf> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "only x86-64 packages are fetched"
    );
    let (archive, release) = Archive::of_this_system()?;
    let tree = cached(&format!("servers-{release}"), |scratch, tree| {
        let names: Vec<_> = packages::UNPACKED.iter().map(|&name| name.into()).collect();
        Apt::new(scratch, &archive.with_non_free(), &[&release])?
            .unpack_with_dependencies(&names, tree)?;
        for entry in fs::read_dir(tree.join("usr/sbin"))? {
            let entry = entry?;
            fs::rename(entry.path(), tree.join("usr/bin").join(entry.file_name()))?;
        }
        Ok(())
    })?;
    Ok(tree.join("usr/bin"))
}

/// A tree with this system's `packages`, and those of their dependencies that it lacks.
pub fn overlay(packages: &[&str]) -> Result<PathBuf> {
    let (archive, release) = Archive::of_this_system()?;
    cached(
        &format!("{}-{release}", packages.join("-")),
        |scratch, tree| {
            let names: Vec<_> = packages.iter().map(|&name| name.into()).collect();
            Apt::new(scratch, &archive, &[&release])?.unpack_with_dependencies(&names, tree)
        },
    )
}

/// An unpacked kernel.
pub struct KernelTree {
    tree: PathBuf,
    release: String,
}

impl KernelTree {
    pub fn get(kernel: Kernel) -> Result<Self> {
        let suite = match kernel {
            Kernel::New => "trixie-backports",
            Kernel::Old => "bookworm",
        };
        Self::at(&cached(&format!("linux-{suite}"), |scratch, tree| {
            unpack_kernel(suite, scratch, tree)
        })?)
    }

    fn at(tree: &Path) -> Result<Self> {
        let entry = fs::read_dir(tree.join("lib/modules"))?
            .next()
            .context("the kernel has no modules")?;
        Ok(Self {
            tree: tree.to_owned(),
            release: entry?.file_name().to_string_lossy().into_owned(),
        })
    }

    pub fn image(&self) -> PathBuf {
        let beside_modules = self.modules().join("vmlinuz");
        if beside_modules.is_file() {
            beside_modules
        } else {
            self.tree.join(format!("boot/vmlinuz-{}", self.release))
        }
    }

    /// What the guest sees as `/lib/modules/RELEASE`.
    pub fn modules(&self) -> PathBuf {
        self.tree.join("lib/modules").join(&self.release)
    }

    /// The files of the modules `names` and of all that they need, in the order to load them.
    pub fn module_files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = tool("modprobe")
            .args([
                "--config",
                "/dev/null",
                "--show-depends",
                "--all",
                "--set-version",
                &self.release,
                "--dirname",
            ])
            .arg(&self.tree)
            .args(names)
            .read()?;
        let mut files = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn unpack_kernel(suite: &str, scratch: &Path, tree: &Path) -> Result<()> {
    let apt = Apt::new(scratch, &Archive::debian()?, &[suite])?;
    let image = apt
        .dependencies("linux-image-amd64")?
        .into_iter()
        .find(|name| name.starts_with("linux-image-"));
    let image = image.with_context(|| format!("{suite}'s linux-image-amd64 names no kernel"))?;
    // Since 6.19, the kernel and its modules are packages of their own.
    let mut packages = apt.dependencies(&image)?;
    packages.retain(|name| {
        ["linux-base-", "linux-binary-", "linux-modules-"]
            .iter()
            .any(|part| name.starts_with(part))
    });
    packages.push(image);
    apt.unpack(&packages, tree)?;

    if !tree.join("lib").exists() {
        fs::rename(tree.join("usr/lib"), tree.join("lib"))?;
    }
    let kernel = KernelTree::at(tree)?;
    for unused in UNUSED_MODULES {
        remove_folder(&kernel.modules().join("kernel").join(unused))?;
    }
    tool("depmod")
        .arg("--basedir")
        .arg(tree)
        .arg(&kernel.release)
        .run()
}

/// The part `name`, which `unpack(scratch, tree)` makes if it is not there. A part is complete or
/// absent, also when several runs start together or one is cut short.
fn cached(name: &str, unpack: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let part = cache.join(name);
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !part.exists() {
        announce(format!("downloading {name} into {}", cache.display()));
        let scratch = cache.join(format!("{name}.partial"));
        let tree = scratch.join("tree");
        remove_folder(&scratch)?;
        fs::create_dir_all(&tree)?;
        unpack(&scratch, &tree).with_context(|| format!("fetching {name}"))?;
        fs::rename(&tree, &part)?;
        remove_folder(&scratch)?;
    }
    Ok(part)
}

/// A module's contents, as busybox can load them.
pub fn read_module(file: &Path) -> Result<Vec<u8>> {
    // With `--force`, xz copies a file that is not compressed.
    Command::new("xz")
        .args(["--decompress", "--force", "--stdout"])
        .arg(file)
        .read_bytes()
}
