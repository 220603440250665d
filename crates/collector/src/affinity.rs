//! Keeps the agent's processes off isolated CPUs, and off those that the subject is pinned to.
//!
//! A thread that polls a network card on its own core must not share it with us. Where no CPU is
//! free, the agent takes those whose pinned threads are not running.

use farprof_log::Logged;
use farprof_sys::procfs;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::subject::is_agent;
use crate::{MILLISECOND, SECOND};

const CHECK_INTERVAL: u64 = 100 * MILLISECOND;
const CHECK_INTERVAL_A_THREAD: u64 = MILLISECOND;
/// How long a CPU counts as busy after a pinned thread was seen running there.
const BUSY_FOR: u64 = 3 * SECOND;

/// How the subject uses a CPU, ordered from the best place for the agent to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    Free,
    Pinned,
    Busy,
    Isolated,
}

struct Cpu {
    number: usize,
    isolated: bool,
    busy_until: u64,
}

pub struct Affinity {
    /// The CPUs that the agent was allowed at its start. It never moves to any other.
    cpus: Vec<Cpu>,
    current: CpuSet,
    next_check: u64,
}

pub fn isolated_cpus() -> Vec<u32> {
    let lists =
        ["isolated", "nohz_full"].map(|name| procfs::read_text(format!("/sys/devices/system/cpu/{name}")));
    let mut cpus: Vec<u32> = lists.iter().flatten().flat_map(|list| procfs::parse_cpu_list(list)).collect();
    cpus.sort_unstable();
    cpus.dedup();
    cpus
}

pub fn threads_of(pids: &[u32]) -> impl Iterator<Item = (u32, u32)> {
    pids.iter().flat_map(|&pid| procfs::threads(pid).into_iter().map(move |tid| (pid, tid)))
}

impl Affinity {
    pub fn new() -> Self {
        let (current, isolated) = (sched_getaffinity(None).unwrap_or_default(), isolated_cpus());
        let cpu = |number| Cpu { number, isolated: isolated.contains(&(number as u32)), busy_until: 0 };
        let cpus = (0..CpuSet::MAX_CPU).filter(|number| current.is_set(*number)).map(cpu).collect();
        Self { cpus, current, next_check: 0 }
    }

    /// Moves the agent if it must. `threads` are the subject's, by pid and tid.
    pub fn update(&mut self, threads: impl Iterator<Item = (u32, u32)>, now: u64) {
        if now < self.next_check {
            return;
        }
        let (mut pinned, mut count) = (CpuSet::new(), 0);
        for (pid, tid) in threads {
            count += 1;
            let Ok(allowed) = sched_getaffinity(Pid::from_raw(tid as i32)) else { continue };
            if self.cpus.iter().all(|cpu| cpu.isolated || allowed.is_set(cpu.number)) {
                continue;
            }
            let runs = procfs::thread_state(pid, tid) == Some(b'R');
            for cpu in self.cpus.iter_mut().filter(|cpu| allowed.is_set(cpu.number)) {
                pinned.set(cpu.number);
                if runs {
                    cpu.busy_until = now + BUSY_FOR;
                }
            }
        }
        self.next_check = now + CHECK_INTERVAL.max(count * CHECK_INTERVAL_A_THREAD);

        let use_of = |cpu: &Cpu| match pinned.is_set(cpu.number) {
            _ if cpu.isolated => Use::Isolated,
            true if cpu.busy_until > now => Use::Busy,
            true => Use::Pinned,
            false => Use::Free,
        };
        let (best, mut chosen) = (self.cpus.iter().map(use_of).min(), CpuSet::new());
        for cpu in self.cpus.iter().filter(|cpu| Some(use_of(cpu)) == best) {
            chosen.set(cpu.number);
        }
        if std::mem::replace(&mut self.current, chosen) != chosen {
            for (_, tid) in threads_of(&agent_processes()) {
                sched_setaffinity(Pid::from_raw(tid as i32), &chosen)
                    .ok_or_log(format_args!("move our thread {tid} to other CPUs"));
            }
        }
    }
}

/// The collector, the symbolizer and the supervisor, but not the launcher: the program would inherit its CPUs.
fn agent_processes() -> Vec<u32> {
    let own = std::process::id();
    let parent = |pid: &u32| procfs::parent_of(*pid);
    let children = procfs::pids().into_iter().filter(|pid| parent(pid) == Some(own) && is_agent(*pid));
    // sudo puts up to two processes between us and the supervisor.
    let above = std::iter::successors(parent(&own), parent).take(3).find(|pid| is_agent(*pid));
    [own].into_iter().chain(children).chain(above).collect()
}
