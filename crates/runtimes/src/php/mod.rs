//! Replaces the native frames of PHP's interpreter with PHP frames, without pausing it.
//!
//! For each activation, the sample's registers hold the address of its frame, and so its depth, and its opcode, and
//! so its function and line (`code`, `index`). The frames between two activations are on PHP's own stack. That is read just
//! after the sample (`stack`), and [`crate::call_tree`] fits it to the sample. Failing that, the callers are pieced
//! together from known calls (`calls`).
//!
//! Invariant: what the sample shows is never replaced by what a later read shows.

mod calls;
mod code;
mod index;
mod layout;
mod process;
mod stack;

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_elf::ProcessAddr;
use farprof_wire::{Frame, ModuleKind, StackEnd};

use self::code::Code;
use self::layout::{FRAME_REGISTER, Layout, PLACE_REGISTER};
use self::process::{Activation, Process};
use crate::cache::Reading;
use crate::call_tree::Step;
use crate::function::Tally;
use crate::interpreter::{Group, PreservedRegisters, splice};
use crate::names::{FrameNames, Interner, Name};
use crate::programs::{Language, Programs};
use crate::{Context, Rewritten, Runtime, Setup};

/// `xor rdi, rdi; call _exit`, which a fiber's first function would return to. It has no unwind tables.
const FIBER_ROOT: &[u8] = b"\x48\x31\xff\xe8";

pub(crate) struct Php {
    interner: Interner,
    keeps_interpreter: bool,
    registers: PreservedRegisters,
    /// A `Process` is made at its first sample, which gives the load address.
    programs: Programs<Layout, Option<Process>>,
    tally: Tally,
}

impl Php {
    pub fn new(setup: &mut Setup) -> Self {
        Self {
            interner: Interner::new(FrameNames::new(ModuleKind::Named, "[php]", "[unknown PHP]", setup)),
            keeps_interpreter: setup.keeps_interpreter,
            programs: Programs::new(Language {
                name: "PHP",
                recognise: Layout::recognise,
                known: layout::KNOWN,
                survives_fork: true,
            }),
            registers: PreservedRegisters::default(),
            tally: Tally::default(),
        }
    }
}

/// An activation that has native callees while it is at a call is in a built-in function, which gets a frame too.
fn group(pid: u32, index: usize, steps: &[Step<Code>], interner: &mut Interner) -> Group {
    let leaf = steps.first().and_then(Option::as_ref).filter(|_| index > 0);
    let internal = leaf.and_then(|leaf| leaf.code.as_ref()?.site(leaf.place)?.internal(pid));
    let mut frames = Vec::from_iter(internal.map(|name| interner.frame(Name::plain(name))));
    frames.extend(steps.iter().map(|step| {
        match step.as_ref().and_then(|call| Some((call.code.as_ref()?, call.place))) {
            Some((code, place)) => code.frame(place, interner),
            None => interner.names.unknown(),
        }
    }));
    Group { index, frames }
}

fn ends_at_fiber_root(walked: &Walked) -> bool {
    let found = walked.cursors.last().and_then(|root| walked.space.find(ProcessAddr(root.pc)));
    let code = found.and_then(|(module, address)| module.elf()?.bytes_from(address));
    code.is_some_and(|code| code.starts_with(FIBER_ROOT))
}

impl Runtime for Php {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        self.programs.observe(event, module, context, |_, _, _| None);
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
        for (_, process) in self.programs.processes.values_mut() {
            *process = None;
        }
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.programs.processes.retain(|pid, _| tasks.is_alive(*pid));
        if is_last {
            context
                .notes
                .extend(self.tally.note("PHP", "those calls had returned before they could be read"));
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let at = walked.at;
        let Some(&mut (module, ref mut process)) = self.programs.processes.get_mut(&at.pid) else {
            return Rewritten::No;
        };
        let Some(Some(layout)) = self.programs.modules.get(&module) else { return Rewritten::No };
        let native = &frames[frames.len() - walked.cursors.len()..];
        let evaluates = |frame: &Frame| frame.module == module && layout.evaluates(frame.address);
        let outermost = native.iter().rposition(evaluates);
        if !walked.is_still {
            context.schedule.sampled(at, outermost.is_some());
        }
        let Some(outermost) = outermost else { return Rewritten::No };
        let bias = walked.cursors[outermost].address().wrapping_sub(native[outermost].address);
        let process = process.get_or_insert_with(|| Process::new(at.pid, layout.clone(), bias));
        if *walked.end != StackEnd::Complete && ends_at_fiber_root(walked) {
            *walked.end = StackEnd::Complete;
        }
        let mut activations = Vec::new();
        self.registers.each(walked, &native[..=outermost], |index, registers| {
            evaluates(&native[index]).then(|| {
                let registers = registers.get(FRAME_REGISTER).zip(registers.get(PLACE_REGISTER));
                activations.push(Activation { index, registers });
                &layout.saved[..]
            })
        });

        let now = context.schedule.now();
        process.codes.reading =
            Reading { pid: at.pid, sampled_at: if walked.is_still { now } else { at.time }, now };
        let found = process.frames(&activations, walked.is_still);
        if found.is_empty() {
            return Rewritten::No;
        }
        let steps = || found.iter().flat_map(|(_, steps)| steps);
        let leaf = steps().flatten().find_map(|call| call.code.as_ref()).map(|leaf| &leaf.function);
        self.tally.count(at.pid, module, leaf, steps().any(Option::is_none), context);
        let groups = found.iter().map(|(index, steps)| group(at.pid, *index, steps, &mut self.interner));
        splice(walked, frames, groups.collect(), (!self.keeps_interpreter).then_some(module));
        Rewritten::Restructured
    }
}
