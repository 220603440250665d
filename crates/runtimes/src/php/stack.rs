//! Reads the frames of a running PHP.
//!
//! They lie end to end in the pages of its stack, each with a pointer to its caller's, and change while they
//! are copied. So a frame is believed if its caller's opcode names it, or else if two copies agree on both.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::code::{Callee, Code, Codes, SLOT_BYTES};
use crate::call_tree::Call;
use crate::memory::{FrameMemory, read, word_at};

// In `zend_execute_data`.
const PLACE: u64 = 0;
const FUNCTION: u64 = 24;
const CALL_FLAGS: u64 = 40;
const CALLER: u64 = 48;
/// It was called from native code, so it is the first frame of an activation.
const IS_TOP: u64 = 1 << 17;
// In `zend_vm_stack`, which starts each page.
const PAGE_END: u64 = 8;
const PREVIOUS_PAGE: u64 = 16;
const PAGE_HEADER_BYTES: u64 = 32;

const MAX_FRAMES: usize = 4096;
const MAX_PAGES: usize = 1 << 12;
/// How far past a frame its callee is looked for. Between them lie the frames of calls whose arguments are
/// being worked out.
const MAX_GAP_BYTES: u64 = 1024;

#[derive(Clone)]
pub struct LiveCall {
    pub call: Call<Code>,
    /// Whether native code lies between it and its caller.
    pub is_top: bool,
}

#[derive(Default)]
pub struct Stack {
    /// The address of `executor_globals.vm_stack`.
    pub globals: u64,
    /// By their starts, each with its end and its number in its stack. Each fiber has a stack.
    pages: BTreeMap<u64, (u64, u64)>,
    copy: FrameMemory,
    second_copy: FrameMemory,
    /// The frames of PHP code in the last read, outermost first.
    pub live: Vec<LiveCall>,
}

impl Stack {
    pub fn new(globals: u64) -> Self {
        Self { globals, ..Self::default() }
    }

    /// A number that grows from caller to callee, and by the distance between their frames within a page.
    pub fn depth(&self, frame: u64) -> Option<u64> {
        let (start, (end, number)) = self.pages.range(..=frame).next_back()?;
        (frame < *end && frame.is_multiple_of(SLOT_BYTES)).then(|| (number << 32) + (frame - start))
    }

    /// The function that the frame at `address` had in the last read.
    pub fn code_at(&mut self, address: u64, codes: &mut Codes) -> Option<Rc<Code>> {
        let mut field = |offset| self.copy.word(codes.reading.pid, address.checked_add(offset)?);
        let (function, place) = (field(FUNCTION)?, field(PLACE)?);
        match codes.of_frame(function, place)? {
            Callee::User(code) => Some(code),
            Callee::Internal(_) => None,
        }
    }

    /// Gives the address of the first frame of the stack that ends with `page`.
    fn learn_pages(&mut self, pid: u32, mut page: u64) -> Option<u64> {
        let mut pages = Vec::new();
        while page != 0 && pages.len() < MAX_PAGES {
            pages.push(page..self.copy.word(pid, page.checked_add(PAGE_END)?).filter(|end| *end > page)?);
            page = self.copy.word(pid, page + PREVIOUS_PAGE)?;
        }
        if self.pages.len() > MAX_PAGES {
            self.pages.clear();
        }
        for (number, page) in (0..).zip(pages.iter().rev()) {
            if self.pages.get(&page.start) != Some(&(page.end, number)) {
                self.pages.retain(|start, (end, _)| *end <= page.start || *start >= page.end);
                self.pages.insert(page.start, (page.end, number));
            }
        }
        Some(pages.last()?.start + PAGE_HEADER_BYTES)
    }

    /// Says whether the process could be read.
    pub fn read(&mut self, codes: &mut Codes) -> bool {
        let pid = codes.reading.pid;
        self.copy.refresh(pid);
        let Some(globals) = read::<24>(pid, self.globals) else { return false };
        self.second_copy.refresh(pid);
        self.live.clear();
        let Some(root) = self.learn_pages(pid, word_at(&globals, 0)) else { return true };

        // Only the callers' pointers lead to generators and across pages.
        let (mut frames, mut frame) = (Vec::new(), word_at(&globals, 16));
        while frame != 0 && frame != root && frames.len() < MAX_FRAMES {
            frames.push(frame);
            let caller = self.copy.word(pid, frame.wrapping_add(CALLER)).unwrap_or(0);
            let is_above =
                self.depth(caller).zip(self.depth(frame)).is_some_and(|(caller, own)| caller >= own);
            frame = if is_above { 0 } else { caller };
        }
        if frame != root {
            frames.clear();
        }
        let mut chain = Chain { stack: self, codes, is_steady: true, last: None };
        for frame in [root].into_iter().chain(frames.into_iter().rev()) {
            if chain.add(frame, true).is_none() {
                break;
            }
        }
        while chain.stack.live.len() < MAX_FRAMES && chain.add_next_in_memory().is_some() {}
        true
    }
}

/// A chain that is being built, from the outermost frame inwards.
struct Chain<'a> {
    stack: &'a mut Stack,
    codes: &'a mut Codes,
    /// Whether both copies have had the same calls from the same places so far.
    is_steady: bool,
    /// The address of the last frame, if that runs PHP code.
    last: Option<u64>,
}

impl Chain<'_> {
    /// `is_listed` says that the frame was running between the two copies.
    fn add(&mut self, frame: u64, is_listed: bool) -> Option<()> {
        let (pid, stack) = (self.codes.reading.pid, &mut *self.stack);
        let mut both = |offset| {
            let first = stack.copy.word(pid, frame.checked_add(offset)?)?;
            Some((first, is_listed && stack.second_copy.word(pid, frame + offset) == Some(first)))
        };
        let (function, caller, place, flags) =
            (both(FUNCTION)?, both(CALLER)?, both(PLACE)?, both(CALL_FLAGS)?.0);
        let is_steady = self.is_steady && function.1 && caller.1;
        let (function, is_top) = (function.0, flags & IS_TOP != 0);
        // The engine puts frames with no function before callbacks and generators.
        let callee = if function == 0 { None } else { Some(self.codes.of_frame(function, place.0)?) };
        let name = match &callee {
            Some(Callee::User(code)) => &*code.function.name.function,
            Some(Callee::Internal(name)) => name,
            None => "",
        };
        let outer = stack.live.last().map(|outer| &outer.call);
        let site = outer
            .filter(|_| self.last.is_some() && !is_top)
            .and_then(|outer| outer.code.as_ref()?.site(outer.place));
        let site = site.filter(|site| site.names(pid, name));
        if site.is_none() && !is_steady {
            return None;
        }
        match callee {
            Some(Callee::User(code)) => {
                let floor = outer.map_or(0, |outer| outer.depth);
                let is_placed = code.opcodes.contains(&place.0);
                let depth = match is_placed && code.is_generator_at(place.0) {
                    true => floor + 1,
                    false => stack.depth(frame).filter(|depth| *depth > floor)?,
                };
                self.is_steady = is_steady && place.1 && is_placed;
                self.last = Some(frame);
                let call = Call { code: Some(code), place: if is_placed { place.0 } else { 0 }, depth };
                stack.live.push(LiveCall { call, is_top });
            }
            other => {
                if let (Some(site), Some(Callee::Internal(name))) = (site, other) {
                    site.seen_internal.get_or_init(|| (*name).clone());
                }
                (self.is_steady, self.last) = (is_steady, None);
            }
        }
        Some(())
    }

    /// Adds the frame that the last one's opcode has called, which is still there even if it has just returned.
    fn add_next_in_memory(&mut self) -> Option<()> {
        let (pid, last, outer) = (self.codes.reading.pid, self.last?, &self.stack.live.last()?.call);
        let code = outer.code.as_ref().filter(|code| code.site(outer.place).is_some())?;
        let start = self.stack.depth(last).map(|_| last + code.frame_bytes)?;
        for frame in (start..start + MAX_GAP_BYTES).step_by(SLOT_BYTES as usize) {
            if self.stack.copy.word(pid, frame + CALLER)? == last && self.add(frame, false).is_some() {
                return Some(());
            }
        }
        None
    }
}
