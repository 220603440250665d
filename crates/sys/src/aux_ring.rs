//! A perf ring with an AUX area, into which the processor itself writes.

use std::io;
use std::os::fd::AsFd;

use memmap2::{MmapOptions, MmapRaw};

use crate::perf::Event;
use crate::ring::Ring;

/// `PERF_RECORD_AUX`, and its flag for data that did not fit.
const AUX_RECORD: u32 = 11;
const TRUNCATED: u64 = 1;

pub struct AuxRing {
    /// The kernel wants it unmapped first.
    area: MmapRaw,
    ring: Ring,
}

impl AuxRing {
    /// `size` is a power of two, and at least a page. The ring before it takes two pages more.
    pub fn map(owner: Event, size: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let (ring, offset) = (Ring::map(owner, page)?, 2 * page as u64);
        // SAFETY: the ring owns this page, and the kernel reads these fields only in the next call.
        unsafe {
            (&raw mut (*ring.control.as_ptr()).aux_offset).write_volatile(offset);
            (&raw mut (*ring.control.as_ptr()).aux_size).write_volatile(size as u64);
        }
        Ok(Self { area: MmapOptions::new().offset(offset).len(size).map_raw(&ring.as_fd())?, ring })
    }

    pub fn owner(&self) -> &Event {
        self.ring.owner()
    }

    /// Hands over each piece that has been written, and whether what followed it was lost. The event must
    /// be disabled, since only then does the processor say how far it has got.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8], bool)) {
        let (size, head) = (self.area.len(), self.ring.head());
        for (first, second) in self.ring.unread() {
            let words = Vec::from_iter(
                [first, second].concat().as_chunks().0.iter().copied().map(u64::from_ne_bytes),
            );
            if let [header, position, length, flags, ..] = words[..]
                && header as u32 == AUX_RECORD
            {
                let start = position as usize & (size - 1);
                // SAFETY: it lies within the area, which nothing writes while the event is disabled.
                let piece = unsafe {
                    std::slice::from_raw_parts(
                        self.area.as_ptr().add(start),
                        (length as usize).min(size - start),
                    )
                };
                take(piece, flags & TRUNCATED != 0);
            }
        }
        self.ring.release(head);
        let control = self.ring.control.as_ptr();
        // SAFETY: the ring owns this page, and the kernel leaves the head alone while the event is disabled.
        unsafe {
            (&raw mut (*control).aux_tail).write_volatile((&raw const (*control).aux_head).read_volatile())
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn pieces_come_by_their_records_and_their_room_is_given_back() {
        let (file, page) = (tempfile::tempfile().unwrap(), rustix::param::page_size() as u64);
        file.set_len(3 * page).unwrap();
        let put = |at: u64, words: &[u64]| {
            file.write_all_at(&Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes())), at).unwrap();
        };
        let header = |kind: u64, words: u64| kind | (8 * words) << 48;
        let mut ring = AuxRing::map(file.try_clone().unwrap().into(), page as usize).unwrap();
        put(page, &[header(12, 2), 0, header(11, 4), 0, 2, 0, header(11, 4), page + 4, 3, 1]);
        file.write_all_at(b"ab__cde", 2 * page).unwrap();
        put(1024, &[80, 0, 0, 0, page + 7]);
        let mut pieces = Vec::new();
        for _ in 0..2 {
            ring.drain(|piece, is_cut| pieces.push((piece.to_vec(), is_cut)));
        }
        assert_eq!(pieces, [(b"ab".to_vec(), false), (b"cde".to_vec(), true)]);
        let mut fields = [0; 24];
        file.read_exact_at(&mut fields, 1064).unwrap();
        assert_eq!(fields, [page + 7, 2 * page, page].map(u64::to_ne_bytes).as_flattened());
    }
}
