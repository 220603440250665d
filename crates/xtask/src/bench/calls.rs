//! What call counts cost a program, and how near they come.

use anyhow::Result;
use farprof_testkit::Program;

use super::{Bench, print_table};
use crate::workspace;

const ROUNDS: u32 = 1500;

/// The fixture prints the CPU time of its work, which calls `often` 8 times a round, some 8,000 times a second.
pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let source = workspace().join("crates/farprof/tests/fixtures/events/calls.c");
    let app = Program::new(source).flags("-pthread").build_in(host.directory());
    let command = [&*app.to_string_lossy(), &ROUNDS.to_string()].map(str::to_owned);
    let collect = |knob| {
        let arguments = ["collect", "-k", knob, "--", &command[0], &command[1]];
        host.run(&arguments).success().stdout.trim().parse::<f64>().expect("the fixture prints a number")
    };
    let rows = ["call-counts=true", "count-functions=often"].map(|knob| {
        let [slowdown, error] = bench.medians(|| {
            let (plain, counted) = (collect("call-counts=false"), collect(knob));
            let calls = host.folded(&["--metric", "calls"]).weight("often") as f64;
            [counted / plain - 1.0, (calls / f64::from(8 * ROUNDS) - 1.0).abs()]
        });
        [knob.to_owned(), format!("{:.1}%", 100.0 * slowdown), format!("{:.1}%", 100.0 * error)]
    });
    print_table(["Knob", "Slowdown over hotspots", "Error in calls"], &rows);
    Ok(())
}
