//! Reads the lanes of the ITT library. No word in them is trusted.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farprof_shm::itt::{IGNORED, MAX_DEPTH, Request, Span, kind, parts};
use farprof_shm::{Reader, Record, Shared, kernel};
use rustc_hash::{FxHashMap, FxHashSet};

use super::counters::{Counters, Reading};
use super::domains::{Domains, Frames};
use super::spans::{Pairing, Rows, ThreadSpans};
use crate::budget::overhead::Allowance;
use crate::preloaded::Waker;
use crate::sink::{DOMAIN_MARK, Tasked};
use farprof_sys::clock::{Monotonic, RunClock};

const MAX_NAME_BYTES_IN_ALL: usize = 64 << 20;
const MAX_MARKS: usize = 10_000;
/// From this many remembered changes of task, the samples that need them should be taken in.
const MANY_CHANGES: usize = 1 << 18;
/// A thread's older changes are forgotten past this.
const MAX_CHANGES: usize = 1 << 22;

struct Lane {
    reader: Reader,
    /// `None` until the lane's thread has sent its ids, and for a thread of another pid namespace.
    thread: Option<ThreadSpans>,
    /// How far its thread's monotonic clock is ahead of the kernel's.
    clock_offset: u64,
    last_alive: u64,
    ended: Option<u64>,
    lost: u64,
}

/// The end of a span that its thread did not begin.
struct StrayEnd {
    pid: u32,
    pairing: Pairing,
    time: u64,
    /// Its start may be in a lane that had been read already, so it gets a second try.
    was_tried: bool,
}

/// The program's records other than spans.
#[derive(Default)]
pub struct News {
    pub requests: Vec<Request>,
    /// The pid, the tid and the name.
    pub thread_names: Vec<(u32, u32, u32)>,
    /// The time and the name.
    pub marks: Vec<(u64, u32)>,
    marks_in_all: usize,
    pub has_foreign_threads: bool,
    /// The processes that have had a lane.
    pub joined: FxHashSet<u32>,
    pub counters: Counters,
    pub has_lost_counters: bool,
    pub frames: Frames,
    domains: Domains,
    /// The functions that were called, and record nothing.
    pub ignored: BTreeSet<&'static str>,
    names: FxHashMap<u32, Arc<str>>,
    name_bytes: usize,
    stray_ends: Vec<StrayEnd>,
    /// The lane of each thread that has sent its ids.
    arrivals: Vec<(u32, usize)>,
}

pub struct Inbox {
    shared: &'static Shared,
    waker: Waker,
    clock: RunClock,
    pid_namespace: u64,
    lanes: Vec<Lane>,
    lanes_by_tid: FxHashMap<u32, usize>,
    read_until: u64,
    lost_when_taken: u64,
    pub rows: Rows,
    pub news: News,
}

impl Inbox {
    pub fn new(shared: &'static Shared, waker: Waker, clock: RunClock, paused: bool) -> Self {
        Self {
            shared,
            waker,
            clock,
            pid_namespace: kernel::pid_namespace(),
            lanes: Vec::new(),
            lanes_by_tid: FxHashMap::default(),
            read_until: 0,
            lost_when_taken: 0,
            rows: Rows {
                budget: Allowance::SINGLE_SPANS,
                recording_since: (!paused).then_some(0),
                ..Rows::default()
            },
            news: News::default(),
        }
    }

    fn now(&self) -> u64 {
        self.clock.now()
    }

    pub fn name(&self, id: u32) -> Arc<str> {
        self.news.names.get(&self.news.domains.parts(id).0).cloned().unwrap_or_else(|| "[unknown]".into())
    }

    /// A task's name with its domain, as [`crate::sink::Sink::labels`] takes them.
    pub fn label(&self, id: u32) -> Arc<str> {
        match self.news.domains.parts(id) {
            (name, Some(domain)) => format!("{}{DOMAIN_MARK}{}", self.name(name), self.name(domain)).into(),
            (name, None) => self.name(name),
        }
    }

    /// Takes in all that has been written.
    pub fn read(&mut self) {
        let now = self.now();
        self.rows.budget.earn(now);
        self.read_until = now;
        for number in self.lanes.len()..self.shared.lanes_used() {
            let reader = Reader::new(self.shared, number);
            self.lanes.push(Lane {
                reader,
                thread: None,
                clock_offset: 0,
                last_alive: now,
                ended: None,
                lost: 0,
            });
        }
        for number in 0..self.lanes.len() {
            self.read_lane(number);
        }

        for (tid, number) in std::mem::take(&mut self.news.arrivals) {
            // After an exec, or when an id is reused.
            if let Some(old) = self.lanes_by_tid.insert(tid, number).filter(|old| *old != number) {
                self.lanes[old].end(None, &mut self.rows);
            }
        }
        self.news.stray_ends.retain_mut(|end| {
            let mut threads = self.lanes.iter_mut().flat_map(|lane| &mut lane.thread);
            let is_paired = threads
                .any(|thread| thread.pid == end.pid && thread.end(end.pairing, end.time, &mut self.rows));
            !is_paired && !std::mem::replace(&mut end.was_tried, true)
        });
        let remembered: usize =
            self.lanes.iter().flat_map(|lane| &lane.thread).map(ThreadSpans::remembered).sum();
        if remembered > MANY_CHANGES || !self.news.requests.is_empty() {
            self.waker.wake();
        }
    }

    fn read_lane(&mut self, number: usize) {
        let (lane, news, rows) = (&mut self.lanes[number], &mut self.news, &mut self.rows);
        rows.lost += u64::from(!lane.reader.catch_up());
        if lane.reader.peek().is_none() {
            return;
        }
        // No record can be from later than this.
        lane.last_alive = self.clock.now();
        while let Some(stamp) = lane.reader.peek() {
            let (record, (name, detail)) = (lane.reader.take(), parts(stamp));
            let time = self
                .clock
                .time_of(Monotonic(record.word(0).wrapping_sub(lane.clock_offset)))
                .min(lane.last_alive);
            let keyed = || Span::ALL.get(detail as usize).map(|span| Pairing::Key(*span, record.word(1)));
            match (record.kind, &mut lane.thread) {
                (kind::BEGIN_NESTED, Some(thread)) => {
                    let name = news.domains.id(name, record.word(1) as u32);
                    thread.begin(Pairing::Depth(detail.min(MAX_DEPTH)), name, time, rows)
                }
                (kind::END_NESTED, Some(thread)) => {
                    _ = thread.end(Pairing::Depth(detail.min(MAX_DEPTH)), time, rows)
                }
                (kind::BEGIN, Some(thread)) => {
                    if let Some(pairing) = keyed() {
                        let (mut name, domain) = (name, record.word(2) as u32);
                        match pairing {
                            Pairing::Key(Span::Frame, _) if domain == 0 => {}
                            Pairing::Key(Span::Frame, key) => {
                                news.frames.begin(thread.pid, key, domain, time)
                            }
                            _ => name = news.domains.id(name, domain),
                        }
                        thread.begin(pairing, name, time, rows);
                    }
                }
                (kind::END, Some(thread)) => {
                    if let Some(Pairing::Key(Span::Frame, key)) = keyed() {
                        news.frames.end(thread.pid, key, time);
                    }
                    let stray = keyed()
                        .filter(|pairing| !thread.end(*pairing, time, rows) && detail != Span::Event as u32);
                    news.stray_ends.extend(stray.map(|pairing| StrayEnd {
                        pid: thread.pid,
                        pairing,
                        time,
                        was_tried: false,
                    }));
                }
                (kind::THREAD, None) if ![0, self.pid_namespace].contains(&record.word(1)) => {
                    news.has_foreign_threads = true
                }
                (kind::THREAD, None) => {
                    lane.thread = Some(ThreadSpans::new(record.word(0) as u32, record.word(2) as u32));
                    lane.clock_offset = record.word(3);
                    news.joined.insert(record.word(0) as u32);
                    news.arrivals.push((record.word(2) as u32, number));
                }
                (kind::THREAD_END, _) => lane.end(Some(time), rows),
                (kind::THREAD_NAME, Some(thread)) => {
                    news.thread_names.retain(|named| named.1 != thread.tid);
                    news.thread_names.push((thread.pid, thread.tid, name));
                }
                (kind::COUNTER, Some(thread)) => {
                    let reading =
                        Reading { pid: thread.pid, name, time, value: f64::from_bits(record.word(1)) };
                    news.has_lost_counters |= !news.counters.update(reading, detail != 0);
                }
                (kind::IGNORED, _) => news.ignored.extend(IGNORED.get(detail as usize)),
                (kind::NAME, _) => news.define(name, record),
                (kind::MARK, _) if news.marks_in_all < MAX_MARKS => {
                    news.marks_in_all += 1;
                    news.marks.push((time, name));
                }
                (kind::MARK, _) => rows.lost += 1,
                (kind::REQUEST, _) => news.requests.extend(Request::ALL.get(detail as usize)),
                _ => {}
            }
        }
        lane.reader.release();
        if let Some(thread) = &mut lane.thread {
            thread.forget_before(0, MAX_CHANGES);
        }
        lane.count_losses(rows);
    }

    pub fn task_at(&mut self, tid: u32, time: u64) -> Option<Arc<str>> {
        if time >= self.read_until {
            self.read();
        }
        let name = self.lanes[*self.lanes_by_tid.get(&tid)?].thread.as_ref()?.task_at(time)?;
        Some(self.label(name))
    }

    pub fn frame_at(&mut self, pid: u32, time: u64) -> Option<Arc<str>> {
        if time >= self.read_until {
            self.read();
        }
        self.news.frames.at(pid, time).map(|domain| self.name(domain))
    }

    /// `reading` is of the thread's own monotonic clock.
    pub fn task_at_own_time(&mut self, tid: u32, reading: u64) -> Option<Arc<str>> {
        if !self.lanes_by_tid.contains_key(&tid) {
            self.read();
        }
        let offset = self.lanes[*self.lanes_by_tid.get(&tid)?].clock_offset;
        self.task_at(tid, self.clock.time_of(Monotonic(reading.wrapping_sub(offset))))
    }

    pub fn take_tasks(&mut self) -> Tasked {
        self.read();
        let Some((ended, no_room)) = self.rows.whole.as_mut().map(std::mem::take) else {
            return Tasked::default();
        };
        let open: Vec<_> =
            self.lanes.iter().flat_map(|lane| &lane.thread).flat_map(ThreadSpans::open_tasks).collect();
        // A name's own lane may have been read just before it was defined.
        self.read();
        let mut names = FxHashMap::default();
        for task in ended.iter().chain(&open) {
            names.entry(task.name).or_insert_with(|| self.name(task.name));
        }
        let lost = self.rows.lost.saturating_add(self.shared.threads_without_lane.load(Relaxed));
        let has_lost = std::mem::replace(&mut self.lost_when_taken, lost) < lost || no_room > 0;
        Tasked { ended, open, names, has_lost }
    }

    /// Writes the part so far of each span that has lasted `age`.
    pub fn settle(&mut self, time: u64, age: u64) {
        self.read();
        for thread in self.lanes.iter_mut().flat_map(|lane| &mut lane.thread) {
            thread.settle(time, age, &mut self.rows);
        }
    }

    /// A thread that ends with its process does not say so.
    pub fn end_dead_threads(&mut self) {
        let now = self.now();
        for number in 0..self.lanes.len() {
            let lane = &mut self.lanes[number];
            let Some(thread) = lane.thread.as_ref().filter(|_| lane.ended.is_none()) else { continue };
            if kernel::has_ended(thread.pid, thread.tid) {
                self.read_lane(number);
                self.lanes[number].end(None, &mut self.rows);
            } else {
                lane.last_alive = now;
            }
        }
    }

    /// No sample from before `time` is still to come.
    pub fn forget_before(&mut self, time: u64) {
        self.news.frames.forget_before(time);
        for (number, lane) in self.lanes.iter_mut().enumerate() {
            if let Some(thread) = &mut lane.thread {
                thread.forget_before(time, MAX_CHANGES);
            }
            if lane.ended.take_if(|ended| *ended < time).is_some() {
                if let Some(thread) =
                    lane.thread.take().filter(|thread| self.lanes_by_tid.get(&thread.tid) == Some(&number))
                {
                    self.lanes_by_tid.remove(&thread.tid);
                }
                lane.reader.vacate();
                lane.lost = 0;
            }
        }
    }
}

impl Lane {
    fn count_losses(&mut self, rows: &mut Rows) {
        let lost = self.reader.totals().lost_records.load(Relaxed);
        let more = lost.saturating_sub(std::mem::replace(&mut self.lost, lost));
        rows.lost = rows.lost.saturating_add(more);
        if let Some(thread) = self.thread.as_mut().filter(|_| more > 0) {
            thread.abandon_open();
        }
    }

    /// Without a time, it ends when it was last seen alive.
    fn end(&mut self, time: Option<u64>, rows: &mut Rows) {
        self.count_losses(rows);
        let time = *self.ended.get_or_insert(time.unwrap_or(self.last_alive));
        if let Some(thread) = &mut self.thread {
            thread.close(time, rows);
        }
    }
}

impl News {
    fn define(&mut self, id: u32, record: Record) {
        let bytes: Vec<u8> =
            record.words_from(0).flat_map(u64::to_le_bytes).take_while(|byte| *byte != 0).collect();
        self.name_bytes += bytes.len() + size_of::<(u32, Arc<str>)>();
        if self.name_bytes < MAX_NAME_BYTES_IN_ALL {
            self.names.insert(id, String::from_utf8_lossy(&bytes).into());
        }
    }
}
