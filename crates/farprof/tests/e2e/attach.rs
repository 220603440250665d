//! Attaching to processes that run already, and leaving them as they were.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use farprof_testkit::{Folded, Host, Outcome, SshTarget, wait_until};

use crate::ladder::without_perf;
use crate::{fixture, host};

/// A running service.c.
struct Service(Child, BufReader<ChildStdout>);

impl Service {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut service = Self(child, output);
        service.expect("ready\n");
        service
    }

    fn on(target: &SshTarget) -> Self {
        Self::start(&mut target.command(fixture("hotspots/service.c").build_on(target)))
    }

    fn expect(&mut self, expected: &str) {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        assert_eq!(line, expected);
    }

    fn tell(&mut self, order: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{order}").unwrap();
        self.expect("done\n");
    }

    fn pid(&self) -> String {
        self.0.id().to_string()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.wait();
    }
}

/// Records for as long as `work` takes, and gives the summary and the stacks.
pub fn record_with(command: impl FnOnce(&Host) -> Command, work: impl FnOnce()) -> (String, Folded) {
    let host = host();
    let mut collect = command(&host).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("recording has begun", || {
        collect.try_wait().unwrap().is_some() || host.run(&["report", "summary"]).stdout.contains(" Hz")
    });
    work();
    host.run(&["control", "stop"]);
    let summary = Outcome::from(collect.wait_with_output().unwrap()).success().stderr;
    (summary, host.folded(&[]))
}

fn record(target: &SshTarget, arguments: &[&str], work: impl FnOnce()) -> (String, Folded) {
    record_with(|host| host.collect_command(target, arguments), work)
}

/// Each piece of work burns 300 ms, of which a loaded machine may lose some samples.
#[track_caller]
fn assert_seen_once(folded: &Folded, frames: &str) {
    assert!((150e6..450e6).contains(&(folded.weight(frames) as f64)), "{frames}: {folded:#?}");
}

#[test]
fn a_thousand_threads_and_those_that_start_meanwhile_are_followed() {
    let target = SshTarget::builder().before_login("ulimit -Sn 1024").start();
    let mut service = Service::on(&target);
    service.tell("idle 1000");
    service.tell("churn");
    let (summary, folded) = record(&target, &["--pid", &service.pid()], || {
        service.tell("work");
        service.tell("late");
    });
    assert!(!summary.contains("busiest"), "{summary}");
    assert_seen_once(&folded, "sleeper;in_sleeper");
    assert_seen_once(&folded, "relay;in_latecomer");
    service.tell("burn");
}

#[test]
fn a_hard_limit_on_files_is_named_and_no_time_goes_missing() {
    let target = SshTarget::builder().before_login("ulimit -n 1024").start();
    let mut service = Service::on(&target);
    service.tell("idle 1000");
    let (summary, folded) = record(&target, &["--pid", &service.pid()], || {
        service.tell("work");
        service.tell("burn");
    });
    assert!(summary.contains("1024 open files"), "{summary}");
    assert_seen_once(&folded, "main;in_main");
    assert!(folded.total() > 550_000_000, "{folded:#?}");
}

#[test]
fn a_replaced_program_and_a_deleted_library_keep_their_own_names() {
    let target = SshTarget::start();
    let mut service = Service::on(&target);
    let library = fixture("hotspots/plugin.c").flags("-shared -fPIC -DNAME=alpha").build_on(&target);
    service.tell(&format!("load {library}"));
    target.run("rm service plugin");
    fixture("hotspots/split.c").name("service").build_on(&target);
    fixture("hotspots/plugin.c").flags("-shared -fPIC -DNAME=omega").build_on(&target);
    let (_, folded) = record(&target, &["--pid", &service.pid()], || {
        service.tell("burn");
        service.tell("call");
    });
    assert_seen_once(&folded, "main;in_main");
    // An ordinary user can reach only the library's loaded part, which names its exports.
    assert_seen_once(&folded, "main;work");
    assert_eq!(folded.weight("omega"), 0, "{folded:#?}");
}

#[test]
fn a_process_in_a_chroot_and_a_container_is_named_from_its_own_files() {
    let target = SshTarget::builder().root().start();
    let app = fixture("hotspots/service.c").flags("-static").name("jailed-service").build_on(&target);
    target.run("mkdir jail");
    let jail = target.absolute("jail");
    let enter = format!("mount -t tmpfs tmpfs {jail}; mv {app} {jail}; exec chroot {jail} /jailed-service");
    let mut service = Service::start(target.root_command("unshare").args(["-mpf", "sh", "-ec", &enter]));
    let (summary, folded) = record(&target, &["--process", "jailed-service"], || service.tell("burn"));
    assert!(summary.contains("attaching to jailed-service"), "{summary}");
    assert_seen_once(&folded, "main;in_main");
}

#[test]
fn every_match_of_a_name_is_listed_and_another_users_is_skipped() {
    let target = SshTarget::start();
    let name = format!("service-of-test-{}", std::process::id());
    let app = fixture("hotspots/service.c").name(&name).build_on(&target);
    let mut own = [(); 2].map(|()| Service::start(&mut target.command(&app)));
    let roots = Service::start(&mut target.root_command(&app));
    let (summary, folded) =
        record(&target, &["--process", &name], || own.iter_mut().for_each(|service| service.tell("burn")));
    assert!(own.iter().all(|service| summary.contains(&format!("({})", service.pid()))), "{summary}");
    assert!(summary.contains(&format!("Process {} is not sampled", roots.pid())), "{summary}");
    assert!(folded.weight("main;in_main") > 400_000_000, "{folded:#?}");

    host().collect(&target, &["--pid", &roots.pid()]).failure(1, &["another user's", "--sudo"]);
    host().collect(&target, &["--process", "no-such-name"]).failure(1, &["no process named no-such-name"]);
    host().collect(&target, &["--pid", "4194304"]).failure(1, &["no process has pid"]);
}

#[test]
fn a_running_process_is_stopped_only_with_intrusive() {
    let target = without_perf().start();
    let mut service = Service::on(&target);
    service.tell("idle 300");
    let pid = service.pid();
    host().collect(&target, &["--pid", &pid]).failure(1, &["--intrusive", "seccomp"]);
    let (_, folded) = record(&target, &["--pid", &pid, "--intrusive"], || service.tell("work"));
    assert!(folded.weight("sleeper;in_sleeper") > 0, "{folded:#?}");
    assert!((280e6..400e6).contains(&(folded.total() as f64)), "{folded:#?}");
    assert!(fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0\n"));
    service.tell("burn");
}

/// The `Cpus_allowed_list` of each thread of the target's agent.
fn agents_cpus(target: &SshTarget) -> Vec<String> {
    let namespace = fs::read_link(target.path("/").parent().unwrap().join("ns/mnt")).unwrap();
    let agents = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(|process| {
        fs::read_link(process.join("ns/mnt")).is_ok_and(|own| own == namespace)
            && fs::read_link(process.join("exe"))
                .is_ok_and(|program| program.to_string_lossy().contains("/.cache/farprof-"))
    });
    let threads =
        agents.flat_map(|process| fs::read_dir(process.join("task")).into_iter().flatten().flatten());
    let statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    statuses
        .filter_map(|status| Some(status.split_once("Cpus_allowed_list:\t")?.1.lines().next()?.into()))
        .collect()
}

#[test]
fn the_agent_keeps_off_the_cpu_that_a_thread_polls_on() {
    let target = SshTarget::builder().before_login("taskset -pc 0,1 $$ >/dev/null").start();
    let mut service = Service::on(&target);
    let (_, folded) = record(&target, &["--pid", &service.pid(), "--cpu", "1"], || {
        service.tell("poll 1");
        wait_until("the agent has moved", || {
            let cpus = agents_cpus(&target);
            cpus.len() >= 3 && cpus.iter().all(|list| list == "0")
        });
        service.tell("burn");
    });
    assert!(folded.weight("busy_poll") > 0, "{folded:#?}");
    host().collect(&target, &["--pid", &service.pid(), "--cpu", "4000"]).failure(1, &["no online CPU 4000"]);
}
