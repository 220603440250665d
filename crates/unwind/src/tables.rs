//! Finds the row of call frame information for an address, in `.eh_frame` or `.debug_frame`.

use core::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian, Register,
    RegisterRule, UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow,
};

use crate::Arch;

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub(crate) type Row = UnwindTableRow<usize, OnStack>;
type Entry<'a> = FrameDescriptionEntry<Bytes<'a>>;

/// Room for rows without an allocator.
pub(crate) struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 40];
    type Stack = [Row; 4];
}

/// A program or library. Its addresses are those of [`Tables`].
pub trait Binary {
    fn tables(&self) -> Tables<'_>;
    /// The bytes from `address` to the end of its segment.
    fn bytes_from(&self, address: u64) -> Option<&[u8]>;
    fn entry(&self) -> u64;
    /// All of `.ARM.exidx`, and no more.
    fn exidx(&self) -> Placed<'_> {
        Placed::default()
    }
}

/// A section's bytes and its address.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placed<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
}

impl<'a> Placed<'a> {
    /// Empty if `address` is outside.
    pub fn bytes_from(self, address: u64) -> &'a [u8] {
        let offset = usize::try_from(address.wrapping_sub(self.address)).ok();
        offset.and_then(|offset| self.bytes.get(offset..)).unwrap_or_default()
    }

    /// Empty if `address` is outside.
    pub(crate) fn bytes_before(self, address: u64) -> &'a [u8] {
        let offset = usize::try_from(address.wrapping_sub(self.address)).ok();
        offset.and_then(|offset| self.bytes.get(..offset)).unwrap_or_default()
    }

    /// Reads `.eh_frame_hdr` in the layout that every linker writes. Gives `.eh_frame`'s address,
    /// and the sorted pairs of function and entry, both relative to the header.
    pub fn search_table(self) -> Option<(u64, &'a [[u8; 8]])> {
        let [1, 0x1b, 0x03, 0x3b, p0, p1, p2, p3, c0, c1, c2, c3, ref pairs @ ..] = *self.bytes else {
            return None;
        };
        let eh_frame = self.address.wrapping_add_signed(4 + i64::from(i32::from_le_bytes([p0, p1, p2, p3])));
        Some((eh_frame, pairs.as_chunks().0.get(..u32::from_le_bytes([c0, c1, c2, c3]) as usize)?))
    }
}

/// A function in a section that has no search table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexEntry {
    pub start: u64,
    pub offset: u32,
    pub in_debug_frame: bool,
}

/// Missing sections are empty.
#[derive(Debug, Clone, Copy)]
pub struct Tables<'a> {
    pub arch: Arch,
    pub eh_frame_hdr: Placed<'a>,
    pub eh_frame: Placed<'a>,
    pub debug_frame: &'a [u8],
    /// Sorted.
    pub index: &'a [IndexEntry],
}

/// One function's call frame information.
pub(crate) struct Function<'a> {
    tables: Tables<'a>,
    entry: Entry<'a>,
    in_debug_frame: bool,
}

pub(crate) fn each_function<'a, Section: UnwindSection<Bytes<'a>>>(
    section: Section,
    bases: &BaseAddresses,
    in_debug_frame: bool,
    mut visit: impl FnMut(IndexEntry),
) {
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        // Functions that the linker removed stay in the tables, at address 0 or -1.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(Section::cie_from_offset)
            && let (start @ 1.., 1..) = (function.initial_address(), function.len())
            && let Ok(offset) = function.offset().try_into()
        {
            visit(IndexEntry { start, offset, in_debug_frame });
        }
    }
}

impl<'a> Tables<'a> {
    /// Visits what an index of `.eh_frame` must hold, in no set order.
    pub fn each_in_eh_frame(&self, visit: impl FnMut(IndexEntry)) {
        each_function(self.eh_frame(), &self.bases(), false, visit);
    }

    /// The bounds of the function that holds `address`.
    pub fn function_bounds(&self, address: u64) -> Option<Range<u64>> {
        self.function(address).map(|function| function.entry.initial_address()..function.entry.end_address())
    }

    pub(crate) fn function(&self, address: u64) -> Option<Function<'a>> {
        self.nearest(address).find_map(|found| {
            let offset = found.offset as usize;
            let entry = if found.in_debug_frame {
                self.debug_frame().fde_from_offset(&self.bases(), offset.into(), DebugFrame::cie_from_offset)
            } else {
                self.eh_frame().fde_from_offset(&self.bases(), offset.into(), EhFrame::cie_from_offset)
            };
            let entry = entry.ok().filter(|entry| entry.contains(address))?;
            Some(Function { tables: *self, entry, in_debug_frame: found.in_debug_frame })
        })
    }

    /// Where the last function that starts at or before `address` starts.
    pub(crate) fn last_start(&self, address: u64) -> Option<u64> {
        self.nearest(address).map(|found| found.start).max()
    }

    /// Where the first function that starts after `address` starts.
    #[cfg(feature = "elf")]
    pub(crate) fn next_start(&self, address: u64) -> Option<u64> {
        let searched = self.eh_frame_hdr.search_table().and_then(|(_, pairs)| {
            let after = pairs.partition_point(|pair| self.decode(pair).0 <= address);
            Some(self.decode(pairs.get(after)?).0)
        });
        let indexed = self.index.get(self.index.partition_point(|entry| entry.start <= address));
        searched.into_iter().chain(indexed.map(|entry| entry.start)).min()
    }

    /// The addresses of a function and of its entry, from the search table.
    fn decode(&self, pair: &[u8; 8]) -> (u64, u64) {
        let (base, pair) = (self.eh_frame_hdr.address, i64::from_le_bytes(*pair));
        (base.wrapping_add_signed((pair as i32).into()), base.wrapping_add_signed(pair >> 32))
    }

    /// The last function at or before `address` in the search table, then in the index.
    fn nearest(&self, address: u64) -> impl Iterator<Item = IndexEntry> {
        let decode = |pair: &[u8; 8]| self.decode(pair);
        let searched = self.eh_frame_hdr.search_table().and_then(|(_, pairs)| {
            let (start, entry) =
                decode(pairs[..pairs.partition_point(|pair| decode(pair).0 <= address)].last()?);
            let offset = entry.checked_sub(self.eh_frame.address)?.try_into().ok()?;
            Some(IndexEntry { start, offset, in_debug_frame: false })
        });
        let indexed = self.index[..self.index.partition_point(|entry| entry.start <= address)].last();
        searched.into_iter().chain(indexed.copied())
    }

    pub(crate) fn bases(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.eh_frame.address)
    }

    pub(crate) fn eh_frame(&self) -> EhFrame<Bytes<'a>> {
        let mut section = EhFrame::new(self.eh_frame.bytes, LittleEndian);
        section.set_vendor(self.arch.abi().cfi_vendor);
        section.set_address_size(self.arch.word_bytes() as u8);
        section
    }

    pub(crate) fn debug_frame(&self) -> DebugFrame<Bytes<'a>> {
        let mut section = DebugFrame::new(self.debug_frame, LittleEndian);
        section.set_address_size(self.arch.word_bytes() as u8);
        section.set_vendor(self.arch.abi().cfi_vendor);
        section
    }
}

impl<'a> Function<'a> {
    pub fn is_signal_trampoline(&self) -> bool {
        self.entry.is_signal_trampoline()
    }

    /// Its bounds, if it has one row for all of its code.
    #[cfg(feature = "elf")]
    pub fn bounds_if_bare(&self) -> Option<Range<u64>> {
        let (section, bases) = (self.tables.eh_frame(), self.tables.bases());
        let mut instructions = self.entry.instructions(&section, &bases);
        let is_bare = !self.in_debug_frame
            && core::iter::from_fn(|| instructions.next().ok()?)
                .all(|found| found == gimli::CallFrameInstruction::Nop);
        is_bare.then(|| self.entry.initial_address()..self.entry.end_address())
    }

    pub fn return_address_column(&self) -> Register {
        self.entry.cie().return_address_register()
    }

    pub fn encoding(&self) -> gimli::Encoding {
        self.entry.cie().encoding()
    }

    pub fn with_row<T>(&self, address: u64, read: impl FnOnce(&Row) -> T) -> Option<T> {
        let (tables, mut context) = (&self.tables, UnwindContext::<usize, OnStack>::new_in());
        let row = if self.in_debug_frame {
            self.entry.unwind_info_for_address(&tables.debug_frame(), &tables.bases(), &mut context, address)
        } else {
            self.entry.unwind_info_for_address(&tables.eh_frame(), &tables.bases(), &mut context, address)
        };
        row.ok().map(read)
    }

    pub fn expression(&self, at: gimli::UnwindExpression<usize>) -> Option<gimli::Expression<Bytes<'a>>> {
        if self.in_debug_frame { at.get(&self.tables.debug_frame()) } else { at.get(&self.tables.eh_frame()) }
            .ok()
    }
}
