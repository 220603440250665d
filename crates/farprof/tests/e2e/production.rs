//! The flight recorder and rotation.

use std::fs;

use farprof_testkit::{Host, SshTarget, wait_until};
use farprof_wire::{Decoded, Record, SegmentDecoder};

use crate::running::*;
use crate::{fixture, host};

/// Each record of a result, with its source and segment.
pub fn records(host: &Host, result: &str) -> Vec<(u16, u32, Record)> {
    let bytes = fs::read(host.directory().join(result)).unwrap();
    let mut found = Vec::new();
    for chunk in farprof_wire::chunks(&bytes).unwrap().map(Result::unwrap) {
        if let Ok(Decoded::Records(records)) = SegmentDecoder::default().decode(&chunk) {
            found.extend(records.into_iter().map(|record| (chunk.source, chunk.segment, record)));
        }
    }
    found
}

#[test]
fn keep_last_forgets_the_start() {
    let host = host();
    let app = fixture("hotspots/phases.c").build_in(host.directory());
    let collect =
        Running::start(host.command(&["collect", "--keep-last", "1s", "--", app.to_str().unwrap()]));
    wait_for_lines(&host.directory().join("before"), 1);
    fs::write(host.directory().join("switch"), "").unwrap();
    wait_for_lines(&host.directory().join("after"), 1);
    wait_until("the start to be dropped", || {
        let stacks = host.run(&["export", "--format", "folded"]).stdout;
        stacks.contains(";after") && !stacks.contains(";before")
    });
    collect.signal("TERM");
    collect.finish().failure(0, &["--keep-last"]);
    assert!(host.folded(&[]).weight("main;after") > 0);
    assert_eq!(results(&host), ["r000hs.farprof"]);
}

#[test]
fn rotation_keeps_whole_results_with_no_gap() {
    let host = host();
    let app = fixture("hotspots/phases.c").build_in(host.directory());
    let arguments =
        ["collect", "-r", "web.farprof", "--rotate", "1s", "--keep", "3", "--", app.to_str().unwrap()];
    let collect = Running::start(host.command(&arguments));
    wait_until("a fifth result", || results(&host).iter().any(|name| name.as_str() >= "web-000004"));
    host.run(&["control", "stop", "-r", "web.farprof"]).success();
    collect.finish().success();

    let names = results(&host);
    assert!(names.len() == 3 && names[0] != "web-000000.farprof", "{names:?}");
    let span = |name: &String| {
        let (mut start, mut end) = (None, None);
        for (.., record) in records(&host, name) {
            match record {
                Record::SegmentStart { time } => start = start.or(Some(time)),
                Record::End { time } => end = Some(time),
                _ => {}
            }
        }
        (start.unwrap(), end.unwrap())
    };
    let spans: Vec<_> = names.iter().map(span).collect();
    assert!(spans.windows(2).all(|pair| pair[0].1 == pair[1].0), "{spans:?}");
    assert!(host.folded(&["-r", &names[0]]).weight("main;before") > 0);
    host.run(&arguments).failure(1, &["already exists"]);
}

#[test]
fn a_detached_recording_outlives_the_link_and_is_fetched_later() {
    let (host, target) = (host(), SshTarget::start());
    let process = Running::start(target.command(fixture("hotspots/phases.c").build_on(&target)));
    wait_for_lines(&target.path("before"), 1);
    let arguments = ["--detach", "--keep-last", "10m", "-d", "200", "--pid", &process.pid()];
    let started = host.collect(&target, &arguments).success().stderr;
    target.link().cut();
    assert!(results(&host).is_empty());
    let control = |words: &[&str]| {
        let reach = ["control", "-t", SshTarget::HOST, "--ssh-command", &target.ssh_command()];
        host.run(&[&reach, words].concat())
    };
    assert!(control(&["status"]).success().stdout.starts_with("recording: pid "));

    wait_for_more_lines(&target.path("before"), 1);
    target.run(started.trim().rsplit("  ").next().unwrap());
    target.write("switch", "");
    wait_for_lines(&target.path("after"), 1);
    control(&["snapshot", "-r", "now.farprof"]).success();
    let frozen = host.folded(&["-r", "now-frozen1.farprof"]);
    assert!(frozen.weight("before") > 0 && frozen.weight("after") == 0);
    assert!(host.folded(&["-r", "now.farprof"]).weight("after") > 0);

    control(&["stop", "-r", "now.farprof"]).failure(1, &["already exists"]);
    control(&["stop", "-r", "all.farprof"]).success();
    assert!(host.folded(&["-r", "all.farprof"]).weight("main;before") >= frozen.weight("main;before"));
    assert!(records(&host, "all.farprof").iter().any(|(.., record)| matches!(record, Record::End { .. })));
    control(&["status"]).failure(1, &["no detached recording"]);
    assert!(is_running(&process.pid()));
}

#[test]
fn a_detached_launch_ends_by_itself_and_waits_to_be_fetched() {
    let host = host();
    let app = fixture("hotspots/split.c").build_in(host.directory());
    host.run(&["collect", "--detach", "-d", "200", "--", "./absent"]).failure(1, &["no such file"]);
    let started =
        host.run(&["collect", "--detach", "-d", "200", "--", app.to_str().unwrap()]).success().stderr;
    let id = started.lines().find_map(|line| Some(line.split_once("detached as ")?.1)).unwrap();
    wait_until("the recording to end", || {
        host.run(&["control", "status", "--id", id]).stdout.starts_with("ended: ")
    });
    host.run(&["control", "stop", "--id", id]).success();
    assert!(host.folded(&[]).share("main;parse;spin") > 0.3);
}

#[test]
fn a_detached_recording_can_have_sudo() {
    let (host, target) = (host(), SshTarget::start());
    target.run_as_root("echo 'tester ALL=(root) NOPASSWD: ALL' >/etc/sudoers.d/tester");
    let mut of_root = target.root_command("env");
    of_root.args(["-C", &target.home(), &fixture("hotspots/phases.c").build_on(&target)]);
    let process = Running::start(of_root);
    let pid = wait_for_lines(&target.path("before"), 1);
    host.collect(&target, &["--sudo", "--detach", "-d", "200", "--pid", pid.trim()]).success();
    target.link().cut();
    wait_for_more_lines(&target.path("before"), 2);
    host.run(&["control", "stop", "-t", SshTarget::HOST, "--ssh-command", &target.ssh_command()]).success();
    assert!(host.folded(&[]).weight("main;before") > 200_000_000);
    assert_eq!(target.run("find ~/.cache -user root"), "");
    assert!(is_running(&process.pid()));
}
