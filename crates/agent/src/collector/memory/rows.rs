//! Writes a ledger's figures as samples.

use farprof_wire::memory as names;
use farprof_wire::{
    Frame, Gauge, Metric, Record, ResultWriter, Sample, Series, SeriesId, StackEnd, ThreadId, UNKNOWN_CPU,
    Unit,
};

use super::labels::Labels;
use super::ledger::{Amount, Origin, Row};
use super::stacks::Stacks;
use crate::collector::recording::Recording;

/// The two series of live memory.
#[derive(Clone, Copy)]
pub struct LiveSeries {
    pub peak: SeriesId,
    pub leaked: SeriesId,
}

pub struct Rows {
    allocated: SeriesId,
    /// Of programs that have ended, and of the others. The latter come as snapshots.
    pub settled: LiveSeries,
    pub provisional: LiveSeries,
    unsampled: Frame,
}

pub fn add_series(
    name: &str,
    metrics: &[(&str, Unit)],
    estimated: bool,
    recording: &mut Recording,
) -> SeriesId {
    let mut metrics: Vec<Metric> = metrics.iter().map(|(name, unit)| names::metric(name, *unit)).collect();
    if estimated {
        metrics.extend(metrics.clone().iter().map(Metric::variance));
    }
    recording.capture.writer.add_series(Series { name: name.to_owned(), metrics, spans: false })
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
    const REPEAT: u64 = 2 * crate::collector::SECOND;

    pub fn write(&mut self, name: &str, pid: u32, time: u64, value: u64, recording: &mut Recording) {
        let segment = recording.capture.writer.segment();
        if value != self.value || value > 0 && (time >= self.time + Self::REPEAT || segment != self.segment) {
            *self = Self { value, time, segment };
            write_gauge(name, pid, time, value, recording);
        }
    }
}

pub fn write_gauge(name: &str, pid: u32, time: u64, value: u64, recording: &mut Recording) {
    recording.capture.writer.record(Record::Gauge(Gauge {
        metric: names::metric(name, Unit::Bytes),
        pid,
        time,
        value,
    }));
}

/// Shares `total` out in proportion to `weights`, in whole numbers that add up to it.
pub fn apportion(total: u64, weights: impl Iterator<Item = f64> + Clone) -> impl Iterator<Item = u64> {
    let (sum, mut so_far, mut given) = (weights.clone().sum::<f64>(), 0.0, 0);
    weights.map(move |weight| {
        so_far += weight;
        let due =
            if so_far >= sum && sum > 0.0 { total } else { (total as f64 * so_far / sum).round() as u64 };
        due.min(total) - std::mem::replace(&mut given, due.min(total))
    })
}

/// What the parts of one process's origins stand for.
#[derive(Default)]
pub struct Tables {
    pub stacks: Stacks,
    pub labels: Labels,
}

impl Tables {
    fn sample(&mut self, origin: Origin, time: u64, writer: &mut ResultWriter) -> Sample {
        let Origin { stack, thread, task, kind, size_class } = origin;
        let (stack, labels) = (self.stacks.id(stack, writer), self.labels.id(kind, size_class, task, writer));
        Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 }
    }
}

impl Rows {
    pub fn new(recording: &mut Recording) -> Self {
        let metrics = [
            (names::ALLOC_BYTES, Unit::Bytes),
            (names::ALLOC_COUNT, Unit::Count),
            (names::SHORT_LIVED, Unit::Count),
        ];
        let allocated = add_series("allocated", &metrics, true, recording);
        let [settled, provisional] = ["", " so far"].map(|suffix| {
            let mut add = |name, metric| {
                add_series(&format!("{name}{suffix}"), &[(metric, Unit::Bytes)], true, recording)
            };
            LiveSeries { peak: add("peak", names::PEAK_BYTES), leaked: add("leaked", names::LEAKED_BYTES) }
        });
        let unsampled = recording.capture.marker("[unsampled]");
        Self { allocated, settled, provisional, unsampled }
    }

    /// Scales the estimates so that they add up to `counted`, the exact bytes and calls that were
    /// left to chance. Gives back what no row could take.
    pub fn write_allocated(
        &mut self,
        rows: &[Row],
        counted: [u64; 2],
        tables: &mut Tables,
        writer: &mut ResultWriter,
    ) -> [u64; 2] {
        let column = |figure: usize| rows.iter().map(move |row| row.estimated[figure]);
        let calls: f64 = column(1).sum();
        let short_lived = column(2).sum::<f64>() * if calls > 0.0 { counted[1] as f64 / calls } else { 1.0 };
        let totals = [counted[0], counted[1], short_lived.round() as u64];
        let mut shares = [0, 1, 2].map(|figure| apportion(totals[figure], column(figure)));
        let mut left = counted;
        for row in rows {
            let mut values = [0; 6];
            for figure in 0..3 {
                let share = shares[figure].next().unwrap_or(0);
                left.get_mut(figure).into_iter().for_each(|left| *left -= share);
                values[figure] = row.certain[figure].saturating_add(share);
                values[3 + figure] = row.variance[figure] as u64;
            }
            let sample = tables.sample(row.origin, row.time, writer);
            writer.sample(self.allocated, sample, &values);
        }
        left
    }

    /// For calls that were counted, but have no stack.
    pub fn write_unsampled(
        &mut self,
        [bytes, calls]: [u64; 2],
        thread: ThreadId,
        time: u64,
        writer: &mut ResultWriter,
    ) {
        if bytes > 0 || calls > 0 {
            let stack = writer.stack(StackEnd::Unstated, &[self.unsampled]);
            let labels = writer.labels(&[(names::KIND.to_owned(), "heap".to_owned())]);
            let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
            writer.sample(self.allocated, sample, &[bytes, calls, 0, 0, 0, 0]);
        }
    }

    /// Returns how many rows it wrote.
    pub fn write_live(
        &mut self,
        series: SeriesId,
        amounts: impl Iterator<Item = (Origin, u64, Amount)>,
        tables: &mut Tables,
        writer: &mut ResultWriter,
    ) -> u64 {
        let write = |(origin, time, amount): (Origin, u64, Amount)| {
            let sample = tables.sample(origin, time, writer);
            writer.sample(series, sample, &[amount.bytes, amount.variance]);
            1
        };
        amounts.map(write).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn shares_are_in_proportion_and_add_up(total in 0..1u64 << 45, weights in prop::collection::vec(0.5..1e9, 1..50)) {
            let shares: Vec<u64> = apportion(total, weights.iter().copied().chain([0.0])).collect();
            prop_assert_eq!((shares.iter().sum::<u64>(), shares[weights.len()]), (total, 0));
            for (share, weight) in shares.iter().zip(&weights) {
                prop_assert!((*share as f64 - total as f64 * weight / weights.iter().sum::<f64>()).abs() < 1.5);
            }
        }
    }
}
