//! The maps that the BPF programs share with the collector, and the words of their keys and values.

use std::io;

use farprof_sys::bpf::{Map, MapKind};

use super::super::calls::{CALL_NUMBERS, Call, Op, RING_OPCODES, ring_op};

/// What the sums of calls are kept by.
pub mod key {
    /// The pid in the high half, and the thread's id in the low.
    pub const TASK: usize = 0;
    /// A hash that stands for a file, and is the key of its name. Zero for none.
    pub const OBJECT: usize = 1;
    /// A hash of the stack pointer and the program counter.
    pub const PLACE: usize = 2;
    /// A hash of the place, and of the return addresses near the top of the stack.
    pub const CALLERS: usize = 3;
    /// From the low byte up: the `Op`, the class, the class of its size, and a device's number in the high half.
    pub const KIND: usize = 4;
    pub const WORDS: usize = 5;

    /// Classes besides those of latency.
    pub const SOURCE: i64 = 0xfd;
    pub const DEVICE: i64 = 0xfe;
    pub const UNSEEN: i64 = 0xff;
}

/// What a sample carries: a key, then these.
pub mod record {
    pub const SUMS: usize = super::key::WORDS;
    /// Whether other calls with its key have been counted in this round.
    pub const IS_DRAWN: usize = SUMS + 4;
    pub const WORDS: usize = IS_DRAWN + 1;
}

/// What an object is.
pub mod name {
    pub const MODE: usize = 0;
    pub const INODE: usize = 1;
    /// The magic number of its file system.
    pub const FILE_SYSTEM: usize = 2;
    pub const LENGTH: usize = 3;
    /// Whether the path reaches the root.
    pub const IS_WHOLE: usize = 4;
    /// A path's parts, the last first, each ending in a zero.
    pub const TEXT: usize = 5;
    pub const WORDS: usize = 64;
    pub const TEXT_BYTES: usize = 8 * (WORDS - TEXT);

    // A socket has these in place of a path.
    pub const FAMILY: usize = TEXT;
    pub const TYPE: usize = TEXT + 1;
    /// The peer's, in network order, then its own.
    pub const PORTS: usize = TEXT + 2;
    /// The peer's IP address, or a path.
    pub const ADDRESS: usize = TEXT + 3;
}

/// What the collector sets.
pub mod control {
    pub const IS_PAUSED: usize = 0;
    /// Which of the two tables of sums is being filled.
    pub const TABLE: usize = 1;
    pub const FOLLOWS_ALL: usize = 2;
    pub const WORDS: usize = 3;
}

/// What the programs set.
pub mod status {
    /// For each of the two kinds of stack, when its allowance will be whole again.
    pub const ALLOWANCES: usize = 0;
    /// How often a table was full.
    pub const OVERFLOWS: usize = 2;
    /// The sums of the calls that did not fit.
    pub const LEFT_OUT: usize = 3;
    pub const WORDS: usize = LEFT_OUT + 4;
}

/// A followed process is recorded at once, or from its next exec.
pub const RECORDED: u64 = 1;
pub const AWAITS_EXEC: u64 = 2;

/// Each CPU's perf events: for a site's first stack and for later ones, each deep and shallow, then for remaps.
pub const OUTPUTS_A_CPU: usize = 5;
pub const REMAP_OUTPUT: usize = 4;
/// A sample takes its whole copy's room in the ring, so a stack that ends this soon gets a smaller copy.
pub const SHALLOW_STACK_BYTES: u32 = 16 << 10;

/// The words of a thread's state, and of a request that is under way: a key and its start.
pub const THREAD_WORDS: usize = 18;
pub const REQUEST_WORDS: usize = key::WORDS + 1;
const ENTRIES: u32 = 1 << 14;

pub struct Maps {
    pub control: Map,
    pub status: Map,
    /// [`encode`] of each system call, then the `Op` of each opcode of io_uring.
    pub calls: Map,
    /// By pid.
    pub followed: Map,
    pub threads: Map,
    /// One is filled while the other is read.
    pub sums: [Map; 2],
    pub names: Map,
    /// The keys that have had a stack.
    pub sites: Map,
    /// Those of io_uring and of block devices, by their address.
    pub requests: Map,
    pub outputs: Map,
}

/// Bytes of a call's entry: its `Op`, one more than each descriptor's argument, and its `Amount`.
fn encode(call: Call) -> u64 {
    let [descriptor, source] =
        [call.descriptor, call.source].map(|place| place.map_or(0, |place| place as u8 + 1));
    u32::from_le_bytes([call.op as u8, descriptor, source, call.amount as u8]).into()
}

impl Maps {
    pub fn new(cpus: usize) -> io::Result<Self> {
        let array = |words| Map::new(MapKind::Array, 0, words, 1);
        let sums = || Map::new(MapKind::Hash, key::WORDS, 4, ENTRIES);
        Ok(Self {
            control: array(control::WORDS)?,
            status: array(status::WORDS)?,
            calls: array(CALL_NUMBERS + RING_OPCODES)?,
            followed: Map::new(MapKind::Hash, 1, 1, ENTRIES)?,
            threads: Map::new(MapKind::Hash, 1, THREAD_WORDS, 2 * ENTRIES)?,
            sums: [sums()?, sums()?],
            names: Map::new(MapKind::Cache, 1, name::WORDS, ENTRIES)?,
            sites: Map::new(MapKind::Cache, 1, 1, ENTRIES)?,
            requests: Map::new(MapKind::Cache, 1, REQUEST_WORDS, ENTRIES)?,
            outputs: Map::new(MapKind::PerfEvents, 0, 0, (cpus * OUTPUTS_A_CPU) as u32)?,
        })
    }

    pub fn list_calls(&self, follows_rings: bool) -> io::Result<()> {
        let calls = (0..CALL_NUMBERS as libc::c_long).map(|number| match Call::numbered(number) {
            Some(call) if number == libc::SYS_io_uring_enter && follows_rings => {
                encode(Call { op: Op::EnterRing, ..call })
            }
            call => call.map_or(0, encode),
        });
        let opcodes = (0..RING_OPCODES).map(|opcode| ring_op(opcode).map_or(0, |op| op as u64));
        self.calls.set(&[0], &calls.chain(opcodes).collect::<Vec<_>>())
    }
}
