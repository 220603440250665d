//! Another process's memory, and the vdso.

use std::ffi::c_void;
use std::io;
use std::os::unix::fs::FileExt;

use farprof_log::Logged;
use farprof_unwind::{Memory, StackCopy};

use crate::clock;

const WINDOW_BYTES: usize = 16 << 10;

/// Reads another process's memory without stopping it, and gives the number of bytes read. The
/// read is short where the mapping ends.
pub fn read_process(tid: u32, address: u64, into: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: into.len() };
    // SAFETY: `local` is valid for writing, and the kernel checks `remote`.
    let read = unsafe { libc::process_vm_readv(tid as i32, &local, 1, &remote, 1, 0) };
    match usize::try_from(read).map_err(|_| io::Error::last_os_error()) {
        // Docker's filter long refused this call to those whom it let read the file.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => {
            let path = format!("/proc/{tid}/mem");
            std::fs::File::open(&path).logged(format_args!("open {path}"))?.read_at(into, address)
        }
        // Callers try addresses that may not be mapped, so that is not worth logging.
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Err(error),
        result => result.logged(format_args!("read the memory of thread {tid}")),
    }
}

/// Fills `into` from several places, each an address and a length, in one system call. Gives the
/// number of bytes read, which ends at the first place that cannot be.
pub fn read_process_parts(tid: u32, parts: &[(u64, usize)], into: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = |&(address, iov_len)| libc::iovec { iov_base: address as *mut c_void, iov_len };
    let remote: Vec<_> = parts.iter().map(remote).collect();
    // SAFETY: `local` is valid for writing, and the kernel checks what `remote` points to.
    let read =
        unsafe { libc::process_vm_readv(tid as i32, &local, 1, remote.as_ptr(), remote.len() as _, 0) };
    read.try_into().unwrap_or(0)
}

/// A thread's memory, read a window at a time.
pub struct ThreadMemory {
    tid: u32,
    /// When the last read ended.
    pub read_at: clock::Monotonic,
    start: u64,
    length: usize,
    window: Box<[u8; WINDOW_BYTES]>,
}

impl ThreadMemory {
    pub fn new(tid: u32) -> Self {
        Self { tid, read_at: Default::default(), start: 0, length: 0, window: Box::new([0; WINDOW_BYTES]) }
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
            self.length = read_process(self.tid, self.start, &mut *self.window).unwrap_or(0);
            self.read_at = clock::monotonic();
            self.in_window(address)
        })
    }
}

/// This process's vdso, which every process of its word size on this kernel shares.
pub fn own_vdso() -> Option<&'static [u8]> {
    let maps = crate::procfs::read_maps(std::process::id()).ok()?;
    let vdso =
        crate::procfs::parse_maps(&maps).find(|mapping| mapping.path == b"[vdso]" && mapping.readable)?;
    // SAFETY: the kernel maps the vdso, read-only, for the life of the process.
    Some(unsafe { std::slice::from_raw_parts(vdso.start as *const u8, (vdso.end - vdso.start) as usize) })
}
