//! The exports of a file, even without section headers, as in one rebuilt from a process's memory.

use std::ops::Range;

use object::elf::{self, FileHeader32, FileHeader64, Sym64};
use object::read::elf::{FileHeader, GnuHashTable, HashTable, ProgramHeader, Sym};
use object::{Endianness, LittleEndian, Object, ObjectSymbol};

use crate::{Elf, ElfAddr};

const ENDIAN: Endianness = Endianness::Little;
const HASH: u64 = 4;
const STRTAB: u64 = 5;
const SYMTAB: u64 = 6;
const STRSZ: u64 = 10;
const TEXTREL: u64 = 22;
const FLAGS: u64 = 30;
const FLAG_TEXTREL: u64 = 4;
const GNU_HASH: u64 = 0x6fff_fef5;

fn word_bytes(file: &[u8]) -> usize {
    if file.starts_with(b"\x7fELF\x01") { 4 } else { 8 }
}

/// Where the dynamic section lies in the file, and the address of the file's first byte.
fn layout(file: &[u8]) -> Option<(Range<usize>, u64)> {
    fn of<Header: FileHeader<Endian = Endianness>>(file: &[u8]) -> Option<(Range<usize>, u64)> {
        let header = Header::parse(file).ok().filter(|header| header.is_little_endian())?;
        let programs = header.program_headers(ENDIAN, file).ok()?;
        let of_type = |kind| programs.iter().find(|program| program.p_type(ENDIAN) == kind);
        let ((start, size), first) = (of_type(elf::PT_DYNAMIC)?.file_range(ENDIAN), of_type(elf::PT_LOAD)?);
        let base = first.p_vaddr(ENDIAN).into().checked_sub(first.p_offset(ENDIAN).into())?;
        Some((start as usize..start.checked_add(size)? as usize, base))
    }
    if word_bytes(file) == 4 { of::<FileHeader32<_>>(file) } else { of::<FileHeader64<_>>(file) }
}

/// The value of a word of any size.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn tag_and_value(entry: &[u8]) -> (u64, u64) {
    let (tag, value) = entry.split_at(entry.len() / 2);
    (little_endian(tag), little_endian(value))
}

/// Undoes what glibc's loader did to the dynamic section of a file whose first byte it put at `start`.
pub fn unrelocate(image: &mut [u8], start: u64) -> Option<()> {
    let ((dynamic, base), word) = (layout(image)?, word_bytes(image));
    for entry in image.get_mut(dynamic)?.chunks_exact_mut(2 * word) {
        if let (HASH | STRTAB | SYMTAB | GNU_HASH, address) = tag_and_value(entry)
            && address >= start
        {
            entry[word..].copy_from_slice(&(address - start).wrapping_add(base).to_le_bytes()[..word]);
        }
    }
    Some(())
}

/// Whether a table of strings has just `name` at `offset`.
fn is_name_at(names: &[u8], offset: u32, name: &[u8]) -> bool {
    let rest = names.get(offset as usize..).and_then(|text| text.strip_prefix(name));
    rest.is_some_and(|rest| rest.first() == Some(&0))
}

impl Elf {
    /// The size of an address.
    pub fn word_bytes(&self) -> usize {
        word_bytes(self.bytes())
    }

    fn dynamic_value(&self, wanted: u64) -> Option<u64> {
        let entries = self.bytes().get(layout(self.bytes())?.0)?.chunks_exact(2 * self.word_bytes());
        Some(entries.map(tag_and_value).find(|(tag, _)| *tag == wanted)?.1)
    }

    /// Whether the loader writes to its code.
    pub fn has_text_relocations(&self) -> bool {
        self.dynamic_value(TEXTREL).is_some()
            || self.dynamic_value(FLAGS).is_some_and(|flags| flags & FLAG_TEXTREL != 0)
    }

    /// Finds a symbol that a 64-bit file defines through its GNU hash table, and so reads few pages.
    pub fn export(&self, name: &str) -> Option<Range<ElfAddr>> {
        (self.word_bytes() == 8).then_some(())?;
        let bytes = |tag| self.bytes_from(ElfAddr(self.dynamic_value(tag)?));
        let table: &[[u8; 4]] = bytes(GNU_HASH)?.as_chunks().0;
        let word = |index: usize| table.get(index).map(|word| u32::from_le_bytes(*word) as usize);
        let (buckets, first_hashed, first_bucket) = (word(0)?, word(1)?, 4 + 2 * word(2)?);
        let hash = elf::gnu_hash(name.as_bytes()) as usize;
        for index in word(first_bucket + hash.checked_rem(buckets)?)?.. {
            let link = word(first_bucket + buckets + index.checked_sub(first_hashed)?)?;
            if link | 1 == hash | 1 {
                let symbol = bytes(SYMTAB)?.get(index * size_of::<Sym64<Endianness>>()..)?;
                let symbol: &Sym64<Endianness> = object::from_bytes(symbol).ok()?.0;
                let spelling = bytes(STRTAB)?.get(symbol.st_name.get(ENDIAN) as usize..)?;
                if spelling.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0)) {
                    let start = symbol.st_value.get(ENDIAN);
                    let end = start.checked_add(symbol.st_size.get(ENDIAN))?;
                    return (start < end).then_some(ElfAddr(start)..ElfAddr(end));
                }
            }
            if link & 1 != 0 {
                break;
            }
        }
        None
    }

    /// An export, or else a symbol of the full table. That is searched from end to end, and may be stripped.
    pub fn symbol(&self, name: &str) -> Option<Range<ElfAddr>> {
        self.export(name).or_else(|| {
            let object = self.object().ok()?;
            let symbol = object.symbol_by_name(name)?;
            Some(ElfAddr(symbol.address())..ElfAddr(symbol.address().checked_add(symbol.size())?))
        })
    }

    /// The value of a dynamic symbol that it defines, and whether that is a function which gives the address.
    pub fn loaded_definition(&self, name: &[u8]) -> Option<(u64, bool)> {
        fn find<Header: FileHeader<Endian = LittleEndian>>(file: &Elf, name: &[u8]) -> Option<(u64, bool)> {
            let (symbols, names) = file.symbols_as::<Header>()?;
            let names = file.bytes().get(names)?;
            let symbol = symbols.iter().find(|symbol| {
                !symbol.is_undefined(LittleEndian) && is_name_at(names, symbol.st_name(LittleEndian), name)
            })?;
            Some((symbol.st_value(LittleEndian).into(), symbol.st_type() == elf::STT_GNU_IFUNC))
        }
        if self.word_bytes() == 4 {
            find::<FileHeader32<_>>(self, name)
        } else {
            find::<FileHeader64<_>>(self, name)
        }
    }

    /// Whether any version of a 64-bit file's export is a function which gives the address.
    pub fn has_indirect_function(&self, name: &str) -> bool {
        let Some((symbols, names)) = self.loaded_symbols() else { return false };
        let names = self.bytes().get(names).unwrap_or_default();
        let mut indirect = symbols.iter().filter(|symbol| symbol.st_type() == elf::STT_GNU_IFUNC);
        indirect.any(|symbol| is_name_at(names, symbol.st_name(LittleEndian), name.as_bytes()))
    }

    /// The dynamic symbols of a 64-bit file, and where their names lie in it.
    pub fn loaded_symbols(&self) -> Option<(&[Sym64<LittleEndian>], Range<usize>)> {
        self.symbols_as::<FileHeader64<_>>().filter(|_| self.word_bytes() == 8)
    }

    fn symbols_as<Header: FileHeader<Endian = LittleEndian>>(
        &self,
    ) -> Option<(&[Header::Sym], Range<usize>)> {
        let value = |tag| self.dynamic_value(tag);
        let bytes = |tag| self.bytes_from(ElfAddr(value(tag)?));
        // Only the hash tables tell how many symbols there are.
        let count = match bytes(GNU_HASH) {
            Some(table) => {
                GnuHashTable::<Header>::parse(LittleEndian, table).ok()?.symbol_table_length(LittleEndian)?
            }
            None => HashTable::<Header>::parse(LittleEndian, bytes(HASH)?).ok()?.symbol_table_length(),
        };
        let names = self.range_from(ElfAddr(value(STRTAB)?))?;
        let names = names.start..names.end.min(names.start.saturating_add(value(STRSZ)? as usize));
        Some((object::slice_from_bytes(bytes(SYMTAB)?, count as usize).ok()?.0, names))
    }
}
