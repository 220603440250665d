//! What call counts cost a program, and how near they come.

use anyhow::Result;
use farprof_testkit::{Program, measured};

use super::{Bench, print_table};
use crate::workspace;

/// Each fixture prints how often it called its functions, and the CPU time that a round of them took.
const CASES: [(&str, &str, &str, &str); 4] = [
    ("8,000 calls a second", "calls.c", "often", "call-counts=true"),
    ("A tight loop, called directly", "loops.c", "direct", "call-counts=true"),
    ("A tight loop, called through a pointer", "loops.c", "pointed_to", "call-counts=true"),
    ("8,000 calls a second, by name", "calls.c", "often", "count-functions=often"),
];

pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let rows = CASES.map(|(case, source, function, knob)| {
        let source = workspace().join("crates/farprof/tests/fixtures/events").join(source);
        let app = Program::new(source).build_in(host.directory());
        let collect = |knob| {
            measured(
                &host.run(&["collect", "-k", knob, "--", &app.to_string_lossy(), "1500"]).success().stdout,
            )
        };
        let [slowdown, error] = bench.medians(|| {
            let (plain, counted) = (collect("call-counts=false"), collect(knob));
            let calls = host.folded(&["--metric", "calls"]).weight(function) as f64;
            [counted["round"] / plain["round"] - 1.0, (calls / counted[function] - 1.0).abs()]
        });
        [case.to_owned(), format!("{:.1}%", 100.0 * slowdown), format!("{:.1}%", 100.0 * error)]
    });
    print_table(["", "Slowdown over hotspots", "Error in calls"], &rows);
    Ok(())
}
