//! A thread that is held under ptrace, and made to run system calls for us.
//!
//! Invariant: if we die at any point, the thread goes on as it would have. So it is only ever sent
//! to a gadget: a system call instruction, followed by code that ignores the result and resumes
//! the program.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, bail, ensure};
use farprof_sys::ptrace::{self, RegisterSet, Stopped};
use farprof_sys::{arch, procfs};
use memmap2::MmapRaw;

use super::maps::Loaded;
use crate::arch::{START_GADGET, START_GADGET_TARGET};

/// A signal handler may run before a gadget does, and may never return.
const MAX_STOPS: usize = 2000;
/// How far below the stack pointer a name is put, which is clear of the red zone.
const SCRATCH_DEPTH: u64 = 256;

pub struct Tracee {
    pub pid: u32,
    pub tid: u32,
    /// `None` until its first stop, and once it has been let go.
    stopped: Option<Stopped>,
    memory: Option<File>,
    gadget: u64,
}

/// Memory that both we and a process have mapped.
pub struct SharedMemory {
    /// In the process.
    pub start: u64,
    pub inode: u64,
    map: MmapRaw,
}

impl SharedMemory {
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self`, and we reach it only by atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }
}

impl Tracee {
    /// Asks the thread to stop. It must be used and dropped on this thread.
    pub fn seize(tid: u32) -> io::Result<Self> {
        let pid = procfs::process_of(tid).ok_or(io::ErrorKind::NotFound)?;
        ptrace::interrupt(tid)?;
        Ok(Self { pid, tid, stopped: None, memory: None, gadget: 0 })
    }

    pub fn is_held(&self) -> bool {
        self.stopped.is_some()
    }

    fn stopped(&self) -> Result<&Stopped> {
        self.stopped.as_ref().context("it has ended or been stopped")
    }

    pub fn wait(&mut self) -> Result<()> {
        self.stopped = ptrace::wait();
        self.tid = self.stopped()?.tid;
        Ok(())
    }

    pub fn registers(&self) -> Result<RegisterSet> {
        Ok(self.stopped()?.registers()?)
    }

    /// Runs it to the start or the end of a system call. It takes its signals on the way.
    fn step(&mut self) -> Result<RegisterSet> {
        loop {
            self.stopped.take().context("it is not held")?.run_to_system_call()?;
            self.wait()?;
            if self.stopped()?.at_system_call {
                return self.registers();
            }
        }
    }

    fn run_to_gadget(&mut self) -> Result<()> {
        for _ in 0..MAX_STOPS {
            if self.step()?.get(arch::PC) == self.gadget + arch::CALL_BYTES {
                return Ok(());
            }
        }
        bail!("a signal handler did not return")
    }

    /// Runs it to the end of the system call at `gadget`, which [`Self::call`] then uses.
    pub fn run_through(&mut self, gadget: u64) -> Result<()> {
        self.gadget = gadget;
        self.run_to_gadget()?;
        self.step().map(drop)
    }

    /// Runs it to the end of its `execve`, and says whether that succeeded. Any but the launcher
    /// must make that call next.
    pub fn run_through_exec(&mut self, is_launcher: bool) -> Result<bool> {
        if is_launcher {
            self.wait()?;
        }
        loop {
            let entry = self.step()?;
            let is_exec = entry.signed(arch::NUMBER_AT_STOP) == libc::SYS_execve;
            if is_exec {
                ensure!(
                    !ptrace::exec_raises_rights(self.tid, entry.get(arch::ARGUMENTS[0])),
                    "it is set-user-ID"
                );
            } else if !is_launcher {
                return Ok(false);
            }
            if self.step()?.get(arch::RESULT) == 0 && is_exec {
                return self.open_memory().map(|()| true);
            } else if !is_launcher {
                return Ok(false);
            }
        }
    }

    pub fn open_memory(&mut self) -> Result<()> {
        let memory = OpenOptions::new().read(true).write(true).open(format!("/proc/{}/mem", self.tid));
        self.memory = Some(memory.context("its memory cannot be opened")?);
        Ok(())
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<()> {
        let memory = self.memory.as_ref().context("its memory is not open")?;
        memory.read_exact_at(into, address).context("its memory cannot be read")
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.read(address, &mut word).map(|()| u64::from_ne_bytes(word))
    }

    /// Works on code too, of which the process gets a copy of its own.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let memory = self.memory.as_ref().context("its memory is not open")?;
        memory.write_all_at(bytes, address).context("its memory cannot be written")
    }

    /// For a program that has yet to run an instruction. The gadget goes in the unused end of a page of code.
    pub fn with_gadget_in<T>(
        &mut self,
        loaded: &[Loaded],
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let slack = |Loaded { binary, bias, code }: &Loaded| {
            let start = code.end.0 - START_GADGET.len() as u64;
            let is_clear = |segment: &farprof_elf::Segment| {
                let first = segment.address.0.wrapping_add(*bias);
                first >= code.end.0 || first.saturating_add(segment.file_size) <= start
            };
            binary.elf.segments.iter().all(is_clear).then_some(start)
        };
        self.gadget =
            loaded.iter().find_map(slack).context("its code could not be read, or has no spare bytes")?;
        let first = self.registers()?;
        let mut registers = first;
        registers.set(START_GADGET_TARGET, first.get(arch::PC));
        self.write(self.gadget, START_GADGET)?;
        self.stopped()?.set_registers(registers)?;
        let outcome = work(self);
        // Anywhere else it is in a signal handler, and will leave through the gadget.
        if self.registers()?.get(arch::PC) == self.gadget + arch::CALL_BYTES {
            self.stopped()?.set_registers(first)?;
        }
        outcome
    }

    pub fn call(&mut self, number: libc::c_long, arguments: &[u64]) -> Result<u64> {
        self.begin_call(number, arguments)?;
        self.finish_call()
    }

    fn begin_call(&mut self, number: libc::c_long, arguments: &[u64]) -> Result<()> {
        let mut registers = self.registers()?;
        registers.set(arch::PC, self.gadget);
        registers.set(arch::NUMBER, number as u64);
        for (register, argument) in arch::ARGUMENTS.into_iter().zip(arguments) {
            registers.set(register, *argument);
        }
        self.stopped()?.set_registers(registers)?;
        self.run_to_gadget()
    }

    fn finish_call(&mut self) -> Result<u64> {
        match self.step()?.signed(arch::RESULT) {
            error @ -4095..0 => {
                Err(io::Error::from_raw_os_error(-error as i32)).context("a system call failed in it")
            }
            result => Ok(result as u64),
        }
    }

    /// Maps a new file in memory, for reading and writing, at `hint` if that is free.
    pub fn share(&mut self, name: &str, bytes: usize, hint: u64) -> Result<SharedMemory> {
        let scratch = self.registers()?.get(arch::SP) - SCRATCH_DEPTH;
        self.begin_call(libc::SYS_memfd_create, &[scratch, libc::MFD_CLOEXEC.into()])?;
        // Until now, a signal's frame could have overwritten it.
        self.write(scratch, &[name.as_bytes(), &[0]].concat())?;
        let descriptor = self.finish_call()?;
        let mut map = || {
            let file = OpenOptions::new()
                .read(true)
                .write(true)
                .open(format!("/proc/{}/fd/{descriptor}", self.tid))?;
            file.set_len(bytes as u64)?;
            let (map, inode) = (MmapRaw::map_raw(&file)?, rustix::fs::fstat(&file)?.st_ino);
            let (access, flags) = ((libc::PROT_READ | libc::PROT_WRITE) as u64, libc::MAP_SHARED as u64);
            let start = self.call(libc::SYS_mmap, &[hint, bytes as u64, access, flags, descriptor, 0])?;
            Ok(SharedMemory { start, inode, map })
        };
        let shared = map();
        self.call(libc::SYS_close, &[descriptor])?;
        shared
    }

    pub fn make_executable(&mut self, start: u64, bytes: usize) -> Result<()> {
        self.call(libc::SYS_mprotect, &[start, bytes as u64, (libc::PROT_READ | libc::PROT_EXEC) as u64])
            .map(drop)
    }
}
