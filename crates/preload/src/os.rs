//! The few services that the shim needs from the kernel.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char};
use core::mem::ManuallyDrop;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use farprof_lanes::kernel::{self, call};
pub use farprof_lanes::kernel::{die, has_ended, monotonic, pid, pid_namespace, reserve, tid};
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_GET_NAME;

/// No page is smaller.
pub const PAGE: u64 = 4096;

/// As [`reserve`], but a forked child finds it all zeros again. Kernels before 4.14 leave it as it is.
pub fn reserve_until_fork(bytes: usize) -> Option<usize> {
    // SAFETY: the caller wants the contents gone in a child.
    reserve(bytes).inspect(|start| unsafe { kernel::advise(*start, bytes, MADV_WIPEONFORK) })
}

pub fn thread_name() -> [u64; 2] {
    let mut name = [0; 2];
    // SAFETY: a name has at most 16 bytes.
    let _ = unsafe { call(__NR_prctl, [PR_GET_NAME as usize, name.as_mut_ptr() as usize]) };
    name
}

/// The kernel reads the new mask before it finds that the request makes no sense.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: with that first argument it changes nothing.
    address >= PAGE
        && unsafe { call(__NR_rt_sigprocmask, [usize::MAX, address as usize & !7, 0, 8]) } != Err(EFAULT)
}

/// Copies from one page that may not be there. Where the kernel will not do it, there is a small
/// window in which another thread could unmap the page.
pub fn copy(address: u64, into: &mut [u64]) -> bool {
    let (local, remote) =
        ([into.as_mut_ptr() as usize, size_of_val(into)], [address as usize, size_of_val(into)]);
    // SAFETY: `into` is valid for its length, and the source is checked before it is read directly.
    unsafe {
        match call(
            __NR_process_vm_readv,
            [tid() as usize, local.as_ptr() as usize, 1, remote.as_ptr() as usize, 1],
        ) {
            Ok(_) => true,
            Err(EFAULT) => false,
            Err(_) => {
                is_readable(address).then(|| into.as_mut_ptr().copy_from(address as _, into.len())).is_some()
            }
        }
    }
}

pub fn address_space_limit() -> usize {
    let mut limits = [usize::MAX; 2];
    // SAFETY: that is the layout of an `rlimit64`.
    let _ = unsafe { call(__NR_prlimit64, [0, RLIMIT_AS as usize, 0, limits.as_mut_ptr() as usize]) };
    limits[0]
}

pub fn may_access(path: *const c_char, rights: u32) -> bool {
    // SAFETY: the kernel checks the pointer.
    unsafe { call(__NR_faccessat, [AT_FDCWD as usize, path as usize, rights as usize]) }.is_ok()
}

pub struct File(usize);

impl File {
    pub fn open(path: &CStr) -> Option<Self> {
        let flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
        // SAFETY: the path ends with a zero.
        unsafe { call(__NR_openat, [AT_FDCWD as usize, path.as_ptr() as usize, flags as usize]) }
            .ok()
            .map(Self)
    }

    /// For a descriptor of the program's.
    pub fn borrowed(descriptor: i32) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(descriptor as usize))
    }

    pub fn read_at<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        // SAFETY: `bytes` is valid for its length.
        let read = unsafe { call(__NR_pread64, [self.0, bytes.as_mut_ptr() as usize, N, offset as usize]) };
        (read == Ok(N)).then_some(bytes)
    }

    /// Zero at the end, and on an error.
    pub fn read(&self, into: &mut [u8]) -> usize {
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
    pub const STACK_BYTES: usize = 128 << 10;

    pub const fn new() -> Self {
        Self { lock: AtomicU32::new(0) }
    }

    /// No signal is handled meanwhile: a handler, such as a garbage collector's, must find the
    /// thread on its own stack, and may never return.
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
            let _ = mask(&all, &mut before);
            if self.lock.compare_exchange(0, 1, Acquire, Relaxed).is_err() {
                while self.lock.swap(2, Acquire) != 0 {
                    kernel::wait(&self.lock, 2, Duration::from_secs(1));
                }
            }
            call_on(&mut work, enter, stack + Self::STACK_BYTES);
            if self.lock.swap(0, Release) == 2 {
                kernel::wake(&self.lock);
            }
            let _ = mask(&before, core::ptr::null_mut());
        }
    }

    /// For a forked child, which lacks the thread that may have been inside. Returns whether one was.
    pub fn break_in(&self) -> bool {
        self.lock.swap(0, Acquire) != 0
    }
}

/// Calls `function(argument)` with the stack pointer at `top`.
#[unsafe(naked)]
unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: usize,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("push rbp", "mov rbp, rsp", "mov rsp, rdx", "call rsi", "leave", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        "ret"
    );
}
