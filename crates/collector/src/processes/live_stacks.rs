//! Reads the stacks of threads that go on running.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use farprof_capture::LiveStacks;
use farprof_sys::clock::RunClock;
use farprof_sys::memory::{ThreadMemory, read_process, read_process_parts};
use farprof_sys::procfs;
use farprof_unwind::Memory;
use rustc_hash::FxHashMap;

const KEPT_FILES: usize = 64;
/// As much as a sample copies, in the smallest pages.
const NEAR_PAGES: usize = 16;
const PAGE_BYTES: i64 = 4 << 10;

pub struct RunningThreads {
    clock: RunClock,
    stat_files: FxHashMap<u32, File>,
}

impl RunningThreads {
    pub fn new(clock: RunClock) -> Self {
        Self { clock, stat_files: FxHashMap::default() }
    }

    fn is_runnable(&mut self, pid: u32, tid: u32) -> Option<bool> {
        if self.stat_files.len() > KEPT_FILES {
            self.stat_files.clear();
        }
        let file = self
            .stat_files
            .remove(&tid)
            .or_else(|| File::open(format!("/proc/{pid}/task/{tid}/stat")).ok())?;
        let mut stat = [0; 96];
        let length = file.read_at(&mut stat, 0).ok()?;
        self.stat_files.insert(tid, file);
        Some(procfs::stat_fields(&stat[..length]).next()? == b"R")
    }
}

impl LiveStacks for RunningThreads {
    fn of_runnable(&mut self, pid: u32, tid: u32) -> Option<impl Memory> {
        self.is_runnable(pid, tid)?.then(|| ThreadMemory::new(tid))
    }

    fn touch(&mut self, tid: u32, pages: Range<u64>) -> bool {
        let mut bytes = vec![0; pages.end.saturating_sub(pages.start) as usize];
        if read_process(tid, pages.start, &mut bytes).ok() != Some(bytes.len()) {
            return false;
        }
        // Its callers and callees are likely to have holes too. Each read ends where the mapping does.
        for (first, step) in [(pages.end, PAGE_BYTES), (pages.start.wrapping_sub(1), -PAGE_BYTES)] {
            let near = (0..NEAR_PAGES as i64).map(|page| (first.wrapping_add_signed(page * step), 1));
            read_process_parts(tid, &near.collect::<Vec<_>>(), &mut [0; NEAR_PAGES]);
        }
        true
    }

    fn now(&self) -> u64 {
        self.clock.now()
    }
}
