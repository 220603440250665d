//! The records of format version 1 that have since changed: its metrics did not say how they add up.
//!
//! They are upgraded by what they are and not by the file's header, since `finalize` and the fetch
//! of a detached recording copy old chunks under a new header.

use serde::{Deserialize, Serialize};

use crate::{Aggregation, Record, Role, Unit, memory};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    name: String,
    unit: Unit,
    role: Role,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Series {
    name: String,
    metrics: Vec<Metric>,
    spans: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    metric: Metric,
    pid: u32,
    time: u64,
    value: u64,
}

impl Metric {
    fn with(self, aggregation: Aggregation) -> crate::Metric {
        crate::Metric { name: self.name, unit: self.unit, role: self.role, aggregation }
    }
}

pub(crate) fn upgrade(record: Record) -> Record {
    match record {
        Record::Format1Series(id, Series { name, metrics, spans }) => {
            // Only the memory analysis had levels and peaks, each in a series with just its variance.
            let aggregation = match &metrics[..] {
                [first] | [first, Metric { role: Role::Companion, .. }] => {
                    memory::metric(&first.name, first.unit).aggregation
                }
                _ => Aggregation::Sum,
            };
            let metrics = metrics.into_iter().map(|metric| metric.with(aggregation)).collect();
            Record::Series(id, crate::Series { name, metrics, spans })
        }
        Record::Format1Gauge(Gauge { metric, pid, time, value }) => {
            Record::Gauge(crate::Gauge { metric: metric.with(Aggregation::Level), pid, time, value })
        }
        current => current,
    }
}
