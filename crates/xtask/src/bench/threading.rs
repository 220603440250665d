//! What recording waits adds to a program that switches fast, beside perf, and the cost of an ITT task.

use anyhow::Result;
use farprof_testkit::{Host, Program, SshTarget, itt, measured, output};

use super::{Bench, print_table};
use crate::workspace;

const ROUNDS: &str = "50000";
const TASKS: &str = "10000000";

/// The bytes of the only result, which it removes.
fn take_result(host: &Host) -> f64 {
    let path = host.directory().join("result");
    let bytes = path.metadata().unwrap().len();
    std::fs::remove_file(path).unwrap();
    bytes as f64
}

pub fn storm(bench: &Bench) -> Result<()> {
    let source = Program::new(workspace().join("crates/farprof/tests/fixtures/threading/storm.c"));
    let (host, root, user) =
        (bench.host(), bench.target(SshTarget::builder().root()), bench.target(SshTarget::builder()));
    let programs = [&root, &user].map(|target| source.build_on(target));
    // On one CPU, the time does not depend on where the scheduler puts the threads.
    let pinned = |program| ["taskset", "-c", "0", program, ROUNDS];
    let run_as_root = |before: &str| {
        measured(&output(root.command("env").args(before.split_whitespace()).args(pinned(&programs[0]))))
            .get("elapsed")
            .copied()
            .unwrap()
    };
    let collect = |target, program| {
        let outcome = host
            .collect(target, &[&["threading", "-r", "result", "--"][..], &pinned(program)].concat())
            .success();
        let (own, counts) = (measured(&outcome.stdout), host.folded(&["--metric", "wait-count"]));
        let times = host.folded(&["--filter", "thread=storm"]);
        let [easy, hard] =
            ["ask_easy", "ask_hard"].map(|name| times.weight(name) as f64 / times.total() as f64);
        [
            own["elapsed"],
            take_result(&host),
            counts.total() as f64 / own["switches"],
            easy,
            hard,
            1.0 - easy - hard,
        ]
    };
    let figures: [f64; 15] = bench.medians(|| {
        let alone = run_as_root("");
        let perf = run_as_root(
            "perf record -q -N --no-bpf-event -o /tmp/perf.data -e sched:sched_switch --call-graph dwarf",
        );
        let perf_bytes = root.run("wc -c </tmp/perf.data; rm /tmp/perf.data").trim().parse().unwrap();
        [&[alone, perf, perf_bytes][..], &collect(&root, &programs[0]), &collect(&user, &programs[1])]
            .concat()
            .try_into()
            .unwrap()
    });

    let (alone, switches) = (figures[0], 2.0 * ROUNDS.parse::<f64>()?);
    println!("Alone, it makes {:.0} switches a second.\n", switches / alone * 1e9);
    let row = |name: &str, figures: &[f64]| {
        let share =
            |place: usize| figures.get(place).map_or(String::new(), |share| format!("{:.1}%", 100.0 * share));
        [
            name.to_owned(),
            format!("{:.2} µs", (figures[0] - alone) / switches / 1e3),
            format!("{:.0} kB", figures[1] / 1e3),
            share(2),
            share(3),
            share(4),
            share(5),
        ]
    };
    let rows = [
        row("perf", &figures[1..3]),
        row("farprof, root", &figures[3..9]),
        row("farprof, ordinary user", &figures[9..]),
    ];
    print_table(
        [
            "",
            "Added to a switch",
            "Result",
            "Switches counted",
            "The asker's waits in ask_easy",
            "In ask_hard",
            "Not known",
        ],
        &rows,
    );
    Ok(())
}

pub fn itt_task(bench: &Bench) -> Result<()> {
    let (host, program) = (bench.host(), itt::rust_program());
    let [alone, recorded, counted, bytes] = bench.medians(|| {
        let alone = output(std::process::Command::new(&program).arg(TASKS));
        let recorded =
            host.run(&["collect", "-r", "result", "--", &program.to_string_lossy(), TASKS]).success().stdout;
        let counted = host.folded(&["--metric", "task-count"]).total() as f64;
        [alone.trim().parse().unwrap(), recorded.trim().parse().unwrap(), counted, take_result(&host)]
    });
    let row = [
        format!("{alone:.0} ns"),
        format!("{recorded:.0} ns"),
        format!("{counted} of {TASKS}"),
        format!("{:.0} kB", bytes / 1e3),
    ];
    print_table(["A task, with no collector", "Recorded", "Tasks counted", "Result"], &[row]);
    Ok(())
}
