//! Every thread's open spans and timeline.

use std::ops::Range;

use farprof_capture::Moment;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pairing::{Hit, Pairing};
use super::probes::Site;
use super::sites::Role;
use super::timeline::{Span, Timeline};
use super::windows::Windows;
use super::writer::{SpanWriter, ThreadWriter};
use crate::SECOND;
use crate::sink::Sink;

/// Of each kind, the longest so many spans get rows of their own each time that spans are written.
const SINGLE_SPANS: usize = 1000;
/// Spans are written early from this many on, of which [`SINGLE_SPANS`] are the slowest 1%.
const MANY_SPANS: usize = 100 * SINGLE_SPANS;
/// What is kept for open spans. Past any of these, their start is forgotten.
const MAX_AGE: u64 = 60 * SECOND;
const MAX_ROWS: usize = 200_000;
const MAX_SWITCHES: usize = 2_000_000;
const MAX_GOROUTINES: usize = 1 << 20;

#[derive(Default)]
struct Thread {
    pid: u32,
    timeline: Timeline,
    /// One for each kind, from its first hit on.
    pairings: Vec<Pairing>,
    ended: Option<u64>,
}

pub struct Threads {
    kinds: usize,
    threads: FxHashMap<u32, Thread>,
    /// Those whose id has gone to another thread or program.
    replaced: Vec<Thread>,
    /// When a Go function's latest call began, by process, kind and goroutine.
    goroutines: FxHashMap<(u32, usize, u64), u64>,
    waiting_spans: usize,
    /// How many threads are running, and how many wait for a CPU.
    active: [u64; 2],
    /// See [`Self::take_program_time`]. It is counted up to `counted_until`.
    program_time: u64,
    counted_until: u64,
    /// For each kind, the spans that were left without an end.
    pub abandoned: Vec<u64>,
    pub has_goroutines: bool,
}

impl Threads {
    pub fn new(kinds: usize) -> Self {
        Self {
            kinds,
            threads: FxHashMap::default(),
            replaced: Vec::new(),
            goroutines: FxHashMap::default(),
            waiting_spans: 0,
            active: [0; 2],
            program_time: 0,
            counted_until: 0,
            abandoned: vec![0; kinds],
            has_goroutines: false,
        }
    }

    fn thread(&mut self, pid: u32, tid: u32) -> &mut Thread {
        self.threads.entry(tid).or_insert_with(|| Thread { pid, ..Thread::default() })
    }

    fn run_until(&mut self, time: u64) {
        let pace = if self.active == [0; 2] { 1 } else { self.active[0] };
        self.program_time += pace * time.saturating_sub(self.counted_until);
        self.counted_until = self.counted_until.max(time);
    }

    /// Since the last call: the threads' running time, and the time in which none wanted to run.
    pub fn take_program_time(&mut self, now: u64) -> u64 {
        self.run_until(now);
        std::mem::take(&mut self.program_time)
    }

    /// Changes whether a thread runs.
    pub fn switch(&mut self, at: Moment, change: impl FnOnce(&mut Timeline)) {
        self.run_until(at.time);
        let timeline = &mut self.thread(at.pid, at.tid).timeline;
        let before = timeline.activity();
        change(timeline);
        let after = timeline.activity();
        self.active =
            [0, 1].map(|state| self.active[state] + u64::from(after[state]) - u64::from(before[state]));
    }

    pub fn add(&mut self, pid: u32, tid: u32, span: Span, sink: &mut Sink) {
        let timeline = &mut self.thread(pid, tid).timeline;
        timeline.thread.get_or_insert_with(|| sink.thread(pid, tid));
        timeline.spans.push(span);
        self.waiting_spans += 1;
    }

    pub fn has_many_spans(&self) -> bool {
        self.waiting_spans >= MANY_SPANS
    }

    /// A goroutine moves between threads, and its stack moves too. So calls pair by the goroutine, and of
    /// nested ones the innermost counts.
    pub fn goroutine_hit(
        &mut self,
        at: Moment,
        site: Site,
        goroutine: u64,
        windows: &mut Windows,
        sink: &mut Sink,
    ) {
        let key = (at.pid, site.span, goroutine);
        self.has_goroutines = true;
        if let Role::Entry { .. } | Role::Call | Role::ProbeBegin = site.role {
            if self.goroutines.len() < MAX_GOROUTINES {
                self.goroutines.insert(key, at.time);
            }
        } else if let Some(begin) = self.goroutines.remove(&key).filter(|begin| windows.has(*begin)) {
            windows.count(site.span);
            self.add(
                at.pid,
                at.tid,
                Span { kind: site.span, during: begin..at.time.max(begin), is_goroutine: true },
                sink,
            );
        }
    }

    /// Hits have been complete since `seen_since`.
    pub fn hit(
        &mut self,
        at: Moment,
        kind: usize,
        hit: Hit,
        seen_since: u64,
        windows: &mut Windows,
        sink: &mut Sink,
    ) {
        self.switch(at, Timeline::assume_running);
        let kinds = self.kinds;
        let thread = self.thread(at.pid, at.tid);
        thread.pairings.resize_with(kinds, Pairing::default);
        if thread.pairings[kind].take(hit) {
            thread.timeline.spans.retain(|span| span.kind != kind || span.during.start < seen_since);
        }
        self.take_ended(at.tid, windows, sink);
    }

    fn take_ended(&mut self, tid: u32, windows: &mut Windows, sink: &mut Sink) {
        let Some(Thread { pid, timeline, pairings, .. }) = self.threads.get_mut(&tid) else { return };
        for (kind, pairing) in pairings.iter_mut().enumerate() {
            self.abandoned[kind] +=
                pairing.abandoned.drain(..).filter(|begin| windows.has(*begin)).count() as u64;
            for during in pairing.ended.drain(..) {
                if windows.has(during.start) {
                    windows.count(kind);
                    timeline.thread.get_or_insert_with(|| sink.thread(*pid, tid));
                    timeline.spans.push(Span { kind, during, is_goroutine: false });
                    self.waiting_spans += 1;
                }
            }
        }
    }

    pub fn end(&mut self, at: Moment, windows: &mut Windows, sink: &mut Sink) {
        self.switch(at, Timeline::lose_track);
        let thread = self.thread(at.pid, at.tid);
        thread.ended = Some(at.time);
        thread.pairings.iter_mut().for_each(Pairing::close);
        self.take_ended(at.tid, windows, sink);
    }

    /// The thread's id now stands for a new thread, or for a new program.
    pub fn replace(&mut self, at: Moment, windows: &mut Windows, sink: &mut Sink) {
        if self.threads.contains_key(&at.tid) {
            self.hold_rows(sink);
            self.end(at, windows, sink);
            self.replaced.extend(self.threads.remove(&at.tid));
        }
    }

    pub fn end_program(&mut self, pid: u32) {
        self.goroutines.retain(|key, _| key.0 != pid);
    }

    /// Hits are missing, so no open span may be taken to go on.
    pub fn forget_open(&mut self) {
        self.threads.values_mut().flat_map(|thread| &mut thread.pairings).for_each(Pairing::forget);
        self.goroutines.clear();
    }

    /// Drops the spans from probes that ended after `time`, since one may have the begin of another.
    pub fn distrust_since(&mut self, time: u64) {
        for Thread { timeline, pairings, .. } in self.threads.values_mut() {
            let is_probed =
                |span: &Span| span.is_goroutine || pairings.get(span.kind).is_some_and(Pairing::is_in_use);
            timeline.spans.retain(|span| span.during.end <= time || !is_probed(span));
        }
    }

    pub fn lose_track(&mut self) {
        self.threads.values_mut().for_each(|thread| thread.timeline.lose_track());
        self.active = [0; 2];
    }

    /// The kind and the start of each span from probes that is still open.
    pub fn open_spans(&self) -> impl Iterator<Item = (usize, u64)> {
        let pairings = self.threads.values().flat_map(|thread| thread.pairings.iter().enumerate());
        let of_threads = pairings.filter_map(|(kind, pairing)| Some((kind, pairing.open_since()?)));
        of_threads.chain(self.goroutines.iter().map(|(key, begin)| (key.1, *begin)))
    }

    fn hold_rows(&mut self, sink: &mut Sink) {
        for row in sink.take_held() {
            self.thread(row.at.pid, row.at.tid).timeline.hold(row);
        }
    }

    /// Writes the spans that ended by `until`, and gives the longest. `open_tasks` has when each thread's
    /// oldest open ITT task began.
    pub fn settle(
        &mut self,
        until: u64,
        open_tasks: &FxHashMap<u32, u64>,
        period: u64,
        writer: &mut SpanWriter,
        sink: &mut Sink,
    ) -> Option<Range<u64>> {
        self.hold_rows(sink);
        let timelines = || self.threads.values().chain(&self.replaced).map(|thread| &thread.timeline);
        let done =
            || timelines().flat_map(|timeline| &timeline.spans).filter(|span| span.during.end <= until);
        let longest = done().map(|span| span.during.clone()).max_by_key(|during| during.end - during.start);
        let mut lengths = vec![Vec::new(); self.kinds];
        for span in done() {
            lengths[span.kind].push(span.during.end - span.during.start);
        }
        let least_single = |mut lengths: Vec<u64>| match lengths.len().checked_sub(SINGLE_SPANS) {
            Some(shorter) => *lengths.select_nth_unstable(shorter).1,
            None => 0,
        };
        let single_from: Vec<u64> = lengths.into_iter().map(least_single).collect();
        let is_full = timelines().map(Timeline::held_rows).sum::<usize>() > MAX_ROWS
            || timelines().map(Timeline::held_switches).sum::<usize>() > MAX_SWITCHES;
        let oldest = if is_full || until == u64::MAX { until } else { until.saturating_sub(MAX_AGE) };

        let known: FxHashSet<u32> =
            self.threads.keys().copied().filter(|tid| sink.tasks().thread_name(*tid).is_some()).collect();
        let mut settle = |timeline: &mut Timeline, until: u64, keep_from| {
            let out = &mut ThreadWriter { thread: timeline.thread.unwrap_or_default(), writer, sink };
            timeline.settle(until, keep_from, &single_from, period, out);
        };
        for mut thread in self.replaced.drain(..) {
            settle(&mut thread.timeline, u64::MAX, u64::MAX);
        }
        self.threads.retain(|tid, thread| {
            // A thread's end may have no record, and rows may come after it.
            if thread.ended.is_some_and(|ended| ended < until) || !known.contains(tid) {
                let activity = thread.timeline.activity();
                self.active = [0, 1].map(|state| self.active[state] - u64::from(activity[state]));
                settle(&mut thread.timeline, u64::MAX, u64::MAX);
                return false;
            }
            let open =
                thread.pairings.iter().filter_map(Pairing::open_since).chain(open_tasks.get(tid).copied());
            settle(&mut thread.timeline, until, open.fold(until, u64::min).max(oldest));
            true
        });
        self.waiting_spans = 0;
        longest
    }
}
