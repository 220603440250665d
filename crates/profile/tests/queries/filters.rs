//! Filters, time and mistakes in a query.

use farprof_profile::{Profile, Query};
use farprof_testkit::{Recording, Taken};
use farprof_wire::{Gauge, Metric, Record, Unit};

use crate::{assert_rows, open, query};

const SECOND: u64 = 1_000_000_000;

/// A second of `load`, then a second of `solve`, while another thread waits from 0.5 s to 1.5 s.
fn phases() -> Profile {
    let mut recording = Recording::on("h");
    recording.samples("main@1 load@5 libc.so!read", 1000).samples("main@2 solve@9", 1000);
    recording.add(&Taken {
        time: SECOND / 2,
        wait: Some(SECOND),
        thread: "io",
        task: Some("poll"),
        ..Taken::of("lock")
    });
    recording.record(Record::Mark { time: SECOND, name: "phase:2".into() });
    let metric = Metric::new("resident", Unit::Bytes);
    open(recording.record(Record::Gauge(Gauge { metric, pid: 100, time: SECOND, value: 7 })))
}

#[test]
fn each_filter_keeps_its_samples() {
    let profile = phases();
    for (text, samples) in [
        ("filter=function=load", 1000),
        ("filter=function=load filter=function=solve", 2000),
        ("filter=function=main filter=function!=load", 1000),
        ("filter=function!=absent", 2000),
        ("function=load filter=function=solve", 0),
        ("filter=module=libc*", 1000),
        ("filter=module!=/bin/libc.so", 1000),
        ("filter=source-file=solve.c", 1000),
        ("filter=source-line=solve.c:9", 1000),
        ("filter=source-line=solve.c:8", 0),
        ("filter=thread=100 filter=process=app filter=host=h filter=cpu=0", 2000),
        ("filter=thread=io", 0),
        ("filter=task=[none]", 2000),
        ("time-filter=0.25:0.5", 250),
        ("time-filter=phase:2:", 1000),
        ("time-filter=0.9:phase:2", 100),
        ("time-filter=2023-11-14T22:13:20.5Z:2023-11-14T23:13:21+01:00", 500),
    ] {
        assert_eq!(
            profile.table(&query(&format!("metric=samples {text}"))).unwrap().totals,
            [samples],
            "{text}"
        );
    }
}

#[test]
fn a_time_filter_clips_spans() {
    let table =
        phases().table(&query("metric=wait-time,wait-count group-by=task time-filter=1.25:")).unwrap();
    assert_rows(&table, &[("poll", SECOND / 4, SECOND / 4)]);
    assert_eq!(table.totals, [SECOND / 4, 1]);
}

#[test]
fn a_timeline_spreads_spans_over_bins() {
    let profile = phases();
    let waits = profile.timeline(&query("metric=wait-time"), 4).unwrap();
    assert_eq!(waits.lanes[0].bins, [0, SECOND / 2, SECOND / 2, 0]);
    assert_eq!(waits.gauges[0].bins, [None, None, Some(7), Some(7)]);
    let solving =
        profile.timeline(&query("metric=samples function=solve time-filter=0.5:1.5 limit=1"), 2).unwrap();
    assert_eq!((solving.bins, solving.marks.len()), (vec![0, 500], 1));
}

#[test]
fn a_mistyped_name_suggests_the_near_ones() {
    let profile = phases();
    for (text, suggestion) in [
        ("function=sovle", "`solve`"),
        ("filter=function=laod", "`load`"),
        ("metric=cpu_time", "`cpu-time`"),
        ("group-by=thraed", "`thread`"),
        ("filter=modul=app", "`module`"),
        ("sort=totl", "`total`"),
        ("time-filter=phase2:", "`phase:2`"),
        ("time-filter=2:1", "ends before it begins"),
        ("time-filter=5", "BEGIN:END"),
    ] {
        let error = profile.table(&query(text)).unwrap_err().to_string();
        assert!(error.contains(suggestion), "{text}: {error}");
    }
}

#[test]
fn a_query_survives_being_written_as_pairs() {
    let original = query(
        "metric=a,b group-by=thread,task filter=cpu!=1 time-filter=1: function=f limit=3 sort=total no-inline=",
    );
    let pairs = original.pairs();
    assert_eq!(Query::from_pairs(pairs.iter().map(|(option, value)| (*option, &**value))).unwrap(), original);
}
