//! Stops one thread of another process for a moment.
//!
//! Invariant: a thread is traced only from [`interrupt`] until its [`Stopped`] is dropped, and goes
//! on with the signal that it was about to take. If we die, the kernel lets it go.

use std::io;

use farprof_log::Logged;

/// The largest set of general registers: aarch64's 34 words.
const REGISTER_BYTES: usize = 34 * 8;

/// # Safety
/// `data` must be what `request` takes: a number, or a pointer that is valid for it.
pub(crate) unsafe fn request(request: libc::c_uint, tid: u32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for `data`, and no request here takes `address` as a pointer.
    let status = unsafe { libc::syscall(libc::SYS_ptrace, request, tid, address, data) };
    let outcome = if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
    // `probe` expects its request, on no thread, to fail.
    if tid == 0 {
        outcome
    } else {
        outcome.logged(format_args!("make ptrace request {request:#x} of thread {tid}"))
    }
}

pub(crate) fn plain_request(kind: libc::c_uint, tid: u32, number: usize) -> io::Result<()> {
    // SAFETY: SEIZE, INTERRUPT, SETOPTIONS, SYSCALL, LISTEN and DETACH take a number.
    unsafe { request(kind, tid, 0, number) }
}

/// Fails if the system call is filtered out or absent. It touches no process.
pub fn probe() -> io::Result<()> {
    match plain_request(libc::PTRACE_SEIZE as _, 0, 0) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error).logged("use ptrace"),
        _ => Ok(()),
    }
}

/// Asks a thread to stop, without sending it a signal. [`poll`] must follow, on this thread.
pub fn interrupt(tid: u32) -> io::Result<()> {
    plain_request(libc::PTRACE_SEIZE as _, tid, 0)?;
    // A thread that has ended since is reported by `poll`.
    let _ = plain_request(libc::PTRACE_INTERRUPT as _, tid, 0);
    Ok(())
}

pub enum Progress {
    /// It waits for a CPU, or is in a call that cannot be interrupted.
    Waiting,
    Stopped(Stopped),
    Gone,
}

/// The result of `waitpid` and its status. It leaves a stop to be reported again: the kernel forgets
/// a signal once its stop has been waited for, so the signal would be lost if we then died.
fn peek(tid: u32) -> (i32, i32) {
    let options = libc::WNOHANG | libc::__WALL;
    let mut status = 0;
    // SAFETY: a zeroed `siginfo_t` is valid, both pointers are valid for writing, and a `waitid` that
    // succeeds sets the fields that are read.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if libc::waitid(libc::P_PID, tid, &mut info, options | libc::WEXITED | libc::WNOWAIT) == 0
            && (info.si_pid() == 0 || info.si_code == libc::CLD_TRAPPED)
        {
            return (info.si_pid(), libc::W_STOPCODE(info.si_status()));
        }
        // It has ended, or this is a kernel before 4.7, whose `waitid` refuses `__WALL`.
        (libc::waitpid(tid as i32, &mut status, options), status)
    }
}

/// What has become of an interrupted thread.
pub fn poll(pid: u32, tid: u32) -> Progress {
    match peek(tid) {
        (0, _) => Progress::Waiting,
        // An exec gives a thread its process's id.
        (-1, _) if tid != pid => poll(pid, pid),
        (1.., status) if libc::WIFSTOPPED(status) => Progress::Stopped(Stopped::of(tid, status)),
        _ => Progress::Gone,
    }
}

/// As [`poll`], but it waits. `None` if the thread has ended.
pub fn wait_for(pid: u32, tid: u32) -> Option<Stopped> {
    loop {
        match poll(pid, tid) {
            Progress::Stopped(stopped) => return Some(stopped),
            Progress::Gone => return None,
            Progress::Waiting => {}
        }
        let options = libc::WEXITED | libc::WNOWAIT | libc::__WALL;
        // SAFETY: a zeroed `siginfo_t` is valid for writing.
        if unsafe { libc::waitid(libc::P_PID, tid, &mut std::mem::zeroed(), options) } < 0 {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }
}

/// Waits for the one thread that the calling thread traces, whose id an exec may change. `None` if
/// it has ended, or if job control has stopped it, which lets it go.
pub fn wait() -> Option<Stopped> {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    let tid = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
    if tid < 0 && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {
        return wait();
    }
    let stopped = (tid > 0 && libc::WIFSTOPPED(status)).then(|| Stopped::of(tid as u32, status))?;
    (!stopped.by_job_control).then_some(stopped)
}

/// Whether the file that a thread is about to exec would give it rights. The kernel gives a traced
/// process no set-user-ID rights and no file capabilities. True too if the path cannot be read.
pub fn exec_raises_rights(tid: u32, path_pointer: u64) -> bool {
    use std::os::unix::ffi::OsStrExt;

    use rustix::fs::Mode;

    let mut bytes = [0; libc::PATH_MAX as usize];
    // The read is short where the mapping ends.
    if crate::memory::read_process(tid, path_pointer, &mut bytes).is_err() {
        return true;
    }
    let path = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    let base = format!("/proc/{tid}/{}/", if path.starts_with(b"/") { "root" } else { "cwd" });
    let path = [base.as_bytes(), path].concat();
    let path = std::ffi::OsStr::from_bytes(&path);
    let has_bits =
        |stat: rustix::fs::Stat| Mode::from_raw_mode(stat.st_mode).intersects(Mode::SUID | Mode::SGID);
    rustix::fs::stat(path).is_ok_and(has_bits)
        || rustix::fs::getxattr(path, "security.capability", &mut [0; 64]).is_ok()
}

/// Dropping it lets the thread go. One that job control has stopped stays stopped.
pub struct Stopped {
    pub tid: u32,
    /// The one that it is about to take, or 0.
    pub signal: i32,
    pub by_job_control: bool,
    /// On its way into one or out of one, after [`Self::run_to_system_call`].
    pub at_system_call: bool,
}

/// A thread's general registers, in the kernel's order for its architecture.
#[derive(Clone, Copy)]
pub struct RegisterSet {
    bytes: [u8; REGISTER_BYTES],
    length: usize,
}

impl RegisterSet {
    pub fn is_32_bit(&self) -> bool {
        self.length < 128
    }

    /// Whether it is a 32-bit thread's, in a 64-bit agent.
    pub fn is_narrow(&self) -> bool {
        self.width() < size_of::<usize>()
    }

    /// The bytes of a register, and so of a pointer.
    pub fn width(&self) -> usize {
        if self.is_32_bit() { 4 } else { 8 }
    }

    pub fn get(&self, index: usize) -> u64 {
        let mut word = [0; 8];
        word[..self.width()].copy_from_slice(&self.bytes[index * self.width()..][..self.width()]);
        u64::from_le_bytes(word)
    }

    pub fn signed(&self, index: usize) -> i64 {
        if self.is_32_bit() { (self.get(index) as i32).into() } else { self.get(index) as i64 }
    }

    /// The number of a system call, at one of its stops.
    pub fn call_number(&self) -> libc::c_long {
        self.signed(crate::arch::NUMBER_AT_STOP) as libc::c_long
    }

    pub(crate) fn bytes_of(&self, count: usize) -> &[u8] {
        &self.bytes[..count * self.width()]
    }

    pub fn set(&mut self, index: usize, value: u64) {
        let width = self.width();
        self.bytes[index * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
}

impl Stopped {
    pub(crate) fn of(tid: u32, status: i32) -> Self {
        let (cause, is_event) = (libc::WSTOPSIG(status), status >> 16 != 0);
        let at_system_call = cause == libc::SIGTRAP | 0x80;
        let signal = if at_system_call || is_event { 0 } else { cause };
        Self { tid, signal, at_system_call, by_job_control: is_event && cause != libc::SIGTRAP }
    }

    /// Whether it stopped on its way to take a signal.
    pub fn has_signal(&self) -> bool {
        self.signal != 0
    }

    /// Lets it go on, still traced. [`poll`] must follow.
    pub fn run_to_system_call(self) -> io::Result<()> {
        plain_request(libc::PTRACE_SETOPTIONS as _, self.tid, libc::PTRACE_O_TRACESYSGOOD as usize)?;
        plain_request(libc::PTRACE_SYSCALL as _, self.tid, self.signal as usize)?;
        std::mem::forget(self);
        Ok(())
    }

    /// Reads or writes a set of registers, and gives its length.
    pub(crate) fn transfer(&self, kind: libc::c_uint, set: i32, bytes: &mut [u8]) -> io::Result<usize> {
        let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: GETREGSET and SETREGSET take an `iovec`, and this one describes `bytes`.
        unsafe { request(kind, self.tid, set as usize, &raw mut vector as usize) }?;
        Ok(vector.iov_len)
    }

    pub fn registers(&self) -> io::Result<RegisterSet> {
        let mut bytes = [0; REGISTER_BYTES];
        let length = self.transfer(libc::PTRACE_GETREGSET as _, libc::NT_PRSTATUS, &mut bytes)?;
        Ok(RegisterSet { bytes, length })
    }

    pub fn set_registers(&self, mut set: RegisterSet) -> io::Result<()> {
        self.transfer(libc::PTRACE_SETREGSET as _, libc::NT_PRSTATUS, &mut set.bytes[..set.length]).map(drop)
    }

    /// Puts back the signal mask that a call such as `epoll_pwait` has replaced for its duration.
    pub fn restore_signal_mask(&self) -> io::Result<()> {
        const GET_AND_SET_MASK: [libc::c_uint; 2] = [0x420a, 0x420b];
        let mut mask = 0u64;
        // SAFETY: both requests take a pointer to a mask of the size that is given.
        GET_AND_SET_MASK
            .iter()
            .try_for_each(|kind| unsafe { request(*kind, self.tid, 8, &raw mut mask as usize) })
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        if plain_request(libc::PTRACE_DETACH as _, self.tid, self.signal as usize).is_err() {
            // It was killed meanwhile, and its parent hears of that only after we have.
            for _ in 0..1000 {
                if !matches!(poll(self.tid, self.tid), Progress::Waiting) {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
}

/// How far below the program's stack pointer the frame of [`resume_stub`] lies. It leaves room for 17
/// words, and for x86-64's red zone.
pub const RESUME_FRAME_BYTES: u64 = 272;

/// Machine code that makes a system call, and adds what that moves to an earlier count.
///
/// Its frame holds that count, the address to go on at, the five arguments to put back, and the
/// stack pointer. An error counts as 0.
pub fn resume_stub(set: &RegisterSet) -> &'static [u8] {
    match set.is_32_bit() {
        #[cfg(target_pointer_width = "64")]
        false => native_resume_stub(),
        _ => crate::arch::arm::RESUME_STUB,
    }
}

#[cfg(target_pointer_width = "64")]
fn native_resume_stub() -> &'static [u8] {
    unsafe extern "C" {
        static farprof_resume_stub: [u8; 0];
        static farprof_resume_stub_end: [u8; 0];
    }
    let (start, end) = (&raw const farprof_resume_stub, &raw const farprof_resume_stub_end);
    // SAFETY: the two labels enclose bytes of one read-only section.
    unsafe { std::slice::from_raw_parts(start.cast(), end as usize - start as usize) }
}
