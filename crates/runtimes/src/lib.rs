//! Adds the frames that native unwinding and ELF symbols cannot give: those of interpreters, of JIT
//! code and of goroutines.
//!
//! Each directory implements [`Runtime`] or [`programs::Language`] for one of them, and [`all`] lists them. The collector holds a
//! [`Runtimes`], which passes on task events, stacks and flushes to each in turn.
//!
//! Invariant: a runtime only reads the profiled process. It never stops it or writes to it.

mod aarch64;
mod cache;
mod call_tree;
mod function;
mod go;
mod gpu;
mod hotspot;
mod interpreter;
pub mod jit;
mod memory;
mod names;
mod php;
mod programs;
pub mod python;
mod ruby;
mod schedule;
mod unread;
mod v8;

use std::any::Any;

use farprof_capture::{LoadedModule, Rewriter, TaskEvent, Tasks, Walked};
use farprof_sys::clock::RunClock;
use farprof_wire::{Flushed, Frame, ModuleId, Note, ResultWriter, SealedChunk, SourceSpan};
use rustc_hash::FxHashSet;

use self::names::FrameNames;
use self::programs::Programs;
use self::schedule::WakeSchedule;

/// Each stack goes through these in order, until one gives [`Rewritten::Restructured`].
fn all(setup: &mut Setup) -> Vec<Box<dyn Runtime>> {
    // The others read no other architecture's programs, and a board has little room for their code.
    if !cfg!(any(target_arch = "aarch64", target_arch = "x86_64")) {
        return vec![Box::new(jit::Jit::new(setup))];
    }
    vec![
        // It unwinds its own code, which `Jit` would take for unnamed.
        Box::new(Programs::<hotspot::HotSpot>::new(setup)),
        // Next, since its unwind rules can lead to the frames that the others look for.
        Box::new(jit::Jit::new(setup)),
        Box::new(Programs::<v8::V8>::new(setup)),
        Box::new(Programs::<python::Python>::new(setup)),
        Box::new(Programs::<ruby::Ruby>::new(setup)),
        Box::new(Programs::<php::Php>::new(setup)),
        Box::new(go::Go::default()),
        Box::new(gpu::Gpu::new(setup)),
    ]
}

/// The process that starts or execs in `event`. Whatever was known of its pid is out of date.
fn new_program(event: &TaskEvent) -> Option<u32> {
    match *event {
        TaskEvent::Fork { pid, parent_pid, .. } if pid != parent_pid => Some(pid),
        TaskEvent::Name { pid, exec: true, .. } => Some(pid),
        _ => None,
    }
}

/// One language runtime, across all the processes of a recording.
trait Runtime: Any {
    /// Sees every fork, exec, exit and executable mapping. A mapping comes with its module, and may be
    /// reported more than once.
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context);

    /// Whether a process runs it. No stack is passed to any runtime until one is in use.
    fn is_in_use(&self) -> bool;

    /// Puts its frames in a native stack, which is innermost first. It gets the stacks of all
    /// processes, so it must return quickly from those that are not its own.
    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten;

    /// What a thread with this stack waits for, if the runtime knows better than the system call shows.
    fn wait(&self, _frames: &[Frame]) -> Option<RuntimeWait> {
        None
    }

    /// Whether the collector must keep checking for its samples even after they have stopped coming.
    fn polls_when_idle(&self) -> bool {
        false
    }

    /// Comes before each flush. It is the place to forget processes that have ended, and to give notes.
    fn tick(&mut self, _tasks: &Tasks, _is_last: bool, _context: &mut Context) {}

    /// The processes that may still write names for their samples as they exit.
    fn naming_at_exit(&self) -> Vec<u32> {
        Vec::new()
    }

    /// The names of its frames, if no ELF file has them. They are written at each flush.
    fn names(&mut self) -> Option<&mut FrameNames> {
        None
    }

    /// The oldest names have been dropped, so it must drop the cached frames that had them.
    fn forget_old_frames(&mut self) {}
}

/// What a runtime did to a stack.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rewritten {
    No,
    /// There is still one user frame for each of [`Walked::cursors`].
    InPlace,
    /// Frames no longer line up with the cursors, so no other runtime can work on this stack.
    Restructured,
}

/// A wait in a runtime's own terms. To the kernel, each is a futex.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuntimeWait {
    /// To enter a monitor that another thread holds.
    Monitor,
    /// In a monitor, to be notified.
    Notification,
    Park,
    Sleep,
    Join,
}

/// What a runtime is made from.
struct Setup<'a> {
    clock: RunClock,
    /// Whether an interpreter's native frames stay in the stack, beside the interpreted ones.
    keeps_interpreter: bool,
    writer: &'a mut ResultWriter,
    /// How many [`FrameNames`] have been made.
    name_tables: u8,
}

/// What a runtime asks of the collector.
struct Context {
    schedule: WakeSchedule,
    /// For the summary.
    notes: Vec<Note>,
    /// The source of hot functions, to store in the result. Each has a module of its process.
    sources: Vec<(ModuleId, SourceSpan)>,
    /// The processes whose generated code is named from their own memory, and so needs no perf map.
    self_described: FxHashSet<u32>,
}

pub struct Runtimes {
    runtimes: Vec<Box<dyn Runtime>>,
    context: Context,
}

impl Runtimes {
    pub fn new(clock: RunClock, keeps_interpreter: bool, writer: &mut ResultWriter) -> Self {
        Self {
            runtimes: all(&mut Setup { clock, keeps_interpreter, writer, name_tables: 0 }),
            context: Context {
                schedule: WakeSchedule::new(clock),
                notes: Vec::new(),
                sources: Vec::new(),
                self_described: FxHashSet::default(),
            },
        }
    }

    /// Passes on a task event, with its module if it is a mapping.
    pub fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>) {
        if let Some(pid) = new_program(event) {
            self.context.self_described.remove(&pid);
        }
        self.context.notes.extend(module.and_then(unread::note));
        for runtime in &mut self.runtimes {
            runtime.observe(event, module, &mut self.context);
        }
    }

    /// Whether any stack may need rewriting.
    pub fn are_in_use(&self) -> bool {
        self.runtimes.iter().any(|runtime| runtime.is_in_use())
    }

    /// What a thread that blocks on a futex waits for, if a runtime knows from its stack.
    pub fn wait(&self, frames: &[Frame]) -> Option<RuntimeWait> {
        self.runtimes.iter().filter(|runtime| runtime.is_in_use()).find_map(|runtime| runtime.wait(frames))
    }

    /// When to drain the samples next, if they come every `period`. `u64::MAX` if none is in a hurry.
    pub fn next_wake(&mut self, now: u64, period: u64) -> u64 {
        let polls_when_idle = || self.runtimes.iter().any(|runtime| runtime.polls_when_idle());
        self.context.schedule.next_wake(now, period, polls_when_idle)
    }

    /// Whether so many samples are urgent that each should wake the collector.
    pub fn wants_each_sample(&self) -> bool {
        self.context.schedule.wants_each_sample()
    }

    /// Call it before each flush. Gives the notes for the summary.
    pub fn tick(&mut self, tasks: &Tasks, is_last: bool) -> Vec<Note> {
        self.context.self_described.retain(|pid| tasks.is_alive(*pid));
        for runtime in &mut self.runtimes {
            runtime.tick(tasks, is_last, &mut self.context);
            self.context.notes.extend(runtime.names().and_then(|names| names.loss_note()));
        }
        let is_in_use = self.are_in_use();
        self.context.schedule.review(is_in_use);
        std::mem::take(&mut self.context.notes)
    }

    /// The processes that may still write names for their samples as they exit. The last [`Self::tick`] reads those.
    pub fn naming_at_exit(&self) -> Vec<u32> {
        self.runtimes.iter().flat_map(|runtime| runtime.naming_at_exit()).collect()
    }

    /// The source of functions that have become hot, each with a module of its process.
    pub fn take_sources(&mut self) -> Vec<(ModuleId, SourceSpan)> {
        std::mem::take(&mut self.context.sources)
    }

    /// The names of the runtimes' frames in `flushed`.
    pub fn names(&mut self, flushed: &Flushed) -> Vec<SealedChunk> {
        let mut chunks = Vec::new();
        for runtime in &mut self.runtimes {
            let Some(names) = runtime.names() else { continue };
            chunks.extend(names.seal(flushed));
            if names.make_room() {
                runtime.forget_old_frames();
            }
        }
        chunks
    }

    /// The name of a frame that a runtime has made.
    pub fn name_of(&mut self, frame: Frame) -> Option<names::Name> {
        self.runtimes.iter_mut().find_map(|runtime| runtime.names()?.get(frame).cloned())
    }

    /// For a runtime whose frames also arrive by another way than a sampled stack.
    fn get<R: Runtime>(&mut self) -> Option<&mut R> {
        self.runtimes.iter_mut().find_map(|runtime| (&mut **runtime as &mut dyn Any).downcast_mut())
    }
}

impl Rewriter for Runtimes {
    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>) -> bool {
        let mut has_changed = false;
        self.context.schedule.count(walked);
        for runtime in &mut self.runtimes {
            match runtime.rewrite(walked, frames, &mut self.context) {
                Rewritten::No => {}
                Rewritten::InPlace => has_changed = true,
                Rewritten::Restructured => return true,
            }
        }
        has_changed
    }
}
