//! Finds the code blob at an address in the JVM's code cache.
//!
//! The cache is a few heaps of equal segments. Each has a map with a byte for each segment, which says how many
//! segments to go back towards the start of its block.

use std::ops::Range;
use std::rc::Rc;

use farprof_wire::Frame;

use super::interpreter::{self, Interpreter};
use super::nmethod::{self, Nmethod, Place};
use super::structs::Structs;
use crate::cache::{Cache, Found, Frees, Identity, Reading};
use crate::memory::{number_at, read_c_string, read_vec, read_word, word_at};
use crate::names::{Interner, Name};

const FREE_SEGMENT: u8 = 0xff;
/// How much of a segment map is read at a time.
const MAP_WINDOW: u64 = 512;
const MAX_HEAPS: u64 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StubKind {
    /// Passes a Java call on to its method, and so returns to a Java call site.
    Dispatch,
    /// Passes an exception to the caller of a method whose frame is gone.
    Unwind,
    /// Its caller pushes two arguments.
    SubtypeCheck,
    /// Called by native code, and pushes nothing.
    Frameless,
    /// Entered in place of any instruction that polls.
    Safepoint,
    /// Called by native code, through the foreign function API.
    Upcall,
    Other,
}

pub enum Code {
    Interpreter(Interpreter),
    Compiled(Nmethod),
    Stub(Frame, StubKind),
}

pub struct Blob {
    pub range: Range<u64>,
    /// With the return address. Zero if its frame has no fixed size.
    pub frame_bytes: u64,
    pub code: Code,
}

struct Heap {
    range: Range<u64>,
    segment_map: u64,
    segment_shift: u32,
}

struct Layout {
    block_header: usize,
    block_used: usize,
    name: usize,
    size: usize,
    frame_words: usize,
    /// Its offset and its size.
    frame_complete: (usize, usize),
    code: Place,
    nmethod: nmethod::Layout,
    interpreter: interpreter::Layout,
}

pub struct CodeCache {
    heaps: Vec<Heap>,
    layout: Layout,
    blobs: Cache<Blob>,
}

fn heaps(structs: &Structs) -> Option<Vec<Heap>> {
    let pid = structs.pid();
    let field = |start: u64, names| read_word(pid, start.wrapping_add(structs.field(names)?));
    let addresses = match structs.value("CodeCache::_heaps", 8) {
        None => vec![structs.value("CodeCache::_heap", 8)?],
        Some(array) => {
            let count = u64::from(field(array, "GrowableArrayBase::_len GenericGrowableArray::_len")? as u32);
            let items = field(array, "GrowableArray<int>::_data")?;
            (0..count.min(MAX_HEAPS))
                .map(|index| read_word(pid, items.wrapping_add(8 * index)))
                .collect::<Option<_>>()?
        }
    };
    let heap = |address: u64| {
        let memory = address.wrapping_add(structs.field("CodeHeap::_memory")?);
        let map = address.wrapping_add(structs.field("CodeHeap::_segmap")?);
        Some(Heap {
            range: field(memory, "VirtualSpace::_low")?..field(memory, "VirtualSpace::_high_boundary")?,
            segment_map: field(map, "VirtualSpace::_low")?,
            segment_shift: Some(field(address, "CodeHeap::_log2_segment_size")? as u32)
                .filter(|shift| *shift < 16)?,
        })
    };
    addresses.into_iter().map(heap).collect()
}

impl Heap {
    fn block_at(&self, pid: u32, address: u64) -> Option<u64> {
        let mut segment = (address - self.range.start) >> self.segment_shift;
        loop {
            let first = segment.saturating_sub(MAP_WINDOW - 1);
            let map = read_vec(pid, self.segment_map.wrapping_add(first), segment - first + 1)?;
            while segment >= first {
                match map[(segment - first) as usize] {
                    0 => return Some(self.range.start + (segment << self.segment_shift)),
                    FREE_SEGMENT => return None,
                    back => segment = segment.checked_sub(back.into())?,
                }
            }
        }
    }
}

impl CodeCache {
    pub fn new(structs: &Structs, version: u64, unloads: Option<Frees>) -> Option<Self> {
        let layout = Layout {
            block_header: structs.size("HeapBlock")?,
            block_used: structs.offset("HeapBlock::Header::_used")?,
            name: structs.offset("CodeBlob::_name")?,
            size: structs.offset("CodeBlob::_size")?,
            frame_words: structs.offset("CodeBlob::_frame_size")?,
            frame_complete: (
                structs.offset("CodeBlob::_frame_complete_offset")?,
                if version >= 23 { 2 } else { 4 },
            ),
            code: Place::of(structs, &["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
            nmethod: nmethod::Layout::new(structs, version)?,
            interpreter: interpreter::Layout::new(structs)?,
        };
        Some(Self { heaps: heaps(structs)?, layout, blobs: Cache::new(unloads) })
    }

    pub fn holds(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    pub fn blob(&mut self, address: u64, reading: Reading, interner: &mut Interner) -> Option<Rc<Blob>> {
        match self.blobs.find(address, reading) {
            Found::Current(blob) => Some(blob),
            Found::InDoubt => None,
            Found::Nothing => {
                let heap = self.heaps.iter().find(|heap| heap.range.contains(&address))?;
                let mut identity = Identity::default();
                let blob = self.layout.read(
                    reading.pid,
                    heap.block_at(reading.pid, address)?,
                    &mut identity,
                    interner,
                )?;
                if !blob.range.contains(&address) {
                    return None;
                }
                self.blobs.insert(blob.range.clone(), blob, identity, reading);
                self.blobs.current(address, reading)
            }
        }
    }
}

impl Layout {
    fn read(&self, pid: u32, block: u64, identity: &mut Identity, interner: &mut Interner) -> Option<Blob> {
        let bytes = read_vec(pid, block, (self.block_header + self.nmethod.size) as u64)?;
        let (start, header) = (block + self.block_header as u64, &bytes[self.block_header..]);
        if bytes.get(self.block_used) != Some(&1) {
            return None;
        }
        identity.add(block + self.block_used as u64, &[1]);
        identity.add(start + self.name as u64, header.get(self.name..self.name + 8)?);
        let name = read_c_string::<128>(pid, word_at(header, self.name))?;
        let code = match name.as_str() {
            "Interpreter" => Code::Interpreter(self.interpreter.read(pid)?),
            "nmethod" | "native nmethod" => {
                let code = self.code.address(start, header);
                // It is negative for code that has no frame.
                let (field, size) = self.frame_complete;
                let framed =
                    Some(number_at(header, field, size)).filter(|offset| offset >> (8 * size - 1) == 0);
                Code::Compiled(self.nmethod.read(
                    pid,
                    start,
                    header,
                    [code, code.checked_add(framed.unwrap_or(0))?],
                    identity,
                )?)
            }
            _ => Code::Stub(interner.frame(Name::plain(stub_name(&name))), stub_kind(&name)),
        };
        let frame_words = number_at(header, self.frame_words, 4) as i32;
        let range = start..start + number_at(header, self.size, 4);
        Some(Blob { range, frame_bytes: 8 * frame_words.max(0) as u64, code })
    }
}

/// The JVM generates its routines in several blobs, such as `StubRoutines (2)`, which differ between versions.
fn stub_name(blob: &str) -> &str {
    if blob.starts_with("StubRoutines") { "StubRoutines" } else { blob }
}

fn stub_kind(blob: &str) -> StubKind {
    match blob {
        "SafepointBlob" => StubKind::Safepoint,
        _ if ["adapters", "vtable", "InlineCacheBuffer"].iter().any(|word| blob.contains(word)) => {
            StubKind::Dispatch
        }
        _ if blob.contains("unwind_exception") => StubKind::Unwind,
        _ if blob.contains("slow_subtype_check") => StubKind::SubtypeCheck,
        _ if blob.starts_with("flush_icache") => StubKind::Frameless,
        _ if blob.to_lowercase().starts_with("upcall") => StubKind::Upcall,
        _ => StubKind::Other,
    }
}
