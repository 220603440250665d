//! Writes what the kernel counted and no sample saw, so that totals agree with the kernel's.

use std::ops::Range;

use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{LabelsId, Metric, Sample, Series, SeriesId, ThreadId, UNKNOWN_CPU, Unit};

use crate::MILLISECOND;
use crate::sink::Sink;
use crate::spread::{CPU_PART, evenly};

pub const UNSAMPLED_SERIES: &str = "unsampled";
/// The rows of a count are at least this far apart.
const COUNT_SPACING: u64 = 10 * MILLISECOND;

#[derive(Clone, Copy)]
pub struct Unsampled {
    series: SeriesId,

    is_time: bool,
}

impl Unsampled {
    pub fn new(sink: &mut Sink) -> Self {
        Self::of(Metric::new(CPU_TIME, Unit::Nanoseconds), sink)
    }

    pub fn of(metric: Metric, sink: &mut Sink) -> Self {
        let is_time = metric.unit == Unit::Nanoseconds;
        let series = Series { name: UNSAMPLED_SERIES.to_owned(), metrics: vec![metric], spans: false };
        Self { series: sink.add_series(series), is_time }
    }

    /// Spreads `value` evenly over the time in which it accrued.
    pub fn write(&self, during: Range<u64>, thread: ThreadId, labels: LabelsId, value: u64, sink: &mut Sink) {
        let (grain, spacing) = if self.is_time { (CPU_PART, CPU_PART) } else { (1, COUNT_SPACING) };
        for (time, value) in evenly(during, value, grain, spacing) {
            self.write_part(time, thread, labels, value, sink);
        }
    }

    pub fn write_part(&self, time: u64, thread: ThreadId, labels: LabelsId, value: u64, sink: &mut Sink) {
        let stack = sink.bare_stack(sink.unsampled_frame());
        let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
        sink.write_total(self.series, sample, &[value]);
    }
}
