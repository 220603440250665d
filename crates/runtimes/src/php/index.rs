//! Finds a function by the address of one of its opcodes, if no read has ever caught it running.
//!
//! It lists what PHP's tables of functions and classes hold, and the closures that those define. The list may be
//! out of date, so what it gives must be checked.

use std::ops::Range;

use farprof_sys::clock;
use farprof_sys::memory::read_process_parts;

use super::code::{OP_BYTES, USER};
use super::layout::Layout;
use crate::cache::Reading;
use crate::memory::{number_at, read, read_vec, read_word, word_at};

// Below `vm_stack`, in `executor_globals`.
const FUNCTION_TABLE: u64 = 40;
const CLASS_TABLE: u64 = 32;
// In `zend_class_entry`.
const USER_CLASS: u8 = 2;
const METHODS: usize = 64;
// In `HashTable`, and in each of its buckets.
const TABLE_BYTES: usize = 32;
const BUCKETS: usize = 16;
const USED_BUCKETS: usize = 24;
const BUCKET_BYTES: usize = 32;
const POINTER_TYPE: u8 = 13;

/// The kernel reads at most 1,024 places in one call.
const BATCH: usize = 512;
const MAX_FUNCTIONS: usize = 1 << 16;
/// Listing takes at most one part in this many of the time.
const REST_FACTOR: u64 = 100;

#[derive(Default)]
pub struct Index {
    /// Each function's opcodes and its address, in the order of the former.
    functions: Vec<(Range<u64>, u64)>,
    next_listing: u64,
}

fn pointers_in(pid: u32, table: &[u8]) -> Vec<u64> {
    let length = number_at(table, USED_BUCKETS, 4) * BUCKET_BYTES as u64;
    let buckets = read_vec(pid, word_at(table, BUCKETS), length).unwrap_or_default();
    buckets
        .chunks_exact(BUCKET_BYTES)
        .filter(|bucket| bucket[8] == POINTER_TYPE)
        .map(|bucket| word_at(bucket, 0))
        .collect()
}

/// Visits the first `length` bytes at each address. One that cannot be read is left out, with the rest of its batch.
fn read_each(pid: u32, addresses: &[u64], length: usize, mut visit: impl FnMut(u64, &[u8])) {
    for batch in addresses.chunks(BATCH) {
        let parts: Vec<_> = batch.iter().map(|address| (*address, length)).collect();
        let mut bytes = vec![0; batch.len() * length];
        let copied = read_process_parts(pid, &parts, &mut bytes);
        for (address, bytes) in batch.iter().zip(bytes[..copied].chunks_exact(length)) {
            visit(*address, bytes);
        }
    }
}

impl Index {
    /// The address of the `zend_function` that had an opcode at `place`. `vm_stack` is the address of that global.
    pub fn function_at(
        &mut self,
        place: u64,
        vm_stack: u64,
        layout: &Layout,
        reading: Reading,
    ) -> Option<u64> {
        if self.find(place).is_none() && reading.now >= self.next_listing {
            let before = clock::own_thread_cpu();
            self.list(reading.pid, vm_stack, layout);
            self.next_listing = reading.now + REST_FACTOR * (clock::own_thread_cpu() - before);
        }
        self.find(place)
    }

    /// For when [`Self::function_at`] gave a function that is no longer there.
    pub fn forget(&mut self) {
        self.functions.clear();
    }

    fn find(&self, place: u64) -> Option<u64> {
        let before = self.functions.partition_point(|(opcodes, _)| opcodes.start <= place);
        self.functions[..before]
            .last()
            .filter(|(opcodes, _)| opcodes.contains(&place))
            .map(|(_, function)| *function)
    }

    fn list(&mut self, pid: u32, vm_stack: u64, layout: &Layout) {
        let global = |below: u64| {
            let table = read_word(pid, vm_stack - below).and_then(|table| read::<TABLE_BYTES>(pid, table));
            table.map_or_else(Vec::new, |table| pointers_in(pid, &table))
        };
        let mut unread = global(FUNCTION_TABLE);
        read_each(pid, &global(CLASS_TABLE), METHODS + TABLE_BYTES, |_, class| {
            if class[0] == USER_CLASS && unread.len() < MAX_FUNCTIONS {
                unread.extend(pointers_in(pid, &class[METHODS..]));
            }
        });
        self.functions.clear();
        while !unread.is_empty() && self.functions.len() < MAX_FUNCTIONS {
            // Classes share the methods that they inherit.
            let mut functions = std::mem::take(&mut unread);
            functions.sort_unstable();
            functions.dedup();
            read_each(pid, &functions, layout.closures + 8, |address, function| {
                if !USER.contains(&function[0]) {
                    return;
                }
                let (start, count) =
                    (word_at(function, layout.opcodes), number_at(function, layout.opcode_count, 4));
                self.functions.push((start..start.saturating_add(count * OP_BYTES as u64), address));
                let closures = number_at(function, layout.closures - 12, 4);
                if closures > 0 && unread.len() < MAX_FUNCTIONS {
                    let pointers =
                        read_vec(pid, word_at(function, layout.closures), 8 * closures).unwrap_or_default();
                    unread.extend(pointers.chunks_exact(8).map(|pointer| word_at(pointer, 0)));
                }
            });
        }
        self.functions.sort_unstable_by_key(|(opcodes, _)| opcodes.start);
    }
}
