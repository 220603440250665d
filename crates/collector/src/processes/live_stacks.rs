//! Reads the stacks of threads that go on running.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use farprof_capture::LiveStacks;
use farprof_sys::clock::RunClock;
use farprof_sys::memory::{ThreadMemory, read_process};
use farprof_sys::procfs;
use farprof_unwind::Memory;
use rustc_hash::FxHashMap;

const KEPT_FILES: usize = 64;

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
        read_process(tid, pages.start, &mut bytes).is_ok_and(|read| read == bytes.len())
    }

    fn now(&self) -> u64 {
        self.clock.now()
    }
}
