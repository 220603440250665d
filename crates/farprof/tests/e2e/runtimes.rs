//! Python, generated code and Go, on the real runtimes.

use std::process::Command;

use farprof_testkit::{Folded, Host, PYTHON_MINORS, SshTarget, go_prefix, output, python_prefix};

use crate::{fixture, host};

const DEBIAN_PYTHON: &str = "/usr/bin/python3";
const UNKNOWN: &str = "[unknown Python]";

fn path_of(file: &str) -> String {
    format!("{}/tests/fixtures/runtimes/{file}", env!("CARGO_MANIFEST_DIR"))
}

fn install(target: &SshTarget, file: &str) -> String {
    target.write(file, std::fs::read(path_of(file)).unwrap())
}

fn conda_python(minor: u32) -> String {
    python_prefix(minor).join("bin/python3").display().to_string()
}

/// Gives the summary, and the samples by stack.
#[track_caller]
fn profile(host: &Host, target: &SshTarget, command: &[&str]) -> (String, Folded) {
    let summary = host.collect(target, &[&["--"], command].concat()).success().stderr;
    (summary, host.folded(&["--metric", "samples"]))
}

/// The weight of the stacks that have these frames in this order, whatever lies between them.
fn in_order(stacks: &Folded, frames: &[&str]) -> u64 {
    let has_all = |stack: &str| {
        let mut own = stack.split(';');
        frames.iter().all(|frame| own.any(|own| own.contains(frame)))
    };
    stacks.0.iter().filter(|(stack, _)| has_all(stack)).map(|(_, weight)| weight).sum()
}

fn lines_of(host: &Host) -> String {
    let arguments =
        ["report", "hotspots", "--group-by", "function,source-file,source-line", "--format", "csv"];
    host.run(&arguments).success().stdout
}

#[test]
fn the_layouts_are_those_of_the_real_headers() {
    let (host, table) = (host(), include_str!("../../../lanes/src/python_layouts.txt"));
    let row = |minor| {
        let headers = format!("-w -I{}/include/python3.{minor}", python_prefix(minor).display());
        output(&mut Command::new(
            fixture("runtimes/layout.c").flags(&headers).flags("-O0").build_in(host.directory()),
        ))
    };
    let rows: Vec<_> = table.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    assert_eq!(rows, PYTHON_MINORS.map(row).collect::<Vec<_>>());
}

#[test]
fn python_and_zlib_are_not_mixed_up_in_any_version() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "alternate.py");
    for python in PYTHON_MINORS.map(conda_python).chain([DEBIAN_PYTHON.to_owned()]) {
        let (_, samples) = profile(&host, &target, &[&python, "-S", &script, "0.5"]);
        let (pure, squeeze) = (samples.weight("<module>;main;pure"), samples.weight("<module>;main;squeeze"));
        let (all, context) = (
            in_order(&samples, &["main", "pure"]) + in_order(&samples, &["deflate"]),
            format!("{python}: {samples:?}"),
        );
        assert!(pure > 100 && squeeze > 100 && (pure + squeeze) * 10 >= all * 9, "{context}");
        let in_zlib = in_order(&samples, &["squeeze", "deflate"]) + in_order(&samples, &[UNKNOWN, "deflate"]);
        assert!(in_order(&samples, &["pure", "deflate"]) * 100 <= all && in_zlib * 2 > squeeze, "{context}");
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
fn allocations_have_their_python_callers() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "allocate.py");
    for python in PYTHON_MINORS.step_by(2).map(conda_python).chain([DEBIAN_PYTHON.to_owned()]) {
        host.collect(&target, &["memory-consumption", "--", &python, "-S", &script]).success();
        let bytes = host.folded(&["--metric", "alloc-bytes"]);
        let megabytes =
            [["main", "large"], ["main", "small"]].map(|frames| in_order(&bytes, &frames) / 1_000_000);
        assert_eq!(megabytes, [30, 10], "{python}: {bytes:?}");
    }
}

#[test]
fn an_unknown_python_gets_native_stacks_and_the_reason() {
    let (host, target) = (host(), SshTarget::start());
    let exports = target.write(
        "exports.c",
        "char PyCode_Type[8]; const long Py_Version = 0x036300f0; void _PyEval_EvalFrameDefault(void) {}",
    );
    let program = fixture("hotspots/split.c").flags(&format!("-rdynamic {exports}")).build_on(&target);
    let (summary, samples) = profile(&host, &target, &[&program]);
    assert!(summary.contains("3.99") && samples.share("main;parse;spin") > 0.4, "{summary}");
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
fn node_is_named_down_to_main_and_its_flags_are_given() {
    let (host, target) = (host(), SshTarget::start());
    let script = install(&target, "split.js");
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        let (_, samples) =
            profile(&host, &target, &["node", flag, "--interpreted-frames-native-stack", &script]);
        let [parse, render] = ["parse", "render"].map(|name| in_order(&samples, &["_start", "work", name]));
        assert!(parse > 2 * render && render > 80, "{flag}: {samples:?}");
    }
    let (summary, _) = profile(&host, &target, &["node", &script]);
    assert!(summary.contains("--perf-basic-prof"), "{summary}");
}

#[test]
fn the_jvm_is_named_from_the_map_that_it_writes_at_exit() {
    let (host, target) = (host(), SshTarget::start());
    target.run(&format!("javac -J-XX:TieredStopAtLevel=1 {}", install(&target, "Split.java")));
    let flags = "-XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
    // Code that a later tier replaces is gone from the map by then.
    let command = format!("java {flags} -XX:TieredStopAtLevel=1 Split");
    let (_, samples) = profile(&host, &target, &command.split(' ').collect::<Vec<_>>());
    let [parse, render] = ["Split.parse", "Split.render"].map(|name| in_order(&samples, &["JavaMain", name]));
    assert!(parse > 2 * render && render > 80, "{samples:?}");
    let (summary, _) = profile(&host, &target, &["java", "Split"]);
    assert!(summary.contains("-XX:+DumpPerfMapAtExit"), "{summary}");
}

#[test]
fn stripped_go_has_names_lines_inlined_frames_and_whole_stacks() {
    let (host, target) = (host(), SshTarget::start());
    for (go, mode) in [("go".into(), "exe"), (go_prefix().join("bin/go"), "pie")] {
        let built = host.directory().join(mode);
        let mut build = Command::new(&go);
        build
            .args(["build", "-ldflags=-s -w", "-buildmode", mode, "-o"])
            .arg(&built)
            .arg(path_of("split.go"));
        output(build.env("CGO_ENABLED", "0").env_remove("GOROOT"));
        let program = target.write(mode, std::fs::read(built).unwrap());
        target.run(&format!("chmod +x {program}"));
        let (summary, samples) = profile(&host, &target, &[&program]);
        let parse =
            samples.share(&format!("{mode};runtime.goexit;runtime.main;main.main;main.parse;main.spin"));
        assert!(
            (0.6..0.85).contains(&parse) && samples.share("main.render;main.spin") > 0.15,
            "{go:?}: {samples:?}"
        );
        assert!(
            samples.share("main.spin;main.mix") > 0.4 && summary.contains("split.go:13"),
            "{go:?}: {summary}"
        );
    }
}
