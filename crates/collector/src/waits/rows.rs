//! What the threads' states add up to, and how that is written.

use std::sync::Arc;

use farprof_capture::{Moment, Unwound};
use farprof_wire::threading::*;
use farprof_wire::{Frame, LabelsId, Metric, Series, SeriesId, StackEnd, Unit};

use super::cause::{Cause, WaitKind};
use super::role::Role;
use crate::sink::{Row, Sink};

/// All that is known of a wait but its times.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Detail {
    pub stack: Option<Unwound>,
    pub cause: Cause,
    pub role: Role,
    pub waker: Option<String>,
    pub task: Option<Arc<str>>,
}

impl Detail {
    pub fn bare(kind: WaitKind) -> Self {
        Self { stack: None, cause: kind.into(), role: Role::of_kind(kind), waker: None, task: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WaitRow {
    pub at: Moment,
    pub nanoseconds: u64,
    pub count: u64,
    /// Otherwise it stands for short waits near its time, and its detail is an estimate.
    pub is_single: bool,
    /// The start of the thread's wait whose detail it has borrowed.
    pub like: Option<u64>,
    pub detail: Detail,
}

#[derive(Clone, Copy)]
pub struct WaitWriter {
    single: SeriesId,
    short: SeriesId,
    no_stack: Frame,
    no_stack_for_cpu: Frame,
}

impl WaitWriter {
    pub fn new(sink: &mut Sink) -> Self {
        let mut series = |name: &str, spans| {
            let metrics =
                vec![Metric::new(WAIT_TIME, Unit::Nanoseconds), Metric::new(WAIT_COUNT, Unit::Count)];
            sink.add_series(Series { name: name.to_owned(), metrics, spans })
        };
        Self {
            single: series(SINGLE_WAITS, true),
            short: series(SHORT_WAITS, false),
            no_stack: sink.marker(NO_STACK),
            no_stack_for_cpu: sink.marker(NO_STACK_FOR_CPU),
        }
    }

    pub fn write(&self, row: WaitRow, sink: &mut Sink) {
        let Detail { stack, cause, role, waker, task } = row.detail;
        // A thread's task stays the same while it waits, and is soon forgotten afterwards.
        let during = row.at.time + if row.is_single { row.nanoseconds } else { 0 };
        let task = if stack.is_some() { task } else { sink.task_at(row.at.tid, during) };
        let marker = if cause.kind == WaitKind::Cpu { self.no_stack_for_cpu } else { self.no_stack };
        let (kind, task) = (Some(cause.kind.name().to_owned()), task.as_deref().map(str::to_owned));
        let idle = role.is_idle().map(|is_idle| is_idle.to_string());
        let values = [row.nanoseconds, row.count];
        if sink.is_congested() {
            let labels = labels_of([(WAIT_KIND, kind.clone()), (IDLE, idle), (TASK, task.clone())], sink);
            let length = if row.is_single { row.nanoseconds } else { 0 };
            let shed = Row { length, frame: Some(marker), ..Row::new(self.short, row.at, labels, &values) };
            return sink.shed(shed);
        }
        let stack = stack.unwrap_or_else(|| Unwound { frames: vec![marker], end: StackEnd::Unstated });
        let labels =
            [(WAIT_KIND, kind), (WAIT_OBJECT, cause.object), (IDLE, idle), (WAKER, waker), (TASK, task)];
        let labels = labels_of(labels, sink);
        let series = if row.is_single { self.single } else { self.short };
        sink.write(Row::new(series, row.at, labels, &values), &stack);
    }
}

pub fn labels_of<const N: usize>(labels: [(&str, Option<String>); N], sink: &mut Sink) -> LabelsId {
    let labels: Vec<_> =
        labels.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
    sink.labels(&labels)
}
