//! `--debug-log`: what it says, what it must not hold, and what it costs when it is off.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use farprof_testkit::{Host, Outcome, PASSWORD, SshTarget, Terminal};

use crate::ladder::without_perf;
use crate::{fixture, host};

const PROCESSES: [&str; 4] = ["collector", "host", "supervisor", "symbolizer"];
const LOG: &str = "--debug-log=log";

#[derive(Debug)]
struct Log(String);

impl Log {
    /// Checks the file's mode, and the form of each line.
    fn of(host: &Host) -> Self {
        let path = host.directory().join("log");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let log = Self(fs::read_to_string(path).unwrap());
        for line in log.0.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            assert!(humantime::parse_rfc3339(words[0]).is_ok() && PROCESSES.contains(&words[1]), "{line}");
            assert!(!line.contains(char::is_control), "{line:?}");
        }
        log
    }

    /// The processes that said `phrase`.
    fn who_said(&self, phrase: &str) -> Vec<&str> {
        let lines = self.0.lines().filter(|line| line.contains(phrase));
        Vec::from_iter(BTreeSet::from_iter(lines.filter_map(|line| line.split_whitespace().nth(1))))
    }

    #[track_caller]
    fn assert_said(&self, process: &str, phrase: &str) {
        assert!(self.who_said(phrase).contains(&process), "{process} did not say `{phrase}`:\n{}", self.0);
    }

    #[track_caller]
    fn assert_all_started(&self) {
        assert_eq!(self.who_said("started: farprof"), PROCESSES, "{}", self.0);
    }
}

#[test]
fn all_four_processes_log_their_start_and_their_steps() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("hotspots/split.c").build_on(&target);
    host.collect(&target, &[LOG, "--", &app]).success();
    let log = Log::of(&host);
    log.assert_all_started();
    log.assert_said("host", "-T target.invalid SCRIPT");
    log.assert_said("host", "uploading agent-");
    log.assert_said("supervisor", "the program has ended with exit status: 0");
    log.assert_said("collector", "trying rings of");
    log.assert_said("symbolizer", "split: names at level");
    assert!(log.0.ends_with("ended with success\n"), "{}", log.0);

    // A run too short for a sample, on this machine, over an earlier file that others could read.
    fs::set_permissions(host.directory().join("log"), fs::Permissions::from_mode(0o644)).unwrap();
    host.run(&["collect", LOG, "--", "true"]).success();
    let log = Log::of(&host);
    log.assert_all_started();
    assert!(!log.0.contains("split"), "{}", log.0);
}

#[test]
fn a_refused_method_and_an_unreadable_debug_file_have_their_cause() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/split.c").flags("-g").build_on(&target);
    target.run(&format!(
        "objcopy --only-keep-debug {app} {app}.debug; objcopy -S --add-gnu-debuglink={app}.debug {app}
         chmod 0 {app}.debug"
    ));
    host.collect(&target, &[LOG, "--", &app]).success();
    let log = Log::of(&host);
    log.assert_said("collector", "on pid 0, CPU -1: Operation not permitted");
    log.assert_said("collector", "method ptrace");
    log.assert_said("symbolizer", "split.debug: Permission denied");
}

#[test]
fn it_holds_no_environment_value_argument_or_password() {
    let (host, target) = (host(), SshTarget::builder().sshd_config("SetEnv OF_LOGIN=secret-1").start());
    target.run_as_root("echo 'tester ALL=(root) ALL' >/etc/sudoers.d/tester");
    let script = "env # secret-2";
    let arguments = ["memory-consumption", LOG, "--sudo", "--env", "KEY=secret-3", "--", "sh", "-c", script];
    let mut command = host.collect_command(&target, &arguments);
    command.env("OF_HOST", "secret-4").env("FARPROF_SSH", format!("env A=secret-5 {}", target.ssh_command()));
    let mut terminal = Terminal::spawn(command);
    let screen = terminal.expect("[sudo] password").send(&format!("{PASSWORD}\n")).finish().success().stdout;
    assert!(screen.contains("secret-1") && screen.contains("secret-3"), "{screen}");
    let log = Log::of(&host);
    log.assert_all_started();
    log.assert_said("collector", "as uid 0");
    log.assert_said("symbolizer", &format!("as uid {}", target.uid()));
    let tokens = screen.lines().filter_map(|line| line.strip_prefix("FARPROF_")?.trim_end().split_once('='));
    let tokens: Vec<_> = tokens.map(|(_, token)| token).filter(|token| token.len() > 8).collect();
    assert!(!tokens.is_empty(), "{screen}");
    for secret in tokens.into_iter().chain(["secret-", PASSWORD]) {
        assert!(!log.0.contains(secret), "{secret}:\n{}", log.0);
    }

    // This error quotes the PATH.
    let mut command = host.command(&["collect", LOG, "--", "absent"]);
    Outcome::of(command.env("PATH", "/secret-6 secret-7:/usr/bin:/bin")).failure(1, &["secret-6"]);
    let log = Log::of(&host);
    log.assert_said("supervisor", "cannot run absent");
    assert!(!log.0.contains("secret-"), "{}", log.0);
}

#[test]
fn a_failed_run_leaves_its_log_and_a_bad_path_stops_the_run() {
    let (host, target) = (host(), SshTarget::start());
    host.collect(&target, &[LOG, "--", "./a\nb\x1b[2J"]).failure(1, &["no such file"]);
    let log = Log::of(&host);
    log.assert_said("supervisor", r"cannot run ./a\nb\u{1b}[2J");
    assert!(log.0.ends_with("ended with a failure\n"), "{}", log.0);

    host.collect(&target, &["--debug-log=absent/log", "--", "true"]).failure(1, &["debug log absent/log"]);
    fs::write(host.directory().join("app"), "#!/bin/sh\n").unwrap();
    host.collect(&target, &["--debug-log", "app", "--", "true"]).failure(1, &["would be lost"]);
    assert_eq!(target.link().connections(), 1);
}

#[test]
fn with_several_targets_each_line_names_its_own() {
    let (host, target) = (host(), SshTarget::start());
    host.collect(&target, &[LOG, "-t", "exec:env", "-t", "exec:false", "--", "true"]).failure(1, &["1 of 3"]);
    let log = Log::of(&host);
    for name in [SshTarget::HOST, "exec:env"] {
        assert_eq!(
            log.who_said(&format!("[{name}] started")),
            ["collector", "supervisor", "symbolizer"],
            "{}",
            log.0
        );
    }
    log.assert_said("host", "[exec:false] giving the target up");
}

#[test]
fn the_other_commands_that_reach_a_target_log_too() {
    let (host, target) = (host(), SshTarget::start());
    let run = |words: &[&str]| {
        Outcome::of(host.command(words).env("FARPROF_SSH", target.ssh_command())).success();
        Log::of(&host)
    };
    let on_target = |words: &[&str]| run(&[words, &[LOG, "-t", SshTarget::HOST]].concat());
    let app = fixture("hotspots/split.c").build_on(&target);
    host.collect(&target, &["--symbols=host", "--", &app]).success();
    on_target(&["finalize"]).assert_said("supervisor", "split: names at level");
    on_target(&["doctor"]).assert_all_started();

    host.collect(&target, &[LOG, "--detach", "-d", "200", "--", "sleep", "200"]).success();
    let log = Log::of(&host);
    log.assert_all_started();
    log.assert_said("supervisor", "detaching");
    on_target(&["control", "stop"]).assert_said("supervisor", "started: farprof");

    let system = format!("-target-system=ssh:{}", SshTarget::HOST);
    run(&["-collect", "hotspots", &system, "-debug-log", "log", "--", "true"]).assert_all_started();
}

#[test]
fn no_line_crosses_the_link_while_it_is_off() {
    let (host, target) = (host(), SshTarget::start());
    let client = format!("sh -c '{} \"$@\" | tee received' sh", target.ssh_command());
    let lines_crossed = |options: &[&str]| {
        host.collect(&target, &[options, &["--ssh-command", &client, "--", "true"]].concat()).success();
        String::from_utf8_lossy(&fs::read(host.directory().join("received")).unwrap()).contains("started: ")
    };
    assert!(!lines_crossed(&[]));
    assert!(lines_crossed(&[LOG]));
}
