//! Finds the Python callers of a sample's leaves, which from 3.11 on are not in the sample.
//!
//! The sample gives each leaf's code and address. Frames lie end to end and each code has a fixed frame
//! size, so few chains of callers can put a leaf at that address. As many activations as possible take
//! their callers from one known chain. The rest are searched for, and get a gap if that fails.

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
    /// Whether it shows only the frame of the `outer` activation, as one that is starting or ending does.
    pub fn repeats(&self, outer: &Self) -> bool {
        self.address != 0
            && self.address == outer.address
            && self
                .frame
                .as_ref()
                .is_none_or(|own| outer.frame.as_ref().is_some_and(|outer| own.runs(&outer.code)))
    }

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
        if self.is_prompt
            && let Some(Leaf { frame: Some(leaf), .. }) = leaves.last()
        {
            leaf.code.count_survival(self.thread.live.iter().any(|frame| frame.is_same_call(leaf)));
        }
        let mut found = (1..=leaves.len())
            .rev()
            .find_map(|count| self.known_callers(&leaves[..count]))
            .unwrap_or_default();
        let first = self.thread.live.first().filter(|first| self.is_complete && !first.in_generator);
        let mut base = Base { code: None, top: first.map(|first| first.address) };
        for (depth, leaf) in leaves.iter().enumerate() {
            if depth == found.len() {
                let mut callers = self.searched(leaf, &base);
                // The thread is likely to make the same calls again soon, so more reads may show them.
                if callers.is_none() && leaf.frame.is_some() && self.thread.explore(self.codes, self.history)
                {
                    callers = self.searched(leaf, &base);
                }
                found.push(callers.unwrap_or_else(|| self.with_gap(leaf, depth)));
            }
            base.step_past(&found[depth]);
        }
        found
    }

    /// The groups of all `leaves` from one known chain, if there is one that fits them all.
    fn known_callers(&self, leaves: &[Leaf]) -> Option<Vec<Group>> {
        let fits = |chain: &[LiveFrame]| {
            let mut ends = groups(chain).rev().filter_map(<[_]>::last);
            leaves.iter().rev().all(|leaf| ends.next().is_some_and(|end| leaf.could_be(end)))
                && (!self.is_complete || ends.next().is_none())
        };
        let known = KnownChains { thread: self.thread, history: self.history, is_prompt: self.is_prompt };
        let chain = known.chain_to(leaves.last()?.frame.as_ref()?, fits, |_| 0)?;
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

    /// The leaf, then unknown frames, then the outer frames that were surely there.
    fn with_gap(&self, leaf: &Leaf, depth: usize) -> Group {
        let around = self.thread.above_gap(leaf.frame.as_ref(), self.history, self.is_prompt);
        let outer = groups(around).nth(depth).filter(|_| self.is_complete);
        // A frame that overlaps the leaf's address may have replaced the leaf since the sample.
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
