//! The name of a function's entry, which may lie in another unit or in dwz's shared file.

use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, Dwarf, Unit, UnitOffset, UnitRef, constants as dw};
use rustc_hash::FxHashMap;

use super::{Files, Slice};
use crate::spelling::plain_name;

/// Real chains are two long: a call, its abstract function, and that one's declaration.
const MAX_REFERENCES: usize = 16;
const MAX_KEPT_UNITS: usize = 256;
const MAX_KEPT_NAMES: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Home {
    Main,
    Shared,
    Split,
}

pub struct FunctionNamer<'a> {
    files: &'a Files,
    dwarf: Rc<Dwarf<Slice<'a>>>,
    units: FxHashMap<(Home, usize), Rc<Unit<Slice<'a>>>>,
    /// By spelling, so that a function inlined in many places has one string.
    names: FxHashMap<Box<[u8]>, Arc<str>>,
    /// The first that the entries being followed give: a definition's, before its declaration's.
    start_line: Option<u64>,
}

impl<'a> FunctionNamer<'a> {
    pub fn new(files: &'a Files, dwarf: Rc<Dwarf<Slice<'a>>>) -> Self {
        Self { files, dwarf, units: FxHashMap::default(), names: FxHashMap::default(), start_line: None }
    }

    /// With the line at which the function is declared, or zero.
    pub fn name(
        &mut self,
        home: Home,
        unit: UnitRef<'_, Slice<'_>>,
        entry: UnitOffset,
    ) -> (Option<Arc<str>>, u32) {
        self.start_line = None;
        let name = self.follow(home, unit, entry, MAX_REFERENCES).map(|(name, _)| name);
        (name, self.start_line.unwrap_or(0) as u32)
    }

    /// The name, and whether it is a linkage name, which alone has the scope and so is preferred.
    fn follow(
        &mut self,
        home: Home,
        unit: UnitRef<'_, Slice<'_>>,
        entry: UnitOffset,
        steps: usize,
    ) -> Option<(Arc<str>, bool)> {
        let mut entries = unit.entries_raw(Some(entry)).ok()?;
        let (mut linkage, mut plain, mut origin) = (None, None, None);
        for specification in entries.read_abbreviation().ok()??.attributes() {
            let attribute = entries.read_attribute(*specification).ok()?;
            match attribute.name() {
                dw::DW_AT_linkage_name | dw::DW_AT_MIPS_linkage_name => {
                    // C has one only for an assembler alias, such as glibc's `__GI_` names.
                    linkage =
                        unit.attr_string(attribute.value()).ok().filter(|name| !name.starts_with(b"__GI_"));
                }
                dw::DW_AT_decl_line => self.start_line = self.start_line.or(attribute.udata_value()),
                dw::DW_AT_name => plain = unit.attr_string(attribute.value()).ok(),
                dw::DW_AT_abstract_origin | dw::DW_AT_specification => origin = Some(attribute.value()),
                _ => {}
            }
        }
        let steps = steps.checked_sub(1)?;
        let inherited = match origin.filter(|_| linkage.is_none() || self.start_line.is_none()) {
            Some(AttributeValue::UnitRef(entry)) => self.follow(home, unit, entry, steps),
            Some(AttributeValue::DebugInfoRef(offset)) => match offset.to_unit_offset(&unit.header) {
                Some(entry) => self.follow(home, unit, entry, steps),
                None => self.follow_elsewhere(home, offset.0, steps),
            },
            Some(AttributeValue::DebugInfoRefSup(offset)) => {
                self.follow_elsewhere(Home::Shared, offset.0, steps)
            }
            _ => None,
        };
        match (linkage, inherited, plain) {
            // Fortran adds an underscore to the name of an external procedure.
            (Some(linkage), _, Some(plain)) if linkage.strip_suffix(b"_") == Some(plain.slice()) => {
                Some((self.intern(&plain), true))
            }
            (Some(linkage), ..) => Some((self.intern(&linkage), true)),
            (_, Some((_, false)) | None, Some(plain)) => Some((self.intern(&plain), false)),
            (_, inherited, _) => inherited,
        }
    }

    fn follow_elsewhere(&mut self, home: Home, offset: usize, steps: usize) -> Option<(Arc<str>, bool)> {
        self.with_entry(home, offset, |this, unit, entry| this.follow(home, unit, entry, steps))
    }

    /// Reads the entry at an offset into a file's `.debug_info`.
    pub fn with_entry<T>(
        &mut self,
        home: Home,
        offset: usize,
        read: impl FnOnce(&mut Self, UnitRef<'_, Slice<'a>>, UnitOffset) -> Option<T>,
    ) -> Option<T> {
        let main = self.dwarf.clone();
        let dwarf = if home == Home::Shared { main.sup()? } else { &*main };
        let (unit, entry) = self.unit_holding(home, dwarf, offset)?;
        read(self, unit.unit_ref(dwarf), entry)
    }

    fn unit_holding(
        &mut self,
        home: Home,
        dwarf: &Dwarf<Slice<'a>>,
        offset: usize,
    ) -> Option<(Rc<Unit<Slice<'a>>>, UnitOffset)> {
        let sections = match home {
            Home::Main => &self.files.main,
            Home::Shared => self.files.shared.as_ref()?,
            Home::Split => return None,
        };
        let start = sections.unit_holding(offset)?;
        if !self.units.contains_key(&(home, start)) {
            if self.units.len() == MAX_KEPT_UNITS {
                self.units.clear();
            }
            let mut unit = dwarf.unit(sections.header(start).ok()?).ok()?;
            unit.line_program = None;
            self.units.insert((home, start), Rc::new(unit));
        }
        Some((self.units[&(home, start)].clone(), UnitOffset(offset - start)))
    }

    fn intern(&mut self, spelling: &[u8]) -> Arc<str> {
        if let Some(name) = self.names.get(spelling) {
            return name.clone();
        }
        if self.names.len() == MAX_KEPT_NAMES {
            self.names.clear();
        }
        let name = plain_name(spelling);
        self.names.insert(spelling[..spelling.len().min(farprof_wire::MAX_NAME_BYTES)].into(), name.clone());
        name
    }
}
