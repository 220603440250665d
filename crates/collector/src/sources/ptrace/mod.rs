//! Samples CPU time where perf events are refused, by stopping each running thread for a moment.
//!
//! A thread is traced only during its sample, and until the end of a call that the stop cut short.
//! So the program's signals, forks and execs never wait for us, and a sleeping thread is never touched.

mod hazards;
mod tasks;
mod thread;

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, bail};
use farprof_capture::{Moment, StackSample, Unwound, UserStack};
use farprof_elf::ProcessAddr;
use farprof_sys::memory::ThreadMemory;
use farprof_sys::procfs;
use farprof_sys::ptrace::{self, Progress};
use farprof_sys::signals::SignalFile;
use farprof_sys::stop::Stop;
use farprof_unwind::{Arch, Registers};
use farprof_wire::collector::Subject;
use farprof_wire::doctor::Obstacle;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{SeriesId, StackEnd};
use rustc_hash::FxHashMap;

use self::tasks::PolledTasks;
use self::thread::MAX_CREDIT_PERIODS;
use crate::cpu_time::accounts::Accounts;
use crate::cpu_time::cpu_clock;
use crate::obstacles;
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::transfer::Transfer;
use crate::{MILLISECOND, SECOND};

const DEFAULT_FREQUENCY: u32 = 299;
const MAX_FREQUENCY: u32 = 5000;
/// A thread that has not run for this long is scanned less often, when there are many.
const IDLE_AFTER: u64 = 250 * MILLISECOND;
const IDLE_THREADS_A_SCAN: usize = 32;
/// A thread on another CPU stops sooner than we would wake up to its signal.
const SPIN: u64 = 60_000;
/// How many of the usual gaps one sample may stand for, after we were kept from looking.
const MAX_GAPS_A_SCAN: u64 = 4;
/// A new process is not stopped until it has run this long. One that is to be traced asks for that
/// at once, and a setuid program would lose its rights if it were traced during its exec.
const START_UP: u64 = MILLISECOND;

/// A thread that was asked to stop.
#[derive(Clone, Copy)]
struct Interrupted {
    pid: u32,
    cpu: u32,
    /// The time that its sample may stand for.
    elapsed: u64,
}

/// A thread that is finishing a call that its stop cut short.
struct Finishing {
    transfer: Transfer,
    /// It stays the same until the call ends.
    stack: Option<Unwound>,
    /// The thread's CPU time at its last sample. All that it has used since is the call's.
    cpu_ns: u64,
}

pub struct PtraceSampler {
    tasks: PolledTasks,
    interrupted: FxHashMap<u32, Interrupted>,
    finishing: FxHashMap<u32, Finishing>,
    stop_signal: SignalFile,
    accounts: Accounts,
    series: SeriesId,
    frequency: u32,
    cpus: Vec<u32>,
    paused: bool,
    scans: usize,
    last_scan: u64,
    /// Between scans. It exceeds the period on a slow or overloaded machine.
    usual_gap: u64,
    next_scan: u64,
}

impl PtraceSampler {
    /// `refusal` is why perf events cannot be used.
    pub fn start(refusal: &Obstacle, setup: &mut Setup) -> Result<Self> {
        let Setup { plan, subject, paused, ref mut sink, .. } = *setup;
        let Obstacle { text: cause, remedy, .. } = refusal;
        let launched = subject.launched();
        if *subject == Subject::System {
            bail!("cannot sample the whole system: {cause}\n{remedy}");
        }
        if let Some(obstacle) = obstacles::to_ptrace(launched.is_some()) {
            bail!("cannot sample: {cause}, and {}\n{remedy}", obstacle.text);
        }
        if launched.is_none() && !plan.intrusive {
            bail!(
                "cannot sample without stopping the process's threads: {cause}\n\
                 Add --intrusive to allow a short stop for each sample. Or: {remedy}"
            );
        }
        let frequency = plan.frequency.unwrap_or(DEFAULT_FREQUENCY);
        if !(1..=MAX_FREQUENCY).contains(&frequency) {
            bail!(
                "cannot sample at {frequency} Hz with ptrace, which is used since {cause}\n\
                 Give a --frequency from 1 to {MAX_FREQUENCY}."
            );
        }
        crate::subject::check_cpus(&plan.cpus)?;
        let text = format!(
            "Sampled with ptrace, at a lower rate and without kernel frames, since {cause}. {remedy}"
        );
        sink.explain(text);

        let period = SECOND / u64::from(frequency);
        let mut sampler = Self {
            tasks: PolledTasks::default(),
            interrupted: FxHashMap::default(),
            finishing: FxHashMap::default(),
            stop_signal: SignalFile::open(libc::SIGCHLD)?,
            accounts: Accounts::new(period, launched, paused, sink),
            series: cpu_clock::cpu_series(sink),
            frequency,
            cpus: plan.cpus.clone(),
            paused,
            scans: 0,
            last_scan: sink.now(),
            usual_gap: period,
            next_scan: 0,
        };
        sampler.accounts.slack *= MAX_CREDIT_PERIODS;
        sampler.accounts.use_clocks(plan.cpus.is_empty());
        if let Some(pid) = launched {
            obstacles::check_traceable(pid)?;
            sampler.tasks.launch(pid, sink);
            sampler.accounts.open(pid);
        }
        Ok(sampler)
    }

    fn period(&self) -> u64 {
        SECOND / u64::from(self.frequency)
    }

    fn settle_threads(&mut self, kept: u64, sink: &mut Sink) {
        for (tid, thread) in self.tasks.threads.iter_mut().filter(|_| !self.paused) {
            thread.settle(*tid, kept, &mut self.accounts, sink);
        }
    }

    /// Interrupts each thread that runs now.
    fn scan(&mut self, sink: &mut Sink) {
        let (now, period) = (sink.now(), self.period());
        let elapsed =
            (now - std::mem::replace(&mut self.last_scan, now)).min(MAX_GAPS_A_SCAN * self.usual_gap);
        self.usual_gap = ((self.usual_gap * 7 + elapsed) / 8).max(period);
        self.tasks.find_new(sink);
        self.scans += 1;
        let rounds = self.tasks.threads.len().div_ceil(IDLE_THREADS_A_SCAN);
        let due = self.tasks.threads.iter().enumerate().filter(|(place, (_, thread))| {
            now < thread.last_active + IDLE_AFTER || (place + self.scans).is_multiple_of(rounds)
        });
        for tid in due.map(|(_, (tid, _))| *tid).collect::<Vec<_>>() {
            match self.interrupted.get_mut(&tid) {
                Some(waiting) => waiting.elapsed += elapsed,
                None => self.scan_thread(tid, elapsed, sink),
            }
        }
        for (pid, started) in std::mem::take(&mut self.tasks.changes) {
            let now = sink.now();
            if started { self.accounts.forked(pid, now, sink) } else { self.accounts.exited(pid, now, sink) }
        }
        // The jitter keeps the scans out of step with the program's own rhythm.
        let next = now + fastrand::u64(period * 3 / 4..=period * 5 / 4);
        self.next_scan = next.max(sink.now() + period / 4);
    }

    fn scan_thread(&mut self, tid: u32, elapsed: u64, sink: &mut Sink) {
        let period = self.period();
        let Some(thread) = self.tasks.threads.get_mut(&tid) else { return };
        let usage = thread.read_usage();
        if let Some(usage) = usage.filter(|_| tid == thread.pid) {
            thread.skip_time_brought_by_exec(usage, self.last_scan..sink.now());
        }
        // It still sleeps, or has not had a CPU since its last stop: another would starve it.
        let is_unchanged = usage == Some(thread.usage) && thread.usage.turns.is_some();
        if is_unchanged && (!thread.was_runnable || thread.usage == thread.usage_at_stop) {
            return;
        }
        let stat = thread.stat().filter(|stat| !stat.has_ended());
        let (Some(usage), Some(stat)) = (usage, stat) else {
            if !self.paused {
                thread.usage = usage.unwrap_or(thread.usage);
            }
            thread.settle(tid, 0, &mut self.accounts, sink);
            return self.tasks.remove_thread(tid, sink);
        };
        let (pid, runs) = (thread.pid, stat.state == b'R');
        if std::mem::replace(&mut thread.usage, usage) != usage || runs {
            thread.last_active = self.last_scan;
        }
        // A thread that hardly runs is mostly found just as it wakes.
        let worth_a_stop = std::mem::replace(&mut thread.was_runnable, runs) || thread.credit() >= period / 4;
        if self.paused || !self.cpus.is_empty() && !self.cpus.contains(&stat.cpu) {
            return thread.forget_credit();
        }
        let (is_behind, stops) = (thread.credit() > (MAX_CREDIT_PERIODS + 2) * period, runs && worth_a_stop);
        if !(is_behind || stops) || !self.tasks.update(tid, &stat, sink) {
            return;
        }
        // Now rather than at the next flush, so that the time is near where it was spent.
        if let Some(thread) = self.tasks.threads.get_mut(&tid).filter(|_| is_behind) {
            thread.settle(tid, MAX_CREDIT_PERIODS * period, &mut self.accounts, sink);
        }
        if !stops || tid == pid && usage.cpu_ns < START_UP {
            return;
        }
        if let Some(finishing) = self.finishing.get_mut(&tid) {
            let used = usage.cpu_ns.saturating_sub(std::mem::replace(&mut finishing.cpu_ns, usage.cpu_ns));
            if let Some(stack) = finishing.stack.clone() {
                let at = Moment { time: sink.now(), pid, tid, cpu: stat.cpu };
                self.write(at, &stack, used, sink);
            }
            return;
        }
        if !self.tasks.prepare_stop(pid, tid, &stat, sink) {
            return;
        }
        // Opening its files may have taken long enough for it to fall asleep.
        if sink.now() > self.last_scan + period / 8
            && thread::Stat::of(tid).is_none_or(|stat| stat.state != b'R')
        {
            return;
        }
        if ptrace::interrupt(tid).is_err() {
            return explain_refusal(pid, tid, sink);
        }
        self.interrupted.insert(tid, Interrupted { pid, cpu: stat.cpu, elapsed });
        let give_up = sink.now() + if stat.cpu as usize == rustix::thread::sched_getcpu() { 0 } else { SPIN };
        loop {
            self.take_stops(sink);
            if !self.interrupted.contains_key(&tid) || sink.now() >= give_up {
                break;
            }
        }
    }

    fn take_stops(&mut self, sink: &mut Sink) {
        for (tid, interrupted) in std::mem::take(&mut self.interrupted) {
            match ptrace::poll(interrupted.pid, tid) {
                Progress::Waiting => _ = self.interrupted.insert(tid, interrupted),
                Progress::Stopped(stopped) => {
                    if let Some(stop) = Stop::of(stopped) {
                        self.sample(stop, interrupted, sink);
                    }
                }
                Progress::Gone => {}
            }
        }
        for (tid, Finishing { transfer, stack, cpu_ns }) in std::mem::take(&mut self.finishing) {
            let unfinished = match ptrace::poll(tid, tid) {
                Progress::Waiting => Some(transfer),
                Progress::Stopped(stopped) => transfer.advance(stopped),
                Progress::Gone => None,
            };
            self.finishing.extend(unfinished.map(|transfer| (tid, Finishing { transfer, stack, cpu_ns })));
        }
    }

    /// Takes the sample, and lets the thread go on.
    fn sample(&mut self, stop: Stop, interrupted: Interrupted, sink: &mut Sink) {
        let (Interrupted { pid, cpu, elapsed }, tid) = (interrupted, stop.thread.tid);
        let at = Moment { time: sink.now(), pid, tid, cpu };
        let (counts, transfer) = (self.counts_as_sample(&stop), Transfer::cut_by(&stop));
        let is_wanted = (counts || transfer.is_some()) && !self.paused;
        let stack = if is_wanted { self.stack_of(&stop, at, sink) } else { None };
        match transfer {
            None => drop(stop),
            Some(transfer) => match transfer.resume(stop.thread) {
                Some(transfer) => {
                    let cpu_ns = self.tasks.threads.get(&tid).map_or(0, |thread| thread.usage.cpu_ns);
                    self.finishing.insert(tid, Finishing { transfer, stack: stack.clone(), cpu_ns });
                }
                None => self.spare(tid, sink),
            },
        }
        if let Some(stack) = stack.filter(|_| counts) {
            self.write(at, &stack, elapsed, sink);
        }
    }

    /// Stops a thread no more, since a call of its could not be finished.
    fn spare(&mut self, tid: u32, sink: &mut Sink) {
        // Its process may simply have been killed.
        let is_alive =
            |thread: &&mut thread::Thread| thread.stat().is_some_and(|stat| !stat.image.contains(&0));
        if let Some(thread) = self.tasks.threads.get_mut(&tid).filter(is_alive) {
            thread.is_spared = true;
            sink.warn(format!(
                "A sample made a read or write of thread {} return a short count, which cannot be made up for on \
                 this target. The thread's later time is [unsampled]. Allow perf events to sample it.",
                String::from_utf8_lossy(&thread.name)
            ));
        }
    }

    fn counts_as_sample(&mut self, stop: &Stop) -> bool {
        let tid = stop.thread.tid;
        let Some(thread) = self.tasks.threads.get_mut(&tid) else { return false };
        let Some(usage) = thread.read_usage() else { return false };
        thread.note_stop(usage);
        let waited_for_cpu = std::mem::replace(&mut thread.usage, usage).turns != usage.turns;
        // A thread that was woken, and has not run since, has spent no time where it stands.
        let has_just_woken = waited_for_cpu && stop.is_in_system_call() && thread.has_slept(tid);
        !has_just_woken && !stop.thread.has_signal()
    }

    fn stack_of(&mut self, stop: &Stop, at: Moment, sink: &mut Sink) -> Option<Unwound> {
        let Moment { pid, tid, .. } = at;
        let stat = self.tasks.threads.get(&tid)?.stat()?;
        if !self.tasks.update(tid, &stat, sink) {
            return None;
        }
        let space = sink.tasks().space(pid)?;
        if space.find(ProcessAddr(stop.program_counter())).is_none() {
            self.tasks.read_maps(pid, true, sink);
        }
        Some(unwind(stop, at, sink))
    }

    fn write(&mut self, at: Moment, stack: &Unwound, elapsed: u64, sink: &mut Sink) {
        let period = self.period();
        let cpu_ns = self.tasks.threads.get_mut(&at.tid).map_or(0, |thread| thread.charge(elapsed, period));
        if cpu_ns > 0 {
            let labels = sink.labels_at(at, None);
            self.accounts.mark_busy(at, cpu_ns);
            if sink.is_congested() {
                // A row with no stack is not a sample.
                sink.shed(Row::new(self.series, at, labels, &[cpu_ns, 0]));
            } else {
                sink.write(Row::new(self.series, at, labels, &[cpu_ns, 1]), stack);
            }
        }
    }
}

fn unwind(stop: &Stop, at: Moment, sink: &mut Sink) -> Unwound {
    if stop.set.is_narrow() && Arch::NATIVE.narrow().is_none() {
        let user = UserStack::Chain(&[stop.program_counter()], StackEnd::NotUnwound);
        return sink.unwind(&StackSample { at, kernel: &[], user, user_chain: &[] }).clone();
    }
    let mut registers = Registers::default();
    for number in 0..=Arch::NATIVE.program_counter() {
        registers.set(number, stop.any_register(number));
    }
    sink.unwind_still(at.pid, at.tid, &registers, &mut ThreadMemory::new(at.tid)).clone()
}

fn explain_refusal(pid: u32, tid: u32, sink: &mut Sink) {
    // A thread that is ending refuses too, and has no memory left.
    if procfs::field(&procfs::status(tid), "VmSize").is_some()
        && let Err(error) = obstacles::check_traceable(pid)
    {
        warn_untraced(&error, sink);
    }
}

fn warn_untraced(error: &anyhow::Error, sink: &mut Sink) {
    sink.warn(format!(
        "Part of the subject is not sampled: farprof {}",
        error.to_string().replace('\n', ". ")
    ));
}

impl Source for PtraceSampler {
    fn method(&self) -> Option<MethodPart> {
        Some(MethodPart {
            name: "ptrace",
            description: format!("ptrace at {} Hz, kernel time charged to its caller", self.frequency),
            metric: Some((Rank::Whole, CPU_TIME.to_owned())),
        })
    }

    fn attach(&mut self, pids: &[u32], Context { sink, .. }: &mut Context) -> Result<()> {
        let mut refusals = Vec::new();
        for &pid in pids {
            match obstacles::check_traceable(pid) {
                Ok(()) => {
                    self.tasks.attach(pid, sink);
                    self.accounts.open(pid);
                }
                Err(error) => refusals.push(error),
            }
        }
        let all_refused = refusals.len() == pids.len();
        match refusals.into_iter().next() {
            Some(error) if all_refused => return Err(error),
            Some(error) => warn_untraced(&error, sink),
            None => {}
        }
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.stop_signal.as_fd()]
    }

    fn deadline(&self) -> u64 {
        self.next_scan
    }

    fn ready(&mut self, _is_readable: bool, Context { sink, .. }: &mut Context) {
        if sink.now() >= self.next_scan {
            self.take_stops(sink);
            self.scan(sink);
        }
        self.stop_signal.clear();
        self.take_stops(sink);
    }

    /// No new stops are asked for at the end of the run. During a pause, scans go on following the threads.
    fn prepare_pause(&mut self, _paused: bool, _cx: &mut Context) {
        self.next_scan = u64::MAX;
    }

    fn set_paused(&mut self, paused: bool, Context { sink, .. }: &mut Context) {
        self.next_scan = 0;
        self.settle_threads(0, sink);
        self.paused = paused;
        for thread in self.tasks.threads.values_mut() {
            thread.forget_credit();
        }
        self.accounts.set_paused(paused, sink);
    }

    fn refresh_thread(&mut self, tid: u32, sink: &mut Sink) -> bool {
        let Some((pid, Some(stat))) = self.tasks.threads.get(&tid).map(|thread| (thread.pid, thread.stat()))
        else {
            return false;
        };
        let is_subject = self.tasks.update(tid, &stat, sink);
        if is_subject {
            self.tasks.read_maps(pid, false, sink);
        }
        is_subject
    }

    fn tick(&mut self, Context { sink, .. }: &mut Context) {
        self.settle_threads(MAX_CREDIT_PERIODS * self.period(), sink);
        self.accounts.tick(sink);
    }

    /// A thread that stops too late, or is still finishing a call, is let go by the kernel when we end.
    fn is_busy(&self) -> bool {
        !self.interrupted.is_empty()
    }

    fn finish(&mut self, end: End, Context { sink, .. }: &mut Context) {
        self.settle_threads(0, sink);
        self.accounts.finish(0, end.cpu_ns(), sink);
    }
}
