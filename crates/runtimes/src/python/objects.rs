//! Reads strings, dictionaries, sets and attributes from a running interpreter.
//!
//! Any pointer may be stale, so every size is bounded, and a failed read only gives `None`.

use std::sync::Arc;

use farprof_cpython::{Layout, ObjectLayout};

use crate::memory::{number_at, read, read_c_string, read_vec, read_word, word_at};

const MAX_CHARACTERS: u64 = 4 << 10;
/// Of a dictionary that is searched for a name.
const MAX_ENTRIES: u64 = 1 << 10;
// In a type's flags.
const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_DICT: u64 = 1 << 4;
/// From 3.14 on, a reference in a frame has a tag in its low bits.
const TAG: u64 = 7;

pub fn text(tid: u32, layout: &Layout, string: u64) -> Option<Arc<str>> {
    let header = read_vec(tid, string, layout.ascii_text as u64)?;
    let state = number_at(&header, layout.string_kind / 8, 1) >> (layout.string_kind % 8);
    let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
    // A string with no references has been freed.
    let is_freed = !layout.is_free_threaded && word_at(&header, 0) == 0;
    if !is_compact || !matches!(width, 1 | 2 | 4) || is_freed {
        return None;
    }
    let start = if is_ascii { layout.ascii_text } else { layout.wide_text };
    let length = word_at(&header, layout.length).min(MAX_CHARACTERS);
    let bytes = read_vec(tid, string + start as u64, length * width)?;
    let points = bytes.chunks(width as usize).map(|unit| number_at(unit, 0, unit.len()) as u32);
    Some(points.map(|point| char::from_u32(point).unwrap_or('\u{fffd}')).collect::<String>().into())
}

/// The objects of the process that has the thread `tid`.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub tid: u32,
    pub layout: &'a Layout,
    pub offsets: &'a ObjectLayout,
}

impl Objects<'_> {
    pub fn field(self, object: u64, offset: usize) -> Option<u64> {
        read_word(self.tid, object.checked_add(offset as u64)?)
    }

    /// A field that holds a reference, unless that is null.
    pub fn reference(self, object: u64, offset: usize) -> Option<u64> {
        Some(self.field(object, offset)? & !TAG).filter(|other| *other != 0)
    }

    pub fn type_of(self, object: u64) -> Option<u64> {
        self.field(object, self.layout.object_type())
    }

    pub fn name_of_type(self, class: u64) -> Option<String> {
        read_c_string::<64>(self.tid, self.field(class, self.offsets.type_name)?)
    }

    /// The value that a dictionary has for a string.
    pub fn item(self, dict: u64, key: &str) -> Option<u64> {
        let values = Some(self.field(dict, self.offsets.dict_values)?).filter(|values| *values != 0);
        self.look_up(self.field(dict, self.offsets.dict_keys)?, values, key)
    }

    /// A module's dictionary is its first field.
    pub fn global(self, module: u64, name: &str) -> Option<u64> {
        self.item(self.field(module, self.layout.length)?, name)
    }

    /// An attribute that an instance holds itself.
    pub fn attribute(self, object: u64, name: &str) -> Option<u64> {
        let (class, minor) = (self.type_of(object)?, self.layout.minor);
        let flags = self.field(class, self.offsets.type_flags)?;
        if minor < 11 || flags & MANAGED_DICT == 0 {
            return self
                .item(self.field(object, self.field(class, self.offsets.dict_offset)? as usize)?, name);
        }
        // The dictionary is made only on demand. Until then the class has the names.
        let before = |words: u64| read_word(self.tid, object.checked_sub(8 * words)?);
        let values = match (minor, before(if self.layout.is_free_threaded { 1 } else { 3 })?) {
            (11, 0) => before(4)?,
            (12, tagged) if tagged & 1 == 1 => tagged.checked_add(1)?,
            (13.., 0) if flags & INLINE_VALUES != 0 => {
                object.checked_add(self.field(class, self.offsets.basic_size)?)?
            }
            (_, dict) => return self.item(dict, name),
        };
        self.look_up(self.field(class, self.offsets.shared_keys)?, Some(values), name)
    }

    /// `values` is for keys that several objects share.
    fn look_up(self, keys: u64, values: Option<u64>, wanted: &str) -> Option<u64> {
        let header: [u8; 40] = read(self.tid, keys)?;
        // The entries follow the table of hashes. Each ends with its key and its value.
        let (start, count, size) = if self.layout.minor < 11 {
            let slots = word_at(&header, 8);
            let width = if slots <= 0xff { 1 } else { 2 };
            (slots.checked_mul(width)?.checked_add(40)?, word_at(&header, 32), 24)
        } else {
            let has_hashes = header[10] == 0;
            (32 + 1u64.checked_shl(header[9].into())?, word_at(&header, 24), if has_hashes { 24 } else { 16 })
        };
        let entries = read_vec(self.tid, keys.checked_add(start)?, count.min(MAX_ENTRIES) * size as u64)?;
        let is_wanted = |entry: &[u8]| {
            let key = word_at(entry, size - 16);
            self.field(key, self.layout.length) == Some(wanted.len() as u64)
                && text(self.tid, self.layout, key).is_some_and(|key| *key == *wanted)
        };
        let (index, entry) = entries.chunks(size).enumerate().find(|(_, entry)| is_wanted(entry))?;
        match values {
            Some(values) => self.reference(values, 8 * (index + usize::from(self.layout.minor >= 13))),
            None => Some(word_at(entry, size - 8)).filter(|value| *value != 0),
        }
    }

    pub fn members(self, set: u64) -> Option<Vec<u64>> {
        let slots = self.field(set, self.offsets.set_mask)?.checked_add(1)?;
        let table = read_vec(self.tid, self.field(set, self.offsets.set_table)?, slots.checked_mul(16)?)?;
        // A slot that has been emptied keeps a dummy, with a hash of -1.
        let used = table.chunks(16).filter(|slot| word_at(slot, 0) != 0 && word_at(slot, 8) != u64::MAX);
        Some(used.map(|slot| word_at(slot, 0)).collect())
    }
}
