//! Hotspots on the emulated aarch64 machine, and all that may only be done there: whole-CPU
//! events, cgroups and changes to sysctls.

use farprof_testkit::{Folded, Host, Machine, wait_until};

use crate::attach::record_with;
use crate::doctor::entry;
use crate::{fixture, host};

fn collect(target: &str, arguments: &[&str]) -> (String, Folded) {
    let host = host();
    let outcome = host.run(&[&["collect", "-t", target], arguments].concat()).success();
    (outcome.stdout + &outcome.stderr, host.folded(&[]))
}

#[track_caller]
fn assert_unwinds_arm_frames(folded: &Folded) {
    let cases = [
        "main;over_leaf;signed_frame;leaf",
        "handler;signed_frame;leaf",
        "main;in_vdso",
        "main;through_plt",
        "main;over_bare_leaf;bare_leaf",
    ];
    for frames in cases {
        assert!(folded.weight(frames) > 0, "{frames}: {folded:#?}");
    }
    assert_eq!(
        folded.weight("main;through_signal;interrupted_leaf;__kernel_rt_sigreturn;handler"),
        folded.weight("handler"),
        "{folded:#?}"
    );
    for (stack, _) in &folded.0 {
        let is_ours = ["leaf", "strlen", "clock_gettime"].iter().any(|name| stack.contains(name));
        assert!(!is_ours || stack.contains(";main;") || stack.contains("ld-linux"), "{stack}");
    }
}

#[test]
fn aarch64_unwinds_as_root_and_under_paranoid_3_and_yama() {
    let machine = Machine::boot_without_pmu();
    let (root, user) = (machine.root_target(), machine.user_target());
    let app = machine.install(&fixture("hotspots/arm.c").flags("-mbranch-protection=standard"));
    let (summary, folded) = collect(&root, &["--", &app]);
    assert!(summary.contains("cpu-clock at"), "{summary}");
    assert_unwinds_arm_frames(&folded);

    machine.run("echo 1 >/proc/sys/kernel/yama/ptrace_scope");
    let (summary, folded) = collect(&user, &["--", &app]);
    assert!(summary.contains("ptrace at") && summary.contains("perf_event_paranoid is 3"), "{summary}");
    assert_unwinds_arm_frames(&folded);

    let [first, second] =
        ["first", "second"].map(|name| machine.install(&fixture("hotspots/family.c").name(name)));
    let (_, folded) = collect(&user, &["--", &first, &second]);
    for frames in ["main;in_main", "in_thread", "main;in_child", "main;after_exec", "main;in_orphan"] {
        assert!(folded.weight(frames) > 0, "{frames}: {folded:#?}");
    }
    let (said, _) = collect(&user, &["--", &machine.install(&fixture("hotspots/delicate.c"))]);
    assert!(said.starts_with("interrupted 0, woken 0, signals 3000, sum 4501500, stayed 1\n"), "{said}");

    host().run(&["collect", "-t", &user, "--detach", "-d", "600", "--", "sleep", "600"]).success();
    host().run(&["control", "stop", "-t", &user]).success();

    let pid = machine.run("become_user sleep 1000 >/dev/null 2>&1 & echo $!");
    host()
        .run(&["collect", "-t", &user, "--intrusive", "--pid", pid.trim()])
        .failure(1, &["ptrace_scope is 1"]);
    let json = host().run(&["doctor", "-t", &user, "--format", "json"]).success().stdout;
    assert_eq!(entry(&json, "abilities", "name", "perf events")["obstacle"]["cause"], "sysctl");
    assert_eq!(entry(&json, "abilities", "name", "ptrace of launched programs")["available"], true);
    wait_until("the agent has left", || !machine.run("ps").contains("farprof"));
}

#[test]
fn aarch64_calls_are_whole_under_ptrace() {
    let machine = Machine::boot_without_pmu();
    let collect = |program: &str| {
        let app = machine.install(&fixture(program));
        host().run(&["collect", "-t", &machine.user_target(), "--frequency", "1000", "--", &app, "500"])
    };
    let outcome = collect("hotspots/whole_calls.c").success();
    assert_eq!(outcome.stdout, "cut 0, interrupted 0, corrupt 0\n", "{outcome:?}");
    assert!(outcome.stderr.contains("ptrace at"), "{outcome:?}");
    let outcome = collect("hotspots/kill_tracer.c");
    assert_eq!(outcome.stdout, "killed 1, cut 0, corrupt 0\n", "{outcome:?}");
}

#[test]
fn a_unit_is_followed_across_restarts_and_the_whole_system_by_cpu() {
    let machine = Machine::boot();
    let root = machine.root_target();
    let app = machine.install(&fixture("hotspots/split.c"));
    let other = machine.install(&fixture("hotspots/split.c").name("outsider"));
    let restarted = machine.install(&fixture("hotspots/split.c").name("restarted"));
    let unit = "/sys/fs/cgroup/system.slice/web.service";
    machine.run(&format!("mount -t cgroup2 none /sys/fs/cgroup; mkdir -p {unit}"));
    let start = format!("mkdir -p {unit}/worker; sh -c 'echo $$ >{unit}/worker/cgroup.procs; {app}; true'");
    let record = |arguments: &[&str], script: &str| {
        let command = |host: &Host| host.command(&[&["collect", "-t", &root], arguments].concat());
        record_with(command, || drop(machine.run(script))).1
    };

    let restarts =
        format!("{start}; rmdir {unit}/worker {unit}; {other}; {}", start.replace(&app, &restarted));
    let folded = record(&["--unit", "web"], &restarts);
    assert!(folded.weight("split;_start") > 0 && folded.weight("restarted;_start") > 0, "{folded:#?}");
    assert_eq!(folded.weight("outsider"), 0);
    let folded = record(&["--cgroup", "/system.slice"], &start);
    assert!(folded.weight("split;_start") > 0, "{folded:#?}");

    let pin = machine.install(&fixture("hotspots/pin.c"));
    let folded = record(&["--system", "--cpu", "1"], &format!("{pin} 0 {other}; {pin} 1 {app}"));
    assert!(folded.weight("split;_start") > 0, "{folded:#?}");
    assert_eq!(folded.weight("outsider;_start"), 0, "{folded:#?}");
}
