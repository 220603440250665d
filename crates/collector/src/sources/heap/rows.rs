//! Writes a ledger's figures as samples.

use farprof_shm::heap::CALL_BYTES;
use farprof_wire::memory as names;
use farprof_wire::{Frame, ModuleId, Sample, SeriesId, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use super::ledger::{Amount, Origin, Row};
use crate::memory::labels::Labels;
use crate::memory::series::add_series;
use crate::preloaded::stacks::Stacks;
use crate::sink::Sink;

const ALLOCATED: [(&str, Unit); 3] =
    [(names::ALLOC_BYTES, Unit::Bytes), (names::ALLOC_COUNT, Unit::Count), (names::SHORT_LIVED, Unit::Count)];

/// The two series of live memory.
#[derive(Clone, Copy)]
pub struct LiveSeries {
    pub peak: SeriesId,
    pub leaked: SeriesId,
}

pub struct Rows {
    allocated: SeriesId,
    /// The series for programs that have ended, and for those still running. Each new set of rows of the
    /// second replaces the last.
    pub settled: LiveSeries,
    pub provisional: LiveSeries,
    unsampled: Frame,
    widening: Widening,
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

/// Corrects estimates, each with its variance, so that they add up to their exact `total`.
///
/// The difference goes to each by its variance, so that one with many samples does not take on the
/// error of one with few. What chance cannot explain goes to none: its records were lost, or it
/// came from a site that got no sample.
pub fn calibrate(
    total: u64,
    estimates: impl Iterator<Item = (f64, f64)> + Clone,
) -> impl Iterator<Item = u64> {
    const MOST_DEVIATIONS: f64 = 4.0;
    let (sum, variance) = estimates.clone().fold((0.0, 0.0), |sums, one| (sums.0 + one.0, sums.1 + one.1));
    let total = total.min((sum + MOST_DEVIATIONS * variance.sqrt()).ceil() as u64);
    let step = if variance > 0.0 { (total as f64 - sum) / variance } else { 0.0 };
    let corrected = estimates.map(move |(estimate, variance)| match step * variance {
        // It may not fall to zero, since it had a sample.
        change if change < -estimate / 2.0 => estimate * estimate / (-4.0 * change),
        change => estimate + change,
    });
    apportion(total, corrected)
}

/// The values of each row's sample, and the part of `counted` that no row takes. That is the exact
/// bytes and calls that were left to chance.
fn allocated_values(rows: &[Row], counted: [u64; 2]) -> (Vec<[u64; 6]>, [u64; 2]) {
    let [bytes, calls] = [0, 1].map(|figure| {
        let estimates = rows.iter().map(|row| (row.estimated[figure], row.variance[figure]));
        calibrate(counted[figure], estimates).collect::<Vec<_>>()
    });
    let short_lived = rows.iter().zip(&calls).map(|(row, calls)| match row.estimated {
        [_, estimate, short_lived] if estimate > 0.0 => short_lived * *calls as f64 / estimate,
        [.., short_lived] => short_lived,
    });
    let short_lived = apportion(short_lived.clone().sum::<f64>().round() as u64, short_lived);
    let values = rows.iter().zip(short_lived).enumerate().map(|(index, (row, short_lived))| {
        let shares = [bytes[index], calls[index], short_lived];
        std::array::from_fn(|place| match shares.get(place) {
            Some(share) => row.certain[place].saturating_add(*share),
            None => row.variance[place - 3] as u64,
        })
    });
    (values.collect(), [counted[0] - bytes.iter().sum::<u64>(), counted[1] - calls.iter().sum::<u64>()])
}

/// A site that got few samples by chance also gets too small a variance, so its error would be understated.
/// To make up for that, each innermost frame gets the variance of a few more samples, once in the run, as in
/// Agresti and Coull's interval.
///
/// Its own samples cannot say what one more would weigh. A block of nearly the interval's size stands for
/// little but itself, while the small ones that got no sample would each have stood for a whole interval.
#[derive(Default)]
struct Widening {
    given: FxHashMap<(ModuleId, u64, &'static str), f64>,
    /// Each frame's bytes and calls so far.
    allocated: FxHashMap<(ModuleId, u64), [f64; 2]>,
}

impl Widening {
    const SAMPLES: f64 = 4.0;

    /// The variance to add to that of a row which has some.
    fn add(&mut self, frame: Option<Frame>, metric: &'static str, variance: f64, one_sample: f64) -> u64 {
        let Some(frame) = frame.filter(|_| variance > 0.0) else { return 0 };
        let given = self.given.entry((frame.module, frame.address, metric)).or_default();
        let more = (Self::SAMPLES * one_sample * one_sample - *given).max(0.0);
        *given += more;
        more as u64
    }

    /// Takes in a row. Gives what a sample of its frame stands for, in each of its figures.
    fn one_sample(&mut self, frame: Option<Frame>, row: &Row, interval: u32) -> [f64; 3] {
        let Some(frame) = frame else { return [0.0; 3] };
        let sums = self.allocated.entry((frame.module, frame.address)).or_default();
        *sums = [0, 1].map(|figure| sums[figure] + row.certain[figure] as f64 + row.estimated[figure]);
        let usual_size = (sums[0] / sums[1].max(1.0)).min(f64::from(interval) / 2.0);
        let calls = f64::from(interval) / (usual_size + CALL_BYTES as f64);
        let least = [calls * usual_size, calls, calls];
        std::array::from_fn(|figure| least[figure].max(row.variance[figure] / row.estimated[figure].max(1.0)))
    }
}

/// What the parts of one process's origins stand for.
#[derive(Default)]
pub struct Tables {
    pub stacks: Stacks,
    pub labels: Labels,
    /// The largest mean interval that the process has been sampled at.
    pub interval: u32,
}

impl Tables {
    fn sample(&mut self, origin: Origin, time: u64, sink: &mut Sink) -> Sample {
        let Origin { stack, thread, task, kind, size_class } = origin;
        let (stack, labels) = (self.stacks.id(stack, sink), self.labels.id(kind, size_class, task, sink));
        Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 }
    }
}

impl Rows {
    pub fn new(sink: &mut Sink) -> Self {
        let allocated = add_series("allocated", &ALLOCATED, true, sink);
        let [settled, provisional] = ["", " so far"].map(|suffix| {
            let mut add =
                |name, metric| add_series(&format!("{name}{suffix}"), &[(metric, Unit::Bytes)], true, sink);
            LiveSeries { peak: add("peak", names::PEAK_BYTES), leaked: add("leaked", names::LEAKED_BYTES) }
        });
        let unsampled = sink.marker("[unsampled]");
        Self { allocated, settled, provisional, unsampled, widening: Widening::default() }
    }

    /// Corrects the estimates so that they add up to `counted`, the exact bytes and calls that were
    /// left to chance. Gives back what no row could take.
    pub fn write_allocated(
        &mut self,
        rows: &[Row],
        counted: [u64; 2],
        tables: &mut Tables,
        sink: &mut Sink,
    ) -> [u64; 2] {
        let (values, left) = allocated_values(rows, counted);
        for (row, mut values) in rows.iter().zip(values) {
            let frame = tables.stacks.innermost(row.origin.stack);
            let one_sample = self.widening.one_sample(frame, row, tables.interval);
            for (figure, (metric, _)) in ALLOCATED.into_iter().enumerate() {
                let more = self.widening.add(frame, metric, row.variance[figure], one_sample[figure]);
                values[3 + figure] = values[3 + figure].saturating_add(more);
            }
            let sample = tables.sample(row.origin, row.time, sink);
            sink.write_total(self.allocated, sample, &values);
        }
        left
    }

    /// For calls that were counted, but have no stack.
    pub fn write_unsampled(
        &mut self,
        [bytes, calls]: [u64; 2],
        thread: ThreadId,
        time: u64,
        sink: &mut Sink,
    ) {
        if bytes > 0 || calls > 0 {
            let stack = sink.bare_stack(self.unsampled);
            let labels = sink.labels(&[(names::KIND.to_owned(), "heap".to_owned())]);
            let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
            sink.write_total(self.allocated, sample, &[bytes, calls, 0, 0, 0, 0]);
        }
    }

    /// Makes each total that includes the thread a lower bound.
    pub fn write_unrecorded(&self, thread: ThreadId, time: u64, sink: &mut Sink) {
        let live = [names::PEAK_BYTES, names::LEAKED_BYTES].map(|name| (name, Unit::Bytes));
        let metrics = ALLOCATED.into_iter().chain(live).map(|(name, unit)| names::metric(name, unit));
        sink.mark_lower_bounds(metrics, thread, time);
    }

    /// Returns how many rows it wrote.
    pub fn write_live(
        &mut self,
        series: SeriesId,
        amounts: impl Iterator<Item = (Origin, u64, Amount)>,
        tables: &mut Tables,
        sink: &mut Sink,
    ) -> u64 {
        let write = |(origin, time, mut amount): (Origin, u64, Amount)| {
            // A snapshot is soon replaced.
            if [self.settled.leaked, self.settled.peak].contains(&series) {
                let metric =
                    if series == self.settled.peak { names::PEAK_BYTES } else { names::LEAKED_BYTES };
                let frame = tables.stacks.innermost(origin.stack);
                let more = self.widening.add(frame, metric, amount.variance as f64, tables.interval.into());
                amount.variance = amount.variance.saturating_add(more);
            }
            let sample = tables.sample(origin, time, sink);
            sink.write_total(series, sample, &[amount.bytes, amount.variance]);
            1
        };
        amounts.map(write).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::ledger::Ledger;
    use super::*;
    use crate::memory::labels::BlockKind;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        /// A call is certain, sampled or passed over. Its record may be lost, and rows are written at any time.
        #[test]
        fn bytes_and_calls_add_up_whatever_is_lost(
            calls in prop::collection::vec((0..4u32, 0..5000u64, 0..3, any::<bool>(), 0..10), 0..200),
        ) {
            let (mut ledger, mut truth, mut counted, mut written) = (Ledger::default(), [0; 2], [0; 2], [0; 2]);
            let add = |sums: &mut [u64; 2], more: [u64; 2]| *sums = [sums[0] + more[0], sums[1] + more[1]];
            let last = calls.len().saturating_sub(1);
            for (index, (site, size, choice, is_lost, pause)) in calls.into_iter().enumerate() {
                let (stack, task) = Default::default();
                let origin = Origin { stack, thread: ThreadId(site), task, kind: BlockKind::Heap, size_class: 4 };
                add(&mut truth, [size, 1]);
                match choice {
                    0 if is_lost => add(&mut written, [size, 1]),
                    0 => ledger.allocate(size, origin, size, 0),
                    _ => add(&mut counted, [size, 1]),
                }
                if choice == 1 && !is_lost {
                    ledger.allocate(size, origin, size, 8192);
                }
                if pause == 0 || index == last {
                    let (values, left) = allocated_values(&std::mem::take(&mut ledger.rows), counted);
                    for values in values.iter() { add(&mut written, [values[0], values[1]]); }
                    add(&mut written, left);
                    counted = [0; 2];
                }
            }
            prop_assert_eq!(written, truth);
        }

        #[test]
        fn shares_are_in_proportion_and_add_up(total in 0..1u64 << 45, weights in prop::collection::vec(0.5..1e9, 1..50)) {
            let shares: Vec<u64> = apportion(total, weights.iter().copied().chain([0.0])).collect();
            prop_assert_eq!((shares.iter().sum::<u64>(), shares[weights.len()]), (total, 0));
            for (share, weight) in shares.iter().zip(&weights) {
                prop_assert!((*share as f64 - total as f64 * weight / weights.iter().sum::<f64>()).abs() < 1.5);
            }
        }
    }

    #[test]
    fn a_correction_goes_to_the_uncertain_and_a_loss_to_no_one() {
        let estimates = [(1000.0, 0.0), (1000.0, 10_000.0)];
        assert_eq!(calibrate(2150, estimates.into_iter()).collect::<Vec<_>>(), [1000, 1150]);
        assert_eq!(calibrate(9000, estimates.into_iter()).collect::<Vec<_>>(), [1000, 1400]);
    }
}
