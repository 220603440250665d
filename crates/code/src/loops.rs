//! The loop nesting forest, by Steensgaard's method: a loop is a strongly connected set of blocks,
//! and the loops within it are those that remain without the edges into its entries. So a loop
//! with several entries is one loop.

use crate::Block;

/// Deeper cycles count as part of the loop around them. Each level costs one pass over its blocks.
const MAX_DEPTH: u32 = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Loop {
    /// The block that it is entered at: the first, if there are several.
    pub header: usize,
    /// Sorted, with those of the loops within it.
    pub blocks: Vec<usize>,
    pub parent: Option<usize>,
    /// One for an outermost loop.
    pub depth: u32,
    pub is_innermost: bool,
}

/// Also sets each block's innermost loop.
pub fn find(blocks: &mut [Block]) -> Vec<Loop> {
    let mut predecessors = vec![Vec::new(); blocks.len()];
    for (index, block) in blocks.iter().enumerate() {
        // Padding falls into the block after it, but nothing leads to the padding.
        if index == 0 || block.is_target || !predecessors[index].is_empty() {
            block.successors.iter().for_each(|next| predecessors[*next].push(index));
        }
    }
    let (mut loops, mut search) = (Vec::<Loop>::new(), Search::new(blocks.len()));
    let mut pending: Vec<_> = outermost_cycles(blocks).into_iter().rev().map(|cycle| (cycle, None)).collect();
    while let Some((members, parent)) = pending.pop() {
        let is_entry = |block: &usize| {
            *block == 0 || predecessors[*block].iter().any(|from| members.binary_search(from).is_err())
        };
        let (entries, mut inside): (Vec<usize>, Vec<usize>) =
            members.iter().partition(|block| is_entry(block));
        let header = entries.first().copied().unwrap_or_else(|| inside.remove(0));
        let depth = parent.map_or(1, |parent: usize| loops[parent].depth + 1);
        let inner = if depth < MAX_DEPTH { search.cycles(blocks, &inside) } else { Vec::new() };
        members.iter().for_each(|block| blocks[*block].innermost_loop = Some(loops.len()));
        let is_innermost = inner.is_empty();
        pending.extend(inner.into_iter().rev().map(|cycle| (cycle, Some(loops.len()))));
        loops.push(Loop { header, blocks: members, parent, depth, is_innermost });
    }
    loops
}

pub fn outermost_cycles(blocks: &[Block]) -> Vec<Vec<usize>> {
    Search::new(blocks.len()).cycles(blocks, &Vec::from_iter(0..blocks.len()))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    /// Not among the blocks that are searched, or in a component that is complete.
    Outside,
    Unseen,
    /// With its place on the stack.
    Open(usize),
}

/// Gabow's path-based search for strongly connected components, without recursion.
struct Search(Vec<Mark>);

impl Search {
    fn new(blocks: usize) -> Self {
        Self(vec![Mark::Outside; blocks])
    }

    /// The components among `members` that have a cycle. Both they and their blocks are sorted.
    fn cycles(&mut self, blocks: &[Block], members: &[usize]) -> Vec<Vec<usize>> {
        let marks = &mut self.0;
        members.iter().for_each(|block| marks[*block] = Mark::Unseen);
        let (mut cycles, mut open, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        // The root stands above all members, and each step has the successors that it has yet to try.
        let mut path = vec![(None, members.iter())];
        while let Some((block, successors)) = path.last_mut() {
            match successors.next().map(|next| (*next, marks[*next])) {
                Some((_, Mark::Outside)) => {}
                Some((next, Mark::Unseen)) => {
                    marks[next] = Mark::Open(open.len());
                    starts.push(open.len());
                    open.push(next);
                    path.push((Some(next), blocks[next].successors.iter()));
                }
                Some((_, Mark::Open(place))) => while starts.pop_if(|start| *start > place).is_some() {},
                None => {
                    if let Some(block) = *block
                        && let Some(start) = starts.pop_if(|start| open[*start] == block)
                    {
                        let mut component = open.split_off(start);
                        component.iter().for_each(|member| marks[*member] = Mark::Outside);
                        component.sort_unstable();
                        if component.len() > 1 || blocks[block].successors.contains(&block) {
                            cycles.push(component);
                        }
                    }
                    path.pop();
                }
            }
        }
        cycles.sort_unstable();
        cycles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph(successors: &[Vec<usize>]) -> Vec<Block> {
        let block =
            |next: &Vec<usize>| Block { successors: next.clone(), is_target: true, ..Block::default() };
        successors.iter().map(block).collect()
    }

    #[test]
    fn a_loop_with_two_entries_is_one_loop() {
        let loops = find(&mut graph(&[vec![1, 2], vec![2], vec![3], vec![3, 4], vec![1, 5], vec![]]));
        let found: Vec<_> =
            loops.iter().map(|found| (found.header, &found.blocks[..], found.depth)).collect();
        assert_eq!(found, [(1, &[1, 2, 3, 4][..], 1), (3, &[3], 2)]);
    }

    #[test]
    fn outermost_loops_are_the_blocks_that_reach_each_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let count = random.usize(1..14);
            let edges = |_| (0..random.usize(..3)).map(|_| random.usize(..count)).collect();
            let mut blocks = graph(&Vec::from_iter((0..count).map(edges)));
            let mut reach: Vec<u32> = blocks
                .iter()
                .map(|block| block.successors.iter().fold(0, |all, next| all | 1 << next))
                .collect();
            for through in 0..count {
                for from in 0..count {
                    reach[from] |= if reach[from] >> through & 1 != 0 { reach[through] } else { 0 };
                }
            }
            let loops = find(&mut blocks);
            for (a, b) in (0..count).flat_map(|a| (0..count).map(move |b| (a, b))) {
                let share = loops.iter().any(|found| found.blocks.contains(&a) && found.blocks.contains(&b));
                assert_eq!(share, reach[a] >> b & reach[b] >> a & 1 != 0);
            }
            for inner in &loops {
                let outer = inner.parent.map(|parent| &loops[parent].blocks);
                assert!(outer.is_none_or(|outer| inner.blocks.iter().all(|block| outer.contains(block))));
            }
        }
    }
}
