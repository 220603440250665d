//! What a sample itself says of its Python frames.
//!
//! Each native call of the evaluator keeps the address of its frame and of its next instruction, in
//! a register or on the stack. Where depends on the compiler, and other slots hold stale copies, so
//! the places are ranked by how often they are seen to move through bytecode.

use std::rc::Rc;

use farprof_capture::Walked;
use farprof_elf::ProcessAddr;
use farprof_unwind::{Arch, SavedRegisters};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::code::{Code, Codes};

const REGISTERS: usize = 32;
const PLACES: usize = 192;
/// An evaluator with no more on its stack is being entered or left.
const BARE_FRAME_BYTES: u64 = 64;
const MAX_CACHED_ROWS: usize = 1 << 16;

/// One native call of the evaluator.
pub struct Activation {
    /// Among the stack's user frames.
    pub index: usize,
    pub interrupted: bool,
    /// Its registers, then its stack. What is not known is zero.
    pub words: Vec<u64>,
}

/// Follows the registers that calls preserve from a stack's innermost frame outwards.
#[derive(Default)]
pub struct Recovery(FxHashMap<Frame, Option<SavedRegisters>>);

impl Recovery {
    /// Innermost first.
    pub fn activations(
        &mut self,
        walked: &mut Walked,
        frames: &[Frame],
        evaluates: impl Fn(&Frame) -> bool,
    ) -> Vec<Activation> {
        if self.0.len() > MAX_CACHED_ROWS {
            self.0.clear();
        }
        let mut registers: [u64; REGISTERS] =
            std::array::from_fn(|number| walked.registers.get(number as u16).unwrap_or(0));
        let mut activations = Vec::new();
        let count = frames.iter().rposition(&evaluates).map_or(0, |outermost| outermost + 1);
        for (index, (frame, cursor)) in frames[..count].iter().zip(walked.cursors).enumerate() {
            let end = walked.cursors.get(index + 1).map(|caller| caller.sp);
            let saved = *self.0.entry(*frame).or_insert_with(|| {
                let (module, address) = walked.space.find(ProcessAddr(cursor.address()))?;
                SavedRegisters::at(module.tables()?, address.0)
            });
            let is_bare =
                cursor.interrupted && end.is_some_and(|end| end.wrapping_sub(cursor.sp) <= BARE_FRAME_BYTES);
            let mut words = Vec::new();
            if evaluates(frame) && !is_bare {
                let slots = (cursor.sp..end.unwrap_or(cursor.sp)).step_by(8).take(PLACES - REGISTERS);
                words.extend(registers);
                words.extend(slots.map(|address| walked.memory.word(address).unwrap_or(0)));
            }
            let own = std::mem::take(&mut registers);
            for (number, slot) in saved.iter().flat_map(|saved| saved.slots(Arch::NATIVE)) {
                let address = end.zip(slot).map(|(end, slot)| end.wrapping_add_signed(slot));
                // A slot below the stack pointer has been popped.
                let Some(address) = address.filter(|address| *address >= cursor.sp) else {
                    registers[number] = own[number];
                    continue;
                };
                registers[number] = walked.memory.word(address).unwrap_or(0);
                if cursor.interrupted && !words.is_empty() && own[number] == registers[number] {
                    words[number] = 0;
                }
                // What it saved is its caller's, and says nothing of its own frame.
                words
                    .get_mut(REGISTERS + ((address - cursor.sp) / 8) as usize)
                    .into_iter()
                    .for_each(|word| *word = 0);
            }
            if !words.is_empty() {
                activations.push(Activation { index, interrupted: cursor.interrupted, words });
            }
        }
        activations
    }
}

/// The places in an activation's words, the likeliest to hold its next instruction first.
pub struct Ranking(Vec<Place>);

struct Place {
    index: usize,
    last: u64,
    moves: u64,
}

impl Default for Ranking {
    fn default() -> Self {
        Self((0..PLACES).map(|index| Place { index, last: 0, moves: 0 }).collect())
    }
}

impl Ranking {
    pub fn learn(&mut self, words: &[u64], codes: &Codes) {
        for rank in 0..PLACES {
            let place = &mut self.0[rank];
            let word = words.get(place.index).copied().unwrap_or(0);
            // Old versions also keep the start of the bytecode, which tells no line.
            if word != 0
                && word != place.last
                && codes.holding(word).is_some_and(|code| word != code.bytecode.start)
            {
                (place.last, place.moves) = (word, place.moves + 1);
                let moves = place.moves;
                let ahead = self.0[..rank].partition_point(|other| other.moves >= moves);
                self.0[ahead..=rank].rotate_right(1);
            }
        }
    }

    pub fn likeliest(&self, words: &[u64]) -> Option<u64> {
        self.0.iter().filter_map(|place| words.get(place.index).copied()).find(|word| *word != 0)
    }

    /// The code that was running, with the offset of its instruction.
    pub fn position(&self, words: &[u64], codes: &Codes) -> Option<(Rc<Code>, u32)> {
        let mut best = None;
        // A register is far less often stale than a slot.
        for places in [0..REGISTERS, REGISTERS..words.len()] {
            let ranked = self.0.iter().filter(|place| places.contains(&place.index));
            for word in ranked.map(|place| words[place.index]).filter(|word| *word != 0) {
                let Some(code) = codes.holding(word) else { continue };
                // Old versions keep these addresses as well, for as long as the code runs.
                let kept = match codes.layout.minor {
                    ..=10 => &[code.bytecode.start, code.address][..],
                    11 => &[code.bytecode.start],
                    _ => &[],
                };
                let doubt =
                    (kept.iter().filter(|kept| !words.contains(kept)).count(), word == code.bytecode.start);
                let position = (code.clone(), (word - code.bytecode.start).saturating_sub(2) as u32);
                if doubt == (0, false) {
                    return Some(position);
                }
                if doubt.0 < 2 && best.as_ref().is_none_or(|(least, _)| doubt < *least) {
                    best = Some((doubt, position));
                }
            }
        }
        best.map(|(_, position)| position)
    }
}
