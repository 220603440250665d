//! Unwinds a batch of samples on several threads, before they are taken in one by one.
//!
//! The walks use the mappings as they were before the batch. A process whose mappings change within
//! it has its later samples unwound again, so the stacks are the same as without this.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use farprof_unwind::Cursor;
use farprof_wire::Frame;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::perf::{PerfSample, SampleScratch};
use crate::unwinder::{CopyEnd, Trail, Unwinder, preload};
use crate::{Moment, Tasks, UserStack};

/// About 14 MB. A thread leaves the rest of a batch alone.
const MAX_FRAMES_A_THREAD: usize = 1 << 18;

/// Samples that wait, in parts that can be read at the same time.
pub trait Batch: Sync {
    fn parts(&self) -> usize;
    /// Visits one part's samples. Those of one thread should follow each other.
    fn each_sample(&self, part: usize, visit: impl FnMut(Moment, &PerfSample));
}

struct Walk {
    at: Moment,
    frames: Range<usize>,
    cursors: Range<usize>,
    end: CopyEnd,
}

/// The walks of one thread of ours. It is aligned so that no two write to one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    walks: Vec<Walk>,
    frames: Vec<Frame>,
    cursors: Vec<Cursor>,
}

#[derive(Default)]
pub(crate) struct Ahead {
    /// For each thread but the caller's.
    unwinders: Vec<Unwinder>,
    shares: Vec<Share>,
    /// The share and walk of each sample, by its tid and time.
    places: FxHashMap<(u32, u64), (u32, u32)>,
    remapped: FxHashSet<u32>,
}

impl Share {
    fn fill(&mut self, unwinder: &mut Unwinder, tasks: &Tasks, batch: &impl Batch, next: &AtomicUsize) {
        let Self { walks, frames, cursors } = self;
        frames.clear();
        cursors.clear();
        let mut scratch = SampleScratch::default();
        let parts = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for part in parts.take_while(|part| *part < batch.parts()) {
            batch.each_sample(part, |at, sample| {
                let user = sample.stack_sample(at, Some(unwinder.walker.arch), &mut scratch).user;
                let UserStack::Copied { registers, bytes } = user else { return };
                if frames.len() >= MAX_FRAMES_A_THREAD {
                    return;
                }
                let copy = unwinder.copy_of(registers, bytes);
                if let Some(last) = walks.last().filter(|last| last.at.tid == at.tid) {
                    preload(copy, cursors[last.cursors.clone()].iter().map(|cursor| cursor.sp));
                }
                let (first_frame, first_cursor) = (frames.len(), cursors.len());
                let end = unwinder.walk_copy(tasks.space(at.pid), registers, copy, Trail { frames, cursors });
                let (frames, cursors) = (first_frame..frames.len(), first_cursor..cursors.len());
                walks.push(Walk { at, frames, cursors, end });
            });
        }
    }
}

impl Ahead {
    /// The caller's thread is one of `threads`, and `own` is its unwinder.
    pub fn unwind(&mut self, threads: usize, own: &mut Unwinder, tasks: &Tasks, batch: &impl Batch) {
        while self.shares.len() < threads {
            self.shares.push(Share::default());
        }
        while self.unwinders.len() + 1 < threads {
            self.unwinders.push(Unwinder::new(own.walker, own.unknown));
        }
        let (shares, next) = (&mut self.shares[..threads], &AtomicUsize::new(0));
        shares.iter_mut().for_each(|share| share.walks.clear());
        std::thread::scope(|scope| {
            let (first, others) = shares.split_at_mut(1);
            for (share, unwinder) in others.iter_mut().zip(&mut self.unwinders) {
                // If a thread cannot start, the others take its parts.
                let _ = std::thread::Builder::new()
                    .spawn_scoped(scope, || share.fill(unwinder, tasks, batch, next));
            }
            first[0].fill(own, tasks, batch, next);
        });
        self.forget();
        for (number, share) in (0..).zip(&self.shares[..threads]) {
            let places = (0..).zip(&share.walks);
            self.places.extend(places.map(|(index, walk)| ((walk.at.tid, walk.at.time), (number, index))));
        }
    }

    pub fn forget(&mut self) {
        self.places.clear();
        self.remapped.clear();
    }

    /// Takes note that the mappings of `pid` are no longer those that the walks used.
    pub fn remapped(&mut self, pid: u32) {
        if !self.places.is_empty() {
            self.remapped.insert(pid);
        }
    }

    #[inline]
    pub fn get(&self, at: Moment) -> Option<(&[Frame], &[Cursor], CopyEnd)> {
        let (share, walk) =
            self.places.get(&(at.tid, at.time)).filter(|_| !self.remapped.contains(&at.pid))?;
        let share = &self.shares[*share as usize];
        let walk = &share.walks[*walk as usize];
        Some((&share.frames[walk.frames.clone()], &share.cursors[walk.cursors.clone()], walk.end))
    }
}
