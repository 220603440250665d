//! What call counts cost a program. The tests compare the counts with callgrind's.

use anyhow::Result;
use farprof_testkit::Program;

use super::{Bench, print_table};
use crate::workspace;

const QUERY: &str = "with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < 1000000) \
                     select count(distinct hex(n * n % 100003)) from numbers";

pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let build = |source| {
        let source = workspace().join("crates/farprof/tests/fixtures").join(source);
        Program::new(source).build_in(host.directory()).to_string_lossy().into_owned()
    };
    let steps = build("calls/steps.c");
    let cases: [(&str, &[&str]); 5] = [
        ("An empty function", &[&steps, "call", "200000000"]),
        ("The same in four threads", &[&steps, "threads", "50000000"]),
        ("sqlite3", &["sqlite3", ":memory:", QUERY]),
        ("Python", &["/usr/bin/python3", "-c", "sum(len(str(n)) for n in range(10_000_000))"]),
        ("Starting Node.js", &["node", "-e", "0"]),
    ];
    let rows = cases.map(|(case, command)| {
        let seconds = |knob| {
            let start = std::time::Instant::now();
            host.run(&[&["collect", "-k", knob, "--"], command].concat()).success();
            start.elapsed().as_secs_f64()
        };
        let [plain, counted, calls] = bench.medians(|| {
            let (plain, counted) = (seconds("call-counts=false"), seconds("call-counts=true"));
            [plain, counted, host.folded(&["--metric", "calls"]).total() as f64]
        });
        [
            case.to_owned(),
            format!("{:.0} million", calls / 1e6),
            format!("{plain:.2} s"),
            format!("{counted:.2} s"),
        ]
    });
    print_table(["", "Calls", "hotspots", "With call counts"], &rows);
    Ok(())
}
