//! Frames that unwinding and ELF files alone do not give: Python's, generated code's and goroutines'.

mod go;
mod jit;
mod names;
mod pace;
mod python;

use farprof_capture::{LoadedModule, Rewriter, TaskEvent, Tasks, Walked};
use farprof_sys::{clock, procfs};
use farprof_wire::{Flushed, Frame, ModuleId, Note, ResultWriter, SealedChunk, SourceSpan};
use rustix::time::{ClockId, clock_gettime};

use self::go::Go;
use self::jit::Jit;
use self::pace::Pace;
use self::python::{Names, Python};
pub use self::python::{ReportedFrame, ReportedPython};
use farprof_sys::clock::RunClock;

/// The symbolizer and `finalize` have the lower numbers.
const PYTHON_NAMES: u8 = 8;
const JIT_NAMES: u8 = 9;

pub struct Runtimes {
    python: Python,
    jit: Jit,
    go: Go,
    pace: Pace,
    notes: Vec<Note>,
}

impl Runtimes {
    pub fn new(clock: RunClock, keeps_interpreter: bool, writer: &mut ResultWriter) -> Self {
        Self {
            python: Python::new(keeps_interpreter, writer),
            jit: Jit::new(clock, writer),
            go: Go::default(),
            pace: Pace::new(clock),
            notes: Vec::new(),
        }
    }

    /// Takes note of a task event, with its module if it is a mapping.
    pub fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>) {
        match (*event, module) {
            (TaskEvent::Map { pid, mapped }, Some(module)) => {
                self.python.mapped(pid, module, &mut self.notes);
                self.jit.mapped(pid, &mapped, module);
                self.go.mapped(module);
            }
            (TaskEvent::Fork { pid, parent_pid, .. }, _) if pid != parent_pid => {
                self.python.forked(pid, parent_pid);
                self.jit.end_process(pid, &mut self.notes);
            }
            (TaskEvent::Name { pid, exec: true, .. }, _) => {
                self.python.end_process(pid);
                self.jit.end_process(pid, &mut self.notes);
            }
            (TaskEvent::Exit { pid, tid }, _) => self.python.end_thread(pid, tid),
            _ => {}
        }
        if let TaskEvent::Map { pid, .. } | TaskEvent::Fork { pid, .. } = *event
            && self.python.runs_in(pid)
        {
            self.pace.expect();
        }
    }

    pub fn python_names(&mut self) -> &mut Names {
        &mut self.python.names
    }

    /// Whether any stack may need rewriting.
    pub fn are_in_use(&self) -> bool {
        self.python.is_in_use() || self.jit.is_in_use() || self.go.is_in_use()
    }

    /// When to take in samples next, if they come every `period` and some cannot wait for a batch.
    pub fn next_wake(&mut self, now: u64, period: u64) -> u64 {
        self.pace.next_wake(now, period, self.python.is_in_use())
    }

    /// Call it before each flush. Gives what the summary should say.
    pub fn tick(&mut self, tasks: &Tasks, is_last: bool) -> Vec<Note> {
        self.python.tick(tasks, is_last, &mut self.notes);
        self.jit.tick(tasks, is_last, &mut self.notes);
        if self.python.names.book.has_lost_names || self.jit.book.has_lost_names {
            let text = "Some frames of Python or of generated code have no names: over 500,000 places in that code \
                        were sampled, and the oldest were forgotten.";
            self.notes.push(Note { limits_trust: true, text: text.to_owned() });
        }
        std::mem::take(&mut self.notes)
    }

    /// The source of functions that have become hot, each with a module of its process.
    pub fn take_sources(&mut self) -> Vec<(ModuleId, SourceSpan)> {
        std::mem::take(&mut self.python.sources)
    }

    pub fn names(&mut self, flushed: &Flushed) -> Vec<SealedChunk> {
        let mut chunks = self.python.names.book.seal(flushed);
        chunks.extend(self.jit.book.seal(flushed));
        self.python.names.make_room();
        self.jit.make_room();
        chunks
    }
}

impl Rewriter for Runtimes {
    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>) -> bool {
        let Self { python, jit, go, pace, .. } = self;
        // After either of the last two, the frames no longer match the cursors.
        jit.rewrite(walked, frames, pace)
            | (python.rewrite(walked, frames, pace) || go.rewrite(walked, frames, pace))
    }
}

/// When a process started, in seconds since 1970.
fn start_time(pid: u32) -> Option<f64> {
    let ticks: u64 = procfs::stat_field(format!("/proc/{pid}/stat"), 22)?;
    let uptime = clock_gettime(ClockId::Boottime);
    let age = uptime.tv_sec as f64 + uptime.tv_nsec as f64 / 1e9
        - ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some(clock::unix() as f64 / 1e9 - age)
}
