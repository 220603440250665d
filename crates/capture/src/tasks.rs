//! The processes and threads that are being recorded.

use std::sync::Arc;

use farprof_wire::{self as wire, ProcessId, ResultWriter, ThreadId};
use rustc_hash::FxHashMap;

use crate::{AddressSpace, LoadedModule, Loader, MappedFile};

/// The kernel cuts a task's name to this.
const MAX_NAME_BYTES: usize = 15;

/// Whether a task's `name` is what the kernel has left of `file_name`.
pub fn is_cut_name(name: &str, file_name: &str) -> bool {
    name.len() == MAX_NAME_BYTES && file_name.starts_with(name)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskEvent<'a> {
    /// A new thread if the pids are equal, and otherwise a new process.
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
        parent_tid: u32,
    },
    Name {
        pid: u32,
        tid: u32,
        name: &'a [u8],
        exec: bool,
    },
    Map {
        pid: u32,
        mapped: MappedFile<'a>,
    },
    Exit {
        pid: u32,
        tid: u32,
    },
}

#[derive(Default)]
struct Process {
    name: String,
    /// Given at the first sample: most short processes have none.
    id: Option<ProcessId>,
    space: AddressSpace,
    threads: u32,
    live_threads: u32,
    ever_threaded: bool,
    /// Stands for all of its threads, where a figure is known only for the process.
    any_thread: Option<ThreadId>,
}

#[derive(Default)]
pub(crate) struct Thread {
    pid: u32,
    name: String,
    id: Option<ThreadId>,
    /// The sweep during which it ended.
    ended: Option<u32>,
    /// The stack pointers of its last stack's frames. The next stack usually shares most.
    pub last_frames: Vec<u64>,
    /// From the record of its exec until its first sample in the new program.
    pub is_in_exec: bool,
}

#[derive(Default)]
pub struct Tasks {
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread>,
    sweeps: u32,
    /// Ids to free at the next sweep, and at the one after.
    retired: [(Vec<ThreadId>, Vec<ProcessId>); 2],
}

impl Tasks {
    /// Gives the module, if the event is a mapping.
    pub(crate) fn apply(
        &mut self,
        event: &TaskEvent,
        loader: &mut dyn Loader,
        writer: &mut ResultWriter,
    ) -> Option<Arc<LoadedModule>> {
        match *event {
            TaskEvent::Fork { pid, tid, parent_pid, parent_tid } => {
                let name = self.threads.get(&parent_tid).map(|parent| parent.name.clone());
                self.remove_thread(tid);
                if pid != parent_pid {
                    let parent = self.processes.get(&parent_pid);
                    let (name, space) =
                        parent.map(|parent| (parent.name.clone(), parent.space.clone())).unzip();
                    self.start_program(pid, name.unwrap_or_default(), space.unwrap_or_default());
                }
                self.thread(pid, tid).name = name.unwrap_or_default();
            }
            TaskEvent::Name { pid, tid, name, exec } => {
                let name = String::from_utf8_lossy(name).into_owned();
                if exec {
                    self.start_program(pid, name.clone(), AddressSpace::default());
                    self.thread(pid, tid).is_in_exec = true;
                }
                self.rename_thread(pid, tid, name.clone(), writer);
                let process = self.process(pid);
                if pid == tid && process.name.is_empty() {
                    process.name = name;
                }
            }
            TaskEvent::Map { pid, ref mapped } => {
                let module = loader.load(pid, mapped, writer);
                let process = self.process(pid);
                process.space.map(mapped, &module);
                let file_name = module.definition.path.rsplit('/').next().unwrap_or_default();
                if is_cut_name(&process.name, file_name) {
                    process.name = file_name.to_owned();
                }
                return Some(module);
            }
            TaskEvent::Exit { pid, tid } => {
                if let Some(thread) = self.threads.get_mut(&tid).filter(|thread| thread.pid == pid)
                    && thread.ended.is_none()
                {
                    thread.ended = Some(self.sweeps);
                    self.process(pid).live_threads -= 1;
                }
            }
        }
        None
    }

    pub(crate) fn rename_thread(&mut self, pid: u32, tid: u32, name: String, writer: &mut ResultWriter) {
        let thread = self.thread(pid, tid);
        if let Some(id) = thread.id {
            writer.rename_thread(id, name.clone());
        }
        thread.name = name;
    }

    /// Replaces whatever ran under `pid`, threads and all.
    fn start_program(&mut self, pid: u32, name: String, space: AddressSpace) {
        self.remove_thread(pid);
        if self.processes.get(&pid).is_some_and(|process| process.threads > 0) {
            let others: Vec<u32> = self.threads_of(pid).collect();
            others.into_iter().for_each(|tid| self.remove_thread(tid));
        }
        self.remove_process(pid);
        self.processes.insert(pid, Process { name, space, ..Process::default() });
    }

    fn remove_thread(&mut self, tid: u32) {
        let Some(thread) = self.threads.remove(&tid) else { return };
        self.retired[1].0.extend(thread.id);
        let process = self.process(thread.pid);
        process.threads -= 1;
        process.live_threads -= u32::from(thread.ended.is_none());
    }

    fn remove_process(&mut self, pid: u32) {
        if let Some(process) = self.processes.remove(&pid) {
            self.retired[1].0.extend(process.any_thread);
            self.retired[1].1.extend(process.id);
        }
    }

    fn process(&mut self, pid: u32) -> &mut Process {
        self.processes.entry(pid).or_default()
    }

    pub(crate) fn thread(&mut self, pid: u32, tid: u32) -> &mut Thread {
        if self.threads.get(&tid).is_none_or(|thread| thread.pid != pid) {
            self.remove_thread(tid);
            let process = self.process(pid);
            process.threads += 1;
            process.live_threads += 1;
            process.ever_threaded |= tid != pid;
            let name = process.name.clone();
            self.threads.insert(tid, Thread { pid, name, ..Thread::default() });
        }
        self.threads.entry(tid).or_default()
    }

    fn threads_of(&self, pid: u32) -> impl Iterator<Item = u32> {
        self.threads.iter().filter(move |(_, thread)| thread.pid == pid).map(|(tid, _)| *tid)
    }

    fn define_thread(&mut self, pid: u32, tid: u32, name: String, writer: &mut ResultWriter) -> ThreadId {
        let process = self.process(pid);
        let process_name =
            if process.name.is_empty() { format!("[pid {pid}]") } else { process.name.clone() };
        let name = if name.is_empty() { process_name.clone() } else { name };
        let process =
            *process.id.get_or_insert_with(|| writer.add_process(wire::Process { pid, name: process_name }));
        writer.add_thread(wire::Thread { process, tid, name })
    }

    pub fn thread_id(&mut self, pid: u32, tid: u32, writer: &mut ResultWriter) -> ThreadId {
        let thread = self.thread(pid, tid);
        if let Some(id) = thread.id {
            return id;
        }
        let name = thread.name.clone();
        let id = self.define_thread(pid, tid, name, writer);
        self.thread(pid, tid).id = Some(id);
        id
    }

    /// The thread to charge with a figure that is known only for the process: its one thread, or
    /// else a stand-in with tid 0.
    pub fn any_thread_id(&mut self, pid: u32, writer: &mut ResultWriter) -> ThreadId {
        match self.process(pid) {
            Process { ever_threaded: false, .. } => self.thread_id(pid, pid, writer),
            Process { any_thread: Some(id), .. } => *id,
            _ => {
                let id = self.define_thread(pid, 0, "[any thread]".to_owned(), writer);
                *self.process(pid).any_thread.insert(id)
            }
        }
    }

    pub fn space(&self, pid: u32) -> Option<&AddressSpace> {
        self.processes.get(&pid).map(|process| &process.space)
    }

    pub(crate) fn space_mut(&mut self, pid: u32) -> &mut AddressSpace {
        &mut self.process(pid).space
    }

    pub fn thread_name(&self, tid: u32) -> Option<&str> {
        self.threads.get(&tid).map(|thread| thread.name.as_str())
    }

    pub fn process_of(&self, tid: u32) -> Option<u32> {
        self.threads.get(&tid).map(|thread| thread.pid)
    }

    pub fn is_alive(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.live_threads > 0)
    }

    pub fn live_processes(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().filter(|(_, process)| process.live_threads > 0).map(|(pid, _)| *pid)
    }

    /// The live processes that are in the result.
    pub fn sampled_processes(&self) -> impl Iterator<Item = u32> {
        self.live_processes().filter(|pid| self.processes[pid].id.is_some())
    }

    pub fn rename_process(&mut self, pid: u32, name: &str, writer: &mut ResultWriter) {
        if let Some(process) = self.processes.get_mut(&pid).filter(|process| process.name != name) {
            name.clone_into(&mut process.name);
            if let Some(id) = process.id {
                writer.rename_process(id, name.to_owned());
            }
        }
    }

    /// The pid and tid of each thread that has not ended.
    pub fn live_threads(&self) -> impl Iterator<Item = (u32, u32)> {
        self.threads
            .iter()
            .filter(|(_, thread)| thread.ended.is_none())
            .map(|(tid, thread)| (thread.pid, *tid))
    }

    /// Frees the tasks that ended before the last sweep. Until then late records can use them.
    pub fn sweep(&mut self, writer: &mut ResultWriter) {
        let is_old = |thread: &Thread| thread.ended.is_some_and(|sweep| sweep < self.sweeps);
        let old: Vec<_> = self
            .threads
            .iter()
            .filter(|(_, thread)| is_old(thread))
            .map(|(tid, thread)| (thread.pid, *tid))
            .collect();
        for (pid, tid) in old {
            self.remove_thread(tid);
            if self.process(pid).threads == 0 {
                self.remove_process(pid);
            }
        }
        let (threads, processes) = std::mem::take(&mut self.retired[0]);
        threads.into_iter().for_each(|id| writer.forget_thread(id));
        processes.into_iter().for_each(|id| writer.forget_process(id));
        self.retired.swap(0, 1);
        self.sweeps += 1;
    }
}
