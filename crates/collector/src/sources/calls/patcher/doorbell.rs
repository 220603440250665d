//! How a patched program calls for the patcher, when it loads a library or is about to exec.
//!
//! A thread that rings puts its id in shared memory and waits on a futex. The patcher seizes it
//! and answers. A closed doorbell returns at once, with no system call. It closes when no one
//! answers in two seconds, and when the program is about to set a seccomp filter. Forked children
//! share it.

use std::collections::HashSet;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use farprof_capture::Origin;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::procfs;
use rustix::thread::futex::{self, Flags, Timespec};

use super::lock;
use super::maps::{Loaded, Maps};
use super::tracee::{SharedMemory, Tracee};
use crate::arch::{DOORBELL_ENTRY_BYTES, DOORBELL_GADGET, doorbell_code, doorbell_pushed_at};

/// The code's size. It ends with its page, and the next page starts with the request and the closed flag.
const CODE_BYTES: usize = 512;
/// Set in a request, beside the thread's id.
const EXEC: u32 = 1 << 30;
/// A thread gives up on an answer once its waits have cost `PATIENCE`. A wait that times out costs
/// `TIMEOUT_COST`, and one that a signal interrupts costs 1.
const TIMEOUT_NS: i64 = 100_000_000;
const TIMEOUT_COST: u32 = 200;
const PATIENCE: u32 = 20 * TIMEOUT_COST;
/// One binary's region may take this part of a limit on the program's memory.
const LIMIT_SHARE: u64 = 12;
const MAX_LIBRARIES: usize = 1 << 16;

// After the entries come the way out (0, 3), closing (8), ringing (2), claiming the request (4),
// waiting for the answer (6) and one wait (7). Every thread that has rung leaves by the gadget.
std::arch::global_asm!(
    ".pushsection .rodata.farprof_doorbell, \"a\"",
    ".balign 32",
    ".globl FARPROF_DOORBELL",
    "FARPROF_DOORBELL:",
    doorbell_code!(),
    ".org FARPROF_DOORBELL + {bytes}",
    "99:",
    ".popsection",
    bytes = const CODE_BYTES,
    exec = const EXEC,
    patience = const PATIENCE,
    timeout = const TIMEOUT_NS,
    timeout_cost = const TIMEOUT_COST,
    timed_out = const libc::ETIMEDOUT,
    wake = const libc::FUTEX_WAKE,
    futex = const libc::SYS_futex,
    gettid = const libc::SYS_gettid,
    prctl = const libc::SYS_prctl,
    seccomp = const libc::SYS_seccomp,
    set_seccomp = const libc::PR_SET_SECCOMP,
    no_new_privs = const libc::PR_SET_NO_NEW_PRIVS,
);

unsafe extern "C" {
    safe static FARPROF_DOORBELL: [u8; CODE_BYTES];
}

#[derive(Clone, Copy)]
pub struct Request(u32);

impl Request {
    pub fn tid(self) -> u32 {
        self.0 & !EXEC
    }

    pub fn is_exec(self) -> bool {
        self.0 & EXEC != 0
    }
}

/// Where a loader keeps its `r_debug`, which leads to its list of libraries.
enum LoaderState {
    Glibc(u64),
    /// The address of a pointer to it.
    Musl(u64),
}

pub struct Doorbell {
    memory: SharedMemory,
    loader: Option<LoaderState>,
    pub max_region_bytes: u64,
    /// What has been handed over for traps, by process and address.
    refusals: Mutex<HashSet<(u32, u64)>>,
}

/// The lowest limit that a mapping counts against. `mlockall` counts every mapping as locked.
fn memory_limit(pid: u32, loaded: &[Loaded]) -> u64 {
    let limits = procfs::read_text(format!("/proc/{pid}/limits")).unwrap_or_default();
    let limit = |name| {
        limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    let locked =
        limit("Max locked memory").filter(|_| loaded.iter().any(|loaded| loaded.binary.locks_memory));
    limit("Max address space").into_iter().chain(locked).min().unwrap_or(u64::MAX)
}

impl Doorbell {
    pub fn install(
        tracee: &mut Tracee,
        loaded: &[Loaded],
        announce: impl FnOnce(ProcessAddr, &Arc<Self>),
    ) -> Result<Arc<Self>> {
        let export = |name| {
            loaded
                .iter()
                .rev()
                .find_map(|loaded| Some(loaded.binary.elf.export(name)?.start.0.wrapping_add(loaded.bias)))
        };
        let page = rustix::param::page_size();
        let doorbell = Arc::new(Self {
            memory: tracee.share("farprof-doorbell", 2 * page, 0)?,
            loader: export("_r_debug")
                .map(LoaderState::Glibc)
                .or(export("_dl_debug_addr").map(LoaderState::Musl)),
            max_region_bytes: memory_limit(tracee.pid, loaded) / LIMIT_SHARE,
            refusals: Mutex::default(),
        });
        tracee.write(doorbell.code(), &FARPROF_DOORBELL)?;
        announce(ProcessAddr(doorbell.memory.start), &doorbell);
        tracee.make_executable(doorbell.memory.start, page)?;
        Ok(doorbell)
    }

    fn code(&self) -> u64 {
        self.memory.start + (rustix::param::page_size() - CODE_BYTES) as u64
    }

    /// Lets a sample in its code be unwound.
    pub fn origin() -> Origin {
        let start = (rustix::param::page_size() - CODE_BYTES) as u64;
        Arc::new(move |offset| Some((ElfAddr(offset), doorbell_pushed_at(offset.checked_sub(start)?)?)))
    }

    pub fn hooks(&self) -> [u64; 4] {
        [0, 1, 2, 3].map(|hook| self.code() + hook * DOORBELL_ENTRY_BYTES)
    }

    /// The request, and the closed flag.
    fn words(&self) -> &[AtomicU32; 2] {
        let both = &self.memory.words()[rustix::param::page_size() / 8];
        // SAFETY: the size is the same and the alignment less, and nothing reads the word whole.
        unsafe { &*both.as_ptr().cast() }
    }

    pub fn is_in(&self, maps: &Maps) -> bool {
        maps.iter().any(|map| map.start == self.memory.start && map.inode == self.memory.inode)
    }

    pub fn is_closed(&self) -> bool {
        self.words()[1].load(SeqCst) != 0
    }

    pub fn close(&self) {
        self.words()[1].store(1, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        let _ = futex::wake(&self.words()[0], Flags::empty(), i32::MAX as u32);
    }

    /// `None` once it is closed, which the program does without waking us.
    pub fn next_ring(&self) -> Option<Request> {
        let request = &self.words()[0];
        while !self.is_closed() {
            if let rung @ 1.. = request.load(SeqCst) {
                return Some(Request(rung));
            }
            let _ = futex::wait(request, Flags::empty(), 0, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        }
        None
    }

    /// Lets the seized thread that rang go on as far as the gadget. `answered` is called once the
    /// next thread can ring.
    pub fn receive(&self, tracee: &mut Tracee, answered: impl FnOnce()) -> Result<()> {
        if tracee.wait().is_err() {
            self.close();
        }
        // Otherwise it may have left already.
        ensure!(!self.is_closed(), "it has stopped waiting");
        self.words()[0].store(0, SeqCst);
        self.wake();
        answered();
        tracee.run_through(self.code() + DOORBELL_GADGET)?;
        tracee.open_memory()
    }

    /// The bias of each binary that the loader lists.
    pub fn loaded_biases(&self, tracee: &Tracee) -> Result<HashSet<u64>> {
        // As in <link.h>: `r_map` in `r_debug`, and `l_next` in `link_map`, which starts with the bias.
        const FIRST: u64 = 8;
        const NEXT: u64 = 24;
        let state = match self.loader {
            Some(LoaderState::Glibc(state)) => state,
            Some(LoaderState::Musl(pointer)) => tracee.read_word(pointer)?,
            None => anyhow::bail!("its loader is not glibc's or musl's"),
        };
        let (mut biases, mut link) = (HashSet::new(), tracee.read_word(state.wrapping_add(FIRST))?);
        for _ in 0..MAX_LIBRARIES {
            if link == 0 {
                break;
            }
            biases.insert(tracee.read_word(link)?);
            link = tracee.read_word(link.wrapping_add(NEXT))?;
        }
        Ok(biases)
    }

    /// A binary that has no region is looked at again at each ring.
    pub fn is_first_refusal(&self, pid: u32, address: u64) -> bool {
        lock(&self.refusals).insert((pid, address))
    }
}
