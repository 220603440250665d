//! One metric's figures in one row, and how far to trust them.

use farprof_wire::{Metric, Role};
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::{Profile, Query, Result};

/// Standard deviations to either side that hold 95% of a normal distribution.
pub(crate) const DEVIATIONS: f64 = 1.96;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Weight {
    /// Of the samples whose innermost frame this is.
    pub own: u64,
    /// Of the samples that have this anywhere in their stack, each counted once.
    pub total: u64,
    pub trust: Trust,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Trust {
    /// Exact, or as exact as the metric's samples are.
    #[default]
    Plain,
    /// Nothing measured it here, so its zeros mean nothing.
    Uncounted,
    /// The truth is within these of `own` and `total`, 19 times in 20.
    Estimate {
        own_error: u64,
        total_error: u64,
    },
    LowerBound,
}

impl Weight {
    pub fn new(own: u64, total: u64) -> Self {
        Self { own, total, trust: Trust::Plain }
    }
}

/// `{"self", "total"}` with what limits trust in them, or null for what was not counted.
impl Serialize for Weight {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.trust == Trust::Uncounted {
            return serializer.serialize_none();
        }
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("self", &self.own)?;
        map.serialize_entry("total", &self.total)?;
        match self.trust {
            Trust::Estimate { own_error, total_error } => {
                map.serialize_entry("estimate", &true)?;
                map.serialize_entry("error", &own_error)?;
                map.serialize_entry("total-error", &total_error)?;
            }
            Trust::LowerBound => map.serialize_entry("lower-bound", &true)?,
            Trust::Plain | Trust::Uncounted => {}
        }
        map.end()
    }
}

/// Where a metric's companions are among the values that are added up.
#[derive(Clone, Copy)]
pub(crate) struct Companions {
    is_sparse: bool,
    variance: Option<usize>,
    floor: Option<usize>,
}

impl Profile {
    /// How far to trust all the selected samples together, for each of the query's metrics.
    pub fn trust(&self, query: &Query) -> Result<Vec<(Metric, Trust)>> {
        let metrics = self.metrics_of(query)?;
        let is_doubted = metrics.iter().any(|metric| metric.role != Role::Plain);
        let whole = Query { limit: None, sort: None, ..query.clone() };
        let row = is_doubted
            .then(|| self.table_by(&whole, Vec::new()))
            .transpose()?
            .and_then(|mut table| table.rows.pop());
        let trust = |place: usize| row.as_ref().map_or(Trust::Plain, |row| row.weights[place].trust);
        Ok(metrics.into_iter().zip((0..).map(trust)).collect())
    }

    /// Appends to `metrics` their companions, and gives where each metric's are.
    pub(crate) fn add_companions(&self, metrics: &mut Vec<Metric>) -> Vec<Companions> {
        let shown = metrics.clone();
        let companions = |metric: Metric| {
            let [variance, floor] = [metric.variance(), metric.floor()].map(|companion| {
                let place = self.companions.contains(&companion).then_some(metrics.len());
                metrics.extend(place.map(|_| companion));
                place
            });
            Companions { is_sparse: metric.role == Role::Sparse, variance, floor }
        };
        shown.into_iter().map(companions).collect()
    }
}

/// The weight of each metric that has `companions`, from the sums of all values.
pub(crate) fn weights_of(companions: &[Companions], own: &[u64], total: &[u64]) -> Vec<Weight> {
    let error = |variance: u64| (DEVIATIONS * (variance as f64).sqrt()).ceil() as u64;
    let weight = |(metric, companions): (usize, &Companions)| {
        let present = |place: &usize| total[*place] > 0;
        let trust = match (companions.floor.filter(present), companions.variance.filter(present)) {
            _ if companions.is_sparse && total[metric] == 0 => Trust::Uncounted,
            (Some(_), _) => Trust::LowerBound,
            (None, Some(place)) => {
                Trust::Estimate { own_error: error(own[place]), total_error: error(total[place]) }
            }
            (None, None) => Trust::Plain,
        };
        Weight { own: own[metric], total: total[metric], trust }
    };
    companions.iter().enumerate().map(weight).collect()
}
