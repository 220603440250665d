//! Command lines from VTune users' scripts, with only the program's name changed.

use std::fs;

use farprof_testkit::{Folded, Host, Outcome, Recording, SshTarget};
use inferno::collapse::Collapse;

use crate::{fixture, host};

fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

fn run(host: &Host, line: &str) -> Outcome {
    Outcome::of(host.command(&[]).args(words(line)))
}

fn run_on(host: &Host, target: &SshTarget, line: &str) -> Outcome {
    Outcome::of(host.command(&[]).args(words(line)).env("FARPROF_SSH", target.ssh_command()))
}

/// A result in a directory of VTune's kind, whose samples weigh 1 ms each.
fn save(host: &Host, directory: &str, stacks: &[(&str, u64)]) {
    let mut recording = Recording::on("web1");
    for (frames, count) in stacks {
        recording.samples(frames, *count);
    }
    fs::create_dir(host.directory().join(directory)).unwrap();
    recording.save(host.directory().join(directory).join("result.farprof"));
}

#[test]
fn remote_scripts_run_unchanged() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let program = fixture("hotspots/split.c").build_on(&target);
    let script = target.write("primes.sh", format!("#!/bin/sh\n{program}\n"));
    let line = format!(
        "-target-system=ssh:root@{} -target-install-dir=/srv/x -c advanced-hotspots \
         -knob collection-detail=stack-and-callcount -data-limit=0 -- {script}",
        SshTarget::HOST
    );
    let collected = run_on(&host, &target, &line).success();
    assert!(collected.stderr.contains("-data-limit changes nothing"), "{collected:?}");
    for heading in [
        "Elapsed Time: ",
        "\n    CPU Time: 0.",
        "\nTop Hotspots\n",
        "\nspin ",
        "\nCollection and Platform Info\n",
    ] {
        assert!(collected.stdout.contains(heading), "{heading}: {collected:?}");
    }
    assert!(host.directory().join("r000ah").is_dir());
    let report = run(&host, "-R hotspots").success().stdout;
    assert!(
        report.starts_with("Function ") && report.lines().nth(2).unwrap().starts_with("spin "),
        "{report}"
    );
    assert!(host.folded(&[]).share("main;parse;spin") > 0.3);
    let source = run(&host, "-R hotspots -source-object function=spin -format csv").success().stdout;
    assert!(source.starts_with("Source Line\tSource\tCPU Time") && source.contains("BURN(ms)"), "{source}");

    let line = format!("-r out -target-system=mic-native:0 -collect advanced-hotspots {program}");
    run_on(&host, &target, &line).success();
    assert_eq!(
        run(&host, "-R hotspots -r out -group-by process -format csv -column PID")
            .success()
            .stdout
            .lines()
            .count(),
        2
    );
    assert!(host.run(&["report", "-r", "out"]).success().stdout.contains("mic0"));
    run_on(&host, &target, &line).failure(1, &["out is not empty"]);
}

#[test]
fn memory_consumption_attaches() {
    let (host, target) = (host(), SshTarget::start());
    let mut growing = target
        .command("sh")
        .args(["-c", "while :; do all=$all$(seq 20000); sleep 0.1; done"])
        .spawn()
        .unwrap();
    let line = format!(
        "-collect memory-consumption -target-system=ssh:tester@{} -target-pid {} -duration 1",
        SshTarget::HOST,
        growing.id()
    );
    let collected = run_on(&host, &target, &line);
    growing.kill().unwrap();
    growing.wait().unwrap();
    assert!(collected.success().stdout.contains("Elapsed Time: 1."));
    assert!(host.directory().join("r000mc").is_dir());
    assert!(run(&host, "-R hotspots -format csv").success().stdout.lines().count() > 1);
}

#[test]
fn the_flame_graph_recipe_works_through_inferno() {
    let host = host();
    save(&host, "r000hs", &[("main pair<a,b> leaf", 30), ("main pair<a,b>", 20), ("main other", 10)]);
    let recipe = r#"-R top-down -call-stack-mode all -column="CPU Time:Self","Module" -report-out result.csv
                    -filter "Function Stack" -format csv -csv-delimiter comma -r r000hs"#;
    run(&host, recipe).success();
    let (mut options, mut folded) = (inferno::collapse::vtune::Options::default(), Vec::new());
    options.no_modules = true;
    let csv = fs::read(host.directory().join("result.csv")).unwrap();
    inferno::collapse::vtune::Folder::from(options).collapse(&csv[..], &mut folded).unwrap();
    let folded = Folded::parse(str::from_utf8(&folded).unwrap());
    assert_eq!(
        [folded.weight("Total;main;pair<a,b>;leaf"), folded.weight("pair<a,b>"), folded.total()],
        [30, 50, 60]
    );
}

#[test]
fn a_difference_matches_no_offsets_across_builds() {
    let host = host();
    for (build, name) in [(1, "before"), (2, "after")] {
        let mut recording = Recording::on("box");
        recording.build = build;
        recording.samples("lib.so!?", 100).save(host.directory().join(name));
    }
    let report = run(&host, "-R hotspots -r before -r after -format csv -csv-d comma -column difference");
    assert_eq!(report.success().stdout, "Function,Module,Difference:CPU Time\nlib.so+?,lib.so,0.0\n");
}

#[test]
fn reports_have_vtunes_columns_and_options() {
    let host = host();
    save(&host, "r000hs", &[("main old", 5)]);
    save(&host, "r001hs", &[("main parse =spin", 300), ("main parse", 200), ("main old", 100)]);
    let csv = |options: &str| run(&host, &format!("-format=csv -csv-d=comma {options}")).success().stdout;
    assert_eq!(
        csv("-R hotspots -column time"),
        "Function,CPU Time\n'=spin,0.300000\nparse,0.200000\nold,0.100000\n"
    );
    assert_eq!(
        csv("-R hot -column time -s Function -limit 2 -show-as percent"),
        "Function,CPU Time(%)\n'=spin,50.000000\nold,16.666667\n"
    );
    assert_eq!(csv("-R hotspots -column time -filter function=parse"), "Function,CPU Time\nparse,0.200000\n");
    assert_eq!(csv("-R hotspots -cumulative-threshold-percent 80").lines().count(), 3);
    assert!(csv("-R hotspots").starts_with("Function,CPU Time,Module,Function (Full),Source File\n"));
    assert!(csv("-R hotspots -group-by module").starts_with("Module,CPU Time\n"));
    let difference = csv("-R hotspots -r r000hs -r r001hs -column difference");
    assert!(
        difference.starts_with("Function,Module,Difference:CPU Time\n")
            && difference.ends_with(",-0.095000\n"),
        "{difference}"
    );
    assert!(csv("-R summary").starts_with("Hierarchy Level,Metric Name,Metric Value\n0,Elapsed Time,"));
    assert!(
        csv("-R callstacks -column time -limit 1")
            .ends_with("'=spin,,0.300000\n,parse,0.300000\n,main,0.0\n")
    );
    assert!(
        csv("-R gprof-cc")
            .contains("\n[2],83.333333,0.200000,0.300000,parse,[2]\n,,0.300000,0.0,  '=spin,[3]\n")
    );
    let text = run(&host, "-R hotspots -column time -r r000hs").success().stdout;
    assert_eq!(text, "Function  CPU Time\n--------  --------\nold         0.005s\n");
}

#[test]
fn what_cannot_be_honoured_is_refused_with_an_alternative() {
    let host = host();
    save(&host, "r000hs", &[("main", 1)]);
    for (line, phrase) in [
        ("-collect throttling -- true", "performance-snapshot"),
        ("-collect hotpots -- true", "Cannot find analysis type"),
        ("-collect hotspots -knob analyze-openmp=true -- true", "hpc-performance"),
        ("-collect threading -knob event-config=A -- true", "runsa"),
        ("-help collect hotpots", "Cannot find analysis type"),
        ("-collect hotspots -target-pid x", "--pid"),
        ("-collect hotspots", "-duration"),
        ("-R hotspots -column 'Spin Time'", "It has: Function, CPU Time"),
        ("-R hotspots -group-by package", "-group-by=?"),
        ("-R hw-events", "event-config"),
    ] {
        run(&host, line).failure(2, &[phrase]);
    }
    assert_eq!(fs::read_dir(host.directory()).unwrap().count(), 1);
}

#[test]
fn what_changes_nothing_is_said() {
    let host = host();
    save(&host, "r000hs", &[("main", 1)]);
    for (line, option) in [
        ("-R summary -group-by module", "-group-by"),
        ("-R summary -report-knob bin-count=4", "-report-knob bin-count=4"),
        ("-R top-down -sort-desc time", "-sort-desc"),
        ("-R hotspots -report-knob show-issues=false", "-report-knob"),
        ("-R hotspots -csv-delimiter comma", "-csv-delimiter"),
        ("-R hotspots -format csv -report-width 80", "-report-width"),
        ("-collect memory-consumption -knob sampling-mode=hw -- true", "-knob sampling-mode"),
    ] {
        let said = run(&host, line).success().stderr;
        assert!(said.contains(&format!("{option} changes nothing")), "{line}: {said}");
    }
    let line = "-R hotspots -r r000hs -group-by module -format csv -csv-delimiter comma -S time -limit 1";
    assert_eq!(run(&host, line).success().stderr, "");
}

#[test]
fn each_analysis_and_report_has_its_help() {
    let help = |line| run(&host(), line).success().stdout;
    let (hotspots, hpc) = (help("-help collect hotspots"), help("-collect hpc -help"));
    assert!(hotspots.contains("collection-detail") && !hotspots.contains("analyze-openmp"), "{hotspots}");
    assert!(
        hpc.contains("MPI") && hpc.contains("analyze-openmp") && !hpc.contains("collection-detail"),
        "{hpc}"
    );
    let report = help("-help report top-down");
    assert!(
        report.contains("call tree") && report.contains("-group-by") && !report.contains("-target-pid"),
        "{report}"
    );
    assert!(help("collect --help").contains("sample-bytes"));
}

#[test]
fn children_can_be_left_out() {
    let burn = "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done";
    let script = format!("{burn}; ({burn}); sh -c '{burn}'; true");
    for (analysis, option, processes) in [
        ("hotspots", "-follow-child", 3),
        ("hotspots", "-no-follow-child", 1),
        ("threading", "-strategy=:trace:notrace", 1),
    ] {
        let host = host();
        host.run(&["-collect", analysis, option, "--", "sh", "-c", &script]).success();
        let table = run(&host, "-R hotspots -group-by process-id -format csv").success().stdout;
        assert_eq!(table.lines().count() - 1, processes, "{table}");
        assert!(host.folded(&["--metric", "cpu-time"]).share("[unsampled]") < 0.4);
    }
}

#[test]
fn a_link_called_vtune_takes_its_spelling() {
    let host = host();
    let link = host.directory().join("amplxe-cl");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_farprof"), &link).unwrap();
    assert!(
        Outcome::of(std::process::Command::new(link).arg("--help"))
            .success()
            .stdout
            .contains("-target-system")
    );
}
