//! Completes stacks that are deeper than the kernel's copy, from later reads of the live thread.
//!
//! A late read can show a caller that was never there, so samples are held, and get the outer
//! frames only if all of this is true:
//!
//! - A read counts when the thread was runnable, and its samples just before and just after
//!   both ran out of stack in that same frame, the anchor.
//! - The sample lies between two such reads, with no sign in between that the anchor returned.
//! - The anchor was calling the same function as it was around one of those reads, or one that it
//!   calls so often that another caller behind those calls must have been seen.
//! - Many reads, at jittered times, agree. After one has disagreed, far more must.
//!
//! Every other held sample goes on to `steady.rs`.

use std::ops::Range;

use farprof_unwind::{Cursor, Memory};
use farprof_wire::{Frame, LabelsId, SeriesId, StackEnd, ThreadId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Moment;
use crate::steady::SteadyFrames;

const MILLISECOND: u64 = 1_000_000;
/// How long a sample waits for a read that disagrees, and how long for enough that agree.
pub(crate) const MIN_HOLD: u64 = 500 * MILLISECOND;
pub(crate) const MAX_HOLD: u64 = 1500 * MILLISECOND;
const AGREEING_READS: u32 = 12;
/// Outer frames that held still for this many reads are not put in doubt by a change.
const SETTLED_READS: u32 = 128;
/// An anchor with more changes than this is not read any more.
const MAX_CHANGES: u32 = 6;
/// An anchor that is read often is trusted before it holds so many samples.
const SLOW_START_SAMPLES: usize = 40;
const STEADY_PAUSE: u64 = 4 * MILLISECOND;
const MAX_ANCHORS_A_THREAD: usize = 8;
/// About 4 MB.
const MAX_HELD_FRAMES: usize = 1 << 18;

/// Whether `reads` at random times must have seen a caller that is behind `count` of `all` samples. They are
/// then expected to see it 8 times, and miss it in one case of 3,000.
pub(crate) fn must_have_been_seen(count: u32, all: u32, reads: u32) -> bool {
    u64::from(count) * u64::from(reads) >= 8 * u64::from(all.max(count).max(reads))
}

/// Reads the threads that are being recorded, without stopping them.
pub trait LiveStacks {
    /// `None` unless the thread is running or waiting for a CPU.
    fn of_runnable(&mut self, pid: u32, tid: u32) -> Option<impl Memory>;
    /// Reads a thread's memory, so that these pages and those near them are mapped. Returns whether it could.
    fn touch(&mut self, tid: u32, pages: Range<u64>) -> bool;
    /// The time, on the samples' clock.
    fn now(&self) -> u64;
}

pub(crate) struct HeldSample {
    pub at: Moment,
    pub thread: ThreadId,
    pub series: SeriesId,
    pub labels: LabelsId,
    pub values: Vec<u64>,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Why they end, unless more are inferred.
    pub end: StackEnd,
    /// How many of the frames lie outside the anchor.
    pub beyond_anchor: usize,
    /// The start of the function that the anchor was calling, or zero.
    pub callee: u64,
    /// The address of the word that the copy lacked, and the frame that needed it.
    pub outermost: (u64, Cursor),
    /// Whether `steady.rs` has counted it.
    pub is_watched: bool,
}

/// A sample that is no longer held, with its inferred frames added.
pub(crate) struct Released {
    pub sample: HeldSample,
    /// `None` if it stays cut.
    pub inferred: Option<usize>,
}

/// The frame from which a thread's live stack is read.
struct Anchor {
    /// A stack address at the frame's outer end, which is the same whatever the frame calls.
    key: u64,
    cursor: Cursor,
    /// The callers that the last reads agreed on, innermost first.
    callers: Vec<Frame>,
    /// What the anchor was calling around those reads.
    callees: FxHashSet<u64>,
    /// The samples between those reads by their callee, and in all.
    calls: (FxHashMap<u64, u32>, u32),
    agreeing: u32,
    changes: u32,
    /// Whether a read has counted since the frame last returned.
    read_while_live: bool,
    /// Samples between two reads that agree.
    enclosed: Vec<HeldSample>,
    /// Samples since the last read that counted.
    recent: Vec<HeldSample>,
    last_seen: u64,
}

#[derive(Default)]
struct DeepThread {
    pid: u32,
    anchors: Vec<Anchor>,
    /// The key and callee of the anchor of the thread's last sample.
    current: Option<(u64, u64)>,
    /// When `current` was read, and its callers if they reach the root. The next sample decides
    /// whether it counts.
    read: Option<(u64, Option<Vec<Frame>>)>,
    steady: SteadyFrames,
}

#[derive(Default)]
pub(crate) struct DeepStacks {
    /// How often to halve [`MAX_HELD_FRAMES`].
    pub halvings: u32,
    threads: FxHashMap<u32, DeepThread>,
    held_frames: usize,
    /// By the anchors, and then for good.
    released: Vec<Released>,
    done: Vec<Released>,
}

impl Anchor {
    fn is_trusted(&self) -> bool {
        self.agreeing >= if self.changes == 0 { AGREEING_READS } else { 32 << self.changes }
    }

    fn release_enclosed(&mut self, count: usize, trusted: bool, released: &mut Vec<Released>) {
        released.extend(self.enclosed.drain(..count).map(|mut sample| {
            let known = &sample.frames[sample.frames.len() - sample.beyond_anchor..];
            let calls = self.calls.0.get(&sample.callee).copied().unwrap_or(0);
            let is_like_a_read = trusted
                && (self.callees.contains(&sample.callee)
                    || must_have_been_seen(calls, self.calls.1, self.agreeing));
            let rest = self.callers.strip_prefix(known).filter(|_| is_like_a_read);
            sample.frames.extend(rest.unwrap_or_default());
            Released { sample, inferred: rest.map(<[Frame]>::len) }
        }));
    }

    fn cut_recent(&mut self, count: usize, released: &mut Vec<Released>) {
        released.extend(self.recent.drain(..count).map(|sample| Released { sample, inferred: None }));
    }

    fn count_read(&mut self, callee: Option<u64>, callers: Option<Vec<Frame>>, released: &mut Vec<Released>) {
        let agrees = callers.as_ref() == Some(&self.callers) && self.agreeing > 0;
        if agrees && self.read_while_live {
            for sample in &self.recent {
                *self.calls.0.entry(sample.callee).or_default() += 1;
                self.calls.1 = self.calls.1.saturating_add(1);
            }
            self.enclosed.append(&mut self.recent);
        }
        self.cut_recent(self.recent.len(), released);
        self.read_while_live = true;
        if agrees {
            self.agreeing += 1;
            self.callees.extend(callee);
            return;
        }
        let settled = self.agreeing >= SETTLED_READS && self.is_trusted();
        self.release_enclosed(self.enclosed.len(), settled, released);
        self.changes =
            if settled { 1 } else { self.changes + u32::from(self.agreeing > 0 || callers.is_none()) };
        self.changes = self.changes.min(MAX_CHANGES + 1);
        self.agreeing = callers.is_some().into();
        self.callers = callers.unwrap_or_default();
        (self.callees, self.calls) = (callee.into_iter().collect(), Default::default());
    }

    fn finish(mut self, released: &mut Vec<Released>) {
        self.release_enclosed(self.enclosed.len(), self.is_trusted(), released);
        self.cut_recent(self.recent.len(), released);
    }
}

impl DeepStacks {
    pub fn has_room(&self) -> bool {
        (self.held_frames << self.halvings) < MAX_HELD_FRAMES
    }

    /// Takes note of any sample. `sp` is its stack pointer, and `found` its anchor's key and callee.
    #[inline]
    pub fn observe(&mut self, at: Moment, sp: u64, found: Option<(u64, u64)>) {
        let Some(thread) = self.threads.get_mut(&at.tid) else { return };
        thread.steady.samples = thread.steady.samples.wrapping_add(1);
        let before = std::mem::replace(&mut thread.current, found);
        if found.map(|(key, _)| key) != before.map(|(key, _)| key) {
            thread.read = None;
        }
        for anchor in &mut thread.anchors {
            if let Some((_, callee)) = found.filter(|(key, _)| *key == anchor.key) {
                if let Some((_, callers)) = thread.read.take_if(|(time, _)| *time < at.time) {
                    // Between two callees, a read can still disagree, but it vouches for neither.
                    anchor.count_read((found == before).then_some(callee), callers, &mut self.released);
                }
            } else if sp > anchor.cursor.sp {
                anchor.read_while_live = false;
                anchor.cut_recent(anchor.recent.len(), &mut self.released);
            }
        }
    }

    /// Holds the sample that was just observed.
    pub fn hold(&mut self, key: u64, cursor: Cursor, mut sample: HeldSample) {
        let thread = self.threads.entry(sample.at.tid).or_default();
        (thread.pid, thread.current) = (sample.at.pid, Some((key, sample.callee)));
        let anchors = &mut thread.anchors;
        let known = anchors.iter().position(|anchor| anchor.key == key);
        let mut anchor = known.map(|index| anchors.remove(index)).unwrap_or(Anchor {
            key,
            cursor,
            callers: Vec::new(),
            callees: FxHashSet::default(),
            calls: Default::default(),
            agreeing: 0,
            changes: 0,
            read_while_live: false,
            enclosed: Vec::new(),
            recent: Vec::new(),
            last_seen: 0,
        });
        (anchor.cursor, anchor.last_seen) = (cursor, sample.at.time);
        self.held_frames += sample.frames.len();
        // Deep samples that seldom come in pairs give few reads, and the second chance cannot go back in time.
        if !anchor.is_trusted() && anchor.recent.len() + anchor.enclosed.len() >= SLOW_START_SAMPLES {
            thread.steady.watch(&mut sample);
        }
        anchor.recent.push(sample);
        if anchor.changes > MAX_CHANGES {
            anchor.cut_recent(anchor.recent.len(), &mut self.released);
        }
        anchors.push(anchor);
        if anchors.len() > MAX_ANCHORS_A_THREAD {
            anchors.remove(0).finish(&mut self.released);
        }
    }

    /// Reads each thread that is in an anchor now. `read` takes a pid, a tid and the anchor, and
    /// gives the time after the read with its callers. Returns the mean time until the next read.
    pub fn read_all(
        &mut self,
        now: u64,
        mut read: impl FnMut(u32, u32, Cursor) -> Option<(u64, Option<Vec<Frame>>)>,
    ) -> Option<u64> {
        let mut soonest = None;
        for (tid, thread) in &mut self.threads {
            if thread.steady.read_all(|frame| read(thread.pid, *tid, frame)) {
                soonest = soonest.or(Some(STEADY_PAUSE));
            }
            let Some(anchor) = thread.anchors.last().filter(|anchor| {
                thread.current.is_some_and(|(key, _)| key == anchor.key)
                    && anchor.changes <= MAX_CHANGES
                    && now.saturating_sub(anchor.last_seen) < 50 * MILLISECOND
            }) else {
                continue;
            };
            if thread.read.is_none() {
                thread.read = read(thread.pid, *tid, anchor.cursor);
            }
            let pause = if anchor.agreeing < SETTLED_READS / 2 { 2 } else { 6 } * MILLISECOND;
            soonest = Some(pause.min(soonest.unwrap_or(pause)));
        }
        soonest
    }

    /// Releases the samples that have waited long enough.
    pub fn release_old(&mut self, now: u64) {
        // With no room, waiting longer would only cut the samples that come next.
        let min_hold = if (self.held_frames << self.halvings) < MAX_HELD_FRAMES / 2 { MIN_HOLD } else { 0 };
        let older =
            |samples: &[HeldSample], age| samples.partition_point(|sample| sample.at.time + age <= now);
        for anchor in self.threads.values_mut().flat_map(|thread| &mut thread.anchors) {
            let trusted = anchor.is_trusted();
            let count = older(&anchor.enclosed, if trusted { min_hold } else { MAX_HOLD });
            anchor.release_enclosed(count, trusted, &mut self.released);
            anchor.cut_recent(older(&anchor.recent, MAX_HOLD), &mut self.released);
        }
        self.release_steady(Some(now));
    }

    pub fn finish_thread(&mut self, tid: u32) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.anchors.drain(..).for_each(|anchor| anchor.finish(&mut self.released));
        self.pass_on();
        self.threads
            .remove(&tid)
            .into_iter()
            .for_each(|mut thread| thread.steady.release(None, &mut self.done));
    }

    /// Releases every sample, but keeps what the reads have shown.
    pub fn release_all(&mut self) {
        for anchor in self.threads.values_mut().flat_map(|thread| &mut thread.anchors) {
            anchor.release_enclosed(anchor.enclosed.len(), anchor.is_trusted(), &mut self.released);
            anchor.cut_recent(anchor.recent.len(), &mut self.released);
        }
        self.release_steady(None);
    }

    /// Gives the samples that the anchors left cut their second chance.
    fn pass_on(&mut self) {
        // They must not crowd out the samples that come next.
        let has_room = (self.held_frames << self.halvings) < MAX_HELD_FRAMES / 4;
        for Released { sample, inferred } in self.released.drain(..) {
            let thread = self.threads.get_mut(&sample.at.tid).filter(|_| inferred.is_none() && has_room);
            let sample = if let Some(thread) = thread { thread.steady.hold(sample) } else { Some(sample) };
            self.done.extend(sample.map(|sample| Released { sample, inferred }));
        }
    }

    fn release_steady(&mut self, now: Option<u64>) {
        self.pass_on();
        self.threads.values_mut().for_each(|thread| thread.steady.release(now, &mut self.done));
    }

    pub fn take_released(&mut self) -> Vec<Released> {
        self.pass_on();
        for Released { sample, inferred } in &self.done {
            self.held_frames -= sample.frames.len() - inferred.unwrap_or(0);
        }
        std::mem::take(&mut self.done)
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::ModuleId;
    use proptest::prelude::*;

    use super::*;

    const KEY: u64 = 0x9000;
    const ANCHOR: Cursor = Cursor { pc: 1, sp: 0x1000, fp: None, sp_is_exact: true, interrupted: false };

    /// Samples a thread each millisecond, whose true caller is then the next of `callers`, and
    /// reads it after each sample that `read_after` picks. Each ten callers have a callee.
    /// Gives each sample's inferred caller.
    fn infer(callers: &[u64], mut read_after: impl FnMut(usize) -> bool) -> Vec<Option<u64>> {
        let mut deep = DeepStacks::default();
        for (index, caller) in callers.iter().enumerate() {
            let at = Moment { time: index as u64 * MILLISECOND, ..Moment::default() };
            let callee = caller / 10;
            deep.observe(at, ANCHOR.sp, Some((KEY, callee)));
            let (thread, series, labels) = Default::default();
            let (values, frames) = Default::default();
            deep.hold(
                KEY,
                ANCHOR,
                HeldSample {
                    at,
                    thread,
                    series,
                    labels,
                    values,
                    frames,
                    end: StackEnd::CopyExhausted,
                    beyond_anchor: 0,
                    outermost: (KEY, ANCHOR),
                    is_watched: false,
                    callee,
                },
            );
            if read_after(index) {
                let frame = Frame { module: ModuleId(0), address: *caller };
                deep.read_all(at.time, |_, _, _| Some((at.time + 1, Some(vec![frame]))));
                deep.release_old(at.time);
            }
        }
        deep.finish_thread(0);
        let mut released = deep.take_released();
        assert_eq!((released.len(), deep.held_frames), (callers.len(), 0));
        released.sort_by_key(|released| released.sample.at.time);
        released.iter().map(|released| released.sample.frames.first().map(|frame| frame.address)).collect()
    }

    #[test]
    fn only_samples_between_reads_are_completed() {
        let inferred = infer(&[7; 100], |index| index % 5 == 4);
        assert_eq!(inferred, [&[None; 5][..], &[Some(7); 90], &[None; 5]].concat());
    }

    #[test]
    fn a_few_reads_prove_nothing() {
        assert_eq!(infer(&[7; 20], |index| index % 5 == 0), [None; 20]);
    }

    #[test]
    fn a_brief_call_that_no_read_saw_stays_cut() {
        let callers = [&[7; 51][..], &[17; 2], &[7; 47]].concat();
        assert_eq!(infer(&callers, |index| index % 5 == 4)[50..54], [Some(7), None, None, Some(7)]);
    }

    #[test]
    fn long_phases_each_get_their_own_caller() {
        let callers = [[1; 1000], [2; 1000]].concat();
        let inferred = infer(&callers, |index| index % 3 == 0);
        assert!(
            inferred.iter().zip(&callers).all(|(found, truth)| found.is_none_or(|found| found == *truth))
        );
        assert!(inferred.iter().flatten().count() > 1990);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn callers_that_keep_changing_are_never_inferred(
            stretches in prop::collection::vec((1..12usize, 2..6usize), 100..200),
            reads in prop::collection::vec(prop::bool::weighted(0.4), 4000),
        ) {
            let callers: Vec<u64> = stretches.iter().flat_map(|&(one, two)| [vec![1; one], vec![2; two]].concat()).collect();
            prop_assert!(infer(&callers, |index| reads[index]).iter().all(Option::is_none));
        }
    }
}
