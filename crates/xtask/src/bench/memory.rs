//! What memory-consumption costs a program, beside heaptrack and jemalloc's profiler.
//!
//! Each time is the program's own, from a clock read just before and after it on the target.

use anyhow::Result;
use farprof_testkit::{Outcome, Program, SshTarget};

use super::{Bench, print_table};
use crate::workspace;

const PAIRS: u64 = 4_000_000;
const PYTHON: &str = "import json\n\
    text = json.dumps([{'id': n, 'name': f'row {n}', 'tags': [str(n)] * 5, 'score': n / 7} for n in range(5000)])\n\
    for _ in range(100): json.loads(text)";
const JEMALLOC: &str = "env LD_PRELOAD=libjemalloc.so.2";

pub fn overheads(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::start());
    let build =
        |file: &str| Program::new(workspace().join("crates/xtask/workloads").join(file)).build_on(&target);
    target.write("parse.py", PYTHON);
    target.write(
        "timed",
        "#!/bin/bash\nstart=$EPOCHREALTIME; \"$@\" >/dev/null 2>&1; echo $start $EPOCHREALTIME >times",
    );
    let jobs = [
        ("Python parsing JSON", "/usr/bin/python3 parse.py".to_owned()),
        ("C++, two threads", build("index.cc")),
        ("malloc and free alone", format!("{} {PAIRS}", build("pairs.c"))),
    ];
    let elapsed = || {
        let times: Vec<f64> =
            target.run("cat times").split_whitespace().map(|time| time.parse().unwrap()).collect();
        times[1] - times[0]
    };
    let mut rows = Vec::new();
    for (name, job) in jobs {
        let under = |tool: &str| {
            target.run(&format!("PYTHONMALLOC=malloc ./timed {tool} {job}; rm -f peer.*"));
            elapsed()
        };
        let farprof = |exact: bool| {
            let options = [
                "memory-consumption",
                "--env",
                "PYTHONMALLOC=malloc",
                "-k",
                &format!("exact={exact}"),
                "--",
                "./timed",
            ];
            Outcome::of(host.collect_command(&target, &options).args(job.split(' '))).success();
            elapsed()
        };
        // Each ratio is of neighbouring runs, since the machine's speed drifts.
        let [plain, sampled, jemalloc, exact, heaptrack] = bench.medians(|| {
            let (before, sampled, plain) = (under(""), farprof(false), under(""));
            let jemalloc = under(&format!("{JEMALLOC} MALLOC_CONF=prof:true")) / under(JEMALLOC);
            [
                plain,
                sampled / before.midpoint(plain),
                jemalloc,
                farprof(true) / plain,
                under("heaptrack -o peer") / plain,
            ]
        });
        let [sampled_text, jemalloc, exact_text, heaptrack_text] =
            [sampled, jemalloc, exact, heaptrack].map(|ratio| format!("{ratio:.2}x"));
        let share = format!("{:.0}%", 100.0 * (exact - 1.0) / (heaptrack - 1.0));
        rows.push([
            name.to_owned(),
            format!("{plain:.2} s"),
            sampled_text,
            jemalloc,
            exact_text,
            heaptrack_text,
            share,
        ]);
    }
    print_table(
        [
            "Program",
            "Plain",
            "farprof",
            "jemalloc's profiler",
            "farprof, exact",
            "heaptrack",
            "Exact mode's share of heaptrack's added time",
        ],
        &rows,
    );
    Ok(())
}
