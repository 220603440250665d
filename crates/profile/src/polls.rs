//! How full the polls of a DPDK program were.

use std::collections::BTreeMap;

use farprof_wire::polls::*;
use serde::Serialize;

use crate::weights::add;
use crate::{Key, Profile, Query, Result, Value};

/// One receive queue of one process. The counts are scaled up from windows of the run.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct QueuePolls {
    pub host: String,
    pub pid: String,
    pub rx_queue: String,
    pub polls: u64,
    pub empty_polls: u64,
    /// From 0 to 1.
    pub empty_share: f64,
    pub packets: u64,
    /// Of the polls that were not empty, the most frequent first.
    pub bursts: Vec<Bursts>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Bursts {
    pub burst_size: String,
    pub polls: u64,
}

impl Profile {
    /// Empty for a result with no polls.
    pub fn polls(&self, query: &Query) -> Result<Vec<QueuePolls>> {
        if [POLLS, PACKETS].iter().any(|name| self.metric(name).is_none()) {
            return Ok(Vec::new());
        }
        let query = Query {
            metrics: vec![POLLS.to_owned(), PACKETS.to_owned()],
            limit: None,
            sort: None,
            ..query.clone()
        };
        let table =
            self.table_by(&query, vec![Key::Host, Key::Pid, Key::named(RX_QUEUE), Key::named(BURST_SIZE)])?;
        let mut queues = BTreeMap::<&[Value], QueuePolls>::new();
        for row in table.rows.iter().filter(|row| row.weights[0].own > 0 && row.keys[2] != Value::Missing) {
            let [host, pid, rx_queue, burst_size] = std::array::from_fn(|key| row.keys[key].to_string());
            let queue = queues.entry(&row.keys[..3]).or_insert(QueuePolls {
                host,
                pid,
                rx_queue,
                ..QueuePolls::default()
            });
            let polls = row.weights[0].own;
            add(&mut queue.polls, polls);
            add(&mut queue.packets, row.weights[1].own);
            match &*burst_size {
                "0" => queue.empty_polls = polls,
                _ => queue.bursts.push(Bursts { burst_size, polls }),
            }
            queue.empty_share = queue.empty_polls as f64 / queue.polls as f64;
        }
        Ok(queues.into_values().collect())
    }
}
