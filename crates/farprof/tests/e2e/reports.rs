//! `report`, `export --format folded` and `diff`, on results with known contents.

use std::process::Stdio;

use farprof_testkit::{Host, Outcome, Recording, SAMPLE_NS, SshTarget, Taken};
use farprof_wire::{LossKind, Method, ProgramEnd, Record, StackEnd};
use serde_json::{Value, json};

use crate::host;

fn with_result(recording: &mut Recording) -> Host {
    let host = host();
    recording.save(host.directory().join("r000hs.farprof"));
    host
}

fn usual() -> Recording {
    let mut recording = Recording::on("user@box");
    recording
        .samples("main@1 parse@10|scan@20", 600)
        .samples("main@2 solve@30", 299)
        .unsampled(100 * SAMPLE_NS);
    recording.add(&Taken { end: StackEnd::CopyExhausted, ..Taken::of("solve@30") });
    recording
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn stdout(host: &Host, line: &str) -> String {
    host.run(&words(line)).success().stdout
}

fn rows(host: &Host, line: &str) -> Vec<Value> {
    let mut answer: Value = serde_json::from_str(&stdout(host, &format!("{line} --format json"))).unwrap();
    serde_json::from_value(answer["rows"].take()).unwrap()
}

#[test]
fn the_summary_fits_a_screen_and_says_what_limits_trust() {
    let mut recording = usual();
    for index in 0..30 {
        recording
            .samples(&format!("library-with-a-long-name.so!{}f{index}", "very::long<name>::".repeat(9)), 1);
    }
    recording.writer.record(Record::Loss { time: 0, kind: LossKind::Shed, count: 7 });
    let host = with_result(&mut recording);
    let text = Outcome::of(host.command(&["report"]).env("COLUMNS", "80")).success().stdout;
    assert!(text.lines().count() <= 24 && text.lines().all(|line| line.chars().count() <= 80), "{text}");
    let facts = [
        "user@box",
        "cpu-clock",
        "status 0",
        "99.9% whole",
        "stack copy",
        "[unsampled]",
        "7 samples shed",
        "scan.c:20",
    ];
    assert!(facts.iter().all(|fact| text.contains(fact)), "{text}");
    let next = text.lines().last().unwrap().split_once("farprof ").unwrap().1;
    assert!(stdout(&host, next).contains("parse"));
}

#[test]
fn tables_and_folded_stacks_agree_with_the_samples() {
    let host = with_result(&mut usual());
    let hottest = json!({
        "function": "scan", "module": "app",
        "cpu-time": {"self": 600 * SAMPLE_NS, "total": 600 * SAMPLE_NS}, "samples": {"self": 600, "total": 600},
    });
    assert_eq!(rows(&host, "report hotspots")[0], hottest);
    assert_eq!(
        stdout(&host, "report hotspots --format csv --metric samples --no-inline --limit 2"),
        "function,module,samples:self,samples:total\nparse,app,600,600\nsolve,app,300,300\n"
    );
    let mut folded = host.folded(&["--metric", "samples"]).0;
    folded.sort();
    let expected = [("app;[cut stack];solve", 1), ("app;main;parse;scan", 600), ("app;main;solve", 299)];
    assert_eq!(folded, expected.map(|(stack, weight)| (stack.to_owned(), weight)));
    assert_eq!(host.folded(&[]).share("app;[unsampled]"), 0.1);
}

#[test]
fn every_report_takes_every_option_in_every_format() {
    let host = with_result(&mut usual());
    let options = "--metric samples --group-by host --filter thread=app --time-filter 0:0.1 --function parse --limit 5 --sort total --no-inline";
    for report in ["summary", "hotspots", "top-down", "bottom-up", "callers", "timeline", "modules"] {
        let line = format!("report {report} {options}");
        assert!(stdout(&host, &line).contains("100"), "{report}");
        assert_eq!(
            stdout(&host, &format!("{line} --format csv")).lines().count(),
            1 + rows(&host, &line).len()
        );
    }
}

#[test]
fn names_stay_text() {
    let mut recording = Recording::on("h");
    let host =
        with_result(recording.add(&Taken { frames: vec!["=cmd()", "La;b\nc\x1b[2J"], ..Taken::of("") }));
    assert_eq!(stdout(&host, "export --format folded --metric samples"), "app;=cmd();La:b\\nc\\u{1b}[2J 1\n");
    assert!(stdout(&host, "report hotspots --format csv").contains("\n'=cmd(),"));
    assert_eq!(rows(&host, "report hotspots")[0]["function"], "La;b\nc\x1b[2J");
    for report in ["summary", "hotspots", "top-down", "callers"] {
        assert!(!stdout(&host, &format!("report {report}")).contains('\x1b'), "{report}");
    }
}

#[test]
fn bad_input_gets_its_cause_and_next_step() {
    host().run(&["report"]).failure(1, &["no result", "farprof collect"]);
    let host = with_result(&mut usual());
    let result = host.directory().join("r000hs.farprof");
    let bytes = std::fs::read(&result).unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(host.directory().join(name), bytes).unwrap();
    write("notes.txt", b"main;f 1\n");
    host.run(&words("report -r notes.txt")).failure(1, &["not a farprof result", "import"]);
    host.run(&words("report -r absent")).failure(1, &["absent", "-r"]);
    host.run(&words("report callers --function slove")).failure(2, &["`solve`"]);
    host.run(&words("export --format folded -o r000hs.farprof")).failure(1, &["never overwritten"]);
    write("kept", b"kept");
    host.run(&words("export --format folded -o kept --metric nope")).failure(2, &["cpu-time"]);
    assert_eq!(std::fs::read(host.directory().join("kept")).unwrap(), b"kept");
    assert_eq!(std::fs::read(&result).unwrap(), bytes);

    write("cut", &bytes[..bytes.len() - 3]);
    assert!(host.run(&words("report hotspots -r cut")).failure(0, &["cut off"]).stdout.contains("scan"));
    write("damaged", &[&bytes[..bytes.len() - 1], &[!bytes[bytes.len() - 1]]].concat());
    host.run(&words("report hotspots -r damaged")).failure(0, &["damaged at byte"]);
}

#[test]
fn the_newest_result_is_the_default() {
    let host = with_result(&mut usual());
    let old = std::fs::File::options().write(true).open(host.directory().join("r000hs.farprof")).unwrap();
    old.set_modified(std::time::UNIX_EPOCH).unwrap();
    Recording::on("h").samples("newer", 1).save(host.directory().join("any-name"));
    assert_eq!(rows(&host, "report hotspots")[0]["function"], "newer");
    assert_eq!(rows(&host, "report hotspots -r . -r any-name --metric samples")[0]["samples"]["self"], 1);
}

#[test]
fn a_closed_pipe_ends_a_report_quietly() {
    let host = with_result(&mut usual());
    for format in ["text", "csv", "json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = host.command(&["report", "top-down", "--format", format]);
        assert_eq!(Outcome::of(command.stdout(Stdio::from(writer))).success().stderr, "");
    }
}

#[test]
fn diff_gates_on_totals_and_refuses_what_cannot_be_compared() {
    let host = host();
    let run = |name: &str, solve, end, change: fn(&mut Recording)| {
        let mut recording = Recording::on("h");
        change(recording.samples("main parse", 2000).samples("main solve", solve).flush(false));
        if let Some(end) = end {
            recording.end(end);
        }
        std::fs::write(host.directory().join(name), Recording::result_of([&recording])).unwrap();
    };
    let success = Some(ProgramEnd::Exited(0));
    run("base", 2000, success, |_| {});
    run("same", 2020, success, |_| {});
    run("slow", 2400, success, |_| {});
    run("renamed", 0, success, |_| {});
    run("starved", 1000, success, |recording| {
        recording.writer.record(Record::Loss { time: 0, kind: LossKind::RingFull, count: 3000 });
    });
    run("failed", 10, Some(ProgramEnd::Signalled(11)), |_| {});
    run("cut", 10, None, |_| {});
    run("ptrace", 2000, success, |recording| {
        recording.record(Record::Method(Method {
            name: "ptrace".into(),
            description: String::new(),
            default_metric: "cpu-time".into(),
        }));
    });
    let gate = |sides: &str| host.run(&words(&format!("diff --fail-above 5% {sides}")));
    gate("base same").failure(0, &["passed"]);
    gate("slow base").failure(0, &["passed"]);
    gate("base slow").failure(1, &["+10.0%", "open", "runs a side would settle it"]);
    gate("base slow --function solve").failure(3, &["+20.0%"]);
    gate("base renamed --function solve").failure(1, &["match nothing"]);
    gate("base slow --time-filter 4.2:").failure(1, &["matches nothing in base"]);
    gate("base starved").failure(1, &["cannot be compared", "lost"]);
    gate("--before base same --after slow slow").failure(3, &["regression"]);
    gate("base failed").failure(1, &["cannot be compared", "SIGSEGV"]);
    gate("base cut").failure(1, &["cut off"]);
    gate("base ptrace").failure(1, &["different ways"]);
    gate("base").failure(2, &["two sides"]);

    let changes = rows(&host, "diff base slow --metric samples");
    let flagged = changes.iter().filter(|row| row["significant"] == true);
    assert_eq!(
        Vec::from_iter(flagged.map(|row| json!([row["function"], row["samples"]["self"]]))),
        [json!(["solve", 400])]
    );
    let windows = rows(&host, "diff base --before-time 0:1 --after-time 2:3 --function solve");
    assert_eq!(
        json!([windows[0]["before"]["self"], windows[0]["after"]["self"]]),
        json!([0, 1000 * SAMPLE_NS])
    );
}

#[test]
fn the_gate_does_not_pass_a_filtered_copy() {
    let host = host();
    let mut recording = farprof_testkit::Recording::on("web1");
    recording
        .samples("main parse", 300)
        .samples("main render", 300)
        .save(host.directory().join("all.farprof"));
    let copy = [
        "export",
        "--format",
        "farprof",
        "-r",
        "all.farprof",
        "--filter",
        "function=parse",
        "-o",
        "part.farprof",
    ];
    host.run(&copy).success();
    let gate = host.run(&["diff", "all.farprof", "part.farprof", "--fail-above", "5%"]);
    assert!(
        gate.code != Some(0) && (gate.stdout.clone() + &gate.stderr).contains("filtered copy"),
        "{gate:?}"
    );
}

#[test]
fn healthy_runs_of_an_ordinary_user_can_be_gated() {
    let (host, target) = (host(), SshTarget::start());
    // Most of its time is in the kernel, which this user cannot sample.
    for (result, count) in [("before", "count=100000"), ("after", "count=1000000")] {
        host.collect(&target, &["-r", result, "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=4k", count])
            .success();
    }
    host.run(&words("diff before after --fail-above 5%")).failure(3, &["regression"]);
    host.run(&words("diff after before --fail-above 5%")).failure(0, &["passed"]);
}
