//! `memory-access`, on programs whose slow data and shared lines are known from their source.

use std::io::Write;
use std::process::{Command, Stdio};

use farprof_testkit::{Host, SshTarget, Viewer, browse, output};
use serde_json::Value;

use crate::attach::record_with;
use crate::ladder::without_perf;
use crate::threading::{report, rows};
use crate::{fixture, host};

fn collect(target: &SshTarget, arguments: &[&str]) -> (Host, String) {
    let host = host();
    let summary = host.collect(target, &[&["memory-access"], arguments].concat()).success().stderr;
    (host, summary)
}

/// Of the access-time within `function`, the share whose `key` has `text` in it.
fn share(host: &Host, function: &str, key: &str, text: &str) -> f64 {
    let table =
        report(host, &format!("hotspots --metric access-time --group-by {key} --filter function={function}"));
    let rows = table["rows"].as_array().unwrap().iter();
    let fitting = rows.filter(|row| row[key].as_str().is_some_and(|value| value.contains(text)));
    let part: f64 = fitting.map(|row| row["access-time"]["self"].as_f64().unwrap()).sum();
    part / table["metrics"][0]["total"].as_f64().unwrap()
}

#[test]
fn slow_accesses_are_charged_to_their_objects() {
    let target = SshTarget::start();
    for level in ["-O2", "-O0 -no-pie"] {
        let program = fixture("access/objects.c").flags(level).build_on(&target);
        let (host, summary) = collect(&target, &["--", &program, "200"]);
        let mut expected = vec![
            ("chase_list", "heap:make_nodes@objects.c:"),
            ("chase_keys", "heap:make_nodes@objects.c:"),
            ("chase_unrolled", "heap:make_nodes@objects.c:"),
            ("chase_array", "heap:make_array@objects.c:"),
            ("chase_global", "big_global"),
            ("chase_file", "/mapped.bin"),
            ("chase_stack", "[stack]"),
        ];
        if level == "-O2" {
            expected.extend([("reuse_first", "heap:reuse_first@"), ("reuse_second", "heap:reuse_second@")]);
            assert!(share(&host, "chase_list", "data-field", "node.next") > 0.85);
            assert!(share(&host, "chase_keys", "data-field", "node.key") > 0.85);
            let time = |metric: &str| host.folded(&["--metric", metric]).weight("divide") as f64;
            assert!(time("access-time") < 0.15 * time("cpu-time"), "{summary}");
        }
        for (function, object) in expected {
            let share = share(&host, function, "data-object", object);
            assert!(share > 0.85, "{level}: {function} has {share} in {object}\n{summary}");
        }
        assert!(!summary.contains("sharing"), "{summary}");
        assert!(host.folded(&["--filter", "data-object=make_array"]).share("chase_array") > 0.5);

        // Neither an address of the process nor an index into a large object is stored.
        let labels =
            report(&host, "hotspots --group-by cache-line,data-field --filter function=chase_global");
        assert!(labels["rows"].as_array().unwrap().len() < 20, "{labels}");
        let labels = report(&host, "hotspots --group-by cache-line,data-field,data-object").to_string();
        assert!(
            labels
                .split("0x")
                .skip(1)
                .all(|rest| rest.find(|next: char| !next.is_ascii_hexdigit()) < Some(9))
        );
    }
}

/// The kind of the one finding, and each side as `FUNCTION writes FIELD`, in order.
fn finding(host: &Host) -> (Value, Vec<String>) {
    let data = report(host, "data");
    let [shared] = &data["sharing"].as_array().unwrap()[..] else { panic!("{data:#}") };
    let side = |user: &Value| {
        let verb = if user["writes"] == true { "writes" } else { "reads" };
        format!("{} {verb} {}", user["function"].as_str().unwrap(), user["data-field"].as_str().unwrap())
    };
    let mut sides = Vec::from_iter(shared["users"].as_array().unwrap().iter().map(side));
    sides.sort();
    (shared["sharing"].clone(), sides)
}

#[test]
fn false_sharing_is_told_from_true_and_padding_raises_no_alarm() {
    let target = SshTarget::start();
    let program = fixture("access/counters.c").build_on(&target);
    for (mode, kind, sides) in [
        ("fields", "false", ["count_hits writes stats.hits", "count_misses writes stats.misses"]),
        ("blocks", "false", ["count_hits writes tally.hits", "count_misses writes tally.misses"]),
        ("reader", "false", ["count_hits writes stats.hits", "watch_misses reads stats.misses"]),
        ("same", "true", ["count_hits writes stats.hits", "count_hits_too writes stats.hits"]),
    ] {
        let (host, summary) = collect(&target, &["--", &program, mode, "200"]);
        assert_eq!(finding(&host), (kind.into(), sides.map(String::from).into()), "{mode}");
        assert!(summary.to_lowercase().contains(&format!("{kind} sharing of")), "{summary}");
    }
    let (host, summary) = collect(&target, &["--", &program, "padded", "200"]);
    let lines = report(&host, "hotspots --group-by cache-line,sharing");
    assert!(
        rows(&lines, "cache-line", "stats+0x0").chain(rows(&lines, "cache-line", "stats+0x80")).count() == 2
    );
    assert!(
        !summary.contains("sharing") && !lines.to_string().contains("\"sharing\":\""),
        "{summary}{lines}"
    );
}

#[test]
fn data_is_named_later_from_a_debug_file_and_in_a_shared_copy() {
    let (host, target) = (host(), SshTarget::start());
    let built = fixture("access/counters.c").build_in(host.directory());
    output(Command::new("strip").arg(&built).arg("-o").arg(target.path("stripped")));
    host.collect(&target, &["memory-access", "--", &target.absolute("stripped"), "fields", "200"]).success();
    assert!(finding(&host).1.iter().all(|side| side.contains(" writes stripped+0x")));
    host.run(&["finalize", "--search-dir", "."]).success();
    host.run(&["export", "--format", "farprof", "-o", "copy.farprof"]).success();
    assert_eq!(finding(&host).1, ["count_hits writes stats.hits", "count_misses writes stats.misses"]);
    assert_eq!(report(&host, "data -r copy.farprof"), report(&host, "data -r r000macc.farprof"));
}

#[test]
fn a_running_process_has_its_blocks_named_only_once_it_is_joined() {
    for (target, options, object) in [
        (SshTarget::start(), &[][..], "tally.hits of ["),
        (SshTarget::builder().root().start(), &["--intrusive"], "tally.hits of heap:make_tally@"),
    ] {
        let mut command = target.command(fixture("access/counters.c").build_on(&target));
        let mut program = command.args(["blocks", "200", "wait"]).stdin(Stdio::piped()).spawn().unwrap();
        let pid = program.id().to_string();
        farprof_testkit::wait_until("it waits", || {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().split('\0').nth(1)
                == Some("blocks")
        });
        let (summary, _) = record_with(
            |host| host.collect_command(&target, &[&["memory-access", "--pid", &pid], options].concat()),
            || {
                writeln!(program.stdin.as_ref().unwrap()).unwrap();
                assert!(program.wait().unwrap().success());
            },
        );
        assert!(summary.contains("False sharing of") && summary.contains(object), "{summary}");
    }
}

#[test]
fn vtunes_spelling_and_the_page_show_the_same_finding() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("access/counters.c").build_on(&target);
    let collect = |knobs: &str| {
        let line = format!(
            "-target-system=ssh:{} -collect memory-access {knobs} -- {program} blocks 200",
            SshTarget::HOST
        );
        let mut command = host.command(&Vec::from_iter(line.split(' ')));
        let printed =
            farprof_testkit::Outcome::of(command.env("FARPROF_SSH", target.ssh_command())).success();
        printed.stdout + &printed.stderr
    };
    let summary = collect("-knob analyze-mem-objects=true -knob mem-object-size-min-thres=64");
    assert!(summary.contains("Top Memory Objects") && summary.contains("False sharing of"), "{summary}");
    let objects = host.run(&["-report", "hotspots", "-group-by", "memory-object"]).success().stdout;
    assert!(objects.contains("Memory Access Time") && objects.contains("heap:make_tally@"), "{objects}");
    for knob in ["-knob mem-object-size-min-thres=1024", "-knob analyze-mem-objects=false"] {
        let summary = collect(knob);
        assert!(summary.contains("False sharing of") && !summary.contains("heap:make_tally"), "{summary}");
    }

    let viewer = Viewer::start(host.command(&["view", "r000macc"]));
    browse("data.js", &[&viewer.url, env!("CARGO_BIN_EXE_farprof"), host.directory().to_str().unwrap()]);
}

/// Page faults have addresses as the processor's samples do, and need no PMU.
#[test]
fn precise_events_and_their_import_name_the_same_objects() {
    let target = SshTarget::start();
    let program = fixture("access/objects.c").build_on(&target);
    let faults = |host: &Host, object: &str| {
        let table = report(host, "hotspots --metric access-count --group-by data-object");
        let row = table["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["data-object"].as_str().unwrap().contains(object));
        row.map_or(0, |row| row["access-count"]["self"].as_u64().unwrap())
    };
    // The file's copy takes a fault for each of its 8,192 pages. The others may get huge pages.
    let (live, _) = collect(&target, &["-k", "events=page-faults/period=64/", "--", &program, "0"]);
    assert!(
        faults(&live, "/mapped.bin").abs_diff(128) <= 4
            && faults(&live, "heap:make_array@") + faults(&live, "big_global") > 0
    );

    let host = host();
    fixture("access/objects.c").build_in(host.directory());
    let script = "perf record -q -N --no-bpf-event -e page-faults -c 64 -d -W -o perf.data ./objects 0 &&
                  perf report -i perf.data --mem-mode --stdio -n --sort dso_daddr";
    let perfs = output(Command::new("sh").args(["-c", script]).current_dir(host.directory()));
    let line = perfs.lines().find(|line| line.contains("mapped.bin")).expect(&perfs);
    host.run(&["import", "perf.data"]).success();
    assert_eq!(line.split_whitespace().nth(1), Some(&*faults(&host, "/mapped.bin").to_string()), "{perfs}");
}

#[test]
fn what_cannot_work_says_why() {
    let (host, target) = (host(), SshTarget::start());
    host.collect(&without_perf().start(), &["memory-access", "--", "true"])
        .failure(1, &["cannot use perf events"]);
    let precise = host.collect(&target, &["memory-access", "-k", "precise=true", "--", "true"]);
    let devices = std::path::Path::new("/sys/bus/event_source/devices");
    if !["cpu", "cpu_core", "ibs_op"].iter().any(|pmu| devices.join(pmu).exists()) {
        precise.failure(1, &["no PEBS, IBS or SPE", "needs no PMU"]);
    }
    host.collect(&target, &["-r", "cpu.farprof", "--", "true"]).success();
    host.run(&["report", "data", "-r", "cpu.farprof"]).failure(2, &["collect memory-access"]);

    let program = fixture("access/counters.c").flags("-static").build_on(&target);
    let (_, summary) = collect(&target, &["--", &program, "blocks", "200"]);
    assert!(summary.contains("linked statically") && summary.contains("False sharing of"), "{summary}");
}
