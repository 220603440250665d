//! Many targets in one result.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use farprof_testkit::{Host, Outcome, SshTarget, wait_until};
use farprof_wire::{Decoded, RUN_SEGMENT, Record, SegmentDecoder};

use crate::production::records;
use crate::running::*;
use crate::{fixture, host};

fn stacks_of(host: &Host, result: &str, target: &str) -> String {
    host.run(&["export", "-r", result, "--format", "folded", "--filter", &format!("host={target}")]).stdout
}

#[test]
fn many_targets_share_a_result_and_a_lost_one_spoils_nothing() {
    let (host, targets) = (host(), [SshTarget::start(), SshTarget::start()]);
    for target in &targets {
        target.run(&format!("ln -s {} app", fixture("hotspots/phases.c").build_on(target)));
    }
    let (steady, lost) = (targets[0].exec_target(), SshTarget::HOST);
    let list = format!("\u{feff}{steady}\r\n\r\n# down\r\nexec:false\r\n");
    fs::write(host.directory().join("list"), list).unwrap();
    let arguments = ["--targets", "list", "--cwd", "~", "--", "./app"];
    let collect = Running::start(host.collect_command(&targets[1], &arguments));
    let of = |target| stacks_of(&host, "r000hs.farprof", target);
    wait_until("the second target's samples", || of(lost).contains(";before"));
    targets[1].link().cut();
    targets[0].write("switch", "");
    wait_for_lines(&targets[0].path("after"), 1);
    targets[0].write("finish", "");
    collect.finish().failure(1, &["2 of 3 targets failed", "exec:false", "connection was lost"]);
    assert!(
        of(&steady).contains("main;after")
            && of(lost).contains("main;before")
            && !of(lost).contains("main;after")
    );
}

#[test]
fn a_target_that_never_answers_holds_nobody_up() {
    let host = host();
    // With the agent cached, the two that answer are ready at the same time.
    host.run(&["collect", "-r", "warm", "--", "true"]).success();
    let mut command = host.command(&["collect", "--login-timeout", "200"]);
    command.args(["-t", "exec:env A=1", "-t", "exec:sh -c 'sleep 200'", "-t", "exec:env A=2"]);
    fs::write(host.directory().join("input"), "shared").unwrap();
    command
        .args(["--", "sh", "-c", "echo $A $(cat)"])
        .stdin(fs::File::open(host.directory().join("input")).unwrap());
    let outcome = Outcome::of(&mut command).failure(1, &["1 of 3 targets failed", "not ready"]);
    let mut lines: Vec<_> = outcome.stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, ["1 shared", "2 shared"]);
    let mut ended = records(&host, "r000hs.farprof");
    ended.retain(|(_, segment, record)| *segment == RUN_SEGMENT && matches!(record, Record::End { .. }));
    ended.sort_by_key(|(source, ..)| *source);
    assert_eq!(ended.iter().map(|(source, ..)| *source).collect::<Vec<_>>(), [0, 2]);
}

#[test]
fn mpi_ranks_write_results_of_their_own() {
    let host = host();
    let app = fixture("hotspots/split.c").build_in(host.directory());
    let mut command = std::process::Command::new("mpiexec.hydra");
    command.envs(host.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args([
        "-launcher",
        "fork",
        "-hosts",
        "localhost",
        "-n",
        "2",
        env!("CARGO_BIN_EXE_farprof"),
        "collect",
        "--",
    ]);
    // The launcher talks to each rank over a descriptor that it inherits.
    command.args(["sh", "-c", "test -S /proc/self/fd/$PMI_FD && exec $0"]).arg(app);
    Outcome::of(command.current_dir(host.directory())).success();
    assert_eq!(results(&host), ["r000hs.rank0.farprof", "r000hs.rank1.farprof"]);
    let both = ["-r", "r000hs.rank0.farprof", "-r", "r000hs.rank1.farprof", "--filter", "host=rank1"];
    assert!(host.folded(&both).weight("main;parse") > 0);
}

#[test]
fn a_build_has_its_names_stored_once() {
    let host = host();
    let app = fixture("hotspots/split.c").build_in(host.directory());
    let targets = ["exec:env A=1", "exec:env A=2", "exec:env A=3"];
    fs::write(host.directory().join("list"), targets.join("\n")).unwrap();
    host.run(&["collect", "-r", "warm", "--", "true"]).success();
    host.run(&["collect", "--targets", "list", "-r", "all.farprof", "--", app.to_str().unwrap()]).success();

    let (bytes, mut decoders) = (fs::read(host.directory().join("all.farprof")).unwrap(), HashMap::new());
    let mut symbols = Vec::new();
    for chunk in farprof_wire::chunks(&bytes).unwrap().map(Result::unwrap) {
        let decoder: &mut SegmentDecoder = decoders.entry((chunk.source, chunk.segment)).or_default();
        if let Decoded::Names(names) = decoder.decode(&chunk).unwrap() {
            symbols
                .extend(names.into_iter().flat_map(|names| names.symbols).filter_map(|symbol| symbol.name));
        }
    }
    assert_eq!(symbols.iter().filter(|name| &***name == "parse").count(), 1, "{symbols:?}");
    for target in targets {
        assert!(stacks_of(&host, "all.farprof", target).contains("main;render;blend;spin"), "{target}");
        let listing = [
            "report",
            "source",
            "-r",
            "all.farprof",
            "--function",
            "spin",
            "--filter",
            &format!("host={target}"),
        ];
        assert!(host.run(&listing).success().stdout.contains("BURN(ms)"));
    }
}

#[test]
fn builds_at_one_path_keep_their_own_source_and_assembly() {
    let (host, targets) = (host(), [SshTarget::start(), SshTarget::start()]);
    let loops = ["20000000", "60000000"];
    for (target, count) in targets.iter().zip(loops) {
        target.write("app.c", format!("int main() {{\nfor (volatile int n = 0; n < {count}; n++);\n}}\n"));
        target.run("cc -g -o app app.c");
    }
    // The last two are one machine, whose source must not be left to the first of them alone.
    let (old, twin) = (targets[0].exec_target(), targets[1].exec_target());
    host.collect(&targets[1], &["-t", &old, "-t", &twin, "--cwd", "~", "--", "./app"]).success();
    let report =
        |words: &[&str]| host.run(&[&["report"], words, &["--function", "main"]].concat()).success().stdout;
    for (target, own) in [(&*old, 0), (&twin, 1), (SshTarget::HOST, 1)] {
        let source = report(&["source", "--filter", &format!("host={target}")]);
        assert!(source.contains(loops[own]) && !source.contains("several versions"), "{target}: {source}");
    }
    assert!(
        report(&["source"]).contains("several versions") && report(&["assembly"]).contains("Several builds")
    );
    let own_samples = |listing| {
        let csv = report(&[listing, "--metric", "samples", "--format", "csv"]);
        csv.lines().skip(1).map(|row| row.rsplit(',').nth(1).unwrap().parse::<u64>().unwrap()).sum::<u64>()
    };
    assert_eq!(own_samples("assembly"), own_samples("source"));
}

#[test]
fn a_late_and_slow_target_joins_a_series_where_it_has_got_to() {
    let host = host();
    let late = SshTarget::builder()
        .before_login("for _ in $(seq 2000); do [ -e /tmp/go ] || sleep 0.1; done")
        .start();
    late.link().shape(200_000_000, Duration::from_millis(100));
    late.run(&format!("ln -s {} app", fixture("hotspots/phases.c").build_on(&late)));
    let prompt = SshTarget::start();
    prompt.run(&format!("ln -s {} app", fixture("hotspots/phases.c").build_on(&prompt)));
    let first = prompt.exec_target();
    let arguments = ["-t", &first, "-r", "web.farprof", "--rotate", "1s", "--login-timeout", "200"];
    let collect = Running::start(
        host.collect_command(&late, &[&arguments[..], &["--cwd", "~", "--", "./app"]].concat()),
    );
    let is_finished =
        |name: &str| fs::File::open(host.directory().join(name)).is_ok_and(|file| file.try_lock().is_ok());
    wait_until("the series to go on without it", || {
        results(&host).len() > 2 && is_finished("web-000000.farprof")
    });

    let before = results(&host).len() - 2;
    late.write("/tmp/go", "");
    wait_for_lines(&late.path("before"), 2);
    host.run(&["control", "stop", "-r", "web.farprof"]).success();
    collect.finish().success();
    let names = results(&host);
    let has = |target: &str| -> Vec<bool> {
        names.iter().map(|name| stacks_of(&host, name, target).contains("main;before")).collect()
    };
    let (of_first, of_late) = (has(&first), has(SshTarget::HOST));
    assert!(!of_late[..before].contains(&true) && of_late.contains(&true), "{of_late:?}");
    assert!(!of_first[..names.len() - 1].contains(&false), "{of_first:?}");
    let joined = &names[of_late.iter().position(|has| *has).unwrap()];
    let summary = host.run(&["report", "summary", "-r", joined]).success().stdout;
    assert!(summary.contains("after the other targets"), "{summary}");
}
