//! Lets one source amend the samples of all the others, as they are written.

use super::ResultWriter;
use crate::{Frame, LabelsId, Module, ModuleId, Sample, Series, SeriesId, StackEnd, StackId, ThreadId};

pub trait Editor: Send + Sync {
    /// Takes a sample in place of `writer`, and gives that what it should have. Those are not edited again.
    fn edit(&mut self, series: SeriesId, sample: Sample, values: &[u64], writer: &mut ResultWriter);
}

impl ResultWriter {
    pub fn set_editor(&mut self, editor: impl Editor + 'static) {
        self.editor = Some(Box::new(editor));
    }

    pub fn module(&self, id: ModuleId) -> Option<&Module> {
        self.modules.entries.get(&id).map(|entry| &entry.0)
    }

    pub fn series(&self, id: SeriesId) -> Option<&Series> {
        self.series.entries.get(&id).map(|entry| &entry.0)
    }

    pub fn pid_and_tid(&self, id: ThreadId) -> Option<(u32, u32)> {
        let thread = &self.threads.entries.get(&id)?.0;
        Some((self.processes.entries.get(&thread.process)?.0.pid, thread.tid))
    }

    /// Puts a stack's frames in `frames`, outermost first.
    pub fn read_stack(&self, mut stack: StackId, frames: &mut Vec<Frame>) -> StackEnd {
        frames.clear();
        while let Some(frame) = self.stacks.leaf_of(stack) {
            frames.push(frame);
            stack = self.stacks.parents[(stack.0 - StackEnd::ROOTS) as usize];
        }
        frames.reverse();
        StackEnd::of_root(stack).unwrap_or(StackEnd::Unstated)
    }

    pub fn read_labels(&self, id: LabelsId) -> &[(String, String)] {
        self.labels_by_id.get((id.0 as usize).wrapping_sub(1)).map_or(&[], Vec::as_slice)
    }
}
