//! One thread's tasks and frames: which task it was in at each time, and the spans to write.
//!
//! Invariant: the rows of a name add up to its spans' time and count, however many there are.

use std::collections::VecDeque;

use farprof_shm::itt::{MAX_DEPTH, Span};
use rustc_hash::FxHashMap;

use crate::MILLISECOND;
use crate::budget::overhead::Allowance;
use crate::sink::Task;

/// Shorter spans have rows of their own only within the budget.
const LONG: u64 = MILLISECOND;
/// Past the budget, a row adds up the spans of this long a time, or longer if there are many names.
const MIN_SLICE: u64 = 10 * MILLISECOND;
const SLICE_A_NAME: u64 = 200_000;
const MAX_OPEN: usize = 4 * MAX_DEPTH as usize;
/// The loop takes whole tasks many times a second, unless it is stuck.
const MAX_WHOLE: usize = 1 << 21;
const NO_TASK: u32 = u32::MAX;

/// What pairs a span's end with its start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    Depth(u32),
    Key(Span, u64),
}

struct Open {
    pairing: Pairing,
    name: u32,
    begin: u64,
    written_until: u64,
    is_counted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SpanRow {
    pub pid: u32,
    pub tid: u32,
    pub is_frame: bool,
    pub name: u32,
    pub time: u64,
    pub nanoseconds: u64,
    /// Zero for a later part of a span.
    pub count: u64,
    /// Otherwise it adds up short spans from its time on.
    pub is_single: bool,
}

/// What all threads add to.
#[derive(Default)]
pub struct Rows {
    pub rows: Vec<SpanRow>,
    /// How many more short spans may have rows of their own.
    pub budget: Allowance,
    /// Since when, or `None` during a pause.
    pub recording_since: Option<u64>,
    pub lost: u64,
    /// Where tasks are timed as spans: those that have ended, and how many more there was no room for.
    pub whole: Option<(Vec<Task>, u64)>,
}

pub struct ThreadSpans {
    pub pid: u32,
    pub tid: u32,
    open: Vec<Open>,
    /// Each time that the innermost task changed, with the new one.
    history: VecDeque<(u64, u32)>,
    sums: FxHashMap<(u32, bool), SpanRow>,
}

impl Pairing {
    fn span(self) -> Span {
        if let Self::Key(span, _) = self { span } else { Span::Task }
    }
}

impl ThreadSpans {
    pub fn new(pid: u32, tid: u32) -> Self {
        Self { pid, tid, open: Vec::new(), history: VecDeque::new(), sums: FxHashMap::default() }
    }

    #[inline]
    pub fn begin(&mut self, pairing: Pairing, name: u32, time: u64, rows: &mut Rows) {
        match pairing {
            Pairing::Depth(depth) => self.drop_unended(depth),
            // An event that is started again was only a tick, and a frame goes on.
            Pairing::Key(Span::Event, _) => self.open.retain(|open| open.pairing != pairing),
            Pairing::Key(Span::Frame, _) if self.open.iter().any(|open| open.pairing == pairing) => return,
            Pairing::Key(..) => {}
        }
        if self.open.len() >= MAX_OPEN {
            rows.lost += 1;
            return;
        }
        self.open.push(Open { pairing, name, begin: time, written_until: time, is_counted: false });
        if pairing.span() == Span::Task {
            self.note_task(time, name);
        }
    }

    /// Returns whether this thread had begun it.
    #[inline]
    pub fn end(&mut self, pairing: Pairing, time: u64, rows: &mut Rows) -> bool {
        if let Pairing::Depth(depth) = pairing {
            self.drop_unended(depth + 1);
        }
        let place = self.open.iter().rposition(|open| open.pairing == pairing);
        if let Some(place) = place {
            self.write(place, time, rows);
            self.note_whole(place, time, rows);
            self.open.remove(place);
        }
        if pairing.span() == Span::Task {
            let innermost = self.open.iter().rfind(|open| open.pairing.span() == Span::Task);
            self.note_task(time, innermost.map_or(NO_TASK, |open| open.name));
        }
        place.is_some()
    }

    /// A task that began before the recording did, or is nested in one of its name, is no span.
    #[inline]
    fn note_whole(&self, place: usize, end: u64, rows: &mut Rows) {
        let (Some((whole, lost)), open) = (&mut rows.whole, &self.open[place]) else { return };
        let is_nested = |open: &Open| matches!(open.pairing, Pairing::Depth(_));
        if rows.recording_since.is_none_or(|since| open.begin < since)
            || is_nested(open)
                && self.open[..place].iter().any(|outer| is_nested(outer) && outer.name == open.name)
        {
            return;
        }
        if whole.len() < MAX_WHOLE {
            whole.push(self.task(open, end));
        } else {
            *lost += 1;
        }
    }

    fn task(&self, open: &Open, end: u64) -> Task {
        Task { pid: self.pid, tid: self.tid, name: open.name, during: open.begin..end.max(open.begin) }
    }

    pub fn open_tasks(&self) -> impl Iterator<Item = Task> {
        self.open.iter().map(|open| self.task(open, u64::MAX))
    }

    /// Forgets the nested tasks from `depth` on, whose ends were lost.
    #[inline]
    fn drop_unended(&mut self, depth: u32) {
        while let Some(place) = self.open.iter().rposition(|open| matches!(open.pairing, Pairing::Depth(_)))
            && matches!(self.open[place].pairing, Pairing::Depth(open) if open >= depth)
        {
            self.open.remove(place);
        }
    }

    #[inline]
    fn note_task(&mut self, time: u64, name: u32) {
        let last = self.history.back().copied().unwrap_or((0, NO_TASK));
        if last.1 != name {
            self.history.push_back((time.max(last.0), name));
        }
    }

    /// Writes what is left of an open span, up to `end`.
    #[inline]
    fn write(&mut self, place: usize, end: u64, rows: &mut Rows) {
        let open = &mut self.open[place];
        let Some(since) = rows.recording_since.filter(|since| end >= *since) else { return };
        let time = std::mem::replace(&mut open.written_until, end).max(since);
        let row = SpanRow {
            pid: self.pid,
            tid: self.tid,
            is_frame: open.pairing.span() == Span::Frame,
            name: open.name,
            time,
            nanoseconds: end.saturating_sub(time),
            count: u64::from(!std::mem::replace(&mut open.is_counted, true)),
            is_single: true,
        };
        if row.nanoseconds >= LONG || rows.budget.has(1) {
            rows.budget.spend(rows.budget.has(1).into());
            return rows.rows.push(row);
        }
        let slice = MIN_SLICE.max(SLICE_A_NAME * self.sums.len() as u64);
        let empty = SpanRow { nanoseconds: 0, count: 0, is_single: false, ..row };
        let sum = self.sums.entry((row.name, row.is_frame)).or_insert(empty);
        if time.saturating_sub(sum.time) > slice {
            rows.rows.push(std::mem::replace(sum, empty));
        }
        sum.nanoseconds += row.nanoseconds;
        sum.count += row.count;
    }

    /// Writes the sums, and the part so far of each span that has lasted `age` at `time`.
    pub fn settle(&mut self, time: u64, age: u64, rows: &mut Rows) {
        for place in 0..self.open.len() {
            let open = &self.open[place];
            if open.pairing.span() != Span::Event && open.written_until.saturating_add(age) < time {
                self.write(place, time, rows);
            }
        }
        rows.rows.extend(self.sums.drain().map(|(_, sum)| sum));
    }

    /// Records were lost. Any open span's end may be among them, so none may be taken to go on.
    pub fn abandon_open(&mut self) {
        self.open.clear();
        self.note_task(0, NO_TASK);
    }

    /// The thread has ended.
    pub fn close(&mut self, time: u64, rows: &mut Rows) {
        self.settle(time, 0, rows);
        self.open.clear();
        self.note_task(time, NO_TASK);
    }

    pub fn task_at(&self, time: u64) -> Option<u32> {
        let last = self.history.partition_point(|change| change.0 <= time).checked_sub(1)?;
        Some(self.history[last].1).filter(|name| *name != NO_TASK)
    }

    pub fn remembered(&self) -> usize {
        self.history.len()
    }

    /// Keeps at most `most` changes, and none that only earlier times need.
    pub fn forget_before(&mut self, time: u64, most: usize) {
        let unneeded = self.history.partition_point(|change| change.0 <= time).saturating_sub(1);
        self.history.drain(..unneeded.max(self.history.len().saturating_sub(most)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn recording(budget: u64) -> (ThreadSpans, Rows) {
        (
            ThreadSpans::new(1, 1),
            Rows { budget: Allowance::new(0, budget), recording_since: Some(0), ..Rows::default() },
        )
    }

    #[test]
    fn a_lost_end_does_not_leave_its_task_open() {
        let (mut thread, mut rows) = recording(9);
        thread.begin(Pairing::Depth(0), 1, 10, &mut rows);
        thread.begin(Pairing::Depth(1), 2, 20, &mut rows);
        thread.end(Pairing::Depth(0), 40, &mut rows);
        assert_eq!([5, 15, 25, 45].map(|time| thread.task_at(time)), [None, Some(1), Some(2), None]);
        assert_eq!(rows.rows.iter().map(|row| (row.name, row.nanoseconds)).collect::<Vec<_>>(), [(1, 30)]);
    }

    #[test]
    fn a_span_counts_for_the_part_outside_a_pause() {
        let (mut thread, mut rows) = recording(9);
        thread.begin(Pairing::Key(Span::Frame, 7), 1, 10, &mut rows);
        thread.settle(20, 0, &mut rows);
        rows.recording_since = Some(90);
        thread.end(Pairing::Key(Span::Frame, 7), 95, &mut rows);
        let found: Vec<_> = rows.rows.iter().map(|row| (row.time, row.nanoseconds, row.count)).collect();
        assert_eq!((found, thread.task_at(15)), (vec![(10, 10, 1), (90, 5, 0)], None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn totals_are_exact_whatever_the_budget(
            steps in prop::collection::vec((0..5u32, 1..2 * MILLISECOND), 0..300),
            budget in 0..50u64,
        ) {
            let (mut thread, mut rows) = recording(budget);
            let (mut time, mut open, mut expected) = (0, Vec::new(), [(0, 0); 2]);
            for (step, length) in steps {
                match step {
                    0 | 1 => {
                        thread.begin(Pairing::Depth(open.len() as u32), step, time, &mut rows);
                        open.push(step);
                        expected[step as usize].1 += 1;
                    }
                    2 | 3 if open.pop().is_some() => _ = thread.end(Pairing::Depth(open.len() as u32), time, &mut rows),
                    _ => thread.settle(time, MILLISECOND, &mut rows),
                }
                for name in &open { expected[*name as usize].0 += length; }
                prop_assert_eq!(thread.task_at(time), open.last().copied());
                time += length;
            }
            thread.close(time, &mut rows);
            let mut found = [(0, 0); 2];
            for row in rows.rows {
                let sum = &mut found[row.name as usize];
                *sum = (sum.0 + row.nanoseconds, sum.1 + row.count);
            }
            prop_assert_eq!(found, expected);
        }
    }
}
