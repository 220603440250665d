//! The weights of a function's lines and instructions.

use farprof_wire::Metric;
use serde::Serialize;

use crate::weights::LocationSums;
use crate::{Error, Key, Place, Profile, Query, Result, Weight};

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
        let keys = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];
        self.detail(query, &keys, Some(query.needed_function()?))
    }

    /// By address of the query's function, wherever it is inlined. With `no_inline`, an
    /// instruction's own weight includes the samples of what was inlined there.
    pub fn function_addresses(&self, query: &Query) -> Result<FunctionDetail<'_>> {
        self.detail(query, &Key::OF_FRAMES, Some(query.needed_function()?))
    }

    /// By these keys of frames, for every function on the stacks that pass through the query's.
    pub fn places_around(&self, query: &Query, keys: &[Key]) -> Result<FunctionDetail<'_>> {
        self.detail(query, keys, None)
    }

    fn detail(&self, query: &Query, keys: &[Key], function: Option<&str>) -> Result<FunctionDetail<'_>> {
        let mut weighed = self.weigh(query, keys)?;
        let focus = function.map(|name| self.locations_of(name, &weighed.shape)).transpose()?;
        let (mut sums, mut rows) = (LocationSums::new(&weighed), Vec::new());
        weighed.each_group(|_, weights| {
            let nodes = weights.live().map(|node| (weights.shape.location[node as usize], node));
            nodes
                .filter(|pair| focus.as_ref().is_none_or(|focus| focus[pair.0 as usize]))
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
