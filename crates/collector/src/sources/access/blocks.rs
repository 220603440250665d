//! The live blocks of each process, as they were at a given time.
//!
//! The shim's records come ahead of the samples, and an address can be used again in between. So changes wait
//! here until the samples have caught up with them.

use std::collections::VecDeque;
use std::rc::Rc;

use farprof_access::Ranges;
use farprof_wire::access::{HEAP, MMAP};
use rustc_hash::FxHashMap;

use crate::preloaded::stacks::Node;

/// Blocks up to this size are found by trying each start that they could have. That keeps the many changes
/// quick, at the cost of the few look-ups.
const SMALL_BYTES: u64 = 512;
const ALIGNMENT: u64 = 8;
/// So many fit in a table of 68 MB.
pub const MAX_SMALL_BLOCKS: usize = 3_500_000;
/// The time of a change that came with none.
pub const UNTIMED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub enum Kind {
    Allocate(Node),
    Free,
    Map(Node),
    Unmap,
}

pub struct Change {
    pub time: u64,
    pub pid: u32,
    pub kind: Kind,
    pub start: u64,
    pub size: u64,
}

#[derive(Clone, Default)]
struct Heap {
    /// The size and the stack of each, by its start.
    small: FxHashMap<u64, (u32, Node)>,
    large: Ranges<Node>,
    mapped: Ranges<Node>,
}

#[derive(Default)]
pub struct Blocks {
    /// A forked child shares its parent's until either changes it.
    heaps: FxHashMap<u32, Rc<Heap>>,
    changes: VecDeque<Change>,
    pub has_left_out: bool,
}

impl Blocks {
    pub fn push(&mut self, change: Change) {
        self.changes.push_back(change);
    }

    /// Gives each of the last `count` changes that lacks a time the latest that it can have. So a block lasts
    /// until the next is allocated, and none is ever taken for the one that follows it.
    pub fn fill_in_times(&mut self, count: usize, mut latest: u64) {
        for change in self.changes.iter_mut().rev().take(count) {
            latest = latest.min(change.time);
            change.time = latest;
        }
    }

    pub fn advance_to(&mut self, time: u64) {
        while let Some(Change { pid, kind, start, size, .. }) =
            self.changes.pop_front_if(|next| next.time <= time)
        {
            let (heap, range) =
                (Rc::make_mut(self.heaps.entry(pid).or_default()), start..start.saturating_add(size));
            match kind {
                Kind::Allocate(stack) if size > SMALL_BYTES => heap.large.set(range, Some(stack)),
                Kind::Allocate(_) if heap.small.len() >= MAX_SMALL_BLOCKS => self.has_left_out = true,
                Kind::Allocate(stack) => _ = heap.small.insert(start, (size as u32, stack)),
                Kind::Free if heap.small.remove(&start).is_some() => {}
                Kind::Free => heap.large.remove(start),
                Kind::Map(stack) => heap.mapped.set(range, Some(stack)),
                Kind::Unmap => heap.mapped.set(range, None),
            }
        }
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        self.heaps.insert(child, self.heaps.get(&parent).cloned().unwrap_or_default());
    }

    pub fn retain(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.heaps.retain(|pid, _| is_kept(*pid));
    }

    pub fn forget(&mut self, pid: u32) {
        self.heaps.remove(&pid);
    }

    /// The start, the kind and the stack of the one that has `address`.
    pub fn find(&self, pid: u32, address: u64) -> Option<(u64, &'static str, Node)> {
        let heap = self.heaps.get(&pid)?;
        let among = |ranges: &Ranges<Node>, kind| {
            ranges.get(address).map(|(range, stack)| (range.start, kind, *stack))
        };
        let small = || {
            let mut starts =
                (0..SMALL_BYTES / ALIGNMENT).map_while(|back| (address / ALIGNMENT).checked_sub(back));
            let (start, (size, stack)) =
                starts.find_map(|start| heap.small.get_key_value(&(start * ALIGNMENT)))?;
            (address - start < u64::from(*size)).then_some((*start, HEAP, *stack))
        };
        among(&heap.large, HEAP).or_else(small).or_else(|| among(&heap.mapped, MMAP))
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::StackEnd;

    use super::*;

    #[test]
    fn an_address_that_is_used_again_has_the_block_of_its_time() {
        let [first, second] = [StackEnd::Complete, StackEnd::NotUnwound].map(Node::root);
        for size in [40, SMALL_BYTES, 5000] {
            let mut blocks = Blocks::default();
            let changes = [
                (10, Kind::Allocate(first)),
                (UNTIMED, Kind::Free),
                (30, Kind::Allocate(second)),
                (UNTIMED, Kind::Free),
            ];
            changes
                .into_iter()
                .for_each(|(time, kind)| blocks.push(Change { time, pid: 1, kind, start: 0x1000, size }));
            blocks.fill_in_times(changes.len(), 50);
            for (time, expected) in [(9, None), (29, Some(first)), (49, Some(second)), (50, None)] {
                blocks.advance_to(time);
                assert_eq!(blocks.find(1, 0x1000 + size - 1).map(|found| found.2), expected);
                assert_eq!([blocks.find(1, 0xfff), blocks.find(1, 0x1000 + size)], [None; 2]);
                if time == 29 {
                    blocks.fork(1, 2);
                }
            }
            assert_eq!(blocks.find(2, 0x1000), Some((0x1000, HEAP, first)));
        }
    }
}
