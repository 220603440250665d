//! Follows each thread on and off the CPU. It reads no file and no clock.
//!
//! Invariant: every nanosecond of a thread's recorded life is in one wait, or is CPU time. The one
//! exception is a thread that ends while records are being lost.

use std::ops::Range;

use farprof_capture::Moment;
use farprof_wire::{StackEnd, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use super::audit::{Audit, Reading};
use super::busy::Busy;
use super::pool::{Pool, SeenWait};
use crate::spread::evenly;
use crate::waits::cause::WaitKind;
use crate::waits::role::Role;
use crate::waits::rows::{Detail, WaitRow};
use crate::waits::site::{Inspection, WaitSite};
use crate::{MILLISECOND, SECOND};

/// A woken thread's time until it runs is a wait for a CPU from this length on.
const NOTABLE_LATENCY: u64 = 50_000;
/// Rows that need no stack are kept to this many a second, however many threads there are.
const BARE_ROWS_A_SECOND: u64 = 5000;
const MIN_SLICE: u64 = 10 * MILLISECOND;
/// How long a wait is held back for an inspection to reach it, when there are a great many threads.
const PATIENCE: u64 = 10 * SECOND;
/// How many sampling periods a thread's CPU time may run ahead of its samples.
const SLACK_PERIODS: u64 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Blocked,
    Runnable,
}

struct Thread {
    pid: u32,
    state: State,
    /// The state is from /proc, and the thread's first record may say otherwise.
    is_guessed: bool,
    /// When it was last seen on a CPU whose records were lost, until it turned up on another.
    unseen: Vec<Range<u64>>,
    cpu: u32,
    /// When the state began, and how much of it has been written.
    since: u64,
    written_until: u64,
    /// What the kernel took as the thread left the CPU.
    sampled: Option<WaitSite>,
    inspection: Option<Inspection>,
    woken: Option<(u64, String)>,
    /// Whether it is in `States::switched`.
    is_listed: bool,
    /// CPU time that no sample stands for yet.
    unsampled: i64,
    /// From when some of that is, and when the thread's last run ended.
    unsampled_since: u64,
    last_ran: u64,
    audit: Audit,
    blocked: Pool,
    runnable: Pool,
}

/// CPU time that no sample saw.
pub struct UnsampledRow {
    /// It passed between this time and `at`.
    pub since: u64,
    pub at: Moment,
    pub busy: usize,
    pub nanoseconds: u64,
}

/// The rows that wait to be written, and the settings that all threads share.
pub struct Totals {
    pub waits: Vec<WaitRow>,
    pub unsampled: Vec<UnsampledRow>,
    /// The time between two looks at a thread.
    pub inspection_interval: u64,
    busy: Busy,
    slack: u64,
    /// A wait with no stack has a row of its own from this length on.
    grain: u64,
}

pub struct States {
    threads: FxHashMap<u32, Thread>,
    /// The threads that have changed state since the last round of inspections.
    switched: Vec<u32>,
    /// The pid and tid of those whose account should be read.
    to_audit: Vec<(u32, u32)>,
    /// The CPUs whose records are being lost, and since when.
    lost_cpus: FxHashMap<u32, u64>,
    pub totals: Totals,
}

impl Totals {
    fn add_unsampled(&mut self, since: u64, at: Moment, nanoseconds: u64) {
        if nanoseconds > 0 {
            let busy = self.busy.unsampled(nanoseconds);
            self.unsampled.push(UnsampledRow { since, at, busy, nanoseconds });
        }
    }
}

impl Thread {
    fn at(&self, tid: u32, time: u64) -> Moment {
        Moment { time, pid: self.pid, tid, cpu: self.cpu }
    }

    fn has_inspection(&self) -> bool {
        self.inspection.as_ref().is_some_and(|inspection| inspection.from >= self.since)
    }

    /// Whether the kernel's sample has all that an inspection could give.
    fn is_fully_sampled(&self) -> bool {
        let stack = self.sampled.as_ref().and_then(|sampled| sampled.stack.as_ref());
        stack.is_some_and(|stack| {
            !matches!(
                stack.end,
                StackEnd::CopyExhausted
                    | StackEnd::OtherStack
                    | StackEnd::AbsentPage
                    | StackEnd::NoStackPointer
            )
        })
    }

    fn run_until(&mut self, tid: u32, time: u64, slack: u64, totals: &mut Totals) {
        if self.state == State::Running {
            let nanoseconds = time.saturating_sub(self.written_until);
            self.unsampled += nanoseconds as i64;
            self.written_until += nanoseconds;
            self.audit.add(nanoseconds);
        }
        if self.unsampled > slack as i64 {
            let (nanoseconds, until) = (std::mem::take(&mut self.unsampled) as u64, self.written_until);
            // No sample came in this stretch of CPU time, so the part that one can still stand for is the
            // end of the current run.
            let this_run = if self.state == State::Running { nanoseconds.min(until - self.since) } else { 0 };
            totals.busy.change(time, 0);
            let since = std::mem::replace(&mut self.unsampled_since, until).min(self.last_ran);
            totals.add_unsampled(since, self.at(tid, self.last_ran), nanoseconds - this_run);
            totals.add_unsampled(until - this_run, self.at(tid, until), this_run);
        }
    }

    /// The best that is known of the current wait, if it lasts until `end`.
    fn site(&self, end: u64) -> Option<&WaitSite> {
        let inspection = self.inspection.as_ref().filter(|inspection| {
            self.state == State::Blocked && self.has_inspection() && inspection.until <= end
        });
        let inspection = inspection.map(|inspection| &inspection.site);
        let is_whole = |inspection: &&WaitSite| {
            inspection.stack.as_ref().is_some_and(|stack| stack.end == StackEnd::Complete)
        };
        inspection
            .filter(is_whole)
            .filter(|_| !self.is_fully_sampled())
            .or(self.sampled.as_ref())
            .or(inspection)
    }

    /// Writes what is left of the current wait up to `end`.
    fn wait_until(&mut self, tid: u32, end: u64, totals: &mut Totals) {
        let end = end.max(self.written_until);
        let (at, count) = (self.at(tid, self.written_until), u64::from(self.written_until == self.since));
        let (length, is_blocked) = (end - at.time, self.state == State::Blocked);
        let mut detail = self.site(end).map(|site| site.clone().into_detail(end));
        // An inspection that takes almost as long as a wait seldom ends before the wait does. So for such
        // short waits it counts even if it overran.
        let inspection_length =
            self.inspection.as_ref().map_or(0, |inspection| inspection.until - inspection.from);
        let is_fleeting = length < 2 * inspection_length;
        let missed_inspection = self.inspection.take_if(|inspection| {
            detail.is_none() && is_blocked && inspection.from < end && inspection.until > self.since
        });
        self.written_until = end;

        let time_for_inspection = if is_fleeting { length } else { length - inspection_length };
        let chance_of_inspection =
            if is_blocked { time_for_inspection as f64 / totals.inspection_interval as f64 } else { 0.0 };
        let seen_wait =
            |detail, is_written| SeenWait { detail, time: at.time, chance_of_inspection, is_written };
        let pool = if is_blocked { &mut self.blocked } else { &mut self.runnable };
        let long = if is_blocked { totals.grain.max(3 * totals.inspection_interval) } else { totals.grain };
        let mut class = (count == 1 && length < long).then(|| pool.count(length, self.sampled.is_some()));
        if let (None, Some(class)) = (&detail, &mut class) {
            class.add_unseen(at, length, totals.grain.max(MIN_SLICE));
            if let Some(inspection) = missed_inspection.filter(|_| is_fleeting) {
                class.add_seen_wait(seen_wait(inspection.site.without_callers().into_detail(end), false));
            }
            return;
        }

        let woken = self.woken.take().filter(|_| is_blocked);
        let ready =
            woken.as_ref().map(|woken| woken.0.max(at.time)).filter(|ready| ready + NOTABLE_LATENCY <= end);
        let mut detail =
            detail.take().unwrap_or(Detail::bare(if is_blocked { WaitKind::Unknown } else { WaitKind::Cpu }));
        detail.waker = woken.map(|woken| woken.1);
        if let Some(class) = class {
            class.add_seen_wait(seen_wait(detail.clone(), true));
        }
        let latency = ready.map(|ready| {
            let detail = Detail {
                stack: detail.stack.clone(),
                task: detail.task.clone(),
                ..Detail::bare(WaitKind::Cpu)
            };
            WaitRow {
                at: Moment { time: ready, ..at },
                nanoseconds: end - ready,
                count: 0,
                is_single: true,
                like: None,
                detail,
            }
        });
        let nanoseconds = ready.unwrap_or(end) - at.time;
        totals.waits.push(WaitRow { at, nanoseconds, count, is_single: true, like: None, detail });
        totals.waits.extend(latency);
    }

    fn leave_state(&mut self, tid: u32, time: u64, totals: &mut Totals) {
        if self.state == State::Running {
            self.run_until(tid, time, totals.slack, totals);
            totals.busy.change(time, -1);
            self.last_ran = self.written_until;
        } else {
            self.wait_until(tid, time, totals);
            self.sampled = None;
        }
        self.woken = None;
    }

    /// Counts the time of `gap` neither as running nor as waiting.
    fn leave_out(&mut self, tid: u32, gap: Range<u64>, next: State, totals: &mut Totals) {
        self.leave_state(tid, gap.start, totals);
        (self.written_until, self.is_guessed) = (self.written_until.max(gap.end), true);
        self.enter(next, totals);
    }

    /// Counts as waits of no known kind the part of `during` for which it did not run.
    fn wait_but_for(&self, tid: u32, during: Range<u64>, ran: u64, totals: &mut Totals) {
        let waited = during.end - during.start - ran;
        totals.waits.extend(evenly(during, waited, MILLISECOND, MIN_SLICE).map(|(time, nanoseconds)| {
            let (at, detail) = (self.at(tid, time), Detail::bare(WaitKind::Unknown));
            WaitRow { at, nanoseconds, count: 0, is_single: false, like: None, detail }
        }));
    }

    fn enter(&mut self, state: State, totals: &mut Totals) {
        (self.state, self.since) = (state, self.written_until);
        if state == State::Running {
            totals.busy.change(self.since, 1);
            if self.unsampled <= 0 {
                self.unsampled_since = self.since;
            }
        }
    }

    /// A record shows that the thread was running until now, or that it was not.
    fn correct(&mut self, was_running: bool, totals: &mut Totals) {
        // With a record lost, the time is in no known state, and stays where it is.
        if std::mem::take(&mut self.is_guessed) && was_running != (self.state == State::Running) {
            totals.busy.change(self.written_until, if was_running { 1 } else { -1 });
            self.state = if was_running { State::Running } else { State::Runnable };
        }
    }

    fn settle(&mut self, tid: u32, time: u64, slack: u64, totals: &mut Totals) {
        self.run_until(tid, time, slack, totals);
        self.blocked.share_out(WaitKind::Unknown, &mut totals.waits);
        self.runnable.share_out(WaitKind::Cpu, &mut totals.waits);
    }
}

impl States {
    pub fn new(cpus: usize, period: u64, inspection_interval: u64) -> Self {
        let totals = Totals {
            waits: Vec::new(),
            unsampled: Vec::new(),
            inspection_interval,
            busy: Busy::new(cpus),
            slack: SLACK_PERIODS * period,
            grain: MILLISECOND,
        };
        let (threads, switched, to_audit, lost_cpus) = Default::default();
        Self { threads, switched, to_audit, lost_cpus, totals }
    }

    pub fn has(&self, tid: u32) -> bool {
        self.threads.contains_key(&tid)
    }

    pub fn tids(&self) -> Vec<u32> {
        self.threads.keys().copied().collect()
    }

    /// `is_guessed` says that the state is from /proc.
    pub fn begin(&mut self, pid: u32, tid: u32, time: u64, state: State, is_guessed: bool) {
        // The scheduler's account goes on across an exec.
        let audit = self.remove(tid, time).map(|old| old.audit).unwrap_or_default();
        let mut thread = Thread {
            pid,
            state,
            is_guessed,
            unseen: Vec::new(),
            cpu: UNKNOWN_CPU,
            since: time,
            written_until: time,
            sampled: None,
            inspection: None,
            woken: None,
            is_listed: true,
            unsampled: 0,
            unsampled_since: time,
            last_ran: time,
            audit,
            blocked: Pool::default(),
            runnable: Pool::default(),
        };
        thread.enter(state, &mut self.totals);
        self.threads.insert(tid, thread);
        self.switched.push(tid);
        let grain = SECOND / BARE_ROWS_A_SECOND * self.threads.len() as u64;
        self.totals.grain = grain.max(MILLISECOND);
    }

    /// Gives what the scheduler's account of a thread said when it began, if that is known.
    pub fn audit_from(&mut self, tid: u32, ran: Option<u64>) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.audit = Audit::starting_at(ran);
        }
    }

    /// Reads the accounts that are due. `read` takes a pid and a tid.
    pub fn audit(&mut self, mut read: impl FnMut(u32, u32) -> Option<Reading>) {
        self.to_audit.sort_unstable();
        self.to_audit.dedup();
        for (pid, tid) in self.to_audit.drain(..) {
            if let Some(thread) = self.threads.get_mut(&tid) {
                thread.audit.reading = read(pid, tid);
            }
        }
    }

    fn remove(&mut self, tid: u32, time: u64) -> Option<Thread> {
        let mut thread = self.threads.remove(&tid)?;
        thread.leave_state(tid, time, &mut self.totals);
        thread.settle(tid, time, 0, &mut self.totals);
        Some(thread)
    }

    /// The thread has ended.
    pub fn end(&mut self, tid: u32, time: u64) {
        self.remove(tid, time);
    }

    pub fn end_other_threads(&mut self, pid: u32, survivor: u32, time: u64) {
        let others = self.threads.iter().filter(|(tid, thread)| thread.pid == pid && **tid != survivor);
        for tid in others.map(|(tid, _)| *tid).collect::<Vec<_>>() {
            self.end(tid, time);
        }
    }

    /// The recording has ended at `time`, and the thread kept its state until `unchanged_until`.
    /// So an inspection in between holds for its last wait.
    pub fn cut(&mut self, tid: u32, time: u64, unchanged_until: u64) {
        let inspection = self.threads.get_mut(&tid).and_then(|thread| thread.inspection.as_mut());
        if let Some(inspection) = inspection.filter(|inspection| inspection.until <= unchanged_until) {
            (inspection.from, inspection.until) = (inspection.from.min(time), inspection.until.min(time));
        }
        self.end(tid, time);
    }

    /// Writes all CPU time up to `time` that no sample stands for.
    pub fn write_cpu_time(&mut self, time: u64) {
        for (tid, thread) in &mut self.threads {
            thread.run_until(*tid, time, 0, &mut self.totals);
        }
    }

    /// Records were lost from `at` on, so its thread cannot be taken to run until its next one.
    pub fn lose_track(&mut self, at: Moment) {
        self.lost_cpus.entry(at.cpu).or_insert(at.time);
        if self.threads.get(&at.tid).is_some_and(|thread| thread.state == State::Running) {
            self.switch(at, State::Blocked);
        }
    }

    /// Divides the time of lost records into running and waiting, by the scheduler's accounts.
    /// Every record up to the gap's end that was not lost must have been taken in.
    /// Returns whether it left out the time of a thread whose account is gone.
    pub fn bridge(&mut self, gap: Range<u64>, mut read: impl FnMut(u32, u32) -> Option<Reading>) -> bool {
        let mut has_left_out = false;
        self.lost_cpus.clear();
        for (tid, thread) in &mut self.threads {
            let (unseen, is_running) = (std::mem::take(&mut thread.unseen), thread.state == State::Running);
            if is_running && unseen.is_empty() {
                continue;
            }
            let Some(reading) = read(thread.pid, *tid) else {
                if !is_running {
                    thread.leave_out(*tid, gap.clone(), State::Blocked, &mut self.totals);
                }
                has_left_out = true;
                continue;
            };
            // It may have run for all the time since the gap, and later records will show that.
            let unadded =
                reading.time.saturating_sub(if is_running { thread.written_until } else { gap.end });
            let mut missing = thread.audit.restart(reading.ran).saturating_sub(unadded);
            // What it ran then is on its process's clock, and so becomes `[unsampled]`.
            for during in unseen {
                let ran = missing.min(during.end - during.start);
                missing -= ran;
                thread.wait_but_for(*tid, during, ran, &mut self.totals);
            }
            let begin = thread.written_until.max(gap.start);
            let ran = missing.min(gap.end.saturating_sub(begin));
            if is_running || ran < MILLISECOND {
                continue;
            }
            thread.leave_state(*tid, begin, &mut self.totals);
            thread.wait_but_for(*tid, begin..gap.end, ran, &mut self.totals);
            (thread.unsampled_since, thread.last_ran, thread.written_until) = (begin, gap.end, gap.end);
            (thread.unsampled, thread.is_guessed) = (thread.unsampled + ran as i64, true);
            thread.enter(State::Blocked, &mut self.totals);
            thread.run_until(*tid, gap.end, 0, &mut self.totals);
        }
        has_left_out
    }

    /// The thread ended at the end of `gap`, in which records were lost. Its account went with it, so
    /// nothing tells how much of the gap it waited. Returns whether that time was left out.
    pub fn end_in_gap(&mut self, tid: u32, gap: Range<u64>) -> bool {
        let was_unseen = self.threads.get(&tid).is_some_and(|thread| !thread.unseen.is_empty());
        let thread = self.threads.get_mut(&tid).filter(|thread| thread.state != State::Running);
        let is_unknown = was_unseen || thread.is_some();
        if let Some(thread) = thread {
            thread.leave_out(tid, gap.clone(), State::Running, &mut self.totals);
        }
        self.end(tid, gap.end);
        is_unknown
    }

    pub fn switch(&mut self, at: Moment, state: State) {
        // /proc already showed the effect of a record from before the thread was added.
        let Some(thread) = self.threads.get_mut(&at.tid).filter(|thread| at.time >= thread.since) else {
            return;
        };
        if let Some(since) = self.lost_cpus.get(&thread.cpu).map(|since| thread.written_until.max(*since))
            && thread.state != State::Running
            && at.cpu != thread.cpu
            && since < at.time
        {
            thread.leave_out(at.tid, since..at.time, State::Blocked, &mut self.totals);
            thread.unseen.push(since..at.time);
        }
        thread.correct(state != State::Running, &mut self.totals);
        if let Some(reading) = thread.audit.reading.take_if(|reading| reading.time <= at.time) {
            let is_running = thread.state == State::Running;
            let unadded = if is_running { reading.time.saturating_sub(thread.written_until) } else { 0 };
            thread.audit.compare(reading, unadded);
        }
        let mut time = at.time;
        if state == State::Running && thread.state != State::Running {
            time -= thread.audit.lead_after(time.saturating_sub(thread.written_until));
            if thread.audit.has_become_due() {
                self.to_audit.push((thread.pid, at.tid));
            }
        }
        thread.leave_state(at.tid, time, &mut self.totals);
        thread.enter(state, &mut self.totals);
        thread.cpu = at.cpu;
        match (state, &mut thread.sampled) {
            (State::Running, sampled) => *sampled = None,
            (State::Runnable, Some(sampled)) => {
                (sampled.cause, sampled.role) = (Detail::bare(WaitKind::Cpu).cause.into(), Role::Work);
            }
            _ => {}
        }
        if !std::mem::replace(&mut thread.is_listed, true) {
            self.switched.push(at.tid);
        }
    }

    /// The kernel's sample of a thread that is about to leave the CPU.
    pub fn leaving(&mut self, tid: u32, site: WaitSite) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.correct(true, &mut self.totals);
            thread.sampled = Some(site).filter(|_| thread.state == State::Running);
        }
    }

    pub fn woken(&mut self, tid: u32, time: u64, waker: impl FnOnce() -> String) {
        if let Some(thread) = self.threads.get_mut(&tid).filter(|thread| thread.state == State::Blocked) {
            thread.woken.get_or_insert_with(|| (time, waker()));
        }
    }

    /// Where a thread has been waiting until `time`, if that is known.
    pub fn site_of(&self, tid: u32, time: u64) -> Option<&WaitSite> {
        self.threads.get(&tid).filter(|thread| thread.state != State::Running)?.site(time)
    }

    /// How many threads are running, counting the one that was sampled.
    pub fn busy_cpus(&self) -> usize {
        self.totals.busy.level()
    }

    /// How far apart samples of CPU time are meant to be.
    pub fn set_period(&mut self, period: u64) {
        self.totals.slack = SLACK_PERIODS * period;
    }

    /// The most CPU time that can be waiting for samples to stand for it.
    pub fn most_unwritten(&self) -> u64 {
        self.totals.slack * self.threads.len() as u64
    }

    /// The CPU time up to `at` that no sample stands for yet.
    pub fn unsampled(&self, at: Moment) -> u64 {
        let thread = self.threads.get(&at.tid).filter(|thread| thread.state == State::Running);
        thread.map_or(0, |thread| {
            at.time.saturating_sub(thread.written_until).saturating_add_signed(thread.unsampled)
        })
    }

    pub fn cpu_sample(&mut self, at: Moment, nanoseconds: u64) {
        if let Some(thread) = self.threads.get_mut(&at.tid) {
            thread.correct(true, &mut self.totals);
            self.totals.busy.sample(nanoseconds);
            thread.unsampled -= nanoseconds as i64;
            thread.run_until(at.tid, at.time, self.totals.slack, &mut self.totals);
        }
    }

    /// The threads that may have begun a wait since the last call.
    pub fn take_switched(&mut self) -> Vec<u32> {
        let mut switched = std::mem::take(&mut self.switched);
        switched.retain(|tid| {
            self.threads.get_mut(tid).is_some_and(|thread| std::mem::take(&mut thread.is_listed))
        });
        switched
    }

    /// The thread's pid, unless an inspection could add nothing. One that ran a moment ago may be in a
    /// short wait by now, and passing it over would leave those out.
    pub fn wants_inspection(&self, tid: u32, even_if_running: bool) -> Option<u32> {
        let thread = self.threads.get(&tid)?;
        let wanted = match thread.state {
            State::Blocked => !thread.has_inspection() && !thread.is_fully_sampled(),
            State::Running | State::Runnable => even_if_running,
        };
        wanted.then_some(thread.pid)
    }

    pub fn inspected(&mut self, tid: u32, inspection: Inspection) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.inspection = Some(inspection);
        }
    }

    /// Shares out the short waits, and writes the part so far of waits that have lasted `age`.
    /// Every record up to `time` must have been taken in.
    pub fn settle(&mut self, time: u64, age: u64) {
        for (tid, thread) in &mut self.threads {
            let is_known = thread.state == State::Runnable || thread.site(time).is_some();
            let age = if is_known { age } else { age.max(PATIENCE) };
            if thread.state != State::Running && thread.written_until + age < time && thread.woken.is_none() {
                thread.wait_until(*tid, time, &mut self.totals);
            }
            thread.settle(*tid, time, self.totals.slack, &mut self.totals);
        }
    }
}

#[cfg(test)]
mod tests {
    use farprof_capture::Unwound;
    use farprof_wire::{Frame, ModuleId};
    use proptest::prelude::*;

    use super::*;

    fn at(time: u64) -> Moment {
        Moment { time, pid: 1, tid: 1, cpu: 0 }
    }

    fn site(kind: WaitKind) -> WaitSite {
        let frames = [1, 2].map(|address| Frame { module: ModuleId(0), address }).to_vec();
        WaitSite {
            stack: Some(Unwound { frames, end: StackEnd::Complete }),
            cause: Detail::bare(kind).cause.into(),
            role: Role::of_kind(kind),
            task: None,
        }
    }

    fn waits(states: &States) -> Vec<(WaitKind, u64, u64, usize)> {
        let depth = |row: &WaitRow| row.detail.stack.as_ref().map_or(0, |stack| stack.frames.len());
        states
            .totals
            .waits
            .iter()
            .map(|row| (row.detail.cause.kind, row.nanoseconds, row.count, depth(row)))
            .collect()
    }

    fn one_thread(state: State, is_guessed: bool) -> States {
        let mut states = States::new(2, MILLISECOND, MILLISECOND);
        states.begin(1, 1, 0, state, is_guessed);
        states
    }

    #[test]
    fn an_inspection_that_outlasts_its_wait_gives_no_callers() {
        for (until, depth) in [(900, 2), (1100, 1)] {
            let mut states = one_thread(State::Blocked, false);
            states.inspected(1, Inspection { from: 500, until, site: site(WaitKind::Lock) });
            states.switch(at(1000), State::Running);
            states.end(1, 1000);
            assert_eq!(waits(&states), [(WaitKind::Lock, 1000, 1, depth)]);
        }
    }

    #[test]
    fn an_inspection_that_just_misses_a_longer_wait_leaves_it_to_those_that_did_not() {
        let mut states = one_thread(State::Blocked, false);
        for (began, from) in [(0, 100), (1000, 1950)] {
            states.inspected(1, Inspection { from, until: from + 100, site: site(WaitKind::Lock) });
            states.switch(at(began + 1000), State::Running);
            states.switch(at(began + 1000), State::Blocked);
        }
        states.settle(2000, SECOND);
        assert_eq!(waits(&states), [(WaitKind::Lock, 1000, 1, 2); 2]);
    }

    #[test]
    fn an_inspection_is_not_used_for_the_next_wait() {
        let mut states = one_thread(State::Blocked, false);
        states.inspected(1, Inspection { from: 1, until: 2, site: site(WaitKind::Lock) });
        states.switch(at(SECOND), State::Running);
        states.switch(at(SECOND), State::Blocked);
        states.end(1, 3 * SECOND);
        assert_eq!(waits(&states), [(WaitKind::Lock, SECOND, 1, 2), (WaitKind::Unknown, 2 * SECOND, 1, 0)]);
    }

    #[test]
    fn a_long_wait_is_written_in_parts_and_counted_once() {
        let mut states = one_thread(State::Running, false);
        states.leaving(1, site(WaitKind::Sleep));
        states.switch(at(0), State::Blocked);
        states.settle(2 * SECOND, SECOND);
        states.woken(1, 3 * SECOND, String::new);
        states.switch(at(4 * SECOND), State::Running);
        assert_eq!(
            waits(&states),
            [
                (WaitKind::Sleep, 2 * SECOND, 1, 2),
                (WaitKind::Sleep, SECOND, 0, 2),
                (WaitKind::Cpu, SECOND, 0, 2)
            ]
        );
    }

    #[test]
    fn the_first_record_overrules_a_guess() {
        let mut states = one_thread(State::Running, true);
        states.switch(at(SECOND), State::Running);
        assert_eq!(waits(&states), [(WaitKind::Cpu, SECOND, 1, 0)]);
    }

    fn cpu_time(states: &States) -> u64 {
        states.totals.unsampled.iter().map(|row| row.nanoseconds).sum()
    }

    #[test]
    fn the_cost_of_switching_is_cpu_time_as_the_scheduler_has_it() {
        // Of each 10 µs, the records show 3 µs as running and the scheduler charges 4 µs.
        let mut states = one_thread(State::Blocked, false);
        states.audit_from(1, Some(0));
        for round in 0..100_000 {
            states.switch(at(round * 10_000 + 7000), State::Running);
            states.switch(at(round * 10_000 + 10_000), State::Blocked);
            if round % 200 == 199 {
                states.audit(|_, _| Some(Reading { time: (round + 1) * 10_000, ran: (round + 1) * 4000 }));
            }
        }
        states.end(1, SECOND);
        let waited: u64 = states.totals.waits.iter().map(|row| row.nanoseconds).sum();
        assert!(
            (399 * MILLISECOND..=400 * MILLISECOND).contains(&cpu_time(&states)),
            "{}",
            cpu_time(&states)
        );
        assert_eq!(cpu_time(&states) + waited, SECOND);
    }

    #[test]
    fn the_time_of_lost_records_is_divided_as_the_scheduler_has_it() {
        let mut states = one_thread(State::Running, false);
        states.audit_from(1, Some(0));
        states.lose_track(at(SECOND));
        states.bridge(SECOND..5 * SECOND, |_, _| Some(Reading { time: 5 * SECOND, ran: 2 * SECOND }));
        states.end(1, 5 * SECOND);
        let waited: u64 = states.totals.waits.iter().map(|row| row.nanoseconds).sum();
        assert_eq!((cpu_time(&states), waited), (2 * SECOND, 3 * SECOND));
    }

    #[test]
    fn a_thread_that_turns_up_on_another_cpu_has_not_waited_for_all_the_time_that_was_lost() {
        let moved = || {
            let mut states = one_thread(State::Running, false);
            states.audit_from(1, Some(0));
            states.lose_track(at(SECOND));
            states.switch(Moment { cpu: 1, ..at(4 * SECOND) }, State::Running);
            states
        };
        let waited = |states: &States| states.totals.waits.iter().map(|row| row.nanoseconds).sum::<u64>();
        let mut states = moved();
        states.bridge(SECOND..5 * SECOND, |_, _| Some(Reading { time: 5 * SECOND, ran: 4 * SECOND }));
        states.end(1, 5 * SECOND);
        assert_eq!(waited(&states), SECOND);
        let mut states = moved();
        assert!(states.end_in_gap(1, SECOND..5 * SECOND));
        assert_eq!(waited(&states), 0);
    }

    #[test]
    fn a_thread_that_ends_while_records_are_lost_does_not_count_as_waiting() {
        for is_seen_to_end in [true, false] {
            let mut states = one_thread(State::Blocked, false);
            states.switch(at(SECOND), State::Running);
            states.lose_track(at(2 * SECOND));
            if is_seen_to_end {
                assert!(states.end_in_gap(1, 2 * SECOND..9 * SECOND));
            } else {
                assert!(states.bridge(2 * SECOND..9 * SECOND, |_, _| None));
                states.end(1, 9 * SECOND);
            }
            let waited: u64 = states.totals.waits.iter().map(|row| row.nanoseconds).sum();
            assert_eq!((cpu_time(&states), waited), (SECOND, SECOND));
        }
    }

    #[test]
    fn an_inspection_after_the_end_holds_if_the_thread_had_not_moved() {
        for (unchanged_until, kind) in [(3 * SECOND, WaitKind::Lock), (2 * SECOND, WaitKind::Unknown)] {
            let mut states = one_thread(State::Blocked, false);
            states.inspected(
                1,
                Inspection { from: 2 * SECOND, until: 2 * SECOND + 1, site: site(WaitKind::Lock) },
            );
            states.cut(1, SECOND, unchanged_until);
            assert_eq!(
                waits(&states).iter().map(|wait| (wait.0, wait.1)).collect::<Vec<_>>(),
                [(kind, SECOND)]
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn running_and_waiting_add_up_to_the_lifetime(
            steps in prop::collection::vec((0..11u8, 0..24u32, 0..1000u64), 0..300),
            is_guessed: bool,
        ) {
            let (mut states, mut time) = (one_thread(State::Blocked, is_guessed), 0);
            for (step, scale, length) in steps {
                time += (length << scale) / 1000;
                match step {
                    0 | 1 => states.switch(at(time), State::Running),
                    2 => states.switch(at(time), State::Blocked),
                    3 => states.switch(at(time), State::Runnable),
                    4 => states.leaving(1, site(WaitKind::Lock)),
                    5 => states.inspected(1, Inspection { from: time, until: time + length, site: site(WaitKind::Pipe) }),
                    6 => states.woken(1, time, String::new),
                    7 => states.lose_track(at(time)),
                    8 => _ = states.bridge(time / 2..time, |_, _| Some(Reading { time, ran: length << scale })),
                    9 => states.threads.get_mut(&1).unwrap().audit.reading = Some(Reading { time, ran: time }),
                    _ => states.settle(time, MILLISECOND),
                }
            }
            states.end(1, time);
            let waited: u64 = states.totals.waits.iter().map(|row| row.nanoseconds).sum();
            prop_assert_eq!(waited + cpu_time(&states), time);
            prop_assert!(states.totals.unsampled.iter().all(|row| row.since <= row.at.time && row.at.time <= time));
        }
    }
}
