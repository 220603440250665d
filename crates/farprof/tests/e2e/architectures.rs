//! The agents that a build carries.

use farprof_testkit::SshTarget;

use crate::{fixture, host};

#[test]
fn the_written_agent_runs_without_any_library() {
    let (host, target) = (host(), SshTarget::start());
    host.run(&["agent", "-o", "agent"]).success();
    target.write("empty/agent", std::fs::read(host.directory().join("agent")).unwrap());
    let version = target.run_as_root(&format!("chroot {} /agent --version", target.absolute("empty")));
    assert!(version.starts_with("farprof-agent "), "{version}");
    assert_eq!(target.run(&fixture("greet.c").build_on(&target)), "greetings\n");
    host.run(&["agent", "-o", "agent"]).failure(1, &["cannot write agent", "exists"]);
    host.run(&["agent", "--arch", "mips", "-o", "other"]).failure(1, &["no agent for mips"]);
}
