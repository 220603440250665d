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
}

/// Paces the collector. A quiet writer does not wake it, so it looks more often while lanes fill.
#[derive(Default)]
pub struct Listener {
    nap: Duration,
}

impl Listener {
    /// The fastest writers take 4 ms to fill a large lane.
    const SHORTEST_NAP: Duration = Duration::from_micros(250);
    const LONGEST_NAP: Duration = Duration::from_millis(10);

    /// Sleeps until a lane is filling, or for at most `limit`.
    pub fn wait(&mut self, shared: &Shared, limit: Duration) {
        // A process wakes the collector when it starts.
        kernel::wait(&*shared.bell, 0, if shared.lanes_used() == 0 { limit } else { limit.min(self.nap) });
        let longer = if shared.bell.swap(0, SeqCst) == 0 { 2 * self.nap } else { Duration::ZERO };
        self.nap = longer.clamp(Self::SHORTEST_NAP, Self::LONGEST_NAP);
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
