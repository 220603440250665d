//! A program behaves under the heap shim as it does alone. Where the shim steps aside, the summary says why.

use farprof_testkit::{DEBIAN_PYTHON, Host, Outcome, SshTarget};

use crate::host;
use crate::memory::{collect, metric, source};
use crate::threading::report;

const WORK_BYTES: u64 = 100_000_000;

/// Runs a case of `confined.c` alone and then under farprof, and gives the summary.
#[track_caller]
fn run(host: &Host, target: &SshTarget, options: &[&str], command: &[&str]) -> String {
    assert_eq!(target.run(&command.join(" ")).trim(), "ok", "{command:?}");
    let summary = collect(host, target, options, command);
    assert!(summary.starts_with("ok "), "{command:?}: {summary}");
    summary
}

#[track_caller]
fn assert_stepped_aside(summary: &str, reason: &str) {
    assert!(summary.contains("stepped aside") && summary.contains(reason), "{summary}");
}

/// No reader may show them as an exact zero.
#[track_caller]
fn assert_leaks_are_unknown(host: &Host) {
    let shown = |command: &str| host.run(&Vec::from_iter(command.split(' '))).success().stdout;
    let words = |command| shown(command).split_whitespace().collect::<Vec<_>>().join(" ");
    for (command, expected) in [
        ("report summary -r aside", "≥0 leaked-bytes"),
        ("report hotspots -r aside --metric leaked-bytes", "leaked-bytes: ≥0"),
        ("-report summary -r aside", ">=0.0 B"),
        ("diff aside aside --metric leaked-bytes", "≥0"),
    ] {
        assert!(words(command).contains(expected), "{command}: {}", shown(command));
    }
    for kind in ["summary", "hotspots"] {
        let facts = report(host, &format!("{kind} -r aside --metric leaked-bytes"));
        assert_eq!(facts["metrics"][0]["lower-bound"], true, "{facts}");
    }
    let gate = host.run(&["diff", "aside", "aside", "--metric", "leaked-bytes", "--fail-above", "5%"]);
    assert!(gate.stderr.contains("only a lower bound"), "{}", gate.stderr);
}

#[test]
fn a_program_is_recorded_under_a_filter_that_allows_only_its_own_calls() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("confined.c").build_on(&target);
    let exact = ["-k", "exact=true"];
    for way in ["prctl", "syscall", "inline"] {
        for (case, threads) in [("filtered", 1), ("filtered_fork", 1), ("filtered_threads", 4)] {
            let summary = run(&host, &target, &exact, &[&app, case, way]);
            assert!(!summary.contains("stepped aside"), "{case} {way}: {summary}");
            assert_eq!(
                metric(&host, "alloc-bytes").weight("work;descend"),
                threads * WORK_BYTES,
                "{case} {way}"
            );
        }
        run(&host, &target, &[], &[&app, "filtered", way]);
        assert!(metric(&host, "alloc-bytes").weight("main;filtered;work") > WORK_BYTES * 9 / 10);
    }
    run(&host, &target, &exact, &[&app, "with_libseccomp"]);
    assert_eq!(metric(&host, "alloc-bytes").weight("work;descend"), 4 * WORK_BYTES);
    run(&host, &target, &[], &[&app, "strict", "inline"]);
}

#[test]
fn the_shim_steps_aside_for_a_filter_that_leaves_it_no_way() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("confined.c").build_on(&target);
    let summary = run(&host, &target, &["-r", "aside"], &[&app, "strict", "prctl"]);
    assert_stepped_aside(&summary, "seccomp filter");
    assert!(summary.contains("≥1 alloc-count"), "{summary}");
    assert_leaks_are_unknown(&host);
    for way in ["prctl", "inline"] {
        let summary = run(&host, &target, &[], &[&app, "filtered_exec", way, "/bin/echo", "ok"]);
        assert_stepped_aside(&summary, "seccomp filter");
    }
    let evident = source("confined.c").name("evident").flags("-DEVIDENT").build_on(&target);
    let summary = run(&host, &target, &[], &[&evident, "filtered_tightly", "inline"]);
    assert_stepped_aside(&summary, "inline system call");
    // A static program has no shim to take the variable away.
    let launcher = source("confined.c").name("launcher").flags("-static").build_on(&target);
    run(&host, &target, &[], &[&launcher, "filtered_exec", "prctl", "/bin/echo", "ok"]);

    // ctypes looks the function up in the C library itself.
    let script = "import ctypes; libc = ctypes.CDLL('libc.so.6'); libc.prctl(22, 1, 0, 0, 0)\n\
                  bytes(700)\n\
                  libc.write(1, b'ok ', 3); libc.syscall(60, 0)";
    assert_stepped_aside(
        &collect(&host, &target, &[], &[DEBIAN_PYTHON, "-S", "-c", script]),
        "seccomp filter",
    );
}

#[test]
fn locked_memory_is_the_programs_alone() {
    let (host, target) = (host(), SshTarget::start());
    run(&host, &target, &[], &[&source("confined.c").build_on(&target), "locked"]);
    assert_eq!(metric(&host, "leaked-bytes").weight("after_locking"), 1000);
}

#[test]
fn a_program_gets_all_of_its_own_limit() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("confined.c").build_on(&target);
    // The shim goes at once under the small limit, and under the large one when a call fails.
    for (resource, mebibytes) in [("AS", "16"), ("DATA", "8"), ("AS", "400"), ("DATA", "400")] {
        assert_stepped_aside(
            &run(&host, &target, &[], &[&app, "limited", resource, mebibytes]),
            "limit on address space",
        );
        assert_eq!(metric(&host, "leaked-bytes").total(), 0);
    }
    for options in [&[][..], &["-k", "exact=true"]] {
        assert_stepped_aside(
            &run(&host, &target, options, &[&app, "limited_threads"]),
            "limit on address space",
        );
    }
    assert_stepped_aside(&run(&host, &target, &[], &[&app, "limited_stacks"]), "limit on address space");
    let summary = run(&host, &target, &[], &["prlimit", "--data=9000000", &app, "limited", "DATA", "8"]);
    assert_stepped_aside(&summary, "ulimit -d");
    assert!(summary.contains(" alloc-count") && summary.matches('≥').count() >= 5, "{summary}");
}

#[test]
fn a_sanitizer_finds_what_it_finds_alone() {
    let (host, target) = (host(), SshTarget::start());
    let builds = [
        ("g++", "thread", "data race"),
        ("g++", "address", "alloc-dealloc-mismatch"),
        ("g++", "address -static-libasan", "alloc-dealloc-mismatch"),
        ("g++", "leak", "detected memory leaks"),
        ("clang++-14", "thread", "data race"),
        ("clang++-14", "address", "alloc-dealloc-mismatch"),
        ("clang++-14", "memory", "use-of-uninitialized-value"),
    ];
    for (compiler, sanitizer, finding) in builds {
        let app = source("sanitized.cc")
            .compiler(compiler)
            .flags(&format!("-w -fsanitize={sanitizer}"))
            .build_on(&target);
        // These runtimes predate the wider address randomization of recent kernels.
        let later = format!("setarch -R {app}; setarch -R {app} faulty");
        let Outcome { stdout, stderr, .. } =
            host.collect(&target, &["memory-consumption", "--", "sh", "-c", &later]).success();
        let (report, summary) = (stderr.as_str(), stderr.split_whitespace().collect::<Vec<_>>().join(" "));
        assert!(
            stdout.starts_with("ok\n") && report.contains(finding),
            "{compiler} {sanitizer}: {stdout}{report}"
        );
        assert!(!report.contains("libfarprof"), "{report}");
        if !sanitizer.contains("static") {
            assert_stepped_aside(&summary, "sanitizer");
        }
    }
    let app = source("hog.c").flags("-fsanitize=leak").build_on(&target);
    let summary = collect(&host, &target, &["--env", "LSAN_OPTIONS=detect_leaks=0"], &[&app]);
    assert_stepped_aside(&summary, "hog has a sanitizer");
    assert!(metric(&host, "page-faults").weight("main;hog") > 0);
}

#[test]
fn a_plugin_keeps_its_binding_and_is_seen() {
    let (host, target) = (host(), SshTarget::start());
    let plugin = source("bound.cc").name("libbound.so").flags("-DPLUGIN -shared -fPIC").build_on(&target);
    let app = source("bound.cc").compiler("gcc").flags("-fno-exceptions").build_on(&target);
    for command in [&[app.as_str(), &plugin][..], &[&app, &plugin, "deep"]] {
        collect(&host, &target, &["-k", "exact=true"], command);
        let leaked = metric(&host, "leaked-bytes");
        assert_eq!((leaked.weight("produce"), leaked.weight("leak")), (0, 2_000_008), "{leaked:?}");
    }
}

#[test]
fn a_program_that_cannot_load_the_shim_is_started_without_a_warning_or_a_leak() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    collect(&host, &target, &[], &[&source("hazards.c").build_on(&target), "spawns_as_nobody"]);
}

#[test]
fn threads_have_the_names_that_they_give_themselves() {
    let (host, target) = (host(), SshTarget::start());
    collect(&host, &target, &[], &[&source("hazards.c").build_on(&target), "named_threads"]);
    for name in ["thread=by-pthread", "thread=by-prctl"] {
        assert_eq!(host.folded(&["--filter", name]).weight("names_itself"), 300, "{name}");
    }
}
