//! Every analysis, and every way to read its result, on programs that nothing was tuned to.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use farprof_profile::{Profile, Query};

use super::hotspots::{self, ALL_CPU, BYTES, LATENCY, PROGRAM_CPU, Stage};
use super::reports::measure;
use super::{Bench, print_table};
use crate::workspace;

/// Each has a file in `workloads/wide`.
const PROGRAMS: [(&str, &str); 5] = [
    ("C++ build", "sh build.sh"),
    ("PostgreSQL", "sh postgres.sh"),
    // The flags are for perf.
    (
        "JVM",
        "java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Words.java",
    ),
    ("Node.js", "node --perf-basic-prof pages.cjs"),
    ("Python", "/usr/bin/python3 modules.py"),
];
const OTHER_ANALYSES: [&str; 4] = ["threading", "memory-consumption", "hw-events", "performance-snapshot"];
/// `RESULT` stands for the result, and `HOTTEST` for its hottest function.
const READERS: [&str; 19] = [
    "report summary",
    "report hotspots",
    "report hotspots --group-by source-line",
    "report top-down",
    "report bottom-up",
    "report callers --function HOTTEST",
    "report source",
    "report assembly",
    "report modules",
    "report timeline",
    "diff RESULT RESULT",
    "export --format folded -o out",
    "export --format svg -o out",
    "export --format pprof -o out",
    "export --format firefox -o out",
    "export --format trace -o out",
    "export --format html -o out",
    "export --format parquet -o data-set",
    "finalize",
];

pub fn run(bench: &Bench) -> Result<()> {
    ensure!(Path::new("/usr/lib/postgresql").exists(), "this benchmark needs Debian's package postgresql");
    let stage = Stage::new(bench);
    for file in fs::read_dir(workspace().join("crates/xtask/workloads/wide"))?.flatten() {
        stage.target.write(&file.file_name().to_string_lossy(), fs::read(file.path())?);
    }
    let (mut beside_perf, mut analyses) = (Vec::new(), Vec::new());
    let mut readers = READERS.map(|reader| vec![reader.to_owned()]).to_vec();
    readers.extend([vec!["import perf.data".to_owned()], vec!["perf report --stdio --no-inline".to_owned()]]);
    for (name, job) in PROGRAMS {
        let (perf, farprof) = stage.both(bench, job);
        beside_perf
            .extend([(format!("perf, {name}"), perf, perf), (format!("farprof, {name}"), farprof, perf)]);
        for (row, seconds) in readers.iter_mut().zip(time_readers(bench, &stage)?) {
            row.push(seconds.map_or("-".to_owned(), |seconds| format!("{:.0} ms", seconds * 1e3)));
        }
        let [plain] = bench.medians(|| [stage.plain(job)]);
        let mut row = vec![name.to_owned()];
        for analysis in OTHER_ANALYSES {
            let run = bench.medians(|| stage.collect(analysis, job));
            let (slowdown, own) = (run[PROGRAM_CPU] / plain, run[ALL_CPU] / plain * 100.0);
            row.push(format!("{slowdown:.2}x, {own:.1}%, {:.0} kB, {:.2} s", run[BYTES] / 1e3, run[LATENCY]));
        }
        analyses.push(row);
    }
    hotspots::print(&beside_perf);
    println!("\nThe program's CPU time and ours against a plain run, link bytes, and end to answer:\n");
    let [a, b, c, d] = OTHER_ANALYSES;
    print_table(["", a, b, c, d], &arrays(analyses));
    println!();
    let [a, b, c, d, e] = PROGRAMS.map(|(name, _)| name);
    print_table(["", a, b, c, d, e], &arrays(readers));
    Ok(())
}

fn arrays<const N: usize>(rows: Vec<Vec<String>>) -> Vec<[String; N]> {
    rows.into_iter().map(|row| row.try_into().expect("a cell for each column")).collect()
}

/// The wall time of each of `READERS` on the newest result, then of both tools on perf's recording.
/// `None` is for what does not apply, such as the source of a program that has none.
fn time_readers(bench: &Bench, stage: &Stage) -> Result<Vec<Option<f64>>> {
    let directory = stage.host.directory();
    let results = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let result =
        results.filter(|path| path.extension().is_some_and(|end| end == "farprof")).max().unwrap_or_default();
    let profile = Profile::open(std::slice::from_ref(&result))?;
    let hottest = profile.summary(&Query::default())?.hot_functions[0].function;
    let result = result.to_string_lossy();
    let word = |word| match word {
        "RESULT" => &*result,
        "HOTTEST" => hottest,
        word => word,
    };
    let mut commands =
        Vec::from(READERS.map(|reader| stage.host.command(&Vec::from_iter(reader.split(' ').map(word)))));
    let recording = stage.target.path("perf.data");
    let mut import = stage.host.command(&["import"]);
    import.arg(&recording);
    let mut report = Command::new("perf");
    report.args(["report", "--force", "--stdio", "--no-inline", "-i"]).arg(&recording).current_dir(directory);
    commands.extend([import, report]);
    let time = |mut command: Command| {
        command.output().is_ok_and(|output| output.status.success()).then(|| measure(bench, &command)[0])
    };
    Ok(commands.into_iter().map(time).collect())
}
