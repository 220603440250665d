//! Columns that are one metric divided by another. Each appears when both of its metrics do.

use farprof_wire::Metric;
use farprof_wire::access::{ACCESS_COUNT, ACCESS_LATENCY};
use farprof_wire::metrics::{CALLS, CPU_TIME};

use crate::{Trust, Weight};

/// A column's name, and the spellings of its numerator and its denominator.
const KNOWN: [(&str, Kind, &[&str], &[&str]); 7] = [
    ("instructions-per-cycle", Kind::Plain, &["instructions", "inst_retired.any"], CYCLES),
    ("cache-miss-rate", Kind::Share, &["cache-misses"], &["cache-references"]),
    ("branch-miss-rate", Kind::Share, &["branch-misses"], &["branches", "branch-instructions"]),
    ("front-end-stall-rate", Kind::Share, &["stalled-cycles-frontend"], CYCLES),
    ("back-end-stall-rate", Kind::Share, &["stalled-cycles-backend"], CYCLES),
    ("time-per-call", Kind::Nanoseconds, &[CPU_TIME], &[CALLS]),
    ("average-latency", Kind::Plain, &[ACCESS_LATENCY], &[ACCESS_COUNT]),
];
const CYCLES: &[&str] = &["cycles", "cpu-cycles", "cpu_clk_unhalted.thread"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// From 0 to 1.
    Share,
    Nanoseconds,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Derived {
    pub name: String,
    pub kind: Kind,
    numerator: usize,
    denominator: usize,
}

/// A derived column in one row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Quotient {
    pub own: Option<f64>,
    pub total: f64,
    pub is_estimate: bool,
    /// The denominator is only a lower bound.
    pub is_upper_bound: bool,
}

impl Derived {
    /// Events pair up only if they have the same modifiers, as `cycles:u` and `instructions:u` do.
    pub fn all_of(metrics: &[Metric]) -> Vec<Self> {
        let names: Vec<_> = metrics.iter().map(|metric| metric.name.to_lowercase()).collect();
        let parts: Vec<_> =
            names.iter().map(|name| name.split_at(name.find(':').unwrap_or(name.len()))).collect();
        let derived = |(numerator, &(event, modifiers)): (usize, &(&str, &str))| {
            let (name, kind, wholes) = match KNOWN.iter().find(|known| known.2.contains(&event)) {
                Some(&(name, kind, _, wholes)) => {
                    (name.to_owned(), kind, wholes.iter().map(|whole| whole.to_string()).collect())
                }
                None => {
                    let access = event.strip_suffix("-misses")?;
                    let typed = metrics[numerator].name.get(..access.len())?;
                    (
                        format!("{typed}-miss-rate"),
                        Kind::Share,
                        vec![format!("{access}s"), format!("{access}es")],
                    )
                }
            };
            let is_whole =
                |part: &(&str, &str)| part.1 == modifiers && wholes.iter().any(|whole| whole == part.0);
            Some(Self {
                name: name + modifiers,
                kind,
                numerator,
                denominator: parts.iter().position(is_whole)?,
            })
        };
        parts.iter().enumerate().filter_map(derived).collect()
    }

    /// `None` where there is nothing to divide by, or no time was sampled.
    pub fn of(&self, weights: &[Weight]) -> Option<Quotient> {
        let (top, bottom) = (weights[self.numerator], weights[self.denominator]);
        let divide = |top: u64, bottom: u64| {
            (bottom > 0 && (top > 0 || self.kind != Kind::Nanoseconds)).then(|| top as f64 / bottom as f64)
        };
        Some(Quotient {
            own: divide(top.own, bottom.own),
            total: divide(top.total, bottom.total)?,
            is_estimate: [top, bottom].iter().any(|weight| matches!(weight.trust, Trust::Estimate { .. })),
            is_upper_bound: bottom.trust == Trust::LowerBound,
        })
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::Unit;

    use super::*;

    #[test]
    fn a_column_appears_when_both_of_its_metrics_do() {
        let names =
            ["cycles:u", "instructions", "instructions:u", "LLC-load-misses", "LLC-loads", "cache-misses"];
        let all = Derived::all_of(&names.map(|name| Metric::new(name, Unit::Count)));
        let weights = [200, 999, 300, 5, 20, 1].map(|value| Weight::new(0, value));
        let found: Vec<_> =
            all.iter().map(|column| (&*column.name, column.of(&weights).unwrap().total)).collect();
        assert_eq!(found, [("instructions-per-cycle:u", 1.5), ("LLC-load-miss-rate", 0.25)]);
        assert_eq!(all[0].of(&weights).unwrap().own, None);
    }
}
