//! Finds the subject's threads, children, execs and mappings in /proc, since no event reports them.

use farprof_capture::TaskEvent;
use farprof_sys::signals::signal_bit;
use farprof_sys::{clock, procfs};
use rustc_hash::{FxHashMap, FxHashSet};

use super::hazards::{self, COMMONLY_IGNORED, Tracer, Tracers};
use super::thread::{AddressLayout, Stat, Thread};
use crate::budget::overhead::Chore;
use crate::processes::descendants::Descendants;
use crate::sink::Sink;

/// The most threads whose /proc files stay open. Each has two.
const THREADS_WITH_OPEN_FILES: usize = 200;
/// So many threads are cheap enough to look at before each stop.
const FEW_THREADS: u64 = 8;

#[derive(Default)]
struct Process {
    image: AddressLayout,
    /// The executable mappings, as last read.
    code: FxHashSet<(u64, u64, u64, u64)>,
    maps_read_at: u64,
    maps_cost: u64,
    /// Its own code or an ancestor's uses ptrace.
    has_tracer: bool,
    /// The signals that could wake one of its threads from a call that the kernel does not restart.
    disturbing: u64,
    next_scan_for_waits: u64,
    /// Threads whose time is settled. /proc lists them until they are reaped.
    ended: FxHashSet<u32>,
}

#[derive(Default)]
pub struct PolledTasks {
    pub threads: FxHashMap<u32, Thread>,
    processes: FxHashMap<u32, Process>,
    descendants: Descendants,
    tracers: Tracers,
    /// The launched process, while it is still the agent's launcher.
    launcher: Option<(u32, AddressLayout)>,
    /// Processes that have started or ended, with whether they run, for the accounts.
    pub changes: Vec<(u32, bool)>,
}

impl PolledTasks {
    pub fn launch(&mut self, pid: u32, sink: &mut Sink) {
        self.attach(pid, sink);
        self.descendants.launch(pid);
        self.launcher = Stat::of(pid).map(|stat| (pid, stat.image));
    }

    /// Takes in a running process, but not the children that it has already.
    pub fn attach(&mut self, pid: u32, sink: &mut Sink) {
        self.descendants.attach(pid);
        if !self.processes.contains_key(&pid) {
            self.add_process(pid, false, sink);
        }
    }

    fn add_process(&mut self, pid: u32, is_new: bool, sink: &mut Sink) {
        let Some(stat) = Stat::of(pid) else { return };
        sink.processes().apply(&TaskEvent::Name { pid, tid: pid, name: &stat.name, exec: true });
        self.processes.insert(pid, Process { image: stat.image, ..Process::default() });
        self.add_threads(pid, is_new, sink);
    }

    fn add_threads(&mut self, pid: u32, is_new: bool, sink: &mut Sink) {
        let (listed, Some(process)) = (procfs::threads(pid), self.processes.get_mut(&pid)) else { return };
        process.ended.retain(|tid| listed.contains(tid));
        for tid in listed {
            if process.ended.contains(&tid) && Stat::of(tid).is_none_or(|stat| stat.has_ended()) {
                continue;
            }
            // A thread that calls exec takes the first thread's id, and brings time that is counted already.
            let took_over = process.ended.remove(&tid) && tid == pid;
            let keep_open = self.threads.len() < THREADS_WITH_OPEN_FILES;
            self.threads.entry(tid).or_insert_with(|| {
                if tid != pid {
                    sink.processes().apply(&TaskEvent::Fork { pid, tid, parent_pid: pid, parent_tid: pid });
                }
                Thread::new(pid, tid, is_new && !took_over, keep_open, sink.now())
            });
        }
    }

    /// Looks for new threads and processes, if there can be any.
    pub fn find_new(&mut self, sink: &mut Sink) {
        let Some(new) = self.descendants.scan() else { return };
        self.processes.retain(|pid, _| self.descendants.contains(*pid));
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.add_threads(pid, true, sink);
        }
        for pid in new {
            self.add_process(pid, true, sink);
            self.changes.push((pid, true));
        }
        self.descendants.count_scan_time();
    }

    pub fn remove_thread(&mut self, tid: u32, sink: &mut Sink) {
        if let Some(Thread { pid, .. }) = self.threads.remove(&tid) {
            sink.processes().apply(&TaskEvent::Exit { pid, tid });
            self.changes.push((pid, false));
            if let Some(process) = self.processes.get_mut(&pid) {
                process.ended.insert(tid);
            }
        }
    }

    /// Takes note of an exec or a new name. Returns whether the thread runs the subject's code.
    pub fn update(&mut self, tid: u32, stat: &Stat, sink: &mut Sink) -> bool {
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
            sink.processes().apply(&TaskEvent::Name { pid, tid, name: &stat.name, exec });
        }
        if exec {
            // The new program may have started threads before we saw that it had begun.
            for (&tid, other) in self.threads.iter_mut().filter(|(_, other)| other.pid == pid) {
                other.name.clone_from(&stat.name);
                sink.processes().apply(&TaskEvent::Name { pid, tid, name: &stat.name, exec: false });
            }
        }
        true
    }

    /// Takes in the mappings that have changed. A library can take the place of another at any
    /// time, so this precedes every sample, unless the list is so long that it would take over.
    pub fn read_maps(&mut self, pid: u32, urgent: bool, sink: &mut Sink) {
        let start = sink.now();
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if !urgent && start < process.maps_read_at + Chore::BEFORE_STOP.interval_after(process.maps_cost) {
            return;
        }
        let maps = procfs::read_maps(pid).unwrap_or_default();
        process.maps_read_at = sink.now();
        // A read that was preempted says nothing of the next.
        process.maps_cost = (process.maps_read_at - start).min(maps.len() as u64 * 20);
        let known = std::mem::take(&mut process.code);
        let mut tracer = None;
        for map in procfs::parse_maps(&maps).filter(|map| map.executable) {
            let key = (map.start, map.end, map.offset, map.inode);
            process.code.insert(key);
            if !known.contains(&key) {
                sink.processes().apply_mapping(pid, &map);
                tracer = tracer.or(self.tracers.in_mapping(pid, &map));
            }
        }
        let mut found = tracer.map(|tracer| (pid, tracer));
        if found.is_none() && known.is_empty() {
            found = self.tracing_ancestor(pid).map(|ancestor| (ancestor, Tracer::Program));
        }
        if let (Some((owner, tracer)), Some(process)) = (found, self.processes.get_mut(&pid)) {
            process.has_tracer = true;
            sink.warn(tracer.explanation(&procfs::thread_name(owner, owner).unwrap_or_default()));
        }
    }

    fn tracing_ancestor(&mut self, mut pid: u32) -> Option<u32> {
        loop {
            pid = Stat::of(pid)?.parent;
            self.processes.get(&pid)?;
            if self.tracers.may_trace_descendants(pid) {
                return Some(pid);
            }
        }
    }

    /// Whether a stop would leave the program unharmed. If so, its mappings are up to date.
    pub fn prepare_stop(&mut self, pid: u32, tid: u32, stat: &Stat, sink: &mut Sink) -> bool {
        let has_tracer = |tasks: &Self| tasks.processes.get(&pid).is_none_or(|process| process.has_tracer);
        if has_tracer(self) || self.threads.get(&tid).is_none_or(|thread| thread.is_spared) {
            return false;
        }
        if self.could_divert_signal(pid, tid, stat, sink.now()) == Some(true) {
            sink.warn(format!(
                "Some time of thread {} is [unsampled]: a signal that it ignores, such as SIGCHLD, could arrive \
                 during a sample and make another thread's wait fail. Allow perf events to sample it.",
                String::from_utf8_lossy(&stat.name)
            ));
            return false;
        }
        self.read_maps(pid, false, sink);
        !has_tracer(self)
    }

    /// The kernel does not discard an ignored signal that is sent to a traced thread. While that
    /// thread is stopped, the signal wakes another one, whose call we cannot restart.
    fn could_divert_signal(&mut self, pid: u32, tid: u32, stat: &Stat, now: u64) -> Option<bool> {
        const CHILD: u64 = signal_bit(libc::SIGCHLD);
        if stat.threads == 1 {
            return Some(false);
        }
        // `kill` sends to the first thread, and a child's end to the thread that started the child.
        let mut expected = if tid == pid { stat.ignored & !COMMONLY_IGNORED & !CHILD } else { 0 };
        if (stat.caught | stat.ignored) & CHILD == 0
            && self.threads.get_mut(&tid)?.runs_children(tid, stat, now)
        {
            expected |= CHILD;
        }
        let process = self.processes.get_mut(&pid)?;
        if expected != 0 && expected & process.disturbing == 0 && now >= process.next_scan_for_waits {
            let start = clock::monotonic();
            for other in procfs::threads(pid) {
                if other != tid && hazards::waits_without_restart(pid, other) {
                    process.disturbing |= Stat::of(other).map_or(0, |stat| !stat.blocked);
                }
            }
            if stat.threads > FEW_THREADS {
                process.next_scan_for_waits =
                    now + Chore::BEFORE_STOP.interval_after(clock::monotonic() - start);
            }
        }
        Some(expected & process.disturbing != 0)
    }
}
