//! The shared memory through which a preloaded library talks to the collector.
//!
//! Each thread writes to a ring of its own, its lane. So no thread waits for another, and one that
//! is killed in mid-record leaves nothing half written. A counter stamps the records, which lets
//! the collector merge the lanes in the order that things happened.
//!
//! The memory is a System V segment that is removed as soon as it is made. It has no file and
//! takes no descriptor, and the kernel frees it with its last user, however that one ends. A process that
//! is joined may be in another IPC namespace, so it makes a file in memory for the collector to fill.
//!
//! Invariant: every word is atomic, and the collector trusts none of them. None is a `usize`, since a
//! 32-bit program may write to a 64-bit collector.
#![no_std]

pub mod bpf;
pub mod gpu;
pub mod heap;
pub mod hpc;
pub mod itt;
pub mod join;
pub mod kernel;
pub mod loaded;
mod reader;
mod ring;
pub mod status;
mod writer;

use core::ffi::CStr;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::general::{__NR_shmat, __NR_shmdt, FUTEX_OWNER_DIED, MADV_DONTDUMP};

pub use reader::{Backoff, Reader, Record};
pub use ring::{FIRST_RINGS_END, HEADER_BYTES, LANES, SEGMENT_BYTES};
pub use writer::{Patience, Writer, expect_real_time};

/// A bit of the bell: a writer wants the collector to come soon.
const FILLING: u32 = 1;
/// A bit of the bell: a writer has woken it too.
const RUNG: u32 = 2;

/// Keeps what different cores write on different cache lines.
#[repr(C, align(64))]
pub struct Alone<T>(T);

impl<T> Deref for Alone<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The start of the segment, which the rings follow. All zeros is its first state.
#[repr(C)]
pub struct Shared {
    /// Tells this segment from a later one with its id.
    pub token: AtomicU64,
    /// A robust futex: it holds the collector's thread id, until the kernel marks its death.
    pub collector: AtomicU32,
    /// Odd during a pause.
    pub paused: AtomicU32,
    /// See [`heap::Sampling`].
    pub sampling: AtomicU64,
    /// Set in the heap's segment by the ITT library: blocks then need their time, to find their task.
    pub has_tasks: AtomicU32,
    /// The [`heap::Aside`] bits of the programs that had no lane to give them in.
    pub absent: AtomicU32,
    /// How many threads found every lane taken, or no room to map one.
    pub threads_without_lane: AtomicU64,
    /// No lane at or above this has ever been taken.
    lanes_used: AtomicU32,
    /// See [`Self::limit_lanes`]. Zero for no limit.
    lane_limit_bits: AtomicU32,
    /// A futex, set by a writer whose lane is filling: see [`FILLING`] and [`RUNG`].
    bell: Alone<AtomicU32>,
    /// Counts the times that the collector has made room in any lane.
    releases: Alone<AtomicU64>,
    /// One more than that count, as of the last brief wait that ran out.
    stalled_at: AtomicU64,
    /// Even. The stamp of the latest record.
    clock: Alone<AtomicU64>,
    taken: [AtomicU64; LANES / 64],
    pub filter_checks: itt::FilterChecks,
    pub join: join::Request,
    pub namesakes: [heap::Namesakes; 1024],
    lanes: [Lane; LANES],
}

/// Only the writer moves the head, and only the collector the tail. Both count words.
#[repr(C)]
struct Lane {
    head: Alone<AtomicU64>,
    /// Its low half is a futex.
    tail: Alone<AtomicU64>,
    waiting: AtomicU32,
    /// Up to this head, even a quiet writer may sleep: the collector has just found it without a filter.
    may_sleep_until: AtomicU64,
    totals: Alone<heap::Totals>,
}

/// Where a segment is, as a variable gives it: `ID:TOKEN:FILTERS`.
#[derive(Clone, Copy)]
pub struct Address {
    pub id: usize,
    pub token: u64,
    /// How many seccomp filters the collector has. Those let it use the segment.
    pub filters: u32,
}

impl Address {
    pub fn parse(text: &CStr) -> Option<Self> {
        let (id, rest) = text.to_str().ok()?.split_once(':')?;
        let (token, filters) = rest.split_once(':')?;
        Some(Self { id: id.parse().ok()?, token: token.parse().ok()?, filters: filters.parse().ok()? })
    }
}

impl core::fmt::Display for Address {
    fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(out, "{}:{}:{}", self.id, self.token, self.filters)
    }
}

impl Shared {
    /// Joins the segment at an address, while its collector lives. The first `kept` bytes stay mapped.
    pub fn join(address: Address, kept: usize) -> Option<&'static Self> {
        // A filter that is stricter than the collector's might kill the program for the attempt.
        if status::seccomp_filters() > address.filters {
            return None;
        }
        // SAFETY: the kernel picks a free place.
        let start = unsafe { kernel::call(__NR_shmat, [address.id]) }.ok()?;
        // SAFETY: any segment is long enough for its first word, and the token vouches for the rest.
        unsafe {
            if (*(start as *const AtomicU64)).load(Relaxed) == address.token
                && (*(start as *const Self)).is_open()
            {
                return Some(Self::attached_at(start, kept));
            }
            let _ = kernel::call(__NR_shmdt, [start]);
        }
        None
    }

    /// `kept` is [`HEADER_BYTES`] or [`FIRST_RINGS_END`].
    ///
    /// # Safety
    /// A whole segment has just been attached at `start`, and is not used in any other way.
    pub unsafe fn attached_at(start: usize, kept: usize) -> &'static Self {
        // SAFETY: as the caller says. The header stays mapped.
        unsafe {
            kernel::unmap(start + kept..start + SEGMENT_BYTES);
            kernel::advise(start, kept, MADV_DONTDUMP);
            &*(start as *const Self)
        }
    }

    /// Has each lane use at most about that much of its ring, so that the rest never takes memory. Call it
    /// before any is taken.
    pub fn limit_lanes(&self, bytes: usize) {
        self.lane_limit_bits.store(bytes.max(1).ilog2().max(1), Relaxed);
    }

    /// The part of the header that the writers so far can touch.
    pub fn bytes_in_use(&self) -> usize {
        core::mem::offset_of!(Self, lanes) + self.lanes_used() * size_of::<Lane>()
    }

    /// Whether anyone still reads.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.collector.load(Relaxed) & FUTEX_OWNER_DIED == 0
    }

    /// Wakes the collector, unless it has been woken already.
    pub fn ring_bell(&self) {
        if self.bell.fetch_or(RUNG, SeqCst) & RUNG == 0 {
            kernel::wake(&*self.bell);
        }
    }

    pub fn close(&self) {
        self.collector.store(FUTEX_OWNER_DIED, SeqCst);
    }

    /// A number that no one else gets, and higher than any given before.
    #[inline]
    pub fn stamp(&self) -> u64 {
        self.clock.fetch_add(2, SeqCst) + 2
    }

    /// A stamp that comes after all those given so far. It is cheaper, and not unique.
    #[inline]
    pub fn now(&self) -> u64 {
        self.clock.load(SeqCst) | 1
    }

    fn vacate(&self, lane: usize) {
        self.taken[lane / 64].fetch_and(!(1 << (lane % 64)), SeqCst);
    }
}

/// The first word of a record. The stamp wraps after 2^52, which takes years.
fn header(kind: u8, words: usize, stamp: u64) -> u64 {
    stamp << 12 | (words as u64) << 4 | u64::from(kind & 15)
}
