//! The tables with a row for each group, line or instruction.

use std::collections::BTreeMap;

use anyhow::Result;
use farprof_profile::{Key, Row, Value};
use farprof_report::text::file_name;

use super::{FUNCTION_FACTS, Report, columns, headers};
use crate::read::failure;
use crate::vtune::query::{self, metric_header};
use crate::vtune::refuse;
use crate::vtune::sheet::{Cell, Sheet};

impl Report<'_> {
    pub fn flat(&self) -> Result<Sheet> {
        let mut asked = self.line.items("group-by").map(query::key).collect::<Result<Vec<_>>>()?;
        if asked.is_empty() {
            asked.push(query::key("function")?);
        }
        let has = |name| asked.iter().any(|key| key.0 == name);
        let by_function = has("function");
        // These tell namesakes apart, and follow the metrics.
        let companions = [
            ("thread", "thread-id"),
            ("process", "process-id"),
            ("source-line", "source-file"),
            ("address", "module"),
            ("basic-block", "module"),
        ];
        let mut later = Vec::new();
        for (_, companion) in companions.into_iter().filter(|(key, companion)| has(key) && !has(companion)) {
            later.extend(Some(query::key(companion)?).filter(|_| !(by_function && companion == "module")));
        }
        let mut keys: Vec<Key> = Vec::new();
        for key in
            asked.iter().chain(&later).map(|key| key.2.clone()).chain(by_function.then_some(Key::Module))
        {
            keys.extend((!keys.contains(&key)).then_some(key));
        }
        let table = self.own_rows(keys)?;
        let files = by_function.then(|| self.source_files()).transpose()?;

        let mut sheet = Sheet {
            headers: headers(asked.iter().map(|key| key.1)),
            key_columns: asked.len(),
            rows: Vec::new(),
        };
        sheet.headers.extend(self.metric_headers(&table.metrics));
        sheet.headers.extend(headers(later.iter().map(|key| key.1)));
        let facts: Vec<_> = (0..FUNCTION_FACTS.len())
            .filter(|fact| by_function && !sheet.headers.iter().any(|header| header == FUNCTION_FACTS[*fact]))
            .collect();
        sheet.headers.extend(headers(facts.iter().map(|fact| FUNCTION_FACTS[*fact])));
        for row in &table.rows {
            let value = |key: &Key| {
                table.keys.iter().position(|own| own == key).map_or(&Value::Missing, |place| &row.keys[place])
            };
            let cell = |(name, _, key): &(&str, &str, Key)| match value(key) {
                Value::Text(path) if *name == "source-file" => Cell::text(file_name(path)),
                value => value.into(),
            };
            let mut cells: Vec<_> = asked.iter().map(cell).collect();
            cells.extend(self.amounts(&table, &row.weights, |weight| weight.own));
            cells.extend(later.iter().map(cell));
            let all_facts =
                files.as_ref().map(|files| files.facts(value(&Key::Function), value(&Key::Module)));
            cells.extend(all_facts.iter().flat_map(|all| facts.iter().map(|fact| all[*fact].clone())));
            sheet.rows.push(cells);
        }
        Ok(sheet)
    }

    /// Sorts and limits a flat sheet.
    pub fn arranged(&self, mut sheet: Sheet) -> Result<Sheet> {
        let mut order = Vec::new();
        for (direction, list) in self.line.family("sort-") {
            for part in list.split(',') {
                order.push((columns(&sheet, part.trim())?[0], direction == "desc"));
            }
        }
        sheet.rows.sort_by(|a, b| {
            let by_column = |&(column, descending): &(usize, bool)| {
                if descending { b[column].compare(&a[column]) } else { a[column].compare(&b[column]) }
            };
            order.iter().map(by_column).find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
        });
        if let Some(percent) = self.line.number::<f64>("cumulative-threshold-percent")? {
            let first = sheet.key_columns;
            let weight = |row: &Vec<Cell>| row.get(first).and_then(Cell::number).unwrap_or(0.0);
            let mut left = sheet.rows.iter().map(weight).sum::<f64>() * percent / 100.0;
            sheet.rows.retain(|row| {
                let is_needed = left > 0.0;
                left -= weight(row);
                is_needed
            });
        }
        sheet.rows.truncate(self.limit()?.unwrap_or(usize::MAX));
        Ok(sheet)
    }

    pub fn listing(&self) -> Result<Sheet> {
        let mut query = self.query.clone();
        for object in self.line.values("source-object") {
            match object.split_once('=') {
                Some(("function", name)) => query.function = Some(name.to_owned()),
                Some(("module", _)) => query.filters.push(object.parse().map_err(failure)?),
                _ => {
                    return refuse(format!(
                        "farprof cannot honour -source-object {object}\nGive function=NAME, and module=NAME if needed."
                    ));
                }
            }
        }
        let by_block = self.line.items("group-by").any(|key| key == "basic-block");
        let by_address = by_block || self.line.items("group-by").any(|key| key == "address");
        let list = if by_address { farprof_report::assembly_listing } else { farprof_report::source_listing };
        let listing = list(self.profile, &query).map_err(failure)?;
        listing.notes.iter().for_each(|note| self.line.notice(note));
        let shown: &[_] = match by_address {
            true if by_block => &[
                ("block", "Basic Block"),
                ("address", "Address"),
                ("text", "Assembly"),
                ("line", "Source Line"),
            ],
            true => &[("address", "Address"), ("text", "Assembly"), ("line", "Source Line")],
            false => &[("line", "Source Line"), ("text", "Source")],
        };
        let table = &listing.table;
        let places: Vec<_> = shown
            .iter()
            .filter_map(|(key, _)| table.keys.iter().position(|own| own.name() == *key))
            .collect();
        let cells = |row: &Row| {
            let keys = places.iter().map(|place| Cell::from(&row.keys[*place]));
            keys.chain(self.amounts(table, &row.weights, |weight| weight.own)).collect()
        };
        let headers =
            [headers(shown.iter().map(|column| column.1)), self.metric_headers(&table.metrics)].concat();
        Ok(Sheet { headers, key_columns: shown.len(), rows: table.rows.iter().map(cells).collect() })
    }
}

/// The first result minus the second, for each metric that both have.
pub(super) fn difference(first: &Report, second: &Report) -> Result<Sheet> {
    let mut keys = first.line.items("group-by").map(query::key).collect::<Result<Vec<_>>>()?;
    if keys.iter().all(|key| key.0 == "function") {
        keys = vec![query::key("function")?, query::key("module")?];
    }
    let own_keys: Vec<_> = keys.iter().map(|key| key.2.clone()).collect();
    let tables = [first.own_rows(own_keys.clone())?, second.own_rows(own_keys)?];
    let place_in_second = |metric| tables[1].metrics.iter().position(|other| other == metric);
    let shared: Vec<_> = tables[0]
        .metrics
        .iter()
        .enumerate()
        .filter_map(|(place, metric)| Some((metric, [place, place_in_second(metric)?])))
        .collect();
    if shared.is_empty() {
        return refuse("the two results have no metric in common\nCompare results of the same analysis.");
    }
    let mut joined = BTreeMap::<&[Value], Vec<[i128; 2]>>::new();
    for (side, table) in tables.iter().enumerate() {
        for row in &table.rows {
            let sums = joined.entry(&row.keys).or_insert_with(|| vec![[0; 2]; shared.len()]);
            sums.iter_mut()
                .zip(&shared)
                .for_each(|(pair, (_, places))| pair[side] = row.weights[places[side]].own.into());
        }
    }
    let mut joined: Vec<_> = joined.into_iter().collect();
    joined.sort_by_key(|(_, sums)| std::cmp::Reverse((sums[0][0] - sums[0][1]).abs()));

    let mut sheet =
        Sheet { headers: headers(keys.iter().map(|key| key.1)), key_columns: keys.len(), rows: Vec::new() };
    for (metric, _) in &shared {
        let name = metric_header(&metric.name, first.profile);
        sheet.headers.extend(["Result 1", "Result 2", "Difference"].map(|side| format!("{side}:{name}")));
    }
    for (values, sums) in joined {
        let amounts = sums.iter().zip(&shared).flat_map(|(&[one, two], (metric, _))| {
            [one, two, one - two].map(|amount| Cell::Amount(metric.unit, amount))
        });
        sheet.rows.push(values.iter().map(Cell::from).chain(amounts).collect());
    }
    Ok(sheet)
}
