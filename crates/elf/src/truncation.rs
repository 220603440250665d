//! Survives the truncation of a file that this process has mapped, which would otherwise raise SIGBUS.

use std::sync::atomic::{AtomicBool, Ordering};

static WAS_TRUNCATED: AtomicBool = AtomicBool::new(false);

/// Whether any mapped file has read as zeros where it was truncated.
pub fn has_read_truncated_file() -> bool {
    WAS_TRUNCATED.load(Ordering::Relaxed)
}

/// Makes the lost part of any mapped file read as zeros. Windows refuses to truncate such a file.
pub fn survive_truncated_files() {
    #[cfg(unix)]
    unix::install();
}

#[cfg(unix)]
mod unix {
    use std::ffi::c_void;
    use std::sync::atomic::{AtomicUsize, Ordering};

    static PAGE: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn on_bus_error(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
        let page = PAGE.load(Ordering::Relaxed);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        super::WAS_TRUNCATED.store(true, Ordering::SeqCst);
        // SAFETY: the kernel passes a valid `info`. The page that is replaced has no contents
        // left to lose, and `mmap`, `signal` and `raise` are plain system calls.
        unsafe {
            let start = ((*info).si_addr() as usize & !(page - 1)) as *mut c_void;
            if (*info).si_code != libc::BUS_ADRERR
                || libc::mmap(start, page, libc::PROT_READ, flags, -1, 0) != start
            {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }

    pub fn install() {
        // SAFETY: `sysconf` takes no pointer, a zeroed `sigaction` is valid, and the handler has the
        // type that `SA_SIGINFO` asks for.
        unsafe {
            PAGE.store(libc::sysconf(libc::_SC_PAGESIZE) as usize, Ordering::Relaxed);
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        }
    }
}
