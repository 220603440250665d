//! Gives addresses to the sections of a kernel module, which is not linked until it is loaded.

use farprof_elf::SectionStream;
use object::{
    Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionIndex, SectionKind,
};

/// Any layout will do, so long as symbols and debug data agree and sections do not overlap.
pub fn section_address(section: SectionIndex) -> u64 {
    (section.0 as u64) << 32
}

/// Applies the relocations of the debug section called `name`.
pub fn relocate(file: &object::File<'_>, name: &str, stream: &mut SectionStream) {
    let Some(section) = file.section_by_name(name) else { return };
    if section.relocations().next().is_none() {
        return;
    }
    stream.edit(|bytes| {
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
            let Ok(symbol) = file.symbol_by_index(symbol) else { continue };
            let is_code = |index: &SectionIndex| {
                file.section_by_index(*index).is_ok_and(|to| to.kind() == SectionKind::Text)
            };
            let base = symbol.section_index().filter(is_code).map_or(0, section_address);
            let value = base.wrapping_add(symbol.address()).wrapping_add_signed(relocation.addend());
            let width = usize::from(relocation.size() / 8).min(8);
            let place = bytes.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..width));
            if let (Some(place), RelocationKind::Absolute) = (place, relocation.kind()) {
                place.copy_from_slice(&value.to_le_bytes()[..width]);
            }
        }
    });
}
