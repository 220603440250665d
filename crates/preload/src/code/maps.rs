//! The executable mappings of this process, with their lines from its `maps` file.

use linux_raw_sys::elf::PF_X;

use crate::image::Image;
use crate::os::{self, File};

const MAX_MAPPINGS: usize = 8192;
const TEXT_BYTES: usize = 1 << 20;
/// Some linkers' output has several mappings at offset zero, of which only the first is the header.
const HEADERS_TO_TRY: usize = 4;

#[derive(Clone, Copy)]
pub struct Mapping {
    pub start: u64,
    end: u64,
    /// Where the file's ELF header is. Zero if it has none.
    pub header: u64,
    /// Of the header's first bytes, which hold the layout and nearly always the build-id.
    fingerprint: u64,
    line: [u32; 2],
    is_used: bool,
}

impl Mapping {
    /// Whether `address` is in this mapping, or in the first page of its file.
    pub fn has(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address) || address.wrapping_sub(self.header) < os::PAGE
    }

    /// Whether its file is still the one that is loaded there.
    pub fn is_intact(&self) -> bool {
        self.header == 0 || fingerprint(self.header) == Some(self.fingerprint)
    }
}

/// The first kilobyte at `address`. It is copied by the kernel, since another thread may unmap it.
fn fingerprint(address: u64) -> Option<u64> {
    let mut words = [0_u64; 128];
    os::copy(address, &mut words).then(|| {
        words
            .iter()
            .fold(0_u64, |hash, word| (hash.rotate_left(5) ^ word).wrapping_mul(0x517c_c1b7_2722_0a95))
    })
}

/// All zeros is empty.
pub struct Maps {
    count: usize,
    text_length: usize,
    mappings: [Mapping; MAX_MAPPINGS],
    text: [u8; TEXT_BYTES],
}

/// The inode and start of the latest mappings at offset zero, oldest first.
type Headers = [(u64, u64); HEADERS_TO_TRY];

impl Maps {
    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings[..self.count]
    }

    fn index(&self, address: u64) -> Option<usize> {
        let index = self.mappings().partition_point(|mapping| mapping.end <= address);
        (self.mappings().get(index)?.start <= address).then_some(index)
    }

    pub fn find(&self, address: u64) -> Option<&Mapping> {
        self.index(address).map(|index| &self.mappings[index])
    }

    /// True once for each mapping, each time that the file is read.
    pub fn is_first_use(&mut self, address: u64) -> bool {
        self.index(address).is_some_and(|index| !core::mem::replace(&mut self.mappings[index].is_used, true))
    }

    /// With its newline.
    pub fn line(&self, mapping: &Mapping) -> &[u8] {
        &self.text[mapping.line[0] as usize..mapping.line[1] as usize]
    }

    pub fn clear(&mut self) {
        (self.count, self.text_length) = (0, 0);
    }

    /// Returns whether the file could be opened.
    pub fn read(&mut self) -> bool {
        let Some(file) = File::maps() else { return false };
        self.clear();
        let mut headers = Headers::default();
        file.each_line::<{ 24 << 10 }>(|line| _ = self.add(line, &mut headers));
        true
    }

    fn add(&mut self, line: &[u8], headers: &mut Headers) -> Option<()> {
        let number = |text: &[u8], radix| u64::from_str_radix(str::from_utf8(text).ok()?, radix).ok();
        let mut fields = line.trim_ascii_end().split(|byte| *byte == b' ').skip(1);
        let core::ops::Range { start, end } = os::range_of(line)?;
        if line.ends_with(b" [stack]\n") {
            os::set_main_stack(end);
        }
        let (rights, offset, inode) =
            (fields.next()?, number(fields.next()?, 16)?, number(fields.nth(1)?, 10)?);
        if offset == 0 && rights.starts_with(b"r") && (inode != 0 || line.ends_with(b"[vdso]\n")) {
            headers.rotate_left(1);
            headers[HEADERS_TO_TRY - 1] = (inode, start);
        }
        rights.contains(&b'x').then_some(())?;
        let candidates = headers.iter().filter(|header| header.0 == inode);
        let found =
            candidates.rev().find_map(|&(_, header)| describes(header, start, offset).then_some(header));
        let (header, fingerprint) =
            found.and_then(|header| Some((header, fingerprint(header)?))).unwrap_or_default();
        let text = self.text_length..self.text_length + line.len();
        self.text.get_mut(text.clone())?.copy_from_slice(line);
        *self.mappings.get_mut(self.count)? = Mapping {
            start,
            end,
            header,
            fingerprint,
            line: [text.start as u32, text.end as u32],
            is_used: false,
        };
        (self.count, self.text_length) = (self.count + 1, text.end);
        Some(())
    }
}

/// Whether the ELF header at `header` puts code from `offset` in its file at `start`.
fn describes(header: u64, start: u64, offset: u64) -> bool {
    let mut copy = [0; os::PAGE as usize / 8];
    os::copy(header, &mut copy)
        // SAFETY: the copy is a page long.
        && unsafe { Image::at(copy.as_ptr() as u64) }.is_some_and(|image| {
            let bias = image.bias.wrapping_sub(copy.as_ptr() as u64).wrapping_add(header);
            image.segments.iter().filter(|segment| segment.p_flags & PF_X != 0).any(|segment| {
                bias.wrapping_add(segment.p_vaddr.wrapping_sub(segment.p_offset) as u64)
                    == start.wrapping_sub(offset)
            })
        })
}
