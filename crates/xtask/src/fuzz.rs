//! Runs the targets of the `fuzz` package, which is a workspace of its own.

use std::process::Command;

use anyhow::{Result, ensure};
use farprof_testkit::output;

use crate::{command, run};

/// An input that takes longer, or more memory, is a fault.
const CAPS: &str = "-timeout=10 -rss_limit_mb=2048";

#[derive(clap::Args)]
pub struct Options {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60)]
    seconds: u32,
}

/// A copy cannot go stale, as a lock file of the package's own would.
fn share_versions() -> Result<()> {
    Ok(std::fs::copy("Cargo.lock", "fuzz/Cargo.lock").map(drop)?)
}

/// Builds neither libFuzzer nor anything that the main workspace's clippy has built.
pub fn lint() -> Result<()> {
    share_versions()?;
    run(&mut command("cargo fmt --check --manifest-path fuzz/Cargo.toml"))?;
    run(&mut command(
        "cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- --deny warnings",
    ))
}

/// Sanitizers need a nightly compiler, and the parsers are safe Rust.
fn cargo_fuzz(action: &str) -> Command {
    command(&format!("nice cargo fuzz {action} --sanitizer none --codegen-units 16"))
}

pub fn fuzz(Options { mut targets, seconds }: Options) -> Result<()> {
    if !command("cargo fuzz --version").output()?.status.success() {
        run(&mut command("cargo install --locked cargo-fuzz"))?;
    }
    share_versions()?;
    if targets.is_empty() {
        targets = output(&mut command("cargo fuzz list")).lines().map(String::from).collect();
        run(&mut cargo_fuzz("build"))?;
    }
    let limits = format!(
        "{CAPS} -max_total_time={seconds} -entropic_scale_per_exec_time=1 -verbosity=0 -print_final_stats=1"
    );
    targets.retain(|target| run(cargo_fuzz("run").args([target, "--"]).args(limits.split(' '))).is_err());
    ensure!(
        targets.is_empty(),
        "these failed, and their inputs are in fuzz/artifacts: {}",
        targets.join(", ")
    );
    Ok(())
}
