//! Notices when a runtime puts other code at a sampled address, by the code's own bytes.
//!
//! The JVM's perf map lists only the code of the moment that it is written. Without this, the samples
//! of a method that was thrown away would get the name of the one that took its place.

use std::collections::BTreeMap;

use farprof_sys::memory::read_process;

const COMPARED_BYTES: usize = 32;
/// The JVM patches calls and entry points in place, which changes up to about this many of those bytes.
const PATCHED_BYTES: usize = 12;
const PAGE_BYTES: u64 = 4096;
/// About 20 MB.
const MAX_ADDRESSES: usize = 1 << 18;

/// The bytes at each address, when it was first sampled.
#[derive(Default)]
pub struct SampledBytes(BTreeMap<u64, [u8; COMPARED_BYTES]>);

/// Where the bytes for an address start. They never cross a page.
fn start_of(address: u64) -> u64 {
    address - address % COMPARED_BYTES as u64
}

impl SampledBytes {
    pub fn note(&mut self, tid: u32, address: u64) {
        let (start, mut bytes) = (start_of(address), [0; COMPARED_BYTES]);
        if !self.0.contains_key(&start)
            && self.0.len() < MAX_ADDRESSES
            && read_process(tid, start, &mut bytes).is_ok_and(|length| length == COMPARED_BYTES)
        {
            self.0.insert(start, bytes);
        }
    }

    /// Forgets the places that now hold other code, and gives them.
    pub fn take_replaced(&mut self, pid: u32) -> Vec<std::ops::Range<u64>> {
        let (mut page, mut page_start, mut is_read) = ([0; PAGE_BYTES as usize], None, false);
        let replaced = self.0.extract_if(.., |start, old| {
            let offset = start % PAGE_BYTES;
            if page_start.replace(start - offset) != Some(start - offset) {
                is_read =
                    read_process(pid, start - offset, &mut page).is_ok_and(|length| length == page.len());
            }
            let changed = old.iter().zip(&page[offset as usize..]).filter(|(old, new)| old != new);
            is_read && changed.count() > PATCHED_BYTES
        });
        replaced.map(|(start, _)| start..start + COMPARED_BYTES as u64).collect()
    }
}
