//! Flat tables: weights by any keys.

use std::cmp::Ordering;

use farprof_wire::Metric;
use serde::Serialize;

use crate::shape::ROOT;
use crate::weights::{LocationSums, Weighed};
use crate::{Error, Key, Place, Profile, Query, Result, Value, Weight};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Row {
    /// One for each key.
    pub keys: Vec<Value>,
    /// One for each metric.
    pub weights: Vec<Weight>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Table {
    pub keys: Vec<Key>,
    pub metrics: Vec<Metric>,
    /// Of all selected samples, for each metric.
    pub totals: Vec<u64>,
    pub rows: Vec<Row>,
    /// How many more rows the limit left out.
    pub omitted: usize,
}

impl Profile {
    /// Weights by the query's keys, or else by function, in the rows that it finds.
    pub fn table(&self, query: &Query) -> Result<Table> {
        let keys = query.keys_or(&[Key::Function]);
        if query.find.is_none() {
            return self.table_by(query, keys);
        }
        let mut table = self.table_by(&Query { limit: None, ..query.clone() }, keys)?;
        query.keep_found(&mut table.rows, |row| &row.keys);
        table.arrange(query, Order::OWN).map(|()| table)
    }

    /// Weights by exactly these keys.
    pub fn table_by(&self, query: &Query, keys: Vec<Key>) -> Result<Table> {
        let mut weighed = self.weigh(query, &keys)?;
        let (order, limit) = (Order::OWN.or_as_asked(query, &keys, &weighed.metrics)?, query.row_limit());
        let new_part = |weighed: &Weighed| (LocationSums::new(weighed), Vec::<Row>::new(), 0);
        // Threads times functions can be millions of rows, so those past the limit go early.
        // The first of them stays, as the one to beat.
        let prune = |rows: &mut Vec<Row>, omitted: &mut usize| {
            if rows.len() / 2 > limit {
                rows.select_nth_unstable_by(limit, |a, b| order.compare(a, b));
                *omitted += rows.drain(limit + 1..).count();
            }
        };
        let parts = weighed.fold_groups(new_part, |(sums, rows, omitted), group, weights| {
            if weights.shape.locations.is_empty() && weights.is_live(ROOT) {
                rows.push(Row {
                    keys: group.to_vec(),
                    weights: weights.each(weights.own(ROOT), weights.own(ROOT)),
                });
            }
            weights.live().for_each(|node| sums.add(weights.shape.location[node as usize], weights, node));
            sums.drain(|location, own, total| {
                let mut row = Row { keys: Vec::new(), weights: weights.each(own, total) };
                if *omitted > 0 && order.is_behind_whatever_its_keys(&row, &rows[limit]) {
                    return *omitted += 1;
                }
                row.keys =
                    key_values(&keys, group, &self.names.place(&weights.shape.locations[location as usize]));
                rows.push(row);
                prune(rows, omitted);
            });
            prune(rows, omitted);
        })?;
        let omitted = parts.iter().map(|part| part.2).sum();
        let rows = parts.into_iter().flat_map(|part| part.1).collect();
        let mut table = Table { keys, metrics: weighed.metrics, totals: weighed.totals, rows, omitted };
        table.arrange(query, Order::OWN)?;
        Ok(table)
    }
}

/// The value of each key, given those of the keys of samples in order.
pub(crate) fn key_values(keys: &[Key], group: &[Value], place: &Place) -> Vec<Value> {
    let mut group = group.iter();
    let value = |key: &Key| match key.is_of_frames() {
        true => place.value(key),
        false => group.next().cloned().unwrap_or(Value::Missing),
    };
    keys.iter().map(value).collect()
}

impl Table {
    /// Sorts and limits rows that a caller has put together, heaviest first unless asked otherwise.
    pub fn arrange_by_total(&mut self, query: &Query) -> Result<()> {
        self.arrange(query, Order::TOTAL)
    }

    /// Sorts and limits the rows.
    pub(crate) fn arrange(&mut self, query: &Query, default: Order) -> Result<()> {
        let order = default.or_as_asked(query, &self.keys, &self.metrics)?;
        self.rows.sort_unstable_by(|a, b| order.compare(a, b));
        self.omitted += self.rows.len().saturating_sub(query.row_limit());
        self.rows.truncate(query.row_limit());
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Order {
    key: Option<usize>,
    metric: usize,
    by_total: bool,
    /// Keys ascend and weights descend, unless this is set.
    reversed: bool,
}

impl Order {
    pub const OWN: Self = Self { key: None, metric: 0, by_total: false, reversed: false };
    pub const TOTAL: Self = Self { by_total: true, ..Self::OWN };

    pub fn or_as_asked(mut self, query: &Query, keys: &[Key], metrics: &[Metric]) -> Result<Self> {
        const WORDS: [&str; 4] = ["self", "total", "asc", "desc"];
        let mut rest = query.sort.as_deref().unwrap_or("");
        let mut ascending = None;
        // From the right, since an event's name can hold a colon.
        loop {
            let (before, word) = rest.rsplit_once(':').unwrap_or(("", rest));
            match word {
                "self" | "total" => self.by_total = word == "total",
                "asc" | "desc" => ascending = Some(word == "asc"),
                _ => break,
            }
            rest = before;
        }
        let names = || keys.iter().map(Key::name).chain(metrics.iter().map(|metric| metric.name.as_str()));
        match names().position(|name| name.eq_ignore_ascii_case(rest)) {
            Some(key) if key < keys.len() => self.key = Some(key),
            Some(metric) => self.metric = metric - keys.len(),
            None if rest.is_empty() => {}
            None => return Err(Error::unknown("column to sort by called", rest, names().chain(WORDS))),
        }
        self.reversed = ascending.is_some_and(|ascending| ascending != self.key.is_some());
        Ok(self)
    }

    fn by_weight(self, a: &Row, b: &Row) -> Ordering {
        let weight = |row: &Row| {
            let Weight { own, total, .. } = row.weights[self.metric];
            if self.by_total { (total, own) } else { (own, total) }
        };
        weight(b).cmp(&weight(a))
    }

    fn is_behind_whatever_its_keys(self, row: &Row, other: &Row) -> bool {
        self.key.is_none() && !self.reversed && self.by_weight(row, other).is_gt()
    }

    pub fn compare(self, a: &Row, b: &Row) -> Ordering {
        let by_key = self.key.map_or(Ordering::Equal, |key| a.keys[key].cmp(&b.keys[key]));
        let order = by_key.then(self.by_weight(a, b));
        if self.reversed { order.reverse() } else { order }.then_with(|| a.keys.cmp(&b.keys))
    }
}
