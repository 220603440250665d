//! The reading end of a lane.
//!
//! To merge lanes, take a [`Shared::stamp`], then [`Reader::catch_up`] on each, then read by stamp up
//! to that one. Whatever caused one of those records was written before its stamp was taken.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::time::Duration;

use crate::{LANES, Lane, Shared, heap, kernel, ring};

impl Shared {
    pub fn lanes_used(&self) -> usize {
        (self.lanes_used.load(SeqCst) as usize).min(LANES)
    }

    /// Sleeps until a writer rings, or for at most `limit`. Returns as [`Self::take_bell`].
    pub fn wait_for_bell(&self, limit: Duration) -> bool {
        kernel::wait(&*self.bell, 0, limit);
        self.take_bell()
    }

    /// Whether a writer has rung, or found its lane filling, since [`Self::take_bell`].
    pub fn has_rung(&self) -> bool {
        self.bell.load(SeqCst) != 0
    }

    /// Returns [`Self::has_rung`], and clears it.
    pub fn take_bell(&self) -> bool {
        self.bell.swap(0, SeqCst) != 0
    }
}

/// How often to read the lanes. A writer that may make no system call cannot wake the reader, so
/// the reader looks more often while lanes fill.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// The fastest writers take 4 ms to fill a large lane.
    const SHORTEST: Duration = Duration::from_micros(250);
    const LONGEST: Duration = Duration::from_millis(10);
    /// A process rings when it starts, so until then there is nothing to look for.
    const IDLE: Duration = Duration::from_secs(60);

    pub fn interval(&self, shared: &Shared) -> Duration {
        if shared.lanes_used() == 0 { Self::IDLE } else { self.0 }
    }

    pub fn update(&mut self, was_rung: bool) {
        let longer = if was_rung { Duration::ZERO } else { 2 * self.0 };
        self.0 = longer.clamp(Self::SHORTEST, Self::LONGEST);
    }
}

pub struct Reader {
    shared: &'static Shared,
    number: usize,
    lane: &'static Lane,
    ring: &'static [AtomicU64],
    head: u64,
    tail: u64,
}

/// It lies in the ring until [`Reader::release`].
#[derive(Clone, Copy)]
pub struct Record {
    pub kind: u8,
    pub words: usize,
    ring: &'static [AtomicU64],
    first: usize,
}

impl Record {
    /// A word past the record's end is rubbish, but safe to read.
    #[inline]
    pub fn word(&self, index: usize) -> u64 {
        self.ring[(self.first + index) & (self.ring.len() - 1)].load(Relaxed)
    }

    pub fn words_from(self, first: usize) -> impl Iterator<Item = u64> {
        (first..self.words).map(move |index| self.word(index))
    }
}

impl Reader {
    pub fn new(shared: &'static Shared, number: usize) -> Self {
        let (ring, _) = ring::map(shared, number, 0).expect("out of address space");
        Self { shared, number, lane: &shared.lanes[number], ring, head: 0, tail: 0 }
    }

    pub fn totals(&self) -> &'static heap::Totals {
        &self.lane.totals
    }

    /// Sees what has been written so far. `false` if the program has overwritten the lane's head.
    pub fn catch_up(&mut self) -> bool {
        self.head = self.lane.head.load(Acquire);
        let is_sound = self.head.wrapping_sub(self.tail) <= self.ring.len() as u64 && self.head < 1 << 62;
        if !is_sound {
            self.head &= (1 << 62) - 1;
            self.tail = self.head;
        }
        is_sound
    }

    /// Whether a quiet writer is likely to be spinning, as of [`Self::catch_up`].
    pub fn is_crowded(&self) -> bool {
        self.ring.len() == ring::LARGEST_RING_WORDS && self.head - self.tail > self.ring.len() as u64 / 2
    }

    /// Lets the writer sleep instead, for the next two turns of the ring.
    pub fn allow_sleep(&self) {
        self.lane.may_sleep_until.store(self.head + 2 * self.ring.len() as u64, Relaxed);
    }

    /// The stamp of the next record.
    #[inline]
    pub fn peek(&self) -> Option<u64> {
        (self.tail < self.head).then(|| self.header() >> 12)
    }

    #[inline]
    fn header(&self) -> u64 {
        self.ring[self.tail as usize & (self.ring.len() - 1)].load(Relaxed)
    }

    /// The record that [`Self::peek`] saw.
    #[inline]
    pub fn take(&mut self) -> Record {
        let header = self.header();
        let (first, words) = (self.tail as usize + 1, usize::from((header >> 4) as u8));
        self.tail = (self.tail + 1 + words as u64).min(self.head);
        Record { kind: header as u8 & 15, words, ring: self.ring, first }
    }

    /// Gives the room of the records taken back to the writer.
    pub fn release(&self) {
        if self.lane.tail.load(Relaxed) != self.tail {
            self.lane.tail.store(self.tail, SeqCst);
            self.shared.releases.fetch_add(1, Relaxed);
            if self.lane.waiting.swap(0, SeqCst) != 0 {
                kernel::wake(&*self.lane.tail);
            }
        }
    }

    /// Offers the lane to others. Its writer must be gone.
    pub fn vacate(&mut self) {
        (self.head, self.tail) = (0, 0);
        self.lane.head.store(0, Relaxed);
        self.lane.tail.store(0, Relaxed);
        self.lane.may_sleep_until.store(0, Relaxed);
        self.lane.totals.clear();
        self.shared.vacate(self.number);
    }
}
