//! Hotspots on targets that refuse perf events, are old, or have little locked memory.

use farprof_testkit::{Folded, SshBuilder, SshTarget};

use crate::{fixture, host};

pub fn without_perf() -> SshBuilder {
    SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)])
}

/// A loaded machine leaves more time `[unsampled]`, so shares are of what was sampled.
#[track_caller]
fn assert_shares(folded: &Folded, expected: &[(&str, f64)], tolerance: f64) {
    let sampled = (folded.total() - folded.weight("[unsampled]")) as f64;
    for (frames, share) in expected {
        assert!((folded.weight(frames) as f64 / sampled - share).abs() < tolerance, "{frames}: {folded:#?}");
    }
}

const SPLIT: [(&str, f64); 3] =
    [("main;parse;spin", 0.5), ("main;render;blend;spin", 0.333), ("main;spin", 0.167)];

#[test]
fn ptrace_gives_the_same_split_and_blames_the_filter() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/split.c").build_on(&target);
    let summary =
        host.collect(&target, &["--", "sh", "-c", &format!("{app}; {app}; {app}")]).success().stderr;
    assert!(
        summary.contains("ptrace") && summary.contains("seccomp") && !summary.contains("paranoid"),
        "{summary}"
    );
    let folded = host.folded(&[]);
    assert_shares(&folded, &SPLIT, 0.1);
    assert!((1.75e9..2.1e9).contains(&(folded.total() as f64)), "{folded:#?}");
    assert_eq!(folded.weight("[cut stack];spin"), 0, "{folded:#?}");
}

#[test]
fn ptrace_counts_the_time_of_zombies_and_of_a_thread_that_execs_once() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/zombies.c").flags("-pthread").build_on(&target);
    for command in [&["--", &app][..], &["--", &app, "stay"]] {
        let truth: f64 = host.collect(&target, command).success().stdout.trim().parse().unwrap();
        let folded = host.folded(&[]);
        assert!((folded.total() as f64 / truth - 1.0).abs() < 0.1, "{truth}: {folded:#?}");
    }
}

#[test]
fn ptrace_wakes_no_sleeper_loses_no_signal_and_keeps_job_control() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/delicate.c").build_on(&target);
    let said = host.collect(&target, &["--frequency", "2000", "--", &app]).success().stdout;
    assert_eq!(said, "interrupted 0, woken 0, signals 3000, sum 4501500, stayed 1\n");
    assert!(host.folded(&[]).weight("event_loop") > 0);
}

#[test]
fn ptrace_cuts_no_call_short_and_still_samples_the_caller() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/whole_calls.c").build_on(&target);
    let outcome = host.collect(&target, &["--frequency", "2000", "--", &app, "150"]).success();
    assert_eq!(outcome.stdout, "cut 0, interrupted 0, corrupt 0\n", "{outcome:?}");
    let folded = host.folded(&[]);
    assert!(folded.weight("send_block") > 0 && folded.weight("main;read_devices") > 0, "{folded:#?}");
}

#[test]
fn a_write_is_finished_even_if_the_ptrace_sampler_dies_meanwhile() {
    let target = without_perf().start();
    let app = fixture("hotspots/kill_tracer.c").build_on(&target);
    let outcome = host().collect(&target, &["--frequency", "2000", "--", &app]);
    assert_eq!(outcome.stdout, "killed 1, cut 0, corrupt 0\n", "{outcome:?}");
}

#[test]
fn ptrace_spares_a_thread_whose_ignored_signals_would_wake_another() {
    let (host, target) = (host(), without_perf().start());
    let app = fixture("hotspots/ignored_signals.c").build_on(&target);
    let outcome = host.collect(&target, &["--frequency", "5000", "--", &app]).success();
    assert_eq!(outcome.stdout, "interrupted 0\n");
    assert!(outcome.stderr.contains("SIGCHLD"), "{outcome:?}");
    assert!(host.folded(&[]).weight("bystander") > 0);
}

#[test]
fn ptrace_spares_programs_that_use_it_themselves() {
    let target = without_perf().start();
    let tracer = fixture("hotspots/tracer.c").build_on(&target);
    let outcome = host().collect(&target, &["--frequency", "5000", "--", &tracer]).success();
    assert_eq!(outcome.stdout, "refused 0\n");
    assert!(outcome.stderr.contains("The time of tracer and of its children"), "{outcome:?}");

    for flags in ["-fsanitize=address", "-fsanitize=address -static-libasan"] {
        let app = fixture("hotspots/split.c").flags(flags).build_on(&target);
        let (checked, unchecked) = (host(), host());
        let outcome = checked.collect(&target, &["--return-app-exitcode", "--", &app]).success();
        assert!(outcome.stderr.contains("LeakSanitizer"), "{outcome:?}");
        let folded = checked.folded(&[]);
        assert!(folded.total() > 500_000_000 && folded.weight("spin") == 0, "{folded:#?}");
        unchecked.collect(&target, &["--env", "ASAN_OPTIONS=detect_leaks=0", "--", &app]).success();
        assert!(unchecked.folded(&[]).weight("spin") > 0);
    }
}

/// Builds family.c twice, so that the exec changes the program.
fn family(target: &SshTarget) -> [String; 2] {
    ["first", "second"].map(|name| fixture("hotspots/family.c").name(name).flags("-no-pie").build_on(target))
}

#[track_caller]
fn assert_whole_family(folded: &Folded) {
    let places = ["main;in_main", "in_thread", "main;in_child", "main;after_exec", "main;in_orphan"];
    assert_shares(folded, &places.map(|frames| (frames, 0.2)), 0.12);
    for (stack, _) in folded.0.iter().filter(|(stack, _)| stack.contains(";main;")) {
        let process = if stack.contains("after_exec") { "second;" } else { "first;" };
        assert!(
            stack.starts_with(process) || !stack.contains("_exec") && !stack.contains(";in_main"),
            "{stack}"
        );
    }
}

#[test]
fn ptrace_follows_threads_children_execs_and_orphans() {
    let (host, target) = (host(), without_perf().start());
    let [first, second] = family(&target);
    host.collect(&target, &["--", &first, &second]).success();
    assert_whole_family(&host.folded(&[]));
}

#[test]
fn ptrace_tells_apart_libraries_at_one_address() {
    let (host, target) = (host(), without_perf().start());
    let [a, b] = ["alpha", "omega"].map(|name| {
        fixture("hotspots/plugin.c")
            .name(name)
            .flags(&format!("-shared -fPIC -DNAME={name}"))
            .build_on(&target)
    });
    host.collect(&target, &["--", &fixture("hotspots/plugins.c").build_on(&target), &a, &b]).success();
    assert_shares(&host.folded(&[]), &[("work;alpha", 0.333), ("work;omega", 0.667)], 0.2);
}

#[test]
fn with_no_method_left_the_error_gives_both_causes() {
    let refused = [(libc::SYS_perf_event_open, libc::ENOSYS), (libc::SYS_ptrace, libc::EPERM)];
    let target = SshTarget::builder().refusing(&refused).start();
    host()
        .collect(&target, &["--", "true"])
        .failure(1, &["blocks perf_event_open", "blocks ptrace", "seccomp profile"]);
}

#[test]
fn a_kernel_as_old_as_centos_7s_gives_the_same_profile() {
    let (host, target) = (host(), SshTarget::start());
    let old = format!("{} {}", target.exec_target(), fixture("hotspots/old_kernel.c").build_on(&target));
    let [first, second] = family(&target);
    let summary = host.run(&["collect", "-t", &old, "--", &first, &second]).success().stderr;
    assert!(!summary.contains("ptrace"), "{summary}");
    assert_whole_family(&host.folded(&[]));
}

#[test]
fn a_locked_memory_limit_of_64_kb_is_enough() {
    let (host, target) = (host(), SshTarget::builder().before_login("ulimit -l 64").start());
    host.collect(&target, &["--", &fixture("hotspots/split.c").build_on(&target)]).success();
    assert_shares(&host.folded(&[]), &SPLIT, 0.1);
}

#[test]
fn a_32_bit_program_has_the_right_leaf_functions() {
    for target in [SshTarget::start(), without_perf().start()] {
        let app = fixture("hotspots/narrow.c").flags("-m32 -nostdlib -static -fno-pie").build_on(&target);
        let host = host();
        host.collect(&target, &["--", &app]).success();
        assert_shares(&host.folded(&[]), &[("heavy", 0.75), ("light", 0.25)], 0.2);
    }
}
