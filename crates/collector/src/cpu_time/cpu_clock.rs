//! Samples of CPU time: from the kernel's cpu-clock timer, or from the cycles counter if that is asked for.

use anyhow::Result;
use farprof_capture::Moment;
use farprof_capture::perf::PerfSample;
use farprof_sys::perf::abi;

use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::{LabelsId, Method, Metric, Series, SeriesId, Unit};

use super::cycles::{Counter, Weights};
use crate::SECOND;
use crate::perf::timer_period;
use crate::perf::{EventId, PerfCapabilities, PerfEvent, checked_frequency, counting_attr};
use crate::sink::{Row, Sink};
use crate::source::{MethodPart, Rank, Setup};

const DEFAULT_FREQUENCY: u32 = 999;
/// A small board's ring then lasts half a second, while its slow core reads a new file's code.
const SCARCE_FREQUENCY: u32 = 249;
const SLOW_FREQUENCY: u32 = 199;
/// The share of unsampled time from which the summary explains it.
const NOTABLE_UNSAMPLED: f64 = 0.1;

pub struct CpuClock {
    /// As asked for. The true rate is a little off it.
    pub frequency: u32,
    period_ns: u64,
    sees_kernel: bool,
    series: SeriesId,
    /// The timer, then the cycles counter of each kind of core if that is used.
    events: Vec<EventId>,
    /// Set when the stacks come from the cycles counter.
    cycles: Option<Weights>,
}

/// What became of a sample.
pub struct Weighed {
    /// Its own CPU time, which is in the result whether it was kept or shed.
    pub cpu_ns: u64,
    pub is_kept: bool,
}

/// Each sample's values are its CPU time, and one.
pub fn cpu_series(sink: &mut Sink) -> SeriesId {
    let metrics = vec![Metric::new(CPU_TIME, Unit::Nanoseconds), Metric::new(SAMPLES, Unit::Count)];
    sink.add_series(Series { name: "cpu".to_owned(), metrics, spans: false })
}

fn cycles_counter(capabilities: &PerfCapabilities, sink: &mut Sink) -> Option<Counter> {
    let counter = Counter::try_out(capabilities);
    if let Err(cause) = &counter {
        sink.explain(format!("cpu-clock was used in place of cycles: {cause}."));
    }
    counter.ok()
}

fn default_frequency() -> u32 {
    if farprof_sys::scarce_memory().is_some() { SCARCE_FREQUENCY } else { DEFAULT_FREQUENCY }
}

impl CpuClock {
    /// Adds its events to the run.
    pub fn new(Setup { plan, perf, sink, .. }: &mut Setup) -> Result<Self> {
        let capabilities = perf.capabilities()?;
        let counter = if plan.knobs.cycles { cycles_counter(&capabilities, sink) } else { None };
        let is_slow = counter.as_ref().is_some_and(|counter| counter.is_slow);
        let frequency =
            checked_frequency(plan.frequency, if is_slow { SLOW_FREQUENCY } else { default_frequency() })?;
        let period_ns = timer_period::near(SECOND / u64::from(frequency));

        perf.expect_samples(frequency);
        let mut timer = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into());
        timer.sample_period = period_ns;
        let mut events = vec![perf.add(PerfEvent { stack: counter.is_none(), ..PerfEvent::new(timer) })];
        let cycles = counter.is_some().then(|| Weights::new(period_ns));
        if let Some(Counter { parts, cycle_ns, .. }) = counter {
            for mut part in parts {
                part.attr.sample_period = ((period_ns as f64 / cycle_ns) as u64).max(1);
                events.push(perf.add(part));
            }
        }
        Ok(Self {
            frequency,
            period_ns,
            sees_kernel: capabilities.kernel,
            series: cpu_series(sink),
            events,
            cycles,
        })
    }

    pub fn events(&self) -> &[EventId] {
        &self.events
    }

    /// It runs whenever the subject does.
    pub fn timer(&self) -> EventId {
        self.events[0]
    }

    pub fn period_ns(&self) -> u64 {
        self.period_ns
    }

    pub fn method(&self) -> MethodPart {
        let name = if self.cycles.is_some() { "cycles" } else { "cpu-clock" };
        let modes = if self.sees_kernel { "user and kernel mode" } else { Method::USER_MODE_ONLY };
        MethodPart {
            name,
            description: format!("{name} at about {} Hz, {modes}", self.frequency),
            metric: Some((Rank::Whole, CPU_TIME.to_owned())),
        }
    }

    pub fn write(&mut self, sample: &PerfSample, at: Moment, labels: LabelsId, sink: &mut Sink) -> Weighed {
        let cpu_ns = match &mut self.cycles {
            None => self.period_ns,
            Some(weights) if sample.has_registers() => weights.sample(at.tid),
            Some(weights) => {
                weights.tick(at.tid);
                return Weighed { cpu_ns: 0, is_kept: false };
            }
        };
        let is_kept =
            sink.write_periodic(Row::new(self.series, at, labels, &[cpu_ns, 0]), sample, |weight| {
                [weight, 1, 0]
            });
        Weighed { cpu_ns, is_kept }
    }

    /// `share` is how much of the CPU time no sample saw.
    pub fn explain_unsampled(&self, share: f64, sink: &mut Sink) {
        let text = if self.sees_kernel {
            "[unsampled] is what was lost, or fell between samples: a thread's last part of a period, its exit, \
             and the switches to it. A higher --frequency sees more of short threads."
        } else {
            "[unsampled] includes all kernel time, which this user may not sample, and tasks that live less than a \
             period. Add --sudo to see both."
        };
        if share >= NOTABLE_UNSAMPLED {
            sink.explain(text.to_owned());
        }
    }
}
