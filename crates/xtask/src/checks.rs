//! Everything that must pass before a change lands.

use anyhow::Result;

use crate::setup::{WINDOWS, rustc_has, windows_sysroot};
use crate::{as_root, command, run};

pub fn lint() -> Result<()> {
    run(&mut command("cargo fmt --all --check"))?;
    run(&mut command("cargo clippy --locked --workspace --all-targets -- --deny warnings"))?;
    run(&mut command("npm run --silent --prefix crates/web lint"))?;

    // The `farprof` crate depends on every host crate.
    let mut windows = command(&format!("cargo check --locked --package farprof --target {WINDOWS}"));
    if !rustc_has(WINDOWS) {
        windows.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", windows_sysroot().display()));
    }
    run(windows.env("FARPROF_AGENTS", "none"))
}

/// Builds as the user, and runs as root.
pub fn test(filters: &[String]) -> Result<()> {
    let mut cargo = command("cargo test --locked --workspace --no-fail-fast --config");
    cargo.arg(format!("target.'cfg(unix)'.runner = '{}'", as_root()));
    run(cargo.arg("--").args(filters).env("FARPROF_AGENTS", "all"))
}
