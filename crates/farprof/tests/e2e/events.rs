//! `hw-events` and `performance-snapshot`, on programs whose counts are known.

use farprof_testkit::{Host, Machine, SshTarget};
use serde_json::Value;

use crate::{fixture, host};

pub fn json(host: &Host, report: &[&str]) -> Value {
    serde_json::from_str(&host.run(&[&["report", "--format", "json"], report].concat()).success().stdout)
        .unwrap()
}

pub fn row(table: &Value, key: &str, name: &str) -> Value {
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
}
