//! A process that has the heap shim: its threads, its code, and the stacks that it reports.

use farprof_capture::AddressSpace;
use farprof_elf::ProcessAddr;
use farprof_runtimes::python::ReportedPython;
use farprof_shm::Record;
use farprof_shm::heap::{MAX_FRAMES, NUMBERED_STACKS, kind};
use farprof_sys::procfs;
use farprof_wire::{Frame, ModuleId, Process, ProcessId, StackEnd, Thread, ThreadId};
use rustc_hash::FxHashMap;

use super::identity::Identity;
use super::python::{Python, PythonThread};
use super::stacks::{Node, Stacks};
use crate::sink::Sink;
use crate::subject::is_running;

const MAX_LINE_BYTES: usize = 32 << 10;

/// What a lane's records leave for the next ones.
#[derive(Default)]
pub struct ShimThread {
    pub id: ThreadId,
    pub tid: u32,
    /// The last stack sent, up to each of its frames, outermost first.
    stack: Vec<Node>,
    numbered: Vec<Node>,
    python: PythonThread,
    line: Vec<u8>,
}

pub struct ShimProcess {
    /// Its pid in our pid namespace if that is known, or else in its own.
    pub pid: u32,
    pub identity: Identity,
    pub name: String,
    pub has_own_malloc: bool,
    pub allocator: Option<ModuleId>,
    pub first_thread: ThreadId,
    /// Its pid as it knows it, which is its first thread's id.
    own_pid: u32,
    id: ProcessId,
    threads: FxHashMap<u32, ThreadId>,
    space: AddressSpace,
    python: Option<Python>,
    unknown: Frame,
    /// How the names start of the files whose frames are left out, as the shim's own are.
    tools: &'static [&'static str],
    hidden: Vec<ModuleId>,
}

fn text(words: impl Iterator<Item = u64>) -> impl Iterator<Item = u8> {
    words.flat_map(u64::to_le_bytes).take_while(|byte| *byte != 0)
}

fn name_at(record: Record, first: usize) -> String {
    String::from_utf8_lossy(&text(record.words_from(first).take(2)).collect::<Vec<_>>()).into_owned()
}

/// Of processes and their keys, the keys of those that have ended or called exec.
pub fn gone<'a>(all: impl Iterator<Item = (u64, &'a ShimProcess)> + Clone) -> Vec<u64> {
    let mut newest = FxHashMap::<u32, u64>::default();
    for (key, process) in all.clone() {
        let Some(pid) = process.identity.pid() else { continue };
        newest.entry(pid).and_modify(|known| *known = (*known).max(key)).or_insert(key);
    }
    let gone = all.filter(|(key, process)| match process.identity {
        Identity::Pid(pid) => newest[&pid] != *key || !is_running(pid),
        Identity::Gone => true,
        Identity::Hidden => false,
    });
    gone.map(|(key, _)| key).collect()
}

impl ShimProcess {
    /// From the first record of one of its threads.
    pub fn new(record: Record, unknown: Frame, tools: &'static [&'static str], sink: &mut Sink) -> Self {
        let identity = Identity::find(record.word(1) as u32, record.word(2));
        let (pid, name) = (identity.pid().unwrap_or(record.word(1) as u32), name_at(record, 4));
        Self {
            pid,
            identity,
            id: sink.add_process(Process { pid, name: name.clone() }),
            name,
            has_own_malloc: false,
            allocator: None,
            first_thread: ThreadId::default(),
            own_pid: record.word(1) as u32,
            threads: FxHashMap::default(),
            space: AddressSpace::default(),
            python: None,
            unknown,
            tools,
            hidden: Vec::new(),
        }
    }

    /// Takes the records about threads, code and stacks, and ignores the others.
    #[inline]
    pub fn take(&mut self, record: Record, lane: &mut ShimThread, stacks: &mut Stacks, sink: &mut Sink) {
        match record.kind {
            kind::STACK => self.change_stack(record, lane, stacks),
            kind::PYTHON => {
                let pid = self.pid_to_read();
                if let Some(python) = &mut self.python {
                    python.change(record, pid, &mut lane.python, sink);
                }
            }
            kind::THREAD => self.introduce(record.word(3) as u32, name_at(record, 6), lane, sink),
            kind::PROGRAM => {
                let [shim, allocator] = [0, 1].map(|word| Some(self.frame_at(record.word(word))?.module));
                self.hidden.extend(shim.filter(|shim| !self.hidden.contains(shim)));
                self.allocator = allocator;
                self.has_own_malloc = record.word(2) != 0;
            }
            kind::MAPPING => {
                lane.line.extend(text(record.words_from(0)).take(MAX_LINE_BYTES - lane.line.len()));
                if lane.line.ends_with(b"\n") {
                    self.add_mapping(&std::mem::take(&mut lane.line), sink);
                }
            }
            _ => {}
        }
    }

    /// For a record that has a stack.
    #[inline(always)]
    pub fn stack_of(&mut self, record: Record, lane: &ShimThread, stacks: &mut Stacks) -> Node {
        let numbered = lane.numbered.get(record.word(record.words.saturating_sub(1)) as usize);
        let stack = numbered.copied().unwrap_or(Node::root(StackEnd::NotUnwound));
        self.python.as_mut().map_or(stack, |python| python.interleave(stack, &lane.python, stacks))
    }

    /// Pid 0 has no directory and no memory, so a file is then looked for by its path and inode alone.
    fn pid_to_read(&self) -> u32 {
        self.identity.pid().unwrap_or(0)
    }

    fn change_stack(&mut self, record: Record, lane: &mut ShimThread, stacks: &mut Stacks) {
        lane.stack.truncate(record.word(1) as usize);
        let end = StackEnd::ALL.get(record.word(2) as usize).copied().unwrap_or(StackEnd::NotUnwound);
        let mut node = lane.stack.last().copied().unwrap_or(Node::root(end));
        for address in record.words_from(3).take(MAX_FRAMES - lane.stack.len()) {
            let frame = self.frame_at(address).unwrap_or(self.unknown);
            if !self.hidden.contains(&frame.module) {
                node = stacks.push(node, frame);
            }
            lane.stack.push(node);
        }
        lane.numbered.resize(NUMBERED_STACKS, Node::root(StackEnd::NotUnwound));
        lane.numbered[record.word(0) as usize % NUMBERED_STACKS] = node;
    }

    #[inline]
    fn frame_at(&self, address: u64) -> Option<Frame> {
        self.space
            .find(ProcessAddr(address))
            .map(|(module, address)| Frame { module: module.id, address: address.0 })
    }

    fn introduce(&mut self, tid: u32, name: String, lane: &mut ShimThread, sink: &mut Sink) {
        let is_first = self.threads.is_empty();
        // The shim spares itself the system call. It says so when a thread names itself.
        let name = match self.identity {
            _ if !name.is_empty() => Some(name),
            Identity::Pid(pid) if tid != self.own_pid && pid == self.own_pid => procfs::thread_name(pid, tid),
            _ => None,
        };
        lane.tid = tid;
        let new = Thread { process: self.id, tid, name: self.name.clone() };
        lane.id = *self.threads.entry(tid).or_insert_with(|| sink.add_thread(new));
        if let Some(name) = name {
            sink.rename_thread(lane.id, name);
        }
        if is_first {
            self.first_thread = lane.id;
        }
    }

    fn add_mapping(&mut self, line: &[u8], sink: &mut Sink) {
        let pid = self.pid_to_read();
        for map in procfs::parse_maps(line).filter(|map| map.start < map.end) {
            let module = sink.processes().map_into(&mut self.space, pid, &map);
            if self.python.is_none() {
                let found = ReportedPython::recognise(&module, &self.space, &mut sink.runtimes());
                self.python =
                    found.and_then(|found| found.map_err(|why| sink.explain(why)).ok()).map(Python::new);
            }
            let file_name = module.definition.path.rsplit('/').next().unwrap_or_default();
            if self.tools.iter().any(|tool| file_name.starts_with(tool)) && !self.hidden.contains(&module.id)
            {
                self.hidden.push(module.id);
            }
            if farprof_capture::is_cut_name(&self.name, file_name) {
                self.name = file_name.to_owned();
                sink.rename_process(self.id, self.name.clone());
            }
        }
    }

    /// It will have no more rows.
    pub fn forget(self, sink: &mut Sink) {
        for thread in self.threads.into_values() {
            sink.forget_thread(thread);
        }
        sink.forget_process(self.id);
    }
}
