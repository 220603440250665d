//! Writes calls, faults, requests to devices, and what only the kernel's account saw.

use farprof_capture::{Moment, Unwound};
use farprof_wire::io::*;
use farprof_wire::threading::TASK;
use farprof_wire::{Frame, LabelsId, Metric, Series, SeriesId, StackEnd, Unit};

use super::calls::Op;
use crate::sink::{Row, Sink};
use crate::unsampled::UNSAMPLED_SERIES;

/// Bytes, calls, nanoseconds and the bytes of storage.
pub type Sums = [u64; 4];
pub const BYTES: usize = 0;
pub const COUNT: usize = 1;
pub const TIME: usize = 2;
pub const STORAGE: usize = 3;

/// What a row is of.
#[derive(Clone, Copy)]
pub struct What<'a> {
    pub op: Op,
    pub object: Option<&'a str>,
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    /// With its place in [`LATENCIES`].
    Call(usize),
    /// The reading half of a copy, whose other half has the time.
    Source,
    Fault {
        is_major: bool,
    },
    Device(&'a str),
    /// The kernel counted it outside every call that was seen.
    Unseen,
}

impl Kind<'_> {
    pub fn call_that_took(nanoseconds: u64) -> Self {
        Self::Call(LATENCIES.iter().rposition(|class| class.0 <= nanoseconds).unwrap_or(0))
    }
}

#[derive(Clone, Copy)]
pub enum Stack<'a> {
    Own(&'a Unwound),
    Inferred(&'a Unwound),
    Unknown,
}

pub struct Rows {
    calls: SeriesId,
    faults: SeriesId,
    /// Defined at its first row, so that a result that cannot have any lacks the metrics.
    devices: Option<SeriesId>,
    unseen: SeriesId,
    no_stack: Frame,
}

fn series(name: &str, metrics: &[(&str, Unit)], sink: &mut Sink) -> SeriesId {
    let metrics = metrics.iter().map(|(name, unit)| Metric::new(name, *unit)).collect();
    sink.add_series(Series { name: name.to_owned(), metrics, spans: false })
}

const METRICS: [(&str, Unit); 4] = [
    (IO_BYTES, Unit::Bytes),
    (IO_COUNT, Unit::Count),
    (IO_TIME, Unit::Nanoseconds),
    (STORAGE_BYTES, Unit::Bytes),
];
const DEVICE_METRICS: [(&str, Unit); 3] =
    [(DEVICE_BYTES, Unit::Bytes), (DEVICE_COUNT, Unit::Count), (DEVICE_TIME, Unit::Nanoseconds)];

impl Rows {
    pub fn new(sink: &mut Sink) -> Self {
        Self {
            calls: series("io", &METRICS, sink),
            faults: series("faults on files", &METRICS[..=COUNT], sink),
            devices: None,
            unseen: series(UNSAMPLED_SERIES, &METRICS, sink),
            no_stack: sink.marker("[I/O with no stack]"),
        }
    }

    pub fn write(&mut self, at: Moment, what: What, stack: Stack, sums: Sums, sink: &mut Sink) {
        let (series, metrics, detail) = match what.kind {
            Kind::Call(class) => {
                (self.calls, sums.len(), LATENCIES.get(class).map(|class| (IO_LATENCY, class.1)))
            }
            Kind::Fault { is_major } => {
                (self.faults, 2, Some((IO_FAULT, if is_major { "major" } else { "minor" })))
            }
            Kind::Device(name) => {
                let id = self.devices.get_or_insert_with(|| series("block devices", &DEVICE_METRICS, sink));
                (*id, DEVICE_METRICS.len(), Some((IO_DEVICE, name)))
            }
            Kind::Source => (self.calls, sums.len(), None),
            Kind::Unseen => (self.unseen, sums.len(), None),
        };
        let task = if let Stack::Own(_) = stack { sink.task_at(at.tid, at.time) } else { None };
        let labels = [
            Some((IO_OP, what.op.name())),
            what.object.map(|object| (IO_OBJECT, object)),
            detail,
            matches!(stack, Stack::Inferred(_)).then_some((IO_STACK, INFERRED)),
            task.as_deref().map(|task| (TASK, task)),
        ];
        let labels: Vec<_> =
            labels.into_iter().flatten().map(|(key, value)| (key.into(), value.into())).collect();
        let row = Row::new(series, at, sink.labels(&labels), &sums[..metrics]);
        match stack {
            Stack::Own(stack) | Stack::Inferred(stack) => sink.write(row, stack),
            Stack::Unknown => {
                let marker =
                    if let Kind::Unseen = what.kind { sink.unsampled_frame() } else { self.no_stack };
                sink.write(row, &Unwound { frames: vec![marker], end: StackEnd::Unstated });
            }
        }
    }

    /// For calls of which not even the thread is known.
    pub fn write_left_out(&self, at: Moment, sums: Sums, sink: &mut Sink) {
        let stack = Unwound { frames: vec![sink.unsampled_frame()], end: StackEnd::Unstated };
        sink.write(Row::new(self.unseen, at, LabelsId::default(), &sums), &stack);
    }

    pub fn write_unseen(&mut self, at: Moment, op: Op, sums: Sums, sink: &mut Sink) {
        if sums != Sums::default() {
            self.write(at, What { op, object: None, kind: Kind::Unseen }, Stack::Unknown, sums, sink);
        }
    }
}

/// Says that a thread has made I/O that neither the method nor the kernel's account holds.
#[track_caller]
pub fn mark_incomplete(at: Moment, warning: String, sink: &mut Sink) {
    let thread = sink.thread(at.pid, at.tid);
    sink.mark_lower_bounds(
        METRICS[..=TIME].iter().map(|(name, unit)| Metric::new(name, *unit)),
        thread,
        at.time,
    );
    sink.warn(warning);
}
