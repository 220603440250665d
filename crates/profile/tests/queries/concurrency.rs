//! Serial phases and imbalance.

use std::ops::Range;

use farprof_profile::Concurrency;
use farprof_testkit::{Recording, Taken};

use crate::{open, query};

const MILLISECOND: u64 = 1_000_000;

/// Each job is a thread, its function and the milliseconds in which it would run alone. A `load`
/// makes each of those that many, with the rest spent waiting for a CPU.
fn concurrency(jobs: &[(&str, &str, Range<u64>)], load: u64) -> Concurrency {
    let mut recording = Recording::on("h");
    for (thread, function, steps) in jobs {
        for step in steps.clone() {
            let running = Taken { thread, time: step * load * MILLISECOND, ..Taken::of(function) };
            let (time, wait) = (running.time + MILLISECOND, Some((load - 1) * MILLISECOND));
            recording.add(&running).add(&Taken { time, wait, wait_kind: Some("cpu"), ..running });
        }
    }
    open(&mut recording).concurrency(&query("")).unwrap()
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
