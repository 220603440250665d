//! Finds the Python frame and instruction of each activation, in the sample's registers and stack.
//!
//! The evaluator keeps both addresses in registers or stack slots. Which ones depends on the compiler,
//! and other slots hold stale copies. So the locations are ranked, for each binary, by how often they hold
//! a plausible value.

use std::ops::Range;
use std::rc::Rc;

use farprof_capture::Walked;
use farprof_elf::ProcessAddr;
use farprof_unwind::{Arch, SavedRegisters};
use farprof_wire::{Frame, ModuleId};
use rustc_hash::FxHashMap;

use super::chain::LiveFrame;
use super::code::Code;
use super::code_cache::CodeCache;
use super::interpreter::Interpreter;

const REGISTERS: usize = 32;
const LOCATIONS: usize = 192;
/// An evaluator whose native frame is no larger than this is in its prologue or epilogue.
const BARE_FRAME_BYTES: u64 = 64;
const MAX_CACHED_ROWS: usize = 1 << 16;
/// After this many samples, the rankings learn from only one in `LEARNING_INTERVAL`.
const EAGER_SAMPLES: u64 = 500;
const LEARNING_INTERVAL: u64 = 16;

/// One native call of the evaluator.
pub struct Activation {
    /// Its position among the stack's user frames.
    pub index: usize,
    interrupted: bool,
    /// Whether the thread was in another file's code, such as the C library's.
    pub is_in_library: bool,
    /// Its part of the native stack.
    pub native_frame: Range<u64>,
    /// Its registers, then its stack. What is not known is zero.
    pub words: Vec<u64>,
}

/// Recovers the callee-saved registers of each frame, from the innermost outwards. It caches their rules.
#[derive(Default)]
pub struct RegisterRecovery(FxHashMap<Frame, Option<SavedRegisters>>);

impl RegisterRecovery {
    /// Innermost first.
    pub fn activations(
        &mut self,
        walked: &mut Walked,
        frames: &[Frame],
        module: ModuleId,
        interpreter: &Interpreter,
    ) -> Vec<Activation> {
        let evaluates = |frame: &Frame| frame.module == module && interpreter.evaluates(frame.address);
        if self.0.len() > MAX_CACHED_ROWS {
            self.0.clear();
        }
        let mut registers: [u64; REGISTERS] =
            std::array::from_fn(|number| walked.registers.get(number as u16).unwrap_or(0));
        let mut activations = Vec::new();
        let count = frames.iter().rposition(evaluates).map_or(0, |outermost| outermost + 1);
        for (index, (frame, cursor)) in frames[..count].iter().zip(&*walked.cursors).enumerate() {
            let end = walked.cursors.get(index + 1).map(|caller| caller.sp);
            let saved = *self.0.entry(*frame).or_insert_with(|| {
                let (module, address) = walked.space.find(ProcessAddr(cursor.address()))?;
                SavedRegisters::at(module.tables()?, address.0)
            });
            let native_frame = cursor.sp..end.unwrap_or(cursor.sp);
            let is_bare = cursor.interrupted
                && (native_frame.end.wrapping_sub(cursor.sp) <= BARE_FRAME_BYTES
                    || interpreter.is_entering(frame.address));
            let mut words = Vec::new();
            if evaluates(frame) && !is_bare && end.is_some() {
                let slots = native_frame.clone().step_by(8).take(LOCATIONS - REGISTERS);
                words.reserve_exact(LOCATIONS);
                words.extend(registers);
                words.extend(slots.map(|address| walked.memory.word(address).unwrap_or(0)));
            }
            if saved.is_none() && frames[..index].last().is_some_and(evaluates) {
                // The stubs of `python -X perf` have no tables, and touch only the frame pointer.
                let caller = walked.cursors.get(index + 1).and_then(|caller| caller.fp);
                registers[usize::from(Arch::NATIVE.frame_pointer())] = caller.unwrap_or(0);
                continue;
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
                if let Some(word) = words.get_mut(REGISTERS + ((address - cursor.sp) / 8) as usize) {
                    *word = 0;
                }
            }
            if !words.is_empty() {
                let (interrupted, is_in_library) = (cursor.interrupted, frames[0].module != module);
                activations.push(Activation { index, interrupted, is_in_library, native_frame, words });
            }
        }
        activations
    }
}

/// The locations in an activation's words, the likeliest to hold some value first.
struct Ranking(Vec<Location>);

struct Location {
    index: usize,
    last: u64,
    score: u64,
}

impl Default for Ranking {
    fn default() -> Self {
        Self((0..LOCATIONS).map(|index| Location { index, last: 0, score: 0 }).collect())
    }
}

impl Ranking {
    /// Scores the locations whose words fit. If `must_change`, a location scores only with a new word.
    fn learn(&mut self, words: &[u64], must_change: bool, fits: impl Fn(u64) -> bool) {
        for rank in 0..LOCATIONS {
            let location = &mut self.0[rank];
            let word = words.get(location.index).copied().unwrap_or(0);
            if word != 0 && (word != location.last || !must_change) && fits(word) {
                (location.last, location.score) = (word, location.score + 1);
                let score = location.score;
                let ahead = self.0[..rank].partition_point(|other| other.score >= score);
                self.0[ahead..=rank].rotate_right(1);
            }
        }
    }

    fn likely(&self, words: &[u64]) -> impl Iterator<Item = u64> {
        let known = self.0.iter().take_while(|location| location.score > 0);
        known.filter_map(|location| words.get(location.index).copied()).filter(|word| *word != 0)
    }
}

/// Where one binary's evaluator keeps its state: while it is in a call, and when it is interrupted.
#[derive(Default)]
pub struct Rankings {
    instructions: [Ranking; 2],
    frames: [Ranking; 2],
    samples: [u64; 2],
}

impl Rankings {
    pub fn learn(&mut self, activation: &Activation, codes: &CodeCache, live: &[LiveFrame]) {
        let (kind, words) = (usize::from(activation.interrupted), &activation.words);
        self.samples[kind] += 1;
        if self.samples[kind] > EAGER_SAMPLES && !self.samples[kind].is_multiple_of(LEARNING_INTERVAL) {
            return;
        }
        // Old versions also keep the start of the bytecode, which tells no line.
        let is_instruction = |word| codes.holding(word).is_some_and(|(_, offset)| offset != 0);
        self.instructions[kind].learn(words, true, is_instruction);
        if let Some((code, _)) = self.position(activation, codes, |_, _| true) {
            let calls: Vec<u64> =
                live.iter().filter(|frame| frame.runs(&code)).map(|frame| frame.address).collect();
            // In a recursion, a location that holds some outer call would fit every time.
            self.frames[kind].learn(words, calls.len() > 1, |word| calls.contains(&word));
        }
    }

    /// The likely addresses of an activation's next instruction, the likeliest first.
    pub fn instructions(&self, activation: &Activation) -> impl Iterator<Item = u64> {
        self.instructions[usize::from(activation.interrupted)].likely(&activation.words)
    }

    /// The likeliest address of its innermost frame.
    pub fn frame(&self, activation: &Activation) -> Option<u64> {
        self.frames[usize::from(activation.interrupted)].likely(&activation.words).next()
    }

    /// The code that it was running, with the offset of its instruction.
    ///
    /// Only code that `is_plausible` is taken. That is told whether the word is in a register, or in the
    /// likeliest location: another may be left from an earlier call.
    pub fn position(
        &self,
        activation: &Activation,
        codes: &CodeCache,
        is_plausible: impl Fn(&Rc<Code>, bool) -> bool,
    ) -> Option<(Rc<Code>, u32)> {
        let likeliest = self.instructions(activation).next();
        let (ranking, words) = (&self.instructions[usize::from(activation.interrupted)], &activation.words);
        let mut best = None;
        // A register is far less often stale than a slot.
        for locations in [0..REGISTERS, REGISTERS..words.len()] {
            let ranked = ranking.0.iter().filter(|location| locations.contains(&location.index));
            for word in ranked.map(|location| words[location.index]).filter(|word| *word != 0) {
                let is_likely = locations.start == 0 || Some(word) == likeliest;
                let Some((code, offset)) =
                    codes.holding(word).filter(|(code, _)| is_plausible(code, is_likely))
                else {
                    continue;
                };
                // Old versions keep these addresses as well, for as long as the code runs.
                let kept = match codes.layout.minor {
                    ..=10 => &[code.bytecode.start, code.address][..],
                    11 => &[code.bytecode.start],
                    _ => &[],
                };
                let penalty = (kept.iter().filter(|kept| !words.contains(kept)).count(), offset == 0);
                let position = (code.clone(), offset.saturating_sub(2) as u32);
                if penalty == (0, false) {
                    return Some(position);
                }
                if penalty.0 < 2 && best.as_ref().is_none_or(|(least, _)| penalty < *least) {
                    best = Some((penalty, position));
                }
            }
        }
        best.map(|(_, position)| position)
    }
}
