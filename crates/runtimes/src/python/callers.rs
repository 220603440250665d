//! Finds the Python callers of a sample's frames, which from 3.11 on are not in the sample.
//!
//! The sample gives the code and address of each activation's innermost frame, its leaf. Frames lie end to
//! end and each code has a fixed frame size, so few chains of callers can put a leaf there. As many
//! activations as can be get theirs from one chain that a read has shown. The rest are searched for.

use super::activation::Activation;
use super::chain::{LiveFrame, groups};
use super::code_cache::CodeCache;
use super::history::History;
use super::known_chains::KnownChains;
use super::search::{Base, Search};
use super::thread::Thread;

/// An activation's frames, innermost first. `None` stands for any number of unknown ones.
pub type Group = Vec<Option<LiveFrame>>;

/// What the sample shows of an activation.
pub struct Leaf<'a> {
    pub activation: &'a Activation,
    /// Zero if it is not known.
    pub address: u64,
    pub frame: Option<LiveFrame>,
}

impl Leaf<'_> {
    fn could_be(&self, other: &LiveFrame) -> bool {
        self.frame.as_ref().is_none_or(|frame| frame.runs(&other.code))
            && (self.address == 0 || other.in_generator || self.address == other.address)
    }
}

pub struct Callers<'a> {
    pub thread: &'a mut Thread,
    pub history: &'a mut History,
    pub codes: &'a mut CodeCache,
    /// Whether the thread was read just after the sample.
    pub is_prompt: bool,
    /// Whether the sample has all its activations.
    pub is_complete: bool,
}

impl Callers<'_> {
    /// Both the leaves and their groups are outermost first.
    pub fn of(&mut self, leaves: &[Leaf]) -> Vec<Group> {
        if let Some(leaf) = leaves.last().and_then(|leaf| leaf.frame.as_ref()).filter(|_| self.is_prompt) {
            leaf.code.watch(self.thread.live.iter().any(|frame| frame.is_same_call(leaf)));
        }
        let mut found =
            (1..=leaves.len()).rev().find_map(|count| self.sighted(&leaves[..count])).unwrap_or_default();
        let first = self.thread.live.first().filter(|first| self.is_complete && !first.in_generator);
        let mut base = Base { code: None, top: first.map(|first| first.address) };
        for (depth, leaf) in leaves.iter().enumerate() {
            if depth == found.len() {
                let callers = self.searched(leaf, &base).or_else(|| {
                    // The thread is likely to make the same calls again soon.
                    let has_learnt = leaf.frame.is_some() && self.thread.explore(self.codes, self.history);
                    has_learnt.then(|| self.searched(leaf, &base))?
                });
                found.push(callers.unwrap_or_else(|| self.with_gap(leaf, depth)));
            }
            base.step_past(&found[depth]);
        }
        found
    }

    fn sighted(&self, leaves: &[Leaf]) -> Option<Vec<Group>> {
        let fits = |chain: &[LiveFrame]| {
            let mut ends = groups(chain).rev().filter_map(<[_]>::last);
            leaves.iter().rev().all(|leaf| ends.next().is_some_and(|end| leaf.could_be(end)))
                && (!self.is_complete || ends.next().is_none())
        };
        let sighted = KnownChains { thread: self.thread, history: self.history, is_prompt: self.is_prompt };
        let chain = sighted.chain_to(leaves.last()?.frame.as_ref()?, fits, |_| 0)?;
        let own = groups(&chain).skip(groups(&chain).count() - leaves.len());
        let group = |(frames, leaf): (&[LiveFrame], &Leaf)| {
            let mut group: Group = frames.iter().rev().cloned().map(Some).collect();
            group[0] = leaf.frame.clone().or(group[0].take());
            group
        };
        Some(own.zip(leaves).map(group).collect())
    }

    fn searched(&mut self, leaf: &Leaf, base: &Base) -> Option<Group> {
        let (frame, native_frame) = (leaf.frame.clone()?, leaf.activation.native_frame.clone());
        let Self { thread, history, codes, is_prompt, .. } = self;
        let callers =
            Search { thread, history, codes, base, native_frame, is_prompt: *is_prompt }.callers(&frame)?;
        Some([frame].into_iter().chain(callers).map(Some).collect())
    }

    fn with_gap(&self, leaf: &Leaf, depth: usize) -> Group {
        let around = self.thread.around(leaf.frame.as_ref(), self.history, self.is_prompt);
        let outer = groups(around).nth(depth).filter(|_| self.is_complete);
        // A frame that reaches the leaf's place may be one that has taken it.
        let is_outer = |frame: &&LiveFrame| {
            leaf.frame.as_ref().is_none_or(|leaf| !frame.runs(&leaf.code))
                && !(frame.address..frame.end()).contains(&leaf.address)
        };
        let mut group: Group = outer.into_iter().flatten().take_while(is_outer).cloned().map(Some).collect();
        group.push(None);
        group.extend(leaf.frame.clone().map(Some));
        group.reverse();
        group
    }
}
