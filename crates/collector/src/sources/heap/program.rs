//! One program that has the shim: takes in its records, and writes out its figures.

use farprof_shm::Record;
use farprof_shm::heap::{Aside, kind};

use farprof_wire::Frame;
use farprof_wire::memory as names;
use rustc_hash::FxHashMap;

use super::ledger::{Amount, Freed, Ledger, Origin, Row};
use super::peak_error::PeakError;

use super::rows::{LiveSeries, Rows, Tables, apportion, calibrate};

use crate::SECOND;
use crate::memory::labels::{BlockKind, Task, size_class};
use crate::memory::series::Reading;
use crate::preloaded::process::{ShimProcess, ShimThread};
use crate::sink::Sink;

/// Scaling fewer samples than this to the exact totals would bias them, so their rows wait for more.
const ENOUGH_SAMPLES: u64 = 100;
const LONGEST_WAIT: u64 = 5 * SECOND;
/// No address space is larger.
const MAX_SIZE: u64 = 1 << 56;

/// By the name of the process.
pub type PeakErrors = FxHashMap<String, PeakError>;

/// What a lane's records leave for the next ones.
#[derive(Default)]
pub struct Writing {
    thread: ShimThread,
    task: Task,
    freed: Option<(u64, Freed)>,
    moving: Option<(u64, u64, Origin)>,
}

pub struct Program {
    pub process: ShimProcess,
    /// The recorded blocks that turned out to have been freed past the shim.
    pub unseen_frees: u64,
    /// Set once the shim has stopped recording in it. Its live blocks are then unknown.
    pub aside: Option<Aside>,
    /// Whether it came after many of its name, and so is sampled coarsely.
    is_repeat: bool,
    pub is_in_checkpoint: bool,
    pub ledger: Ledger,
    tables: Tables,
    /// The exact bytes and calls that no row has yet: of the calls that were subject to sampling, and of
    /// those whose records were lost.
    pub counted: [u64; 2],
    pub lost: [u64; 2],
    last_levels: [Reading; 2],
}

/// Programs that run many times under one name may each have too few samples to scale. Their exact totals
/// are pooled, and shared out in proportion to their estimates.
pub fn pool_totals(programs: &mut [Program]) {
    let mut pools = FxHashMap::<&str, Vec<_>>::default();
    for Program { process, is_repeat, ledger, counted, lost, .. } in programs {
        if *is_repeat && ledger.samples < ENOUGH_SAMPLES {
            pools.entry(&process.name).or_default().push((&ledger.rows, counted, lost));
        }
    }
    for mut pool in pools.into_values() {
        for figure in 0..2 {
            let sums = |rows: &[Row]| {
                rows.iter().fold((0.0, 0.0), |sums, row| {
                    (sums.0 + row.estimated[figure], sums.1 + row.variance[figure])
                })
            };
            let estimates: Vec<_> = pool.iter().map(|(rows, ..)| sums(rows)).collect();
            if estimates.iter().any(|(estimate, _)| *estimate > 0.0) {
                let mut left =
                    pool.iter().fold(0, |total, (_, counted, _)| counted[figure].saturating_add(total));
                for ((_, counted, _), share) in
                    pool.iter_mut().zip(calibrate(left, estimates.iter().copied()))
                {
                    counted[figure] = share;
                    left -= share;
                }
                pool[0].2[figure] = left.saturating_add(pool[0].2[figure]);
            }
        }
    }
}

impl Program {
    /// From the first record of one of its threads.
    pub fn new(record: Record, unknown: Frame, sink: &mut Sink) -> Self {
        Self {
            unseen_frees: 0,
            aside: None,
            process: ShimProcess::new(record, unknown, &[], sink),
            is_repeat: record.word(8) != 0,
            is_in_checkpoint: false,
            ledger: Ledger::default(),
            tables: Tables::default(),
            counted: [0; 2],
            lost: [0; 2],
            last_levels: Default::default(),
        }
    }

    #[inline]
    pub fn take(&mut self, record: Record, lane: &mut Writing, sink: &mut Sink) {
        let (address, size) = (record.word(0), record.word(1).min(MAX_SIZE));
        match record.kind {
            kind::ALLOCATE => {
                let origin = self.origin(record, lane, BlockKind::Heap, size);
                self.tables.interval = self.tables.interval.max(record.word(2) as u32);
                self.ledger.allocate(address, origin, size, record.word(2) as u32);
            }
            kind::FREE | kind::FREE_AT_ONCE => {
                let block = self.ledger.free(address, record.kind == kind::FREE_AT_ONCE);
                lane.freed = block.map(|block| (address, block));
            }
            kind::TIME => {
                let task = sink.task_at_own_time(lane.thread.tid, record.word(0));
                lane.task = self.tables.labels.task(task);
            }
            kind::FREED_UNSEEN | kind::KEEP | kind::MAP | kind::UNMAP | kind::MOVE_FROM | kind::MOVE_TO => {
                self.take_rare(record, lane)
            }
            _ => self.process.take(record, &mut lane.thread, &mut self.tables.stacks, sink),
        }
    }

    /// For a record that has a stack.
    #[inline(always)]
    fn origin(&mut self, record: Record, lane: &Writing, kind: BlockKind, size: u64) -> Origin {
        let stack = self.process.stack_of(record, &lane.thread, &mut self.tables.stacks);
        Origin { stack, thread: lane.thread.id, task: lane.task, kind, size_class: size_class(size) }
    }

    #[cold]
    fn take_rare(&mut self, record: Record, lane: &mut Writing) {
        let address = record.word(0);
        let length = record.word(1).min(MAX_SIZE);
        // The kernel deals in whole pages.
        let pages =
            address..address.saturating_add(length.next_multiple_of(rustix::param::page_size() as u64));
        match record.kind {
            kind::FREED_UNSEEN => self.unseen_frees += u64::from(self.ledger.free(address, false).is_some()),
            kind::KEEP => {
                let freed = lane.freed.take().filter(|(freed, _)| *freed == address);
                if let Some((_, block)) = freed {
                    self.ledger.restore(address, block);
                }
            }
            kind::MAP => {
                // An allocator's background threads map memory too.
                let origin = self.origin(record, lane, BlockKind::Mapped, length);
                if self
                    .tables
                    .stacks
                    .innermost(origin.stack)
                    .is_none_or(|frame| Some(frame.module) != self.process.allocator)
                {
                    self.ledger.map(address, origin, length, true);
                }
            }
            kind::UNMAP => _ = self.ledger.unmap(pages),
            kind::MOVE_FROM => lane.moving = self.ledger.unmap(pages).map(|origin| (address, length, origin)),
            kind::MOVE_TO => match lane.moving.take() {
                Some((start, old_length, origin)) if length == 0 => {
                    self.ledger.map(start, origin, old_length, false)
                }
                Some(_) => {
                    let origin = self.origin(record, lane, BlockKind::Mapped, length);
                    self.ledger.map(address, origin, length, true);
                }
                None => {}
            },
            _ => {}
        }
    }

    /// Writes the highest levels of the interval that ends at `time`.
    pub fn write_levels(&mut self, time: u64, sink: &mut Sink) {
        self.ledger.catch_up();
        let levels =
            [(names::HEAP_BYTES, &mut self.ledger.heap), (names::MMAP_BYTES, &mut self.ledger.mapped)];
        for ((name, level), last) in levels.into_iter().zip(&mut self.last_levels) {
            let value = level.take_highest();
            last.write(name, self.process.pid, time, if self.aside.is_some() { 0 } else { value }, sink);
        }
    }

    /// Writes the levels of its last interval, which began at `start`, and ends them. The program that
    /// `follows` it through an exec has the same gauges, and carries them on.
    pub fn end_levels(&mut self, start: u64, follows: Option<&mut Self>, sink: &mut Sink) {
        let end = if follows.is_some() { start } else { sink.now() };
        self.write_levels(start, sink);
        (self.ledger.heap, self.ledger.mapped) = Default::default();
        self.write_levels(end, sink);
        if let Some(next) = follows {
            next.last_levels = Default::default();
        }
    }

    /// With `all`, nothing is held back.
    pub fn write_allocated(&mut self, rows: &mut Rows, all: bool, sink: &mut Sink) {
        let (now, ledger) = (sink.now(), &mut self.ledger);
        let is_recent = ledger.rows.first().is_some_and(|row| row.time + LONGEST_WAIT > now);
        if !all && is_recent && (1..ENOUGH_SAMPLES).contains(&ledger.samples) {
            return;
        }
        self.counted =
            rows.write_allocated(&std::mem::take(&mut ledger.rows), self.counted, &mut self.tables, sink);
        let had_samples = std::mem::take(&mut ledger.samples) > 0;
        rows.write_unsampled(std::mem::take(&mut self.lost), self.process.first_thread, ledger.now, sink);
        if all || had_samples {
            rows.write_unsampled(
                std::mem::take(&mut self.counted),
                self.process.first_thread,
                ledger.now,
                sink,
            );
        }
    }

    fn write_peak(
        &mut self,
        rows: &mut Rows,
        series: LiveSeries,
        earliest: u64,
        errors: &mut PeakErrors,
        sink: &mut Sink,
    ) -> u64 {
        self.ledger.catch_up();
        let (time, shares) = (self.ledger.peak_time.max(earliest), self.ledger.at_peak().collect::<Vec<_>>());
        let gaps = self.ledger.peak_gaps();
        let more =
            if gaps == [0.0; 2] { 0 } else { errors.entry(self.process.name.clone()).or_default().add(gaps) };
        let has_samples = shares.iter().any(|(_, amount)| amount.variance > 0);
        let weights =
            shares.iter().map(|(_, amount)| if has_samples { amount.variance } else { amount.bytes } as f64);
        let amounts = shares.iter().zip(apportion(more, weights)).map(|(&(origin, amount), more)| {
            (origin, time, Amount { variance: amount.variance.saturating_add(more), ..amount })
        });
        rows.write_live(series.peak, amounts, &mut self.tables, sink)
    }

    /// Writes its peak and its live blocks so far, no earlier than `earliest`. Returns how many rows.
    pub fn write_provisional(
        &mut self,
        rows: &mut Rows,
        earliest: u64,
        errors: &mut PeakErrors,
        sink: &mut Sink,
    ) -> u64 {
        let (series, now) = (rows.provisional, self.ledger.now.max(earliest));
        let peak_rows = self.write_peak(rows, series, earliest, errors, sink);
        let amounts =
            self.ledger.live().filter(|_| self.aside.is_none()).map(|(origin, amount)| (origin, now, amount));
        peak_rows + rows.write_live(series.leaked, amounts, &mut self.tables, sink)
    }

    /// Writes all that is left to say of it. Each leak has the time of its allocation.
    /// `misses_calls` says that the run lacks calls which belong to no program that the shim saw.
    pub fn settle(
        mut self,
        misses_calls: bool,
        rows: &mut Rows,
        earliest: u64,
        errors: &mut PeakErrors,
        sink: &mut Sink,
    ) {
        let series = rows.settled;
        self.write_allocated(rows, true, sink);
        if misses_calls || self.aside.is_some() || self.process.has_own_malloc {
            rows.write_unrecorded(self.process.first_thread, self.ledger.now.max(earliest), sink);
        }
        self.write_peak(rows, series, earliest, errors, sink);
        let amounts = self.ledger.live_by_birth().filter(|_| self.aside.is_none());
        rows.write_live(series.leaked, amounts, &mut self.tables, sink);
        self.process.forget(sink);
    }
}
