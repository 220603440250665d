//! Indexes the unwind tables of a file that has no `.eh_frame_hdr`, as `musl-gcc` makes them.
//!
//! The tables are loaded, but only the section headers say where, and those are in the file alone.

use core::ffi::CStr;
use core::slice;

use farprof_unwind::{Binary, IndexEntry};
use linux_raw_sys::elf::Elf_Ehdr;

use crate::footprint::{self, Use};
use crate::image::{Image, Indexed};
use crate::os::{self, File, WORD};

/// No function's entry is shorter.
const LEAST_ENTRY_BYTES: usize = 16;

/// `line` is the file's line of `maps`, and `header` the address of its first byte.
pub fn build(image: Image, header: u64, line: &[u8]) -> Option<Indexed> {
    let path = line.get(line.iter().position(|byte| *byte == b'/')?..line.len() - 1)?;
    let mut buffer = [0; 4097];
    buffer.get_mut(..path.len())?.copy_from_slice(path);
    let (address, size) = find_eh_frame(&File::open(CStr::from_bytes_until_nul(&buffer).ok()?)?, header)?;

    let room = image.bytes_from(address)?.get(..size)?.len() / LEAST_ENTRY_BYTES + 1;
    // SAFETY: the memory is new and stays while the shim records, and all zeros is a valid entry.
    let entries = unsafe {
        slice::from_raw_parts_mut(
            footprint::reserve(room * size_of::<IndexEntry>(), Use::Guarded)? as _,
            room,
        )
    };
    let mut count = 0;
    Image { indexed: Some(Indexed { address, size, entries: &[] }), ..image }.tables().each_in_eh_frame(
        |entry| {
            if let Some(slot) = entries.get_mut(count) {
                (*slot, count) = (entry, count + 1);
            }
        },
    );
    let entries: &mut [IndexEntry] = &mut entries[..count];
    entries.sort_unstable();
    Some(Indexed { address, size, entries })
}

/// The section's address and size, if the file is the one that is loaded at `header`.
fn find_eh_frame(file: &File, header: u64) -> Option<(u64, usize)> {
    let (mut loaded, start) = ([0; 64], file.read_at::<512>(0)?);
    let is_loaded = |loaded: &[u64]| loaded.iter().flat_map(|word| word.to_le_bytes()).eq(start);
    (os::copy(header, &mut loaded) && is_loaded(&loaded)).then_some(())?;
    // SAFETY: any bytes of that length are a header.
    let elf = unsafe { loaded.as_ptr().cast::<Elf_Ehdr>().read() };
    let read = |section: u16| {
        let place = elf.e_shoff as u64 + u64::from(section) * u64::from(elf.e_shentsize);
        let bytes = file.read_at::<{ 8 + 4 * WORD }>(place)?;
        // A header has 32 bits each for its name and its type, and then words: flags, address, offset and size.
        let word = |index: usize| usize::from_le_bytes(bytes[8..].as_chunks().0[index]);
        Some((u32::from_le_bytes(*bytes.first_chunk()?), word(1) as u64, word(2) as u64, word(3)))
    };
    let (_, _, names, _) = read(elf.e_shstrndx)?;
    let is_wanted = |name: u32| file.read_at(names.wrapping_add(name.into())) == Some(*b".eh_frame\0");
    let (_, address, _, size) = (0..elf.e_shnum).map_while(read).find(|section| is_wanted(section.0))?;
    Some((address, size))
}
