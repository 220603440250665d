//! Each export, read by its real consumer, on results with known contents and on real profiles.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use farprof_testkit::{Host, Recording, SAMPLE_NS, SshTarget, Taken, browse, consumer, go_prefix, output};
use farprof_wire::{ProgramEnd, Record, Run, SourceText, StackEnd};
use serde_json::{Value, json};

use crate::host;

const AWKWARD: &str = "Map<K,V>;get\"]]></title><script>alert(1)</script>&";
const FORMATS: [&str; 7] = ["folded", "svg", "pprof", "firefox", "trace", "parquet", "farprof"];

/// 1,000 ms of CPU time, of which 900 are in 900 samples. `walk` recurses five deep in 100 of them.
fn usual(host: &str) -> Recording {
    let mut recording = Recording::on(host);
    let run =
        Run { host: host.into(), subject: "app".into(), arguments: vec!["hunter2".into()], ..Run::default() };
    let source =
        SourceText { path: "/src/scan.c".into(), first_line: 20, text: "hunter3".into(), doubt: None };
    recording.record(Record::Run(run)).record(Record::Source(source));
    recording.samples("main@1 parse@10|scan@20", 600).flush(true);
    recording.samples("main@2 walk@3 walk@3 walk@3 walk@3 walk@4", 100);
    recording.record(Record::Mark { time: 700 * SAMPLE_NS, name: "late".into() });
    recording.samples(&format!("main@5 libjvm.so!{AWKWARD}"), 199).unsampled(100 * SAMPLE_NS);
    let (end, time) = (StackEnd::CopyExhausted, 800 * SAMPLE_NS);
    recording.add(&Taken { end, time, thread: "worker", task: Some("load"), ..Taken::of("solve@30") });
    recording
}

fn with_usual() -> Host {
    let host = host();
    usual("user@box").save(host.directory().join("r000hs.farprof"));
    host
}

fn run(host: &Host, line: &str) -> String {
    host.run(&Vec::from_iter(line.split(' '))).success().stdout
}

fn consume(host: &Host, program: &str, arguments: &[&str]) -> String {
    consume_with(host, consumer(program).args(arguments))
}

fn consume_with(host: &Host, command: &mut Command) -> String {
    output(command.current_dir(host.directory()))
}

fn sql(host: &Host, query: &str) -> Value {
    serde_json::from_str(&consume(host, "duckdb", &["-json", "-c", query])).unwrap()
}

fn in_chromium(host: &Host, file: &str, zoom_to: &str, search_for: &str) -> Value {
    let mut node = consumer("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/exports/flame_graph.cjs"));
    node.env("NODE_PATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../web/node_modules"));
    serde_json::from_str(&output(node.arg(host.directory().join(file)).args([zoom_to, search_for]))).unwrap()
}

/// The functions of the first thread of app.json.
fn in_firefox_profiler(host: &Host) -> Value {
    let profiler = |line: &str| {
        let mut command = consumer("profiler-cli");
        command.env("PROFILER_CLI_SESSION_DIR", host.directory()).current_dir(host.directory());
        command.args(line.split(' ')).output().expect("`cargo xtask setup` installs profiler-cli")
    };
    // It waits only half a second for its daemon, which goes on to load the file all the same.
    println!("{:?}", profiler("load app.json"));
    farprof_testkit::wait_until("the file is loaded", || profiler("thread select t-0").status.success());
    // The daemon is stopped before an assertion can fail.
    let outputs = ["thread functions --json", "stop"].map(profiler);
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    serde_json::from_slice(&outputs[0].stdout).unwrap()
}

/// The texts of an SVG file's `title` elements, as Python's XML parser reads them.
fn xml_titles(host: &Host, file: &str) -> String {
    let script = "import sys, xml.etree.ElementTree as tree\n\
                  for title in tree.parse(sys.argv[1]).findall('.//{*}title'): print(title.text)";
    consume_with(host, Command::new("/usr/bin/python3").args(["-X", "utf8", "-c", script, file]))
}

#[test]
fn inferno_draws_the_folded_export() {
    let (folded, mut svg) = (run(&with_usual(), "export --format folded --metric samples"), Vec::new());
    inferno::flamegraph::from_lines(&mut Default::default(), folded.lines(), &mut svg).unwrap();
    let svg = String::from_utf8(svg).unwrap();
    assert!(svg.contains("all (900 samples") && svg.contains("scan (600 samples"), "{svg}");
    assert!(svg.contains("&gt;:get"), "a semicolon splits no frame");
}

#[test]
fn a_flame_graph_zooms_searches_and_keeps_names_as_text() {
    let host = with_usual();
    run(&host, "export --format svg -o app.svg");
    assert_eq!(
        in_chromium(&host, "app.svg", AWKWARD, "walk"),
        json!({"frames": 14, "whole": "all (1.00 s, 100%)", "percents": [20, 100, 20], "matched": "Matched: 10.0%", "errors": []})
    );
}

#[test]
fn a_flame_graph_of_66_000_frames_and_240_levels_draws() {
    let (host, mut recording) = (host(), Recording::on("box"));
    let chain = Vec::from_iter((1..240).map(|level| format!("level{level}"))).join(" ");
    for root in 0..275 {
        recording.samples(&format!("root{root} {chain}"), if root == 0 { 274 } else { 1 });
    }
    recording.save(host.directory().join("big.farprof"));
    run(&host, "export --format svg --metric samples -o big.svg");
    assert_eq!(
        in_chromium(&host, "big.svg", "root0", "level239"),
        json!({"frames": 66_002, "whole": "all (548, 100%)", "percents": [50, 100, 50], "matched": "Matched: 100.0%", "errors": []})
    );
}

#[test]
fn a_differential_flame_graph_colours_what_changed() {
    let host = host();
    for (name, [parse, old]) in [("before", [2000, 1000]), ("after", [4000, 0])] {
        let mut recording = Recording::on("box");
        for _ in 0..100 {
            recording
                .samples("main parse", parse / 100)
                .samples("main old", old / 100)
                .samples("main same", 10);
        }
        recording.save(host.directory().join(name));
    }
    let svg = run(&host, "diff before after --format svg");
    let frame = |name: &str| svg.lines().find(|line| line.contains(&format!("<title>{name} ("))).unwrap();
    assert!(frame("parse").contains("2.00 s to 4.00 s, +100.0%)") && frame("parse").contains("fill=\"#ff"));
    assert!(frame("old").contains("gone)") && frame("old").contains("ff\"/>"));
    assert!(frame("same").contains("within noise") && frame("same").contains("#dddddd"));
    host.run(&["diff", "before", "after", "--format", "svg", "-o", "diff.svg", "--fail-above", "5%"])
        .failure(3, &[]);
    assert_eq!(fs::read_to_string(host.directory().join("diff.svg")).unwrap(), svg);
}

#[test]
fn pprof_reads_totals_inlining_lines_and_labels() {
    let host = with_usual();
    run(&host, "export --format pprof -o app.pb.gz");
    let pprof = |options: &str| {
        let text = consume(
            &host,
            "pprof",
            &Vec::from_iter(options.split(' ').chain(["-nodefraction=0", "app.pb.gz"])),
        );
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    let top = pprof("-top -unit=ms");
    for part in [
        "File: app",
        "Type: cpu",
        "of 1000ms total",
        "600ms 60.00% scan (inline)",
        "100ms 10.00% walk",
        AWKWARD,
    ] {
        assert!(top.contains(part), "{part}: {top}");
    }
    assert!(pprof("-top -lines -sample_index=samples").contains("600 66.67% scan /src/scan.c:20"));
    assert!(
        pprof("-top -tagfocus=task=load -sample_index=samples")
            .contains("accounting for 1, 0.11% of 900 total")
    );

    run(&host, "import app.pb.gz -r again.farprof");
    let stacks =
        |result| BTreeMap::from_iter(host.folded(&["-r", result, "--group-by", "thread-name,task"]).0);
    assert_eq!(stacks("again.farprof"), stacks("r000hs.farprof"));
}

#[test]
fn the_firefox_profiler_loads_its_export() {
    let host = with_usual();
    run(&host, "export --format firefox --metric samples -o app.json");
    let answer = in_firefox_profiler(&host);
    let weights = |name: &str| {
        let function =
            answer["functions"].as_array().unwrap().iter().find(|function| function["name"] == name);
        function.map(|function| json!([function["selfSamples"], function["totalSamples"]]))
    };
    assert_eq!(
        [weights("scan"), weights("walk"), weights("main")],
        [[600, 600], [100, 100], [0, 899]].map(|pair| Some(json!(pair)))
    );

    let timed: Value = serde_json::from_str(&run(&host, "export --format firefox")).unwrap();
    let weights =
        timed["threads"].as_array().unwrap().iter().flat_map(|thread| thread["samples"]["weight"].as_array());
    assert_eq!(weights.flatten().map(|weight| weight.as_f64().unwrap()).sum::<f64>(), 1000.0);
}

#[test]
fn trace_slices_nest_and_last_as_long_as_their_weight() {
    let trace: Value = serde_json::from_str(&run(&with_usual(), "export --format trace")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let (mut open, mut outermost) = (BTreeMap::<u64, Vec<f64>>::new(), 0.0);
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let [begin, length] = ["ts", "dur"].map(|key| slice[key].as_f64().unwrap());
        let ends = open.entry(slice["tid"].as_u64().unwrap()).or_default();
        ends.retain(|end| *end > begin);
        assert!(ends.last().is_none_or(|end| begin + length <= *end), "{slice}");
        outermost += if ends.is_empty() { length } else { 0.0 };
        ends.push(begin + length);
    }
    assert_eq!(outermost, 1e6);
    let named = |name: &str| Vec::from_iter(events.iter().filter(|event| event["name"] == name));
    assert_eq!(named(AWKWARD)[0]["args"], json!({"cpu-time": 199 * SAMPLE_NS}));
    assert_eq!((named("walk").len(), &named("late")[0]["ts"]), (5, &json!(700_000.0)));
}

#[test]
fn duckdb_reads_a_parquet_file() {
    let host = with_usual();
    run(&host, "export --format parquet -o app.parquet");
    let totals = "SELECT sum(cpu_time)::BIGINT AS ns, sum(samples)::BIGINT AS samples FROM 'app.parquet'";
    assert_eq!(sql(&host, totals), json!([{"ns": 1000 * SAMPLE_NS, "samples": 900}]));
    let row = "SELECT host, date, epoch_ms(time) AS ms, thread, stack::JSON AS stack, source_line FROM 'app.parquet' WHERE label_task = 'load'";
    assert_eq!(
        sql(&host, row),
        json!([{"host": "user@box", "date": "2023-11-14", "ms": 1_700_000_000_800u64, "thread": "worker", "stack": ["[cut stack]", "solve"], "source_line": 30}])
    );
}

#[test]
fn the_manuals_queries_run_on_a_partitioned_data_set() {
    let host = host();
    let (mut first, mut second) = (usual("user@box"), Recording::on("../odd/host=1"));
    let next_day = Recording::STARTED_UNIX_NS + 86_400_000_000_000;
    second.record(Record::Started { unix_ns: next_day }).samples("main parse|scan", 900);
    let both =
        Recording::result_of([&*first.end(ProgramEnd::Exited(0)), &*second.end(ProgramEnd::Exited(0))]);
    fs::write(host.directory().join("fleet.farprof"), both).unwrap();
    // A second export replaces the first.
    for _ in 0..2 {
        run(&host, "export --format parquet -o fleet/");
    }
    assert!(host.directory().join("fleet/host=user%40box/date=2023-11-14").is_dir());

    let manual =
        include_str!("../../../../docs/reference/exports.md").replace("2026-03-01 12:00", "2023-11-15 12:00");
    let queries =
        Vec::from_iter(manual.split("```sql").skip(1).map(|rest| rest.split("```").next().unwrap()));
    let answer = |query: &str| sql(&host, &format!("{}{query}", queries[0]));
    assert_eq!(
        answer("SELECT DISTINCT host FROM samples ORDER BY 1"),
        json!([{"host": "../odd/host=1"}, {"host": "user@box"}])
    );
    assert_eq!(
        answer(queries[1])[0],
        json!({"function": "scan", "module": "app", "seconds": 1.5, "hosts": 2})
    );
    assert!(answer(queries[2]).as_array().unwrap().contains(&json!({"caller": "walk", "seconds": 0.1})));
    assert_eq!(
        answer(queries[3])[0],
        json!({"function": "scan", "before_s": 0.6, "after_s": 0.9, "change_s": 0.3})
    );
}

#[test]
fn a_result_that_was_exported_while_it_grew_counts_once() {
    let (host, mut recording) = (host(), Recording::on("web1"));
    let export = |recording: &Recording| {
        fs::write(host.directory().join("r000hs.farprof"), Recording::result_of([recording])).unwrap();
        run(&host, "export --format parquet -o fleet/");
        sql(&host, "SELECT sum(samples)::BIGINT AS samples FROM 'fleet/*/*/*.parquet'")
    };
    assert_eq!(export(recording.samples("main scan", 100).flush(true)), json!([{"samples": 100}]));
    assert_eq!(
        export(recording.samples("main scan", 50).end(ProgramEnd::Exited(0))),
        json!([{"samples": 150}])
    );
}

#[test]
fn a_shared_result_has_only_the_selected_samples() {
    let host = with_usual();
    for (name, filter) in
        [("all", "--limit 0"), ("some", "--filter function=walk"), ("late", "--time-filter late:")]
    {
        run(&host, &format!("export --format farprof -r r000hs.farprof -o {name} {filter}"));
        for report in ["hotspots --group-by source-line,thread,task", "top-down"] {
            let copy = run(&host, &format!("report {report} --format csv -r {name}"));
            assert_eq!(copy, run(&host, &format!("report {report} --format csv -r r000hs.farprof {filter}")));
        }
    }
    assert!(!run(&host, "report modules -r some").contains("libjvm"));
    let summary = |result: &str| run(&host, &format!("report --format json -r {result}"));
    assert!(summary("r000hs.farprof").contains("hunter2") && !summary("all").contains("hunter2"));
    host.run(&["export", "--format", "farprof", "-r", "all", "-o", "r000hs.farprof"])
        .failure(1, &["never overwritten"]);
}

#[test]
fn no_export_has_source_or_arguments_and_a_failed_one_leaves_the_old_file() {
    let host = with_usual();
    for format in FORMATS {
        let (line, path) = (
            format!("export --format {format} -r r000hs.farprof -o {format}"),
            host.directory().join(format),
        );
        fs::write(&path, "old").unwrap();
        host.run(&Vec::from_iter(line.split(' ').chain(["--metric", "sample"]))).failure(2, &["samples"]);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        run(&host, &line);
        let plain = Command::new("zcat").arg("-f").arg(&path).output().unwrap().stdout;
        assert!(plain.len() > 100 && !String::from_utf8_lossy(&plain).contains("hunter"), "{format}");
        fs::remove_file(path).unwrap();
        run(&host, &format!("{line} --filter thread=nobody"));
    }
}

#[test]
fn flame_graphs_are_xml_whatever_their_names_and_shares() {
    let (host, mut recording) = (host(), Recording::on("<host>&\u{1}"));
    recording
        .samples("main big", 5000)
        .add(&Taken { frames: vec!["main", "a\0b\x1b\u{ffff}", AWKWARD], ..Taken::of("") });
    recording.save(host.directory().join("app.farprof"));
    run(&host, "export --format svg -o app.svg");
    run(&host, "diff app.farprof app.farprof --format svg -o diff.svg");
    assert!(xml_titles(&host, "app.svg").contains("<0.1%)"));
    for file in ["app.svg", "diff.svg"] {
        let titles = xml_titles(&host, file);
        assert!(titles.contains(AWKWARD) && titles.contains("a\\u{0}b\\u{1b}\u{fffd}"), "{titles}");
    }
}

/// Python's start-up and imports give deep stacks, `<module>` frames and many that are under 0.1%.
#[test]
fn every_consumer_reads_a_real_profile() {
    let (host, target) = (host(), SshTarget::start());
    let script = "import argparse, ast, inspect, time\n\
                  while time.process_time() < 2: ast.dump(ast.parse(inspect.getsource(argparse)))";
    host.collect(&target, &["-r", "real", "--frequency", "2000", "--", "/usr/bin/python3", "-c", script])
        .success();
    let (samples, cpu_time) = (host.folded(&["--metric", "samples"]).total(), host.folded(&[]).total());
    let export = |options: &str| run(&host, &format!("export -r real --format {options}"));

    export("svg -o app.svg");
    run(&host, "diff real --before-time :1 --after-time 1: --format svg -o diff.svg");
    assert!(xml_titles(&host, "app.svg").contains("<0.1%)"));
    for file in ["app.svg", "diff.svg"] {
        let (titles, seen) = (xml_titles(&host, file), in_chromium(&host, file, "<module>", "dump"));
        assert_eq!(seen["frames"], titles.lines().count() - 1);
        assert_eq!((&seen["errors"], &seen["percents"][1]), (&json!([]), &json!(100)));
    }

    export("html -o app.html");
    browse("real.js", &[&format!("file://{}/app.html", host.directory().display())]);

    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(
        &mut Default::default(),
        export("folded --metric samples").lines(),
        &mut svg,
    )
    .unwrap();
    assert!(String::from_utf8(svg).unwrap().contains(&format!("total_samples=\"{samples}\"")));

    export("pprof -o app.pb.gz");
    let top = consume(&host, "pprof", &["-top", "-sample_index=samples", "app.pb.gz"]);
    assert!(top.contains(&format!("of {samples} total")), "{top}");

    export("parquet -o app.parquet");
    let totals = "SELECT sum(cpu_time)::BIGINT AS ns, sum(samples)::BIGINT AS samples FROM 'app.parquet'";
    assert_eq!(sql(&host, totals), json!([{"ns": cpu_time, "samples": samples}]));

    export("firefox --metric samples -o app.json");
    let answer = in_firefox_profiler(&host);
    let functions = answer["functions"].as_array().unwrap().iter();
    assert_eq!(functions.filter_map(|function| function["selfSamples"].as_u64()).sum::<u64>(), samples);

    export("trace -o trace.json");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/exports/trace.mjs");
    let engine = farprof_testkit::cache_directory().join("trace-engine");
    let length = consume_with(&host, consumer("node").arg(script).arg(engine).arg("trace.json"));
    let length: f64 = length.trim().parse().unwrap();
    assert!((1e3 * length / cpu_time as f64 - 1.0).abs() < 1e-3, "{length} µs of {cpu_time} ns");

    export("farprof -o copy");
    assert_eq!(
        run(&host, "report top-down --format csv -r copy"),
        run(&host, "report top-down --format csv -r real")
    );
}

#[test]
fn go_optimises_a_program_by_its_pprof_export() {
    let (host, target) = (host(), SshTarget::start());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/exports/shapes.go");
    let go = |arguments: &[&str]| {
        let mut go = Command::new(go_prefix().join("bin/go"));
        go.args(arguments).env_remove("GOROOT").env("CGO_ENABLED", "0").current_dir(host.directory());
        farprof_testkit::Outcome::of(&mut go).success().stderr
    };
    go(&["build", "-ldflags=-s -w", "-o", "shapes", source]);
    let program = target.write("shapes", fs::read(host.directory().join("shapes")).unwrap());
    host.collect(&target, &["--", &program]).success();
    run(&host, "export --format pprof -o cpu.pgo");

    // Go finds a call by its line within the caller. The call of `area` is in an inlined function.
    // Only `main` gets the profile, since compiling the runtime with it takes a minute.
    let flags = format!("-gcflags=-m -pgoprofile={}/cpu.pgo", host.directory().display());
    let decisions = go(&["build", &flags, "-o", "faster", source]);
    for decision in ["PGO devirtualizing interface call s.area to (*circle).area", "inlining call to stir"] {
        assert!(decisions.contains(decision), "{decisions}");
    }
    assert!(!go(&["build", "-gcflags=-m", "-o", "plain", source]).contains("inlining call to stir"));
}
