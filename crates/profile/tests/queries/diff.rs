//! Comparisons.

use farprof_profile::{Comparison, Diff, Profile, Side, Verdict};
use farprof_testkit::{Recording, Taken};
use farprof_wire::{Doubt, LossKind, Method, Note, Record};

use crate::{open, open_bytes, query};

fn comparison<'a>(before: &'a [Profile], after: &'a [Profile], text: &str) -> Comparison<'a> {
    let side = |runs: &'a [Profile]| Side {
        runs: runs.iter().collect(),
        query: query(&format!("metric=samples {text}")),
    };
    Comparison::new(side(before), side(after)).unwrap()
}

fn flagged(diff: &Diff) -> Vec<String> {
    diff.rows.iter().filter(|row| row.own.is_significant()).map(|row| row.keys[0].to_string()).collect()
}

/// Half of its 4,000 samples are in `hot`, and the rest are spread over 100 functions.
fn noisy_run(random: &mut fastrand::Rng, extra_hot: u64) -> [Profile; 1] {
    let mut recording = Recording::on("h");
    for _ in 0..4000 {
        recording.samples(&if random.bool() { "hot".into() } else { format!("f{}", random.u8(..100)) }, 1);
    }
    [open(recording.samples("hot", extra_hot))]
}

#[test]
fn noise_flags_almost_nothing_and_a_tenth_more_is_found() {
    let (mut random, mut false_alarms, mut found) = (fastrand::Rng::with_seed(1), 0, 0);
    for _ in 0..20 {
        let [before, same, slower] = [0, 0, 200].map(|extra| noisy_run(&mut random, extra));
        false_alarms += flagged(&comparison(&before, &same, "").table().unwrap()).len();
        found += usize::from(flagged(&comparison(&before, &slower, "").table().unwrap()) == ["hot"]);
    }
    assert!(false_alarms <= 3 && found >= 18, "{false_alarms} false alarms, {found} found");
}

#[test]
fn a_function_that_runs_in_one_stretch_needs_few_samples() {
    let run = |solve| [open(Recording::on("h").samples("parse", 600).samples("solve", solve))];
    assert_eq!(flagged(&comparison(&run(400), &run(440), "").table().unwrap()), ["solve"]);
    assert!(flagged(&comparison(&run(400), &run(412), "").table().unwrap()).is_empty());
}

#[test]
fn unsampled_time_in_many_rows_makes_the_samples_no_finer() {
    let noise = |rows: u64| {
        let mut recording = Recording::on("h");
        for _ in 0..100 {
            recording.samples("parse", 1).samples("solve", 1);
        }
        (0..rows).for_each(|_| _ = recording.unsampled(100_000_000 / rows));
        let run = open(&mut recording);
        let side = || Side { runs: vec![&run], query: query("metric=cpu-time") };
        let diff = Comparison::new(side(), side()).unwrap().table().unwrap();
        diff.rows.iter().find(|row| row.keys[0].to_string() == "solve").unwrap().own.noise as f64
    };
    assert!(noise(1000) >= 0.9 * noise(1), "{} and {}", noise(1000), noise(1));
}

#[test]
fn a_slower_machine_marks_no_row() {
    let run =
        |parse, solve| [open(Recording::on("h").samples("main parse", parse).samples("main solve", solve))];
    let diff = comparison(&run(600, 400), &run(669, 446), "").table().unwrap();
    assert!(diff.rows.iter().all(|row| !row.own.is_significant() && !row.total.is_significant()), "{diff:?}");
    assert!(!diff.total.is_significant() && matches!(diff.verdict(0.05), Verdict::Open { .. }));
}

fn run_of(length: u64) -> Profile {
    run_at(1, length)
}

fn run_at(unix_ns: u64, length: u64) -> Profile {
    open(Recording::on("h").record(Record::Started { unix_ns }).samples("f", length))
}

fn diff_of(before: &[u64], after: &[u64]) -> Diff {
    let [before, after] = [before, after]
        .map(|side| Vec::from_iter((0..).zip(side).map(|(start, length)| run_at(start, *length))));
    comparison(&before, &after, "").table().unwrap()
}

#[test]
fn either_verdict_needs_evidence() {
    let verdict = |before: &[u64], after: &[u64]| diff_of(before, after).verdict(0.05);
    assert_eq!(verdict(&[1000, 1010, 990], &[1100, 1110, 1090]), Verdict::Regression);
    assert_eq!(verdict(&[1000, 1010, 990], &[1030, 1040, 1020]), Verdict::Pass);
    assert_eq!(verdict(&[1000], &[1020]), Verdict::Pass);
    assert_eq!(verdict(&[1000], &[1200]), Verdict::Regression);
    assert_eq!(verdict(&[1000, 1010, 990], &[1200]), Verdict::Regression);
    for after in [[1300, 900, 1100], [1200, 800, 1000]] {
        assert!(matches!(verdict(&[800, 1200, 1000], &after), Verdict::Open { runs_needed: Some(20..) }));
    }
}

#[test]
fn the_suggested_number_of_runs_settles_it() {
    let (before, after) = ([950, 1000, 1050], [1050, 1100, 1150]);
    let Verdict::Open { runs_needed: Some(runs @ 4..10) } = diff_of(&before, &after).verdict(0.05) else {
        panic!("three such runs a side are too few, and ten are plenty");
    };
    let more = |side: [u64; 3]| side.repeat(runs.div_ceil(3));
    assert_eq!(diff_of(&more(before), &more(after)).verdict(0.05), Verdict::Regression);
}

#[test]
fn a_slow_first_run_is_set_aside_and_named() {
    for first in [1080, 1300, 3000] {
        let diff = diff_of(&[first, 1005, 995], &[1100, 1110, 1090]);
        assert_eq!((diff.verdict(0.05), diff.total.before, diff.notes.len()), (Verdict::Regression, 1000, 1));
        assert_eq!(diff_of(&[first, 1005, 995], &[first, 1010, 1000]).verdict(0.05), Verdict::Pass);
    }
    assert_ne!(diff_of(&[1000, 1005, 995], &[1000, 1300, 1005]).verdict(0.05), Verdict::Pass);
    assert_eq!(diff_of(&[1000, 1005, 1300, 995, 1000], &[1100; 5]).verdict(0.05), Verdict::Regression);
}

/// Runs of 500 samples, three a side, on machines from quiet to very noisy.
#[test]
fn simulated_gates_are_seldom_wrong_and_their_noise_holds() {
    const TRIES: usize = 200;
    let mut random = fastrand::Rng::with_seed(14);
    // A side's first run, and its later ones, of every length.
    let pools = [0, 1].map(|start| Vec::from_iter((300..900).step_by(2).map(|length| run_at(start, length))));
    // The spread between runs, and the least share of tries that must be decided.
    for (spread, least_decided) in [(0.01, 0.93), (0.02, 0.55), (0.05, 0.0), (0.1, 0.0)] {
        let (mut right, mut wrong, mut covered) = (0, 0, 0);
        for (growth, first_run) in [(1.0, 1.0), (1.0, 1.3), (1.1, 1.0), (1.1, 1.3)] {
            for _ in 0..TRIES {
                let [before, after] = [[first_run, 1.0, 1.0], [growth; 3]].map(|factors: [f64; 3]| {
                    let runs = [0, 1, 2].map(|run| {
                        let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
                        let length = (500.0 * factors[run] * (spread * normal).exp()).round() as usize;
                        &pools[run.min(1)][(length.clamp(300, 899) - 300) / 2]
                    });
                    Side { runs: runs.into(), query: query("metric=samples") }
                });
                let diff = Comparison::new(before, after).unwrap().table().unwrap();
                match (diff.verdict(0.05), growth > 1.0) {
                    (Verdict::Pass, false) | (Verdict::Regression, true) => right += 1,
                    (Verdict::Open { .. }, _) => {}
                    _ => wrong += 1,
                }
                let error = diff.total.difference() as f64 - 500.0 * (growth - 1.0);
                covered += usize::from(error.abs() <= diff.total.noise as f64);
            }
        }
        let [right, wrong, covered] = [right, wrong, covered].map(|count| count as f64 / (4 * TRIES) as f64);
        println!("spread {spread}: {right} right, {wrong} wrong, {covered} covered");
        assert!(right >= least_decided && covered >= 0.95);
        assert!(wrong <= if spread <= 0.02 { 0.002 } else { 0.03 });
    }
}

#[test]
fn losses_and_notes_that_limit_trust_are_obstacles() {
    let obstacles = |record: Record| {
        let mut after = Recording::on("h");
        after.samples("f", 2000).unsampled(500_000_000).writer.record(record);
        comparison(&[run_of(2000)], &[open(&mut after)], "").table().unwrap().obstacles.join(" ")
    };
    for kind in [LossKind::RingFull, LossKind::Shed, LossKind::Throttled] {
        assert!(obstacles(Record::Loss { time: 0, kind, count: 20 }).contains("lost"));
        assert_eq!(obstacles(Record::Loss { time: 0, kind, count: 1 }), "");
    }
    let note = |doubt| Record::Note(Note { doubt, text: "A process is not sampled.".into() });
    assert!(obstacles(note(Doubt::Totals)).contains("not sampled"));
    assert_eq!(obstacles(note(Doubt::Nothing)), "");
}

#[test]
fn doubt_about_callers_is_an_obstacle_only_where_frames_select() {
    let note = Record::Note(Note { doubt: Doubt::Detail, text: "Stacks may lack callers.".into() });
    let runs = [open(Recording::on("h").samples("main f", 100).record(note))];
    for (text, is_obstacle) in
        [("", false), ("filter=thread=app", false), ("function=main", true), ("filter=function=f", true)]
    {
        let diff = comparison(&runs, &runs, text).table().unwrap();
        let said = [&diff.obstacles, &diff.notes].map(|texts| texts.concat().contains("lack callers"));
        assert_eq!(said, [is_obstacle, !is_obstacle], "{text}");
    }
}

#[test]
fn a_run_that_records_less_of_its_program_is_an_obstacle() {
    let method = |description: &str| {
        let (name, default_metric) = ("cpu-clock".into(), "cpu-time".into());
        Record::Method(Method { name, description: description.into(), default_metric })
    };
    for (record, text, obstacle) in [
        (Record::Paused { time: 1_000_000, paused: true }, "", Some("with pauses")),
        (method("cpu-clock; only CPUs 0,2"), "", Some("on CPUs 0,2")),
        (method("cpu-clock, user mode only"), "function=f", Some("without the kernel")),
        (method("cpu-clock, user mode only"), "", None),
    ] {
        let runs = [open(Recording::on("h").samples("f", 2000).record(record))];
        let plain = [open(Recording::on("h").samples("f", 2000))];
        let obstacles = |before: &[Profile; 1]| {
            let [before, after] =
                [before, &runs].map(|runs| Side { runs: vec![&runs[0]], query: query(text) });
            Comparison::new(before, after).unwrap().table().unwrap().obstacles.concat()
        };
        let found = obstacles(&plain);
        assert!(obstacle.map_or(found.is_empty(), |obstacle| found.contains(obstacle)), "{found}");
        assert_eq!(obstacles(&runs), "");
    }
}

#[test]
fn attached_runs_must_be_of_one_length() {
    let attached = |length: u64| {
        let mut recording = Recording::on("h");
        recording.samples("f", length).record(Record::End { time: length * 1_000_000 }).flush(false);
        [open_bytes(&Recording::result_of([&recording])).unwrap()]
    };
    let obstacles = |length| comparison(&attached(1000), &attached(length), "").table().unwrap().obstacles;
    assert!(obstacles(1010).is_empty() && obstacles(500)[0].contains("different times"));
}

#[test]
fn an_id_matches_by_name_and_a_selection_of_nothing_says_so() {
    // Threads get the ids 100 and 101, in this order.
    let run = |threads: [&str; 2], length: u64| {
        let mut recording = Recording::on("h");
        for thread in threads {
            for step in 0..length {
                recording.add(&Taken { thread, time: step * 1_000_000, ..Taken::of(thread) });
            }
        }
        open(&mut recording)
    };
    let (before, after) = ([run(["worker", "app"], 100)], [run(["app", "worker"], 200)]);
    for filter in ["tid=101", "thread=101", "tid!=100"] {
        let diff = comparison(&before, &after, &format!("filter={filter}")).table().unwrap();
        let rows = diff.rows.iter().map(|row| (row.keys[0].to_string(), row.own.before, row.own.after));
        assert_eq!(Vec::from_iter(rows), [("worker".to_owned(), 100, 200)]);
        assert!(diff.notes[0].contains("named"));
    }
    for text in ["time-filter=0.15:", "filter=pid=7", "filter=thread=nobody"] {
        let [before, after] = [&before, &after].map(|runs| Side { runs: vec![&runs[0]], query: query(text) });
        assert!(Comparison::new(before, after).err().unwrap().to_string().contains("matches nothing"));
    }
}

#[test]
fn functions_match_across_builds() {
    let build = |build, hash: &str, module: &str| {
        let mut recording = Recording::on("h");
        recording.build = build;
        recording.samples(&format!("{module}!_ZN3app4work17h{hash}E"), 500).samples("lib.so!?", 500);
        [open(&mut recording)]
    };
    let (before, after) = (build(1, "0123456789abcdef", "app-1"), build(2, "fedcba9876543210", "app-2"));
    let diff = comparison(&before, &after, "").table().unwrap();
    let rows = diff.rows.iter().map(|row| (row.keys[0].to_string(), row.own.difference()));
    assert_eq!(Vec::from_iter(rows), [("app::work".to_owned(), 0), ("lib.so+?".to_owned(), 0)]);
}

#[test]
fn the_tree_has_the_calls_of_both_sides() {
    let before = [open(Recording::on("h").samples("main old", 100).samples("main tiny", 1))];
    let after = [open(Recording::on("h").samples("main new", 200))];
    let tree = comparison(&before, &after, "").tree(0.05).unwrap();
    let nodes =
        tree.nodes.iter().map(|node| (&*node.function, node.parent, node.total.before, node.total.after));
    assert_eq!(
        Vec::from_iter(nodes),
        [("main", None, 101, 200), ("new", Some(0), 0, 200), ("old", Some(0), 100, 0)]
    );
    assert_eq!(comparison(&before, &after, "function=new").table().unwrap().total.relative(), None);
}

#[test]
fn samples_taken_at_different_rates_are_not_compared() {
    let run = |period: u64| {
        let mut recording = Recording::on("h");
        recording.period = period;
        open(recording.samples("f", 945_000_000 / period).unsampled(period))
    };
    let (before, after) = (run(1_050_000), run(945_000));
    let compare = |metric: &str| {
        let side = |run| Side { runs: vec![run], query: query(&format!("metric={metric} function=f")) };
        Comparison::new(side(&before), side(&after)).map(|comparison| comparison.table().unwrap().total)
    };
    let error = compare("samples").unwrap_err().to_string();
    assert!(error.contains("from 952 to 1058 Hz") && error.contains("--metric cpu-time"), "{error}");
    assert_eq!(compare("cpu-time").unwrap().difference(), 0);
}
