//! Works out who held one lock when, from the wake-ups of its waiters and from readings of its owner.
//!
//! A waiter's own waker is not enough: it may have taken the lock only a moment before, from the thread
//! that really held it up.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::timeline::{Timeline, overlap};
use crate::waits::inspection::INSPECTION_INTERVAL;
use crate::waits::owners::Held;

/// How long a holder is taken to keep a lock after the last reading that showed it.
const REACH: u64 = 2 * INSPECTION_INTERVAL;

pub struct LockWait {
    pub tid: u32,
    /// Until the thread ran again.
    pub during: Range<u64>,
    /// As [`Timeline::wake_up_of`] gives it.
    pub wake_up: Option<(u64, Option<u32>)>,
}

pub struct OwnerReading {
    pub time: u64,
    /// From when the lock has had a waiter.
    pub contended_since: u64,
    pub held: Held,
}

#[derive(Default)]
pub struct LockHistory {
    pub waits: Vec<LockWait>,
    pub readings: Vec<OwnerReading>,
}

/// In order of time, and apart.
#[derive(Default)]
pub struct Holds(Vec<(Range<u64>, Held)>);

impl Holds {
    fn push(&mut self, mut during: Range<u64>, held: Held) {
        during.start = during.start.max(self.0.last().map_or(0, |last| last.0.end));
        match self.0.last_mut() {
            _ if during.is_empty() => {}
            Some((last, holder)) if last.end == during.start && *holder == held => last.end = during.end,
            _ => self.0.push((during, held)),
        }
    }

    /// All of `during`, in parts. A part in which the holder is not known has `None`.
    pub fn split(&self, during: Range<u64>) -> Vec<(Range<u64>, Option<Held>)> {
        let (mut parts, mut time) = (Vec::new(), during.start);
        let first = self.0.partition_point(|hold| hold.0.end <= during.start);
        for (hold, held) in self.0[first..].iter().take_while(|hold| hold.0.start < during.end) {
            let part = overlap(hold, &during);
            parts.extend([(time..part.start, None), (part.clone(), Some(*held))]);
            time = part.end;
        }
        parts.push((time..during.end, None));
        parts.retain(|part| !part.0.is_empty());
        parts
    }
}

impl LockHistory {
    /// A thread that wakes a waiter has held the lock since the first thread blocked on it after the last
    /// wake-up, or since it was itself woken to take it. Any release in between would have woken someone.
    pub fn holds_by_wake_ups(&mut self) -> Holds {
        self.waits.sort_by_key(|wait| wait.during.start);
        // A wait whose wake-up was missed ends what is known, and one that timed out shows nothing.
        let release = |wait: &LockWait| match wait.wake_up {
            Some((time, waker)) => waker.map(|waker| (time, Some(waker))),
            None => Some((wait.during.end, None)),
        };
        let mut releases: Vec<_> = self.waits.iter().filter_map(release).collect();
        releases.sort_unstable();
        let mut resumptions: Vec<_> = self.waits.iter().map(|wait| (wait.tid, wait.during.end)).collect();
        resumptions.sort_unstable();

        let (mut holds, mut previous) = (Holds::default(), (0, None));
        for (time, holder) in releases {
            let (since, last_holder) = std::mem::replace(&mut previous, (time, holder));
            let Some(holder) = holder else { continue };
            let later = self.waits[self.waits.partition_point(|wait| wait.during.start < since)..].iter();
            let blocked = later
                .map(|wait| &wait.during)
                .take_while(|wait| wait.start < time)
                .find(|wait| wait.end >= time);
            let resumed = resumptions[..resumptions.partition_point(|other| *other <= (holder, time))].last();
            let resumed = resumed.filter(|(tid, time)| *tid == holder && *time >= since).map(|own| own.1);
            let Some(start) = resumed.or(blocked.map(|wait| wait.start)) else {
                // It woke several waiters at once.
                if last_holder == Some(holder) {
                    holds.push(since..time, Held::By(holder));
                }
                continue;
            };
            if last_holder.is_some() {
                holds.push(since..start, Held::InPassing);
            }
            holds.push(start..time, Held::By(holder));
        }
        holds
    }

    /// A reading holds until the next, if they agree. If not, each reaches as far as its holder went on
    /// without beginning or ending a wait.
    pub fn holds_by_readings(&self, timelines: &FxHashMap<u32, Timeline>) -> Holds {
        let stretch = |reading: &OwnerReading, within: Range<u64>| match reading.held {
            Held::By(tid) => timelines.get(&tid).map_or(0..0, |own| own.stretch_around(reading.time, within)),
            Held::InPassing => within,
        };
        let mut holds = Holds::default();
        for run in self.readings.chunk_by(|earlier, later| later.contended_since <= earlier.time) {
            let (first, last) = (&run[0], &run[run.len() - 1]);
            holds.push(stretch(first, first.contended_since..first.time + 1), first.held);
            for (earlier, later) in run.iter().zip(&run[1..]) {
                let between = earlier.time..later.time + 1;
                if earlier.held == later.held {
                    holds.push(between, later.held);
                    continue;
                }
                let (end, start) =
                    (stretch(earlier, between.clone()).end, stretch(later, between.clone()).start);
                let change = if start < end { start.midpoint(end)..start.midpoint(end) } else { end..start };
                holds.push(between.start..change.start.min(between.start + REACH), earlier.held);
                holds.push(change.end.max(between.end.saturating_sub(REACH))..between.end, later.held);
            }
            // The next contention may have another holder.
            let next = self.readings.get(self.readings.partition_point(|other| other.time <= last.time));
            let end = next.map_or(u64::MAX, |next| next.contended_since).min(last.time + REACH);
            holds.push(stretch(last, last.time..end), last.held);
        }
        holds
    }

    pub fn forget_before(&mut self, time: u64) {
        self.waits.retain(|wait| wait.during.end >= time);
        self.readings.retain(|reading| reading.time >= time);
    }
}
