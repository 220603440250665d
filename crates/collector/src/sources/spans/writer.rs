//! Writes spans, their parts, and the rows that were held back for them.

use farprof_capture::{Moment, Unwound};
use farprof_wire::latency::*;
use farprof_wire::threading::{BUSY_CPUS, IDLE, NO_STACK, NO_STACK_FOR_CPU, WAIT_KIND, WAKER};
use farprof_wire::{
    Frame, LabelsId, Metric, Sample, Series, SeriesId, StackEnd, ThreadId, UNKNOWN_CPU, Unit,
};

use super::timeline::{Class, Doing, Parts};
use crate::sink::{HeldRow, Row, Sink};
use crate::waits::cause::WaitKind;

pub struct SpanWriter {
    /// The value of the key `span` for each kind.
    names: Vec<String>,
    single: SeriesId,
    summed: SeriesId,
    waits: SeriesId,
    running: SeriesId,
    sums: SeriesId,
    span_frame: Frame,
    no_stack: Frame,
    no_stack_for_cpu: Frame,
    goroutine: Frame,
    forgotten: Frame,
    /// For each kind, the last segment that has it, and how many spans it has had.
    segments: Vec<Option<u32>>,
    pub counts: Vec<u64>,
}

/// The writer, at work for one thread.
pub struct ThreadWriter<'a> {
    pub writer: &'a mut SpanWriter,
    pub thread: ThreadId,
    pub sink: &'a mut Sink,
}

impl SpanWriter {
    pub fn new(specs: &[SpanSpec], sink: &mut Sink) -> Self {
        let mut series =
            |name: &str, metrics, spans| sink.add_series(Series { name: name.to_owned(), metrics, spans });
        let time = || vec![Metric::new(SPAN_TIME, Unit::Nanoseconds)];
        Self {
            names: specs.iter().map(SpanSpec::to_string).collect(),
            waits: series(SPAN_WAITS, time(), true),
            running: series(SPAN_RUNNING, time(), false),
            sums: series(SPAN_SUMS, time(), false),
            single: series(SINGLE_SPANS, count_metrics(), false),
            summed: series(SUMMED_SPANS, count_metrics(), false),
            span_frame: sink.marker("[span]"),
            no_stack: sink.marker(NO_STACK),
            no_stack_for_cpu: sink.marker(NO_STACK_FOR_CPU),
            goroutine: sink.marker(GOROUTINE),
            forgotten: sink.marker("[not recorded]"),
            segments: vec![None; specs.len()],
            counts: vec![0; specs.len()],
        }
    }

    fn labels(&self, class: Class, mut labels: Vec<(String, String)>, sink: &mut Sink) -> LabelsId {
        // Whatever it looks like, a wait inside a span delays work.
        if labels.iter().any(|(key, _)| key == WAIT_KIND) {
            labels.retain(|(key, _)| key != IDLE);
            labels.push((IDLE.to_owned(), false.to_string()));
        }
        labels.push((SPAN.to_owned(), self.names[class.kind].clone()));
        labels.push((SPAN_LENGTH.to_owned(), class.length.to_string()));
        sink.labels(&labels)
    }

    /// Counts are never shed, since that could cost them their class.
    fn write_count(
        &self,
        series: SeriesId,
        labels: LabelsId,
        at: (ThreadId, u64),
        values: &[u64],
        sink: &mut Sink,
    ) {
        let (stack, (thread, time)) = (sink.bare_stack(self.span_frame), at);
        sink.write_total(
            series,
            Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 },
            values,
        );
    }

    fn kind_labels(&self, kind: usize, sink: &mut Sink) -> LabelsId {
        sink.labels(&[(SPAN.to_owned(), self.names[kind].clone())])
    }

    /// Says that some spans of this kind were not timed. With an estimate, that was by sampling.
    pub fn write_untimed(&self, kind: usize, estimate: Option<u64>, at: (ThreadId, u64), sink: &mut Sink) {
        let name = if estimate.is_some() { UNTIMED_SPANS } else { MISSED_SPANS };
        let series = Series { name: name.to_owned(), metrics: untimed_metrics(), spans: false };
        let (series, labels) = (sink.add_series(series), self.kind_labels(kind, sink));
        self.write_count(series, labels, at, &[estimate.unwrap_or(0), 0, 1, 1], sink);
    }

    /// Gives each kind a row in this segment, so that reports list those that have no span too.
    pub fn list_kinds(&mut self, at: (ThreadId, u64), sink: &mut Sink) {
        for kind in 0..self.names.len() {
            if self.segments[kind].replace(sink.segment()) != Some(sink.segment()) {
                let labels = self.kind_labels(kind, sink);
                self.write_count(self.summed, labels, at, &[0, 0], sink);
            }
        }
    }
}

impl Parts for ThreadWriter<'_> {
    fn spans(&mut self, class: Class, time: u64, nanoseconds: u64, count: u64, is_single: bool) {
        let Self { writer, thread, sink } = self;
        writer.segments[class.kind] = Some(sink.segment());
        writer.counts[class.kind] += count;
        let series = if is_single { writer.single } else { writer.summed };
        let labels = writer.labels(class, Vec::new(), sink);
        writer.write_count(series, labels, (*thread, time), &[nanoseconds, count], sink);
    }

    fn part(&mut self, class: Class, time: u64, nanoseconds: u64, doing: Doing, is_summed: bool) {
        let Self { writer, thread, sink } = self;
        if nanoseconds == 0 {
            return;
        }
        let bare = |frame| Unwound { frames: vec![frame], end: StackEnd::Unstated };
        let of_kind = |kind: WaitKind| vec![(WAIT_KIND.to_owned(), kind.name().to_owned())];
        let (stack, labels, is_stretch) = match doing {
            Doing::Seen(row) | Doing::Like(row) => {
                let is_own =
                    |key: &str| key != BUSY_CPUS && (key != WAKER || matches!(doing, Doing::Seen(_)));
                (&row.stack, row.labels.iter().filter(|(key, _)| is_own(key)).cloned().collect(), row.is_wait)
            }
            Doing::Unsampled => (&bare(sink.unsampled_frame()), Vec::new(), false),
            Doing::Blocked => (&bare(writer.no_stack), of_kind(WaitKind::Unknown), true),
            Doing::Runnable => (&bare(writer.no_stack_for_cpu), of_kind(WaitKind::Cpu), true),
            Doing::Goroutine => (&bare(writer.goroutine), of_kind(WaitKind::Unknown), true),
            Doing::Forgotten => (&bare(writer.forgotten), of_kind(WaitKind::Unknown), true),
        };
        let (series, length) = match (is_summed, is_stretch) {
            (true, _) => (writer.sums, 0),
            (false, true) => (writer.waits, nanoseconds),
            (false, false) => (writer.running, 0),
        };
        let cpu = if let Doing::Seen(row) = doing { row.at.cpu } else { UNKNOWN_CPU };
        let (at, labels) = (Moment { time, cpu, ..Moment::default() }, writer.labels(class, labels, sink));
        sink.write_late(Row { length, ..Row::new(series, at, labels, &[nanoseconds]) }, *thread, stack);
    }

    fn release(&mut self, row: HeldRow, class: Option<Class>) {
        let labels = match class {
            Some(class) => self.writer.labels(class, row.labels.to_vec(), self.sink),
            None => self.sink.labels(&row.labels),
        };
        let length = if row.is_wait { row.values[0] } else { 0 };
        let written = Row { length, ..Row::new(row.series, row.at, labels, &row.values) };
        self.sink.write_late(written, row.thread, &row.stack);
    }
}
