//! Whole stacks and true names in native code that makes them hard to get.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use farprof_testkit::{Folded, Host, SshTarget};
use serde_json::Value;

use crate::{fixture, host};

pub const I686: &str = "i686-linux-gnu-gcc";

/// Profiles a command, and gives its samples by stack.
#[track_caller]
fn samples_of(host: &Host, target: &SshTarget, command: &[&str]) -> Folded {
    host.collect(target, &[&["--"], command].concat()).success();
    host.folded(&["--metric", "samples"])
}

#[track_caller]
fn assert_whole(samples: &Folded) {
    assert!(samples.share("[cut stack]") < 0.05, "{samples:?}");
}

#[test]
fn pages_that_were_never_touched_do_not_cut_stacks() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/holes.c").build_on(&target);
    // On a loaded machine the collector may come late to the first samples of each thread.
    let samples = samples_of(&host, &target, &[&program]);
    assert!(samples.share("[cut stack]") < 0.25, "{samples:?}");
    let [often, seldom] =
        ["run;often;kernel", "run;seldom;kernel"].map(|frames| samples.weight(frames) as f64);
    assert!((0.65..0.85).contains(&(often / (often + seldom))), "{samples:?}");
}

#[test]
fn a_main_loop_lends_its_callers_to_deep_samples_only_if_they_never_change() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/main_loop.c").build_on(&target);
    let samples = samples_of(&host, &target, &[&program, "1"]);
    assert!(2 * samples.weight("main;deep_caller;loop;heavy") > samples.weight("heavy"), "{samples:?}");
    let samples = samples_of(&host, &target, &[&program, "2"]);
    assert!(samples.weight("heavy") > 0 && samples.weight("shallow_caller;loop;heavy") == 0, "{samples:?}");
}

#[test]
fn assembly_gets_its_true_callers_whatever_its_tables_say() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/assembly.c").build_on(&target);
    let samples = samples_of(&host, &target, &[&program, "120"]);
    assert_whole(&samples);
    for frames in [
        "drive_pushes;pushes",
        "drive_realigns;realigns;helper",
        "drive_bare_table;bare_table",
        "drive_half_table;half_table",
        "drive_scratch_base;scratch_base;described_helper",
        "drive_red_zone;red_zone",
    ] {
        assert!(samples.share(&format!("main;{frames}")) > 0.1, "{frames}: {samples:?}");
    }
    assert!(samples.share("decoy") < 0.05 && samples.weight("inner_label") == 0, "{samples:?}");

    let address =
        target.run(&format!("nm {program} | awk '$3 == \"pushes\" {{ print $1 }}'; strip {program}"));
    let name = format!("assembly+0x{}", address.trim().trim_start_matches('0'));
    let samples = samples_of(&host, &target, &[&program, "60"]);
    assert_whole(&samples);
    assert!(samples.share(&name) > 0.1, "{name}: {samples:?}");
    let listing = host.run(&["report", "assembly", "--function", &name]).success().stdout;
    assert!(["push", "jne", "ret"].iter().all(|word| listing.contains(word)), "{listing}");
}

#[test]
fn a_stack_that_reaches_its_fibers_entry_is_whole() {
    let (host, target) = (host(), SshTarget::start());
    let samples = samples_of(&host, &target, &[&fixture("stacks/fibers.c").build_on(&target)]);
    assert_whole(&samples);
    for frames in [
        "from_libc;spin",
        "from_planted;spin",
        "fibers;from_null;spin",
        "fibers;trampoline;from_trampoline;spin",
    ] {
        assert!(samples.share(frames) > 0.15, "{frames}: {samples:?}");
    }
    assert!(samples.share("main") < 0.05, "{samples:?}");
}

#[test]
fn a_handler_on_its_own_stack_is_cut_for_that_reason() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/handlers.c").build_on(&target);
    let summary = host.collect(&target, &["--", &program, "own"]).success().stderr;
    assert!(summary.contains("callers on another stack") && !summary.contains("deeper"), "{summary}");
}

#[test]
fn programs_for_32_bit_x86_unwind() {
    let no_perf = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]).start();
    let (host, root) = (host(), SshTarget::builder().root().start());
    for (target, flags) in [
        (&root, ""),
        (&root, "-static -fno-pie -fno-omit-frame-pointer -g0 -fno-asynchronous-unwind-tables"),
        (&no_perf, ""),
    ] {
        let program = fixture("hotspots/split.c").compiler(I686).flags(flags).build_on(target);
        let samples = samples_of(&host, target, &[&program]);
        assert_whole(&samples);
        assert!(
            samples.share("main;parse;spin") > 0.3 && samples.share("main;render") > 0.15,
            "{flags}: {samples:?}"
        );
    }
    let samples = samples_of(&host, &root, &[&fixture("stacks/fibers.c").compiler(I686).build_on(&root)]);
    assert_whole(&samples);
    let samples = samples_of(&host, &root, &[&fixture("stacks/handlers.c").compiler(I686).build_on(&root)]);
    assert!(samples.share("main;raise") > 0.9 && samples.share("plain") > 0.3, "{samples:?}");
    let program = fixture("hotspots/brief.c").compiler(I686).build_on(&root);
    let samples = samples_of(&host, &root, &[&program, "kernel"]);
    assert!(samples.share("main") > 0.95 && samples.share("__kernel_vsyscall") > 0.4, "{samples:?}");
}

#[test]
fn code_keeps_its_names_on_anonymous_pages_unless_it_changes() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/moved.c").flags("-fno-toplevel-reorder").build_on(&target);
    let samples = samples_of(&host, &target, &[&program]);
    assert!(samples.share("main;moved") > 0.4 && samples.weight("replaced") == 0, "{samples:?}");

    let mut child = target.command(&program).arg("stay").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().next();
    let outcome = host.collect(&target, &["--pid", &child.id().to_string(), "-d", "1"]);
    child.kill().unwrap();
    child.wait().unwrap();
    outcome.success();
    let samples = host.folded(&["--metric", "samples"]);
    assert!(samples.share("main;moved") > 0.9, "{samples:?}");
}

#[test]
fn root_samples_threads_that_live_less_than_a_period() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    // In a control group of its own, where one can be made, the timers interrupt no other program.
    let mut mounts = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
        .into_iter()
        .filter(|mount| Path::new(mount).join("cgroup.procs").exists());
    let group = mounts.find_map(|mount| tempfile::tempdir_in(mount).ok()).map(tempfile::TempDir::keep);
    let enter =
        group.as_ref().map_or(String::new(), |group| format!("echo $$ > {}/cgroup.procs;", group.display()));
    let script = format!("{enter} exec {}", fixture("stacks/fleeting.c").build_on(&target));
    let outcome = host.collect(&target, &["--", "sh", "-c", &script]);
    group.into_iter().for_each(|group| _ = std::fs::remove_dir(group));
    outcome.success();
    let time = host.folded(&[]);
    assert!(time.share("[unsampled]") < 0.25 && time.share("job") > 0.4, "{time:?}");
    assert!(
        time.0.iter().all(|(stack, _)| stack.starts_with("fleeting;") || stack.starts_with("sh;")),
        "{time:?}"
    );
}

#[test]
fn fortran_and_openmp_code_has_the_names_of_its_source() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("stacks/names.f90")
        .compiler("gfortran")
        .flags("-fopenmp -fno-inline -J/tmp")
        .build_on(&target);
    let samples = samples_of(&host, &target, &["env", "OMP_NUM_THREADS=1", &program]);
    for frames in [
        "solver;kern::relax;GOMP_parallel;kern::relax",
        "solver;outside",
        "solver;inside",
        "solver;GOMP_parallel;solver",
    ] {
        assert!(samples.share(frames) > 0.08, "{frames}: {samples:?}");
    }
    assert!(host.folded(&["--function", "relax"]).total() > 0);
}

#[test]
fn a_library_is_charged_to_its_caller_and_folded_code_has_all_its_names() {
    let (host, target) = (host(), SshTarget::start());
    let program =
        fixture("stacks/callers.c").flags("-ffunction-sections -fuse-ld=lld -Wl,--icf=all").build_on(&target);
    let summary = host.collect(&target, &["-r", "run", "--", &program]).success().stderr;
    assert!(
        summary.contains("idle [folded with ran_for_a_while]") && summary.contains("source --function fill"),
        "{summary}"
    );
    assert!(host.folded(&["-r", "run", "--function", "ran_for_a_while"]).total() > 0);

    let (all, own) = (host.folded(&["-r", "run"]), host.folded(&["-r", "run", "--stack-mode", "own"]));
    assert_eq!(own.total(), all.total());
    assert_eq!(own.weight("callers;main;fill"), all.weight("fill"));
    assert!(own.0.iter().all(|(stack, _)| !stack.contains("memset")), "{own:?}");
    let plus_one = host.folded(&["-r", "run", "--stack-mode", "own-plus-one"]);
    assert!(
        plus_one
            .0
            .iter()
            .any(|(stack, _)| stack.starts_with("callers;main;fill;") && stack.contains("memset"))
    );
    let summary =
        host.run(&["report", "summary", "-r", "run", "--stack-mode", "own", "--format", "json"]).success();
    assert_eq!(serde_json::from_str::<Value>(&summary.stdout).unwrap()["rows"][0]["function"], "fill");
    let vtune =
        host.run(&["-report", "hotspots", "-r", "run", "-call-stack-mode", "user-only"]).success().stdout;
    assert!(vtune.contains("fill") && !vtune.contains("memset"), "{vtune}");
    host.run(&["report", "hotspots", "-r", "run", "--stack-mode", "mine"]).failure(2, &["own-plus-one"]);
}
