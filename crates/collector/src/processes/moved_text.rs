//! Code that a program has copied over itself, as servers do to get huge pages. The mapping then names no
//! file, but the addresses still mean what they did.
//!
//! Invariant: a copy gets a file's names only if it has that file's bytes. A library may as well have been
//! unloaded, and its place taken by generated code.

use farprof_capture::{AddressSpace, MappedFile};
use farprof_elf::{Elf, ElfAddr, FileOffset, ProcessAddr};
use farprof_sys::memory::read_process;
use farprof_sys::procfs::{self, Mapping};

const PAGE_BYTES: u64 = 4 << 10;
/// So many stretches are compared, spread over the copy. A few may hold breakpoints or patches.
const PROBES: u64 = 8;
const PROBE_BYTES: usize = 256;

/// Whether a mapping is of the kinds that hold such copies: anonymous, or of a temporary file.
pub fn may_be_copy(mapped: &MappedFile) -> bool {
    mapped.is_anonymous() || mapped.path.ends_with(b" (deleted)")
}

#[derive(PartialEq)]
enum Contents {
    Same,
    /// They have yet to be copied.
    Blank,
    Other,
}

/// Compares `length` bytes of a process from `start` with those of `elf` from `address`.
fn compare(pid: u32, start: u64, length: u64, elf: &Elf, address: ElfAddr) -> Contents {
    let file = elf.bytes_from(address).unwrap_or_default();
    let (mut same, mut blank) = (0, 0);
    for probe in 0..PROBES {
        let offset = length.min(file.len() as u64) * probe / PROBES;
        let wanted = &file[offset as usize..];
        let mut found = vec![0; wanted.len().min(PROBE_BYTES).min((length - offset) as usize)];
        if found.is_empty() || read_process(pid, start + offset, &mut found).ok() != Some(found.len()) {
            return Contents::Other;
        }
        let is_blank = found.iter().all(|byte| *byte == 0);
        (same, blank) =
            (same + u64::from(!is_blank && wanted.starts_with(&found)), blank + u64::from(is_blank));
    }
    match same + blank >= PROBES - 2 {
        true if same > 0 => Contents::Same,
        true => Contents::Blank,
        false => Contents::Other,
    }
}

/// Whether a new mapping is a copy of the code that `space` has in its place.
pub fn replaces_itself(pid: u32, mapped: &MappedFile, space: &AddressSpace) -> bool {
    let end = mapped.start.0.saturating_add(mapped.length);
    let Some((start, module, address)) =
        space.first_within(mapped.start..ProcessAddr(end)).filter(|found| found.1.elf().is_some())
    else {
        return false;
    };
    let is_still_loaded = || {
        let maps = procfs::read_maps(pid).unwrap_or_default();
        procfs::parse_maps(&maps).any(|map| map.path.starts_with(module.definition.path.as_bytes()))
    };
    match module.elf().map(|elf| compare(pid, start.0, end - start.0, elf, address)) {
        Some(Contents::Same) => true,
        Some(Contents::Blank) => is_still_loaded(),
        Some(Contents::Other) | None => false,
    }
}

/// The mappings of files that a copy at `index` of a running process's `maps` lies between. A loaded ELF file
/// has several.
pub fn neighbours<'a>(maps: &[Mapping<'a>], index: usize) -> Vec<Mapping<'a>> {
    let is_file =
        |map: &&Mapping| map.path.starts_with(b"/") && map.inode != 0 && !map.path.ends_with(b" (deleted)");
    let near = [
        maps[..index].iter().rev().take(4).find(is_file),
        maps[index..].iter().skip(1).take(4).find(is_file),
    ];
    let is_loaded = |map: &&Mapping| maps.iter().filter(|other| other.inode == map.inode).nth(1).is_some();
    near.into_iter().flatten().filter(is_loaded).copied().collect()
}

/// If `copy` has the code of `elf`, of which `neighbour` is a part, the offset in that file of its start.
pub fn offset_of_copy(pid: u32, copy: &Mapping, neighbour: &Mapping, elf: &Elf) -> Option<FileOffset> {
    // Segments can share a page of the file, so each is tried.
    let holders = elf.segments.iter().filter(|segment| {
        (segment.offset.0 / PAGE_BYTES * PAGE_BYTES..segment.offset.0.saturating_add(segment.file_size))
            .contains(&neighbour.offset)
    });
    let mut biases = holders.map(|segment| {
        segment
            .address
            .0
            .wrapping_add(neighbour.offset)
            .wrapping_sub(segment.offset.0)
            .wrapping_sub(neighbour.start)
    });
    biases.find_map(|bias| {
        let (first, end) = (copy.start.wrapping_add(bias), copy.end.wrapping_add(bias));
        let mut code = elf.segments.iter().filter(|segment| segment.executable);
        let code =
            code.find(|code| code.address.0 < end && first < code.address.0.saturating_add(code.file_size))?;
        let address = first.max(code.address.0);
        let is_same =
            compare(pid, address.wrapping_sub(bias), end - address, elf, ElfAddr(address)) == Contents::Same;
        code.offset.0.checked_add(first)?.checked_sub(code.address.0).filter(|_| is_same).map(FileOffset)
    })
}
