//! Does the loader's work on the shim, so that a process needs only to map one file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use farprof_elf::Elf;
use farprof_shm::join::{ENTRY, fixup};
use farprof_sys::procfs;
use object::elf::{
    FileHeader32, FileHeader64, PF_W, PT_LOAD, ProgramHeader32, ProgramHeader64, R_ARM_ABS32, R_ARM_RELATIVE,
};
use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{LittleEndian, Object, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget};

use super::is_named;
use super::process::Library;
use crate::arch::RELATIVE_RELOCATION;
use crate::memory::allocator::shim_for;
use crate::preloaded::libraries;

const ENDIAN: LittleEndian = LittleEndian;

/// The shim as it lies in memory: each address is its own offset. The fixups come last.
pub struct Image {
    pub name: String,
    pub bytes: u64,
    pub code_bytes: u64,
    pub entry: u64,
    pub fixups: u64,
    loaded: Vec<u8>,
    fixup_words: Vec<u64>,
}

/// The value of one of the C library's symbols, and what kind of fixup that is.
fn import(libc: &Library, name: &[u8]) -> Option<[u64; 2]> {
    let (value, is_indirect) = libc.elf.loaded_definition(name)?;
    Some([libc.bias.wrapping_add(value), if is_indirect { fixup::INDIRECT } else { fixup::ABSOLUTE }])
}

/// Weak imports and the place of thread-local data stay zero, by which the shim knows that it has joined.
fn fixups<Header: FileHeader<Endian = LittleEndian>>(
    file: &ElfFile<Header>,
    loaded: &[u8],
    libc: &Library,
) -> Result<Vec<u64>> {
    let mut words = Vec::new();
    for (place, relocation) in file.dynamic_relocations().into_iter().flatten() {
        let RelocationFlags::Elf { r_type } = relocation.flags() else { continue };
        // 32-bit Arm has the addend in the word itself.
        let addend = match loaded.get(place as usize..).and_then(<[u8]>::first_chunk) {
            Some(word) if !file.is_64() && [R_ARM_ABS32, R_ARM_RELATIVE].contains(&r_type) => {
                u32::from_le_bytes(*word).into()
            }
            _ => relocation.addend() as u64,
        };
        let RelocationTarget::Symbol(index) = relocation.target() else {
            if r_type == if file.is_64() { RELATIVE_RELOCATION } else { R_ARM_RELATIVE } {
                words.extend([place, addend, fixup::RELATIVE]);
            } else if r_type.0 != 0 {
                // The place of thread-local data, where the linker may have left its offset in the file's block.
                words.extend([place, 0, fixup::ABSOLUTE]);
            }
            continue;
        };
        let symbol =
            file.dynamic_symbol_table().context("the shim has no symbols")?.symbol_by_index(index)?;
        match symbol.kind() {
            object::SymbolKind::Tls => {}
            _ if !symbol.is_undefined() => words.extend([place, symbol.address() + addend, fixup::RELATIVE]),
            _ if symbol.is_weak() => {}
            _ => match import(libc, symbol.name_bytes()?) {
                Some([value, kind]) => words.extend([place, value.wrapping_add(addend), kind]),
                None => bail!("its C library lacks {}", symbol.name()?),
            },
        }
    }
    Ok(words)
}

impl Image {
    pub fn of_shim_for(libc: &Library) -> Result<Self> {
        let shim = shim_for(&libc.elf).context("no build of the shim suits its C library")?;
        match libc.elf.word_bytes() {
            4 if farprof_sys::arch::arm::IS_RUN_HERE => Self::lay_out::<FileHeader32<_>>(&shim, libc),
            _ => Self::lay_out::<FileHeader64<_>>(&shim, libc),
        }
    }

    fn lay_out<Header: FileHeader<Endian = LittleEndian>>(
        library: &libraries::Library,
        libc: &Library,
    ) -> Result<Self> {
        let (bytes, page) = (library.bytes()?, rustix::param::page_size() as u64);
        let file = ElfFile::<Header>::parse(bytes)?;
        let (mut loaded, mut end, mut code_end, mut data_start) = (Vec::new(), 0, 0, u64::MAX);
        for segment in file.elf_program_headers().iter().filter(|segment| segment.p_type(ENDIAN) == PT_LOAD) {
            let (start, (offset, length)): (u64, _) =
                (segment.p_vaddr(ENDIAN).into(), segment.file_range(ENDIAN));
            loaded.resize(start as usize, 0);
            loaded.extend(&bytes[offset as usize..][..length as usize]);
            end = start + segment.p_memsz(ENDIAN).into();
            match segment.p_flags(ENDIAN).contains(PF_W) {
                true => data_start = data_start.min(start),
                false => code_end = end,
            }
        }
        let code_bytes = code_end.next_multiple_of(page);
        ensure!(code_bytes <= data_start, "the shim's code and data share a page");
        flatten_headers(&mut loaded, file.is_64()).context("the shim is damaged")?;

        let (entries, fixups) = (fixups(&file, &loaded, libc)?, end.next_multiple_of(8));
        let fixup_words = [vec![entries.len() as u64 / 3, fixups], entries].concat();
        Ok(Self {
            name: library.file_name(),
            // The last page is empty, so that the file has its full length only once all is written.
            bytes: (fixups + 8 * fixup_words.len() as u64).next_multiple_of(page) + page,
            code_bytes,
            entry: Elf::from_bytes(bytes)?
                .loaded_definition(ENTRY.as_bytes())
                .context("the shim has no entry")?
                .0,
            fixups,
            loaded,
            fixup_words,
        })
    }

    pub fn write(&self, file: &File) -> io::Result<()> {
        let fixups: Vec<u8> = self.fixup_words.iter().flat_map(|word| word.to_le_bytes()).collect();
        file.write_all_at(&self.loaded, 0)?;
        file.write_all_at(&fixups, self.fixups)?;
        file.set_len(self.bytes)
    }

    /// Where the process has it whole, from this join or an earlier one.
    pub fn find_in(&self, pid: u32) -> Option<u64> {
        let maps = procfs::read_maps(pid).ok()?;
        let data = procfs::parse_maps(&maps)
            .filter(|map| is_named(map, &self.name) && !map.executable && map.offset == self.code_bytes);
        Some(data.min_by_key(|map| map.inode)?.start - self.code_bytes)
    }
}

/// Makes the headers describe the image, since the shim and the collector find its unwind tables by them.
fn flatten_headers(image: &mut [u8], is_64_bit: bool) -> Option<()> {
    macro_rules! flatten {
        ($header:ident, $segment:ident) => {{
            let (header, _) = object::from_bytes_mut::<$header<LittleEndian>>(image).ok()?;
            let (first, count) = (header.e_phoff(ENDIAN) as usize, header.e_phnum(ENDIAN).into());
            (header.e_shoff, header.e_shnum, header.e_shstrndx) = Default::default();
            let (segments, _) =
                object::slice_from_bytes_mut::<$segment<LittleEndian>>(image.get_mut(first..)?, count)
                    .ok()?;
            segments.iter_mut().for_each(|segment| segment.p_offset = segment.p_vaddr);
        }};
    }
    match is_64_bit {
        true => flatten!(FileHeader64, ProgramHeader64),
        false => flatten!(FileHeader32, ProgramHeader32),
    }
    Some(())
}
