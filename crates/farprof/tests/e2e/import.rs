//! `import`, on what the real perf records and on folded text, and `collect` through a target's perf.

use std::fs;
use std::process::Command;

use farprof_testkit::{Folded, Host, SshTarget, output};

use crate::{fixture, host};

const FRAME_POINTERS: &str = "-O0 -fno-omit-frame-pointer";
const RECORD: &str = "perf record -q -N --no-bpf-event -F 499";

fn shell(host: &Host, script: &str) -> String {
    output(Command::new("sh").args(["-c", script]).current_dir(host.directory()))
}

fn with_program(flags: &str) -> Host {
    let host = host();
    fixture("hotspots/split.c").flags(flags).build_in(host.directory());
    host
}

fn import(host: &Host, arguments: &[&str]) -> Folded {
    let _ = fs::remove_file(host.directory().join("new.farprof"));
    host.run(&[&["import", "-r", "new.farprof"], arguments].concat()).success();
    host.folded(&["-r", "new.farprof", "--metric", "samples"])
}

fn perfs_count(host: &Host, file: &str) -> u64 {
    shell(host, &format!("perf script -G -F tid -i {file}")).lines().count() as u64
}

#[track_caller]
fn assert_split(stacks: &Folded) {
    let whole = stacks.weight("main") as f64;
    for (frames, share) in [("main;parse;spin", 0.5), ("main;render;blend;spin", 0.333), ("main;spin", 0.167)]
    {
        assert!((stacks.weight(frames) as f64 / whole - share).abs() < 0.12, "{frames}: {stacks:?}");
    }
}

#[test]
fn dwarf_stacks_are_unwound_from_files_pipes_and_compressed_files() {
    let host = with_program("");
    for (file, output) in [("plain", "-o plain"), ("pipe", "-o - >pipe"), ("packed", "-z -o packed")] {
        shell(&host, &format!("{RECORD} -e cpu-clock --call-graph dwarf {output} ./split"));
        let stacks = import(&host, &[file]);
        assert_split(&stacks);
        assert!(stacks.share("split;_start") > 0.8, "{stacks:?}");
        assert_eq!(stacks.total(), perfs_count(&host, file), "{file}");
    }
    assert!(host.run(&["report", "source", "--function", "spin"]).success().stdout.contains("BURN(ms)"));

    let whole = fs::read(host.directory().join("plain")).unwrap();
    fs::write(host.directory().join("cut"), &whole[..whole.len() / 2]).unwrap();
    host.run(&["import", "cut", "-r", "cut.farprof"]).failure(0, &["warning", "cut off"]);
    let share = host.folded(&["-r", "cut.farprof", "--metric", "samples"]).total() as f64
        / perfs_count(&host, "plain") as f64;
    assert!((0.3..0.7).contains(&share), "{share}");
}

#[test]
fn each_event_is_a_metric_and_the_running_kernel_is_named() {
    let host = with_program(FRAME_POINTERS);
    let job = "sh -c './split; dd if=/dev/urandom of=/dev/null bs=1M count=40 status=none'";
    shell(&host, &format!("{RECORD} -o perf.data -g -e cpu-clock -e page-faults/period=1/ {job}"));
    assert_eq!(import(&host, &["perf.data"]).total(), perfs_count(&host, "perf.data"));
    let time = host.folded(&[]);
    assert_split(&time);
    assert!(time.weight("vfs_read") > 0, "{time:?}");
    assert!(host.folded(&["--metric", "page-faults/period=1/"]).weight("dd") >= 100);
}

#[test]
fn another_build_at_the_recorded_path_gives_no_names() {
    let host = with_program(FRAME_POINTERS);
    shell(&host, &format!("{RECORD} -g -o listed ./split && {RECORD} -g -B -o unlisted ./split"));
    assert_split(&import(&host, &["unlisted"]));
    let other = fixture("hotspots/split.c").name("other").flags("-O1").build_in(host.directory());
    // Writing over it keeps its inode.
    shell(&host, &format!("mkdir kept && cp split kept/renamed && cat {} >split", other.display()));
    for file in ["listed", "unlisted"] {
        assert_eq!(import(&host, &[file]).weight("spin"), 0);
        assert!(host.run(&["report"]).success().stdout.contains("--search-dir"));
    }
    assert_split(&import(&host, &["listed", "--search-dir", "kept"]));
}

#[test]
fn folded_text_reads_the_same_however_it_was_saved() {
    let host = host();
    let clean = "main;operator new 7\nmain;parse;scan 42\n";
    let saved =
        "\u{feff}# a comment\r\n\r\nmain;operator new\t7.0 \r\nmain;parse;scan 40\rmain;parse;scan  2";
    let utf16 = |bytes_of: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes_of).collect::<Vec<_>>();
    for text in [clean.into(), saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(host.directory().join("stacks"), text).unwrap();
        assert_eq!(import(&host, &["stacks"]).0, Folded::parse(clean).0);
    }
    host.run(&["import", "stacks", "-r", "new.farprof"]).failure(1, &["never overwrites"]);

    let bad: [(&[u8], i32, &str); 7] = [
        (b"a;b 1\na;c 1.5\n", 1, "line 2"),
        (b"a;b -1\n", 1, "line 1"),
        (b"a;b 1 2\na;c 3 4\n", 1, "two weights"),
        (b"a 1\ncaf\xe9 1\n", 1, "line 2 is not UTF-8"),
        (b"", 1, "empty"),
        (b"\x7fELF\x02\x01\x01\0", 1, "not perf.data"),
        (b"a;b 1\na;c", 0, "cut off"),
    ];
    for (bytes, status, message) in bad {
        fs::write(host.directory().join("bad"), bytes).unwrap();
        host.run(&["import", "bad", "-r", "bad.farprof"]).failure(status, &[message]);
        assert_eq!(host.directory().join("bad.farprof").exists(), status == 0);
    }
}

/// Its perf is this machine's: only `uname` says otherwise.
fn target_with_no_agent() -> SshTarget {
    let target = SshTarget::start();
    target.run("echo 'PATH=~/bin:$PATH' >>.bashrc");
    target.write("bin/uname", "#!/bin/sh\necho Linux mips64");
    target
}

#[test]
fn a_target_with_no_agent_is_recorded_by_its_perf() {
    let target = target_with_no_agent();
    for (flags, knob) in [(FRAME_POINTERS, "stack-memory=false"), ("", "stack-memory=true")] {
        let (host, program) = (host(), fixture("hotspots/split.c").flags(flags).build_on(&target));
        let job = format!("{program}; echo \"$WORD\"; exit 7");
        let arguments = [
            "-k",
            knob,
            "--frequency",
            "299",
            "--env",
            "WORD=it's",
            "--return-app-exitcode",
            "--",
            "sh",
            "-c",
            &job,
        ];
        assert_eq!(host.collect(&target, &arguments).failure(7, &["no agent for mips64"]).stdout, "it's\n");
        assert_split(&host.folded(&[]));
    }
    host().collect(&target, &["--", "./missing"]).failure(1, &["./missing was not found"]);
    host().collect(&target, &["--sudo", "--", "true"]).failure(1, &["no agent for mips64", "--sudo"]);
}

#[test]
fn a_recording_by_the_targets_perf_ends_its_program_and_leaves_nothing() {
    let (host, target) = (host(), target_with_no_agent());
    let job = "trap '' TERM; echo $$ >pid; while :; do :; done";
    let mut collect = host
        .collect_command(&target, &["--", "sh", "-c", job])
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    farprof_testkit::wait_until("it runs", || {
        fs::read(target.path("pid")).is_ok_and(|pid| !pid.is_empty()) || collect.try_wait().unwrap().is_some()
    });
    output(Command::new("kill").args(["-INT", &collect.id().to_string()]));
    farprof_testkit::Outcome::from(collect.wait_with_output().unwrap()).failure(0, &["stopped by farprof"]);
    assert_eq!(target.run("kill -0 $(cat pid) 2>/dev/null || echo gone").trim(), "gone");
    farprof_testkit::wait_until("its files are gone", || !target.run("ls /tmp").contains("tmp."));
}

#[test]
fn a_profile_with_only_some_metrics_of_waits_has_a_summary() {
    let (host, waits) =
        (host(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/threading.farprof"));
    for metrics in ["wait-time", "wait-time,wait-count"] {
        host.run(&["export", "--format", "pprof", "--metric", metrics, "-r", waits, "-o", "waits"]).success();
        host.run(&["import", "waits"]).success();
        assert!(host.run(&["report"]).success().stdout.contains("wait-time"));
    }
}
