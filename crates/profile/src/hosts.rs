//! How the hosts of one profile differ.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::Profile;
use crate::summary::FunctionKey;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct HostSummary<'a> {
    pub host: &'a str,
    pub total: u64,
    /// The share of its profile that would have to move to other functions to match the median host's.
    pub distance: f64,
    /// The function that differs most from the median host's: its share here, and there.
    pub differs_in: Option<(&'a str, f64, f64)>,
    pub is_outlier: bool,
}

impl Profile {
    /// The hosts, with the one least like the others first.
    pub(crate) fn compare_hosts<'a>(
        &'a self,
        mut by_host: BTreeMap<&'a str, FxHashMap<FunctionKey, u64>>,
    ) -> Vec<HostSummary<'a>> {
        // A host that was down or lost has a warning of its own, and would distort the median.
        let any_ended = self.sources.iter().any(|source| source.end.is_some());
        for source in
            self.sources.iter().filter(|source| source.never_started() || any_ended && source.end.is_none())
        {
            by_host.remove(&*source.run.host);
        }
        if by_host.len() < 2 {
            return Vec::new();
        }
        let sum = |weights: &FxHashMap<_, u64>| {
            weights.values().fold(0_u64, |sum, weight| sum.saturating_add(*weight))
        };
        let totals: Vec<u64> = by_host.values().map(sum).collect();
        let mut shares = FxHashMap::<FunctionKey, Vec<f64>>::default();
        for (host, weights) in by_host.values().enumerate() {
            for (function, &weight) in weights {
                shares.entry(*function).or_insert_with(|| vec![0.0; totals.len()])[host] =
                    weight as f64 / totals[host] as f64;
            }
        }
        let mut hosts: Vec<_> = (by_host.keys().zip(&totals))
            .map(|(host, &total)| HostSummary {
                host,
                total,
                distance: 0.0,
                differs_in: None,
                is_outlier: false,
            })
            .collect();
        for (function, shares) in &shares {
            let usual = median(shares.clone());
            for (host, &share) in hosts.iter_mut().zip(shares) {
                host.distance += (share - usual).abs() / 2.0;
                if share - usual > host.differs_in.map_or(0.0, |(_, share, usual)| share - usual) {
                    host.differs_in = function.0.map(|name| (self.names.text(name), share, usual));
                }
            }
        }
        // A host stands out by where its time goes, or by how much there is of it.
        let usual_total = median(totals.iter().map(|total| *total as f64).collect());
        let oddness = |host: &HostSummary| {
            host.distance
                .max((host.total as f64 - usual_total).abs() / usual_total.max(host.total as f64).max(1.0))
        };
        hosts.sort_by(|a, b| oddness(b).total_cmp(&oddness(a)));
        let usual_oddness = median(hosts.iter().map(oddness).collect());
        hosts[0].is_outlier = hosts.len() > 2 && oddness(&hosts[0]) > (2.0 * usual_oddness).max(0.1);
        hosts
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
