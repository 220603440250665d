//! One function in one process, and the places where its calls are trapped.
//!
//! Where a breakpoint on its entry would slow it, most calls are counted at its main callers. Samples
//! cannot show that there are no others, since many calls may take no time. So now and then the entry
//! is watched along with those callers, and its trap counts the rest.

use farprof_capture::AddressSpace;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::callers::{branches_to, stub_target};
use super::estimate::{Estimate, Figures, Glimpse};
use super::lines::Heat;
use super::rest::Rest;

/// The share of a process's time in the line of a function's entry, from which its callers are tried.
const HOT_LINE: f64 = 0.04;
/// The share of a function's samples that must have come through the callers chosen.
const MIN_COVERED: f64 = 0.25;
/// Among this few, one that no sample came through is worth a spare breakpoint.
const FEW_BRANCHES: usize = 8;
/// How much hotter a caller must be to take another's place.
const STAYING_POWER: f64 = 3.0;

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
    /// By the way that the samples' calls came.
    pub heat: Heat<Option<ProcessAddr>>,
    /// The branches to it in its own module, in order, once they have been looked for.
    branches: Option<Vec<ProcessAddr>>,
    /// The entry's, then any callers'. Empty while it is not watched.
    pub traps: Vec<Trap>,
    rest: Rest,
}

impl Site {
    pub fn new(frame: Frame, entry: ProcessAddr) -> Self {
        Self { frame, entry, heat: Heat::default(), branches: None, traps: Vec::new(), rest: Rest::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.traps.iter().any(|trap| trap.estimate.has_begun())
    }

    fn is_at_callers(&self) -> bool {
        self.traps.len() > 1
    }

    /// Callers wait until the rest is known, so that their calls never pass for all.
    pub fn ready_traps(&self) -> &[Trap] {
        let is_checked = self.traps.first().is_some_and(|entry| entry.estimate.last_rate().is_some());
        &self.traps[..if is_checked { self.traps.len() } else { self.traps.len().min(1) }]
    }

    /// If this trap counts the rest, what must be watched for it, with the entry last.
    pub fn check_for(&self, trap: &Trap) -> Option<Vec<ProcessAddr>> {
        (self.is_at_callers() && trap.address == self.entry)
            .then(|| self.traps.iter().rev().map(|trap| trap.address).collect())
    }

    /// Its entry, then its main callers if they lie in cooler code. All fit in `slots` breakpoints.
    pub fn best_places(
        &mut self,
        pid: u32,
        space: &AddressSpace,
        heat: &Heat<u64>,
        slots: usize,
    ) -> Vec<ProcessAddr> {
        // It takes more to move than to stay.
        let at_entry = heat.beside(&[self.entry]) * if self.is_at_callers() { 1.5 } else { 1.0 };
        let (mut places, mut covered) = (vec![self.entry], 0.0);
        if at_entry >= HOT_LINE {
            for (caller, share) in self.callers(pid, space).unwrap_or_default() {
                if places.len() < slots && heat.beside(&[&places[1..], &[caller]].concat()) < at_entry / 2.0 {
                    places.push(caller);
                    covered += share;
                }
            }
        }
        places.truncate(if covered >= MIN_COVERED { slots } else { 1 }.max(1));
        places
    }

    /// With their shares of the samples, the best first.
    fn callers(&mut self, pid: u32, space: &AddressSpace) -> Option<Vec<(ProcessAddr, f64)>> {
        let (module, at) = space.find(self.entry)?;
        let bias = self.entry.0.wrapping_sub(at.0);
        let in_process = |address: ElfAddr| ProcessAddr(address.0.wrapping_add(bias));
        let scan = || branches_to(module, at).into_iter().flatten().map(in_process).collect();
        let branches = &*self.branches.get_or_insert_with(scan);
        // The way is a call of it, a stub, or a function that ends in a jump to it.
        let last_step = |way: ProcessAddr| {
            if stub_target(space, pid, way) == Some(self.entry) {
                return Some(way);
            }
            let bounds = module.tables()?.function_bounds(ElfAddr(way.0.wrapping_sub(bias)))?;
            let next = branches.get(branches.partition_point(|branch| *branch < way))?;
            (*next < in_process(bounds.end)).then_some(*next)
        };
        let mut shares: FxHashMap<_, _> =
            branches.iter().filter(|_| branches.len() <= FEW_BRANCHES).map(|branch| (*branch, 0.0)).collect();
        for (way, heat) in &self.heat.each {
            if let Some(caller) = way.and_then(last_step) {
                *shares.entry(caller).or_default() += heat / self.heat.all;
            }
        }
        shares.remove(&self.entry);
        let rank = |&(caller, share): &(ProcessAddr, f64)| {
            share * if self.traps.iter().any(|trap| trap.address == caller) { STAYING_POWER } else { 1.0 }
        };
        let mut callers: Vec<_> = shares.into_iter().collect();
        callers.sort_by(|a, b| rank(b).total_cmp(&rank(a)).then(a.0.cmp(&b.0)));
        Some(callers)
    }

    /// Keeps traps at just these places from now on, and gives the last calls of the others.
    pub fn move_traps(&mut self, places: &[ProcessAddr], progress: f64) -> Vec<Figures> {
        let had_begun = self.has_begun();
        // The entry's trap begins anew when it turns from all calls to the rest, or back.
        let turns = self.is_at_callers() != (places.len() > 1);
        let gone = self.traps.extract_if(.., |trap| turns || !places.contains(&trap.address));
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

    /// What a window on the places of [`Self::check_for`] shows of the other calls.
    pub fn rest_of(&mut self, entry: Glimpse, callers: &[Glimpse]) -> Glimpse {
        let usual_rate = self.traps[1..].iter().map(|trap| trap.estimate.last_rate()).sum();
        self.rest.of(entry, callers, usual_rate)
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
