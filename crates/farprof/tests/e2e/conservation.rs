//! Whatever befalls a run, its totals agree with the program's own account, and lie where they accrued.

use std::process::Command;

use farprof_profile::{Profile, Query};
use farprof_testkit::{Host, Outcome, SshTarget, itt, measured, wait_until};

use crate::ladder::without_perf;
use crate::running::Running;
use crate::threading::{assert_within, report, sum};
use crate::{fixture, host};

const MILLISECOND: f64 = 1e6;
/// For a launched shell: the collector is its sibling.
const FIND_COLLECTOR: &str =
    "for pid in $(cat /proc/$PPID/task/*/children); do [ $pid = $$ ] || collector=$pid; done";

/// The events' clock runs on while a hypervisor has the CPU, and the kernel's account does not.
#[track_caller]
pub fn assert_cpu_time(what: &str, found: f64, account: f64) {
    assert!((0.97..1.25).contains(&(found / account)), "{what}: {found} of CPU time for {account}");
}

fn total(host: &Host, process: &str, metric: &str) -> f64 {
    host.folded(&["--metric", metric]).weight(process) as f64
}

/// Stalls the link, fills the agent's queue with the names of tasks, and only then runs the crew and
/// 5,000 more tasks.
fn collect_on_a_stalled_link(target: &SshTarget, options: &str) -> (Host, Outcome) {
    let (host, crew) = (host(), fixture("threading/crew.c").build_on(target));
    let tasks = target.write("tasks", std::fs::read(itt::rust_program()).unwrap());
    target.run("rm -f began stalled ended");
    let script = format!(
        "touch began; until [ -e stalled ]; do sleep 0.05; done
         {tasks} names; sleep 2; {crew}; {tasks} 5000 >/dev/null; sleep 1; touch ended"
    );
    let arguments = Vec::from_iter(options.split(' ').chain(["--", "sh", "-c", &script]));
    let farprof = Running::start(host.collect_command(target, &arguments));
    wait_until("the program to begin", || target.path("began").exists());
    target.link().hang();
    target.write("stalled", "");
    wait_until("the program to end", || target.path("ended").exists());
    target.link().recover();
    let outcome = farprof.finish().success();
    assert!(outcome.stderr.contains("shed"), "{options}: {}", outcome.stderr);
    assert_eq!(host.folded(&["--metric", "task-count"]).total(), 12_000, "{options}");
    (host, outcome)
}

#[test]
fn a_stalled_link_costs_waits_their_stacks_but_not_their_time() {
    for target in [SshTarget::builder().root().start(), without_perf().start()] {
        let (host, outcome) = collect_on_a_stalled_link(&target, "threading");
        let measured = measured(&outcome.stdout);
        let [ran, waited] = ["cpu-time", "wait-time"].map(|metric| total(&host, "crew", metric));
        assert_within(0.25, "the CPU time", ran, measured["ran"]);
        assert_within(0.05, "the threads' lives", ran + waited, measured["lived"]);
        let sleeps = host.folded(&["--filter", "wait-kind=sleep"]);
        assert!(sleeps.weight("crew;[wait with no stack]") as f64 > 0.3 * waited, "{sleeps:?}");
    }
}

#[test]
fn a_stalled_link_costs_samples_their_stacks_but_not_their_weight() {
    let target = SshTarget::builder().root().start();
    let cpus = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    // With --cpu, the kernel's CPU clocks cannot make up for what samples lack.
    let on_cpus = format!("hotspots --cpu {}", cpus.trim());
    for (options, metric) in [(&*on_cpus, "cpu-time"), ("hw-events -k events=cpu-clock", "cpu-clock")] {
        let (host, outcome) = collect_on_a_stalled_link(&target, options);
        let shed = total(&host, "crew;[unsampled]", metric);
        assert_within(0.25, options, shed, measured(&outcome.stdout)["ran"]);
    }
}

#[test]
fn the_time_of_lost_switch_records_is_divided_as_the_kernel_has_it() {
    let (host, target) = (host(), SshTarget::start());
    let storm = fixture("threading/storm.c").build_on(&target);
    // The collector stands still until the storm's main thread has switched 100,000 times.
    let script = format!(
        "{FIND_COLLECTOR}; kill -STOP $collector; {storm} 200000 &
         while [ $(cut -d' ' -f3 /proc/$!/schedstat) -lt 100000 ]; do sleep 0.05; done
         kill -CONT $collector; wait"
    );
    let outcome = host.collect(&target, &["threading", "--", "sh", "-c", &script]).success();
    assert!(outcome.stderr.contains("switch records were lost"), "{}", outcome.stderr);
    let measured = measured(&outcome.stdout);
    let [ran, waited] = ["cpu-time", "wait-time"].map(|metric| total(&host, "storm", metric));
    assert_cpu_time("the storm", ran, measured["ran"]);
    assert_within(0.1, "the lives of its two threads", ran + waited, 2.0 * measured["elapsed"]);
}

#[test]
fn threads_that_end_while_switch_records_are_lost_are_not_counted_twice() {
    let (host, target) = (host(), SshTarget::start());
    let storm = fixture("threading/storm.c").build_on(&target);
    let script = format!("{FIND_COLLECTOR}; kill -STOP $collector; {storm} 200000; kill -CONT $collector");
    let outcome = host.collect(&target, &["threading", "--", "sh", "-c", &script]).success();
    let [ran, waited] = ["cpu-time", "wait-time"].map(|metric| total(&host, "storm", metric));
    assert!(ran + waited < 2.05 * measured(&outcome.stdout)["elapsed"], "{}", outcome.stderr);
    let summary = report(&host, "summary --metric wait-time");
    assert_eq!(summary["metrics"][0]["lower-bound"], true, "{summary}");
}

#[test]
fn page_faults_that_are_lost_keep_their_weight() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("memory/faulting.c").flags("-static").build_on(&target);
    let outcome =
        host.collect(&target, &["memory-consumption", "--frequency", "10000", "--", &app]).success();
    let faults = host.folded(&["--metric", "page-faults"]);
    assert!(faults.weight("[unsampled]") > faults.total() / 5, "{}", outcome.stderr);
    assert_within(0.01, "the page faults", faults.total() as f64, measured(&outcome.stdout)["faults"]);
}

#[test]
fn lost_itt_calls_make_the_totals_lower_bounds() {
    let (host, target) = (host(), SshTarget::start());
    let tasks = target.write("tasks", std::fs::read(itt::rust_program()).unwrap());
    let script = format!("{FIND_COLLECTOR}; kill -STOP $collector; {tasks} 100000; kill -CONT $collector");
    let nanoseconds: f64 =
        host.collect(&target, &["--", "sh", "-c", &script]).success().stdout.trim().parse().unwrap();
    let summary = report(&host, "summary --metric task-count,task-time");
    let [count, time] = [0, 1].map(|place| &summary["metrics"][place]);
    assert!(count["lower-bound"] == true && time["lower-bound"] == true, "{summary}");
    assert!((1..100_000).contains(&count["total"].as_u64().unwrap()), "{summary}");
    assert!(time["total"].as_f64().unwrap() < 100_000.0 * nanoseconds, "{summary}");
}

#[test]
fn time_that_no_sample_saw_is_not_piled_up_at_an_instant() {
    let target = SshTarget::start();
    let [unseen, storm] =
        ["hotspots/unseen.c", "threading/storm.c"].map(|file| fixture(file).build_on(&target));
    // The storm's two threads take turns, and the sampling timer rests for most of it.
    for (analysis, program, bins, cpus) in
        [("hotspots", &unseen, 40, 1.5), ("threading", &unseen, 40, 1.5), ("threading", &storm, 100, 2.5)]
    {
        let host = host();
        host.collect(&target, &[analysis, "-r", "run", "--", program, "50000"]).success();
        let profile = Profile::open(&[host.directory().join("run")]).unwrap();
        let query = Query { metrics: vec!["cpu-time".to_owned()], ..Query::default() };
        let timeline = profile.timeline(&query, bins).unwrap();
        let most = *timeline.bins.iter().max().unwrap() as f64;
        assert!(
            most < cpus * timeline.bin_ns as f64,
            "{analysis}: {:?} in {}",
            timeline.bins,
            timeline.bin_ns
        );
    }
}

#[test]
fn time_namespaces_shift_nothing() {
    let (host, program) = (host(), itt::rust_program());
    let in_namespace = |seconds| ["unshare", "--time", "--fork", "--monotonic", seconds];
    let mut farprof = Command::new("env");
    farprof.args(in_namespace("100000")).args([env!("CARGO_BIN_EXE_farprof"), "collect", "threading", "--"]);
    farprof.args(in_namespace("7000")).arg(program).arg("tasks");
    Outcome::of(farprof.current_dir(host.directory())).success();
    let tasks = report(&host, "hotspots --group-by task");
    assert_within(
        0.2,
        &format!("parse in {tasks}"),
        sum(&tasks, "task", "parse", "cpu-time"),
        200.0 * MILLISECOND,
    );
    assert!(sum(&tasks, "task", "parse", "task-time") > 300.0 * MILLISECOND, "{tasks}");
    assert!(sum(&tasks, "task", "paint", "wait-time") > 85.0 * MILLISECOND, "{tasks}");
}

#[test]
fn root_pins_at_most_nine_megabytes_a_cpu() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script =
        format!("{FIND_COLLECTOR}; getconf _NPROCESSORS_ONLN; grep perf_event /proc/$collector/maps");
    for options in ["threading", "hotspots --frequency 10000", "hw-events"] {
        let arguments = Vec::from_iter(options.split(' ').chain(["--", "sh", "-c", &script]));
        let stdout = host.collect(&target, &arguments).success().stdout;
        let (cpus, maps) = stdout.split_once('\n').unwrap();
        let size = |line: &str| {
            let mut addresses = line.split(['-', ' ']).map(|word| u64::from_str_radix(word, 16).unwrap());
            addresses.next().unwrap().abs_diff(addresses.next().unwrap())
        };
        let pinned: u64 = maps.lines().map(size).sum();
        assert!((1..=9_000_000 * cpus.parse::<u64>().unwrap()).contains(&pinned), "{options}: {stdout}");
    }
}
