//! Lists asyncio's tasks, and reads the chain of awaits of those that are suspended.
//!
//! A task's own layout is private to its module, so its coroutine is found by its type.

use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::Runtimes;
use super::chain::LiveFrame;
use super::code_cache::CodeCache;
use super::objects::Objects;
use crate::memory::{read, read_vec, word_at};
use crate::names::Interner;

/// With more tasks than this, each reading takes a random choice of them.
const READ_TASKS: usize = 128;
const MAX_TASKS: usize = 1 << 17;
const MAX_AWAITS: usize = 256;
/// A task's coroutine is within this many bytes of its start.
const TASK_BYTES: u64 = 192;
/// From 3.14 on: a task's coroutine, name and context come just before its link in the list of tasks.
const COROUTINE_TO_LINK: u64 = 24;
/// The head of that list is within this many bytes of the start of the thread's state.
const STATE_BYTES: u64 = 1536;
const MAX_TYPES: usize = 1 << 12;

/// Tasks that are suspended in the same chain of awaits.
pub struct SuspendedTasks {
    pub pid: u32,
    /// The thread of their event loop.
    pub tid: u32,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// It is a fraction where only some tasks were read.
    pub count: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaitable {
    Coroutine,
    Generator,
    /// Its first field is the coroutine or asynchronous generator that it drives.
    Wrapper,
    Other,
}

/// Where an event loop's tasks are listed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    /// One set of weak references has those of all threads.
    WeakSet(u64),
    /// The head of the thread's own list.
    Linked(u64),
}

#[derive(Default)]
pub struct EventLoops {
    /// By thread.
    lists: FxHashMap<u32, List>,
    types: FxHashMap<u64, Awaitable>,
    /// Where the last task had its coroutine.
    coroutine_offset: usize,
}

impl EventLoops {
    /// Takes the frames of a thread, and finds its tasks if it runs an event loop.
    pub fn look_at(&mut self, objects: Objects, state: Option<u64>, live: &[LiveFrame]) {
        let Some(frame) = live.iter().find(|frame| frame.code.runs_event_loop) else { return };
        if !self.lists.contains_key(&objects.tid) {
            let list = if objects.layout.minor >= 14 {
                state.and_then(|state| self.linked_list(objects, state))
            } else {
                weak_set(objects, frame)
            };
            // Threads that share a list would count its tasks twice.
            if let Some(list) = list.filter(|list| !self.lists.values().any(|other| other == list)) {
                self.lists.insert(objects.tid, list);
            }
        }
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.lists.remove(&tid);
    }

    /// The head is the pair of pointers whose first link points back at it, from within a task.
    fn linked_list(&mut self, objects: Objects, state: u64) -> Option<List> {
        let bytes = read_vec(objects.tid, state, STATE_BYTES)?;
        let head = (0..STATE_BYTES).step_by(8).find(|offset| {
            let first = word_at(&bytes, *offset as usize);
            first.is_multiple_of(8)
                && objects.field(first, 8) == Some(state + offset)
                && objects
                    .reference(first.wrapping_sub(COROUTINE_TO_LINK), 0)
                    .is_some_and(|coroutine| self.kind(objects, coroutine) == Awaitable::Coroutine)
        })?;
        Some(List::Linked(state + head))
    }

    fn kind(&mut self, objects: Objects, object: u64) -> Awaitable {
        let Some(class) = objects.type_of(object) else { return Awaitable::Other };
        if self.types.len() > MAX_TYPES {
            self.types.clear();
        }
        *self.types.entry(class).or_insert_with(|| match objects.name_of_type(class).as_deref() {
            Some("coroutine") => Awaitable::Coroutine,
            Some("generator" | "async_generator") => Awaitable::Generator,
            Some("coroutine_wrapper" | "async_generator_asend" | "async_generator_athrow") => {
                Awaitable::Wrapper
            }
            _ => Awaitable::Other,
        })
    }

    /// The coroutines of a random choice of the tasks, and how many tasks each stands for.
    fn coroutines(&mut self, objects: Objects, list: List) -> Option<(Vec<u64>, f64)> {
        let mut entries = match list {
            List::WeakSet(set) => objects.members(set)?,
            List::Linked(head) => {
                let links = std::iter::successors(objects.field(head, 0), |link| objects.reference(*link, 0));
                links.take_while(|link| *link != head).take(MAX_TASKS).collect()
            }
        };
        let stands_for = (entries.len() as f64 / READ_TASKS as f64).max(1.0);
        fastrand::shuffle(&mut entries);
        let coroutines = entries.into_iter().take(READ_TASKS).filter_map(|entry| match list {
            List::WeakSet(_) => {
                self.coroutine_of(objects, objects.reference(entry, objects.offsets.referent)?)
            }
            List::Linked(_) => objects.reference(entry.checked_sub(COROUTINE_TO_LINK)?, 0),
        });
        Some((coroutines.collect(), stands_for))
    }

    fn coroutine_of(&mut self, objects: Objects, task: u64) -> Option<u64> {
        let bytes: [u8; TASK_BYTES as usize] = read(objects.tid, task)?;
        let known = Some(self.coroutine_offset).filter(|offset| *offset > 0);
        // Once the place is known, a search could only stray into the next object.
        let mut offsets =
            known.map_or(objects.layout.length..bytes.len(), |known| known..known + 1).step_by(8);
        self.coroutine_offset =
            offsets.find(|offset| self.kind(objects, word_at(&bytes, *offset)) == Awaitable::Coroutine)?;
        Some(word_at(&bytes, self.coroutine_offset))
    }

    /// Innermost first. `None` if the task runs, has not started, has ended, or moved during the read.
    fn awaits(
        &mut self,
        objects: Objects,
        coroutine: u64,
        codes: &mut CodeCache,
        interner: &mut Interner,
    ) -> Option<Vec<Frame>> {
        let (mut frames, mut next) = (Vec::new(), Some(coroutine));
        let mut positions = Vec::new();
        for _ in 0..MAX_AWAITS {
            let Some(object) = next else { break };
            next = match self.kind(objects, object) {
                Awaitable::Other => None,
                Awaitable::Wrapper => objects.reference(object, objects.layout.length),
                Awaitable::Coroutine | Awaitable::Generator => {
                    let position = Position::of(objects, object)?;
                    let code = codes.at(objects.tid, position.code)?;
                    frames.extend(
                        code.frame(codes.offset_in(objects.tid, &code, position.instruction)?, interner),
                    );
                    positions.push((object, position));
                    position.awaited(objects)
                }
            };
        }
        // If the outer ones have not moved, the inner ones were theirs.
        let (_, outer) = positions.split_last()?;
        let has_held =
            outer.iter().rev().all(|(object, position)| Position::of(objects, *object) == Some(*position));
        frames.reverse();
        (has_held && !frames.is_empty()).then_some(frames)
    }

    pub fn suspended(
        &mut self,
        pid: u32,
        offsets: &farprof_cpython::ObjectLayout,
        codes: &mut CodeCache,
        interner: &mut Interner,
    ) -> Vec<SuspendedTasks> {
        let (layout, mut all) = (codes.layout, Vec::new());
        for (tid, list) in self.lists.clone() {
            let objects = Objects { tid, layout: &layout, offsets };
            let Some((coroutines, stands_for)) = self.coroutines(objects, list) else { continue };
            let mut counts = FxHashMap::<Vec<Frame>, f64>::default();
            for frames in coroutines
                .into_iter()
                .filter_map(|coroutine| self.awaits(objects, coroutine, codes, interner))
            {
                *counts.entry(frames).or_default() += stands_for;
            }
            all.extend(counts.into_iter().map(|(frames, count)| SuspendedTasks { pid, tid, frames, count }));
        }
        all
    }
}

/// The module of the event loop's frame has imported `tasks`, which has the set.
fn weak_set(objects: Objects, frame: &LiveFrame) -> Option<List> {
    let tasks = objects.item(objects.field(frame.address, objects.offsets.globals)?, "tasks")?;
    let name = if objects.layout.minor < 12 { "_all_tasks" } else { "_scheduled_tasks" };
    objects.attribute(objects.global(tasks, name)?, "data").map(List::WeakSet)
}

/// Where a coroutine or generator is suspended.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Position {
    code: u64,
    instruction: u64,
    /// The end of its stack of values.
    values_end: u64,
}

impl Position {
    fn of(objects: Objects, generator: u64) -> Option<Self> {
        let Objects { tid, layout, offsets } = objects;
        // One read has both the state and the frame.
        let (start, frame) = if layout.is_inlined() {
            (generator, offsets.generator_frame)
        } else {
            (objects.reference(generator, offsets.generator_frame)?, 0)
        };
        let bytes = read_vec(tid, start, (frame + layout.frame_header) as u64)?;
        let raw = layout.frame(frame as u64, &mut |offset| Some(word_at(&bytes, offset as usize)))?;
        let (end, values) =
            (word_at(&bytes, frame + offsets.values_end), start + (frame + layout.frame_header) as u64);
        let is_suspended = match &offsets.state {
            Some((state, suspended)) => suspended.contains(&usize::from(bytes[*state])),
            None => end != 0 && raw.instruction as i64 >= 0,
        };
        let values_end = match layout.minor {
            // The count is from the pointer to the stack of values, which is two fields earlier.
            10 => word_at(&bytes, offsets.values_end - 16).wrapping_add(8 * u64::from(end as u32)),
            11..=13 => values.wrapping_add(8 * u64::from(end as u32)),
            _ => end,
        };
        is_suspended.then_some(Self { code: raw.code, instruction: raw.instruction, values_end })
    }

    /// What it awaits is on top of its stack. From 3.15 on, an empty slot lies above that.
    fn awaited(self, objects: Objects) -> Option<u64> {
        let depth = if objects.layout.minor >= 15 { 2 } else { 1 };
        objects.reference(self.values_end.checked_sub(8 * depth)?, 0)
    }
}

impl Runtimes {
    /// Looks for new event loops among the stacks that have been read. Gives whether any is known.
    pub fn find_event_loops(&mut self) -> bool {
        let Some(python) = self.python() else { return false };
        let processes = python.by_pid.values_mut().filter_map(|program| program.process.as_mut());
        processes.map(|process| process.find_event_loops().lists.len()).sum::<usize>() > 0
    }

    /// The tasks of those loops that are suspended now.
    pub fn suspended_tasks(&mut self) -> Vec<SuspendedTasks> {
        let now = self.context.schedule.now();
        let Some(python) = self.python() else { return Vec::new() };
        let processes =
            python.by_pid.iter_mut().filter_map(|(pid, program)| Some((*pid, program.process.as_mut()?)));
        processes.flat_map(|(pid, process)| process.suspended_tasks(pid, now, &mut python.interner)).collect()
    }
}
