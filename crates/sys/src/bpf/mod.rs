//! BPF maps, and programs on raw tracepoints.
//!
//! A program is written in Rust with [`Code`], for the layouts that the running kernel states in its
//! [`Btf`]. So the build needs no BPF compiler, and the agent carries no loader for its output.
//! All of it ends with its descriptors: nothing is pinned.

mod btf;
mod code;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use farprof_log::{Logged, info};

pub use self::btf::Btf;
pub use self::code::{Cast, Code, Helper, Label, Test, Value, Variable};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const PROGRAM_LOAD: u32 = 5;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const MAP_TAKE_BATCH: u32 = 25;
const RAW_TRACEPOINT_PROGRAM: u32 = 17;
/// The kernel lets only programs that may be used under the GPL read its memory.
const LICENCE: &CStr = c"Dual MIT/GPL";
/// A batch must hold a whole bucket of the hash table.
const BATCH: usize = 1024;

/// `attributes` is the command's part of `union bpf_attr`. The kernel may write to it.
///
/// # Safety
/// Each pointer in `attributes` must be valid for what `command` does with it.
unsafe fn call(command: u32, attributes: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the attributes have the size that is given, and the caller vouches for the rest.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(attributes)) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status as i32) }
}

/// # Safety
/// As for [`call`], and `command` must return a new descriptor.
unsafe fn open(command: u32, attributes: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: as the caller says. Nothing else owns the descriptor.
    unsafe { call(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Two 32-bit fields that share a word.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MapKind {
    Hash = 1,
    Array = 2,
    PerfEvents = 4,
    ArrayForEachCpu = 6,
    /// A hash table that makes room by dropping what was used least recently.
    Cache = 9,
}

/// Its keys and values are whole words, but for the 32-bit indexes of arrays and the descriptors of events.
pub struct Map {
    file: OwnedFd,
    kind: MapKind,
    key_words: usize,
    value_words: usize,
}

impl Map {
    pub fn new(kind: MapKind, key_words: usize, value_words: usize, entries: u32) -> io::Result<Self> {
        let key_bytes = if matches!(kind, MapKind::Hash | MapKind::Cache) { 8 * key_words } else { 4 };
        let value_bytes = if kind == MapKind::PerfEvents { 4 } else { 8 * value_words };
        let mut attributes = [pair(kind as u32, key_bytes as u32), pair(value_bytes as u32, entries)];
        // SAFETY: there is no pointer.
        let file =
            unsafe { open(MAP_CREATE, &mut attributes) }.logged(format_args!("make a BPF {kind:?}"))?;
        Ok(Self { file, kind, key_words, value_words })
    }

    fn number(&self) -> u64 {
        self.file.as_raw_fd() as u64
    }

    fn check(&self, key: &[u64], value: &[u64]) {
        assert!(key.len() == self.key_words.max(1) && value.len() == self.value_words.max(1));
        assert!(self.kind != MapKind::ArrayForEachCpu, "it has a value for each CPU");
    }

    pub fn set(&self, key: &[u64], value: &[u64]) -> io::Result<()> {
        self.check(key, value);
        let mut attributes = [self.number(), key.as_ptr() as u64, value.as_ptr() as u64];
        // SAFETY: the key and the value are at least as long as the map's.
        unsafe { call(MAP_UPDATE, &mut attributes) }.map(drop).logged("write to a BPF map")
    }

    pub fn get<const N: usize>(&self, key: &[u64]) -> Option<[u64; N]> {
        let mut value = [0; N];
        self.check(key, &value);
        let mut attributes = [self.number(), key.as_ptr() as u64, value.as_mut_ptr() as u64];
        // SAFETY: as in `set`.
        unsafe { call(MAP_LOOKUP, &mut attributes) }.ok().map(|_| value)
    }

    /// Empties a hash table. It needs Linux 5.6.
    pub fn take_all<const K: usize, const V: usize>(&self) -> io::Result<Vec<([u64; K], [u64; V])>> {
        self.check(&[0; K], &[0; V]);
        let (mut keys, mut values) = (vec![[0; K]; BATCH], vec![[0; V]; BATCH]);
        let (mut taken, mut bucket) = (Vec::new(), 0_u64);
        loop {
            let (place, room) = (&raw mut bucket as u64, pair(BATCH as u32, self.number() as u32));
            let mut attributes = [place, place, keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64, room];
            // SAFETY: both buffers have room for the batch, and a hash table's position is one number.
            let is_last = match unsafe { call(MAP_TAKE_BATCH, &mut attributes) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                outcome => outcome.logged("empty a BPF map").map(|_| false)?,
            };
            taken
                .extend(keys.iter().copied().zip(values.iter().copied()).take(attributes[4] as u32 as usize));
            if is_last {
                return Ok(taken);
            }
        }
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A program that runs at a tracepoint until this is dropped.
pub struct Attached {
    _link: OwnedFd,
}

impl Attached {
    /// The program's arguments are those of the tracepoint's prototype.
    pub fn new(tracepoint: &CStr, code: Code) -> io::Result<Self> {
        let instructions = code.finish();
        let program = load(&instructions, &mut []).inspect_err(|error| {
            info!("cannot load the program for {tracepoint:?}: {error}");
            if farprof_log::is_on() {
                log_verdict(&instructions);
            }
        })?;
        let mut attributes = [tracepoint.as_ptr() as u64, program.as_raw_fd() as u64];
        // SAFETY: the name ends in a zero.
        let link = unsafe { open(RAW_TRACEPOINT_OPEN, &mut attributes) };
        Ok(Self { _link: link.logged(format_args!("attach a BPF program to {tracepoint:?}"))? })
    }
}

fn load(instructions: &[u64], log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attributes = [
        pair(RAW_TRACEPOINT_PROGRAM, instructions.len() as u32),
        instructions.as_ptr() as u64,
        LICENCE.as_ptr() as u64,
        pair(u32::from(!log.is_empty()), log.len() as u32),
        if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
    ];
    // SAFETY: the instructions and the log have the lengths that are given, and the licence ends in a zero.
    unsafe { open(PROGRAM_LOAD, &mut attributes) }
}

/// The last lines of the verifier's log say why it refused.
fn log_verdict(instructions: &[u64]) {
    let mut log = vec![0; 4 << 20];
    let _ = load(instructions, &mut log);
    let text = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(12)..].iter().for_each(|line| info!("verifier: {line}"));
}
