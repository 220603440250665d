//! Charges each block to the function that asked for it, and not to the container or wrapper
//! that called the allocator.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::owner::is_standard;
use crate::shape::ROOT;
use crate::weights::add_each;
use crate::{Error, Key, Place, Profile, Query, Result, Weight};

pub(crate) const SITE_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];
const LIBRARY_MODULES: [&str; 6] =
    ["libc.so", "libc-2.", "ld-musl-", "libstdc++.so", "libc++.so", "libc++abi.so"];
const WRAPPERS: [&str; 12] = [
    "xmalloc",
    "xcalloc",
    "xrealloc",
    "xstrdup",
    "g_malloc",
    "g_realloc",
    "PyMem_",
    "_PyMem_",
    "PyObject_Malloc",
    "_PyObject_Malloc",
    "PyObject_Realloc",
    "_PyObject_Realloc",
];

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct AllocationSite<'a> {
    pub function: &'a str,
    pub module: &'a str,
    /// The file and number of the line with the most weight.
    pub line: Option<(&'a str, u32)>,
    pub weight: Weight,
}

pub fn is_library(place: &Place) -> bool {
    is_standard(place)
        || WRAPPERS.iter().any(|start| place.function.starts_with(start))
        || LIBRARY_MODULES.iter().any(|start| place.module.starts_with(start))
}

/// Of a stack's places, innermost first, the one that asked for the block.
pub(crate) fn asker(outwards: impl Iterator<Item = usize>, places: &[Place], in_library: &[bool]) -> usize {
    let mut outwards = outwards.peekable();
    let innermost = outwards.peek().copied().unwrap_or(0);
    // A library that allocates for itself, before `main`, has no such caller.
    outwards
        .find(|place| !in_library[*place])
        .filter(|place| places[*place].function != "_start")
        .unwrap_or(innermost)
}

impl Profile {
    /// The query's first metric by the innermost function that is no standard library's, largest first.
    pub fn allocation_sites(&self, query: &Query) -> Result<Vec<AllocationSite<'_>>> {
        self.sites_outside(query, is_library)
    }

    /// The same, by the innermost function that `is_library` does not hold for.
    pub fn sites_outside(
        &self,
        query: &Query,
        is_library: fn(&Place) -> bool,
    ) -> Result<Vec<AllocationSite<'_>>> {
        let mut weighed = self.weigh(&self.first_metric_only(query), &SITE_KEYS)?;
        let places: Vec<Place> =
            weighed.shape.locations.iter().map(|location| self.names.place(location)).collect();
        let in_library: Vec<bool> = places.iter().map(is_library).collect();
        let mut sites = Vec::new();
        weighed.each_group(|_, weights| {
            let shape = &weights.shape;
            let mut by_place = FxHashMap::<usize, Vec<u64>>::default();
            for node in weights.live().filter(|node| weights.own(*node)[0] > 0) {
                let callers = std::iter::successors(Some(node), |node| Some(shape.parent[*node as usize]));
                let outwards = callers
                    .take_while(|node| *node != ROOT)
                    .map(|node| shape.location[node as usize] as usize);
                let (own, place) = (weights.own(node), asker(outwards, &places, &in_library));
                add_each(by_place.entry(place).or_insert_with(|| vec![0; own.len()]), own);
            }
            let mut by_place: Vec<_> = by_place.into_iter().collect();
            by_place.sort_unstable_by_key(|(place, sums)| (Reverse(sums[0]), *place));
            let mut by_function = FxHashMap::<_, (&Place, Vec<u64>)>::default();
            for (place, sums) in by_place {
                let place = &places[place];
                let entry = by_function.entry((place.function, place.module));
                add_each(&mut entry.or_insert_with(|| (place, vec![0; sums.len()])).1, &sums);
            }
            sites.extend(by_function.into_values().map(|(place, sums)| AllocationSite {
                function: place.function,
                module: place.module,
                line: place.file.filter(|_| place.line > 0).map(|file| (file, place.line)),
                weight: weights.each(&sums, &sums)[0],
            }));
            Ok::<_, Error>(())
        })?;
        sites.sort_unstable_by_key(|site| (Reverse(site.weight.own), site.function, site.module));
        Ok(sites)
    }
}
