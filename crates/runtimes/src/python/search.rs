//! Pieces together the callers of a frame that no read has shown at its address.
//!
//! The search goes outwards, one caller at a time. A step is allowed if that call has been seen, or if the
//! caller's code names the callee. The callers' frames must exactly fill the space down to a known chain,
//! or to the start of the activation. The result is used only if there is just one way to do that.

use std::rc::Rc;

use farprof_cpython::Role;

use super::callers::Group;
use super::chain::{LiveFrame, group_start, is_same_path, stack_top};
use super::code::{Code, NO_LINE};
use super::code_cache::CodeCache;
use super::history::History;
use super::known_chains::KnownChains;
use super::thread::Thread;

const SEARCH_STEPS: u32 = 200;
/// How many of the innermost live frames a search looks at.
const NEAR_FRAMES: usize = 64;

/// Where an activation starts, as far as the activations outside it show. `None` is unknown.
pub struct Base {
    /// The code that made the native call.
    pub code: Option<Rc<Code>>,
    /// Where the next frame goes.
    pub top: Option<u64>,
}

impl Base {
    pub fn step_past(&mut self, group: &Group) {
        self.code = group[0].as_ref().map(|leaf| leaf.code.clone());
        if let Some(top) = group.iter().find(|frame| frame.as_ref().is_none_or(|frame| !frame.in_generator)) {
            self.top = top.as_ref().filter(|frame| frame.address != 0).map(LiveFrame::end);
        }
    }

    /// Whether the last activation of `chain` could start here.
    fn is_base_of(&self, chain: &[LiveFrame]) -> bool {
        let (outer, group) = chain.split_at(group_start(chain));
        let bottom = group.iter().find(|frame| !frame.in_generator);
        self.code.as_ref().is_none_or(|code| outer.last().is_some_and(|frame| frame.runs(code)))
            && self.top.zip(bottom).is_none_or(|(top, bottom)| top == bottom.address)
    }
}

pub struct Search<'a> {
    pub thread: &'a mut Thread,
    pub history: &'a History,
    pub codes: &'a mut CodeCache,
    pub base: &'a Base,
    /// The activation's part of the native stack.
    pub native_frame: std::ops::Range<u64>,
    /// Whether the thread was read just after the sample.
    pub is_prompt: bool,
}

/// A search's state. Paths are innermost first. A generator takes no space on the stack of frames, so in a
/// path it has its callee's address.
struct Paths {
    current: Vec<LiveFrame>,
    found: Vec<Vec<LiveFrame>>,
    steps: u32,
}

/// The callers of the last of `chain` within its activation, innermost first.
fn callers_in(chain: &[LiveFrame]) -> impl Iterator<Item = LiveFrame> {
    chain[group_start(chain)..].iter().rev().skip(1).cloned()
}

impl Search<'_> {
    /// Innermost first. The leaf's address is zero if it is not known.
    pub fn callers(&mut self, leaf: &LiveFrame) -> Option<Vec<LiveFrame>> {
        // Python 3.11 runs every generator in a native call of its own.
        if leaf.in_generator && self.codes.layout.minor == 11 {
            return Some(Vec::new());
        }
        if let Some(callers) = self.known_callers(leaf, |chain| self.base.is_base_of(chain)) {
            return Some(callers);
        }
        let address = if leaf.in_generator { 0 } else { leaf.address };
        let current = vec![LiveFrame { address, ..leaf.clone() }];
        let mut paths = Paths { current, found: Vec::new(), steps: 0 };
        self.extend(&mut paths);
        if paths.found.len() == 1 && paths.steps < SEARCH_STEPS { paths.found.pop() } else { None }
    }

    fn known_callers(
        &self,
        frame: &LiveFrame,
        fits: impl Fn(&[LiveFrame]) -> bool,
    ) -> Option<Vec<LiveFrame>> {
        let known = KnownChains { thread: self.thread, history: self.history, is_prompt: self.is_prompt };
        Some(callers_in(&known.chain_to(frame, fits, group_start)?).collect())
    }

    /// Finds the ways from the outermost frame of the current path to the start of its activation.
    fn extend(&mut self, paths: &mut Paths) {
        let Some(frame) = paths.current.last().cloned() else { return };
        paths.steps += 1;
        if paths.steps >= SEARCH_STEPS || paths.found.len() > 1 {
            return;
        }
        if let Some(chain) = self.live_chain_to(&frame) {
            return paths.finish(callers_in(chain));
        }
        if paths.current.len() > 1 {
            if self.is_displaced(&frame) {
                return;
            } else if let Some(callers) = self.known_callers(&frame, |chain| self.fits(chain, &frame)) {
                return paths.finish(callers);
            }
        }
        let found = paths.found.len();
        match self.caller_in_stale_frame(&frame) {
            Some(Some(caller)) => self.step(paths, caller),
            Some(None) if self.base.top.is_none_or(|top| top == frame.address) => paths.finish([]),
            _ => {}
        }
        if paths.found.len() > found && self.is_prompt {
            return;
        }
        let (history, base) = (self.history, self.base);
        let is_at_base = base.top.is_none_or(|top| frame.address == 0 || top == frame.address);
        for call in history.calls_to(&frame) {
            match &call.caller {
                Some(code) if !call.is_native => self.step(paths, frame.called_by(code.clone(), call.offset)),
                _ if is_at_base && base.code.as_ref().is_some_and(|code| call.is_from(code)) => {
                    paths.finish([])
                }
                _ => {}
            }
        }
        // Last, try callers that name the function. That is not enough where a generator has run: it ends at
        // the same address as its caller, which may name the function only to pass it on.
        let below = history.codes_below(frame.address);
        if paths.found.len() == found && !below.iter().any(|code| code.is_generator) {
            let tid = self.thread.tid;
            for code in below.iter().filter(|code| code.mentions(tid, &frame.code)) {
                self.step(paths, frame.called_by(code.clone(), NO_LINE));
            }
        }
    }

    fn step(&mut self, paths: &mut Paths, caller: LiveFrame) {
        paths.current.push(caller);
        self.extend(paths);
        paths.current.pop();
    }

    fn live_chain_to(&self, frame: &LiveFrame) -> Option<&[LiveFrame]> {
        let Thread { live, stable, .. } = &*self.thread;
        let live = &live[..if self.is_prompt { live.len() } else { *stable }];
        let near = (0..live.len()).rev().take(NEAR_FRAMES).filter(|index| live[*index].runs(&frame.code));
        near.map(|index| &live[..=index]).find(|chain| self.fits(chain, frame))
    }

    /// Whether a chain that ends with the frame's code has it in the same place.
    fn fits(&self, chain: &[LiveFrame], frame: &LiveFrame) -> bool {
        (frame.address == 0 || stack_top(chain) == Some(frame.end())) && self.base.is_base_of(chain)
    }

    /// Whether a long-running call occupied the frame's address, so that the frame cannot have been there.
    fn is_displaced(&self, frame: &LiveFrame) -> bool {
        let mut long_running = self.thread.long_running(self.is_prompt).iter().rev().take(NEAR_FRAMES);
        long_running.any(|other| (other.address..other.end()).contains(&frame.address))
    }

    /// A frame that has returned stays in memory until it is overwritten, and still points to its caller.
    /// The caller may have been overwritten, so it is checked. `Some(None)` means that native code called it.
    fn caller_in_stale_frame(&mut self, frame: &LiveFrame) -> Option<Option<LiveFrame>> {
        if frame.in_generator {
            return None;
        }
        let (layout, tid, memory) = (self.codes.layout, self.thread.tid, &mut self.thread.memory);
        let mut frame_at = |address| layout.frame(address, &mut |address| memory.word(tid, address));
        let left = frame_at(frame.address).filter(|left| left.code == frame.code.address)?;
        if left.role == Role::Entry || self.native_frame.contains(&left.previous) {
            return Some(None);
        }
        let code = self.codes.at(tid, frame_at(left.previous)?.code)?;
        let named = || code.mentions(tid, &frame.code).then_some(NO_LINE);
        let offset = self.history.offset_of_call(&code, frame).or_else(named)?;
        let caller = frame.called_by(code, offset);
        (caller.in_generator || caller.address == left.previous).then_some(Some(caller))
    }
}

impl Paths {
    fn finish(&mut self, rest: impl IntoIterator<Item = LiveFrame>) {
        let path: Vec<_> = self.current[1..].iter().cloned().chain(rest).collect();
        if !self.found.iter().any(|other| is_same_path(other, &path)) {
            self.found.push(path);
        }
    }
}
