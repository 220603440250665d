//! What the runtimes that are read from memory share: their processes, their names and their notes.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_log::info;
use farprof_wire::{Doubt, Frame, ModuleId, ModuleKind, Note};
use rustc_hash::FxHashMap;

use crate::cache::Reading;
use crate::function::Tally;
use crate::names::{FrameNames, Interner};
use crate::unread::is_unread;
use crate::{Context, Rewritten, Runtime, RuntimeWait, Setup, new_program};

/// What is particular to one of them. [`Programs`] makes a [`Runtime`] of it.
pub trait Language: Default + 'static {
    const NAME: &str;
    /// Why a frame may be unknown though the process can be read.
    const WHY_UNKNOWN: &str = "those calls had returned before they could be read";
    /// Whether it keeps frames on the heap. A child of such an interpreter also goes on interpreting.
    const IS_INTERPRETER: bool;
    /// Whether it accounts for all the code that a process generates, which then needs no perf map.
    const DESCRIBES_GENERATED_CODE: bool = false;

    /// What is known of a file that holds the runtime.
    type Binary;
    /// What has been read from one process.
    type Process;

    /// `None` for any other file. `Err` is a note that says why its frames cannot be read.
    fn recognise(module: &LoadedModule) -> Option<Result<Self::Binary, String>>;

    fn start(pid: u32, binary: &Rc<Self::Binary>) -> Self::Process;

    /// Sees every mapping, in any process.
    fn mapped(&mut self, _module: &LoadedModule) {}

    /// A thread `has_ended`, or else the kernel has a new name for it.
    fn thread_changed(_process: &mut Self::Process, _tid: u32, _has_ended: bool) {}

    /// See [`Runtime::wait`].
    fn wait(_names: &FrameNames, _frames: &[Frame]) -> Option<RuntimeWait> {
        None
    }

    /// See [`Runtime::rewrite`]. It gets only the stacks of its own processes.
    fn rewrite(
        &mut self,
        sampled: Sampled<Self>,
        walked: &mut Walked,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> Rewritten;
}

/// The process that a stack is from, and what its frames are made with.
pub struct Sampled<'a, L: Language> {
    pub module: ModuleId,
    pub binary: &'a Rc<L::Binary>,
    pub process: &'a mut L::Process,
    pub reading: Reading,
    pub interner: &'a mut Interner,
    pub tally: &'a mut Tally,
    /// See [`Setup::keeps_interpreter`].
    pub keeps_interpreter: bool,
}

/// Says that `module` is `what`, which is not read. `known` says which versions are.
pub fn unknown_version(module: &LoadedModule, what: &str, known: &str) -> String {
    format!("{} is {what}, whose frames farprof cannot read. {known}.", module.definition.path)
}

pub struct Program<L: Language> {
    module: ModuleId,
    binary: Rc<L::Binary>,
    pub process: L::Process,
}

pub struct Programs<L: Language> {
    language: L,
    /// Every module that has been mapped. `None` if it holds no runtime that can be read.
    modules: FxHashMap<ModuleId, Option<Rc<L::Binary>>>,
    pub by_pid: FxHashMap<u32, Program<L>>,
    pub interner: Interner,
    tally: Tally,
    keeps_interpreter: bool,
}

impl<L: Language> Programs<L> {
    pub fn new(setup: &mut Setup) -> Self {
        let (path, unknown) =
            (format!("[{}]", L::NAME.to_ascii_lowercase()), format!("[unknown {}]", L::NAME));
        let interner = Interner::new(FrameNames::new(ModuleKind::Named, &path, &unknown, setup));
        let (language, modules, by_pid, tally) = Default::default();
        Self { language, modules, by_pid, interner, tally, keeps_interpreter: setup.keeps_interpreter }
    }

    fn start(&mut self, pid: u32, module: ModuleId, context: &mut Context) {
        let (Some(Some(binary)), Entry::Vacant(entry)) = (self.modules.get(&module), self.by_pid.entry(pid))
        else {
            return;
        };
        info!("pid {pid} runs {}", L::NAME);
        if L::DESCRIBES_GENERATED_CODE {
            context.self_described.insert(pid);
        }
        entry.insert(Program { module, binary: binary.clone(), process: L::start(pid, binary) });
    }
}

impl<L: Language> Runtime for Programs<L> {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        if let Some(pid) = new_program(event) {
            self.by_pid.remove(&pid);
        }
        let pid = match (*event, module) {
            (TaskEvent::Map { pid, .. }, Some(module)) if !is_unread(module) => {
                self.language.mapped(module);
                self.modules.entry(module.id).or_insert_with(|| {
                    let note = |text| context.notes.push(Note { doubt: Doubt::Nothing, text });
                    L::recognise(module)?.map(Rc::new).map_err(note).ok()
                });
                self.start(pid, module.id, context);
                pid
            }
            (TaskEvent::Fork { pid, parent_pid, .. }, _) => {
                if let Some(parent) = self.by_pid.get(&parent_pid).filter(|_| L::IS_INTERPRETER) {
                    self.start(pid, parent.module, context);
                }
                pid
            }
            (TaskEvent::Name { pid, tid, .. } | TaskEvent::Exit { pid, tid }, _) => {
                if let Some(program) = self.by_pid.get_mut(&pid) {
                    L::thread_changed(&mut program.process, tid, matches!(event, TaskEvent::Exit { .. }));
                }
                return;
            }
            _ => return,
        };
        // A process that loads code or starts a thread is about to be sampled.
        if self.by_pid.contains_key(&pid) {
            context.schedule.expect(L::IS_INTERPRETER);
        }
    }

    fn is_in_use(&self) -> bool {
        !self.by_pid.is_empty()
    }

    fn polls_when_idle(&self) -> bool {
        self.is_in_use()
    }

    fn names(&mut self) -> Option<&mut FrameNames> {
        Some(&mut self.interner.names)
    }

    fn forget_old_frames(&mut self) {
        self.interner.forget_old_frames();
        for (pid, program) in &mut self.by_pid {
            program.process = L::start(*pid, &program.binary);
        }
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.by_pid.retain(|pid, _| tasks.is_alive(*pid));
        if is_last {
            context.notes.extend(self.tally.note(L::NAME, L::WHY_UNKNOWN));
        }
    }

    fn wait(&self, frames: &[Frame]) -> Option<RuntimeWait> {
        L::wait(&self.interner.names, frames)
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let pid = walked.at.pid;
        let Some(Program { module, binary, process }) = self.by_pid.get_mut(&pid) else {
            return Rewritten::No;
        };
        let now = context.schedule.now();
        let sampled = Sampled {
            module: *module,
            binary,
            process,
            reading: Reading { pid, sampled_at: if walked.is_still { now } else { walked.at.time }, now },
            interner: &mut self.interner,
            tally: &mut self.tally,
            keeps_interpreter: self.keeps_interpreter,
        };
        self.language.rewrite(sampled, walked, frames, context)
    }
}
