//! The dynamic symbols of an ELF file that the loader has laid out in this process.

use core::ffi::{CStr, c_char};

use linux_raw_sys::elf::{DT_GNU_HASH, DT_HASH, DT_NULL, DT_STRTAB, DT_SYMTAB, DT_VERSYM};
use linux_raw_sys::elf::{Elf_Dyn, Elf_Phdr, Elf_Sym, PT_DYNAMIC, PT_LOAD};

const HIDDEN_VERSION: u16 = 0x8000;

/// # Safety
/// `section` is a loaded file's dynamic section.
pub unsafe fn dynamic_value(section: *const Elf_Dyn, tag: usize) -> Option<usize> {
    // SAFETY: the loader has read the same list, which ends with a null tag.
    unsafe {
        let mut entries = (0..).map(|index| &*section.add(index)).take_while(|entry| entry.d_tag != DT_NULL);
        Some(entries.find(|entry| entry.d_tag == tag)?.d_un.d_ptr)
    }
}

#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    bias: u64,
    segments: &'a [Elf_Phdr],
}

impl<'a> Loaded<'a> {
    /// # Safety
    /// A file with these segments is loaded at this bias, and stays so for `'a`.
    pub unsafe fn new(bias: u64, segments: &'a [Elf_Phdr]) -> Self {
        Self { bias, segments }
    }

    pub fn dynamic_section(self) -> Option<*const Elf_Dyn> {
        let segment = self.segments.iter().find(|segment| segment.p_type == PT_DYNAMIC)?;
        Some(self.bias.wrapping_add(segment.p_vaddr as u64) as *const Elf_Dyn)
    }

    pub fn value(self, tag: usize) -> Option<usize> {
        // SAFETY: the file is loaded.
        unsafe { dynamic_value(self.dynamic_section()?, tag) }
    }

    pub fn table<T>(self, tag: usize) -> Option<*const T> {
        let (value, bias) = (self.value(tag)?, self.bias as usize);
        let has_it = |segment: &Elf_Phdr| {
            segment.p_type == PT_LOAD
                && value.wrapping_sub(bias).wrapping_sub(segment.p_vaddr) < segment.p_filesz
        };
        // glibc has added the bias already. musl has not.
        Some(if self.segments.iter().any(has_it) { value } else { value.wrapping_add(bias) } as *const T)
    }

    /// The first definition of `name` that `is_wanted`, which is also told whether it is the default version.
    pub fn symbol(self, name: &CStr, is_wanted: impl Fn(&Elf_Sym, bool) -> bool) -> Option<*const Elf_Sym> {
        let (symbols, names) = (self.table::<Elf_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the loader trusts the same tables.
        unsafe {
            Some(symbols.add(self.search(name, |index| {
                let symbol = &*symbols.add(index);
                symbol.st_shndx != 0
                    && is_wanted(
                        symbol,
                        versions.is_none_or(|versions| *versions.add(index) & HIDDEN_VERSION == 0),
                    )
                    && CStr::from_ptr(names.add(symbol.st_name as usize)) == name
            })?))
        }
    }

    /// The index of the first symbol with the hash of `name` that `is_wanted`.
    fn search(self, name: &CStr, is_wanted: impl Fn(usize) -> bool) -> Option<usize> {
        // SAFETY: the indices are those of the loader's own hash table.
        let word = |table: *const u32, index: usize| unsafe { *table.add(index) } as usize;
        let Some(table) = self.table(DT_GNU_HASH) else {
            return (0..word(self.table(DT_HASH)?, 1)).find(|index| is_wanted(*index));
        };
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381_u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()));
        // A filter of native words comes before the buckets.
        let first_bucket = 4 + size_of::<usize>() / 4 * word(table, 2);
        let (buckets, first_hashed) = (word(table, 0), word(table, 1));
        let mut index = word(table, first_bucket + (hash as usize).checked_rem(buckets)?);
        while index >= first_hashed.max(1) {
            if is_wanted(index) {
                return Some(index);
            }
            let is_last = word(table, first_bucket + buckets + index - first_hashed) & 1 == 1;
            index = if is_last { 0 } else { index + 1 };
        }
        None
    }
}
