//! Compares the CPU time that samples saw with the kernel's own account, and writes the
//! difference as `[unsampled]`, spread over the time in which it accrued.
//!
//! Samples miss kernel time where we lack the rights, tasks that live less than a period, and whatever was
//! lost. A live process's total comes from its CPU clock, and an ended one's from the counts that the
//! kernel reports as each thread exits. One task gets no such report, because it ends up owning the events
//! that we opened. So the time left over at the end goes to that task's process, or else to the launched
//! one.

use std::ops::Range;

use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent};
use farprof_sys::{clock, procfs};
use farprof_wire::{LabelsId, Process, Thread, ThreadId};
use rustc_hash::FxHashMap;

use super::pool::Pool;
use crate::MILLISECOND;
use crate::sink::Sink;
use crate::spread::{CPU_PART, Load, evenly};
use crate::unsampled::Unsampled;

/// How often the CPU clocks are read. Unsampled time is placed on the timeline no more finely than this.
const READING_INTERVAL: u64 = 100 * MILLISECOND;
/// Reading one takes a few microseconds, so with many processes they are read less often.
const READING_INTERVAL_A_PROCESS: u64 = 5 * MILLISECOND;

#[derive(Default)]
struct Account {
    /// CPU time that is in the result, or that was spent while we were not recording.
    settled: u64,
    /// The last time that the samples explained all of the CPU clock, and how much they left unexplained at
    /// its last reading.
    since: u64,
    was_missing: u64,
    /// A reading from before the last samples were taken in.
    on_clock: Option<u64>,
    ended_threads: u64,
    /// Who to charge once the process has ended, and when it did.
    ended: Option<(ThreadId, u64)>,
}

pub struct Accounts {
    rows: Unsampled,
    /// A running process is always about a period ahead of its samples.
    pub slack: u64,
    by_pid: FxHashMap<u32, Account>,
    load: Load,
    period_ns: u64,
    pool: Option<Pool>,
    sampled: u64,
    unsampled: u64,
    use_clocks: bool,
    paused: bool,
    ever_paused: bool,
    launched: Option<u32>,
    /// The process that ended with no final count, and its last interval.
    uncounted: Option<(Process, Range<u64>)>,
    last_exit: u64,
}

impl Accounts {
    pub fn new(period_ns: u64, launched: Option<u32>, paused: bool, sink: &mut Sink) -> Self {
        Self {
            rows: Unsampled::new(sink),
            slack: 2 * period_ns,
            by_pid: FxHashMap::default(),
            load: Load::new(procfs::online_cpus().len(), period_ns),
            period_ns,
            pool: None,
            sampled: 0,
            unsampled: 0,
            use_clocks: true,
            paused,
            ever_paused: paused,
            launched,
            uncounted: None,
            last_exit: 0,
        }
    }

    /// Without the processes' CPU clocks, only the events' own counts are used.
    pub fn use_clocks(&mut self, use_clocks: bool) {
        self.use_clocks = use_clocks;
    }

    /// Says whether samples come from timers that run on from task to task.
    pub fn set_pooled(&mut self, is_pooled: bool, sink: &mut Sink) {
        self.settle_all(self.slack, sink);
        self.pool = is_pooled.then(|| Pool::new(self.period_ns));
    }

    pub fn is_pooled(&self) -> bool {
        self.pool.is_some()
    }

    pub fn pool_misses_much(&self) -> bool {
        self.pool.as_ref().is_some_and(Pool::misses_much)
    }

    fn account(&mut self, pid: u32) -> &mut Account {
        self.by_pid.entry(pid).or_insert_with(|| Account { since: self.load.begin, ..Account::default() })
    }

    /// Leaves out the time that a process has used so far.
    pub fn open(&mut self, pid: u32) {
        if !self.by_pid.contains_key(&pid) {
            self.account(pid).settled = clock::process_cpu(pid).unwrap_or(0);
        }
    }

    /// Takes the records of processes that start and end.
    pub fn observe(&mut self, record: &Record, sink: &mut Sink) {
        match record.body {
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.forked(pid, record.at.time, sink)
            }
            Body::Task(TaskEvent::Exit { pid, .. }) => self.exited(pid, record.at.time, sink),
            Body::FinalCount { pid, running_ns, .. } => self.account(pid).ended_threads += running_ns,
            _ => {}
        }
    }

    /// A process was forked, perhaps with the pid of one that has ended.
    pub fn forked(&mut self, pid: u32, time: u64, sink: &mut Sink) {
        let old = self.by_pid.insert(pid, Account { since: time, ..Account::default() });
        if let Some(mut old) = old.filter(|old| old.ended.is_some()) {
            self.settle(pid, &mut old, 0, sink);
        }
    }

    pub fn add_sample(&mut self, at: Moment, cpu_ns: u64) {
        self.add_cpu_time(at.pid, cpu_ns);
        self.mark_busy(at, cpu_ns);
    }

    /// Marks CPU time of a process as accounted for. The caller writes its rows. [`Self::add_sample`] does
    /// this too.
    pub fn add_cpu_time(&mut self, pid: u32, cpu_ns: u64) {
        self.account(pid).settled += cpu_ns;
        self.sampled += cpu_ns;
        if let Some(pool) = &mut self.pool {
            pool.add_sampled(cpu_ns);
        }
    }

    /// Records when a sample's CPU time passed, so that unsampled time is placed around it.
    /// [`Self::add_sample`] does this too.
    pub fn mark_busy(&mut self, at: Moment, cpu_ns: u64) {
        self.load.add(at.pid, at.time, cpu_ns);
    }

    /// Writes as `[unsampled]` some of a thread's CPU time that [`Self::add_cpu_time`] has already
    /// accounted for.
    pub fn write_missed(&mut self, pid: u32, tid: u32, cpu_ns: u64, sink: &mut Sink) {
        if cpu_ns > 0 {
            let thread = sink.thread(pid, tid);
            let since = self.account(pid).since.max(self.load.begin);
            self.place(pid, thread, since..sink.now(), cpu_ns, sink);
            self.sampled = self.sampled.saturating_sub(cpu_ns);
        }
    }

    /// Writes time that no sample saw, of a thread that is known to have run from `since` until `at`.
    pub fn write_known(&mut self, since: u64, at: Moment, labels: LabelsId, cpu_ns: u64, sink: &mut Sink) {
        let thread = sink.thread(at.pid, at.tid);
        self.account(at.pid).settled += cpu_ns;
        self.write(at.pid, thread, labels, evenly(since..at.time, cpu_ns, CPU_PART, CPU_PART), sink);
    }

    /// A thread has ended.
    pub fn exited(&mut self, pid: u32, time: u64, sink: &mut Sink) {
        if !sink.tasks().is_alive(pid) && sink.tasks().space(pid).is_some() {
            self.account(pid).ended = Some((sink.any_thread(pid), time));
            self.last_exit = time;
        }
    }

    pub fn set_paused(&mut self, paused: bool, sink: &mut Sink) {
        self.settle_all(0, sink);
        self.paused = paused;
        self.ever_paused = true;
    }

    /// When [`Self::tick`] is next worth calling, besides before each flush.
    pub fn next_reading(&self) -> u64 {
        let interval = READING_INTERVAL.max(self.by_pid.len() as u64 * READING_INTERVAL_A_PROCESS);
        if self.paused { u64::MAX } else { self.load.begin + interval }
    }

    /// Call it before taking in samples, so that none of those that still wait counts as missing.
    pub fn read_clocks(&mut self) {
        for (pid, account) in self.by_pid.iter_mut().filter(|(_, account)| account.ended.is_none()) {
            account.on_clock = clock::process_cpu(*pid);
        }
    }

    /// Call it just after taking in samples.
    pub fn tick(&mut self, sink: &mut Sink) {
        self.settle_all(self.slack, sink);
    }

    /// `counted_ns` is how long the events ran, and `reaped_ns` what `wait` reported, pauses and
    /// all. Returns the share of the CPU time that no sample saw.
    pub fn finish(&mut self, counted_ns: u64, reaped_ns: Option<u64>, sink: &mut Sink) -> f64 {
        self.settle_all(0, sink);
        if let Some(pid) = self.launched {
            let reaped_ns = reaped_ns.filter(|_| self.use_clocks && !self.ever_paused).unwrap_or(0);
            self.write_rest(pid, counted_ns, reaped_ns, sink);
        }
        self.unsampled as f64 / (self.sampled + self.unsampled).max(1) as f64
    }

    /// Writes what only the totals of a launched program show.
    fn write_rest(&mut self, launched: u32, counted_ns: u64, reaped_ns: u64, sink: &mut Sink) {
        let now = sink.now();
        let (process, during) = self.uncounted.take().filter(|_| counted_ns > 0).unzip();
        let thread = match process.filter(|process| process.pid != launched) {
            Some(process) => {
                let (tid, name) = (process.pid, process.name.clone());
                let process = sink.add_process(process);
                sink.add_thread(Thread { process, tid, name })
            }
            None => sink.any_thread(launched),
        };
        let lacking =
            |total: u64, accounts: &Self| total.saturating_sub(accounts.sampled + accounts.unsampled);
        self.place(launched, thread, during.unwrap_or(0..now), lacking(counted_ns, self), sink);

        // Events end before a process frees its memory, which can take a good part of a second.
        let last_teardown = lacking(reaped_ns, self).min(now.saturating_sub(self.last_exit));
        self.place(launched, thread, self.last_exit..now, last_teardown, sink);
        let (parts, left) = self.load.place_beside_others(lacking(reaped_ns, self), now);
        self.write(launched, thread, LabelsId::default(), parts, sink);
        self.place(launched, thread, 0..now, left, sink);
    }

    fn settle_all(&mut self, slack: u64, sink: &mut Sink) {
        for pid in sink.tasks().live_processes() {
            self.account(pid);
        }
        let mut by_pid = std::mem::take(&mut self.by_pid);
        by_pid.retain(|pid, account| {
            self.settle(*pid, account, slack, sink);
            account.ended.is_none() && sink.tasks().is_alive(*pid)
        });
        self.by_pid = by_pid;
        // A launched program's totals show at its end what is left.
        let is_end = slack == 0 && self.launched.is_none();
        if let Some((pid, thread, cpu_ns)) = self.pool.as_mut().and_then(|pool| pool.take(is_end)) {
            self.place(pid, thread, self.load.begin..sink.now(), cpu_ns, sink);
        }
        self.load.advance(sink.now());
    }

    fn settle(&mut self, pid: u32, account: &mut Account, slack: u64, sink: &mut Sink) {
        let now = sink.now();
        // An ended process's pid may be another's by now.
        let (on_clock, slack, until) = match account.ended {
            Some((_, time)) => (account.on_clock, 0, time),
            None => (account.on_clock.take().or_else(|| clock::process_cpu(pid)), slack, now),
        };
        let last_interval = account.since.max(self.load.begin).min(until)..until;
        if account.ended.is_some() && account.ended_threads == 0 {
            let process = sink.tasks().thread_name(pid).map(|name| Process { pid, name: name.to_owned() });
            self.uncounted = process.map(|process| (process, last_interval.clone()));
        }
        let used = on_clock.filter(|_| self.use_clocks).unwrap_or(0).max(account.ended_threads);
        if let Some(pool) = self.pool.as_mut().filter(|_| used > 0 && !self.paused) {
            let ended = account.ended.map(|(thread, _)| thread);
            let thread = || ended.or_else(|| sink.tasks().is_alive(pid).then(|| sink.any_thread(pid)));
            pool.add(pid, used, account.settled, thread);
            (account.settled, account.was_missing, account.since) = (used, 0, now);
            return;
        }
        let missing = used.saturating_sub(account.settled);
        if (1..=slack).contains(&missing) {
            account.was_missing = missing;
            return;
        }
        let earlier_time =
            std::mem::replace(&mut account.since, now).min(last_interval.start)..last_interval.start;
        let earlier = std::mem::take(&mut account.was_missing).min(missing);
        account.settled += missing;
        if missing > 0 && !self.paused && (account.ended.is_some() || sink.tasks().is_alive(pid)) {
            let thread = match account.ended {
                Some((thread, _)) => thread,
                None => sink.any_thread(pid),
            };
            let parts = evenly(earlier_time, earlier, CPU_PART, CPU_PART);
            self.write(pid, thread, LabelsId::default(), parts, sink);
            self.place(pid, thread, last_interval, missing - earlier, sink);
        }
    }

    fn place(&mut self, pid: u32, thread: ThreadId, during: Range<u64>, cpu_ns: u64, sink: &mut Sink) {
        if cpu_ns > 0 {
            let parts = self.load.place(pid, during, cpu_ns, sink.now());
            self.write(pid, thread, LabelsId::default(), parts, sink);
        }
    }

    fn write(
        &mut self,
        pid: u32,
        thread: ThreadId,
        labels: LabelsId,
        parts: impl IntoIterator<Item = (u64, u64)>,
        sink: &mut Sink,
    ) {
        for (time, cpu_ns) in parts.into_iter().filter(|part| part.1 > 0) {
            self.rows.write_part(time, thread, labels, cpu_ns, sink);
            self.load.add(pid, time, cpu_ns);
            self.unsampled += cpu_ns;
        }
    }
}
