//! Every kind of login either works, or fails soon with its cause.

use std::fs;
use std::io::{self, Write};
use std::process::Command;
use std::time::Duration;

use farprof_remote::{ConnectOptions, run_shell};
use farprof_testkit::{Outcome, PASSWORD, SshTarget, Terminal, output};

use crate::host;

/// A program whose output shows that the whole pipe carried it unchanged.
pub const GREET: [&str; 3] = ["--", "echo", "it's \\ alive!"];

#[track_caller]
pub fn assert_greeted(outcome: Outcome) -> Outcome {
    let outcome = outcome.success();
    assert!(outcome.stdout.starts_with("it's \\ alive!\n"), "{outcome:?}");
    outcome
}

fn collect_with(client: &str, target: &str) -> Outcome {
    host().run(&[&["collect", "--ssh-command", client, "-t", target], &GREET[..]].concat())
}

#[test]
fn every_login_shell_works_and_its_noise_stays_unseen() {
    for shell in ["/bin/bash", "/bin/dash", "/bin/zsh", "/bin/tcsh", "/usr/bin/fish"] {
        let target = SshTarget::builder().shell(shell).start();
        let outcome = assert_greeted(host().collect(&target, &GREET));
        assert!(!outcome.stderr.contains("no such module"), "{shell}: {}", outcome.stderr);
        assert_eq!(target.link().connections(), 1);
    }
}

#[test]
fn dropbear_with_only_busybox_works() {
    let target = SshTarget::builder().dropbear().shell("/bin/ash").start();
    target.run_as_root(
        "mkdir /srv/bin; cp /bin/busybox /srv/bin; cd /srv/bin
         for applet in $(./busybox --list); do [ -e $applet ] || ln -s busybox $applet; done
         mount --bind /srv/bin /bin; [ /bin -ef /usr/bin ] || mount --bind /srv/bin /usr/bin",
    );
    assert_greeted(host().collect(&target, &GREET));
}

#[test]
fn a_configuration_for_interactive_use_or_tunnels_is_overridden() {
    let config = "RequestTTY force\nRemoteCommand tmux attach\nStdinNull yes\nForkAfterAuthentication yes\n\
                  SessionType none\nPermitLocalCommand yes\nLocalCommand echo local";
    assert_greeted(host().collect(&SshTarget::builder().ssh_config(config).start(), &GREET));
}

#[test]
fn a_client_too_old_for_an_option_works_without_it() {
    let target = SshTarget::start();
    // OpenSSH 8.2 answers SessionType as today's answers a made-up option.
    let old = format!(
        r#"sh -c 'case "$*" in *SessionType*) echo "command-line: line 0: Bad configuration option: sessiontype" >&2
           exit 255;; esac; exec {} "$@"' sh"#,
        target.ssh_command()
    );
    assert_greeted(collect_with(&old, SshTarget::HOST));
}

#[test]
fn plink_works_with_a_saved_session_and_a_ppk_key() {
    let (host, target) = (host(), SshTarget::start());
    let (putty, key) = (host.directory().join("putty"), host.directory().join("key.ppk"));
    output(Command::new("puttygen").arg(target.key()).arg("-o").arg(&key));
    fs::create_dir_all(putty.join("sessions")).unwrap();
    let session = format!(
        "HostName={}\nProtocol=ssh\nUserName=tester\nPublicKeyFile={}\nProxyMethod=5\nProxyTelnetCommand={}\n",
        SshTarget::HOST,
        key.display(),
        target.proxy_command()
    );
    fs::write(putty.join("sessions/My%20Card"), session).unwrap();
    let plink = || {
        let mut command = host.command(&["collect", "--ssh-command", "plink", "-t", "My Card:2222"]);
        command.args(GREET).env("PUTTYDIR", &putty);
        command
    };
    Outcome::of(&mut plink()).failure(1, &["host key is not trusted", "Log in once"]);
    output(Command::new("sh").args(["-c", "echo y | plink -P 2222 'My Card' true"]).env("PUTTYDIR", &putty));
    assert_greeted(Outcome::of(&mut plink()));
}

#[test]
fn prompts_work_through_a_jump_host_and_ctrl_c_then_spares_the_link() {
    // The jump host has a network of its own, where a second server takes one connection.
    let two_servers = r#"export server='/usr/sbin/sshd -i -f /run/target/sshd_config -E /run/target/log'
        exec unshare --net sh -c 'busybox ip link set lo up
            socat TCP-LISTEN:22,accept-timeout=120 EXEC:"$server" >/dev/null &
            until grep -q :0016 /proc/net/tcp; do sleep 0.1; done
            exec $server'"#;
    let target = SshTarget::builder()
        .before_login(two_servers)
        .sshd_config("PasswordAuthentication yes")
        .ssh_config("Host *.invalid\nHostName 127.0.0.1\nProxyJump jump\nPubkeyAuthentication no\nHost *")
        .start();
    output(
        Command::new("ssh-keygen").args(["-q", "-p", "-a", "1", "-N", "jump phrase", "-f"]).arg(target.key()),
    );
    let host = host();
    let mut command = host.collect_command(&target, &["--"]);
    command.args(["sh", "-c", "echo running; while :; do :; done"]);
    let mut terminal = Terminal::spawn(command);
    terminal.expect("passphrase").send("jump phrase\n");
    terminal.expect("password:").send("wrong\n");
    terminal.expect_all(&["please try again", "password:"]).send(&format!("{PASSWORD}\n"));
    let screen = terminal.expect("running").send("\x03").finish().success().stdout;
    assert!(!screen.contains(PASSWORD), "{screen}");
    assert!(!host.run(&["report"]).success().stderr.contains("cut"));
}

#[test]
fn ctrl_c_at_a_password_prompt_ends_the_run() {
    let target =
        SshTarget::builder().sshd_config("PubkeyAuthentication no\nPasswordAuthentication yes").start();
    let host = host();
    let mut terminal = Terminal::spawn(host.collect_command(&target, &GREET));
    terminal.expect("password:").wait_for_reader().send("\x03").finish().failure(1, &["interrupted"]);
    assert_eq!(fs::read_dir(host.directory()).unwrap().count(), 0);
}

#[test]
fn a_failed_login_names_its_cause() {
    let target = SshTarget::start();
    let with =
        |option: &str| collect_with(&format!("{} -o BatchMode=yes -o {option}", target.ssh_command()), "box");
    with("User=nobody").failure(1, &["cannot connect to box", "refused the login", "ssh-add"]);
    with("UserKnownHostsFile=/dev/null").failure(1, &["host key is not trusted"]);
    // The resolver refuses an empty label by itself, so no query leaves this machine.
    collect_with("ssh -F /dev/null", "no..such.invalid").failure(1, &["host name is unknown", "spelling"]);
    collect_with("no-such-ssh -v", "box").failure(1, &["cannot run `no-such-ssh`", "--ssh-command"]);
    collect_with("ssh", "box:ssh").failure(2, &["port \"ssh\""]);
    let mute = [
        "collect",
        "--ssh-command",
        "sh -c 'exec sleep 600'",
        "--login-timeout",
        "1",
        "-t",
        "box",
        "--",
        "true",
    ];
    host().run(&mute).failure(1, &["no answer in 1 s"]);
}

#[test]
fn a_login_that_runs_something_else_shows_what_it_printed() {
    let nologin = SshTarget::builder().shell("/usr/sbin/nologin").start();
    host().collect(&nologin, &GREET).failure(1, &["without running our command", "currently not available"]);

    let forced =
        r#"ForceCommand printf 'Backups only\033[2J, not %s' "$SSH_ORIGINAL_COMMAND"; echo; echo Bye"#;
    let forced = SshTarget::builder().sshd_config(forced).start();
    let outcome = host().collect(&forced, &GREET).failure(1, &["forced command", "Backups only", "Bye"]);
    assert!(!outcome.stderr.contains('\x1b') && outcome.stderr.len() < 2000, "{}", outcome.stderr);
}

#[test]
fn a_start_up_file_that_is_slow_or_reads_stdin_works() {
    std::thread::scope(|scope| {
        for line in ["sleep 3", "read answer", "exec zsh"] {
            scope.spawn(move || {
                let target = SshTarget::start();
                target.run(&format!("echo '{line}' >>.bashrc"));
                assert_greeted(host().collect(&target, &GREET));
            });
        }
    });
}

#[test]
fn a_background_job_may_print_during_the_run() {
    let target = SshTarget::start();
    target.run("echo 'while [ -d /proc/$$ ]; do echo news; echo more >&2; sleep 0.01; done &' >>.bashrc");
    let outcome = host().collect(&target, &["--", "sh", "-c", "sleep 0.3; seq 100000"]).success();
    assert!(
        outcome.stdout.starts_with(&(1..=100_000).map(|number| format!("{number}\n")).collect::<String>())
    );
}

#[test]
fn fish_started_from_bashrc_fails_soon_and_shows_what_it_printed() {
    let target = SshTarget::start();
    target.run("echo fish >>.bashrc");
    let outcome = host().collect(&target, &[&["--login-timeout", "5"], &GREET[..]].concat());
    outcome.failure(1, &["did not run our command", "Loading modules", "start-up file"]);
}

#[test]
fn the_program_gets_the_logins_environment_and_umask() {
    let target = SshTarget::start();
    target.run("echo 'umask 027; export marker=1 dir=2 name=3 line=4 PATH=/nowhere' >>.bashrc");
    let outcome = host()
        .collect(&target, &["--", "/bin/sh", "-c", "echo $marker$dir$name$line $PATH $LC_ALL $(umask)"]);
    assert!(outcome.success().stdout.starts_with("1234 /nowhere 0027\n"));
}

#[test]
fn exec_takes_commands_that_keep_or_join_their_arguments() {
    let target = SshTarget::start();
    assert_greeted(collect_with("ssh", &target.exec_target()));
    assert_greeted(collect_with("ssh", &format!("exec:{} box", target.ssh_command())));
    collect_with("ssh", &format!("exec:{} -n box", target.ssh_command())).failure(1, &["stdin"]);
    collect_with("ssh", &format!("exec:{} -tt box", target.ssh_command()))
        .failure(1, &["through a terminal"]);
}

#[test]
fn a_plain_script_runs_past_the_login_noise() {
    let target = SshTarget::builder().shell("/bin/tcsh").start();
    let options = ConnectOptions {
        ssh_command: Some(target.ssh_command()),
        login_timeout: Some(Duration::from_secs(120)),
        ..Default::default()
    };
    let script = "printf '%s\\n' 'one!'\ncat";
    let mut connection = run_shell(&SshTarget::HOST.parse().unwrap(), &options, script, drop).unwrap();
    connection.writer.write_all(b"two").unwrap();
    drop(connection.writer);
    assert_eq!(io::read_to_string(connection.reader).unwrap(), "one!\ntwo");
}
