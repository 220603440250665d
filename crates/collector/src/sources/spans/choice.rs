//! Picks the instructions to watch for a span, within the traps that there are.

use farprof_elf::ElfAddr;
use farprof_unwind::ElfTables;

use super::lines::{all_calls, is_beside_loop};
use super::sites::{Role, Sites, after_calls};

/// A function with more returns than this is watched where it returns to.
const MAX_UPROBES: usize = 16;

type Places = Vec<(ElfAddr, Role)>;

pub struct Means {
    /// How many are free.
    pub breakpoints: usize,
    pub has_uprobes: bool,
    /// See [`super::lines`].
    pub slows_lines: bool,
}

pub struct Choice {
    pub begins: Places,
    pub ends: Places,
    /// More ends are to be found from the return addresses at the entry.
    pub learns: bool,
}

/// Breakpoints that see every call are best, since new threads have them from their start.
pub fn choose(sites: &Sites, tables: Option<&ElfTables>, means: &Means) -> Choice {
    let with_ends = |ends: Places, learns| Choice { begins: sites.begins.clone(), ends, learns };
    let &[(entry, Role::Entry { .. })] = &sites.begins[..] else {
        return with_ends(sites.ends.clone().unwrap_or_default(), false);
    };
    let Some(tables) = tables else { return with_ends(Vec::new(), true) };
    let fits = |choice: &Choice| choice.begins.len() + choice.ends.len() <= means.breakpoints;
    let is_cheap = |choice: &Choice| {
        let mut places = choice.begins.iter().chain(&choice.ends);
        fits(choice) && !(means.slows_lines && places.any(|(address, _)| is_beside_loop(tables, *address)))
    };
    let mut at_returns = sites.ends.clone().map(|ends| with_ends(ends, false));
    if let Some(choice) = at_returns.take_if(|choice| is_cheap(choice)) {
        return choice;
    }
    let mut after_calls = Some(with_ends(after_calls(tables.elf(), tables, entry), true))
        .filter(|choice| !choice.ends.is_empty());
    if let Some(choice) = after_calls.take_if(|choice| is_cheap(choice)) {
        return choice;
    }
    let around_calls = |calls: Vec<(ElfAddr, ElfAddr)>| {
        let (begins, ends) =
            calls.into_iter().map(|(call, after)| ((call, Role::Call), (after, Role::AfterCall))).unzip();
        Choice { begins, ends, learns: false }
    };
    let around_calls = means.slows_lines.then(|| all_calls(tables, entry)).flatten().map(around_calls);
    (around_calls.filter(is_cheap))
        .or_else(|| at_returns.take_if(|choice| fits(choice)))
        .or(after_calls.filter(fits))
        .or(at_returns.filter(|choice| means.has_uprobes && choice.ends.len() <= MAX_UPROBES))
        .unwrap_or_else(|| with_ends(Vec::new(), true))
}
