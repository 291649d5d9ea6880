//! Defines `cfg(xdp)`: the `xdp` feature is on and the target can run AF_XDP.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(xdp)");
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    let wanted = std::env::var_os("CARGO_FEATURE_XDP").is_some();
    if wanted && target("OS") == "linux" && target("POINTER_WIDTH") == "64" {
        println!("cargo::rustc-cfg=xdp");
    }
}
