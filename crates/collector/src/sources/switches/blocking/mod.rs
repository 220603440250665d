//! `blocking-time`: charges each wait to what the thread that held it up was doing meanwhile.
//!
//! | File | Has |
//! |---|---|
//! | `history.rs`, `timeline.rs` | The last few seconds of each thread, and the waits to charge |
//! | `holds.rs` | Who held a lock when |
//! | `chain.rs` | Following a holder that was itself held up |
//!
//! This file reads the locks' owners and writes the rows.

mod chain;
mod history;
mod holds;
#[cfg(test)]
mod tests;
mod timeline;

use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent, Unwound};
use farprof_wire::threading::{
    BLOCKING_TIME, IDLE, LOCK_IN_PASSING, NO_STACK, NO_STACK_FOR_CPU, UNKNOWN_HOLDER, WAIT_KIND, WAIT_OBJECT,
};
use farprof_wire::{Frame, Metric, Sample, Series, SeriesId, UNKNOWN_CPU, Unit};
use rustc_hash::{FxHashMap, FxHashSet};

use self::chain::Doing;
use self::history::{History, WaitersLabel};
use self::timeline::{Activity, Site, WrittenStack};
use super::states::State;
use crate::budget::overhead::Chore;
use crate::perf::GAP_BEGINS;
use crate::sink::Sink;
use crate::waits::inspection::INSPECTION_INTERVAL;
use crate::waits::owners::{Held, Lock, Owner, Owners};
use crate::waits::role::Role;
use crate::waits::rows::{WaitRow, labels_of};
use crate::waits::site::WaitSite;

/// A thread that is blocked on a lock whose owner can be read.
struct Waiter {
    pid: u32,
    lock: Lock,
    known_since: u64,
}

pub struct Blocking {
    history: History,
    waiters: FxHashMap<u32, Waiter>,
    owners: Owners,
    next_reading: u64,
    /// The owners that were read since the last rows were written.
    holders: FxHashSet<u32>,
    series: SeriesId,
    /// For [`Doing::Runnable`], [`Doing::Blocked`], [`Doing::Passing`] and [`Doing::Unknown`].
    markers: [Frame; 4],
}

fn intern(at: Moment, stack: &Unwound, sink: &mut Sink) -> Option<WrittenStack> {
    (!sink.is_congested()).then(|| WrittenStack {
        segment: sink.segment(),
        thread: sink.thread(at.pid, at.tid),
        id: sink.intern(stack),
    })
}

impl Blocking {
    pub fn new(sink: &mut Sink) -> Self {
        let metrics = vec![Metric::new(BLOCKING_TIME, Unit::Nanoseconds)];
        let (history, waiters, owners, next_reading, holders) = Default::default();
        Self {
            history,
            waiters,
            owners,
            next_reading,
            holders,
            series: sink.add_series(Series { name: "blocking".to_owned(), metrics, spans: false }),
            markers: [NO_STACK_FOR_CPU, NO_STACK, LOCK_IN_PASSING, UNKNOWN_HOLDER]
                .map(|name| sink.marker(name)),
        }
    }

    /// Follows the threads' switches, starts and ends.
    pub fn observe(&mut self, Record { at, body, .. }: &Record) {
        match *body {
            Body::SwitchIn => self.enter(*at, State::Running),
            Body::SwitchOut { preempted } => {
                self.enter(*at, if preempted { State::Runnable } else { State::Blocked })
            }
            Body::Task(TaskEvent::Fork { pid, tid, .. }) => {
                self.enter(Moment { pid, tid, ..*at }, State::Runnable)
            }
            Body::Task(TaskEvent::Name { exec: true, .. }) => self.enter(*at, State::Running),
            Body::Task(TaskEvent::Exit { tid, .. }) => self.end(tid, at.time),
            Body::Lost(GAP_BEGINS) => self.lose_track(at.time),
            _ => {}
        }
    }

    pub fn end(&mut self, tid: u32, time: u64) {
        self.history.end(tid, time);
        self.waiters.remove(&tid);
    }

    pub fn enter(&mut self, at: Moment, state: State) {
        let activity = match state {
            State::Running => Activity::Running,
            State::Runnable => Activity::Runnable,
            State::Blocked => Activity::Blocked,
        };
        self.history.enter(at, activity);
        if state != State::Blocked && self.waiters.get(&at.tid).is_some_and(|own| own.known_since < at.time) {
            self.waiters.remove(&at.tid);
        }
    }

    pub fn lose_track(&mut self, time: u64) {
        self.history.lose_track(time);
        self.waiters.clear();
    }

    /// `waker` is `None` for an interrupt.
    pub fn woken(&mut self, tid: u32, time: u64, waker: Option<u32>) {
        self.history.woken(tid, time, waker);
    }

    /// Takes the sample of CPU time that the sink has just written.
    pub fn sampled(&mut self, at: Moment, nanoseconds: u64, sink: &mut Sink) {
        let (segment, thread, id) = (sink.segment(), sink.thread(at.pid, at.tid), sink.intern_last_stack());
        self.history.sample(at, nanoseconds, WrittenStack { segment, thread, id });
    }

    /// A thread has been found to wait at `site`.
    pub fn found(&mut self, at: Moment, site: &WaitSite) {
        if let Role::Lock(lock) = site.role
            && lock.owner != Owner::Unrecorded
        {
            self.waiters.insert(at.tid, Waiter { pid: at.pid, lock, known_since: at.time });
        }
    }

    pub fn add_wait(&mut self, row: &WaitRow, sink: &mut Sink) {
        let stack = row.detail.stack.as_ref().filter(|_| row.is_single);
        self.history.add_wait(row, stack.and_then(|stack| intern(row.at, stack, sink)));
    }

    /// Reads the owner of each lock that has a waiter, if that is due.
    pub fn read_owners(&mut self, sink: &Sink) {
        let began = sink.now();
        if began < self.next_reading || self.waiters.is_empty() {
            return;
        }
        let mut longest = FxHashMap::<Lock, (u64, u32, u32)>::default();
        for (tid, waiter) in &self.waiters {
            let own = (waiter.known_since, waiter.pid, *tid);
            longest.entry(waiter.lock).and_modify(|other| *other = own.min(*other)).or_insert(own);
        }
        let before = farprof_sys::clock::own_thread_cpu();
        for (lock, (_, pid, tid)) in longest {
            let Some(held) = self.owners.read(lock, pid, tid, sink) else { continue };
            self.history.read_owner(lock, tid, sink.now(), held);
            if let Held::By(holder) = held {
                self.holders.insert(holder);
            }
        }
        let rest = Chore::LOCK_OWNERS.interval_after(farprof_sys::clock::own_thread_cpu() - before);
        self.next_reading = began + rest.max(INSPECTION_INTERVAL / 4);
    }

    /// Writes the charges for the waits so far. `site_of` gives where a thread is waiting at `now`.
    pub fn write<'a>(&mut self, now: u64, site_of: impl Fn(u32) -> Option<&'a WaitSite>, sink: &mut Sink) {
        // A holder's own wait may not be over, and so has no row yet.
        for tid in self.holders.drain() {
            let Some((site, pid)) = site_of(tid).zip(self.history.pid_of(tid)) else { continue };
            let at = Moment { time: now, pid, tid, cpu: UNKNOWN_CPU };
            let stack = site.stack.as_ref().and_then(|stack| intern(at, stack, sink));
            self.history.describe(tid, now, Site { stack, role: site.role });
        }
        let (waiters, charges) = self.history.settle();
        let mut labels = vec![None; waiters.len()];
        for (charge, time, nanoseconds) in charges {
            let WaitersLabel { pid, cause, is_idle } = &waiters[charge.waiters];
            let labels = *labels[charge.waiters].get_or_insert_with(|| {
                let (kind, idle) = (Some(cause.kind.name().to_owned()), Some(is_idle.to_string()));
                labels_of([(WAIT_KIND, kind), (WAIT_OBJECT, cause.object.clone()), (IDLE, idle)], sink)
            });
            let marker = match charge.doing {
                Doing::Stack(WrittenStack { segment, thread, id }) if segment == sink.segment() => {
                    let sample =
                        Sample { time, thread, cpu: UNKNOWN_CPU, stack: id, labels, inferred_frames: 0 };
                    sink.write_total(self.series, sample, &[nanoseconds]);
                    continue;
                }
                Doing::Stack(_) | Doing::Running => sink.unsampled_frame(),
                Doing::Runnable => self.markers[0],
                Doing::Blocked => self.markers[1],
                Doing::Passing => self.markers[2],
                Doing::Unknown => self.markers[3],
            };
            // Asking the sink for a thread that it has dropped would bring it back to life.
            let holder = charge.holder.filter(|tid| sink.tasks().thread_name(*tid).is_some());
            let thread = match holder.and_then(|tid| Some((self.history.pid_of(tid)?, tid))) {
                Some((pid, tid)) => sink.thread(pid, tid),
                None if sink.tasks().space(*pid).is_some() => sink.any_thread(*pid),
                None => continue,
            };
            let stack = sink.bare_stack(marker);
            let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
            sink.write_total(self.series, sample, &[nanoseconds]);
        }
        self.history.forget_old(now, |tid| sink.tasks().thread_name(tid).is_some());
        self.owners.forget_threads();
    }
}
