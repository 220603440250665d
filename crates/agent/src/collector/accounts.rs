//! Compares the CPU time that samples saw with the kernel's own account, and writes the
//! difference as `[unsampled]`, spread over the time in which it accrued.
//!
//! Samples miss kernel time where we lack the rights, tasks that live less than a period, and
//! whatever was lost. Each process's share comes from its CPU clock while it lives, and from its
//! threads' final counts. One task has no final count, since the kernel has handed it the events
//! that we opened. What is left at the end goes to its process, or else to the launched one.

use std::ops::Range;

use farprof_capture::Moment;
use farprof_sys::{clock, procfs};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{
    Frame, LabelsId, Metric, Process, ResultWriter, Sample, Series, SeriesId, StackEnd, Thread, ThreadId,
    UNKNOWN_CPU, Unit,
};
use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::recording::Recording;
use super::spread::{CPU_PART, Load, evenly};

pub const UNSAMPLED_SERIES: &str = "unsampled";
/// The rows of a count are at least this far apart.
const COUNT_SPACING: u64 = 10 * MILLISECOND;
/// The clocks tell when unsampled time passed only as finely as they are read.
const READING_INTERVAL: u64 = 100 * MILLISECOND;
/// Reading one takes a few microseconds, so with many processes they are read less often.
const READING_INTERVAL_A_PROCESS: u64 = 5 * MILLISECOND;

#[derive(Default)]
struct Account {
    /// CPU time that is in the result, or that was spent while we were not recording.
    settled: u64,
    /// When nothing was last missing, and what was missing at the last reading of the clock.
    since: u64,
    was_missing: u64,
    /// A reading from before the last samples were taken in.
    on_clock: Option<u64>,
    ended_threads: u64,
    /// Who to charge once the process has ended, and when it did.
    ended: Option<(ThreadId, u64)>,
}

/// Writes CPU time, or another count, that no sample saw.
#[derive(Clone, Copy)]
pub struct Unsampled {
    series: SeriesId,
    frame: Frame,
    is_time: bool,
}

impl Unsampled {
    pub fn new(recording: &mut Recording) -> Self {
        Self::of(Metric::new(CPU_TIME, Unit::Nanoseconds), recording)
    }

    pub fn of(metric: Metric, recording: &mut Recording) -> Self {
        let is_time = metric.unit == Unit::Nanoseconds;
        let series = Series { name: UNSAMPLED_SERIES.to_owned(), metrics: vec![metric], spans: false };
        Self { series: recording.capture.writer.add_series(series), frame: recording.unsampled, is_time }
    }

    /// Spreads `value` evenly over the time in which it accrued.
    pub fn write(
        &self,
        during: Range<u64>,
        thread: ThreadId,
        labels: LabelsId,
        value: u64,
        writer: &mut ResultWriter,
    ) {
        let (grain, spacing) = if self.is_time { (CPU_PART, CPU_PART) } else { (1, COUNT_SPACING) };
        for (time, value) in evenly(during, value, grain, spacing) {
            self.write_part(time, thread, labels, value, writer);
        }
    }

    fn write_part(
        &self,
        time: u64,
        thread: ThreadId,
        labels: LabelsId,
        value: u64,
        writer: &mut ResultWriter,
    ) {
        let stack = writer.stack(StackEnd::Unstated, &[self.frame]);
        let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
        writer.sample(self.series, sample, &[value]);
    }
}

pub struct Accounts {
    rows: Unsampled,
    /// A running process is always about a period ahead of its samples.
    pub slack: u64,
    by_pid: FxHashMap<u32, Account>,
    load: Load,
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
    pub fn new(period_ns: u64, launched: Option<u32>, paused: bool, recording: &mut Recording) -> Self {
        Self {
            rows: Unsampled::new(recording),
            slack: 2 * period_ns,
            by_pid: FxHashMap::default(),
            load: Load::new(procfs::online_cpus().len(), period_ns),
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

    /// Without them, only the events' own counts are used.
    pub fn use_clocks(&mut self, use_clocks: bool) {
        self.use_clocks = use_clocks;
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

    /// A process was forked, perhaps with the pid of one that has ended.
    pub fn forked(&mut self, pid: u32, time: u64, recording: &mut Recording) {
        let old = self.by_pid.insert(pid, Account { since: time, ..Account::default() });
        if let Some(mut old) = old.filter(|old| old.ended.is_some()) {
            self.settle(pid, &mut old, 0, recording);
        }
    }

    pub fn add_sample(&mut self, at: Moment, cpu_ns: u64) {
        self.add_cpu_time(at.pid, cpu_ns);
        self.mark_busy(at, cpu_ns);
    }

    /// Half of [`Self::add_sample`]: a process's time that the caller answers for.
    pub fn add_cpu_time(&mut self, pid: u32, cpu_ns: u64) {
        self.account(pid).settled += cpu_ns;
        self.sampled += cpu_ns;
    }

    /// The other half: where a sample is on the timeline.
    pub fn mark_busy(&mut self, at: Moment, cpu_ns: u64) {
        self.load.add(at.pid, at.time, cpu_ns);
    }

    /// Writes a thread's own part of what [`Self::add_cpu_time`] was given, which no sample saw after all.
    pub fn write_missed(&mut self, pid: u32, tid: u32, cpu_ns: u64, recording: &mut Recording) {
        if cpu_ns > 0 {
            let thread = recording.capture.tasks.thread_id(pid, tid, &mut recording.capture.writer);
            let since = self.account(pid).since.max(self.load.begin);
            self.place(pid, thread, since..recording.now(), cpu_ns, recording);
            self.sampled = self.sampled.saturating_sub(cpu_ns);
        }
    }

    /// Writes time that no sample saw, of a thread that is known to have run from `since` until `at`.
    pub fn write_known(
        &mut self,
        since: u64,
        at: Moment,
        labels: LabelsId,
        cpu_ns: u64,
        recording: &mut Recording,
    ) {
        let thread = recording.capture.tasks.thread_id(at.pid, at.tid, &mut recording.capture.writer);
        self.account(at.pid).settled += cpu_ns;
        self.write(at.pid, thread, labels, evenly(since..at.time, cpu_ns, CPU_PART, CPU_PART), recording);
    }

    pub fn add_final_count(&mut self, pid: u32, cpu_ns: u64) {
        self.account(pid).ended_threads += cpu_ns;
    }

    /// A thread has ended.
    pub fn exited(&mut self, pid: u32, time: u64, recording: &mut Recording) {
        let capture = &mut recording.capture;
        if !capture.tasks.is_alive(pid) && capture.tasks.space(pid).is_some() {
            self.account(pid).ended = Some((capture.tasks.any_thread_id(pid, &mut capture.writer), time));
            self.last_exit = time;
        }
    }

    pub fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.settle_all(0, recording);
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
    pub fn tick(&mut self, recording: &mut Recording) {
        self.settle_all(self.slack, recording);
    }

    /// `counted_ns` is how long the events ran, and `reaped_ns` what `wait` reported, pauses and
    /// all. Returns the share of the CPU time that no sample saw.
    pub fn finish(&mut self, counted_ns: u64, reaped_ns: Option<u64>, recording: &mut Recording) -> f64 {
        self.settle_all(0, recording);
        if let Some(pid) = self.launched {
            let reaped_ns = reaped_ns.filter(|_| self.use_clocks && !self.ever_paused).unwrap_or(0);
            self.write_rest(pid, counted_ns, reaped_ns, recording);
        }
        self.unsampled as f64 / (self.sampled + self.unsampled).max(1) as f64
    }

    /// Writes what only the totals of a launched program show.
    fn write_rest(&mut self, launched: u32, counted_ns: u64, reaped_ns: u64, recording: &mut Recording) {
        let (now, capture) = (recording.now(), &mut recording.capture);
        let (process, during) = self.uncounted.take().filter(|_| counted_ns > 0).unzip();
        let thread = match process.filter(|process| process.pid != launched) {
            Some(process) => {
                let (tid, name) = (process.pid, process.name.clone());
                let process = capture.writer.add_process(process);
                capture.writer.add_thread(Thread { process, tid, name })
            }
            None => capture.tasks.any_thread_id(launched, &mut capture.writer),
        };
        let lacking =
            |total: u64, accounts: &Self| total.saturating_sub(accounts.sampled + accounts.unsampled);
        self.place(launched, thread, during.unwrap_or(0..now), lacking(counted_ns, self), recording);

        // Events end before a process frees its memory, which can take a good part of a second.
        let last_teardown = lacking(reaped_ns, self).min(now.saturating_sub(self.last_exit));
        self.place(launched, thread, self.last_exit..now, last_teardown, recording);
        let (parts, left) = self.load.place_beside_others(lacking(reaped_ns, self), now);
        self.write(launched, thread, LabelsId::default(), parts, recording);
        self.place(launched, thread, 0..now, left, recording);
    }

    fn settle_all(&mut self, slack: u64, recording: &mut Recording) {
        recording.capture.tasks.live_processes().for_each(|pid| _ = self.account(pid));
        let mut by_pid = std::mem::take(&mut self.by_pid);
        by_pid.retain(|pid, account| {
            self.settle(*pid, account, slack, recording);
            account.ended.is_none() && recording.capture.tasks.is_alive(*pid)
        });
        self.by_pid = by_pid;
        self.load.advance(recording.now());
    }

    fn settle(&mut self, pid: u32, account: &mut Account, slack: u64, recording: &mut Recording) {
        let (now, capture) = (recording.now(), &mut recording.capture);
        // An ended process's pid may be another's by now.
        let (on_clock, slack, until) = match account.ended {
            Some((_, time)) => (account.on_clock, 0, time),
            None => (account.on_clock.take().or_else(|| clock::process_cpu(pid)), slack, now),
        };
        let last_interval = account.since.max(self.load.begin).min(until)..until;
        if account.ended.is_some() && account.ended_threads == 0 {
            let process = capture.tasks.thread_name(pid).map(|name| Process { pid, name: name.to_owned() });
            self.uncounted = process.map(|process| (process, last_interval.clone()));
        }
        let used = on_clock.filter(|_| self.use_clocks).unwrap_or(0).max(account.ended_threads);
        let missing = used.saturating_sub(account.settled);
        if (1..=slack).contains(&missing) {
            account.was_missing = missing;
            return;
        }
        let earlier_time =
            std::mem::replace(&mut account.since, now).min(last_interval.start)..last_interval.start;
        let earlier = std::mem::take(&mut account.was_missing).min(missing);
        account.settled += missing;
        if missing > 0 && !self.paused && (account.ended.is_some() || capture.tasks.is_alive(pid)) {
            let thread = match account.ended {
                Some((thread, _)) => thread,
                None => capture.tasks.any_thread_id(pid, &mut capture.writer),
            };
            let parts = evenly(earlier_time, earlier, CPU_PART, CPU_PART);
            self.write(pid, thread, LabelsId::default(), parts, recording);
            self.place(pid, thread, last_interval, missing - earlier, recording);
        }
    }

    fn place(
        &mut self,
        pid: u32,
        thread: ThreadId,
        during: Range<u64>,
        cpu_ns: u64,
        recording: &mut Recording,
    ) {
        if cpu_ns > 0 {
            let parts = self.load.place(pid, during, cpu_ns, recording.now());
            self.write(pid, thread, LabelsId::default(), parts, recording);
        }
    }

    fn write(
        &mut self,
        pid: u32,
        thread: ThreadId,
        labels: LabelsId,
        parts: impl IntoIterator<Item = (u64, u64)>,
        recording: &mut Recording,
    ) {
        for (time, cpu_ns) in parts.into_iter().filter(|part| part.1 > 0) {
            self.rows.write_part(time, thread, labels, cpu_ns, &mut recording.capture.writer);
            self.load.add(pid, time, cpu_ns);
            self.unsampled += cpu_ns;
        }
    }
}
