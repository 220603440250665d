//! Weights and derived columns as cells, marked as far as they can be trusted.

use farprof_profile::derived::{Derived, Kind};
use farprof_profile::{Profile, Query, Trust, Weight};
use farprof_wire::{Metric, Unit};
use serde_json::{Value as Json, json};

use crate::Result;
use crate::units::quantity;

pub(crate) const DERIVED_PARTS: &[&str] = &["self", "total", "estimate", "upper-bound"];

/// `1,200`, `~1,200 ±4%` or `≥1,200`, and nothing for what was not counted.
pub fn marked(unit: Unit, weight: &Weight, of_total: bool) -> String {
    let value = if of_total { weight.total } else { weight.own };
    let number = quantity(unit, value);
    match weight.trust {
        Trust::Uncounted => String::new(),
        Trust::LowerBound => format!("≥{number}"),
        Trust::Estimate { own_error, total_error } if value > 0 => {
            let error = if of_total { total_error } else { own_error };
            format!("~{number} ±{}%", (100.0 * error as f64 / value as f64).ceil())
        }
        _ => number,
    }
}

/// The names of those `metrics` whose totals over the selected samples are only lower bounds.
pub(crate) fn lower_bounds(profile: &Profile, query: &Query, metrics: &[Metric]) -> Result<Vec<String>> {
    // A result with no samples has only a stand-in for a metric.
    let metrics =
        metrics.iter().filter_map(|metric| Some(profile.metric(&metric.name)?.name.clone())).collect();
    let trust = profile.trust(&Query { metrics, ..query.clone() })?;
    Ok(trust
        .into_iter()
        .filter(|(_, trust)| *trust == Trust::LowerBound)
        .map(|(metric, _)| metric.name)
        .collect())
}

/// A call's time includes its callees'. The other columns are of a row's own weights.
pub(crate) fn derived_text(column: &Derived, weights: &[Weight]) -> Option<String> {
    let quotient = column.of(weights)?;
    let number = match column.kind {
        Kind::Plain => format!("{:.2}", quotient.own?),
        Kind::Share => format!("{:.1}%", 100.0 * quotient.own?),
        Kind::Nanoseconds => quantity(Unit::Nanoseconds, quotient.total.round() as u64),
    };
    Some(match (quotient.is_upper_bound, quotient.is_estimate) {
        (true, _) => format!("≤{number}"),
        (false, true) => format!("~{number}"),
        (false, false) => number,
    })
}

pub(crate) fn derived_json(column: &Derived, weights: &[Weight]) -> Json {
    json!(column.of(weights).map(|quotient| {
        let (estimate, bound) = (quotient.is_estimate, quotient.is_upper_bound);
        json!({"self": quotient.own, "total": quotient.total, "estimate": estimate, "upper-bound": bound})
    }))
}
