//! A segment's frames, and its stacks as a tree that grows from the outermost caller.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::columns::{Cursor, put_column, put_number, put_step};
use crate::{FormatError, FrameId, ModuleId, StackId};

/// Writers cut a deeper stack, and readers refuse one.
pub const MAX_STACK_FRAMES: usize = 1 << 14;
/// Readers refuse a segment with more. Writers start a new one long before.
pub const MAX_SEGMENT_STACKS: usize = 1 << 24;
const MAX_SEGMENT_FRAMES: usize = 1 << 21;
const MALFORMED: FormatError = FormatError::Malformed("stacks");

/// A place in a module. A caller's address lies within its call instruction, so every address
/// is looked up as it stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    pub module: ModuleId,
    pub address: u64,
}

/// Why a stack goes no further out. Each reason is the root of a tree of its own: stack ids
/// below [`StackEnd::ROOTS`] are the empty stacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum StackEnd {
    /// It reaches the thread's first frame.
    Complete,
    /// The next frame lies past the bytes copied with the sample, and could not be inferred.
    CopyExhausted,
    /// The outermost frame has neither unwind rules nor a usable frame pointer.
    NoUnwindInfo,
    /// The next return address is in no known code.
    Unmapped,
    /// The rules are malformed, or need a register that is lost.
    BadUnwindInfo,
    TooDeep,
    /// The method takes no callers for this sample.
    NotUnwound,
    /// Whether it is whole is not known or has no meaning, as in an import or for `[unsampled]`.
    Unstated,
    /// Its one frame stands for a whole function, without what is inlined at that address.
    Entry,
    /// Its callers are on another stack, such as a goroutine's, which had changed before it was read.
    OtherStack,
    /// The kernel's copy stopped at a page that was not in memory: one that was never touched or is
    /// swapped out, or any page of a process that is exiting.
    AbsentPage,
    /// The thread was in a system call, on a kernel that does not then tell its stack pointer.
    NoStackPointer,
}

impl StackEnd {
    pub const ROOTS: u32 = 16;
    pub const ALL: [Self; 12] = [
        Self::Complete,
        Self::CopyExhausted,
        Self::NoUnwindInfo,
        Self::Unmapped,
        Self::BadUnwindInfo,
        Self::TooDeep,
        Self::NotUnwound,
        Self::Unstated,
        Self::Entry,
        Self::OtherStack,
        Self::AbsentPage,
        Self::NoStackPointer,
    ];

    pub fn root(self) -> StackId {
        StackId(self as u32)
    }

    pub fn of_root(root: StackId) -> Option<Self> {
        Self::ALL.get(root.0 as usize).copied()
    }
}

/// A stack: its innermost frame on top of its callers' stack, which has a lower id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StackNode {
    pub parent: StackId,
    pub frame: FrameId,
}

/// The frames and stacks of one segment, as read so far.
#[derive(Debug, Default)]
pub struct StackTable {
    pub frames: Vec<Frame>,
    /// Stack `id` is at `id - StackEnd::ROOTS`.
    pub nodes: Vec<StackNode>,
    depths: Vec<u16>,
    /// For each context, the frames seen under it, in order.
    callees: Vec<Vec<FrameId>>,
}

/// A frame is coded by its rank among the callees seen so far under its caller's frame, since a
/// call site has few. Context zero stands for the roots.
fn context_of(caller: Option<FrameId>) -> usize {
    caller.map_or(0, |frame| frame.0 as usize + 1)
}

const NEW_FRAME: u64 = 0;
const NEW_CALLEE: u64 = 1;
const FIRST_RANK: u64 = 2;

/// The address that a new frame is coded against: a sibling is most likely in the same function.
fn neighbour(frames: &[Frame], last_sibling: Option<FrameId>, caller: Option<FrameId>) -> Frame {
    last_sibling.or(caller).map_or(Frame { module: ModuleId(0), address: 0 }, |id| frames[id.0 as usize])
}

impl StackTable {
    /// `None` for a root, or for an id that is not defined.
    #[inline]
    pub fn node(&self, stack: StackId) -> Option<StackNode> {
        self.nodes.get(stack.0.wrapping_sub(StackEnd::ROOTS) as usize).copied()
    }

    pub(crate) fn extend(&mut self, payload: &[u8]) -> Result<(), FormatError> {
        let mut cursor = Cursor(payload);
        if cursor.number()? != self.nodes.len() as u64 {
            return Err(MALFORMED);
        }
        let mut columns: [Vec<u8>; 6] = Default::default();
        for column in &mut columns {
            *column = cursor.column()?;
        }
        let [mut lengths, mut parents, mut ranks, mut known, mut modules, mut addresses] =
            columns.each_ref().map(|column| Cursor(column));
        self.callees.resize(self.frames.len() + 1, Vec::new());
        while !lengths.0.is_empty() {
            let next_id = self.nodes.len() as u32 + StackEnd::ROOTS;
            let mut parent = StackId(next_id.checked_sub(parents.small_number()?).ok_or(MALFORMED)?);
            let mut depth = match parent.0.checked_sub(StackEnd::ROOTS) {
                Some(index) => *self.depths.get(index as usize).ok_or(MALFORMED)?,
                None => StackEnd::of_root(parent).map(|_| 0).ok_or(MALFORMED)?,
            };
            for _ in 0..lengths.number()? {
                depth += 1;
                if usize::from(depth) > MAX_STACK_FRAMES
                    || self.nodes.len() >= MAX_SEGMENT_STACKS
                    || self.frames.len() >= MAX_SEGMENT_FRAMES
                {
                    return Err(FormatError::OverLimit("the depth or number of stacks"));
                }
                let caller = self.node(parent).map(|node| node.frame);
                let context = context_of(caller);
                let rank = ranks.number()?;
                let frame = match rank {
                    NEW_FRAME => {
                        let near = neighbour(&self.frames, self.callees[context].last().copied(), caller);
                        let module = ModuleId(modules.step(near.module.0.into())? as u32);
                        self.frames.push(Frame { module, address: addresses.step(near.address)? });
                        self.callees.push(Vec::new());
                        Some(FrameId(self.frames.len() as u32 - 1))
                    }
                    NEW_CALLEE => Some(FrameId(known.small_number()?)),
                    _ => self.callees[context].get((rank - FIRST_RANK) as usize).copied(),
                };
                let frame = frame.filter(|id| (id.0 as usize) < self.frames.len()).ok_or(MALFORMED)?;
                if rank < FIRST_RANK {
                    self.callees[context].push(frame);
                }
                self.nodes.push(StackNode { parent, frame });
                self.depths.push(depth);
                parent = StackId(self.nodes.len() as u32 + StackEnd::ROOTS - 1);
            }
        }
        Ok(())
    }
}

/// Stands for a stack's root and all its frames, so that a stack is found without finding each
/// of its callers first: those look-ups would each miss the CPU's caches. The chance that two
/// of a full segment's stacks share a hash is under one in a hundred million.
///
/// It is in two halves so that a table entry takes 12 bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PathHash([u32; 2]);

impl PathHash {
    #[inline]
    fn then(self, frame: Frame) -> Self {
        // Each step is one-to-one, and the constants are odd.
        let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let own = mix(mix(frame.address).wrapping_add(u64::from(frame.module.0) + 1));
        let hash = mix(mix(u64::from(self.0[0]) << 32 | u64::from(self.0[1])) ^ own);
        Self([(hash >> 32) as u32, hash as u32])
    }
}

/// Gives ids to the frames and stacks of one segment, and encodes the new ones.
#[derive(Default)]
pub(crate) struct StackInterner {
    pub frames: Vec<Frame>,
    frame_ids: FxHashMap<Frame, FrameId>,
    stack_ids: FxHashMap<PathHash, StackId>,
    /// The hash of each stack, and those of the callers of the one being looked up.
    hashes: Vec<PathHash>,
    path: Vec<PathHash>,
    /// The innermost frame of each stack.
    node_frames: Vec<FrameId>,
    pub parents: Vec<StackId>,
    encoded_stacks: usize,
    ranks: FxHashMap<(u32, FrameId), u32>,
    /// For each context, how many callees it has, and the last of them.
    callees: Vec<(u32, Option<FrameId>)>,
    encoded_frames: usize,
}

impl StackInterner {
    pub fn stacks(&self) -> usize {
        self.node_frames.len()
    }

    /// The stack of `frames`, outermost first, called from `callers`.
    #[inline]
    pub fn extend<'a, Frames>(&mut self, callers: StackId, frames: Frames) -> StackId
    where
        Frames: Iterator<Item = &'a Frame> + Clone,
    {
        let known = self.hashes.get(callers.0.wrapping_sub(StackEnd::ROOTS) as usize);
        let mut hash = known.copied().unwrap_or(PathHash([0x6a09_e667, callers.0]));
        self.path.clear();
        self.path.extend(frames.clone().map(|frame| {
            hash = hash.then(*frame);
            hash
        }));
        // Usually only the last frame or two are new.
        let mut from_leaf = self.path.iter().enumerate().rev();
        let found = from_leaf.find_map(|(index, hash)| Some((index + 1, *self.stack_ids.get(hash)?)));
        let (shared, mut stack) = found.unwrap_or((0, callers));
        for (frame, hash) in frames.zip(&self.path).skip(shared) {
            self.node_frames.push(*self.frame_ids.entry(*frame).or_insert_with(|| {
                self.frames.push(*frame);
                FrameId(self.frames.len() as u32 - 1)
            }));
            self.parents.push(stack);
            self.hashes.push(*hash);
            stack = StackId(self.node_frames.len() as u32 + StackEnd::ROOTS - 1);
            self.stack_ids.insert(*hash, stack);
        }
        stack
    }

    /// The id of the first stack that the next [`Self::take`] will define.
    pub fn first_new(&self) -> StackId {
        StackId(self.encoded_stacks as u32 + StackEnd::ROOTS)
    }

    fn frame_of(&self, stack: StackId) -> Option<FrameId> {
        self.node_frames.get(stack.0.wrapping_sub(StackEnd::ROOTS) as usize).copied()
    }

    pub fn leaf_of(&self, stack: StackId) -> Option<Frame> {
        self.frame_of(stack).map(|frame| self.frames[frame.0 as usize])
    }

    /// The frames that the next [`Self::take`] will define.
    pub fn new_frames(&self) -> &[Frame] {
        &self.frames[self.encoded_frames..]
    }

    /// Encodes the stacks made since the last call, as chains of new frames on a known stack.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        let first = std::mem::replace(&mut self.encoded_stacks, self.parents.len());
        let new_parents = self.parents[first..].to_vec();
        let mut columns: [Vec<u8>; 6] = Default::default();
        let [lengths, parents, ranks, known, modules, addresses] = &mut columns;
        self.callees.resize(self.frames.len() + 1, (0, None));
        let mut length = 0;
        for (index, &parent) in (first..).zip(&new_parents) {
            let back = index as u32 + StackEnd::ROOTS - parent.0;
            if length == 0 || back != 1 {
                if length > 0 {
                    put_number(lengths, std::mem::take(&mut length));
                }
                put_number(parents, back.into());
            }
            length += 1;

            let (frame, caller) = (self.node_frames[index], self.frame_of(parent));
            let context = context_of(caller);
            let (count, last_sibling) = self.callees[context];
            let rank = *self.ranks.entry((context as u32, frame)).or_insert(count);
            if rank < count {
                put_number(ranks, FIRST_RANK + u64::from(rank));
                continue;
            }
            self.callees[context] = (count + 1, Some(frame));
            if (frame.0 as usize) < self.encoded_frames {
                put_number(ranks, NEW_CALLEE);
                put_number(known, frame.0.into());
            } else {
                let (near, new) =
                    (neighbour(&self.frames, last_sibling, caller), self.frames[frame.0 as usize]);
                put_number(ranks, NEW_FRAME);
                put_step(modules, near.module.0.into(), new.module.0.into());
                put_step(addresses, near.address, new.address);
                self.encoded_frames += 1;
            }
        }
        (length > 0).then(|| put_number(lengths, length))?;

        let mut out = Vec::new();
        put_number(&mut out, first as u64);
        for column in &columns {
            put_column(&mut out, column);
        }
        Some(out)
    }
}
