//! The stacks of one process. A block outlives the segment that it was allocated in, so these
//! ids are our own, and each becomes one of the segment's when a row needs it.

use crate::sink::Sink;
use farprof_wire::{Frame, ModuleId, StackEnd, StackId};
use rustc_hash::FxHashMap;

/// The first few are the empty stacks, one for each end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Node(u32);

impl Node {
    pub fn root(end: StackEnd) -> Self {
        Self(end.root().0)
    }
}

struct Entry {
    parent: Node,
    frame: Frame,
    /// Its id in the segment with this number.
    written: (u32, StackId),
}

#[derive(Default)]
pub struct Stacks {
    entries: Vec<Entry>,
    nodes: FxHashMap<(Node, ModuleId, u64), Node>,
}

impl Stacks {
    #[inline]
    pub fn push(&mut self, parent: Node, frame: Frame) -> Node {
        *self.nodes.entry((parent, frame.module, frame.address)).or_insert_with(|| {
            self.entries.push(Entry { parent, frame, written: (u32::MAX, StackId(0)) });
            Node(StackEnd::ROOTS + self.entries.len() as u32 - 1)
        })
    }

    fn index(node: Node) -> Option<usize> {
        node.0.checked_sub(StackEnd::ROOTS).map(|index| index as usize)
    }

    pub fn innermost(&self, node: Node) -> Option<Frame> {
        self.outwards(node).next()
    }

    pub fn outwards(&self, node: Node) -> impl Iterator<Item = Frame> {
        let indexes =
            std::iter::successors(Self::index(node), |index| Self::index(self.entries[*index].parent));
        indexes.map(|index| self.entries[index].frame)
    }

    /// Its root, and its frames from the outermost on.
    pub fn frames(&self, mut node: Node) -> (Node, Vec<Frame>) {
        let mut frames = Vec::new();
        while let Some(index) = Self::index(node) {
            frames.push(self.entries[index].frame);
            node = self.entries[index].parent;
        }
        frames.reverse();
        (node, frames)
    }

    pub fn id(&mut self, mut node: Node, sink: &mut Sink) -> StackId {
        let (segment, mut unwritten) = (sink.segment(), Vec::new());
        let known = loop {
            let Some(index) = Self::index(node) else { break StackId(node.0) };
            match self.entries[index] {
                Entry { written: (own, id), .. } if own == segment => break id,
                Entry { parent, .. } => node = parent,
            }
            unwritten.push(index);
        };
        unwritten.into_iter().rev().fold(known, |callers, index| {
            let entry = &mut self.entries[index];
            entry.written = (segment, sink.push_frame(callers, entry.frame));
            entry.written.1
        })
    }
}
