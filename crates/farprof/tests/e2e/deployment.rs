//! The agent reaches a private directory whole, once, whatever goes wrong on the way.

use std::fs;

use farprof_testkit::{Outcome, SshTarget, wait_until};

use crate::host;
use crate::logins::{GREET, assert_greeted};

/// Far more than a login sends, and far less than an agent.
const UPLOAD: u64 = 100_000;

fn collect(target: &SshTarget, options: &[&str]) -> Outcome {
    host().collect(target, &[options, &GREET].concat())
}

fn uploads(target: &SshTarget, options: &[&str]) -> bool {
    let before = target.link().uploaded();
    assert_greeted(collect(target, options));
    target.link().uploaded() - before > UPLOAD
}

/// The agents and unfinished uploads anywhere on the target.
fn files(target: &SshTarget) -> Vec<String> {
    let found =
        target.run_as_root("find /srv /tmp /var/tmp /dev/shm -name 'agent-*' -o -name 'upload-*' | sort");
    found.lines().map(String::from).collect()
}

#[track_caller]
fn assert_only_agent_is_in(target: &SshTarget, base: &str) {
    let (files, directory) = (files(target), format!("{base}/farprof-{}", target.uid()));
    assert!(files.len() == 1 && files[0].starts_with(&format!("{directory}/agent-")), "{files:?}");
    assert_eq!(target.run(&format!("stat -c %a \"{directory}\"")), "700\n");
}

#[test]
fn the_agent_is_uploaded_once_and_again_only_if_damaged() {
    let target = SshTarget::start();
    assert!(uploads(&target, &[]));
    assert!(!uploads(&target, &[]));
    let agent = &files(&target)[0];
    wait_until("the agent has ended", || fs::File::options().write(true).open(target.path(agent)).is_ok());
    let mut damaged = fs::read(target.path(agent)).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    for contents in [&damaged[..], &[]] {
        target.run(&format!("rm {agent}"));
        target.write(agent, contents);
        assert!(uploads(&target, &[]));
    }
    assert_only_agent_is_in(&target, "/srv/tester/.cache");
}

#[test]
fn a_target_without_xzcat_gunzip_or_head_gets_the_agent() {
    for tools in ["xzcat", "xzcat gunzip", "head"] {
        let target = SshTarget::start();
        target.run_as_root(&format!(
            "for tool in {tools}; do mount --bind /dev/null $(command -v $tool); done"
        ));
        assert!(uploads(&target, &[]));
    }
}

#[test]
fn full_read_only_and_noexec_directories_are_passed_over() {
    let target = SshTarget::start();
    target.run_as_root(
        "mkdir /srv/tester/.cache; mount -t tmpfs -o size=200k tmpfs /srv/tester/.cache
         mount -o remount,noexec /tmp; mount -o remount,ro /var/tmp",
    );
    assert!(uploads(&target, &[]));
    assert_only_agent_is_in(&target, "/dev/shm");
    assert!(!uploads(&target, &[]));

    target.run_as_root("mount -o remount,noexec /dev/shm");
    let reasons =
        ["No space left", "/tmp/farprof-", "(noexec)", "Read-only file system", "--target-install-dir"];
    collect(&target, &[]).failure(1, &reasons);
}

#[test]
fn a_directory_that_others_control_is_left_alone() {
    let target = SshTarget::start();
    let name = format!("farprof-{}", target.uid());
    target.run(&format!(
        "mkdir -m 700 .cache elsewhere; ln -s ../elsewhere .cache/{name}; mkdir -m 777 /tmp/{name}"
    ));
    target.run_as_root(&format!("mkdir -m 777 /var/tmp/{name}"));
    assert!(uploads(&target, &[]));
    assert_only_agent_is_in(&target, "/dev/shm");
}

#[test]
fn the_install_directory_comes_first_and_is_only_a_path() {
    let target = SshTarget::builder().shell("/bin/tcsh").start();
    let outcome = assert_greeted(collect(&target, &["--target-install-dir", "/proc/none"]));
    assert!(outcome.stderr.contains("cannot keep the agent in /proc/none"), "{}", outcome.stderr);
    target.run("rm -r .cache");
    assert!(uploads(&target, &["--target-install-dir", "~/it's here! *"]));
    assert_only_agent_is_in(&target, "/srv/tester/it's here! *");
}

#[test]
fn an_upload_cut_halfway_needs_no_cleaning_up() {
    let target = SshTarget::start();
    target.link().cut_after_uploading(UPLOAD);
    collect(&target, &[]).failure(1, &["closed before the agent started", "Try again"]);
    wait_until("the unfinished upload is gone", || files(&target).is_empty());
    assert!(uploads(&target, &[]));
    assert_only_agent_is_in(&target, "/srv/tester/.cache");
}

#[test]
fn first_runs_at_the_same_time_all_succeed() {
    let target = SshTarget::start();
    // Both users fall back to /tmp.
    target.run_as_root("touch /srv/tester/.cache");
    let as_root = format!(
        "exec:{} HOME=/proc",
        target.exec_target()[5..].replace(&format!("id={}", target.uid()), "id=0")
    );
    std::thread::scope(|scope| {
        scope.spawn(|| assert_greeted(host().run(&[&["collect", "-t", &as_root], &GREET[..]].concat())));
        for _ in 0..3 {
            scope.spawn(|| assert_greeted(collect(&target, &[])));
        }
    });
    let files = files(&target);
    assert!(files.len() == 2 && files[0].starts_with("/tmp/farprof-0/agent-"), "{files:?}");
}

#[test]
fn old_agents_and_uploads_are_pruned_and_nothing_else() {
    let target = SshTarget::start();
    let directory = format!(".cache/farprof-{}", target.uid());
    target.run(&format!(
        "umask 077; mkdir -p {directory}; cd {directory}; touch agent-01 upload-running
         touch -d '1 hour ago' agent-02 upload-abandoned; touch -d '2 hours ago' agent-03
         touch -d '1 month ago' agent-04 notes"
    ));
    assert!(uploads(&target, &[]));
    let left =
        target.run(&format!("ls {directory} | grep -v '^agent-.\\{{16\\}}$' | grep -v '^libfarprof-'"));
    assert_eq!(left, "agent-01\nagent-02\nnotes\nupload-running\n");
}

#[test]
fn an_installed_agent_is_used_if_it_is_the_same_build() {
    let (host, target) = (host(), SshTarget::start());
    host.run(&["agent", "-o", "agent"]).success();
    target.write("agent", fs::read(host.directory().join("agent")).unwrap());
    target.run_as_root("cd /srv; install tester/agent installed; install installed other; echo >>other");
    assert!(!uploads(&target, &["--agent", "/srv/installed"]));
    assert!(files(&target).is_empty());
    collect(&target, &["--agent", "/srv/other"])
        .failure(1, &["not the agent of this build", "farprof agent"]);
    collect(&target, &["--agent", "/srv/missing"]).failure(1, &["cannot run the agent /srv/missing"]);
}
