//! Serial phases and imbalance.

use std::ops::Range;

use farprof_profile::{Concurrency, Imbalance};
use farprof_testkit::{Recording, Taken};

use crate::{open, query};

const MILLISECOND: u64 = 1_000_000;

/// Each job is a thread, its function and the milliseconds in which it would run alone. A `load`
/// makes each of those that many, with the rest spent waiting for a CPU.
fn concurrency(jobs: &[(&str, &str, Range<u64>)], load: u64) -> Concurrency {
    open(&mut record(jobs, load, u32::MAX)).concurrency(&query("")).unwrap()
}

fn record(jobs: &[(&str, &str, Range<u64>)], load: u64, cpus: u32) -> Recording {
    let mut recording = Recording::on("h");
    for (index, (thread, function, steps)) in (0..).zip(jobs) {
        for step in steps.clone() {
            let running =
                Taken { thread, cpu: index % cpus, time: step * load * MILLISECOND, ..Taken::of(function) };
            let (time, wait) = (running.time + MILLISECOND, Some((load - 1) * MILLISECOND));
            recording.add(&running).add(&Taken { time, wait, wait_kind: Some("cpu"), ..running });
        }
    }
    recording
}

#[test]
fn a_loaded_machine_hides_neither_a_serial_phase_nor_imbalance() {
    for load in [1, 10] {
        let jobs = [("a", "prepare", 0..300), ("b", "solve", 300..800), ("c", "solve", 300..400)];
        let found = concurrency(&jobs, load);
        let serial: Vec<_> = found.serial_phases.iter().map(|phase| &*phase.function).collect();
        assert_eq!(serial, ["solve", "prepare"]);
        let imbalance = found.imbalance.unwrap();
        assert_eq!((imbalance.slowest, imbalance.mean), (500 * MILLISECOND, 300 * MILLISECOND));
        assert!(imbalance.saving.abs_diff(200 * MILLISECOND) < 5 * MILLISECOND, "{imbalance:?}");
    }
}

#[test]
fn a_serial_phase_shows_beside_many_threads_that_each_do_little() {
    let names: Vec<_> = (0..16).map(|index| format!("worker {index}")).collect();
    let workers = names.iter().map(|name| (&**name, "solve", 1000..1030));
    let found = concurrency(&workers.chain([("a", "prepare", 0..1000)]).collect::<Vec<_>>(), 1);
    assert_eq!(found.serial_phases[0].function, "prepare");
}

#[test]
fn threads_that_take_turns_at_a_job_are_not_out_of_balance() {
    assert_eq!(concurrency(&[("a", "solve", 0..500), ("b", "solve", 500..600)], 1).imbalance, None);
}

#[test]
fn what_one_thread_did_before_the_others_began_is_no_imbalance() {
    assert_eq!(concurrency(&[("a", "solve", 0..1000), ("b", "solve", 500..1000)], 1).imbalance, None);
}

#[test]
fn what_one_thread_did_before_the_others_began_hides_no_imbalance() {
    let imbalance = concurrency(&[("a", "solve", 0..500), ("b", "solve", 400..1000)], 1).imbalance.unwrap();
    assert_eq!((imbalance.slowest, imbalance.mean), (600 * MILLISECOND, 350 * MILLISECOND));
}

#[test]
fn without_switch_records_the_histogram_keeps_the_mean() {
    let elapsed = concurrency(&[("a", "solve", 0..100)], 4).elapsed_by_busy_cpus;
    assert_eq!(elapsed, [300 * MILLISECOND, 100 * MILLISECOND]);
}

fn imbalance(recording: &mut Recording) -> Option<Imbalance> {
    open(recording).concurrency(&query("")).unwrap().imbalance
}

#[test]
fn threads_that_pass_one_lock_or_task_around_are_not_out_of_balance() {
    for function in ["solve", "solve._omp_fn.0"] {
        for turn in [1, 5, 50] {
            // One thread gets three turns of every five.
            let turns = (0..1000 / turn).map(|n| (["a", "b", "a", "c", "a"][n as usize % 5], n * turn));
            let jobs: Vec<_> = turns.map(|(thread, at)| (thread, function, at..at + turn)).collect();
            assert_eq!(imbalance(&mut record(&jobs, 1, 4)), None, "turns of {turn} ms");
        }
    }
}

#[test]
fn threads_that_share_only_their_entry_point_are_not_out_of_balance() {
    assert_eq!(concurrency(&[("a", "run parse", 0..1000), ("b", "run hash", 0..300)], 1).imbalance, None);
}

#[test]
fn a_thread_that_sleeps_in_its_job_cannot_take_on_more() {
    let mut recording = record(&[("a", "solve", 0..1000), ("b", "solve", 0..300)], 1, 2);
    let (time, wait) = (300 * MILLISECOND, Some(700 * MILLISECOND));
    recording.add(&Taken { thread: "b", time, wait, wait_kind: Some("sleep"), ..Taken::of("solve") });
    assert_eq!(imbalance(&mut recording), None);
}

#[test]
fn an_even_split_saves_only_what_idle_cpus_could_have_done() {
    let jobs =
        [("a", "solve", 0..400), ("b", "solve", 0..100), ("c", "solve", 0..100), ("d", "solve", 0..100)];
    let saving = |cpus| imbalance(&mut record(&jobs, 1, cpus)).map(|found| found.saving / MILLISECOND);
    assert_eq!([saving(1), saving(2), saving(4)], [None, Some(150), Some(225)]);

    let relay = [("b", "solve", 0..500), ("a", "solve", 0..1000), ("c", "solve", 500..1000)];
    assert_eq!(imbalance(&mut record(&relay, 1, 2)), None);
}
