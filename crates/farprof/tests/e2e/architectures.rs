//! The agents that a build carries.

use farprof_testkit::{Machine, SshTarget};

use crate::logins::GREET;
use crate::{fixture, host};

#[test]
fn the_written_agent_runs_without_any_library() {
    let (host, target) = (host(), SshTarget::start());
    host.run(&["agent", "-o", "agent"]).success();
    target.write("empty/agent", std::fs::read(host.directory().join("agent")).unwrap());
    let version = target.run_as_root(&format!("chroot {} /agent --version", target.absolute("empty")));
    assert!(version.starts_with("farprof-agent "), "{version}");
    host.run(&["agent", "-o", "agent"]).failure(1, &["cannot write agent", "exists"]);
    host.run(&["agent", "--arch", "mips", "-o", "other"]).failure(1, &["no agent for mips"]);
}

#[test]
fn the_aarch64_agent_reaches_a_busybox_machine() {
    let machine = Machine::boot();
    let program = machine.install(&fixture("greet.c"));
    let outcome = host().run(&["collect", "-t", &machine.root_target(), "--", &program]).success();
    assert!(outcome.stdout.starts_with("greetings\n"), "{outcome:?}");
    assert!(machine.run("ls /root/.cache/farprof-0").starts_with("agent-"));
}

#[test]
fn a_machine_without_an_agent_is_named() {
    let target = SshTarget::start();
    target.run("echo 'PATH=~/bin:$PATH' >>.bashrc");
    for (uname, message) in [("Linux mips64", "no agent for mips64"), ("FreeBSD amd64", "only Linux")] {
        target.write("bin/uname", format!("#!/bin/sh\necho {uname}"));
        host().collect(&target, &[&["threading"], &GREET[..]].concat()).failure(1, &[message]);
    }
}
