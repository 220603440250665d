//! Sampling and unwinding of launched programs, whose split of time is known from their source.

use farprof_testkit::{Folded, SshTarget};

use crate::{fixture, host};

const MILLISECOND: f64 = 1e6;

#[track_caller]
fn assert_near(what: &str, found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= tolerance,
        "{what} is {found}, not {expected} give or take {tolerance}"
    );
}

/// Profiles a command, and gives its samples by stack.
#[track_caller]
fn samples_of(target: &SshTarget, command: &[&str]) -> Folded {
    let host = host();
    host.collect(target, &[&["--"], command].concat()).success();
    host.folded(&["--metric", "samples"])
}

#[track_caller]
fn assert_split(what: &str, samples: &Folded) {
    for (frames, share) in [("main;parse;spin", 3.0), ("main;render;blend;spin", 2.0), ("main;spin", 1.0)] {
        assert_near(&format!("{what}: {frames} in {samples:?}"), samples.share(frames), share / 6.0, 0.06);
    }
}

#[test]
fn the_split_of_time_is_right_for_root_and_for_an_ordinary_user() {
    for target in [SshTarget::start(), SshTarget::builder().root().start()] {
        let (host, program) = (host(), fixture("hotspots/split.c").build_on(&target));
        let summary = host.collect(&target, &["--", &program]).success().stderr;
        assert!(summary.contains("spin") && summary.contains("split.c:4"), "{summary}");
        let samples = host.folded(&["--metric", "samples"]);
        assert_split(target.user(), &samples);
        assert!(samples.share("split;_start") > 0.98, "{samples:?}");
        assert!(host.folded(&[]).total() as f64 > 590.0 * MILLISECOND);
    }
}

#[test]
fn every_linker_and_kind_of_table_unwinds() {
    let target = SshTarget::start();
    let no_tables = "-fno-asynchronous-unwind-tables -fno-unwind-tables";
    for (index, flags) in [
        "-fuse-ld=lld",
        "-fuse-ld=mold",
        "-no-pie -fno-pie -Wl,--build-id=none",
        "-static",
        "-static-pie -fuse-ld=lld",
        "-Wl,--no-eh-frame-hdr",
        // Leaves .debug_frame, compressed.
        &format!("{no_tables} -gz"),
    ]
    .into_iter()
    .enumerate()
    {
        let program =
            fixture("hotspots/split.c").name(&format!("split{index}")).flags(flags).build_on(&target);
        let samples = samples_of(&target, &[&program]);
        assert_split(flags, &samples);
        assert!(samples.share("_start") > 0.98, "{flags}: {samples:?}");
    }
}

#[test]
fn compiled_code_needs_neither_tables_nor_frame_pointers() {
    let target = SshTarget::start();
    let bare = |flags| {
        let program = fixture("hotspots/split.c").flags("-g0 -fno-asynchronous-unwind-tables").flags(flags);
        samples_of(&target, &[&program.build_on(&target)])
    };
    for flags in ["-fno-omit-frame-pointer", ""] {
        let samples = bare(flags);
        assert_near("parse", samples.share("main;parse;spin"), 0.5, 0.06);
        assert!(samples.share("_start") > 0.98, "{samples:?}");
    }
}

#[test]
fn musl_stacks_reach_the_root_though_its_start_up_code_has_no_tables() {
    let target = SshTarget::start();
    for flags in ["", "-static"] {
        let program = fixture("hotspots/split.c").compiler("musl-gcc").flags(flags).build_on(&target);
        let samples = samples_of(&target, &[&program]);
        assert!(samples.share("split;_start") > 0.9, "{flags}: {samples:?}");
    }
}

#[test]
fn a_program_that_the_kernel_hides_is_named() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("greet.c").build_on(&target);
    assert!(!host.collect(&target, &["--", &program]).success().stderr.contains("stopped sampling"));
    target.run("chmod 111 greet");
    let summary = host.collect(&target, &["--", &program]).success().stderr;
    assert!(summary.contains("stopped sampling greet"), "{summary}");
}

#[test]
fn awkward_frames_reach_the_root() {
    let target = SshTarget::start();
    for linker in ["bfd", "lld", "mold"] {
        let program = fixture("hotspots/awkward.c").flags(&format!("-fuse-ld={linker}")).build_on(&target);
        let samples = samples_of(&target, &[&program]);
        assert!(samples.share("awkward;_start") > 0.985, "{linker}: {samples:?}");
        for frames in [
            "main;through_signal",
            "__restore_rt;handler;spin",
            "main;in_vdso",
            "main;through_plt",
            "main;realigned;spin",
            "main;over_bare_leaf;bare_leaf",
            "main;over_rbx_frame;based_on_rbx;uses_rbx;spin",
        ] {
            assert_near(
                &format!("{linker}: {frames} in {samples:?}"),
                samples.share(frames),
                1.0 / 6.0,
                0.06,
            );
        }
    }
}

#[test]
fn libraries_that_share_an_address_keep_their_own_names() {
    let target = SshTarget::start();
    let [one, two] = ["in_one", "in_two"].map(|name| {
        fixture("hotspots/plugin.c")
            .name(&format!("{name}.so"))
            .flags(&format!("-shared -fPIC -DNAME={name}"))
            .build_on(&target)
    });
    let samples = samples_of(&target, &[&fixture("hotspots/plugins.c").build_on(&target), &one, &two]);
    assert_near("in_one", samples.share("main;work;in_one"), 1.0 / 3.0, 0.06);
    assert_near("in_two", samples.share("main;work;in_two"), 2.0 / 3.0, 0.06);
}

#[test]
fn tasks_that_live_two_milliseconds_get_whole_stacks() {
    let target = SshTarget::start();
    let samples = samples_of(&target, &[&fixture("hotspots/brief.c").build_on(&target), "2ms"]);
    for frames in ["in_thread", "main;in_child", "main;after_exec"] {
        assert!(samples.weight(frames) >= 80, "{frames}: {samples:?}");
    }
    assert!(samples.share("[cut stack]") < 0.03, "{samples:?}");
}

#[test]
fn cpu_time_agrees_with_the_kernels_account() {
    let target = SshTarget::start();
    let program = fixture("hotspots/brief.c").build_on(&target);
    for (mode, process) in [("instant", "true"), ("kernel", "brief")] {
        let host = host();
        let account: f64 =
            host.collect(&target, &["--", &program, mode]).success().stdout.trim().parse().unwrap();
        let time = host.folded(&[]);
        // The events' clock runs on while a hypervisor has the CPU, and the kernel's account does not.
        assert!((0.97..1.25).contains(&(time.total() as f64 / account)), "{mode}: {account} and {time:?}");
        assert!(time.share(&format!("{process};[unsampled]")) > 0.3, "{mode}: {time:?}");
        assert_eq!(host.folded(&["--metric", "samples"]).weight("[unsampled]"), 0);
    }
}

#[test]
fn root_sees_the_kernel_under_its_callers() {
    let target = SshTarget::builder().root().start();
    let samples = samples_of(&target, &[&fixture("hotspots/brief.c").build_on(&target), "kernel"]);
    let reading =
        samples.0.iter().filter(|(stack, _)| stack.contains(";main;") && stack.contains(";vfs_read;"));
    assert_near(
        "the kernel's share",
        Folded(reading.cloned().collect()).total() as f64 / samples.total() as f64,
        2.0 / 3.0,
        0.1,
    );
}

#[test]
fn deep_stacks_come_out_whole_when_they_hold_still() {
    let target = SshTarget::start();
    let program = fixture("hotspots/deep.c").build_on(&target);
    for (mode, frames) in
        [("still", "main;first;large_frame;spin_first"), ("recursion", "main;descend;descend")]
    {
        let samples = samples_of(&target, &[&program, mode]);
        assert!(samples.share(frames) > 0.85, "{mode}: {}", samples.share(frames));
    }
}

#[test]
fn deep_stacks_never_get_a_caller_that_was_not_there() {
    let target = SshTarget::start();
    let program = fixture("hotspots/deep.c").build_on(&target);
    for mode in ["alternating", "lopsided", "rare", "warm-up", "sleeping"] {
        let samples = samples_of(&target, &[&program, mode]);
        assert!(samples.share("large_frame;spin_first") > 0.3, "{mode}: {samples:?}");
        for invented in ["first;large_frame;spin_second", "second;large_frame;spin_first", "deep;large_frame"]
        {
            assert_eq!(samples.weight(invented), 0, "{mode}: {samples:?}");
        }
    }
}

#[test]
fn samples_that_the_ring_lost_are_counted() {
    let target = SshTarget::start();
    let (host, program) = (host(), fixture("hotspots/split.c").build_on(&target));
    // Stops the program's sibling, the collector, for the whole of the program's run.
    let script = format!(
        "for pid in $(cat /proc/$PPID/task/*/children); do [ $pid = $$ ] || collector=$pid; done
         kill -STOP $collector; {program}; kill -CONT $collector"
    );
    let summary = host.collect(&target, &["--", "sh", "-c", &script]).success().stderr;
    assert!(summary.contains("lost"), "{summary}");
    let time = host.folded(&[]);
    assert!(time.share("split;[unsampled]") > 0.5 && time.total() as f64 > 590.0 * MILLISECOND, "{time:?}");
}

#[test]
fn an_overloaded_collector_sheds_openly_and_keeps_the_shares() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let program = fixture("hotspots/tower.c").build_on(&target);
    let summary = host.collect(&target, &["--frequency", "15000", "--", &program]).success().stderr;
    // A collector that gets too little of a CPU loses them in the ring instead.
    assert!(summary.contains("shed") || summary.contains("lost to a full buffer"), "{summary}");
    let time = host.folded(&[]);
    let [often, seldom] = ["often", "seldom"].map(|function| time.weight(function) as f64);
    assert_near("the share of often", often / (often + seldom), 0.75, 0.08);
    assert!(time.total() as f64 > 2900.0 * MILLISECOND, "{summary}");
}

#[test]
fn a_long_recording_lets_go_of_binaries_that_are_gone() {
    const BINARIES: usize = 600;
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("hotspots/brief.c").build_on(&target);
    // The symbolizer is the child of the program's sibling, the collector. It holds two files for each module.
    let script = format!(
        "for pid in $(cat /proc/$PPID/task/*/children); do [ $pid = $$ ] || collector=$pid; done
         symbolizer=$(echo $(cat /proc/$collector/task/*/children))
         for n in $(seq {BINARIES}); do cp {program} copy$n; ./copy$n exec; done
         rm copy*; sleep 2
         for try in $(seq 60); do [ $(ls /proc/$symbolizer/fd | wc -l) -lt {BINARIES} ] && break; sleep 1; done
         ls /proc/$symbolizer/fd | wc -l"
    );
    let open = host.collect(&target, &["--keep-last", "5s", "--", "sh", "-c", &script]).success().stdout;
    assert!((4..BINARIES).contains(&open.trim().parse().unwrap()), "the symbolizer has {open} files open");
}
