//! The records of a segment's lanes, in the order that they were stamped.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use farprof_shm::{Reader, Record, Shared};

use crate::sink::Sink;

/// A writer that waits for room gets it at least this often.
const RECORDS_A_RELEASE: u32 = 4096;

/// One pass over what has been written so far.
pub struct Merge {
    limit: u64,
    /// The next stamp of each lane but the current one.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
    /// The lane being read, and the last stamp that it may give before another's turn.
    current: Option<(usize, u64)>,
    taken: u32,
}

impl Merge {
    /// Adds a reader for each new lane.
    pub fn start(shared: &'static Shared, readers: &mut Vec<Reader>, sink: &mut Sink) -> Self {
        let (limit, mut waiting) = (shared.stamp(), BinaryHeap::new());
        readers.extend((readers.len()..shared.lanes_used()).map(|number| Reader::new(shared, number)));
        for (number, reader) in readers.iter_mut().enumerate() {
            if !reader.catch_up() {
                sink.warn("The program overwrote the shim's memory, so some calls are missing.".to_owned());
            }
            waiting.extend(reader.peek().map(|stamp| Reverse((stamp, number))));
        }
        Self { limit, waiting, current: None, taken: 0 }
    }

    /// A record and its lane's number. It is valid until the next call. The last call gives the room back.
    #[inline]
    pub fn next(&mut self, readers: &mut [Reader]) -> Option<(usize, Record)> {
        if let Some((number, until)) = self.current {
            let reader = &mut readers[number];
            self.taken = self.taken.wrapping_add(1);
            if self.taken.is_multiple_of(RECORDS_A_RELEASE) {
                reader.release();
            }
            match reader.peek() {
                Some(stamp) if stamp <= until => return Some((number, reader.take())),
                later => self.waiting.extend(later.map(|stamp| Reverse((stamp, number)))),
            }
        }
        let Some(Reverse((_, number))) = self.waiting.pop().filter(|first| first.0.0 <= self.limit) else {
            readers.iter().for_each(Reader::release);
            self.current = None;
            return None;
        };
        let until = self.waiting.peek().map_or(self.limit, |second| second.0.0.min(self.limit));
        self.current = Some((number, until));
        Some((number, readers[number].take()))
    }
}
