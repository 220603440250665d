//! Spans, against what each fixture knows of itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use farprof_testkit::{Host, SshTarget, itt, measured, output, wait_until};
use serde_json::Value;

use crate::running::{Running, results};
use crate::threading::{assert_within, report, sum};
use crate::{fixture, host};

const MILLISECOND: f64 = 1e6;
const HANDLE: &str = "function:handle";
const REQUEST: &str = "usdt:shop:request__start,request__done";
/// Those of server.c, each with its state.
const STALLS: [(&str, &str); 5] = [
    ("read_cache", "lock"),
    ("ask_backend", "network"),
    ("flush_log", "pipe"),
    ("back_off", "sleep"),
    ("backtrack", "running"),
];

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Whether a cause or a step of a story is this stall.
fn is_stall(part: &Value, (function, state): (&str, &str)) -> bool {
    part["state"] == state
        && part["stack"].as_array().unwrap().iter().any(|frame| frame["function"] == function)
}

fn check_server(host: &Host, stdout: &str) {
    let (own, latency) = (measured(stdout), report(host, "latency --slower-than 30ms"));
    let row = &latency["rows"][0];
    assert_eq!(
        [&row["count"], &row["estimate"], &row["lower-bound"]],
        [&1000.into(), &Value::from(false), &false.into()]
    );
    assert_within(0.2, "the longest span", number(&row["max"]), own["longest"]);
    assert!((0.3..3.0).contains(&(number(&row["p50"]) / MILLISECOND)), "{row}");

    let slowest = latency["slowest"].as_array().unwrap();
    for stall in STALLS {
        assert!(
            row["causes"].as_array().unwrap().iter().any(|cause| is_stall(cause, stall)),
            "{stall:?}: {row}"
        );
        let has_it =
            |span: &&Value| span["story"].as_array().unwrap().iter().any(|step| is_stall(step, stall));
        assert!(slowest.iter().filter(has_it).count() >= 1, "{stall:?}: {latency}");
    }
    let holders = row["held-up-by"].to_string();
    assert!(holders.contains("reload_cache"), "{row}");
    for span in slowest {
        let story = span["story"].as_array().unwrap().iter();
        assert_eq!(story.map(|step| number(&step["time"])).sum::<f64>(), number(&span["duration"]), "{span}");
    }

    let (all, slow) = (host.folded(&[]), host.folded(&["--filter", "slow=true", "--slower-than", "30ms"]));
    assert_within(0.2, "span-time", all.total() as f64, own["total"]);
    assert_within(0.01, "span-time", all.total() as f64, 1000.0 * number(&row["mean"]));
    assert_eq!(slow.weight("handle;back_off"), all.weight("handle;back_off"));
    assert!(slow.weight("handle;parse") < all.weight("handle;parse") / 4, "{slow:?}");
    let waits = report(host, "hotspots --group-by slow --filter function=back_off --slower-than 30ms");
    assert!(sum(&waits, "slow", "true", "wait-time") > 115.0 * MILLISECOND, "{waits}");
    let counts = report(host, "hotspots --group-by slow");
    assert!((1.0..=10.0).contains(&sum(&counts, "slow", "true", "span-count")), "{counts}");
}

#[test]
fn five_kinds_of_stall_are_named_for_an_ordinary_user_and_for_root() {
    for (target, span) in [(SshTarget::start(), HANDLE), (SshTarget::builder().root().start(), REQUEST)] {
        let (host, program) = (host(), fixture("latency/server.c").build_on(&target));
        let arguments = ["latency", "--span", span, "--slower-than", "30ms", "--", "env", &program, "500"];
        let outcome = host.collect(&target, &arguments).success();
        assert!(STALLS.iter().all(|stall| outcome.stderr.contains(stall.0)), "{}", outcome.stderr);
        check_server(&host, &outcome.stdout);
    }
}

#[test]
fn attaching_needs_consent_and_leaves_the_process_as_it_was() {
    let (host, target) = (host(), SshTarget::start());
    let mut server = target.command(fixture("latency/server.c").build_on(&target));
    let mut server =
        server.args(["500", "wait"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut lines, mut said) = (BufReader::new(server.stdout.take().unwrap()), String::new());
    lines.read_line(&mut said).unwrap();
    let pid = server.id().to_string();
    let attach = |span| ["latency", "--pid", &pid, "--span", span, "--intrusive"];
    host.collect(&target, &attach(HANDLE)[..5]).failure(1, &["--intrusive"]);
    host.collect(&target, &attach("function:missing")).failure(1, &["no function missing"]);
    host.collect(&target, &attach("usdt:shop:begin,end")).failure(1, &["request__done, request__start"]);
    host.collect(&target, &attach("itt:request")).failure(1, &["launches"]);

    let running = Running::start(host.collect_command(&target, &attach(REQUEST)));
    wait_until("recording has begun", || host.run(&["report", "summary"]).stdout.contains(" Hz"));
    writeln!(server.stdin.as_ref().unwrap()).unwrap();
    lines.read_line(&mut said).and_then(|_| lines.read_line(&mut said)).unwrap();
    host.run(&["control", "stop"]).success();
    running.finish().success();
    drop(server.stdin.take());
    lines.read_to_string(&mut said).unwrap();
    assert!(server.wait().unwrap().success() && said.ends_with("semaphore 0\n"), "{said}");
    check_server(&host, &said);
}

#[test]
fn no_way_of_leaving_a_function_gives_a_false_span() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("latency/shapes.cc").build_on(&target);
    for shape in
        ["recurses", "throws", "jumps", "exits", "tail_calls", "leaves_by_library", "forked", "branches"]
    {
        let span = format!("function:{shape}");
        let outcome = host.collect(&target, &["latency", "--span", &span, "--", &program, shape]).success();
        let row = &report(&host, "latency")["rows"][0];
        assert!(row["count"] == 20 && row["lower-bound"] == false, "{row}\n{}", outcome.stderr);
        let total = 20.0 * number(&row["mean"]);
        assert!((40.0 * MILLISECOND..=measured(&outcome.stdout)["total"]).contains(&total), "{row}");
        let was_left = ["throws", "jumps", "exits"].contains(&shape);
        assert_eq!(
            outcome.stderr.contains(&format!("20 of {span} whose end was not seen")),
            was_left,
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn root_gets_uprobes_where_the_breakpoints_run_out() {
    let spans =
        ["work", "tail_calls", "leaves_by_library", "branches"].map(|name| format!("--span=function:{name}"));
    for target in [SshTarget::builder().root().start(), SshTarget::start()] {
        let (host, program) = (host(), fixture("latency/shapes.cc").build_on(&target));
        let mut arguments: Vec<&str> = spans.iter().map(String::as_str).collect();
        arguments.extend(["latency", "--", &program, "branches"]);
        let summary = host.collect(&target, &arguments).success().stderr;
        let latency = report(&host, "latency");
        let counts: Vec<_> =
            latency["rows"].as_array().unwrap().iter().map(|row| number(&row["count"])).collect();
        if target.uid() == 0 {
            assert!(summary.contains("uprobes") && counts == [20.0, 0.0, 0.0, 20.0], "{summary}");
        } else {
            assert!(
                summary.contains("hardware breakpoints. Add --sudo") && summary.contains('≥'),
                "{summary}"
            );
        }
    }
}

#[test]
fn spans_that_are_too_frequent_are_sampled() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("latency/shapes.cc").build_on(&target);
    let outcome =
        host.collect(&target, &["latency", "--span", "function:tiny", "--", &program, "tiny"]).success();
    let (row, calls) = (&report(&host, "latency")["rows"][0], measured(&outcome.stdout)["calls"]);
    assert!(outcome.stderr.contains("Spans were sampled"), "{}", outcome.stderr);
    assert!((100.0..0.8 * calls).contains(&number(&row["timed"])), "{calls} calls: {row}");
    assert!(row["estimate"] == true, "{row}");
    let count = number(&row["count"]);
    assert!(
        if row["lower-bound"] == true { count <= calls } else { count > 0.5 * calls },
        "{calls} calls: {row}"
    );
}

/// On AMD's processors, a breakpoint in the loop's line would make it many times as slow.
#[test]
fn a_loop_beside_a_functions_entry_keeps_its_speed() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("latency/shapes.cc").build_on(&target);
    let outcome =
        host.collect(&target, &["latency", "--span", "function:loops", "--", &program, "loops"]).success();
    let [timed, alone] =
        [outcome.stdout, target.run(&format!("{program} loops"))].map(|said| measured(&said)["total"]);
    assert!(timed < 3.0 * alone, "{timed} against {alone}");
    assert_eq!(report(&host, "latency")["rows"][0]["count"], 100);
}

#[test]
fn go_functions_are_timed_across_threads_and_moved_stacks() {
    let (host, target) = (host(), SshTarget::start());
    let (source, program) = (
        format!("{}/tests/fixtures/latency/goroutines.go", env!("CARGO_MANIFEST_DIR")),
        host.directory().join("go"),
    );
    output(Command::new("go").args(["build", "-o"]).arg(&program).arg(source).env_remove("GOROOT"));
    let arguments = ["latency", "--span", "function:main.handle", "--push", "--", program.to_str().unwrap()];
    host.collect(&target, &arguments).success();
    let row = &report(&host, "latency")["rows"][0];
    assert!(row["count"] == 200 && number(&row["histogram"][0]["from"]) >= 5.0 * MILLISECOND, "{row}");
}

#[test]
fn itt_tasks_are_spans_however_many_there_are() {
    let (host, target, program) = (host(), SshTarget::start(), itt::rust_program());
    let collect = |spans: &[&str], scene| {
        host.collect(
            &target,
            &[&["latency"], spans, &["--push", "--", program.to_str().unwrap(), scene]].concat(),
        )
        .success();
        report(&host, "latency")
    };
    let latency = collect(&["--span", "itt:paint", "--span", "itt:parse", "--span", "itt:never"], "tasks");
    let counts: Vec<_> =
        latency["rows"].as_array().unwrap().iter().map(|row| number(&row["count"])).collect();
    assert_eq!(counts, [0.0, 3.0, 4.0], "{latency}");
    let kinds = report(&host, "hotspots --group-by wait-kind --filter span=paint");
    assert!(sum(&kinds, "wait-kind", "sleep", "span-time") > 85.0 * MILLISECOND, "{kinds}");
    assert_eq!(collect(&["--span", "itt:tiny"], "500000")["rows"][0]["count"], 500_000);
}

#[test]
fn a_slow_span_freezes_the_flight_recorder() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("latency/server.c").build_on(&target);
    let arguments =
        ["latency", "--span", HANDLE, "--keep-last", "1m", "--slower-than", "50ms", "--", &program, "99999"];
    let running = Running::start(host.collect_command(&target, &arguments));
    let snapshot = "r000la-snapshot1.farprof";
    wait_until("a snapshot", || results(&host).iter().any(|name| name == snapshot));
    running.signal("TERM");
    assert!(running.finish().stderr.contains("a slow span froze"));
    assert!(
        number(&report(&host, &format!("latency -r {snapshot}"))["rows"][0]["max"]) >= 50.0 * MILLISECOND
    );
}

#[test]
fn mistakes_in_asking_for_spans_are_explained() {
    let host = host();
    for (arguments, phrase) in [
        ("collect latency -- true", "--span function:NAME"),
        ("collect latency --span handle -- true", "function:NAME"),
        ("collect --span function:f -- true", "collect latency"),
        ("collect latency --span function:f --slower-than soon -- true", "250us"),
    ] {
        host.run(&arguments.split(' ').collect::<Vec<_>>()).failure(2, &[phrase]);
    }
    let summary =
        host.run(&["collect", "latency", "--span", "function:missing", "--", "true"]).success().stderr;
    assert!(summary.contains("no function missing"), "{summary}");
    assert_eq!(report(&host, "latency")["rows"][0]["count"], 0);
    let summary =
        host.run(&["collect", "latency", "--span", "function:memcpy", "--", "true"]).success().stderr;
    assert!(summary.contains("Name the variant"), "{summary}");
}
