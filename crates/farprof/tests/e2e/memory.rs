//! The heap shim, on programs whose allocations are known from their source.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use farprof_testkit::{
    DEBIAN_PYTHON, Folded, Host, Machine, Outcome, Program, SshTarget, cache_directory, itt, wait_until,
};

use crate::{fixture, host};

/// What the fixture's `starters` prints.
const STARTED: &str = "1 2 3 4 5 6 1 2 3 4 5 6 1 given 2 3 4 5 6 1 given 2 3 4 5 6 system";
const MIB: u64 = 1 << 20;
const EXACT: &[&str] = &["-k", "exact=true"];

pub fn source(file: &str) -> Program {
    fixture(&format!("memory/{file}"))
}

/// Gives the summary as one line. The program must succeed.
#[track_caller]
pub fn collect(host: &Host, target: &SshTarget, options: &[&str], command: &[&str]) -> String {
    let arguments = [&["memory-consumption", "--return-app-exitcode"], options, &["--"], command].concat();
    let Outcome { stdout, stderr, .. } = host.collect(target, &arguments).success();
    assert!(!stderr.contains("ld.so"), "{stderr}");
    (stdout + &stderr).split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn metric(host: &Host, name: &str) -> Folded {
    host.folded(&["--metric", name])
}

#[track_caller]
fn assert_weights(host: &Host, name: &str, expected: &[(&str, u64)]) {
    let folded = metric(host, name);
    let found: Vec<_> = expected.iter().map(|(frames, _)| (*frames, folded.weight(frames))).collect();
    assert_eq!(found, expected, "{name}: {folded:#?}");
}

#[track_caller]
pub fn assert_known(host: &Host) {
    let allocated = [
        ("main;leak_small", 12_300),
        ("main;hold", 10_000_000),
        ("main;temporary", 1_000_000),
        ("main;grow", 55_000),
        ("main;large", 5 * MIB),
        ("main;leak_mapped", 4 * MIB),
        ("main;remap", 3 * MIB),
    ];
    assert_weights(host, "alloc-bytes", &allocated);
    assert_weights(host, "alloc-count", &[("temporary", 5000), ("grow", 10), ("aligned", 4)]);
    assert_weights(host, "short-lived", &[("temporary", 5000), ("leak_small", 0)]);
    assert_weights(host, "peak-bytes", &[("hold", 10_000_000), ("main", 10_012_300)]);
    assert_weights(host, "leaked-bytes", &[("leak_mapped", MIB), ("main", MIB + 12_300 + 777)]);
}

#[track_caller]
fn assert_each_size_spells_its_stack(host: &Host) {
    let stacks: Vec<_> =
        metric(host, "alloc-bytes").0.into_iter().filter(|(stack, _)| stack.contains("branch")).collect();
    assert_eq!(stacks.len(), 4096);
    for (stack, bytes) in stacks {
        let bits =
            stack.split(';').filter_map(|frame| ["zero", "one"].iter().position(|name| *name == frame));
        assert_eq!(bytes, 4 * bits.fold(1, |path, bit| 2 * path + bit as u64), "{stack}");
    }
}

/// Starts a fixture, and waits until it calls `meet`.
pub fn start_and_meet(host: &Host, target: &SshTarget, arguments: &[&str]) -> Child {
    let mut command = host.collect_command(target, &[&["memory-consumption"], arguments].concat());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    meet(&mut child);
    child
}

pub fn meet(child: &mut Child) {
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "here\n");
}

pub fn go_on(child: &mut Child) {
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
}

#[test]
fn known_totals_are_exact_however_the_program_ends() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("known.c").build_on(&target);
    for end in ["abort", "kill", "_exit"] {
        host.collect(&target, &["memory-consumption", "-k", "exact=true", "--", &app, end]).success();
        assert_known(&host);
    }
    // A small program is exact by default too.
    let summary = collect(&host, &target, &[], &[&app]);
    assert_known(&host);
    assert_eq!(host.folded(&["--filter", "kind=mmap"]).total(), 7 * MIB);
    assert_eq!(host.folded(&["--filter", "size=up to 256 B"]).total(), 1_000_000);
    assert!(
        summary.contains("100% whole") && summary.contains("leak_small") && !summary.contains("Warning"),
        "{summary}"
    );
    let timeline = host.run(&["report", "timeline"]).success().stdout;
    assert!(timeline.contains("heap-bytes"), "{timeline}");
}

/// Copies CentOS 7's C library to the target, and gives the flags that build a program with it.
pub fn for_old_glibc(target: &SshTarget) -> String {
    let old = cache_directory().join("glibc-2.17/x86_64-conda-linux-gnu/sysroot");
    assert!(old.exists(), "run `cargo xtask setup` for glibc 2.17");
    for file in ["ld-linux-x86-64.so.2", "libc.so.6", "libpthread.so.0", "libdl.so.2"] {
        target.write(&format!("old/{file}"), std::fs::read(old.join("lib64").join(file)).unwrap());
    }
    let (old, copy) = (old.display(), target.absolute("old"));
    format!(
        "--sysroot={old} -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu -B{old}/usr/lib64 -L{old}/usr/lib64 -Wl,-rpath={copy},-I{copy}/ld-linux-x86-64.so.2"
    )
}

#[test]
fn one_shim_serves_old_glibc_and_musl() {
    let (host, target) = (host(), SshTarget::start());
    let flags = for_old_glibc(&target);
    collect(&host, &target, EXACT, &[&source("known.c").flags(&flags).build_on(&target)]);
    assert_known(&host);
    collect(&host, &target, EXACT, &[&source("known.c").compiler("musl-gcc").build_on(&target)]);
    assert_known(&host);
}

#[track_caller]
fn collect_on(host: &Host, target: &str, command: &[&str]) -> Outcome {
    host.run(
        &[&["collect", "memory-consumption", "--return-app-exitcode", "-t", target, "--"], command].concat(),
    )
    .success()
}

/// Those that each architecture has its own code for.
pub fn assert_hazards_are_met(host: &Host, target: &str, machine: &Machine) {
    let collect = |command: &[&str]| collect_on(host, target, command);
    let app = machine.install(&source("hazards.c"));
    assert_eq!(
        collect(&[&app, "starters"]).stdout.split_whitespace().take(27).collect::<Vec<_>>().join(" "),
        STARTED
    );
    collect(&[&app, "many_stacks"]);
    assert_each_size_spells_its_stack(host);
    collect(&[&app, "signals"]);
    assert_weights(host, "alloc-bytes", &[("main;signals", 900), ("in_handler", 900)]);
}

#[test]
fn the_shim_and_the_whole_system_work_on_aarch64() {
    let (host, machine) = (host(), Machine::boot());
    collect_on(&host, &machine.user_target(), &[&machine.install(&source("known.c"))]);
    assert_known(&host);
    assert_hazards_are_met(&host, &machine.user_target(), &machine);
    crate::joining::assert_threads_are_diverted_wherever_they_are(&machine, |program| {
        program.flags("-mbranch-protection=standard")
    });

    machine.run(&format!("(while {}; do :; done) >/dev/null 2>&1 &", machine.install(&source("hog.c"))));
    host.run(&["collect", "memory-consumption", "-t", &machine.root_target(), "--system", "-d", "3"])
        .success();
    assert!(metric(&host, "page-faults").weight("fill") > 0);
}

#[test]
fn samples_estimate_each_site_and_add_up_to_the_exact_totals() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("sampled.c").build_on(&target);
    // A tenth has a standard error of 1.4% by default, so this fails once in 10^10 runs.
    for options in [&[][..], &["-k", "sample-bytes=8000"]] {
        let summary = collect(&host, &target, options, &[&app]);
        let (bytes, leaked) = (metric(&host, "alloc-bytes"), metric(&host, "leaked-bytes"));
        assert_eq!((bytes.total(), metric(&host, "alloc-count").total()), (500_000_000, 1_201_000));
        if summary.contains("fell behind") {
            continue;
        }
        let sites = [
            (&bytes, "tiny", 5e7),
            (&bytes, "middling", 15e7),
            (&bytes, "large", 25e7),
            (&leaked, "leak", 5e7),
        ];
        for (folded, site, truth) in sites {
            assert!((folded.weight(site) as f64 / truth - 1.0).abs() < 0.1, "{site}: {folded:?}");
        }
        assert!(
            summary.contains("477 MiB alloc-bytes, 1,201,000 alloc-count") && summary.contains('±'),
            "{summary}"
        );
    }
    collect(&host, &target, EXACT, &[&app]);
    assert_weights(&host, "alloc-count", &[("tiny", 1_000_000), ("leak", 100_000)]);
    let size = host.directory().join("r002mc.farprof").metadata().unwrap().len();
    assert!(size < 50_000, "over a million calls took {size} bytes");
}

#[test]
fn new_and_delete_are_seen_once_whoever_defines_them() {
    let (host, target) = (host(), SshTarget::start());
    let allocators = ["-l:libjemalloc.so.2", "-l:libtcmalloc_minimal.so.4"];
    for flags in ["", "-DREPLACED", "-static-libstdc++"].into_iter().chain(allocators) {
        let app = source("operators.cc").flags(flags).build_on(&target);
        collect(&host, &target, EXACT, &[&app]);
        let allocated =
            [("main;single", 800), ("arrays", 7000), ("leak_wide", 512), ("plain_malloc", 16 * MIB)];
        assert_weights(&host, "alloc-bytes", &allocated);
        assert_weights(&host, "leaked-bytes", &[("single", 0), ("arrays", 0), ("leak_wide", 512)]);
    }
    let app = source("known.c").build_on(&target);
    collect(&host, &target, &["--env", "LD_PRELOAD=libjemalloc.so.2"], &[&app]);
    assert_weights(&host, "alloc-bytes", &[("hold", 10_000_000), ("large", 5 * MIB)]);
}

#[test]
fn rust_is_charged_to_the_function_that_asked() {
    let (host, target) = (host(), SshTarget::start());
    let summary = collect(&host, &target, &[], &[&source("vectors.rs").build_on(&target)]);
    assert_weights(&host, "alloc-bytes", &[("vectors::build", 64_000)]);
    assert_weights(&host, "leaked-bytes", &[("vectors::build", 0), ("vectors::forget", 5000)]);
    assert!(summary.contains("vectors::build vectors vectors.rs:8"), "{summary}");
}

#[test]
fn forks_threads_and_handed_over_blocks_are_matched() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("hazards.c").build_on(&target);
    for options in [EXACT, &[]] {
        let summary = collect(&host, &target, options, &[&app, "forks"]);
        assert!(summary.contains("in 21 processes"), "{summary}");
        assert_weights(&host, "alloc-bytes", &[("forks;in_child", 200_000)]);
    }
    collect(&host, &target, EXACT, &[&app, "handover"]);
    assert_weights(&host, "alloc-count", &[("swap_blocks", 200_000)]);
    assert_weights(&host, "leaked-bytes", &[("swap_blocks", 6400)]);
    collect(&host, &target, EXACT, &[&app, "threads"]);
    assert_weights(&host, "alloc-count", &[("on_small_stack", 9000)]);
    assert_weights(&host, "leaked-bytes", &[("on_small_stack", 0)]);
}

#[test]
fn odd_stacks_and_closed_descriptors_do_no_harm() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("hazards.c").build_on(&target);
    let cases: [(&str, &[(&str, u64)]); 6] = [
        ("wrong_fiber", &[("padded", 100)]),
        ("shrunk_fiber", &[("padded", 100)]),
        ("fiber", &[("on_fiber", 7000)]),
        ("descriptors", &[("main;descriptors;after_closing", 7000)]),
        ("signals", &[("main;signals", 900), ("in_handler", 900)]),
        (
            "alike",
            &[
                ("alike;left", 1000),
                ("alike;right", 100_000),
                ("alike;variable_frame", 300),
                ("variable_frame", 303),
            ],
        ),
    ];
    for (case, expected) in cases {
        collect(&host, &target, EXACT, &[&app, case]);
        assert_weights(&host, "alloc-bytes", expected);
    }
}

#[test]
fn thousands_of_stacks_that_look_alike_are_told_apart() {
    let (host, target) = (host(), SshTarget::start());
    for flags in ["", "-fno-omit-frame-pointer"] {
        collect(&host, &target, EXACT, &[&source("hazards.c").flags(flags).build_on(&target), "many_stacks"]);
        assert_each_size_spells_its_stack(&host);
    }
}

#[test]
fn a_limit_on_address_space_is_left_to_the_program() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("hazards.c").build_on(&target);
    let within = |limit: u64, taken: u64| {
        let script = format!("ulimit -v {}; {app} takes_mebibytes {taken}", limit << 10);
        collect(&host, &target, &[], &["sh", "-c", &script])
    };
    within(100, 80);
    assert_weights(&host, "alloc-bytes", &[("takes_mebibytes", 80 * MIB)]);
    assert!(within(20, 15).contains("under a `ulimit -v` of less than 80 MB"));

    // Here the agent has the limit too.
    let limited = SshTarget::builder().before_login("ulimit -v 150000").start();
    collect(&host, &limited, &[], &[&source("hazards.c").build_on(&limited), "takes_mebibytes", "100"]);
    assert_weights(&host, "alloc-bytes", &[("takes_mebibytes", 100 * MIB)]);
}

#[test]
fn a_storm_of_forks_is_counted_even_in_a_container() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let app = source("hazards.c").build_on(&target);
    for container in [&[][..], &["unshare", "--pid", "--fork"]] {
        collect(&host, &target, &[], &[container, &[&app, "fork_storm"]].concat());
        assert_weights(&host, "alloc-bytes", &[("fork_storm;in_child", 5_000_000)]);
    }
}

#[test]
fn repeats_of_a_program_are_sampled_without_bias() {
    let (host, target) = (host(), SshTarget::start());
    let summary = collect(&host, &target, &[], &[&source("hazards.c").build_on(&target), "repeats"]);
    assert!(summary.contains("sampling by bytes"), "{summary}");
    let (bytes, calls) = (metric(&host, "alloc-bytes"), metric(&host, "alloc-count"));
    assert_eq!((bytes.total(), calls.total()), (96_000_000, 1_010_000));
    // Scaled one by one, the many processes without a sample of the small blocks would lose them.
    assert!(calls.weight("many_small") > 800_000, "{calls:?}");
    assert!((bytes.weight("few_large") as f64 / 8e7 - 1.0).abs() < 0.1, "{bytes:?}");
}

#[test]
fn hundreds_of_busy_threads_lose_nothing() {
    let (host, target) = (host(), SshTarget::start());
    collect(&host, &target, &[], &[&source("hazards.c").build_on(&target), "crowd"]);
    assert_weights(&host, "alloc-count", &[("in_crowd", 600_000)]);
    assert_weights(&host, "leaked-bytes", &[("in_crowd", 0)]);
}

#[test]
fn python_is_named_when_embedded_or_in_a_container_and_may_end_at_any_time() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = target.write("allocate.py", include_str!("../fixtures/runtimes/allocate.py"));
    let app = source("hazards.c").build_on(&target);
    let contained = ["unshare", "--pid", "--fork", "--mount-proc", DEBIAN_PYTHON, "-S", &script];
    for command in [&contained[..], &[&app, "embeds_python", "libpython3.11.so.1.0", &script]] {
        collect(&host, &target, &[], command);
        let bytes = metric(&host, "alloc-bytes");
        assert_eq!(bytes.weight("main;large") / 1_000_000, 30, "{command:?}: {bytes:?}");
    }
    let script = target.write("daemons.py", include_str!("../fixtures/memory/daemons.py"));
    collect(&host, &target, EXACT, &[DEBIAN_PYTHON, "-S", &script]);
}

#[test]
fn blocks_have_their_itt_task() {
    let (host, path) = (host(), format!("PYTHONPATH={}", itt::python_package().display()));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/memory/tasks.py");
    host.run(&["collect", "memory-consumption", "--env", &path, "--", DEBIAN_PYTHON, script]).success();
    for (task, megabytes) in [("task=inner", 5), ("task=outer", 4)] {
        let blocks = host.folded(&["--filter", task, "--filter", "size=up to 64 KiB"]);
        assert_eq!(blocks.total() / 100_000, 10 * megabytes, "{task}: {blocks:?}");
    }
}

#[test]
fn plugins_load_by_their_run_path_and_keep_their_names() {
    let (host, target) = (host(), SshTarget::start());
    target.run("mkdir plugins");
    let library = |name: &str, flags: &str| {
        source("plugin.c").name(name).flags("-shared -fPIC").flags(flags).build_on(&target)
    };
    library("plugins/libfirst.so", "-DWORK=first_work");
    library("plugins/libsecond.so", "-DWORK=second_work");
    let opener = library("libopener.so", "-Wl,--enable-new-dtags,-rpath=$ORIGIN/plugins");
    collect(&host, &target, EXACT, &[&source("hazards.c").build_on(&target), "plugins", &opener]);
    let expected =
        [("plugins;run_plugin;work;first_work", 10_000), ("plugins;run_plugin;work;second_work", 10_000)];
    assert_weights(&host, "alloc-bytes", &expected);
}

#[test]
fn an_exec_is_followed_unless_the_shim_could_not_load() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let (app, known) = (source("hazards.c").build_on(&target), source("known.c").build_on(&target));
    collect(&host, &target, EXACT, &[&app, "execs", &known]);
    assert_weights(&host, "alloc-bytes", &[("hazards", 12_000), ("main;hold", 10_000_000)]);
    let script = "setpriv --reuid 65534 sh -c 'echo \"[$LD_PRELOAD]\"'";
    let output = collect(&host, &target, &["--env", "LD_PRELOAD=libm.so.6"], &["sh", "-c", script]);
    assert!(output.starts_with("[libm.so.6]"), "{output}");
    let output = collect(&host, &target, &[], &[&app, "drops_root"]);
    assert!(output.starts_with(STARTED), "{output}");
}

#[test]
fn with_sudo_the_login_user_owns_the_shim_and_runs_the_program() {
    let (host, target) = (host(), SshTarget::start());
    target.run_as_root("echo 'tester ALL=(root) NOPASSWD: ALL' >/etc/sudoers.d/tester");
    let script = format!("id -u; stat -c %u $LD_PRELOAD; {}", source("known.c").build_on(&target));
    let output = collect(&host, &target, &["--sudo"], &["sh", "-c", &script]);
    assert!(output.starts_with(&format!("{0} {0} ", target.uid())), "{output}");
    assert_weights(&host, "alloc-bytes", &[("main;hold", 10_000_000)]);
}

#[test]
fn a_running_result_shows_live_memory_once() {
    let (host, target) = (host(), SshTarget::start());
    let mut child = start_and_meet(&host, &target, &["--", &source("known.c").build_on(&target), "wait"]);
    wait_until("the last leak is in a snapshot with its names", || {
        let outcome = host.run(&["export", "--format", "folded", "--metric", "leaked-bytes"]);
        Folded::parse(&outcome.stdout).weight("main;leak_after_failures") > 0
    });
    assert_known(&host);
    go_on(&mut child);
    Outcome::from(child.wait_with_output().unwrap()).success();
    assert_known(&host);
}

#[test]
fn the_program_outlives_a_stopped_or_killed_collector() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("sampled.c").build_on(&target);
    let script = format!("echo $FARPROF_HEAP >segment; {app} wait && /bin/true && echo here");
    // The segment's maker is the collector that this test has started.
    let signal = |name: &str| {
        let maker = "awk -F: '{print $1}' segment | xargs ipcs -m -i | grep -o 'cpid=[0-9]*' | cut -c6-";
        target.run(&format!("kill -{name} $({maker})"))
    };
    let mut child = start_and_meet(&host, &target, &["-k", "sample-bytes=100", "--", "sh", "-c", &script]);
    signal("STOP");
    go_on(&mut child);
    meet(&mut child);
    signal("CONT");
    let outcome = Outcome::from(child.wait_with_output().unwrap()).success();
    assert!(outcome.stderr.contains("lost to a full buffer"), "{outcome:?}");
    assert_eq!(metric(&host, "alloc-bytes").weight("sampled"), 500_000_000);

    let mut child = start_and_meet(&host, &target, &["-k", "exact=true", "--", "sh", "-c", &script]);
    signal("KILL");
    go_on(&mut child);
    meet(&mut child);
    assert!(!Outcome::from(child.wait_with_output().unwrap()).stderr.contains("ld.so"));
    wait_until("the segment is gone", || {
        target.run("ipcs -m -i $(cut -d: -f1 segment) 2>&1; true").contains("not found")
    });
}

#[test]
fn knobs_that_contradict_each_other_are_refused() {
    let arguments =
        ["collect", "memory-consumption", "-k", "exact=true", "-k", "sample-bytes=9", "--", "true"];
    host().run(&arguments).failure(2, &["only one of the two"]);
}
