//! One function in one process, and the places where its calls are trapped.

use farprof_capture::AddressSpace;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_wire::Frame;

use super::callers::{branches_to, stub_target};
use super::estimate::{Estimate, Figures, Glimpse};
use super::lines::Heat;

/// The share of a process's time in the line of a function's entry, from which its callers are tried.
const HOT_LINE: f64 = 0.04;
const MAX_CALLERS: usize = 8;
/// The share of a function's samples that may have come another way than through the callers found.
const MAX_STRAYS: f64 = 0.02;

pub struct Trap {
    pub address: ProcessAddr,
    /// The share of a thread's time that it takes. `None` before its first window.
    pub load: Option<f64>,
    pub due: u64,
    estimate: Estimate,
}

pub struct Site {
    pub frame: Frame,
    entry: ProcessAddr,
    /// By what the samples' caller had called.
    pub heat: Heat<Option<ProcessAddr>>,
    /// The branches to it in its own module, once they have been looked for.
    branches: Option<Option<Vec<ProcessAddr>>>,
    /// Each call passes one of them. Empty while it is not watched.
    pub traps: Vec<Trap>,
}

impl Site {
    pub fn new(frame: Frame, entry: ProcessAddr) -> Self {
        Self { frame, entry, heat: Heat::default(), branches: None, traps: Vec::new() }
    }

    pub fn has_begun(&self) -> bool {
        self.traps.iter().any(|trap| trap.estimate.has_begun())
    }

    /// Its entry, or its callers if those are all known and lie in cooler code.
    pub fn best_places(&mut self, pid: u32, space: &AddressSpace, heat: &Heat<u64>) -> Vec<ProcessAddr> {
        // It takes more to move than to stay.
        let is_at_callers = self.traps.first().is_some_and(|trap| trap.address != self.entry);
        let at_entry = heat.beside(&[self.entry]) * if is_at_callers { 1.5 } else { 1.0 };
        let callers = (at_entry >= HOT_LINE).then(|| self.callers(pid, space)).flatten();
        callers.filter(|callers| heat.beside(callers) < at_entry / 2.0).unwrap_or(vec![self.entry])
    }

    /// `None` if there are too many, or if samples show that calls come another way too.
    fn callers(&mut self, pid: u32, space: &AddressSpace) -> Option<Vec<ProcessAddr>> {
        let (module, at) = space.find(self.entry)?;
        let bias = self.entry.0.wrapping_sub(at.0);
        let in_process = |address: ElfAddr| ProcessAddr(address.0.wrapping_add(bias));
        let scan = || Some(branches_to(module, at)?.into_iter().map(in_process).collect());
        let branches =
            self.branches.get_or_insert_with(scan).as_ref().filter(|found| found.len() <= MAX_CALLERS)?;
        let ends_in_jump_here = |function: ProcessAddr| {
            let bounds = module.tables()?.function_bounds(ElfAddr(function.0.wrapping_sub(bias)))?;
            branches.iter().find(|branch| (function..in_process(bounds.end)).contains(branch))
        };
        let (mut callers, mut strays) = (branches.clone(), 0.0);
        for (way, heat) in &self.heat.each {
            match *way {
                Some(way) if way == self.entry || ends_in_jump_here(way).is_some() => {}
                Some(way) if stub_target(space, pid, way) == Some(self.entry) => callers.push(way),
                _ => strays += heat,
            }
        }
        callers.sort();
        (strays <= MAX_STRAYS * self.heat.all && (1..=MAX_CALLERS).contains(&callers.len()))
            .then_some(callers)
    }

    /// Keeps traps at just these places from now on, and gives the last calls of the others.
    pub fn move_traps(&mut self, places: &[ProcessAddr], progress: f64) -> Vec<Figures> {
        let had_begun = self.has_begun();
        let gone = self.traps.extract_if(.., |trap| !places.contains(&trap.address));
        let last = gone.map(|mut trap| trap.estimate.end(progress)).collect();
        for &address in places {
            if self.traps.iter().all(|trap| trap.address != address) {
                let mut estimate = Estimate::default();
                if had_begun {
                    estimate.begin(progress);
                }
                self.traps.push(Trap { address, load: None, due: 0, estimate });
            }
        }
        last
    }

    /// Takes what a window saw at the trap with this place in the list.
    pub fn add(&mut self, trap: usize, glimpse: Glimpse, progress: f64) -> Figures {
        let figures = self.traps[trap].estimate.add(glimpse, progress);
        // From now on its samples no longer stand for calls, so every trap must.
        if self.has_begun() {
            self.traps.iter_mut().for_each(|trap| trap.estimate.begin(progress));
        }
        figures
    }
}
