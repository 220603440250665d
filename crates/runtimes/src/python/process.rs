//! Gives the Python frames of one process's samples.

use std::ops::Range;
use std::rc::Rc;

use farprof_cpython::ObjectLayout;
use farprof_sys::clock::MILLISECOND;
use rustc_hash::FxHashMap;

use super::activation::{Activation, Rankings};
use super::callers::{Callers, Group, Leaf};
use super::chain::{LiveFrame, group_start, groups};
use super::code::{Code, NO_LINE};
use super::code_cache::CodeCache;
use super::history::History;
use super::objects::Objects;
use super::tasks::{EventLoops, SuspendedTasks};
use super::tenants::Tenants;
use super::thread::Thread;
use crate::names::Interner;
use crate::schedule::PROMPT_NS;

/// A sampled frame this near above a live one is on their thread's stack of frames.
const NEAR_BYTES: u64 = 2 << 10;

/// How many of the innermost live frames are worth searching, to save reading a code object again.
const NEAR_FRAMES: usize = 64;

/// How many of the likeliest locations are searched for a call's instruction.
const CALL_SLOTS: usize = 4;

/// After this long, the code of an outer activation must be known to make a native call.
const STALE_NS: u64 = 3 * MILLISECOND;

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
    tenants: Tenants,
    threads: FxHashMap<u32, Thread>,
    objects: ObjectLayout,
    loops: EventLoops,
    /// The addresses of `_PyRuntime`, and that of the GIL in it once a thread has waited for it.
    pub runtime: Range<u64>,
    pub gil: Option<u64>,
}

impl Process {
    pub fn new(codes: CodeCache, objects: ObjectLayout, runtime: Range<u64>) -> Self {
        let (history, tenants, threads, loops) = Default::default();
        Self { codes, history, tenants, threads, objects, loops, runtime, gil: None }
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.threads.remove(&tid);
        self.loops.end_thread(tid);
    }

    /// From 3.14 on, a thread gives the kernel the start of its name, which must not replace the whole.
    pub fn forget_thread_name(&mut self, tid: u32) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.name = Default::default();
        }
    }

    pub fn thread_with_state(&self, state: u64) -> Option<u32> {
        self.threads.values().find(|thread| thread.state == Some(state)).map(|thread| thread.tid)
    }

    pub fn new_thread_name(&mut self, tid: u32) -> Option<String> {
        self.threads.get_mut(&tid)?.new_name(Objects {
            tid,
            layout: &self.codes.layout,
            offsets: &self.objects,
        })
    }

    pub fn find_event_loops(&mut self) -> &EventLoops {
        for Thread { tid, state, live, .. } in self.threads.values() {
            self.loops.look_at(
                Objects { tid: *tid, layout: &self.codes.layout, offsets: &self.objects },
                *state,
                live,
            );
        }
        &self.loops
    }

    pub fn suspended_tasks(&mut self, pid: u32, now: u64, interner: &mut Interner) -> Vec<SuspendedTasks> {
        self.codes.expire(now);
        self.loops.suspended(pid, &self.objects, &mut self.codes, interner)
    }

    /// The frames of each activation, innermost first. One more group may follow, for those that were cut off.
    pub fn frames(&mut self, sample: &Sample, now: u64, rankings: &mut Rankings) -> Vec<Group> {
        let Self { codes, history, tenants, threads, .. } = self;
        let Sample { tid, activations, .. } = *sample;
        let thread = threads.entry(tid).or_insert_with(|| Thread::new(tid));
        let time = sample.time.unwrap_or(now);
        if thread.read_at <= time {
            codes.expire(now);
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
        let is_stale = now.saturating_sub(time) > STALE_NS;
        let mut leaves = Vec::<Leaf>::with_capacity(activations.len());
        let mut is_in_import = false;
        for (depth, activation) in activations.iter().enumerate().rev() {
            let address = rankings.frame(activation).unwrap_or(0);
            // A module's code is freed after its import, and a function's may soon lie at its address.
            let is_doubtful =
                if depth == 0 { is_in_import && (is_stale || !is_prompt) } else { is_in_import || is_stale };
            let is_sure = !is_doubtful || !codes.layout.is_inlined();
            let is_believed = |frame: &LiveFrame| {
                let is_known = if depth == 0 {
                    !history.calls_to(frame).is_empty()
                } else {
                    history.calls_natively(&frame.code)
                };
                is_sure || is_known || is_in_import && frame.code.is_module
            };
            let frame =
                running(thread, activation, address, rankings, codes, history).filter(is_believed).or_else(
                    || thread.long_running(is_prompt).iter().rfind(|frame| frame.address == address).cloned(),
                );
            is_in_import = frame.as_ref().map_or(is_in_import, |frame| frame.code.runs_module);
            leaves.push(Leaf { activation, address, frame });
        }
        let is_empty = matches!(&leaves[..], [.., outer, inner] if inner.repeats(outer));
        if is_empty {
            leaves.pop();
        } else if let Some(Leaf { address: address @ 1.., frame, .. }) = leaves.last_mut() {
            match frame {
                Some(frame) => tenants.sampled(*address, &frame.code),
                // Only the interpreter's own code pushes and pops frames.
                None if activations[0].is_in_library => {}
                None => *frame = tenant(thread, *address, tenants, codes),
            }
        }
        let outermost = leaves[0].frame.clone();
        let mut found = if codes.layout.is_inlined() {
            Callers { thread, history, codes, is_prompt, is_complete }.of(&leaves)
        } else {
            leaves.into_iter().map(|leaf| vec![leaf.frame]).collect()
        };
        found.extend(is_empty.then(Vec::new));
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
    let first = outermost.and_then(|leaf| thread.live.iter().position(|frame| frame.is_same_call(&leaf)));
    let (long_running, start) =
        (thread.long_running(is_prompt), first.map(|first| group_start(&thread.live[..=first])));
    // A frame that has so many callees is still the same call a moment later.
    let lasting =
        &thread.live[..if is_prompt { thread.live.len() } else { thread.unbroken().max(long_running.len()) }];
    match start.and_then(|start| lasting.get(..start)) {
        Some(outer) => known(outer),
        None if start.is_none() && long_running.last().is_some_and(is_sampled) => vec![None],
        None => [vec![None], known(long_running)].concat(),
    }
}

/// The frame that the sample shows an activation to be running.
fn running(
    thread: &mut Thread,
    activation: &Activation,
    address: u64,
    rankings: &Rankings,
    codes: &mut CodeCache,
    history: &History,
) -> Option<LiveFrame> {
    // If the code turns out to have been replaced, the second try finds the new one.
    let (code, offset) = (0..2).find_map(|_| {
        let (code, offset) = if codes.layout.is_inlined() {
            inlined_position(thread, activation, address, rankings, codes, history)?
        } else {
            own_position(thread, activation, address, rankings, codes)?
        };
        let is_live = thread.live.iter().rev().take(NEAR_FRAMES).any(|frame| frame.runs(&code));
        (is_live || codes.is_current(thread.tid, &code)).then_some((code, offset))
    })?;
    Some(frame_at(thread, address, code, offset))
}

/// The frame at `address`, if its sole tenant's code is still there.
fn tenant(thread: &mut Thread, address: u64, tenants: &Tenants, codes: &mut CodeCache) -> Option<LiveFrame> {
    let sole = tenants.sole(address)?;
    let code = thread.code_of_frame(address, codes).filter(|code| Rc::ptr_eq(code, sole))?;
    Some(frame_at(thread, address, code, NO_LINE))
}

fn frame_at(thread: &Thread, address: u64, code: Rc<Code>, offset: u32) -> LiveFrame {
    let is_near = |frame: &LiveFrame| !frame.in_generator && address.wrapping_sub(frame.address) < NEAR_BYTES;
    let in_generator = code.is_generator && !thread.live.iter().any(is_near);
    LiveFrame { address, code, offset, is_entry: false, in_generator }
}

/// Up to 3.10. The stack may hold the instruction, bytecode and code of an earlier call, all in agreement.
/// But a function keeps its frame from one call to the next, so the frame tells which code is meant.
fn own_position(
    thread: &mut Thread,
    activation: &Activation,
    address: u64,
    rankings: &Rankings,
    codes: &mut CodeCache,
) -> Option<(Rc<Code>, u32)> {
    let framed = thread.code_of_frame(address, codes).filter(|code| activation.words.contains(&code.address));
    let is_framed = |code: &Rc<Code>, _| framed.as_ref().is_some_and(|framed| Rc::ptr_eq(code, framed));
    if let Some(position) = rankings.position(activation, codes, is_framed) {
        return Some(position);
    }
    // The frame has gone to another function. No read may ever have shown this one, so look for its code.
    for word in activation.words.iter().filter(|word| word.is_multiple_of(16)) {
        codes.at(thread.tid, *word);
    }
    let (code, offset) = rankings.position(activation, codes, |_, _| true)?;
    let is_rival =
        |other: &Rc<Code>, _| !Rc::ptr_eq(other, &code) && activation.words.contains(&other.address);
    rankings.position(activation, codes, is_rival).is_none().then_some((code, offset))
}

/// From 3.11 on. An instruction in an unlikely place counts only if its code has been seen at the frame's address.
fn inlined_position(
    thread: &mut Thread,
    activation: &Activation,
    address: u64,
    rankings: &Rankings,
    codes: &mut CodeCache,
    history: &History,
) -> Option<(Rc<Code>, u32)> {
    // No read may ever have shown a brief function, so look for its code object.
    if let Some(likeliest) = rankings.instructions(activation).next()
        && codes.holding(likeliest).is_none()
        && codes.is_worth_finding(likeliest)
    {
        let framed = thread.code_of_frame(address, codes);
        if framed.and_then(|code| codes.offset_in(thread.tid, &code, likeliest)).is_none() {
            codes.find_near(thread.tid, likeliest);
        }
    }
    let position = rankings.position(activation, codes, |code, is_likely| {
        let is_there = |frame: &LiveFrame| frame.runs(code) && frame.address == address;
        is_likely || thread.live.iter().any(is_there) || history.has_seen(address, code)
    });
    if position.is_some() || !activation.is_in_library || codes.layout.minor != 11 {
        return position;
    }
    // Each kind of call keeps its instruction in its own slot. 3.11 keeps the bytecode's start too, which confirms it.
    for word in rankings.instructions(activation).take(CALL_SLOTS) {
        if codes.holding(word).is_none() && codes.is_worth_finding(word) {
            codes.find_near(thread.tid, word);
        }
    }
    rankings.position(activation, codes, |code, _| activation.words.contains(&code.bytecode.start))
}
