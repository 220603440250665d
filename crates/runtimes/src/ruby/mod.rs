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

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_elf::ProcessAddr;
use farprof_unwind::Registers;
use farprof_wire::{Frame, ModuleKind, StackEnd};

use self::layout::Layout;
use self::process::{Activation, Place, Process};
use crate::cache::Reading;
use crate::function::Tally;
use crate::interpreter::{Group, PreservedRegisters, splice};
use crate::names::{FrameNames, Interner};
use crate::programs::{Language, Programs};
use crate::{Context, Rewritten, Runtime, Setup};

// By their DWARF numbers. Ruby's source asks for these registers.
const PLACE_REGISTER: u16 = 14;
const FRAME_REGISTER: u16 = 15;
/// Where the execution context may be: YJIT's register, or the compiler's choice of register or stack slot.
const CONTEXT_REGISTERS: [u16; 4] = [yjit::CONTEXT_REGISTER, 3, 6, 13];
const CONTEXT_SLOTS: u64 = 16;
/// `mov r14, [r15]`. Before it, the frame has changed and the place has not.
const LOAD_PLACE: &[u8] = b"\x4d\x8b\x37";

pub(crate) struct Ruby {
    interner: Interner,
    keeps_interpreter: bool,
    registers: PreservedRegisters,
    programs: Programs<Layout, Process>,
    tally: Tally,
}

impl Ruby {
    pub fn new(setup: &mut Setup) -> Self {
        Self {
            interner: Interner::new(FrameNames::new(ModuleKind::Named, "[ruby]", "[unknown Ruby]", setup)),
            keeps_interpreter: setup.keeps_interpreter,
            programs: Programs::new(Language {
                name: "Ruby",
                recognise: Layout::recognise,
                known: layout::KNOWN,
                survives_fork: true,
            }),
            registers: PreservedRegisters::default(),
            tally: Tally::default(),
        }
    }
}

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

impl Runtime for Ruby {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        self.programs.observe(event, module, context, |pid, layout, context| {
            context.self_described.insert(pid);
            Process::new(pid, layout.clone())
        });
    }

    fn is_in_use(&self) -> bool {
        !self.programs.processes.is_empty()
    }

    fn polls_when_idle(&self) -> bool {
        self.is_in_use()
    }

    fn names(&mut self) -> Option<&mut FrameNames> {
        Some(&mut self.interner.names)
    }

    fn forget_old_frames(&mut self) {
        self.interner.forget_old_frames();
        for (pid, (_, process)) in &mut self.programs.processes {
            *process = Process::new(*pid, process.iseqs.layout.clone());
        }
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.programs.processes.retain(|pid, _| tasks.is_alive(*pid));
        if is_last {
            context
                .notes
                .extend(self.tally.note("Ruby", "those calls had returned before they could be read"));
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let at = walked.at;
        let Some(&mut (module, ref mut process)) = self.programs.processes.get_mut(&at.pid) else {
            return Rewritten::No;
        };
        yjit::unwind(walked, frames, module);
        let (native, evaluator) =
            (&frames[frames.len() - walked.cursors.len()..], &process.iseqs.layout.evaluator);
        let evaluates = |frame: &Frame| frame.module == module && evaluator.contains(&frame.address);
        let (activations, registers) = activations(walked, native, &mut self.registers, evaluates);
        if !walked.is_still {
            context.schedule.sampled(at, !activations.is_empty());
        }
        let Some(outermost) = activations.last() else { return Rewritten::No };
        if let Some((frame, cursor)) =
            native.iter().zip(&*walked.cursors).find(|(frame, _)| frame.module == module)
        {
            process.iseqs.bias = cursor.address().wrapping_sub(frame.address);
        }

        let now = context.schedule.now();
        process.iseqs.reading =
            Reading { pid: at.pid, sampled_at: if walked.is_still { now } else { at.time }, now };
        let sp = walked.cursors[outermost.index].sp;
        let found = process.frames(&activations, || {
            let slots = (0..CONTEXT_SLOTS).map(|slot| walked.memory.word(sp.wrapping_add(8 * slot)));
            CONTEXT_REGISTERS
                .into_iter()
                .map(|number| registers.get(number))
                .chain(slots)
                .map(|word| word.unwrap_or(0))
                .collect()
        });
        let steps = || found.iter().flat_map(|(_, steps)| steps);
        let leaf = steps().flatten().find_map(|call| call.code.as_ref());
        self.tally.count(
            at.pid,
            module,
            leaf.map(|leaf| &leaf.function),
            steps().any(Option::is_none),
            context,
        );
        let groups = found.into_iter().map(|(index, steps)| {
            let frames = steps.into_iter().filter_map(|step| match step {
                Some(call) => call.code.map(|iseq| iseq.frame(call.place, &mut self.interner)),
                None => Some(self.interner.names.unknown()),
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
        splice(walked, frames, groups, (!self.keeps_interpreter).then_some(module));
        Rewritten::Restructured
    }
}
