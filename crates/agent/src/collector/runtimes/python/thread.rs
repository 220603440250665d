//! Fits a thread's Python frames to its samples.
//!
//! The sample gives each activation's innermost Python frame. From 3.11 on an activation also runs
//! that frame's callers, which only a read of the live thread shows. They are taken from
//!
//! - the read that follows the sample, if that frame is still there and the read came at once;
//! - else an earlier read of that frame, if its callers are still there or have always been the same;
//! - else the live frame just below it, if that is of the function that was last seen to call it;
//! - else only as far as the reads before and after the sample agree. The rest is unknown.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::chain::{LiveFrame, callers, is_thread_state, read_chain, shared};
use super::code::{Code, Codes};
use super::evidence::{Activation, Ranking};

/// A read this soon after a sample needs no other to agree with it.
const PROMPT_NS: u64 = 300_000;
/// How many reads must agree on a frame's callers, doubled for each time that they changed.
const AGREEING_READS: u32 = 2;
const MAX_CHANGES: u32 = 16;
/// A frame that this many reads in a row have shown was there between them too.
const LASTING_READS: u8 = 32;
const REMEMBERED_A_READ: usize = 32;
const MAX_REMEMBERED_FRAMES: usize = 1 << 17;
/// Stands for any frame of a code object.
const ANYWHERE: u64 = 0;
const STATE_CANDIDATES: usize = 64;
/// The most reads that are skipped between searches for a thread state that is not found.
const MAX_SEARCH_GAP: u32 = 64;

/// A code object with an offset in it. `None` stands for any number of unknown frames.
pub type Position = Option<(Rc<Code>, u32)>;

/// The last read that showed a frame.
struct Sighting {
    chain: Rc<[LiveFrame]>,
    index: usize,
    agreeing: u32,
    changes: u32,
}

impl Sighting {
    fn callers(&self) -> &[LiveFrame] {
        callers(&self.chain, self.index)
    }

    fn is_settled(&self) -> bool {
        self.agreeing >= AGREEING_READS << self.changes
    }
}

#[derive(Default)]
pub struct Thread {
    state: Option<u64>,
    misfits: u32,
    live: Rc<[LiveFrame]>,
    read_at: u64,
    /// How many of the live frames the read before also had.
    stable: usize,
    /// How many reads in a row have had each.
    ages: Vec<u8>,
    /// From the reads before the last, by the addresses of the frame and its code.
    sightings: FxHashMap<(u64, u64), Sighting>,
    remembered_frames: usize,
}

fn is_same_chain(one: &[LiveFrame], other: &[LiveFrame]) -> bool {
    one.len() == other.len() && shared(one, other) == one.len()
}

fn positions(frames: &[LiveFrame]) -> impl Iterator<Item = Position> {
    frames.iter().rev().map(|frame| Some((frame.code.clone(), frame.offset)))
}

impl Thread {
    pub fn has_read_since(&self, time: u64) -> bool {
        self.read_at > time
    }

    pub fn read(&mut self, tid: u32, now: u64, activations: &[Activation], codes: &mut Codes) {
        let holds = |address| activations.iter().any(|activation| activation.words.contains(&address));
        let fits = |chain: &Vec<LiveFrame>| chain.iter().any(|frame| holds(frame.address));
        // A thread can give up its state, and another take its place. A read that fails was torn.
        let mut chain = self.state.and_then(|state| {
            let chain = (0..2).find_map(|_| read_chain(tid, state, codes, &self.live));
            chain.filter(|chain| holds(state) || fits(chain))
        });
        self.misfits = if chain.is_some() { 0 } else { self.misfits + 1 };
        if self.misfits.is_power_of_two() || self.misfits % MAX_SEARCH_GAP == 1 {
            let mut states = frequent_words(activations).filter(|word| is_thread_state(tid, *word));
            let found =
                states.find_map(|state| Some((state, read_chain(tid, state, codes, &[]).filter(fits)?)));
            if let Some((state, found)) = found {
                (self.state, chain) = (Some(state), Some(found));
            }
        }
        let chain = chain.unwrap_or_default();
        if codes.layout.is_inlined() {
            self.remember_live();
        }
        (self.stable, self.read_at) = (shared(&self.live, &chain), now);
        self.ages.truncate(self.stable);
        self.ages.resize(chain.len(), 0);
        self.ages.iter_mut().for_each(|age| *age = age.saturating_add(1));
        self.live = chain.into();
    }

    fn remember_live(&mut self) {
        if self.remembered_frames > MAX_REMEMBERED_FRAMES {
            (self.sightings, self.remembered_frames) = Default::default();
        }
        let known = self.sightings.len();
        // Stable frames further out have been counted already.
        let first = self.stable.saturating_sub(1).max(self.live.len().saturating_sub(REMEMBERED_A_READ));
        for (index, frame) in self.live.iter().enumerate().skip(first) {
            for address in [frame.address, ANYWHERE] {
                let first = || Sighting { chain: self.live.clone(), index, agreeing: 0, changes: 0 };
                let seen = self.sightings.entry((address, frame.code.address)).or_insert_with(first);
                if !is_same_chain(seen.callers(), callers(&self.live, index)) {
                    (seen.agreeing, seen.changes) = (0, MAX_CHANGES.min(seen.changes + 1));
                }
                (seen.chain, seen.index, seen.agreeing) =
                    (self.live.clone(), index, seen.agreeing.saturating_add(1));
            }
        }
        self.remembered_frames += if self.sightings.len() > known { self.live.len() } else { 0 };
    }

    /// The frames of each activation of a thread that holds still, innermost first, if they fit.
    pub fn still_frames(&self, activations: &[Activation]) -> Option<Vec<Vec<Position>>> {
        let groups = self.live.chunk_by(|_, callee| !callee.is_entry).rev();
        (groups.clone().count() == activations.len())
            .then(|| groups.map(|group| positions(group).collect()).collect())
    }

    /// The frames of an activation, innermost first. `depth` counts the activations outside it.
    pub fn frames(
        &self,
        sample: &Sampled,
        activation: &Activation,
        depth: Option<usize>,
        ranking: &Ranking,
        codes: &mut Codes,
    ) -> Vec<Position> {
        let words = &activation.words[..];
        let leaf = self.leaf(sample.tid, words, ranking, codes);
        let mut frames = vec![leaf.clone()];
        if !codes.layout.is_inlined() {
            return frames;
        }
        let is_prompt = self.read_at.saturating_sub(sample.time) < PROMPT_NS;
        if let Some((code, _)) = &leaf {
            if let Some(callers) = self.callers(code, words, is_prompt) {
                frames.extend(positions(callers));
                return frames;
            }
            if let Some((caller, offset)) = self.usual_caller(code, words, is_prompt) {
                frames.push(Some((self.live[caller].code.clone(), offset)));
                frames.extend(positions(callers(&self.live, caller)));
                return frames;
            }
            frames.push(None);
        }
        let mut groups = self.live[..self.stable].chunk_by(|_, callee| !callee.is_entry);
        let group = depth.and_then(|depth| groups.nth(depth)).unwrap_or_default();
        let lasting = &self.live[..self.ages.partition_point(|age| *age >= LASTING_READS)];
        // A frame at an address that the sample holds may be one that has taken the leaf's place.
        let is_outer = |frame: &&LiveFrame| {
            let is_leaf = leaf.as_ref().is_some_and(|(code, _)| Rc::ptr_eq(code, &frame.code));
            !words.contains(&frame.address) || !is_leaf && lasting.iter().any(|old| old.is_same_call(frame))
        };
        let outer = group.iter().take_while(is_outer).count();
        frames.extend(positions(&group[..outer]));
        frames
    }

    fn leaf(&self, tid: u32, words: &[u64], ranking: &Ranking, codes: &mut Codes) -> Position {
        // A brief function may have ended before every read so far.
        if !codes.layout.is_inlined() {
            if ranking.position(words, codes).is_none_or(|(code, _)| !words.contains(&code.address)) {
                words.iter().filter(|word| word.is_multiple_of(16)).for_each(|code| _ = codes.at(tid, *code));
            }
        } else if let Some(likeliest) = ranking.likeliest(words).filter(|word| codes.holding(*word).is_none())
        {
            codes.look_around(tid, likeliest);
        }
        (0..2).find_map(|_| {
            let (code, offset) = ranking.position(words, codes)?;
            let is_live = self.live.iter().any(|frame| Rc::ptr_eq(&frame.code, &code));
            (is_live || codes.is_current(tid, &code)).then_some((code, offset))
        })
    }

    fn sighting(&self, address: u64, code: &Rc<Code>) -> Option<&Sighting> {
        self.sightings
            .get(&(address, code.address))
            .filter(|seen| Rc::ptr_eq(&seen.chain[seen.index].code, code))
    }

    fn callers(&self, code: &Rc<Code>, words: &[u64], is_prompt: bool) -> Option<&[LiveFrame]> {
        let calls: Vec<usize> =
            (0..self.live.len()).filter(|index| Rc::ptr_eq(&self.live[*index].code, code)).collect();
        let found = words.iter().filter(|word| **word != 0).find_map(|word| {
            let now = calls.iter().copied().find(|index| self.live[*index].address == *word);
            let before = self.sighting(*word, code);
            (now.is_some() || before.is_some()).then_some((now, before))
        });
        match found {
            Some((Some(index), before)) => {
                let found = callers(&self.live, index);
                let agrees = before.is_some_and(|seen| is_same_chain(seen.callers(), found));
                (is_prompt || agrees || found.is_empty() || index <= self.stable).then_some(found)
            }
            Some((None, Some(seen)))
                if seen.is_settled() || shared(&seen.chain, &self.live) >= seen.index =>
            {
                Some(seen.callers())
            }
            // Native code may be all that ever calls it, as is usual for a generator.
            _ => self
                .sighting(ANYWHERE, code)
                .filter(|seen| seen.is_settled())
                .map(Sighting::callers)
                .filter(|callers| callers.is_empty()),
        }
    }

    /// The live frame that lies right below the sample's, if it is of the code that last called
    /// `code`. Gives its index, and the offset of that call.
    fn usual_caller(&self, code: &Rc<Code>, words: &[u64], is_prompt: bool) -> Option<(usize, u32)> {
        let seen = self.sighting(ANYWHERE, code)?;
        let caller = seen.callers().last()?;
        let size = seen.chain[seen.index].address.wrapping_sub(caller.address);
        let trusted = &self.live[..if is_prompt { self.live.len() } else { self.stable }];
        let is_below = |frame: &LiveFrame| {
            Rc::ptr_eq(&frame.code, &caller.code) && words.contains(&frame.address.wrapping_add(size))
        };
        Some((trusted.iter().rposition(is_below)?, caller.offset))
    }
}

/// Which thread a sample is of, and when.
pub struct Sampled {
    pub tid: u32,
    pub time: u64,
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
