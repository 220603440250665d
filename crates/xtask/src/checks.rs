//! Everything that must pass before a change lands.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::setup::{WINDOWS, cargo_deny_prefix, rustc_has, windows_sysroot};
use crate::{as_root, command, run};

pub fn lint() -> Result<()> {
    run(&mut command("cargo fmt --all --check"))?;
    run(&mut command("cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings"))?;
    run(farprof_testkit::consumer("npm").args(["run", "--silent", "lint"]).current_dir("crates/web"))?;
    // Advisories are left out: they need the network, and change with no change of ours.
    let deny = "--locked --workspace check --hide-inclusion-graph bans licenses sources";
    run(Command::new(cargo_deny_prefix().join("bin/cargo-deny")).args(deny.split(' ')))?;
    crate::fuzz::lint()?;

    // The `farprof` crate depends on every host crate.
    let mut windows = command(&format!("cargo check --locked --package farprof --target {WINDOWS}"));
    if !rustc_has(WINDOWS) {
        windows.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", windows_sysroot().display()));
    }
    run(windows.env("FARPROF_AGENTS", "none"))
}

/// More failures than this are no accident.
const MAX_RETRIED: usize = 5;

/// Builds as the user, and runs as root. Tests sample real programs, so one that fails beside
/// the others gets one more run, alone.
pub fn test(filters: &[String]) -> Result<()> {
    let cargo = || {
        let mut cargo = command("cargo test --locked --workspace --no-fail-fast --config");
        cargo.arg(format!("target.'cfg(unix)'.runner = '{}'", as_root()));
        cargo.arg("--").env("FARPROF_AGENTS", "all");
        cargo
    };
    let mut tests = cargo().args(filters).stdout(Stdio::piped()).spawn().context("cannot run cargo")?;
    let (mut failed, mut unfinished) = (Vec::new(), 0);
    for line in BufReader::new(tests.stdout.take().context("cargo has no stdout")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        unfinished += i32::from(line.starts_with("running ")) - i32::from(line.starts_with("test result: "));
        failed.extend(
            line.strip_prefix("test ").and_then(|rest| rest.strip_suffix(" ... FAILED")).map(String::from),
        );
    }
    if tests.wait()?.success() {
        return Ok(());
    }
    ensure!(unfinished == 0 && (1..=MAX_RETRIED).contains(&failed.len()), "the tests failed");
    eprintln!("These failed, and now run alone: {}", failed.join(", "));
    run(cargo().args(["--exact", "--test-threads=1"]).args(failed))
}
