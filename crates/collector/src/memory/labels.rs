//! The keys that blocks can be grouped and filtered by.

use std::sync::Arc;

use farprof_wire::LabelsId;
use farprof_wire::memory as names;
use farprof_wire::threading::TASK;
use rustc_hash::FxHashMap;

use crate::sink::Sink;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BlockKind {
    Heap,
    Mapped,
}

/// The power of two that a size is at most.
#[inline]
pub fn size_class(size: u64) -> u8 {
    (64 - (size.max(16) - 1).leading_zeros()) as u8
}

/// An ITT task. Zero is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Task(pub u32);

#[derive(Default)]
pub struct Labels {
    tasks: FxHashMap<Arc<str>, Task>,
    task_names: Vec<Arc<str>>,
    /// The ids are those of this segment.
    segment: u32,
    ids: FxHashMap<(BlockKind, u8, Task), LabelsId>,
}

impl Labels {
    pub fn task(&mut self, name: Option<Arc<str>>) -> Task {
        let Some(name) = name else { return Task::default() };
        *self.tasks.entry(name).or_insert_with_key(|name| {
            self.task_names.push(name.clone());
            Task(self.task_names.len() as u32)
        })
    }

    /// The block's size is at most two to the power of `size_class`.
    pub fn id(&mut self, kind: BlockKind, size_class: u8, task: Task, sink: &mut Sink) -> LabelsId {
        if std::mem::replace(&mut self.segment, sink.segment()) != sink.segment() {
            self.ids.clear();
        }
        *self.ids.entry((kind, size_class, task)).or_insert_with(|| {
            let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][usize::from(size_class / 10)];
            let mut labels = vec![
                (names::KIND.to_owned(), if kind == BlockKind::Heap { "heap" } else { "mmap" }.to_owned()),
                (names::SIZE.to_owned(), format!("up to {} {unit}", 1 << (size_class % 10))),
            ];
            let task = task.0.checked_sub(1).map(|index| self.task_names[index as usize].to_string());
            labels.extend(task.map(|name| (TASK.to_owned(), name)));
            sink.labels(&labels)
        })
    }
}
