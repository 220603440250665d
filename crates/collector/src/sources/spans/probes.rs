//! Keeps traps on the spans' instructions in every process of the subject, across forks and execs.
//!
//! Invariant: a hit counts only in a process that is known to have that trap on all its threads.
//! Wherever a span may have gone unseen, [`Probes::missed`] says so.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use farprof_capture::perf::{fields, register_mask};
use farprof_capture::{LoadedModule, TaskEvent};
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_log::info;
use farprof_sys::probe::Uprobe;
use farprof_unwind::Arch;
use farprof_wire::ModuleId;
use farprof_wire::latency::SpanSpec;
use rustc_hash::{FxHashMap, FxHashSet};

use super::choice::{Choice, Means, choose};
use super::lines::{LINE_BYTES, breakpoints_slow_their_line};
use super::semaphores::Semaphores;
use super::sites::{Finder, Role, Sites};
use super::trap::{Closer, Tools, Trap};
use crate::breakpoints::Breakpoints;
use crate::obstacles;
use crate::perf::{EventId, PerfEvent, counting_attr};
use crate::sink::Sink;
use crate::source::{Context, Setup};

/// The most traps in one process.
const MAX_TRAPS: usize = 64;
/// A breakpoint gives way to a uprobe after this many CPU samples in its line, if they are this share of all.
const HOT_SAMPLES: u64 = 5;
const HOT_SHARE: u64 = 20;
/// What a uprobe's hit is taken to cost where there is no breakpoint to measure. It takes one trap or two.
const UPROBE_HIT_NS: u64 = 5000;
/// A hit that writes a record, in a real program, beside one that is only counted: 4.9 against 3.6 µs.
const RECORDED_HIT_PERCENT: u64 = 135;

/// A watched instruction in a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Site {
    pub span: usize,
    pub role: Role,
    pub is_go: bool,
    /// For an entry: the places that it returns to get traps as they are seen.
    pub learns: bool,
    /// It is known to be where an instruction starts.
    is_certain: bool,
    /// A breakpoint here slows hot code: see [`super::lines`].
    is_hot: bool,
    /// The function or probe that it is for.
    origin: Option<ProcessAddr>,
    address: ProcessAddr,
    module: ModuleId,
}

struct Armed {
    site: Site,
    trap: Trap,
    /// A child that was forked before this time lacks it.
    since: u64,
    holders: FxHashSet<u32>,
    /// CPU samples in its line.
    samples_beside: u64,
}

/// What a process still needs.
#[derive(Clone)]
enum Wanted {
    /// The last is what to add to the module's addresses.
    Sites(Sites, Arc<LoadedModule>, u64),
    Site(Site),
}

pub struct Probes {
    pub event: EventId,
    specs: Vec<SpanSpec>,
    pub finder: Finder,
    by_module: FxHashMap<ModuleId, Rc<[Sites]>>,
    breakpoints: Option<Breakpoints>,
    has_uprobes: bool,
    slows_lines: bool,
    /// CPU samples while the probes were on, where that matters.
    samples: u64,
    closer: Closer,
    armed: Vec<Armed>,
    /// The place in `armed` of each event, by the kernel's id.
    places: FxHashMap<u64, usize>,
    wanted: Vec<(u32, Wanted)>,
    /// The traps that could not be set, so that each is tried once.
    refused: FxHashSet<(u32, ProcessAddr)>,
    pub semaphores: Semaphores,
    /// Threads have begun or ended in these processes, which have uprobes.
    changed: FxHashSet<u32>,
    ended_threads: Vec<u32>,
    is_on: bool,
    /// For each span, whether any file had it, and whether some of its spans may have gone unseen.
    pub found: Vec<bool>,
    pub missed: Vec<bool>,
    /// Whether a breakpoint, and a uprobe, has been set.
    used: [bool; 2],
}

impl Probes {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let mut attr = counting_attr(0, 0);
        // The one word of stack is the return address.
        (attr.sample_period, attr.sample_regs_user, attr.sample_stack_user) =
            (1, register_mask(Arch::NATIVE), 8);
        let fields = fields::REGS_USER | fields::STACK_USER;
        let event = PerfEvent {
            fields,
            stack: false,
            is_per_thread: true,
            from_any_task: true,
            ..PerfEvent::new(attr)
        };
        let specs = setup.plan.knobs.spans.clone();
        Ok(Self {
            event: setup.perf.add(event),
            finder: Finder::new(setup.plan),
            by_module: FxHashMap::default(),
            breakpoints: Breakpoints::measure(),
            has_uprobes: Uprobe::is_supported() && obstacles::holds(&obstacles::rights(), "CAP_SYS_ADMIN"),
            slows_lines: breakpoints_slow_their_line(),
            samples: 0,
            closer: Closer::start()?,
            armed: Vec::new(),
            places: FxHashMap::default(),
            wanted: Vec::new(),
            refused: FxHashSet::default(),
            semaphores: Semaphores::default(),
            changed: FxHashSet::default(),
            ended_threads: Vec::new(),
            is_on: !setup.paused,
            found: specs.iter().map(|spec| matches!(spec, SpanSpec::Itt(_))).collect(),
            missed: vec![false; specs.len()],
            used: [false; 2],
            specs,
        })
    }

    pub fn can_trap(&self) -> bool {
        self.breakpoints.is_some() || self.has_uprobes
    }

    pub fn hit_ns(&self) -> u64 {
        self.breakpoints.map_or(UPROBE_HIT_NS, |breakpoints| breakpoints.hit_ns * RECORDED_HIT_PERCENT / 100)
    }

    /// Whether the program still takes the traps of uprobes that are being closed.
    pub fn is_closing(&self) -> bool {
        self.closer.is_busy()
    }

    pub fn describe(&self) -> String {
        let cost = self.hit_ns().div_ceil(1000);
        match self.used {
            [_, false] => format!("hardware breakpoints, which add about {cost} µs to each"),
            [false, true] => "uprobes".to_owned(),
            [true, true] => "hardware breakpoints and uprobes".to_owned(),
        }
    }

    pub fn site_of(&self, event_id: u64, pid: u32) -> Option<Site> {
        let armed = &self.armed[*self.places.get(&event_id)?];
        armed.holders.contains(&pid).then_some(armed.site)
    }

    fn held_by(&self, pid: u32) -> impl Iterator<Item = &Armed> {
        self.armed.iter().filter(move |armed| armed.holders.contains(&pid))
    }

    fn has(&self, pid: u32, site: Site) -> bool {
        let key = |site: Site| (site.span, site.address, std::mem::discriminant(&site.role));
        self.held_by(pid).any(|armed| key(armed.site) == key(site))
    }

    /// Takes note that a call of `entry` will return to `address`.
    pub fn learn(&mut self, pid: u32, entry: Site, address: ProcessAddr, sink: &Sink) {
        let Some((module, _)) = sink.tasks().space(pid).and_then(|space| space.find(address)) else {
            return self.missed[entry.span] = true;
        };
        let site =
            Site { role: Role::AfterCall, learns: false, is_hot: false, address, module: module.id, ..entry };
        if !self.has(pid, site) {
            self.missed[site.span] = true;
            let is_it = |(own, wanted): &(u32, Wanted)| {
                *own == pid && matches!(wanted, Wanted::Site(own) if *own == site)
            };
            if !self.refused.contains(&(pid, address)) && !self.wanted.iter().any(is_it) {
                self.wanted.push((pid, Wanted::Site(site)));
            }
        }
    }

    /// Takes a CPU sample of user code, and returns whether a breakpoint slowed that code.
    pub fn sample(&mut self, pid: u32, address: ProcessAddr) -> bool {
        if !self.slows_lines || !self.is_on {
            return false;
        }
        self.samples += 1;
        let is_here = |armed: &Armed| {
            armed.site.address.0 / LINE_BYTES == address.0 / LINE_BYTES
                && armed.trap.is_breakpoint()
                && armed.holders.contains(&pid)
        };
        // In a virtual machine, the time of a hit is sampled at its instruction.
        if self.armed.iter().any(|armed| is_here(armed) && armed.site.address == address) {
            return false;
        }
        self.armed.iter_mut().filter(|armed| is_here(armed)).map(|armed| armed.samples_beside += 1).count()
            > 0
    }

    /// Has uprobes replace the breakpoints that slow hot code, or else warns. Returns whether it replaces any.
    pub fn spare_hot_code(&mut self, sink: &mut Sink) -> bool {
        let (least, mut replaces) = (HOT_SAMPLES.max(self.samples / HOT_SHARE), false);
        for Armed { site, holders, samples_beside, .. } in
            self.armed.iter_mut().filter(|armed| armed.samples_beside >= least)
        {
            *samples_beside = 0;
            if self.has_uprobes && site.is_certain {
                self.wanted
                    .extend(holders.drain().map(|pid| (pid, Wanted::Site(Site { is_hot: true, ..*site }))));
                replaces = true;
            } else {
                sink.warn(format!(
                    "The spans of {} are too long: this processor slows the code beside a breakpoint, and a hot loop \
                     is there. {}",
                    self.specs[site.span],
                    if self.has_uprobes { "Mark them as ITT tasks." } else { "Add --sudo, or mark them as ITT tasks." }
                ));
            }
        }
        replaces
    }

    /// Looks for the spans in the code that a process has in `range`.
    pub fn search(&mut self, pid: u32, range: Range<ProcessAddr>, sink: &Sink) {
        let Some(space) = sink.tasks().space(pid) else { return };
        for (start, module, first) in space.modules().filter(|piece| range.contains(&piece.0)) {
            let all = self.by_module.entry(module.id).or_insert_with(|| self.finder.find(pid, module).into());
            let bias = start.0.wrapping_sub(first.0);
            for sites in all.iter() {
                let (address, _) =
                    sites.begins.iter().chain(sites.ends.iter().flatten()).next().copied().unzip();
                // A file may be mapped in pieces.
                let is_here = address.is_some_and(|address| {
                    let found = space.find(ProcessAddr(address.0.wrapping_add(bias)));
                    found.is_some_and(|(own, at)| own.id == module.id && at == address)
                });
                if is_here {
                    self.found[sites.span] |= !sites.begins.is_empty();
                    self.wanted.push((pid, Wanted::Sites(sites.clone(), module.clone(), bias)));
                }
            }
        }
    }

    pub fn observe(&mut self, event: &TaskEvent, time: u64, sink: &Sink) {
        match *event {
            TaskEvent::Map { pid, mapped } => {
                let range = mapped.start..ProcessAddr(mapped.start.0.saturating_add(mapped.length));
                let module_at = |address| Some(sink.tasks().space(pid)?.find(address)?.0.id);
                for Armed { site, holders, .. } in &mut self.armed {
                    if range.contains(&site.address) && module_at(site.address) != Some(site.module) {
                        holders.remove(&pid);
                    }
                }
                self.search(pid, range, sink);
            }
            TaskEvent::Fork { pid, parent_pid, .. } if pid != parent_pid => self.fork(parent_pid, pid, time),
            TaskEvent::Name { pid, exec: true, .. } => self.release(pid),
            TaskEvent::Exit { pid, .. } if !sink.tasks().is_alive(pid) => self.release(pid),
            TaskEvent::Fork { pid, .. } | TaskEvent::Exit { pid, .. } => {
                for armed in self
                    .armed
                    .iter()
                    .filter(|armed| !armed.trap.is_breakpoint() && armed.holders.contains(&pid))
                {
                    self.changed.insert(pid);
                    match *event {
                        TaskEvent::Exit { tid, .. } => self.ended_threads.push(tid),
                        _ => self.missed[armed.site.span] |= self.is_on,
                    }
                }
            }
            TaskEvent::Name { .. } => {}
        }
    }

    fn fork(&mut self, parent: u32, child: u32, time: u64) {
        self.release(child);
        let mut wanted = Vec::new();
        for armed in self.armed.iter_mut().filter(|armed| armed.holders.contains(&parent)) {
            if armed.trap.is_breakpoint() && armed.since < time {
                armed.holders.insert(child);
            } else {
                wanted.push(Wanted::Site(armed.site));
            }
        }
        self.semaphores.fork(parent, child, time);
        wanted.extend(self.wanted.iter().filter(|(pid, _)| *pid == parent).map(|(_, wanted)| wanted.clone()));
        self.wanted.extend(wanted.into_iter().map(|wanted| (child, wanted)));
    }

    fn release(&mut self, pid: u32) {
        for armed in &mut self.armed {
            armed.holders.remove(&pid);
        }
        for (_, wanted) in self.wanted.extract_if(.., |(own, _)| *own == pid) {
            // It came and went before its traps were set.
            let (Wanted::Sites(Sites { span, .. }, ..) | Wanted::Site(Site { span, .. })) = wanted;
            self.missed[span] |= self.is_on;
        }
        self.semaphores.forget(pid);
        self.refused.retain(|refused| refused.0 != pid);
    }

    fn with_traps(
        &mut self,
        cx: &mut Context,
        mut change: impl FnMut(&mut Armed, &mut Tools) -> io::Result<()>,
    ) {
        let Some(stream) = cx.perf.stream() else { return };
        let mut tools =
            Tools { stream, event: self.event, budget: cx.sink.ring_budget(), closer: &self.closer };
        for armed in &mut self.armed {
            if let Err(error) = change(armed, &mut tools) {
                self.missed[armed.site.span] = true;
                let spec = &self.specs[armed.site.span];
                cx.sink.warn_of_detail(format!("{spec} was not timed in some threads: {error}."));
            }
        }
        self.armed.retain(|armed| !armed.holders.is_empty());
        let ids = self
            .armed
            .iter()
            .enumerate()
            .flat_map(|(place, armed)| armed.trap.ids().into_iter().map(move |id| (id, place)));
        self.places = ids.collect();
    }

    /// Sets the traps that are wanted, and closes those that are not. `is_in_time` says that a process
    /// can have had no span yet that the recording should have.
    pub fn update(&mut self, is_in_time: impl Fn(u32) -> bool, cx: &mut Context) {
        self.update_traps(is_in_time, cx);
        self.semaphores.raise_wanted(cx.sink);
    }

    fn update_traps(&mut self, is_in_time: impl Fn(u32) -> bool, cx: &mut Context) {
        let has_unheld = self.armed.iter().any(|armed| armed.holders.is_empty());
        if self.wanted.is_empty() && self.changed.is_empty() && !has_unheld {
            return;
        }
        let (changed, ended, is_on) =
            (std::mem::take(&mut self.changed), std::mem::take(&mut self.ended_threads), self.is_on);
        // First, since it frees breakpoints.
        self.with_traps(cx, |Armed { trap, holders, .. }, tools| {
            if holders.is_empty() {
                trap.close(|_| true, tools);
            } else if !trap.is_breakpoint() && !holders.is_disjoint(&changed) {
                trap.close(|tid| ended.contains(&tid), tools);
                trap.set_on(is_on, tools)?;
            }
            Ok(())
        });
        let (mut queue, armed_before) = (std::mem::take(&mut self.wanted).into_iter(), self.armed.len());
        while let Some((pid, wanted)) = queue.next() {
            let sites = match wanted {
                Wanted::Sites(sites, module, bias) => {
                    let others = queue
                        .as_slice()
                        .iter()
                        .filter(|other| other.0 == pid && matches!(other.1, Wanted::Sites(..)));
                    for address in &sites.semaphores {
                        self.semaphores.want(pid, ProcessAddr(address.0.wrapping_add(bias)), cx.sink.now());
                    }
                    self.plan(pid, &sites, &module, bias, others.count())
                }
                Wanted::Site(site) => vec![site],
            };
            for site in sites {
                if !self.has(pid, site) && !self.refused.contains(&(pid, site.address)) {
                    self.missed[site.span] |= self.is_on && !is_in_time(pid);
                    self.arm(pid, site, cx);
                }
            }
        }
        if self.armed.len() > armed_before {
            self.with_traps(cx, |_, _| Ok(()));
        }
    }

    /// The same for processes that run. The files that `held` is loading are left for its next stop.
    pub fn update_but(&mut self, held: Option<u32>, cx: &mut Context) {
        let is_loading =
            |(pid, wanted): &mut (u32, Wanted)| Some(*pid) == held && matches!(wanted, Wanted::Sites(..));
        let later: Vec<_> = self.wanted.extract_if(.., is_loading).collect();
        self.update(|_| false, cx);
        self.wanted.extend(later);
    }

    fn free_breakpoints(&self, pid: u32) -> usize {
        let used = self.held_by(pid).filter(|armed| armed.trap.is_breakpoint()).count();
        self.breakpoints.map_or(0, |breakpoints| breakpoints.slots).saturating_sub(used)
    }

    /// Picks how to see the ends, leaving room for `others` more spans. The ends come first, so that
    /// no begin is seen without its end.
    fn plan(&self, pid: u32, sites: &Sites, module: &LoadedModule, bias: u64, others: usize) -> Vec<Site> {
        // The same code may be reported again, as after `mprotect`.
        let origin = sites.begins.first().map(|(address, _)| ProcessAddr(address.0.wrapping_add(bias)));
        if self
            .held_by(pid)
            .any(|armed| origin.is_some() && (armed.site.span, armed.site.origin) == (sites.span, origin))
        {
            return Vec::new();
        }
        let site = |&(address, role): &(ElfAddr, Role), learns| Site {
            span: sites.span,
            role,
            is_go: sites.is_go,
            learns,
            is_certain: !matches!(role, Role::Call | Role::AfterCall),
            is_hot: false,
            origin,
            address: ProcessAddr(address.0.wrapping_add(bias)),
            module: module.id,
        };
        let means = Means {
            breakpoints: self.free_breakpoints(pid).saturating_sub(2 * others),
            has_uprobes: self.has_uprobes,
            slows_lines: self.slows_lines,
        };
        let Choice { begins, ends, learns } = choose(sites, module.tables(), &means);
        ends.iter()
            .map(|end| site(end, false))
            .chain(begins.iter().map(|begin| site(begin, learns)))
            .collect()
    }

    fn arm(&mut self, pid: u32, site: Site, cx: &mut Context) {
        let Some(stream) = cx.perf.stream() else { return };
        let mut tools =
            Tools { stream, event: self.event, budget: cx.sink.ring_budget(), closer: &self.closer };
        let slots = self.breakpoints.map_or(0, |breakpoints| breakpoints.slots);
        let mut trap = match self.free_breakpoints(pid) {
            0 => {
                Err(io::Error::other(format!("it needs more than the target's {slots} hardware breakpoints")))
            }
            _ if site.is_hot => Err(io::Error::other("a uprobe could not be set")),
            _ => Trap::breakpoint(pid, site.address, self.is_on, &mut tools),
        };
        if trap.is_err() && self.has_uprobes && site.is_certain && self.held_by(pid).count() < MAX_TRAPS {
            trap = Trap::uprobe(pid, site.address, self.is_on, &mut tools);
        }
        match trap {
            Ok(trap) => {
                info!("pid {pid} has a trap for {site:x?}; a breakpoint: {}", trap.is_breakpoint());
                self.used[usize::from(!trap.is_breakpoint())] = true;
                self.armed.push(Armed {
                    site,
                    trap,
                    since: cx.sink.now(),
                    holders: [pid].into_iter().collect(),
                    samples_beside: 0,
                });
            }
            Err(error) => {
                self.refused.insert((pid, site.address));
                self.missed[site.span] = true;
                let (spec, step) = (
                    &self.specs[site.span],
                    if self.has_uprobes { "" } else { " Add --sudo, or name fewer spans." },
                );
                if crate::subject::is_running(pid) {
                    cx.sink.warn(format!("Some or all of {spec} was not timed: {error}.{step}"));
                }
            }
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn set_on(&mut self, is_on: bool, cx: &mut Context) {
        if std::mem::replace(&mut self.is_on, is_on) != is_on {
            self.with_traps(cx, |armed, tools| {
                if armed.holders.is_empty() {
                    armed.trap.close(|_| true, tools);
                    return Ok(());
                }
                armed.trap.set_on(is_on, tools)
            });
        }
    }
}
