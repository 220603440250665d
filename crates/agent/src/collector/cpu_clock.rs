//! Samples of CPU time: from the kernel's cpu-clock timer, or from the cycles counter if that is asked for.

use std::ops::Range;

use anyhow::Result;
use farprof_capture::Moment;
use farprof_capture::perf::{PerfSample, SampleScratch};
use farprof_sys::perf::abi;
use farprof_unwind::Arch;
use farprof_wire::collector::Plan;
use farprof_wire::{LabelsId, Method, Metric, Series, SeriesId, Unit};

use super::cycles::{Counter, Weights};
use super::feed::{Abilities, FeedEvent, checked_frequency, counting_attr};
use super::recording::{Recording, Row};
use super::{SECOND, timer_period};

const DEFAULT_FREQUENCY: u32 = 999;
const SLOW_FREQUENCY: u32 = 199;
/// The share of unsampled time from which the summary explains it.
const NOTABLE_UNSAMPLED: f64 = 0.1;

pub struct CpuClock {
    /// As asked for. The true rate is a little off it.
    pub frequency: u32,
    period_ns: u64,
    sees_kernel: bool,
    series: SeriesId,
    /// Their places in the feed's plan.
    events: Range<usize>,
    /// Set when the stacks come from the cycles counter.
    cycles: Option<Weights>,
    scratch: SampleScratch,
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

fn wanted_counter(plan: &Plan, abilities: &Abilities, recording: &mut Recording) -> Option<Counter> {
    plan.knobs.get("sampling").filter(|method| *method == "cycles")?;
    let counter = Counter::try_out(abilities);
    if let Err(cause) = &counter {
        recording.explain(format!("cpu-clock was used in place of cycles: {cause}."));
    }
    counter.ok()
}

impl CpuClock {
    /// Adds its own to the `events` of a feed's plan.
    pub fn new(
        plan: &Plan,
        abilities: &Abilities,
        events: &mut Vec<FeedEvent>,
        recording: &mut Recording,
    ) -> Result<Self> {
        let counter = wanted_counter(plan, abilities, recording);
        let is_slow = counter.as_ref().is_some_and(|counter| counter.is_slow);
        let frequency =
            checked_frequency(plan.frequency, if is_slow { SLOW_FREQUENCY } else { DEFAULT_FREQUENCY })?;
        let period_ns = timer_period::near(SECOND / u64::from(frequency));

        let first_event = events.len();
        let mut timer = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into());
        timer.sample_period = period_ns;
        events.push(FeedEvent { stack: counter.is_none(), ..FeedEvent::new(timer) });
        let cycles = counter.is_some().then(|| Weights::new(period_ns));
        if let Some(Counter { parts, cycle_ns, .. }) = counter {
            for mut part in parts {
                part.attr.sample_period = ((period_ns as f64 / cycle_ns) as u64).max(1);
                events.push(part);
            }
        }
        Ok(Self {
            frequency,
            period_ns,
            sees_kernel: abilities.kernel,
            series: cpu_series(recording),
            events: first_event..events.len(),
            cycles,
            scratch: SampleScratch::default(),
        })
    }

    /// The places of its events in the feed's plan.
    pub fn events(&self) -> Range<usize> {
        self.events.clone()
    }

    /// The place of its timer, which runs whenever the subject does.
    pub fn timer(&self) -> usize {
        self.events.start
    }

    pub fn period_ns(&self) -> u64 {
        self.period_ns
    }

    pub fn method(&self) -> Method {
        let name = if self.cycles.is_some() { "cycles" } else { "cpu-clock" };
        let modes = if self.sees_kernel { "user and kernel mode" } else { "user mode only" };
        Method {
            name: name.to_owned(),
            description: format!("{name} at about {} Hz, {modes}", self.frequency),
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
        let cpu_ns = match &mut self.cycles {
            None => self.period_ns,
            Some(weights) if sample.has_registers() => weights.sample(at.tid),
            Some(weights) => {
                weights.tick(at.tid);
                return Weighed { cpu_ns: 0, kept: None };
            }
        };
        let kept = recording.weigh(Row::new(self.series, at, labels, &[cpu_ns, 0]));
        if let Some(weight) = kept {
            let snapshot = sample.snapshot(at, Some(Arch::NATIVE), &mut self.scratch);
            recording.capture.sample(&snapshot, self.series, labels, &[weight, 1]);
        }
        Weighed { cpu_ns, kept }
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
