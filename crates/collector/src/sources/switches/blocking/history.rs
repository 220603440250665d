//! Remembers the last few seconds of every thread and lock, and charges the waits that end.
//! It reads no file and no clock.

use std::ops::Range;
use std::rc::Rc;

use farprof_capture::Moment;
use rustc_hash::FxHashMap;

use super::chain::{Chains, Charge, Doing, Waiters};
use super::holds::{LockHistory, LockWait, OwnerReading};
use super::timeline::{Activity, CpuSample, Piece, Site, Timeline, WrittenStack};
use crate::waits::cause::Cause;
use crate::waits::owners::{Held, Lock, Owner};
use crate::waits::role::Role;
use crate::waits::rows::WaitRow;
use crate::{MILLISECOND, SECOND};

/// A little more than the longest that a wait is held back before it is written.
const KEPT: u64 = 7 * SECOND;
/// 24 MB. Past it, each thread's newest piece pushes out its oldest.
const MAX_PIECES: usize = 1 << 20;
/// Waking a thread takes about a tenth of this, during which the holder has moved on.
const BRIEF: u64 = MILLISECOND / 2;
/// Wake-ups this close together are one, as at a barrier.
const AT_ONCE: u64 = 200_000;

/// What the rows of some waiters have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WaitersLabel {
    pub pid: u32,
    pub cause: Cause,
    pub is_idle: bool,
}

#[derive(Clone, Copy)]
enum Behind {
    Lock(Lock),
    Thread(u32),
    Unknown,
}

/// A wait that has yet to be charged.
struct Pending {
    label: usize,
    behind: Behind,
    during: Range<u64>,
    /// More than one if it also stands for waits that were not observed.
    count: f64,
    /// Of the whole wait, of which `during` may be the end.
    length: u64,
}

#[derive(Default)]
pub struct History {
    timelines: FxHashMap<u32, Timeline>,
    pieces: usize,
    locks: FxHashMap<Lock, LockHistory>,
    pending: Vec<Pending>,
    /// Places in `pending`, by the thread and the start of the wait.
    places: FxHashMap<(u32, u64), usize>,
    labels: FxHashMap<WaitersLabel, usize>,
}

impl History {
    pub fn enter(&mut self, at: Moment, activity: Activity) {
        let timeline = self.timelines.entry(at.tid).or_default();
        timeline.pid = at.pid;
        if self.pieces < MAX_PIECES >> farprof_sys::table_halvings() || timeline.pieces.len() < 8 {
            self.pieces += 1;
        } else {
            timeline.pieces.pop_front();
        }
        let start = timeline.pieces.back().map_or(0, |last| last.start).max(at.time);
        timeline.pieces.push_back(Piece { start, activity, site: None });
    }

    /// Nothing is known of any thread from now until its next record.
    pub fn lose_track(&mut self, time: u64) {
        for tid in self.timelines.keys().copied().collect::<Vec<_>>() {
            self.end(tid, time);
        }
    }

    pub fn end(&mut self, tid: u32, time: u64) {
        if let Some(pid) = self.pid_of(tid) {
            self.enter(Moment { time, pid, tid, ..Moment::default() }, Activity::Unseen);
        }
    }

    pub fn woken(&mut self, tid: u32, time: u64, waker: Option<u32>) {
        let is_blocked =
            |own: &&Timeline| own.pieces.back().is_some_and(|last| last.activity == Activity::Blocked);
        let Some(pid) = self.timelines.get(&tid).filter(is_blocked).map(|own| own.pid) else { return };
        self.enter(Moment { time, pid, tid, ..Moment::default() }, Activity::Woken(waker));
        if let Some(waker) = waker.and_then(|waker| self.timelines.get_mut(&waker)) {
            waker.wake_ups.push_back(time);
        }
    }

    pub fn sample(&mut self, at: Moment, nanoseconds: u64, stack: WrittenStack) {
        if let Some(timeline) = self.timelines.get_mut(&at.tid) {
            timeline.samples.push_back(CpuSample { time: at.time, nanoseconds, stack });
        }
    }

    /// A lock's owner was read while `waiter` was last known to be blocked on it.
    pub fn read_owner(&mut self, lock: Lock, waiter: u32, time: u64, held: Held) {
        let Some(wait) = self.timelines.get(&waiter).and_then(|timeline| timeline.pieces.back()) else {
            return;
        };
        if wait.activity == Activity::Blocked {
            let reading = OwnerReading { time, contended_since: wait.start, held };
            self.locks.entry(lock).or_default().readings.push(reading);
        }
    }

    /// Says where a thread was at `time`, when it was off the CPU. Gives the place of that piece.
    pub fn describe(&mut self, tid: u32, time: u64, site: Site) -> Option<usize> {
        let timeline = self.timelines.get_mut(&tid)?;
        let index =
            timeline.index_at(time).filter(|index| timeline.pieces[*index].activity != Activity::Running)?;
        timeline.pieces[index].site = Some(Rc::new(site));
        Some(index)
    }

    /// Takes a wait, or a part of one, after the records up to its end.
    pub fn add_wait(&mut self, row: &WaitRow, stack: Option<WrittenStack>) {
        let (Moment { time, tid, .. }, role) = (row.at, row.detail.role);
        let mut during = time..time + row.nanoseconds;
        if !row.is_single {
            match row.like.and_then(|began| self.places.get(&(tid, began))) {
                Some(place) => {
                    let seen = &mut self.pending[*place];
                    seen.count += row.nanoseconds as f64 / seen.length as f64;
                }
                None if matches!(role, Role::Lock(_)) => self.add_pending(row, Behind::Unknown, during),
                None => {}
            }
            return;
        }
        let index = self.describe(tid, time, Site { stack, role });
        let wake_up = index.and_then(|index| self.timelines[&tid].wake_up_of(index));
        let behind = match (role, wake_up) {
            (Role::Lock(lock), _) => {
                if let Some(wait) = index.and_then(|index| self.ended_wait(tid, index, lock)) {
                    self.locks.entry(lock).or_default().waits.push(wait);
                }
                Behind::Lock(lock)
            }
            (Role::Work, Some((_, Some(waker)))) => Behind::Thread(waker),
            (Role::Idle, Some((time, Some(waker)))) => {
                let Some(since) = self.starved_since(tid, waker, during.start..time) else { return };
                during.start = since;
                Behind::Thread(waker)
            }
            _ => return,
        };
        self.add_pending(row, behind, during);
    }

    fn ended_wait(&self, tid: u32, index: usize, lock: Lock) -> Option<LockWait> {
        // The GIL's waiters wake on a timer, and a running thread may take it before the one that was woken.
        if lock.owner == Owner::Gil {
            return None;
        }
        let timeline = &self.timelines[&tid];
        let resumed = timeline.pieces.range(index..).find(|piece| piece.activity == Activity::Running)?;
        let during = timeline.pieces[index].start..resumed.start;
        Some(LockWait { tid, during, wake_up: timeline.wake_up_of(index) })
    }

    /// An idle thread is held up by one that feeds it regularly, and that has been busy since it last
    /// handed out work. Gives the start of that time.
    fn starved_since(&mut self, tid: u32, feeder: u32, wait: Range<u64>) -> Option<u64> {
        if self.timelines.get_mut(&tid)?.last_feeder.replace(feeder) != Some(feeder) {
            return None;
        }
        let feeder = self.timelines.get(&feeder)?;
        let earlier = feeder.wake_ups.partition_point(|time| time + AT_ONCE < wait.end);
        let since = earlier.checked_sub(1).map_or(0, |last| feeder.wake_ups[last]).max(wait.start);
        let is_busy = |piece: &Piece| {
            piece.activity != Activity::Blocked || matches!(piece.role(), Role::Lock(_) | Role::Work)
        };
        let mut pieces = feeder.split(since..wait.end);
        pieces.all(|(index, _)| index.is_some_and(|index| is_busy(&feeder.pieces[index]))).then_some(since)
    }

    fn add_pending(&mut self, row: &WaitRow, behind: Behind, during: Range<u64>) {
        if during.is_empty() {
            return;
        }
        let (cause, is_idle) = (row.detail.cause.clone(), row.detail.role == Role::Idle);
        let count = self.labels.len();
        let label = *self.labels.entry(WaitersLabel { pid: row.at.pid, cause, is_idle }).or_insert(count);
        if row.is_single {
            self.places.insert((row.at.tid, row.at.time), self.pending.len());
        }
        self.pending.push(Pending { label, behind, during, count: 1.0, length: row.nanoseconds });
    }

    pub fn pid_of(&self, tid: u32) -> Option<u32> {
        self.timelines.get(&tid).map(|timeline| timeline.pid)
    }

    /// Charges the waits so far. A charge's `waiters` is a place in the labels.
    pub fn settle(&mut self) -> (Vec<WaitersLabel>, Vec<(Charge, u64, u64)>) {
        const UNKNOWN: Option<(Option<u32>, Doing)> = Some((None, Doing::Unknown));
        let mut chains = Chains::new(&self.timelines, &mut self.locks);
        // A lock's waiters are followed together, so that the work does not grow with their number squared.
        let mut changes = FxHashMap::<(Lock, usize, bool), Vec<(u64, f64)>>::default();
        let mut others = Vec::new();
        for Pending { label, behind, during, count, length } in self.pending.drain(..) {
            let waiters = Waiters { number: label, count, are_brief: length < BRIEF };
            match behind {
                Behind::Lock(lock) => changes
                    .entry((lock, label, waiters.are_brief))
                    .or_default()
                    .extend([(during.start, count), (during.end, -count)]),
                Behind::Thread(tid) => others.push((waiters, tid, during)),
                Behind::Unknown => chains.charge(waiters, during, UNKNOWN),
            }
        }
        for ((lock, number, are_brief), mut changes) in changes {
            changes.sort_by_key(|change| change.0);
            let mut count = 0.0;
            for ((start, change), (end, _)) in changes.iter().zip(&changes[1..]) {
                count += change;
                if count > 0.5 {
                    chains.follow_lock(Waiters { number, count, are_brief }, lock, *start..*end, UNKNOWN);
                }
            }
        }
        for (waiters, tid, during) in others {
            chains.follow_thread(waiters, tid, during, None);
        }
        self.places.clear();
        let mut labels: Vec<_> = self.labels.drain().collect();
        labels.sort_unstable_by_key(|(_, number)| *number);
        (labels.into_iter().map(|(label, _)| label).collect(), chains.into_charges())
    }

    /// Drops what no wait that is written after `now` can need.
    pub fn forget_old(&mut self, now: u64, is_alive: impl Fn(u32) -> bool) {
        let oldest = now.saturating_sub(KEPT);
        self.timelines.retain(|tid, timeline| {
            timeline.forget_before(oldest);
            is_alive(*tid) || timeline.pieces.back().is_some_and(|last| last.start > oldest)
        });
        self.pieces = self.timelines.values().map(|timeline| timeline.pieces.len()).sum();
        self.locks.retain(|_, lock| {
            lock.forget_before(oldest);
            !lock.waits.is_empty() || !lock.readings.is_empty()
        });
    }
}
