//! Sees every call by stopping the thread before and after it. It needs no rights, and it works for
//! any program, however that is linked. Each system call takes some tens of microseconds longer.

mod account;
mod hazards;
mod recorder;
mod rings;

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use farprof_capture::perf::Record;
use farprof_capture::{Moment, TaskEvent};
use farprof_sys::ptrace::{RegisterSet, Stopped};
use farprof_sys::signals::SignalFile;
use farprof_sys::stop::{Stop, has_signal_to_take};
use farprof_sys::tracer::{self, Change, Event};
use farprof_sys::{arch, procfs};
use farprof_wire::UNKNOWN_CPU;
use farprof_wire::collector::Subject;
use farprof_wire::io::IO_BYTES;
use rustc_hash::{FxHashMap, FxHashSet};

use self::account::Account;
use self::hazards::{Hazard, raises_rights};
use self::recorder::{Entered, Recorder};
use super::ROUND;
use super::faults::Faults;
use super::rows::mark_incomplete;
use crate::perf::{EventId, SideRing};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::{MILLISECOND, obstacles};

const STACK_RING_BYTES: usize = 512 << 10;
/// A thread on another CPU often stops again sooner than we would wake up to its signal.
const SPIN: u64 = 20_000;
/// The loop gets a turn at least this often.
const MAX_TURN: u64 = 2 * MILLISECOND;
/// How long the end of the run waits for the threads to stop, so that they can be let go.
const MAX_PARTING: u64 = 100 * MILLISECOND;

struct Thread {
    pid: u32,
    account: Account,
    entered: Option<Entered>,
    /// Its last call has just failed with `EINTR`, or we have just interrupted it.
    was_interrupted: bool,
}

pub struct TracedIo {
    threads: FxHashMap<u32, Thread>,
    /// Until its exec, it is the agent's launcher.
    launcher: Option<u32>,
    /// To be let go at their next stop.
    leaving: FxHashSet<u32>,
    /// Threads whose calls wait for that.
    held: Vec<Stopped>,
    /// Those that were let go. Only their accounts are read.
    untraced: FxHashMap<u32, Thread>,
    stop_signal: SignalFile,
    /// `None` without perf events. Tasks and mappings are then learnt from the stops.
    faults: Option<Faults>,
    recorder: Recorder,
    spin: u64,
    has_more: bool,
    next_round: u64,
}

impl TracedIo {
    /// `cause` is why BPF cannot be used.
    pub fn start(cause: &str, setup: &mut Setup) -> Result<Self> {
        let (plan, launched) = (setup.plan, setup.subject.launched());
        let remedy = match rustix::process::geteuid().is_root() {
            true => "BPF needs Linux 5.6 with BTF, outside a container.",
            false => "Add --sudo to use BPF.",
        };
        ensure!(*setup.subject != Subject::System, "cannot record the whole system's I/O: {cause}\n{remedy}");
        if let Some(obstacle) = obstacles::to_ptrace(launched.is_some()) {
            bail!("cannot record I/O: {cause}, and {}\n{remedy}", obstacle.text);
        }
        ensure!(
            launched.is_some() || plan.intrusive,
            "cannot record I/O without stopping the process at each system call: {cause}\n\
             {remedy} Or add --intrusive to allow those stops."
        );
        ensure!(
            launched.is_none() || !raises_rights(Path::new(OsStr::from_bytes(&plan.program))),
            "cannot record the I/O of a program that raises its rights: {cause}\n{remedy}"
        );
        setup.sink.explain(format!(
            "The program was stopped at each system call, since {cause}. That slows a program that makes many, \
             and adds to each call's io-time. {remedy}"
        ));
        let faults = setup.perf.capabilities().ok().map(|_| {
            let ring = setup.perf.add_side_ring(SideRing { bytes: STACK_RING_BYTES, reports_losses: false });
            Faults::new(ring, setup.perf)
        });
        let mut traced = Self {
            threads: FxHashMap::default(),
            launcher: launched,
            leaving: FxHashSet::default(),
            held: Vec::new(),
            untraced: FxHashMap::default(),
            stop_signal: SignalFile::open(libc::SIGCHLD)?,
            faults,
            recorder: Recorder::new(setup.paused, setup.sink),
            spin: if procfs::online_cpus().len() > 1 { SPIN } else { 0 },
            has_more: false,
            next_round: 0,
        };
        if let Some(pid) = launched {
            obstacles::check_traceable(pid)?;
            tracer::seize(pid).context("cannot trace the program")?;
            traced.add(pid, pid, false);
        }
        Ok(traced)
    }

    fn add(&mut self, pid: u32, tid: u32, is_new: bool) {
        let mut account = Account::open(pid, tid);
        if !is_new {
            account.read();
            account.take_rest();
        }
        self.threads.insert(tid, Thread { pid, account, entered: None, was_interrupted: false });
    }

    /// Brings a process's mappings up to date.
    fn refresh(&mut self, pid: u32, cx: &mut Context) {
        match self.faults {
            Some(_) => _ = cx.drain(self),
            None => cx.sink.processes().reread_maps(pid),
        }
    }

    /// Takes in a thread that another has started.
    fn welcome(&mut self, tid: u32, cx: &mut Context) {
        let pid = procfs::process_of(tid).unwrap_or(tid);
        self.add(pid, tid, true);
        if self.faults.is_none() {
            let parent = if pid == tid { procfs::parent_of(pid).unwrap_or(0) } else { pid };
            cx.sink.processes().apply(&TaskEvent::Fork { pid, tid, parent_pid: parent, parent_tid: parent });
        }
        if pid == tid {
            self.refresh(pid, cx);
        }
    }

    fn take(&mut self, stopped: Stopped, event: Event, cx: &mut Context) {
        let tid = stopped.tid;
        if let Event::Exec(former) = event {
            self.follow_exec(former, tid, cx);
        } else if !self.threads.contains_key(&tid) {
            self.welcome(tid, cx);
        }
        if self.leaving.contains(&tid) {
            return self.let_go(stopped);
        }
        match event {
            Event::SystemCall if self.launcher != Some(tid) => return self.take_call(stopped, cx),
            Event::Exiting => self.settle(tid, cx.sink),
            Event::Other => return self.pass_on(stopped),
            _ => {}
        }
        tracer::resume(stopped);
    }

    /// A traced thread is woken by signals that it ignores, and by our attaching. Its call goes on as if it had not been.
    fn pass_on(&mut self, stopped: Stopped) {
        let was_interrupted = self
            .threads
            .get_mut(&stopped.tid)
            .is_some_and(|thread| std::mem::take(&mut thread.was_interrupted));
        if !was_interrupted || has_signal_to_take(&stopped) != Some(false) {
            return tracer::resume(stopped);
        }
        if let Some(restarted) = Stop::of(stopped) {
            tracer::resume(restarted.thread);
        }
    }

    fn follow_exec(&mut self, former: u32, pid: u32, cx: &mut Context) {
        let is_first = self.launcher.take_if(|launcher| *launcher == pid).is_some();
        // A thread that calls exec takes its process's id, and an open account no longer follows it.
        if is_first || former != pid || !self.threads.contains_key(&pid) {
            self.threads.remove(&former);
            self.add(pid, pid, false);
        }
        if let Some(thread) = self.threads.get_mut(&pid) {
            thread.entered = Some(Entered::new(libc::SYS_execve, [0; 6]));
        }
        self.recorder.forget(pid);
        if self.faults.is_none() {
            let name = procfs::thread_name(pid, pid).unwrap_or_default();
            cx.sink.processes().apply(&TaskEvent::Name { pid, tid: pid, name: name.as_bytes(), exec: true });
        }
        self.refresh(pid, cx);
    }

    /// Writes what the thread's account has gained outside the calls that were seen.
    fn settle(&mut self, tid: u32, sink: &mut Sink) {
        let Some(thread) = self.threads.get_mut(&tid).or(self.untraced.get_mut(&tid)) else { return };
        let at = Moment { time: sink.now(), pid: thread.pid, tid, cpu: UNKNOWN_CPU };
        if !self.recorder.settle(&mut thread.account, at, sink) {
            self.untraced.remove(&tid);
        }
    }

    fn take_call(&mut self, stopped: Stopped, cx: &mut Context) {
        let (now, tid) = (cx.sink.now(), stopped.tid);
        let (Ok(set), Some(thread)) = (stopped.registers(), self.threads.get_mut(&tid)) else {
            return tracer::resume(stopped);
        };
        let at = Moment { time: now, pid: thread.pid, tid, cpu: UNKNOWN_CPU };
        if set.is_32_bit() {
            self.release(tid, "is a 32-bit program", at, cx.sink);
            return self.let_go(stopped);
        }
        let entered = thread.entered.take();
        thread.was_interrupted = entered.is_some() && set.signed(arch::RESULT) == -i64::from(libc::EINTR);
        match entered {
            Some(entered) => self.leave_call(entered, &set, at, cx),
            None => return self.enter_call(stopped, &set, at, cx.sink),
        }
        tracer::resume(stopped);
    }

    fn enter_call(&mut self, stopped: Stopped, set: &RegisterSet, at: Moment, sink: &mut Sink) {
        let (number, tid) = (set.signed(arch::NUMBER_AT_STOP), at.tid);
        let arguments = std::array::from_fn(|index| set.get(arch::ARGUMENTS[index]));
        match Hazard::of(tid, number, arguments) {
            Some(Hazard::RaisesRights) => {
                self.release(tid, "runs a program that raises its rights", at, sink)
            }
            Some(Hazard::Traces(other)) => self.release(other, "is traced by the program itself", at, sink),
            None => {}
        }
        if self.leaving.contains(&tid) {
            self.forget(tid);
            return self.held.push(stopped);
        }
        if let Some(thread) = self.threads.get_mut(&tid) {
            let entered = thread.entered.insert(Entered::new(number, arguments));
            self.recorder.enter(entered, &mut thread.account, set, at, sink);
        }
        if number == libc::SYS_ptrace && !self.leaving.is_empty() {
            return self.held.push(stopped);
        }
        tracer::resume(stopped);
    }

    fn leave_call(&mut self, entered: Entered, set: &RegisterSet, at: Moment, cx: &mut Context) {
        if let Some(thread) = self.threads.get_mut(&at.tid) {
            self.recorder.leave(&entered, &mut thread.account, set, at, cx.sink);
        }
        let ([from, _, third, ..], result) = (entered.arguments, set.signed(arch::RESULT));
        match entered.number {
            libc::SYS_mmap | libc::SYS_mprotect if third & libc::PROT_EXEC as u64 != 0 => {
                self.refresh(at.pid, cx)
            }
            libc::SYS_mremap if result > 0 => {
                cx.drain(self);
                self.faults.iter_mut().for_each(|faults| faults.remap(at.pid, from, result as u64, third));
            }
            _ => {}
        }
    }

    /// Has the process of `tid` let go. `caller` is stopped already.
    fn release(&mut self, tid: u32, reason: &str, caller: Moment, sink: &mut Sink) {
        let Some(pid) = self.threads.get(&tid).map(|thread| thread.pid) else { return };
        for (&tid, _) in self.threads.iter().filter(|(_, thread)| thread.pid == pid) {
            if self.leaving.insert(tid) && tid != caller.tid {
                tracer::interrupt(tid);
            }
        }
        let name = procfs::thread_name(pid, pid).unwrap_or_default();
        let text = format!(
            "A process of {name} {reason}, so from then on its I/O is [unsampled] or missing, with its children's. \
             BPF would follow it: add --sudo."
        );
        mark_incomplete(Moment { pid, tid, ..caller }, text, sink);
    }

    fn forget(&mut self, tid: u32) {
        self.leaving.remove(&tid);
        self.untraced.extend(self.threads.remove_entry(&tid));
    }

    fn let_go(&mut self, stopped: Stopped) {
        self.forget(stopped.tid);
        // That restarts a call which our interruption made fail.
        drop(Stop::of(stopped));
    }

    fn take_changes(&mut self, cx: &mut Context) {
        let began = cx.sink.now();
        let mut last_change = None;
        self.has_more = loop {
            let now = cx.sink.now();
            match tracer::next_change() {
                Some(Change::Stopped(stopped, event)) => self.take(stopped, event, cx),
                Some(Change::Gone(tid)) => {
                    self.leaving.remove(&tid);
                    self.recorder.forget(tid);
                    if let Some(Thread { pid, .. }) =
                        self.threads.remove(&tid).filter(|_| self.faults.is_none())
                    {
                        cx.sink.processes().apply(&TaskEvent::Exit { pid, tid });
                    }
                }
                None if last_change.is_some_and(|last| now < last + self.spin) => continue,
                None => break false,
            }
            last_change = Some(cx.sink.now());
            if now > began + MAX_TURN {
                break true;
            }
        };
        if self.leaving.is_empty() {
            // Dropping one lets it go.
            self.held.drain(..).filter(|held| self.threads.contains_key(&held.tid)).for_each(tracer::resume);
        }
    }

    fn end_round(&mut self, sink: &mut Sink) {
        self.next_round = sink.now() + ROUND;
        self.faults.iter_mut().for_each(|faults| faults.write(&mut self.recorder.rows, sink));
        self.untraced.keys().copied().collect::<Vec<_>>().into_iter().for_each(|tid| self.settle(tid, sink));
    }
}

impl Source for TracedIo {
    fn method(&self) -> Option<MethodPart> {
        let faults = if self.faults.is_some() { "" } else { ", without faults on mapped files" };
        let description = format!("ptrace sees every call with its stack{faults}");
        Some(MethodPart { name: "ptrace", description, metric: Some((Rank::Main, IO_BYTES.to_owned())) })
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        for &pid in pids {
            obstacles::check_traceable(pid)?;
            match &mut self.faults {
                Some(faults) => faults.adopt(pid),
                None => cx.sink.processes().adopt(pid),
            }
            // A thread that is not yet seized may start another meanwhile.
            loop {
                let mut new = procfs::threads(pid);
                new.retain(|tid| !self.threads.contains_key(tid) && tracer::seize(*tid).is_ok());
                if new.is_empty() {
                    break;
                }
                for tid in new {
                    self.add(pid, tid, false);
                    self.threads.entry(tid).and_modify(|thread| thread.was_interrupted = true);
                    tracer::interrupt(tid);
                }
            }
        }
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.stop_signal.as_fd()]
    }

    fn deadline(&self) -> u64 {
        if self.has_more { 0 } else { self.next_round }
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        self.faults.iter_mut().for_each(|faults| faults.record(record, event, sink));
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        self.stop_signal.clear();
        self.take_changes(cx);
        if cx.sink.now() >= self.next_round {
            self.end_round(cx.sink);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.end_round(cx.sink);
        self.recorder.paused = paused;
    }

    /// Lets every thread go now, since one that stopped later would wait until we have ended.
    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.end_round(cx.sink);
        self.leaving.extend(self.threads.keys());
        // Waking a thread would cut its blocked transfer short, so it is left for the kernel to let go.
        let mut woken: Vec<u32> = self.threads.keys().copied().collect();
        woken.retain(|tid| !self.threads[tid].entered.as_ref().is_some_and(Entered::can_be_cut_short));
        woken.iter().copied().for_each(tracer::interrupt);
        let give_up = cx.sink.now() + MAX_PARTING;
        loop {
            self.take_changes(cx);
            woken.retain(|tid| self.leaving.contains(tid));
            if woken.is_empty() || cx.sink.now() > give_up {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
