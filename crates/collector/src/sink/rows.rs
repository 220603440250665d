//! Writes rows, under the one policy for overload.
//!
//! Invariant: weight is conserved. Overload or a slow link may cost a row its stack, and never its
//! values. A row that is shed goes into a coarse total for its thread, and is counted as shed.

use farprof_capture::perf::PerfSample;
use farprof_capture::{Moment, Unwound};
use farprof_unwind::Arch;
use farprof_wire::{Frame, LabelsId, LossKind, Metric, Sample, Series, SeriesId, ThreadId, UNKNOWN_CPU};

use super::coarse::Key;
use super::{Keep, Sink};

/// All of a row but its stack.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub series: SeriesId,
    pub at: Moment,
    /// How long it lasts, if it is a span.
    pub length: u64,
    pub labels: LabelsId,
    pub values: &'a [u64],
    /// The frame to show it under if it is shed, in place of `[unsampled]`.
    pub frame: Option<Frame>,
}

impl<'a> Row<'a> {
    pub fn new(series: SeriesId, at: Moment, labels: LabelsId, values: &'a [u64]) -> Self {
        Self { series, at, length: 0, labels, values, frame: None }
    }
}

impl Sink {
    /// Writes a row whose stack is known.
    pub fn write(&mut self, row: Row, stack: &Unwound) {
        if self.is_congested() {
            self.shed(row);
        } else if let Some(is_wait) = self.holds(row.series) {
            self.hold(row, stack.clone(), is_wait);
        } else {
            self.capture.write(row.at, stack, row.series, row.labels, row.values);
        }
    }

    /// Writes a row with the stack of a perf sample.
    pub fn write_sample(&mut self, row: Row, sample: &PerfSample) {
        if self.is_congested() {
            self.shed(row);
        } else {
            self.unwind_and_write(row, sample);
        }
    }

    /// The same for periodic samples, which are also thinned when the collector cannot keep up.
    /// The row's first value is the sample's weight, and the others must be zero.
    ///
    /// A sample that is kept also stands for those of its thread that were thinned out just before
    /// it. `values` gets that weight, and gives the values to write. Returns whether it was kept.
    pub fn write_periodic(
        &mut self,
        row: Row,
        sample: &PerfSample,
        values: impl FnOnce(u64) -> [u64; 3],
    ) -> bool {
        let Some(weight) = self.weigh(row) else { return false };
        self.unwind_and_write(Row { values: &values(weight)[..row.values.len()], ..row }, sample);
        true
    }

    /// Writes a row that its source has added up over time. It is never shed, so the source must
    /// bound the number of such rows, and write fewer while [`Self::is_congested`].
    pub fn write_total(&mut self, series: SeriesId, sample: Sample, values: &[u64]) {
        self.capture.writer.sample(series, sample, values);
    }

    /// Writes a span of a thread that its source keeps track of. Its stack is `callers` and then `frame`,
    /// or only `frame` if it is shed.
    pub fn write_span(
        &mut self,
        series: SeriesId,
        sample: Sample,
        frame: Frame,
        values: &[u64],
        callers: impl FnOnce(&mut Self) -> farprof_wire::StackId,
    ) {
        if self.is_congested() {
            let key = Key { series, thread: sample.thread, labels: sample.labels };
            let key =
                if self.coarse.has_room_for(key) { key } else { Key { labels: LabelsId::default(), ..key } };
            // A total has one frame, which must hold for all that shares its labels.
            let frame = if key.labels == sample.labels { frame } else { self.unsampled };
            self.coarse.add(key, frame, sample.time..sample.time + values[0], values);
            return self.lose(LossKind::Shed, 1);
        }
        let callers = callers(self);
        let stack = self.push_frame(callers, frame);
        self.write_total(series, Sample { stack, ..sample }, values);
    }

    /// Helps a caller's code and source into the result. It must be in a stack of this segment.
    pub fn count_as_hot(&mut self, frame: Frame) {
        self.capture.writer.count_as_leaf(frame);
    }

    /// Makes each total of `metrics` that includes this thread and time a lower bound. Use it
    /// where weight was lost, and nothing says how much.
    pub fn mark_lower_bounds(
        &mut self,
        metrics: impl IntoIterator<Item = Metric>,
        thread: ThreadId,
        time: u64,
    ) {
        let metrics: Vec<_> =
            metrics.into_iter().flat_map(|metric| [metric.clone(), metric.floor()]).collect();
        let values = [0, 1].repeat(metrics.len() / 2);
        let series = self.add_series(Series { name: "not recorded".to_owned(), metrics, spans: false });
        let frame = *self.not_recorded.get_or_insert_with(|| self.capture.marker("[not recorded]"));
        let (stack, labels) = (self.bare_stack(frame), LabelsId::default());
        let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
        self.write_total(series, sample, &values);
    }

    /// Makes the totals of these series since the last call replace all their earlier ones.
    pub fn replace_totals(&mut self, series: &[SeriesId]) {
        self.capture.writer.end_level_snapshot(series);
    }

    /// Whether the link is too slow for stacks, so that rows are being shed.
    pub fn is_congested(&self) -> bool {
        self.output.is_congested()
    }

    /// Keeps only a row's values. A source calls it itself to shed a row in a simpler form than it would write.
    pub fn shed(&mut self, row: Row) {
        let (key, during) = (self.coarse_key(row), row.at.time..row.at.time + row.length);
        self.coarse.add(key, row.frame.unwrap_or(self.unsampled), during, row.values);
        self.lose(LossKind::Shed, 1);
    }

    /// Which periodic samples are being kept.
    pub fn keep(&self) -> Keep {
        self.thinning.keep()
    }

    /// Takes note that records were being taken in from `start` until now.
    pub fn worked_since(&mut self, start: u64) {
        self.thinning.worked(start, self.now(), self.output.backlog());
    }

    /// The weight to write a periodic sample with, or `None` if it has been shed.
    pub(super) fn weigh(&mut self, row: Row) -> Option<u64> {
        if self.is_congested() {
            self.shed(row);
            return None;
        }
        let is_kept = self.keep().keeps(row.at);
        if is_kept && self.coarse.is_empty() {
            return Some(row.values[0]);
        }
        let key = self.coarse_key(row);
        if is_kept {
            return Some(row.values[0] + self.coarse.take_carried(key));
        }
        self.coarse.carry(key, self.unsampled, row.at.time..row.at.time, row.values);
        self.lose(LossKind::Shed, 1);
        None
    }

    fn unwind_and_write(&mut self, row: Row, sample: &PerfSample) {
        let is_held = self.holds(row.series);
        let stack_sample = sample.stack_sample(row.at, Some(Arch::NATIVE), &mut self.scratch);
        if let Some(is_wait) = is_held {
            let stack = self.capture.unwind(&stack_sample).clone();
            return self.hold(row, stack, is_wait);
        }
        self.capture.sample(&stack_sample, row.series, row.labels, row.values);
    }

    fn coarse_key(&mut self, Row { series, at, labels, .. }: Row) -> Key {
        let key = Key { series, thread: self.thread(at.pid, at.tid), labels };
        if self.coarse.has_room_for(key) {
            return key;
        }
        Key { series, thread: self.any_thread(at.pid), labels: LabelsId::default() }
    }
}
