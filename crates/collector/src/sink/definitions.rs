//! The series, labels, threads and stacks that rows refer to.

use std::sync::Arc;

use farprof_capture::{Moment, Unwound};
use farprof_wire::threading::{DOMAIN, FRAME, TASK};
use farprof_wire::{
    Frame, LabelsId, Process, ProcessId, Series, SeriesId, StackEnd, StackId, Thread, ThreadId,
};

use super::Sink;

/// Comes between a task's name and its domain, which no name holds.
pub const DOMAIN_MARK: char = '\0';

/// Knows which task, in the program's own terms, a thread was in a short while ago.
pub trait TaskFinder {
    fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>>;

    /// The same, by a reading of the monotonic clock that the thread took itself.
    fn task_at_own_time(&self, tid: u32, reading: u64) -> Option<Arc<str>>;

    /// The domain of the frame that a process was in.
    fn frame_at(&self, pid: u32, time: u64) -> Option<Arc<str>>;

    /// For a plan that times ITT tasks: those that have ended since the last call, and the open ones.
    fn take_tasks(&self) -> Tasked {
        Tasked::default()
    }
}

#[derive(Debug, Clone)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    /// A key of [`Tasked::names`].
    pub name: u32,
    pub during: std::ops::Range<u64>,
}

#[derive(Default)]
pub struct Tasked {
    pub ended: Vec<Task>,
    pub open: Vec<Task>,
    pub names: rustc_hash::FxHashMap<u32, Arc<str>>,
    pub has_lost: bool,
}

impl Sink {
    /// Sources that ask for the same series share it.
    pub fn add_series(&mut self, series: Series) -> SeriesId {
        if let Some((_, id)) = self.series.iter().find(|(known, _)| *known == series) {
            return *id;
        }
        let id = self.capture.writer.add_series(series.clone());
        self.series.push((series, id));
        id
    }

    /// Defines a frame that is no code, such as `[resident]`.
    pub fn marker(&mut self, name: &str) -> Frame {
        self.capture.marker(name)
    }

    pub fn unsampled_frame(&self) -> Frame {
        self.unsampled
    }

    /// Ids of stacks and labels hold only while this stays the same.
    pub fn segment(&self) -> u32 {
        self.capture.writer.segment()
    }

    /// The stack that is only this frame.
    pub fn bare_stack(&mut self, frame: Frame) -> StackId {
        self.capture.writer.stack(StackEnd::Unstated, &[frame])
    }

    pub fn intern(&mut self, stack: &Unwound) -> StackId {
        self.capture.writer.stack(stack.end, stack.frames.iter().rev())
    }

    pub fn intern_last_stack(&mut self) -> StackId {
        self.capture.intern_last_stack()
    }

    #[inline]
    pub fn push_frame(&mut self, callers: StackId, frame: Frame) -> StackId {
        self.capture.writer.push_frame(callers, frame)
    }

    /// A task may come with its domain, as a [`TaskFinder`] gives it.
    pub fn labels(&mut self, labels: &[(String, String)]) -> LabelsId {
        if let Some(place) = labels.iter().position(|label| label.0 == TASK)
            && let Some((task, domain)) = labels[place].1.split_once(DOMAIN_MARK)
        {
            let both =
                [(TASK, task), (DOMAIN, domain)].map(|(key, value)| (key.to_owned(), value.to_owned()));
            return self.labels(&[&labels[..place], &both, &labels[place + 1..]].concat());
        }
        let id = self.capture.writer.labels(labels);
        if let Some(held) = &mut self.held {
            held.note_labels(self.capture.writer.segment(), id, labels);
        }
        id
    }

    /// The labels of a sample that has just been taken: its task, its frame, and `more`.
    pub fn labels_at(&mut self, at: Moment, more: Option<(&str, String)>) -> LabelsId {
        self.labels_with(at, more.map(|(key, value)| (key.to_owned(), value)))
    }

    pub fn labels_with(&mut self, at: Moment, more: impl IntoIterator<Item = (String, String)>) -> LabelsId {
        let task = self.task_at(at.tid, at.time).map(|task| (TASK, task.to_string()));
        let frame = self.task_finder.as_ref().and_then(|finder| finder.frame_at(at.pid, at.time));
        let labels: Vec<_> = task
            .into_iter()
            .chain(frame.map(|frame| (FRAME, frame.to_string())))
            .map(|(key, value)| (key.to_owned(), value))
            .chain(more)
            .collect();
        self.labels(&labels)
    }

    /// From the first call on, only the processes that it has named are recorded.
    pub fn keep_only(&mut self, pids: &[u32]) {
        self.capture.writer.keep_only(pids);
    }

    pub fn set_editor(&mut self, editor: impl farprof_wire::Editor + 'static) {
        self.capture.writer.set_editor(editor);
    }

    pub fn set_task_finder(&mut self, finder: impl TaskFinder + 'static) {
        self.task_finder = Some(Box::new(finder));
    }

    pub fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>> {
        self.task_finder.as_ref()?.task_at(tid, time)
    }

    pub fn task_at_own_time(&self, tid: u32, reading: u64) -> Option<Arc<str>> {
        self.task_finder.as_ref()?.task_at_own_time(tid, reading)
    }

    pub fn take_tasks(&self) -> Tasked {
        self.task_finder.as_ref().map(|finder| finder.take_tasks()).unwrap_or_default()
    }

    pub fn thread(&mut self, pid: u32, tid: u32) -> ThreadId {
        self.capture.tasks.thread_id(pid, tid, &mut self.capture.writer)
    }

    /// The thread to charge with a figure that is known only for the process.
    pub fn any_thread(&mut self, pid: u32) -> ThreadId {
        self.capture.tasks.any_thread_id(pid, &mut self.capture.writer)
    }
}

/// For sources that keep track of processes themselves, since no task event tells them.
impl Sink {
    pub fn add_process(&mut self, process: Process) -> ProcessId {
        self.capture.writer.add_process(process)
    }

    pub fn add_thread(&mut self, thread: Thread) -> ThreadId {
        self.capture.writer.add_thread(thread)
    }

    pub fn rename_process(&mut self, id: ProcessId, name: String) {
        self.capture.writer.rename_process(id, name);
    }

    pub fn rename_thread(&mut self, id: ThreadId, name: String) {
        self.capture.writer.rename_thread(id, name);
    }

    /// Frees the definition of a process that will have no more rows.
    pub fn forget_process(&mut self, id: ProcessId) {
        self.capture.writer.forget_process(id);
    }

    pub fn forget_thread(&mut self, id: ThreadId) {
        self.capture.writer.forget_thread(id);
    }
}
