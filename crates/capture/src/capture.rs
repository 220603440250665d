//! Unwinds threads' sampled stacks, and writes them to the result.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_unwind::{Cursor, Memory, Registers, StackCopy, Walker};
use farprof_wire::{
    Flushed, Frame, LabelsId, Module, ModuleId, ModuleKind, ResultWriter, Sample, SeriesId, StackEnd,
    StackId, ThreadId,
};

use crate::ahead::{Ahead, Batch};
use crate::deep::{DeepStacks, HeldSample, Released};
use crate::holes::Holes;
use crate::unwinder::{CopyEnd, MAX_PRELOADED_FRAMES, Trail, Unwinder, preload};
use crate::{
    AddressSpace, LiveStacks, LoadedModule, Loader, MappedFile, Origin, Rewriter, TaskEvent, Tasks, Walked,
};

/// A frame at least this large is its own anchor. Among smaller ones the anchor is the frame on
/// a multiple of `ANCHOR_GRID`, so that samples of slightly different depths share it.
const LARGE_FRAME: u64 = 4 << 10;
const ANCHOR_GRID: u64 = 16 << 10;

/// When and where a sample was taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Moment {
    /// Since the recording started.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
}

pub struct StackSample<'a> {
    pub at: Moment,
    /// The kernel's program counter, then its return addresses.
    pub kernel: &'a [u64],
    pub user: UserStack<'a>,
    /// The user's program counter, then what the kernel found by frame pointers. Most code keeps none.
    pub user_chain: &'a [u64],
}

#[derive(Clone, Copy)]
pub enum UserStack<'a> {
    /// A kernel thread.
    None,
    /// The bytes start at the stack pointer.
    Copied { registers: &'a Registers, bytes: &'a [u8] },
    /// The program counter, then return addresses that someone else found.
    Chain(&'a [u64], StackEnd),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unwound {
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub end: StackEnd,
}

pub struct Capture {
    pub writer: ResultWriter,
    pub tasks: Tasks,
    pub kernel: ModuleId,
    /// Sees every stack that is unwound here.
    pub rewriter: Option<Rc<RefCell<dyn Rewriter>>>,
    /// Set for a kernel whose registers of a thread in a system call lack the true stack pointer.
    pub has_stale_stack_pointers: bool,
    unwinder: Unwinder,
    ahead: Ahead,
    /// `None` when no one can read the live threads.
    deep: Option<DeepStacks>,
    holes: Holes,
    /// The last stack unwound, and a cursor for each of its user frames.
    unwound: Unwound,
    cursors: Vec<Cursor>,
}

impl Capture {
    /// `kernel` describes the kernel's module. With `live`, stacks deeper than their copy are
    /// held until [`Self::read_live_stacks`] completes them.
    pub fn new(walker: Walker, kernel: Module, live: bool) -> Self {
        let mut writer = ResultWriter::default();
        Self {
            kernel: writer.add_module(kernel),
            unwinder: Unwinder::new(walker, marker(&mut writer, "[unknown]")),
            writer,
            rewriter: None,
            has_stale_stack_pointers: false,
            holes: Holes::default(),
            tasks: Tasks::default(),
            ahead: Ahead::default(),
            deep: live.then(DeepStacks::default),
            unwound: Unwound { frames: Vec::new(), end: StackEnd::Complete },
            cursors: Vec::new(),
        }
    }

    /// Defines a frame that is no code, such as `[unsampled]`.
    pub fn marker(&mut self, name: &str) -> Frame {
        marker(&mut self.writer, name)
    }

    /// Gives the module, if the event is a mapping.
    pub fn apply(&mut self, event: &TaskEvent, loader: &mut dyn Loader) -> Option<Arc<LoadedModule>> {
        if let TaskEvent::Exit { tid, .. }
        | TaskEvent::Fork { tid, .. }
        | TaskEvent::Name { tid, exec: true, .. } = *event
        {
            self.with_deep(|deep| deep.finish_thread(tid));
        }
        if let TaskEvent::Map { pid, .. } | TaskEvent::Name { pid, exec: true, .. } = *event {
            self.ahead.remapped(pid);
        }
        if let TaskEvent::Fork { pid, parent_pid, .. } = *event
            && pid != parent_pid
        {
            self.ahead.remapped(pid);
        }
        self.holes.observe(event);
        self.tasks.apply(event, loader, &mut self.writer)
    }

    /// Unwinds `batch` on `threads` threads, so that its samples cost little when they come in turn.
    /// Call [`Self::end_batch`] once they have.
    pub fn unwind_ahead(&mut self, threads: usize, batch: &impl Batch) {
        self.ahead.unwind(threads.max(1), &mut self.unwinder, &self.tasks, batch);
    }

    pub fn end_batch(&mut self) {
        self.ahead.forget();
    }

    /// Unwinds a sample and writes it, at once unless its stack is deeper than its copy.
    pub fn sample(&mut self, stack_sample: &StackSample, series: SeriesId, labels: LabelsId, values: &[u64]) {
        let at = stack_sample.at;
        let missed = self.unwind_sample(stack_sample);
        let thread = self.tasks.thread_id(at.pid, at.tid, &mut self.writer);
        if let (Some(deep), Some(leaf)) = (&mut self.deep, self.cursors.first()) {
            let anchor = missed.and_then(|missed| anchor_of(&self.cursors, missed));
            let space = self.tasks.space(at.pid);
            let anchor = anchor.map(|(index, key)| {
                let callee = self.cursors[..index].last().and_then(|callee| function_start(space?, callee));
                (index, key, callee.unwrap_or(0))
            });
            deep.observe(at, leaf.sp, anchor.map(|(_, key, callee)| (key, callee)));
            if let Some((index, key, callee)) = anchor.filter(|_| deep.has_room())
                && let Some(outermost) = missed.zip(self.cursors.last().copied())
            {
                let (frames, beyond_anchor) = (self.unwound.frames.clone(), self.cursors.len() - 1 - index);
                let held = HeldSample {
                    at,
                    thread,
                    series,
                    labels,
                    values: values.to_vec(),
                    frames,
                    end: self.unwound.end,
                    beyond_anchor,
                    callee,
                    outermost,
                    is_watched: false,
                };
                return deep.hold(key, self.cursors[index], held);
            }
        }
        let stack = self.intern_last_stack();
        self.writer.sample(series, sample_at(at, thread, stack, labels), values);
    }

    /// Unwinds a sample without writing it.
    pub fn unwind(&mut self, stack_sample: &StackSample) -> &Unwound {
        self.unwind_sample(stack_sample);
        &self.unwound
    }

    /// Unwinds a thread that is stopped or blocked, so that its live memory holds still.
    pub fn unwind_still(
        &mut self,
        pid: u32,
        tid: u32,
        registers: &Registers,
        memory: &mut impl Memory,
    ) -> &Unwound {
        self.unwound.frames.clear();
        self.cursors.clear();
        let trail = Trail { frames: &mut self.unwound.frames, cursors: &mut self.cursors };
        self.unwound.end = self.unwinder.walk(self.tasks.space(pid), registers, memory, trail);
        self.ensure_frame();
        self.rewrite(Moment { pid, tid, ..Moment::default() }, true, registers, &[], memory);
        &self.unwound
    }

    #[inline]
    pub fn intern_last_stack(&mut self) -> StackId {
        self.writer.stack(self.unwound.end, self.unwound.frames.iter().rev())
    }

    pub fn last_stack(&self) -> &Unwound {
        &self.unwound
    }

    /// Says that a mapping which was just applied holds trampolines into `module`.
    pub fn map_trampolines(
        &mut self,
        pid: u32,
        mapped: &MappedFile,
        module: &Arc<LoadedModule>,
        origin: Origin,
    ) {
        self.tasks.space_mut(pid).map_trampolines(mapped, module, origin);
    }

    /// Writes a sample whose stack is known.
    pub fn write(&mut self, at: Moment, stack: &Unwound, series: SeriesId, labels: LabelsId, values: &[u64]) {
        let thread = self.tasks.thread_id(at.pid, at.tid, &mut self.writer);
        let stack = self.writer.stack(stack.end, stack.frames.iter().rev());
        self.writer.sample(series, sample_at(at, thread, stack, labels), values);
    }

    /// Gives the address of the word that the copy lacked, if that is why the stack ended.
    fn unwind_sample(&mut self, stack_sample: &StackSample) -> Option<u64> {
        self.cursors.clear();
        self.unwound.frames.clear();
        self.unwound.frames.extend(
            lookup_addresses(stack_sample.kernel).map(|address| Frame { module: self.kernel, address }),
        );
        match stack_sample.user {
            UserStack::None => self.unwound.end = StackEnd::Complete,
            UserStack::Chain(addresses, end) => {
                let space = self.tasks.space(stack_sample.at.pid);
                self.unwound.frames.extend(lookup_addresses(addresses).map(|address| {
                    let found = space.and_then(|space| space.find(ProcessAddr(address)));
                    found.map_or(self.unwinder.unknown, |(module, address)| Frame {
                        module: module.id,
                        address: address.0,
                    })
                }));
                self.unwound.end = end;
            }
            UserStack::Copied { registers, bytes } => {
                if self.has_stale_stack_pointers
                    && !stack_sample.kernel.is_empty()
                    && let Some(leaf) = self.system_call_at(stack_sample.at.pid, registers)
                {
                    self.unwound.frames.push(leaf);
                    self.unwound.end = StackEnd::NoStackPointer;
                    return None;
                }
                let mut copy = self.unwinder.copy_of(registers, bytes);
                let CopyEnd { end, missed } = self.walk_copy(stack_sample.at, registers, copy);
                self.unwound.end = end;
                // Within an exec the registers are still those of the old program, whose stack is gone.
                if end == StackEnd::Unmapped
                    && !stack_sample.kernel.is_empty()
                    && self.is_in_exec(stack_sample.at)
                {
                    self.unwound.end = StackEnd::Complete;
                }
                // With no copy at all, the kernel is at work on the stack: it is taking a fault, or an exit.
                let is_fillable =
                    end == StackEnd::AbsentPage && (!bytes.is_empty() || stack_sample.kernel.is_empty());
                if let Some(missed) = missed.filter(|_| is_fillable) {
                    self.holes.found(stack_sample.at, copy, missed);
                }
                self.ensure_frame();
                // Callers that are read later would not be rewritten to match.
                let is_native =
                    !self.rewrite(stack_sample.at, false, registers, stack_sample.user_chain, &mut copy);
                return missed.filter(|_| is_native && !bytes.is_empty());
            }
        }
        None
    }

    fn is_in_exec(&mut self, at: Moment) -> bool {
        self.cursors.is_empty() && self.tasks.thread(at.pid, at.tid).is_in_exec
    }

    /// The frame of a thread that is just past x86-64's `syscall`. Other ways into the kernel save all registers.
    fn system_call_at(&self, pid: u32, registers: &Registers) -> Option<Frame> {
        let pc = registers.get(self.unwinder.walker.arch.program_counter())?;
        let (module, address) = self.tasks.space(pid)?.find(ProcessAddr(pc))?;
        let before = module.elf().and_then(|elf| elf.bytes_from(ElfAddr(address.0.checked_sub(2)?)));
        before
            .is_none_or(|code| code.starts_with(&[0x0f, 0x05]))
            .then_some(Frame { module: module.id, address: address.0 })
    }

    fn rewrite(
        &mut self,
        at: Moment,
        is_still: bool,
        registers: &Registers,
        chain: &[u64],
        memory: &mut dyn Memory,
    ) -> bool {
        let Some(rewriter) = &self.rewriter else { return false };
        let Some(space) = self.tasks.space(at.pid) else { return false };
        let (end, cursors, unwinder) = (&mut self.unwound.end, &mut self.cursors, &mut self.unwinder);
        let thread_name = None;
        let mut walked =
            Walked { at, is_still, end, registers, chain, cursors, memory, space, thread_name, unwinder };
        let has_changed = rewriter.borrow_mut().rewrite(&mut walked, &mut self.unwound.frames);
        if let Some(name) = walked.thread_name {
            self.tasks.rename_thread(at.pid, at.tid, name, &mut self.writer);
        }
        has_changed
    }

    fn walk_copy(&mut self, at: Moment, registers: &Registers, copy: StackCopy) -> CopyEnd {
        if let Some((frames, cursors, end)) = self.ahead.get(at) {
            self.unwound.frames.extend(frames);
            // They are in another core's cache, and most samples need only the leaf's.
            let needs_all = end.missed.is_some() || self.rewriter.is_some();
            self.cursors.extend(cursors.iter().take(if needs_all { usize::MAX } else { 1 }));
            self.tasks.thread(at.pid, at.tid).is_in_exec &= self.cursors.is_empty();
            return end;
        }
        preload(copy, self.tasks.thread(at.pid, at.tid).last_frames.iter().copied());
        let trail = Trail { frames: &mut self.unwound.frames, cursors: &mut self.cursors };
        let end = self.unwinder.walk_copy(self.tasks.space(at.pid), registers, copy, trail);
        let thread = self.tasks.thread(at.pid, at.tid);
        thread.is_in_exec &= self.cursors.is_empty();
        thread.last_frames.clear();
        thread.last_frames.extend(self.cursors.iter().map(|cursor| cursor.sp).take(MAX_PRELOADED_FRAMES));
        end
    }

    fn ensure_frame(&mut self) {
        if self.unwound.frames.is_empty() {
            self.unwound.frames.push(self.unwinder.unknown);
        }
    }

    /// Fills holes in stacks, and reads the outer frames of the threads whose samples are held. Call it just after taking
    /// in samples. Returns the mean time until it should be called again, to be jittered.
    pub fn read_live_stacks(&mut self, live: &mut impl LiveStacks) -> Option<u64> {
        let (tasks, unwinder, now) = (&self.tasks, &mut self.unwinder, live.now());
        let prompt = self.holes.fill(now, live);
        let pause = self.deep.as_mut()?.read_all(now, |pid, tid, anchor| {
            let mut memory = live.of_runnable(pid, tid)?;
            let callers = unwinder.callers_of(anchor, tasks.space(pid)?, &mut memory);
            // A process that is exiting has no stack left, which says nothing of who called before.
            let is_there = callers.is_some() || memory.word(anchor.sp).is_some();
            drop(memory);
            is_there.then(|| (live.now(), callers))
        });
        self.with_deep(|deep| deep.release_old(now));
        pause.into_iter().chain(prompt).min()
    }

    /// Writes every held sample. Call it before the last flush.
    pub fn release_held(&mut self) {
        self.with_deep(DeepStacks::release_all);
    }

    /// What was written since the last flush. Call it about once a second, and when the writer is full.
    pub fn flush(&mut self, end_segment: bool) -> Flushed {
        if end_segment {
            // Held samples have ids of labels, which end with the segment.
            self.release_held();
        }
        let flushed = if end_segment { self.writer.finish_segment() } else { self.writer.flush() };
        self.tasks.sweep(&mut self.writer);
        flushed
    }

    /// Halves the limits on its largest tables that often.
    pub fn shrink_tables(&mut self, halvings: u32) {
        self.writer.halvings = halvings;
        if let Some(deep) = &mut self.deep {
            deep.halvings = halvings;
        }
    }

    fn with_deep(&mut self, change: impl FnOnce(&mut DeepStacks)) {
        let Some(deep) = &mut self.deep else { return };
        change(deep);
        for Released { sample, inferred } in deep.take_released() {
            let end = if inferred.is_some() { StackEnd::Complete } else { sample.end };
            let stack = self.writer.stack(end, sample.frames.iter().rev());
            let inferred_frames = inferred.unwrap_or(0) as u32;
            let written =
                Sample { inferred_frames, ..sample_at(sample.at, sample.thread, stack, sample.labels) };
            self.writer.sample(sample.series, written, &sample.values);
        }
    }
}

fn marker(writer: &mut ResultWriter, name: &str) -> Frame {
    let module = Module { kind: ModuleKind::Marker, path: name.to_owned(), build_id: Vec::new() };
    Frame { module: writer.add_module(module), address: 0 }
}

fn sample_at(at: Moment, thread: ThreadId, stack: StackId, labels: LabelsId) -> Sample {
    Sample { time: at.time, thread, cpu: at.cpu, stack, labels, inferred_frames: 0 }
}

/// A program counter as it stands, and each return address moved into its call.
fn lookup_addresses(chain: &[u64]) -> impl Iterator<Item = u64> {
    chain.iter().enumerate().map(|(index, address)| address.wrapping_sub(u64::from(index > 0)))
}

/// Picks the frame to read on from, and gives its index and key.
fn anchor_of(cursors: &[Cursor], missed: u64) -> Option<(usize, u64)> {
    let last = cursors.last()?;
    if missed.saturating_sub(last.sp) >= LARGE_FRAME {
        return Some((cursors.len() - 1, missed));
    }
    let line = last.sp / ANCHOR_GRID * ANCHOR_GRID;
    let index = cursors.iter().rposition(|cursor| cursor.sp < line)?;
    Some((index, cursors[index + 1].sp))
}

fn function_start(space: &AddressSpace, frame: &Cursor) -> Option<u64> {
    let (module, address) = space.find(ProcessAddr(frame.address()))?;
    Some(frame.address() - (address.0 - module.tables()?.function_bounds(address)?.start.0))
}
