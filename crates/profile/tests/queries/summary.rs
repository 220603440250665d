//! The summary's facts.

use farprof_testkit::{Recording, SAMPLE_NS, Taken};
use farprof_wire::{ProgramEnd, Record, StackEnd};

use crate::{open, open_bytes, query};

#[test]
fn it_counts_whole_cut_inferred_and_unsampled() {
    let mut recording = Recording::on("h");
    recording.samples("main f@7", 5).samples("main f@8", 3).unsampled(10 * SAMPLE_NS);
    recording.add(&Taken { inferred_frames: 1, ..Taken::of("main g") });
    recording.add(&Taken { end: StackEnd::NoUnwindInfo, ..Taken::of("g") });
    let profile = open(&mut recording);
    let summary = profile.summary(&query("")).unwrap();
    assert_eq!((&summary.totals[..], summary.unsampled), (&[20 * SAMPLE_NS, 10][..], 10 * SAMPLE_NS));
    assert_eq!((summary.stacks.whole, summary.stacks.inferred, summary.stacks.stated()), (9, 1, 10));
    assert_eq!(summary.stacks.cut[&StackEnd::NoUnwindInfo], 1);
    let hot = &summary.hot_functions[1];
    assert_eq!((hot.function, hot.own, hot.hottest_line), ("f", 8 * SAMPLE_NS, Some(("/src/f.c", 7))));
}

#[test]
fn missing_symbols_are_named_only_where_they_matter() {
    let profile =
        open(Recording::on("h").samples("main", 980).samples("big.so!?", 15).samples("small.so!?", 5));
    let summary = profile.summary(&query("")).unwrap();
    assert_eq!(Vec::from_iter(summary.missing_symbols.iter().map(|missing| missing.module)), ["big.so"]);
}

#[test]
fn hosts_are_aligned_and_the_odd_one_is_named() {
    let fleet = |spin_on_c| {
        let recordings = [("a", 0), ("b", 1), ("c", spin_on_c), ("d", 2)].map(|(host, spin)| {
            let mut recording = Recording::on(host);
            let late = if host == "d" { 5_000_000_000 } else { 0 };
            recording.record(Record::Started { unix_ns: Recording::STARTED_UNIX_NS + late });
            recording.samples("serve", 100 - spin).samples("spin", spin).end(ProgramEnd::Stopped);
            recording
        });
        open_bytes(&Recording::result_of(&recordings)).unwrap()
    };
    let profile = fleet(40);
    let odd = profile.summary(&query("")).unwrap().hosts.remove(0);
    assert_eq!((odd.host, odd.is_outlier, odd.differs_in.unwrap().0), ("c", true, "spin"));
    assert!(!fleet(3).summary(&query("")).unwrap().hosts[0].is_outlier);
    crate::assert_rows(
        &profile.table(&query("metric=samples group-by=host time-filter=5:")).unwrap(),
        &[("d", 100, 100)],
    );
}

#[test]
fn a_lost_host_is_a_warning_and_no_outlier() {
    let mut recordings = ["a", "b", "c", "lost"].map(Recording::on);
    for recording in &mut recordings[..3] {
        recording.samples("serve", 100).end(ProgramEnd::Stopped);
    }
    recordings[3].samples("serve", 1).flush(false);
    let profile = open_bytes(&Recording::result_of(&recordings)).unwrap();
    let summary = profile.summary(&query("")).unwrap();
    assert!(summary.hosts.len() == 3 && !summary.hosts[0].is_outlier);
    assert!(summary.warnings[0].contains("did not finish on lost"));
}
