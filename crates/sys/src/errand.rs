//! Sends a stopped thread of another process on an errand, from which it comes back by itself.
//!
//! The thread runs [`stub`], which makes a file in memory and blocks signals. If the tracer has given the file
//! the agreed length by then, the stub maps it, or calls a function with it. It then closes the file, and puts back
//! the signal mask and every register.
//!
//! Invariant: one change of registers starts the errand, and nothing else is needed of the tracer. So
//! the thread goes on as it would have, whenever the tracer dies.

use std::io;

use crate::arch::{self, arm};
use crate::memory::read_process;
use crate::ptrace::{RegisterSet, Stopped};
use crate::stop::Stop;

/// The room for the file's name, with its zero, at the start of the stub's frame.
pub(crate) const NAME_BYTES: usize = 48;

#[derive(Clone, Copy)]
pub struct Errand<'a> {
    pub file_name: &'a str,
    pub file_bytes: u64,
    pub task: Task,
}

#[derive(Clone, Copy)]
pub enum Task {
    /// Maps the file privately: this much as code, and the rest as data.
    Map { code_bytes: u64 },
    /// Calls a function with the descriptor and `argument`. It must keep the vector registers, and use little stack.
    Call { function: u64, argument: u64 },
}

impl Errand<'_> {
    /// What the stub takes in three registers: a function or zero, a number for the task, and the file's length.
    pub(crate) fn parameters(&self) -> [u64; 3] {
        match self.task {
            Task::Map { code_bytes } => [0, code_bytes, self.file_bytes],
            Task::Call { function, argument } => [function, argument, self.file_bytes],
        }
    }

    /// The stub's frame: the file's name, and then `words`.
    pub(crate) fn frame(&self, words: impl IntoIterator<Item = u64>) -> Vec<u8> {
        let mut frame: Vec<u8> = self.file_name.bytes().take(NAME_BYTES - 1).collect();
        frame.resize(NAME_BYTES, 0);
        frame.extend(words.into_iter().flat_map(u64::to_le_bytes));
        frame
    }
}

/// To start an errand, write `frame` at the stack pointer of `registers`, and then set those. The thread's
/// next system call makes the file.
pub struct Diversion {
    pub frame: Vec<u8>,
    pub registers: RegisterSet,
}

/// Machine code that can run at any address, for a process whose words have that size.
pub fn stub(word_bytes: usize) -> &'static [u8] {
    match word_bytes {
        #[cfg(target_pointer_width = "64")]
        8 => native_stub(),
        _ => arm::ERRAND_STUB,
    }
}

#[cfg(target_pointer_width = "64")]
fn native_stub() -> &'static [u8] {
    unsafe extern "C" {
        static farprof_errand_stub: [u8; 0];
        static farprof_errand_stub_end: [u8; 0];
    }
    let (start, end) = (&raw const farprof_errand_stub, &raw const farprof_errand_stub_end);
    // SAFETY: the two labels enclose bytes of one read-only section.
    unsafe { std::slice::from_raw_parts(start.cast(), end as usize - start as usize) }
}

impl Stop {
    /// `None` if the thread could not come back to where it is. `stub` is where its process has the code.
    /// `has_just_blocked` allows a wait to start over, since that makes it no longer than it was.
    pub fn divert(&self, stub: u64, errand: &Errand, has_just_blocked: bool) -> Option<Diversion> {
        // A call that the stop made fail has been set to restart since `self.set` was read.
        let set = self.thread.registers().ok()?;
        if self.thread.is_in_restartable_sequence(set.get(if set.is_32_bit() { arm::PC } else { arch::PC })) {
            return None;
        }
        match set.is_32_bit() {
            #[cfg(target_pointer_width = "64")]
            false => self.divert_native(set, stub, errand, has_just_blocked),
            _ => arm::divert(self, set, stub, errand, has_just_blocked),
        }
    }

    #[cfg(target_pointer_width = "64")]
    fn divert_native(
        &self,
        set: RegisterSet,
        stub: u64,
        errand: &Errand,
        has_just_blocked: bool,
    ) -> Option<Diversion> {
        let mut diversion = self.plan_errand(set, stub, errand, has_just_blocked)?;
        let registers = &mut diversion.registers;
        registers.set(arch::PC, stub);
        registers.set(arch::NUMBER, libc::SYS_memfd_create as u64);
        registers.set(arch::ARGUMENTS[0], registers.get(arch::SP));
        registers.set(arch::ARGUMENTS[1], libc::MFD_CLOEXEC.into());
        Some(diversion)
    }
}

/// Whether this call, by the number that every architecture has, sleeps for a time and not until one.
/// Only the kernel knows what is left of it, and only `restart_syscall` goes on with that.
pub fn sleeps_for_a_time(number: libc::c_long, arguments: &[u64]) -> bool {
    match (number, arguments) {
        (libc::SYS_nanosleep, _) => true,
        (libc::SYS_clock_nanosleep, [_, flags, ..]) => *flags as i32 & libc::TIMER_ABSTIME == 0,
        (libc::SYS_futex, [_, how, _, limit, ..]) => *how as i32 & 0x7f == libc::FUTEX_WAIT && *limit != 0,
        _ => false,
    }
}

impl Stopped {
    /// # Safety
    /// `data` has room for what the request writes.
    unsafe fn ask<T>(&self, request: libc::c_uint, number: usize, data: *mut T) -> io::Result<usize> {
        // SAFETY: as the caller says.
        let result = unsafe { libc::syscall(libc::SYS_ptrace, request, self.tid, number, data) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// The kernel would not abort such a sequence once the thread has been led out of it. Before Linux 5.13
    /// there is no way to ask.
    fn is_in_restartable_sequence(&self, pc: u64) -> bool {
        const GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;
        let word = |address: u64| {
            let mut bytes = [0; 8];
            read_process(self.tid, address, &mut bytes).ok().map(|_| u64::from_le_bytes(bytes))
        };
        let mut configuration = [0_u64; 3];
        // SAFETY: the kernel writes at most the size that is given.
        let _ =
            unsafe { self.ask(GET_RSEQ_CONFIGURATION, size_of_val(&configuration), &raw mut configuration) };
        // The thread's area points to the sequence, which has its start and its length.
        let sequence = || {
            let sequence =
                word(Some(configuration[0]).filter(|area| *area != 0)? + 8).filter(|at| *at != 0)?;
            Some((word(sequence.wrapping_add(8))?, word(sequence.wrapping_add(16))?))
        };
        sequence().is_some_and(|(start, length)| pc.wrapping_sub(start) < length)
    }

    /// The instructions of each of its seccomp filters. It takes CAP_SYS_ADMIN, and no filter of our own.
    pub fn seccomp_filters(&self) -> io::Result<Vec<Vec<u64>>> {
        const GET_FILTER: libc::c_uint = 0x420c;
        const LONGEST_FILTER: usize = 4096;
        let mut filters = Vec::new();
        loop {
            let mut filter = vec![0_u64; LONGEST_FILTER];
            // SAFETY: the kernel accepts no longer filter.
            match unsafe { self.ask(GET_FILTER, filters.len(), filter.as_mut_ptr()) } {
                Ok(length) => filter.truncate(length),
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(filters),
                Err(error) => return Err(error),
            }
            filters.push(filter);
        }
    }
}
