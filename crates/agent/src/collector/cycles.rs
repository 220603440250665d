//! Tries the cycles counter, and turns its samples into CPU time.

use std::hint::black_box;

use farprof_sys::clock;
use farprof_sys::perf::{Attr, Counts, Event, Watch, abi};
use farprof_sys::ring::Ring;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::MILLISECOND;
use super::events::pmu::Pmus;
use super::feed::{Abilities, FeedEvent};

const TRIAL_NS: u64 = 2 * MILLISECOND;
const TRIAL_PERIOD: u64 = 30_000;
/// Sixteen samples, which have only their headers.
const TRIAL_BYTES: u64 = 16 * 8;
/// Real counters take a tenth of this for those samples, and virtual ones half.
const SLOW_TRIAL_NS: u64 = 1600 * 1000;
const FIRST_SAMPLE_NS: u64 = 30 * MILLISECOND;
/// How much slower than in the trial a core is believed to run, where only user mode is counted.
const MAX_SLOWDOWN: f64 = 1.25;

/// The counter of each kind of core, with the length of its cycle. `None` unless all of them work.
pub fn counters(abilities: &Abilities) -> Option<Vec<(FeedEvent, CycleTime)>> {
    let kinds = Pmus::of_this_machine()
        .on_each_kind_of_core(abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_CPU_CYCLES.into());
    let allowed = sched_getaffinity(None).ok()?;
    let measure = |event: FeedEvent| {
        if let Some(cpus) = &event.cpus {
            let mut among = CpuSet::new();
            let cpus = cpus.iter().map(|cpu| *cpu as usize);
            cpus.filter(|cpu| *cpu < CpuSet::MAX_CPU && allowed.is_set(*cpu)).for_each(|cpu| among.set(cpu));
            sched_setaffinity(None, &among).ok()?;
        }
        CycleTime::measure(event.attr, abilities).map(|cycle_time| (event, cycle_time))
    };
    let counters = kinds.into_iter().map(measure).collect();
    sched_setaffinity(None, &allowed).ok().and(counters)
}

/// The length of a cycle, which changes with the cores' speed.
pub struct CycleTime {
    nanoseconds: f64,
    ceiling: f64,
    last: Counts,
    /// Its interrupts are costly or late, as an emulator's are. At the usual rate the kernel would
    /// throttle it, and lower the whole machine's limit.
    pub is_slow: bool,
}

impl CycleTime {
    /// `None` unless the counter counts, and interrupts: some hypervisors offer one that does not.
    fn measure(mut trial: Attr, abilities: &Abilities) -> Option<Self> {
        trial.sample_period = TRIAL_PERIOD;
        abilities.limit(&mut trial);
        let ring =
            Ring::map(Event::open(&trial, Watch::ThisThread, None).ok()?, rustix::param::page_size()).ok()?;
        let counter =
            Event::open(&Attr { __bindgen_anon_1: Default::default(), ..trial }, Watch::ThisThread, None)
                .ok()?;
        spin(FIRST_SAMPLE_NS, || ring.head() > 0);
        let enough = ring.head() + TRIAL_BYTES;
        spin(SLOW_TRIAL_NS, || ring.head() >= enough);
        let is_slow = ring.head() < enough;
        ring.owner().set_enabled(false).ok()?;
        let before = counter.counts().ok()?;
        spin(TRIAL_NS, || false);
        let nanoseconds = ratio(before, counter.counts().ok()?).filter(|_| ring.head() > 0)?;
        // Without kernel mode the count stops while the time runs on, so their ratio says too much.
        let ceiling = if abilities.kernel { f64::MAX } else { nanoseconds * MAX_SLOWDOWN };
        Some(Self { nanoseconds, ceiling, last: Counts::default(), is_slow })
    }

    pub fn cycles_in(&self, nanoseconds: u64) -> u64 {
        ((nanoseconds as f64 / self.nanoseconds) as u64).max(1)
    }

    pub fn time_of(&self, cycles: u64) -> u64 {
        (cycles as f64 * self.nanoseconds) as u64
    }

    /// Takes the speed since the last call from the sampling events' own totals.
    pub fn update(&mut self, total: Counts) {
        if total.running_ns.abs_diff(self.last.running_ns) >= 10 * MILLISECOND {
            self.nanoseconds =
                ratio(self.last, total).map_or(self.nanoseconds, |ratio| ratio.min(self.ceiling));
            self.last = total;
        }
    }
}

fn spin(limit_ns: u64, done: impl Fn() -> bool) {
    let end = clock::own_thread_cpu() + limit_ns;
    while clock::own_thread_cpu() < end && !done() {
        (0..20_000u32).for_each(|step| _ = black_box(step));
    }
}

fn ratio(before: Counts, after: Counts) -> Option<f64> {
    let (cycles, time) =
        (after.value.checked_sub(before.value)?, after.running_ns.checked_sub(before.running_ns)?);
    (cycles > 0 && time > 0).then(|| time as f64 / cycles as f64)
}
