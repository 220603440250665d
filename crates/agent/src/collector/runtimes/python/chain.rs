//! Reads a thread's chain of Python frames, which may be changing meanwhile.

use std::rc::Rc;

use farprof_lanes::python::Role;

use super::code::{Code, Codes, read, read_word, word_at};

const PAGE: usize = 4096;
const MAX_FRAMES: usize = 4096;

#[derive(Clone)]
pub struct LiveFrame {
    pub address: u64,
    pub code: Rc<Code>,
    /// Of its instruction, in bytes.
    pub offset: u32,
    /// Whether native code called it.
    pub is_entry: bool,
}

impl LiveFrame {
    pub fn is_same_call(&self, other: &Self) -> bool {
        self.address == other.address && Rc::ptr_eq(&self.code, &other.code)
    }
}

/// How many calls two chains share, from their start.
pub fn shared(one: &[LiveFrame], other: &[LiveFrame]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one.is_same_call(other)).count()
}

/// The frames that the native call which runs `chain[index]` ran to get there.
pub fn callers(chain: &[LiveFrame], index: usize) -> &[LiveFrame] {
    &chain[chain[..=index].iter().rposition(|frame| frame.is_entry).unwrap_or(0)..index]
}

/// Thread states are in a list. Each starts with the previous one, the next and its interpreter.
pub fn is_thread_state(tid: u32, address: u64) -> bool {
    read::<24>(tid, address).is_some_and(|state| {
        let leads_back =
            |other: u64, at| other == 0 || read_word(tid, other.wrapping_add(at)) == Some(address);
        word_at(&state, 16) >= PAGE as u64
            && leads_back(word_at(&state, 0), 8)
            && leads_back(word_at(&state, 8), 0)
    })
}

/// Outermost first. The code of the calls that are also in `earlier` is not read again.
pub fn read_chain(tid: u32, state: u64, codes: &mut Codes, earlier: &[LiveFrame]) -> Option<Vec<LiveFrame>> {
    let layout = codes.layout;
    let mut address = layout.innermost_frame(state, &mut |address| read_word(tid, address))?;
    // Inlined frames lie side by side, so one read shows many of them at one time.
    let mut page = (0, [0; PAGE]);
    let mut read_near = |address: u64| {
        let within = address as usize % PAGE;
        if page.0 != address - within as u64 {
            page = (address - within as u64, read(tid, address - within as u64)?);
        }
        Some(word_at(&page.1, within))
    };

    // Each frame's address, code, instruction and whether it is an entry, innermost first.
    let mut frames: Vec<(u64, u64, u64, bool)> = Vec::new();
    for _ in 0..MAX_FRAMES {
        if address == 0 {
            break;
        }
        let frame = layout.frame(address, &mut read_near)?;
        if frame.role == Role::Marker {
            frames.last_mut().into_iter().for_each(|callee| callee.3 = true);
        } else {
            // Those returned during the read.
            if frame.is_running && frames.last().is_some_and(|callee| !callee.3) {
                frames.clear();
            }
            frames.push((address, frame.code, frame.instruction, frame.role == Role::Entry));
        }
        address = frame.previous;
    }
    (address == 0).then_some(())?;

    let mut chain: Vec<LiveFrame> = Vec::with_capacity(frames.len());
    let mut is_unchanged = true;
    for (index, &(address, code, instruction, is_entry)) in frames.iter().rev().enumerate() {
        let known = earlier.get(index).filter(|known| (known.address, known.code.address) == (address, code));
        is_unchanged &= known.is_some() && index + 1 < frames.len();
        let known =
            known.filter(|_| is_unchanged).or(chain.last().filter(|caller| caller.code.address == code));
        let Some(code) = known.map(|known| known.code.clone()).or_else(|| codes.at(tid, code)) else { break };
        // Otherwise its place was being taken by another call.
        let Some(offset) = code.offset_of(instruction, &layout) else { break };
        chain.push(LiveFrame { address, code, offset, is_entry });
    }
    Some(chain)
}
