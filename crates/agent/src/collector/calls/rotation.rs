//! Estimates the calls of each process's hottest functions, by giving them turns on its breakpoints.

use farprof_capture::Moment;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::perf::{Event, Watch};
use farprof_sys::{clock, procfs};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::Ledger;
use super::callers::way_to;
use super::choice::{Choice, choose};
use super::entry::entry_of;
use super::functions::Functions;
use super::lines::{Heat, lines_around};
use super::site::Site;
use super::window::{Breakpoints, Seen, Window, scaled, user_instructions};
use crate::collector::MILLISECOND;
use crate::collector::feed::keep_apart;
use crate::collector::recording::Recording;

/// Of a process's time, for traps. The rest of the 5% is for what they cost beyond the trial.
const BUDGET: f64 = 0.03;
/// Opening, reading and closing a breakpoint interrupts its thread about as much as this many hits.
const HITS_TO_MOVE: f64 = 2.0;
/// A window is planned to cost this much, and is cut short if it costs twice that.
const WINDOW_COST_NS: f64 = 1e6;
const WINDOW_NS: std::ops::Range<f64> = 1e6..24e6;
const PEEK_INTERVAL: u64 = 6 * MILLISECOND;
/// A bound gains little from more windows.
const SWAMPED_REST: u64 = 100 * MILLISECOND;
/// Between two looks for the calls that a site's trapped callers miss.
const CHECK_REST: u64 = 40 * MILLISECOND;
const NOTABLE_DOUBT: f64 = 0.25;
const HOT_FUNCTIONS: usize = 12;
const HOT_SHARE: f64 = 0.01;
const MIN_HEAT: f64 = 2.0;
const HEAT_HALF_LIFE_NS: f64 = 5e8;
const MAX_THREADS: usize = 16;
const MAX_OPEN_WINDOWS: usize = 32;
const MAX_CACHED_ENTRIES: usize = 100_000;
/// Calls a sample are known well enough after this many samples.
const RATIO_SAMPLES: u64 = 50;

struct Turn {
    window: Window,
    end: u64,
    choice: Choice,
}

#[derive(Default)]
struct Process {
    /// By their entries.
    sites: FxHashMap<ProcessAddr, Site>,
    /// By line of code.
    heat: Heat<u64>,
    /// The latest last.
    sampled_threads: Vec<u32>,
    turn: Option<Turn>,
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
    functions: Functions,
    entries: FxHashMap<Frame, Option<ElfAddr>>,
}

impl Rotation {
    pub fn new(breakpoints: Breakpoints, has_one_kind_of_core: bool) -> Self {
        let (processes, functions, entries) = Default::default();
        Self { breakpoints, has_one_kind_of_core, processes, functions, entries }
    }

    /// Takes the sample that has just been unwound. It does not watch a function that `is_named`.
    pub fn sample(
        &mut self,
        at: Moment,
        cpu_ns: u64,
        is_named: impl Fn(Frame) -> bool,
        recording: &Recording,
    ) {
        let mut addresses = recording.capture.last_cursors().iter().map(|cursor| ProcessAddr(cursor.pc));
        let Some((space, address)) = recording.capture.tasks.space(at.pid).zip(addresses.next()) else {
            return;
        };
        let Some((module, in_module)) = space.find(address) else { return };
        let process = self.processes.entry(at.pid).or_default();
        // Time in a trap is our own, and makes nothing hot.
        if process.turn.as_ref().is_some_and(|turn| turn.window.addresses.contains(&address)) {
            return;
        }
        let lines =
            module.elf().and_then(|elf| Some(lines_around(elf.machine, elf.bytes_from(in_module)?, address)));
        let lines = lines.unwrap_or_default();
        process.turn.iter_mut().for_each(|turn| turn.window.sample(&lines, cpu_ns));
        process.heat.add(lines);
        process.sampled_threads.retain(|known| *known != at.tid);
        process.sampled_threads.push(at.tid);
        process.sampled_threads.drain(..process.sampled_threads.len().saturating_sub(MAX_THREADS));

        if self.entries.len() > MAX_CACHED_ENTRIES {
            self.entries.clear();
        }
        let frame_at = |address: ElfAddr| Frame { module: module.id, address: address.0 };
        let start = *self.entries.entry(frame_at(in_module)).or_insert_with(|| entry_of(module, in_module));
        let Some(frame) = start.map(frame_at).filter(|frame| !is_named(*frame)) else { return };
        let entry = ProcessAddr(address.0 - (in_module.0 - frame.address));
        let site = process.sites.entry(entry).or_insert_with(|| Site::new(frame, entry));
        site.heat.add([addresses.next().and_then(|address| way_to(entry, space, address))]);
        self.functions.sample(at.pid, frame, site.has_begun());
    }

    pub fn next_turn(&self) -> u64 {
        self.processes.values().map(|process| process.next_turn).min().unwrap_or(u64::MAX)
    }

    /// `taken` gives how many of a process's breakpoints others have.
    pub fn turn(&mut self, taken: impl Fn(u32) -> usize, ledger: &mut Ledger, recording: &mut Recording) {
        let now = recording.now();
        let mut open_windows = self.processes.values().filter(|process| process.turn.is_some()).count();
        let due: Vec<u32> =
            self.processes.iter().filter(|entry| entry.1.next_turn <= now).map(|entry| *entry.0).collect();
        for pid in due {
            let Some(mut process) = self.processes.remove(&pid) else { continue };
            if let Some(Turn { window, end, .. }) = &process.turn {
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
            let slots = self.breakpoints.slots.saturating_sub(taken(pid));
            self.place_traps(pid, &mut process, slots, ledger, recording);
            if slots == 0 && process.sites.values().any(|site| !site.traps.is_empty()) {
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
                self.open_window(pid, &mut process, slots, recording);
                open_windows += usize::from(process.turn.is_some());
            }
            // One that has gone quiet costs no more turns.
            if !process.sites.is_empty() || process.turn.is_some() {
                self.processes.insert(pid, process);
            }
        }
    }

    /// Gives traps to the hot sites, and takes them from the others.
    fn place_traps(
        &mut self,
        pid: u32,
        process: &mut Process,
        slots: usize,
        ledger: &Ledger,
        recording: &mut Recording,
    ) {
        let space = recording.capture.tasks.space(pid).cloned().unwrap_or_default();
        let is_mapped = |entry: ProcessAddr, frame: Frame| {
            space.find(entry).is_some_and(|(module, at)| (module.id, at.0) == (frame.module, frame.address))
        };
        // What is watched stays so down to half the heat, so that sites do not flicker.
        let rank = |site: &Site| if site.has_begun() { 2.0 * site.heat.all } else { site.heat.all };
        let least = MIN_HEAT.max(HOT_SHARE * process.heat.all);
        let mut hot: Vec<_> = (process.sites.iter())
            .filter(|(entry, site)| rank(site) >= least && is_mapped(**entry, site.frame))
            .map(|(entry, site)| (rank(site), *entry))
            .collect();
        hot.sort_by(|a, b| b.0.total_cmp(&a.0));
        hot.truncate(HOT_FUNCTIONS);
        let progress = process.progress();
        process.sites.retain(|entry, site| {
            let is_hot = hot.iter().any(|hot| hot.1 == *entry);
            let places =
                if is_hot { site.best_places(pid, &space, &process.heat, slots) } else { Vec::new() };
            for figures in site.move_traps(&places, progress) {
                self.functions.write(pid, site.frame, figures, ledger, recording);
            }
            site.heat.all >= MIN_HEAT / 8.0
        });
    }

    fn open_window(&self, pid: u32, process: &mut Process, slots: usize, recording: &mut Recording) {
        let choice = choose(&process.sites, slots, recording.now());
        if choice.addresses.is_empty() {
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
        match Window::open(threads, choice.addresses.clone(), !instructions.is_empty()) {
            Ok(window) => {
                let length =
                    (WINDOW_COST_NS / choice.load).min(WINDOW_NS.end) * (0.6 + 0.4 * fastrand::f64());
                let (now, length) = (
                    recording.now(),
                    if choice.is_new { WINDOW_NS.start } else { length.max(WINDOW_NS.start) },
                );
                process.next_turn = now + PEEK_INTERVAL.min(length as u64);
                process.turn = Some(Turn { window, end: now + length as u64, choice });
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
        let Some(Choice { addresses, owners, is_check, .. }) = process.turn.take().map(|turn| turn.choice)
        else {
            return;
        };
        let moving_ns = HITS_TO_MOVE * addresses.len() as f64 * self.breakpoints.hit_ns;
        // Threads that share a CPU hold each other up, and those that do not are slowed side by side.
        let busy_cpus = (process.recent_cpu_ns / process.recent_ns).max(1.0);
        if !is_check
            && seen.glimpses.iter().any(|glimpse| glimpse.doubt > NOTABLE_DOUBT)
            && seen.dragged_ns > 0.0
        {
            recording.explain(
                "A breakpoint can slow a loop that lies beside it, so some calls have a wide error, and may be too few. \
                 -k count-functions=NAME counts every call."
                    .into(),
            );
        }
        process.credit -= (seen.worst_ns + moving_ns)
            .max((seen.trapped_ns + seen.dragged_ns + moving_ns * seen.running_threads as f64) / busy_cpus);
        process.trapped_ns += seen.trapped_ns;
        ledger.trapped_ns += seen.trapped_ns;
        process.look(pid, recording.now());
        let progress = process.progress();
        // A check is for its last address alone.
        let first = if is_check { addresses.len() - 1 } else { 0 };
        for index in first..addresses.len() {
            let Some(site) = process.sites.get_mut(&owners[index]) else { continue };
            let Some(place) = site.traps.iter().position(|trap| trap.address == addresses[index]) else {
                continue;
            };
            let (glimpse, load) = if is_check {
                (site.rest_of(seen.glimpses[index], &seen.glimpses[..index]), seen.loads.iter().sum())
            } else {
                (seen.glimpses[index], seen.loads[index])
            };
            let trap = &mut site.traps[place];
            trap.due = recording.now();
            if glimpse.rate.is_some() {
                trap.load = Some(trap.load.map_or(load, |known| load.max((3.0 * known + load) / 4.0)));
            }
            // One function that swamps a window hides the pace of the others, which now know to keep apart.
            if glimpse.swamped && addresses.len() - first > 1 {
                continue;
            }
            trap.due += if glimpse.swamped { SWAMPED_REST } else { 0 };
            trap.due += if is_check && glimpse.rate.is_some() { CHECK_REST } else { 0 };
            let figures = site.add(place, glimpse, progress);
            self.functions.write(pid, site.frame, figures, ledger, recording);
        }
    }

    /// For a process that has ended, or runs another program.
    pub fn end_process(&mut self, pid: u32, ledger: &mut Ledger, recording: &mut Recording) {
        let Some(mut process) = self.processes.remove(&pid) else { return };
        if let Some(seen) = process.turn.as_ref().map(|turn| turn.window.read(self.breakpoints.hit_ns)) {
            self.close_window(pid, &mut process, seen, ledger, recording);
        }
        process.look(pid, recording.now());
        let progress = process.progress();
        for site in process.sites.values_mut() {
            for figures in site.move_traps(&[], progress) {
                self.functions.write(pid, site.frame, figures, ledger, recording);
            }
        }
    }

    /// Takes every breakpoint away, at a pause or at the end.
    pub fn stop(&mut self, ledger: &mut Ledger, recording: &mut Recording) {
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.end_process(pid, ledger, recording);
        }
        self.functions.settle(1, ledger, recording);
    }

    /// After the last stop.
    pub fn finish(&mut self, ledger: &Ledger, recording: &mut Recording) {
        self.functions.settle(0, ledger, recording);
    }

    pub fn tick(&mut self, ledger: &Ledger, recording: &mut Recording) {
        self.functions.settle(RATIO_SAMPLES, ledger, recording);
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
        self.heat.fade(kept);
        (self.recent_ns, self.recent_cpu_ns) =
            (self.recent_ns * kept + passed, self.recent_cpu_ns * kept + used);
        self.sites.values_mut().for_each(|site| site.heat.fade(kept));
    }

    fn progress(&self) -> f64 {
        match self.instructions.as_deref() {
            None | Some([]) => self.looked.map_or(0.0, |(_, cpu_ns)| cpu_ns as f64) - self.trapped_ns,
            Some(events) => events.iter().map(|(event, _)| scaled(event.counts().unwrap_or_default())).sum(),
        }
    }
}
