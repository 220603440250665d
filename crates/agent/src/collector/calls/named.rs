//! Counts every call of the functions that the user names.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use farprof_capture::{LoadedModule, TaskEvent};
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_spelling::{function_name, pattern};
use farprof_symbols::{Depth, Places, Root, Symbolizer};
use farprof_sys::perf::{Event, Watch};
use farprof_sys::probe::Uprobe;
use farprof_sys::procfs;
use farprof_wire::collector::Naming;
use farprof_wire::{Frame, ModuleId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Ledger;
use super::entry::starts_with_loop;
use super::estimate::Figures;
use super::window::{Breakpoints, breakpoint};
use crate::collector::feed::{counting_attr, keep_apart};
use crate::collector::recording::Recording;

/// In one module. A pattern that fits more is most likely a mistake.
const MAX_FUNCTIONS: usize = 64;
/// For symbol tables that are stored compressed.
const SYMBOL_MEMORY: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// New threads and children have it from their first instruction, until they exec.
    InheritedBreakpoint,
    /// Kernels before 5.13 cannot end an inherited event at an exec.
    Breakpoint,
    Uprobe,
}

/// One function, in one process and those that it forks.
struct Trap {
    function: Function,
    pid: u32,
    address: ProcessAddr,
    kind: Kind,
    /// Each with the process that it was opened in.
    events: Vec<(u32, Event)>,
    apart: Vec<Event>,
    /// The processes that still have the function at that address.
    holders: FxHashSet<u32>,
    /// The count of the closed events, and of all that is written.
    closed: u64,
    written: u64,
    /// Some calls may have come before an event did.
    is_late: bool,
}

#[derive(Clone)]
struct Function {
    frame: Frame,
    /// An index into the names that were asked for.
    asked: usize,
    name: Rc<str>,
}

struct Asked {
    name: String,
    is_found: bool,
    is_counted: bool,
    calls: u64,
}

pub struct Named {
    asked: Vec<Asked>,
    places: Places,
    breakpoints: Option<Breakpoints>,
    by_module: FxHashMap<ModuleId, Vec<Function>>,
    traps: Vec<Trap>,
    paused: bool,
}

impl Trap {
    fn open(&mut self, pid: u32, tid: u32, paused: bool) -> io::Result<()> {
        let mut attr = if self.kind == Kind::Uprobe { counting_attr(0, 0) } else { breakpoint(self.address) };
        attr.set_inherit((self.kind == Kind::InheritedBreakpoint).into());
        attr.set_remove_on_exec(attr.inherit());
        attr.set_disabled(paused.into());
        self.apart.extend((self.kind == Kind::InheritedBreakpoint).then(|| keep_apart(tid)).transpose()?);
        let event = match self.kind {
            Kind::Uprobe => Uprobe::in_process(pid, self.address.0)?.open(attr, Watch::Thread(tid), None)?,
            _ => Event::open(&attr, Watch::Thread(tid), None)?,
        };
        self.events.push((pid, event));
        Ok(())
    }

    /// Opens the first kind of event that all of the process's threads take.
    fn arm(&mut self, kinds: &[Kind], paused: bool) -> io::Result<()> {
        let (threads, mut outcome) = (procfs::threads(self.pid), Ok(()));
        for kind in kinds {
            self.kind = *kind;
            outcome = threads.iter().try_for_each(|tid| match self.open(self.pid, *tid, paused) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
                opened => opened,
            });
            if outcome.is_ok() {
                break;
            }
            self.events.clear();
        }
        // A thread that began meanwhile may have had nothing to inherit.
        self.is_late |= procfs::threads(self.pid).iter().any(|tid| !threads.contains(tid));
        outcome
    }

    fn close(&mut self, is_done: impl Fn(u32) -> bool) {
        let events: Vec<_> = self.events.extract_if(.., |(pid, _)| is_done(*pid)).collect();
        self.closed += events.iter().map(|(_, event)| event.counts().unwrap_or_default().value).sum::<u64>();
        if self.kind == Kind::Uprobe && !events.is_empty() {
            // The rings would overflow while we waited.
            let _ = std::thread::Builder::new().spawn(move || drop(events));
        }
    }

    fn release(&mut self, pid: u32) {
        if self.holders.remove(&pid) && (self.holders.is_empty() || self.kind != Kind::InheritedBreakpoint) {
            let is_last = self.holders.is_empty();
            self.close(|own| is_last || own == pid);
        }
    }
}

impl Named {
    pub fn new(names: &[&str], naming: &Naming, breakpoints: Option<Breakpoints>, paused: bool) -> Self {
        let asked =
            |name: &&str| Asked { name: (*name).to_owned(), is_found: false, is_counted: false, calls: 0 };
        Self {
            asked: names.iter().map(asked).collect(),
            places: Places::on_target(naming, SYMBOL_MEMORY),
            breakpoints,
            by_module: FxHashMap::default(),
            traps: Vec::new(),
            paused,
        }
    }

    pub fn has_found_all(&self) -> bool {
        self.asked.iter().all(|asked| asked.is_found)
    }

    pub fn counts(&self, frame: Frame) -> bool {
        self.traps.iter().any(|trap| trap.function.frame == frame)
    }

    pub fn breakpoints_in(&self, pid: u32) -> usize {
        self.traps.iter().filter(|trap| trap.kind != Kind::Uprobe && trap.holders.contains(&pid)).count()
    }

    /// `is_held` says that the process cannot have run since the event.
    pub fn take(&mut self, event: &TaskEvent, is_held: bool, ledger: &mut Ledger, recording: &mut Recording) {
        match *event {
            TaskEvent::Map { pid, mapped } => {
                let range = mapped.start..ProcessAddr(mapped.start.0.saturating_add(mapped.length));
                self.arm(pid, range, !is_held && !self.paused, recording);
            }
            TaskEvent::Fork { pid, tid, parent_pid, .. } => {
                for trap in self.traps.iter_mut().filter(|trap| trap.holders.contains(&parent_pid)) {
                    trap.holders.insert(pid);
                    if trap.kind != Kind::InheritedBreakpoint {
                        // If it has ended already, its calls are among those that were missed.
                        let _ = trap.open(pid, tid, self.paused);
                        trap.is_late |= !self.paused;
                    }
                }
            }
            TaskEvent::Name { pid, exec: true, .. } => {
                self.traps.iter_mut().for_each(|trap| trap.release(pid))
            }
            TaskEvent::Exit { pid, .. } if !recording.capture.tasks.is_alive(pid) => {
                self.traps.iter_mut().for_each(|trap| trap.release(pid))
            }
            _ => {}
        }
        if self.traps.iter().any(|trap| trap.holders.is_empty()) {
            self.write(ledger, recording);
        }
    }

    /// Sets traps on the named functions within `range`, and takes away those on code that it replaced.
    pub fn arm(&mut self, pid: u32, range: Range<ProcessAddr>, is_late: bool, recording: &mut Recording) {
        let Some(space) = recording.capture.tasks.space(pid).cloned() else { return };
        let frame_at =
            |address| space.find(address).map(|(module, at)| Frame { module: module.id, address: at.0 });
        for trap in
            self.traps.iter_mut().filter(|trap| trap.holders.contains(&pid) && range.contains(&trap.address))
        {
            if frame_at(trap.address) != Some(trap.function.frame) {
                // An inherited event cannot be taken from one process alone.
                trap.is_late |= trap.holders.len() > 1;
                trap.holders = [pid].into_iter().collect();
                trap.release(pid);
            }
        }
        let all_kinds = [Kind::InheritedBreakpoint, Kind::Breakpoint, Kind::Uprobe];
        let kinds = if self.breakpoints.is_some() { &all_kinds } else { &all_kinds[2..] };
        for (start, module, first) in space.modules().filter(|piece| range.contains(&piece.0)) {
            for function in self.functions_in(pid, module, recording) {
                let address = ProcessAddr(start.0.wrapping_add(function.frame.address.wrapping_sub(first.0)));
                let is_armed =
                    self.traps.iter().any(|trap| trap.address == address && trap.holders.contains(&pid));
                if is_armed || frame_at(address) != Some(function.frame) {
                    continue;
                }
                let (holders, events) = ([pid].into_iter().collect(), Vec::new());
                let mut trap = Trap {
                    function,
                    pid,
                    address,
                    kind: kinds[0],
                    events,
                    apart: Vec::new(),
                    holders,
                    closed: 0,
                    written: 0,
                    is_late,
                };
                if let Err(error) = trap.arm(kinds, self.paused) {
                    let slots = self.breakpoints.map_or(0, |breakpoints| breakpoints.slots);
                    recording.warn(format!(
                        "{} was not counted: the target has {slots} hardware breakpoints, and a uprobe could not be set ({error}). \
                         Name fewer functions, or add --sudo.",
                        trap.function.name
                    ));
                    // Its other copies then give only a part of its calls.
                    self.traps
                        .iter_mut()
                        .for_each(|other| other.is_late |= other.function.name == trap.function.name);
                    continue;
                }
                self.asked[trap.function.asked].is_counted = true;
                self.traps.push(trap);
            }
        }
    }

    fn functions_in(&mut self, pid: u32, module: &LoadedModule, recording: &mut Recording) -> Vec<Function> {
        let Some(elf) = module.elf() else { return Vec::new() };
        let found = self.by_module.entry(module.id).or_insert_with(|| {
            let places = self.places.inside(Root::system(format!("{}/root", procfs::live_directory(pid))));
            let symbols = Symbolizer::of_file(elf.clone(), &module.definition.path, &places, Depth::Symbols);
            let mut found = Vec::new();
            for (place, asked) in self.asked.iter_mut().enumerate() {
                let mut fitting = entries_called(&asked.name, &symbols);
                asked.is_found |= !fitting.is_empty();
                if fitting.len() > MAX_FUNCTIONS {
                    let many = std::mem::take(&mut fitting).len();
                    recording.warn(format!("`{}` fits {many} functions, which were not counted. Name at most {MAX_FUNCTIONS}.", asked.name));
                }
                for (name, address) in fitting {
                    if starts_with_loop(module, ElfAddr(address)) {
                        recording.warn(format!(
                            "{name} was not counted: its first instruction starts a loop, whose turns would pass for calls. \
                             Build it with -fpatchable-function-entry=1, or count its caller."
                        ));
                    } else {
                        found.push(Function { frame: Frame { module: module.id, address }, asked: place, name: name.into() });
                    }
                }
            }
            found
        });
        found.clone()
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.traps.iter().flat_map(|trap| &trap.events).for_each(|(_, event)| _ = event.set_enabled(!paused));
    }

    pub fn write(&mut self, ledger: &mut Ledger, recording: &mut Recording) {
        for trap in &mut self.traps {
            let open = trap.events.iter().map(|(_, event)| event.counts().unwrap_or_default().value);
            let calls = (trap.closed + open.sum::<u64>()).saturating_sub(trap.written);
            trap.written += calls;
            let asked = &mut self.asked[trap.function.asked];
            asked.calls += calls;
            if trap.kind != Kind::Uprobe {
                ledger.trapped_ns +=
                    calls as f64 * self.breakpoints.map_or(0.0, |breakpoints| breakpoints.hit_ns);
            }
            let pid = trap.holders.get(&trap.pid).or(trap.holders.iter().next()).unwrap_or(&trap.pid);
            let figures = Figures { calls, variance: 0.0, is_lower_bound: trap.is_late };
            ledger.write(*pid, trap.function.frame, figures, recording);
            if trap.is_late {
                asked.is_counted = false;
                recording.explain(format!(
                    "The calls of {} are a lower bound: some may have come before its trap was set in a new thread, \
                     program or library.",
                    trap.function.name
                ));
            }
        }
        self.traps.retain(|trap| !trap.holders.is_empty());
    }

    pub fn finish(&mut self, ledger: &mut Ledger, recording: &mut Recording) {
        self.write(ledger, recording);
        self.traps.iter_mut().for_each(|trap| trap.close(|_| true));
        for Asked { name, is_found, is_counted, calls } in &self.asked {
            if !is_found {
                recording.warn(format!(
                    "`{name}` was not counted: no symbol table on the target has such a function. It may be misspelt, \
                     inlined everywhere or stripped. Take its name from `farprof report hotspots --no-inline`."
                ));
            } else if *is_counted && *calls == 0 {
                recording.explain(format!("{name} was never called."));
            }
        }
    }
}

/// The functions that `typed` picks, as it would in a report, with their addresses.
fn entries_called(typed: &str, symbols: &Symbolizer) -> Vec<(String, u64)> {
    // Every mangling keeps an identifier as it is, which spares demangling nearly all symbols.
    let word = pattern::last_identifier(typed.split('<').next().unwrap_or_default());
    let word =
        if word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') { word } else { "" };
    let is_candidate = |symbol: &str| word.starts_with("operator") || symbol.contains(word);
    let mut entries: Vec<_> =
        symbols.entries(is_candidate).into_iter().map(|(symbol, at)| (function_name(&symbol), at)).collect();
    let names: Vec<&str> = entries.iter().map(|entry| entry.0.as_str()).collect();
    let picked: FxHashSet<String> =
        pattern::pick_functions(typed, &names).into_iter().map(str::to_owned).collect();
    entries.retain(|entry| picked.contains(&entry.0));
    entries.sort_by_key(|entry| entry.1);
    entries.dedup_by_key(|entry| entry.1);
    entries
}
