//! Whether the collector keeps up with a large machine. A real program's samples are replayed into
//! the rings of many CPUs: see `feed/replay.rs` in the agent.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use farprof_profile::{Profile, Query};
use farprof_testkit::{Host, Program};
use farprof_wire::collector::{FromCollector, LoginUser, Plan, Subject, ToCollector};
use farprof_wire::{LossKind, file_header, link};
use rustix::process::{Pid, Signal, kill_process};

use super::{Bench, print_table};
use crate::{target_directory, workspace};
use farprof_wire::collector::Knobs;

pub const BUILD: &str = "cargo build --locked --profile agent -p farprof-agent --features replay";
const RESULT: &str = "replayed.farprof";

pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    std::fs::write(host.directory().join("generics.rs"), include_str!("../../workloads/generics.rs"))?;
    Program::new(workspace().join("crates/xtask/workloads/index.cc")).build_in(host.directory());
    // Each must outlast the four seconds that are recorded.
    let programs = [
        ("C++", "./index 100000"),
        ("rustc", "rustc -O -g -Ccodegen-units=1 --edition=2021 --emit=obj generics.rs"),
    ];
    let mut rows = Vec::new();
    for (name, line) in programs {
        for cpus in [256, 768] {
            let cpu_seconds = replay(&host, line, cpus)?;
            let profile = Profile::open(&[host.directory().join(RESULT)])?;
            let taken = profile.summary(&Query::from_pairs([("metric", "samples")])?)?;
            let lost = |kind| taken.sources[0].losses.get(&kind).copied().unwrap_or(0) as f64;
            let (kept, shed, missed) =
                (taken.totals[0] as f64, lost(LossKind::Shed), lost(LossKind::RingFull));
            let share = |count: f64| format!("{:.1}%", 100.0 * count / (kept + shed + missed));
            let [replayed, truth] = ["cpu-time", "recorded"].map(|metric| shares(&host, metric));
            let errors = truth.iter().map(|(function, share)| share - replayed.get(function).unwrap_or(&0.0));
            rows.push([
                format!("{name}, {cpus} CPUs"),
                share(kept),
                share(shed),
                share(missed),
                format!("{:.2} µs", cpu_seconds / kept * 1e6),
                format!("{:.2} points", errors.map(f64::abs).fold(0.0, f64::max) * 100.0),
            ]);
        }
    }
    print_table(
        ["", "Kept", "Shed evenly", "Lost to a full ring", "CPU a kept sample", "Largest error in a share"],
        &rows,
    );
    Ok(())
}

/// Each function's own share.
fn shares(host: &Host, metric: &str) -> BTreeMap<String, f64> {
    let (folded, mut shares) = (host.folded(&["--metric", metric]), BTreeMap::new());
    let total = folded.total() as f64;
    for (stack, weight) in &folded.0 {
        *shares.entry(stack.rsplit(';').next().unwrap_or_default().to_owned()).or_default() +=
            *weight as f64 / total;
    }
    shares
}

/// Stands in for the supervisor, and gives the collector's CPU time.
fn replay(host: &Host, line: &str, cpus: u32) -> Result<f64> {
    let mut program = crate::command(line).current_dir(host.directory()).spawn()?;
    // Until the program has replaced any launcher.
    std::thread::sleep(Duration::from_millis(200));
    let mut collector = Command::new(target_directory().join("agent/farprof-agent"));
    collector.arg("collect").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut collector = collector.spawn()?;
    let (control, output, said) = (collector.stdin.take(), collector.stdout.take(), collector.stderr.take());
    let (Some(control), Some(mut output), Some(said)) = (control, output, said) else { bail!("no pipes") };
    let plan =
        Box::new(Plan { knobs: Knobs { replayed_cpus: Some(cpus), ..Knobs::default() }, ..Plan::default() });
    let user = LoginUser { uid: 0, gid: 0 };
    link::send(&control, &ToCollector::Start { plan, subject: Subject::Pids(vec![program.id()]), user })?;
    // It has been recorded by then. It must live on, since its end would end the collector.
    std::thread::sleep(Duration::from_millis(4500));
    kill_process(Pid::from_child(&program), Signal::STOP)?;
    let stopper = std::thread::spawn(move || {
        let cpu_ns =
            BufReader::new(said).lines().map_while(Result::ok).find_map(|line| line.parse::<f64>().ok());
        drop(control);
        cpu_ns
    });
    let mut result = File::create(host.directory().join(RESULT))?;
    result.write_all(&file_header())?;
    loop {
        match link::receive(&mut output)? {
            FromCollector::Chunk(chunk) => result.write_all(&chunk.0)?,
            FromCollector::Failed(why) => bail!(why),
            FromCollector::Done => break,
            _ => {}
        }
    }
    program.kill()?;
    program.wait()?;
    collector.wait()?;
    let Ok(Some(cpu_ns)) = stopper.join() else { bail!("the replay ended early") };
    Ok(cpu_ns / 1e9)
}
