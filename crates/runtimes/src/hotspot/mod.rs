//! Gives the Java frames of HotSpot, the JVM of OpenJDK, without flags and without pausing it.
//!
//! Every Java frame is on the thread's native stack, so the sample has them all. What they mean is read from the
//! live process, using the layouts that `libjvm.so` describes itself (`structs`). An address leads to a code
//! blob (`code_cache`), which is the interpreter (`interpreter`), a compiled method (`nmethod`) or a stub. That
//! gives the frame's size and its methods (`walk`, `method`). None of this is on the Java heap, so a moving
//! collector matters only for threads' names (`threads`).
//!
//! Invariant: a Java method's caller is shown only if it is at a place that the JVM describes as a call.

mod code_cache;
mod interpreter;
mod method;
mod nmethod;
mod stream;
mod structs;
mod threads;
mod walk;
mod x86_64;

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_log::info;
use farprof_sys::clock::SECOND;
use farprof_sys::memory::read_process;
use farprof_unwind::{Arch, Registers};
use farprof_wire::{Frame, MAX_STACK_FRAMES, ModuleId, ModuleKind};
use rustc_hash::FxHashMap;

use self::code_cache::CodeCache;
use self::method::Methods;
use self::structs::{Library, Structs};
use self::threads::Threads;
use self::walk::Walk;
use crate::cache::Reading;
use crate::function::Tally;
use crate::names::{FrameNames, Interner};
use crate::{Context, Rewritten, Runtime, RuntimeWait, Setup, new_program};

const UNKNOWN: &str = "[unknown Java]";
/// Much that is not in the JVM's tables has changed between versions, so only those that were tested are read.
const VERSIONS: [u64; 5] = [8, 11, 17, 21, 25];
const KNOWN: &str = "Java frames need HotSpot 8, 11, 17, 21 or 25, on x86-64";
/// A JVM that is starting is tried for each batch of samples this often, and then once a second.
const EAGER_TRIES: u32 = 200;
/// `Thread.join` waits on a monitor, through at most this many frames.
const JOIN_FRAMES: usize = 4;

/// One JVM that has started.
struct Vm {
    version: u64,
    /// Where a method returns to if native code called it.
    call_stub_return: u64,
    code: CodeCache,
    methods: Methods,
    threads: Threads,
}

/// Why a JVM's frames cannot be given.
enum Obstacle {
    /// It has yet to start, or has ended.
    NotRunning,
    Forbidden,
    /// With what it is.
    Unknown(String),
}

impl Vm {
    fn read(library: Library) -> Result<Self, Obstacle> {
        let table = library
            .elf
            .export(structs::FIELDS)
            .ok_or(Obstacle::NotRunning)?
            .start
            .0
            .wrapping_add(library.bias);
        if read_process(library.pid, table, &mut [0])
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        {
            return Err(Obstacle::Forbidden);
        }
        let structs = Structs::read(library).ok_or(Obstacle::NotRunning)?;
        // The code cache and the version are set up before this stub is made.
        let call_stub_return = structs.value("StubRoutines::_call_stub_return_address", 8);
        let call_stub_return =
            call_stub_return.filter(|address| *address != 0).ok_or(Obstacle::NotRunning)?;
        let release = structs.release().ok_or(Obstacle::NotRunning)?;
        let unknown = || Obstacle::Unknown(format!("HotSpot {release}"));
        let version = structs.version().filter(|version| VERSIONS.contains(version)).ok_or_else(unknown)?;
        let parts = || {
            Some((
                CodeCache::new(&structs, version)?,
                Methods::new(&structs, version)?,
                Threads::new(&structs, version)?,
            ))
        };
        // A read also fails if the process ends meanwhile.
        let (code, methods, threads) =
            parts().ok_or_else(|| structs.release().map_or(Obstacle::NotRunning, |_| unknown()))?;
        Ok(Self { version, call_stub_return, code, methods, threads })
    }
}

struct Process {
    library: ModuleId,
    vm: Option<Vm>,
    tries: u32,
    /// Samples up to this time bring no new try.
    tried_until: u64,
}

impl Process {
    fn new(library: ModuleId) -> Self {
        Self { library, vm: None, tries: 0, tried_until: 0 }
    }

    /// Reads the JVM's layouts, until it has come far enough to have them all.
    fn prepare(&mut self, walked: &Walked, reading: Reading, context: &mut Context) {
        if self.vm.as_ref().is_some_and(|vm| vm.threads.knows_heap() || self.tries > EAGER_TRIES)
            || reading.sampled_at <= self.tried_until
        {
            return;
        }
        let Some((start, module, address)) =
            walked.space.modules().find(|(_, module, _)| module.id == self.library)
        else {
            return;
        };
        let Some(elf) = module.elf() else { return };
        self.tries += 1;
        self.tried_until = reading.now + if self.tries < EAGER_TRIES { 0 } else { SECOND };
        match Vm::read(Library { pid: reading.pid, elf, bias: start.0.wrapping_sub(address.0) }) {
            Ok(vm) => {
                info!("pid {} runs HotSpot {}", reading.pid, vm.version);
                self.vm = Some(vm);
            }
            Err(Obstacle::NotRunning) => {}
            Err(Obstacle::Forbidden) => {
                self.tried_until = u64::MAX;
                context.unreadable("Java");
            }
            Err(Obstacle::Unknown(what)) => {
                self.tried_until = u64::MAX;
                context.unknown_version(module, &what, KNOWN);
            }
        }
    }
}

pub(crate) struct HotSpot {
    interner: Interner,
    processes: FxHashMap<u32, Process>,
    tally: Tally,
}

impl HotSpot {
    pub fn new(setup: &mut Setup) -> Self {
        let interner = Interner::new(FrameNames::new(ModuleKind::Named, "[java]", UNKNOWN, setup));
        Self { interner, processes: FxHashMap::default(), tally: Tally::default() }
    }

    fn mapped(&mut self, pid: u32, module: &LoadedModule, context: &mut Context) {
        let Some(elf) = module.elf().filter(|elf| elf.export("JNI_CreateJavaVM").is_some()) else { return };
        if elf.export(structs::FIELDS).is_none() {
            context.unknown_version(module, "a JVM other than HotSpot", KNOWN);
        } else if Arch::NATIVE != Arch::X86_64 {
            context.unknown_version(module, "HotSpot for another architecture", KNOWN);
        } else {
            self.processes.entry(pid).or_insert_with(|| Process::new(module.id));
        }
    }
}

impl Runtime for HotSpot {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        // A JVM forks only to run another program.
        if let Some(pid) = new_program(event) {
            self.processes.remove(&pid);
        }
        match (*event, module) {
            (TaskEvent::Map { pid, .. }, Some(module)) => self.mapped(pid, module, context),
            (TaskEvent::Name { pid, tid, .. } | TaskEvent::Exit { pid, tid }, _) => {
                if let Some(Process { vm: Some(vm), .. }) = self.processes.get_mut(&pid) {
                    vm.threads.forget(tid);
                }
            }
            _ => {}
        }
    }

    fn is_in_use(&self) -> bool {
        !self.processes.is_empty()
    }

    fn polls_when_idle(&self) -> bool {
        self.is_in_use()
    }

    fn names(&mut self) -> Option<&mut FrameNames> {
        Some(&mut self.interner.names)
    }

    fn forget_old_frames(&mut self) {
        self.interner.forget_old_frames();
        for process in self.processes.values_mut().filter(|process| process.vm.is_some()) {
            *process = Process::new(process.library);
        }
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.processes.retain(|pid, _| tasks.is_alive(*pid));
        if is_last {
            context.notes.extend(self.tally.note("Java", "their code was replaced before it could be read"));
        }
    }

    fn wait(&self, frames: &[Frame]) -> Option<RuntimeWait> {
        let mut methods = frames.iter().filter_map(|frame| Some(&*self.interner.names.get(*frame)?.function));
        let innermost = methods.next()?;
        if innermost.starts_with("java.lang.Object.wait") {
            let joins = methods.take(JOIN_FRAMES).any(|method| method == "java.lang.Thread.join");
            Some(if joins { RuntimeWait::Join } else { RuntimeWait::Notification })
        } else if innermost.starts_with("java.lang.Thread.sleep") {
            Some(RuntimeWait::Sleep)
        } else if innermost.ends_with(".misc.Unsafe.park") {
            Some(RuntimeWait::Park)
        } else {
            let is_stub = !innermost.contains('.');
            let takes_monitor =
                [walk::MONITOR_ENTER, "monitor_locking"].iter().any(|word| innermost.contains(word));
            (is_stub && takes_monitor).then_some(RuntimeWait::Monitor)
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let Some(process) = self.processes.get_mut(&walked.at.pid) else { return Rewritten::No };
        let now = context.schedule.now();
        let reading = Reading {
            pid: walked.at.pid,
            sampled_at: if walked.is_still { now } else { walked.at.time },
            now,
        };
        if !walked.is_still {
            // Code must be read before it is replaced, and before the process ends.
            let is_urgent = process.vm.as_ref().is_some_and(|vm| vm.methods.churns(reading));
            context.schedule.sampled(walked.at, is_urgent);
        }
        process.prepare(walked, reading, context);
        let Some(vm) = &mut process.vm else { return Rewritten::No };
        let Some(first) = walked.cursors.iter().position(|cursor| vm.code.holds(cursor.address())) else {
            walked.thread_name = vm.threads.new_name(walked, None, reading);
            return Rewritten::No;
        };
        frames.truncate(frames.len() - walked.cursors.len() + first);
        let at = walked.cursors[first];
        let registers = if first == 0 { *walked.registers } else { Registers::default() };
        let mut walk = Walk {
            vm,
            interner: &mut self.interner,
            walked,
            frames,
            reading,
            thread: None,
            leaf: None,
            sure_frames: None,
        };
        let (end, thread, leaf) = (walk.run(at, registers), walk.thread, walk.leaf);
        *walked.end = end;
        frames.truncate(MAX_STACK_FRAMES);
        let unknown = self.interner.names.unknown();
        if frames.is_empty() {
            frames.push(unknown);
        }
        let leaf = leaf.as_ref().map(|method| &method.function);
        self.tally.count(reading.pid, process.library, leaf, frames.contains(&unknown), context);
        walked.thread_name = vm.threads.new_name(walked, thread, reading);
        Rewritten::Restructured
    }
}
