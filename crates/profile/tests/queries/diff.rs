//! Comparisons.

use farprof_profile::{Comparison, Diff, Profile, Side};
use farprof_testkit::Recording;

use crate::{open, query};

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
fn the_gate_uses_the_spread_between_runs() {
    let runs = |lengths: [u64; 3]| lengths.map(|length| open(Recording::on("h").samples("f", length)));
    let exceeds = |before, after| comparison(&runs(before), &runs(after), "").table().unwrap().exceeds(0.05);
    assert!(exceeds([1000, 1010, 990], [1100, 1110, 1090]));
    assert!(!exceeds([1000, 1010, 990], [1030, 1040, 1020]));
    assert!(!exceeds([800, 1200, 1000], [1300, 900, 1100]));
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
