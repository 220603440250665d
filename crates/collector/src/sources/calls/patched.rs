//! Reads the counters that the patcher has put in processes, and finds the code that it missed.
//!
//! Invariant: every mapping of a binary is either followed by that of its trampolines, or goes to
//! [`CountWriter::miss`]. Both are task events, so they arrive in order with forks and exits.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use farprof_capture::{LoadedModule, MappedFile, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_wire::{Frame, ModuleId, ThreadId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::patcher::{Doorbell, Mapped, Message, Patcher, Region, Unpatched};
use super::range_of;
use super::writer::CountWriter;
use crate::functions::NamedFunctions;
use crate::sink::Sink;

/// How the paths of regions and doorbells start.
const OWN_FILES: &[u8] = b"/memfd:farprof-";

/// A region's counts. Forked children share it, and count under the process that forked them.
struct Counted {
    region: Arc<Region>,
    module: ModuleId,
    /// The processes that map the region. The calls go to the first.
    holders: Vec<u32>,
    /// That process as it was last seen. After an exec its pid names another program.
    thread: ThreadId,
    /// What each function's counters held when they were last read.
    totals: Vec<u64>,
}

/// A binary's mapping that has no trampolines yet.
struct Pending {
    pid: u32,
    module: Arc<LoadedModule>,
    range: Range<ProcessAddr>,
    /// The patcher was not at work on the process at the last poll.
    was_left: bool,
}

pub struct Patched {
    patcher: Arc<Patcher>,
    messages: Receiver<Message>,
    /// Regions that the patcher has reported, each with its process and address, until the task event for
    /// the mapping comes. The patcher may be several loads ahead of the task events, and an address can be
    /// reused, so the order matters.
    announced: Vec<(u32, ProcessAddr, Mapped)>,
    counted: Vec<Counted>,
    doorbells: FxHashMap<u32, Arc<Doorbell>>,
    pending: Vec<Pending>,
    /// Reported since the last poll. Its mappings are known by the next.
    unpatched: Vec<Unpatched>,
    /// The processes that are known to have no patch at all.
    passed_over: FxHashSet<u32>,
    paused: bool,
}

impl Counted {
    /// Writes the calls since the last time, unless they came during a pause.
    fn write(&mut self, paused: bool, writer: &mut CountWriter, sink: &mut Sink) {
        let Region { binary, .. } = &*self.region;
        for ((entry, total), last) in self.region.totals().zip(&mut self.totals) {
            let calls = total.saturating_sub(std::mem::replace(last, total));
            if calls > 0 && !paused && binary.is_reported(entry) {
                let frame = Frame { module: self.module, address: entry.0 };
                let is_lower_bound = binary.has_uncounted_namesake(entry);
                writer.write(self.thread, frame, calls, is_lower_bound, sink);
            }
        }
    }
}

impl Patched {
    pub fn start(pid: u32, names: Arc<NamedFunctions>, counts_all: bool, paused: bool) -> io::Result<Self> {
        let (patcher, messages) = Patcher::start(pid, names, counts_all)?;
        let (announced, counted, doorbells, pending, unpatched, passed_over) = Default::default();
        Ok(Self { patcher, messages, announced, counted, doorbells, pending, unpatched, passed_over, paused })
    }

    pub fn has_passed_over(&self, pid: u32) -> bool {
        self.passed_over.contains(&pid)
    }

    fn receive(&mut self, sink: &mut Sink) {
        for message in self.messages.try_iter() {
            match message {
                Message::Mapped(pid, start, mapped) => self.announced.push((pid, start, mapped)),
                Message::Unpatched(code) => self.unpatched.push(code),
                Message::Note(text) => sink.explain(text),
            }
        }
    }

    pub fn take(&mut self, event: &TaskEvent, writer: &mut CountWriter, sink: &mut Sink) {
        match *event {
            TaskEvent::Map { pid, mapped } => self.take_mapping(pid, &mapped, writer, sink),
            TaskEvent::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                for counted in self.counted.iter_mut().filter(|counted| counted.holders.contains(&parent_pid))
                {
                    counted.holders.push(pid);
                }
                if let Some(doorbell) = self.doorbells.get(&parent_pid).cloned() {
                    self.doorbells.insert(pid, doorbell);
                }
                if self.has_passed_over(parent_pid) {
                    self.passed_over.insert(pid);
                }
            }
            // From here on, the process's figures are for all of its threads.
            TaskEvent::Fork { pid, .. } => {
                for counted in self.counted.iter_mut().filter(|counted| counted.holders[0] == pid) {
                    counted.thread = sink.any_thread(pid);
                }
            }
            TaskEvent::Name { pid, exec: true, .. } => self.end_program(pid, writer, sink),
            TaskEvent::Exit { pid, .. } if !sink.tasks().is_alive(pid) => {
                self.end_program(pid, writer, sink);
            }
            _ => {}
        }
    }

    fn take_mapping(&mut self, pid: u32, mapped: &MappedFile, writer: &mut CountWriter, sink: &mut Sink) {
        self.receive(sink);
        let Some(space) = sink.tasks().space(pid) else { return };
        let place =
            self.announced.iter().position(|announced| (announced.0, announced.1) == (pid, mapped.start));
        match place.filter(|_| mapped.path.starts_with(OWN_FILES)).map(|place| self.announced.remove(place).2)
        {
            Some(Mapped::Doorbell(doorbell)) => {
                self.doorbells.insert(pid, doorbell);
                if let Some(module) = space.find(mapped.start).map(|found| found.0.clone()) {
                    sink.processes().map_trampolines(pid, mapped, &module, Doorbell::origin());
                }
            }
            Some(Mapped::Region(region)) => {
                let Some(module) = space.find(region.first_entry()).map(|found| found.0.clone()) else {
                    return;
                };
                self.pending.retain(|pending| (pending.pid, pending.module.id) != (pid, module.id));
                // A library that is loaded again has been unloaded.
                self.release(pid, |counted| counted.module == module.id, writer, sink);
                for named in region.binary.named.iter().filter(|named| region.binary.counts(named.entry)) {
                    writer.expect(Frame { module: module.id, address: named.entry.0 }, named.asked);
                }
                sink.processes().map_trampolines(pid, mapped, &module, region.origin());
                let (totals, thread) = (vec![0; region.totals().len()], sink.any_thread(pid));
                self.counted.push(Counted { region, module: module.id, holders: vec![pid], thread, totals });
            }
            None => {
                let range = range_of(mapped);
                // A mapping of only a part is no load. V8 maps its built-ins a second time.
                if let Some((_, module, first)) = space.modules().find(|piece| range.contains(&piece.0))
                    && module
                        .elf()
                        .is_some_and(|elf| elf.segments.iter().any(|segment| segment.address == first))
                    && mapped.path.starts_with(b"/")
                {
                    self.pending.push(Pending { pid, module: module.clone(), range, was_left: false });
                }
            }
        }
    }

    fn release(
        &mut self,
        pid: u32,
        is_gone: impl Fn(&Counted) -> bool,
        writer: &mut CountWriter,
        sink: &mut Sink,
    ) {
        for counted in self.counted.iter_mut().filter(|counted| is_gone(counted)) {
            let was_charged = counted.holders[0] == pid;
            counted.holders.retain(|holder| *holder != pid);
            if was_charged {
                counted.write(self.paused, writer, sink);
                if let Some(heir) = counted.holders.first() {
                    counted.thread = sink.any_thread(*heir);
                }
            }
        }
        self.counted.retain(|counted| !counted.holders.is_empty());
    }

    fn end_program(&mut self, pid: u32, writer: &mut CountWriter, sink: &mut Sink) {
        self.release(pid, |_| true, writer, sink);
        for pending in self.pending.extract_if(.., |pending| pending.pid == pid) {
            writer.miss(pid, &pending.module, sink);
        }
        self.passed_over.remove(&pid);
        if let Some(doorbell) = self.doorbells.remove(&pid)
            && !self.doorbells.values().any(|other| Arc::ptr_eq(other, &doorbell))
        {
            doorbell.close();
        }
    }

    fn can_ring(&self, pid: u32) -> bool {
        self.doorbells.get(&pid).is_some_and(|doorbell| !doorbell.is_closed())
    }

    /// The patcher may be holding a program until its named functions have traps.
    pub fn needs_polling(&self) -> bool {
        !self.patcher.names.is_empty() || self.pending.iter().any(|pending| !self.can_ring(pending.pid))
    }

    /// Gives the code that is now known to stay unpatched.
    pub fn poll(&mut self, writer: &mut CountWriter, sink: &mut Sink) -> Vec<Unpatched> {
        let mut unpatched = std::mem::take(&mut self.unpatched);
        self.receive(sink);
        for mut pending in std::mem::take(&mut self.pending) {
            let pid = pending.pid;
            let is_trapped = |code: &Unpatched| {
                code.pid == pid
                    && code.range.start < pending.range.end
                    && pending.range.start < code.range.end
            };
            // With only named functions to count, traps that are set in time miss nothing.
            if !self.patcher.counts_all
                && unpatched.iter().any(|code| code.held.is_some() && is_trapped(code))
            {
                continue;
            }
            if pending.was_left {
                writer.miss(pid, &pending.module, sink);
                if !self.doorbells.contains_key(&pid) {
                    self.passed_over.insert(pid);
                }
                // Code that was only given new rights keeps its patches, and a trap would count it twice.
                let has_it =
                    |counted: &Counted| counted.module == pending.module.id && counted.holders.contains(&pid);
                if !self.counted.iter().any(has_it) {
                    unpatched.push(Unpatched { pid, range: pending.range, held: None });
                }
            } else {
                // The order of these reads matters: the patcher starts work only for a process whose
                // doorbell is open.
                pending.was_left = !self.can_ring(pid) && !self.patcher.is_at_work_on(pid);
                self.pending.push(pending);
            }
        }
        unpatched
    }

    pub fn write(&mut self, writer: &mut CountWriter, sink: &mut Sink) {
        self.receive(sink);
        for counted in &mut self.counted {
            counted.write(self.paused, writer, sink);
        }
    }

    /// The counters never stop, so what they gain during a pause is dropped.
    pub fn set_paused(&mut self, paused: bool, writer: &mut CountWriter, sink: &mut Sink) {
        self.write(writer, sink);
        self.paused = paused;
    }

    /// A program that goes on keeps its trampolines, but no longer waits for the patcher.
    pub fn finish(self, writer: &mut CountWriter, sink: &mut Sink) {
        self.patcher.stop();
        for pending in self.pending {
            writer.miss(pending.pid, &pending.module, sink);
        }
    }
}
