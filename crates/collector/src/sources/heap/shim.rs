//! Reads the lanes of the programs that have loaded the heap shim.

use std::sync::atomic::Ordering::Relaxed;

use farprof_shm::heap::{Aside, Sampling, kind};
use farprof_shm::{Reader, Shared};
use farprof_wire::collector::Plan;
use farprof_wire::{Frame, LossKind};
use rustc_hash::FxHashMap;

use super::coverage::Tracked;

use super::program::{PeakErrors, Program, Writing, pool_totals};
use super::rows::Rows;
use crate::preloaded::merge::Merge;
use crate::preloaded::{has_own_filter, process};
use crate::sink::Sink;

use crate::{MILLISECOND, SECOND};

/// How often to look for programs that have ended, and how much longer for each program.
const REAP_INTERVAL: u64 = 10 * MILLISECOND;
const REAP_INTERVAL_A_PROGRAM: u64 = MILLISECOND;
/// Live memory is written out anew after a tenth of the run so far, within these bounds, and
/// later still if that would be more rows a second than this.
const CHECKPOINT_INTERVAL: std::ops::RangeInclusive<u64> = SECOND / 2..=10 * SECOND;
const CHECKPOINT_ROWS_A_SECOND: u64 = 500;

const STAMP_BITS: u32 = 52;

#[derive(Default)]
struct Lane {
    /// The key of its program, or zero.
    owner: u64,
    writing: Writing,
    /// Its totals, as last read.
    totals: [u64; 5],
}

/// Launched programs share one. Each process that is joined has its own, with its children.
struct Segment {
    shared: &'static Shared,
    readers: Vec<Reader>,
    /// One for each reader.
    lanes: Vec<Lane>,
}

impl Segment {
    fn each_lane(&mut self) -> impl Iterator<Item = (&mut Reader, &mut Lane)> {
        self.readers.iter_mut().zip(&mut self.lanes)
    }
}

pub struct Shim {
    segments: Vec<Segment>,
    pub sampling: Sampling,
    peak_errors: PeakErrors,
    /// The processes in which the shim has stepped aside, until the next rung takes them.
    pub given_up: Vec<u32>,
    pub has_stepped_aside: bool,
    /// Whether some program's calls, or those of one of its allocators, are known to be missing.
    pub misses_calls: bool,
    programs: FxHashMap<u64, Program>,
    /// Programs that are gone, and are written out at the next tick.
    ended: Vec<Program>,
    /// If the shim is known to miss the allocator, its metrics are defined only once it has data, since
    /// their zeros would mislead.
    rows: Option<Rows>,
    unknown: Frame,
    /// The time that new records get.
    last_turn: u64,
    next_reap: u64,
    interval_start: u64,
    pub paused: bool,
    /// Where a run is cut into parts, each must hold the live memory, within its own time.
    is_segmented: bool,
    segment: (u32, u64),
    next_checkpoint: u64,
    /// Whether any call has been reported, and whether any was subject to sampling.
    pub has_data: bool,
    pub has_sampled: bool,
    pub has_paused: bool,
}

fn why(reason: Aside) -> &'static str {
    match reason {
        Aside::Filter => {
            "since it has a seccomp filter, or may have one, that could forbid the shim's system calls"
        }
        Aside::Limit => "since its limit on address space or data leaves too little room",
        Aside::Sanitizer => "since it has a sanitizer, which must have malloc to itself",
        Aside::Bypassed => "since a library that it opened with RTLD_DEEPBIND or dlmopen has another malloc",
    }
}

impl Shim {
    pub fn new(plan: &Plan, is_blind: bool, sink: &mut Sink) -> Self {
        let sampling = match plan.knobs.sample_bytes {
            Some(bytes) => Sampling::Every(bytes.max(2).into()),
            None if plan.knobs.exact => Sampling::Exact,
            None => Sampling::Adaptive,
        };
        Self {
            segments: Vec::new(),
            sampling,
            peak_errors: PeakErrors::default(),
            given_up: Vec::new(),
            has_stepped_aside: false,
            misses_calls: is_blind,
            programs: FxHashMap::default(),
            ended: Vec::new(),
            rows: (!is_blind).then(|| Rows::new(sink)),
            unknown: sink.marker("[unknown]"),
            last_turn: 0,
            next_reap: 0,
            interval_start: 0,
            paused: plan.start_paused,
            is_segmented: plan.segment_seconds.is_some(),
            segment: (sink.segment(), 0),
            next_checkpoint: 0,
            has_data: false,
            has_sampled: false,
            has_paused: plan.start_paused,
        }
    }

    pub fn add_segment(&mut self, shared: &'static Shared) {
        shared.sampling.store(self.sampling.to_word(), Relaxed);
        shared.paused.store(self.paused.into(), Relaxed);
        self.segments.push(Segment { shared, readers: Vec::new(), lanes: Vec::new() });
    }

    pub fn all_shared(&self) -> impl Iterator<Item = &'static Shared> {
        self.segments.iter().map(|segment| segment.shared)
    }

    /// For a shim that has turned out to work after all.
    pub fn define_metrics(&mut self, sink: &mut Sink) {
        self.rows.get_or_insert_with(|| Rows::new(sink));
    }

    fn absent(&self) -> u32 {
        self.all_shared().fold(0, |reasons, shared| reasons | shared.absent.load(Relaxed))
    }

    pub fn tracked(&self) -> FxHashMap<u32, Tracked> {
        let mut tracked = FxHashMap::<u32, Tracked>::default();
        for program in self.programs.values().chain(&self.ended) {
            let Some(pid) = program.process.identity.pid() else { continue };
            let tracked = tracked.entry(pid).or_default();
            tracked.heap = tracked.heap.max(program.ledger.largest_footprint);
            tracked.mapped = tracked.mapped.max(program.ledger.most_mapped);
        }
        let lanes = self.segments.iter().flat_map(|segment| &segment.lanes);
        for pid in lanes.filter_map(|lane| self.programs.get(&lane.owner)?.process.identity.pid()) {
            tracked.entry(pid).or_default().threads += 1;
        }
        tracked
    }

    pub fn turn(&mut self, interval_start: u64, sink: &mut Sink) {
        let now = sink.now();
        self.last_turn = now;
        if interval_start > self.interval_start {
            for program in self.programs.values_mut() {
                program.write_levels(self.interval_start, sink);
            }
            self.interval_start = interval_start;
        }
        // Looked for first, so that all their records are in.
        let mut gone = Vec::new();
        if now >= self.next_reap {
            gone = self.gone();
            self.next_reap = now + REAP_INTERVAL + REAP_INTERVAL_A_PROGRAM * self.programs.len() as u64;
        }
        self.drain(sink);
        self.note_asides(sink);
        if !gone.is_empty() {
            self.count(sink);
            self.retire(gone.clone(), sink);
            let lanes = self.segments.iter_mut().flat_map(Segment::each_lane);
            for (reader, lane) in lanes.filter(|(_, lane)| lane.owner != 0 && gone.contains(&lane.owner)) {
                reader.vacate();
                *lane = Lane::default();
            }
        }
    }

    /// Moves programs to `ended`, the oldest first.
    fn retire(&mut self, mut keys: Vec<u64>, sink: &mut Sink) {
        keys.sort_unstable();
        for key in keys {
            let Some(mut program) = self.programs.remove(&key) else { continue };
            let pid = program.process.identity.pid();
            let follows =
                self.programs.values_mut().find(|next| pid.is_some() && next.process.identity.pid() == pid);
            program.end_levels(self.interval_start, follows, sink);
            self.ended.push(program);
        }
    }

    /// Says where the shim has stepped aside, and why.
    fn note_asides(&mut self, sink: &mut Sink) {
        for (reader, lane) in self.segments.iter_mut().flat_map(Segment::each_lane) {
            if let Some(reason) = Aside::each_in(reader.totals().aside.load(Relaxed)).next()
                && let Some(program) = self.programs.get_mut(&lane.owner)
                && program.aside.replace(reason).is_none()
            {
                sink.warn(format!(
                    "The heap shim stepped aside in {}, {}. Its calls and its peak are known only up to then, and \
                     its leaks are left out.",
                    program.process.name,
                    why(reason)
                ));
                (program.ledger.has_changed, self.has_stepped_aside) = (true, true);
                self.given_up.extend(program.process.identity.pid());
            }
        }
    }

    /// Whether the shim has kept out of some program, for a reason that [`Self::finish`] gives.
    pub fn has_kept_out(&self) -> bool {
        self.absent() & !(Aside::Bypassed as u32) != 0
    }

    /// The keys of the programs that have ended, or called exec.
    fn gone(&self) -> Vec<u64> {
        process::gone(self.programs.iter().map(|(key, program)| (*key, &program.process)))
    }

    /// Takes in the records so far, in the order that they were stamped.
    pub fn drain(&mut self, sink: &mut Sink) {
        (0..self.segments.len()).for_each(|segment| self.drain_segment(segment, sink));
    }

    fn drain_segment(&mut self, segment: usize, sink: &mut Sink) {
        let Segment { shared, readers, lanes } = &mut self.segments[segment];
        let mut merge = Merge::start(shared, readers, sink);
        lanes.resize_with(readers.len(), Lane::default);
        for (reader, lane) in readers.iter().zip(&*lanes) {
            // In exact mode a program often waits for us, and its spinning would take our CPU.
            if self.sampling == Sampling::Exact
                && reader.is_crowded()
                && let Some(pid) =
                    self.programs.get(&lane.owner).and_then(|program| program.process.identity.pid())
                && !has_own_filter(pid)
            {
                reader.allow_sleep();
            }
        }
        // Most records are of the same program as the one before.
        let (mut owner, mut program) = (0, None);
        while let Some((number, record)) = merge.next(readers) {
            let lane = &mut lanes[number];
            if record.kind == kind::THREAD {
                // A key is a stamp, and so unique only in its segment.
                lane.owner = record.word(0) ^ (segment as u64) << STAMP_BITS;
                let new = || Program::new(record, self.unknown, sink);
                (owner, program) = (lane.owner, Some(self.programs.entry(lane.owner).or_insert_with(new)));
            } else if lane.owner != owner {
                (owner, program) = (lane.owner, self.programs.get_mut(&lane.owner));
            }
            if let Some(program) = &mut program {
                (program.ledger.now, program.ledger.interval_start) = (self.last_turn, self.interval_start);
                program.take(record, &mut lane.writing, sink);
            }
        }
    }

    /// Takes in what each lane's totals have grown by.
    fn count(&mut self, sink: &mut Sink) {
        for (reader, lane) in self.segments.iter_mut().flat_map(Segment::each_lane) {
            let Some(program) = self.programs.get_mut(&lane.owner) else { continue };
            let totals = reader.totals();
            let new =
                [&totals.bytes, &totals.calls, &totals.lost_bytes, &totals.lost_calls, &totals.lost_records]
                    .map(|total| total.load(Relaxed));
            let growth: [u64; 5] = std::array::from_fn(|index| new[index].saturating_sub(lane.totals[index]));
            lane.totals = new;
            if !self.paused {
                let sums = program.counted.iter_mut().chain(&mut program.lost);
                for (sum, growth) in sums.zip(growth) {
                    *sum = sum.saturating_add(growth);
                }
                self.has_sampled |= growth[1] > 0 || growth[4] > 0;
            }
            self.has_data |= !program.ledger.rows.is_empty();
            if growth[4] > 0 {
                sink.lose(LossKind::RingFull, growth[4].min(u32::MAX.into()));
                sink.warn(
                    "The collector fell behind, so peak-bytes and leaked-bytes may be wrong. \
                     A larger --knob sample-bytes records less, and --knob exact=true waits."
                        .to_owned(),
                );
            }
        }
        if self.has_data {
            self.define_metrics(sink);
        }
    }

    pub fn set_paused(&mut self, paused: bool, sink: &mut Sink) {
        self.all_shared().for_each(|shared| shared.paused.store(paused.into(), Relaxed));
        self.drain(sink);
        self.count(sink);
        (self.paused, self.has_paused) = (paused, self.has_paused || paused);
    }

    /// Writes what is due.
    pub fn tick(&mut self, sink: &mut Sink) {
        self.drain(sink);
        self.count(sink);
        let Some(rows) = &mut self.rows else { return self.settle_ended(sink) };
        let (now, segment) = (sink.now(), sink.segment());
        let is_new_part = self.is_segmented && segment != self.segment.0;
        if is_new_part {
            self.segment = (segment, now);
        }
        for program in self.programs.values_mut() {
            program.write_allocated(rows, false, sink);
        }
        let is_due =
            now >= self.next_checkpoint && self.programs.values().any(|program| program.ledger.has_changed);
        let outdated = self.ended.iter().any(|program| program.is_in_checkpoint);
        if is_due || is_new_part || outdated {
            let (mut written, mut errors) = (0, PeakErrors::default());
            for program in self.programs.values_mut() {
                written += program.write_provisional(rows, self.segment.1, &mut errors, sink);
                program.ledger.sweep();
                (program.ledger.has_changed, program.is_in_checkpoint) = (false, true);
            }
            let interval = (now / 10).clamp(*CHECKPOINT_INTERVAL.start(), *CHECKPOINT_INTERVAL.end());
            self.next_checkpoint = now + interval.max(written * SECOND / CHECKPOINT_ROWS_A_SECOND);
            self.end_checkpoint(sink);
        }
        self.settle_ended(sink);
    }

    fn end_checkpoint(&self, sink: &mut Sink) {
        if let Some(Rows { provisional, .. }) = &self.rows {
            sink.replace_totals(&[provisional.peak, provisional.leaked]);
        }
    }

    fn settle_ended(&mut self, sink: &mut Sink) {
        pool_totals(&mut self.ended);
        let misses_calls = self.misses_calls || self.has_kept_out();
        for program in self.ended.drain(..) {
            if program.process.has_own_malloc {
                sink.warn(format!(
                    "{} has a malloc of its own, so some of its memory is not seen. \
                     Link its allocator dynamically to see it all.",
                    program.process.name
                ));
            }
            if program.unseen_frees > 0 {
                sink.warn(format!(
                    "{} frees some blocks past the heap shim, as through a pointer to free from before the join. Such a \
                     block counts as live until its address is used again, so leaked-bytes may be too high.",
                     program.process.name
                ));
            }
            if let Some(rows) = &mut self.rows {
                program.settle(misses_calls, rows, self.segment.1, &mut self.peak_errors, sink);
            }
        }
    }

    /// Programs that still run go on unrecorded.
    pub fn finish(&mut self, sink: &mut Sink) {
        self.all_shared().for_each(Shared::close);
        self.drain(sink);
        self.count(sink);
        self.note_asides(sink);
        if let threads @ 1.. = self
            .all_shared()
            .map(|shared| shared.threads_without_lane.load(Relaxed))
            .fold(0, u64::saturating_add)
        {
            sink.warn(format!(
                "{threads} threads were not recorded, since {} others ran at the same time, or `ulimit -v` left no room.",
                farprof_shm::LANES
            ));
        }
        for reason in Aside::each_in(self.absent().into()) {
            sink.warn(match reason {
                Aside::Limit => "A program ran under a `ulimit -v` of less than 80 MB, or such a `ulimit -d`, so the heap \
                                 shim stepped aside and its calls are not seen."
                    .to_owned(),
                Aside::Bypassed => format!("Some of a program's calls are not seen, {}. Its leaks may be wrong.", why(reason)),
                _ => format!("The heap shim stepped aside in a program, {}. Its calls are not seen.", why(reason)),
            });
        }
        self.end_checkpoint(sink);
        self.retire(self.programs.keys().copied().collect(), sink);
        self.settle_ended(sink);
    }
}
