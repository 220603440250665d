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

use std::rc::Rc;

use farprof_capture::{LoadedModule, Walked};
use farprof_elf::ProcessAddr;
use farprof_wire::{Frame, StackEnd};

use self::code::Code;
use self::layout::{FRAME_REGISTER, KNOWN, Layout, PLACE_REGISTER};
use self::process::{Activation, Process};
use crate::call_tree::Step;
use crate::interpreter::{Group, PreservedRegisters, splice};
use crate::names::{Interner, Name};
use crate::programs::{Language, Sampled, unknown_version};
use crate::{Context, Rewritten, aarch64};

/// The start of the call `_exit(0)`, which a fiber's first function would return to. It has no unwind tables.
const FIBER_ROOT: &[u8] = if aarch64::IS_NATIVE { b"\0\0\x80\xd2" } else { b"\x48\x31\xff\xe8" };

#[derive(Default)]
pub(crate) struct Php(PreservedRegisters);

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

impl Language for Php {
    const NAME: &str = "PHP";
    const IS_INTERPRETER: bool = true;

    type Binary = Layout;
    /// It is made at the first sample, which gives the load address.
    type Process = Option<Process>;

    fn recognise(module: &LoadedModule) -> Option<Result<Layout, String>> {
        Some(Layout::recognise(module)?.map_err(|what| unknown_version(module, &what, KNOWN)))
    }

    fn start(_: u32, _: &Rc<Layout>) -> Self::Process {
        None
    }

    fn rewrite(
        &mut self,
        sampled: Sampled<Self>,
        walked: &mut Walked,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> Rewritten {
        let Sampled { module, binary: layout, process, reading, interner, tally, keeps_interpreter } =
            sampled;
        let native = &frames[frames.len() - walked.cursors.len()..];
        let evaluates = |frame: &Frame| frame.module == module && layout.evaluates(frame.address);
        let outermost = native.iter().rposition(evaluates);
        context.schedule.sampled(walked, outermost.is_some());
        let Some(outermost) = outermost else { return Rewritten::No };
        let bias = walked.cursors[outermost].address().wrapping_sub(native[outermost].address);
        let process = process.get_or_insert_with(|| Process::new(reading.pid, layout.clone(), bias));
        if *walked.end != StackEnd::Complete && ends_at_fiber_root(walked) {
            *walked.end = StackEnd::Complete;
        }
        let mut activations = Vec::new();
        self.0.each(walked, &native[..=outermost], |index, registers| {
            evaluates(&native[index]).then(|| {
                let registers = registers.get(FRAME_REGISTER).zip(registers.get(PLACE_REGISTER));
                activations.push(Activation { index, registers });
                &layout.saved[..]
            })
        });

        process.codes.reading = reading;
        let found = process.frames(&activations, walked.is_still);
        if found.is_empty() {
            return Rewritten::No;
        }
        let steps = || found.iter().flat_map(|(_, steps)| steps);
        let leaf = steps().flatten().find_map(|call| call.code.as_ref()).map(|leaf| &leaf.function);
        tally.count(reading.pid, module, leaf, steps().any(Option::is_none), context);
        let groups = found.iter().map(|(index, steps)| group(reading.pid, *index, steps, interner));
        splice(walked, frames, groups.collect(), (!keeps_interpreter).then_some(module));
        Rewritten::Restructured
    }
}
