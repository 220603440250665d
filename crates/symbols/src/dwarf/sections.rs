//! The DWARF sections of one file, and the units in them.

use std::cell::RefCell;
use std::sync::Arc;

use farprof_elf::{Elf, ElfError, SectionStream};
use gimli::{DebugInfo, DebugInfoOffset, Dwarf, DwarfPackage, LittleEndian, SectionId, UnitHeader};
use object::{Object, ObjectKind};

use super::Slice;
use crate::Places;
use crate::relocate::relocate;

/// Locations, macros and types are the rest, and say nothing of names or lines.
const WANTED: [SectionId; 11] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugCuIndex,
];

/// These are never read, but a package's index points into them, and is checked against them.
const PACKAGED: [SectionId; 5] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTypes,
];

pub struct Sections {
    pub elf: Arc<Elf>,
    streams: Vec<(SectionId, SectionStream)>,
    /// The bytes that its compressed sections take once they are read.
    pub inflated_size: u64,
    /// Where the units start, as far as they have been walked.
    starts: RefCell<Vec<usize>>,
}

impl Sections {
    /// `is_split` picks the sections of a `.dwo` or `.dwp` file.
    pub fn open(elf: &Arc<Elf>, is_split: bool, places: &Places) -> Result<Self, ElfError> {
        let file = elf.object()?;
        let names = WANTED
            .iter()
            .chain(PACKAGED.iter().filter(|_| is_split))
            .filter_map(|id| Some((*id, if is_split { id.dwo_name()? } else { id.name() })));
        let sections: Vec<_> = names.filter_map(|(id, name)| Some((id, elf.section(name)?))).collect();
        let compressed = sections.iter().filter(|(_, section)| section.is_compressed());
        let inflated_size = compressed.fold(0, |sum: u64, (_, section)| sum.saturating_add(section.size));
        if inflated_size > places.memory_left() {
            return Err(ElfError::TooLarge(inflated_size));
        }
        let mut streams = Vec::new();
        for (id, section) in sections {
            let mut stream = SectionStream::new(elf.clone(), section, inflated_size)?;
            if file.kind() == ObjectKind::Relocatable && !is_split {
                relocate(&file, id.name(), &mut stream);
            }
            streams.push((id, stream));
        }
        Ok(Self { elf: elf.clone(), streams, inflated_size, starts: RefCell::new(vec![0]) })
    }

    fn prefix(&self, id: SectionId, length: usize) -> Slice<'_> {
        let stream = self.streams.iter().find(|(known, _)| *known == id);
        Slice::new(stream.map_or(&[], |(_, stream)| stream.prefix(length)), LittleEndian)
    }

    /// Every section but `.debug_info`, whose units come from [`Self::header`].
    pub fn dwarf(&self) -> Dwarf<Slice<'_>> {
        let length = |id| if id == SectionId::DebugInfo { 0 } else { usize::MAX };
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(self.prefix(id, length(id))));
        dwarf
    }

    pub fn package(&self) -> gimli::Result<DwarfPackage<Slice<'_>>> {
        DwarfPackage::load(|id| Ok(self.prefix(id, usize::MAX)), Slice::new(&[], LittleEndian))
    }

    /// Where the unit that starts at `offset` ends.
    fn end_of(&self, offset: usize) -> Option<usize> {
        let info = self.prefix(SectionId::DebugInfo, offset.saturating_add(12));
        let mut rest = Slice::new(info.slice().get(offset..)?, LittleEndian);
        let (length, format) = gimli::Reader::read_initial_length(&mut rest).ok()?;
        offset.checked_add(length)?.checked_add(format.initial_length_size().into())
    }

    pub fn header(&self, offset: usize) -> gimli::Result<UnitHeader<Slice<'_>>> {
        let info = self.prefix(SectionId::DebugInfo, self.end_of(offset).unwrap_or(0));
        DebugInfo::from(info).header_from_offset(DebugInfoOffset(offset))
    }

    /// The offset of every unit.
    pub fn units(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(0), |offset| self.end_of(*offset))
            .filter(|offset| self.end_of(*offset).is_some())
    }

    /// The offset of the unit that holds the entry at `offset`.
    pub fn unit_holding(&self, offset: usize) -> Option<usize> {
        let mut starts = self.starts.borrow_mut();
        while let Some(last) = starts.last().copied().filter(|last| *last <= offset) {
            starts.push(self.end_of(last)?);
        }
        Some(starts[starts.partition_point(|start| *start <= offset) - 1])
    }
}
