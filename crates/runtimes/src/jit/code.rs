//! Which function was at each sampled address of one process, at the time of the sample.
//!
//! A runtime may describe its code long after running it, so each address gets a frame at once, and
//! the frame gets its name when that is known.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use farprof_sys::clock::SECOND;
use farprof_unwind::Rule;
use farprof_wire::Frame;

use super::rules::{rule_in_table, rule_in_trampoline};
use super::symbol_file::{Function, Load, Origin};
use crate::names::{FrameNames, Name};

/// An address that goes unsampled for this long gets a new frame, in case it turns out to have been reused.
const REUSE_GAP: u64 = SECOND;
const MAX_FUNCTIONS: usize = 1 << 20;
/// Stands for samples that may have been in either of two functions.
const REPLACED: &str = "[replaced JIT code]";

/// The samples at one address that share a frame.
struct Site {
    frame: Frame,
    /// The times of the first and the last sample.
    times: (u64, u64),
    is_named: bool,
    /// If it was named after its samples by a line with no time: when that line was read.
    named_late_at: Option<u64>,
}

/// Code appeared at some time within `times`.
struct Change {
    times: (u64, u64),
    range: Range<u64>,
    origin: Origin,
}

#[derive(Default)]
pub struct GeneratedCode {
    /// Each function and its end, by its start, as of the last sample.
    functions: BTreeMap<u64, (u64, Rc<Function>)>,
    /// Changes that have been read, but happened after the last sample.
    pending: VecDeque<Change>,
    /// By address. The last of each is the one that new samples may join.
    sites: BTreeMap<u64, Vec<Site>>,
    /// When code last took the place of other code, at a time that is known only from when it was read.
    pub last_untimed_reuse: Option<u64>,
    pub has_too_many_functions: bool,
}

fn name_at(function: &Function, offset: u64) -> Name {
    let line = function.lines.iter().rfind(|line| line.0 <= offset).or(function.lines.first());
    Name {
        file: line.map(|line| line.2.clone()),
        line: line.map_or(0, |line| line.1),
        ..Name::plain(function.name.clone())
    }
}

impl GeneratedCode {
    /// `written` bounds the time at which `load` was written. It is used if `load` has no time of its own.
    pub fn add(&mut self, load: Load, written: (u64, u64)) {
        let times = load.time.map_or(written, |time| (time, time));
        self.pending.push_back(Change { times, range: load.range, origin: load.origin });
    }

    /// Applies what may have happened by `time`.
    pub fn advance(&mut self, time: u64, names: &mut FrameNames) {
        while let Some(change) = self.pending.pop_front_if(|change| change.times.0 <= time) {
            self.apply(change, names);
        }
    }

    fn function_at(&self, address: u64) -> Option<(u64, &Rc<Function>)> {
        let (start, (end, function)) = self.functions.range(..=address).next_back()?;
        (address < *end).then_some((*start, function))
    }

    pub fn rule(&self, address: u64) -> Option<Rule> {
        let (start, function) = self.function_at(address)?;
        if function.eh_frame.is_empty() {
            rule_in_trampoline(&function.name, self.functions[&start].0 - start, address - start)
        } else {
            rule_in_table(&function.eh_frame, address - start)
        }
    }

    fn apply(&mut self, Change { times: (earliest, latest), range, origin }: Change, names: &mut FrameNames) {
        let function = match origin {
            Origin::New(function) => Some(Rc::new(function)),
            Origin::MovedFrom(start) => self.functions.remove(&start).map(|(_, function)| function),
        };
        let Some(function) = function.filter(|_| !range.is_empty()) else { return };
        if self.functions.get(&range.start).is_some_and(|old| old.0 == range.end && old.1 == function) {
            return;
        }
        let mut replaces = false;
        while let Some((&start, &(end, _))) = self.functions.range(..range.end).next_back()
            && end > range.start
        {
            replaces |= self.functions.remove(&start).is_some();
        }
        let is_timed = earliest == latest;
        for (address, sites) in self.sites.range_mut(range.clone()) {
            sites.retain_mut(|site| {
                // With no time to go by, the first name for an address holds for all its samples.
                if site.times.0 >= latest || !site.is_named && (!is_timed || site.times.1 >= earliest) {
                    names.rename(site.frame, name_at(&function, address - range.start));
                    site.is_named = true;
                    site.named_late_at = (site.times.0 < latest && !is_timed).then_some(latest);
                    return true;
                }
                if site.times.1 > earliest || site.named_late_at == Some(latest) {
                    names.rename(site.frame, Name::plain(REPLACED));
                }
                false
            });
        }
        if replaces && !is_timed {
            self.last_untimed_reuse = Some(latest);
            // Samples from before `latest` are still to come, and could be in either function.
            let replaced = Rc::new(Function { name: REPLACED.into(), ..Function::default() });
            self.functions.insert(range.start, (range.end, replaced));
            let origin = Origin::New(Rc::unwrap_or_clone(function));
            let place = self.pending.partition_point(|change| change.times.0 <= latest);
            self.pending.insert(place, Change { times: (latest, latest), range, origin });
        } else if self.functions.len() < MAX_FUNCTIONS {
            self.functions.insert(range.start, (range.end, function));
        } else {
            self.has_too_many_functions = true;
        }
    }

    pub fn frame(&mut self, address: u64, time: u64, names: &mut FrameNames) -> Frame {
        let last = self.sites.get_mut(&address).and_then(|sites| sites.last_mut());
        if let Some(site) = last.filter(|site| site.is_named || time.saturating_sub(site.times.1) < REUSE_GAP)
        {
            site.times.1 = time;
            return site.frame;
        }
        let name = self.function_at(address).map(|(start, function)| name_at(function, address - start));
        let site = Site {
            is_named: name.is_some(),
            named_late_at: None,
            frame: names.add(name),
            times: (time, time),
        };
        let frame = site.frame;
        self.sites.entry(address).or_default().push(site);
        frame
    }

    /// Other code has taken `range`, and no file has said so. No later name holds for its samples so far.
    pub fn replace_unannounced(&mut self, range: Range<u64>, names: &mut FrameNames) {
        for (address, sites) in self.sites.extract_if(range, |_, _| true).collect::<Vec<_>>() {
            for site in sites.iter().filter(|site| !site.is_named) {
                names.rename(site.frame, Name::plain(REPLACED));
            }
            if let Some((start, _)) = self.function_at(address) {
                self.functions.remove(&start);
            }
        }
    }

    /// Drops the sites whose frames `names` has forgotten.
    pub fn forget_sites(&mut self, names: &mut FrameNames) {
        self.sites.retain(|_, sites| {
            for site in sites.extract_if(.., |site| !names.holds(site.frame)).collect::<Vec<_>>() {
                // Its name may have been still to come.
                names.has_lost_names |= !site.is_named;
            }
            !sites.is_empty()
        });
    }

    pub fn lacks_names(&self) -> bool {
        self.sites.values().flatten().any(|site| !site.is_named)
    }

    pub fn has_names(&self) -> bool {
        self.sites.values().flatten().any(|site| site.is_named)
    }
}
