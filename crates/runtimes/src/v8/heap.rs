//! Reads objects from the heap of a running V8.
//!
//! A *tagged* word with its low bit set points to an object, whose first word is its map. Any other is a
//! small integer, in the upper half. A pointer may be stale, so each object's type is checked.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::memory::{read, read_vec, read_word, word_at};

/// Where an array's items and a string's characters start.
pub const ITEMS: u64 = 16;
const MAP_TYPE: u64 = 12;
/// The maps of the types below this never move. Those of JavaScript's own objects do.
const FIRST_JS_TYPE: u16 = 1024;
const MAX_MAPS: usize = 4096;

// The bits of a string's type.
const FIRST_NON_STRING: u16 = 128;
const REPRESENTATION: u16 = 7;
const SEQUENTIAL: u16 = 0;
const CONCATENATED: u16 = 1;
const EXTERNAL: u16 = 2;
const SLICED: u16 = 3;
const THIN: u16 = 5;
const ONE_BYTE: u16 = 8;
const UNCACHED: u16 = 16;

const MAX_CHARACTERS: u64 = 4 << 10;
const MAX_STRING_PARTS: u32 = 256;
const CHUNK_CHARACTERS: u64 = 128 << 10;

pub fn is_object(word: u64) -> bool {
    word & 5 == 1 && word >> 56 == 0
}

/// The address of an object, from a strong or a weak pointer.
pub fn address_of(tagged: u64) -> u64 {
    tagged & !3
}

pub fn small_integer(word: u64) -> Option<u32> {
    (word as u32 == 0).then_some((word >> 32) as u32)
}

/// A copy of the start of an object.
pub struct Object {
    pub address: u64,
    pub kind: u16,
    pub bytes: Vec<u8>,
}

impl Object {
    pub fn word(&self, offset: usize) -> u64 {
        word_at(&self.bytes, offset)
    }

    pub fn item(&self, index: usize) -> u64 {
        self.word(ITEMS as usize + 8 * index)
    }
}

/// A run of a string's characters.
pub enum Characters<'a> {
    Latin1(&'a [u8]),
    Utf16(&'a [[u8; 2]]),
}

pub struct Heap {
    pub pid: u32,
    types: FxHashMap<u64, u16>,
}

impl Heap {
    pub fn new(pid: u32) -> Self {
        Self { pid, types: FxHashMap::default() }
    }

    pub fn type_in(&mut self, map: u64) -> Option<u16> {
        if let Some(kind) = self.types.get(&map) {
            return Some(*kind);
        }
        let address = is_object(map).then(|| address_of(map))?;
        let kind = u16::from_le_bytes(read(self.pid, address + MAP_TYPE)?);
        if self.types.len() >= MAX_MAPS {
            self.types.clear();
        }
        if kind < FIRST_JS_TYPE {
            self.types.insert(map, kind);
        }
        Some(kind)
    }

    pub fn field(&self, tagged: u64, offset: u64) -> Option<u64> {
        read_word(self.pid, is_object(tagged).then(|| address_of(tagged) + offset)?)
    }

    /// A smaller object may end its mapping, so fewer than `length` bytes may come.
    pub fn object(&mut self, tagged: u64, length: usize) -> Option<Object> {
        let address = is_object(tagged).then(|| address_of(tagged))?;
        let mut bytes = vec![0; length];
        let copied = farprof_sys::memory::read_process(self.pid, address, &mut bytes).ok()?;
        bytes.truncate(copied);
        Some(Object { address, kind: self.type_in(word_at(&bytes, 0))?, bytes })
    }

    pub fn typed(&mut self, tagged: u64, kind: u16, length: usize) -> Option<Object> {
        self.object(tagged, length).filter(|object| object.kind == kind)
    }

    /// The contents of a byte array, which has one of these `kinds`.
    pub fn bytes(&mut self, tagged: u64, kinds: [u16; 2]) -> Option<Vec<u8>> {
        const USUAL: usize = 512;
        let array = self.object(tagged, USUAL).filter(|array| kinds.contains(&array.kind))?;
        let length = small_integer(array.word(8))?;
        let copied = array.bytes.get(ITEMS as usize..)?.get(..length as usize).map(<[u8]>::to_vec);
        copied.or_else(|| read_vec(self.pid, array.address + ITEMS, length.into()))
    }

    /// The header of a string, and its length.
    pub fn string(&mut self, tagged: u64) -> Option<(Object, u64)> {
        let string = self.object(tagged, 96).filter(|string| string.kind < FIRST_NON_STRING)?;
        let length = string.word(8) >> 32;
        Some((string, length))
    }

    /// `None` if it is empty, or no string.
    pub fn text(&mut self, tagged: u64) -> Option<String> {
        let (string, length) = self.string(tagged).filter(|(_, length)| *length > 0)?;
        let mut units = Vec::new();
        self.scan(&string, 0..length.min(MAX_CHARACTERS), &mut |characters| match characters {
            Characters::Latin1(bytes) => units.extend(bytes.iter().copied().map(u16::from)),
            Characters::Utf16(pairs) => units.extend(pairs.iter().copied().map(u16::from_le_bytes)),
        })?;
        Some(String::from_utf16_lossy(&units))
    }

    /// Visits a range of a string in order.
    pub fn scan(
        &mut self,
        string: &Object,
        range: Range<u64>,
        visit: &mut dyn FnMut(Characters),
    ) -> Option<()> {
        self.scan_parts(string, range, &mut { MAX_STRING_PARTS }, visit)
    }

    fn scan_parts(
        &mut self,
        string: &Object,
        range: Range<u64>,
        parts_left: &mut u32,
        visit: &mut dyn FnMut(Characters),
    ) -> Option<()> {
        if range.is_empty() {
            return Some(());
        }
        *parts_left = parts_left.checked_sub(1).filter(|_| range.end <= string.word(8) >> 32)?;
        let data = match string.kind & REPRESENTATION {
            SEQUENTIAL => string.address + ITEMS,
            EXTERNAL if string.kind & UNCACHED == 0 => string.item(1),
            kind @ (THIN | SLICED) => {
                let skip = if kind == THIN { 0 } else { small_integer(string.item(1))?.into() };
                let whole = self.string(string.item(0))?.0;
                return self.scan_parts(&whole, range.start + skip..range.end + skip, parts_left, visit);
            }
            CONCATENATED => {
                let ((first, cut), (second, _)) =
                    (self.string(string.item(0))?, self.string(string.item(1))?);
                self.scan_parts(&first, range.start..range.end.min(cut), parts_left, visit)?;
                let rest = range.start.saturating_sub(cut)..range.end.saturating_sub(cut);
                return self.scan_parts(&second, rest, parts_left, visit);
            }
            _ => return None,
        };
        let width = if string.kind & ONE_BYTE == 0 { 2 } else { 1 };
        for first in range.clone().step_by(CHUNK_CHARACTERS as usize) {
            let (start, length) =
                (data.checked_add(first * width)?, (range.end - first).min(CHUNK_CHARACTERS) * width);
            let offset = start.wrapping_sub(string.address) as usize;
            let copied = string.bytes.get(offset..).and_then(|rest| rest.get(..length as usize));
            let bytes = copied.map(<[u8]>::to_vec).or_else(|| read_vec(self.pid, start, length))?;
            visit(if width == 1 {
                Characters::Latin1(&bytes)
            } else {
                Characters::Utf16(bytes.as_chunks().0)
            });
        }
        Some(())
    }
}
