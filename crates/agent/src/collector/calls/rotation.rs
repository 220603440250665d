//! Estimates the calls of each process's hottest functions, by giving them turns on its breakpoints.

use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::perf::{Event, Watch};
use farprof_sys::{clock, procfs};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::Ledger;
use super::entry::entry_of;
use super::estimate::{Estimate, Figures};
use super::window::{Breakpoints, Seen, Window, scaled, user_instructions};
use crate::collector::MILLISECOND;
use crate::collector::feed::keep_apart;
use crate::collector::recording::Recording;

/// Of a process's time, for traps. Moving the breakpoints takes the rest of the 5%.
const BUDGET: f64 = 0.035;
/// Opening, reading and closing a breakpoint interrupts its thread about as much as this many hits.
const HITS_TO_MOVE: f64 = 2.0;
/// A window is planned to cost this much, and is cut short if it costs twice that.
const WINDOW_COST_NS: f64 = 1e6;
const WINDOW_NS: std::ops::Range<f64> = 1e6..24e6;
const PEEK_INTERVAL: u64 = 6 * MILLISECOND;
/// Functions share a window while their traps together take less of it than this.
const SHARED_LOAD: f64 = 0.25;
/// A bound gains little from more windows.
const SWAMPED_REST: u64 = 100 * MILLISECOND;
const HOT_FUNCTIONS: usize = 12;
const HOT_SHARE: f64 = 0.01;
const MIN_HEAT: f64 = 2.0;
const HEAT_HALF_LIFE_NS: f64 = 5e8;
const MAX_THREADS: usize = 16;
const MAX_OPEN_WINDOWS: usize = 32;
const MAX_CACHED_ENTRIES: usize = 100_000;
/// Calls a sample are known well enough after this many samples.
const RATIO_SAMPLES: u64 = 50;
/// How much a function's calls a sample may differ between when it was watched and when it was not.
const RATIO_DOUBT: f64 = 0.2;

/// One function in all processes. Its calls while it was not watched are told from its samples then.
#[derive(Default)]
struct Function {
    watched_samples: u64,
    watched_calls: u64,
    unwatched_samples: u64,
    is_lower_bound: bool,
    last_pid: u32,
}

impl Function {
    fn write(&mut self, frame: Frame, figures: Figures, ledger: &Ledger, recording: &mut Recording) {
        self.watched_calls += figures.calls;
        self.is_lower_bound |= figures.is_lower_bound;
        ledger.write(self.last_pid, frame, figures, recording);
    }

    fn settle(&mut self, frame: Frame, ledger: &Ledger, recording: &mut Recording) {
        let (watched, unwatched) =
            (self.watched_samples as f64, std::mem::take(&mut self.unwatched_samples) as f64);
        let calls = self.watched_calls as f64 * unwatched / watched.max(1.0);
        if calls >= 1.0 {
            let variance =
                calls * calls * (1.0 / watched.max(1.0) + 1.0 / unwatched + RATIO_DOUBT * RATIO_DOUBT);
            let figures = Figures { calls: calls as u64, variance, is_lower_bound: self.is_lower_bound };
            ledger.write(self.last_pid, frame, figures, recording);
        }
    }
}

/// One function in one process.
struct Site {
    frame: Frame,
    /// Its recent samples.
    heat: f64,
    /// The share of a thread's time that its traps take. `None` before its first window.
    load: Option<f64>,
    due: u64,
    estimate: Estimate,
}

#[derive(Default)]
struct Process {
    sites: FxHashMap<ProcessAddr, Site>,
    heat: f64,
    /// The latest last.
    sampled_threads: Vec<u32>,
    /// With when it is to be closed.
    window: Option<(Window, u64)>,
    next_turn: u64,
    /// When it was last looked at, and its CPU time then.
    looked: Option<(u64, u64)>,
    /// These fade as the heat does.
    recent_ns: f64,
    recent_cpu_ns: f64,
    /// The time that traps may still take.
    credit: f64,
    trapped_ns: f64,
    /// On each thread, where there is a PMU, with what keeps its count apart.
    instructions: Option<Vec<(Event, Event)>>,
}

pub struct Rotation {
    breakpoints: Breakpoints,
    has_one_kind_of_core: bool,
    processes: FxHashMap<u32, Process>,
    functions: FxHashMap<Frame, Function>,
    entries: FxHashMap<Frame, Option<ElfAddr>>,
}

impl Rotation {
    pub fn new(breakpoints: Breakpoints, has_one_kind_of_core: bool) -> Self {
        let (processes, functions, entries) = Default::default();
        Self { breakpoints, has_one_kind_of_core, processes, functions, entries }
    }

    /// Takes a sample's user address, unless its function `is_named`.
    pub fn sample(
        &mut self,
        pid: u32,
        tid: u32,
        address: ProcessAddr,
        is_named: impl Fn(Frame) -> bool,
        recording: &Recording,
    ) {
        let Some((module, at)) = recording.capture.tasks.space(pid).and_then(|space| space.find(address))
        else {
            return;
        };
        if self.entries.len() > MAX_CACHED_ENTRIES {
            self.entries.clear();
        }
        let process = self.processes.entry(pid).or_default();
        process.heat += 1.0;
        process.sampled_threads.retain(|known| *known != tid);
        process.sampled_threads.push(tid);
        process.sampled_threads.drain(..process.sampled_threads.len().saturating_sub(MAX_THREADS));

        let entry = self
            .entries
            .entry(Frame { module: module.id, address: at.0 })
            .or_insert_with(|| entry_of(module, at));
        let Some(frame) = entry
            .map(|entry| Frame { module: module.id, address: entry.0 })
            .filter(|frame| !is_named(*frame))
        else {
            return;
        };
        let new = || Site { frame, heat: 0.0, load: None, due: 0, estimate: Estimate::default() };
        let site = process.sites.entry(ProcessAddr(address.0 - (at.0 - frame.address))).or_insert_with(new);
        site.heat += 1.0;
        let function = self.functions.entry(frame).or_default();
        function.last_pid = pid;
        *if site.estimate.has_begun() {
            &mut function.watched_samples
        } else {
            &mut function.unwatched_samples
        } += 1;
    }

    pub fn next_turn(&self) -> u64 {
        self.processes.values().map(|process| process.next_turn).min().unwrap_or(u64::MAX)
    }

    /// `taken` gives how many of a process's breakpoints others have.
    pub fn turn(&mut self, taken: impl Fn(u32) -> usize, ledger: &mut Ledger, recording: &mut Recording) {
        let now = recording.now();
        let mut open_windows = self.processes.values().filter(|process| process.window.is_some()).count();
        let due: Vec<u32> =
            self.processes.iter().filter(|entry| entry.1.next_turn <= now).map(|entry| *entry.0).collect();
        for pid in due {
            let Some(mut process) = self.processes.remove(&pid) else { continue };
            if let Some((window, end)) = &process.window {
                let seen = window.read(self.breakpoints.hit_ns);
                if now < *end && seen.worst_ns < 2.0 * WINDOW_COST_NS {
                    process.next_turn = (now + PEEK_INTERVAL).min(*end);
                    self.processes.insert(pid, process);
                    continue;
                }
                self.close_window(pid, &mut process, seen, ledger, recording);
                open_windows -= 1;
            }
            process.look(pid, now);
            let hot = self.hot_sites(pid, &mut process, ledger, recording);
            let slots = self.breakpoints.slots.saturating_sub(taken(pid));
            if slots == 0 && !hot.is_empty() {
                recording.warn(
                    "The named functions took every breakpoint, so no others were counted. Name fewer."
                        .into(),
                );
            }
            // Jittered, so that windows do not keep step with the program's own rhythm.
            let rest = (-process.credit / BUDGET).clamp(2.0 * WINDOW_NS.start, 2.0 * WINDOW_NS.end)
                * (0.5 + fastrand::f64());
            process.next_turn = now + rest as u64;
            if process.credit >= 0.0 && open_windows < MAX_OPEN_WINDOWS {
                self.open_window(pid, &mut process, hot, slots, recording);
                open_windows += usize::from(process.window.is_some());
            }
            // One that has gone quiet costs no more turns.
            if !process.sites.is_empty() || process.window.is_some() {
                self.processes.insert(pid, process);
            }
        }
    }

    /// The hot sites that are due, the longest waiting first. The others are watched no longer.
    fn hot_sites(
        &mut self,
        pid: u32,
        process: &mut Process,
        ledger: &Ledger,
        recording: &mut Recording,
    ) -> Vec<ProcessAddr> {
        let space = recording.capture.tasks.space(pid);
        let is_mapped = |address: ProcessAddr, frame: Frame| {
            space
                .and_then(|space| space.find(address))
                .is_some_and(|(module, at)| (module.id, at.0) == (frame.module, frame.address))
        };
        // What is watched stays so down to half the heat, so that sites do not flicker.
        let rank = |site: &Site| if site.estimate.has_begun() { 2.0 * site.heat } else { site.heat };
        let mut hot: Vec<_> = (process.sites.iter())
            .filter(|(address, site)| {
                rank(site) >= MIN_HEAT.max(HOT_SHARE * process.heat) && is_mapped(**address, site.frame)
            })
            .map(|(address, site)| (rank(site), site.due, *address))
            .collect();
        hot.sort_by(|a, b| b.0.total_cmp(&a.0));
        hot.truncate(HOT_FUNCTIONS);
        let progress = process.progress();
        process.sites.retain(|address, site| {
            if site.estimate.has_begun() && hot.iter().all(|hot| hot.2 != *address) {
                self.function(site.frame, pid).write(
                    site.frame,
                    site.estimate.end(progress),
                    ledger,
                    recording,
                );
            }
            site.heat >= MIN_HEAT / 8.0
        });
        hot.sort_by_key(|hot| hot.1);
        hot.into_iter().filter(|hot| hot.1 <= recording.now()).map(|hot| hot.2).collect()
    }

    fn function(&mut self, frame: Frame, pid: u32) -> &mut Function {
        let function = self.functions.entry(frame).or_default();
        function.last_pid = pid;
        function
    }

    fn open_window(
        &self,
        pid: u32,
        process: &mut Process,
        due: Vec<ProcessAddr>,
        slots: usize,
        recording: &mut Recording,
    ) {
        let (mut addresses, mut load) = (Vec::new(), 0.0);
        for address in due {
            let own = process.sites[&address].load.unwrap_or(SHARED_LOAD);
            if addresses.len() < slots && (addresses.is_empty() || load + own <= SHARED_LOAD) {
                addresses.push(address);
                load += own;
            }
        }
        if addresses.is_empty() {
            return;
        }
        let all_threads = procfs::threads(pid);
        let has_few_threads = all_threads.len() <= MAX_THREADS;
        let instructions = process.instructions.get_or_insert_with(|| {
            let mut attr = user_instructions();
            attr.set_inherit_thread(1);
            let threads = all_threads.iter().filter(|_| has_few_threads && self.has_one_kind_of_core);
            let open = |tid: &u32| {
                Some((Event::open(&attr, Watch::Thread(*tid), None).ok()?, keep_apart(*tid).ok()?))
            };
            threads.map(open).collect::<Option<_>>().unwrap_or_default()
        });
        let threads = if has_few_threads { &all_threads } else { &process.sampled_threads };
        match Window::open(threads, addresses, !instructions.is_empty()) {
            Ok(window) => {
                let length = (WINDOW_COST_NS / load).min(WINDOW_NS.end) * (0.6 + 0.4 * fastrand::f64());
                let is_new = window.addresses.iter().any(|address| process.sites[address].load.is_none());
                let (now, length) =
                    (recording.now(), if is_new { WINDOW_NS.start } else { length.max(WINDOW_NS.start) });
                process.next_turn = now + PEEK_INTERVAL.min(length as u64);
                process.window = Some((window, now + length as u64));
            }
            Err(error) => {
                process.next_turn += SWAMPED_REST;
                recording.warn(format!("Some calls were not counted, since a breakpoint could not be set: {error}. A debugger may hold them."));
            }
        }
    }

    fn close_window(
        &mut self,
        pid: u32,
        process: &mut Process,
        seen: Seen,
        ledger: &mut Ledger,
        recording: &mut Recording,
    ) {
        let Some(Window { addresses, .. }) = process.window.take().map(|(window, _)| window) else { return };
        let moving_ns = HITS_TO_MOVE * addresses.len() as f64 * self.breakpoints.hit_ns;
        // Threads that share a CPU hold each other up, and those that do not are slowed side by side.
        let busy_cpus = (process.recent_cpu_ns / process.recent_ns).max(1.0);
        process.credit -= (seen.worst_ns + moving_ns)
            .max((seen.trapped_ns + moving_ns * seen.running_threads as f64) / busy_cpus);
        process.trapped_ns += seen.trapped_ns;
        ledger.trapped_ns += seen.trapped_ns;
        process.look(pid, recording.now());
        let progress = process.progress();
        for ((address, glimpse), load) in addresses.iter().zip(seen.glimpses).zip(seen.loads) {
            let Some(site) = process.sites.get_mut(address) else { continue };
            site.due = recording.now();
            if glimpse.rate.is_some() {
                site.load = Some(site.load.map_or(load, |known| load.max((3.0 * known + load) / 4.0)));
            }
            // One function that swamps a window hides the pace of the others, which now know to keep apart.
            if glimpse.swamped && addresses.len() > 1 {
                continue;
            }
            site.due += if glimpse.swamped { SWAMPED_REST } else { 0 };
            self.function(site.frame, pid).write(
                site.frame,
                site.estimate.add(glimpse, progress),
                ledger,
                recording,
            );
        }
    }

    /// For a process that has ended, or runs another program.
    pub fn end_process(&mut self, pid: u32, ledger: &mut Ledger, recording: &mut Recording) {
        let Some(mut process) = self.processes.remove(&pid) else { return };
        if let Some(seen) = process.window.as_ref().map(|(window, _)| window.read(self.breakpoints.hit_ns)) {
            self.close_window(pid, &mut process, seen, ledger, recording);
        }
        process.look(pid, recording.now());
        let progress = process.progress();
        for site in process.sites.values_mut().filter(|site| site.estimate.has_begun()) {
            self.function(site.frame, pid).write(site.frame, site.estimate.end(progress), ledger, recording);
        }
    }

    /// Takes every breakpoint away, at a pause or at the end.
    pub fn stop(&mut self, ledger: &mut Ledger, recording: &mut Recording) {
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.end_process(pid, ledger, recording);
        }
        self.settle(1, ledger, recording);
    }

    pub fn tick(&mut self, ledger: &Ledger, recording: &mut Recording) {
        self.settle(RATIO_SAMPLES, ledger, recording);
    }

    fn settle(&mut self, min_samples: u64, ledger: &Ledger, recording: &mut Recording) {
        for (frame, function) in
            self.functions.iter_mut().filter(|entry| entry.1.watched_samples >= min_samples)
        {
            function.settle(*frame, ledger, recording);
        }
    }
}

impl Process {
    /// Earns credit for the time that has passed, and lets the heat fade.
    fn look(&mut self, pid: u32, now: u64) {
        let Some(cpu_ns) = clock::process_cpu(pid) else { return };
        let Some((then, cpu_then)) = self.looked.replace((now, cpu_ns)) else { return };
        let (passed, used) = (now.saturating_sub(then) as f64, cpu_ns.saturating_sub(cpu_then) as f64);
        // A program that mostly waits can bear more than its CPU time would allow.
        self.credit = (self.credit + BUDGET * passed.min(used + passed / 10.0)).min(2.0 * WINDOW_COST_NS);
        let kept = 0.5_f64.powf(passed / HEAT_HALF_LIFE_NS);
        self.heat *= kept;
        (self.recent_ns, self.recent_cpu_ns) =
            (self.recent_ns * kept + passed, self.recent_cpu_ns * kept + used);
        self.sites.values_mut().for_each(|site| site.heat *= kept);
    }

    fn progress(&self) -> f64 {
        match self.instructions.as_deref() {
            None | Some([]) => self.looked.map_or(0.0, |(_, cpu_ns)| cpu_ns as f64) - self.trapped_ns,
            Some(events) => events.iter().map(|(event, _)| scaled(event.counts().unwrap_or_default())).sum(),
        }
    }
}
