//! A second chance for the samples that `deep.rs` gives up on, when their outermost known frame never returns,
//! as a program's main loop does not.
//!
//! Its callers are read at jittered times, whatever the thread is doing then. Any other caller would be seen
//! as often as it runs. So once a kind of sample is common enough that its caller must have been seen, and
//! all reads agree, it gets those callers. One read that disagrees ends this for the frame.

use farprof_unwind::Cursor;
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use crate::deep::{HeldSample, MAX_HOLD, MIN_HOLD, Released, must_have_been_seen};

/// A frame is read once so many of its samples are cut, and they are one in so many of its thread's.
const MIN_CUT: u32 = 8;
const SAMPLES_A_CUT: u32 = 50;
const MIN_READS: u32 = 32;
/// After so many, a frame with no samples waiting is read only when the collector is awake anyway.
const USUAL_READS: u32 = 256;
const MAX_FRAMES: usize = 8;

struct OuterFrame {
    /// Where its return address is.
    slot: u64,
    cursor: Cursor,
    /// Its thread's count of samples when it was first seen, and when it was last read.
    first_seen: u32,
    last_read: u32,
    cut: u32,
    /// The cut samples since the first read, by their call site and callee.
    kinds: FxHashMap<(u64, u64), u32>,
    callers: Vec<Frame>,
    reads: u32,
    /// The times of the first and last read, and the thread's count of samples at the first.
    span: (u64, u64, u32),
    has_changed: bool,
    held: Vec<HeldSample>,
}

/// The outer frames of one thread.
#[derive(Default)]
pub(crate) struct SteadyFrames {
    pub samples: u32,
    frames: Vec<OuterFrame>,
}

impl OuterFrame {
    fn may_complete(&self, sample: &HeldSample) -> bool {
        !self.has_changed && sample.at.time >= self.span.0
    }

    fn release(&mut self, samples: u32, before: impl Fn(bool) -> u64, released: &mut Vec<Released>) {
        let (first, last, samples_at_first) = self.span;
        let is_vouched = |sample: &HeldSample| {
            let count = self.kinds.get(&(sample.outermost.1.pc, sample.callee)).copied().unwrap_or(0);
            !self.has_changed
                && self.reads >= MIN_READS
                && (first..=last).contains(&sample.at.time)
                && must_have_been_seen(count, samples.wrapping_sub(samples_at_first), self.reads)
        };
        // Most are too new to go either way.
        let newest = before(true);
        let is_due = |sample: &mut HeldSample| {
            self.has_changed || sample.at.time <= newest && sample.at.time <= before(is_vouched(sample))
        };
        for mut sample in self.held.extract_if(.., is_due) {
            let callers = is_vouched(&sample).then_some(&self.callers);
            sample.frames.extend(callers.into_iter().flatten());
            released.push(Released { sample, inferred: callers.map(Vec::len) });
        }
    }
}

impl SteadyFrames {
    /// Counts a sample that is cut, or likely to stay so. The reads of its outermost frame begin once there are enough.
    pub fn watch(&mut self, sample: &mut HeldSample) {
        let (slot, cursor) = sample.outermost;
        if std::mem::replace(&mut sample.is_watched, true) {
            return;
        }
        if !self.frames.iter().any(|frame| frame.slot == slot) {
            if self.frames.len() == MAX_FRAMES {
                let idle = self.frames.iter().enumerate().filter(|(_, frame)| frame.held.is_empty());
                let Some((rarest, _)) = idle.min_by_key(|(_, frame)| frame.cut) else { return };
                self.frames.swap_remove(rarest);
            }
            self.frames.push(OuterFrame {
                slot,
                cursor,
                first_seen: self.samples,
                last_read: self.samples,
                cut: 0,
                kinds: FxHashMap::default(),
                callers: Vec::new(),
                reads: 0,
                span: (u64::MAX, 0, 0),
                has_changed: false,
                held: Vec::new(),
            });
        }
        if let Some(frame) = self.frames.iter_mut().find(|frame| frame.slot == slot) {
            frame.cut = frame.cut.saturating_add(1);
            if frame.may_complete(sample) {
                *frame.kinds.entry((cursor.pc, sample.callee)).or_default() += 1;
            }
        }
    }

    /// Gives the sample back if it cannot be completed.
    pub fn hold(&mut self, mut sample: HeldSample) -> Option<HeldSample> {
        self.watch(&mut sample);
        let own = self.frames.iter_mut().find(|frame| frame.slot == sample.outermost.0);
        let Some(frame) = own.filter(|frame| frame.may_complete(&sample)) else { return Some(sample) };
        frame.held.push(sample);
        None
    }

    /// `read` is as for `DeepStacks::read_all`. Returns whether to call it again soon.
    pub fn read_all(&mut self, mut read: impl FnMut(Cursor) -> Option<(u64, Option<Vec<Frame>>)>) -> bool {
        let (samples, mut is_reading) = (self.samples, false);
        for frame in self.frames.iter_mut().filter(|frame| !frame.has_changed && frame.cut >= MIN_CUT) {
            // Once begun, the reads must go on, or they would not stand for all the time between them.
            if frame.reads == 0 && samples.wrapping_sub(frame.first_seen) / SAMPLES_A_CUT > frame.cut {
                continue;
            }
            is_reading |= !frame.held.is_empty() || frame.reads < USUAL_READS && samples != frame.last_read;
            // A thread that has not run since would only show the same instant again.
            let has_run = std::mem::replace(&mut frame.last_read, samples) != samples;
            let Some((time, callers)) = has_run.then(|| read(frame.cursor)).flatten() else { continue };
            frame.has_changed =
                callers.as_ref().is_none_or(|callers| !frame.callers.is_empty() && *callers != frame.callers);
            if frame.reads == 0 {
                frame.span = (time, time, samples);
            }
            (frame.span.1, frame.reads) = (time, frame.reads + 1);
            frame.callers = callers.unwrap_or_default();
        }
        is_reading
    }

    /// Releases the samples that have waited long enough by `now`, or with none, all.
    pub fn release(&mut self, now: Option<u64>, released: &mut Vec<Released>) {
        let before = |is_vouched| {
            now.map_or(u64::MAX, |now| now.saturating_sub(if is_vouched { MIN_HOLD } else { MAX_HOLD }))
        };
        for frame in &mut self.frames {
            frame.release(self.samples, before, released);
        }
    }
}
