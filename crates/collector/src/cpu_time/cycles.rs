//! The `sampling=cycles` knob: the cycles counter says where the time goes, and a timer how much.
//!
//! A cycle has no fixed length. Cores change speed, and without rights the count stops in the kernel
//! while the time runs on. So the kernel's CPU clock ticks beside the counter, in the same modes and
//! with no stacks, and each thread's samples are weighed so that they add up to its ticks.

use std::hint::black_box;

use anyhow::{Context, Result, anyhow, ensure};
use farprof_sys::clock;
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::ring::Ring;
use rustc_hash::FxHashMap;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::MILLISECOND;
use crate::perf::catalog::Catalog;
use crate::perf::{PerfCapabilities, PerfEvent};

const TRIAL_NS: u64 = 2 * MILLISECOND;
const TRIAL_PERIOD: u64 = 30_000;
/// The size of sixteen samples in the trial of the counter, each of which is only a header.
const TRIAL_BYTES: u64 = 16 * 8;
/// The trial's samples take half of this time on a 1 GHz core. If they take longer than all of it, the
/// counter is emulated.
const SLOW_TRIAL_NS: u64 = MILLISECOND;
const FIRST_SAMPLE_NS: u64 = 30 * MILLISECOND;

/// A sample makes up this fraction of what its thread's samples are behind the ticks, or ahead.
const CATCH_UP: i64 = 4;
/// The usual weight moves this fraction of the way to each new one. With `CATCH_UP`, that follows a
/// change of speed within about 30 samples, and does not overshoot.
const SMOOTHING: i64 = 16;
const MAX_THREADS: usize = 1 << 16;

pub struct Counter {
    /// One for each kind of core.
    pub parts: Vec<PerfEvent>,
    /// The length of a cycle in the trial. It sets the rate of samples, and not their weight.
    pub cycle_ns: f64,
    /// Its interrupts are costly or late, as an emulator's are. At the usual rate the kernel would
    /// throttle it, and lower the whole machine's limit.
    pub is_slow: bool,
}

impl Counter {
    /// Fails unless the counter counts, and interrupts: some hypervisors offer one that does not.
    pub fn try_out(capabilities: &PerfCapabilities) -> Result<Self> {
        let catalog = Catalog::of_this_machine(*capabilities);
        let mut parts = catalog.choose("cycles")?.parts;
        for part in &mut parts {
            part.attr.sample_period = TRIAL_PERIOD;
            catalog.fit(part).map_err(|error| anyhow!(catalog.cause(&error)))?;
        }

        // Each kind of core has its own event, so the trial must stay on one.
        let (allowed, cpu, mut only) = (sched_getaffinity(None)?, sched_getcpu() as u32, CpuSet::new());
        let part = parts.iter().find(|part| part.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)));
        let mut attr = part.context("some of the target's cores have no counters")?.attr;
        capabilities.limit(&mut attr);
        only.set(cpu as usize);
        sched_setaffinity(None, &only)?;
        let measured = measure(attr, cpu);
        sched_setaffinity(None, &allowed)?;
        let (cycle_ns, is_slow) = measured?;
        Ok(Self { parts, cycle_ns, is_slow })
    }
}

/// The length of a cycle, and whether the interrupts are slow.
fn measure(trial: Attr, cpu: u32) -> Result<(f64, bool)> {
    let open = |attr| Event::open(&attr, Watch::ThisThread, Some(cpu));
    let ring = Ring::map(open(trial)?, rustix::param::page_size())?;
    spin(FIRST_SAMPLE_NS, || ring.head() > 0);
    ensure!(ring.head() > 0, "the target's counter does not interrupt");
    let enough = ring.head() + TRIAL_BYTES;
    spin(SLOW_TRIAL_NS, || ring.head() >= enough);
    let is_slow = ring.head() < enough;
    drop(ring);

    let counter = open(Attr { sample_period: 0, ..trial })?;
    spin(TRIAL_NS, || false);
    let counts = counter.counts()?;
    ensure!(counts.value > 0 && counts.running_ns > 0, "the target's counter does not count");
    Ok((counts.running_ns as f64 / counts.value as f64, is_slow))
}

fn spin(limit_ns: u64, done: impl Fn() -> bool) {
    let end = clock::own_thread_cpu() + limit_ns;
    while clock::own_thread_cpu() < end && !done() {
        for step in 0..20_000u32 {
            let _ = black_box(step);
        }
    }
}

/// The CPU time that each sample of the counter stands for.
pub struct Weights {
    tick_ns: i64,
    /// Of the thread that was sampled last. A new thread starts from it.
    latest_usual: i64,
    threads: FxHashMap<u32, Balance>,
}

struct Balance {
    /// The thread's ticks, less the weights of its samples.
    owed: i64,
    usual: i64,
}

impl Weights {
    pub fn new(tick_ns: u64) -> Self {
        Self { tick_ns: tick_ns as i64, latest_usual: tick_ns as i64, threads: FxHashMap::default() }
    }

    fn balance(&mut self, tid: u32) -> &mut Balance {
        if self.threads.len() > MAX_THREADS {
            self.threads.clear();
        }
        self.threads.entry(tid).or_insert(Balance { owed: 0, usual: self.latest_usual })
    }

    pub fn tick(&mut self, tid: u32) {
        self.balance(tid).owed += self.tick_ns;
    }

    pub fn sample(&mut self, tid: u32) -> u64 {
        let balance = self.balance(tid);
        let weight = (balance.usual + (balance.owed - balance.usual) / CATCH_UP).max(1);
        balance.usual += (weight - balance.usual) / SMOOTHING;
        balance.owed -= weight;
        self.latest_usual = balance.usual;
        weight as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds that each phase is given. A phase has its length in microseconds, and the
    /// microseconds between its samples.
    fn weigh(phases: &[(u64, u64)]) -> Vec<u64> {
        let (mut weights, mut now) = (Weights::new(MILLISECOND), 0);
        let weigh_phase = |&(length, interval): &(u64, u64)| {
            let mut sum = 0;
            for elapsed in 1..=length {
                now += 1;
                if now % 1000 == 0 {
                    weights.tick(1);
                }
                if elapsed % interval == 0 {
                    sum += weights.sample(1);
                }
            }
            sum / MILLISECOND
        };
        phases.iter().map(weigh_phase).collect()
    }

    #[test]
    fn weights_follow_the_clock_whatever_the_speed_of_the_core() {
        // The trial saw 1.2 GHz, and the program runs at 3.6, then at 1.2, then at 0.6.
        let phases = weigh(&[(100_000, 333), (200_000, 1000), (300_000, 2000), (100_000, 333)]);
        for (found, truth) in phases.iter().zip([100, 200, 300, 100]) {
            assert!(found.abs_diff(truth) <= 2, "{phases:?}");
        }
    }

    #[test]
    fn a_stretch_with_interrupts_off_keeps_its_samples() {
        let mut weights = Weights::new(MILLISECOND);
        weights.tick(1);
        assert_eq!(weights.sample(1), MILLISECOND);
        assert!(weights.sample(1) >= MILLISECOND * 3 / 4, "its tick is only late");
    }
}
