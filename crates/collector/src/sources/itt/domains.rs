//! The domain of each task, and the frame that each process was in at each time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// The library's ids count up from one, so these are apart from them.
const FIRST_ID: u32 = 1 << 31;
const MAX_TASKS: usize = 1 << 20;
const MAX_FRAMES: usize = 1 << 16;
/// A frame is looked for among this many that began last.
const OVERLAPPING_FRAMES: usize = 16;

/// Gives each pair of a task's name and its domain an id, which stands for that name.
#[derive(Default)]
pub struct Domains {
    ids: FxHashMap<(u32, u32), u32>,
    pairs: Vec<(u32, u32)>,
}

impl Domains {
    #[inline]
    pub fn id(&mut self, name: u32, domain: u32) -> u32 {
        if domain == 0 || self.pairs.len() >= MAX_TASKS {
            return self.ids.get(&(name, domain)).copied().unwrap_or(name);
        }
        *self.ids.entry((name, domain)).or_insert_with(|| {
            self.pairs.push((name, domain));
            FIRST_ID + self.pairs.len() as u32 - 1
        })
    }

    /// The name and the domain.
    pub fn parts(&self, id: u32) -> (u32, Option<u32>) {
        let pair = id.checked_sub(FIRST_ID).and_then(|index| self.pairs.get(index as usize));
        pair.map_or((id, None), |(name, domain)| (*name, Some(*domain)))
    }
}

struct Frame {
    key: u64,
    domain: u32,
    begin: u64,
    end: u64,
}

/// A frame belongs to the whole process, whichever thread begins or ends it.
#[derive(Default)]
pub struct Frames(FxHashMap<u32, VecDeque<Frame>>);

impl Frames {
    fn open(&mut self, pid: u32, key: u64) -> Option<&mut Frame> {
        let mut latest = self.0.get_mut(&pid)?.iter_mut().rev().take(OVERLAPPING_FRAMES);
        latest.find(|frame| frame.key == key && frame.end == u64::MAX)
    }

    pub fn begin(&mut self, pid: u32, key: u64, domain: u32, time: u64) {
        if self.open(pid, key).is_none() {
            let frames = self.0.entry(pid).or_default();
            frames.drain(..frames.len().saturating_sub(MAX_FRAMES));
            let begin = frames.back().map_or(0, |last| last.begin).max(time);
            frames.push_back(Frame { key, domain, begin, end: u64::MAX });
        }
    }

    pub fn end(&mut self, pid: u32, key: u64, time: u64) {
        self.open(pid, key).into_iter().for_each(|frame| frame.end = time);
    }

    /// Of frames that overlap, it gives the domain of the last to begin.
    pub fn at(&self, pid: u32, time: u64) -> Option<u32> {
        let frames = self.0.get(&pid)?;
        let begun = frames.range(..frames.partition_point(|frame| frame.begin <= time));
        begun.rev().take(OVERLAPPING_FRAMES).find(|frame| time < frame.end).map(|frame| frame.domain)
    }

    pub fn forget_before(&mut self, time: u64) {
        self.0.retain(|_, frames| {
            frames.retain(|frame| frame.end >= time);
            !frames.is_empty()
        });
    }
}
