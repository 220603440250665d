//! The few services that the shim needs from the kernel.

use core::ffi::{CStr, c_char, c_int};
use core::mem::ManuallyDrop;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};
use core::time::Duration;

use farprof_shm::kernel::{self, call};
pub use farprof_shm::kernel::{die, has_ended, monotonic, pid, pid_namespace, tid};
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_GET_NAME;

use crate::footprint::{self, Use};
use crate::process;

unsafe extern "C" {
    pub safe fn pthread_self() -> usize;
    safe fn __errno_location() -> *mut c_int;
}

/// The size of an address.
pub const WORD: usize = size_of::<usize>();
/// No page is smaller.
pub const PAGE: u64 = 4096;

/// Where the kernel's stack for the first thread may reach, and where it ends.
static MAIN_STACK: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn errno() -> u32 {
    // SAFETY: it is this thread's.
    unsafe { *__errno_location() as u32 }
}

pub fn set_errno(value: u32) {
    // SAFETY: it is this thread's.
    unsafe { *__errno_location() = value as c_int }
}

/// The shim's tables are large and sparse.
pub fn avoid_huge_pages(start: usize, bytes: usize) {
    // SAFETY: the advice changes no contents.
    unsafe { kernel::advise(start, bytes, MADV_NOHUGEPAGE) }
}

/// Memory that a forked child finds all zeros again. Kernels before 4.14 leave it as it is.
pub fn reserve_until_fork(bytes: usize) -> Option<usize> {
    let start = footprint::reserve(bytes, Use::Record)?;
    wipe_at_fork(start, bytes);
    Some(start)
}

pub fn wipe_at_fork(start: usize, bytes: usize) {
    avoid_huge_pages(start, bytes);
    // SAFETY: the caller wants the contents gone in a child.
    unsafe { kernel::advise(start, bytes, MADV_WIPEONFORK) };
}

/// Takes the top of the first thread's stack, the first time.
pub fn set_main_stack(top: u64) {
    /// The kernel places no mapping this close below it.
    const GAP: usize = 128 << 20;
    if MAIN_STACK[1].load(Relaxed) == 0 {
        let size = limit(RLIMIT_STACK).unwrap_or(0).min(GAP);
        MAIN_STACK[0].store(top.saturating_sub(size as u64), Relaxed);
        MAIN_STACK[1].store(top, Release);
    }
}

/// The top of the first thread's stack, if `sp` is on it. All between the two is mapped.
pub fn main_stack_top(sp: u64) -> Option<u64> {
    let top = MAIN_STACK[1].load(Acquire);
    (MAIN_STACK[0].load(Relaxed)..top).contains(&sp).then_some(top)
}

/// The addresses that a line of a `maps` file starts with.
pub fn range_of(line: &[u8]) -> Option<Range<u64>> {
    let mut fields = line.split(|byte| b"- ".contains(byte));
    let mut number = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    Some(number()?..number()?)
}

pub fn thread_name() -> [u64; 2] {
    let mut name = [0; 2];
    // SAFETY: a name has at most 16 bytes.
    let _ = unsafe { call(__NR_prctl, [PR_GET_NAME as usize, name.as_mut_ptr() as usize]) };
    name
}

pub fn is_readable(address: u64) -> bool {
    kernel::is_readable(address) == Some(true)
}

/// It asks the kernel to set no bits of the word, atomically. `None` if a seccomp filter forbids that.
pub fn is_writable<T>(word: &T) -> Option<bool> {
    let (word, operation) = (core::ptr::from_ref(word) as usize, (FUTEX_OP_OR as usize) << 28);
    // SAFETY: it changes nothing.
    match unsafe { call(__NR_futex, [word, FUTEX_WAKE_OP_PRIVATE as usize, 0, 0, word, operation]) } {
        Ok(_) => Some(true),
        Err(EFAULT) => Some(false),
        Err(_) => None,
    }
}

/// Copies from one page that may not be there. The kernel does it where another thread could unmap
/// the page meanwhile. If it will not, that small window stays.
pub fn copy(address: u64, into: &mut [u64]) -> bool {
    let (local, remote) =
        ([into.as_mut_ptr() as usize, size_of_val(into)], [address as usize, size_of_val(into)]);
    // SAFETY: `into` is valid for its length, and the source is checked before it is read directly.
    unsafe {
        if !process::is_single_threaded() {
            let arguments = [tid() as usize, local.as_ptr() as usize, 1, remote.as_ptr() as usize, 1];
            if let result @ (Ok(_) | Err(EFAULT)) = call(__NR_process_vm_readv, arguments) {
                return result.is_ok();
            }
        }
        match kernel::is_readable(address) {
            Some(true) => into.as_mut_ptr().copy_from(address as _, into.len()),
            Some(false) => return false,
            None => {
                crate::aside::step_for_refusal();
                return false;
            }
        }
    }
    true
}

/// The soft limit.
pub fn limit(resource: u32) -> Option<usize> {
    let mut limits = [u64::MAX; 2];
    // SAFETY: that is the layout of an `rlimit64`.
    unsafe { call(__NR_prlimit64, [0, resource as usize, 0, limits.as_mut_ptr() as usize]) }.ok()?;
    Some(limits[0].try_into().unwrap_or(usize::MAX))
}

pub fn may_access(path: *const c_char, rights: u32) -> bool {
    // SAFETY: the kernel checks the pointer.
    unsafe { call(__NR_faccessat, [AT_FDCWD as usize, path as usize, rights as usize]) }.is_ok()
}

pub struct File(usize);

impl File {
    pub fn open(path: &CStr) -> Option<Self> {
        Self::open_at(AT_FDCWD, path)
    }

    pub fn open_at(directory: c_int, path: &CStr) -> Option<Self> {
        let flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
        // SAFETY: the path ends with a zero.
        unsafe { call(__NR_openat, [directory as usize, path.as_ptr() as usize, flags as usize]) }
            .ok()
            .map(Self)
    }

    /// The process's own is empty once its first thread has ended. Linux 3.10 has only that one.
    pub fn maps() -> Option<Self> {
        Self::open(c"/proc/thread-self/maps").or_else(|| Self::open(c"/proc/self/maps"))
    }

    /// Visits each line with its newline, up to the first that is longer than `N`.
    pub fn each_line<const N: usize>(&self, mut visit: impl FnMut(&[u8])) {
        let (mut buffer, mut filled) = ([0; N], 0);
        while let length @ 1.. = self.read(&mut buffer[filled..]) {
            filled += length;
            let whole = buffer[..filled].iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            buffer[..whole].split_inclusive(|byte| *byte == b'\n').for_each(&mut visit);
            buffer.copy_within(whole..filled, 0);
            filled -= whole;
        }
    }

    /// For a descriptor of the program's.
    pub fn borrowed(descriptor: i32) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(descriptor as usize))
    }

    pub fn read_at<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        // 32-bit Arm passes the offset in a pair of registers that starts at an even one.
        let [a, b, c] = match cfg!(target_arch = "arm") {
            true => [0, offset as usize, (offset >> 32) as usize],
            false => [offset as usize, 0, 0],
        };
        // SAFETY: `bytes` is valid for its length.
        let read = unsafe { call(__NR_pread64, [self.0, bytes.as_mut_ptr() as usize, N, a, b, c]) };
        (read == Ok(N)).then_some(bytes)
    }

    /// Zero at the end, and on an error.
    fn read(&self, into: &mut [u8]) -> usize {
        // SAFETY: `into` is valid for its length.
        unsafe { call(__NR_read, [self.0, into.as_mut_ptr() as usize, into.len()]) }.unwrap_or(0)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(__NR_close, [self.0]) };
    }
}

/// A lock with a stack of its own, for rare work that needs more room than a fiber may have.
pub struct Workroom {
    /// 0 when free, 1 when held, 2 when someone may be waiting.
    lock: AtomicU32,
}

impl Workroom {
    pub const STACK_BYTES: usize = 256 << 10;

    pub const fn new() -> Self {
        Self { lock: AtomicU32::new(0) }
    }

    /// With several threads no signal is handled meanwhile: a garbage collector's handler must find
    /// the thread on its own stack, and keeps it while others wait here. A single thread spares the
    /// system calls, and a handler then has most of the room's stack.
    ///
    /// # Safety
    /// `stack` starts [`Self::STACK_BYTES`] that only this room uses.
    pub unsafe fn run(&self, stack: usize, mut work: &mut dyn FnMut()) {
        extern "C" fn enter(work: &mut &mut dyn FnMut()) {
            work()
        }
        let (all, mut before) = (u64::MAX, 0_u64);
        // SAFETY: both masks are valid, and the lock makes the stack ours.
        unsafe {
            let mask = |new: *const u64, old: *mut u64| {
                call(__NR_rt_sigprocmask, [SIG_SETMASK as usize, new as usize, old as usize, 8])
            };
            let is_masked = !process::is_single_threaded() && mask(&all, &mut before).is_ok();
            if self.lock.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
                while self.lock.swap(2, Acquire) != 0 {
                    kernel::wait(&self.lock, 2, Duration::from_secs(1));
                }
            }
            crate::arch::call_on(&mut work, enter, stack + Self::STACK_BYTES);
            if self.lock.swap(0, Release) == 2 {
                kernel::wake(&self.lock);
            }
            if is_masked {
                let _ = mask(&before, core::ptr::null_mut());
            }
        }
    }

    /// For a forked child, which lacks the thread that may have been inside. Returns whether one was.
    pub fn break_in(&self) -> bool {
        self.lock.swap(0, Acquire) != 0
    }
}
