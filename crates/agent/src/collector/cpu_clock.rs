//! Samples of CPU time: from the cycles counter where it works, and otherwise from cpu-clock.

use anyhow::Result;
use farprof_capture::Moment;
use farprof_capture::perf::{PerfSample, SampleScratch};
use farprof_sys::perf::abi;
use farprof_unwind::Arch;
use farprof_wire::collector::Plan;
use farprof_wire::{LabelsId, Method, Metric, Note, Series, SeriesId, Unit};

use super::SECOND;
use super::cycles::{self, CycleTime};
use super::feed::{Abilities, Feed, FeedEvent, checked_frequency, counting_attr};
use super::recording::Recording;

/// Off the round number, so that sampling does not keep step with a program's own timers.
const DEFAULT_FREQUENCY: u32 = 999;
const SLOW_FREQUENCY: u32 = 199;
/// The share of unsampled time from which the summary explains it.
const NOTABLE_UNSAMPLED: f64 = 0.1;

pub struct CpuClock {
    pub frequency: u32,
    sees_kernel: bool,
    series: SeriesId,
    /// In cycles if there is a `cycle_time`, and otherwise in nanoseconds.
    period: u64,
    cycle_time: Option<CycleTime>,
    scratch: SampleScratch,
}

/// Each sample's values are its CPU time, and one.
pub fn cpu_series(recording: &mut Recording) -> SeriesId {
    let metrics = vec![Metric::new("cpu-time", Unit::Nanoseconds), Metric::new("samples", Unit::Count)];
    recording.capture.writer.add_series(Series { name: "cpu".to_owned(), metrics, spans: false })
}

impl CpuClock {
    /// The place that its event must have in the feed's plan.
    pub const EVENT: usize = 0;

    pub fn new(plan: &Plan, abilities: &Abilities, recording: &mut Recording) -> Result<Self> {
        let cycle_time = CycleTime::measure(abilities);
        let is_slow = cycle_time.as_ref().is_some_and(|cycle| cycle.is_slow);
        let frequency =
            checked_frequency(plan.frequency, if is_slow { SLOW_FREQUENCY } else { DEFAULT_FREQUENCY })?;
        let period_ns = SECOND / u64::from(frequency);
        let period = cycle_time.as_ref().map_or(period_ns, |cycle| cycle.cycles_in(period_ns));
        let series = cpu_series(recording);
        let scratch = SampleScratch::default();
        Ok(Self { frequency, sees_kernel: abilities.kernel, series, period, cycle_time, scratch })
    }

    pub fn event(&self) -> FeedEvent {
        let mut timer = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into());
        timer.sample_period = self.period;
        FeedEvent::new(if self.cycle_time.is_some() { cycles::attr(self.period) } else { timer })
    }

    pub fn period_ns(&self) -> u64 {
        SECOND / u64::from(self.frequency)
    }

    pub fn method(&self) -> Method {
        let name = if self.cycle_time.is_some() { "cycles" } else { "cpu-clock" };
        let modes = if self.sees_kernel { "user and kernel mode" } else { "user mode only" };
        Method {
            name: name.to_owned(),
            description: format!("{name} at {} Hz, {modes}", self.frequency),
            default_metric: "cpu-time".to_owned(),
        }
    }

    /// Gives the CPU time that was written: none, if the sample was shed.
    pub fn write(
        &mut self,
        sample: &PerfSample,
        at: Moment,
        labels: LabelsId,
        recording: &mut Recording,
    ) -> u64 {
        self.write_as(|period_ns| period_ns, sample, at, labels, recording)
    }

    /// The same, for a sample that stands for what `weigh` makes of its period.
    pub fn write_as(
        &mut self,
        weigh: impl FnOnce(u64) -> u64,
        sample: &PerfSample,
        at: Moment,
        labels: LabelsId,
        recording: &mut Recording,
    ) -> u64 {
        let Some(periods) = recording.stands_for(at) else { return 0 };
        let cpu_ns =
            weigh(periods * self.cycle_time.as_ref().map_or(self.period, |cycle| cycle.time_of(self.period)));
        let snapshot = sample.snapshot(at, Some(Arch::NATIVE), &mut self.scratch);
        recording.capture.sample(&snapshot, self.series, labels, &[cpu_ns, 1]);
        cpu_ns
    }

    pub fn tick(&mut self, feed: &Feed) {
        if let Some(cycle_time) = &mut self.cycle_time {
            feed.task_counts(Self::EVENT).into_iter().for_each(|counts| cycle_time.update(counts));
        }
    }

    /// `share` is how much of the CPU time no sample saw.
    pub fn explain_unsampled(&self, share: f64, recording: &mut Recording) {
        if share >= NOTABLE_UNSAMPLED && !self.sees_kernel {
            let text =
                "[unsampled] includes all kernel time, which this user may not sample. Add --sudo to see it.";
            recording.note(Note { limits_trust: false, text: text.to_owned() });
        }
    }
}
