//! Replaces the native frames of CPython's interpreter with Python frames, without pausing it.
//!
//! The *evaluator* is the C function that runs bytecode, and an *activation* is one native call of it. Its
//! registers and stack slots are in the sample, and hold the address of its frame and of its next
//! instruction (`activation`). The instruction's address gives the code object and the line (`code_cache`,
//! `code`, `lines`). Up to 3.10 each Python call is an activation, so that is the whole stack.
//!
//! From 3.11 on, one activation runs many Python frames. The sample shows only the innermost, its *leaf*,
//! and the callers are on the heap. So the collector *reads* the thread's *chain* of frames just after each
//! sample (`thread`, `chain`), and remembers what it saw (`history`). The thread has moved on by then, so
//! a chain is used only if it has the leaf's code at the leaf's address (`known_chains`). Failing that, the
//! callers are pieced together from known calls (`search`), or shown as unknown (`callers`).
//!
//! Allocations need none of this: the heap shim reports their frames from inside the thread (`reported`).
//!
//! `threading` also asks who holds the GIL (`gil`), and where asyncio's tasks are suspended (`tasks`).
//!
//! Invariant: a Python frame is shown only if the sample points to it or to a frame that it called.

mod activation;
mod callers;
mod chain;
mod code;
mod code_cache;
mod embedded;
mod gil;
mod history;
mod interpreter;
mod known_chains;
mod lines;
mod objects;
mod process;
mod reported;
mod search;
mod tasks;
mod thread;

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_elf::ProcessAddr;
use farprof_log::info;
use farprof_sys::procfs;
use farprof_wire::{Doubt, Frame, ModuleId, ModuleKind, Note, SourceSpan, StackEnd};
use rustc_hash::FxHashMap;

use self::activation::{Rankings, RegisterRecovery};
use self::interpreter::Interpreter;
use self::process::{Process, Sample};
pub use self::reported::{ReportedFrame, ReportedPython};
use crate::names::{FrameNames, Interner};
use crate::{Context, Rewritten, Runtime, Runtimes, Setup};

const UNKNOWN: &str = "[unknown Python]";
/// The share of stacks with unknown frames from which the summary explains them.
const NOTABLE_UNKNOWN: f64 = 0.02;
/// A function is hot with this many samples, and one in `HOT_SHARE` of all so far.
const HOT_SAMPLES: u64 = 5;
const HOT_SHARE: u64 = 200;

struct Binary {
    interpreter: Interpreter,
    rankings: Rankings,
}

pub(crate) struct Python {
    interner: Interner,
    keeps_interpreter: bool,
    /// Every module that has been mapped. `None` if it is not a supported CPython.
    modules: FxHashMap<ModuleId, Option<Box<Binary>>>,
    /// Each with its interpreter's module. The `Process` is made at the first sample, which gives the load address.
    processes: FxHashMap<u32, (ModuleId, Option<Process>)>,
    /// The builds of the `greenlet` extension.
    greenlet_modules: Vec<ModuleId>,
    recovery: RegisterRecovery,
    stacks: u64,
    unknown_stacks: u64,
    /// Whether any thread's frames could be read.
    has_read: bool,
}

impl Python {
    pub fn new(setup: &mut Setup) -> Self {
        let names = FrameNames::new(ModuleKind::Named, "[python]", UNKNOWN, setup);
        Self {
            interner: Interner::new(names),
            keeps_interpreter: setup.keeps_interpreter,
            modules: FxHashMap::default(),
            processes: FxHashMap::default(),
            greenlet_modules: Vec::new(),
            recovery: RegisterRecovery::default(),
            stacks: 0,
            unknown_stacks: 0,
            has_read: false,
        }
    }

    fn process(&mut self, pid: u32) -> Option<&mut Process> {
        self.processes.get_mut(&pid)?.1.as_mut()
    }

    fn mapped(&mut self, pid: u32, module: &LoadedModule, notes: &mut Vec<Note>) {
        if module.definition.path.contains("/_greenlet.") && !self.greenlet_modules.contains(&module.id) {
            self.greenlet_modules.push(module.id);
        }
        let known = self.modules.entry(module.id).or_insert_with(|| match Interpreter::recognise(module)? {
            Ok(interpreter) => Some(Box::new(Binary { interpreter, rankings: Rankings::default() })),
            Err(text) => {
                notes.push(Note { doubt: Doubt::Nothing, text });
                None
            }
        });
        if known.is_some() {
            info!("pid {pid} runs Python, from {}", module.definition.path);
            self.processes.entry(pid).or_insert((module.id, None));
        }
    }
}

impl Runtime for Python {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        match (*event, module) {
            (TaskEvent::Map { pid, .. }, Some(module)) => self.mapped(pid, module, &mut context.notes),
            (TaskEvent::Fork { pid, parent_pid, .. }, _) if pid != parent_pid => {
                self.processes.remove(&pid);
                if let Some(&(interpreter, _)) = self.processes.get(&parent_pid) {
                    self.processes.insert(pid, (interpreter, None));
                }
            }
            (TaskEvent::Name { pid, exec: true, .. }, _) => {
                self.processes.remove(&pid);
            }
            (TaskEvent::Exit { pid, tid }, _) => {
                if let Some((_, Some(process))) = self.processes.get_mut(&pid) {
                    process.end_thread(tid);
                }
            }
            _ => {}
        }
        // A process that loads code or starts a thread is about to be sampled.
        if let TaskEvent::Map { pid, .. } | TaskEvent::Fork { pid, .. } = *event
            && self.processes.contains_key(&pid)
        {
            context.schedule.expect();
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
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.processes.retain(|pid, _| tasks.is_alive(*pid));
        let share = self.unknown_stacks as f64 / self.stacks as f64;
        if is_last && share >= NOTABLE_UNKNOWN {
            let why = if self.has_read {
                "those calls had returned before they could be read"
            } else {
                "the process had ended, or this user may not read its memory. Add --sudo, or have farprof launch it"
            };
            let percent = (share * 100.0).round() as u32;
            context.notes.push(Note {
                doubt: if self.has_read { Doubt::Nothing } else { Doubt::Detail },
                text: format!("{percent}% of Python stacks have {UNKNOWN} frames: {why}."),
            });
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let at = walked.at;
        let Some(&mut (module, ref mut process)) = self.processes.get_mut(&at.pid) else {
            return Rewritten::No;
        };
        let Some(Some(known)) = self.modules.get_mut(&module) else { return Rewritten::No };
        let Binary { interpreter, rankings } = &mut **known;
        let now = context.schedule.now();
        let first_user = frames.len() - walked.cursors.len();
        if !self.greenlet_modules.is_empty() {
            let evaluates = |frame: &Frame| frame.module == module && interpreter.evaluates(frame.address);
            end_at_greenlet(walked, frames, evaluates, &self.greenlet_modules);
        }
        let activations = self.recovery.activations(walked, &frames[first_user..], module, interpreter);
        if !walked.is_still {
            // Up to 3.10 a whole sample holds all its frames, and only their names must be read.
            let lacks_frames = interpreter.layout.is_inlined() || *walked.end == StackEnd::CopyExhausted;
            context.schedule.sampled(at, lacks_frames && !activations.is_empty());
        }
        let Some(outermost) = activations.last().map(|activation| activation.index) else {
            return Rewritten::No;
        };
        let native = frames.split_off(first_user);
        let process = process.get_or_insert_with(|| {
            let bias = walked.cursors[outermost].address().wrapping_sub(native[outermost].address);
            interpreter.process(bias)
        });
        let is_complete = *walked.end == StackEnd::Complete;
        let time = (!walked.is_still).then_some(at.time);
        let sample = Sample { tid: at.tid, time, activations: &activations, is_complete };
        let groups = process.frames(&sample, now, rankings);
        walked.thread_name = process.new_thread_name(at.tid);
        self.stacks += 1;
        self.unknown_stacks += u64::from(groups.iter().flatten().any(Option::is_none));
        self.has_read |= groups.iter().flatten().any(Option::is_some);
        if let Some(leaf) = groups.iter().flatten().flatten().next()
            && let Some(span) = leaf.code.count(HOT_SAMPLES.max(self.stacks / HOT_SHARE))
        {
            let built = procfs::start_time(at.pid).map(|seconds| seconds as u64 + 1);
            context.sources.push((module, SourceSpan { built, ..span }));
        }

        let mut groups = groups.into_iter();
        let mut evaluators = activations.iter().map(|activation| activation.index).peekable();
        let mut add_next_group = |frames: &mut Vec<Frame>| {
            for frame in groups.next().unwrap_or_default() {
                frames.extend(match frame {
                    Some(frame) => frame.code.frame(frame.offset, &mut self.interner),
                    None => Some(self.interner.names.unknown()),
                });
            }
        };
        let mut is_after_group = false;
        for (index, (frame, cursor)) in native.into_iter().zip(&*walked.cursors).enumerate() {
            // `python -X perf` calls the evaluator through a generated stub that has the function's name.
            let is_generated = || {
                walked
                    .space
                    .find(ProcessAddr(cursor.address()))
                    .is_some_and(|(module, _)| module.elf().is_none())
            };
            let is_interpreter = frame.module == module
                && (index < outermost || !is_complete)
                && interpreter.owns(frame.address)
                || is_after_group && is_generated();
            is_after_group = evaluators.next_if_eq(&index).is_some();
            if is_after_group {
                add_next_group(frames);
            } else if !is_interpreter || self.keeps_interpreter {
                frames.push(frame);
            }
        }
        add_next_group(frames);
        Rewritten::Restructured
    }
}

/// A greenlet runs on top of the native frames of the one that started it, which are not its callers, and
/// which have been overwritten since. So its stack ends where the extension called into Python.
fn end_at_greenlet(
    walked: &mut Walked,
    frames: &mut Vec<Frame>,
    evaluates: impl Fn(&Frame) -> bool,
    greenlet: &[ModuleId],
) {
    let first_user = frames.len() - walked.cursors.len();
    let mut outwards = frames[first_user..].iter().enumerate().skip_while(|(_, frame)| !evaluates(frame));
    if let Some((start, _)) = outwards.find(|(_, frame)| greenlet.contains(&frame.module)) {
        frames.truncate(first_user + start + 1);
        walked.cursors.truncate(start + 1);
        *walked.end = StackEnd::Complete;
    }
}
