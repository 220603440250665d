//! Compares the CPU time that samples saw with the kernel's own account, and writes the
//! difference as `[unsampled]`.
//!
//! Samples miss kernel time where we lack the rights, tasks that live less than a period, and
//! whatever was lost. Each process's share comes from its CPU clock while it lives, and from its
//! threads' final counts. One task has no final count, since the kernel has handed it the events
//! that we opened. What is left at the end goes to its process, or else to the launched one.

use farprof_capture::Moment;
use farprof_sys::clock;
use farprof_wire::{
    Frame, LabelsId, Metric, Process, ResultWriter, Sample, Series, SeriesId, StackEnd, Thread, ThreadId,
    UNKNOWN_CPU, Unit,
};
use rustc_hash::FxHashMap;

use super::recording::Recording;

pub const UNSAMPLED_SERIES: &str = "unsampled";

#[derive(Default)]
struct Account {
    /// CPU time that is in the result, or that was spent while we were not recording.
    settled: u64,
    ended_threads: u64,
    /// Who to charge, once the process has ended.
    ended: Option<ThreadId>,
}

/// Writes CPU time, or another count, that no sample saw.
#[derive(Clone, Copy)]
pub struct Unsampled {
    series: SeriesId,
    frame: Frame,
}

impl Unsampled {
    pub fn new(recording: &mut Recording) -> Self {
        Self::of(Metric::new("cpu-time", Unit::Nanoseconds), recording)
    }

    pub fn of(metric: Metric, recording: &mut Recording) -> Self {
        let series = Series { name: UNSAMPLED_SERIES.to_owned(), metrics: vec![metric], spans: false };
        Self {
            series: recording.capture.writer.add_series(series),
            frame: recording.capture.marker("[unsampled]"),
        }
    }

    pub fn write_at(&self, at: Moment, labels: LabelsId, value: u64, recording: &mut Recording) {
        let capture = &mut recording.capture;
        let thread = capture.tasks.thread_id(at.pid, at.tid, &mut capture.writer);
        self.write(at.time, thread, labels, value, &mut capture.writer);
    }

    pub fn write(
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
    slack: u64,
    by_pid: FxHashMap<u32, Account>,
    sampled: u64,
    unsampled: u64,
    use_clocks: bool,
    paused: bool,
    ever_paused: bool,
    launched: Option<u32>,
    /// The process that ended with no final count.
    uncounted: Option<Process>,
}

impl Accounts {
    pub fn new(period_ns: u64, launched: Option<u32>, paused: bool, recording: &mut Recording) -> Self {
        Self {
            rows: Unsampled::new(recording),
            slack: 2 * period_ns,
            by_pid: FxHashMap::default(),
            sampled: 0,
            unsampled: 0,
            use_clocks: true,
            paused,
            ever_paused: paused,
            launched,
            uncounted: None,
        }
    }

    /// Without them, only the events' own counts are used.
    pub fn use_clocks(&mut self, use_clocks: bool) {
        self.use_clocks = use_clocks;
    }

    /// Leaves out the time that a process has used so far.
    pub fn open(&mut self, pid: u32) {
        self.by_pid.entry(pid).or_insert_with(|| Account {
            settled: clock::process_cpu(pid).unwrap_or(0),
            ..Account::default()
        });
    }

    /// A process was forked, perhaps with the pid of one that has ended.
    pub fn forked(&mut self, pid: u32, recording: &mut Recording) {
        if let Some(mut old) = self.by_pid.remove(&pid).filter(|old| old.ended.is_some()) {
            self.settle(pid, &mut old, 0, recording);
        }
    }

    pub fn add_sample(&mut self, pid: u32, cpu_ns: u64) {
        self.by_pid.entry(pid).or_default().settled += cpu_ns;
        self.sampled += cpu_ns;
    }

    /// Writes a thread's own part of what [`Self::add_sample`] was given, which no sample saw after all.
    pub fn write_missed(&mut self, pid: u32, tid: u32, cpu_ns: u64, recording: &mut Recording) {
        if cpu_ns > 0 {
            let thread = recording.capture.tasks.thread_id(pid, tid, &mut recording.capture.writer);
            self.write(thread, cpu_ns, recording);
            self.sampled = self.sampled.saturating_sub(cpu_ns);
        }
    }

    pub fn add_final_count(&mut self, pid: u32, cpu_ns: u64) {
        self.by_pid.entry(pid).or_default().ended_threads += cpu_ns;
    }

    /// A thread has ended.
    pub fn exited(&mut self, pid: u32, recording: &mut Recording) {
        let capture = &mut recording.capture;
        if !capture.tasks.is_alive(pid) && capture.tasks.space(pid).is_some() {
            let thread = capture.tasks.any_thread_id(pid, &mut capture.writer);
            self.by_pid.entry(pid).or_default().ended = Some(thread);
        }
    }

    pub fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.settle_all(0, recording);
        self.paused = paused;
        self.ever_paused = true;
    }

    /// Call it just after taking in samples.
    pub fn tick(&mut self, recording: &mut Recording) {
        self.settle_all(self.slack, recording);
    }

    /// `counted_ns` is how long the events ran, and `reaped_ns` what `wait` reported, pauses and
    /// all. Returns the share of the CPU time that no sample saw.
    pub fn finish(&mut self, counted_ns: u64, reaped_ns: Option<u64>, recording: &mut Recording) -> f64 {
        self.settle_all(0, recording);
        let total = counted_ns.max(reaped_ns.filter(|_| self.use_clocks && !self.ever_paused).unwrap_or(0));
        if let Some(pid) = self.launched {
            let capture = &mut recording.capture;
            let thread = match self.uncounted.take().filter(|process| process.pid != pid) {
                Some(process) => {
                    let (tid, name) = (process.pid, process.name.clone());
                    let process = capture.writer.add_process(process);
                    capture.writer.add_thread(Thread { process, tid, name })
                }
                None => capture.tasks.any_thread_id(pid, &mut capture.writer),
            };
            self.write(thread, total.saturating_sub(self.sampled + self.unsampled), recording);
        }
        self.unsampled as f64 / (self.sampled + self.unsampled).max(1) as f64
    }

    fn settle_all(&mut self, slack: u64, recording: &mut Recording) {
        let mut by_pid = std::mem::take(&mut self.by_pid);
        for pid in recording.capture.tasks.live_processes() {
            by_pid.entry(pid).or_default();
        }
        by_pid.retain(|pid, account| {
            self.settle(*pid, account, slack, recording);
            account.ended.is_none() && recording.capture.tasks.is_alive(*pid)
        });
        self.by_pid = by_pid;
    }

    fn settle(&mut self, pid: u32, account: &mut Account, slack: u64, recording: &mut Recording) {
        let capture = &mut recording.capture;
        // An ended process's pid may be another's by now.
        let (on_clock, slack) = if account.ended.is_some() {
            (None, 0)
        } else {
            (clock::process_cpu(pid).filter(|_| self.use_clocks), slack)
        };
        if account.ended.is_some() && account.ended_threads == 0 {
            self.uncounted =
                capture.tasks.thread_name(pid).map(|name| Process { pid, name: name.to_owned() });
        }
        let missing = on_clock.unwrap_or(0).max(account.ended_threads).saturating_sub(account.settled);
        if missing > slack && (account.ended.is_some() || capture.tasks.is_alive(pid)) {
            account.settled += missing;
            if !self.paused {
                let thread =
                    account.ended.unwrap_or_else(|| capture.tasks.any_thread_id(pid, &mut capture.writer));
                self.write(thread, missing, recording);
            }
        }
    }

    fn write(&mut self, thread: ThreadId, cpu_ns: u64, recording: &mut Recording) {
        if cpu_ns > 0 {
            self.rows.write(
                recording.now(),
                thread,
                LabelsId::default(),
                cpu_ns,
                &mut recording.capture.writer,
            );
            self.unsampled += cpu_ns;
        }
    }
}
