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

use farprof_capture::{LoadedModule, TaskEvent, Tasks, Walked};
use farprof_elf::ProcessAddr;
use farprof_unwind::Rule;
use farprof_wire::{Frame, ModuleKind, StackEnd};

use self::frame::{Found, FrameReader, Place, Places};
use self::layout::Layout;
use self::process::Process;
use crate::cache::Reading;
use crate::function::Tally;
use crate::names::{FrameNames, Interner, Name};
use crate::programs::{Language, Programs};
use crate::{Context, Rewritten, Runtime, Setup};

const BY_FRAME_POINTER: Rule =
    Rule::Simple { from_frame_pointer: true, cfa_offset: 16, return_slot: -8, frame_pointer_slot: -16 };

pub(crate) struct V8 {
    interner: Interner,
    keeps_builtins: bool,
    programs: Programs<Layout, Process>,
    tally: Tally,
}

impl V8 {
    pub fn new(setup: &mut Setup) -> Self {
        let names = FrameNames::new(ModuleKind::Named, "[javascript]", "[unknown JavaScript]", setup);
        Self {
            interner: Interner::new(names),
            keeps_builtins: setup.keeps_interpreter,
            programs: Programs::new(Language {
                name: "V8",
                recognise: Layout::recognise,
                known: layout::KNOWN,
                // Node.js forks only to exec.
                survives_fork: false,
            }),
            tally: Tally::default(),
        }
    }
}

/// The unwinder guesses in code that has no tables. Walks again unless it always took the frame pointer.
fn follow_frame_pointers(walked: &mut Walked, frames: &mut Vec<Frame>, places: Places) -> Vec<Place> {
    let all_places =
        |walked: &Walked| walked.cursors.iter().map(|cursor| places.of(cursor.address())).collect();
    let found: Vec<Place> = all_places(walked);
    let is_right = |(index, place): (usize, &Place)| match walked.cursors.get(index + 1) {
        _ if *place == Place::Native => true,
        Some(caller) => walked.cursors[index].fp == Some(caller.sp.wrapping_sub(16)),
        None => *walked.end == StackEnd::CopyExhausted,
    };
    let is_stuck = walked.cursors.last().is_some_and(|last| places.is_collecting(last.address()));
    if !is_stuck && found.iter().enumerate().all(is_right) {
        return found;
    }
    let has_frame = |address| places.of(address) != Place::Native || places.is_collecting(address);
    walked.walk_again(frames, |address| has_frame(address).then_some(BY_FRAME_POINTER));
    all_places(walked)
}

impl Runtime for V8 {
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
            *process = Process::new(*pid, process.layout.clone());
        }
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        self.programs.processes.retain(|pid, _| tasks.is_alive(*pid));
        if is_last {
            let why = "their code had been moved or freed before it could be read";
            context.notes.extend(self.tally.note("JavaScript", why));
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let Some(&mut (module, ref mut process)) = self.programs.processes.get_mut(&walked.at.pid) else {
            return Rewritten::No;
        };
        let layout = process.layout.clone();
        let places = Places { space: walked.space, module, layout: &layout };
        let found = follow_frame_pointers(walked, frames, places);
        if found.iter().all(|place| *place == Place::Native) {
            return Rewritten::No;
        }
        let now = context.schedule.now();
        let sampled_at = if walked.is_still { now } else { walked.at.time };
        process.reading = Reading { pid: walked.at.pid, sampled_at, now };
        if !walked.is_still {
            context.schedule.sampled(walked.at, false);
        }

        let native = frames.split_off(frames.len() - walked.cursors.len());
        let (mut leaf, mut has_unknown, is_cut) = (None, false, *walked.end != StackEnd::Complete);
        for (index, ((frame, &cursor), &place)) in
            native.into_iter().zip(&*walked.cursors).zip(&found).enumerate()
        {
            let is_builtin = matches!(place, Place::Builtin | Place::Dispatch);
            if place == Place::Native || is_builtin && self.keeps_builtins {
                frames.push(frame);
            }
            // A built-in that C++ called has no frame of JavaScript's to use.
            if place == Place::Native || is_builtin && found.get(index + 1) == Some(&Place::Native) {
                continue;
            }
            let is_in_handler = index <= 1 && found[0] == Place::Builtin;
            let registers = is_in_handler.then_some(walked.registers);
            let (interner, stack) = (&mut self.interner, &mut *walked.memory);
            for part in (FrameReader { process, interner, places, stack, cursor, registers }).read(place) {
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
                        frames.push(if is_named { frame } else { self.interner.frame(Name::plain(kind)) });
                    }
                    // The last frame of a cut stack lies beyond the copy.
                    Found::Unknown if is_cut && index + 1 == found.len() && index > 0 => {}
                    Found::Unknown => {
                        frames.push(self.interner.names.unknown());
                        has_unknown = true;
                    }
                }
            }
        }
        if frames.is_empty() {
            frames.push(self.interner.names.unknown());
        }
        self.tally.count(
            walked.at.pid,
            module,
            leaf.as_ref().map(|site| &site.leaf.function),
            has_unknown,
            context,
        );
        Rewritten::Restructured
    }
}
