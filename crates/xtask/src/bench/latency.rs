//! What timing spans adds to a program's CPU time, beside what `threading` does.

use anyhow::Result;
use farprof_testkit::{Program, SshTarget, measured};

use super::{Bench, print_table};
use crate::workspace;

/// About the microseconds in a span, and the number of spans.
const LOADS: [[u32; 2]; 4] = [[1000, 3000], [100, 30_000], [10, 300_000], [1, 3_000_000]];

pub fn run(bench: &Bench) -> Result<()> {
    let target = bench.target(SshTarget::builder());
    let program = Program::new(workspace().join("crates/xtask/workloads/spans.c")).build_on(&target);
    let row = |[length, count]: [u32; 2]| {
        let [alone, threading, latency, counted] = bench.medians(|| {
            let (host, command) = (bench.host(), format!("{program} {length} {count}"));
            let collect = |analysis: &str| {
                let words = format!("{analysis} -- {command}");
                measured(&host.collect(&target, &words.split(' ').collect::<Vec<_>>()).success().stdout)["cpu"]
            };
            let (threading, latency) = (collect("threading"), collect("latency --span function:handle"));
            let table = host.run(&["report", "latency", "--format", "csv"]).success().stdout;
            let counted = table.lines().nth(1).and_then(|row| row.split(',').nth(1)?.parse().ok());
            [measured(&target.run(&command))["cpu"], threading, latency, counted.unwrap_or(0.0)]
        });
        let (added, count) = (|cpu: f64| format!("{:.1}%", 100.0 * (cpu / alone - 1.0)), f64::from(count));
        [
            format!("{:.0}", count / alone * 1e9),
            added(threading),
            added(latency),
            format!("{:.1}%", 100.0 * counted / count),
        ]
    };
    print_table(
        ["Spans a second", "threading adds", "latency adds", "Its count, of the true one"],
        &LOADS.map(row),
    );
    Ok(())
}
