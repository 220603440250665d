//! Fills the holes in threads' stacks.
//!
//! The kernel's copy of a stack stops at the first page that is not in memory, such as the part of a work
//! array that was never touched. Reading such a page from outside maps the shared page of zeros there, which
//! costs the program no memory, and later copies go through.
//!
//! Samples stay cut until then. So they are taken in promptly for a while, whenever new holes are likely.

use std::ops::Range;

use farprof_unwind::StackCopy;
use rustc_hash::FxHashMap;

use crate::{LiveStacks, Moment, TaskEvent};

/// The smallest size of a page, and the most that a sample can copy.
const PAGE_BYTES: u64 = 4 << 10;
const MAX_COPY_BYTES: u64 = 64 << 10;
/// The pauses between prompt reads double from the first to the last.
const PROMPT_PAUSES: Range<u64> = 2_000_000..32_000_000;
/// New threads make holes likely at most this often, since some programs start them all the time.
const NEW_THREAD_INTERVAL: u64 = 1_000_000_000;
const KEPT_A_PROCESS: usize = 8;
const MAX_PENDING: usize = 256;

/// Whether a copy that lacks the word at `missed` was ended by a hole, and not by its size.
pub(crate) fn is_hole(copy: StackCopy, missed: u64) -> bool {
    let end = copy.start.wrapping_add(copy.bytes.len() as u64);
    (copy.bytes.is_empty() || end.is_multiple_of(PAGE_BYTES)) && missed - copy.start < MAX_COPY_BYTES
}

#[derive(Default)]
pub(crate) struct Holes {
    /// With the pid and tid of each.
    pending: Vec<(u32, u32, Range<u64>)>,
    /// The last that were filled in each process. The C library gives a new thread an old one's stack,
    /// whose pages it has dropped.
    filled: FxHashMap<u32, Vec<Range<u64>>>,
    /// When new holes last became likely. `None` for now.
    likely_since: Option<u64>,
    has_new_thread: bool,
}

impl Holes {
    pub fn found(&mut self, at: Moment, copy: StackCopy, missed: u64) {
        let first = copy.start.wrapping_add(copy.bytes.len() as u64) / PAGE_BYTES * PAGE_BYTES;
        self.add(at.pid, at.tid, first..(missed / PAGE_BYTES).saturating_add(1).saturating_mul(PAGE_BYTES));
    }

    fn add(&mut self, pid: u32, tid: u32, hole: Range<u64>) {
        if self.pending.len() < MAX_PENDING
            && !self.pending.iter().any(|known| (known.0, &known.2) == (pid, &hole))
        {
            self.pending.push((pid, tid, hole));
        }
    }

    pub fn observe(&mut self, event: &TaskEvent) {
        match *event {
            TaskEvent::Fork { pid, tid, parent_pid, .. } if pid == parent_pid => {
                self.has_new_thread = true;
                for hole in self.filled.get(&pid).cloned().unwrap_or_default() {
                    self.add(pid, tid, hole);
                }
            }
            TaskEvent::Name { pid, exec: true, .. } => {
                self.filled.remove(&pid);
                self.likely_since = None;
            }
            TaskEvent::Exit { pid, tid } if pid == tid => _ = self.filled.remove(&pid),
            _ => {}
        }
    }

    /// Returns how soon samples should be taken in again, if that is soon.
    pub fn fill(&mut self, now: u64, live: &mut impl LiveStacks) -> Option<u64> {
        for (pid, tid, hole) in self.pending.drain(..) {
            let filled = self.filled.entry(pid).or_default();
            if live.touch(tid, hole.clone()) && !filled.contains(&hole) {
                filled.insert(0, hole);
                filled.truncate(KEPT_A_PROCESS);
                // The next frame out may have a hole too.
                self.likely_since = None;
            }
        }
        self.filled.retain(|_, filled| !filled.is_empty());
        if std::mem::take(&mut self.has_new_thread) {
            self.likely_since.take_if(|since| now.saturating_sub(*since) > NEW_THREAD_INTERVAL);
        }
        let waited = now.saturating_sub(*self.likely_since.get_or_insert(now));
        (waited < PROMPT_PAUSES.end).then(|| waited.max(PROMPT_PAUSES.start))
    }
}
