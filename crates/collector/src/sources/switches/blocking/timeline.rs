//! What one thread did in the last few seconds.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use farprof_wire::{StackId, ThreadId};

use crate::waits::role::Role;

/// A stack in the result, which is valid only within its segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WrittenStack {
    pub segment: u32,
    pub thread: ThreadId,
    pub id: StackId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Running,
    Runnable,
    Blocked,
    /// Runnable after a wait. The waker is `None` for an interrupt.
    Woken(Option<u32>),
    /// It has ended, or its records are missing.
    Unseen,
}

/// Where a thread was while it was off the CPU.
pub struct Site {
    pub stack: Option<WrittenStack>,
    pub role: Role,
}

/// It lasts until the next one begins.
pub struct Piece {
    pub start: u64,
    pub activity: Activity,
    pub site: Option<Rc<Site>>,
}

impl Piece {
    pub fn role(&self) -> Role {
        self.site.as_ref().map_or(Role::Unknown, |site| site.role)
    }
}

pub struct CpuSample {
    pub time: u64,
    pub nanoseconds: u64,
    pub stack: WrittenStack,
}

#[derive(Default)]
pub struct Timeline {
    pub pid: u32,
    pub pieces: VecDeque<Piece>,
    pub samples: VecDeque<CpuSample>,
    /// When it woke other threads.
    pub wake_ups: VecDeque<u64>,
    /// Who ended its last idle wait.
    pub last_feeder: Option<u32>,
}

impl Timeline {
    pub fn index_at(&self, time: u64) -> Option<usize> {
        self.pieces.partition_point(|piece| piece.start <= time).checked_sub(1)
    }

    pub fn range_of(&self, index: usize) -> Range<u64> {
        self.pieces[index].start..self.pieces.get(index + 1).map_or(u64::MAX, |next| next.start)
    }

    /// Each piece that overlaps `during`, with that overlap. What came before the first has no index.
    pub fn split(&self, during: Range<u64>) -> impl Iterator<Item = (Option<usize>, Range<u64>)> {
        let first_start = self.pieces.front().map_or(u64::MAX, |first| first.start);
        let before = (None, during.start..first_start.min(during.end));
        let indexes = (self.index_at(during.start).unwrap_or(0)..self.pieces.len())
            .take_while(move |index| self.pieces[*index].start < during.end);
        let parts = indexes.map(move |index| (Some(index), overlap(&self.range_of(index), &during)));
        [before].into_iter().chain(parts).filter(|(_, part)| !part.is_empty())
    }

    /// When the wait at `index` was ended, and by whom, if that was recorded.
    pub fn wake_up_of(&self, index: usize) -> Option<(u64, Option<u32>)> {
        match self.pieces.get(index + 1)? {
            Piece { start, activity: Activity::Woken(waker), .. } => Some((*start, *waker)),
            _ => None,
        }
    }

    /// The time around `time` in which it neither began nor ended any wait but the one that it was in then.
    pub fn stretch_around(&self, time: u64, within: Range<u64>) -> Range<u64> {
        let is_elsewhere = |(index, part): &(Option<usize>, Range<u64>)| {
            let activity = index.map_or(Activity::Unseen, |index| self.pieces[index].activity);
            matches!(activity, Activity::Blocked | Activity::Unseen) && !part.contains(&time)
        };
        let mut stretch = within.clone();
        for (_, part) in self.split(within).filter(is_elsewhere) {
            if part.start > time {
                return stretch.start..part.start;
            }
            stretch.start = part.end;
        }
        stretch
    }

    pub fn samples_in(&self, during: &Range<u64>) -> impl Iterator<Item = &CpuSample> {
        let first = self.samples.partition_point(|sample| sample.time < during.start);
        self.samples.range(first..).take_while(|sample| sample.time < during.end)
    }

    pub fn forget_before(&mut self, time: u64) {
        self.pieces.drain(..self.index_at(time).unwrap_or(0));
        self.samples.drain(..self.samples.partition_point(|sample| sample.time < time));
        self.wake_ups.drain(..self.wake_ups.partition_point(|wake_up| *wake_up < time));
    }
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}
