//! Where every source puts its data: rows of samples, notes and losses. The sink unwinds stacks,
//! decides what to shed under overload, and sends chunks to the supervisor about once a second.
//!
//! | File | Has |
//! |---|---|
//! | `definitions.rs` | The series, labels, threads and stacks that rows refer to |
//! | `rows.rs` | Writing rows, and the one policy for overload |
//! | `held.rs` | Rows that wait for the span that they are in |
//! | `stacks.rs` | Unwinding |

mod coarse;
mod definitions;
mod held;
mod rows;
mod stacks;
#[cfg(test)]
pub mod tests;
mod thinning;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use farprof_capture::perf::SampleScratch;
use farprof_capture::{Capture, Tasks};
use farprof_log::info;
use farprof_runtimes::Runtimes;
use farprof_sys::clock::{self, RunClock, SECOND};
use farprof_unwind::{Arch, Walker};
use farprof_wire::collector::{FromCollector, Plan};
use farprof_wire::{
    Doubt, Frame, Gauge, LossKind, MAX_STACK_FRAMES, Module, ModuleKind, Note, Record, Series, SeriesId,
};

use self::coarse::Coarse;
pub use self::definitions::{DOMAIN_MARK, Task, TaskFinder, Tasked};
pub use self::held::HeldRow;
pub use self::rows::Row;
pub use self::thinning::Keep;
use self::thinning::Thinning;
use crate::budget::pinned::RingBudget;
use crate::notes::Notes;
use crate::output::Output;
use crate::processes::Processes;
use crate::processes::debug_tables::DebugTables;
use crate::processes::files::Files;
use crate::symbolizer::SymbolizerHandle;

/// A cut link loses at most this much, and the names of as much again.
const FLUSH_INTERVAL: u64 = SECOND;

pub struct Sink {
    capture: Capture,
    scratch: SampleScratch,
    files: Files,
    runtimes: Rc<RefCell<Runtimes>>,
    task_finder: Option<Box<dyn TaskFinder>>,
    series: Vec<(Series, SeriesId)>,
    /// The frame `[unsampled]`.
    unsampled: Frame,
    /// The frame `[not recorded]`, once it is in use.
    not_recorded: Option<Frame>,
    clock: RunClock,
    ring_budget: RingBudget,
    symbolizer: SymbolizerHandle,
    output: Output,
    next_flush: u64,
    segment_length: Option<u64>,
    segment_end: u64,
    thinning: Thinning,
    coarse: Coarse,
    held: Option<held::Held>,
    losses: BTreeMap<LossKind, u64>,
    notes: Notes,
    /// They wait here for the next flush, so that `Started` can go first.
    run_records: Vec<Record>,
}

impl Sink {
    pub fn new(plan: &Plan, clock: RunClock, symbolizer: SymbolizerHandle, output: Output) -> Self {
        let walker =
            Walker { code_mask: crate::arch::code_mask(), ..Walker::new(Arch::NATIVE, MAX_STACK_FRAMES) };
        let kernel = Module { kind: ModuleKind::Kernel, path: "[kernel]".to_owned(), build_id: Vec::new() };
        let mut capture = Capture::new(walker, kernel.clone(), true);
        capture.shrink_tables(farprof_sys::table_halvings());
        capture.has_stale_stack_pointers = farprof_sys::stale_stack_pointer::is_stale_in_system_calls();
        info!("stack pointers are stale in system calls: {}", capture.has_stale_stack_pointers);
        let runtimes = Runtimes::new(clock, plan.knobs.interpreter_frames, &mut capture.writer);
        let segment_length = plan.segment_seconds.map(|seconds| ((seconds * 1e9) as u64).max(1));
        Self {
            files: Files::new(capture.kernel, kernel, DebugTables::new(&plan.naming, output.clone())),
            unsampled: capture.marker("[unsampled]"),
            not_recorded: None,
            capture,
            scratch: SampleScratch::default(),
            runtimes: Rc::new(RefCell::new(runtimes)),
            task_finder: None,
            series: Vec::new(),
            clock,
            ring_budget: RingBudget::for_this_machine(),
            symbolizer,
            output,
            next_flush: 0,
            segment_length,
            segment_end: segment_length.unwrap_or(u64::MAX),
            thinning: Thinning::new(),
            coarse: Coarse::default(),
            held: None,
            losses: BTreeMap::new(),
            notes: Notes::default(),
            run_records: Vec::new(),
        }
    }

    /// Set-up is over: this is time zero.
    pub fn begin(&mut self) {
        self.clock.start();
        self.run_records.insert(0, Record::Started { unix_ns: clock::unix() });
    }

    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    pub fn clock(&self) -> RunClock {
        self.clock
    }

    pub fn ring_budget(&self) -> RingBudget {
        self.ring_budget.clone()
    }

    pub fn tasks(&self) -> &Tasks {
        &self.capture.tasks
    }

    pub fn processes(&mut self) -> Processes<'_> {
        Processes::new(&mut self.capture, &mut self.files, &self.runtimes, &mut self.notes)
    }

    /// Sends a message to the supervisor at once.
    pub fn tell(&self, message: FromCollector) {
        self.output.send(message);
    }

    /// Adds a record about the whole run.
    pub fn run_record(&mut self, record: Record) {
        self.run_records.push(record);
    }

    /// Adds a record that is kept or dropped with the samples around it.
    pub fn segment_record(&mut self, record: Record) {
        self.capture.writer.record(record);
    }

    pub fn gauge(&mut self, gauge: Gauge) {
        self.segment_record(Record::Gauge(gauge));
    }

    /// Says in the summary, once, something that limits trust in the profile.
    #[track_caller]
    pub fn warn(&mut self, text: String) {
        self.note(Note { doubt: Doubt::Totals, text });
    }

    /// The same, where it leaves the totals right: see [`Doubt::Detail`].
    #[track_caller]
    pub fn warn_of_detail(&mut self, text: String) {
        self.note(Note { doubt: Doubt::Detail, text });
    }

    /// Says in the summary, once, something that helps to read the profile.
    #[track_caller]
    pub fn explain(&mut self, text: String) {
        self.note(Note { doubt: Doubt::Nothing, text });
    }

    #[track_caller]
    pub fn note(&mut self, note: Note) {
        self.notes.add(note);
    }

    pub fn lose(&mut self, kind: LossKind, count: u64) {
        *self.losses.entry(kind).or_default() += count;
    }

    pub fn next_flush(&self) -> u64 {
        if self.capture.writer.is_full() { 0 } else { self.next_flush.min(self.segment_end) }
    }

    /// Whether a flush at `time` ends a segment, which may then be read without the next.
    pub fn ends_segment(&self, time: u64) -> bool {
        time >= self.segment_end || self.capture.writer.is_full()
    }

    pub fn flush(&mut self) {
        let now = self.now();
        let on_schedule = now >= self.segment_end;
        let end_segment = self.ends_segment(now);
        self.gather_notes(false, on_schedule);
        self.send(now, end_segment);
        if end_segment {
            self.capture.writer.record(Record::SegmentStart { time: now });
        }
        if let Some(length) = self.segment_length.filter(|_| on_schedule) {
            self.segment_end = (now / length + 1) * length;
        }
        self.next_flush = now + FLUSH_INTERVAL;
    }

    /// `End` goes last, so a result that has it has all its names too.
    pub fn finish(mut self, end: u64) {
        self.capture.release_held();
        self.gather_notes(true, true);
        self.send(end, false);
        self.symbolizer.finish();
        let end = Record::seal(farprof_wire::RUN_SEGMENT, &[Record::End { time: end }]);
        self.output.send(FromCollector::Chunk(end));
        // Freeing the tables and unmapping the files would only delay the summary.
        std::mem::forget((self.capture, self.files));
    }

    fn gather_notes(&mut self, is_last: bool, counts_left_out: bool) {
        for note in self.runtimes.borrow_mut().tick(&self.capture.tasks, is_last) {
            self.notes.add(note);
        }
        self.run_records.extend(self.notes.take().into_iter().map(Record::Note));
        if counts_left_out {
            self.run_records.extend(self.notes.counts(is_last).into_iter().map(Record::Note));
        }
    }

    fn send(&mut self, time: u64, end_segment: bool) {
        self.coarse.write(&mut self.capture.writer);
        for record in self.run_records.drain(..) {
            self.capture.writer.run_record(record);
        }
        for (kind, count) in std::mem::take(&mut self.losses).into_iter().filter(|(_, count)| *count > 0) {
            info!("lost {count}: {kind:?}");
            self.capture.writer.record(Record::Loss { time, kind, count });
        }
        let mut flushed = self.capture.flush(end_segment);
        let names = self.runtimes.borrow_mut().names(&flushed);
        for chunk in flushed.chunks.drain(..).chain(names) {
            self.output.send(FromCollector::Chunk(chunk));
        }
        self.files.hand_over(&flushed.new_frames, &self.symbolizer);
        self.symbolizer.name(&flushed, self.runtimes.borrow_mut().take_sources());
    }
}
