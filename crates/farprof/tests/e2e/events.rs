//! `hw-events`, `performance-snapshot` and call counts, on programs whose counts are known.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use farprof_testkit::{Host, Machine, SshTarget, measured};
use serde_json::Value;

use crate::{fixture, host};

fn json(host: &Host, report: &[&str]) -> Value {
    serde_json::from_str(&host.run(&[&["report", "--format", "json"], report].concat()).success().stdout)
        .unwrap()
}

fn row(table: &Value, key: &str, name: &str) -> Value {
    let found = table["rows"].as_array().unwrap().iter().find(|row| row[key] == name);
    found.unwrap_or_else(|| panic!("no row for {name} in {table}")).clone()
}

#[track_caller]
fn assert_near(found: impl Into<Value>, truth: f64, share: f64) {
    let found = found.into();
    assert!(
        found.as_f64().is_some_and(|found| (found - truth).abs() <= share * truth),
        "{found} is not near {truth}"
    );
}

#[test]
fn an_ordinary_user_gets_the_true_totals_of_faults_and_switches() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/faults.c").build_on(&target);
    let events = "events=page-faults,CS,faults/period=101/";
    let summary = host
        .collect(&target, &["hw-events", "-k", events, "--frequency", "300", "--", &app])
        .success()
        .stderr;
    assert!(summary.contains("Add --sudo for their stacks"), "{summary}");
    let faults = host.folded(&[]);
    assert_near(faults.total(), 40_000.0, 0.03);
    assert!(faults.weight("main;touch_many") > 0);
    assert_near(host.folded(&["--metric", "faults/period=101/"]).total(), 40_000.0, 0.03);
    assert!(host.folded(&["--metric", "CS"]).total() >= 100 && !summary.contains("ns CS"));
}

#[test]
fn root_samples_faults_switches_and_tracepoints_by_stack() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let app = fixture("events/faults.c").build_on(&target);
    let sleeps = "syscalls:sys_enter_clock_nanosleep";
    let events = format!("events=page-faults/period=499/,context-switches,{sleeps}/period=1/");
    host.collect(&target, &["hw-events", "-k", &events, "--", &app, "2000"]).success();
    let faults = host.folded(&[]);
    assert_near(faults.weight("main;touch_many"), 30_000.0, 0.1);
    assert_near(faults.weight("main;touch_few"), 10_000.0, 0.15);
    assert!(host.folded(&["--metric", "context-switches"]).weight("main;nap") >= 50);
    assert_eq!(host.folded(&["--metric", &format!("{sleeps}/period=1/")]).total(), 100);
}

#[test]
fn one_threads_count_is_not_mixed_with_anothers_time() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    host.collect(&target, &["hw-events", "-k", "events=page-faults", "--", &app, "50", "6"]).success();
    assert!((50..2000).contains(&host.folded(&[]).total()));
}

#[test]
fn hw_events_has_a_default_and_suggests_near_names() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/faults.c").build_on(&target);
    let summary = host.collect(&target, &["hw-events", "--", &app]).success().stderr;
    assert!(summary.contains("Only software events") || summary.contains("cycles"), "{summary}");
    assert_near(host.folded(&["--metric", "page-faults"]).total(), 40_000.0, 0.05);
    host.collect(&target, &["hw-events", "-k", "events=page-fault", "--", &app])
        .failure(1, &["`page-fault`", "Did you mean `page-faults`"]);
}

#[test]
fn a_snapshot_counts_with_or_without_perf_and_says_what_to_run_next() {
    let refusing = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]);
    for target in [SshTarget::start(), refusing.start()] {
        let (host, app) = (host(), fixture("events/faults.c").build_on(&target));
        let summary = host.collect(&target, &["performance-snapshot", "--", &app, "10000"]).success().stderr;
        let snapshot = json(&host, &[]);
        let figure = |name| row(&snapshot, "measure", name);
        assert_near(figure("page faults")["value"].take(), 40_000.0, 0.02);
        assert_near(figure("peak memory")["value"].take(), 30_000.0 * 4096.0, 0.1);
        assert!(figure("context switches")["value"].as_f64().unwrap() >= 100.0);
        let energy = figure("package energy");
        assert!(energy["value"].is_null() && energy["unavailable"].is_string(), "{energy}");
        let next = snapshot["next"]["command"].as_str().unwrap();
        assert!(next.starts_with("farprof collect ") && next.ends_with(&format!("-- {app} 10000")), "{next}");
        assert!(summary.contains(next) && summary.contains("Unavailable"), "{summary}");
    }
}

#[test]
fn hot_functions_calls_are_estimated_and_the_others_have_no_number() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    let summary = host.collect(&target, &["-k", "call-counts=true", "--", &app, "2500"]).success().stderr;
    assert!(summary.contains("time-per-call") && summary.contains('±'), "{summary}");
    let table = json(&host, &["hotspots"]);
    for (function, truth) in [("often", 20_000.0), ("seldom", 2500.0)] {
        let row = row(&table, "function", function);
        assert_near(row["calls"]["self"].clone(), truth, 0.15);
        assert!(row["calls"]["estimate"] == true && row["time-per-call"]["total"].is_f64(), "{row}");
    }
    assert!(row(&table, "function", "burn")["calls"].is_null(), "it is inlined");

    let read =
        |words: &str| host.run(&words.split(' ').chain(["--metric", "calls"]).collect::<Vec<_>>()).success();
    for words in ["report timeline", "export --format svg", "diff r000hs.farprof r000hs.farprof"] {
        assert!(read(words).stdout.contains(" ±") && read(words).stdout.contains('~'), "{words}");
    }
    for words in ["export --format firefox", "export --format trace"] {
        assert!(read(words).stdout.contains("calls is estimated"), "{words}");
    }
    assert!(read("export --format folded").stderr.contains("calls is estimated"));
}

#[test]
fn a_function_with_a_tight_loop_is_counted_at_its_callers_or_has_an_error_that_holds() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/loops.c").build_on(&target);
    let truth = measured(&host.collect(&target, &["-k", "call-counts=true", "--", &app]).success().stdout);
    let table = json(&host, &["hotspots"]);
    let calls = |function, part: &str| row(&table, "function", function)["calls"][part].as_f64().unwrap();
    assert_near(calls("direct", "self"), truth["direct"], 0.15);
    assert!(calls("direct", "error") < 0.2 * truth["direct"], "{table}");
    assert!(
        (calls("pointed_to", "self") - truth["pointed_to"]).abs() <= 1.5 * calls("pointed_to", "error"),
        "{table}"
    );
}

#[test]
fn calls_through_a_pointer_that_no_sample_shows_are_counted_too() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/hidden_callers.c").build_on(&target);
    let truth = measured(&host.collect(&target, &["-k", "call-counts=true", "--", &app]).success().stdout);
    let calls = row(&json(&host, &["hotspots"]), "function", "count_to")["calls"].take();
    let (estimate, error) = (calls["self"].as_f64().unwrap(), calls["error"].as_f64().unwrap());
    assert!(estimate > 0.4 * truth["count_to"], "{calls} of {truth:?}");
    assert!((estimate - truth["count_to"]).abs() <= 2.0 * error, "{calls} of {truth:?}");
}

#[test]
fn a_function_that_traps_would_swamp_gets_a_lower_bound() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    host.collect(&target, &["-k", "call-counts=true", "--", &app, "20", "1", "2000000"]).success();
    let calls = row(&json(&host, &["hotspots"]), "function", "tiny")["calls"].take();
    match calls["lower-bound"].as_bool() {
        Some(true) => assert!((1..40_000_000).contains(&calls["self"].as_u64().unwrap())),
        // Where there is a PMU.
        _ => assert_near(calls["self"].clone(), 40e6, 0.3),
    }
}

#[test]
fn named_functions_are_counted_exactly_in_all_threads_and_forks() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    let names = "count-functions=main,often,getppid,never";
    let summary = host.collect(&target, &["-k", names, "--", &app, "50", "4"]).success().stderr;
    assert!(summary.contains("never was never called"), "{summary}");
    let table = json(&host, &["hotspots"]);
    for (function, truth) in [("main", 1), ("often", 1600), ("getppid", 400)] {
        assert_eq!(
            row(&table, "function", function)["calls"],
            serde_json::json!({"self": truth, "total": truth})
        );
    }
    host.collect(&target, &["-k", "count-functions=often", "--", &app, "40", "4"]).success();
    let diff =
        host.run(&["diff", "r000hs.farprof", "r001hs.farprof", "--metric", "calls", "--format", "json"]);
    let diff: Value = serde_json::from_str(&diff.success().stdout).unwrap();
    let flagged = |function| row(&diff, "function", function)["significant"] == true;
    assert!(flagged("often") && !flagged("getppid"), "only the first was counted twice: {diff}");
    let summary = host.collect(&target, &["-k", "count-functions=oftn", "--", &app, "5"]).success().stderr;
    assert!(
        summary.contains("`oftn` was not counted") && summary.contains("exited with status 0"),
        "{summary}"
    );
}

#[test]
fn uprobes_count_what_breakpoints_have_no_room_for_and_spare_forks() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    let names = "count-functions=main,work,never,tiny,seldom,often,getppid";
    host.collect(&target, &["-k", names, "--", &app, "50"]).success();
    let table = json(&host, &["hotspots"]);
    for (function, truth) in [("seldom", 50), ("often", 400), ("getppid", 100)] {
        assert_eq!(row(&table, "function", function)["calls"]["self"], truth);
    }
    let summary = host.collect(&target, &["-k", names, "--", &app, "50", "3"]).success().stderr;
    assert!(summary.contains("3 threads in 2 processes, exited with status 0"), "{summary}");
    assert!(row(&json(&host, &["hotspots"]), "function", "often")["calls"]["self"].as_u64().unwrap() <= 1200);
}

#[test]
fn counting_a_running_process_needs_intrusive() {
    let host = host();
    let mut shell = Command::new("sh")
        .args(["-c", "echo; read line"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let attach = ["collect", "-k", "call-counts=true", "-d", "0.1", "--pid", &shell.id().to_string()];
    host.run(&attach).failure(1, &["--intrusive"]);
    host.run(&[&attach[..], &["--intrusive"]].concat()).success();
    shell.wait().unwrap();
}

#[test]
fn a_machine_with_a_pmu_samples_and_counts_cycles() {
    let (host, machine) = (host(), Machine::boot());
    let app = machine.install(&fixture("events/calls.c").flags("-pthread"));
    let collect =
        |arguments: &[&str]| host.run(&[&["collect", "-t", &machine.root_target()], arguments].concat());

    collect(&["hw-events", "--frequency", "200", "--", &app, "500"]).success();
    let cycles = host.folded(&["--metric", "cycles"]);
    assert!(cycles.weight("work;often") > cycles.weight("work;seldom"));
    collect(&["hw-events", "-k", "events=instructions", "--", &app, "1"]).failure(1, &["no such counter"]);

    collect(&["performance-snapshot", "--system", "-d", "0.3"]).success();
    let snapshot = json(&host, &[]);
    assert!(row(&snapshot, "measure", "cycles")["value"].as_f64().unwrap() > 0.0);
    assert!(row(&snapshot, "measure", "instructions per cycle")["value"].is_null());

    collect(&["-k", "count-functions=seldom", "--frequency", "100", "--", &app, "20", "3"]).success();
    assert_eq!(row(&json(&host, &["hotspots"]), "function", "seldom")["calls"]["self"], 60);
}
