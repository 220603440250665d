//! CentOS 7's kernel does not save the stack pointer where it reports it from, when a thread makes a system
//! call. perf's registers and the `syscall` file then have that of the last interrupt. The true one is
//! saved when the thread is switched out, and the `stat` file has that.

use std::fs::File;
use std::hint::black_box;
use std::os::unix::fs::FileExt;

use crate::procfs;

/// The stack pointer that a thread's own `syscall` file gives for the call that reads it.
#[inline(never)]
fn reported(file: &File) -> Option<u64> {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).ok()?;
    let word = str::from_utf8(&text[..length]).ok()?.split_ascii_whitespace().nth_back(1)?;
    u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}

#[inline(never)]
fn reported_deeper(file: &File) -> Option<u64> {
    let frame = black_box([0_u8; 512]);
    let sp = reported(file);
    black_box(&frame);
    sp
}

/// Tries whether this kernel is such a one: then calls from different depths report the same.
pub fn is_stale_in_system_calls() -> bool {
    let tid = rustix::thread::gettid().as_raw_nonzero();
    let Ok(file) = File::open(format!("/proc/self/task/{tid}/syscall")) else { return false };
    // An interrupt or a page fault between two reads hides it.
    (0..4).any(|_| reported(&file).is_some_and(|sp| reported_deeper(&file) == Some(sp)))
}

/// The true stack pointer of a thread that is blocked in a system call, on such a kernel.
pub fn of_blocked(pid: u32, tid: u32) -> Option<u64> {
    const KSTKESP: usize = 29;
    procfs::stat_field(format!("/proc/{pid}/task/{tid}/stat"), KSTKESP).filter(|sp| *sp != 0)
}
