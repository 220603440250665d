//! Reads a thread's chain of Python frames, which may be changing meanwhile.

use std::rc::Rc;

use farprof_cpython::Role;

use super::code::Code;
use super::code_cache::CodeCache;
use crate::memory::{FrameMemory, PAGE, read, read_word, word_at};

/// With the frames that only mark a native call.
const MAX_FRAMES: usize = 2 * farprof_wire::MAX_STACK_FRAMES;

#[derive(Clone)]
pub struct LiveFrame {
    pub address: u64,
    pub code: Rc<Code>,
    /// The offset of its instruction in the bytecode, in bytes.
    pub offset: u32,
    /// Whether native code called it.
    pub is_entry: bool,
    /// Whether it lies in a generator or coroutine, and not on its thread's stack of frames.
    pub in_generator: bool,
}

impl LiveFrame {
    pub fn runs(&self, code: &Rc<Code>) -> bool {
        Rc::ptr_eq(&self.code, code)
    }

    pub fn is_same_call(&self, other: &Self) -> bool {
        self.address == other.address && self.runs(&other.code)
    }

    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.code.frame_bytes)
    }

    /// The frame that `code` has if it called this one.
    pub fn called_by(&self, code: Rc<Code>, offset: u32) -> Self {
        Self {
            address: self.address.saturating_sub(code.frame_bytes),
            in_generator: code.is_generator,
            code,
            offset,
            is_entry: false,
        }
    }
}

/// How many calls two chains share, from their start.
pub fn shared(one: &[LiveFrame], other: &[LiveFrame]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one.is_same_call(other)).count()
}

pub fn is_same_path(one: &[LiveFrame], other: &[LiveFrame]) -> bool {
    one.len() == other.len() && one.iter().zip(other).all(|(one, other)| one.runs(&other.code))
}

/// The frames of each activation, all outermost first.
pub fn groups(chain: &[LiveFrame]) -> impl DoubleEndedIterator<Item = &[LiveFrame]> {
    chain.chunk_by(|_, callee| !callee.is_entry)
}

/// The index of the first frame of the chain's last activation.
pub fn group_start(chain: &[LiveFrame]) -> usize {
    chain.iter().rposition(|frame| frame.is_entry).unwrap_or(0)
}

/// The address of the next frame that would be pushed on `chain`.
pub fn stack_top(chain: &[LiveFrame]) -> Option<u64> {
    chain.iter().rfind(|frame| !frame.in_generator).map(LiveFrame::end)
}

/// Thread states are in a list. Each starts with the previous one, the next and its interpreter.
pub fn is_thread_state(tid: u32, address: u64) -> bool {
    read::<24>(tid, address).is_some_and(|state| {
        let leads_back =
            |other: u64, at| other == 0 || read_word(tid, other.wrapping_add(at)) == Some(address);
        word_at(&state, 16) >= PAGE && leads_back(word_at(&state, 0), 8) && leads_back(word_at(&state, 8), 0)
    })
}

/// Outermost first. The code of the calls that are also in `earlier` is not read again.
pub fn read_chain(
    tid: u32,
    state: u64,
    memory: &mut FrameMemory,
    codes: &mut CodeCache,
    earlier: &[LiveFrame],
) -> Option<Vec<LiveFrame>> {
    let layout = codes.layout;
    let read = &mut |address| memory.word(tid, address);
    let mut address = layout.innermost_frame(state, read)?;

    // Each frame's address, code, instruction and whether it is an entry, innermost first.
    let mut frames: Vec<(u64, u64, u64, bool)> = Vec::new();
    // A torn read can make a loop, which comes back to this frame.
    let mut milestone = 0;
    for step in 1..=MAX_FRAMES {
        if address == 0 || address == milestone {
            break;
        } else if step.is_power_of_two() {
            milestone = address;
        }
        let frame = layout.frame(address, read)?;
        if frame.role == Role::Marker {
            if let Some((.., is_entry)) = frames.last_mut() {
                *is_entry = true;
            }
        } else {
            // A frame that is running has no Python callees, so those before it returned during the read.
            if frame.is_running && frames.last().is_some_and(|(.., is_entry)| !is_entry) {
                frames.clear();
            }
            frames.push((address, frame.code, frame.instruction, frame.role == Role::Entry));
        }
        address = frame.previous;
    }
    if address != 0 {
        return None;
    }

    let mut chain: Vec<LiveFrame> = Vec::with_capacity(frames.len());
    let mut is_unchanged = true;
    for (index, &(address, code, instruction, is_entry)) in frames.iter().rev().enumerate() {
        let known = earlier.get(index).filter(|known| (known.address, known.code.address) == (address, code));
        is_unchanged &= known.is_some() && index + 1 < frames.len();
        let code = match known {
            Some(known) if is_unchanged => Some(known.code.clone()),
            _ => codes.at(tid, code),
        };
        let Some(code) = code else { break };
        // An instruction outside the code means that another call was overwriting the frame.
        let Some(offset) = codes.offset_in(tid, &code, instruction) else { break };
        // The call that creates a generator has an ordinary frame, on the stack of frames.
        let in_generator = code.is_generator && stack_top(&chain) != Some(address);
        chain.push(LiveFrame { address, code, offset, is_entry, in_generator });
    }
    Some(chain)
}
