//! The weights of a function's lines and instructions.

use farprof_wire::Metric;
use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::shape::Shape;
use crate::weights::LocationSums;
use crate::{Error, Key, Place, Profile, Query, Result, Weight};

pub(crate) const LINE_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];
pub(crate) const ADDRESS_KEYS: [Key; 2] = [Key::Module, Key::Address];

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FunctionDetail<'a> {
    pub metrics: Vec<Metric>,
    /// Of the samples that pass through the function.
    pub totals: Vec<u64>,
    /// By function, module and address, then by file and line.
    pub rows: Vec<(Place<'a>, Vec<Weight>)>,
}

impl Profile {
    /// By line of the query's function. What is inlined at a line counts in its total.
    pub fn function_lines(&self, query: &Query) -> Result<FunctionDetail<'_>> {
        let function = query.needed_function()?;
        self.detail(query, &LINE_KEYS, |shape| self.locations_of(function, shape))
    }

    /// By address of the query's function, wherever it is inlined. With `no_inline`, an
    /// instruction's own weight includes the samples of what was inlined there.
    pub fn function_addresses(&self, query: &Query) -> Result<FunctionDetail<'_>> {
        let function = query.needed_function()?;
        self.detail(query, &Key::OF_FRAMES, |shape| self.locations_of(function, shape))
    }

    /// By the addresses of `places`, with all that is inlined there.
    pub fn address_weights<'p>(
        &self,
        query: &Query,
        places: impl Iterator<Item = &'p Place<'p>>,
    ) -> Result<FunctionDetail<'_>> {
        let wanted: FxHashSet<_> = places.map(|place| place.address).collect();
        self.detail(query, &ADDRESS_KEYS, |shape| {
            Ok(shape.locations.iter().map(|location| wanted.contains(&location.address)).collect())
        })
    }

    /// `focus` says for each location whether it gets a row.
    fn detail(
        &self,
        query: &Query,
        keys: &[Key],
        focus: impl FnOnce(&Shape) -> Result<Vec<bool>>,
    ) -> Result<FunctionDetail<'_>> {
        let mut weighed = self.weigh(query, keys)?;
        let focus = focus(&weighed.shape)?;
        let (mut sums, mut rows) = (LocationSums::new(&weighed), Vec::new());
        weighed.each_group(|_, weights| {
            let nodes = weights.live().map(|node| (weights.shape.location[node as usize], node));
            nodes
                .filter(|pair| focus[pair.0 as usize])
                .for_each(|(location, node)| sums.add(location, weights, node));
            sums.drain(|location, own, total| {
                rows.push((
                    self.names.place(&weights.shape.locations[location as usize]),
                    weights.each(own, total),
                ));
            });
            Ok::<_, Error>(())
        })?;
        rows.sort_by_key(|(place, _)| (place.function, place.module, place.address, place.file, place.line));
        Ok(FunctionDetail { metrics: weighed.metrics, totals: weighed.totals, rows })
    }
}
