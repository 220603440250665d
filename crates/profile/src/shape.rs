//! The stacks of all segments merged into one tree, in which frames that a query cannot tell
//! apart are one. It holds no weights, so it is built once and serves every filter.
//!
//! Invariant: nodes are numbered in preorder, so a node's subtree is the range up to its `end`.

use std::hash::Hash;
use std::sync::{Arc, Mutex};

use farprof_wire::{Frame, StackEnd};
use rustc_hash::FxHashMap;

use crate::detail::{ADDRESS_KEYS, LINE_KEYS};
use crate::names::{CUT_STACK, FrameKey, Inlined, Location, Locator, NO_STACK};
use crate::owner::{Met, Owner, Step};
use crate::segment::Stacks;
use crate::{Error, Key, LoopMode, Profile, Query, Result, StackMode, parallel};

/// The node above the outermost frames. It is no frame itself.
pub(crate) const ROOT: u32 = 0;
/// The page's views need six. Beyond [`SMALL_SHAPE`] nodes, half as many are kept.
const CACHED_SHAPES: usize = 8;
const SMALL_SHAPE: usize = 1 << 22;
/// About 2 GB while it is built.
const MAX_NODES: usize = 1 << 26;

/// What tells two frames apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Detail {
    function: bool,
    module: bool,
    file: bool,
    line: bool,
    address: bool,
    inline: bool,
    merge_unnamed: bool,
    mode: StackMode,
    block: bool,
    in_loop: bool,
    loop_mode: LoopMode,
}

impl Detail {
    pub fn new(keys: &[Key], query: &Query) -> Self {
        let [function, module, file, line, address] = Key::OF_FRAMES.map(|key| keys.contains(&key));
        let inline = !query.no_inline && (function || file || line);
        let (block, in_loop) = (keys.contains(&Key::Block), keys.contains(&Key::Loop));
        let (merge_unnamed, loop_mode) = (query.merge_unnamed, query.loop_mode);
        Self {
            function,
            module,
            file,
            line,
            address,
            inline,
            merge_unnamed,
            block,
            in_loop,
            loop_mode,
            mode: query.stack_mode,
        }
    }

    fn keep(self, location: Location) -> Location {
        Location {
            function: location.function.filter(|_| self.function),
            module: location.module.filter(|_| self.module),
            kind: location.kind.filter(|_| self.module),
            file: location.file.filter(|_| self.file),
            line: if self.line { location.line } else { 0 },
            address: location.address.filter(|_| self.address),
            inlined: location.inlined && self.address && self.function,
            start_line: if self.address && self.function { location.start_line } else { 0 },
            unnamed: false,
            block: location.block.filter(|_| self.block),
            in_loop: location.in_loop.filter(|_| self.in_loop),
        }
    }
}

pub(crate) struct Shape {
    pub locations: Vec<Location>,
    /// For each node: an index into `locations`, its parent, and the node after its subtree.
    pub location: Vec<u32>,
    pub parent: Vec<u32>,
    pub end: Vec<u32>,
    /// For each segment, the node of each of its stacks.
    pub nodes: Vec<Vec<u32>>,
}

impl Shape {
    pub fn root() -> Self {
        Self {
            locations: Vec::new(),
            location: vec![u32::MAX],
            parent: vec![ROOT],
            end: vec![1],
            nodes: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.parent.len()
    }

    pub fn children(&self, node: u32) -> impl Iterator<Item = u32> {
        let within = move |child: u32| (child < self.end[node as usize]).then_some(child);
        std::iter::successors(within(node + 1), move |&child| within(self.end[child as usize]))
    }
}

/// The latest comes first. Each is locked while it is built, so that queries that come together build it once.
pub(crate) type ShapeCache = Mutex<Vec<(Detail, Arc<Mutex<Option<Arc<Shape>>>>)>>;

impl Profile {
    pub(crate) fn shape(&self, detail: Detail) -> Result<Arc<Shape>> {
        let cache = || self.shapes.lock().expect("no panic holds this lock");
        let slot = {
            let mut cache = cache();
            let known = cache.iter().position(|cached| cached.0 == detail).map(|place| cache.remove(place));
            cache.insert(0, known.unwrap_or((detail, Arc::default())));
            cache[0].1.clone()
        };
        let mut slot = slot.lock().expect("no panic holds this lock");
        let shape = match &*slot {
            Some(shape) => shape.clone(),
            None => slot.insert(Arc::new(self.build_shape(detail)?)).clone(),
        };
        cache().truncate(if shape.len() > SMALL_SHAPE { CACHED_SHAPES / 2 } else { CACHED_SHAPES });
        Ok(shape)
    }

    /// Does ahead of time what the first table, tree or listing of each kind would have to.
    pub fn prepare(&self) -> Result<()> {
        let query = Query::default();
        if self.weigh(&query, &[Key::Function])?.shape.len() > SMALL_SHAPE {
            return Ok(());
        }
        let rest: [&[Key]; 5] =
            [&[Key::Function, Key::Module], &LINE_KEYS, &Key::OF_FRAMES, &ADDRESS_KEYS, &[Key::Module]];
        rest.into_iter().try_for_each(|keys| self.shape(Detail::new(keys, &query)).map(drop))
    }

    fn build_shape(&self, detail: Detail) -> Result<Shape> {
        const FRAMES_A_JOB: usize = 8192;
        let inlined = if detail.inline { Inlined::All } else { Inlined::None };
        let has_loops = detail.in_loop || detail.loop_mode != LoopMode::FunctionOnly;
        let mut builder = Builder::new(self, detail);
        let mut nodes = Vec::new();
        for segments in self.segments.chunks(parallel::MAX_WORKERS) {
            let stacks = parallel::map(segments, |segment| segment.stacks(self))?;
            for (segment, stacks) in segments.iter().zip(stacks) {
                // Most of a long recording's frames come again in each segment.
                let mut new_frames = Vec::new();
                let number = |frame: &Frame| {
                    let next = builder.frames.len() as u32;
                    *builder.frames.entry(self.frame_key(segment, *frame)).or_insert_with(|| {
                        new_frames.push(*frame);
                        next
                    })
                };
                let numbers: Vec<u32> = stacks.frames.iter().map(number).collect();
                let jobs: Vec<_> = new_frames.chunks(FRAMES_A_JOB).collect();
                let located = parallel::map(&jobs, |frames| {
                    let (mut locator, mut located) = (Locator::new(self), Located::default());
                    locator.merge_unnamed = detail.merge_unnamed;
                    let mut steps = Vec::new();
                    for frame in *frames {
                        locator.locate(segment, *frame, inlined, |location| steps.push(location));
                        if has_loops || detail.block {
                            self.add_loops(&mut steps, detail.loop_mode, has_loops);
                        }
                        for location in steps.drain(..) {
                            if detail.mode != StackMode::All {
                                located.owners.push(self.owner_of(&self.names.place(&location)));
                            }
                            located.ids.push(located.distinct.id(detail.keep(location)));
                        }
                        located.ends.push(located.ids.len());
                    }
                    Ok(located)
                })?;
                nodes.push(builder.add(&stacks, &numbers, located)?);
            }
        }
        Ok(builder.finish(nodes))
    }
}

/// Numbers values in the order first seen.
pub struct Numbering<T> {
    pub values: Vec<T>,
    ids: FxHashMap<T, u32>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { values: Vec::new(), ids: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    pub fn id(&mut self, value: T) -> u32 {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}

/// The locations of some frames, one frame after another.
#[derive(Default)]
struct Located {
    distinct: Numbering<Location>,
    ids: Vec<u32>,
    /// For each of `ids`, unless all frames are shown.
    owners: Vec<Owner>,
    ends: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Node {
    location: u32,
    parent: u32,
    /// Most nodes have one child, which spares them the hash table.
    first_child: u32,
}

struct Builder {
    locations: Numbering<Location>,
    /// Frame number `n` has the locations from `bounds[n]` to `bounds[n + 1]` of `steps`.
    frames: FxHashMap<FrameKey, u32>,
    steps: Vec<u32>,
    owners: Vec<Owner>,
    mode: StackMode,
    bounds: Vec<usize>,
    nodes: Vec<Node>,
    other_children: FxHashMap<(u32, u32), u32>,
    /// Without functions, a call within one module or file is no step.
    merge_repeats: bool,
    cut: u32,
    empty: u32,
}

impl Builder {
    fn new(profile: &Profile, detail: Detail) -> Self {
        let mut builder = Self {
            locations: Numbering::default(),
            frames: FxHashMap::default(),
            steps: Vec::new(),
            owners: Vec::new(),
            mode: detail.mode,
            bounds: vec![0],
            nodes: vec![Node { location: u32::MAX, parent: ROOT, first_child: ROOT }],
            other_children: FxHashMap::default(),
            merge_repeats: !detail.function,
            cut: ROOT,
            empty: ROOT,
        };
        let empty = if detail.loop_mode == LoopMode::LoopOnly { "[Outside any loop]" } else { NO_STACK };
        [builder.cut, builder.empty] = [CUT_STACK, empty].map(|name| {
            let location = builder.locations.id(detail.keep(profile.names.marker(name)));
            builder.child(ROOT, location)
        });
        builder
    }

    #[inline]
    fn child(&mut self, parent: u32, location: u32) -> u32 {
        let (new, node) = (self.nodes.len() as u32, self.nodes[parent as usize]);
        let child = if self.merge_repeats && node.location == location {
            parent
        } else if node.first_child == ROOT {
            self.nodes[parent as usize].first_child = new;
            new
        } else if self.nodes[node.first_child as usize].location == location {
            node.first_child
        } else {
            *self.other_children.entry((parent, location)).or_insert(new)
        };
        if child == new {
            self.nodes.push(Node { location, parent, first_child: ROOT });
        }
        child
    }

    /// `numbers` are those of the segment's frames, and `located` has the frames that are new.
    fn add(&mut self, stacks: &Stacks, numbers: &[u32], located: Vec<Located>) -> Result<Vec<u32>> {
        for part in located {
            let ids: Vec<_> =
                part.distinct.values.into_iter().map(|location| self.locations.id(location)).collect();
            self.bounds.extend(part.ends.iter().map(|end| self.steps.len() + end));
            self.steps.extend(part.ids.iter().map(|&id| ids[id as usize]));
            self.owners.extend(part.owners);
        }
        let mut nodes = Vec::with_capacity(StackEnd::ROOTS as usize + stacks.nodes.len());
        nodes.extend((0..StackEnd::ROOTS as usize).map(|root| match StackEnd::ALL.get(root) {
            Some(StackEnd::Complete | StackEnd::Unstated | StackEnd::Entry) => ROOT,
            _ => self.cut,
        }));
        // For each stack, what its frames were, and the node above the outermost one.
        let mut walks: Vec<_> = nodes.iter().map(|root| (Met::NothingShown, *root)).collect();
        for stack in &stacks.nodes {
            if self.nodes.len() > MAX_NODES {
                return Err(Error::TooManyStacks(MAX_NODES));
            }
            let frame = numbers[stack.frame.0 as usize] as usize;
            let depth = if stack.parent == StackEnd::Entry.root() { 1 } else { usize::MAX };
            let steps = (self.bounds[frame]..self.bounds[frame + 1]).take(depth);
            let caller = nodes[stack.parent.0 as usize];
            if self.mode == StackMode::All {
                nodes.push(steps.fold(caller, |node, step| self.child(node, self.steps[step])));
                continue;
            }
            let (mut met, root) = walks[stack.parent.0 as usize];
            nodes.push(steps.fold(caller, |node, step| match self.mode.step(&mut met, self.owners[step]) {
                Step::Keep => self.child(node, self.steps[step]),
                Step::Skip => node,
                Step::Restart => self.child(root, self.steps[step]),
            }));
            walks.push((met, root));
        }
        nodes.iter_mut().filter(|node| **node == ROOT).for_each(|node| *node = self.empty);
        Ok(nodes)
    }

    /// Renumbers the nodes in preorder. Parents come before their children both before and after.
    fn finish(self, mut segment_nodes: Vec<Vec<u32>>) -> Shape {
        let Self { locations, nodes, other_children, frames, .. } = self;
        drop((other_children, frames));
        let mut sizes = vec![1_u32; nodes.len()];
        for (index, node) in nodes.iter().enumerate().skip(1).rev() {
            sizes[node.parent as usize] += sizes[index];
        }
        let [mut location, mut parent, mut end, mut numbers] = [(); 4].map(|()| vec![0; nodes.len()]);
        (location[0], end[0], sizes[0]) = (u32::MAX, nodes.len() as u32, 1);
        for (index, node) in nodes.iter().enumerate().skip(1) {
            // A placed node's size is not needed again, so its slot holds its next child's number.
            let (number, size) = (sizes[node.parent as usize], sizes[index]);
            sizes[node.parent as usize] += size;
            (numbers[index], sizes[index]) = (number, number + 1);
            location[number as usize] = node.location;
            parent[number as usize] = numbers[node.parent as usize];
            end[number as usize] = number + size;
        }
        segment_nodes.iter_mut().flatten().for_each(|node| *node = numbers[*node as usize]);
        Shape { locations: locations.values, location, parent, end, nodes: segment_nodes }
    }
}
