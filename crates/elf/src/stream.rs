//! A section that is decompressed only as far as it is read.
//!
//! Invariant: bytes that have been handed out are never written again.

use std::cell::RefCell;
use std::sync::Arc;

use flate2::{Decompress, FlushDecompress};
use memmap2::{MmapMut, MmapRaw};
use object::CompressionFormat;

use crate::{Elf, ElfError, Section};

/// Inflating less at a time costs more in copies of the window than it saves.
const STEP: usize = 128 << 10;

pub struct SectionStream {
    elf: Arc<Elf>,
    section: Section,
    contents: Contents,
}

enum Contents {
    Stored,
    Held(Vec<u8>),
    Inflating { output: MmapRaw, inflater: RefCell<Decompress> },
}

impl SectionStream {
    /// Refuses a compressed section that would grow past `limit` bytes.
    pub fn new(elf: Arc<Elf>, section: Section, limit: u64) -> Result<Self, ElfError> {
        let contents = match section.format {
            CompressionFormat::None => Contents::Stored,
            CompressionFormat::Zlib if section.size <= limit => Contents::Inflating {
                output: MmapMut::map_anon(section.size as usize)?.into(),
                inflater: RefCell::new(Decompress::new(false)),
            },
            _ => Contents::Held(section.data(elf.bytes(), limit)?.into_owned()),
        };
        Ok(Self { elf, section, contents })
    }

    /// Changes a private copy of the section, as relocation does.
    pub fn edit(&mut self, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.prefix(usize::MAX).to_vec();
        change(&mut bytes);
        self.contents = Contents::Held(bytes);
    }

    /// At least the first `length` bytes, unless the section is shorter or damaged.
    pub fn prefix(&self, length: usize) -> &[u8] {
        let stored = &self.elf.bytes()[self.section.stored.clone()];
        let (output, mut inflater) = match &self.contents {
            Contents::Stored => return stored,
            Contents::Held(bytes) => return bytes,
            Contents::Inflating { output, inflater } => (output, inflater.borrow_mut()),
        };
        let filled = inflater.total_out() as usize;
        if filled < length.min(output.len()) {
            let end = length.max(filled + STEP).min(output.len());
            // SAFETY: `filled..end` lies in the mapping, past every byte that has been handed
            // out, and `inflater` is borrowed for as long as this slice lives.
            let room =
                unsafe { std::slice::from_raw_parts_mut(output.as_mut_ptr().add(filled), end - filled) };
            // Past the zlib header. The checksum comes last, so a prefix cannot be checked anyway.
            let rest = stored.get(2 + inflater.total_in() as usize..).unwrap_or_default();
            // Damage shows as a short prefix.
            let _ = inflater.decompress(rest, room, FlushDecompress::None);
        }
        // SAFETY: the inflater has written this many bytes of the mapping, which `self` owns.
        unsafe { std::slice::from_raw_parts(output.as_ptr(), inflater.total_out() as usize) }
    }
}
