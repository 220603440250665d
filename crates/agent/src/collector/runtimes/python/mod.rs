//! Puts CPython's frames in place of its interpreter's, without pausing it.
//!
//! Invariant: a Python frame is shown only if the sample points to it or to a frame that it called.

mod chain;
mod code;
mod evidence;
mod interpreter;
mod lines;
mod reported;
mod thread;

use farprof_capture::{LoadedModule, Tasks, Walked};
use farprof_sys::clock;
use farprof_wire::{Frame, ModuleId, ModuleKind, Note, ResultWriter, SourceSpan};
use rustc_hash::FxHashMap;

use self::code::Codes;
pub use self::code::Names;
use self::evidence::{Ranking, Recovery};
use self::interpreter::Interpreter;
pub use self::reported::{ReportedFrame, ReportedPython};
use self::thread::{Sampled, Thread};
use super::names::NameBook;
use super::{PYTHON_NAMES, start_time};
use crate::collector::{MILLISECOND, SECOND};

const UNKNOWN: &str = "[unknown Python]";
/// How long the kernel may take to write a sample.
const WRITE_NS: u64 = 10_000;
/// After this many periods with no sample on a CPU, the time of its next is not known.
const PERIODS_IN_STEP: u64 = 2;
/// Processes that have been idle for this long are looked in on less often.
const IDLE_AFTER: u64 = 2 * SECOND;
const IDLE_INTERVAL: u64 = 20 * MILLISECOND;
/// The share of stacks with unknown frames from which the summary explains them.
const NOTABLE_UNKNOWN: f64 = 0.02;
/// A function is hot with this many samples, and one in `HOT_SHARE` of all so far.
const HOT_SAMPLES: u64 = 5;
const HOT_SHARE: u64 = 200;

struct Process {
    interpreter: ModuleId,
    /// Made at its first sample, which tells where the interpreter is loaded.
    codes: Option<Codes>,
    threads: FxHashMap<u32, Thread>,
}

struct Binary {
    interpreter: Interpreter,
    /// For activations that are in a call, and for those that were interrupted.
    rankings: [Ranking; 2],
}

pub struct Python {
    pub names: Names,
    pub sources: Vec<(ModuleId, SourceSpan)>,
    keeps_interpreter: bool,
    /// Every module that has been looked at.
    modules: FxHashMap<ModuleId, Option<Box<Binary>>>,
    processes: FxHashMap<u32, Process>,
    recovery: Recovery,
    /// The time of each busy CPU's last sample.
    last_samples: FxHashMap<u32, u64>,
    time_zero: u64,
    last_active: u64,
    stacks: u64,
    unknown_stacks: u64,
    /// Whether any thread's frames could be read.
    has_read: bool,
}

impl Python {
    pub fn new(time_zero: u64, keeps_interpreter: bool, writer: &mut ResultWriter) -> Self {
        let book = NameBook::new(ModuleKind::Named, "[python]", UNKNOWN, PYTHON_NAMES, writer);
        Self {
            names: Names { book, frames: FxHashMap::default() },
            sources: Vec::new(),
            keeps_interpreter,
            modules: FxHashMap::default(),
            processes: FxHashMap::default(),
            recovery: Recovery::default(),
            last_samples: FxHashMap::default(),
            time_zero,
            last_active: 0,
            stacks: 0,
            unknown_stacks: 0,
            has_read: false,
        }
    }

    pub fn is_in_use(&self) -> bool {
        !self.processes.is_empty()
    }

    pub fn mapped(&mut self, pid: u32, module: &LoadedModule, notes: &mut Vec<Note>) {
        let known = self.modules.entry(module.id).or_insert_with(|| {
            let recognised = Interpreter::recognise(module)?;
            let interpreter =
                recognised.map_err(|text| notes.push(Note { limits_trust: false, text })).ok()?;
            Some(Box::new(Binary { interpreter, rankings: Default::default() }))
        });
        if known.is_some() && !self.processes.contains_key(&pid) {
            self.start_process(pid, module.id);
        }
    }

    fn start_process(&mut self, pid: u32, interpreter: ModuleId) {
        self.processes.insert(pid, Process { interpreter, codes: None, threads: FxHashMap::default() });
        self.last_active = clock::monotonic() - self.time_zero;
    }

    pub fn forked(&mut self, pid: u32, parent_pid: u32) {
        match self.processes.get(&parent_pid) {
            Some(parent) => self.start_process(pid, parent.interpreter),
            None => self.end_process(pid),
        }
    }

    pub fn end_process(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    pub fn end_thread(&mut self, pid: u32, tid: u32) {
        self.processes.get_mut(&pid).map(|process| process.threads.remove(&tid));
    }

    /// A busy thread's samples are a period apart, so a timer can stand in for a wake-up that
    /// every other program would have to pay for.
    pub fn next_wake(&mut self, now: u64, period: u64) -> u64 {
        if !self.is_in_use() {
            return u64::MAX;
        }
        self.last_samples.retain(|_, last| now.saturating_sub(*last) < PERIODS_IN_STEP * period);
        let due = self.last_samples.values().map(|last| {
            let written = last + WRITE_NS;
            written + (now.saturating_sub(written) / period + 1) * period
        });
        let is_idle = now.saturating_sub(self.last_active) > IDLE_AFTER;
        due.min().unwrap_or(now + if is_idle { IDLE_INTERVAL } else { period.min(2 * MILLISECOND) })
    }

    pub fn tick(&mut self, tasks: &Tasks, is_last: bool, notes: &mut Vec<Note>) {
        self.processes.retain(|pid, _| tasks.is_alive(*pid));
        let share = self.unknown_stacks as f64 / self.stacks as f64;
        if is_last && share >= NOTABLE_UNKNOWN {
            let why = if self.has_read {
                "those calls had returned before they could be read"
            } else {
                "the process had ended, or this user may not read its memory. Add --sudo, or have farprof launch it"
            };
            let percent = (share * 100.0).round() as u32;
            notes.push(Note {
                limits_trust: !self.has_read,
                text: format!("{percent}% of Python stacks have {UNKNOWN} frames: {why}."),
            });
        }
    }

    pub fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>) -> bool {
        let Some(process) = self.processes.get_mut(&walked.at.pid) else { return false };
        let module = process.interpreter;
        let Some(Some(known)) = self.modules.get_mut(&module) else { return false };
        let Binary { interpreter, rankings } = &mut **known;
        let (at, now) = (walked.at, clock::monotonic() - self.time_zero);
        if !walked.is_still {
            self.last_samples.insert(at.cpu, at.time);
            self.last_active = now;
        }

        let first_user = frames.len() - walked.cursors.len();
        let evaluates = |frame: &Frame| frame.module == module && interpreter.evaluates(frame.address);
        let activations = self.recovery.activations(walked, &frames[first_user..], evaluates);
        let Some(outermost) = activations.last().map(|activation| activation.index) else { return false };
        let native = frames.split_off(first_user);
        let codes = process.codes.get_or_insert_with(|| {
            let bias = walked.cursors[outermost].address().wrapping_sub(native[outermost].address);
            interpreter.codes(bias)
        });
        let thread = process.threads.entry(at.tid).or_default();
        if walked.is_still || !thread.has_read_since(at.time) {
            thread.read(at.tid, now, &activations, codes);
        }
        let innermost = &activations[0];
        rankings[usize::from(innermost.interrupted)].learn(&innermost.words, codes);

        let sample = Sampled { tid: at.tid, time: if walked.is_still { now } else { at.time } };
        let groups =
            walked.is_still.then(|| thread.still_frames(&activations)).flatten().unwrap_or_else(|| {
                let depths = (0..activations.len()).rev().map(|depth| walked.is_complete.then_some(depth));
                let of = |(activation, depth): (&evidence::Activation, _)| {
                    thread.frames(
                        &sample,
                        activation,
                        depth,
                        &rankings[usize::from(activation.interrupted)],
                        codes,
                    )
                };
                activations.iter().zip(depths).map(of).collect()
            });
        self.stacks += 1;
        self.unknown_stacks += u64::from(groups.iter().flatten().any(Option::is_none));
        self.has_read |= groups.iter().flatten().any(Option::is_some);
        if let Some((leaf, _)) = groups.iter().flatten().flatten().next()
            && let Some(span) = leaf.count(HOT_SAMPLES.max(self.stacks / HOT_SHARE))
        {
            let built = start_time(at.pid).map(|seconds| seconds as u64 + 1);
            self.sources.push((module, SourceSpan { built, ..span }));
        }

        let mut groups = activations.iter().zip(groups).peekable();
        for (index, frame) in native.into_iter().enumerate() {
            if let Some((_, group)) = groups.next_if(|(activation, _)| activation.index == index) {
                frames.extend(group.into_iter().filter_map(|position| match position {
                    Some((code, offset)) => code.frame(offset, &mut self.names),
                    None => Some(self.names.book.unknown()),
                }));
            } else if frame.module != module || index > outermost || self.keeps_interpreter {
                frames.push(frame);
            }
        }
        true
    }
}
