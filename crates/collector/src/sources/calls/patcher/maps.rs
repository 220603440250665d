//! A process's mappings: its binaries, our regions beside them, and room for more.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::ProcessAddr;
use farprof_sys::procfs::{self, Mapping};

use super::binary::Binary;

/// A region's file is named by this and its binary's place, so a process's own mappings say what is patched.
const REGION_NAME: &str = "farprof-calls-";
/// Lower addresses are left unmapped, so that offsets from a null pointer still fault.
const LOWEST_ADDRESS: u64 = 2 << 20;

pub fn region_name(loaded: &Loaded) -> String {
    format!("{REGION_NAME}{:x}-{:x}", loaded.bias, loaded.code.start.0)
}

/// A binary in a process.
pub struct Loaded {
    pub binary: Arc<Binary>,
    /// What to add to the binary's addresses.
    pub bias: u64,
    /// Its executable mapping, or the first of them.
    pub code: Range<ProcessAddr>,
}

pub struct Maps(Vec<u8>);

impl Maps {
    pub fn read(tid: u32) -> io::Result<Self> {
        std::fs::read(format!("/proc/{tid}/maps")).map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = Mapping<'_>> {
        procfs::parse_maps(&self.0)
    }

    /// Each part of a region, after its binary's bias and the start of its code.
    pub fn regions(&self) -> impl Iterator<Item = (u64, u64, Range<u64>)> {
        self.iter().filter_map(|map| {
            let name = str::from_utf8(map.path).ok()?.strip_prefix("/memfd:")?.strip_prefix(REGION_NAME)?;
            let mut numbers = name.split([' ', '-']).map(|word| u64::from_str_radix(word, 16).ok());
            Some((numbers.next()??, numbers.next()??, map.start..map.end))
        })
    }

    pub fn binaries(&self, open: impl Fn(&[u8]) -> Option<Arc<Binary>>) -> Vec<Loaded> {
        let load = |map: Mapping| {
            let binary = open(map.path)?;
            let segment = binary.elf.segments.iter().find(|segment| {
                let end = segment.offset.0.saturating_add(segment.file_size);
                segment.executable
                    && segment.offset.0 < map.offset + (map.end - map.start)
                    && map.offset < end
            })?;
            let bias = map
                .start
                .wrapping_sub(map.offset)
                .wrapping_add(segment.offset.0)
                .wrapping_sub(segment.address.0);
            Some(Loaded { binary, bias, code: ProcessAddr(map.start)..ProcessAddr(map.end) })
        };
        let mut loaded: Vec<_> =
            self.iter().filter(|map| map.executable && map.path.starts_with(b"/")).filter_map(load).collect();
        loaded.dedup_by_key(|loaded| loaded.bias);
        loaded
    }

    /// Where `bytes` fit within `reach`: just below `near`, or else as far above it as can be,
    /// since the heap grows up from a program's end. Never where the stack grows.
    pub fn room(&self, bytes: u64, near: u64, reach: Range<u64>, page: u64) -> Option<u64> {
        let (mut free_from, mut below, mut above) = (LOWEST_ADDRESS.max(reach.start), None, None);
        for map in self.iter() {
            let start = (map.start.min(reach.end) / page * page).checked_sub(bytes);
            let is_stack = map.path == b"[stack]";
            if let Some(start) =
                start.filter(|start| *start >= free_from && !(is_stack && map.start - start < 1 << 40))
            {
                *if start < near { &mut below } else { &mut above } = Some(start);
            }
            if is_stack {
                break;
            }
            free_from = free_from.max(map.end);
        }
        below.or(above)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_goes_below_its_binary_or_far_above_the_heap() {
        let maps = Maps(
            b"400000-800000 r-xp 0 0:0 1 /app\n900000-a00000 rw-p 0 0:0 0 [heap]\n\
              7f0000000000-7f0000100000 r-xp 0 0:0 2 /lib\n7ffc00000000-7ffc00021000 rw-p 0 0:0 0 [stack]\n"
                .to_vec(),
        );
        let room = |bytes, near, reach| maps.room(bytes, near, reach, 4096);
        assert_eq!(room(0x1000, 0x40_0000, 0..0x8000_0000), Some(0x3f_f000));
        assert_eq!(room(0x30_0000, 0x40_0000, 0..0x8000_0000), Some(0x7fd0_0000));
        assert_eq!(room(0x30_0000, 0x40_0000, 0..0xb0_0000), None);
        assert_eq!(room(0x1000, 0x7f00_0000_0000, 0x7f00_0000_0000..0x7f00_8000_0000), None);
    }
}
