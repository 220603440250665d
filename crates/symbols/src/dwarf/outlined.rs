//! Finds the function that an OpenMP construct was written in, where its body's name does not say.

use gimli::{AttributeValue, DebuggingInformationEntry, UnitOffset, UnitRef, constants as dw};

use super::Slice;

type Entry<'a> = DebuggingInformationEntry<Slice<'a>>;

/// An attribute of a function, or of the declaration or abstract function that it refers to.
fn inherited<'a>(
    unit: UnitRef<'_, Slice<'a>>,
    entry: &Entry<'a>,
    name: dw::DwAt,
) -> Option<AttributeValue<Slice<'a>>> {
    let origin = |entry: &Entry<'a>| match entry
        .attr_value(dw::DW_AT_abstract_origin)
        .or(entry.attr_value(dw::DW_AT_specification))?
    {
        AttributeValue::UnitRef(offset) => unit.entry(offset).ok(),
        _ => None,
    };
    std::iter::successors(Some(entry.clone()), origin).take(4).find_map(|entry| entry.attr_value(name))
}

fn name_of<'a>(unit: UnitRef<'_, Slice<'a>>, entry: &Entry<'a>) -> Option<&'a [u8]> {
    Some(unit.attr_string(inherited(unit, entry, dw::DW_AT_name)?).ok()?.slice())
}

/// The file and line where a function is defined.
fn place_of<'a>(unit: UnitRef<'_, Slice<'a>>, entry: &Entry<'a>) -> Option<(u64, u64)> {
    let file = match inherited(unit, entry, dw::DW_AT_decl_file)? {
        AttributeValue::FileIndex(file) => file,
        other => other.udata_value()?,
    };
    Some((file, inherited(unit, entry, dw::DW_AT_decl_line)?.udata_value()?))
}

fn each_function<'a>(unit: UnitRef<'_, Slice<'a>>, mut visit: impl FnMut(&Entry<'a>)) {
    let mut entries = unit.entries();
    while let Ok(Some(entry)) = entries.next_dfs() {
        if entry.tag() == dw::DW_TAG_subprogram && entry.attr_value(dw::DW_AT_declaration).is_none() {
            visit(entry);
        }
    }
}

/// `stem` is what the name of the function at `body` has before the compiler's mark.
pub fn host(unit: UnitRef<'_, Slice<'_>>, body: UnitOffset, stem: &str) -> Option<UnitOffset> {
    let mut host = None;
    if stem.is_empty() {
        // It is the last function to start before the construct. The instances of a template start on
        // one line, and each is followed by its own bodies.
        let (file, line) = place_of(unit, &unit.entry(body).ok()?)?;
        let mut best = 0;
        each_function(unit, |entry| {
            // A lambda may have ended before the construct.
            let can_host = name_of(unit, entry)
                .is_some_and(|name| !name.starts_with(b".") && !name.starts_with(b"operator()"));
            if let Some((own_file, start)) = place_of(unit, entry).filter(|_| can_host)
                && own_file == file
                && start <= line
                && (start > best || start == best && entry.offset() < body)
            {
                (best, host) = (start, Some(entry.offset()));
            }
        });
    } else if stem.ends_with('_') || stem == "_QQmain" {
        let is_main = ["MAIN__", "_QQmain"].contains(&stem);
        each_function(unit, |entry| {
            let fits = match is_main {
                true => entry.attr_value(dw::DW_AT_main_subprogram).is_some(),
                false => name_of(unit, entry) == stem.as_bytes().strip_suffix(b"_"),
            };
            host = host.or(fits.then(|| entry.offset()));
        });
    }
    host
}
