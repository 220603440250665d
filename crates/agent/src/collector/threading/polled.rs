//! Finds waits without switch records, by polling.
//!
//! The scheduler's own account of a thread says how long it ran and how long it waited for a CPU.
//! The rest of its life it was blocked, and looks say where.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};
use farprof_capture::Moment;
use farprof_wire::{LabelsId, Method, Note, UNKNOWN_CPU};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cause::{Kind, Objects};
use super::look::{Rounds, look_at};
use super::rows::{Detail, WaitRow, WaitWriter};
use super::sighting::Look;
use crate::collector::accounts::Unsampled;
use crate::collector::recording::Recording;
use crate::collector::{MILLISECOND, Sampler};

/// Time with no stack is written once there is this much.
const GRAIN: i64 = 10 * MILLISECOND as i64;
const MAX_PIECES: u64 = 16;

/// A thread's `schedstat` file.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Account {
    ran: u64,
    waited_for_cpu: u64,
    turns: u64,
}

impl Account {
    fn read(path: &str) -> Option<Self> {
        let mut text = [0; 64];
        let length = File::open(path).ok()?.read_at(&mut text, 0).ok()?;
        let mut numbers = str::from_utf8(&text[..length]).ok()?.split_ascii_whitespace().flat_map(str::parse);
        Some(Self { ran: numbers.next()?, waited_for_cpu: numbers.next()?, turns: numbers.next()? })
    }
}

/// How long a thread has run, by the scheduler's account. It lags by up to a tick while the thread runs.
pub fn scheduled_time(pid: u32, tid: u32) -> Option<u64> {
    Some(Account::read(&format!("/proc/{pid}/task/{tid}/schedstat"))?.ran)
}

struct Thread {
    pid: u32,
    path: String,
    polled: u64,
    account: Account,
    /// Blocked time that is in no row. The account lags, so it can be negative for a while.
    blocked: i64,
    waited_for_cpu: u64,
    /// Where its CPU time goes, and how much of its account has gone there.
    cpu_time: Option<(Unsampled, u64)>,
    /// The wait that the last poll found, up to that poll. It is single once a second poll finds it.
    wait: Option<WaitRow>,
}

pub struct Polled {
    threads: FxHashMap<u32, Thread>,
    rounds: Rounds,
    objects: Objects,
    waits: WaitWriter,
    cpu_time: Option<Unsampled>,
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
    fn write_rest(&mut self, tid: u32, least: i64, waits: &WaitWriter, recording: &mut Recording) {
        let (at, ran) = (self.at(tid, 0), self.account.ran);
        if let Some((rows, written)) =
            self.cpu_time.as_mut().filter(|(_, written)| ran > written + least as u64)
        {
            let (cpu_ns, capture) = (ran - std::mem::replace(written, ran), &mut recording.capture);
            let thread = capture.tasks.thread_id(at.pid, tid, &mut capture.writer);
            let during = at.time.saturating_sub(cpu_ns)..at.time;
            rows.write(during, thread, LabelsId::default(), cpu_ns, &mut capture.writer);
        }
        let blocked = if self.blocked >= least { self.take_blocked(i64::MAX as u64) } else { 0 };
        let for_cpu =
            if self.waited_for_cpu as i64 >= least { std::mem::take(&mut self.waited_for_cpu) } else { 0 };
        for (kind, nanoseconds) in
            [(Kind::Unknown, blocked), (Kind::Cpu, for_cpu)].into_iter().filter(|part| part.1 > 0)
        {
            // In pieces, so that a timeline has it about where it passed.
            let piece = (GRAIN as u64).max(nanoseconds / MAX_PIECES);
            for done in (0..nanoseconds).step_by(piece as usize) {
                let (left, detail) = (nanoseconds - done, Detail::bare(kind));
                let (at, nanoseconds) = (self.at(tid, left - left.min(piece) / 2), left.min(piece));
                waits.write(WaitRow { at, nanoseconds, count: 0, is_single: false, detail }, recording);
            }
        }
    }

    /// `None` once the thread has gone.
    fn poll(
        &mut self,
        tid: u32,
        look: impl FnOnce(u32, &mut Recording) -> Option<Look>,
        waits: &WaitWriter,
        recording: &mut Recording,
    ) -> Option<()> {
        let (account, now) = (Account::read(&self.path)?, recording.now());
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

        let look = look(self.pid, recording);
        if let Some(mut wait) = self.wait.take() {
            // Its last polls may have found it woken already, and waiting for a CPU.
            let excess = self.blocked.min(0).unsigned_abs().min(for_cpu).min(wait.nanoseconds);
            self.blocked += excess as i64;
            wait.nanoseconds =
                wait.nanoseconds - excess + self.take_blocked(gap / if look.is_some() { 2 } else { 1 });
            waits.write(wait, recording);
        }
        if let Some(look) = look {
            let held_still = Account::read(&self.path) == Some(account);
            let detail = match held_still {
                true => look.sighting.into_detail(u64::MAX),
                false => look.sighting.without_callers().into_detail(0),
            };
            let nanoseconds = self.take_blocked(gap);
            self.wait = Some(WaitRow {
                at: self.at(tid, nanoseconds),
                nanoseconds,
                count: 1,
                is_single: false,
                detail,
            });
            // Only now is the account up to date.
            self.write_rest(tid, GRAIN, waits, recording);
        } else {
            let blocked = std::mem::take(&mut self.blocked);
            self.write_rest(tid, GRAIN, waits, recording);
            self.blocked = blocked;
        }
        Some(())
    }

    fn close(mut self, tid: u32, waits: &WaitWriter, recording: &mut Recording) {
        self.wait.take().into_iter().for_each(|wait| waits.write(wait, recording));
        self.write_rest(tid, 0, waits, recording);
    }
}

impl Polled {
    /// With `cpu_time`, it also writes how long the threads ran, for those that nothing samples.
    pub fn new(waits: WaitWriter, cpu_time: Option<Unsampled>, recording: &Recording) -> Self {
        Self {
            threads: FxHashMap::default(),
            rounds: Rounds::default(),
            objects: Objects::new(recording.clock),
            waits,
            cpu_time,
        }
    }

    /// Polls these threads from now on, and no others. Each is given by its pid and tid.
    pub fn watch(&mut self, threads: impl IntoIterator<Item = (u32, u32)>, recording: &mut Recording) {
        let mut kept = FxHashSet::default();
        for (pid, tid) in threads {
            kept.insert(tid);
            if let Entry::Vacant(entry) = self.threads.entry(tid) {
                let (path, polled) = (format!("/proc/{pid}/task/{tid}/schedstat"), recording.now());
                let Some(account) = Account::read(&path) else { continue };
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
            thread.poll(tid, |_, _| None, &self.waits, recording);
            thread.close(tid, &self.waits, recording);
        }
    }

    pub fn next_turn(&self) -> u64 {
        if self.threads.is_empty() { u64::MAX } else { self.rounds.next }
    }

    /// `refresh` is as [`Sampler::refresh`].
    pub fn turn(&mut self, recording: &mut Recording, mut refresh: impl FnMut(u32, &mut Recording) -> bool) {
        let Self { threads, rounds, objects, waits, .. } = self;
        let now = recording.now();
        if threads.is_empty() {
            return;
        }
        rounds.start_if_due(now, || threads.keys().copied().collect());
        rounds.work(now, |tid| {
            let look = |pid, recording: &mut Recording| {
                refresh(tid, recording).then(|| look_at(pid, tid, objects, recording))?
            };
            if threads.get_mut(&tid).is_some_and(|thread| thread.poll(tid, look, waits, recording).is_none())
            {
                threads.remove(&tid).into_iter().for_each(|thread| thread.close(tid, waits, recording));
            }
            true
        });
    }

    /// Writes the part so far of each long wait.
    pub fn settle(&mut self, recording: &mut Recording) {
        let waits = self.threads.values_mut().filter_map(|thread| thread.wait.as_mut());
        for wait in waits.filter(|wait| wait.nanoseconds >= 100 * MILLISECOND) {
            self.waits.write(wait.clone(), recording);
            wait.at.time += wait.nanoseconds;
            (wait.nanoseconds, wait.count) = (0, 0);
        }
    }
}

/// Threading by polling, beside another sampler that takes the CPU time and follows the tasks.
pub struct Polling {
    cpu: Box<dyn Sampler>,
    polled: Polled,
    paused: bool,
    next_match: u64,
}

impl Polling {
    pub fn start(cpu: Box<dyn Sampler>, paused: bool, recording: &mut Recording) -> Result<Self> {
        if Account::read("/proc/self/schedstat").is_none_or(|own| own.turns == 0) {
            bail!(
                "cannot find waits: the target's kernel gives this user no switch records, and has no /proc/PID/schedstat\n\
                 Run `farprof doctor` for what perf events need there, or collect hotspots."
            );
        }
        let text = "Waits were found by polling, so each is known only to a few milliseconds, and wait-count \
                    leaves out those that fell between two polls.";
        recording.note(Note { limits_trust: true, text: text.to_owned() });
        Ok(Self {
            cpu,
            polled: Polled::new(WaitWriter::new(recording), None, recording),
            paused,
            next_match: 0,
        })
    }

    fn match_tasks(&mut self, recording: &mut Recording) {
        let threads: Vec<_> = recording.capture.tasks.live_threads().filter(|_| !self.paused).collect();
        self.polled.watch(threads, recording);
        self.next_match = recording.now() + self.polled.rounds.interval();
    }
}

impl Sampler for Polling {
    fn method(&self) -> Method {
        super::method(self.cpu.method(), "by polling")
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        self.cpu.attach(pids, recording)
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let has_message = self.cpu.turn(recording, control, deadline.min(self.polled.next_turn()))?;
        if recording.now() >= self.next_match {
            self.match_tasks(recording);
        }
        self.polled.turn(recording, |tid, recording| self.cpu.refresh(tid, recording));
        Ok(has_message)
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.cpu.set_paused(paused, recording);
        self.paused = paused;
        self.match_tasks(recording);
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.cpu.tick(recording);
        self.polled.settle(recording);
    }

    fn finish(&mut self, recording: &mut Recording, reaped_cpu_ns: Option<u64>) {
        self.polled.watch([], recording);
        self.cpu.finish(recording, reaped_cpu_ns);
    }
}
