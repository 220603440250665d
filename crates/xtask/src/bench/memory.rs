//! What memory-consumption costs a program, beside heaptrack and jemalloc's profiler.
//!
//! Each time is the program's own, from a clock read just before and after it on the target.

use anyhow::Result;
use farprof_testkit::{Outcome, Program, SshTarget};

use super::{Bench, print_table};
use crate::workspace;

/// Recording every call is measured on this much less work, or heaptrack would take minutes.
const EXACT_DIVISOR: u64 = 4;
const PYTHON: &str = "import json, sys\n\
    text = json.dumps([{'id': n, 'name': f'row {n}', 'tags': [str(n)] * 5, 'score': n / 7} for n in range(5000)])\n\
    for _ in range(int(sys.argv[1])): json.loads(text)";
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
    // Each size takes about two seconds.
    let jobs = [
        ("Python parsing JSON", "/usr/bin/python3 parse.py".to_owned(), 500),
        ("C++, two threads", build("index.cc"), 200),
        ("malloc and free alone", build("pairs.c"), 400_000_000),
    ];
    let elapsed = || {
        let times: Vec<f64> =
            target.run("cat times").split_whitespace().map(|time| time.parse().unwrap()).collect();
        times[1] - times[0]
    };
    let mut rows = Vec::new();
    for (name, job, size) in jobs {
        let under = |tool: &str, size: u64| {
            target.run(&format!("PYTHONMALLOC=malloc ./timed {tool} {job} {size}; rm -f peer.*"));
            elapsed()
        };
        let farprof = |exact: bool, size: u64| {
            let options = [
                "memory-consumption",
                "--env",
                "PYTHONMALLOC=malloc",
                "-k",
                &format!("exact={exact}"),
                "--",
                "./timed",
            ];
            Outcome::of(host.collect_command(&target, &options).args(job.split(' ')).arg(size.to_string()))
                .success();
            elapsed()
        };
        // Each ratio is of neighbouring runs, since the machine's speed drifts.
        let [plain, sampled, jemalloc, exact, heaptrack] = bench.medians(|| {
            let (before, sampled, plain) = (under("", size), farprof(false, size), under("", size));
            let jemalloc = under(&format!("{JEMALLOC} MALLOC_CONF=prof:true"), size) / under(JEMALLOC, size);
            let less = size / EXACT_DIVISOR;
            let (exact, plain_less, heaptrack) =
                (farprof(true, less), under("", less), under("heaptrack -o peer", less));
            [plain, sampled / before.midpoint(plain), jemalloc, exact / plain_less, heaptrack / plain_less]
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
