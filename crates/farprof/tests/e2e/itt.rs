//! Programs instrumented with Intel's own ITT bindings.

use farprof_testkit::{Host, SshTarget, itt, wait_until};

use crate::host;
use crate::running::Running;
use crate::threading::{assert_within, report, rows, sum};

const MILLISECOND: f64 = 1e6;

/// Profiles one scene of the Rust fixture.
fn collect(target: &SshTarget, options: &[&str], scene: &str) -> Host {
    let (host, program) = (host(), itt::rust_program());
    host.collect(target, &[options, &["--push", "--", program.to_str().unwrap(), scene]].concat()).success();
    host
}

#[test]
fn tasks_frames_and_thread_names_reach_the_profile() {
    let host = collect(&SshTarget::start(), &["threading"], "tasks");
    let tasks = report(&host, "hotspots --group-by task,thread,pid");
    for (task, milliseconds, count) in [("parse", 200.0, 4.0), ("lex", 100.0, 4.0), ("paint", 90.0, 3.0)] {
        assert_within(0.2, task, sum(&tasks, "task", task, "cpu-time"), milliseconds * MILLISECOND);
        assert_eq!(sum(&tasks, "task", task, "task-count"), count);
    }
    let of = |task| rows(&tasks, "task", task).next().unwrap_or_else(|| panic!("no {task} in {tasks}"));
    assert_eq!(of("paint")["thread"], "a painter with a long name");
    assert!(of("forked")["pid"] != of("parse")["pid"] && of("last")["pid"] == of("tick")["pid"]);
    assert!(sum(&tasks, "task", "parse", "task-time") > 300.0 * MILLISECOND);
    assert!(sum(&tasks, "task", "paint", "wait-time") > 85.0 * MILLISECOND);

    assert_eq!(sum(&report(&host, "hotspots --group-by frame"), "frame", "screen", "frame-count"), 3.0);
    let timeline = report(&host, "timeline --metric task-time --group-by task");
    let begins = |task| rows(&timeline, "task", task).position(|row| row["task-time"]["self"] != 0);
    assert!(begins("parse") < begins("lex") && begins("lex") < begins("paint"), "{timeline}");
}

#[test]
fn domains_frames_and_counters_reach_both_spellings() {
    let host = collect(&SshTarget::start(), &[], "domains");
    let tasks = report(&host, "hotspots --group-by domain --filter task=decode");
    for (domain, milliseconds) in [("audio", 50.0), ("video", 150.0)] {
        assert_within(0.25, domain, sum(&tasks, "domain", domain, "cpu-time"), milliseconds * MILLISECOND);
        assert_eq!(sum(&tasks, "domain", domain, "task-count"), 1.0);
    }
    let frames = report(&host, "hotspots --group-by frame");
    assert_within(
        0.25,
        "another thread's time in the frame",
        sum(&frames, "frame", "screen", "cpu-time"),
        100.0 * MILLISECOND,
    );

    let summary = host.run(&["report"]).success().stdout;
    let has_row = |value: &str, name: &str| {
        summary.lines().any(|line| line.trim().starts_with(value) && line.ends_with(name))
    };
    assert!(has_row("7 ", "itt:video.queue") && has_row("900 ", "itt:video.queue"), "{summary}");
    assert!(
        has_row("-0.25", "itt:loss") && summary.contains("does not record: __itt_histogram_submit."),
        "{summary}"
    );

    let vtune = |options: &[&str]| host.run(&[&["-format", "csv", "-R"], options].concat()).success().stdout;
    let by_domain = vtune(&["hotspots", "-group-by", "task-domain,task"]);
    assert!(
        by_domain.starts_with("Task Domain\tTask Type\tCPU Time\tTask Time\tTask Count\nvideo\tdecode\t"),
        "{by_domain}"
    );
    assert!(
        vtune(&["hotspots", "-group-by", "frame-domain"])
            .starts_with("Frame Domain\tCPU Time\tFrame Time\tFrame Count\n")
    );
    let summary = vtune(&["summary"]);
    assert!(
        ["Top Tasks", "Top Frames", "itt:video.queue"].iter().all(|part| summary.contains(part)),
        "{summary}"
    );
}

#[test]
fn samples_have_their_task_whatever_takes_them() {
    let without_perf = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]).start();
    let tasks = report(&collect(&without_perf, &[], "tasks"), "hotspots --group-by task");
    assert!(sum(&tasks, "task", "parse", "samples") > 10.0, "{tasks}");

    let host =
        collect(&SshTarget::builder().root().start(), &["hw-events", "-k", "events=cpu-clock"], "tasks");
    let tasks = report(&host, "hotspots --group-by task");
    assert_within(
        0.25,
        "parse",
        sum(&tasks, "task", "parse", "samples"),
        2.0 * sum(&tasks, "task", "lex", "samples"),
    );
}

#[test]
fn only_the_code_between_resume_and_pause_is_recorded() {
    let samples =
        collect(&SshTarget::start(), &["--start-paused"], "pauses").folded(&["--metric", "samples"]);
    assert_within(0.2, &format!("shown in {samples:?}"), samples.weight("instrumented::shown") as f64, 100.0);
    assert_eq!(samples.weight("instrumented::hidden"), 0);
}

#[test]
fn control_sees_what_the_program_asked_for_and_can_undo_it() {
    let (host, program) = (host(), itt::rust_program());
    let collect = Running::start(host.command(&[
        "collect",
        "-r",
        "run",
        "--start-paused",
        "--",
        program.to_str().unwrap(),
        "resumes",
    ]));
    let control = |word| host.run(&["control", "-r", "run", word]);
    wait_until("the program to resume", || control("status").stdout.starts_with("recording: "));
    control("pause").success();
    wait_until("the pause", || control("status").stdout.starts_with("paused: "));
    control("stop").success();
    collect.finish().success();
    let summary = report(&host, "summary -r run");
    let pauses = summary["sources"][0]["pauses"].as_array().unwrap_or_else(|| panic!("{summary}"));
    assert_eq!(pauses.iter().map(|pause| pause[1] == true).collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn a_flood_of_tasks_is_counted_in_a_small_result() {
    let host = collect(&SshTarget::start(), &["-r", "flood"], "1000000");
    let (count, summary) = (
        sum(&report(&host, "hotspots --group-by task"), "task", "tiny", "task-count"),
        report(&host, "summary"),
    );
    // A collector that is kept from the CPU for long loses some, and says so.
    assert!(count == 1e6 || summary.to_string().contains("ITT calls were not recorded"), "{count}");
    assert!(host.directory().join("flood").metadata().unwrap().len() < 1_000_000);
}

#[test]
fn a_seccomp_filter_kills_nothing_and_what_it_hides_is_said() {
    let (target, options) = (SshTarget::start(), ["--return-app-exitcode"]);
    let summary = report(&collect(&target, &options, "filter-later"), "summary --metric task-count");
    assert!(summary.to_string().contains("threads that began under a seccomp filter"), "{summary}");
    let count = &summary["metrics"][0];
    assert!(count["total"] == 3 && count["lower-bound"] == true, "{summary}");
    let summary = report(&collect(&target, &options, "filter-first"), "summary");
    assert!(summary.to_string().contains("its first one under a seccomp filter"), "{summary}");
}

#[test]
fn the_python_package_works_unchanged() {
    let (host, path) = (host(), format!("PYTHONPATH={}", itt::python_package().display()));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/itt/instrumented.py");
    host.run(&["collect", "--start-paused", "--env", &path, "--", farprof_testkit::DEBIAN_PYTHON, script])
        .success();
    let tasks = report(&host, "hotspots --group-by task,thread");
    assert_within(
        0.2,
        &format!("decorated in {tasks}"),
        sum(&tasks, "task", "decorated", "cpu-time"),
        200.0 * MILLISECOND,
    );
    assert_within(0.2, "the block", sum(&tasks, "task", "=block;\x1b[2J", "cpu-time"), 100.0 * MILLISECOND);
    // Another thread ended it.
    assert_eq!(sum(&tasks, "task", "request", "task-count"), 1.0);
    assert!(sum(&tasks, "task", "request", "cpu-time") < 50.0 * MILLISECOND);
    assert!(sum(&tasks, "thread", "the main one", "cpu-time") > 400.0 * MILLISECOND);
    assert!(!host.run(&["report", "hotspots", "--group-by", "task"]).success().stdout.contains('\x1b'));
}
