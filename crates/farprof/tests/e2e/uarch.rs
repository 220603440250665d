//! `uarch-exploration`, and events by their vendors' names.

use std::fs;

use farprof_testkit::{Host, Machine, SshTarget};
use serde_json::{Value, json};

use crate::doctor::entry;
use crate::events::{json, row};
use crate::{fixture, host};

pub const TABLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/events/tables");
const HIDE_PMUS: &str = "mount -t tmpfs -o mode=755 none /sys/bus/event_source/devices";

/// It passes for a Skylake, whose PMU has the type of software events. In `TABLES`, its cycles are page faults.
pub fn stand_in() -> SshTarget {
    let target = SshTarget::start();
    let cpuinfo = "processor : 0\nvendor_id : GenuineIntel\ncpu family : 6\nmodel : 85\nstepping : 4\n";
    let cpuinfo = target.write("cpuinfo", cpuinfo);
    target.run_as_root(&format!(
        "mount --bind {cpuinfo} /proc/cpuinfo; {HIDE_PMUS}; cd /sys/bus/event_source/devices; mkdir cpu; echo 1 >cpu/type"
    ));
    target
}

#[track_caller]
fn assert_node(tree: &Value, node: &str, truth: f64, within: f64) {
    let found = row(tree, "node", node);
    assert!(
        found["value"].as_f64().is_some_and(|value| (value - truth).abs() <= within),
        "{found} is not {truth}"
    );
}

#[test]
fn software_events_give_a_small_tree_for_the_run_and_by_function() {
    let (host, target) = (host(), stand_in());
    let app = fixture("events/faults.c").build_on(&target);
    let summary =
        host.collect(&target, &["uarch-exploration", "--event-tables", TABLES, "--", &app]).success().stderr;
    for phrase in [
        "backend-bound 60.0% > memory-bound 50.",
        "> dtlb-load 20.0%",
        "huge pages",
        "FAULTS.REFUSED",
        "report uarch",
    ] {
        assert!(summary.contains(phrase), "{phrase}: {summary}");
    }
    let tree = json(&host, &["uarch"]);
    assert_node(&tree, "memory-bound", 50.0, 0.5);
    assert_eq!(row(&tree, "node", "core-bound")["error"], Value::Null);
    let refused = row(&tree, "node", "heavy-operations");
    assert_eq!(
        (&refused["value"], &refused["unavailable"]),
        (&Value::Null, &json!("it never got a counter"))
    );

    // Of the 80,000 that memory-bound divides by, these functions take 30,000 and 10,000 faults.
    let mut by_function = json(&host, &["uarch", "--group-by", "function"]);
    by_function["rows"].as_array_mut().unwrap().retain(|row| row["function"] == "touch");
    assert_node(&by_function, "memory-bound", 50.0, 1.0);
    for (function, share) in [("touch_many", 37.5), ("touch_few", 12.5)] {
        let tree = json(&host, &["uarch", "--function", function]);
        assert_node(&tree, "memory-bound", share, 0.5);
        assert!(
            row(&tree, "node", "backend-bound")["error"]
                .as_f64()
                .is_some_and(|error| (1.0..20.0).contains(&error))
        );
    }

    // A node is a metric, in slots, and a filtered copy keeps it.
    let (slots, stalled) = (host.folded(&[]), host.folded(&["--metric", "Backend_Bound"]));
    assert!(slots.total().abs_diff(4 * 40_000) < 1600, "{slots:?}");
    assert!(stalled.weight("main;touch_many").abs_diff(72_000) < 1500, "{stalled:?}");
    host.run(&["export", "--format", "farprof", "--function", "touch_few", "-o", "copy.farprof"]).success();
    assert_node(&json(&host, &["uarch", "-r", "copy.farprof"]), "memory-bound", 12.5, 0.5);
}

#[test]
fn a_rotated_tree_reads_as_one_and_depth_limits_it() {
    let (host, target) = (host(), stand_in());
    let twice = format!("{0}; sleep 1.2; {0}", fixture("events/faults.c").build_on(&target));
    let options = ["--rotate", "1s", "-k", "depth=2", "-k", "function-depth=1", "-r", "part.farprof"];
    host.collect(
        &target,
        &[&["uarch-exploration", "--event-tables", TABLES], &options[..], &["--", "sh", "-c", &twice]]
            .concat(),
    )
    .success();
    let parts: Vec<_> = fs::read_dir(host.directory())
        .unwrap()
        .map(|part| format!("-r{}", part.unwrap().path().display()))
        .collect();
    let parts: Vec<_> = parts.iter().map(String::as_str).collect();
    let tree = json(&host, &[&["uarch"], &parts[..]].concat());
    assert!(parts.len() > 1 && tree["rows"].as_array().unwrap().len() == 5, "{tree}");
    assert_node(&tree, "memory-bound", 100.0, 0.1);
    let tree = json(&host, &[&["uarch", "--function", "touch_many"], &parts[..]].concat());
    assert_node(&tree, "backend-bound", 60.0, 1.0);
    assert_eq!(row(&tree, "node", "memory-bound")["unavailable"], "it was counted only for the whole run");
}

#[test]
fn vendors_names_come_from_the_tables_or_say_how_to_get_them() {
    let (host, target) = (host(), stand_in());
    let app = fixture("events/faults.c").build_on(&target);
    let sample = |tables: &[&str], events: &str| {
        host.collect(&target, &[&["hw-events", "-k", events], tables, &["--", &app]].concat())
    };
    sample(&["--event-tables", TABLES], "events=faults.minor:u,FAULTS.MINOR/period=100/").success();
    for metric in ["faults.minor:u", "FAULTS.MINOR/period=100/"] {
        assert!(host.folded(&["--metric", metric]).total().abs_diff(40_000) < 1000);
    }
    sample(&["--event-tables", TABLES], "events=FAULTS.MINER").failure(1, &["Did you mean `FAULTS.MINOR`"]);
    sample(&["--event-tables", TABLES], "events=FAULTS.MINOR:c999").failure(1, &["`:c999` is no modifier"]);
    sample(&["--event-tables", "absent"], "events=cycles").failure(2, &["absent is not a directory"]);

    // The command of the message fills the cache. This copy is as an editor on Windows would save it.
    let asked = sample(&[], "events=FAULTS.MINOR")
        .failure(1, &["git clone --depth 1 https://github.com/intel/perfmon "]);
    let cache = std::path::Path::new(
        asked.stderr.split(['`', ' ']).find(|word| word.ends_with("tables/perfmon")).unwrap(),
    );
    fs::create_dir_all(cache).unwrap();
    for file in fs::read_dir(TABLES).unwrap().map(Result::unwrap) {
        let text = fs::read_to_string(file.path()).unwrap().replace('\n', "\r\n");
        fs::write(cache.join(file.file_name()), format!("\u{feff}{text}")).unwrap();
    }
    let vtune = |words: &str| {
        let mut command = host.command(&[&format!("-target-system=ssh:{}", SshTarget::HOST)]);
        command.args(words.split(' ')).args(["--", &app]).env("FARPROF_SSH", target.ssh_command());
        farprof_testkit::Outcome::of(&mut command).success().stdout
    };
    assert!(vtune("-collect-with runsa -knob event-config=FAULTS.MINOR:sa=1000").contains("FAULTS.MINOR"));
    assert!(
        vtune("-collect uarch-exploration -knob collect-memory-bandwidth=true")
            .contains("backend-bound: 60.0%")
    );
    fs::write(cache.join("events.json"), "{\"Events\": [").unwrap();
    sample(&[], "events=FAULTS.MINOR").failure(1, &["cannot read the event table", "events.json", "line 1"]);
}

fn assert_refused(host: &Host, target: &SshTarget) {
    let marker = target.absolute("ran");
    host.collect(target, &["uarch-exploration", "--", "touch", &marker])
        .failure(1, &["no PMU", "collect memory-access", "report loops"]);
    assert!(!target.path("ran").exists() && fs::read_dir(host.directory()).unwrap().next().is_none());
    let findings = host.run(&["doctor", "-t", &target.exec_target(), "--format", "json"]).success().stdout;
    assert_eq!(entry(&findings, "analyses", "analysis", "uarch-exploration")["ready"], false);
}

#[test]
fn this_machine_gives_a_tree_if_it_has_a_pmu_and_is_refused_without_one() {
    let (host, target) = (host(), SshTarget::start());
    if ["cpu", "cpu_core"]
        .iter()
        .any(|pmu| fs::exists(format!("/sys/bus/event_source/devices/{pmu}")).unwrap())
    {
        let (own, app) = (crate::host(), fixture("events/calls.c").flags("-pthread").build_on(&target));
        let outcome = own.collect(&target, &["uarch-exploration", "--", &app, "2000"]);
        if !outcome.stderr.contains("has no top-down tree for") {
            outcome.success();
            // Its time goes to one chain of multiplications.
            assert_eq!(
                json(&own, &["uarch", "--function", "often"])["largest-branches"][0][0],
                "backend-bound"
            );
        }
        target.run_as_root(HIDE_PMUS);
    }
    assert_refused(&host, &target);
}

#[test]
fn an_arm_pmu_shares_its_counters_and_memory_controllers_give_bandwidth() {
    let (host, machine) = (host(), Machine::boot());
    let app = machine.install(&fixture("events/calls.c").flags("-pthread"));
    let collect = |options: &[&str], rounds| {
        let words = ["collect", "uarch-exploration", "-t", &machine.root_target(), "--frequency", "100"];
        host.run(&[&words, options, &["--", &app, rounds]].concat()).success().stderr
    };
    // Each count of the CPU clock, of which there is one a nanosecond, stands for two bytes.
    machine.run(
        "cd /sys/bus/event_source/devices; mkdir -p /tmp/pmus/uncore_imc_0/events; for pmu in *; do ln -s $(readlink -f $pmu) /tmp/pmus; done
         cd /tmp/pmus/uncore_imc_0; echo 1 >type; echo 0 >cpumask; echo config=0 >events/cas_count_read
         echo 1.9073486328125e-6 >events/cas_count_read.scale; mount -o bind /tmp/pmus /sys/bus/event_source/devices",
    );
    let summary = collect(&[], "300");
    assert!(
        summary.contains("backend-stalled-cycles") && summary.contains("telemetry-solution.git"),
        "{summary}"
    );
    let read = &json(&host, &[])["bandwidth"][0];
    assert!(read["mean"].as_f64().is_some_and(|mean| (1.8e9..2.2e9).contains(&mean)), "{read}");

    // Twelve events that all count cycles cannot be on the counters at once.
    let names = || (1..=12).map(|number| (number, format!("part_{number}")));
    let formula = |number, name| json!({"formula": format!("{number} * 5 * {name} / CPU_CYCLES"), "units": "percent of slots"});
    let events = names()
        .map(|(_, name)| name)
        .chain(["CPU_CYCLES".into()])
        .map(|name| (name, json!({"code": "0x11"})));
    let table = json!({
        "product_configuration": {"implementer": "0x0", "part_num": "0x51", "major_revision": 0, "minor_revision": 0, "num_slots": 8},
        "events": serde_json::Map::from_iter(events),
        "metrics": serde_json::Map::from_iter(names().map(|(number, name)| (name.clone(), formula(number, name)))),
        "methodologies": {"topdown_methodology": {"decision_tree": {"root_nodes": Vec::from_iter(names().map(|name| name.1))}}},
    });
    fs::write(host.directory().join("qemu.json"), table.to_string()).unwrap();
    collect(&["--event-tables", "."], "2500");
    let tree = json(&host, &["uarch"]);
    for number in 1..=12 {
        let node = format!("part-{number}");
        assert_node(&tree, &node, 5.0 * f64::from(number), 0.5 * f64::from(number));
        assert!(row(&tree, "node", &node)["error"].is_f64(), "{tree}");
    }
    assert!(host.folded(&["--metric", "part-12"]).weight("main;work") > 0);
}
