//! Waits, against what each fixture measured of itself.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use farprof_testkit::{Host, Machine, SshTarget, measured};
use serde_json::Value;

use crate::conservation::assert_cpu_time;
use crate::{fixture, host};

const MILLISECOND: f64 = 1e6;

#[track_caller]
pub fn assert_within(share: f64, what: &str, found: f64, expected: f64) {
    assert!(
        (found - expected).abs() <= share * expected,
        "{what} is {found}, not within {share} of {expected}"
    );
}

pub fn report(host: &Host, arguments: &str) -> Value {
    let arguments: Vec<_> = ["report", "--format", "json"].into_iter().chain(arguments.split(' ')).collect();
    serde_json::from_str(&host.run(&arguments).success().stdout).unwrap()
}

/// The rows whose `key` is `value`.
pub fn rows<'a>(report: &'a Value, key: &'a str, value: &'a str) -> impl Iterator<Item = &'a Value> {
    report["rows"].as_array().unwrap().iter().filter(move |row| row[key] == value)
}

pub fn sum(report: &Value, key: &str, value: &str, metric: &str) -> f64 {
    rows(report, key, value).map(|row| row[metric]["total"].as_f64().unwrap()).sum()
}

/// `program` is waits.c.
pub fn assert_emulated_waits(target: &str, program: &str) {
    let host = host();
    let measured =
        measured(&host.run(&["collect", "threading", "-t", target, "--", program]).success().stdout);
    for (function, kind) in [("take_lock", "lock"), ("read_pipe", "pipe"), ("time_out", "sleep")] {
        let waits = host.folded(&["--metric", "wait-time", "--filter", &format!("wait-kind={kind}")]);
        // The emulator runs slowly, and keeps threads waiting for a CPU.
        let found = waits.weight(&format!("run_job;{function}")) as f64;
        assert!((0.5..1.1).contains(&(found / measured[function])), "{function} in {waits:?}");
    }
}

fn without_perf() -> SshTarget {
    SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]).start()
}

/// Gives the host, with the result, and the longest waits.
fn check_known_waits(target: &SshTarget, flags: &str) -> (Host, Value) {
    let (host, program) = (host(), fixture("threading/waits.c").flags(flags).build_on(target));
    let outcome = host.collect(target, &["threading", "--", &program]).success();
    let measured = measured(&outcome.stdout);
    assert_eq!(measured["interruptions"], 0.0);
    assert!(outcome.stderr.contains("Busy CPUs") && outcome.stderr.contains("sleep"), "{}", outcome.stderr);

    let (waits, longest) = (host.folded(&[]), report(&host, "waits"));
    for (function, kind) in [
        ("take_lock", "lock"),
        ("nap", "sleep"),
        ("read_pipe", "pipe"),
        ("read_socket", "network"),
        ("time_out", "sleep"),
    ] {
        let found = waits.weight(&format!("start_thread;run_job;{function}")) as f64;
        assert_within(0.1, &format!("{function} in {waits:?}"), found, measured[function]);
        assert_eq!(rows(&longest, "function", function).next().unwrap()["wait-kind"], kind);
    }
    let naps = host.folded(&["--metric", "wait-count", "--filter", "wait-kind=sleep"]).weight("nap");
    assert_within(0.1, "the number of naps", naps as f64, 30.0);

    let lock = rows(&longest, "function", "take_lock").next().unwrap();
    assert_within(
        0.1,
        "the one wait for the lock",
        lock["wait-time"]["self"].as_f64().unwrap(),
        measured["take_lock"],
    );
    assert!(
        lock["wait-object"].as_str().unwrap().starts_with("mutex (futex 0x")
            && lock["time"].as_str().unwrap().ends_with('Z'),
        "{lock}"
    );

    // A thread lives 200 ms longer than it measures, and a little more.
    let threads = report(&host, "hotspots --group-by thread");
    for thread in ["locker", "napper", "worker"] {
        let life = sum(&threads, "thread", thread, "cpu-time") + sum(&threads, "thread", thread, "wait-time");
        assert!(
            (0.9 * measured[thread]..measured[thread] + 700.0 * MILLISECOND).contains(&life),
            "{thread} in {threads}"
        );
    }
    (host, longest)
}

#[test]
fn root_sees_known_waits_and_who_ended_them() {
    let (host, longest) = check_known_waits(&SshTarget::builder().root().start(), "");
    let lock = rows(&longest, "function", "take_lock").next().unwrap();
    assert_eq!(lock["waker"], format!("waits ({})", lock["pid"]));
    let text = host.run(&["report", "waits"]).success().stdout;
    assert!(
        ["woken by waits", "take_lock  waits.c:", "lllll", "z sleep"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn an_ordinary_user_sees_known_waits_even_through_frame_pointers() {
    let target = SshTarget::start();
    for flags in ["", "-O0 -fno-omit-frame-pointer", "-fno-omit-frame-pointer -fstack-clash-protection"] {
        check_known_waits(&target, flags);
    }
}

#[test]
fn polling_sees_known_waits_where_perf_is_refused() {
    check_known_waits(&without_perf(), "");
}

#[test]
fn waits_have_their_stacks_on_aarch64() {
    let machine = Machine::boot();
    let program = machine.install(&fixture("threading/waits.c"));
    machine.run("echo 2 >/proc/sys/kernel/perf_event_paranoid");
    let (root, user) = (machine.root_target(), machine.user_target());
    [&root, &user].into_iter().for_each(|target| assert_emulated_waits(target, &program));

    let host = host();
    machine.run(&format!("{program} for-ever >/dev/null 2>&1 &"));
    host.run(&["collect", "threading", "-t", &root, "--system", "-d", "2"]).success();
    assert_eq!(rows(&report(&host, "waits"), "thread", "locker").next().unwrap()["function"], "take_lock");
}

#[test]
fn waits_that_outlast_the_recording_count_for_the_part_inside() {
    for target in [SshTarget::start(), SshTarget::builder().root().start(), without_perf()] {
        let (host, program) = (host(), fixture("threading/waits.c").build_on(&target));
        let mut child = target.command(&program).arg("for ever").stdout(Stdio::piped()).spawn().unwrap();
        // By then the locker has long been blocked.
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("napper")));
        let outcome = host
            .collect(&target, &["threading", "--intrusive", "-d", "1.5", "--pid", &child.id().to_string()]);
        child.kill().and_then(|()| child.wait()).unwrap();
        outcome.success();

        let (end, longest) =
            (report(&host, "summary")["window"]["end"].as_f64().unwrap(), report(&host, "waits"));
        let locks: Vec<_> = rows(&longest, "function", "take_lock").collect();
        let [lock] = locks[..] else { panic!("{longest}") };
        let (begin, length) =
            (1e9 * lock["begin"].as_f64().unwrap(), lock["wait-time"]["self"].as_f64().unwrap());
        // Neither set-up nor the last looks at threads are part of the run.
        assert!(begin < 100.0 * MILLISECOND && length > 1300.0 * MILLISECOND, "{lock}");
        assert_within(0.05, "the end of the wait", begin + length, end);
    }
}

#[test]
fn totals_stay_right_and_the_result_small_in_a_storm_of_switches() {
    for target in [SshTarget::builder().root().start(), SshTarget::start()] {
        let (host, program) = (host(), fixture("threading/storm.c").build_on(&target));
        let measured = measured(
            &host.collect(&target, &["threading", "-r", "storm", "--", &program, "40000"]).success().stdout,
        );
        // A collector that is kept from the CPU for long loses records, and says so.
        let tolerance = if report(&host, "summary").to_string().contains("switch records were lost") {
            0.5
        } else {
            0.02
        };
        let threads = report(&host, "hotspots --group-by thread");
        let of_main = |metric| sum(&threads, "thread", "storm", metric);
        assert_within(
            tolerance,
            "the switches",
            of_main("wait-count") + sum(&threads, "thread", "answerer", "wait-count"),
            measured["switches"],
        );
        assert_within(
            0.1,
            "the main thread's life",
            of_main("cpu-time") + of_main("wait-time"),
            measured["elapsed"],
        );
        let ran = host.folded(&["--metric", "cpu-time"]).total() as f64;
        assert_cpu_time("the storm", ran, measured["ran"]);
        let of_no_thread = sum(&threads, "thread", "[any thread]", "cpu-time");
        assert!(of_no_thread < (0.05 + tolerance) * ran, "{threads}");
        let size = host.directory().join("storm").metadata().unwrap().len() as f64;
        assert!(size < 100e3 + 150e3 * measured["elapsed"] / 1e9, "{size} bytes");
    }
}

#[test]
fn after_a_burst_of_switches_naps_keep_their_count_and_a_thread_adds_up() {
    for (target, has_perf) in
        [(SshTarget::builder().root().start(), true), (SshTarget::start(), true), (without_perf(), false)]
    {
        let (host, program) = (host(), fixture("threading/bursts.c").build_on(&target));
        let measured = measured(&host.collect(&target, &["threading", "--", &program]).success().stdout);
        let threads = report(&host, "hotspots --group-by thread");
        let [ran, waited] = ["cpu-time", "wait-time"].map(|metric| sum(&threads, "thread", "helper", metric));
        assert_within(0.2, &format!("the CPU time in {threads}"), ran, measured["ran"]);
        assert_within(0.1, &format!("the life in {threads}"), ran + waited, measured["lived"]);
        // On a loaded machine some naps are long and unseen, and then have no stack.
        let naps = host.folded(&["--metric", "wait-count", "--filter", "wait-kind=sleep"]).weight("naps");
        assert!(naps <= 240 && (naps >= 100 || !has_perf), "{naps}");
    }
}

#[test]
fn the_summary_points_out_the_serial_phases_and_imbalance_of_an_openmp_program() {
    let (target, host) = (SshTarget::start(), host());
    let program = fixture("threading/uneven.c").flags("-fopenmp").build_on(&target);
    // A busy machine might otherwise keep both threads on one CPU, where no split would save time.
    let arguments = ["threading", "--env", "OMP_PROC_BIND=spread", "--", &program];
    let summary = host.collect(&target, &arguments).success().stderr;
    assert!(summary.contains("Imbalance solve"), "{summary}");
    let threading = &report(&host, "summary")["threading"];
    let mut serial = threading["serial-phases"].as_array().unwrap().iter();
    assert!(serial.len() > 0 && serial.all(|phase| phase["function"] == "burn"), "{threading}");
    let imbalance = &threading["imbalance"];
    assert_within(
        0.2,
        "the slowest over the mean",
        imbalance["slowest"].as_f64().unwrap() / imbalance["mean"].as_f64().unwrap(),
        1.5,
    );
    assert_eq!(host.folded(&["--metric", "cpu-time", "--filter", "busy-cpus!=1"]).weight("prepare"), 0);
}

#[test]
fn python_threads_that_share_the_gil_are_not_out_of_balance() {
    let script = "import threading\n\
                  def work(n): sum(i * i for i in range(n * 1000000))\n\
                  for n in 8, 2, 2, 2, 2: threading.Thread(target=work, args=[n]).start()";
    for target in [SshTarget::builder().root().start(), SshTarget::start()] {
        let host = host();
        host.collect(&target, &["threading", "--", farprof_testkit::DEBIAN_PYTHON, "-c", script]).success();
        assert!(host.folded(&["--metric", "cpu-time"]).share("work") > 0.5);
        assert_eq!(report(&host, "summary")["threading"]["imbalance"], serde_json::Value::Null);
    }
}

#[test]
fn cpu_time_stands_in_for_the_default_metric_where_wait_time_cannot_serve() {
    let (host, target) = (host(), SshTarget::start());
    for analysis in ["hotspots", "threading"] {
        host.collect(
            &target,
            &[analysis, "-r", analysis, "--", "sh", "-c", "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"],
        )
        .success();
    }
    for words in ["diff hotspots threading", "report hotspots -r threading --group-by busy-cpus"] {
        let text = host.run(&words.split(' ').collect::<Vec<_>>()).success().stdout;
        assert!(text.starts_with("cpu-time"), "{words}: {text}");
    }
}

#[test]
fn a_thread_that_execs_stops_running_under_its_old_id() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/zombies.c").flags("-pthread").build_on(&target);
    let outcome = host.collect(&target, &["threading", "--", &app, "stay"]).success();
    let truth: f64 = outcome.stdout.trim().parse().unwrap();
    let folded = host.folded(&["--metric", "cpu-time"]);
    assert!((folded.total() as f64 / truth - 1.0).abs() < 0.1, "{truth}: {folded:#?}");
}

#[test]
fn a_result_without_waits_says_how_to_get_them() {
    let host = host();
    host.run(&["collect", "--", "true"]).success();
    let outcome = host.run(&["report", "waits"]);
    assert!(outcome.code != Some(0) && outcome.stderr.contains("collect threading"), "{outcome:?}");
    host.run(&["collect", "threading", "--cpu", "0", "--", "true"]).failure(1, &["--filter cpu="]);
}
