//! Replaces the frames of V8's generated code with JavaScript frames, in Node.js, without pausing it.
//!
//! Every JavaScript call has a native frame, unless it was inlined, so the sample holds the whole stack. What
//! each frame points to (`frame`) is read from the process afterwards: its bytecode or machine code (`code`,
//! `positions`), and that code's function and script (`process`, `script`, `heap`). `layout` has the versions.
//!
//! Invariant: the process runs on and collects garbage between a sample and its reads. So a frame is named only
//! from code that was known before the sample and is still there, or that the frame's own closure leads to.

mod code;
mod frame;
mod heap;
mod layout;
mod positions;
mod process;
mod script;

use std::rc::Rc;

use farprof_capture::{LoadedModule, Walked};
use farprof_elf::ProcessAddr;
use farprof_unwind::Rule;
use farprof_wire::{Frame, StackEnd};

use self::frame::{Found, FrameReader, Place, Places};
use self::layout::{KNOWN, Layout};
use self::process::Process;
use crate::names::Name;
use crate::programs::{Language, Sampled, unknown_version};
use crate::{Context, Rewritten, aarch64};

#[derive(Default)]
pub(crate) struct V8;

/// The unwinder guesses in code that has no tables. Walks again unless it always took the frame pointer.
fn follow_frame_pointers(walked: &mut Walked, frames: &mut Vec<Frame>, places: Places) -> Vec<Place> {
    let all_places =
        |walked: &Walked| walked.cursors.iter().map(|cursor| places.of(cursor.address())).collect();
    let found: Vec<Place> = all_places(walked);
    let is_right = |(index, place): (usize, &Place)| match walked.cursors.get(index + 1) {
        _ if *place == Place::Native => true,
        Some(caller) => caller.sp_is_exact && walked.cursors[index].fp == Some(caller.sp.wrapping_sub(16)),
        None => *walked.end == StackEnd::CopyExhausted,
    };
    let is_stuck =
        walked.cursors.last().is_some_and(|last| places.above_frame_pointer(last.address()).is_some());
    if (!is_stuck || *walked.end == StackEnd::CopyExhausted) && found.iter().enumerate().all(is_right) {
        return found;
    }
    walked.walk_again(frames, |address| {
        let bytes = places.above_frame_pointer(address)?;
        let (return_slot, frame_pointer_slot) = (8 - bytes, -bytes);
        Some(Rule::Simple { from_frame_pointer: true, cfa_offset: bytes, return_slot, frame_pointer_slot })
    });
    all_places(walked)
}

impl Language for V8 {
    const NAME: &str = "JavaScript";
    const WHY_UNKNOWN: &str = "their code had been moved or freed before it could be read";
    const IS_INTERPRETER: bool = false;
    const DESCRIBES_GENERATED_CODE: bool = true;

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
        let Sampled { module, binary: layout, process, reading, interner, tally, keeps_interpreter } =
            sampled;
        let places = Places { space: walked.space, module, layout };
        let found = follow_frame_pointers(walked, frames, places);
        if found.iter().all(|place| *place == Place::Native) {
            return Rewritten::No;
        }
        process.reading = reading;
        context.schedule.sampled(walked, false);

        let native = frames.split_off(frames.len() - walked.cursors.len());
        let (mut leaf, mut has_unknown, is_cut) = (None, false, *walked.end != StackEnd::Complete);
        for (index, ((frame, &cursor), &place)) in
            native.into_iter().zip(&*walked.cursors).zip(&found).enumerate()
        {
            let is_builtin = matches!(place, Place::Builtin | Place::Dispatch);
            if place == Place::Native || is_builtin && keeps_interpreter {
                frames.push(frame);
            }
            // A built-in that C++ called has no frame of JavaScript's to use.
            if place == Place::Native || is_builtin && found.get(index + 1) == Some(&Place::Native) {
                continue;
            }
            let is_in_handler = index <= 1 && found[0] == Place::Builtin;
            let registers = is_in_handler.then_some(walked.registers);
            let link =
                walked.registers.get(aarch64::LINK_REGISTER).filter(|_| aarch64::IS_NATIVE && index == 0);
            let stack = &mut *walked.memory;
            for part in
                (FrameReader { process, interner, places, stack, cursor, registers, link }).read(place)
            {
                match part {
                    Found::Nothing => {}
                    Found::Site(site) => {
                        frames.extend(&site.frames);
                        leaf.get_or_insert(site);
                    }
                    Found::Foreign(kind) => {
                        // With a perf map, it has been given its own name already.
                        let own = walked.space.find(ProcessAddr(cursor.address()));
                        let is_named = own.is_some_and(|(own, _)| own.id != frame.module);
                        frames.push(if is_named { frame } else { interner.frame(Name::plain(kind)) });
                    }
                    // The last frame of a cut stack lies beyond the copy.
                    Found::Unknown if is_cut && index + 1 == found.len() && index > 0 => {}
                    Found::Unknown => {
                        frames.push(interner.names.unknown());
                        has_unknown = true;
                    }
                }
            }
        }
        if frames.is_empty() {
            frames.push(interner.names.unknown());
        }
        tally.count(
            walked.at.pid,
            module,
            leaf.as_ref().map(|site| &site.leaf.function),
            has_unknown,
            context,
        );
        Rewritten::Restructured
    }
}
