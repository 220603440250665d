//! Walks user stacks in an address space. Each thread of ours that unwinds has one.

use farprof_unwind::{Binary, Code, Cursor, End, Followed, Memory, Registers, Rule, StackCopy, Walker, Way};
use farprof_wire::{Frame, StackEnd};

use crate::AddressSpace;
use crate::holes;
use crate::rules::Rules;
use crate::space::Review;

pub(crate) const MAX_PRELOADED_FRAMES: usize = 128;
/// A wrong table leads to garbage, which ends a walk within so many frames.
const REVIEWED_FRAMES: usize = 4;
/// A signal handler that is further than this from the code that it interrupted runs on a `sigaltstack`.
const MAX_SIGNAL_FRAME_BYTES: u64 = 64 << 10;

pub(crate) struct Unwinder {
    pub walker: Walker,
    /// The frame of a thread that runs outside all known code.
    pub unknown: Frame,
    rules: Rules,
}

/// Where a walk appends its frames, innermost first, and a cursor for each that it can go on from.
pub(crate) struct Trail<'a> {
    pub frames: &'a mut Vec<Frame>,
    pub cursors: &'a mut Vec<Cursor>,
}

#[derive(Clone, Copy)]
pub(crate) struct CopyEnd {
    pub end: StackEnd,
    /// The address of the word that the copy lacked, if that is why the stack ended.
    pub missed: Option<u64>,
}

/// A stack copy that remembers the last word asked for beyond it.
struct WatchedCopy<'a> {
    copy: StackCopy<'a>,
    missed: Option<u64>,
}

impl Memory for WatchedCopy<'_> {
    #[inline]
    fn word(&mut self, address: u64) -> Option<u64> {
        let word = self.copy.word(address);
        if word.is_none() {
            self.missed = Some(address);
        }
        word
    }
}

struct WithRules<'a, C> {
    code: C,
    rule_at: &'a dyn Fn(u64) -> Option<Rule>,
}

impl<C: Code> Code for WithRules<'_, C> {
    type Place = C::Place;

    fn locate(&mut self, address: u64) -> Option<(C::Place, Rule)> {
        let (place, rule) = self.code.locate(address)?;
        Some((place, if rule == Rule::Missing { (self.rule_at)(address).unwrap_or(rule) } else { rule }))
    }

    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)> {
        self.code.binary(address)
    }

    fn followed(&mut self, at: &Cursor, way: Way) -> Option<Followed> {
        self.code.followed(at, way)
    }
}

fn stack_end(end: End) -> StackEnd {
    match end {
        End::Complete | End::Entry => StackEnd::Complete,
        End::OutOfStack => StackEnd::CopyExhausted,
        End::NoUnwindInfo => StackEnd::NoUnwindInfo,
        End::Unmapped => StackEnd::Unmapped,
        End::BadUnwindInfo => StackEnd::BadUnwindInfo,
        End::TooDeep => StackEnd::TooDeep,
    }
}

/// A copy is in no cache yet, and a walk would wait for each word in turn. These loads overlap.
/// `frames` are the stack pointers of the thread's last stack, most of which the next one shares.
pub(crate) fn preload(mut copy: StackCopy, frames: impl Iterator<Item = u64>) {
    let words = frames.take(MAX_PRELOADED_FRAMES).filter_map(|sp| copy.word(sp.wrapping_sub(8)));
    std::hint::black_box(words.fold(0, |all, word| all ^ word));
}

impl Unwinder {
    pub fn new(walker: Walker, unknown: Frame) -> Self {
        Self { walker, unknown, rules: Rules::default() }
    }

    /// `bytes` start at the stack pointer.
    pub fn copy_of<'a>(&self, registers: &Registers, bytes: &'a [u8]) -> StackCopy<'a> {
        StackCopy { start: registers.get(self.walker.arch.stack_pointer()).unwrap_or(0), bytes }
    }

    pub fn walk_copy(
        &mut self,
        space: Option<&AddressSpace>,
        registers: &Registers,
        copy: StackCopy,
        Trail { frames, cursors }: Trail,
    ) -> CopyEnd {
        let mut memory = WatchedCopy { copy, missed: None };
        let first = cursors.len();
        let end = self.walk(space, registers, &mut memory, Trail { frames, cursors });
        let missed = memory.missed.filter(|missed| end == StackEnd::CopyExhausted && *missed >= copy.start);
        let is_hole = missed.is_some_and(|missed| holes::is_hole(copy, missed));
        let end = match cursors[first..] {
            [.., handler, last]
                if end == StackEnd::CopyExhausted
                    && last.interrupted
                    && last.sp.wrapping_sub(handler.sp) > MAX_SIGNAL_FRAME_BYTES =>
            {
                StackEnd::OtherStack
            }
            _ if is_hole => StackEnd::AbsentPage,
            _ => end,
        };
        CopyEnd { end, missed }
    }

    /// The walker for a thread that is at `pc` and `sp`, if it runs 32-bit code. With it come the holders of
    /// its registers.
    #[inline]
    fn narrow(&self, space: &AddressSpace, pc: u64, sp: u64) -> Option<(Walker, &'static [u16])> {
        let (arch, holders) =
            self.walker.arch.narrow().filter(|_| (pc | sp) >> 32 == 0 && space.is_narrow(pc))?;
        Some((Walker::new(arch, self.walker.max_frames), holders))
    }

    #[inline]
    fn narrowed(&self, space: &AddressSpace, registers: &Registers) -> Option<(Walker, Registers)> {
        let arch = self.walker.arch;
        let (walker, holders) =
            self.narrow(space, registers.get(arch.program_counter())?, registers.get(arch.stack_pointer())?)?;
        Some((walker, registers.narrowed(holders)))
    }

    pub fn walk(
        &mut self,
        space: Option<&AddressSpace>,
        registers: &Registers,
        memory: &mut impl Memory,
        Trail { frames, cursors }: Trail,
    ) -> StackEnd {
        let (first_frame, first) = (frames.len(), cursors.len());
        let end = space.map_or(End::Unmapped, |space| {
            let narrow = self.narrowed(space, registers);
            let (walker, registers) =
                narrow.as_ref().map_or((self.walker, registers), |narrow| (narrow.0, &narrow.1));
            let code = &mut space.code(walker.arch, &mut self.rules);
            // Each turn but the last puts another function in doubt.
            let end = loop {
                let end = walker.walk(registers, code, memory, |frame, cursor| {
                    frames.push(frame);
                    cursors.push(*cursor);
                });
                let reviewed = first.max(cursors.len().saturating_sub(REVIEWED_FRAMES));
                // A long stack that outgrows its copy is no sign of a fault.
                if matches!(end, End::Complete | End::TooDeep) || end == End::OutOfStack && reviewed > first {
                    break end;
                }
                let (kept, entry) = match code.review(&cursors[reviewed..], end) {
                    Review::Sound => break end,
                    Review::Doubted => (first, None),
                    Review::Entry(index, frame) => (reviewed + index + 1, Some(frame)),
                };
                cursors.truncate(kept);
                frames.truncate(first_frame + kept - first);
                if let Some((last, entry)) = frames.last_mut().zip(entry) {
                    *last = entry;
                    break End::Entry;
                }
            };
            let has_link = registers.get(walker.arch.return_address()).is_some();
            let ([leaf], false) = (&cursors[first..], has_link) else { return end };
            walker.past_lost_caller(leaf, code, memory).map_or(end, |outer| {
                frames.push(self.unknown);
                walker.resume(outer, code, memory, |frame, _| frames.push(frame))
            })
        });
        stack_end(end)
    }

    /// `rule_at` is asked about code that has no rule of its own.
    pub fn walk_with(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        memory: &mut impl Memory,
        Trail { frames, cursors }: Trail,
        rule_at: &dyn Fn(u64) -> Option<Rule>,
    ) -> StackEnd {
        let (walker, registers) = &self.narrowed(space, registers).unwrap_or((self.walker, *registers));
        let code = &mut WithRules { code: space.code(walker.arch, &mut self.rules), rule_at };
        stack_end(walker.walk(registers, code, memory, |frame, cursor| {
            frames.push(frame);
            cursors.push(*cursor);
        }))
    }

    /// See [`crate::Walked::resume_until`].
    pub fn resume_until(
        &mut self,
        space: &AddressSpace,
        from: Cursor,
        memory: &mut impl Memory,
        frames: &mut Vec<Frame>,
        is_own: &dyn Fn(u64) -> bool,
    ) -> Result<Cursor, StackEnd> {
        let rule_at = &|address| is_own(address).then_some(Rule::Root);
        let code = &mut WithRules { code: space.code(self.walker.arch, &mut self.rules), rule_at };
        let mut own = None;
        let end = self.walker.resume(from, code, memory, |frame, cursor| {
            if is_own(cursor.address()) {
                own = Some(*cursor);
            } else {
                frames.push(frame);
            }
        });
        own.ok_or(stack_end(end))
    }

    /// The callers of `anchor` as they are now, if they reach the root.
    pub fn callers_of(
        &mut self,
        anchor: Cursor,
        space: &AddressSpace,
        memory: &mut impl Memory,
    ) -> Option<Vec<Frame>> {
        let walker = self.narrow(space, anchor.pc, anchor.sp).map_or(self.walker, |narrow| narrow.0);
        let (mut frames, code) = (Vec::new(), &mut space.code(walker.arch, &mut self.rules));
        let end = walker.resume(anchor, code, memory, |frame, _| frames.push(frame));
        // Memory that a returned frame left behind often holds a zero, which would pass for the root.
        (matches!(end, End::Complete | End::Entry) && frames.len() > 1).then(|| frames.split_off(1))
    }
}
