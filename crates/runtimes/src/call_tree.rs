//! Finds the callers of a sampled frame, for an interpreter that keeps its frames off the native stack.
//!
//! A sample has an [`Anchor`] for each activation: how deep its innermost frame is, and what that runs. The
//! frames between two anchors are on the heap, and have often returned by the time that they can be read. So
//! every read is added to a tree of calls, and a sample gets the nearest chain in time that fits its anchors.
//!
//! Invariant: the frames between two anchors were all seen together, under the same call of the outer one.

use std::rc::Rc;

use rustc_hash::FxHashMap;

/// Past this many nodes, the tree starts afresh.
const MAX_NODES: usize = 1 << 17;
/// Only this many of a function's latest chains are tried.
const MAX_CANDIDATES: usize = 512;
/// A call that this many reads in a row have seen is taken to have lasted between them.
const STEADY_READS: u32 = 16;
/// Reads that are closer than this count as one for that.
const SEPARATE_READS_NS: u64 = 200_000;
/// A register may still point to the start of the instruction that a frame says it is past.
const INSTRUCTION_BYTES: u64 = 32;
const ROOT: u32 = u32::MAX;

/// One frame. `C` is the interpreter's code of a function.
pub struct Call<C> {
    /// `None` for a function that is not interpreted.
    pub code: Option<Rc<C>>,
    /// Its next instruction, or zero if that is not known.
    pub place: u64,
    /// Its distance from the root of its stack, in any unit. Never zero.
    pub depth: u64,
}

impl<C> Clone for Call<C> {
    fn clone(&self) -> Self {
        Self { code: self.code.clone(), ..*self }
    }
}

fn key_of<C>(code: &Option<Rc<C>>) -> usize {
    code.as_ref().map_or(0, |code| Rc::as_ptr(code) as usize)
}

/// The innermost frame of an activation, as sampled.
pub enum Anchor<C> {
    Known(Call<C>),
    /// The sample shows only this depth.
    AnyCode(u64),
    /// Its code has never been read.
    NewCode(u64),
}

/// A frame of the answer. `None` stands for one or more that are not known.
pub type Step<C> = Option<Call<C>>;

struct Node<C> {
    parent: u32,
    /// Where its parent called it.
    called_from: u64,
    /// With the place at which it was last seen.
    call: Call<C>,
    /// When it was last seen running, and when as the innermost frame. Zero if never.
    live_at: u64,
    innermost_at: u64,
}

#[derive(Default)]
struct Read {
    time: u64,
    /// Outermost first. Those after the first `live` have returned.
    nodes: Vec<u32>,
    live: usize,
}

/// The last two reads of one stack.
#[derive(Default)]
pub struct Reads {
    generation: u64,
    previous: Read,
    latest: Read,
    /// For each live node of the latest, how many reads in a row have had it.
    streaks: Vec<u32>,
}

impl Reads {
    pub fn time(&self) -> u64 {
        self.latest.time
    }

    /// Whether the last two reads differ.
    pub fn is_changing(&self) -> bool {
        self.latest.nodes != self.previous.nodes
    }
}

pub struct CallTree<C> {
    generation: u64,
    nodes: Vec<Node<C>>,
    /// By parent, place of the call, code and depth.
    children: FxHashMap<(u32, u64, usize, u64), u32>,
    by_code: FxHashMap<usize, Vec<u32>>,
    by_depth: FxHashMap<u64, Vec<u32>>,
}

impl<C> Default for CallTree<C> {
    fn default() -> Self {
        let (children, by_code, by_depth) = Default::default();
        Self { generation: 0, nodes: Vec::new(), children, by_code, by_depth }
    }
}

impl<C> CallTree<C> {
    /// Adds a read at `time`. `calls` are outermost first, and those after the first `live` have returned.
    pub fn add(&mut self, reads: &mut Reads, calls: Vec<Call<C>>, live: usize, time: u64) {
        if self.nodes.len() >= MAX_NODES {
            *self = Self { generation: self.generation + 1, ..Self::default() };
        }
        if reads.generation != self.generation {
            *reads = Reads { generation: self.generation, ..Reads::default() };
        }
        let mut nodes = std::mem::take(&mut reads.previous.nodes);
        nodes.clear();
        let innermost = calls.get(..live).and_then(|live| live.iter().rposition(|call| call.code.is_some()));
        let (mut parent, mut called_from) = (ROOT, 0);
        for (index, call) in calls.into_iter().enumerate() {
            let (place, code) = (call.place, key_of(&call.code));
            let id = *self.children.entry((parent, called_from, code, call.depth)).or_insert_with(|| {
                let id = self.nodes.len() as u32;
                if call.code.is_some() {
                    self.by_code.entry(code).or_default().push(id);
                    self.by_depth.entry(call.depth).or_default().push(id);
                }
                self.nodes.push(Node { parent, called_from, call, live_at: 0, innermost_at: 0 });
                id
            });
            let node = &mut self.nodes[id as usize];
            node.call.place = place;
            if index < live {
                node.live_at = time;
            }
            if Some(index) == innermost {
                node.innermost_at = time;
            }
            nodes.push(id);
            (parent, called_from) = (id, place);
        }
        let live = live.min(nodes.len());
        let lasting = nodes[..live].iter().zip(&reads.latest.nodes).take_while(|(new, old)| new == old);
        reads.streaks.truncate(lasting.count());
        reads.streaks.resize(live, 0);
        let step = u32::from(time.abs_diff(reads.latest.time) >= SEPARATE_READS_NS);
        reads.streaks.iter_mut().for_each(|streak| *streak = streak.saturating_add(step));
        reads.previous = std::mem::replace(&mut reads.latest, Read { time, nodes, live });
    }

    /// The frames of each anchor's activation, innermost first, for a sample at `time`. Anchors are outermost
    /// first, and ever deeper.
    pub fn fill(&self, reads: &Reads, anchors: &[Anchor<C>], time: u64) -> Vec<Vec<Step<C>>> {
        let fresh = Reads::default();
        let reads = if reads.generation == self.generation { reads } else { &fresh };
        let mut outer = Call { code: None, place: 0, depth: 0 };
        let fill_one = |(index, anchor): (usize, &Anchor<C>)| {
            let is_leaf = index + 1 == anchors.len();
            let (inner, is_findable) = match anchor {
                Anchor::Known(call) => (call.clone(), true),
                Anchor::AnyCode(depth) => (Call { code: None, place: 0, depth: *depth }, true),
                Anchor::NewCode(depth) => (Call { code: None, place: 0, depth: *depth }, false),
            };
            let mut slacks = [0, INSTRUCTION_BYTES].into_iter().filter(|_| is_findable);
            let found = slacks.find_map(|slack| self.best_fit(reads, &outer, &inner, is_leaf, slack, time));
            let mut steps = Vec::new();
            let mut leaf = inner.clone();
            if let Some(node) = found.map(|id| &self.nodes[id as usize]) {
                if leaf.code.is_none() {
                    leaf = Call { depth: inner.depth, ..node.call.clone() };
                }
                steps.push(Some(leaf.clone()));
                self.add_callers(node, node.call.depth - (inner.depth - outer.depth), &mut steps);
            } else {
                steps.extend(leaf.code.is_some().then(|| Some(leaf.clone())));
                steps.push(None);
                self.add_steady(reads, &outer, inner.depth, &mut steps);
            }
            outer = Call { place: inner.place, ..leaf };
            steps
        };
        anchors.iter().enumerate().map(fill_one).collect()
    }

    /// Adds the callers of `node` that are deeper than `floor`.
    fn add_callers<'a>(&'a self, mut node: &'a Node<C>, floor: u64, steps: &mut Vec<Step<C>>) {
        while let Some(parent) =
            self.nodes.get(node.parent as usize).filter(|parent| parent.call.depth > floor)
        {
            steps.push(Some(Call { place: node.called_from, ..parent.call.clone() }));
            node = parent;
        }
    }

    /// Adds the calls between `outer` and `depth` that have lasted for many reads.
    fn add_steady(&self, reads: &Reads, outer: &Call<C>, depth: u64, steps: &mut Vec<Step<C>>) {
        let steady = &reads.latest.nodes[..reads.streaks.partition_point(|streak| *streak >= STEADY_READS)];
        let last =
            steady.iter().rev().map(|id| &self.nodes[*id as usize]).find(|node| node.call.depth < depth);
        if let Some(node) = last.filter(|node| {
            node.call.depth > outer.depth && self.is_under(node, outer, outer.depth, INSTRUCTION_BYTES)
        }) {
            steps.push(Some(Call { place: 0, ..node.call.clone() }));
            self.add_callers(node, outer.depth, steps);
        }
    }

    /// Whether the caller of `node` at the depth `floor` is the call `outer`, or the root if that is zero.
    /// The call may be from up to `slack` bytes past the place of `outer`.
    fn is_under<'a>(&'a self, mut node: &'a Node<C>, outer: &Call<C>, floor: u64, slack: u64) -> bool {
        while let Some(parent) = self.nodes.get(node.parent as usize) {
            if parent.call.depth <= floor {
                return parent.call.depth == floor
                    && (outer.code.is_none() || key_of(&parent.call.code) == key_of(&outer.code))
                    && (outer.place == 0 || node.called_from.wrapping_sub(outer.place) <= slack);
            }
            node = parent;
        }
        outer.depth == 0
    }

    /// The node for `inner`, whose callers up to `outer` are the likeliest.
    fn best_fit(
        &self,
        reads: &Reads,
        outer: &Call<C>,
        inner: &Call<C>,
        is_leaf: bool,
        slack: u64,
        time: u64,
    ) -> Option<u32> {
        let is_any = inner.code.is_none();
        let must_be_innermost = is_any && is_leaf;
        let fits = |id: &u32| {
            let node = &self.nodes[*id as usize];
            // With both ends known, the same calls may have been seen at another depth.
            let may_shift = !is_any && outer.code.is_some();
            (node.call.depth == inner.depth || may_shift)
                && (is_any && node.call.code.is_some()
                    || key_of(&node.call.code) == key_of(&inner.code) && !is_any)
                && (node.call.depth.checked_sub(inner.depth - outer.depth))
                    .is_some_and(|floor| self.is_under(node, outer, floor, slack))
        };
        let mut nearest = [&reads.latest, &reads.previous];
        nearest.sort_by_key(|read| read.time.abs_diff(time));
        let in_read = |read: &Read| {
            let live = &read.nodes[..read.live];
            let at = live.partition_point(|id| self.nodes[*id as usize].call.depth < inner.depth);
            live.get(at).copied().filter(|id| {
                let node = &self.nodes[*id as usize];
                node.call.depth == inner.depth
                    && (!must_be_innermost || node.innermost_at >= read.time)
                    && fits(id)
            })
        };
        nearest.into_iter().find_map(in_read).or_else(|| {
            let all =
                if is_any { self.by_depth.get(&inner.depth) } else { self.by_code.get(&key_of(&inner.code)) };
            let rank = |id: &u32| {
                let node = &self.nodes[*id as usize];
                let seen = if must_be_innermost { node.innermost_at } else { node.live_at };
                (node.call.depth != inner.depth, seen == 0, seen.abs_diff(time))
            };
            // The rank is cheaper than the fit, so it is tried first.
            let mut best = None;
            for id in all?.iter().rev().take(MAX_CANDIDATES) {
                if best.is_none_or(|(least, _)| rank(id) < least) && fits(id) {
                    best = Some((rank(id), *id));
                }
            }
            best.map(|(_, id)| id)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A function is a letter, and its place is its code plus that of its callee.
    struct Program(Vec<Rc<u8>>, CallTree<u8>, Reads);

    impl Program {
        fn new() -> Self {
            Self((0..=255).map(Rc::new).collect(), CallTree::default(), Reads::default())
        }

        fn calls(&self, chain: &[u8]) -> Vec<Call<u8>> {
            let call = |(index, code): (usize, &u8)| Call {
                code: Some(self.0[usize::from(*code)].clone()),
                place: u64::from(*code) << 8 | u64::from(chain.get(index + 1).copied().unwrap_or(0)),
                depth: index as u64 + 1,
            };
            chain.iter().enumerate().map(call).collect()
        }

        fn read(&mut self, chain: &[u8], time: u64) {
            let calls = self.calls(chain);
            self.1.add(&mut self.2, calls, chain.len(), time);
        }

        /// The sample shows the last frame, and those at `anchors`.
        fn sample(&self, chain: &[u8], anchors: &[usize], time: u64) -> Vec<u8> {
            let calls = self.calls(chain).into_iter().enumerate();
            let shown = calls.filter(|(index, _)| anchors.contains(index) || index + 1 == chain.len());
            let groups =
                self.1.fill(&self.2, &shown.map(|(_, call)| Anchor::Known(call)).collect::<Vec<_>>(), time);
            let letter = |step: Step<u8>| step.and_then(|call| call.code).map_or(b'?', |code| *code);
            groups.into_iter().flat_map(|steps| steps.into_iter().rev().map(letter)).collect()
        }
    }

    #[test]
    fn a_sample_gets_the_nearest_chain_that_fits() {
        let mut program = Program::new();
        for (chain, time) in [(&b"mal"[..], 10), (b"mbl", 20), (b"mcd", 30), (b"mxcd", 40)] {
            program.read(chain, time);
        }
        assert_eq!([12, 35].map(|time| program.sample(b"m_l", &[], time)), [b"mal", b"mbl"]);
        assert_eq!(program.sample(b"mal", &[0], 35), b"mal");
        assert_eq!(program.sample(b"mxyal", &[], 35), b"?l");
        assert_eq!(program.sample(b"pqmal", &[2], 35), b"?mal");
    }

    #[test]
    fn only_lasting_callers_are_kept_above_unknown_ones() {
        let mut program = Program::new();
        for time in 1..40 {
            program.read(if time % 2 == 0 { b"msa" } else { b"msb" }, time * SEPARATE_READS_NS);
        }
        assert_eq!(program.sample(b"mscde", &[], 38 * SEPARATE_READS_NS), b"ms?e");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn no_call_is_invented(
            chains in prop::collection::vec(prop::collection::vec(b'a'..b'h', 1..7), 2..12),
            anchors in prop::collection::vec(0..6usize, 0..3),
        ) {
            let mut program = Program::new();
            for (time, chain) in (1..).zip(&chains[1..]) {
                program.read(chain, time);
            }
            let answer = program.sample(&chains[0], &anchors, 5);
            prop_assert_eq!(answer.last(), chains[0].last());
            for pair in answer.windows(2).filter(|pair| !pair.contains(&b'?')) {
                prop_assert!(chains[1..].iter().any(|chain| chain.windows(2).any(|seen| seen == pair)));
            }
            prop_assert!(!program.sample(&chains[1], &anchors, 5).contains(&b'?'));
        }
    }
}
