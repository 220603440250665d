//! The executable mappings of one process.
//!
//! The kernel reports no unmapping, so a mapping stands until another covers it.

use std::ops::Range;
use std::sync::Arc;

use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_unwind::{Arch, Binary, Code, Cursor, End, Followed, Rule, Way, is_planted};
use farprof_wire::Frame;

use crate::rules::Rules;
use crate::{LoadedModule, MappedFile};

/// For an offset among trampolines: the address in their module that it stands for, and how many
/// more bytes are on the stack than there.
pub type Origin = Arc<dyn Fn(u64) -> Option<(ElfAddr, u32)> + Send + Sync>;

#[derive(Clone)]
struct Mapping {
    start: ProcessAddr,
    end: ProcessAddr,
    /// What to add to a process address to get the module's.
    bias: u64,
    module: Arc<LoadedModule>,
    /// Set for trampolines, whose `bias` gives the offset to ask it about.
    origin: Option<Origin>,
}

/// Sorted, with no overlap. A forked child shares its parent's list until either changes it.
#[derive(Clone, Default)]
pub struct AddressSpace(Arc<Vec<Mapping>>);

/// What a second look at the last frames of a walk has found.
pub(crate) enum Review {
    Sound,
    /// A table is now in doubt, so a new walk may go further.
    Doubted,
    /// The frame with this index is a fiber's first. Those after it are garbage.
    Entry(usize, Frame),
}

impl AddressSpace {
    pub fn map(&mut self, mapped: &MappedFile, module: &Arc<LoadedModule>) {
        let (start, offset) = (mapped.start.0, mapped.offset.0);
        let end = start.saturating_add(mapped.length);
        let piece = |start, end, bias| Mapping {
            start: ProcessAddr(start),
            end: ProcessAddr(end),
            bias,
            module: module.clone(),
            origin: None,
        };
        let Some(elf) = module.elf() else {
            let bias = if mapped.is_anonymous() { 0 } else { offset.wrapping_sub(start) };
            return self.insert(piece(start, end, bias));
        };
        // A mapping is padded to pages, so it may start in another segment, or span several.
        self.clear(ProcessAddr(start), ProcessAddr(end));
        for segment in elf.segments.iter().filter(|segment| segment.executable) {
            let first = segment.offset.0.max(offset);
            let last =
                segment.offset.0.saturating_add(segment.file_size).min(offset.saturating_add(end - start));
            if first < last {
                let at = start + (first - offset);
                let address = segment.address.0.wrapping_add(first - segment.offset.0);
                self.insert(piece(at, at + (last - first), address.wrapping_sub(at)));
            }
        }
    }

    pub(crate) fn map_trampolines(
        &mut self,
        mapped: &MappedFile,
        module: &Arc<LoadedModule>,
        origin: Origin,
    ) {
        let (start, end) = (mapped.start, ProcessAddr(mapped.start.0.saturating_add(mapped.length)));
        self.insert(Mapping {
            start,
            end,
            bias: start.0.wrapping_neg(),
            module: module.clone(),
            origin: Some(origin),
        });
    }

    pub fn is_trampoline(&self, address: ProcessAddr) -> bool {
        mapping_at(&self.0, address.0).is_some_and(|mapping| mapping.origin.is_some())
    }

    fn insert(&mut self, mapping: Mapping) {
        if mapping.start < mapping.end {
            let index = self.clear(mapping.start, mapping.end);
            Arc::make_mut(&mut self.0).insert(index, mapping);
        }
    }

    /// Removes a range, and gives the index of the gap.
    fn clear(&mut self, start: ProcessAddr, end: ProcessAddr) -> usize {
        let first = self.0.partition_point(|mapping| mapping.end <= start);
        let last = self.0.partition_point(|mapping| mapping.start < end);
        if first >= last {
            return first;
        }
        let (low, high) = (&self.0[first], &self.0[last - 1]);
        let below = (low.start < start).then(|| Mapping { end: start, ..low.clone() });
        let above = (high.end > end).then(|| Mapping { start: end, ..high.clone() });
        let gap = first + usize::from(below.is_some());
        Arc::make_mut(&mut self.0).splice(first..last, below.into_iter().chain(above));
        gap
    }

    /// The module at `address`, and the address within it.
    pub fn find(&self, address: ProcessAddr) -> Option<(&Arc<LoadedModule>, ElfAddr)> {
        mapping_at(&self.0, address.0)
            .and_then(|mapping| mapping.find(address.0))
            .map(|(module, address, _)| (module, address))
    }

    /// The lowest address of `range` that is in a module, with that module and its address there.
    pub fn first_within(
        &self,
        range: Range<ProcessAddr>,
    ) -> Option<(ProcessAddr, &Arc<LoadedModule>, ElfAddr)> {
        let first = self.0.get(self.0.partition_point(|mapping| mapping.end <= range.start))?;
        let start = first.start.max(range.start);
        (start < range.end && first.origin.is_none())
            .then(|| (start, &first.module, first.address_of(start.0)))
    }

    /// Each piece's start, with its module and the module's address there.
    pub fn modules(&self) -> impl Iterator<Item = (ProcessAddr, &Arc<LoadedModule>, ElfAddr)> {
        self.0
            .iter()
            .filter(|mapping| mapping.origin.is_none())
            .map(|mapping| (mapping.start, &mapping.module, mapping.address_of(mapping.start.0)))
    }

    /// Whether a thread that is at `pc` runs 32-bit code. Generated code is as wide as the lowest file's.
    pub(crate) fn is_narrow(&self, pc: u64) -> bool {
        let mut files = mapping_at(&self.0, pc)
            .into_iter()
            .chain(self.0.iter())
            .filter_map(|mapping| mapping.module.elf());
        files.next().is_some_and(|elf| Arch::of(elf.machine).is_some_and(|arch| arch.word_bytes() < 8))
    }

    pub(crate) fn code<'a>(&'a self, arch: Arch, rules: &'a mut Rules) -> SpaceCode<'a> {
        SpaceCode { arch, mappings: &self.0, last: None, rules }
    }
}

#[inline]
fn mapping_at(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    let index = mappings.partition_point(|mapping| mapping.end.0 <= address);
    mappings.get(index).filter(|mapping| mapping.holds(address))
}

impl Mapping {
    #[inline]
    fn holds(&self, address: u64) -> bool {
        (self.start.0..self.end.0).contains(&address)
    }

    #[inline]
    fn address_of(&self, address: u64) -> ElfAddr {
        ElfAddr(address.wrapping_add(self.bias))
    }

    /// The module, the address in it, and the bytes that a trampoline has pushed.
    #[inline]
    fn find(&self, address: u64) -> Option<(&Arc<LoadedModule>, ElfAddr, u32)> {
        let address = self.address_of(address);
        let (address, pushed) = match &self.origin {
            None => (address, 0),
            Some(origin) => origin(address.0)?,
        };
        Some((&self.module, address, pushed))
    }
}

/// An address space as the unwinder sees it.
pub(crate) struct SpaceCode<'a> {
    arch: Arch,
    mappings: &'a [Mapping],
    /// A caller is usually in its callee's module.
    last: Option<&'a Mapping>,
    rules: &'a mut Rules,
}

impl<'a> SpaceCode<'a> {
    #[inline]
    fn find(&mut self, address: u64) -> Option<(&'a Arc<LoadedModule>, ElfAddr, u32)> {
        let mapping =
            self.last.filter(|last| last.holds(address)).or_else(|| mapping_at(self.mappings, address))?;
        self.last = Some(mapping);
        mapping.find(address)
    }

    /// Compares the tables of `frames`, which ended a walk in an unusual way, with their instructions.
    #[cold]
    pub fn review(&mut self, frames: &[Cursor], end: End) -> Review {
        // Garbage seldom points into generated code.
        if frames.last().and_then(|last| self.find(last.address())).is_some_and(|last| last.0.elf().is_none())
        {
            return Review::Sound;
        }
        for (index, at) in frames.iter().enumerate() {
            let Some((module, address, 0)) = self.find(at.address()) else { continue };
            let rule = self.rules.at(module, address);
            let is_go = || module.tables().and_then(|tables| tables.go()?.function(address.0)).is_some();
            if !matches!(rule, Rule::Simple { .. } | Rule::General) || is_go() {
                continue;
            }
            // Its rule is that of whatever code lies before it.
            if index > 0
                && rule != Rule::General
                && !at.interrupted
                && is_planted(self.arch, at.pc, self)
                && let Some((frame, _)) = self.locate(at.pc)
            {
                return Review::Entry(index, frame);
            }
            let is_confirmed =
                self.followed(at, Way::ToReturn).and_then(|followed| followed.confirms(self.arch, rule));
            let is_sound = is_confirmed.unwrap_or_else(|| {
                rule != Rule::General
                    && !(index + 1 == frames.len() && end == End::Unmapped)
                    && !self.followed(at, Way::FromEntry).is_some_and(|followed| followed.is_outermost())
            });
            if !is_sound && self.rules.doubt(module, address).is_some() {
                return Review::Doubted;
            }
        }
        Review::Sound
    }
}

impl Code for SpaceCode<'_> {
    type Place = Frame;

    #[inline]
    fn locate(&mut self, address: u64) -> Option<(Frame, Rule)> {
        let (module, address, pushed) = self.find(address)?;
        let mut rule = self.rules.at(module, address);
        if let Rule::Simple { from_frame_pointer: false, cfa_offset, .. } = &mut rule {
            *cfa_offset = cfa_offset.wrapping_add_unsigned(pushed);
        } else if pushed != 0 && rule == Rule::Missing {
            // It was called, and has done nothing but push.
            rule = self.arch.entry_rule(pushed as i32);
        }
        Some((Frame { module: module.id, address: address.0 }, rule))
    }

    fn binary(&mut self, address: u64) -> Option<(&dyn Binary, u64)> {
        let (module, address, _) = self.find(address)?;
        Some((module.tables()?, address.0))
    }

    fn followed(&mut self, at: &Cursor, way: Way) -> Option<Followed> {
        let (module, address, 0) = self.find(at.address())? else { return None };
        self.rules.followed(
            module,
            ElfAddr(address.0.wrapping_add((!at.interrupted).into())),
            !at.interrupted,
            way,
        )
    }
}

#[cfg(test)]
mod tests {
    use farprof_elf::FileOffset;
    use farprof_wire::ResultWriter;
    use proptest::prelude::*;

    use super::*;
    use crate::FileIdentity;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_latest_mapping_of_an_address_wins(maps in prop::collection::vec((0..60u64, 0..20u64, 0..99u64), 0..20)) {
            let (mut space, mut writer) = (AddressSpace::default(), ResultWriter::default());
            let mut expected = [None; 80];
            for (start, length, offset) in maps {
                let mapped = MappedFile {
                    start: ProcessAddr(start),
                    length,
                    offset: FileOffset(offset),
                    path: b"/lib/a.so",
                    identity: FileIdentity::Unknown,
                };
                let module = LoadedModule::new(&mapped, None, &mut writer);
                space.map(&mapped, &module);
                for step in 0..length {
                    expected[(start + step) as usize] = Some((module.id, ElfAddr(offset + step)));
                }
            }
            for (address, expected) in (0..).zip(expected) {
                let found = space.find(ProcessAddr(address)).map(|(module, address)| (module.id, address));
                prop_assert_eq!(found, expected);
            }
        }
    }
}
