//! Reads the memory of a running thread.

use farprof_sys::memory::{read_process, read_process_parts};
use rustc_hash::FxHashMap;

pub const PAGE: u64 = 4096;
pub const MAX_BYTES: u64 = 16 << 20;
const BLOCK: u64 = 1024;
/// A block is dropped once it has gone unused for this many refreshes.
const KEPT_COPIES: u8 = 4;
/// One system call takes no more parts.
const MAX_BLOCKS: usize = 1024;

pub fn read<const N: usize>(tid: u32, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (address >= PAGE && read_process(tid, address, &mut bytes).ok()? == N).then_some(bytes)
}

pub fn read_word(tid: u32, address: u64) -> Option<u64> {
    read(tid, address).map(u64::from_le_bytes)
}

pub fn read_vec(tid: u32, address: u64, length: u64) -> Option<Vec<u8>> {
    if length > MAX_BYTES {
        return None;
    }
    let mut bytes = vec![0; length as usize];
    (read_process(tid, address, &mut bytes).ok()? == bytes.len()).then_some(bytes)
}

/// Zero past the end.
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

/// The number in the `size` bytes at `offset`. Zero past the end.
pub fn number_at(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let bytes = bytes.get(offset..).and_then(|bytes| bytes.get(..size)).unwrap_or_default();
    bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The bytes before the first zero, if there is one among the first `MOST`.
pub fn read_c_string<const MOST: usize>(tid: u32, address: u64) -> Option<String> {
    let mut bytes = [0; MOST];
    let length = read_process(tid, address, &mut bytes).ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_string_lossy().into_owned())
}

/// The blocks that hold a thread's frames. One system call copies them, so they show nearly one moment.
#[derive(Default)]
pub struct FrameMemory {
    /// By address: its place in `bytes`, and how many copies ago it was used.
    blocks: FxHashMap<u64, (usize, u8)>,
    bytes: Vec<[u8; BLOCK as usize]>,
}

impl FrameMemory {
    /// Copies afresh what has been used lately.
    pub fn refresh(&mut self, tid: u32) {
        let used = self.blocks.drain().filter(|(_, (_, idle))| *idle < KEPT_COPIES).take(MAX_BLOCKS);
        let mut used: Vec<_> = used.map(|(address, (_, idle))| (address, idle + 1)).collect();
        used.sort_unstable();
        let runs = used.chunk_by(|one, next| one.0 + BLOCK == next.0);
        let parts: Vec<_> = runs.map(|run| (run[0].0, run.len() * BLOCK as usize)).collect();
        self.bytes.resize(used.len(), [0; _]);
        let copied = read_process_parts(tid, &parts, self.bytes.as_flattened_mut()) / BLOCK as usize;
        self.blocks.extend((0..copied).zip(used).map(|(place, (address, idle))| (address, (place, idle))));
    }

    pub fn word(&mut self, tid: u32, address: u64) -> Option<u64> {
        let start = address - address % BLOCK;
        if !self.blocks.contains_key(&start) {
            self.bytes.push(read(tid, start)?);
            self.blocks.insert(start, (self.bytes.len() - 1, 0));
        }
        let (place, idle) = self.blocks.get_mut(&start)?;
        *idle = 0;
        Some(word_at(&self.bytes[*place], (address - start) as usize))
    }
}
