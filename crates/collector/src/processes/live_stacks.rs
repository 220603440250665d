//! Reads the stacks of threads that go on running.

use std::fs::File;
use std::os::unix::fs::FileExt;

use farprof_capture::LiveStacks;
use farprof_sys::{clock, memory, procfs};
use farprof_unwind::{Memory, StackCopy};
use rustc_hash::FxHashMap;

use farprof_sys::clock::RunClock;

const WINDOW_BYTES: usize = 16 << 10;
const KEPT_FILES: usize = 64;

/// A thread's memory, read a window at a time.
pub struct ThreadMemory {
    tid: u32,
    /// The monotonic clock after the last read.
    pub read_at: u64,
    start: u64,
    length: usize,
    window: Box<[u8; WINDOW_BYTES]>,
}

impl ThreadMemory {
    pub fn new(tid: u32) -> Self {
        Self { tid, read_at: 0, start: 0, length: 0, window: Box::new([0; WINDOW_BYTES]) }
    }

    fn in_window(&self, address: u64) -> Option<u64> {
        StackCopy { start: self.start, bytes: &self.window[..self.length] }.word(address)
    }
}

impl Memory for ThreadMemory {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.in_window(address).or_else(|| {
            // Saved registers lie just below the return address, which is asked for first.
            self.start = address.saturating_sub(128).max(address & !0xfff);
            self.length = memory::read_process(self.tid, self.start, &mut *self.window).unwrap_or(0);
            self.read_at = clock::monotonic();
            self.in_window(address)
        })
    }
}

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

    fn now(&self) -> u64 {
        self.clock.now()
    }
}
