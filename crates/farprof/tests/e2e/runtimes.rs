//! Python, generated code and Go, on the real runtimes.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use farprof_elf::{Elf, GoTable};
use farprof_testkit::{
    Folded, Host, Machine, SshTarget, go_prefix, output, python_builds, python_prefix, wait_until,
};
use farprof_wire::Record;

use crate::production::records;
use crate::running::Running;
use crate::{fixture, host};

const DEBIAN_PYTHON: &str = "/usr/bin/python3";
const UNKNOWN: &str = "[unknown Python]";

pub fn path_of(file: &str) -> String {
    format!("{}/tests/fixtures/runtimes/{file}", env!("CARGO_MANIFEST_DIR"))
}

pub fn install(target: &SshTarget, file: &str) -> String {
    target.write(file, std::fs::read(path_of(file)).unwrap())
}

pub fn conda_python(build: impl std::fmt::Display) -> String {
    python_prefix(build).join("bin/python3").display().to_string()
}

/// Gives the summary, and the samples by stack.
#[track_caller]
pub fn profile(host: &Host, target: &SshTarget, command: &[&str]) -> (String, Folded) {
    let summary = host.collect(target, &[&["--"], command].concat()).success().stderr;
    (summary, host.folded(&["--metric", "samples"]))
}

/// The weight of the stacks that have these frames in this order, whatever lies between them.
pub fn in_order(stacks: &Folded, frames: &[&str]) -> u64 {
    let has_all = |stack: &str| {
        let mut own = stack.split(';');
        frames.iter().all(|frame| own.any(|own| own.contains(frame)))
    };
    stacks.0.iter().filter(|(stack, _)| has_all(stack)).map(|(_, weight)| weight).sum()
}

pub fn lines_of(host: &Host) -> String {
    let arguments =
        ["report", "hotspots", "--group-by", "function,source-file,source-line", "--format", "csv"];
    host.run(&arguments).success().stdout
}

/// Starts `command`, which prints a line after each round of its work and then reads one, and records its second round.
pub fn attach_for_a_round(host: &Host, target: &SshTarget, analysis: &str, command: &str) {
    let mut shell = target.command("sh");
    shell.args(["-c", &format!("echo $$; exec {command}")]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut service = shell.spawn().unwrap();
    let mut lines = BufReader::new(service.stdout.take().unwrap()).lines().map(Result::unwrap);
    let pid = lines.next().unwrap();
    lines.next().unwrap();
    let collect = Running::start(host.collect_command(target, &[analysis, "--pid", &pid]));
    wait_until("the attach", || host.run(&["report", "summary"]).stdout.contains(" Hz"));
    service.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    lines.next().unwrap();
    collect.signal("INT");
    collect.finish().success();
    assert!(service.wait().unwrap().success());
}

#[test]
fn unknown_versions_are_named_and_not_read() {
    let (host, target) = (host(), SshTarget::start());
    let exports = [
        "char PyCode_Type[8]; const long Py_Version = 0x036300f0; void _PyEval_EvalFrameDefault(void) {}",
        "int v8dbg_SmiTag, _ZN2v88internal7Version6major_E = 99, _ZN2v88internal7Version6minor_E = 1;",
        "const int ruby_api_version[] = {9, 1, 0};",
        "void execute_ex(void) {} const char *zend_call_function(void) { return \"X-Powered-By: PHP/9.9.1\"; }",
    ];
    let exports = target.write("exports.c", exports.concat());
    let program = fixture("hotspots/split.c").flags(&format!("-rdynamic {exports}")).build_on(&target);
    let (summary, samples) = profile(&host, &target, &[&program]);
    for version in ["is Python 3.99", "is V8 99.1", "is Ruby 9.1", "is PHP 9.9.1"] {
        assert!(summary.contains(version) && samples.share("main;parse;spin") > 0.4, "{summary}");
    }
}

#[test]
fn a_runtime_of_another_architecture_is_named_and_not_read() {
    let (host, target) = (host(), SshTarget::start());
    let program =
        fixture("hotspots/split.c").compiler(crate::stacks::I686).name("python3.11").build_on(&target);
    let (summary, _) = profile(&host, &target, &[&program]);
    assert!(summary.contains("runs Python, whose frames farprof reads only on"), "{summary}");
}

#[test]
fn the_layouts_are_those_of_the_real_headers() {
    let (host, mut rows) = (host(), [String::new(), String::new()]);
    for build in python_builds() {
        let headers = format!("-w -I{}/include/python3.{build}", python_prefix(build).display());
        let program = fixture("runtimes/layout.c").flags(&headers).flags("-O0").build_in(host.directory());
        rows[0] += &output(&mut Command::new(&program));
        rows[1] += &output(Command::new(&program).arg("objects"));
    }
    let tables =
        [include_str!("../../../cpython/src/layouts.txt"), include_str!("../../../cpython/src/objects.txt")];
    assert_eq!(
        tables.map(|table| table
            .split_inclusive('\n')
            .filter(|line| !line.starts_with('#'))
            .collect::<String>()),
        rows
    );
}

#[test]
fn python_and_zlib_are_not_mixed_up_in_any_version() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "alternate.py");
    for python in python_builds().map(conda_python).chain([DEBIAN_PYTHON.to_owned()]) {
        let (_, samples) = profile(&host, &target, &[&python, "-S", &script, "0.5"]);
        let (pure, squeeze) =
            (samples.weight("<module>;main;compute;pure"), samples.weight("<module>;main;pack;squeeze"));
        let (all, context) = (
            in_order(&samples, &["main", "pure"]) + in_order(&samples, &["deflate"]),
            format!("{python}: {samples:?}"),
        );
        assert!(pure > 100 && squeeze > 100 && (pure + squeeze) * 10 >= all * 9, "{context}");
        let in_zlib = in_order(&samples, &["squeeze", "deflate"]) + in_order(&samples, &[UNKNOWN, "deflate"]);
        let mixed = [["pure", "deflate"], ["compute", "squeeze"], ["pack", "pure"]];
        let mixed: u64 = mixed.iter().map(|frames| in_order(&samples, frames)).sum();
        assert!(mixed * 100 <= all && in_zlib * 2 > squeeze, "{context}");
        assert!(samples.share(UNKNOWN) < 0.2 && samples.weight("_PyEval_EvalFrameDefault") < 10, "{context}");
        let lines = lines_of(&host);
        assert!(
            lines.lines().any(|row| row.starts_with("pure,") && row.contains("alternate.py,13,")),
            "{python}: {lines}"
        );
    }
}

#[test]
fn python_is_followed_through_extensions_brief_calls_threads_and_children() {
    let (host, target) = (host(), SshTarget::start());
    let (script, relay) =
        (install(&target, "family.py"), fixture("runtimes/relay.c").flags("-shared -fPIC").build_on(&target));
    let (_, samples) = profile(&host, &target, &[DEBIAN_PYTHON, &script, &relay]);
    for frames in [
        &["<module>", "main", "call_extension", "relay", "Größe.called_back", "burn", "sum_of_squares"][..],
        &["Thread.run", "in_thread", "burn", "sum_of_squares"],
        &["main", "BaseProcess.run", "in_child", "burn", "sum_of_squares"],
        &["main", "brief_calls"],
    ] {
        assert!(in_order(&samples, frames) > 80, "{frames:?} in {samples:?}");
    }
    let source = host.run(&["report", "source", "--function", "sum_of_squares"]).success().stdout;
    assert!(source.contains("total += n * n"), "{source}");
    assert!(samples.weight("left;negate") + samples.weight("right;sum_of_squares") <= 10, "{samples:?}");

    host.run(&[
        "collect",
        "threading",
        "--",
        DEBIAN_PYTHON,
        &path_of("family.py"),
        fixture("runtimes/relay.c").flags("-shared -fPIC").build_in(host.directory()).to_str().unwrap(),
    ])
    .success();
    let waits = host.folded(&["--metric", "wait-time"]);
    assert!(waits.weight("<module>;main;nap") > 200_000_000, "{waits:?}");
}

#[test]
fn brief_calls_have_their_own_callers() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "brief.py");
    for python in [10, 12, 14].map(conda_python).into_iter().chain([DEBIAN_PYTHON.to_owned()]) {
        let (_, samples) = profile(&host, &target, &[&python, "-S", &script]);
        let context = format!("{python}: {samples:?}");
        let [heavy, light] =
            ["shared;heavy;helper", "shared;light;helper"].map(|frames| samples.weight(frames));
        assert!(heavy > light && (heavy + light) * 10 > samples.weight("helper") * 7, "{context}");
        assert!(samples.weight("<module>;recursion;fib") * 10 > samples.weight("fib") * 7, "{context}");
        let in_generators = in_order(&samples, &["generators", "delegate", "negated"]);
        assert!(in_generators * 10 > samples.weight("negated") * 7, "{context}");
        assert!(in_order(&samples, &["coroutines", "task", "step"]) > 0, "{context}");
        let never = [
            "other;helper",
            "heavy;negate",
            "light;negate",
            "shared;helper",
            "shared;negate",
            "task;negated",
        ];
        assert!(never.map(|frames| samples.weight(frames)).iter().sum::<u64>() <= 6, "{context}");
    }
}

#[test]
fn deep_stacks_and_perf_stubs_keep_their_python_frames() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "descend.py");
    // Outer frames are shown once 32 reads have had them. At the default rate, a dev build on a loaded machine
    // falls behind such deep stacks, and makes only one read for each large batch of samples.
    host.collect(&target, &["--frequency", "200", "--", &conda_python(9), "-S", &script, "900"]).success();
    let samples = host.folded(&["--metric", "samples"]);
    assert!(samples.share("[cut stack];<module>;main") > 0.3, "{samples:?}");
    let (_, samples) = profile(&host, &target, &[&conda_python(12), "-S", "-X", "perf", &script, "1"]);
    assert!(samples.share("<module>;main;descend;descend;burn") > 0.6, "{samples:?}");
}

#[test]
fn every_run_of_a_process_pool_ends() {
    let (host, target) = (host(), SshTarget::start());
    let script = install(&target, "pool.py");
    for _ in 0..3 {
        assert_eq!(
            host.collect(&target, &["--", DEBIAN_PYTHON, &script]).success().stdout,
            "499999500000\n".repeat(2)
        );
    }
}

#[test]
fn allocations_have_their_python_callers() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "allocate.py");
    // A free-threaded build takes its objects from mimalloc.
    for python in
        ["8", "10", "12", "14", "15"].into_iter().map(conda_python).chain([DEBIAN_PYTHON.to_owned()])
    {
        host.collect(&target, &["memory-consumption", "--", &python, "-S", &script]).success();
        let bytes = host.folded(&["--metric", "alloc-bytes"]);
        let megabytes =
            [["main", "large"], ["main", "small"]].map(|frames| in_order(&bytes, &frames) / 1_000_000);
        assert_eq!(megabytes, [30, 10], "{python}: {bytes:?}");
    }
}

#[test]
fn reused_addresses_are_told_apart_even_in_a_container() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let program = fixture("runtimes/generator.c").flags("-w").build_on(&target);
    let contained = "mount -t tmpfs none /tmp && exec /proc/self/fd/3 map";
    let contained = format!("exec 3<{program} unshare --mount --pid --fork --mount-proc sh -c '{contained}'");
    for command in [["sh", "-c", &contained].as_slice(), &[&program, "dump"]] {
        let (_, samples) = profile(&host, &target, command);
        let [first, second] = ["first", "ond"]
            .map(|name| in_order(&samples, &["_start", "main", "run", name]) as f64 / samples.total() as f64);
        assert!((0.4..0.72).contains(&first) && (0.1..0.38).contains(&second), "{command:?}: {samples:?}");
    }
    assert!(lines_of(&host).contains("first,[jit],toy.src,41,"), "{}", lines_of(&host));

    let (_, samples) = profile(&host, &target, &[&program, "late"]);
    assert!(samples.share("run;[replaced JIT code]") > 0.8, "{samples:?}");
    let (summary, samples) = profile(&host, &target, &[&program, "stale"]);
    assert!(samples.share("run;[unnamed JIT code]") > 0.8 && summary.contains("perf-PID.map"), "{summary}");
}

#[test]
fn generated_code_is_named_after_over_half_a_million_other_places() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("runtimes/sprawl.c").build_on(&target);
    let summary = host.collect(&target, &["--frequency", "300", "--", &program]).success().stderr;
    let rows = host.run(&["report", "hotspots", "--limit", "1", "--format", "csv"]).success().stdout;
    assert!(rows.contains("last,") && !summary.contains("no names"), "{summary}{rows}");
}

#[test]
fn a_jitdumps_unwind_records_lead_out_of_code_with_no_frame_pointer() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("runtimes/generator.c").flags("-w").build_on(&target);
    let (_, samples) = profile(&host, &target, &[&program, "frameless"]);
    assert!(samples.share("main;run;first") > 0.5, "{samples:?}");
}

#[test]
fn a_map_that_is_written_as_farprof_stops_the_program_is_read() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("runtimes/replacer.c").build_on(&target);
    let collect = Running::start(host.collect_command(&target, &["--", &program, "until-stopped"]));
    wait_until("samples", || {
        host.run(&["export", "--format", "folded"]).stdout.contains("[unnamed JIT code]")
    });
    collect.signal("TERM");
    collect.finish();
    let samples = host.folded(&["--metric", "samples"]);
    assert!(samples.share("successor") > 0.8, "{samples:?}");
}

#[test]
fn a_method_that_the_jvm_threw_away_does_not_get_its_successors_name() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("runtimes/replacer.c").name("libjvm.so").build_on(&target);
    let collect = Running::start(host.collect_command(&target, &["--", &program]));
    let shows = |name| host.run(&["export", "--format", "folded"]).stdout.contains(name);
    wait_until("samples", || shows("[unnamed JIT code]"));
    target.write("sampled", "");
    wait_until("the change to be noticed", || shows("[replaced JIT code]"));
    target.write("replaced", "");
    let summary = collect.finish().success().stderr;
    let samples = host.folded(&["--metric", "samples"]);
    let [replaced, successor] = ["[replaced JIT code]", "successor"].map(|name| samples.weight(name));
    assert!(replaced > 2 * successor && successor > 50, "{samples:?}");
    assert!(summary.contains("-XX:-MethodFlushing"), "{summary}");
}

/// An old compiler and a new one, each with a kind of binary.
fn go_builds() -> [(PathBuf, &'static str); 2] {
    [("go".into(), "exe"), (go_prefix().join("bin/go"), "pie")]
}

fn build_go(host: &Host, go: &mut Command, mode: &str, file: &str) -> Vec<u8> {
    let built = host.directory().join(mode);
    go.args(["build", "-ldflags=-s -w", "-buildmode", mode, "-o"]).arg(&built).arg(path_of(file));
    output(go.env_remove("GOROOT"));
    std::fs::read(built).unwrap()
}

#[test]
fn stripped_go_has_names_lines_inlined_frames_and_whole_stacks() {
    let (host, target) = (host(), SshTarget::start());
    for (go, mode) in go_builds() {
        let program =
            target.write(mode, build_go(&host, Command::new(&go).env("CGO_ENABLED", "0"), mode, "split.go"));
        let (summary, samples) = profile(&host, &target, &[&program]);
        let parse =
            samples.share(&format!("{mode};runtime.goexit;runtime.main;main.main;main.parse;main.spin"));
        assert!(
            (0.6..0.85).contains(&parse) && samples.share("main.render;main.spin") > 0.15,
            "{go:?}: {samples:?}"
        );
        assert!(
            samples.share("main.spin;main.mix") > 0.2 && summary.contains("split.go:13"),
            "{go:?}: {summary}"
        );
    }
}

#[test]
fn gos_module_layouts_are_recognised_and_an_unknown_one_gives_no_frames() {
    let host = host();
    let built =
        build_go(&host, Command::new(go_prefix().join("bin/go")).env("CGO_ENABLED", "0"), "exe", "split.go");
    let elf = Elf::from_bytes(built.clone()).unwrap();
    let module = elf.range_from(elf.section(".go.module").unwrap().address).unwrap().start;
    // Go 1.27 has three more words before `rodata`, which is word 39 in Go 1.26.
    let frames_with_more_words = |words: usize| {
        let mut bytes = built.clone();
        bytes.copy_within(module + 39 * 8..module + 45 * 8, module + (39 + words) * 8);
        bytes[module + 39 * 8..][..words * 8].fill(0);
        let table = GoTable::find(&Arc::new(Elf::from_bytes(bytes).unwrap())).unwrap();
        let addresses = (0..100_000).step_by(64).map(|offset| elf.entry.0 - offset);
        let frames = addresses.filter_map(|address| table.function(address)?.frames(address));
        frames
            .map(|frames| frames.iter().map(|frame| frame.function.to_vec()).collect())
            .collect::<Vec<Vec<_>>>()
    };
    assert!(frames_with_more_words(0).iter().any(|frames| frames.len() > 1));
    assert!(frames_with_more_words(3) == frames_with_more_words(0));
    assert!(frames_with_more_words(1).is_empty() && frames_with_more_words(5).is_empty());
}

#[test]
fn goroutines_keep_their_stacks_in_the_runtime_and_in_c() {
    let (host, target) = (host(), SshTarget::start());
    for (go, mode) in go_builds() {
        let with_c = [("CGO_ENABLED", "1"), ("CC", "gcc")];
        let program = target.write(mode, build_go(&host, Command::new(&go).envs(with_c), mode, "switch.go"));
        let (_, samples) = profile(&host, &target, &[&program]);
        for frames in [
            &["runtime.goexit", "runtime.gcBgMarkWorker", "runtime.systemstack", "runtime.gcDrain"][..],
            &["runtime.goexit", "main.inspect", "runtime.Stack", "runtime.systemstack"],
            &["runtime.goexit", "main.plain", "runtime.cgocall", "runtime.asmcgocall"],
            &["runtime.goexit", "main.greedy", "runtime.cgocall", "runtime.asmcgocall"],
            &["runtime.goexit", "main.relay", "runtime.cgocallback", "main.calledBack"],
        ] {
            assert!(in_order(&samples, frames) > 20, "{go:?}: {frames:?} in {samples:?}");
        }
        assert!(samples.share("[cut stack]") < 0.1, "{go:?}: {samples:?}");
    }
}

#[test]
fn go_on_aarch64_lines_up_with_another_target_despite_its_clock() {
    let (host, machine) = (host(), Machine::boot_without_pmu());
    let for_arm = [("CGO_ENABLED", "0"), ("GOARCH", "arm64")];
    machine.write("/opt/split", build_go(&host, Command::new("go").envs(for_arm), "exe", "split.go"));
    machine.run("date -s '2001-02-03 04:05:06'");
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let before = now();
    let done = host.directory().join("done");
    let script = "[ $(uname -m) = aarch64 ] && exec /opt/split; until [ -e $0 ]; do sleep 0.2; done";
    let mut command = host.command(&["collect", "-t", &machine.root_target(), "-t", "exec:env"]);
    command.args(["--", "sh", "-c", script]).arg(&done);
    let collect = Running::start(command);
    let whole = "runtime.goexit;runtime.main;main.main;main.parse;main.spin";
    wait_until("Go's stacks", || host.run(&["export", "--format", "folded"]).stdout.contains(whole));
    std::fs::write(done, "").unwrap();
    collect.finish().success();
    let is_right =
        |record: &Record| matches!(record, Record::Started { unix_ns } if (before..now()).contains(unix_ns));
    assert_eq!(records(&host, "r000hs.farprof").iter().filter(|(.., record)| is_right(record)).count(), 2);
}
