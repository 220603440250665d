//! Emulated boards, with one core, 128 MB, a read-only root and 8 MB of /tmp. The ignored tests take minutes:
//! `docs/internals/testing.md` has their command.

use std::fs;

use farprof_testkit::{Board, Host, Machine, Outcome, Program, measured};

use crate::conservation::assert_cpu_time;
use crate::joining::assert_threads_are_diverted_wherever_they_are;
use crate::memory::{assert_known, metric, source};
use crate::threading::{assert_emulated_waits, report, rows};
use crate::{fixture, host};

const MOST_AGENT_BYTES: u64 = 16_000_000;

/// Changes how the fixtures are built.
type Build<'a> = &'a dyn Fn(Program) -> Program;

#[track_caller]
fn collect(host: &Host, target: &str, arguments: &[&str]) -> Outcome {
    let of_launch: &[_] = if arguments.contains(&"--") { &["--return-app-exitcode"] } else { &[] };
    let outcome = host.run(&[&["collect", "-t", target], of_launch, arguments].concat());
    println!("{arguments:?}\n{}{}", outcome.stdout, outcome.stderr);
    outcome.success()
}

/// One emulated core gives too few samples to check their shares.
#[track_caller]
fn assert_split(host: &Host) {
    let cpu = host.folded(&[]);
    let weights = ["main;parse;spin", "main;render;blend;spin", "main;spin"].map(|frames| cpu.weight(frames));
    assert!(!weights.contains(&0) && weights.iter().sum::<u64>() == cpu.weight("spin"), "{cpu:#?}");
    // On RISC-V, musl's loader jumps to the program, which jumps on to the caller of `main`.
    let is_whole =
        |stack: &str| ["split;_start;", "split;__dls3;"].iter().any(|root| stack.starts_with(root));
    assert!(cpu.0.iter().all(|(stack, _)| !stack.contains(";spin") || is_whole(stack)), "{cpu:#?}");
    assert!(cpu.total() > 590_000_000, "{cpu:#?}");
}

fn assert_hotspots(machine: &Machine, target: &str, build: Build) {
    let (host, app) = (host(), machine.install(&build(fixture("hotspots/split.c"))));
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/hotspots");
    collect(&host, target, &["--source-dir", sources, "--", &app]);
    assert_split(&host);
    assert!(host.run(&["report", "source", "--function", "spin"]).success().stdout.contains("BURN(ms)"));
    let assembly = host.run(&["report", "assembly", "--function", "spin"]).success().stdout;
    assert!(assembly.contains("bne"), "{assembly}");
}

fn assert_launches(machine: &Machine, build: Build) {
    let (host, root) = (host(), machine.root_target());
    assert_hotspots(machine, &root, build);
    assert_emulated_waits(&root, &machine.install(&build(fixture("threading/waits.c"))));
    collect(&host, &root, &["memory-consumption", "--", &machine.install(&build(source("known.c")))]);
    assert_known(&host);
}

fn assert_attaches(machine: &Machine, build: Build) {
    let (host, root) = (host(), machine.root_target());
    let [service, waits] =
        ["hotspots/service.c", "threading/waits.c"].map(|file| machine.install(&build(fixture(file))));
    let pid = machine
        .run(&format!("while echo burn; do :; done 2>/dev/null | {service} >/dev/null 2>&1 & echo $!"));
    collect(&host, &root, &["--pid", pid.trim(), "-d", "2"]);
    let samples = host.folded(&["--metric", "samples"]);
    assert!(samples.share("main;in_main") > 0.9, "{samples:?}");

    let pid =
        machine.run(&format!("kill {}; {waits} for-ever >/dev/null 2>&1 & echo $!; sleep 1", pid.trim()));
    collect(&host, &root, &["threading", "--pid", pid.trim(), "-d", "2"]);
    let longest = report(&host, "waits");
    assert_eq!(rows(&longest, "thread", "locker").next().unwrap()["wait-kind"], "lock", "{longest}");
    assert!(host.folded(&[]).weight("run_job;take_lock") > 1_500_000_000, "{longest}");
}

/// An ordinary user gets ptrace there.
fn assert_stops_do_no_harm(machine: &Machine, build: Build) {
    let user = machine.user_target();
    assert_hotspots(machine, &user, build);
    let run = |program: &str| {
        // The RISC-V board has 17 MB free.
        let app = machine.install(&build(fixture(program).flags("-DMEGABYTES=4")));
        host().run(&["collect", "-t", &user, "--frequency", "1000", "--", &app, "500"])
    };
    let outcome = run("hotspots/whole_calls.c").success();
    assert_eq!(outcome.stdout, "cut 0, interrupted 0, corrupt 0\n", "{outcome:?}");
    assert!(outcome.stderr.contains("ptrace at"), "{outcome:?}");
    let outcome = run("hotspots/kill_tracer.c");
    assert_eq!(outcome.stdout, "killed 1, cut 0, corrupt 0\n", "{outcome:?}");
}

/// How far the machine's free memory falls during `work`, with the agent's upload.
fn memory_taken(machine: &Machine, watcher: &str, work: impl FnOnce()) -> u64 {
    let pid = machine.run(&format!("rm -rf /tmp/farprof-0; {watcher} >/tmp/fall 2>&1 & echo $!"));
    work();
    let fall = machine
        .run(&format!("kill {}; until [ -s /tmp/fall ]; do sleep 0.1; done; cat /tmp/fall", pid.trim()));
    println!("free memory fell by {fall}");
    fall.trim().parse().unwrap()
}

#[test]
fn an_armv7_board_is_profiled_within_16_mb() {
    let machine = Machine::boot_board(Board::Armv7);
    let (host, root) = (host(), machine.root_target());
    let watcher = machine.install(&fixture("boards/least_free.c"));
    let waits = machine.install(&fixture("threading/waits.c"));
    let taken = memory_taken(&machine, &watcher, || {
        assert_hotspots(&machine, &root, &|program| program);
        // On a loaded host, an emulated agent is too late for the stacks of these waits.
        collect(&host, &root, &["threading", "--", &waits]);
    });
    assert!(taken < MOST_AGENT_BYTES, "{taken}");
    collect(&host, &root, &["memory-consumption", "--", &machine.install(&source("known.c"))]);
    assert_known(&host);
    host.run(&["collect", "io", "-t", &root, "--", "true"]).failure(1, &["armv7 has no code for io"]);
    assert!(machine.run("! touch /root/file; ls /tmp/farprof-0").contains("agent-"));
}

fn assert_all_works(boot: impl Fn() -> Machine, build: Build) {
    let machine = boot();
    assert_launches(&machine, build);
    assert_attaches(&machine, build);
    // Two users' agents do not fit in /tmp together.
    machine.run("rm -r /tmp/farprof-0 /root/.cache || true");
    assert_stops_do_no_harm(&machine, build);
    assert_threads_are_diverted_wherever_they_are(&boot(), build);
}

#[test]
#[ignore = "it takes minutes"]
fn armv7_with_thumb_and_glibc() {
    assert_all_works(|| Machine::boot_board(Board::Armv7), &|program| program);
}

#[test]
#[ignore = "it takes minutes"]
fn armv7_with_arm_code_and_musl() {
    let board = Board::Armv7;
    assert_all_works(|| Machine::boot_board(board), &|program| board.with_musl(program).flags("-marm"));
}

#[test]
#[ignore = "it takes minutes"]
fn armv7_programs_on_a_64_bit_kernel() {
    let boot = || {
        let machine = Machine::boot_without_pmu();
        machine.add_32_bit_libraries();
        machine
    };
    assert_all_works(boot, &|program| program.cross(Board::Armv7.triple()));
}

#[test]
#[ignore = "it takes minutes"]
fn riscv64_with_glibc() {
    assert_all_works(|| Machine::boot_board(Board::Riscv64), &|program| program);
}

#[test]
#[ignore = "it takes minutes"]
fn riscv64_with_musl() {
    let board = Board::Riscv64;
    assert_all_works(|| Machine::boot_board(board), &|program| board.with_musl(program));
}

#[test]
#[ignore = "it takes minutes"]
fn the_shim_leaves_32_bit_programs_as_they_are() {
    let machine = Machine::boot_board(Board::Armv7);
    let (host, root) = (host(), machine.root_target());
    collect(&host, &root, &["memory-consumption", "--", &machine.install(&source("operators.cc"))]);
    let bytes = metric(&host, "alloc-bytes");
    assert_eq!(
        ["main;single", "arrays", "leak_wide"].map(|frames| bytes.weight(frames)),
        [400, 7000, 512],
        "{bytes:?}"
    );
    crate::memory::assert_hazards_are_met(&host, &root, &machine);
}

#[test]
#[ignore = "it takes minutes"]
fn names_that_do_not_fit_on_a_board_come_from_the_host() {
    let machine = Machine::boot_board(Board::Armv7);
    let (host, root) = (host(), machine.root_target());
    // Its constants make about 6 MB of debug data, as a board's main application has.
    let constants =
        String::from_iter((0..100_000).map(|n| format!("a_name_as_long_as_those_of_generated_code_{n},")));
    let header = host.directory().join("constants.h");
    fs::write(&header, format!("enum {{ {constants} }} volatile unused;")).unwrap();
    let program = fixture("hotspots/split.c").flags(&format!("-include {}", header.display()));
    let app = machine.install(&program);
    program.cross(Board::Armv7.triple()).build_in(host.directory());

    let watcher = machine.install(&fixture("boards/least_free.c"));
    let taken = memory_taken(&machine, &watcher, || {
        collect(&host, &root, &["--search-dir", ".", "--debug-log", "log", "--", &app]);
    });
    assert!(taken < MOST_AGENT_BYTES, "{taken}");
    let log = fs::read_to_string(host.directory().join("log")).unwrap();
    assert!(log.contains("/opt/split is left to the host"), "{log}");
    // Only debug data has the inlined function.
    assert_split(&host);
}

#[test]
#[ignore = "it takes minutes"]
fn a_real_time_program_that_starves_the_agent_is_accounted_for() {
    let machine = Machine::boot_board(Board::RealTime);
    let (host, root) = (host(), machine.root_target());
    assert!(machine.run("uname -v").contains("PREEMPT_RT"));
    let app = machine.install(&fixture("boards/real_time.c"));
    // By default the kernel keeps a twentieth of the time for others.
    for throttle in ["950000", "-1"] {
        machine.run(&format!("echo {throttle} >/proc/sys/kernel/sched_rt_runtime_us"));
        for analysis in ["hotspots", "threading"] {
            let outcome = collect(&host, &root, &[analysis, "--", &app, "4000"]);
            let cpu = metric(&host, "cpu-time");
            assert_cpu_time(analysis, cpu.total() as f64, measured(&outcome.stdout)["ran"]);
            assert!(outcome.stderr.contains("lost to a full buffer"), "{outcome:?}");
            assert!(
                cpu.weight("main;control_loop;step") > 0 && cpu.weight("main;overrun;step") > 0,
                "{cpu:?}"
            );
        }
        for knob in ["exact=false", "exact=true"] {
            let outcome = collect(&host, &root, &["memory-consumption", "-k", knob, "--", &app, "4000"]);
            let (counts, calls) = (metric(&host, "alloc-count"), measured(&outcome.stdout)["calls"] as u64);
            // The other call is for stdout's buffer.
            assert!((calls..=calls + 1).contains(&counts.total()), "{calls} in {counts:?}");
            assert_eq!(outcome.stderr.contains("fell behind"), knob == "exact=false", "{outcome:?}");
        }
    }
}
