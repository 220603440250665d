//! Indexes the unwind tables of a file that has no `.eh_frame_hdr`, as `musl-gcc` makes them.
//!
//! The tables are loaded, but only the section headers say where, and those are in the file alone.

use core::ffi::CStr;
use core::slice;

use farprof_unwind::{Binary, IndexEntry};

use crate::footprint::{self, Use};
use crate::image::{Image, Indexed};
use crate::os::{self, File};

const SECTION_HEADER_BYTES: u64 = 64;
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
    // The fields are `e_shoff`, `e_shnum` and `e_shstrndx`, then `sh_name`, `sh_addr`, `sh_offset` and `sh_size`.
    let (table, sections, names) = (loaded[5], loaded[7] >> 32 & 0xffff, loaded[7] >> 48);
    let field = |section: u64, word: u64| {
        file.read_at(table.wrapping_add(section * SECTION_HEADER_BYTES + 8 * word)).map(u64::from_le_bytes)
    };
    let names = field(names, 3)?;
    let name = |section| file.read_at(names.wrapping_add(field(section, 0)? & 0xffff_ffff));
    let section = (0..sections).find(|section| name(*section) == Some(*b".eh_frame\0"))?;
    Some((field(section, 2)?, field(section, 4)? as usize))
}
