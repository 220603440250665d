//! Whatever breaks, the result reads up to the break, and the target is left as it was found.

use farprof_testkit::{Host, SshTarget, wait_until};

use crate::running::*;
use crate::{fixture, host};

fn wait_for_names(host: &Host) {
    wait_until("named samples", || {
        host.run(&["export", "--format", "folded"]).stdout.contains("main;before")
    });
}

fn has_agent(target: &SshTarget) -> bool {
    target.processes().iter().any(|process| process.words.first().is_some_and(|path| path.contains("agent")))
}

/// `damage` breaks a run of a launched program, and checks how farprof ends.
fn survives(damage: impl FnOnce(&SshTarget, Running)) {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/phases.c").build_on(&target);
    let collect = Running::start(host.collect_command(&target, &["--", &app]));
    let program = wait_for_lines(&target.path("before"), 1);
    wait_for_names(&host);
    assert!(has_agent(&target));
    // A stopped program burns no CPU while the link times out, and must be ended all the same.
    target.run(&format!("kill -STOP {program}"));
    damage(&target, collect);
    wait_until("the target to be clean", || !has_agent(&target) && !is_running(&program));
    assert!(host.folded(&[]).weight("main;before") > 0);
}

#[test]
fn a_cut_link() {
    survives(|target, collect| {
        target.link().cut();
        collect.finish().failure(1, &["connection was lost"]);
    });
}

#[test]
fn a_hung_link() {
    survives(|target, collect| {
        target.link().hang();
        collect.finish().failure(1, &["nothing arrived for 30 s"]);
    });
}

#[test]
fn a_killed_host() {
    survives(|_, collect| drop(collect));
}

#[test]
fn an_attached_process_outlives_a_cut_link() {
    let (host, target) = (host(), SshTarget::start());
    let process = Running::start(target.command(fixture("hotspots/phases.c").build_on(&target)));
    wait_for_lines(&target.path("before"), 1);
    let collect = Running::start(host.collect_command(&target, &["--pid", &process.pid()]));
    wait_for_names(&host);
    target.link().cut();
    collect.finish().failure(1, &["connection was lost"]);
    wait_until("the agent to exit", || !has_agent(&target));
    target.run("touch switch finish");
    process.finish().success();
}
