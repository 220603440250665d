//! The scheduler's own account of a thread.

use std::fs::File;
use std::os::unix::fs::FileExt;

use farprof_log::Logged;

/// A thread's `schedstat` file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Schedstat {
    pub ran: u64,
    pub waited_for_cpu: u64,
    pub turns: u64,
}

impl Schedstat {
    pub fn read(path: &str) -> Option<Self> {
        let mut text = [0; 64];
        let length = File::open(path).ok_or_log(format_args!("open {path}"))?.read_at(&mut text, 0).ok()?;
        let mut numbers = str::from_utf8(&text[..length]).ok()?.split_ascii_whitespace().flat_map(str::parse);
        Some(Self { ran: numbers.next()?, waited_for_cpu: numbers.next()?, turns: numbers.next()? })
    }
}

/// How long a thread has run, by the scheduler's account. It lags by up to a tick while the thread runs.
pub fn scheduled_time(pid: u32, tid: u32) -> Option<u64> {
    Some(Schedstat::read(&format!("/proc/{pid}/task/{tid}/schedstat"))?.ran)
}
