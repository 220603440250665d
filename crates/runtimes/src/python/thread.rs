//! Reads one thread's chain of frames after its samples, and tracks how long each frame has been there.
//!
//! The thread runs during a read, so a read can be torn: it can mix frames from different moments. Calls
//! that are new are therefore checked with a second read. That also shows which functions run long.

use std::rc::Rc;
use std::sync::Arc;

use farprof_sys::clock::SECOND;
use rustc_hash::FxHashMap;

use super::activation::Activation;
use super::chain::{LiveFrame, is_thread_state, read_chain, shared};
use super::code::Code;
use super::code_cache::CodeCache;
use super::history::History;
use super::objects::{Objects, text};
use crate::memory::FrameMemory;

const STATE_CANDIDATES: usize = 64;
/// The most reads that are skipped between searches for a thread state that is not found.
const MAX_SEARCH_GAP: u32 = 64;
/// How many of the innermost frames are checked for how long they last.
const CHECKED_FRAMES: usize = 16;
/// They are checked in at least one read of this many, since a function's duration can change.
const CHECK_INTERVAL: u64 = 8;
/// A frame that is in this many reads in a row is taken to have been there between them too.
const OLD_READS: u64 = 32;
/// A call that is in two reads this close together has not ended and begun again between them.
const CLOSE_READS_NS: u64 = 2_500_000;
const NAME_RETRY_NS: u64 = SECOND / 50;
const EXPLORING_READS: u32 = 12;

#[derive(Default)]
pub struct Thread {
    pub tid: u32,
    /// Outermost first, as of the last read.
    pub live: Rc<[LiveFrame]>,
    /// How many of them were also in the previous read.
    pub stable: usize,
    pub memory: FrameMemory,
    pub read_at: u64,
    previous_read_at: u64,
    reads: u64,
    /// The read after which it was last explored.
    explored: u64,
    /// For each live frame, the number of the read in which it appeared.
    first_reads: Vec<u64>,
    /// Whether it held still when it was last checked.
    was_still: bool,
    /// The address of its `PyThreadState`.
    pub state: Option<u64>,
    /// Its name in Python, and when to read that again.
    pub name: (Option<Arc<str>>, u64),
    failed_reads: u32,
}

impl Thread {
    pub fn new(tid: u32) -> Self {
        Self { tid, ..Self::default() }
    }

    pub fn read(
        &mut self,
        now: u64,
        is_still: bool,
        activations: &[Activation],
        codes: &mut CodeCache,
        history: &mut History,
    ) {
        let mut chain = self.find_chain(activations, codes).unwrap_or_default();
        if codes.layout.is_inlined() && !is_still {
            self.confirm(&mut chain, codes, history);
        }
        self.advance(chain, now);
        if codes.layout.is_inlined() {
            history.remember(self.tid, &self.live, self.stable);
        }
    }

    /// The name of its `threading.Thread`, if that is news.
    pub fn new_name(&mut self, objects: Objects) -> Option<String> {
        let first =
            self.live.first().filter(|first| first.code.starts_thread && self.read_at >= self.name.1)?;
        self.name.1 = self.read_at + NAME_RETRY_NS;
        let thread = objects.reference(first.address, objects.layout.frame_header)?;
        let name = text(self.tid, objects.layout, objects.attribute(thread, "_name")?)?;
        self.name.1 = self.read_at + SECOND;
        (self.name.0.replace(name.clone()).as_ref() != Some(&name)).then(|| name.to_string())
    }

    /// The code of the frame at `address`, which may have returned.
    pub fn code_of_frame(&mut self, address: u64, codes: &mut CodeCache) -> Option<Rc<Code>> {
        let frame = codes.layout.frame(address, &mut |address| self.memory.word(self.tid, address))?;
        codes.at(self.tid, frame.code)
    }

    fn advance(&mut self, chain: Vec<LiveFrame>, now: u64) {
        self.previous_read_at = self.read_at;
        (self.stable, self.read_at, self.reads) = (shared(&self.live, &chain), now, self.reads + 1);
        self.first_reads.truncate(self.stable);
        self.first_reads.resize(chain.len(), self.reads);
        self.live = chain.into();
    }

    fn read_from(&mut self, state: u64, codes: &mut CodeCache) -> Option<Vec<LiveFrame>> {
        self.memory.refresh(self.tid);
        read_chain(self.tid, state, &mut self.memory, codes, &self.live)
    }

    /// Reads the chain. If it does not match the sample, searches for the thread state again, since a thread
    /// can change its state. Searches that fail get rarer.
    fn find_chain(&mut self, activations: &[Activation], codes: &mut CodeCache) -> Option<Vec<LiveFrame>> {
        let holds = |address| activations.iter().any(|activation| activation.words.contains(&address));
        let fits = |chain: &Vec<LiveFrame>| chain.iter().any(|frame| holds(frame.address));
        let chain = self.state.and_then(|state| {
            // A read that fails was torn.
            let chain = (0..2).find_map(|_| self.read_from(state, codes));
            chain.filter(|chain| holds(state) || fits(chain))
        });
        self.failed_reads = if chain.is_some() { 0 } else { self.failed_reads + 1 };
        if !self.failed_reads.is_power_of_two() && self.failed_reads % MAX_SEARCH_GAP != 1 {
            return chain;
        }
        let tid = self.tid;
        frequent_words(activations).filter(|word| is_thread_state(tid, *word)).find_map(|state| {
            let chain = self.read_from(state, codes).filter(fits)?;
            self.state = Some(state);
            Some(chain)
        })
    }

    /// Cuts the chain at the first unverified call that a second read does not show.
    fn confirm(&mut self, chain: &mut Vec<LiveFrame>, codes: &mut CodeCache, history: &History) {
        let unverified = unverified_calls(self.tid, chain, shared(&self.live, chain), history);
        let checked = chain.iter().enumerate().rev().take(CHECKED_FRAMES);
        if !self.reads.is_multiple_of(CHECK_INTERVAL)
            && (self.was_still || checked.clone().all(|(_, frame)| frame.code.has_known_duration()))
            && unverified.is_empty()
        {
            return;
        }
        let again = self.state.and_then(|state| self.read_from(state, codes));
        let again = again.unwrap_or_default();
        let held = shared(chain, &again);
        // A thread that has not moved may have been waiting for a CPU.
        self.was_still = leaf_position(chain) == leaf_position(&again);
        if !again.is_empty() && !self.was_still {
            for (index, frame) in checked {
                frame.code.count_survival(index < held);
            }
        }
        let end = unverified
            .into_iter()
            .find(|index| *index >= held || chain[index - 1].offset != again[index - 1].offset);
        chain.truncate(end.unwrap_or(chain.len()));
    }

    /// Reads the thread a few more times, only to learn of its calls. Gives whether it was moving.
    pub fn explore(&mut self, codes: &mut CodeCache, history: &mut History) -> bool {
        let Some(state) = self.state.filter(|_| self.explored != self.reads) else { return false };
        self.explored = self.reads;
        for read in 0..EXPLORING_READS {
            let Some(mut chain) = self.read_from(state, codes) else { continue };
            if read == 0 && leaf_position(&chain) == leaf_position(&self.live) {
                return false;
            }
            let stable = shared(&self.live, &chain);
            if let Some(&first) = unverified_calls(self.tid, &chain, stable, history).first() {
                chain.truncate(first);
            }
            history.remember(self.tid, &chain.into(), stable);
        }
        true
    }

    /// How many of the live frames have been there since the previous read.
    pub fn unbroken(&self) -> usize {
        if self.read_at.saturating_sub(self.previous_read_at) < CLOSE_READS_NS { self.stable } else { 0 }
    }

    /// How many of the live frames a long run of reads has shown.
    fn old(&self) -> usize {
        self.first_reads.partition_point(|first| first + OLD_READS <= self.reads)
    }

    /// The outer live frames that were almost surely there for any sample since the previous read.
    pub fn long_running(&self, is_prompt: bool) -> &[LiveFrame] {
        let old = self.old();
        let young = &self.live[old..if is_prompt { self.live.len() } else { self.stable }];
        &self.live[..old + young.iter().take_while(|frame| frame.code.runs_long()).count()]
    }

    /// The long-running frames that may be shown above the gap, for a sampled frame with unknown callers.
    ///
    /// The callers may be unknown because a long call began between the sample and its read. So a recent call
    /// is shown only if the previous read had it too, and it agrees with a stored chain to `frame`, if any.
    pub fn above_gap(&self, frame: Option<&LiveFrame>, history: &History, is_prompt: bool) -> &[LiveFrame] {
        let chains = frame.into_iter().flat_map(|frame| history.chains_to(self.tid, frame));
        let agreed = chains.map(|chain| shared(chain, &self.live)).max().unwrap_or(usize::MAX);
        let long_running = self.long_running(is_prompt);
        &long_running[..long_running.len().min(self.stable).min(agreed.max(self.old()))]
    }
}

/// Where the innermost frame is, and where in its code.
fn leaf_position(chain: &[LiveFrame]) -> Option<(u64, u32)> {
    chain.last().map(|frame| (frame.address, frame.offset))
}

/// A torn read can pair a caller with the remains of another's callee. Gives the frames from `first` on
/// whose calls are neither known nor named in their callers.
fn unverified_calls(tid: u32, chain: &[LiveFrame], first: usize, history: &History) -> Vec<usize> {
    let is_unverified = |index: &usize| {
        let (caller, callee) = (&chain[index - 1].code, &chain[*index]);
        !callee.is_entry
            && history.offset_of_call(caller, callee).is_none()
            && !caller.mentions(tid, &callee.code)
    };
    (first.max(1)..chain.len()).filter(is_unverified).collect()
}

/// Candidates for the thread state, the most frequent first. The evaluator passes it to most of its callees.
fn frequent_words(activations: &[Activation]) -> impl Iterator<Item = u64> {
    let words = activations.iter().flat_map(|activation| activation.words.iter().copied());
    let mut counts = FxHashMap::<u64, u32>::default();
    words
        .filter(|word| word.is_multiple_of(8) && (1 << 16..1 << 56).contains(word))
        .for_each(|word| *counts.entry(word).or_default() += 1);
    let mut ranked: Vec<u64> =
        counts.into_iter().map(|(word, count)| u64::from(count.min(255)) << 56 | word).collect();
    ranked.sort_unstable();
    ranked.into_iter().rev().take(STATE_CANDIDATES).map(|ranked| ranked & ((1 << 56) - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_may_have_begun_after_a_sample_is_not_shown_above_it() {
        let [main, first, second, squeeze, unseen] =
            [(1, 100), (2, 200), (3, 200), (4, 300), (5, 300)].map(|(id, address)| {
                let code = Rc::new(Code::long_running(id));
                LiveFrame { address, code, offset: 0, is_entry: false, in_generator: false }
            });
        let (mut thread, mut history) = (Thread::new(1), History::default());
        thread.advance(vec![main.clone(), first, squeeze.clone()], 0);
        history.remember(1, &thread.live, 0);
        let mut after_reads = |count| {
            for _ in 0..count {
                thread.advance(vec![main.clone(), second.clone()], 0);
            }
            [&squeeze, &unseen].map(|frame| thread.above_gap(Some(frame), &history, true).len())
        };
        assert_eq!([after_reads(1), after_reads(1), after_reads(OLD_READS)], [[1, 1], [1, 2], [2, 2]]);
    }
}
