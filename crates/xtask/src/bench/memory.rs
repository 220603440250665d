//! What memory-consumption costs a program, beside heaptrack and jemalloc's profiler, and
//! whether its stated errors hold.
//!
//! Each time is the program's own, from a clock read just before and after it on the target.

use anyhow::Result;
use farprof_testkit::{Host, Outcome, Program, SshTarget};

use super::{Bench, print_table};
use crate::workspace;

/// Recording every call is measured on this much less work, or heaptrack would take minutes.
const EXACT_DIVISOR: u64 = 4;
const PYTHON: &str = "import json, sys\n\
    text = json.dumps([{'id': n, 'name': f'row {n}', 'tags': [str(n)] * 5, 'score': n / 7} for n in range(5000)])\n\
    for _ in range(int(sys.argv[1])): json.loads(text)";
const JEMALLOC: &str = "env LD_PRELOAD=libjemalloc.so.2";

/// Each has a name, a command, and a last argument with which it takes about two seconds.
pub fn jobs(target: &SshTarget) -> [(&'static str, String, u64); 3] {
    let build =
        |file: &str| Program::new(workspace().join("crates/xtask/workloads").join(file)).build_on(target);
    target.write("parse.py", PYTHON);
    [
        ("Python parsing JSON", "/usr/bin/python3 parse.py".to_owned(), 500),
        ("C++, two threads", build("index.cc"), 200),
        ("malloc and free alone", build("pairs.c"), 400_000_000),
    ]
}

pub fn overheads(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::start());
    target.write(
        "timed",
        "#!/bin/bash\nstart=$EPOCHREALTIME; \"$@\" >/dev/null 2>&1; echo $start $EPOCHREALTIME >times",
    );
    let elapsed = || {
        let times: Vec<f64> =
            target.run("cat times").split_whitespace().map(|time| time.parse().unwrap()).collect();
        times[1] - times[0]
    };
    let mut rows = Vec::new();
    for (name, job, size) in jobs(&target) {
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

/// It builds a table, churns through text, drops most of the table, and sorts: four unlike phases.
const PHASED_PERL: &str = "my %rows = map { $_ => [('x' x ($_ % 90)) x 3] } 1 .. 40000;\n\
    for my $n (1 .. 30000) { my @words = split / /, \"a b $n \" x 4; }\n\
    delete $rows{$_} for 1 .. 30000; my @sorted = sort map { \"key $_\" } 1 .. 30000;";
/// The summary and a table's first screen show about this many.
const TOP_ROWS: usize = 20;

/// Each function's weight and stated error, heaviest first.
fn weights(host: &Host, metric: &str) -> Result<Vec<(String, u64, u64)>> {
    let json = host.run(&["report", "hotspots", "--metric", metric, "--format", "json"]).success().stdout;
    let report: serde_json::Value = serde_json::from_str(&json)?;
    let rows = report["rows"].as_array().into_iter().flatten().map(|row| {
        let number = |key: &str| row[metric][key].as_u64().unwrap_or(0);
        (format!("{} {}", row["function"], row["module"]), number("self"), number("error"))
    });
    Ok(rows.collect())
}

/// How often the stated error of a sampled figure holds the one that exact mode gives.
pub fn errors(bench: &Bench) -> Result<()> {
    const METRICS: [&str; 4] = ["alloc-bytes", "alloc-count", "peak-bytes", "leaked-bytes"];
    let (host, target) = (bench.host(), SshTarget::start());
    target.write("parse.py", PYTHON);
    target.write("phases.pl", PHASED_PERL);
    target.write(
        "small.pl",
        "my %rows = map { $_ => 'x' x 50 } 1 .. 1500; for (1 .. 500) { my @a = split //, 'abcdefgh' }",
    );
    target
        .write("unit.cc", "#include <map>\n#include <string>\nstd::map<std::string, int> table{{\"a\", 1}};");
    let jobs = [
        ("Python parsing JSON", "exec /usr/bin/python3 parse.py 5"),
        ("Perl, in four phases", "exec perl phases.pl"),
        ("g++", "exec g++ -O1 -frandom-seed=1 -S -o /dev/null unit.cc"),
        ("200 small Perl processes", "for n in $(seq 200); do perl small.pl; done"),
    ];
    let mut rows = Vec::new();
    for (name, job) in jobs {
        let collect = |exact: bool| {
            let job = format!("export PYTHONMALLOC=malloc PYTHONHASHSEED=1 PERL_HASH_SEED=1; {job}");
            // Tables that are keyed by address would make each run allocate differently.
            let command = ["setarch", "-R", "sh", "-c", &job];
            let options = ["memory-consumption", "-k", &format!("exact={exact}"), "--"];
            host.collect(&target, &[&options[..], &command].concat()).success();
            METRICS.iter().map(|metric| weights(&host, metric)).collect::<Result<Vec<_>>>()
        };
        let (truths, mut counts) = (collect(true)?, [(0, 0); METRICS.len()]);
        for _ in 0..bench.runs {
            for ((sampled, truth), (held, stated)) in collect(false)?.iter().zip(&truths).zip(&mut counts) {
                for (function, weight, error) in sampled.iter().take(TOP_ROWS).filter(|row| row.2 > 0) {
                    let truth = truth.iter().find(|row| row.0 == *function).map_or(0, |row| row.1);
                    *held += u32::from(weight.abs_diff(truth) <= *error);
                    *stated += 1;
                }
            }
        }
        let [bytes, calls, peak, leaked] = counts.map(|(held, stated)| format!("{held} of {stated}"));
        rows.push([name.to_owned(), bytes, calls, peak, leaked]);
    }
    print_table(["Program", METRICS[0], METRICS[1], METRICS[2], METRICS[3]], &rows);
    Ok(())
}
