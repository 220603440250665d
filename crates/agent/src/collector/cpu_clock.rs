//! Samples of CPU time: from the cycles counter where it works, and otherwise from cpu-clock.

use anyhow::Result;
use farprof_capture::Moment;
use farprof_capture::perf::{PerfSample, SampleScratch};
use farprof_sys::perf::abi;
use farprof_unwind::Arch;
use farprof_wire::collector::Plan;
use farprof_wire::{LabelsId, Method, Metric, Series, SeriesId, Unit};

use super::SECOND;
use super::cycles::{self, CycleTime};
use super::feed::{Abilities, Feed, FeedEvent, checked_frequency, counting_attr};
use super::recording::{Recording, Row};

/// Off the round number, so that sampling does not keep step with a program's own timers.
const DEFAULT_FREQUENCY: u32 = 999;
const SLOW_FREQUENCY: u32 = 199;
/// The share of unsampled time from which the summary explains it.
const NOTABLE_UNSAMPLED: f64 = 0.1;

pub struct CpuClock {
    pub frequency: u32,
    sees_kernel: bool,
    series: SeriesId,
    /// One for each kind of core, or the one timer. They end the feed's plan, from `first_event` on.
    sources: Vec<Source>,
    first_event: usize,
    scratch: SampleScratch,
}

struct Source {
    /// Its period is in cycles if there is a `cycle_time`, and otherwise in nanoseconds.
    event: FeedEvent,
    cycle_time: Option<CycleTime>,
}

/// What became of a sample.
pub struct Weighed {
    /// Its own CPU time, which is in the result whether it was kept or shed.
    pub cpu_ns: u64,
    /// If it was kept, the weight of its stack.
    pub kept: Option<u64>,
}

/// Each sample's values are its CPU time, and one.
pub fn cpu_series(recording: &mut Recording) -> SeriesId {
    let metrics = vec![Metric::new("cpu-time", Unit::Nanoseconds), Metric::new("samples", Unit::Count)];
    recording.capture.writer.add_series(Series { name: "cpu".to_owned(), metrics, spans: false })
}

impl CpuClock {
    /// Adds its own to the `events` of a feed's plan.
    pub fn new(
        plan: &Plan,
        abilities: &Abilities,
        events: &mut Vec<FeedEvent>,
        recording: &mut Recording,
    ) -> Result<Self> {
        let counters = cycles::counters(abilities).unwrap_or_default();
        let is_slow = counters.iter().any(|(_, cycle)| cycle.is_slow);
        let frequency =
            checked_frequency(plan.frequency, if is_slow { SLOW_FREQUENCY } else { DEFAULT_FREQUENCY })?;
        let period_ns = SECOND / u64::from(frequency);
        let source = |mut event: FeedEvent, cycle_time: Option<CycleTime>| {
            event.attr.sample_period =
                cycle_time.as_ref().map_or(period_ns, |cycle| cycle.cycles_in(period_ns));
            Source { event, cycle_time }
        };
        let mut sources: Vec<_> =
            counters.into_iter().map(|(event, cycle)| source(event, Some(cycle))).collect();
        if sources.is_empty() {
            let timer = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into());
            sources.push(source(FeedEvent::new(timer), None));
        }
        let (first_event, series, scratch) = (events.len(), cpu_series(recording), SampleScratch::default());
        events.extend(sources.iter().map(|source| source.event.clone()));
        Ok(Self { frequency, sees_kernel: abilities.kernel, series, sources, first_event, scratch })
    }

    /// The places of its events in the feed's plan.
    pub fn events(&self) -> std::ops::Range<usize> {
        self.first_event..self.first_event + self.sources.len()
    }

    pub fn period_ns(&self) -> u64 {
        SECOND / u64::from(self.frequency)
    }

    pub fn method(&self) -> Method {
        let name = if self.sources[0].cycle_time.is_some() { "cycles" } else { "cpu-clock" };
        let modes = if self.sees_kernel { "user and kernel mode" } else { "user mode only" };
        Method {
            name: name.to_owned(),
            description: format!("{name} at {} Hz, {modes}", self.frequency),
            default_metric: "cpu-time".to_owned(),
        }
    }

    pub fn write(
        &mut self,
        sample: &PerfSample,
        at: Moment,
        labels: LabelsId,
        recording: &mut Recording,
    ) -> Weighed {
        let is_on_cpu =
            |source: &&Source| source.event.cpus.as_ref().is_none_or(|cpus| cpus.contains(&at.cpu));
        let Source { event, cycle_time } = self.sources.iter().find(is_on_cpu).unwrap_or(&self.sources[0]);
        let period = event.attr.sample_period;
        let cpu_ns = cycle_time.as_ref().map_or(period, |cycle| cycle.time_of(period));
        let kept = recording.weigh(Row::new(self.series, at, labels, &[cpu_ns, 0]));
        if let Some(weight) = kept {
            let snapshot = sample.snapshot(at, Some(Arch::NATIVE), &mut self.scratch);
            recording.capture.sample(&snapshot, self.series, labels, &[weight, 1]);
        }
        Weighed { cpu_ns, kept }
    }

    pub fn tick(&mut self, feed: &Feed) {
        for (event, source) in self.events().zip(&mut self.sources) {
            if let Some(cycle_time) = &mut source.cycle_time {
                feed.task_counts(event).into_iter().for_each(|counts| cycle_time.update(counts));
            }
        }
    }

    /// `share` is how much of the CPU time no sample saw.
    pub fn explain_unsampled(&self, share: f64, recording: &mut Recording) {
        let text = if self.sees_kernel {
            "[unsampled] is what was lost, or fell between samples: a thread's last part of a period, its exit, \
             and the switches to it. A higher --frequency sees more of short threads."
        } else {
            "[unsampled] includes all kernel time, which this user may not sample. Add --sudo to see it."
        };
        if share >= NOTABLE_UNSAMPLED {
            recording.explain(text.to_owned());
        }
    }
}
