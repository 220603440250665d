//! Finds waits without switch records, by polling.
//!
//! The scheduler's own account of a thread says how long it ran and how long it waited for a CPU.
//! The rest of its life it was blocked, and inspections say where.

use std::collections::hash_map::Entry;

use anyhow::{Result, bail};
use farprof_capture::Moment;
use farprof_wire::{LabelsId, Metric, UNKNOWN_CPU, Unit};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::MILLISECOND;
use crate::sink::Sink;
use crate::source::{Context, MethodPart, Rank, Setup, Source};
use crate::unsampled::Unsampled;
use crate::waits::cause::{Objects, WaitKind};
use crate::waits::inspection::{Rounds, inspect};
use crate::waits::rows::{Detail, WaitRow, WaitWriter};
use crate::waits::schedstat::Schedstat;
use crate::waits::site::Inspection;
use farprof_wire::threading::{WAIT_COUNT, WAIT_TIME};

/// Time with no stack is written once there is this much.
const GRAIN: i64 = 10 * MILLISECOND as i64;
const MAX_PIECES: u64 = 16;

struct Thread {
    pid: u32,
    path: String,
    polled: u64,
    account: Schedstat,
    /// Blocked time that is in no row. The account lags, so it can be negative for a while.
    blocked: i64,
    waited_for_cpu: u64,
    /// Where its CPU time goes, and how much of its account has gone there.
    cpu_time: Option<(Unsampled, u64)>,
    /// The wait that the last poll found, up to the time of that poll. If a second poll finds it too, it is
    /// written as one wait and not as an estimate.
    wait: Option<WaitRow>,
}

pub struct Polled {
    threads: FxHashMap<u32, Thread>,
    rounds: Rounds,
    objects: Objects,
    waits: WaitWriter,
    /// Set if it is only for the threads that have no perf events. Nothing else sees their CPU time.
    cpu_time: Option<Unsampled>,
    paused: bool,
    next_match: u64,
}

impl Thread {
    fn at(&self, tid: u32, earlier: u64) -> Moment {
        Moment { time: self.polled.saturating_sub(earlier), pid: self.pid, tid, cpu: UNKNOWN_CPU }
    }

    /// Takes up to `most` of the blocked time.
    fn take_blocked(&mut self, most: u64) -> u64 {
        let taken = self.blocked.clamp(0, most as i64);
        self.blocked -= taken;
        taken as u64
    }

    /// Writes the time that has no stack, from `least` on.
    fn write_rest(&mut self, tid: u32, least: i64, waits: &WaitWriter, sink: &mut Sink) {
        let (at, ran) = (self.at(tid, 0), self.account.ran);
        if let Some((rows, written)) =
            self.cpu_time.as_mut().filter(|(_, written)| ran > written + least as u64)
        {
            let cpu_ns = ran - std::mem::replace(written, ran);
            let thread = sink.thread(at.pid, tid);
            let during = at.time.saturating_sub(cpu_ns)..at.time;
            rows.write(during, thread, LabelsId::default(), cpu_ns, sink);
        }
        let blocked = if self.blocked >= least { self.take_blocked(i64::MAX as u64) } else { 0 };
        let for_cpu =
            if self.waited_for_cpu as i64 >= least { std::mem::take(&mut self.waited_for_cpu) } else { 0 };
        for (kind, nanoseconds) in
            [(WaitKind::Unknown, blocked), (WaitKind::Cpu, for_cpu)].into_iter().filter(|part| part.1 > 0)
        {
            // In pieces, so that a timeline has it about where it passed.
            let piece = (GRAIN as u64).max(nanoseconds / MAX_PIECES);
            for done in (0..nanoseconds).step_by(piece as usize) {
                let (left, detail) = (nanoseconds - done, Detail::bare(kind));
                let (at, nanoseconds) = (self.at(tid, left - left.min(piece) / 2), left.min(piece));
                waits
                    .write(WaitRow { at, nanoseconds, count: 0, is_single: false, like: None, detail }, sink);
            }
        }
    }

    /// `None` once the thread has gone.
    fn poll(
        &mut self,
        tid: u32,
        inspect: impl FnOnce(u32, &mut Context) -> Option<Inspection>,
        waits: &WaitWriter,
        cx: &mut Context,
    ) -> Option<()> {
        let (account, now) = (Schedstat::read(&self.path)?, cx.sink.now());
        let (before, gap) =
            (std::mem::replace(&mut self.account, account), now - std::mem::replace(&mut self.polled, now));
        if let Some(wait) = self.wait.as_mut().filter(|_| account == before) {
            wait.nanoseconds += gap;
            wait.is_single = true;
            return Some(());
        }
        let for_cpu = account.waited_for_cpu.saturating_sub(before.waited_for_cpu);
        self.waited_for_cpu += for_cpu;
        self.blocked += gap as i64 - (account.ran.saturating_sub(before.ran) + for_cpu) as i64;

        let inspection = inspect(self.pid, cx);
        let sink = &mut *cx.sink;
        if let Some(mut wait) = self.wait.take() {
            // Its last polls may have found it woken already, and waiting for a CPU.
            let excess = self.blocked.min(0).unsigned_abs().min(for_cpu).min(wait.nanoseconds);
            self.blocked += excess as i64;
            wait.nanoseconds =
                wait.nanoseconds - excess + self.take_blocked(gap / if inspection.is_some() { 2 } else { 1 });
            waits.write(wait, sink);
        }
        if let Some(inspection) = inspection {
            let held_still = Schedstat::read(&self.path) == Some(account);
            let detail = match held_still {
                true => inspection.site.into_detail(u64::MAX),
                false => inspection.site.without_callers().into_detail(0),
            };
            let nanoseconds = self.take_blocked(gap);
            self.wait = Some(WaitRow {
                at: self.at(tid, nanoseconds),
                nanoseconds,
                count: 1,
                is_single: false,
                like: None,
                detail,
            });
            // Only now is the account up to date.
            self.write_rest(tid, GRAIN, waits, sink);
        } else {
            let blocked = std::mem::take(&mut self.blocked);
            self.write_rest(tid, GRAIN, waits, sink);
            self.blocked = blocked;
        }
        Some(())
    }

    fn close(mut self, tid: u32, waits: &WaitWriter, sink: &mut Sink) {
        if let Some(wait) = self.wait.take() {
            waits.write(wait, sink);
        }
        self.write_rest(tid, 0, waits, sink);
    }
}

impl Polled {
    pub fn for_all_threads(setup: &mut Setup) -> Result<Self> {
        if Schedstat::read("/proc/self/schedstat").is_none_or(|own| own.turns == 0) {
            bail!(
                "cannot find waits: the target's kernel gives this user no switch records, and has no /proc/PID/schedstat\n\
                 Run `farprof doctor` for what perf events need there, or collect hotspots."
            );
        }
        let text = "Waits were found by polling, so each is known only to a few milliseconds, and wait-count \
                    leaves out those that fell between two polls.";
        setup.sink.warn_of_detail(text.to_owned());
        Ok(Self::new(None, setup))
    }

    /// For those that there were no descriptors for.
    pub fn for_threads_without_events(setup: &mut Setup) -> Self {
        Self { next_match: u64::MAX, ..Self::new(Some(Unsampled::new(setup.sink)), setup) }
    }

    fn new(cpu_time: Option<Unsampled>, setup: &mut Setup) -> Self {
        Self {
            threads: FxHashMap::default(),
            rounds: Rounds::default(),
            objects: Objects::new(setup.sink.clock()),
            waits: WaitWriter::new(setup.sink),
            cpu_time,
            paused: setup.paused,
            next_match: 0,
        }
    }

    /// Takes on the threads that have started, and lets go of those that have ended.
    fn match_tasks(&mut self, cx: &mut Context) {
        let is_for_all = self.cpu_time.is_none();
        let is_ours = |(_, tid): &(u32, u32)| !self.paused && (is_for_all || cx.perf.leaves_out(*tid));
        let threads: Vec<_> = cx.sink.tasks().live_threads().filter(is_ours).collect();
        self.watch(threads, cx);
        self.next_match = if is_for_all { cx.sink.now() + self.rounds.interval() } else { u64::MAX };
    }

    /// Polls these threads from now on, and no others. Each is given by its pid and tid.
    fn watch(&mut self, threads: impl IntoIterator<Item = (u32, u32)>, cx: &mut Context) {
        let mut kept = FxHashSet::default();
        for (pid, tid) in threads {
            kept.insert(tid);
            if let Entry::Vacant(entry) = self.threads.entry(tid) {
                let (path, polled) = (format!("/proc/{pid}/task/{tid}/schedstat"), cx.sink.now());
                let Some(account) = Schedstat::read(&path) else { continue };
                // Waits that fall between two polls have their time, but no count.
                let thread = cx.sink.thread(pid, tid);
                cx.sink.mark_lower_bounds([Metric::new(WAIT_COUNT, Unit::Count)], thread, polled);
                entry.insert(Thread {
                    pid,
                    path,
                    polled,
                    account,
                    blocked: 0,
                    waited_for_cpu: 0,
                    cpu_time: self.cpu_time.map(|rows| (rows, account.ran)),
                    wait: None,
                });
            }
        }
        for (tid, mut thread) in self.threads.extract_if(|tid, _| !kept.contains(tid)) {
            thread.poll(tid, |_, _| None, &self.waits, cx);
            thread.close(tid, &self.waits, cx.sink);
        }
    }
}

impl Source for Polled {
    fn method(&self) -> Option<MethodPart> {
        self.cpu_time.is_none().then(|| MethodPart {
            name: "polling",
            description: "waits by polling".to_owned(),
            metric: Some((Rank::Waits, WAIT_TIME.to_owned())),
        })
    }

    fn attach(&mut self, _pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.next_match = 0;
        Ok(())
    }

    fn deadline(&self) -> u64 {
        if self.threads.is_empty() { u64::MAX } else { self.rounds.next }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_match {
            self.match_tasks(cx);
        }
        let Self { threads, rounds, objects, waits, .. } = self;
        if threads.is_empty() {
            return;
        }
        let now = cx.sink.now();
        rounds.start_if_due(now, || threads.keys().copied().collect());
        rounds.work(now, |tid| {
            let inspect_thread = |pid, cx: &mut Context| {
                if cx.refresh_thread(tid) { inspect(pid, tid, objects, cx.sink) } else { None }
            };
            let has_gone = threads
                .get_mut(&tid)
                .is_some_and(|thread| thread.poll(tid, inspect_thread, waits, cx).is_none());
            if has_gone && let Some(thread) = threads.remove(&tid) {
                thread.close(tid, waits, cx.sink);
            }
            true
        });
    }

    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        self.paused = paused;
        self.match_tasks(cx);
    }

    /// Writes the part so far of each long wait.
    fn tick(&mut self, cx: &mut Context) {
        self.match_tasks(cx);
        let waits = self.threads.values_mut().filter_map(|thread| thread.wait.as_mut());
        for wait in waits.filter(|wait| wait.nanoseconds >= 100 * MILLISECOND) {
            self.waits.write(wait.clone(), cx.sink);
            wait.at.time += wait.nanoseconds;
            (wait.nanoseconds, wait.count) = (0, 0);
        }
    }
}
