//! The direct callers and callees of a function.

use serde::Serialize;

use crate::shape::ROOT;
use crate::table::{Order, key_values};
use crate::weights::LocationSums;
use crate::{Error, Key, Profile, Query, Result, Row, Table};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Callers {
    /// More than one row when the name fits several functions, or samples are grouped.
    pub function: Table,
    /// The function's own weights, split by who called it.
    pub callers: Table,
    /// Each callee's weights, when called from the function.
    pub callees: Table,
}

impl Profile {
    /// Of the query's function. Grouping by `source-line` tells call sites apart.
    pub fn callers(&self, query: &Query) -> Result<Callers> {
        let mut keys = vec![Key::Function, Key::Module];
        keys.extend(query.keys_or(&[]).into_iter().filter(|key| !matches!(key, Key::Function | Key::Module)));
        let name = query.needed_function()?;
        let mut weighed = self.weigh(query, &keys)?;
        let focus = self.locations_of(name, &weighed.shape)?;
        let mut parts = [(); 3].map(|()| (LocationSums::new(&weighed), Vec::new()));
        weighed.each_group(|group, weights| {
            let (shape, [function, callers, callees]) = (weights.shape, &mut parts);
            for node in weights.live() {
                let (location, parent) = (shape.location[node as usize], shape.parent[node as usize]);
                let caller = (parent != ROOT).then(|| shape.location[parent as usize]);
                if focus[location as usize] {
                    function.0.add(location, weights, node);
                    caller.into_iter().for_each(|caller| callers.0.add(caller, weights, node));
                }
                if caller.is_some_and(|caller| focus[caller as usize]) {
                    callees.0.add(location, weights, node);
                }
            }
            for (sums, rows) in &mut parts {
                sums.drain(|location, own, total| {
                    let place = self.names.place(&shape.locations[location as usize]);
                    rows.push(Row {
                        keys: key_values(&keys, group, &place),
                        weights: weights.each(own, total),
                    });
                });
            }
            Ok::<_, Error>(())
        })?;
        let [function, callers, callees] = parts.map(|(_, rows)| {
            let (keys, metrics, totals) = (keys.clone(), weighed.metrics.clone(), weighed.totals.clone());
            let mut table = Table { keys, metrics, totals, rows, omitted: 0 };
            table.arrange(query, Order::TOTAL).map(|()| table)
        });
        Ok(Callers { function: function?, callers: callers?, callees: callees? })
    }
}

impl Query {
    pub(crate) fn needed_function(&self) -> Result<&str> {
        let missing =
            || Error::Query("this report needs a function\nName one with --function NAME.".to_owned());
        self.function.as_deref().ok_or_else(missing)
    }
}
