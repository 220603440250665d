//! What memory-consumption does where the heap shim cannot see, and how the shim agrees with a peer.

use std::process::Stdio;

use farprof_testkit::{Host, Outcome, SshTarget, wait_until};

use crate::host;
use crate::memory::{collect, go_on, meet, metric, source, start_and_meet};

#[track_caller]
fn assert_hog_is_seen(host: &Host) {
    let folded = host.folded(&[]);
    assert!(folded.weight("main;hog") > 0, "{folded:#?}");
}

#[test]
fn a_static_program_gets_the_best_method_that_is_allowed() {
    let refused = [(libc::SYS_perf_event_open, libc::EPERM)];
    let rungs = [
        (SshTarget::builder().root(), "Method uprobes"),
        (SshTarget::builder(), "Method page faults"),
        (SshTarget::builder().refusing(&refused), "Method resident size"),
    ];
    for (builder, method) in rungs {
        let (host, target) = (host(), builder.start());
        let app = source("hog.c").flags("-static").build_on(&target);
        let mut child = start_and_meet(&host, &target, &["--", &app, "wait"]);
        go_on(&mut child);
        meet(&mut child);
        wait_until("there is data", || !host.run(&["export", "--format", "folded"]).stdout.is_empty());
        go_on(&mut child);
        let summary = Outcome::from(child.wait_with_output().unwrap()).success().stderr;
        let summary = summary.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(summary.contains(method) && summary.contains("linked statically"), "{summary}");
        assert!(!summary.contains("0 leaked-bytes"), "{summary}");
        match method {
            "Method uprobes" => assert!(metric(&host, "alloc-bytes").weight("main;modest;fill") > 0),
            "Method page faults" => assert_hog_is_seen(&host),
            _ => assert!(host.folded(&[]).weight("hog;[resident]") > 0),
        }
    }
}

#[test]
fn memory_that_the_shim_misses_is_pointed_out() {
    let (host, target) = (host(), SshTarget::start());
    let summary =
        collect(&host, &target, &[], &[&source("hog.c").flags("-DOWN=mi_malloc").build_on(&target)]);
    assert!(summary.contains("has mimalloc built in, so some memory is not seen"), "{summary}");
    assert_hog_is_seen(&host);

    // Nothing but its growth gives this one away.
    let app = source("hog.c").flags("-DOWN=private_pool").build_on(&target);
    let mut child = start_and_meet(&host, &target, &["--", &app, "wait"]);
    go_on(&mut child);
    meet(&mut child);
    wait_until("page faults are sampled", || host.run(&["report"]).stdout.contains("page faults by stack"));
    go_on(&mut child);
    let summary = Outcome::from(child.wait_with_output().unwrap()).success().stderr;
    assert!(summary.contains("The resident size of hog grew by"), "{summary}");
}

#[test]
fn pythons_own_arenas_do_not_block_a_gate_on_the_total() {
    let (host, target) = (host(), SshTarget::start());
    let script = "import time; kept = [str(n) for n in range(1000000)]; time.sleep(0.3)";
    let summary = collect(&host, &target, &["-r", "run"], &[farprof_testkit::DEBIAN_PYTHON, "-c", script]);
    assert!(summary.contains("for itself"), "{summary}");
    host.run(&["diff", "run", "run", "--fail-above", "5%"]).success();
}

#[test]
fn a_static_program_behind_a_script_gets_page_faults() {
    let (host, target) = (host(), SshTarget::start());
    let script = format!("{} wait; true", source("hog.c").flags("-static").build_on(&target));
    let mut child = start_and_meet(&host, &target, &["--", "sh", "-c", &script]);
    wait_until("it is noticed", || host.run(&["report"]).stdout.contains("hog runs without the heap shim"));
    go_on(&mut child);
    meet(&mut child);
    go_on(&mut child);
    Outcome::from(child.wait_with_output().unwrap()).success();
    assert!(metric(&host, "page-faults").weight("main;hog") > 0);
    let table = host.run(&["report", "hotspots", "--metric", "page-faults"]).success().stdout;
    assert!(table.contains('≥'), "the faults before sampling began are missing:\n{table}");
}

#[test]
fn attaching_probes_only_when_asked_to() {
    let target = SshTarget::builder().root().start();
    let app = source("hog.c").build_on(&target);
    for options in [&[][..], &["--intrusive", "-k", "probes=true"]] {
        let host = host();
        let mut program =
            target.command(&app).arg("wait").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        meet(&mut program);
        let arguments = [&["memory-consumption", "--process", &app], options].concat();
        let collecting =
            host.collect_command(&target, &arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        wait_until("recording has begun", || host.run(&["report"]).stdout.contains("page faults by stack"));
        go_on(&mut program);
        meet(&mut program);
        go_on(&mut program);
        assert!(program.wait().unwrap().success());
        let summary = Outcome::from(collecting.unwrap().wait_with_output().unwrap()).success().stderr;
        assert_eq!(summary.contains("uprobes on the allocator"), !options.is_empty(), "{summary}");
        assert!(host.folded(&[]).weight("fill") > 0, "{summary}");
        assert!(metric(&host, "page-faults").weight("main;hog") > 0);
    }
}

#[test]
fn a_setuid_program_keeps_its_rights_and_gets_its_resident_size() {
    let (host, target) = (host(), SshTarget::start());
    let app = target.absolute(&source("hog.c").build_on(&target));
    let id = target.absolute("id");
    target.run_as_root(&format!("cp /usr/bin/id {id}; chown 0 {app}; chmod 4755 {app} {id}"));
    let output = collect(&host, &target, &[], &["sh", "-c", "./id -u"]);
    assert!(output.starts_with("0 "), "{output}");
    let summary = collect(&host, &target, &[], &[&app]);
    assert!(summary.contains("hog is setuid") && host.folded(&[]).weight("hog;[resident]") > 0, "{summary}");
}

#[test]
fn exact_mode_agrees_with_heaptrack_on_a_real_program() {
    let (host, target) = (host(), SshTarget::start());
    let script = "my %seen; $seen{$_} = 'x' x ($_ % 300) for 1 .. 20000; delete $seen{$_} for 1 .. 10000;";
    target.write("job.pl", script);
    let peer = target.run(
        "PERL_HASH_SEED=1 heaptrack -o peer perl job.pl >/dev/null 2>&1; heaptrack_print -H sizes peer.* >/dev/null; cat sizes",
    );
    let rows = peer.lines().filter_map(|line| line.split_once('\t'));
    let rows: Vec<(u64, u64)> =
        rows.map(|(size, calls)| (size.parse().unwrap(), calls.parse().unwrap())).collect();
    collect(&host, &target, &["-k", "exact=true", "--env", "PERL_HASH_SEED=1"], &["perl", "job.pl"]);
    // heaptrack's own C++ library allocates a little.
    let (calls, bytes) =
        rows.iter().fold((0, 0), |(calls, bytes), row| (calls + row.1, bytes + row.0 * row.1));
    for (name, theirs) in [("alloc-count", calls), ("alloc-bytes", bytes)] {
        let ours = metric(&host, name).total();
        assert!(ours.abs_diff(theirs) < theirs / 50, "{name}: {ours} against heaptrack's {theirs}");
    }
}
