//! Defines `cfg(linux)`: Linux's own socket calls are used; and `cfg(xdp)`: so is AF_XDP.

use std::process::{Command, Stdio};

fn main() {
    // Lets the tests run the other systems' code on Linux.
    const PORTABLE: &str = "XUDP_TEST_PORTABLE";
    println!("cargo::rerun-if-env-changed={PORTABLE}");
    println!("cargo::rustc-check-cfg=cfg(linux, xdp)");
    let is_set = |key: &str| std::env::var_os(key).is_some();
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") == "linux" && !is_set(PORTABLE) {
        println!("cargo::rustc-cfg=linux");
        if is_set("CARGO_FEATURE_XDP") && target("POINTER_WIDTH") == "64" {
            println!("cargo::rustc-cfg=xdp");
            name_missing_tools();
        }
    }
}

/// libbpf's and libxdp's builds fail on a missing tool without saying which package has it.
fn name_missing_tools() {
    // A cross build has its own tools and headers.
    if std::env::var_os("HOST") != std::env::var_os("TARGET")
        || std::env::var_os("XUDP_SKIP_TOOL_CHECK").is_some()
    {
        return;
    }
    let clang = std::env::var("CLANG").unwrap_or("clang".into());
    let checks: [(&str, &str, &[&str]); 6] = [
        ("clang libclang-dev llvm", &clang, &["--version"]),
        ("m4", "m4", &["--version"]),
        ("make", "make", &["--version"]),
        ("pkg-config", "pkg-config", &["--version"]),
        ("libelf-dev", "pkg-config", &["--exists", "libelf"]),
        ("zlib1g-dev", "pkg-config", &["--exists", "zlib"]),
    ];
    let works = |program, arguments| {
        let status = Command::new(program)
            .args(arguments)
            .stdout(Stdio::null())
            .status();
        status.is_ok_and(|status| status.success())
    };
    let missing: Vec<&str> = checks
        .iter()
        .filter(|check| !works(check.1, check.2))
        .map(|check| check.0)
        .collect();
    if !missing.is_empty() {
        println!(
            "cargo::error=AF_XDP needs build tools that are missing. On Debian or Ubuntu: `apt install {}`. \
             Without them, use `default-features = false`; if they are there, set XUDP_SKIP_TOOL_CHECK=1.",
            missing.join(" ")
        );
    }
}
