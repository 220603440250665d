//! The functions of one unit, and the calls that were inlined into them.

use std::ops::Range;

use gimli::{Abbreviation, AttributeValue, EntriesRaw, UnitOffset, UnitRef, constants as dw};

use super::Slice;
use super::lines::Position;
use crate::intervals::{Interval, Intervals};

/// The entry of a function, or of an inlined call.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub entry: UnitOffset,
    pub site: Position,
}

/// Reads one entry's attributes. Its addresses replace those in `ranges`.
pub fn read_entry<'a>(
    unit: UnitRef<'_, Slice<'a>>,
    entries: &mut EntriesRaw<'_, Slice<'a>>,
    abbreviation: &Abbreviation,
    ranges: &mut Vec<Range<u64>>,
) -> gimli::Result<Position> {
    ranges.clear();
    let (mut low, mut high, mut site) = (None, None, Position::default());
    for specification in abbreviation.attributes() {
        let attribute = entries.read_attribute(*specification)?;
        match attribute.name() {
            dw::DW_AT_low_pc => low = unit.attr_address(attribute.value())?,
            dw::DW_AT_high_pc => high = Some(attribute.value()),
            dw::DW_AT_ranges => {
                let Some(mut list) = unit.attr_ranges(attribute.value())? else { continue };
                while let Some(range) = list.next()? {
                    ranges.push(range.begin..range.end);
                }
            }
            dw::DW_AT_call_file => site.file = attribute.udata_value(),
            dw::DW_AT_call_line => site.line = attribute.udata_value().unwrap_or(0) as u32,
            dw::DW_AT_GNU_discriminator => site.discriminator = attribute.udata_value().unwrap_or(0) as u32,
            _ => {}
        }
    }
    match (low, high) {
        (Some(low), Some(AttributeValue::Udata(size))) => ranges.push(low..low.saturating_add(size)),
        (Some(low), Some(high)) => ranges.extend(unit.attr_address(high)?.map(|high| low..high)),
        _ => {}
    }
    Ok(site)
}

fn has_code(abbreviation: &Abbreviation) -> bool {
    abbreviation
        .attributes()
        .iter()
        .any(|attribute| matches!(attribute.name(), dw::DW_AT_low_pc | dw::DW_AT_ranges))
}

/// Maps addresses to the offsets of their functions' entries.
pub fn index(unit: UnitRef<'_, Slice<'_>>) -> gimli::Result<Intervals> {
    let (mut entries, mut ranges, mut functions) = (unit.entries_raw(None)?, Vec::new(), Vec::new());
    let language = unit.entry(unit.header.root_offset())?.attr_value(dw::DW_AT_language);
    let is_c = matches!(
        language,
        Some(AttributeValue::Language(dw::DW_LANG_C89 | dw::DW_LANG_C | dw::DW_LANG_C99 | dw::DW_LANG_C11))
    );
    while !entries.is_empty() {
        let offset = entries.next_offset();
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        if abbreviation.tag() == dw::DW_TAG_subprogram && has_code(abbreviation) {
            read_entry(unit, &mut entries, abbreviation, &mut ranges)?;
            functions.extend(ranges.drain(..).filter_map(|range| Interval::new(range, offset.0)));
        } else if let Some((last, others)) = abbreviation.attributes().split_last()
            && last.name() == dw::DW_AT_sibling
            && (abbreviation.tag() == dw::DW_TAG_enumeration_type
                || is_c && abbreviation.tag() == dw::DW_TAG_structure_type)
        {
            // Members are most of a C unit, and GCC says where they end.
            entries.skip_attributes(others)?;
            if let AttributeValue::UnitRef(next) = entries.read_attribute(*last)?.value()
                && next > offset
            {
                entries = unit.entries_raw(Some(next))?;
            }
        } else {
            entries.skip_attributes(abbreviation.attributes())?;
        }
    }
    Ok(Intervals::new(functions))
}

/// For each of `addresses`, which are sorted and in `function`: that function, then each call
/// inlined into the one before.
pub fn chains(
    unit: UnitRef<'_, Slice<'_>>,
    function: UnitOffset,
    addresses: &[u64],
) -> gimli::Result<Vec<Vec<Call>>> {
    let mut chains = vec![vec![Call { entry: function, site: Position::default() }]; addresses.len()];
    let (mut entries, mut ranges) = (unit.entries_raw(Some(function))?, Vec::new());
    // The entries that enclose the next one, with their depths: calls that hold an address.
    let mut enclosing = vec![(0, function)];
    let mut skip_below = isize::MAX;
    loop {
        let (entry, depth) = (entries.next_offset(), entries.next_depth());
        if entries.is_empty() || depth <= 0 && entry != function {
            return Ok(chains);
        }
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        while enclosing.pop_if(|(outer, _)| *outer >= depth.max(1)).is_some() {}
        if depth <= skip_below {
            let is_nested = depth > 0 && abbreviation.tag() == dw::DW_TAG_subprogram;
            skip_below = if is_nested { depth } else { isize::MAX };
        }
        if depth > skip_below || abbreviation.tag() != dw::DW_TAG_inlined_subroutine {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        let site = read_entry(unit, &mut entries, abbreviation, &mut ranges)?;
        let caller = enclosing.last().map(|(_, caller)| *caller);
        skip_below = depth;
        for range in &ranges {
            let first = addresses.partition_point(|address| *address < range.start);
            let inside = addresses[first..].iter().take_while(|address| **address < range.end);
            for (chain, _) in chains[first..].iter_mut().zip(inside) {
                if chain.last().map(|call| call.entry) == caller
                    && chain.len() < farprof_wire::MAX_INLINE_DEPTH
                {
                    chain.push(Call { entry, site });
                    skip_below = isize::MAX;
                }
            }
        }
        enclosing.push((depth, entry));
    }
}
