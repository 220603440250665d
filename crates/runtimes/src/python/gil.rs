//! Recognises a wait for the global interpreter lock, and reads who holds it.
//!
//! The lock is a structure inside `_PyRuntime`, at an offset that changes even between patch releases. So it is
//! found from the futex of a thread that waits for it, which is in one of its conditions or mutexes.

use super::chain::is_thread_state;
use crate::Runtimes;
use crate::memory::{read, word_at};

/// The fields `interval`, `last_holder`, `locked` and `switch_number` come before the conditions.
const HEADER_BYTES: usize = 32;
/// With glibc's two conditions and two mutexes, on any architecture.
const GIL_BYTES: usize = HEADER_BYTES + 4 * 48;
/// In microseconds. The default is 5,000.
const INTERVALS: std::ops::RangeInclusive<u64> = 1..=100_000_000;

/// The GIL that a thread waits for.
pub struct GilWait {
    /// `None` until it has been found.
    pub address: Option<u64>,
}

fn gil_before(tid: u32, futex: u64) -> Option<u64> {
    let start = (futex & !7).checked_sub(GIL_BYTES as u64)?;
    let bytes: [u8; GIL_BYTES] = read(tid, start)?;
    let is_gil = |offset: &usize| {
        let field = |index: usize| word_at(&bytes, offset + 8 * index);
        INTERVALS.contains(&field(0)) && field(2) as u32 <= 1 && is_thread_state(tid, field(1))
    };
    (0..GIL_BYTES - HEADER_BYTES + 8).step_by(8).rev().find(is_gil).map(|offset| start + offset as u64)
}

impl Runtimes {
    /// `None` unless `futex` is part of a GIL. The thread's stack must have been through [`Runtimes`].
    pub fn gil_wait(&mut self, pid: u32, tid: u32, futex: u64) -> Option<GilWait> {
        let process = self.python_process(pid)?;
        // The runtime's other locks are on the heap, or park their waiters on futexes of their own.
        if !process.runtime.contains(&futex) {
            return None;
        }
        process.gil = process.gil.or_else(|| gil_before(tid, futex));
        Some(GilWait { address: process.gil })
    }

    /// The thread that holds the GIL at `address`, if any does. `None` if that is not known.
    pub fn gil_holder(&mut self, pid: u32, tid: u32, address: u64) -> Option<Option<u32>> {
        let header: [u8; HEADER_BYTES] = read(tid, address)?;
        if word_at(&header, 16) as u32 == 0 {
            return Some(None);
        }
        self.python_process(pid)?.thread_with_state(word_at(&header, 8)).map(Some)
    }
}
