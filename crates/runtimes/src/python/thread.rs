//! Keeps up with one thread's live Python frames.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::activation::Activation;
use super::chain::{LiveFrame, is_thread_state, read_chain, shared};
use super::code_cache::CodeCache;
use super::history::History;
use super::memory::FrameMemory;

const STATE_CANDIDATES: usize = 64;
/// The most reads that are skipped between searches for a thread state that is not found.
const MAX_SEARCH_GAP: u32 = 64;
/// How many of the innermost frames are watched for how long they last.
const WATCHED_FRAMES: usize = 16;
/// They are watched in at least one read of this many, since a function's habits can change.
const WATCH_INTERVAL: u64 = 8;
/// A frame that this many reads in a row have shown was there between them too.
const OLD_READS: u64 = 32;
const EXPLORING_READS: u32 = 12;

#[derive(Default)]
pub struct Thread {
    pub tid: u32,
    /// Outermost first, as of the last read.
    pub live: Rc<[LiveFrame]>,
    /// How many of them the read before also had.
    pub stable: usize,
    pub memory: FrameMemory,
    pub read_at: u64,
    reads: u64,
    /// The read after which it was last explored.
    explored: u64,
    /// The first of the reads in a row that have had each frame.
    first_reads: Vec<u64>,
    /// Whether it held still when it was last watched.
    was_still: bool,
    state: Option<u64>,
    misfits: u32,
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

    fn advance(&mut self, chain: Vec<LiveFrame>, now: u64) {
        (self.stable, self.read_at, self.reads) = (shared(&self.live, &chain), now, self.reads + 1);
        self.first_reads.truncate(self.stable);
        self.first_reads.resize(chain.len(), self.reads);
        self.live = chain.into();
    }

    fn read_from(&mut self, state: u64, codes: &mut CodeCache) -> Option<Vec<LiveFrame>> {
        self.memory.refresh(self.tid);
        read_chain(self.tid, state, &mut self.memory, codes, &self.live)
    }

    /// A thread can give up its state, and another take its place.
    fn find_chain(&mut self, activations: &[Activation], codes: &mut CodeCache) -> Option<Vec<LiveFrame>> {
        let holds = |address| activations.iter().any(|activation| activation.words.contains(&address));
        let fits = |chain: &Vec<LiveFrame>| chain.iter().any(|frame| holds(frame.address));
        let chain = self.state.and_then(|state| {
            // A read that fails was torn.
            let chain = (0..2).find_map(|_| self.read_from(state, codes));
            chain.filter(|chain| holds(state) || fits(chain))
        });
        self.misfits = if chain.is_some() { 0 } else { self.misfits + 1 };
        if !self.misfits.is_power_of_two() && self.misfits % MAX_SEARCH_GAP != 1 {
            return chain;
        }
        let tid = self.tid;
        frequent_words(activations).filter(|word| is_thread_state(tid, *word)).find_map(|state| {
            let chain = self.read_from(state, codes).filter(fits)?;
            self.state = Some(state);
            Some(chain)
        })
    }

    /// Cuts the chain at the first doubted call that a second read does not show.
    fn confirm(&mut self, chain: &mut Vec<LiveFrame>, codes: &mut CodeCache, history: &History) {
        let doubted = doubted_calls(self.tid, chain, shared(&self.live, chain), history);
        let watched = chain.iter().enumerate().rev().take(WATCHED_FRAMES);
        if !self.reads.is_multiple_of(WATCH_INTERVAL)
            && (self.was_still || watched.clone().all(|(_, frame)| frame.code.is_well_watched()))
            && doubted.is_empty()
        {
            return;
        }
        let again = self.state.and_then(|state| self.read_from(state, codes));
        let again = again.unwrap_or_default();
        let held = shared(chain, &again);
        // A thread that has not moved may have been waiting for a CPU.
        self.was_still = place(chain) == place(&again);
        if !again.is_empty() && !self.was_still {
            watched.for_each(|(index, frame)| frame.code.watch(index < held));
        }
        let end = doubted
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
            if read == 0 && place(&chain) == place(&self.live) {
                return false;
            }
            let stable = shared(&self.live, &chain);
            chain.truncate(
                doubted_calls(self.tid, &chain, stable, history).first().map_or(chain.len(), |first| *first),
            );
            history.remember(self.tid, &chain.into(), stable);
        }
        true
    }

    /// How many of the live frames a long run of reads has shown.
    fn old(&self) -> usize {
        self.first_reads.partition_point(|first| first + OLD_READS <= self.reads)
    }

    /// The outer live frames that are all but sure to have been there at a sample since the read before.
    pub fn lasting(&self, is_prompt: bool) -> &[LiveFrame] {
        let old = self.old();
        let young = &self.live[old..if is_prompt { self.live.len() } else { self.stable }];
        &self.live[..old + young.iter().take_while(|frame| frame.code.lasts()).count()]
    }

    /// The lasting frames that may be shown above a sampled frame which no chain links to them.
    ///
    /// That is what a sample looks like if a long call began between it and its read. So a young call must
    /// have been in the read before, and above the frame if that has been seen anywhere.
    pub fn around(&self, frame: Option<&LiveFrame>, history: &History, is_prompt: bool) -> &[LiveFrame] {
        let chains = frame.into_iter().flat_map(|frame| history.chains_to(self.tid, frame));
        let agreed = chains.map(|chain| shared(chain, &self.live)).max().unwrap_or(usize::MAX);
        let lasting = self.lasting(is_prompt);
        &lasting[..lasting.len().min(self.stable).min(agreed.max(self.old()))]
    }
}

/// Where the innermost frame is, and where in its code.
fn place(chain: &[LiveFrame]) -> Option<(u64, u32)> {
    chain.last().map(|frame| (frame.address, frame.offset))
}

/// A torn read can pair a caller with the remains of another's callee. Gives the frames from `first` on
/// whose calls are neither known nor named in their callers.
fn doubted_calls(tid: u32, chain: &[LiveFrame], first: usize, history: &History) -> Vec<usize> {
    let is_doubted = |index: &usize| {
        let (caller, callee) = (&chain[index - 1].code, &chain[*index]);
        !callee.is_entry
            && history.offset_of_call(caller, callee).is_none()
            && !caller.mentions(tid, &callee.code)
    };
    (first.max(1)..chain.len()).filter(is_doubted).collect()
}

/// The evaluator is given its thread state and passes it on, so that is among these.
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
    use crate::python::code::Code;

    #[test]
    fn a_call_that_may_have_begun_after_a_sample_is_not_shown_above_it() {
        let [main, first, second, squeeze, unseen] =
            [(1, 100), (2, 200), (3, 200), (4, 300), (5, 300)].map(|(id, address)| {
                let code = Rc::new(Code::lasting(id));
                LiveFrame { address, code, offset: 0, is_entry: false, in_generator: false }
            });
        let (mut thread, mut history) = (Thread::new(1), History::default());
        thread.advance(vec![main.clone(), first, squeeze.clone()], 0);
        history.remember(1, &thread.live, 0);
        let mut after_reads = |count| {
            (0..count).for_each(|_| thread.advance(vec![main.clone(), second.clone()], 0));
            [&squeeze, &unseen].map(|frame| thread.around(Some(frame), &history, true).len())
        };
        assert_eq!([after_reads(1), after_reads(1), after_reads(OLD_READS)], [[1, 1], [1, 2], [2, 2]]);
    }
}
