//! `collect system-overview`. It records the whole machine, so it runs only on the emulated one.

use farprof_testkit::Machine;
use serde_json::Value;

use crate::io::sums;
use crate::{fixture, host};

#[test]
fn aarch64_counts_io_and_an_overview_names_each_disturbance() {
    let machine = Machine::boot_without_pmu();
    crate::io::assert_each_method_counts_on(&machine);

    let (pin, contend) = (machine.install(&fixture("hotspots/pin.c")), fixture("system/contend.c"));
    let contend = machine.install(&contend);
    machine.run(
        "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +cpu +memory >cgroup.subtree_control
         mkdir capped tight; echo 20000 100000 >capped/cpu.max; echo 2M >tight/memory.high",
    );
    machine.write("/opt/spin", "#!/bin/sh\nwhile :; do :; done\n");
    // A busy loop on CPU 1 at a fifth of its speed, and a process that keeps passing its memory limit.
    machine.run(&format!(
        "sh -c 'echo $$ >/sys/fs/cgroup/capped/cgroup.procs; exec {pin} 1 /opt/spin' >/dev/null 2>&1 &"
    ));
    machine.write(
        "/opt/disturb",
        format!("#!/bin/sh\n{contend}\nsh -c 'echo $$ >/sys/fs/cgroup/tight/cgroup.procs; head -c 2100k /dev/zero >/tmp/big'\nrm /tmp/big; sleep 1\n"),
    );

    let root = host();
    let summary = root
        .run(&["collect", "system-overview", "-t", &machine.root_target(), "--", "/opt/disturb"])
        .success();
    assert!(summary.stderr.contains("The cgroup /capped was throttled"), "{}", summary.stderr);
    // Unsampled time has no CPU.
    let by_cpu = sums(&root, "cpu-time", "cgroup,cpu", &["process=spin", "function!=[unsampled]"]);
    assert_eq!(by_cpu.keys().collect::<Vec<_>>(), ["/capped 1"]);
    let interrupts = sums(&root, "interrupt-time", "interrupt,cpu", &[]);
    assert!(
        interrupts.iter().any(|(key, time)| key.ends_with("arch_timer 1") && *time > 0),
        "{interrupts:?}"
    );
    assert!(interrupts.keys().any(|key| key.starts_with("softirq ")), "{interrupts:?}");
    assert!(sums(&root, "lock-time", "kernel-lock", &["process=contend"])["rwsem"] > 0);
    assert!(sums(&root, "cgroup-stall-time", "cgroup", &[])["/tight"] > 0);
    let facts: Value =
        serde_json::from_str(&root.run(&["report", "summary", "--format", "json"]).success().stdout).unwrap();
    assert_eq!(facts["system"]["cpus"].as_array().map(Vec::len), Some(2), "{facts:#}");

    let user = host();
    user.run(&["collect", "system-overview", "-t", &machine.user_target(), "-d", "2"]).success();
    let (used, throttled) =
        (sums(&user, "cpu-time", "process,cgroup", &[]), sums(&user, "throttled-time", "cgroup", &[]));
    assert!((100_000_000..2_000_000_000).contains(&used["spin /capped"]), "{used:?}");
    assert!(throttled["/capped"] > 200_000_000, "{throttled:?}");
    assert!(sums(&user, "interrupt-count", "interrupt", &[]).keys().any(|name| name.ends_with("arch_timer")));
}
