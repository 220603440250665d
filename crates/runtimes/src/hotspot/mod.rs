//! Gives the Java frames of HotSpot, the JVM of OpenJDK, without flags and without pausing it.
//!
//! Every Java frame is on the thread's native stack, so the sample has them all. What they mean is read from the
//! live process, using the layouts that `libjvm.so` describes itself (`structs`). An address leads to a code
//! blob (`code_cache`), which is the interpreter (`interpreter`), a compiled method (`nmethod`) or a stub. That
//! gives the frame's size and its methods (`walk`, `method`). None of this is on the Java heap, so a moving
//! collector matters only for threads' names (`threads`).
//!
//! Invariant: a Java method's caller is shown only if it is at a place that the JVM describes as a call.

mod aarch64;
mod code_cache;
mod cpu;
mod interpreter;
mod method;
mod nmethod;
mod stream;
mod structs;
mod threads;
mod walk;
mod x86_64;

use std::rc::Rc;

use farprof_capture::{LoadedModule, Walked};
use farprof_log::info;
use farprof_sys::clock::{RunClock, SECOND};
use farprof_sys::memory::read_process;
use farprof_unwind::Registers;
use farprof_wire::{Doubt, Frame, MAX_STACK_FRAMES, ModuleId, Note};

use self::code_cache::CodeCache;
use self::method::Methods;
use self::structs::{Library, Structs};
use self::threads::Threads;
use self::walk::Walk;
use crate::cache::{Frees, Reading};
use crate::names::FrameNames;
use crate::programs::{Language, Sampled, unknown_version};
use crate::{Context, Rewritten, RuntimeWait};

/// Much that is not in the JVM's tables has changed between versions, so only those that were tested are read.
const VERSIONS: [u64; 5] = [8, 11, 17, 21, 25];
const KNOWN: &str = "It reads HotSpot 8, 11, 17, 21 and 25";
const FORBIDDEN: &str = "Java frames are missing: this user may not read the process's memory, as under \
                         kernel.yama.ptrace_scope. Add --sudo, or have farprof launch it.";
/// A JVM that is starting is tried again after one part in this many of the time that it has taken so far.
const RETRY_PARTS: u64 = 32;
/// After this long, one whose heap cannot be read goes without its threads' names.
const START_NS: u64 = 60 * SECOND;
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
    fn read(library: Library, clock: RunClock) -> Result<Self, Obstacle> {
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
        let unloads = structs.counter("java.cls.unloadedClasses");
        let unloads = unloads.and_then(|address| Frees::at(structs.pid(), address, clock));
        let parts = || {
            Some((
                CodeCache::new(&structs, version, unloads)?,
                Methods::new(&structs, version, unloads)?,
                Threads::new(&structs, version)?,
            ))
        };
        // A read also fails if the process ends meanwhile.
        let (code, methods, threads) =
            parts().ok_or_else(|| structs.release().map_or(Obstacle::NotRunning, |_| unknown()))?;
        Ok(Self { version, call_stub_return, code, methods, threads })
    }
}

#[derive(Default)]
pub(crate) struct Process {
    vm: Option<Vm>,
    first_try: Option<u64>,
    /// Samples up to this time bring no new try.
    tried_until: u64,
}

impl Process {
    /// Reads the JVM's layouts, until it has come far enough to have them all.
    fn prepare(&mut self, library: ModuleId, walked: &Walked, reading: Reading, context: &mut Context) {
        let taken = reading.now - *self.first_try.get_or_insert(reading.now);
        if self.vm.as_ref().is_some_and(|vm| vm.threads.knows_heap() || taken > START_NS)
            || reading.sampled_at <= self.tried_until
        {
            return;
        }
        let Some((start, module, address)) =
            walked.space.modules().find(|(_, module, _)| module.id == library)
        else {
            return;
        };
        let Some(elf) = module.elf() else { return };
        self.tried_until = reading.now + SECOND.min(taken / RETRY_PARTS);
        let library = Library { pid: reading.pid, elf, bias: start.0.wrapping_sub(address.0) };
        match Vm::read(library, context.schedule.clock) {
            Ok(vm) => {
                info!("pid {} runs HotSpot {}", reading.pid, vm.version);
                self.vm = Some(vm);
            }
            Err(Obstacle::NotRunning) => {}
            Err(Obstacle::Forbidden) => {
                self.tried_until = u64::MAX;
                context.notes.push(Note { doubt: Doubt::Detail, text: FORBIDDEN.to_owned() });
            }
            Err(Obstacle::Unknown(what)) => {
                self.tried_until = u64::MAX;
                context
                    .notes
                    .push(Note { doubt: Doubt::Nothing, text: unknown_version(module, &what, KNOWN) });
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct HotSpot;

impl Language for HotSpot {
    const NAME: &str = "Java";
    const WHY_UNKNOWN: &str = "their code was replaced before it could be read";
    const IS_INTERPRETER: bool = false;

    /// Its layouts are in its memory.
    type Binary = ();
    type Process = Process;

    fn recognise(module: &LoadedModule) -> Option<Result<(), String>> {
        let elf = module.elf().filter(|elf| elf.export("JNI_CreateJavaVM").is_some())?;
        let other = || unknown_version(module, "a JVM other than HotSpot", KNOWN);
        Some(elf.export(structs::FIELDS).map(drop).ok_or_else(other))
    }

    fn start(_: u32, _: &Rc<()>) -> Process {
        Process::default()
    }

    fn thread_changed(process: &mut Process, tid: u32, _: bool) {
        if let Some(vm) = &mut process.vm {
            vm.threads.forget(tid);
        }
    }

    fn wait(names: &FrameNames, frames: &[Frame]) -> Option<RuntimeWait> {
        let mut methods = frames.iter().filter_map(|frame| Some(&*names.get(*frame)?.function));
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

    fn rewrite(
        &mut self,
        sampled: Sampled<Self>,
        walked: &mut Walked,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> Rewritten {
        let Sampled { module, process, reading, interner, tally, .. } = sampled;
        // Code must be read before it is replaced, and before the process ends.
        context.schedule.sampled(walked, process.vm.as_ref().is_some_and(|vm| vm.methods.churns(reading)));
        process.prepare(module, walked, reading, context);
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
            interner,
            walked,
            frames,
            reading,
            thread: None,
            leaf: None,
            sure_frames: None,
            link: None,
        };
        let (end, thread, leaf) = (walk.run(at, registers), walk.thread, walk.leaf);
        *walked.end = end;
        frames.truncate(MAX_STACK_FRAMES);
        let unknown = interner.names.unknown();
        if frames.is_empty() {
            frames.push(unknown);
        }
        let leaf = leaf.as_ref().map(|method| &method.function);
        tally.count(reading.pid, module, leaf, frames.contains(&unknown), context);
        walked.thread_name = vm.threads.new_name(walked, thread, reading);
        Rewritten::Restructured
    }
}
