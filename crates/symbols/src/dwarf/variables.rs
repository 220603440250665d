//! Finds the entries of variables: a static one by its address, and those that a register holds at an instruction.
//!
//! An entry is its offset into `.debug_info`. Split units are not read.

use farprof_elf::SectionStream;
use farprof_log::Logged;
use gimli::{
    Abbreviation, AttributeValue, DebugAddrIndex, DebugLoc, DebugLocLists, EntriesRaw, LittleEndian,
    LocationLists, Reader as _, UnitOffset, UnitRef, constants as dw,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Reader, Slice, UnitIndex, functions};

/// No table says which unit has a variable. Past the units that have samples, only this much is searched.
const MAX_SEARCHED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Index {
    by_address: FxHashMap<u64, usize>,
    searched_units: FxHashSet<usize>,
    searched_bytes: usize,
    /// `.debug_loc` and `.debug_loclists`, which nothing else needs.
    locations: Option<[Option<SectionStream>; 2]>,
}

/// Reads an entry's attributes, and gives its location if it is a variable's.
fn location<'a>(
    entries: &mut EntriesRaw<'_, Slice<'a>>,
    abbreviation: &Abbreviation,
) -> gimli::Result<Option<AttributeValue<Slice<'a>>>> {
    if !matches!(abbreviation.tag(), dw::DW_TAG_variable | dw::DW_TAG_formal_parameter) {
        return entries.skip_attributes(abbreviation.attributes()).map(|()| None);
    }
    let mut location = None;
    for specification in abbreviation.attributes() {
        let attribute = entries.read_attribute(*specification)?;
        if attribute.name() == dw::DW_AT_location {
            location = Some(attribute.value());
        }
    }
    Ok(location)
}

/// The address that is all of an expression.
fn fixed_address(unit: UnitRef<'_, Slice<'_>>, mut expression: Slice<'_>) -> Option<u64> {
    let address = match gimli::DwOp(expression.read_u8().ok()?) {
        dw::DW_OP_addr => expression.read_address(unit.encoding().address_size),
        dw::DW_OP_addrx => unit.address(DebugAddrIndex(expression.read_uleb128().ok()? as usize)),
        _ => return None,
    };
    address.ok().filter(|_| expression.is_empty())
}

impl Reader<'_> {
    pub(super) fn static_variable(&mut self, address: u64) -> Option<usize> {
        let files = self.files;
        let sampled = Vec::from_iter(self.kept.keys().map(|offset| (*offset, true)));
        for (offset, is_sampled) in
            sampled.into_iter().chain(files.main.units().map(|offset| (offset, false)))
        {
            let index = &mut self.variables;
            if index.by_address.contains_key(&address)
                || !is_sampled && index.searched_bytes > MAX_SEARCHED_BYTES
            {
                break;
            }
            if index.searched_units.insert(offset) {
                self.index_variables(offset).ok_or_log("read a unit's variables");
            }
        }
        self.variables.by_address.get(&address).copied()
    }

    fn index_variables(&mut self, offset: usize) -> gimli::Result<()> {
        let dwarf = self.dwarf.clone();
        let unit = dwarf.unit(self.files.main.header(offset)?)?;
        self.variables.searched_bytes += unit.header.length_including_self();
        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let entry = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            if let Some(AttributeValue::Exprloc(expression)) = location(&mut entries, abbreviation)?
                && let Some(address) = fixed_address(unit.unit_ref(&dwarf), expression.0)
            {
                self.variables.by_address.insert(address, offset + entry.0);
            }
        }
        self.count_read(unit.header.length_including_self());
        Ok(())
    }

    /// Outermost first.
    pub(super) fn variables_in(&mut self, register: u8, instruction: u64) -> gimli::Result<Vec<usize>> {
        let Some(offset) = self.by_address.find(instruction).map(|unit| self.offsets[unit]) else {
            return Ok(Vec::new());
        };
        let mut index = self.take_unit(offset)?;
        let (files, UnitIndex { unit, functions, .. }) = (self.files, &mut index);
        let unit = unit.unit_ref(&self.dwarf);
        let functions = match functions {
            Some(functions) => functions,
            None => functions.insert(functions::index(unit)?),
        };
        let streams = self.variables.locations.get_or_insert_with(|| {
            let (elf, room) = (&files.main.elf, files.places.memory_left());
            [".debug_loc", ".debug_loclists"]
                .map(|name| SectionStream::new(elf.clone(), elf.section(name)?, room).ok())
        });
        let [old, new] =
            streams.each_ref().map(|stream| stream.as_ref().map_or(&[][..], |own| own.prefix(usize::MAX)));
        let lists =
            LocationLists::new(DebugLoc::new(old, LittleEndian), DebugLocLists::new(new, LittleEndian));
        let found = functions.find(instruction).map_or(Ok(Vec::new()), |function| {
            held_in(unit, UnitOffset(function), &lists, dw::DW_OP_reg0.0 + register, instruction)
        });
        if self.kept.len() <= super::KEPT_UNITS
            || index.unit.header.length_including_self() >= super::LARGE_UNIT_BYTES
        {
            self.kept.insert(offset, index);
        }
        Ok(found?.into_iter().map(|entry| offset + entry.0).collect())
    }
}

/// The variables of `function` whose location at `instruction` is the one `operation`.
fn held_in<'a>(
    unit: UnitRef<'_, Slice<'a>>,
    function: UnitOffset,
    lists: &LocationLists<Slice<'a>>,
    operation: u8,
    instruction: u64,
) -> gimli::Result<Vec<UnitOffset>> {
    let (mut entries, mut ranges, mut found) = (unit.entries_raw(Some(function))?, Vec::new(), Vec::new());
    let mut skip_below = isize::MAX;
    loop {
        let (entry, depth) = (entries.next_offset(), entries.next_depth());
        if entries.is_empty() || depth <= 0 && entry != function {
            return Ok(found);
        }
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        if depth > skip_below {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        skip_below = isize::MAX;
        if abbreviation.has_children() {
            functions::read_entry(unit, &mut entries, abbreviation, &mut ranges)?;
            if !ranges.is_empty() && !ranges.iter().any(|range| range.contains(&instruction)) {
                skip_below = depth;
            }
            continue;
        }
        let list = match location(&mut entries, abbreviation)? {
            Some(AttributeValue::LocationListsRef(list)) => list,
            Some(AttributeValue::DebugLocListsIndex(index)) => {
                lists.get_offset(unit.encoding(), unit.loclists_base, index)?
            }
            Some(AttributeValue::Exprloc(expression)) if expression.0.slice() == [operation] => {
                found.push(entry);
                continue;
            }
            _ => continue,
        };
        let mut list =
            lists.locations(list, unit.encoding(), unit.low_pc, &unit.dwarf.debug_addr, unit.addr_base)?;
        while let Some(place) = list.next()? {
            if (place.range.begin..place.range.end).contains(&instruction)
                && place.data.0.slice() == [operation]
            {
                found.push(entry);
            }
        }
    }
}
