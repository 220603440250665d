//! Turns the activations in one sample of a process into PHP frames.

use std::rc::Rc;

use super::calls::SeenCalls;
use super::code::{Callee, Code, Codes};
use super::index::Index;
use super::layout::Layout;
use super::stack::Stack;
use crate::call_tree::{Anchor, Call, CallTree, Reads, Step};

/// No chain has a frame this far from its caller.
const UNKNOWN_DISTANCE: u64 = 1 << 48;

/// One native call of the evaluator.
pub struct Activation {
    /// Its position among the user's frames.
    pub index: usize,
    /// The addresses of its innermost frame and of that one's opcode, if its registers are known.
    pub registers: Option<(u64, u64)>,
}

pub struct Process {
    pub codes: Codes,
    index: Index,
    stack: Stack,
    tree: CallTree<Code>,
    reads: Reads,
    seen: SeenCalls,
}

fn is_whole(steps: &[Step<Code>]) -> bool {
    steps.iter().all(Option::is_some)
}

impl Process {
    /// `bias` is what to add to an address in PHP's binary to get the process's.
    pub fn new(pid: u32, layout: Rc<Layout>, bias: u64) -> Self {
        let stack = Stack::new(layout.vm_stack.0.wrapping_add(bias));
        let (index, tree, reads, seen) = Default::default();
        Self { codes: Codes::new(pid, layout), index, stack, tree, reads, seen }
    }

    /// Gives the index and the frames of each activation that runs PHP. All three lists are innermost first.
    pub fn frames(&mut self, activations: &[Activation], is_still: bool) -> Vec<(usize, Vec<Step<Code>>)> {
        let (time, now) = (self.codes.reading.sampled_at, self.codes.reading.now);
        if self.reads.time() <= time && self.stack.read(&mut self.codes) {
            let calls: Vec<_> = self.stack.live.iter().map(|live| live.call.clone()).collect();
            self.tree.add(&mut self.reads, calls, self.stack.live.len(), now);
            self.seen.learn(&self.stack.live);
        }
        let live = self.stack.live.chunk_by(|_, inner| !inner.is_top);
        if is_still && live.clone().count() == activations.len() {
            let groups =
                live.rev().map(|group| group.iter().rev().map(|live| Some(live.call.clone())).collect());
            return activations.iter().map(|activation| activation.index).zip(groups).collect();
        }

        let (mut indexes, mut leaves) = (Vec::new(), Vec::<Call<Code>>::new());
        for activation in activations.iter().rev() {
            if let Some(leaf) = self.leaf(activation, leaves.last()) {
                indexes.push(activation.index);
                leaves.push(leaf);
            }
        }
        let mut groups = self.fill(&leaves);
        if groups.last().is_some_and(|steps| !is_whole(steps)) {
            groups = self.fill_between_frames(leaves).unwrap_or(groups);
        }
        indexes.into_iter().zip(groups).rev().collect()
    }

    /// The frame that the sample shows an activation to be running. On its way out, it has its caller's registers.
    fn leaf(&mut self, activation: &Activation, outer: Option<&Call<Code>>) -> Option<Call<Code>> {
        let floor = outer.map_or(0, |outer| outer.depth);
        let Some((frame, place)) = activation.registers else {
            return Some(Call { code: None, place: 0, depth: floor + UNKNOWN_DISTANCE });
        };
        let code = self.codes.holding(place).or_else(|| {
            self.stack.depth(frame)?;
            self.stack.code_at(frame, &mut self.codes).filter(|code| code.opcodes.contains(&place))
        });
        let code = code.or_else(|| self.listed(frame, place));
        let depth = match (&code, self.stack.depth(frame)) {
            (Some(code), _) if code.is_generator_at(place) => {
                Some(floor + 1).filter(|_| outer.is_none_or(|outer| outer.place != place))?
            }
            (_, Some(depth)) => Some(depth).filter(|depth| *depth > floor)?,
            (None, None) if self.reads.time() > 0 => return None,
            (_, None) => floor + UNKNOWN_DISTANCE,
        };
        Some(Call { code, place, depth })
    }

    fn listed(&mut self, frame: u64, place: u64) -> Option<Rc<Code>> {
        self.stack.depth(frame)?;
        let function =
            self.index.function_at(place, self.stack.globals, &self.codes.layout, self.codes.reading)?;
        match self.codes.of_frame(function, place) {
            Some(Callee::User(code)) if code.opcodes.contains(&place) => Some(code),
            _ => {
                self.index.forget();
                None
            }
        }
    }

    /// `leaves` are outermost first.
    fn fill(&self, leaves: &[Call<Code>]) -> Vec<Vec<Step<Code>>> {
        let anchor = |leaf: &Call<Code>| match leaf.code {
            Some(_) => Anchor::Known(leaf.clone()),
            None => Anchor::NewCode(leaf.depth),
        };
        let anchors: Vec<_> = leaves.iter().map(anchor).collect();
        let mut groups = self.tree.fill(&self.reads, &anchors, self.codes.reading.sampled_at);
        for (index, (steps, leaf)) in groups.iter_mut().zip(leaves).enumerate() {
            if !is_whole(steps)
                && leaf.code.is_some()
                && let Some(callers) = self.seen.callers(leaf, leaves[..index].last(), &self.stack.live)
            {
                *steps = [leaf.clone()].into_iter().chain(callers).map(Some).collect();
            }
        }
        groups
    }

    /// A call or a return changes the frame's register some instructions before the opcode's. So a sample at such
    /// an opcode may have the depth of the callee, or of the caller.
    fn fill_between_frames(&self, mut leaves: Vec<Call<Code>>) -> Option<Vec<Vec<Step<Code>>>> {
        let leaf = leaves.pop()?;
        let (code, floor) = (leaf.code.as_ref()?, leaves.last().map_or(0, |outer| outer.depth));
        let mut depths: Vec<_> = match code.returns_at(leaf.place) {
            true => self.seen.distances_to(&leaf).map(|distance| leaf.depth + distance).collect(),
            false => Vec::from_iter(
                code.site(leaf.place).map(|site| leaf.depth.saturating_sub(site.distance.get())),
            ),
        };
        depths.sort_unstable();
        depths.dedup();
        depths.into_iter().filter(|depth| *depth > floor).find_map(|depth| {
            let groups = self.fill(&[&leaves[..], &[Call { depth, ..leaf.clone() }]].concat());
            groups.last().is_some_and(|steps| is_whole(steps)).then_some(groups)
        })
    }
}
