//! Gives the Python frames of one process's samples.

use rustc_hash::FxHashMap;

use super::activation::{Activation, Rankings};
use super::callers::{Callers, Group, Leaf};
use super::chain::{LiveFrame, group_start, groups};
use super::code_cache::CodeCache;
use super::history::History;
use super::thread::Thread;
use crate::schedule::PROMPT_NS;

/// A sampled frame this near above a live one is on their thread's stack of frames.
const NEAR_BYTES: u64 = 2 << 10;

pub struct Sample<'a> {
    pub tid: u32,
    /// When it was taken. `None` for a thread that holds still.
    pub time: Option<u64>,
    /// Innermost first.
    pub activations: &'a [Activation],
    /// Whether there are no more of them further out.
    pub is_complete: bool,
}

pub struct Process {
    codes: CodeCache,
    history: History,
    threads: FxHashMap<u32, Thread>,
}

impl Process {
    pub fn new(codes: CodeCache) -> Self {
        Self { codes, history: History::default(), threads: FxHashMap::default() }
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// The frames of each activation, innermost first. One more group may follow, for those that were cut off.
    pub fn frames(&mut self, sample: &Sample, now: u64, rankings: &mut Rankings) -> Vec<Group> {
        let Self { codes, history, threads } = self;
        let Sample { tid, activations, .. } = *sample;
        let thread = threads.entry(tid).or_insert_with(|| Thread::new(tid));
        let time = sample.time.unwrap_or(now);
        if thread.read_at <= time {
            codes.expire();
            thread.read(now, sample.time.is_none(), activations, codes, history);
        }
        if sample.time.is_none() && groups(&thread.live).count() == activations.len() {
            return groups(&thread.live).rev().map(known).collect();
        }
        // Interrupted activations and those in a call are ranked apart, and only the first can be interrupted.
        for activation in activations.iter().take(2) {
            rankings.learn(activation, codes, &thread.live);
        }

        let (is_prompt, is_complete) = (thread.read_at.saturating_sub(time) < PROMPT_NS, sample.is_complete);
        let leaf = |activation| {
            let address = rankings.frame(activation).unwrap_or(0);
            let long_running =
                || thread.long_running(is_prompt).iter().rfind(|frame| frame.address == address).cloned();
            Leaf {
                activation,
                address,
                frame: running(thread, activation, address, rankings, codes).or_else(long_running),
            }
        };
        let leaves: Vec<_> = activations.iter().rev().map(leaf).collect();
        let outermost = leaves[0].frame.clone();
        let mut found = if codes.layout.is_inlined() {
            Callers { thread, history, codes, is_prompt, is_complete }.of(&leaves)
        } else {
            leaves.into_iter().map(|leaf| vec![leaf.frame]).collect()
        };
        found.reverse();
        if !is_complete {
            found.push(cut_off(thread, activations, outermost, is_prompt));
        }
        found
    }
}

fn known(frames: &[LiveFrame]) -> Group {
    frames.iter().rev().cloned().map(Some).collect()
}

/// For a sample whose stack is cut: the frames beyond its outermost activation that were surely there.
fn cut_off(
    thread: &Thread,
    activations: &[Activation],
    outermost: Option<LiveFrame>,
    is_prompt: bool,
) -> Group {
    let is_sampled =
        |frame: &LiveFrame| activations.iter().any(|activation| activation.words.contains(&frame.address));
    let first = outermost
        .and_then(|leaf| thread.live.iter().position(|frame| frame.runs(&leaf.code) && is_sampled(frame)));
    let (long_running, start) =
        (thread.long_running(is_prompt), first.map(|first| group_start(&thread.live[..=first])));
    match start.and_then(|start| long_running.get(..start)) {
        Some(outer) => known(outer),
        None if start.is_none() && long_running.last().is_some_and(is_sampled) => vec![None],
        None => [vec![None], known(long_running)].concat(),
    }
}

/// The frame that the sample shows an activation to be running.
fn running(
    thread: &Thread,
    activation: &Activation,
    address: u64,
    rankings: &Rankings,
    codes: &mut CodeCache,
) -> Option<LiveFrame> {
    let (tid, words) = (thread.tid, &activation.words);
    // No read may ever have shown a brief function, so look for its code object from the sample's words.
    if !codes.layout.is_inlined() {
        if rankings.position(activation, codes).is_none_or(|(code, _)| !words.contains(&code.address)) {
            for word in words.iter().filter(|word| word.is_multiple_of(16)) {
                codes.at(tid, *word);
            }
        }
    } else if let Some(likeliest) = rankings.instruction(activation)
        && codes.holding(likeliest).is_none()
    {
        codes.find_near(tid, likeliest);
    }
    // If the code turns out to have been replaced, the second try finds the new one.
    let (code, offset) = (0..2).find_map(|_| {
        let (code, offset) = rankings.position(activation, codes)?;
        let is_live = thread.live.iter().any(|frame| frame.runs(&code));
        (is_live || codes.is_current(tid, &code)).then_some((code, offset))
    })?;
    let is_near = |frame: &LiveFrame| !frame.in_generator && address.wrapping_sub(frame.address) < NEAR_BYTES;
    let in_generator = code.is_generator && !thread.live.iter().any(is_near);
    Some(LiveFrame { address, code, offset, is_entry: false, in_generator })
}
