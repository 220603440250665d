//! CPython as services use it: threads, the GIL, asyncio, greenlets, and an interpreter inside a program.

use std::collections::HashSet;
use std::process::Command;

use farprof_testkit::{DEBIAN_PYTHON, GREENLET, SshTarget, measured, output, pypi_package, python_builds};

use crate::runtimes::{conda_python, in_order, install, profile};
use crate::threading::report;
use crate::{fixture, host};

#[test]
fn the_gil_has_its_holder_and_tasks_have_their_awaits_in_any_version() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let (user, script) = (SshTarget::start(), install(&target, "contend.py"));
    let builds = python_builds().map(|build| (&target, conda_python(build), script.clone()));
    for (target, python, script) in
        builds.chain([(&user, DEBIAN_PYTHON.to_owned(), install(&user, "contend.py"))])
    {
        // A free-threaded build has a GIL only on request.
        let options = ["threading", "--env", "PYTHON_GIL=1", "--", &python, "-S", &script];
        let outcome = host.collect(target, &options).success();
        let awaits = host.folded(&["--metric", "await-time"]);
        for (function, chain) in
            [("ask_database", "client;rows;ask_database"), ("ask_cache", "client;ask_cache")]
        {
            let share =
                awaits.weight(&format!("{chain};timed;sleep")) as f64 / measured(&outcome.stdout)[function];
            assert!((0.5..1.5).contains(&share), "{python}: {function} has {share} in {awaits:?}");
        }
        assert!(outcome.stderr.contains("Tasks await in"), "{}", outcome.stderr);

        let of_gil = |metric| host.folded(&["--metric", metric, "--filter", "wait-kind=gil"]);
        let (waits, blocking) = (of_gil("wait-time"), of_gil("blocking-time"));
        assert!(waits.weight("doze") > 50_000_000, "{python}: {waits:?}");
        assert!(blocking.weight("crunch") > waits.weight("doze") / 8, "{python}: {blocking:?}");
        let holders = report(&host, "hotspots --metric blocking-time --group-by thread --function crunch");
        assert_eq!(holders["rows"][0]["thread"], "the thread that does crunch", "{python}: {holders}");
    }
}

#[test]
fn stacks_have_only_calls_that_a_trace_has() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "tangle.py");
    for python in ["9", "10", "11", "14t", "15"].map(conda_python) {
        let traced = output(Command::new(&python).arg("-S").arg(target.path("tangle.py")).arg("trace"));
        let calls: HashSet<_> = traced.lines().filter_map(|call| call.split_once(';')).collect();
        let is_traced =
            |frame: &&str| calls.iter().any(|call| call.1 == *frame) || *frame == "[unknown Python]";
        let (_, samples) = profile(&host, &target, &[&python, "-S", &script]);
        let is_wrong = |stack: &str| {
            let frames: Vec<_> = stack.split(';').filter(is_traced).collect();
            frames
                .windows(2)
                .any(|call| !call.contains(&"[unknown Python]") && !calls.contains(&(call[0], call[1])))
        };
        let wrong: Vec<_> = samples.0.iter().filter(|(stack, _)| is_wrong(stack)).collect();
        assert!(
            wrong.iter().map(|stack| stack.1).sum::<u64>() * 200 <= samples.total(),
            "{python}: {wrong:?}"
        );
        assert!(samples.share("tangle") > 0.5 && samples.share("leaf_a") > 0.02, "{python}: {samples:?}");
    }
}

#[test]
fn a_greenlets_stack_starts_at_its_own_function() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let path = format!("PYTHONPATH={}", pypi_package(GREENLET).display());
    host.collect(&target, &["--env", &path, "--", DEBIAN_PYTHON, &install(&target, "turns.py")]).success();
    let samples = host.folded(&["--metric", "samples"]);
    let [served, received] = ["serve;burn", "receive;burn"].map(|frames| samples.weight(frames));
    assert!(served > received && received > 50, "{samples:?}");
    let mixed = [["<module>", "burn"], ["serve", "receive"]].map(|frames| in_order(&samples, &frames));
    assert!(mixed.iter().sum::<u64>() <= 3, "{samples:?}");
}

#[test]
fn an_interpreter_that_is_linked_in_keeps_the_programs_own_frames() {
    let (host, target) = (host(), SshTarget::start());
    let flags = "-w -no-pie -I/usr/include/python3.11 -l:libpython3.11.a -lexpat -lz -lm";
    let program = fixture("runtimes/embed.c").flags(flags).build_on(&target);
    let (_, samples) = profile(&host, &target, &[&program]);
    assert!(in_order(&samples, &["main", "<module>", "scripted"]) > 100, "{samples:?}");
    assert!(in_order(&samples, &["<module>", "calling", "call_grind", "grind"]) > 100, "{samples:?}");
    target.run(&format!("strip {program}"));
    let (summary, _) = profile(&host, &target, &[&program]);
    assert!(summary.contains("-rdynamic"), "{summary}");
}
