//! `farprof control` on a running collection.

use std::fs;
use std::path::Path;

use farprof_testkit::SshTarget;

use crate::running::*;
use crate::{fixture, host};

#[test]
fn a_paused_start_records_only_what_follows_resume() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/phases.c").build_on(&target);
    let collect = Running::start(host.collect_command(&target, &["-r", "run", "--start-paused", "--", &app]));
    let control = |words: &[&str]| host.run(&[&["control", "-r", "./run"], words].concat()).success().stdout;
    let program = wait_for_lines(&target.path("before"), 1);
    target.write("switch", "");
    wait_for_lines(&target.path("after"), 1);
    control(&["mark", "warm"]);
    assert!(control(&["status"]).starts_with("paused: "));
    control(&["resume"]);
    assert!(control(&["status"]).starts_with("recording: "));
    wait_for_more_lines(&target.path("after"), 2);
    control(&["pause"]);
    control(&["mark", "idle"]);
    wait_for_more_lines(&target.path("after"), 2);
    control(&["stop"]);

    // The result is whole as soon as `stop` returns.
    let all = host.folded(&["-r", "run", "--metric", "samples"]);
    assert_eq!(all.weight("before"), 0);
    let between = host.folded(&["-r", "run", "--metric", "samples", "--time-filter", "warm:idle"]);
    assert!(between.weight("main;after") > 100 && between.total() == all.total(), "{between:?} {all:?}");
    assert!(!is_running(&program));
    collect.finish().success();
    host.run(&["control", "-r", "run", "pause"]).failure(1, &["no collection"]);
}

#[test]
fn resume_after_starts_by_itself_and_a_snapshot_is_whole() {
    let host = host();
    let app = fixture("hotspots/phases.c").build_in(host.directory());
    let collect =
        Running::start(host.command(&["collect", "--resume-after", "0.2", "--", app.to_str().unwrap()]));
    wait_for_lines(&host.directory().join("before"), 2);
    let snapshot = host.run(&["control", "snapshot"]).success().stdout;
    assert!(Path::new(snapshot.trim()).ends_with("r000hs-snapshot1.farprof"), "{snapshot}");
    let read = host.run(&["export", "--format", "folded", "-r", snapshot.trim()]).success();
    assert!(read.stdout.contains(";before") && !read.stderr.contains("cut off"), "{read:?}");
    for file in ["finish", "switch"] {
        fs::write(host.directory().join(file), "").unwrap();
    }
    collect.finish().success();
}

#[test]
fn another_user_cannot_control_it() {
    let target = SshTarget::start();
    let farprof = target.write("farprof", fs::read(env!("CARGO_BIN_EXE_farprof")).unwrap());
    let mut command = target.root_command(&farprof);
    command.args(["collect", "-r", "/tmp/run", "--", "sh", "-c", "echo $$ >/tmp/pid; exec sleep 200"]);
    command.env("XDG_CACHE_HOME", "/tmp");
    let collect = Running::start(command);
    let program = wait_for_lines(&target.path("/tmp/pid"), 1);
    farprof_testkit::Outcome::of(target.command(&farprof).args(["control", "stop", "-r", "/tmp/run"]))
        .failure(1, &["no collection"]);
    assert!(is_running(&program));
    target.run_as_root(&format!("{farprof} control stop -r /tmp/run"));
    collect.finish().success();
}
