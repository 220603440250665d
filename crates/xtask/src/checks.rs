//! Everything that must pass before a change lands.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use crate::setup::{RISCV64, WINDOWS, cargo_deny_prefix, rustc_has, windows_sysroot};
use crate::{as_root, command, run};

pub fn lint_rust() -> Result<()> {
    run(&mut command("cargo fmt --all --check"))?;
    run(&mut command("cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings"))?;
    crate::fuzz::lint()
}

pub fn lint_the_rest() -> Result<()> {
    run(farprof_testkit::consumer("npm").args(["run", "--silent", "lint"]).current_dir("crates/web"))?;
    // Advisories are left out: they need the network, and change with no change of ours.
    let deny = "--locked --workspace check --hide-inclusion-graph bans licenses sources";
    run(Command::new(cargo_deny_prefix().join("bin/cargo-deny")).args(deny.split(' ')))?;

    run(&mut command(&format!(
        "cargo check --locked -p farprof-agent -p farprof-preload --target {RISCV64}"
    )))?;

    // The `farprof` crate depends on every host crate.
    let mut windows = command(&format!("cargo check --locked --package farprof --target {WINDOWS}"));
    if !rustc_has(WINDOWS) {
        windows.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", windows_sysroot().display()));
    }
    run(windows.env("FARPROF_AGENTS", "none"))
}

/// The only tests that may be run again, since a correct profiler fails them now and then.
const STATISTICAL: &[&str] = &[
    // It holds the shares of a few hundred random samples to a tolerance.
    "hotspots::an_overloaded_collector_sheds_openly_and_keeps_the_shares",
    // It needs a sample in each of three short phases, on one emulated core that the agent shares.
    "boards::an_armv7_board_is_profiled_within_16_mb",
    // It needs a ptrace sample in each of several short phases, on a slow emulated machine.
    "emulated::aarch64_unwinds_as_root_and_under_paranoid_3_and_yama",
    // Python's outer frames need enough reads within a run of under a second.
    "runtimes::deep_stacks_and_perf_stubs_keep_their_python_frames",
    // It scales ten counts up from their turns on an emulated PMU, within a run of under a second.
    "sampling::shared_counters_two_kinds_of_core_and_energy_add_up",
    // Callers are lent only once enough whole stacks have agreed, within a run of a second.
    "stacks::a_main_loop_lends_its_callers_to_deep_samples_only_if_they_never_change",
    // These allow 0.5% of a few hundred samples to be wrong, which a correct profiler exceeds now and then.
    "node::code_that_is_moved_or_replaced_does_not_get_anothers_name",
    "python::stacks_have_only_calls_that_a_trace_has",
    // Switch records count a stall of the virtual machine as running time, and the program's own account may not.
    "threading::a_thread_that_execs_stops_running_under_its_old_id",
    // These divide short runs among waits and threads, which other programs on the same CPUs disturb.
    "holdups::a_locks_waits_are_charged_to_what_its_holder_did",
    "hpc::gnu_regions_have_their_callers_times_and_imbalance",
    "hpc::llvm_regions_have_their_callers_times_and_imbalance",
    "latency::five_kinds_of_stall_are_named_for_an_ordinary_user_and_for_root",
];

/// Builds as the user, and runs as root. If only statistical tests fail, they run once more.
pub fn test(filters: &[String]) -> Result<()> {
    // Only ignored tests run the agent for RISC-V.
    let agents =
        if filters.iter().any(|word| word.ends_with("-ignored")) { "all" } else { "x86_64,aarch64,armv7" };
    let cargo = |filters: &[&str]| {
        let mut cargo = command("cargo test --locked --workspace --no-fail-fast --config");
        cargo.arg(format!("target.'cfg(unix)'.runner = '{}'", as_root()));
        cargo.arg("--").args(filters).env("FARPROF_AGENTS", agents);
        cargo
    };
    let mut tests = cargo(&Vec::from_iter(filters.iter().map(String::as_str)))
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run cargo")?;
    let mut printed = Vec::new();
    for line in BufReader::new(tests.stdout.take().context("cargo has no stdout")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        printed.push(line);
    }
    if tests.wait()?.success() {
        return Ok(());
    }
    let failed = chance_failures(&printed).context("the tests failed")?;
    eprintln!("Only statistical tests failed, so they run once more: {}", failed.join(", "));
    under_load(|| run(&mut cargo(&failed)))
}

/// Keeps every other core busy, as the rest of the tests did. A fault that needs load must fail again.
fn under_load<T>(work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 1..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let outcome = work();
        is_done.store(true, Relaxed);
        outcome
    })
}

/// The tests that failed, if every test binary finished and all of them are statistical.
fn chance_failures(printed: &[String]) -> Option<Vec<&str>> {
    let count = |start: &str| printed.iter().filter(|line| line.starts_with(start)).count();
    let failed: Vec<_> =
        printed.iter().filter_map(|line| line.strip_prefix("test ")?.strip_suffix(" ... FAILED")).collect();
    let is_chance = !failed.is_empty() && failed.iter().all(|name| STATISTICAL.contains(name));
    (is_chance && count("running ") == count("test result: ")).then_some(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_test_is_run_again() {
        let is_run_again =
            |text: &str| chance_failures(&Vec::from_iter(text.lines().map(String::from))).is_some();
        let failure = |name: &str| format!("running 1 test\ntest {name} ... FAILED\ntest result: FAILED.\n");
        let listed = failure(STATISTICAL[0]);
        assert!(is_run_again(&listed));
        assert!(!is_run_again(&(failure("launch::other") + &listed)));
        assert!(!is_run_again(&(listed + "running 3 tests\n")), "a test binary crashed");
        assert!(!is_run_again(""), "the build failed");
    }
}
