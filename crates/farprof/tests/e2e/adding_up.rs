//! Levels and peaks over windows, rotations and ranks, and one figure for both summaries.

use std::process::Command;

use farprof_testkit::{Host, Outcome, Recording, SshTarget, Taken};
use farprof_wire::*;
use serde_json::Value;

use crate::running::results;
use crate::{fixture, host};

const SECOND: u64 = 1_000_000_000;
/// What memory/still.c holds.
const PEAK: u64 = 12_000_000;
const HELD: u64 = 4_000_000;

fn json(host: &Host, arguments: &[&str]) -> Value {
    serde_json::from_str(&host.run(&[&["report", "--format", "json"], arguments].concat()).success().stdout)
        .unwrap()
}

fn heap_lane(host: &Host, options: &[&str]) -> Vec<Value> {
    let timeline = json(host, &[&["timeline"], options].concat());
    let mut gauges = timeline["gauges"].as_array().unwrap().iter();
    let heap = gauges.find(|gauge| gauge["metric"]["name"] == "heap-bytes").expect("a lane for the heap");
    heap["bins"].as_array().unwrap().clone()
}

/// `name` is that of a rotation of memory/still.c, without its extension.
#[track_caller]
pub fn assert_series_of_still(host: &Host, name: &str) {
    for (metric, bytes) in [("peak-bytes", PEAK), ("leaked-bytes", HELD), ("alloc-bytes", PEAK)] {
        assert_eq!(host.folded(&["-r", name, "--metric", metric]).total(), bytes, "{metric}");
    }
    let summary = host.run(&["report", "-r", &format!("{name}.farprof")]).success().stdout;
    assert!(summary.contains("1 thread in 1 process") && !summary.contains("Warning"), "{summary}");
    let first = host.run(&["report", "-r", &format!("{name}-000000.farprof")]).success().stdout;
    assert!(!first.contains("not started") && first.contains("last snapshot"), "{first}");

    let lane = heap_lane(host, &["-r", name]);
    assert!(lane[60..98].iter().all(|level| *level == HELD), "{lane:?}");
    let window = ["-r", name, "--time-filter", "3.2:3.4"];
    assert_eq!(heap_lane(host, &window), vec![HELD; 100]);
    host.run(&[&["export", "--format", "farprof", "-o", "window.farprof"][..], &window].concat()).success();
    assert_eq!(heap_lane(host, &["-r", "window.farprof"]), vec![HELD; 100]);
}

#[test]
fn a_rotated_series_has_one_peak_one_leak_and_a_level_throughout() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("memory/still.c").build_on(&target);
    host.collect(&target, &["memory-consumption", "--rotate", "1s", "-r", "still.farprof", "--", &program])
        .success();
    assert_series_of_still(&host, "still");
    assert!(heap_lane(&host, &["-r", "still-000003.farprof"]).contains(&HELD.into()));
    let early_leaks = host.folded(&["-r", "still", "--metric", "leaked-bytes", "--time-filter", ":3"]);
    assert_eq!(early_leaks.total(), HELD);
}

#[test]
fn a_level_goes_on_through_an_exec() {
    let (host, target) = (host(), SshTarget::start());
    let script = format!("sleep 1; exec {}", fixture("memory/still.c").build_on(&target));
    host.collect(&target, &["memory-consumption", "--", "sh", "-c", &script]).success();
    let levels = json(&host, &["summary"])["memory"]["levels"].take();
    assert_eq!(levels[0]["name"], "heap-bytes");
    let bins = levels[0]["bins"].as_array().unwrap().iter().map(|level| level.as_u64().unwrap());
    let held: Vec<_> = bins.skip_while(|level| *level < HELD).collect();
    assert!(held.len() > 10 && held[..held.len() - 2].iter().all(|level| *level >= HELD), "{levels}");
}

fn mpiexec(host: &Host, ranks: &str, arguments: &[&str]) {
    let mut command = Command::new("mpiexec.hydra");
    command.envs(host.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(["-launcher", "fork", "-hosts", "localhost", "-n", ranks, env!("CARGO_BIN_EXE_farprof")]);
    Outcome::of(command.args(arguments).args(["--", "true"]).current_dir(host.directory())).success();
}

fn hosts_of(host: &Host, options: &[&str]) -> Vec<Value> {
    let summary = json(host, &[&["summary"], options].concat());
    summary["sources"].as_array().unwrap().iter().map(|source| source["run"]["host"].clone()).collect()
}

#[test]
fn the_name_given_to_collect_reads_back_as_all_ranks() {
    let host = host();
    for name in ["file.farprof", "bare", "directory/"] {
        mpiexec(&host, "2", &["collect", "-r", name]);
        assert_eq!(hosts_of(&host, &["-r", name]), ["rank0", "rank1"], "{name}");
    }
    let alone = host.run(&["report", "-r", "file.rank1.farprof"]).success().stdout;
    assert!(alone.contains("1 of the job's 2 ranks"), "{alone}");

    mpiexec(&host, "2", &["-collect", "hotspots", "-r", "vtune"]);
    assert_eq!(hosts_of(&host, &["-r", "vtune"]), ["rank0", "rank1"]);
    mpiexec(&host, "2", &["-collect", "hotspots"]);
    for options in [&["-r", "vtune"][..], &[]] {
        let summary = host.run(&[&["-report", "summary"], options].concat()).success().stdout;
        assert_eq!(summary.matches("Collection and Platform Info").count(), 2, "{summary}");
    }
}

#[test]
fn a_larger_job_does_not_mix_its_ranks_with_an_earlier_jobs() {
    let host = host();
    mpiexec(&host, "1", &["collect"]);
    mpiexec(&host, "2", &["collect"]);
    assert_eq!(results(&host), ["r000hs.rank0.farprof", "r001hs.rank0.farprof", "r001hs.rank1.farprof"]);
    assert_eq!(hosts_of(&host, &[]), ["rank0", "rank1"]);
}

#[test]
fn both_summaries_give_the_same_figures() {
    let host = host();
    let recordings = [("a", 1), ("b", 2)].map(|(name, paused)| {
        let mut recording = Recording::on(name);
        recording.record(Record::Paused { time: 0, paused: true });
        recording.record(Record::Paused { time: paused * SECOND, paused: false });
        recording.record(Record::Loss { time: 0, kind: LossKind::Throttled, count: 3 });
        recording.add(&Taken { time: 3 * SECOND, ..Taken::of("main") });

        let calls = Metric { role: Role::Sparse, ..Metric::new(metrics::CALLS, Unit::Count) };
        let series =
            Series { name: "calls".into(), metrics: vec![calls.clone(), calls.floor()], spans: false };
        let series = recording.writer.add_series(series);
        recording.writer.sample(series, Sample::default(), &[500, 1]);
        recording.end(ProgramEnd::Exited(0));
        recording
    });
    std::fs::write(host.directory().join("two.farprof"), Recording::result_of(&recordings)).unwrap();
    let own = host.run(&["report", "summary"]).success().stdout;
    let vtune = host.run(&["-report", "summary", "-r", "two.farprof"]).success().stdout;
    for (in_own, in_vtune) in [
        ("paused for 2.00 s", "Paused Time: 2.000s"),
        ("2 threads", "Total Thread Count: 2"),
        ("6 bursts throttled", "6 bursts throttled"),
    ] {
        assert!(own.contains(in_own) && vtune.contains(in_vtune), "{own}\n{vtune}");
    }
    assert!(vtune.contains("Call Count: >=1,000"), "{vtune}");
}
