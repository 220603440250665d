//! Weighs one event's samples, and keeps their sum in step with the kernel's count.

use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent};
use farprof_sys::perf::Counts;

use farprof_wire::metrics::SAMPLES;
use farprof_wire::{LabelsId, Metric, Series, SeriesId, ThreadId, Unit};
use rustc_hash::FxHashMap;

use super::choice::{Planned, Weighing};
use crate::MILLISECOND;
use crate::perf::{EventId, WHOLE_SHARE, scale_of};
use crate::sink::{Row, Sink};
use crate::unsampled::Unsampled;

/// An event on one kind of core.
pub struct Part {
    pub event: EventId,
    /// A clock on the same cores, for a hardware event, which may have to share its counter.
    pub clock: Option<EventId>,
    /// How many events each counted one stands for, lately.
    scale: f64,
    /// How long it, and its clock, had run when `scale` was taken.
    ran: (u64, u64),
}

impl Part {
    pub fn new(event: EventId, clock: Option<EventId>) -> Self {
        Self { event, clock, scale: 1.0, ran: (0, 0) }
    }

    fn rescale(&mut self, running_ns: u64, clock_ns: u64) {
        let (ran, passed) = (running_ns.saturating_sub(self.ran.0), clock_ns.saturating_sub(self.ran.1));
        if ran > 0 && passed >= 10 * MILLISECOND {
            (self.scale, self.ran) = (scale_of(ran, passed), (running_ns, clock_ns));
        }
    }
}

/// The events that a sample stands for, given the periods that it and the sample before it state.
fn period_ended(weighing: Weighing, previous: Option<u64>, stated: u64) -> u64 {
    match (weighing, previous) {
        (Weighing::Announced, Some(previous)) => previous,
        // One of the two is the true period, so the lesser never overcounts. The rest is `[unsampled]`.
        (Weighing::Either, Some(previous)) => previous.min(stated),
        _ => stated,
    }
}

#[derive(Default)]
struct Thread {
    /// The last period that a sample stated, by CPU. Up to that many events have no sample yet.
    periods: FxHashMap<u32, u64>,
    last_cpu: Option<u32>,
}

pub struct Tally {
    pub name: String,
    pub parts: Vec<Part>,
    pub weighing: Weighing,
    sampled: SeriesId,
    unsampled: Unsampled,
    is_hardware: bool,
    is_clock: bool,
    written: u64,
    threads: FxHashMap<u32, Thread>,
    /// Events known from switch records, since the last flush.
    switches: FxHashMap<ThreadId, u64>,
    /// When those, and the kernel's count, were last written.
    switches_since: u64,
    counted_since: u64,
}

impl Tally {
    pub fn new(planned: &Planned, parts: Vec<Part>, sink: &mut Sink) -> Self {
        let metric =
            Metric::new(&planned.name, if planned.is_clock() { Unit::Nanoseconds } else { Unit::Count });
        let mut metrics = vec![metric.clone(), Metric::new(SAMPLES, Unit::Count)];
        metrics.extend(planned.is_hardware().then(|| metric.variance()));
        let series = Series { name: planned.name.clone(), metrics, spans: false };
        Self {
            name: planned.name.clone(),
            parts,
            weighing: planned.weighing,
            sampled: sink.add_series(series),
            unsampled: Unsampled::of(metric, sink),
            is_hardware: planned.is_hardware(),
            is_clock: planned.is_clock(),
            written: 0,
            threads: FxHashMap::default(),
            switches: FxHashMap::default(),
            switches_since: 0,
            counted_since: 0,
        }
    }

    pub fn take(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        if let Body::Task(TaskEvent::Exit { tid, .. }) = record.body {
            self.threads.remove(&tid);
        }
        let Some(part) = self.parts.iter().find(|part| Some(part.event) == event) else { return };
        let Moment { pid, tid, cpu, .. } = record.at;
        let thread = self.threads.entry(tid).or_default();
        let happened = match (&record.body, self.weighing) {
            (Body::Sample(sample), weighing) => {
                let stated = if let Weighing::Fixed(period) = weighing { period } else { sample.period };
                let counted = period_ended(weighing, thread.periods.insert(cpu, stated), stated) as f64;
                let (own, width) = ([(counted * part.scale) as u64, 0, 0], 2 + usize::from(self.is_hardware));
                let labels = sink.labels_at(record.at, None);
                self.written += own[0];
                // Each sample was taken with a chance of `counted` in `weight`.
                let values = |weight| [weight, 1, (weight as f64 * (weight as f64 - counted)) as u64];
                sink.write_periodic(Row::new(self.sampled, record.at, labels, &own[..width]), sample, values);
                false
            }
            (Body::SwitchOut { .. }, Weighing::Switches) => true,
            (Body::SwitchIn | Body::SwitchOut { .. }, Weighing::Migrations) => {
                thread.last_cpu.replace(cpu).is_some_and(|last| last != cpu)
            }
            _ => false,
        };
        if happened {
            *self.switches.entry(sink.thread(pid, tid)).or_default() += 1;
        }
    }

    pub fn rescale(&mut self, counts: impl Fn(EventId) -> Counts) {
        for part in &mut self.parts {
            if let Some(clock) = part.clock {
                part.rescale(counts(part.event).running_ns, counts(clock).running_ns);
            }
        }
    }

    /// The share of the time for which it had a counter, if it had to share one.
    pub fn share(&self, counts: impl Fn(EventId) -> Counts) -> Option<f64> {
        let times = self.parts.iter().filter_map(|part| Some((counts(part.event), counts(part.clock?))));
        let (ran, passed) =
            times.fold((0, 0), |sum, (own, clock)| (sum.0 + own.running_ns, sum.1 + clock.running_ns));
        Some(ran as f64 / passed as f64).filter(|share| *share < WHOLE_SHARE)
    }

    /// What the kernel has counted. `None` where switch records stand in for it.
    pub fn counted(&self, counts: impl Fn(EventId) -> Option<Counts>) -> Option<u64> {
        let scaled = |part: &Part| {
            let own = counts(part.event)?;
            let clock = part.clock.map_or(Some(own), &counts)?;
            // task-clock counts some time twice each time that the kernel throttles it.
            let count = if self.is_clock { own.running_ns } else { own.value };
            Some((count as f64 * scale_of(own.running_ns, clock.running_ns)) as u64)
        };
        let has_counter = !matches!(self.weighing, Weighing::Switches | Weighing::Migrations);
        self.parts.iter().map(scaled).sum::<Option<u64>>().filter(|_| has_counter)
    }

    /// Writes as `[unsampled]` what no sample stands for, charging it to `pid`. Unless this is
    /// the end, it leaves room for the samples that are still to come.
    pub fn settle(&mut self, counted: Option<(u64, u32)>, is_end: bool, sink: &mut Sink) {
        let (now, labels) = (sink.now(), LabelsId::default());
        let since = std::mem::replace(&mut self.switches_since, now);
        for (thread, count) in self.switches.drain() {
            self.unsampled.write(since..now, thread, labels, count, sink);
        }
        let Some((counted, pid)) = counted else { return };
        let coming = self.threads.values().flat_map(|thread| thread.periods.values()).filter(|_| !is_end);
        let missing =
            coming.fold(counted.saturating_sub(self.written), |rest, period| rest.saturating_sub(*period));
        // Scaled counts stray both ways, and what is written cannot be taken back.
        let is_certain = is_end || self.written > 0 && self.parts.iter().all(|part| part.scale == 1.0);
        if !is_certain {
            return;
        }
        let since = std::mem::replace(&mut self.counted_since, now);
        if missing > 0 {
            let thread = sink.any_thread(pid);
            self.unsampled.write(since..now, thread, labels, missing, sink);
            self.written += missing;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The weight of samples that state these periods.
    fn weight(stated: &[u64]) -> u64 {
        let previous = [None].into_iter().chain(stated.iter().copied().map(Some));
        previous.zip(stated).map(|(previous, stated)| period_ended(Weighing::Either, previous, *stated)).sum()
    }

    #[test]
    fn samples_never_outweigh_the_count_whichever_period_they_state() {
        let config =
            ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() };
        proptest!(config, |(mut periods in prop::collection::vec(1..5_000_000u64, 2..20))| {
            // The kernel changes the period only once the first sample has been taken.
            periods.insert(0, periods[0]);
            let (ended, begun) = (&periods[..periods.len() - 1], &periods[1..]);
            let counted: u64 = ended.iter().sum();
            prop_assert!(weight(ended) <= counted && weight(begun) <= counted);
        });
        // A short task on x86: its periods were 1, 1, 900 and 40,000.
        assert_eq!(weight(&[1, 900, 40_000, 2_000_000]), 40_902);
    }

    #[test]
    fn the_scale_follows_the_latest_share_of_a_counter() {
        let mut part = Part::new(EventId(0), Some(EventId(1)));
        let mut scale_after = |ran: u64, passed: u64| {
            part.rescale(ran * MILLISECOND, passed * MILLISECOND);
            part.scale
        };
        assert_eq!(scale_after(1, 4), 1.0, "too little time has passed to tell");
        assert_eq!(scale_after(25, 100), 4.0);
        assert_eq!(scale_after(25, 120), 4.0, "it had no turn, and so no samples to scale");
        assert_eq!(scale_after(75, 200), 2.0);
        assert_eq!(scale_after(1074, 1200), 1.0);
    }
}
