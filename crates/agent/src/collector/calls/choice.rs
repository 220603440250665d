//! Chooses the traps that share a window.

use farprof_elf::ProcessAddr;
use rustc_hash::FxHashMap;

use super::site::Site;

/// Functions share a window while their traps together take less of it than this.
const SHARED_LOAD: f64 = 0.25;

#[derive(Default)]
pub struct Choice {
    pub addresses: Vec<ProcessAddr>,
    /// The entry of the site that each address is watched for.
    pub owners: Vec<ProcessAddr>,
    /// Whether all of them are watched for the rest of one site's calls.
    pub is_check: bool,
    pub load: f64,
    /// Whether the load is partly a guess.
    pub is_new: bool,
}

/// The traps that have waited longest, as many as go together.
pub fn choose(sites: &FxHashMap<ProcessAddr, Site>, slots: usize, now: u64) -> Choice {
    let traps = sites
        .iter()
        .flat_map(|(entry, site)| site.ready_traps().iter().map(move |trap| (*entry, site, trap)));
    let mut due: Vec<_> = traps.filter(|(.., trap)| trap.due <= now).collect();
    due.sort_by_key(|(.., trap)| trap.due);
    let mut choice = Choice::default();
    for (entry, site, trap) in due {
        let (load, is_new) = (trap.load.unwrap_or(SHARED_LOAD), trap.load.is_none());
        let is_first = choice.addresses.is_empty();
        match site.check_for(trap) {
            Some(addresses) if is_first => {
                return Choice {
                    owners: vec![entry; addresses.len()],
                    addresses,
                    is_check: true,
                    load,
                    is_new,
                };
            }
            None if choice.addresses.len() < slots && (is_first || choice.load + load <= SHARED_LOAD) => {
                choice.addresses.push(trap.address);
                choice.owners.push(entry);
                choice.load += load;
                choice.is_new |= is_new;
            }
            _ => {}
        }
    }
    choice
}
