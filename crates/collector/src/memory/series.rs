//! The series and gauges of memory, each with the way that its metrics add up.

use farprof_wire::memory as names;
use farprof_wire::{Gauge, Metric, Series, SeriesId, Unit};

use crate::sink::Sink;

/// Metrics that are `estimated` get a variance each.
pub fn add_series(name: &str, metrics: &[(&str, Unit)], estimated: bool, sink: &mut Sink) -> SeriesId {
    let mut metrics: Vec<Metric> = metrics.iter().map(|(name, unit)| names::metric(name, *unit)).collect();
    if estimated {
        metrics.extend(metrics.clone().iter().map(Metric::variance));
    }
    sink.add_series(Series { name: name.to_owned(), metrics, spans: false })
}

/// The last reading written of one gauge.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub value: u64,
    time: u64,
    segment: u32,
}

impl Reading {
    /// A level that stays is written again now and then, and in each segment, which may be read alone.
    const REPEAT: u64 = 2 * crate::SECOND;

    pub fn write(&mut self, name: &str, pid: u32, time: u64, value: u64, sink: &mut Sink) {
        let segment = sink.segment();
        if value != self.value || value > 0 && (time >= self.time + Self::REPEAT || segment != self.segment) {
            *self = Self { value, time, segment };
            write_gauge(name, pid, time, value, sink);
        }
    }
}

pub fn write_gauge(name: &str, pid: u32, time: u64, value: u64, sink: &mut Sink) {
    sink.gauge(Gauge { metric: names::metric(name, Unit::Bytes), pid, time, value });
}
