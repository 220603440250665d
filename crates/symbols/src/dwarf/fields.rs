//! The field at an offset into a variable or a structure, by its type.

use gimli::{AttributeValue, DwTag, constants as dw};

use super::naming::{FunctionNamer, Home};

/// Types nest no deeper, unless they are damaged.
const MAX_STEPS: usize = 64;

/// A file, and an offset into its `.debug_info`.
type Reference = (Home, usize);

struct Entry {
    at: Reference,
    tag: DwTag,
    name: Option<String>,
    /// Its type, or else the declaration that has that.
    next: Option<Reference>,
    size: Option<u64>,
    /// Of a member that is no static one.
    offset: Option<u64>,
    is_bit_field: bool,
}

fn read(units: &mut FunctionNamer, at @ (home, offset): Reference) -> Option<Entry> {
    units.with_entry(home, offset, |_, unit, within| {
        let entry = unit.entry(within).ok()?;
        let number = |name| entry.attr(name)?.udata_value();
        let links = [dw::DW_AT_type, dw::DW_AT_abstract_origin, dw::DW_AT_specification];
        let next = match links.into_iter().find_map(|name| entry.attr_value(name)) {
            Some(AttributeValue::UnitRef(other)) => {
                (offset - within.0).checked_add(other.0).map(|at| (home, at))
            }
            Some(AttributeValue::DebugInfoRef(other)) => Some((home, other.0)),
            Some(AttributeValue::DebugInfoRefSup(other)) => Some((Home::Shared, other.0)),
            _ => None,
        };
        let name = entry.attr_value(dw::DW_AT_name).and_then(|name| unit.attr_string(name).ok());
        Some(Entry {
            at,
            tag: entry.tag(),
            name: name.map(|name| name.to_string_lossy().into_owned()),
            next,
            size: number(dw::DW_AT_byte_size),
            offset: number(dw::DW_AT_data_member_location)
                .or(number(dw::DW_AT_data_bit_offset).map(|bit| bit / 8)),
            is_bit_field: entry.has_attr(dw::DW_AT_bit_size),
        })
    })
}

/// The type behind a variable, a member, a typedef or a qualifier, with the last name that it goes by.
fn plain_type(units: &mut FunctionNamer, mut at: Reference) -> Option<Entry> {
    let mut alias = None;
    for _ in 0..MAX_STEPS {
        let entry = read(units, at)?;
        match entry.tag {
            dw::DW_TAG_typedef => alias = entry.name,
            dw::DW_TAG_variable
            | dw::DW_TAG_formal_parameter
            | dw::DW_TAG_member
            | dw::DW_TAG_const_type
            | dw::DW_TAG_volatile_type
            | dw::DW_TAG_restrict_type
            | dw::DW_TAG_atomic_type => {}
            _ => return Some(Entry { name: entry.name.or(alias), ..entry }),
        }
        at = entry.next?;
    }
    None
}

/// The last member or base of a structure that starts at or before `offset`.
fn member(units: &mut FunctionNamer, (home, structure): Reference, offset: u64) -> Option<Entry> {
    let members = units.with_entry(home, structure, |_, unit, within| {
        let (mut entries, mut members) = (unit.entries_raw(Some(within)).ok()?, Vec::new());
        loop {
            let (entry, depth) = (entries.next_offset(), entries.next_depth());
            if entries.is_empty() || depth <= 0 && entry != within {
                return Some(members);
            }
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            if depth == 1 && matches!(abbreviation.tag(), dw::DW_TAG_member | dw::DW_TAG_inheritance) {
                members.push(structure - within.0 + entry.0);
            }
        }
    })?;
    let members = members.into_iter().filter_map(|member| read(units, (home, member)));
    members
        .filter(|member| member.offset.is_some_and(|start| start <= offset))
        .max_by_key(|member| member.offset)
}

/// Such as `.slots[].count`. It ends at a union, an atomic or a bit field, and is `None` if it has no member.
fn path(units: &mut FunctionNamer, mut holder: Entry, mut offset: u64) -> Option<String> {
    let mut path = String::new();
    let mut step = || {
        let is_atomic = holder.name.as_ref().is_some_and(|name| name.to_lowercase().starts_with("atomic"));
        match holder.tag {
            dw::DW_TAG_array_type => {
                holder = plain_type(units, holder.next?)?;
                offset = holder.size.map_or(Some(offset), |size| offset.checked_rem(size))?;
                path += "[]";
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type if !is_atomic && offset < holder.size? => {
                let member = member(units, holder.at, offset).filter(|member| !member.is_bit_field)?;
                let start = member.offset?;
                // The members of C++'s own containers are not the user's.
                if let Some(name) =
                    member.name.filter(|name| !name.starts_with("_M_") && !name.starts_with("__"))
                {
                    path += &format!(".{name}");
                }
                (holder, offset) = (plain_type(units, member.next?)?, offset - start);
            }
            _ => return None,
        }
        Some(())
    };
    let _ = (0..MAX_STEPS).try_for_each(|_| step());
    path.contains('.').then_some(path)
}

pub fn of_variable(units: &mut FunctionNamer, variable: usize, offset: u64) -> Option<String> {
    let holder = plain_type(units, (Home::Main, variable))?;
    path(units, holder, offset)
}

/// For a variable that points to a structure: that one's name, and its field.
pub fn of_pointee(units: &mut FunctionNamer, variable: usize, offset: u64) -> Option<(String, String)> {
    let is_pointer = |own: &Entry| matches!(own.tag, dw::DW_TAG_pointer_type | dw::DW_TAG_reference_type);
    let pointee = plain_type(units, (Home::Main, variable)).filter(is_pointer)?.next?;
    let holder = plain_type(units, pointee)?;
    Some((holder.name.clone()?, path(units, holder, offset)?))
}
