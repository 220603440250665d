//! The writing end of a lane.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use crate::{FILLING, Lane, Shared, header, heap, kernel, ring};

/// The collector ends a nap when it makes room. Short ones, in hundreds of threads, would starve it.
const NAP: Duration = Duration::from_millis(100);
/// Long enough for a collector that shares its core with hundreds of busy threads to get its turn.
const STALL_NS: u64 = 2_000_000_000;
/// A quiet writer gives up its silence after this many spins, which take from 0.2 to 3 s.
const MAX_SPINS: u32 = 1 << 26;

static MAY_BE_REAL_TIME: AtomicBool = AtomicBool::new(false);

/// Says that the process has asked for real-time scheduling, so even a quiet writer is to check its own.
pub fn expect_real_time() {
    MAY_BE_REAL_TIME.store(true, Relaxed);
}

/// What to do when the lane is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Wait for as long as the collector lives.
    Endless,
    /// Wait while the collector works. Once it has stalled, no one waits until it moves. A real-time thread
    /// never waits. Leave some room.
    Brief,
    /// The same, but use that room too.
    BriefWithReserve,
}

pub struct Writer {
    shared: &'static Shared,
    lane: &'static Lane,
    ring: &'static [AtomicU64],
    mapping: Range<usize>,
    head: u64,
    /// Up to here, there is no need to look at the tail.
    clear_until: u64,
    is_quiet: bool,
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.mapping.is_empty() {
            // SAFETY: the mapping is this writer's alone.
            unsafe { kernel::unmap(self.mapping.clone()) }
        }
    }
}

impl Writer {
    /// Takes the first free lane. `kept` is as for [`Shared::join`].
    ///
    /// A process's first thread writes without system calls, since its seccomp filter may lack
    /// `futex`. It does so only in a large lane: a small one fills before the collector looks again.
    pub fn new(shared: &'static Shared, kept: usize, is_first_thread: bool) -> Option<Self> {
        let number = shared.taken.iter().enumerate().find_map(|(index, bits)| {
            let before = bits.fetch_update(SeqCst, SeqCst, |bits| Some(bits | bits.checked_add(1)?)).ok()?;
            Some(64 * index + before.trailing_ones() as usize)
        })?;
        let Some((ring, mapping)) = ring::map(shared, number, kept) else {
            shared.vacate(number);
            return None;
        };
        shared.lanes_used.fetch_max(number as u32 + 1, SeqCst);
        shared.bell.fetch_or(FILLING, SeqCst);
        let is_quiet = is_first_thread && ring.len() == ring::LARGEST_RING_WORDS;
        Some(Self { shared, lane: &shared.lanes[number], ring, mapping, head: 0, clear_until: 0, is_quiet })
    }

    /// What it has mapped for itself.
    pub fn mapping(&self) -> Range<usize> {
        self.mapping.clone()
    }

    pub fn totals(&self) -> &'static heap::Totals {
        &self.lane.totals
    }

    /// Returns whether the record was written. It has at most 255 words.
    #[inline]
    pub fn write(
        &mut self,
        kind: u8,
        stamp: u64,
        words: impl ExactSizeIterator<Item = u64>,
        patience: Patience,
    ) -> bool {
        let end = self.head + 1 + words.len() as u64;
        if end > self.clear_until && !self.make_room(end, patience) {
            return false;
        }
        let (ring, start) = (self.ring, self.head as usize);
        let put = |index: usize, word| ring[index & (ring.len() - 1)].store(word, Relaxed);
        put(start, header(kind, words.len(), stamp));
        words.enumerate().for_each(|(index, word)| put(start + 1 + index, word));
        self.head = end;
        self.lane.head.store(end, Release);
        true
    }

    /// Returns whether the collector has taken in all that is written, which it is given `limit` to do.
    #[cold]
    pub fn wait_until_read(&self, limit: Duration) -> bool {
        let began = kernel::monotonic();
        self.shared.ring_bell();
        loop {
            self.lane.waiting.store(1, SeqCst);
            let (tail, waited) = (self.lane.tail.load(SeqCst), kernel::monotonic().wrapping_sub(began));
            match limit.checked_sub(Duration::from_nanos(waited)) {
                Some(left) if tail != self.head && self.shared.is_open() => {
                    kernel::wait(&*self.lane.tail, tail as u32, left)
                }
                _ => return tail == self.head,
            }
        }
    }

    #[cold]
    fn make_room(&mut self, end: u64, patience: Patience) -> bool {
        let size = self.ring.len() as u64;
        let usable = if patience == Patience::Brief { size - size / 4 } else { size };
        let (mut watched, mut since, mut spins) = (0, 0, 0);
        self.is_quiet &= !MAY_BE_REAL_TIME.load(Relaxed);
        loop {
            let tail = self.lane.tail.load(Acquire);
            let used = end.wrapping_sub(tail);
            if used > size / 8 && self.is_quiet {
                self.shared.bell.fetch_or(FILLING, SeqCst);
            } else if used > size / 8 {
                self.shared.ring_bell();
            }
            if used <= usable {
                self.clear_until = (end + size / 16).min(tail.wrapping_add(size - size / 4));
                return true;
            }
            let progress = self.shared.releases.load(Relaxed).wrapping_add(1);
            if !self.shared.is_open()
                || patience != Patience::Endless && self.shared.stalled_at.load(Relaxed) == progress
            {
                return false;
            }
            if patience != Patience::Endless && !self.is_quiet && kernel::is_real_time() {
                return false;
            }
            if self.is_quiet && spins < MAX_SPINS && end > self.lane.may_sleep_until.load(Relaxed) {
                while spins < MAX_SPINS && self.lane.tail.load(Relaxed) == tail && self.shared.is_open() {
                    core::hint::spin_loop();
                    spins += 1;
                }
                continue;
            }
            // Signals cut naps short, so counting them would not do.
            let now = kernel::monotonic();
            if core::mem::replace(&mut watched, progress) != progress {
                since = now;
            } else if now.wrapping_sub(since) > STALL_NS {
                self.shared.stalled_at.store(progress, Relaxed);
            }
            self.lane.waiting.store(1, SeqCst);
            kernel::wait(&*self.lane.tail, tail as u32, NAP);
        }
    }
}
