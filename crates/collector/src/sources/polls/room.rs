//! Room in a running process for a little code and a few counters: the unused ends of its files' last pages.
//!
//! Invariant: only files that stay loaded are used, and nothing that was put there is taken away, since a
//! thread may be in the middle of it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use farprof_capture::AddressSpace;
use farprof_elf::Elf;
use farprof_sys::procfs::Mapping;
use object::{Object, ObjectSegment};

/// Marks the end of a page of data as ours, for a later recording.
const MARK: [u8; 8] = *b"farprof1";
/// Threads on different CPUs write neighbouring counters.
const LINE_BYTES: u64 = 64;
/// The call counter's start-up code goes at the very end of a page of code.
const CODE_FROM_END: u64 = 256;

#[derive(Default)]
pub struct Room {
    code: Option<u64>,
    data: Vec<Range<u64>>,
}

/// The program itself, and libraries that are never unloaded. The loader allocates from the end of its own data.
fn stays_loaded(path: &str, is_program: bool) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    is_program
        || ["librte_", "libdpdk", "libc.so", "libm.so", "libnuma."]
            .iter()
            .any(|known| name.starts_with(known))
}

/// The unused rest of the page in which each segment ends, in the file's own addresses.
fn page_ends(elf: &Elf, page: u64) -> Vec<Range<u64>> {
    let Ok(object) = elf.object() else { return Vec::new() };
    let used: Vec<_> =
        object.segments().map(|own| own.address()..own.address().saturating_add(own.size())).collect();
    let rests = used.iter().filter_map(|own| Some(own.end..own.end.checked_next_multiple_of(page)?));
    rests.filter(|rest| used.iter().all(|other| other.end <= rest.start || other.start >= rest.end)).collect()
}

impl Room {
    pub fn find(space: &AddressSpace, maps: &[Mapping], program: &[u8]) -> Self {
        let (mut room, page) = (Self::default(), rustix::param::page_size() as u64);
        // musl's allocator takes the ends of all files' data.
        if space.modules().any(|(_, module, _)| module.definition.path.contains("ld-musl")) {
            return room;
        }
        for (start, module, first) in space.modules() {
            let path = &module.definition.path;
            let Some(elf) = module.elf().filter(|_| stays_loaded(path, path.as_bytes() == program)) else {
                continue;
            };
            for rest in page_ends(elf, page) {
                let [start, end] =
                    [rest.start, rest.end].map(|at| at.wrapping_add(start.0).wrapping_sub(first.0));
                let Some(map) = maps.iter().find(|map| map.start <= start && end <= map.end && start < end)
                else {
                    continue;
                };
                if map.executable && !map.writable && end - start >= CODE_FROM_END {
                    room.code.get_or_insert(end - CODE_FROM_END);
                } else if map.writable && !room.data.iter().any(|known| known.end == end) {
                    room.data.push(start.next_multiple_of(LINE_BYTES)..end);
                }
            }
        }
        room
    }

    pub fn place_code(&self, memory: &File, code: &[u8]) -> Option<u64> {
        self.code.filter(|address| memory.write_all_at(code, *address).is_ok())
    }

    /// Gives the address of `bytes` writable bytes.
    pub fn take_data(&mut self, memory: &File, bytes: u64) -> Option<u64> {
        let block = (bytes + MARK.len() as u64).next_multiple_of(LINE_BYTES);
        while let Some(rest) = self.data.last_mut() {
            if rest.start + block > rest.end {
                self.data.pop();
                continue;
            }
            rest.end -= block;
            let mut found = vec![0; block as usize];
            memory.read_exact_at(&mut found, rest.end).ok()?;
            if found.starts_with(&MARK) || found.iter().all(|byte| *byte == 0) {
                return memory.write_all_at(&MARK, rest.end).ok().map(|()| rest.end + MARK.len() as u64);
            }
        }
        None
    }
}
