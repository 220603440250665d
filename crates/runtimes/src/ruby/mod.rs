//! Replaces the native frames of CRuby's interpreter, and of YJIT's code, with Ruby frames, without pausing it.
//!
//! For each activation, the sample's registers hold the address of its control frame, and so its depth, and its
//! next instruction, and so its method and line (`iseq`, `yjit`). The frames between two activations are on
//! Ruby's own stack. That is read just after the sample (`stack`), and [`crate::call_tree`] fits it to the sample.
//!
//! Invariant: what the sample shows is never replaced by what a later read shows.

mod iseq;
mod layout;
mod neighbours;
mod process;
mod stack;
mod yjit;

use std::rc::Rc;

use farprof_capture::{LoadedModule, Walked};
use farprof_elf::ProcessAddr;
use farprof_unwind::Registers;
use farprof_wire::{Frame, StackEnd};

use self::layout::{CONTEXT_REGISTERS, FRAME_REGISTER, KNOWN, LOAD_PLACE, Layout, PLACE_REGISTER};
use self::process::{Activation, Place, Process};
use crate::interpreter::{Group, PreservedRegisters, splice};
use crate::programs::{Language, Sampled, unknown_version};
use crate::{Context, Rewritten};

/// How many stack slots may hold the execution context.
const CONTEXT_SLOTS: u64 = 32;

#[derive(Default)]
pub(crate) struct Ruby(PreservedRegisters);

/// Innermost first, with the registers of the outermost.
fn activations(
    walked: &mut Walked,
    native: &[Frame],
    recovery: &mut PreservedRegisters,
    evaluates: impl Fn(&Frame) -> bool,
) -> (Vec<Activation>, Registers) {
    let cursors = walked.cursors.clone();
    let generated: Vec<_> = cursors.iter().map(|cursor| yjit::is_generated(walked, cursor)).collect();
    let count = (0..native.len())
        .rfind(|index| generated[*index] || evaluates(&native[*index]))
        .map_or(0, |last| last + 1);
    let code = cursors.first().and_then(|leaf| walked.space.find(ProcessAddr(leaf.pc)));
    let is_switching = code
        .and_then(|(module, at)| module.elf()?.bytes_from(at))
        .is_some_and(|code| code.starts_with(LOAD_PLACE));
    let (mut found, mut outermost) = (Vec::new(), Registers::default());
    recovery.each(walked, &native[..count], |index, registers| {
        let (frame, place) = match (generated[index], cursors[index]) {
            (true, cursor) if cursor.interrupted => (yjit::FRAME_REGISTER, Place::Unknown),
            (true, cursor) => (yjit::FRAME_REGISTER, Place::AfterCall(cursor.pc)),
            _ if !evaluates(&native[index]) => return None,
            _ if index == 0 && is_switching => (FRAME_REGISTER, Place::Unknown),
            _ => (FRAME_REGISTER, Place::Instruction(registers.get(PLACE_REGISTER).unwrap_or(0))),
        };
        if let Some(frame) = registers.get(frame) {
            found.push(Activation { index, frame, place });
            outermost = *registers;
        }
        generated[index].then_some(yjit::SAVED)
    });
    (found, outermost)
}

impl Language for Ruby {
    const NAME: &str = "Ruby";
    const IS_INTERPRETER: bool = true;
    const DESCRIBES_GENERATED_CODE: bool = yjit::IS_READ;

    type Binary = Layout;
    type Process = Process;

    fn recognise(module: &LoadedModule) -> Option<Result<Layout, String>> {
        Some(Layout::recognise(module)?.map_err(|what| unknown_version(module, &what, KNOWN)))
    }

    fn start(pid: u32, layout: &Rc<Layout>) -> Process {
        Process::new(pid, layout.clone())
    }

    fn rewrite(
        &mut self,
        sampled: Sampled<Self>,
        walked: &mut Walked,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> Rewritten {
        let Sampled { module, process, reading, interner, tally, keeps_interpreter, .. } = sampled;
        yjit::unwind(walked, frames, module);
        let (native, evaluator) =
            (&frames[frames.len() - walked.cursors.len()..], &process.iseqs.layout.evaluator);
        let evaluates = |frame: &Frame| frame.module == module && evaluator.contains(&frame.address);
        let (activations, registers) = activations(walked, native, &mut self.0, evaluates);
        context.schedule.sampled(walked, !activations.is_empty());
        let Some(outermost) = activations.last() else { return Rewritten::No };
        if let Some((frame, cursor)) =
            native.iter().zip(&*walked.cursors).find(|(frame, _)| frame.module == module)
        {
            process.iseqs.bias = cursor.address().wrapping_sub(frame.address);
        }

        process.iseqs.reading = reading;
        let sp = walked.cursors[outermost.index].sp;
        let found = process.frames(&activations, || {
            let slots = (0..CONTEXT_SLOTS).map(|slot| walked.memory.word(sp.wrapping_add(8 * slot)));
            CONTEXT_REGISTERS
                .iter()
                .map(|number| registers.get(*number))
                .chain(slots)
                .map(|word| word.unwrap_or(0))
                .collect()
        });
        let steps = || found.iter().flat_map(|(_, steps)| steps);
        let leaf = steps().flatten().find_map(|call| call.code.as_ref());
        tally.count(
            reading.pid,
            module,
            leaf.map(|leaf| &leaf.function),
            steps().any(Option::is_none),
            context,
        );
        let groups = found.into_iter().map(|(index, steps)| {
            let frames = steps.into_iter().filter_map(|step| match step {
                Some(call) => call.code.map(|iseq| iseq.frame(call.place, interner)),
                None => Some(interner.names.unknown()),
            });
            Group { index, frames: frames.collect() }
        });
        let groups: Vec<_> = groups.collect();
        if groups.is_empty() {
            return Rewritten::No;
        }
        if *walked.end == StackEnd::CopyExhausted
            && walked.cursors.last().is_some_and(|last| process.starts_thread(last.sp))
        {
            *walked.end = StackEnd::Complete;
        }
        splice(walked, frames, groups, (!keeps_interpreter).then_some(module));
        Rewritten::Restructured
    }
}
