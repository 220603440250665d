//! `farprof doctor` says "ready" only of what works, and blames the right thing.

use farprof_testkit::{Outcome, SshTarget};
use serde_json::Value;

use crate::ladder::without_perf;
use crate::{fixture, host};

fn doctor(target: &SshTarget, arguments: &[&str]) -> Outcome {
    host().run(
        &[&["doctor", "-t", SshTarget::HOST, "--ssh-command", &target.ssh_command()], arguments].concat(),
    )
}

/// The entry of `list` whose `key` is `name`.
pub fn entry(findings: &str, list: &str, key: &str, name: &str) -> Value {
    let findings: Value = serde_json::from_str(findings).expect(findings);
    findings[list].as_array().unwrap().iter().find(|entry| entry[key] == name).expect(name).clone()
}

pub fn analyses_that_need_no_pmu() -> impl Iterator<Item = farprof_wire::Analysis> {
    farprof_wire::Analysis::ALL
        .into_iter()
        .filter(|analysis| *analysis != farprof_wire::Analysis::UarchExploration)
}

#[test]
fn every_analysis_is_ready_on_an_ordinary_login() {
    let target = SshTarget::start();
    let json = doctor(&target, &["--format", "json"]).success().stdout;
    for analysis in analyses_that_need_no_pmu() {
        let trial = entry(&json, "analyses", "analysis", analysis.name());
        assert!(trial["ready"] == true && trial["method"].is_string(), "{trial:#}");
    }
    assert_eq!(entry(&json, "abilities", "name", "perf events")["available"], true);

    let text = doctor(&target, &[]).success().stdout;
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    for expected in
        [kernel.trim(), "Hypervisor", "NUMA", "GPUs", &format!("uid {}", target.uid()), "hotspots"]
    {
        assert!(text.contains(expected), "{expected}: {text}");
    }
}

#[test]
fn a_filter_is_not_taken_for_the_paranoid_level() {
    let json = doctor(&without_perf().start(), &["--format", "json"]).success().stdout;
    assert_eq!(entry(&json, "analyses", "analysis", "hotspots")["method"], "ptrace");
    assert_eq!(entry(&json, "analyses", "analysis", "hw-events")["ready"], false);
    for ability in ["perf events", "kernel stacks", "whole system"] {
        assert_eq!(entry(&json, "abilities", "name", ability)["obstacle"]["cause"], "seccomp");
    }
}

#[test]
fn a_target_where_nothing_can_sample_is_not_ready() {
    let refused = [(libc::SYS_perf_event_open, libc::EACCES), (libc::SYS_ptrace, libc::EPERM)];
    let json = doctor(&SshTarget::builder().refusing(&refused).start(), &["--format", "json"])
        .failure(1, &[])
        .stdout;
    let trial = entry(&json, "analyses", "analysis", "hotspots");
    assert!(trial["ready"] == false && trial["failure"].as_str().unwrap().contains("seccomp"), "{trial:#}");
}

#[test]
fn the_process_list_says_which_need_sudo() {
    let target = SshTarget::start();
    let app = fixture("hotspots/service.c").name("listed\u{1b}[2J").build_on(&target);
    let start = |mut command: std::process::Command| {
        let mut child =
            command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
        child
    };
    let children = [start(target.command(&app)), start(target.root_command(&app))];
    let list: Value =
        serde_json::from_str(&doctor(&target, &["--processes", "--format", "json"]).success().stdout)
            .unwrap();
    let text = doctor(&target, &["--processes"]).success().stdout;
    assert!(text.contains("listed") && !text.contains('\u{1b}'), "{text}");
    for (mut child, (user, needs_sudo)) in children.into_iter().zip([("tester", false), ("root", true)]) {
        let found = list["processes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|process| process["pid"] == child.id())
            .unwrap();
        assert!(
            found["user"] == user && found["needs_sudo"] == needs_sudo && found["command"] == app,
            "{found:#}"
        );
        child.wait().unwrap();
    }
}
