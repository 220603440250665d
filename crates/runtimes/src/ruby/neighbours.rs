//! Finds the iseq of an instruction that no read frame has had.
//!
//! Nothing leads from an instruction to its iseq. But iseqs that were compiled together have their instructions
//! close in one heap, and their objects close in another. So the objects around those of its neighbours are tried.

use std::collections::BTreeMap;
use std::ops::Range;

use farprof_sys::clock::SECOND;
use farprof_sys::memory::read_process_parts;
use rustc_hash::FxHashMap;

use super::iseq::{BODY_HEAD_BYTES, ISEQ_BODY, instructions_in, is_iseq};
use crate::memory::{read_vec, word_at};

/// Ruby's heap pages are this size, or a multiple.
const PAGE: u64 = 16 << 10;
/// One search looks at this many neighbours on each side, and reads at most this many pages.
const NEIGHBOURS: usize = 64;
const PAGES_A_SEARCH: usize = 12;
const REREAD_NS: u64 = 5 * SECOND;
const MAX_ISEQS: usize = 1 << 18;

#[derive(Default)]
pub struct Neighbours {
    /// By first instruction: the end of the instructions, and the object. It may be out of date.
    iseqs: BTreeMap<u64, (u64, u64)>,
    /// When each page was read.
    pages: FxHashMap<u64, u64>,
}

impl Neighbours {
    pub fn add(&mut self, instructions: Range<u64>, object: u64) {
        if self.iseqs.len() >= MAX_ISEQS {
            *self = Self::default();
        }
        self.iseqs.insert(instructions.start, (instructions.end, object));
    }

    /// The object that probably has `place`. It is forgotten here, so that a stale one is given only once.
    pub fn take(&mut self, pid: u32, place: u64, now: u64) -> Option<u64> {
        for _ in 0..PAGES_A_SEARCH {
            if let Some((&start, &(end, object))) = self.iseqs.range(..=place).next_back()
                && place <= end
            {
                self.iseqs.remove(&start);
                return Some(object);
            }
            let page = self.next_page(place, now)?;
            self.pages.insert(page, now);
            self.read_page(pid, page);
        }
        None
    }

    fn next_page(&self, place: u64, now: u64) -> Option<u64> {
        let (mut below, mut above) = (self.iseqs.range(..=place).rev(), self.iseqs.range(place..));
        let nearest = (0..NEIGHBOURS).flat_map(|_| [below.next(), above.next()]).flatten();
        let pages: Vec<_> = nearest.map(|(_, (_, object))| object - object % PAGE).collect();
        let adjacent =
            pages.iter().take(4).flat_map(|page| [page.wrapping_sub(PAGE), page.wrapping_add(PAGE)]);
        let is_unread = |page: &u64| self.pages.get(page).is_none_or(|read| now > read + REREAD_NS);
        pages.iter().copied().chain(adjacent).find(is_unread)
    }

    fn read_page(&mut self, pid: u32, page: u64) {
        let bytes = read_vec(pid, page, PAGE).unwrap_or_default();
        let offsets: Vec<_> =
            (0..bytes.len()).step_by(8).filter(|at| is_iseq(word_at(&bytes, *at))).collect();
        let bodies: Vec<_> =
            offsets.iter().map(|at| (word_at(&bytes, at + ISEQ_BODY), BODY_HEAD_BYTES)).collect();
        let (mut heads, mut done) = (vec![[0; BODY_HEAD_BYTES]; bodies.len()], 0);
        // A read stops at the first body that is not mapped.
        while done < bodies.len() {
            done += read_process_parts(pid, &bodies[done..], heads[done..].as_flattened_mut())
                / BODY_HEAD_BYTES
                + 1;
        }
        for (offset, head) in offsets.into_iter().zip(heads) {
            if let Some(instructions) = instructions_in(&head) {
                self.add(instructions, page + offset as u64);
            }
        }
    }
}
