//! Levels and peaks over windows, the results of a rotation, and ranks.

use farprof_profile::{Profile, Query, Trust};
use farprof_testkit::Recording;
use farprof_wire::memory::{self, HEAP_BYTES, LEAKED_BYTES, MMAP_BYTES, PEAK_BYTES, RESIDENT_BYTES};
use farprof_wire::*;
use proptest::prelude::*;

use crate::{open, query};

const SECOND: u64 = 1_000_000_000;

fn gauge(name: &str, pid: u32, time: u64, value: u64) -> Record {
    Record::Gauge(Gauge { metric: memory::metric(name, Unit::Bytes), pid, time, value })
}

/// A rotation of one result a second. Each process has its heap's size in each second that it lives.
fn rotate(host: &str, heaps: &[Vec<u64>]) -> Vec<Vec<u8>> {
    let mut writer = ResultWriter::default();
    let [peak, leaked, peak_so_far, leaked_so_far] =
        [("", PEAK_BYTES), ("", LEAKED_BYTES), (" so far", PEAK_BYTES), (" so far", LEAKED_BYTES)].map(
            |(suffix, name)| {
                let metrics = vec![memory::metric(name, Unit::Bytes)];
                writer.add_series(Series { name: format!("{name}{suffix}"), metrics, spans: false })
            },
        );
    let add_thread = |pid| {
        let process = writer.add_process(Process { pid, name: format!("app{pid}") });
        writer.add_thread(Thread { process, tid: pid, name: "main".into() })
    };
    let threads: Vec<_> = (1..=heaps.len() as u32).map(add_thread).collect();
    let mut files = Vec::new();
    for second in 0..heaps.iter().map(Vec::len).max().unwrap() {
        let time = second as u64 * SECOND;
        writer.run_record(Record::Run(Run { host: host.into(), ..Run::default() }));
        writer.run_record(Record::Started { unix_ns: Recording::STARTED_UNIX_NS });
        writer.run_record(Record::End { time: time + SECOND });
        writer.record(Record::SegmentStart { time });
        for ((pid, heap), &thread) in (1..).zip(heaps).zip(&threads) {
            writer.record(gauge(HEAP_BYTES, pid, time, heap.get(second).copied().unwrap_or(0)));
            let Some(&live) = heap.get(second) else { continue };
            let series = if second + 1 == heap.len() { [peak, leaked] } else { [peak_so_far, leaked_so_far] };
            let sample = Sample { time, thread, ..Sample::default() };
            writer.sample(series[0], sample, &[*heap[..=second].iter().max().unwrap()]);
            writer.sample(series[1], sample, &[live]);
        }
        writer.end_level_snapshot(&[peak_so_far, leaked_so_far]);
        let chunks = writer.finish_segment().chunks.into_iter().flat_map(|chunk| chunk.0);
        files.push(file_header().into_iter().chain(chunks).collect());
    }
    files
}

fn open_all(files: &[Vec<u8>]) -> Profile {
    let directory = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..files.len()).map(|index| directory.path().join(index.to_string())).collect();
    for (path, bytes) in paths.iter().zip(files) {
        std::fs::write(path, bytes).unwrap();
    }
    Profile::open(&paths).unwrap()
}

fn excerpt(profile: &Profile, query: &Query) -> Vec<u8> {
    let mut bytes = Vec::new();
    profile.write_excerpt::<Box<dyn std::error::Error>>(query, &mut bytes).unwrap();
    bytes
}

fn peak_and_leak(profile: &Profile, options: &str) -> Vec<u64> {
    profile.table(&query(&format!("metric=peak-bytes,leaked-bytes {options}"))).unwrap().totals
}

fn heap(profile: &Profile, options: &str, bins: usize) -> Vec<u64> {
    let levels = profile.total_levels(&query(options), bins).unwrap();
    levels.into_iter().find(|level| level.0.name == HEAP_BYTES).map_or(Vec::new(), |level| level.1)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default()
    })]
    #[test]
    fn a_series_has_each_processs_peak_and_last_level_once(
        heaps in prop::collection::vec(prop::collection::vec(1..1000u64, 1..6), 1..4),
        kept in 1..6usize,
    ) {
        let mut files = rotate("h", &heaps);
        files.truncate(kept);
        let seen = || heaps.iter().map(|heap| &heap[..heap.len().min(kept)]);
        let expected = [
            seen().map(|heap| heap.iter().max().unwrap()).sum::<u64>(),
            seen().map(|heap| heap.last().unwrap()).sum(),
        ];
        let levels: Vec<u64> =
            (0..files.len()).map(|second| heaps.iter().filter_map(|heap| heap.get(second)).sum()).collect();

        let whole = Query::default();
        let copies: Vec<_> = files.chunks(1).map(|file| excerpt(&open_all(file), &whole)).collect();
        let copy = vec![excerpt(&open_all(&files), &whole)];
        let backwards = files.iter().rev().cloned().collect();
        for files in [files, backwards, copies, copy] {
            let profile = open_all(&files);
            prop_assert_eq!(peak_and_leak(&profile, ""), expected);
            prop_assert_eq!(&heap(&profile, "", levels.len()), &levels);
            for (pid, heap) in (1..).zip(seen()) {
                prop_assert_eq!(peak_and_leak(&profile, &format!("filter=pid={pid}"))[1], *heap.last().unwrap());
            }
            let summary = profile.summary(&whole).unwrap();
            prop_assert_eq!((summary.sources.len(), summary.processes), (1, heaps.len() as u64));
            prop_assert!(summary.warnings.is_empty() && summary.sources[0].notes.is_empty());
        }
    }
}

#[test]
fn ranks_add_up_and_a_filter_picks_their_levels() {
    let profile =
        open_all(&[rotate("rank0", &[vec![5, 9, 2]]), rotate("rank1", &[vec![30, 10, 20]])].concat());
    assert_eq!((peak_and_leak(&profile, ""), heap(&profile, "", 3)), (vec![39, 22], vec![35, 19, 22]));
    assert_eq!(heap(&profile, "filter=host=rank0", 3), [5, 9, 2]);
    assert_eq!(heap(&profile, "filter=process!=app1", 3), [0_u64; 0]);
}

#[test]
fn a_peak_is_in_every_window_in_which_its_process_holds_it() {
    let profile = open_all(&rotate("h", &[vec![5, 900, 900, 2]]));
    for (window, peak) in [("0:0.9", 0), ("0.5:1.5", 900), ("2.2:2.4", 900), ("3.1:", 0)] {
        let options = format!("time-filter={window}");
        assert_eq!(peak_and_leak(&profile, &options)[0], peak, "{window}");
        let trust = profile.summary(&query(&options)).unwrap().total_weights[0].trust;
        assert_eq!(trust == Trust::Uncounted, peak == 0);
        let copy = open_all(&[excerpt(&profile, &query(&options))]);
        assert_eq!(heap(&copy, "", 1), heap(&profile, &options, 1));
        assert!(peak == 0 || copy.table(&query("metric=peak-bytes")).unwrap().totals == [peak]);
    }
}

#[test]
fn a_gap_in_a_series_is_named_and_has_no_level() {
    let mut files = rotate("h", &[vec![5, 6, 7]]);
    files.remove(1);
    let profile = open_all(&files);
    assert_eq!((peak_and_leak(&profile, ""), heap(&profile, "", 3)), (vec![7, 7], vec![5, 0, 7]));
    assert!(profile.sources[0].notes[0].text.contains("from 1.000 s to 2.000 s"));
}

#[test]
fn two_copies_of_the_same_time_are_pointed_out() {
    let files = rotate("h", &[vec![5]]);
    assert!(open_all(&[files.clone(), files].concat()).warnings()[0].contains("counts twice"));
}

/// A recording of four seconds with these records.
fn with_records(records: impl IntoIterator<Item = Record>) -> Profile {
    let mut recording = Recording::on("h");
    for record in records {
        recording.record(record);
    }
    open(recording.samples("main", 4000))
}

#[test]
fn a_level_holds_into_a_window_and_to_its_end() {
    let profile = with_records([gauge(HEAP_BYTES, 1, SECOND, 70), gauge(HEAP_BYTES, 1, 3 * SECOND, 20)]);
    let lane = |window: &str| {
        let mut gauges = profile.timeline(&query(&format!("time-filter={window}")), 2).unwrap().gauges;
        gauges.pop().map(|lane| lane.bins)
    };
    assert_eq!(lane("1.5:2.5"), Some(vec![Some(70), Some(70)]));
    assert_eq!(lane("2.8:3.8"), Some(vec![Some(70), Some(20)]));
    assert_eq!(lane("0:2"), Some(vec![None, Some(70)]));
    assert_eq!(lane("0:1"), None);
}

#[test]
fn a_heap_holds_until_its_process_ends_and_not_only_until_its_last_call() {
    let readings = [(HEAP_BYTES, 0, 70), (RESIDENT_BYTES, 0, 99), (RESIDENT_BYTES, 3, 0), (HEAP_BYTES, 0, 0)];
    let profile = with_records(readings.map(|(name, second, value)| gauge(name, 1, second * SECOND, value)));
    assert_eq!(heap(&profile, "", 4), [70, 70, 70, 0]);
}

#[test]
fn closing_a_program_late_does_not_end_the_level_of_the_one_that_it_became() {
    let readings = [
        (HEAP_BYTES, 0, 70),
        (RESIDENT_BYTES, 2, 99),
        (HEAP_BYTES, 1, 5),
        (HEAP_BYTES, 1, 0),
        (HEAP_BYTES, 3, 0),
    ];
    let profile = with_records(readings.map(|(name, second, value)| gauge(name, 1, second * SECOND, value)));
    assert_eq!(heap(&profile, "", 4), [70, 70, 70, 0]);
}

#[test]
fn a_copy_has_the_same_levels() {
    let readings = [(HEAP_BYTES, 0, 70), (MMAP_BYTES, 0, 9), (MMAP_BYTES, 1, 0), (HEAP_BYTES, 3, 5)];
    let profile = with_records(readings.map(|(name, second, value)| gauge(name, 1, second * SECOND, value)));
    for query in [query(""), query("time-filter=0.5:3.5"), query("filter=pid=1")] {
        let copy = open_all(&[excerpt(&profile, &query)]);
        assert_eq!(copy.total_levels(&query, 12).unwrap(), profile.total_levels(&query, 12).unwrap());
    }
}

#[test]
fn processes_that_follow_one_another_do_not_add_up() {
    let lives = (0..4).map(|pid| (pid, u64::from(pid) * SECOND));
    let readings = lives
        .flat_map(|(pid, time)| [gauge(HEAP_BYTES, pid, time, 10), gauge(HEAP_BYTES, pid, time + SECOND, 0)]);
    assert_eq!(heap(&with_records(readings), "", 1), [10]);
}

#[test]
fn paused_time_is_that_within_the_window() {
    let profile = with_records(
        [(1, true), (3, false)].map(|(second, paused)| Record::Paused { time: second * SECOND, paused }),
    );
    let paused = |options| profile.summary(&query(options)).unwrap().paused;
    assert_eq!(
        [paused(""), paused("time-filter=2.5:"), paused("time-filter=:1")],
        [2 * SECOND, SECOND / 2, 0]
    );
}
