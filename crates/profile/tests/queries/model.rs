//! On random results, every answer agrees with adding up the samples one by one.

use std::collections::{BTreeMap, BTreeSet};

use farprof_profile::{Error, Key, Query, TreeOptions};
use farprof_testkit::{Recording, SAMPLE_NS, Taken};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{open, query};

const FUNCTIONS: [&str; 4] = ["a", "b", "c", "d"];
const THREADS: [&str; 3] = ["x", "y", "z"];

fn sample() -> impl Strategy<Value = (Taken<'static>, u8)> {
    let frames = prop::collection::vec(prop::sample::select(&FUNCTIONS[..]), 1..6);
    (frames, prop::sample::select(&THREADS[..]), 0..10_u64, 0..8_u8).prop_map(
        |(frames, thread, second, flush)| {
            (Taken { frames, thread, time: second * 1_000_000_000, ..Taken::of("") }, flush)
        },
    )
}

#[test]
fn groups_with_many_samples_keep_their_sums() {
    let mut recording = Recording::on("h");
    for index in 0..24_000 {
        let frames = vec![FUNCTIONS[index % 4]];
        recording.add(&Taken { frames, thread: THREADS[index % 3], ..Taken::of("") });
        if index % 1000 == 0 {
            recording.flush(false);
        }
    }
    let query = query("metric=samples,cpu-time");
    let table = open(&mut recording).table_by(&query, vec![Key::ThreadName, Key::Function]).unwrap();
    let sums = table.rows.iter().map(|row| (row.weights[0].own, row.weights[1].own));
    assert_eq!(Vec::from_iter(sums), [(2000, 2000 * SAMPLE_NS); 12]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn answers_match_a_plain_count(samples in prop::collection::vec(sample(), 1..60), from in 0..5_u64) {
        let mut recording = Recording::on("h");
        for (taken, flush) in &samples {
            recording.add(taken);
            if *flush < 2 {
                recording.flush(*flush == 0);
            }
        }
        let profile = open(&mut recording).interactive();
        let kept: Vec<_> = (samples.iter().map(|sample| &sample.0))
            .filter(|taken| taken.time >= from * 1_000_000_000 && taken.thread != "z" && !taken.frames.contains(&"d"))
            .collect();
        let query = query(&format!("metric=samples time-filter={from}: filter=thread!=z filter=function!=d"));

        let (mut rows, mut stacks) = (BTreeMap::<_, (u64, u64)>::new(), BTreeMap::<_, u64>::new());
        for taken in &kept {
            for function in BTreeSet::from_iter(&taken.frames) {
                let row = rows.entry(format!("{} {function}", taken.thread)).or_default();
                *row = (row.0 + u64::from(taken.frames.last() == Some(function)), row.1 + 1);
            }
            *stacks.entry(taken.frames.clone()).or_default() += 1;
        }
        let table = profile.table_by(&query, vec![Key::ThreadName, Key::Function]).unwrap();
        let answered = table.rows.iter().map(|row| {
            (format!("{} {}", row.keys[0], row.keys[1]), (row.weights[0].own, row.weights[0].total))
        });
        prop_assert_eq!(answered.collect::<BTreeMap<_, _>>(), rows);
        let limited = profile.table_by(&Query { limit: Some(1), ..query.clone() }, table.keys.clone()).unwrap();
        prop_assert_eq!((limited.rows.first(), limited.rows.len() + limited.omitted), (table.rows.first(), table.rows.len()));

        let known = |name: &str| *FUNCTIONS.iter().find(|known| **known == name).unwrap();
        let (mut walked, mut streamed) = (BTreeMap::new(), BTreeMap::new());
        profile.walk_stacks(&query, &[Key::Function], |visit| {
            walked.insert(Vec::from_iter(visit.frames.iter().map(|stack| known(stack.place().function))), visit.values[0]);
            Ok::<_, Error>(())
        }).unwrap();
        profile.walk_samples(&query, &[Key::Function], |sample| {
            let mut frames = Vec::from_iter(sample.stack.outwards().map(|stack| known(stack.place().function)));
            frames.reverse();
            *streamed.entry(frames).or_default() += sample.values[0];
            Ok::<_, Error>(())
        }).unwrap();
        prop_assert_eq!(&walked, &stacks);
        prop_assert_eq!(&streamed, &stacks);

        for inverted in [false, true] {
            let tree = profile.tree(&query, &TreeOptions { inverted, ..TreeOptions::default() }).unwrap();
            for node in &tree.nodes {
                let ancestors = std::iter::successors(Some(node), |node| node.parent.map(|parent| &tree.nodes[parent]));
                let mut path = Vec::from_iter(ancestors.map(|node| known(&tree.label(node))));
                if !inverted {
                    path.reverse();
                }
                let holds = |frames: &[&str]| if inverted { frames.ends_with(&path) } else { frames.starts_with(&path) };
                prop_assert_eq!(node.row.weights[0].total, kept.iter().filter(|taken| holds(&taken.frames)).count() as u64);
            }
        }
        prop_assert_eq!(profile.timeline(&query, 7).unwrap().bins.iter().sum::<u64>(), kept.len() as u64);
        let summary = profile.summary(&query).unwrap();
        prop_assert_eq!(summary.hot_functions.iter().map(|hot| hot.own).sum::<u64>(), kept.len() as u64);
    }
}
