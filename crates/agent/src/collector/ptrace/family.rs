//! Finds the subject's threads, children, execs and mappings in /proc, since no event reports them.

use farprof_capture::TaskEvent;
use farprof_sys::procfs;
use rustc_hash::{FxHashMap, FxHashSet};

use super::thread::{Image, Stat, Thread};
use crate::collector::descendants::Descendants;
use crate::collector::recording::Recording;

/// Each of these has two files open.
const THREADS_WITH_OPEN_FILES: usize = 200;
/// Reading mappings takes at most this fraction of our time.
const TIME_SHARE: u64 = 20;

#[derive(Default)]
struct Process {
    image: Image,
    /// The executable mappings, as last read.
    code: FxHashSet<(u64, u64, u64, u64)>,
    maps_read_at: u64,
    maps_cost: u64,
}

#[derive(Default)]
pub struct Family {
    pub threads: FxHashMap<u32, Thread>,
    processes: FxHashMap<u32, Process>,
    descendants: Descendants,
    /// The launched process, while it is still the agent's launcher.
    launcher: Option<(u32, Image)>,
    /// Processes that have started or ended, with whether they run, for the accounts.
    pub changes: Vec<(u32, bool)>,
}

impl Family {
    pub fn launch(&mut self, pid: u32, recording: &mut Recording) {
        self.attach(pid, recording);
        self.descendants.launch(pid);
        self.launcher = Stat::of(pid).map(|stat| (pid, stat.image));
    }

    /// Takes in a running process, but not the children that it has already.
    pub fn attach(&mut self, pid: u32, recording: &mut Recording) {
        self.descendants.attach(pid);
        if !self.processes.contains_key(&pid) {
            self.add_process(pid, false, recording);
        }
    }

    fn add_process(&mut self, pid: u32, is_new: bool, recording: &mut Recording) {
        let Some(stat) = Stat::of(pid) else { return };
        recording.apply(&TaskEvent::Name { pid, tid: pid, name: &stat.name, exec: true });
        self.processes.insert(pid, Process { image: stat.image, ..Process::default() });
        self.add_threads(pid, is_new, recording);
    }

    fn add_threads(&mut self, pid: u32, is_new: bool, recording: &mut Recording) {
        for tid in procfs::threads(pid) {
            let keep_open = self.threads.len() < THREADS_WITH_OPEN_FILES;
            self.threads.entry(tid).or_insert_with(|| {
                if tid != pid {
                    recording.apply(&TaskEvent::Fork { pid, tid, parent_pid: pid, parent_tid: pid });
                }
                Thread::new(pid, tid, is_new, keep_open, recording.now())
            });
        }
    }

    /// Looks for new threads and processes, if there can be any.
    pub fn scan(&mut self, recording: &mut Recording) {
        let Some(new) = self.descendants.scan() else { return };
        self.processes.retain(|pid, _| self.descendants.contains(*pid));
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.add_threads(pid, true, recording);
        }
        for pid in new {
            self.add_process(pid, true, recording);
            self.changes.push((pid, true));
        }
        self.descendants.count_scan_time();
    }

    pub fn remove_thread(&mut self, tid: u32, recording: &mut Recording) {
        if let Some(Thread { pid, .. }) = self.threads.remove(&tid) {
            recording.apply(&TaskEvent::Exit { pid, tid });
            self.changes.push((pid, false));
        }
    }

    /// Takes note of an exec or a new name. Returns whether the thread runs the subject's code.
    pub fn update(&mut self, tid: u32, stat: &Stat, recording: &mut Recording) -> bool {
        let Some(thread) = self.threads.get_mut(&tid) else { return false };
        let (pid, Some(process)) = (thread.pid, self.processes.get_mut(&thread.pid)) else { return false };
        // In the middle of an exec or an exit there is no image.
        if self.launcher == Some((pid, stat.image)) || stat.image.contains(&0) && stat.image != process.image
        {
            return false;
        }
        let exec = stat.image != process.image;
        if exec {
            *process = Process { image: stat.image, ..Process::default() };
        }
        if exec || stat.name != thread.name {
            thread.name.clone_from(&stat.name);
            recording.apply(&TaskEvent::Name { pid, tid, name: &stat.name, exec });
        }
        if exec {
            // The new program may have started threads before we saw that it had begun.
            for (&tid, other) in self.threads.iter_mut().filter(|(_, other)| other.pid == pid) {
                other.name.clone_from(&stat.name);
                recording.apply(&TaskEvent::Name { pid, tid, name: &stat.name, exec: false });
            }
        }
        true
    }

    /// Takes in the mappings that have changed. A library can take the place of another at any
    /// time, so this precedes every sample, unless the list is so long that it would take over.
    pub fn read_maps(&mut self, pid: u32, urgent: bool, recording: &mut Recording) {
        let start = recording.now();
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if !urgent && start < process.maps_read_at + process.maps_cost * TIME_SHARE {
            return;
        }
        let maps = procfs::read_maps(pid).unwrap_or_default();
        process.maps_read_at = recording.now();
        // A read that was preempted says nothing of the next.
        process.maps_cost = (process.maps_read_at - start).min(maps.len() as u64 * 20);
        let known = std::mem::take(&mut process.code);
        for map in procfs::parse_maps(&maps).filter(|map| map.executable) {
            let key = (map.start, map.end, map.offset, map.inode);
            process.code.insert(key);
            if !known.contains(&key) {
                recording.apply_mapping(pid, &map);
            }
        }
    }
}
