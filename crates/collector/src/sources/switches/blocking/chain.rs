//! Follows waits to the threads that held them up, and adds up what those were doing.
//!
//! Invariant: all the time of a wait for a lock is charged, if only to [`Doing::Unknown`].

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::holds::{Holds, LockHistory};
use super::timeline::{Activity, Timeline, WrittenStack};
use crate::waits::owners::{Held, Lock};
use crate::waits::role::Role;

/// Charges are added up over this long, which is then the precision of their times.
const SLOT: u64 = farprof_wire::threading::BLOCKING_SLOT;
const MAX_LINKS: usize = 16;
/// About 20 ms of work. What is left of a batch then has no known holder.
const MAX_STEPS: u32 = 400_000;
/// How much more running time than their own a holder's samples may stand for. The rest was spent where
/// this user cannot sample.
const MAX_STRETCH: f64 = 1.5;

/// What a holder was doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Doing {
    Stack(WrittenStack),
    /// It ran, and no sample shows where.
    Running,
    Runnable,
    Blocked,
    /// No one held the lock, or only a waiter that had not run yet.
    Passing,
    /// The holder is not known.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Charge {
    /// The caller's number for what the waiters have in common.
    pub waiters: usize,
    pub holder: Option<u32>,
    pub doing: Doing,
    pub slot: u64,
}

/// Some waiters, and how many.
#[derive(Clone, Copy)]
pub struct Waiters {
    pub number: usize,
    pub count: f64,
    /// Their waits are too short for a reading of the owner to say what it did meanwhile.
    pub are_brief: bool,
}

/// Whom to charge where the chain cannot be followed further.
pub type LastKnown = Option<(Option<u32>, Doing)>;

pub struct Chains<'a> {
    timelines: &'a FxHashMap<u32, Timeline>,
    locks: &'a mut FxHashMap<Lock, LockHistory>,
    /// By wake-ups, and by readings.
    holds: FxHashMap<Lock, Rc<[Holds; 2]>>,
    /// The chain so far.
    threads: Vec<u32>,
    passed_locks: Vec<Lock>,
    steps: u32,
    /// Each with its first time and its nanoseconds.
    charges: FxHashMap<Charge, (u64, f64)>,
    /// The samples of [`Doing::Running`], which are scaled to fit it.
    sampled: FxHashMap<Charge, (u64, f64)>,
}

fn add(charges: &mut FxHashMap<Charge, (u64, f64)>, charge: Charge, time: u64, nanoseconds: f64) {
    charges.entry(Charge { slot: time / SLOT, ..charge }).or_insert((time, 0.0)).1 += nanoseconds;
}

impl<'a> Chains<'a> {
    pub fn new(timelines: &'a FxHashMap<u32, Timeline>, locks: &'a mut FxHashMap<Lock, LockHistory>) -> Self {
        let (holds, threads, passed_locks, steps, charges, sampled) = Default::default();
        Self { timelines, locks, holds, threads, passed_locks, steps, charges, sampled }
    }

    pub fn charge(&mut self, waiters: Waiters, mut during: Range<u64>, whom: LastKnown) {
        let Some((holder, doing)) = whom else { return };
        while !during.is_empty() {
            let end = during.end.min((during.start / SLOT + 1) * SLOT);
            let charge = Charge { waiters: waiters.number, holder, doing, slot: 0 };
            add(&mut self.charges, charge, during.start, (end - during.start) as f64 * waiters.count);
            during.start = end;
        }
    }

    pub fn follow_lock(&mut self, waiters: Waiters, lock: Lock, during: Range<u64>, last_known: LastKnown) {
        if self.steps >= MAX_STEPS {
            return self.charge(waiters, during, last_known);
        }
        let holds = self.holds.entry(lock).or_insert_with(|| {
            let history = self.locks.entry(lock).or_default();
            Rc::new([history.holds_by_wake_ups(), history.holds_by_readings(self.timelines)])
        });
        let [by_wake_ups, by_readings] = &*holds.clone();
        self.passed_locks.push(lock);
        for (part, held) in by_wake_ups.split(during) {
            let (parts, is_read) =
                if held.is_some() { (vec![(part, held)], false) } else { (by_readings.split(part), true) };
            for (part, held) in parts {
                self.steps += 1;
                match held {
                    Some(Held::By(tid)) if is_read && waiters.are_brief => {
                        self.charge(waiters, part, Some((Some(tid), Doing::Running)))
                    }
                    Some(Held::By(tid)) => self.follow_thread(waiters, tid, part, last_known),
                    Some(Held::InPassing) => self.charge(waiters, part, Some((None, Doing::Passing))),
                    None => self.charge(waiters, part, last_known),
                }
            }
        }
        self.passed_locks.pop();
    }

    pub fn follow_thread(&mut self, waiters: Waiters, tid: u32, during: Range<u64>, last_known: LastKnown) {
        // A chain that comes back to a thread is a deadlock.
        let may_go_on =
            self.threads.len() < MAX_LINKS && !self.threads.contains(&tid) && self.steps < MAX_STEPS;
        let Some(timeline) = self.timelines.get(&tid).filter(|_| may_go_on) else {
            return self.charge(waiters, during, last_known);
        };
        self.threads.push(tid);
        for (index, part) in timeline.split(during) {
            self.steps += 1;
            match index {
                Some(index) => self.follow_piece(waiters, (tid, timeline), index, part, last_known),
                None => self.charge(waiters, part, last_known),
            }
        }
        self.threads.pop();
    }

    fn follow_piece(
        &mut self,
        waiters: Waiters,
        (tid, timeline): (u32, &Timeline),
        index: usize,
        part: Range<u64>,
        last_known: LastKnown,
    ) {
        let piece = &timeline.pieces[index];
        let stack = piece.site.as_ref().and_then(|site| site.stack);
        let own = |bare| Some((Some(tid), stack.map_or(bare, Doing::Stack)));
        let passing = Some((None, Doing::Passing));
        let follows_lock_wait = index > 0 && matches!(timeline.pieces[index - 1].role(), Role::Lock(_));
        match (piece.activity, piece.role()) {
            (Activity::Running, _) => {
                for sample in timeline.samples_in(&part) {
                    let doing = Doing::Stack(sample.stack);
                    let charge = Charge { waiters: waiters.number, holder: Some(tid), doing, slot: 0 };
                    add(&mut self.sampled, charge, sample.time, sample.nanoseconds as f64 * waiters.count);
                    self.steps += 1;
                }
                self.charge(waiters, part, Some((Some(tid), Doing::Running)));
            }
            (Activity::Woken(_), _) if follows_lock_wait => self.charge(waiters, part, passing),
            (Activity::Runnable | Activity::Woken(_), _) => self.charge(waiters, part, own(Doing::Runnable)),
            // A fellow victim.
            (Activity::Blocked, Role::Lock(lock)) if self.passed_locks.last() == Some(&lock) => {
                self.charge(waiters, part, passing)
            }
            (Activity::Blocked, Role::Lock(lock)) => {
                self.follow_lock(waiters, lock, part, own(Doing::Blocked))
            }
            (Activity::Blocked, _) => match timeline.wake_up_of(index) {
                Some((_, Some(waker))) => self.follow_thread(waiters, waker, part, own(Doing::Blocked)),
                _ => self.charge(waiters, part, own(Doing::Blocked)),
            },
            (Activity::Unseen, _) => self.charge(waiters, part, last_known),
        }
    }

    /// Each charge with a time and its nanoseconds. Running time goes to the samples that fell in it.
    pub fn into_charges(self) -> Vec<(Charge, u64, u64)> {
        // For each holder and its waiters: the running time, and the weight of the samples.
        let mut sums = FxHashMap::<(usize, Option<u32>), (f64, f64)>::default();
        for (charge, (_, nanoseconds)) in self.charges.iter().filter(|entry| entry.0.doing == Doing::Running)
        {
            sums.entry((charge.waiters, charge.holder)).or_default().0 += nanoseconds;
        }
        for (charge, (_, nanoseconds)) in &self.sampled {
            sums.entry((charge.waiters, charge.holder)).or_default().1 += nanoseconds;
        }
        let scale = |charge: &Charge, is_sample| {
            let (ran, sampled) = sums[&(charge.waiters, charge.holder)];
            let explained = ran.min(sampled * MAX_STRETCH);
            if is_sample { explained / sampled } else { 1.0 - explained / ran }
        };
        let plain = self.charges.iter().map(|(charge, weight)| {
            (*charge, *weight, if charge.doing == Doing::Running { scale(charge, false) } else { 1.0 })
        });
        let sampled = self.sampled.iter().map(|(charge, weight)| (*charge, *weight, scale(charge, true)));
        let all = plain
            .chain(sampled)
            .map(|(charge, (time, weight), scale)| (charge, time, (weight * scale).round() as u64));
        let mut all: Vec<_> = all.filter(|charge| charge.2 > 0).collect();
        all.sort_unstable_by_key(|(charge, time, _)| (charge.holder, *time));
        all
    }
}
