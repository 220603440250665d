//! Patches a launched program, its libraries and the programs that it runs, before their code runs.
//!
//! A process is traced only for those moments. The first exec is followed from the launcher. After
//! that the patched loader and `execve` ring a [`Doorbell`]. All waiting is done on threads of
//! this module, which report to the collector through a channel.
//!
//! Invariant: a binary is patched when it is loaded or never. After any failure the doorbell is
//! closed, so that a later ring cannot patch code that threads are running.

mod binary;
mod doorbell;
mod maps;
mod region;
mod tracee;

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farprof_elf::ProcessAddr;
use farprof_log::Logged;
use farprof_sys::procfs;

use self::binary::{Binaries, Refusal};
pub use self::doorbell::Doorbell;
use self::doorbell::Request;
use self::maps::{Loaded, Maps};
pub use self::region::Region;
use self::tracee::Tracee;
use super::EVERYWHERE;
use crate::functions::NamedFunctions;

/// How long a program is held for the collector to set traps in it.
const TRAP_PATIENCE: Duration = Duration::from_secs(5);

pub enum Message {
    /// Sent before the mapping becomes executable, and so before its task event.
    Mapped(u32, ProcessAddr, Mapped),
    Unpatched(Unpatched),
    Note(String),
}

pub enum Mapped {
    Doorbell(Arc<Doorbell>),
    Region(Arc<Region>),
}

/// Code whose named functions need traps.
pub struct Unpatched {
    pub pid: u32,
    pub range: Range<ProcessAddr>,
    /// The process waits until this is dropped.
    pub held: Option<Sender<()>>,
}

pub struct Patcher {
    pub names: Arc<NamedFunctions>,
    pub counts_all: bool,
    binaries: Binaries,
    messages: Sender<Message>,
    /// The launcher's seccomp state. A process with another may be killed for our system calls.
    filters: String,
    at_work_on: Mutex<Vec<u32>>,
    doorbells: Mutex<Vec<Weak<Doorbell>>>,
    is_stopped: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn seccomp_state(tid: u32) -> String {
    procfs::status(tid).lines().filter(|line| line.starts_with("Seccomp")).collect()
}

impl Patcher {
    /// `pid` is the launcher, which has yet to exec the program.
    pub fn start(
        pid: u32,
        names: Arc<NamedFunctions>,
        counts_all: bool,
    ) -> io::Result<(Arc<Self>, Receiver<Message>)> {
        let (messages, received) = mpsc::channel();
        let patcher = Arc::new(Self {
            names,
            counts_all,
            binaries: Binaries::default(),
            messages,
            filters: seccomp_state(pid),
            at_work_on: Mutex::new(vec![pid]),
            doorbells: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let (own, (report, outcome)) = (patcher.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            let (tracee, seized) = match Tracee::seize(pid) {
                Ok(tracee) => (Some(tracee), Ok(())),
                Err(error) => (None, Err(error)),
            };
            let _ = report.send(seized);
            let Some(mut tracee) = tracee else { return };
            let doorbell = own.follow_exec(&mut tracee, true);
            own.leave(tracee, doorbell);
        })?;
        outcome.recv().map_err(io::Error::other)??;
        Ok((patcher, received))
    }

    pub fn is_at_work_on(&self, pid: u32) -> bool {
        lock(&self.at_work_on).contains(&pid)
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        for doorbell in lock(&self.doorbells).iter().filter_map(Weak::upgrade) {
            doorbell.close();
        }
    }

    fn send(&self, message: Message) {
        // The collector has finished if no one receives.
        let _ = self.messages.send(message);
    }

    /// Lets the thread go. If it runs a new program, this thread then answers that one's doorbell.
    fn leave(self: Arc<Self>, tracee: Tracee, doorbell: Option<Arc<Doorbell>>) {
        let mut at_work_on = lock(&self.at_work_on);
        if let Some(place) = at_work_on.iter().position(|pid| *pid == tracee.pid) {
            at_work_on.swap_remove(place);
        }
        drop((at_work_on, tracee));
        let Some(doorbell) = doorbell else { return };
        while let Some(ring) = doorbell.next_ring() {
            let (patcher, rung) = (self.clone(), doorbell.clone());
            let (unanswered, answered) = mpsc::channel();
            // A thread is traced by the thread that seized it, and others may ring meanwhile.
            if thread::Builder::new()
                .spawn(move || patcher.answer(&rung, ring, unanswered))
                .logged("start a thread to patch")
                .is_err()
            {
                doorbell.close();
            }
            let _ = answered.recv();
        }
    }

    /// Drops `unanswered` once the ring is answered, or the doorbell closed.
    fn answer(self: Arc<Self>, doorbell: &Doorbell, ring: Request, unanswered: Sender<()>) {
        // In another pid namespace, the thread's id names some other thread, or none.
        let is_ours = Maps::read(ring.tid()).is_ok_and(|maps| doorbell.is_in(&maps));
        let Some(mut tracee) = is_ours.then(|| Tracee::seize(ring.tid()).ok()).flatten() else {
            return doorbell.close();
        };
        lock(&self.at_work_on).push(tracee.pid);
        let mut next = None;
        if doorbell
            .receive(&mut tracee, || drop(unanswered))
            .logged(format_args!("take over thread {} to patch", ring.tid()))
            .is_err()
            || seccomp_state(tracee.tid) != self.filters
        {
            doorbell.close();
        } else if ring.is_exec() {
            next = self.follow_exec(&mut tracee, false);
        } else if let Err(error) = self.patch_libraries(&mut tracee, doorbell) {
            doorbell.close();
            self.explain(&tracee, "further libraries of ", &error);
        }
        self.leave(tracee, next);
    }

    fn explain(&self, tracee: &Tracee, part: &str, error: &anyhow::Error) {
        if let Some(name) = procfs::thread_name(tracee.pid, tracee.pid).filter(|_| tracee.is_held()) {
            self.send(Message::Note(format!(
                "To count calls, {part}{name} could not be patched: {error:#}."
            )));
        }
    }

    /// Gives the new program's doorbell, if the exec succeeds and the program can be patched.
    fn follow_exec(&self, tracee: &mut Tracee, is_launcher: bool) -> Option<Arc<Doorbell>> {
        let has_run = tracee.run_through_exec(is_launcher);
        if !has_run.inspect_err(|error| self.explain(tracee, "a program run by ", error)).ok()? {
            return None;
        }
        match self.patch_program(tracee) {
            Ok(doorbell) => Some(doorbell),
            Err(error) => {
                self.explain(tracee, "", &error);
                self.hold_for_traps(tracee, EVERYWHERE);
                None
            }
        }
    }

    /// Only the program and its loader are mapped yet.
    fn patch_program(&self, tracee: &mut Tracee) -> Result<Arc<Doorbell>> {
        ensure!(!tracee.registers()?.is_32_bit(), "it is a 32-bit program");
        let environment = std::fs::read(format!("/proc/{}/environ", tracee.pid))?;
        let uses_shadow_stack = |variable: &[u8]| {
            variable.starts_with(b"GLIBC_TUNABLES=") && memchr::memmem::find(variable, b"SHSTK").is_some()
        };
        ensure!(!environment.split(|byte| *byte == 0).any(uses_shadow_stack), "it may use a shadow stack");
        let pid = tracee.pid;
        let loaded = self.open(tracee, &Maps::read(pid)?, |_| true)?;
        tracee.with_gadget_in(&loaded, |tracee| {
            let doorbell = Doorbell::install(tracee, &loaded, |start, doorbell| {
                self.send(Message::Mapped(pid, start, Mapped::Doorbell(doorbell.clone())));
            })?;
            let mut doorbells = lock(&self.doorbells);
            doorbells.retain(|doorbell| doorbell.strong_count() > 0);
            doorbells.push(Arc::downgrade(&doorbell));
            drop(doorbells);
            if self.is_stopped.load(SeqCst) {
                doorbell.close();
            } else if let Err(error) = self.patch(tracee, &loaded, &doorbell) {
                doorbell.close();
                self.explain(tracee, "parts of ", &error);
            }
            Ok(doorbell)
        })
    }

    fn patch_libraries(&self, tracee: &mut Tracee, doorbell: &Doorbell) -> Result<()> {
        let (maps, biases) = (Maps::read(tracee.tid)?, doorbell.loaded_biases(tracee)?);
        let mut patched = Vec::new();
        for (bias, code, range) in maps.regions() {
            if biases.contains(&bias) || maps.iter().any(|map| (map.start..map.end).contains(&code)) {
                patched.push(bias);
            } else {
                // Its library has been unloaded.
                tracee.call(libc::SYS_munmap, &[range.start, range.end - range.start])?;
            }
        }
        // A file that the loader did not map may be running already.
        let loaded = self.open(tracee, &maps, |bias| biases.contains(&bias) && !patched.contains(&bias))?;
        self.patch(tracee, &loaded, doorbell)
    }

    /// The binaries that `is_new` picks by their bias. Fails if one rules out patching the process.
    fn open(&self, tracee: &Tracee, maps: &Maps, is_new: impl Fn(u64) -> bool) -> Result<Vec<Loaded>> {
        let mut loaded =
            maps.binaries(|path| self.binaries.open(tracee.tid, path, &self.names, self.counts_all));
        loaded.retain(|loaded| is_new(loaded.bias));
        for Loaded { binary, .. } in &loaded {
            if let Err(Refusal::ToProcess(reason)) = binary.plan {
                bail!(reason);
            }
        }
        Ok(loaded)
    }

    fn patch(&self, tracee: &mut Tracee, loaded: &[Loaded], doorbell: &Doorbell) -> Result<()> {
        for loaded @ Loaded { binary, bias, .. } in loaded {
            if !binary.is_guarded {
                doorbell.close();
            }
            let pid = tracee.pid;
            let announce = |start, region| self.send(Message::Mapped(pid, start, Mapped::Region(region)));
            if let Some(reason) = Region::install(tracee, loaded, doorbell, announce)? {
                self.send(Message::Note(format!(
                    "To count calls, {} could not be patched: {reason}.",
                    binary.path
                )));
                if !binary.named.is_empty() && doorbell.is_first_refusal(pid, *bias) {
                    self.hold_for_traps(tracee, loaded.code.clone());
                }
                continue;
            }
            for named in binary.named.iter().filter(|named| !binary.counts(named.entry)) {
                let address = named.entry.0.wrapping_add(*bias);
                if doorbell.is_first_refusal(pid, address) {
                    self.hold_for_traps(tracee, ProcessAddr(address)..ProcessAddr(address + 1));
                }
            }
        }
        Ok(())
    }

    fn hold_for_traps(&self, tracee: &Tracee, range: Range<ProcessAddr>) {
        if !self.names.is_empty() && tracee.is_held() {
            let (held, released) = mpsc::channel();
            self.send(Message::Unpatched(Unpatched { pid: tracee.pid, range, held: Some(held) }));
            let _ = released.recv_timeout(TRAP_PATIENCE);
        }
    }
}
