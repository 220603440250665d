//! How samples and counts are taken: the timer's rate, the cycles counter, and machines unlike this
//! one. Those are imitated with sysfs files in the target's own mount namespace.

use farprof_testkit::{Folded, Host, Machine, SshTarget};
use serde_json::Value;

use crate::attach::record_with;
use crate::doctor::entry;
use crate::{fixture, host};

/// Sets `$collector` in a launched shell, whose sibling it is.
const FIND_COLLECTOR: &str =
    "for pid in $(cat /proc/$PPID/task/*/children); do [ $pid = $$ ] || collector=$pid; done";

/// A script that replaces the kernel's event sources with these files.
fn event_sources(files: &[(String, String)]) -> String {
    let write =
        |(path, text): &(String, String)| format!("mkdir -p $(dirname {path}); echo '{text}' >{path}\n");
    let devices = "/sys/bus/event_source/devices";
    format!(
        "mount -t tmpfs -o mode=755 none {devices}; cd {devices}\n{}",
        String::from_iter(files.iter().map(write))
    )
}

/// The files of a PMU whose events are all cpu-clock. Each has a name, more terms, and a scale.
fn clock_pmu(pmu: &str, events: &[(&str, &str, f64)]) -> Vec<(String, String)> {
    let file = |name: &str, text: &str| (format!("{pmu}/{name}"), text.to_owned());
    let mut files =
        vec![file("type", "1"), file("format/event", "config:0-7"), file("format/any", "config:21")];
    for (name, terms, scale) in events {
        files.push(file(&format!("events/{name}"), &format!("event=0x00{terms}")));
        files.push(file(&format!("events/{name}.scale"), &scale.to_string()));
    }
    files
}

/// A row of the last snapshot.
fn figure(host: &Host, measure: &str) -> Value {
    entry(&host.run(&["report", "--format", "json"]).success().stdout, "rows", "measure", measure)
}

#[track_caller]
fn assert_near(what: &str, found: f64, truth: f64, share: f64) {
    assert!((found - truth).abs() <= share * truth, "{what}: {found} is not near {truth}");
}

#[test]
fn no_timer_keeps_step_with_the_programs_own_rate() {
    let target = SshTarget::start();
    let app = fixture("hotspots/rhythm.c").flags("-pthread").build_on(&target);
    for (options, metric, rate, milliseconds) in [
        ("hotspots", "cpu-time", "999", 400),
        ("hotspots --frequency 500", "cpu-time", "1000", 600),
        ("threading --frequency 1000", "cpu-time", "1000", 400),
        ("hw-events -k events=cpu-clock", "cpu-clock", "999", 400),
        ("hw-events -k events=task-clock/period=500000/", "task-clock/period=500000/", "2000", 200),
    ] {
        let (host, length) = (host(), milliseconds.to_string());
        let arguments: Vec<_> = options.split(' ').chain(["--", &app, rate, &length]).collect();
        host.collect(&target, &arguments).success();
        let time = host.folded(&["--metric", metric]);
        for task in ["in_main", "in_thread", "in_child"] {
            let [early, late] =
                ["early", "late"].map(|half| time.weight(&format!("{task};rounds;{half}")) as f64);
            assert_near(&format!("{options}: {task} in {time:?}"), early / (early + late), 0.5, 0.25);
        }
        assert!(time.total() as f64 > 0.97 * 3e6 * f64::from(milliseconds), "{options}: {time:?}");
    }
}

#[test]
fn the_cycles_knob_uses_the_counter_or_says_why_not() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/split.c").build_on(&target);
    for analysis in ["hotspots", "threading"] {
        let summary =
            host.collect(&target, &[analysis, "-k", "sampling=cycles", "--", &app]).success().stderr;
        assert!(summary.contains("cycles at") != summary.contains("in place of cycles"), "{summary}");
        assert_near(analysis, host.folded(&["--metric", "cpu-time"]).share("main;parse;spin"), 0.5, 0.2);
    }
    let said = host.run(&["-collect", "hotspots", "-knob", "sampling-mode=hw", "--", "true"]).success();
    assert!((said.stdout + &said.stderr).contains("cycles"));
    host.run(&["collect", "-k", "sampling=hw", "--", "true"]).failure(2, &["cpu-clock or cycles"]);
}

#[test]
fn a_kernel_that_copies_no_stacks_gets_the_ptrace_sampler() {
    let (host, target) = (host(), SshTarget::start());
    let filter = fixture("hotspots/old_kernel.c").flags("-DNO_STACKS").build_on(&target);
    let old = format!("{} {filter}", target.exec_target());
    let app = fixture("hotspots/split.c").build_on(&target);
    let summary = host.run(&["collect", "-t", &old, "--", &app]).success().stderr;
    assert!(summary.contains("ptrace at") && host.folded(&[]).weight("main;parse;spin") > 0, "{summary}");
}

#[test]
fn top_down_shares_are_right_or_have_their_reason() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/split.c").build_on(&target);
    let newer = [
        ("slots", "", 1.0),
        ("topdown-retiring", "", 8.0),
        ("topdown-bad-spec", "", 3.0),
        ("topdown-fe-bound", "", 4.0),
        ("topdown-be-bound", "", 5.0),
    ];
    let older = |per_core| {
        [
            ("topdown-total-slots", per_core, 20.0),
            ("topdown-slots-issued", "", 10.0),
            ("topdown-slots-retired", "", 8.0),
            ("topdown-fetch-bubbles", "", 4.0),
            ("topdown-recovery-bubbles", per_core, 1.0),
        ]
    };
    let snapshot = |events: &[_]| {
        target.run_as_root(&event_sources(&clock_pmu("cpu", events)));
        host.collect(&target, &["performance-snapshot", "--", &app]).success();
    };
    for events in [newer, older("")] {
        snapshot(&events);
        for (measure, truth) in [("retiring", 40.0), ("bad speculation", 15.0), ("back-end bound", 25.0)] {
            assert_near(measure, figure(&host, measure)["value"].as_f64().unwrap(), truth, 0.05);
        }
    }
    snapshot(&older(",any=1"));
    assert!(figure(&host, "retiring")["unavailable"].as_str().unwrap().contains("SMT"));
}

#[test]
fn the_agent_keeps_off_isolated_cpus_and_the_program_does_not() {
    let (host, target) = (host(), SshTarget::start());
    let allowed = "grep Cpus_allowed_list /proc/$pid/status | cut -f2";
    let all = target.run(&format!("pid=$$; {allowed}"));
    let first = all.split(['-', ',', '\n']).next().unwrap();
    let others: Vec<_> = (0..1024).map(|cpu| cpu.to_string()).filter(|cpu| cpu != first).collect();
    target.run_as_root(&format!(
        "echo {} >/tmp/isolated; mount --bind /tmp/isolated /sys/devices/system/cpu/isolated",
        others.join(",")
    ));
    let script = format!("{FIND_COLLECTOR}; for pid in $collector $PPID $$; do {allowed}; done");
    let said = host.collect(&target, &["--", "sh", "-c", &script]).success().stdout;
    assert_eq!(Vec::from_iter(said.lines().take(3)), [first, first, all.trim()]);
}

/// Each CPU is listed many times, so it gets as many rings, and a timer for each.
#[test]
fn samples_that_pile_up_on_32_cpus_are_unwound_whole() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let app = fixture("hotspots/split.c").build_on(&target);
    let online = "/sys/devices/system/cpu/online";
    target.run_as_root(&format!(
        "yes $(cat {online}) | head -n $((31 / $(getconf _NPROCESSORS_ONLN) + 1)) | paste -sd, >/tmp/online
         mount --bind /tmp/online {online}"
    ));
    let script = format!(
        "{FIND_COLLECTOR}; {app} &
         for pause in 1 2 3; do sleep 0.1; kill -STOP $collector; sleep 0.15; kill -CONT $collector; done; wait"
    );
    host.collect(&target, &["--", "sh", "-c", &script]).success();
    let samples = host.folded(&["--metric", "samples"]);
    let callers =
        ["main;parse;spin", "main;render;blend;spin", "main;spin"].map(|frames| samples.weight(frames));
    assert!(callers.iter().all(|weight| *weight > 0), "{samples:?}");
    assert_eq!(callers.iter().sum::<u64>(), samples.weight("spin"), "{samples:?}");
}

#[test]
fn every_analysis_works_on_an_old_kernel_and_without_sysfs() {
    let (host, target) = (host(), SshTarget::start());
    let old = format!("{} {}", target.exec_target(), fixture("hotspots/old_kernel.c").build_on(&target));
    let assert_ready = |target: &str| {
        let json = host.run(&["doctor", "-t", target, "--format", "json"]).success().stdout;
        assert_eq!(entry(&json, "analyses", "analysis", "hotspots")["method"], "cpu-clock");
        for analysis in crate::doctor::analyses_that_need_no_pmu() {
            let trial = entry(&json, "analyses", "analysis", analysis.name());
            assert_eq!(trial["ready"], true, "{trial:#}");
        }
    };
    assert_ready(&old);
    target.run_as_root("mount -t tmpfs -o mode=755 none /sys");
    assert_ready(&target.exec_target());
}

#[test]
fn the_doctor_lists_nodes_and_gpus() {
    let target = SshTarget::start();
    target.run_as_root(
        "mount -t tmpfs -o mode=755 none /sys; cd /sys
         mkdir -p devices/system/node/node0 devices/system/node/node1 bus/pci/devices/0000:3b:00.0
         echo 0-7 >devices/system/node/node0/cpulist; echo 8-15 >devices/system/node/node1/cpulist
         cd bus/pci/devices/*; echo 0x030000 >class; echo 0x1002 >vendor; echo 0x744c >device
         ln -s ../../drivers/amdgpu driver",
    );
    let json = host().run(&["doctor", "-t", &target.exec_target(), "--format", "json"]).success().stdout;
    let findings: Value = serde_json::from_str(&json).unwrap();
    let mut nodes: Vec<String> = serde_json::from_value(findings["numa_nodes"].clone()).unwrap();
    nodes.sort();
    assert_eq!(nodes, ["0-7", "8-15"]);
    assert_eq!(findings["gpus"][0], "AMD device 0x744c at 0000:3b:00.0 (driver: amdgpu)");
}

#[test]
fn too_many_threads_a_lowered_rate_and_an_offline_cpu_still_give_a_profile() {
    let machine = Machine::boot_without_pmu();
    let service = machine.install(&fixture("hotspots/service.c").flags("-pthread"));
    let outsider = machine.install(&fixture("hotspots/split.c"));
    let done = |count| format!("until [ $(grep -c done /tmp/said) = {count} ]; do sleep 1; done");
    // With nr_open so low, even root cannot raise its limit of 1,024 files.
    let pid = machine.run(&format!(
        "echo 0 >/sys/devices/system/cpu/cpu1/online; echo 600 >/proc/sys/kernel/perf_event_max_sample_rate
         mknod /tmp/orders p; echo >/tmp/said; {service} <>/tmp/orders >>/tmp/said 2>&1 & echo $!
         echo idle 400 >/tmp/orders; {}; echo 1024 >/proc/sys/fs/nr_open",
        done(1)
    ));
    let (summary, time) = record_with(
        |host| host.command(&["collect", "-t", &machine.root_target(), "--pid", pid.trim()]),
        || drop(machine.run(&format!("{outsider}; echo work >/tmp/orders; {}", done(2)))),
    );
    assert!(summary.contains("about 300 Hz") && !summary.contains("busiest"), "{summary}");
    assert_near(&format!("{time:?}"), time.total() as f64, 300e6, 0.5);
    assert!(time.weight("in_sleeper") > 0 && time.weight("split") == 0, "{time:?}");
}

/// An emulated interrupt takes so long that the kernel would otherwise lower its limit on the rate.
fn unthrottled_machine() -> Machine {
    let machine = Machine::boot();
    machine.run("echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent");
    machine
}

/// The CPU time of the stacks that were sampled.
fn sampled(time: &Folded) -> f64 {
    (time.total() - time.weight("[unsampled]")) as f64
}

#[test]
fn on_a_pmu_cpu_time_comes_from_the_timer_unless_cycles_are_asked_for() {
    let (host, machine) = (host(), unthrottled_machine());
    let (root, user) = (machine.root_target(), machine.user_target());
    let app = machine.install(&fixture("hotspots/brief.c").flags("-pthread"));
    machine.run("echo 2 >/proc/sys/kernel/perf_event_paranoid");
    // The program spends two thirds of its time in the kernel, and prints its total.
    let collect = |target: &str, options: &str| {
        let words = ["collect", "-t", target, "--frequency", "200"].into_iter().chain(options.split(' '));
        let outcome = host.run(&Vec::from_iter(words.chain(["--", &app, "kernel"]))).success();
        let account: f64 = outcome.stdout.trim().parse().unwrap();
        (outcome.stderr, account, host.folded(&["--metric", "cpu-time"]))
    };
    assert!(collect(&root, "hotspots").0.contains("cpu-clock at"));
    for analysis in ["hotspots", "threading"] {
        let (summary, account, time) = collect(&root, &format!("{analysis} -k sampling=cycles"));
        assert!(summary.contains("cycles at") && time.weight("main") > 0, "{summary}");
        assert_near(&format!("{analysis}: {time:?}"), time.total() as f64, account, 0.25);
    }
    let (summary, account, time) = collect(&user, "hotspots -k sampling=cycles");
    assert!(summary.contains("cycles at"), "{summary}");
    // There is no lower bound: on a busy host, the emulated timer misses most of its ticks.
    assert!(time.weight("main") > 0 && sampled(&time) < 0.5 * account, "{account}: {time:?}");
}

/// The emulated core has a cycle each nanosecond and seven counters. Its kernel is older than 6.6.
#[test]
fn shared_counters_two_kinds_of_core_and_energy_add_up() {
    let (host, machine) = (host(), unthrottled_machine());
    let root = machine.root_target();
    let app = machine.install(&fixture("hotspots/split.c"));
    let pin = machine.install(&fixture("hotspots/pin.c"));
    let collect = |arguments: &[&str]| host.run(&[&["collect", "-t", &root], arguments].concat());
    let total = |metric: &str| host.folded(&["--metric", metric]).total() as f64;

    let summary = collect(&["hw-events", "-k", "events=cycles,task-clock", "--frequency", "100", "--", &app]);
    assert!(!summary.success().stderr.contains("precise"));
    assert_near("cycles", total("cycles"), total("task-clock"), 0.1);
    collect(&["hw-events", "-k", "events=cycles:pp", "--", &app]).failure(1, &["no precise sampling"]);

    // Ten spellings of the cycles event.
    let names = Vec::from_iter((2..12).map(|digits| format!("r{:0digits$x}", 0x11)));
    let events = format!("events=task-clock,{}", names.join(","));
    let summary = collect(&["hw-events", "-k", &events, "--frequency", "20", "--", &app]).success().stderr;
    assert!(summary.contains("is scaled up"), "{summary}");
    names.iter().for_each(|name| assert_near(name, total(name), total("task-clock"), 0.25));

    let kind = machine.run("cat /sys/bus/event_source/devices/armv8*/type");
    let mut files = clock_pmu("power", &[("energy-pkg", "", 1e-9)]);
    let more = [("power/cpumask", "0-1"), ("big/cpus", "0"), ("little/cpus", "1")];
    let kinds = ["big/type", "little/type"].map(|path| (path, kind.trim()));
    files.extend(more.into_iter().chain(kinds).map(|(path, text)| (path.to_owned(), text.to_owned())));
    machine.run(&event_sources(&files));
    let on_both = format!("{pin} 0 {app}; {pin} 1 {app}");
    collect(&[
        "hw-events",
        "-k",
        "events=cycles,task-clock",
        "--frequency",
        "100",
        "--",
        "sh",
        "-c",
        &on_both,
    ])
    .success();
    assert_near("cycles on both kinds", total("cycles"), total("task-clock"), 0.1);
    let summary = collect(&["-k", "sampling=cycles", "--frequency", "100", "--", "sh", "-c", &on_both])
        .success()
        .stderr;
    assert!(summary.contains("cycles at"), "{summary}");
    for cpu in ["cpu=0", "cpu=1"] {
        assert!(host.folded(&["--filter", cpu]).weight("spin") > 0, "{cpu}: {summary}");
    }

    collect(&["performance-snapshot", "--", "sleep", "1"]).success();
    assert!(figure(&host, "cycles")["unavailable"].as_str().unwrap().contains("Linux 6.6"));
    // Each of the two packages takes a joule a second.
    assert!((2.0..60.0).contains(&figure(&host, "package energy")["value"].as_f64().unwrap()));
}
