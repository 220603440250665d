//! Adds up what /proc says of a subject, which needs no rights and no perf events.

use std::fs;

use farprof_sys::procfs::{self, field, read_text};
use farprof_wire::collector::Usage;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::SECOND;

#[derive(Default)]
pub struct Totals {
    pub usage: Usage,
    /// How long threads were ready to run, but had no CPU. `None` if the kernel keeps no such account.
    pub cpu_wait_ns: Option<u64>,
    pub io_wait_ns: u64,
    /// How often the subject was scanned.
    pub scans: u32,
}

#[derive(Default)]
pub struct Census {
    pub totals: Totals,
    /// The subject's processes, with the children that they have started since. Empty for the whole system.
    processes: FxHashSet<u32>,
    /// The children that were there before we attached.
    strangers: FxHashSet<u32>,
    /// Each running sum's last reading, by its task and its name.
    readings: FxHashMap<(u32, &'static str), u64>,
    last_scan: u64,
}

/// One scan's readings, against the last scan's.
struct Scan<'a> {
    last: &'a FxHashMap<(u32, &'static str), u64>,
    readings: FxHashMap<(u32, &'static str), u64>,
    counts: bool,
}

impl Scan<'_> {
    fn rise(&mut self, task: u32, name: &'static str, reading: Option<u64>) -> u64 {
        let last = self.last.get(&(task, name)).copied().unwrap_or(0);
        let reading = reading.unwrap_or(last);
        self.readings.insert((task, name), reading);
        if self.counts { reading.saturating_sub(last) } else { 0 }
    }
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split(' ').next()?.parse().ok()
}

fn children(pid: u32, tid: u32) -> Vec<u32> {
    let list = read_text(format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
    list.split(' ').filter_map(|child| child.parse().ok()).collect()
}

fn tick_ns() -> u64 {
    SECOND / rustix::param::clock_ticks_per_second()
}

impl Census {
    /// Whether it is followed already, or will be as a new child of one that is.
    pub fn follows(&self, pid: u32) -> bool {
        let parent = procfs::parent_of(pid).unwrap_or(0);
        self.processes.contains(&pid) || self.processes.contains(&parent) && !self.strangers.contains(&pid)
    }

    /// Leaves out what the process has used so far.
    pub fn add(&mut self, pid: u32) {
        self.strangers.extend(procfs::threads(pid).into_iter().flat_map(|tid| children(pid, tid)));
        self.processes.insert(pid);
        let mut scan = Scan { last: &self.readings, readings: FxHashMap::default(), counts: false };
        scan_process(pid, 0, &mut scan, &mut Totals::default());
        self.readings.extend(scan.readings);
    }

    /// With `counts` false, what has happened since the last scan is left out.
    pub fn scan(&mut self, now: u64, whole_system: bool, counts: bool) {
        let mut scan = Scan { last: &self.readings, readings: FxHashMap::default(), counts };
        let passed = if counts { now - self.last_scan } else { 0 };
        let mut resident = 0;
        if whole_system {
            resident = scan_system(&mut scan, &mut self.totals);
        }
        let mut waiting: Vec<u32> = self.processes.iter().copied().collect();
        while let Some(pid) = waiting.pop() {
            let Some(found) = scan_process(pid, passed, &mut scan, &mut self.totals) else {
                self.processes.remove(&pid);
                continue;
            };
            resident += found.resident_bytes;
            let new = |child: &u32| !self.strangers.contains(child) && self.processes.insert(*child);
            waiting.extend(found.children.into_iter().filter(new));
        }
        if counts {
            self.totals.usage.peak_bytes = self.totals.usage.peak_bytes.max(resident);
            self.totals.scans += 1;
        }
        (self.readings, self.last_scan) = (scan.readings, now);
    }
}

struct Process {
    resident_bytes: u64,
    children: Vec<u32>,
}

fn scan_process(pid: u32, passed: u64, scan: &mut Scan, totals: &mut Totals) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat: Vec<Option<u64>> =
        procfs::stat_fields(&stat).map(|field| str::from_utf8(field).ok()?.parse().ok()).collect();
    // proc(5) counts these fields from the pid.
    let mut rise = |name, place: usize| scan.rise(pid, name, stat.get(place - 3).copied().flatten());
    let usage = &mut totals.usage;
    usage.minor_faults += rise("minflt", 10);
    usage.major_faults += rise("majflt", 12);
    usage.user_ns += rise("utime", 14) * tick_ns();
    usage.system_ns += rise("stime", 15) * tick_ns();

    let mut process = Process { resident_bytes: 0, children: Vec::new() };
    for tid in procfs::threads(pid) {
        let read = |file| read_text(format!("/proc/{pid}/task/{tid}/{file}")).unwrap_or_default();
        let (status, schedstat) = (read("status"), read("schedstat"));
        let mut rise = |key| scan.rise(tid, key, number_after(&status, key));
        usage.switches += rise("voluntary_ctxt_switches") + rise("nonvoluntary_ctxt_switches");
        // A new high-water mark was set since the last scan, however briefly it was held.
        if rise("VmHWM") > 0 {
            usage.peak_bytes = usage.peak_bytes.max(number_after(&status, "VmHWM").unwrap_or(0) << 10);
        }
        process.resident_bytes =
            process.resident_bytes.max(number_after(&status, "VmRSS").unwrap_or(0) << 10);
        if field(&status, "State").is_some_and(|state| state.starts_with('D')) {
            totals.io_wait_ns += passed;
        }
        // Without the kernel's scheduler statistics, all three numbers are zero.
        if let Some(waited) = schedstat.split(' ').nth(1).filter(|_| schedstat != "0 0 0") {
            *totals.cpu_wait_ns.get_or_insert(0) += scan.rise(tid, "run_delay", waited.parse().ok());
        }
        process.children.extend(children(pid, tid));
    }
    Some(process)
}

/// Gives the memory in use.
fn scan_system(scan: &mut Scan, totals: &mut Totals) -> u64 {
    let [stat, vmstat, memory] =
        ["stat", "vmstat", "meminfo"].map(|file| read_text(format!("/proc/{file}")).unwrap_or_default());
    let mut rise = |text: &str, key: &'static str, columns: &[usize], name| {
        let line = text.lines().find(|line| line.split(' ').next() == Some(key)).unwrap_or_default();
        let numbers = columns.iter().map(|column| line.split_whitespace().nth(*column)?.parse::<u64>().ok());
        scan.rise(0, name, numbers.sum())
    };
    let usage = &mut totals.usage;
    usage.user_ns += rise(&stat, "cpu", &[1, 2], "user") * tick_ns();
    usage.system_ns += rise(&stat, "cpu", &[3, 6, 7], "system") * tick_ns();
    totals.io_wait_ns += rise(&stat, "cpu", &[5], "iowait") * tick_ns();
    usage.switches += rise(&stat, "ctxt", &[1], "ctxt");
    let major = rise(&vmstat, "pgmajfault", &[1], "major");
    usage.major_faults += major;
    usage.minor_faults += rise(&vmstat, "pgfault", &[1], "faults").saturating_sub(major);
    let kibibytes = |key| number_after(&memory, key);
    kibibytes("MemTotal")
        .unwrap_or(0)
        .saturating_sub(kibibytes("MemAvailable").or(kibibytes("MemFree")).unwrap_or(0))
        << 10
}
