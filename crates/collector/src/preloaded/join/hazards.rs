//! What makes a process unsafe to join, as far as can be seen without stopping it. Each error reads on from "since".

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, bail, ensure};
use farprof_elf::Elf;
use farprof_shm::bpf;
use farprof_sys::procfs;
use farprof_sys::ptrace::Stopped;
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::memory::allocator::{Blindness, FOREIGN, INLINE_CALLS};
use crate::obstacles;
use crate::preloaded::libraries;

pub const LOCKS_MEMORY: &str = "it locks its memory, which would then include the shim's";
/// Under a limit on address space or data, this much of it must be unused.
const LEAST_ROOM: u64 = 256 << 20;

/// The starts of the names of libraries that check how each block was allocated.
const CHECKERS: [&str; 7] = [
    "libasan",
    "libtsan",
    "liblsan",
    "libhwasan",
    "libtcmalloc_debug",
    "libtcmalloc_minimal_debug",
    "vgpreload",
];

pub fn check(pid: u32) -> Result<()> {
    let directory = procfs::live_directory(pid);
    if let Err(error) = obstacles::check_traceable(pid) {
        bail!("farprof {error}");
    }
    let program = File::open(format!("{directory}/exe")).context("its program cannot be read")?;
    match Blindness::of_file(program).map(|(cause, _)| cause) {
        Some(Blindness::Static) => bail!("it is linked statically"),
        Some(Blindness::Foreign) => bail!("it is {FOREIGN}"),
        Some(Blindness::Sanitizer) => bail!("it has a sanitizer"),
        Some(Blindness::InlineCalls) => bail!(INLINE_CALLS),
        Some(Blindness::BuiltIn(name)) => bail!("it has {name} built in"),
        Some(Blindness::SetId) | None => {}
    }
    check_files(pid, &directory)?;

    let status = procfs::read_text(format!("{directory}/status")).unwrap_or_default();
    let bytes = |key| {
        let kibibytes =
            procfs::field(&status, key).and_then(|size| size.split(' ').next()?.parse::<u64>().ok());
        kibibytes.unwrap_or(0) << 10
    };
    ensure!(bytes("VmLck") <= bytes("VmRSS") / 2, LOCKS_MEMORY);
    let has_shadow_stack =
        procfs::field(&status, "x86_Thread_features").is_some_and(|all| all.contains("shstk"));
    ensure!(!has_shadow_stack, "it has a shadow stack");
    let limits = procfs::read_text(format!("{directory}/limits")).unwrap_or_default();
    for (name, used) in [("Max address space", "VmSize"), ("Max data size", "VmData")] {
        let limit =
            limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        ensure!(
            limit.is_none_or(|limit: u64| limit >= bytes(used) + LEAST_ROOM),
            "it is within {} MiB of its `ulimit -v` or `ulimit -d`",
            LEAST_ROOM >> 20
        );
    }
    Ok(())
}

fn check_files(pid: u32, directory: &str) -> Result<()> {
    let maps = procfs::read_maps(pid).context("its mappings cannot be read")?;
    for map in procfs::parse_maps(&maps).filter(|map| map.executable) {
        let Some(path) = map.path.strip_prefix(b"/").map(|path| Path::new(OsStr::from_bytes(path))) else {
            continue;
        };
        let name = procfs::name_of(path);
        ensure!(
            !CHECKERS.iter().any(|start| name.starts_with(start)),
            "it has {name}, which checks each block"
        );
        ensure!(!name.starts_with(&libraries::HEAP.prefix()), "it was launched with the heap shim");
        let file = Some(Path::new(directory).join("root").join(path)).filter(|file| file.is_file());
        let elf = file.and_then(|file| Elf::open(&File::open(file).ok()?).ok());
        let has_go = elf.is_some_and(|elf| elf.section(".note.go.buildid").is_some());
        ensure!(!has_go, "it has Go code, whose stacks have no room to spare");
    }
    Ok(())
}

/// A thread's seccomp mode, and how many filters it has if the kernel says, as from Linux 5.9.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Confinement(u32, Option<u32>);

impl Confinement {
    /// `None` if the thread has ended.
    pub fn of(tid: u32) -> Option<Self> {
        let status = Some(procfs::status(tid)).filter(|status| !status.is_empty())?;
        let number = |key| procfs::field(&status, key)?.parse().ok();
        Some(Self(number("Seccomp").unwrap_or(0), number("Seccomp_filters")))
    }

    /// The one that all its threads have. Any of them may run the shim.
    pub fn of_process(pid: u32) -> Result<Self> {
        let mut all = procfs::threads(pid).into_iter().filter_map(Self::of);
        let first = all.next().context("it has ended")?;
        ensure!(all.all(|other| other == first), "its threads have different seccomp filters");
        ensure!(first.0 != libc::SECCOMP_MODE_STRICT, "it is in seccomp's strict mode");
        Ok(first)
    }

    /// Whether its filters are the very ones that we have, as in one container. No filter is ever taken off, so
    /// they are if both have as many as an ancestor of both. A container gives its first process's to all.
    fn is_ours(self, pid: u32) -> bool {
        let ancestors =
            |pid| std::iter::successors(Some(pid), |pid| procfs::parent_of(*pid).filter(|pid| *pid != 0));
        let ours: Vec<u32> = ancestors(std::process::id()).collect();
        let common = ancestors(pid).find(|ancestor| ours.contains(ancestor)).unwrap_or(1);
        self.1.is_some() && [std::process::id(), common].into_iter().all(|pid| Self::of(pid) == Some(self))
    }

    /// The filters that the shim must keep within, as [`bpf::allows`] takes them.
    pub fn filters(self, pid: u32, thread: &Stopped) -> Result<Vec<AtomicU64>> {
        if self.0 == 0 || self.is_ours(pid) {
            return Ok(Vec::new());
        }
        let is_narrow = thread.registers().is_ok_and(|set| set.is_narrow());
        ensure!(!is_narrow, "it is 32-bit and has a seccomp filter");
        let Ok(filters) = thread.seccomp_filters() else {
            let step = if rustix::process::geteuid().is_root() { "" } else { "\nAdd --sudo" };
            bail!("it has a seccomp filter, which only CAP_SYS_ADMIN outside any filter may read{step}");
        };
        let words =
            filters.iter().flat_map(|filter| [filter.len() as u64].into_iter().chain(filter.iter().copied()));
        let words: Vec<_> = words.map(AtomicU64::new).collect();
        ensure!(words.len() <= bpf::WORDS, "its seccomp filters are too long");
        for (name, number, arguments) in needed_calls() {
            ensure!(bpf::allows(&words, number as u32, &arguments), "its seccomp filter forbids {name}");
        }
        Ok(words)
    }
}

/// The calls that are made before the shim can check them, and those that it cannot record or leave without.
fn needed_calls() -> Vec<(&'static str, libc::c_long, [usize; 6])> {
    const ADDRESS: usize = 0x7f << (usize::BITS / 4 + 16);
    const FILE: usize = 3;
    const LENGTH: usize = 1 << 20;
    let (code, data) = ((PROT_READ | PROT_EXEC) as usize, (PROT_READ | PROT_WRITE) as usize);
    let map = |protection, flags: i32, file| {
        (
            "mmap",
            farprof_shm::kernel::MAP_CALL as libc::c_long,
            [0, LENGTH, protection, flags as usize, file, 0],
        )
    };
    let change = |name, number, how: i32| (name, number, [ADDRESS, LENGTH, how as usize, 0, 0, 0]);
    let futex = |how: i32| ("futex", libc::SYS_futex, [ADDRESS, how as usize, 1, 0, 0, 0]);
    vec![
        ("memfd_create", libc::SYS_memfd_create, [ADDRESS, libc::MFD_CLOEXEC as usize, 0, 0, 0, 0]),
        ("rt_sigprocmask", libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as usize, ADDRESS, ADDRESS, 8, 0, 0]),
        ("rt_sigreturn", libc::SYS_rt_sigreturn, [0; 6]),
        ("restart_syscall", libc::SYS_restart_syscall, [0; 6]),
        ("lseek", libc::SYS_lseek, [FILE, 0, libc::SEEK_END as usize, 0, 0, 0]),
        ("close", libc::SYS_close, [FILE, 0, 0, 0, 0, 0]),
        ("openat", libc::SYS_openat, [libc::AT_FDCWD as usize, ADDRESS, libc::O_CLOEXEC as usize, 0, 0, 0]),
        ("read", libc::SYS_read, [FILE, ADDRESS, LENGTH, 0, 0, 0]),
        ("getpid", libc::SYS_getpid, [0; 6]),
        map(code, MAP_PRIVATE, FILE),
        map(data, MAP_PRIVATE | MAP_ANONYMOUS, usize::MAX),
        map(data, MAP_SHARED, FILE),
        map(data, MAP_SHARED | MAP_FIXED, FILE),
        change("mprotect", libc::SYS_mprotect, PROT_READ | PROT_WRITE),
        change("mprotect", libc::SYS_mprotect, PROT_READ),
        change("munmap", libc::SYS_munmap, 0),
        change("madvise", libc::SYS_madvise, libc::MADV_DONTNEED),
        change("madvise", libc::SYS_madvise, libc::MADV_WIPEONFORK),
        ("mremap", libc::SYS_mremap, [ADDRESS, 0, LENGTH, libc::MREMAP_MAYMOVE as usize, 0, 0]),
        futex(libc::FUTEX_WAKE),
        futex(libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG),
    ]
}
