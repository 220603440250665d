//! Puts the Python frames that the shim reports into its native stacks.

use farprof_runtimes::python::{ReportedFrame, ReportedPython};
use farprof_shm::Record;
use farprof_shm::heap::MAX_FRAMES;
use farprof_wire::StackEnd;
use rustc_hash::FxHashMap;

use super::stacks::{Node, Stacks};
use crate::sink::Sink;

/// Stands for a list of Python frames. Zero is the empty one.
type Chain = u32;

/// One thread's frames, outermost first, and the chain up to each.
#[derive(Default)]
pub struct PythonThread {
    frames: Vec<ReportedFrame>,
    chains: Vec<Chain>,
}

pub struct Python {
    interpreter: ReportedPython,
    chains: FxHashMap<(Chain, ReportedFrame), Chain>,
    interleaved: FxHashMap<(Node, Chain), Node>,
}

impl Python {
    pub fn new(interpreter: ReportedPython) -> Self {
        Self { interpreter, chains: FxHashMap::default(), interleaved: FxHashMap::default() }
    }

    /// Takes a record of the kind `PYTHON`.
    pub fn change(&mut self, record: Record, pid: u32, thread: &mut PythonThread, sink: &Sink) {
        let (kept, mut runtimes) = ((record.word(0) as usize).min(MAX_FRAMES), sink.runtimes());
        thread.frames.truncate(kept);
        thread.chains.truncate(kept);
        for first in (1..record.words).step_by(3) {
            let words = [record.word(first), record.word(first + 1), record.word(first + 2)];
            let frame = self.interpreter.frame(pid, words, &mut runtimes);
            let (callers, new) = (thread.chains.last().copied().unwrap_or(0), self.chains.len() as Chain + 1);
            thread.frames.push(frame);
            thread.chains.push(*self.chains.entry((callers, frame)).or_insert(new));
        }
    }

    #[inline]
    pub fn interleave(&mut self, native: Node, thread: &PythonThread, stacks: &mut Stacks) -> Node {
        *self.interleaved.entry((native, thread.chains.last().copied().unwrap_or(0))).or_insert_with(|| {
            let (mut node, frames) = stacks.frames(native);
            let is_complete = node == Node::root(StackEnd::Complete);
            self.interpreter
                .interleave(&frames, &thread.frames, is_complete, |frame| node = stacks.push(node, frame));
            node
        })
    }
}
