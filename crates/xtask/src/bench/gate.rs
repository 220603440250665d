//! How often `diff --fail-above 5%` is right, wrong or undecided on a real program, and how often its noise holds.

use std::fs;

use anyhow::Result;
use farprof_testkit::SshTarget;
use serde_json::Value;

use super::{Bench, print_table};
use crate::workspace;

const TRIES: usize = 20;
const MOST_RUNS: usize = 5;
/// The rounds of work in each kind of run. The last stands for a run with a cold cache.
const KINDS: [(&str, u32); 4] = [("before", 100), ("same", 100), ("more", 110), ("slow", 130)];

pub fn run(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::start());
    let script = target.write("records.py", fs::read(workspace().join("crates/xtask/workloads/records.py"))?);
    let name = |kind: &str, attempt: usize, run: usize| format!("{kind}-{attempt}-{run}");
    for attempt in 0..TRIES {
        for run in 0..MOST_RUNS {
            for (kind, rounds) in KINDS.into_iter().filter(|(kind, _)| *kind != "slow" || run == 0) {
                let (result, rounds) = (name(kind, attempt, run), rounds.to_string());
                host.collect(&target, &["-r", &result, "--", "/usr/bin/python3", &script, &rounds]).success();
            }
        }
    }

    let mut rows = Vec::new();
    for (runs, first) in [(1, "before"), (3, "before"), (3, "slow"), (5, "before"), (5, "slow")] {
        for (after, change) in [("same", "none"), ("more", "10% more work")] {
            let (mut statuses, mut totals) = (Vec::new(), Vec::new());
            for attempt in 0..TRIES {
                let mut diff = host.command(&["diff", "--fail-above", "5%", "--format", "json", "--before"]);
                diff.args((0..runs).map(|run| name(if run == 0 { first } else { "before" }, attempt, run)));
                let output =
                    diff.arg("--after").args((0..runs).map(|run| name(after, attempt, run))).output()?;
                let answer: Value = serde_json::from_slice(&output.stdout)?;
                statuses.push(output.status.code());
                totals.push(
                    ["cpu-time", "noise"].map(|field| answer["total"][field].as_f64().expect("a number")),
                );
            }
            // Start-up does not grow with the work, so the true growth is taken from all tries together.
            let mean = totals.iter().map(|[growth, _]| growth).sum::<f64>() / TRIES as f64;
            let truth = if after == "same" { 0.0 } else { mean };
            let held = totals.iter().filter(|[growth, noise]| (growth - truth).abs() <= *noise).count();
            let count = |status| statuses.iter().filter(|code| **code == Some(status)).count().to_string();
            let runs = format!("{runs}{}", if first == "slow" { ", the first 30% slow" } else { "" });
            rows.push([runs, change.to_owned(), count(0), count(1), count(3), format!("{held} of {TRIES}")]);
        }
    }
    print_table(["Runs a side", "Change", "Passed", "Left open", "Regression", "Truth within ±"], &rows);
    Ok(())
}
