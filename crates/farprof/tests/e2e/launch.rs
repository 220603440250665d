//! A launched program: what it is given, how it ends, and what bad input leaves behind.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use farprof_testkit::{Outcome, PASSWORD, SshTarget, Terminal};

use crate::running::*;
use crate::{fixture, host};

#[test]
fn arguments_variables_and_streams_arrive_byte_for_byte() {
    let (host, target) = (host(), SshTarget::start());
    target.write("a dir/file", "");
    // Several times a stream's credit.
    let input: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
    fs::write(host.directory().join("input"), &input).unwrap();
    let awkward = OsStr::from_bytes(b"it's \"$(x)\" \\ \n\xff*");
    let script = r#"printf '%s|' "$@" "$ODD" "${PWD##*/}"; cat; echo complaint >&2"#;
    let mut command = host.collect_command(&target, &["--cwd", "a dir", "--env"]);
    command
        .arg([OsStr::new("ODD"), awkward].join(OsStr::new("=")))
        .args(["--", "sh", "-c", script, "sh", ""])
        .arg(awkward);
    let output = command.stdin(File::open(host.directory().join("input")).unwrap()).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("complaint\n"));
    let words = [b"", awkward.as_bytes(), awkward.as_bytes(), b"a dir", &input];
    assert!(output.stdout == words.join(&b'|'));
}

#[test]
fn the_program_starts_with_a_clean_slate() {
    let (host, target) = (host(), SshTarget::builder().before_login("ulimit -S -n 300").start());
    let signals = host.collect(&target, &["--", "grep", "^Sig[BI]", "/proc/self/status"]).success();
    // The lowest bit is SIGHUP, which stays ignored when the tests run under nohup.
    assert_eq!(
        signals.stdout.replace("1\n", "0\n"),
        "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
    );
    let rest = host
        .collect(&target, &["--", "sh", "-c", "ls /proc/$$/fd; ulimit -n; env | grep FARPROF | cut -d= -f1"]);
    assert_eq!(rest.success().stdout, "0\n1\n2\n300\nFARPROF_ITT\n");
}

#[test]
fn a_local_program_inherits_other_descriptors() {
    let host = host();
    let script = r#""$0" collect -- sh -c 'echo three >&3; echo four >&4' 3>&1 4>&1"#;
    let mut command = Command::new("sh");
    let farprof = host.command(&[]);
    command.args(["-c", script]).arg(farprof.get_program()).current_dir(host.directory());
    command.envs(farprof.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_eq!(Outcome::of(&mut command).success().stdout, "three\nfour\n");
}

#[test]
fn a_local_program_has_the_terminal_and_gets_one_ctrl_c() {
    let host = host();
    let script = "test -t 0 -a -t 1 && echo \"$GREETING ready\"; read word; trap 'echo >>count' INT; \
                  echo \"got $word\"; while :; do sleep 0.05; done";
    let mut command = host.command(&["collect", "--", "sh", "-c", script]);
    command.env("GREETING", "all");
    let mut terminal = Terminal::spawn(command);
    terminal.expect("all ready").send("this\n").expect("got this").send("\x03").finish().success();
    assert_eq!(fs::read_to_string(host.directory().join("count")).unwrap(), "\n");
}

#[test]
fn the_exit_status_is_the_collections_unless_asked() {
    let host = host();
    host.run(&["collect", "--", "sh", "-c", "exit 7"]).failure(0, &["status 7"]);
    host.run(&["collect", "--return-app-exitcode", "--", "sh", "-c", "exit 7"]).failure(7, &[]);
    host.run(&["collect", "--return-app-exitcode", "--", "sh", "-c", "kill -9 $$"]).failure(137, &[]);
    assert_eq!(results(&host), ["r000hs.farprof", "r001hs.farprof", "r002hs.farprof"]);
    let mode = host.directory().join("r000hs.farprof").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn a_child_that_keeps_the_pipes_holds_nothing_up() {
    let (host, target) = (host(), SshTarget::start());
    let outcome = host.collect(&target, &["--", "sh", "-c", "sleep 200 & echo $!"]).failure(0, &["running"]);
    assert!(is_running(outcome.stdout.trim()));
    target.run(&format!("kill {}", outcome.stdout));
}

#[test]
fn stopping_ends_even_a_stubborn_daemon() {
    let (host, target) = (host(), SshTarget::start());
    let script = "(setsid sh -c 'trap \"\" INT TERM; echo $$ >pid; exec sleep 200' &); sleep 200";
    let collect = Running::start(host.collect_command(&target, &["--", "sh", "-c", script]));
    let daemon = wait_for_lines(&target.path("pid"), 1);
    collect.signal("INT");
    collect.finish().success();
    assert!(!is_running(&daemon));
    host.collect(&target, &["-d", "0.2", "--", "sleep", "200"]).success();
}

#[test]
fn a_closed_stdout_reaches_the_program() {
    let (host, target) = (host(), SshTarget::start());
    let (_, unread) = std::io::pipe().unwrap();
    let mut command = host.collect_command(&target, &["--return-app-exitcode", "--", "yes"]);
    Outcome::of(command.stdout(unread)).failure(141, &[]);
}

#[test]
fn a_program_that_cannot_start_is_explained_and_leaves_no_result() {
    let (host, target) = (host(), SshTarget::start());
    target.run("echo >plain");
    target.write("dos", "#!/bin/sh\r\n");
    target.write("orphan", "#!/no/such/shell\n");
    target.write("damaged", b"\x7fELF\0\0\0");
    target.write("failing.sh", "false");
    target.write("mac.sh", "# Settings\rexport A=1\r");
    target.write("joined.sh", "# Settings\n".repeat(1000) + "export A=1\r\n");
    target.write("wide.sh", b"\xff\xfe#\0\n\0");
    for (arguments, phrases) in [
        (&["--", "./absent"][..], &["./absent", "no such file"][..]),
        (&["--", "dos"], &["PATH", "write ./dos"]),
        (&["--", "./plain"], &["not executable", "chmod"]),
        (&["--", "./dos"], &["CRLF"]),
        (&["--", "./orphan"], &["/no/such/shell is missing"]),
        (&["--", "./damaged"], &["not a program for this machine"]),
        (&["--cwd", "nowhere", "--", "true"], &["nowhere", "--cwd"]),
        (&["--setup", "absent.sh", "--", "true"], &["absent.sh", "--setup"]),
        (&["--setup", "failing.sh", "--", "true"], &["failing.sh failed"]),
        (&["--setup", "mac.sh", "--", "true"], &["CR line ends", "mac2unix"]),
        (&["--setup", "joined.sh", "--", "true"], &["CRLF line ends", "dos2unix"]),
        (&["--setup", "wide.sh", "--", "true"], &["byte order mark"]),
        (&["--push", "--", "absent"], &["cannot push absent"]),
    ] {
        host.collect(&target, arguments).failure(1, phrases);
    }
    assert!(results(&host).is_empty());
}

#[test]
fn wrong_options_are_usage_errors() {
    let host = host();
    for (arguments, phrase) in [
        ("", "nothing to profile"),
        ("./app", "-- ./app"),
        ("--pid 1 -- true", "more than one"),
        ("--process x --cwd /", "need a program"),
        ("--env X -- true", "NAME=VALUE"),
        ("-d 0 -- true", "above zero"),
        ("-k speed=1 -- true", "no knob `speed`"),
        ("-k exact=true -- true", "memory-consumption"),
        ("-k call-counts=maybe -- true", "true or false"),
        ("--detach -- true", "--duration"),
        ("--resume-after 2 -d 1 -- true", "nothing would be recorded"),
        ("-t exec:env -t exec:env -- true", "twice"),
    ] {
        Outcome::of(host.command(&["collect"]).args(arguments.split_whitespace())).failure(2, &[phrase]);
    }
    assert!(results(&host).is_empty());
}

#[test]
fn a_result_is_never_overwritten() {
    let host = host();
    fs::write(host.directory().join("taken"), "mine").unwrap();
    host.run(&["collect", "-r", "taken", "--", "touch", "ran"]).failure(1, &["taken already exists"]);
    assert_eq!(fs::read(host.directory().join("taken")).unwrap(), b"mine");
    assert!(!host.directory().join("ran").exists());
    host.run(&["collect", "-r", "runs/", "--", "true"]).success();
    host.run(&["collect", "-r", "runs", "--", "true"]).success();
    assert!(host.directory().join("runs/r001hs.farprof").is_file());
}

#[test]
fn a_full_disk_ends_the_run_and_keeps_what_fitted() {
    let host = host();
    let app = fixture("hotspots/phases.c").build_in(host.directory());
    let script = "mkdir small && mount -t tmpfs -o size=4k none small && \"$0\" collect -r small/r -- \"$1\"
                  status=$?; cp small/r .; exit $status";
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_farprof")]).arg(app);
    let inner = host.command(&[]);
    command
        .envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(host.directory());
    Outcome::of(&mut command).failure(1, &["small/r", "disk is full"]);
    host.run(&["report", "-r", "r"]).success();
}

#[test]
fn a_missing_library_is_named_and_a_setup_script_finds_it() {
    let (host, target) = (host(), SshTarget::start());
    fixture("greet.c").name("libfar.so").flags("-shared -fPIC -Wl,-soname,libfar.so").build_on(&target);
    let library = target.run("find $PWD -name libfar.so");
    let app = fixture("greet.c").flags(&format!("-Wl,--no-as-needed {library}")).build_on(&target);
    host.collect(&target, &["--", &app]).failure(1, &["cannot find the library libfar.so", "--setup"]);
    assert!(results(&host).is_empty());
    target.write(
        "vars.sh",
        format!("echo chatter; test $# = 0 && export LD_LIBRARY_PATH=$(dirname {library})"),
    );
    assert_eq!(host.collect(&target, &["--setup", "vars.sh", "--", &app]).success().stdout, "greetings\n");
}

#[test]
fn login_takes_the_environment_of_each_shell() {
    for (shell, file, line) in [
        ("/bin/bash", ".bash_profile", "export PLACE=login"),
        ("/bin/dash", ".profile", "export PLACE=login"),
        ("/bin/zsh", ".zprofile", "export PLACE=login"),
        ("/bin/tcsh", ".login", "setenv PLACE login"),
        ("/usr/bin/fish", ".config/fish/conf.d/place.fish", "status is-login; and set -x PLACE login"),
    ] {
        let (host, target) = (host(), SshTarget::builder().shell(shell).start());
        target.write(file, format!("{line}\n"));
        target.write("vars.sh", "PLACE=$PLACE+setup");
        let outcome = host.collect(&target, &["--login", "--setup", "vars.sh", "--", "printenv", "PLACE"]);
        assert_eq!(outcome.success().stdout, "login+setup\n", "{shell}");
    }
}

#[test]
fn a_pushed_program_is_profiled_and_removed() {
    let (host, target) = (host(), SshTarget::start());
    fixture("hotspots/split.c").build_in(host.directory());
    host.collect(&target, &["--push", "--", "./split"]).success();
    assert!(host.folded(&[]).share("main;parse;spin") > 0.3);
    assert_eq!(target.run("find . /tmp -name split 2>/dev/null; true"), "");
}

#[test]
fn sudo_raises_only_the_collector() {
    let (host, target) = (host(), SshTarget::start());
    let script =
        "id -u; for child in $(cat /proc/$PPID/task/*/children); do grep -h Name /proc/$child/status; done";
    let arguments = ["--sudo", "--", "sh", "-c", script];
    let allow =
        |tag: &str| target.run_as_root(&format!("echo 'tester ALL=(root) {tag} ALL' >/etc/sudoers.d/tester"));
    allow("NOPASSWD:");
    let printed = host.collect(&target, &arguments).success().stdout;
    assert!(printed.starts_with(&format!("{}\n", target.uid())) && printed.contains("sudo"), "{printed}");

    let environment = |options: &[&str]| {
        let arguments =
            [options, &["--no-summary", "-r", "environments/", "--env", "A=b", "--", "env"]].concat();
        let printed = host.collect(&target, &arguments).success().stdout;
        // That one has a number for each run.
        Vec::from_iter(printed.lines().filter(|line| !line.starts_with("FARPROF_ITT=")).map(String::from))
    };
    assert_eq!(environment(&["--sudo"]), environment(&[]));

    allow("");
    let mut terminal = Terminal::spawn(host.collect_command(&target, &arguments));
    let screen = terminal.expect("[sudo] password").send(&format!("{PASSWORD}\n")).finish().success().stdout;
    assert!(screen.contains("Name:\tsudo"), "{screen}");

    let mut command = host.collect_command(&target, &arguments);
    Outcome::of(command.env("SUDO_ASKPASS", "echo")).failure(1, &["refused the password"]);
    assert_eq!(results(&host).len(), 2);
}

#[test]
fn a_local_run_works_where_its_process_group_has_no_number() {
    let host = host();
    let collect = host.command(&["collect", "--", "echo", "hello"]);
    let mut inside = std::process::Command::new("unshare");
    inside.args(["--pid", "--fork", "--mount-proc"]).arg(collect.get_program()).args(collect.get_args());
    let outcome = farprof_testkit::Outcome::of(inside.current_dir(host.directory())).success();
    assert_eq!(outcome.stdout, "hello\n");
}
