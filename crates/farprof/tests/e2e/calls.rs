//! Call counts, on programs whose counts are known and against callgrind.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use farprof_testkit::{Host, Machine, Process, SshTarget, output, wait_until};
use serde_json::Value;

use crate::events::{json, row};
use crate::running::{Running, wait_for_lines};
use crate::{fixture, host};

const ALL: [&str; 2] = ["-k", "call-counts=true"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Calls {
    Exactly(u64),
    AtLeast(u64),
}
use Calls::{AtLeast, Exactly};

/// The functions that have a figure in the last result, in the modules whose names start so.
fn counts_in(host: &Host, module: &str) -> HashMap<String, Calls> {
    let table = json(host, &["hotspots", "--metric", "calls", "--no-inline", "--limit", "100000"]);
    let rows = table["rows"].as_array().unwrap().iter();
    rows.filter(|row| row["module"].as_str().unwrap().starts_with(module))
        .filter_map(|row| {
            let kind = if row["calls"]["lower-bound"] == true { AtLeast } else { Exactly };
            Some((row["function"].as_str()?.to_owned(), kind(row["calls"]["self"].as_u64()?)))
        })
        .collect()
}

fn calls(host: &Host, function: &str) -> Option<Calls> {
    counts_in(host, "").remove(function)
}

/// Counts all calls of `program` with the arguments in `words`, and gives the summary.
fn count(host: &Host, target: &SshTarget, program: &str, words: &str) -> String {
    let command: Vec<_> = ALL.into_iter().chain(["--", program]).chain(words.split_whitespace()).collect();
    let summary = host.collect(target, &command).success().stderr;
    assert!(summary.contains("exited with status 0"), "{summary}");
    summary
}

fn plugin() -> farprof_testkit::Program {
    fixture("calls/plugin.c").name("plugin.so").flags("-shared -fPIC")
}

#[test]
fn every_call_is_counted_in_threads_forks_execs_and_plugins() {
    let (host, target) = (host(), SshTarget::start());
    for (compiler, flags) in [("gcc", ""), ("gcc", "-no-pie -fno-pie -fcf-protection -O0"), ("musl-gcc", "")]
    {
        let app = fixture("calls/steps.c").compiler(compiler).flags(flags).build_on(&target);
        let plugin = plugin().compiler(compiler).build_on(&target);
        let words = format!("threads 500000 fork call 7 plugin {plugin} plugin {plugin} exec call 100");
        count(&host, &target, &app, &words);
        let counts = counts_in(&host, "");
        // musl never unloads a library, so its constructor runs once in each process.
        let in_plugin = if compiler == "musl-gcc" { 398 } else { 400 };
        for (function, truth) in [("step", 2_000_214), ("main", 3), ("in_plugin", in_plugin), ("dlopen", 4)] {
            assert_eq!(counts.get(function), Some(&Exactly(truth)), "{function}, {compiler} {flags}");
        }
    }
}

#[test]
fn a_static_program_is_counted_behind_a_shell_and_until_it_is_killed() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("calls/steps.c").flags("-static").build_on(&target);
    let script = format!("{app} call 5 exec call 6; env {app} call 1000 die; true");
    host.collect(&target, &[&ALL[..], &["--", "sh", "-c", &script]].concat()).success();
    assert_eq!(calls(&host, "step"), Some(Exactly(1011)));
}

#[test]
fn libraries_are_patched_amid_signals() {
    let (host, target) = (host(), SshTarget::start());
    let (app, plugin) = (fixture("calls/steps.c").build_on(&target), plugin().build_on(&target));
    count(&host, &target, &app, &format!("signals {}", format!("plugin {plugin} ").repeat(30)));
    assert_eq!(calls(&host, "in_plugin"), Some(Exactly(3000)));
}

fn assert_entries_are_counted(host: &Host) -> HashMap<String, Calls> {
    let counts = counts_in(host, "entries");
    let counted = "shorter_than_a_jump reads_datum branches_at_once marks_a_landing calls_at_once \
                   returns_its_caller jumped_into jumps_in falls_through keeps_state";
    for function in counted.split(' ') {
        assert_eq!(counts.get(function), Some(&Exactly(1000)), "{function} in {counts:?}");
    }
    assert_eq!(counts.get("loops_at_entry"), None);
    counts
}

#[test]
fn awkward_entries_are_counted_or_left_alone() {
    let (host, target) = (host(), SshTarget::start());
    count(&host, &target, &fixture("calls/entries.c").build_on(&target), "");
    assert_eq!(assert_entries_are_counted(&host).get("table_leads_in"), None);
}

#[test]
fn exceptions_pass_through_counted_functions() {
    let (host, target) = (host(), SshTarget::start());
    count(&host, &target, &fixture("calls/throws.cc").flags("-fnon-call-exceptions").build_on(&target), "");
    let counts = counts_in(&host, "");
    for (function, truth) in
        [("thrower", 1000), ("calls_at_once", 1000), ("guarded", 1000), ("__cxa_throw", 2000)]
    {
        assert_eq!(counts.get(function), Some(&Exactly(truth)), "{function}");
    }
    assert_eq!(counts.get("faults_at_once"), None);
}

#[test]
fn time_in_a_trampoline_goes_to_its_function_with_a_whole_stack() {
    let (host, target) = (host(), SshTarget::start());
    let summary = count(&host, &target, &fixture("calls/steps.c").build_on(&target), "burn");
    assert!(summary.contains("time-per-call") && summary.contains("Counting calls took"), "{summary}");
    let samples = host.folded(&["--metric", "samples"]);
    assert!(samples.share("main;repeat") > 0.95 && samples.share("main;repeat;step") > 0.3, "{samples:?}");
    assert_eq!(samples.weight("step"), samples.weight("main;repeat;step"));
}

#[test]
fn a_program_keeps_its_own_limits_and_filters() {
    let (host, target) = (host(), SshTarget::start());
    let (app, plugin) = (fixture("calls/steps.c").build_on(&target), plugin().build_on(&target));
    count(&host, &target, &app, &format!("lock call 10 plugin {plugin}"));
    assert_eq!((calls(&host, "step"), calls(&host, "in_plugin")), (Some(Exactly(10)), Some(Exactly(100))));

    // Under its filter nothing more is patched, so what it loads or runs then makes lower bounds.
    let summary = count(
        &host,
        &target,
        &app,
        &format!("plugin {plugin} call 10 forbid call 10 plugin {plugin} exec call 10"),
    );
    assert_eq!((calls(&host, "step"), calls(&host, "in_plugin")), (Some(AtLeast(20)), Some(AtLeast(100))));
    assert!(summary.contains("a process ran that code unpatched"), "{summary}");
}

#[test]
fn a_set_user_id_child_keeps_its_rights() {
    let (host, target) = (host(), SshTarget::start());
    let id = target.absolute("id");
    target.run_as_root(&format!("cp /usr/bin/id {id} && chmod 4755 {id}"));
    let script = format!("{id} -u; true");
    let outcome = host.collect(&target, &[&ALL[..], &["--", "sh", "-c", &script]].concat()).success();
    assert_eq!(outcome.stdout.trim(), "0");
}

#[test]
fn a_sanitized_program_is_not_patched_but_its_named_functions_are_trapped() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("calls/steps.c").flags("-fsanitize=address").build_on(&target);
    let summary =
        host.collect(&target, &["-k", "count-functions=step", "--", &app, "threads", "50"]).success().stderr;
    assert!(summary.contains("sanitizer") && summary.contains("exited with status 0"), "{summary}");
    assert_eq!(calls(&host, "step"), Some(Exactly(200)));
}

#[test]
fn the_gate_refuses_runs_of_which_one_counts_calls_or_samples_some_cpus() {
    let host = host();
    for options in ["-r plain", "-r counted -k call-counts=true", "-r narrow --cpu 0"] {
        let command = format!("collect {options} -- taskset -c 0 md5sum /bin/bash");
        host.run(&Vec::from_iter(command.split(' '))).success();
    }
    host.run(&["diff", "counted", "plain", "--fail-above", "5%"]).failure(1, &["with call counts"]);
    host.run(&["diff", "plain", "narrow", "--fail-above", "5%"]).failure(1, &["on CPUs 0"]);
}

#[test]
fn valgrind_is_not_patched() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("calls/steps.c").build_on(&target);
    assert!(count(&host, &target, "valgrind", &format!("-q {app} call 7")).contains("Valgrind"));
}

/// Starts `steps` locally under `options`, and waits for its first wait.
fn start_steps(host: &Host, options: &str, words: &str) -> Running {
    let app = fixture("calls/steps.c").build_in(host.directory());
    let command = format!("collect -k call-counts=true {options} -- {} {words}", app.display());
    let running = Running::start(host.command(&command.split_whitespace().collect::<Vec<_>>()));
    wait_for_lines(&host.directory().join("waiting"), 1);
    running
}

#[test]
fn calls_during_a_pause_are_left_out() {
    let host = host();
    let collect =
        start_steps(&host, "--start-paused", "call 1 wait a call 20 wait b call 300 wait c call 4000");
    for (waits, (action, file)) in (1..).zip([("resume", "a"), ("pause", "b"), ("resume", "c")]) {
        wait_for_lines(&host.directory().join("waiting"), waits);
        host.run(&["control", action]).success();
        // A snapshot waits for the collector's next flush, by when it has taken the order.
        host.run(&["control", "snapshot"]).success();
        fs::write(host.directory().join(file), "").unwrap();
    }
    collect.finish().success();
    assert_eq!(host.folded(&["-r", "r000hs.farprof", "--metric", "calls"]).weight("step"), 4020);
}

#[test]
fn a_program_goes_on_when_the_collector_does_not_answer() {
    let host = host();
    let plugin = plugin().build_in(host.directory());
    let collect = start_steps(&host, "", &format!("call 7 wait go plugin {} exec call 5", plugin.display()));
    let is_collector = |process: &Process| {
        process.name != "farprof" && process.words.get(1).is_some_and(|word| word == "collect")
    };
    let collector = host.processes().into_iter().find(is_collector).unwrap();
    collector.set_stopped(true);
    fs::write(host.directory().join("go"), "").unwrap();
    wait_until("the program's end", || host.directory().join("done").exists());
    collector.set_stopped(false);
    collect.finish().success();
    assert_eq!((calls(&host, "step"), calls(&host, "in_plugin")), (Some(AtLeast(7)), None));
}

#[test]
fn named_functions_are_counted_exactly_in_all_threads_and_forks() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("events/calls.c").flags("-pthread").build_on(&target);
    let names = "count-functions=main,often,getppid,never";
    let summary = host.collect(&target, &["-k", names, "--", &app, "50", "4"]).success().stderr;
    assert!(summary.contains("never was never called"), "{summary}");
    let table = json(&host, &["hotspots"]);
    for (function, truth) in [("main", 1), ("often", 1600), ("getppid", 400)] {
        assert_eq!(
            row(&table, "function", function)["calls"],
            serde_json::json!({"self": truth, "total": truth})
        );
    }
    host.collect(&target, &["-k", "count-functions=often", "--", &app, "40", "4"]).success();
    let diff =
        host.run(&["diff", "r000hs.farprof", "r001hs.farprof", "--metric", "calls", "--format", "json"]);
    let diff: Value = serde_json::from_str(&diff.success().stdout).unwrap();
    let flagged = |function| row(&diff, "function", function)["significant"] == true;
    assert!(flagged("often") && !flagged("getppid"), "only the first was counted twice: {diff}");
    let summary = host.collect(&target, &["-k", "count-functions=oftn", "--", &app, "5"]).success().stderr;
    assert!(
        summary.contains("`oftn` was not counted") && summary.contains("exited with status 0"),
        "{summary}"
    );
}

#[test]
fn an_indirect_function_is_counted_under_its_variant() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture("calls/steps.c").flags("-fno-builtin").build_on(&target);
    // `call` is the first word that it compares each step with.
    host.collect(&target, &["-k", "count-functions=strcmp", "--", &app, "call", "1", "call", "1"]).success();
    let counts = Vec::from_iter(counts_in(&host, "libc"));
    assert!(matches!(&counts[..], [(name, Exactly(2))] if name.starts_with("__strcmp_")), "{counts:?}");
}

#[test]
fn a_running_process_needs_intrusive_and_has_its_named_functions_trapped() {
    let host = host();
    let mut command = Command::new(fixture("calls/steps.c").build_in(host.directory()));
    command.args(["wait", "go", "call", "300", "threads", "100"]).current_dir(host.directory());
    let app = Running::start(command);
    let pid = wait_for_lines(&host.directory().join("waiting"), 1);
    // As root, those that get no hardware breakpoint get a uprobe.
    let attach =
        ["collect", "-k", "count-functions=main,step,repeat,fopen,fclose,pthread_create", "--pid", &pid];
    host.run(&attach).failure(1, &["--intrusive"]);
    let collect = Running::start(host.command(&[&attach[..], &["--intrusive"]].concat()));
    // The method is recorded once the traps are set.
    wait_until("the attach", || host.run(&["report", "summary"]).stdout.contains(" Hz"));
    fs::write(host.directory().join("go"), "").unwrap();
    app.finish().success();
    collect.finish().success();
    let counts = counts_in(&host, "");
    assert_eq!((counts.get("step"), counts.get("repeat")), (Some(&Exactly(700)), Some(&Exactly(5))));
    assert!(matches!(counts.get("pthread_create"), Some(Exactly(4) | AtLeast(4))), "{counts:?}");
}

#[test]
fn without_ptrace_the_hottest_functions_get_lower_bounds() {
    let (host, target) = (host(), SshTarget::builder().refusing(&[(libc::SYS_ptrace, libc::EPERM)]).start());
    let app = fixture("events/calls.c").build_on(&target);
    let summary = count(&host, &target, &app, "1500");
    assert!(summary.contains("ptrace"), "{summary}");
    let often = calls(&host, "often");
    assert!(matches!(often, Some(AtLeast(1..=12_000))), "{often:?}");
}

/// The calls that callgrind saw of each function in the modules whose names start with `module`.
fn callgrind(host: &Host, command: &[&str], module: &str) -> HashMap<String, u64> {
    let file = host.directory().join("callgrind.out");
    let options = "--tool=callgrind --compress-strings=no --separate-recs=1 --trace-children=yes";
    let mut valgrind = Command::new("valgrind");
    output(
        valgrind
            .args(options.split(' '))
            .arg(format!("--callgrind-out-file={}", file.display()))
            .args(command),
    );
    let (text, mut calls) = (fs::read_to_string(file).unwrap(), HashMap::new());
    let (mut object, mut callee_object, mut callee) = ("", None, "");
    for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
        match key {
            "ob" => object = value,
            "cob" => callee_object = Some(value),
            "cfn" => callee = value,
            "calls"
                if callee_object.take().unwrap_or(object).rsplit('/').next().unwrap().starts_with(module) =>
            {
                *calls.entry(callee.to_owned()).or_default() +=
                    value.split(' ').next().unwrap().parse::<u64>().unwrap();
            }
            _ => {}
        }
    }
    calls
}

#[test]
fn real_programs_counts_agree_with_callgrind() {
    let query = format!(".read {}/tests/fixtures/calls/query.sql", env!("CARGO_MANIFEST_DIR"));
    let perl = r#"my %seen; $seen{sprintf("%x", $_ * $_) =~ s/1+/-/gr}++ for 1..5000; print scalar(sort keys %seen)"#;
    let bash =
        r#"twice() { sum=$((sum + 2 * $1)); }; for n in {1..1500}; do twice "${n/1/2}"; done; echo $sum"#;
    let programs: [(&str, &[&str]); 3] = [
        ("libsqlite3", &["sqlite3", ":memory:", &query]),
        ("perl", &["env", "-i", "PERL_HASH_SEED=0", "/usr/bin/perl", "-e", perl]),
        ("bash", &["env", "-i", "/bin/bash", "--norc", "-c", bash]),
    ];
    for (module, command) in programs {
        let host = host();
        let mut truth = callgrind(&host, command, module);
        // These programs are stripped, so only their exports have names. Valgrind adds to the
        // environment, which makes a few more calls of some.
        truth.retain(|function, calls| !function.starts_with("0x") && *calls >= 1000);
        host.run(&[&["collect"], &ALL[..], &["--"], command].concat()).success();
        let (counts, mut exact, mut counted) = (counts_in(&host, module), 0, 0);
        for (function, truth) in &truth {
            let Some(found) = counts.get(function) else { continue };
            assert!(
                matches!(found, Exactly(calls) if calls.abs_diff(*truth) <= truth / 50),
                "{function}: {found:?} for {truth}"
            );
            (counted, exact) = (counted + 1, exact + usize::from(*found == Exactly(*truth)));
        }
        println!("{module}: of {} functions, {counted} are counted and {exact} agree exactly", truth.len());
        assert!(truth.len() >= 20 && counted * 10 >= truth.len() * 9 && exact * 2 >= counted, "{module}");
    }
}

#[test]
fn calls_are_counted_on_aarch64() {
    let (host, machine) = (host(), Machine::boot());
    let collect = |command: &[&str]| {
        let options = ["collect", "-t", &machine.root_target(), "--frequency", "100", ALL[0], ALL[1], "--"];
        let summary = host.run(&[&options[..], command].concat()).success().stderr;
        assert!(summary.contains("exited with status 0"), "{summary}");
    };
    collect(&[&machine.install(&fixture("calls/entries.c"))]);
    assert_entries_are_counted(&host);
    collect(&[&machine.install(&fixture("calls/steps.c")), "threads", "20000", "fork", "exec", "call", "5"]);
    assert_eq!(calls(&host, "step"), Some(Exactly(80_010)));
}
