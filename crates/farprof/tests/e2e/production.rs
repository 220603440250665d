//! The flight recorder, rotation, and many targets in one result.

use std::fs;

use farprof_testkit::{Host, Outcome, SshTarget, wait_until};
use farprof_wire::{Decoded, RUN_SEGMENT, Record, SegmentDecoder};

use crate::running::*;
use crate::{fixture, host};

/// Each record of a result, with its source and segment.
fn records(host: &Host, result: &str) -> Vec<(u16, u32, Record)> {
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
fn many_targets_share_a_result_and_a_lost_one_spoils_nothing() {
    let (host, targets) = (host(), [SshTarget::start(), SshTarget::start()]);
    for target in &targets {
        target.run(&format!("ln -s {} app", fixture("hotspots/phases.c").build_on(target)));
    }
    let (steady, lost) = (targets[0].exec_target(), SshTarget::HOST);
    let list = format!("\u{feff}{steady}\r\n\r\n# down\r\nexec:false\r\n");
    fs::write(host.directory().join("list"), list).unwrap();
    let arguments = ["--targets", "list", "--cwd", "~", "--", "./app"];
    let collect = Running::start(host.collect_command(&targets[1], &arguments));
    let of =
        |name: &str| host.run(&["export", "--format", "folded", "--filter", &format!("host={name}")]).stdout;
    wait_until("the second target's samples", || of(lost).contains(";before"));
    targets[1].link().cut();
    targets[0].write("switch", "");
    wait_for_lines(&targets[0].path("after"), 1);
    targets[0].write("finish", "");
    collect.finish().failure(1, &["2 of 3 targets failed", "exec:false", "connection was lost"]);
    assert!(
        of(&steady).contains("main;after")
            && of(lost).contains("main;before")
            && !of(lost).contains("main;after")
    );
}

#[test]
fn a_target_that_never_answers_holds_nobody_up() {
    let host = host();
    // With the agent cached, the two that answer are ready at the same time.
    host.run(&["collect", "-r", "warm", "--", "true"]).success();
    let mut command = host.command(&["collect", "--login-timeout", "200"]);
    command.args(["-t", "exec:env A=1", "-t", "exec:sh -c 'sleep 200'", "-t", "exec:env A=2"]);
    fs::write(host.directory().join("input"), "shared").unwrap();
    command
        .args(["--", "sh", "-c", "echo $A $(cat)"])
        .stdin(fs::File::open(host.directory().join("input")).unwrap());
    let outcome = Outcome::of(&mut command).failure(1, &["1 of 3 targets failed", "not ready"]);
    let mut lines: Vec<_> = outcome.stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, ["1 shared", "2 shared"]);
    let mut ended = records(&host, "r000hs.farprof");
    ended.retain(|(_, segment, record)| *segment == RUN_SEGMENT && matches!(record, Record::End { .. }));
    ended.sort_by_key(|(source, ..)| *source);
    assert_eq!(ended.iter().map(|(source, ..)| *source).collect::<Vec<_>>(), [0, 2]);
}

#[test]
fn mpi_ranks_write_results_of_their_own() {
    let host = host();
    let app = fixture("hotspots/split.c").build_in(host.directory());
    let mut command = std::process::Command::new("mpiexec.hydra");
    command.envs(host.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args([
        "-launcher",
        "fork",
        "-hosts",
        "localhost",
        "-n",
        "2",
        env!("CARGO_BIN_EXE_farprof"),
        "collect",
        "--",
    ]);
    // The launcher talks to each rank over a descriptor that it inherits.
    command.args(["sh", "-c", "test -S /proc/self/fd/$PMI_FD && exec $0"]).arg(app);
    Outcome::of(command.current_dir(host.directory())).success();
    assert_eq!(results(&host), ["r000hs.rank0.farprof", "r000hs.rank1.farprof"]);
    let both = ["-r", "r000hs.rank0.farprof", "-r", "r000hs.rank1.farprof", "--filter", "host=rank1"];
    assert!(host.folded(&both).weight("main;parse") > 0);
}
