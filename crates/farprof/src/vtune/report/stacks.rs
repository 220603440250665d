//! The tables that show callers and callees.

use std::collections::HashMap;

use anyhow::Result;
use farprof_profile::{Key, Query, Row, TreeOptions, Value, Weight};
use farprof_wire::Metric;

use super::{FUNCTION_FACTS, Report, headers, style};
use crate::read::failure;
use crate::vtune::query::{self, metric_header};
use crate::vtune::sheet::{Cell, Sheet};

/// Each block of gprof-cc is a query of its own.
const GPROF_FUNCTIONS: usize = 100;

impl Report<'_> {
    pub fn top_down(&self) -> Result<Sheet> {
        let group_by = self
            .line
            .items("group-by")
            .filter(|key| !key.ends_with("stack"))
            .map(|typed| Ok(query::key(typed)?.2));
        let mut group_by = group_by.collect::<Result<Vec<_>>>()?;
        group_by.retain(|key| !key.is_of_frames());
        let query = Query { group_by, limit: self.limit()?, ..self.query.clone() };
        let tree = self.profile.tree(&query, &TreeOptions::default()).map_err(failure)?;
        let (files, is_text) = (self.source_files()?, style(self.line)?.delimiter.is_none());
        let amounts = |weights: &[Weight]| -> Vec<Cell> {
            let pair = |((metric, total), weight): ((&Metric, &u64), &Weight)| {
                let amount = |amount, as_percent| {
                    if as_percent {
                        Cell::percent(amount, *total)
                    } else {
                        Cell::of(metric.unit, weight, amount)
                    }
                };
                [amount(weight.total, is_text || self.as_percent()), amount(weight.own, self.as_percent())]
            };
            tree.metrics.iter().zip(&tree.totals).zip(weights).flat_map(pair).collect()
        };

        let mut sheet = Sheet { headers: headers(["Function Stack"]), key_columns: 1, rows: Vec::new() };
        for header in tree.metrics.iter().map(|metric| metric_header(&metric.name, self.profile)) {
            sheet.headers.extend([format!("{header}:Total"), format!("{header}:Self")]);
        }
        sheet.headers.extend(headers(FUNCTION_FACTS));
        let no_facts = || FUNCTION_FACTS.map(|_| Cell::text(""));
        let all: Vec<_> = tree.totals.iter().map(|total| Weight::new(0, *total)).collect();
        sheet.rows.push([vec![Cell::text("Total")], amounts(&all), no_facts().into()].concat());
        let place = |wanted: Key| tree.keys.iter().position(|key| *key == wanted);
        let places = place(Key::Function).zip(place(Key::Module));
        for node in &tree.nodes {
            let facts = places
                .filter(|_| !node.is_group)
                .map(|(function, module)| files.facts(&node.row.keys[function], &node.row.keys[module]));
            let name = Cell::Text(node.depth + 1, tree.label(node));
            sheet.rows.push(
                [vec![name], amounts(&node.row.weights), facts.unwrap_or_else(no_facts).into()].concat(),
            );
        }
        Ok(sheet)
    }

    /// Each hot function, then the callers of each of its stacks, heaviest first.
    pub fn call_stacks(&self) -> Result<Sheet> {
        let keys = vec![Key::Function, Key::Module];
        let (mut table, files) = (self.own_rows(keys.clone())?, self.source_files()?);
        table.rows.truncate(self.limit()?.unwrap_or(usize::MAX));
        let mut stacks: HashMap<Vec<Value>, Vec<_>> =
            table.rows.iter().map(|row| (row.keys.clone(), Vec::new())).collect();
        self.profile
            .walk_stacks(&self.query, &keys, |found| {
                let mut frames = found
                    .stack
                    .outwards()
                    .map(|frame| vec![Value::from(frame.place().function), frame.place().module.into()]);
                if let Some(own) = frames.next().and_then(|leaf| stacks.get_mut(&leaf)) {
                    own.push((
                        found.values.iter().map(|value| Weight::new(*value, *value)).collect::<Vec<_>>(),
                        frames.collect::<Vec<_>>(),
                    ));
                }
                Ok::<_, farprof_profile::Error>(())
            })
            .map_err(failure)?;

        let headers = [
            headers(["Function", "Function Stack"]),
            self.metric_headers(&table.metrics),
            headers(FUNCTION_FACTS),
        ]
        .concat();
        let mut sheet = Sheet { headers, key_columns: 2, rows: Vec::new() };
        let mut push = |names: [Cell; 2], weights: &[Weight], frame: &[Value]| {
            let amounts = self.amounts(&table, weights, |weight| weight.own);
            sheet.rows.push([names.into(), amounts, files.facts(&frame[0], &frame[1]).into()].concat());
        };
        let nothing = vec![Weight::default(); table.metrics.len()];
        for row in &table.rows {
            push([Cell::from(&row.keys[0]), Cell::text("")], &row.weights, &row.keys);
            let mut own = stacks.remove(&row.keys).unwrap_or_default();
            own.sort_by_key(|(weights, _)| std::cmp::Reverse(weights[0].own));
            for (weights, callers) in &own {
                for (index, caller) in callers.iter().enumerate() {
                    push(
                        [Cell::text(""), Cell::from(&caller[0])],
                        if index == 0 { weights } else { &nothing },
                        caller,
                    );
                }
            }
        }
        Ok(sheet)
    }

    /// A block for each function: its callers, itself under its index, and its callees.
    pub fn callers_and_callees(&self) -> Result<Sheet> {
        let query = Query {
            metrics: self.query.metrics.iter().take(1).cloned().collect(),
            sort: Some("total".to_owned()),
            ..self.query.clone()
        };
        let all = self.profile.table_by(&query, vec![Key::Function]).map_err(failure)?;
        let indices: HashMap<_, _> = all.rows.iter().map(|row| &row.keys[0]).zip(1..).collect();
        let (unit, name) = (all.metrics[0].unit, metric_header(&all.metrics[0].name, self.profile));
        let headers = [
            "Index".into(),
            format!("% {name}:Total"),
            format!("{name}:Self"),
            format!("{name}:Children"),
            "Name".into(),
            "Index".into(),
        ];
        let mut sheet = Sheet { headers: headers.into(), key_columns: 1, rows: Vec::new() };
        let cells = |row: &Row, is_subject: bool| {
            let (Weight { own, total, .. }, blank) = (row.weights[0], Cell::text(""));
            let index =
                indices.get(&row.keys[0]).map_or(blank.clone(), |index| Cell::text(format!("[{index}]")));
            let [first, share] = if is_subject {
                [index.clone(), Cell::percent(total, all.totals[0])]
            } else {
                [blank.clone(), blank]
            };
            let [own, children] =
                [own, total.saturating_sub(own)].map(|amount| Cell::of(unit, &row.weights[0], amount));
            vec![
                first,
                share,
                own,
                children,
                Cell::Text(if is_subject { 0 } else { 2 }, row.keys[0].to_string()),
                index,
            ]
        };
        for row in all.rows.iter().take(self.limit()?.unwrap_or(GPROF_FUNCTIONS)) {
            let around = self
                .profile
                .callers(&Query { function: Some(row.keys[0].to_string()), ..query.clone() })
                .map_err(failure)?;
            sheet.rows.extend(around.callers.rows.iter().map(|caller| cells(caller, false)));
            sheet.rows.push(cells(row, true));
            sheet.rows.extend(around.callees.rows.iter().map(|callee| cells(callee, false)));
            sheet.rows.push(vec![Cell::text(""); sheet.headers.len()]);
        }
        Ok(sheet)
    }
}
