//! Reads the control frames of a running thread or fiber.
//!
//! They lie in an array that grows downwards, and change while they are copied. A frame that has returned stays
//! until it is overwritten. So a frame is believed if its caller's instruction leads to it, or else if that
//! instruction can lead anywhere and two copies agree that it is running. Agreement alone is not enough: in a short
//! loop, two copies often catch the same caller above the remains of another's callee.

use std::ops::Range;

use farprof_sys::memory::{read_process, read_process_parts};

use super::iseq::{CallSite, Iseq, Iseqs};
use crate::call_tree::{Call, CallTree, Reads};
use crate::memory::{read, read_vec, read_word, word_at};

/// An execution context starts with its stack's address, its length in words, and its innermost frame.
const CONTEXT_BYTES: usize = 24;
const INNERMOST: u64 = 16;
const FRAME_ISEQ: usize = 16;
const FRAME_ENVIRONMENT: usize = 32;
const MAX_STACK_BYTES: u64 = 1 << 30;
/// Ruby's own limit, by default, is about 10,000.
const MAX_FRAMES: u64 = 4096;
/// Frames this far below the sampled one are read too. Those that have returned show what else runs.
const RETURNED_FRAMES: u64 = 12;
/// A block is mostly called by the method that it was given to, or by one that this passed it on to.
const BLOCK_HANDOVERS: usize = 2;
/// A loop does not come back to the same few instructions for each of this many reads.
const LASTING_READS: u32 = 8;

pub struct Stack {
    context: u64,
    pub bytes: Range<u64>,
    pub reads: Reads,
}

fn bounds(context: &[u8]) -> Option<Range<u64>> {
    let (start, length) = (word_at(context, 0), word_at(context, 8).checked_mul(8)?);
    (length <= MAX_STACK_BYTES).then_some(start..start.checked_add(length)?)
}

impl Stack {
    /// If `context` is the execution context that has `frame`.
    pub fn at(pid: u32, context: u64, frame: u64, frame_bytes: u64) -> Option<Self> {
        let header: [u8; CONTEXT_BYTES] = read(pid, Some(context).filter(|context| context % 8 == 0)?)?;
        let stack = Self { context, bytes: bounds(&header)?, reads: Reads::default() };
        stack
            .depth(frame, frame_bytes)
            .and(stack.depth(word_at(&header, INNERMOST as usize), frame_bytes))?;
        Some(stack)
    }

    /// The outermost frame, which is a dummy, has the depth 0.
    pub fn depth(&self, frame: u64, frame_bytes: u64) -> Option<u64> {
        let distance = self.bytes.contains(&frame).then(|| self.bytes.end - frame)?;
        distance.is_multiple_of(frame_bytes).then(|| distance / frame_bytes - 1)
    }

    /// Adds its frames, to a little below `depth`, to the tree. Says whether its context still has this stack.
    pub fn read(&mut self, depth: u64, iseqs: &mut Iseqs, tree: &mut CallTree<Iseq>) -> bool {
        let (pid, now, size) = (iseqs.reading.pid, iseqs.reading.now, iseqs.layout.frame_bytes);
        let count =
            (depth + RETURNED_FRAMES).min(MAX_FRAMES).min((self.bytes.end - self.bytes.start) / size - 1);
        let frames = (self.bytes.end - (count + 1) * size, (count * size) as usize);
        let parts = [frames, (self.context, CONTEXT_BYTES), frames, (self.context + INNERMOST, 8)];
        let mut bytes = vec![0; parts.iter().map(|(_, length)| length).sum()];
        if read_process_parts(pid, &parts, &mut bytes) < bytes.len() {
            // Some sandboxes allow only this way.
            let mut rest = &mut bytes[..];
            for (address, length) in parts {
                if rest.split_off_mut(..length).and_then(|part| read_process(pid, address, part).ok())
                    != Some(length)
                {
                    return true;
                }
            }
        }
        let (first, rest) = bytes.split_at(frames.1);
        let (context, rest) = rest.split_at(CONTEXT_BYTES);
        let (second, last) = rest.split_at(frames.1);
        if bounds(context) != Some(self.bytes.clone()) {
            return false;
        }
        let live = self.depth(word_at(context, INNERMOST as usize), size).unwrap_or(0);
        let still_live = live.min(self.depth(word_at(last, 0), size).unwrap_or(0));

        let mut calls: Vec<Call<Iseq>> = Vec::new();
        // Whether both copies have had the same calls from the same places so far.
        let mut callers_agree = true;
        for (depth, (frame, again)) in
            (1..).zip(first.rchunks(size as usize).zip(second.rchunks(size as usize)))
        {
            let same = |offset| word_at(frame, offset) == word_at(again, offset);
            let (place, object) = (word_at(frame, 0), word_at(frame, FRAME_ISEQ));
            // A C function's frame has no iseq, or no place. YJIT leaves the place unset until it is needed.
            let code = match (object, place) {
                (0, _) => None,
                (_, 0) => iseqs.known(object),
                _ => match iseqs.at(object) {
                    None => break,
                    iseq => iseq,
                },
            };
            let is_live = depth <= still_live;
            let is_steady = is_live && callers_agree && same(FRAME_ISEQ) && same(FRAME_ENVIRONMENT);
            let mut is_believed = |callee: &Iseq| {
                is_live && iseqs.reading.is_still()
                    || is_steady && may_be_called(callee, &calls, iseqs)
                    || is_called(callee, &calls, is_live, iseqs)
                    || is_steady && self.has_lasting_call(callee, &calls, iseqs)
            };
            if code.as_ref().is_some_and(|callee| !is_believed(callee)) {
                break;
            }
            callers_agree &= same(FRAME_ISEQ) && same(0);
            let place = if code.as_ref().is_some_and(|code| code.holds(place)) { place } else { 0 };
            calls.push(Call { code, place, depth });
        }
        tree.add(&mut self.reads, calls, live as usize, now);
        true
    }

    /// Whether many more reads show the last of `callers` in a call of `callee`. Its site then learns of that, since
    /// Ruby may have emptied the inline cache, or filled it for another class.
    fn has_lasting_call(&self, callee: &Iseq, callers: &[Call<Iseq>], iseqs: &Iseqs) -> bool {
        let Some(Call { code: Some(caller), place, depth }) = callers.last() else { return false };
        let (pid, size) = (iseqs.reading.pid, iseqs.layout.frame_bytes);
        let frame = self.bytes.end - (depth + 2) * size;
        let is_calling = |_| {
            let innermost = read_word(pid, self.context + INNERMOST).filter(|innermost| *innermost <= frame);
            innermost.and_then(|_| read_vec(pid, frame, size + 8)).is_some_and(|frames| {
                (word_at(&frames, FRAME_ISEQ), word_at(&frames, size as usize)) == (callee.object, *place)
            })
        };
        let lasts = *place != 0 && (0..LASTING_READS).all(is_calling);
        if lasts {
            caller.amend_site(*place, |site| site.add(&callee.function.name.function));
        }
        lasts
    }
}

/// Whether the instruction that the last of `callers` is at leads to `callee`.
fn is_called(callee: &Iseq, callers: &[Call<Iseq>], is_live: bool, iseqs: &mut Iseqs) -> bool {
    let label = &callee.function.name.function;
    let in_c = callers.iter().rev().take_while(|call| call.code.is_none()).count();
    let in_ruby = callers.iter().rev().filter_map(|call| Some((call.code.as_ref()?, call.place)));
    in_ruby.take(1 + BLOCK_HANDOVERS).enumerate().any(|(distance, (caller, place))| {
        iseqs.site(caller, place, false, |site| match (distance, in_c) {
            (0, 0) => site.methods.contains(label),
            (0, 1) if is_live && site.calls_c && &**label == "initialize" => true,
            _ => site.last_operand == callee.object,
        })
    })
}

/// Whether that instruction can lead to `callee`. Its inline cache may have changed since it was read.
fn may_be_called(callee: &Iseq, callers: &[Call<Iseq>], iseqs: &mut Iseqs) -> bool {
    let label = &callee.function.name.function;
    let Some(Call { code: Some(caller), place, .. }) = callers.last() else { return true };
    let may_call = |site: &CallSite| site.is_open || site.methods.contains(label);
    !callee.is_called
        || &**label == "method_missing"
        || [false, true].into_iter().any(|afresh| iseqs.site(caller, *place, afresh, may_call))
}
