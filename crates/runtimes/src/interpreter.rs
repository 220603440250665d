//! Merges an interpreter's frames with native ones.
//!
//! The *evaluator* is the C function that runs bytecode, and an *activation* is one native call of it. It keeps
//! its state in registers that calls preserve, so the sample has that state for every activation.

use std::ops::Range;

use farprof_capture::Walked;
use farprof_elf::{ElfAddr, Machine, ProcessAddr};
use farprof_unwind::{Arch, ElfTables, Registers, SavedRegisters};
use farprof_wire::{Frame, ModuleId, StackEnd};
use rustc_hash::FxHashMap;

const MAX_CACHED_ROWS: usize = 1 << 16;

/// Recovers the registers that calls preserve. It caches where each function saves them.
#[derive(Default)]
pub struct PreservedRegisters(FxHashMap<Frame, Option<SavedRegisters>>);

impl PreservedRegisters {
    /// Visits the first of the user's frames, `native`, with their indexes and registers. For code with no tables,
    /// `visit` gives each register that it saves, with the slot's offset from the caller's stack pointer.
    pub fn each<'a>(
        &mut self,
        walked: &mut Walked,
        native: &[Frame],
        mut visit: impl FnMut(usize, &Registers) -> Option<&'a [(u16, i64)]>,
    ) {
        if self.0.len() > MAX_CACHED_ROWS {
            self.0.clear();
        }
        let mut registers = *walked.registers;
        for (index, (frame, cursor)) in native.iter().zip(&*walked.cursors).enumerate() {
            let given = visit(index, &registers);
            let Some(caller) = walked.cursors.get(index + 1) else { break };
            // A slot below the stack pointer has been popped.
            let mut restore = |number, slot: i64| {
                let address = caller.sp.wrapping_add_signed(slot);
                if address >= cursor.sp {
                    registers.set(number, walked.memory.word(address));
                }
            };
            if let Some(slots) = given {
                slots.iter().for_each(|&(number, slot)| restore(number, slot));
                continue;
            }
            let saved = *self.0.entry(*frame).or_insert_with(|| {
                let (module, address) = walked.space.find(ProcessAddr(cursor.address()))?;
                SavedRegisters::at(module.tables()?, address.0)
            });
            match saved {
                Some(saved) => saved.slots(Arch::NATIVE).for_each(|(number, slot)| {
                    slot.into_iter().for_each(|slot| restore(number as u16, slot));
                }),
                None => registers = Registers::default(),
            }
        }
    }
}

/// The interpreted frames of one activation, innermost first.
pub struct Group {
    /// Its position among the user's frames.
    pub index: usize,
    pub frames: Vec<Frame>,
}

/// Puts each of `groups`, which are innermost first, in place of its activation's frame. The native frames
/// of the module `hidden` that lie under them are dropped, which charges their time to the line that caused it.
pub fn splice(walked: &Walked, frames: &mut Vec<Frame>, groups: Vec<Group>, hidden: Option<ModuleId>) {
    let native = frames.split_off(frames.len() - walked.cursors.len());
    let outermost = groups.last().map_or(0, |group| group.index);
    let is_complete = *walked.end == StackEnd::Complete;
    let mut groups = groups.into_iter().peekable();
    for (index, frame) in native.into_iter().enumerate() {
        match groups.next_if(|group| group.index == index) {
            Some(group) => frames.extend(group.frames),
            None if Some(frame.module) == hidden && (index < outermost || !is_complete) => {}
            // The callers of the outermost activation are in its group, so nothing goes above them.
            None if index > outermost && !is_complete => {}
            None => frames.push(frame),
        }
    }
}

/// Finds the evaluator's cold part, which has no export. It is the function that most of the hot part's
/// outward branches lead to.
pub fn cold_part(tables: &ElfTables, hot: &Range<u64>) -> Option<Range<u64>> {
    const MIN_BRANCHES: u32 = 8;
    let elf = tables.elf();
    let code = match elf.machine {
        Machine::X86_64 => elf.bytes_from(ElfAddr(hot.start))?,
        Machine::Aarch64 | Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => return None,
    };
    let mut branches = FxHashMap::<Range<u64>, u32>::default();
    for (end, bytes) in (hot.start + 6..=hot.end).zip(code.windows(6)) {
        if let &[0x0f, 0x80..=0x8f, a, b, c, d] = bytes
            && let target = end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())
            && !hot.contains(&target)
            && let Some(function) = tables.function_bounds(ElfAddr(target))
        {
            *branches.entry(function.start.0..function.end.0).or_default() += 1;
        }
    }
    branches
        .into_iter()
        .filter(|(_, count)| *count >= MIN_BRANCHES)
        .max_by_key(|(_, count)| *count)
        .map(|most| most.0)
}
