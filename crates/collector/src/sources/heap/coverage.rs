//! Finds the processes of which the shim sees too little, by comparing their heap with their resident size.

use farprof_sys::procfs;
use farprof_wire::{Doubt, Note};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::memory::Growth;
use crate::preloaded::{has_own_filter, libraries};

/// Stacks, static data and an allocator's spare pages come to about this.
const USUAL_EXTRA_BYTES: u64 = 8 << 20;
/// The same for a thread, with what the shim keeps for it.
const THREAD_BYTES: u64 = 64 << 10;

/// The memory of a process that the shim has tracked, to compare with its resident size.
#[derive(Clone, Copy, Default)]
pub struct Tracked {
    pub heap: u64,
    pub mapped: u64,
    /// How many have run at one time.
    pub threads: u64,
}

#[derive(Clone, Default)]
struct Process {
    name: String,
    growth: u64,
    tracked: Tracked,
    is_running: bool,
    is_reported: bool,
    /// Whether it is known if its latest program has the shim.
    is_checked: bool,
}

#[derive(Default)]
pub struct Coverage {
    processes: FxHashMap<u32, Process>,
    /// The worst case among the processes that have ended.
    worst_ended: Option<Process>,
}

impl Process {
    fn is_unexplained(&self) -> bool {
        let Tracked { heap, threads, .. } = self.tracked;
        self.growth > heap + heap / 3 + USUAL_EXTRA_BYTES + threads * THREAD_BYTES
    }
}

impl Coverage {
    /// Takes in what the shim has seen so far.
    pub fn add_tracked(&mut self, tracked: FxHashMap<u32, Tracked>) {
        for (pid, tracked) in tracked {
            let known = &mut self.processes.entry(pid).or_default().tracked;
            *known = Tracked {
                heap: known.heap.max(tracked.heap),
                mapped: known.mapped.max(tracked.mapped),
                threads: known.threads.max(tracked.threads),
            };
        }
    }

    /// Takes in a reading of every process. Those that it no longer lists are forgotten.
    pub fn add_growth(&mut self, all: Vec<Growth>) {
        let listed: FxHashSet<u32> = all.iter().map(|growth| growth.pid).collect();
        let ended = self.processes.extract_if(|pid, _| !listed.contains(pid)).map(|(_, process)| process);
        let ended: Vec<_> = ended.chain(self.worst_ended.take()).collect();
        self.worst_ended = worst_of(&ended).cloned();
        for Growth { pid, name, bytes, has_ended } in all {
            let process = self.processes.entry(pid).or_default();
            process.is_checked &= process.name == name;
            (process.name, process.growth, process.is_running) = (name, bytes, !has_ended);
        }
    }

    /// The running programs that have turned out to lack the shim since the last call, with their names.
    pub fn newly_without_shim(&mut self) -> Vec<(u32, String)> {
        let mut lacking = Vec::new();
        for (pid, process) in
            self.processes.iter_mut().filter(|(_, process)| process.is_running && !process.is_checked)
        {
            let has_shim = has_shim(*pid);
            process.is_checked = has_shim.is_some();
            if has_shim == Some(false) {
                lacking.push((*pid, process.name.clone()));
            }
        }
        lacking
    }

    /// The running processes whose growth has turned out to be unexplained since the last call.
    pub fn newly_unexplained(&mut self) -> Vec<u32> {
        let mut pids = Vec::new();
        for (pid, process) in &mut self.processes {
            if process.is_running && !process.is_reported && process.is_unexplained() {
                process.is_reported = true;
                pids.push(*pid);
            }
        }
        pids
    }

    fn worst(&self) -> Option<&Process> {
        worst_of(self.processes.values().chain(&self.worst_ended))
    }

    pub fn is_mostly_unseen(&self) -> bool {
        self.worst().is_some_and(|process| process.tracked.heap + process.tracked.mapped < process.growth / 4)
    }

    /// For the summary, about the process with the most growth that its heap does not account for.
    pub fn warning(&self) -> Option<Note> {
        let process = self.worst()?;
        // What an allocator such as Python's maps for itself is in the totals, though its blocks are not.
        let tracked = Tracked { heap: process.tracked.heap + process.tracked.mapped, ..process.tracked };
        let is_missing = Process { tracked, ..process.clone() }.is_unexplained();
        Some(Note { doubt: if is_missing { Doubt::Totals } else { Doubt::Detail }, text: explain(process) })
    }
}

fn worst_of<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Option<&'a Process> {
    let unexplained = processes.into_iter().filter(|process| process.is_unexplained());
    unexplained.max_by_key(|process| process.growth - process.tracked.heap)
}

/// `None` while it is too early to tell: the kernel maps the vdso last, and a loader maps what
/// it preloads before the C library.
fn has_shim(pid: u32) -> Option<bool> {
    let read_once = || {
        let maps = String::from_utf8_lossy(&procfs::read_maps(pid).ok()?).into_owned();
        let has_shim = maps.contains(&libraries::HEAP.prefix());
        // One that starts under a filter never joins the segment.
        if has_shim && !maps.contains("/SYSV") && !maps.contains("/memfd:libfarprof") && has_own_filter(pid) {
            return Some(false);
        }
        // Debian's musl calls its loader libc.so.
        let has_loader = maps.contains("/ld-") || maps.contains("/libc.so\n");
        let has_libc = !has_loader || maps.contains("/libc.so.") || maps.contains("/libc-");
        (has_shim || has_libc && maps.contains("[vdso]")).then_some(has_shim)
    };
    // The file is read in pieces, so one look can mix two moments.
    Some(read_once()? || read_once()?)
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn explain(&Process { ref name, growth, tracked, .. }: &Process) -> String {
    let cause = if tracked.heap + tracked.mapped >= growth / 2 && tracked.mapped >= growth / 8 {
        format!(
            "It mapped {} for itself (--filter kind=mmap): if an allocator of its own divides that up, those blocks are not seen.",
            mebibytes(tracked.mapped)
        )
    } else {
        "The rest is not seen: it may be a built-in allocator, static data, stacks or fragmentation."
            .to_owned()
    };
    format!(
        "The resident size of {name} grew by {}, but the heap that was seen explains only {}. {cause}",
        mebibytes(growth),
        mebibytes(tracked.heap)
    )
}
