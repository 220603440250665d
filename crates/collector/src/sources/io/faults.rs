//! Page faults on mapped files, from perf events that need no rights.
//!
//! Every fault has a small record with its address. Some also have one with a stack.

use std::rc::Rc;

use farprof_access::Ranges;
use farprof_capture::perf::{Body, Record, SampleScratch, fields};
use farprof_capture::{MappedFile, Moment, TaskEvent, Unwound};
use farprof_sys::perf::abi;
use farprof_sys::procfs;
use farprof_wire::{StackEnd, UNKNOWN_CPU};
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::Op;
use super::objects::file_name;
use super::rows::{Kind, Rows, Stack, What};
use super::sites::{Site, Sites};
use super::user_stack;
use crate::perf::{EventId, Perf, PerfEvent, SideRing, checked_frequency, counting_attr};
use crate::sink::Sink;

const RING_BYTES: usize = 1 << 20;
const STACKS_A_SECOND: u32 = 250;
/// Memory that processes share has such a name, and no storage behind it.
const NOT_FILES: [&[u8]; 6] = [b"//", b"/dev/zero", b"/dev/shm/", b"/SYSV", b"/memfd:", b"/anon_hugepage"];

/// The C library maps these as every program starts, so they count as code does.
const START_UP_FILES: [&str; 4] = ["/ld.so.cache", "/lib/locale/", "/share/locale/", "/gconv/"];

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    pid: u32,
    tid: u32,
    file: Rc<str>,
    instruction: u64,
    is_major: bool,
}

impl Key {
    fn site(&self) -> Site {
        Site::new(self, [(self.pid, self.instruction); 2])
    }
}

pub struct Faults {
    /// Of minor faults, then of major ones.
    every: [EventId; 2],
    with_stack: [EventId; 2],
    /// The side ring of small records, in which mappings and faults are in order.
    pub ring: usize,
    mapped: FxHashMap<u32, Ranges<Rc<str>>>,
    /// Programs and libraries, whose minor faults are the cost of starting, and no I/O.
    code: FxHashSet<Rc<str>>,
    /// Each with the time of the first, and the frame of its instruction, in case no stack is taken there.
    counts: FxHashMap<Key, (u64, u64, Unwound)>,
    sites: Sites,
    scratch: SampleScratch,
}

impl Faults {
    /// Stacks go to `stack_ring`, which may drop them.
    pub fn new(stack_ring: usize, perf: &mut Perf) -> Self {
        let ring = perf.add_side_ring(SideRing { bytes: RING_BYTES, reports_losses: true });
        let kinds = [abi::PERF_COUNT_SW_PAGE_FAULTS_MIN, abi::PERF_COUNT_SW_PAGE_FAULTS_MAJ];
        let event = |kind: u32| PerfEvent {
            fields: fields::ADDR,
            ..PerfEvent::new(counting_attr(abi::PERF_TYPE_SOFTWARE, kind.into()))
        };
        let every = kinds.map(|kind| {
            let mut every = PerfEvent { stack: false, side_ring: Some(ring), ..event(kind) };
            every.attr.sample_period = 1;
            every.attr.set_mmap_data((kind == kinds[0]).into());
            perf.add(every)
        });
        let with_stack = kinds.map(|kind| {
            let mut some = PerfEvent { side_ring: Some(stack_ring), ..event(kind) };
            some.attr.sample_period = checked_frequency(None, STACKS_A_SECOND).unwrap_or(1).into();
            some.attr.set_freq(1);
            perf.add(some)
        });
        let (mapped, code, counts, sites, scratch) = Default::default();
        Self { every, with_stack, ring, mapped, code, counts, sites, scratch }
    }

    /// Learns the mappings of a process that runs already.
    pub fn adopt(&mut self, pid: u32) {
        for map in procfs::parse_maps(&procfs::read_maps(pid).unwrap_or_default()) {
            self.map(pid, map.start, map.end - map.start, map.path, map.executable);
        }
    }

    fn map(&mut self, pid: u32, start: u64, length: u64, path: &[u8], is_code: bool) {
        let is_file = path.starts_with(b"/") && !NOT_FILES.iter().any(|prefix| path.starts_with(prefix));
        let file = is_file.then(|| file_name(path));
        self.code.extend(
            file.clone().filter(|file| is_code || START_UP_FILES.iter().any(|part| file.contains(part))),
        );
        self.mapped.entry(pid).or_default().set(start..start.saturating_add(length), file);
    }

    /// Follows an `mremap`.
    pub fn remap(&mut self, pid: u32, from: u64, to: u64, length: u64) {
        if let Some(mapped) = self.mapped.get_mut(&pid) {
            mapped.set(to..to.saturating_add(length), mapped.get(from).map(|found| found.1.clone()));
        }
    }

    pub fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let Moment { pid, tid, time, .. } = record.at;
        match record.body {
            Body::DataMap(TaskEvent::Map { pid, mapped }) | Body::Task(TaskEvent::Map { pid, mapped }) => {
                let MappedFile { start, length, path, .. } = mapped;
                self.map(pid, start.0, length, path, matches!(record.body, Body::Task(_)));
            }
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.mapped.insert(pid, self.mapped.get(&parent_pid).cloned().unwrap_or_default());
            }
            Body::Task(TaskEvent::Name { pid, exec: true, .. }) => _ = self.mapped.remove(&pid),
            Body::Task(TaskEvent::Exit { pid, .. }) if !sink.tasks().is_alive(pid) => _ = self.mapped.remove(&pid),
            Body::Lost(_) => sink.warn_of_detail(
                "Records of page faults were lost, so faults on mapped files may be missing or misnamed. Calls are not affected."
                    .to_owned(),
            ),
            Body::Sample(ref sample) => {
                let Some(kind) = self.every.iter().chain(&self.with_stack).position(|own| Some(*own) == event) else {
                    return;
                };
                let is_major = kind % 2 == 1;
                let file = self.mapped.get(&pid).and_then(|mapped| mapped.get(sample.addr)).map(|found| found.1);
                let Some(file) = file.filter(|file| is_major || !self.code.contains(*file)) else { return };
                let key = Key { pid, tid, file: file.clone(), instruction: sample.ip, is_major };
                if kind < self.every.len() {
                    let first = || {
                        let frames = user_stack(sample, record.at, &mut self.scratch, sink).frames.clone();
                        (0, time, Unwound { frames, end: StackEnd::Unstated })
                    };
                    self.counts.entry(key).or_insert_with(first).0 += 1;
                } else {
                    let stack = user_stack(sample, record.at, &mut self.scratch, sink);
                    self.sites.add(key.site(), &stack, [1; 4], true);
                }
            }
            _ => {}
        }
    }

    /// Writes the faults since the last call. Each counts as the one page that it asked for.
    pub fn write(&mut self, rows: &mut Rows, sink: &mut Sink) {
        let page = rustix::param::page_size() as u64;
        // The loader touches a library's first pages before it maps the code.
        for (key, (count, time, leaf)) in
            self.counts.drain().filter(|(key, _)| key.is_major || !self.code.contains(&key.file))
        {
            let at = Moment { time, pid: key.pid, tid: key.tid, cpu: UNKNOWN_CPU };
            let what =
                What { op: Op::Fault, object: Some(&key.file), kind: Kind::Fault { is_major: key.is_major } };
            for (stack, [_, count, ..]) in self.sites.share(key.site(), [0, count, 0, 0]) {
                let alone = if leaf.frames.is_empty() { Stack::Unknown } else { Stack::Own(&leaf) };
                let stack = stack.as_deref().map_or(alone, Stack::Inferred);
                rows.write(at, what, stack, [count * page, count, 0, 0], sink);
            }
        }
        self.sites.next_round();
    }
}
