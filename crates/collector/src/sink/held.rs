//! Holds back CPU samples and single waits, for a source that labels them by what happens later.
//!
//! Invariant: a row that is held has been weighed and unwound, and only waits to be written. Whoever
//! takes it must release it.

use std::rc::Rc;

use farprof_capture::{Moment, Unwound};
use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::threading::SINGLE_WAITS;
use farprof_wire::{LabelsId, LossKind, Sample, SeriesId, ThreadId};
use rustc_hash::FxHashMap;

use super::coarse::Key;
use super::{Row, Sink};

/// Labels as text, which outlast their segment.
pub type Labels = Rc<[(String, String)]>;

#[derive(Debug, Clone)]
pub struct HeldRow {
    pub series: SeriesId,
    pub at: Moment,
    pub thread: ThreadId,
    pub labels: Labels,
    /// Nanoseconds, then a count.
    pub values: [u64; 2],
    pub stack: Unwound,
    /// Otherwise it is CPU time.
    pub is_wait: bool,
}

#[derive(Default)]
pub(super) struct Held {
    rows: Vec<HeldRow>,
    /// A new segment numbers its labels afresh, so the text goes by both.
    labels: FxHashMap<LabelsId, (u32, Labels)>,
}

impl Held {
    pub fn note_labels(&mut self, segment: u32, id: LabelsId, labels: &[(String, String)]) {
        if self.labels.get(&id).is_none_or(|known| known.0 != segment) {
            self.labels.insert(id, (segment, labels.into()));
        }
    }
}

impl Sink {
    /// From now on, those rows are written only through [`Self::take_held`].
    pub fn hold_rows(&mut self) {
        self.held = Some(Held::default());
    }

    pub fn take_held(&mut self) -> Vec<HeldRow> {
        self.held.as_mut().map(|held| std::mem::take(&mut held.rows)).unwrap_or_default()
    }

    /// `None` unless this series is held back. Otherwise, whether it is of waits.
    pub(super) fn holds(&self, series: SeriesId) -> Option<bool> {
        self.held.as_ref()?;
        let (series, _) = self.series.iter().find(|(_, id)| *id == series)?;
        match &series.metrics[..] {
            [_, _] if series.name == SINGLE_WAITS => Some(true),
            [time, count] if time.name == CPU_TIME && count.name == SAMPLES => Some(false),
            _ => None,
        }
    }

    pub(super) fn hold(
        &mut self,
        Row { series, at, labels, values, .. }: Row,
        stack: Unwound,
        is_wait: bool,
    ) {
        let thread = self.thread(at.pid, at.tid);
        let Some(held) = &mut self.held else { return };
        let labels = held.labels.get(&labels).map(|known| known.1.clone()).unwrap_or_default();
        held.rows.push(HeldRow {
            series,
            at,
            thread,
            labels,
            values: [values[0], values[1]],
            stack,
            is_wait,
        });
    }

    /// Writes a row at once, for a thread that may have ended or run another program since.
    pub fn write_late(&mut self, row: Row, thread: ThreadId, stack: &Unwound) {
        let Row { series, at, labels, values, .. } = row;
        let key = Key { series, thread, labels };
        if self.is_congested() && self.coarse.has_room_for(key) && row.length == 0 {
            self.coarse.add(key, self.unsampled, at.time..at.time, values);
            return self.lose(LossKind::Shed, 1);
        }
        let stack = self.intern(stack);
        let sample = Sample { time: at.time, thread, cpu: at.cpu, stack, labels, inferred_frames: 0 };
        self.write_total(series, sample, values);
    }
}
