//! Turns the activations in one sample of a process into Ruby frames.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::iseq::{Iseq, Iseqs};
use super::layout::Layout;
use super::stack::Stack;
use super::yjit;
use crate::cache::Reading;
use crate::call_tree::{Anchor, Call, CallTree, Reads, Step};
use crate::schedule::PROMPT_NS;

/// How many more reads a sample gets if no chain fits it.
const EXTRA_READS: usize = 4;
/// A thread's first function has little else in its frame besides Ruby's stack.
const START_FRAME_BYTES: u64 = 4 << 10;
const MAX_STACKS: usize = 1 << 14;
const MAX_JIT_CALLS: usize = 1 << 16;
/// After a search for an execution context has failed, this many samples get none.
const SEARCH_PAUSE: u32 = 8;

/// One native call of the evaluator, or of generated code.
pub struct Activation {
    /// Its position among the user's frames.
    pub index: usize,
    /// The address of its innermost control frame.
    pub frame: u64,
    pub place: Place,
}

pub enum Place {
    Instruction(u64),
    /// Generated code, at this return address.
    AfterCall(u64),
    Unknown,
}

pub struct Process {
    pub iseqs: Iseqs,
    tree: CallTree<Iseq>,
    /// By their lowest addresses. Each thread and fiber has one.
    stacks: BTreeMap<u64, Stack>,
    jit_calls: FxHashMap<u64, Option<u64>>,
    /// Which of an activation's words last held its execution context.
    context_index: usize,
    search_pause: u32,
}

impl Process {
    pub fn new(pid: u32, layout: Rc<Layout>) -> Self {
        Self {
            iseqs: Iseqs::new(pid, layout),
            tree: CallTree::default(),
            stacks: BTreeMap::new(),
            jit_calls: FxHashMap::default(),
            context_index: 0,
            search_pause: 0,
        }
    }

    /// Gives the index and the frames of each activation that runs Ruby. All three lists are innermost first.
    /// `words` gives the registers and stack slots of the outermost activation, one of which is its context.
    pub fn frames(
        &mut self,
        activations: &[Activation],
        words: impl FnOnce() -> Vec<u64>,
    ) -> Vec<(usize, Vec<Step<Iseq>>)> {
        let size = self.iseqs.layout.frame_bytes;
        let Some(outermost) = activations.last() else { return Vec::new() };
        let stack = self.read_stack(activations, words);
        // With no stack, depths count from one that no chain can reach, and only the distances fit.
        let end =
            stack.map_or(outermost.frame.saturating_add(size << 20), |start| self.stacks[&start].bytes.end);
        let (mut indexes, mut anchors, mut floor) = (Vec::new(), Vec::new(), 0);
        for activation in activations.iter().rev() {
            // In its prologue or epilogue, an activation has its caller's registers.
            let distance = end.wrapping_sub(activation.frame);
            let depth = (distance / size).saturating_sub(1);
            if !distance.is_multiple_of(size) || depth <= floor || depth > 1 << 21 {
                continue;
            }
            floor = depth;
            indexes.push(activation.index);
            anchors.push(self.anchor(&activation.place, depth));
        }
        for anchor in anchors.iter().rev().skip(1) {
            if let Anchor::Known(Call { code: Some(iseq), place, .. }) = anchor {
                // Native code has run more Ruby code for this instruction.
                iseq.amend_site(*place, |site| site.is_open = true);
            }
        }
        let Reading { sampled_at, now, .. } = self.iseqs.reading;
        let mut stack = stack.and_then(|start| self.stacks.get_mut(&start));
        let mut groups = self.tree.fill(
            stack.as_ref().map_or(&Reads::default(), |stack| &stack.reads),
            &anchors,
            sampled_at,
        );
        // Just after its sample, a running thread is often in the same loop, and about to make the same calls.
        let is_findable = now < sampled_at + PROMPT_NS && !matches!(anchors.last(), Some(Anchor::NewCode(_)));
        for _ in 0..EXTRA_READS {
            let is_lacking = groups.last().is_some_and(|steps| steps.iter().any(Option::is_none));
            let Some(stack) =
                stack.as_mut().filter(|stack| is_findable && is_lacking && stack.reads.is_changing())
            else {
                break;
            };
            stack.read(floor, &mut self.iseqs, &mut self.tree);
            groups = self.tree.fill(&stack.reads, &anchors, sampled_at);
        }
        indexes.into_iter().zip(groups).rev().collect()
    }

    /// Whether the native frame at `sp` is the one that starts a thread. Up to 3.2 it holds the thread's stack of
    /// control frames, which is far larger than a sample's copy.
    pub fn starts_thread(&self, sp: u64) -> bool {
        self.stacks.range(sp..sp.saturating_add(START_FRAME_BYTES)).next().is_some()
    }

    fn anchor(&mut self, place: &Place, depth: u64) -> Anchor<Iseq> {
        let (place, otherwise) = match *place {
            Place::Instruction(place) if self.iseqs.is_instruction(place) => {
                (Some(place), Anchor::NewCode(depth))
            }
            // A few of the evaluator's instructions reuse the register.
            Place::Instruction(_) => (None, Anchor::AnyCode(depth)),
            Place::AfterCall(address) => {
                if self.jit_calls.len() >= MAX_JIT_CALLS {
                    self.jit_calls.clear();
                }
                let pid = self.iseqs.reading.pid;
                match *self.jit_calls.entry(address).or_insert_with(|| yjit::place_before(pid, address)) {
                    Some(place) => (Some(place), Anchor::NewCode(depth)),
                    None => (None, Anchor::AnyCode(depth)),
                }
            }
            Place::Unknown => (None, Anchor::AnyCode(depth)),
        };
        let known =
            place.and_then(|place| Some(Call { code: Some(self.iseqs.holding(place)?), place, depth }));
        known.map_or(otherwise, Anchor::Known)
    }

    /// Finds the stack of the activations, and reads it unless that was done after the sample. Gives its key.
    fn read_stack(&mut self, activations: &[Activation], words: impl FnOnce() -> Vec<u64>) -> Option<u64> {
        let (pid, size, frame) =
            (self.iseqs.reading.pid, self.iseqs.layout.frame_bytes, activations.last()?.frame);
        let mut refresh = |stack: &mut Stack| {
            let deepest =
                activations.iter().filter_map(|activation| stack.depth(activation.frame, size)).max();
            stack.reads.time() > self.iseqs.reading.sampled_at
                || stack.read(deepest.unwrap_or(0), &mut self.iseqs, &mut self.tree)
        };
        let below = self.stacks.range_mut(..=frame).next_back();
        let mut old = None;
        if let Some((&start, stack)) = below.filter(|(_, stack)| stack.depth(frame, size).is_some()) {
            if refresh(stack) {
                return Some(start);
            }
            // Its thread or fiber has ended. Another may have its memory, and if not, its bounds still hold.
            old = Some(start);
        }
        if let Some(left) = self.search_pause.checked_sub(1) {
            self.search_pause = left;
            return old;
        }
        let words = words();

        let order = std::iter::once(self.context_index).chain(0..words.len());
        let mut found =
            order.filter_map(|index| Some((index, Stack::at(pid, *words.get(index)?, frame, size)?)));
        let Some((index, mut stack)) = found.next() else {
            self.search_pause = SEARCH_PAUSE;
            return old;
        };
        refresh(&mut stack);
        self.context_index = index;
        if self.stacks.len() >= MAX_STACKS {
            self.stacks.clear();
        }
        let start = stack.bytes.start;
        while let Some((&old, _)) = self.stacks.range(start..stack.bytes.end).next() {
            self.stacks.remove(&old);
        }
        self.stacks.insert(start, stack);
        Some(start)
    }
}
