//! Counts named functions with hardware breakpoints or uprobes, where code cannot be patched.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use farprof_capture::{AddressSpace, LoadedModule, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_log::Logged;
use farprof_sys::perf::{Event, Watch};
use farprof_sys::probe::Uprobe;
use farprof_sys::procfs;
use farprof_wire::{Frame, ModuleId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::writer::CountWriter;
use crate::breakpoints::{Breakpoints, breakpoint, starts_with_loop};
use crate::functions::{Named, NamedFunctions};
use crate::perf::{counting_attr, keep_apart};
use crate::sink::Sink;

/// The most traps in one process. Each takes a descriptor for each thread, and a uprobe is slow to remove.
const MAX_TRAPS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum TrapKind {
    /// New threads and children have it from their first instruction, until they exec.
    InheritedBreakpoint,
    /// Kernels before 5.13 cannot end an inherited event at an exec.
    Breakpoint,
    Uprobe,
}

/// One function, in one process and those that it forks.
struct Trap {
    frame: Frame,
    name: String,
    pid: u32,
    address: ProcessAddr,
    kind: TrapKind,
    /// Each with the process that it was opened in.
    events: Vec<(u32, Event)>,
    apart: Vec<Event>,
    /// The processes that still have the function at that address.
    holders: FxHashSet<u32>,
    /// The count of the closed events, and of all that is written.
    closed: u64,
    written: u64,
    /// Some calls may have come before an event did.
    is_late: bool,
}

pub struct Traps {
    names: Arc<NamedFunctions>,
    breakpoints: Option<Breakpoints>,
    by_module: FxHashMap<ModuleId, Vec<Named>>,
    traps: Vec<Trap>,
    paused: bool,
}

impl Trap {
    fn open(&mut self, pid: u32, tid: u32, paused: bool) -> io::Result<()> {
        let mut attr =
            if self.kind == TrapKind::Uprobe { counting_attr(0, 0) } else { breakpoint(self.address) };
        attr.set_inherit((self.kind == TrapKind::InheritedBreakpoint).into());
        attr.set_remove_on_exec(attr.inherit());
        attr.set_disabled(paused.into());
        if self.kind == TrapKind::InheritedBreakpoint {
            self.apart.push(keep_apart(tid)?);
        }
        let event = match self.kind {
            TrapKind::Uprobe => {
                Uprobe::in_process(pid, self.address.0)?.open(attr, Watch::Thread(tid), None)?
            }
            _ => Event::open(&attr, Watch::Thread(tid), None)?,
        };
        self.events.push((pid, event));
        Ok(())
    }

    /// Opens the first kind of event that all of the process's threads take.
    fn arm(&mut self, kinds: &[TrapKind], paused: bool) -> io::Result<()> {
        let (threads, mut outcome) = (procfs::threads(self.pid), Ok(()));
        for kind in kinds {
            self.kind = *kind;
            outcome = threads.iter().try_for_each(|tid| match self.open(self.pid, *tid, paused) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
                opened => opened,
            });
            if outcome.is_ok() {
                break;
            }
            self.events.clear();
        }
        // A thread that began meanwhile may have had nothing to inherit.
        self.is_late |= procfs::threads(self.pid).iter().any(|tid| !threads.contains(tid));
        outcome
    }

    fn close(&mut self, is_done: impl Fn(u32) -> bool) {
        let events: Vec<_> = self.events.extract_if(.., |(pid, _)| is_done(*pid)).collect();
        self.closed += events.iter().map(|(_, event)| event.counts().unwrap_or_default().value).sum::<u64>();
        if self.kind == TrapKind::Uprobe && !events.is_empty() {
            // The rings would overflow while we waited.
            let _ = std::thread::Builder::new().spawn(move || drop(events));
        }
    }

    fn release(&mut self, pid: u32) {
        if self.holders.remove(&pid)
            && (self.holders.is_empty() || self.kind != TrapKind::InheritedBreakpoint)
        {
            let is_last = self.holders.is_empty();
            self.close(|own| is_last || own == pid);
        }
    }
}

impl Traps {
    pub fn new(names: Arc<NamedFunctions>, breakpoints: Option<Breakpoints>, paused: bool) -> Self {
        Self { names, breakpoints, by_module: FxHashMap::default(), traps: Vec::new(), paused }
    }

    pub fn counts(&self, frame: Frame) -> bool {
        self.traps.iter().any(|trap| trap.frame == frame)
    }

    pub fn take(&mut self, event: &TaskEvent, writer: &mut CountWriter, sink: &mut Sink) {
        match *event {
            TaskEvent::Map { pid, mapped } => self.release_replaced(pid, super::range_of(&mapped), sink),
            TaskEvent::Fork { pid, tid, parent_pid, .. } => {
                for trap in self.traps.iter_mut().filter(|trap| trap.holders.contains(&parent_pid)) {
                    trap.holders.insert(pid);
                    if trap.kind != TrapKind::InheritedBreakpoint {
                        // If it has ended already, its calls are among those that were missed.
                        trap.open(pid, tid, self.paused)
                            .ok_or_log(format_args!("count calls in thread {tid}"));
                        trap.is_late |= !self.paused;
                    }
                }
            }
            TaskEvent::Name { pid, exec: true, .. } => {
                for trap in &mut self.traps {
                    trap.release(pid);
                }
            }
            TaskEvent::Exit { pid, .. } if !sink.tasks().is_alive(pid) => {
                for trap in &mut self.traps {
                    trap.release(pid);
                }
            }
            _ => {}
        }
        if self.traps.iter().any(|trap| trap.holders.is_empty()) {
            self.write(writer, sink);
        }
    }

    fn release_replaced(&mut self, pid: u32, range: Range<ProcessAddr>, sink: &Sink) {
        let Some(space) = sink.tasks().space(pid) else { return };
        for trap in
            self.traps.iter_mut().filter(|trap| trap.holders.contains(&pid) && range.contains(&trap.address))
        {
            if frame_at(space, trap.address) != Some(trap.frame) {
                // An inherited event cannot be taken from one process alone.
                trap.is_late |= trap.holders.len() > 1;
                trap.holders = [pid].into_iter().collect();
                trap.release(pid);
            }
        }
    }

    /// Sets traps on the named functions within `range`.
    pub fn arm(
        &mut self,
        pid: u32,
        range: Range<ProcessAddr>,
        is_late: bool,
        writer: &mut CountWriter,
        sink: &mut Sink,
    ) {
        let Some(space) = sink.tasks().space(pid).filter(|_| !self.names.is_empty()).cloned() else {
            return;
        };
        let all_kinds = [TrapKind::InheritedBreakpoint, TrapKind::Breakpoint, TrapKind::Uprobe];
        let kinds = if self.breakpoints.is_some() { &all_kinds } else { &all_kinds[2..] };
        for (start, module, first) in space.modules().filter(|piece| piece.0 < range.end) {
            for Named { entry, asked, name } in self.functions_in(pid, module, sink) {
                let frame = Frame { module: module.id, address: entry.0 };
                let address = ProcessAddr(start.0.wrapping_add(entry.0.wrapping_sub(first.0)));
                let is_armed =
                    self.traps.iter().any(|trap| trap.address == address && trap.holders.contains(&pid));
                if is_armed || !range.contains(&address) || frame_at(&space, address) != Some(frame) {
                    continue;
                }
                if self.traps.iter().filter(|trap| trap.holders.contains(&pid)).count() >= MAX_TRAPS {
                    sink.warn(format!("Only {MAX_TRAPS} of the named functions were counted. Name fewer."));
                    return writer.miss(pid, module, sink);
                }
                let (holders, events) = ([pid].into_iter().collect(), Vec::new());
                let mut trap = Trap {
                    frame,
                    name,
                    pid,
                    address,
                    kind: kinds[0],
                    events,
                    apart: Vec::new(),
                    holders,
                    closed: 0,
                    written: 0,
                    is_late,
                };
                if let Err(error) = trap.arm(kinds, self.paused) {
                    let slots = self.breakpoints.map_or(0, |breakpoints| breakpoints.slots);
                    sink.warn(format!(
                        "{} was not counted: the target has {slots} hardware breakpoints, and a uprobe could not be set ({error}). \
                         Name fewer functions, or add --sudo.",
                        trap.name
                    ));
                    // Its other copies then give only a part of its calls.
                    for other in &mut self.traps {
                        other.is_late |= other.name == trap.name;
                    }
                    continue;
                }
                writer.expect(frame, asked);
                self.traps.push(trap);
            }
        }
    }

    fn functions_in(&mut self, pid: u32, module: &LoadedModule, sink: &mut Sink) -> Vec<Named> {
        let Some(elf) = module.elf() else { return Vec::new() };
        let found = self.by_module.entry(module.id).or_insert_with(|| {
            let mut found = self.names.find(&self.names.symbols(pid, elf, &module.definition.path), false);
            for Named { name, .. } in found.extract_if(.., |named| starts_with_loop(module, named.entry)) {
                sink.warn(format!(
                    "{name} was not counted: its first instruction starts a loop, whose turns would pass for calls. \
                     Build it with -fpatchable-function-entry=5, or count its caller."
                ));
            }
            found
        });
        found.clone()
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        for (_, event) in self.traps.iter().flat_map(|trap| &trap.events) {
            let _ = event.set_enabled(!paused);
        }
    }

    pub fn write(&mut self, writer: &mut CountWriter, sink: &mut Sink) {
        for trap in &mut self.traps {
            let open = trap.events.iter().map(|(_, event)| event.counts().unwrap_or_default().value);
            let calls = (trap.closed + open.sum::<u64>()).saturating_sub(trap.written);
            trap.written += calls;
            if trap.kind != TrapKind::Uprobe {
                writer.cost_ns += calls * self.breakpoints.map_or(0, |breakpoints| breakpoints.hit_ns);
            }
            let pid = trap.holders.get(&trap.pid).or(trap.holders.iter().next()).unwrap_or(&trap.pid);
            writer.write(sink.any_thread(*pid), trap.frame, calls, trap.is_late, sink);
            if trap.is_late {
                sink.explain(format!(
                    "The calls of {} are a lower bound: some may have come before its trap was set in a new thread, \
                     program or library.",
                    trap.name
                ));
            }
        }
        self.traps.retain(|trap| !trap.holders.is_empty());
    }

    pub fn finish(&mut self, writer: &mut CountWriter, sink: &mut Sink) {
        self.write(writer, sink);
        for trap in &mut self.traps {
            trap.close(|_| true);
        }
    }
}

fn frame_at(space: &AddressSpace, address: ProcessAddr) -> Option<Frame> {
    space.find(address).map(|(module, at)| Frame { module: module.id, address: at.0 })
}
