//! What the reads of one process have shown: which code calls which, and through what chains.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::chain::{LiveFrame, stack_top};
use super::code::Code;

const FRAMES_PER_READ: usize = 32;
const CHAINS_PER_KEY: usize = 8;
const CALLS_PER_CODE: usize = 32;
/// About 6 MB.
const MAX_FRAMES: usize = 1 << 18;
const MAX_CODES: usize = 1 << 16;

pub struct Call {
    /// `None` for a thread's first frame.
    pub caller: Option<Rc<Code>>,
    pub offset: u32,
    /// Whether native code lies between.
    pub is_native: bool,
}

impl Call {
    pub fn is_from(&self, code: &Rc<Code>) -> bool {
        self.caller.as_ref().is_some_and(|caller| Rc::ptr_eq(caller, code))
    }
}

/// The chain `read[..=index]`. The chains of one read share its frames.
struct StoredChain {
    read: Rc<[LiveFrame]>,
    index: usize,
    /// A hash of the codes of its chain.
    hash: u64,
}

/// Each list has its latest first.
#[derive(Default)]
pub struct History {
    /// By the [`chain_key`] of their last frame.
    chains: FxHashMap<(u64, u64), Vec<StoredChain>>,
    /// By the callee's code, and whether its frame is in a generator.
    calls: FxHashMap<(u64, bool), Vec<Call>>,
    /// The codes whose frames have ended at each address, and so could have called a frame that starts there.
    callers_by_top: FxHashMap<u64, Vec<Rc<Code>>>,
    /// The ids of the callers in the native ones of `calls`.
    native_callers: FxHashSet<u64>,
    /// An upper bound on the frames that `chains` keeps alive.
    frames: usize,
}

/// A frame's address and code. A generator's address says nothing of its callers, so its thread stands in.
fn chain_key(tid: u32, frame: &LiveFrame) -> (u64, u64) {
    (if frame.in_generator { tid.into() } else { frame.address }, frame.code.id)
}

fn put_first<T>(list: &mut Vec<T>, new: T, most: usize, is_same: impl Fn(&T, &T) -> bool) {
    list.retain(|old| !is_same(old, &new));
    list.truncate(most - 1);
    list.insert(0, new);
}

impl History {
    /// The first `stable` frames were also in the thread's previous read, and are already stored.
    pub fn remember(&mut self, tid: u32, read: &Rc<[LiveFrame]>, stable: usize) {
        self.make_room(read.len());
        let first = stable.saturating_sub(1).max(read.len().saturating_sub(FRAMES_PER_READ));
        let mut hash = 0u64;
        for (index, frame) in read.iter().enumerate() {
            hash = (hash.rotate_left(29) ^ frame.code.id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            if index < first {
                continue;
            }
            let chains = self.chains.entry(chain_key(tid, frame)).or_default();
            let stored = StoredChain { read: read.clone(), index, hash };
            put_first(chains, stored, CHAINS_PER_KEY, |one, other| one.hash == other.hash);
            if let Some(top) = stack_top(&read[..=index]) {
                put_first(
                    self.callers_by_top.entry(top).or_default(),
                    frame.code.clone(),
                    CHAINS_PER_KEY,
                    Rc::ptr_eq,
                );
            }
            let (caller, offset) =
                read[..index].last().map(|caller| (caller.code.clone(), caller.offset)).unzip();
            self.native_callers.extend(caller.as_ref().filter(|_| frame.is_entry).map(|code| code.id));
            let call = Call { caller, offset: offset.unwrap_or(0), is_native: frame.is_entry };
            let key = |call: &Call| (call.caller.as_ref().map(|code| code.id), call.is_native);
            let calls = self.calls.entry((frame.code.id, frame.in_generator)).or_default();
            put_first(calls, call, CALLS_PER_CODE, |one, other| key(one) == key(other));
        }
    }

    fn make_room(&mut self, frames: usize) {
        self.frames += frames;
        if self.frames > MAX_FRAMES {
            let share = |stored: &StoredChain| stored.read.len().div_ceil(Rc::strong_count(&stored.read));
            self.frames = self.chains.values().flatten().map(share).sum();
            if self.frames > MAX_FRAMES / 2 {
                (self.chains, self.callers_by_top, self.frames) = Default::default();
            }
        }
        if self.calls.len() > MAX_CODES {
            self.calls.clear();
            self.native_callers.clear();
        }
    }

    /// The chains, from the thread's first frame, that have ended with this code at this address.
    pub fn chains_to(&self, tid: u32, frame: &LiveFrame) -> impl Iterator<Item = &[LiveFrame]> {
        self.chains
            .get(&chain_key(tid, frame))
            .into_iter()
            .flatten()
            .map(|stored| &stored.read[..=stored.index])
    }

    pub fn has_seen(&self, address: u64, code: &Code) -> bool {
        self.chains.contains_key(&(address, code.id))
    }

    pub fn calls_natively(&self, code: &Code) -> bool {
        self.native_callers.contains(&code.id)
    }

    pub fn calls_to(&self, frame: &LiveFrame) -> &[Call] {
        self.calls.get(&(frame.code.id, frame.in_generator)).map_or(&[], Vec::as_slice)
    }

    /// Where `caller` has been seen to call the frame's code directly.
    pub fn offset_of_call(&self, caller: &Rc<Code>, frame: &LiveFrame) -> Option<u32> {
        self.calls_to(frame)
            .iter()
            .find(|call| !call.is_native && call.is_from(caller))
            .map(|call| call.offset)
    }

    pub fn codes_below(&self, address: u64) -> &[Rc<Code>] {
        self.callers_by_top.get(&address).map_or(&[], Vec::as_slice)
    }
}
