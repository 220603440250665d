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
mod tenants;
mod thread;

use std::cell::RefCell;
use std::rc::Rc;

use farprof_capture::{LoadedModule, Walked};
use farprof_elf::ProcessAddr;
use farprof_wire::{Frame, ModuleId, StackEnd};

use self::activation::{Rankings, RegisterRecovery};
use self::interpreter::Interpreter;
use self::process::{Process, Sample};
pub use self::reported::{ReportedFrame, ReportedPython};
use crate::programs::{Language, Programs, Sampled};
use crate::{Context, Rewritten, Runtimes};

pub(crate) struct Binary {
    interpreter: Interpreter,
    rankings: RefCell<Rankings>,
}

#[derive(Default)]
pub(crate) struct Python {
    /// The builds of the `greenlet` extension.
    greenlet_modules: Vec<ModuleId>,
    recovery: RegisterRecovery,
}

impl Runtimes {
    fn python(&mut self) -> Option<&mut Programs<Python>> {
        self.get()
    }

    fn python_process(&mut self, pid: u32) -> Option<&mut Process> {
        self.python()?.by_pid.get_mut(&pid)?.process.as_mut()
    }
}

impl Language for Python {
    const NAME: &str = "Python";
    const IS_INTERPRETER: bool = true;

    type Binary = Binary;
    /// It is made at the first sample, which gives the load address.
    type Process = Option<Process>;

    fn recognise(module: &LoadedModule) -> Option<Result<Binary, String>> {
        Some(
            Interpreter::recognise(module)?
                .map(|interpreter| Binary { interpreter, rankings: RefCell::default() }),
        )
    }

    fn start(_: u32, _: &Rc<Binary>) -> Self::Process {
        None
    }

    fn mapped(&mut self, module: &LoadedModule) {
        if module.definition.path.contains("/_greenlet.") && !self.greenlet_modules.contains(&module.id) {
            self.greenlet_modules.push(module.id);
        }
    }

    fn thread_changed(process: &mut Self::Process, tid: u32, has_ended: bool) {
        match process {
            Some(process) if has_ended => process.end_thread(tid),
            Some(process) => process.forget_thread_name(tid),
            None => {}
        }
    }

    fn rewrite(
        &mut self,
        sampled: Sampled<Self>,
        walked: &mut Walked,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> Rewritten {
        let Sampled { module, binary, process, reading, interner, tally, keeps_interpreter } = sampled;
        let (at, interpreter) = (walked.at, &binary.interpreter);
        let first_user = frames.len() - walked.cursors.len();
        if !self.greenlet_modules.is_empty() {
            let evaluates = |frame: &Frame| frame.module == module && interpreter.evaluates(frame.address);
            end_at_greenlet(walked, frames, evaluates, &self.greenlet_modules);
        }
        let activations = self.recovery.activations(walked, &frames[first_user..], module, interpreter);
        // Up to 3.10 a whole sample holds all its frames, and only their names must be read.
        let lacks_frames = interpreter.layout.is_inlined() || *walked.end == StackEnd::CopyExhausted;
        context.schedule.sampled(walked, lacks_frames && !activations.is_empty());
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
        let groups = process.frames(&sample, reading.now, &mut binary.rankings.borrow_mut());
        walked.thread_name = process.new_thread_name(at.tid);
        let leaf = groups.iter().flatten().flatten().next().map(|leaf| &leaf.code.function);
        tally.count(at.pid, module, leaf, groups.iter().flatten().any(Option::is_none), context);

        let mut groups = groups.into_iter();
        let mut evaluators = activations.iter().map(|activation| activation.index).peekable();
        let mut add_next_group = |frames: &mut Vec<Frame>| {
            for frame in groups.next().unwrap_or_default() {
                frames.extend(match frame {
                    Some(frame) => frame.code.frame(frame.offset, interner),
                    None => Some(interner.names.unknown()),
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
            } else if !is_interpreter || keeps_interpreter {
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
