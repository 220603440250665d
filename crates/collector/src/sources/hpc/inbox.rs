//! Reads the lanes of the OpenMP and MPI library. No word in them is trusted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farprof_shm::hpc::{MAX_DEPTH, kind};
use farprof_shm::itt::parts;
use farprof_shm::{Reader, Record, Shared, kernel};
use farprof_sys::clock::{Monotonic, RunClock};
use farprof_wire::StackEnd;
use rustc_hash::FxHashMap;

use super::site::{Callers, Site};
use super::threads::{Rows, Team, Threads};

/// Of one process. Later calls from new stacks have no callers.
const MAX_STACKS: usize = 50_000;

/// What a lane's process has said of itself.
#[derive(Default)]
struct Writer {
    /// `None` until it has sent its id, and for a process of another pid namespace.
    pid: Option<u32>,
    /// How far its monotonic clock is ahead of the kernel's.
    clock_offset: u64,
    stacks: FxHashMap<u64, Callers>,
    sites: FxHashMap<[u64; 3], Arc<Site>>,
    last_alive: u64,
    lost: u64,
}

pub struct Inbox {
    shared: &'static Shared,
    clock: RunClock,
    pid_namespace: u64,
    lanes: Vec<(Reader, Writer)>,
    read_until: u64,
    /// Those that have a lane, or had one a short while ago.
    pub processes: FxHashMap<u32, Threads>,
    pub rows: Rows,
    /// How many records were lost, and the last process that lost some.
    pub lost: (u64, u32),
}

impl Writer {
    fn site(&mut self, pid: u32, record: Record) -> Option<Arc<Site>> {
        let [mut stack, function, body] = [1, 2, 3].map(|index| record.word(index));
        if let Some(site) = self.sites.get(&[stack, function, body]) {
            return Some(site.clone());
        }
        let callers = self.stacks.get(&stack).cloned().unwrap_or_else(|| {
            stack = 0;
            (StackEnd::NotUnwound, Arc::default())
        });
        let new = || Arc::new(Site::new(pid, callers, function, body));
        (self.sites.len() < 4 * MAX_STACKS)
            .then(|| self.sites.entry([stack, function, body]).or_insert_with(new).clone())
    }
}

impl Inbox {
    pub fn new(shared: &'static Shared, clock: RunClock, paused: bool) -> Self {
        let (lanes, read_until, processes, lost) = Default::default();
        let rows = Rows { recording_since: (!paused).then_some(0), rows: Vec::new() };
        Self {
            shared,
            clock,
            pid_namespace: kernel::pid_namespace(),
            lanes,
            read_until,
            processes,
            rows,
            lost,
        }
    }

    /// Takes in all that had been written by `time`.
    pub fn read_up_to(&mut self, time: u64) {
        if time >= self.read_until {
            self.read();
        }
    }

    pub fn read(&mut self) {
        self.read_until = self.clock.now();
        for number in self.lanes.len()..self.shared.lanes_used() {
            self.lanes.push((Reader::new(self.shared, number), Writer::default()));
        }
        (0..self.lanes.len()).for_each(|number| self.read_lane(number));
    }

    fn read_lane(&mut self, number: usize) {
        let ((reader, writer), rows) = (&mut self.lanes[number], &mut self.rows);
        let is_sound = reader.catch_up();
        if reader.peek().is_some() {
            // No record can be from later than this.
            writer.last_alive = self.clock.now();
        }
        while let Some(stamp) = reader.peek() {
            let (record, (tid, depth)) = (reader.take(), parts(stamp));
            let Some(pid) = writer.pid else {
                if record.kind == kind::PROCESS && [0, self.pid_namespace].contains(&record.word(1)) {
                    (writer.pid, writer.clock_offset) = (Some(record.word(0) as u32), record.word(2));
                    // After an exec, or when an id is reused.
                    self.processes.entry(record.word(0) as u32).or_default().end_all(writer.last_alive, rows);
                }
                continue;
            };
            let threads = self.processes.entry(pid).or_default();
            let reading = Monotonic(record.word(0).wrapping_sub(writer.clock_offset));
            let (time, depth) = (self.clock.time_of(reading).min(writer.last_alive), depth.min(MAX_DEPTH));
            match record.kind {
                kind::STACK if writer.stacks.len() < MAX_STACKS => {
                    let end =
                        StackEnd::ALL.get(record.word(1) as usize).copied().unwrap_or(StackEnd::NotUnwound);
                    writer
                        .stacks
                        .entry(record.word(0))
                        .or_insert_with(|| (end, record.words_from(2).collect()));
                }
                kind::ENTER => match writer.site(pid, record) {
                    Some(site) => threads.enter(tid, depth, site, time),
                    None => self.lost = (self.lost.0.saturating_add(1), pid),
                },
                kind::LEAVE => threads.leave(tid, depth, time, rows),
                kind::JOIN => threads.join(tid, record.word(1) as u32, depth, time),
                kind::TEAM => {
                    let team = Team { size: record.word(1) as u32, has_tasks: record.word(3) != 0 };
                    threads.report(tid, depth, team, record.word(2), time, rows);
                }
                _ => {}
            }
        }
        reader.release();
        let lost = reader.totals().lost_records.load(Relaxed);
        let more =
            lost.saturating_sub(std::mem::replace(&mut writer.lost, lost)).saturating_add((!is_sound).into());
        if let Some(pid) = writer.pid.filter(|_| more > 0) {
            self.lost = (self.lost.0.saturating_add(more), pid);
        }
    }

    pub fn end_thread(&mut self, pid: u32, tid: u32, time: u64) {
        self.read_up_to(time);
        if let Some(threads) = self.processes.get_mut(&pid) {
            threads.end_thread(tid, time, &mut self.rows);
        }
    }

    /// Writes all up to `time`, and frees the lanes of the processes that have ended.
    pub fn settle(&mut self, time: u64) {
        self.read();
        for number in 0..self.lanes.len() {
            let Some(pid) = self.lanes[number].1.pid else { continue };
            if !kernel::has_ended(pid, pid) {
                self.lanes[number].1.last_alive = self.read_until;
                continue;
            }
            let last_alive = self.lanes[number].1.last_alive;
            self.read_lane(number);
            self.processes.entry(pid).or_default().end_all(last_alive, &mut self.rows);
            self.lanes[number].0.vacate();
            self.lanes[number].1 = Writer::default();
        }
        self.processes.values_mut().for_each(|threads| threads.settle(time, &mut self.rows));
    }

    /// No row from before `time` is still to come.
    pub fn forget_before(&mut self, time: u64) {
        self.processes.retain(|_, threads| threads.forget_before(time));
    }
}
