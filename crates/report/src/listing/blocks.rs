//! An assembly listing as basic blocks, of which the cold ones are folded.

use std::cmp::Reverse;
use std::ops::Range;

use farprof_profile::{Row, Value, Weight};

use super::{Listing, text_of};
use crate::tables::Numbers;
use crate::text::{Grid, file_name};
use crate::units::counted;

/// A listing of up to this many instructions is shown whole. A longer one shows about as many.
const UNFOLDED_ROWS: usize = 120;
/// A block with this share of the function's weight is never folded.
const HOT_SHARE: f64 = 0.02;
/// Places among the keys of a row.
const BLOCK: usize = 7;
const LOOP: usize = 8;

/// Consecutive rows of one basic block.
pub struct Run {
    pub rows: Range<usize>,
    pub weights: Vec<Weight>,
    pub is_folded: bool,
}

fn sum<'a>(metrics: usize, all: impl Iterator<Item = &'a Vec<Weight>>) -> Vec<Weight> {
    all.fold(vec![Weight::default(); metrics], |sums, more| {
        let add = |(sum, more): (&Weight, &Weight)| {
            Weight::new(sum.own.saturating_add(more.own), sum.total.saturating_add(more.total))
        };
        sums.iter().zip(more).map(add).collect()
    })
}

impl Listing {
    /// Empty if the rows are not in the order of the code.
    pub fn blocks(&self) -> Vec<Run> {
        let (rows, mut runs, mut start) = (&self.table.rows, Vec::new(), 0);
        for run in rows.chunk_by(|a, b| (&a.keys[..2], &a.keys[BLOCK]) == (&b.keys[..2], &b.keys[BLOCK])) {
            let weights = sum(self.table.metrics.len(), run.iter().map(|row| &row.weights));
            runs.push(Run { rows: start..start + run.len(), weights, is_folded: false });
            start += run.len();
        }
        runs.retain(|_| !self.is_arranged);
        if rows.len() > UNFOLDED_ROWS {
            let mut ranked: Vec<_> = runs.iter_mut().collect();
            ranked.sort_by_key(|run| Reverse(run.weights[0].total));
            let mut shown = 0;
            for run in ranked {
                let weight = run.weights[0].total;
                let has_room = weight > 0 && (shown == 0 || shown + run.rows.len() <= UNFOLDED_ROWS);
                run.is_folded = !has_room && weight as f64 <= HOT_SHARE * self.table.totals[0] as f64;
                shown += if run.is_folded { 0 } else { run.rows.len() };
            }
        }
        runs
    }

    /// One column for each depth of loop: `┌` where one starts within `rows`, and `└` where one ends.
    fn gutter(&self, rows: Range<usize>, can_start: bool, can_end: bool) -> String {
        let mut gutter =
            vec![' '; self.brackets.iter().map(|bracket| bracket.depth).max().unwrap_or(0) as usize];
        for bracket in &self.brackets {
            let (is_before, is_after) = (bracket.rows.start < rows.start, bracket.rows.end > rows.end);
            let overlaps = bracket.rows.start < rows.end && rows.start < bracket.rows.end;
            gutter[bracket.depth as usize - 1] = match (is_before || !can_start, is_after || !can_end) {
                (true, true) if overlaps => '│',
                (false, true) if overlaps => '┌',
                (true, false) if overlaps => '└',
                _ => continue,
            };
        }
        gutter.into_iter().chain((!self.brackets.is_empty()).then_some(' ')).collect()
    }

    /// Adds to `grid` the blocks that lie in `part`, each under a line with its totals.
    pub(super) fn fill_assembly(&self, grid: &mut Grid, numbers: &Numbers, part: Range<usize>, runs: &[Run]) {
        let rows = &self.table.rows;
        let figures = |weights: &[Weight]| {
            super::figures(numbers, &Row { keys: Vec::new(), weights: weights.to_vec() })
        };
        let instruction = |grid: &mut Grid, index: usize| {
            let [file, line, text, address, inlined] =
                [2, 3, 4, 5, 6].map(|key| text_of(&rows[index].keys[key]));
            let line = (!line.is_empty()).then(|| format!("{}:{line}", file_name(&file)));
            let place: Vec<_> =
                line.into_iter().chain((!inlined.is_empty()).then(|| format!("in {inlined}"))).collect();
            let text = format!("{}  {text}", self.gutter(index..index + 1, false, true));
            grid.push(figures(&rows[index].weights), vec![address, text, place.join(", ")]);
        };
        if self.is_arranged {
            return part.for_each(|index| instruction(grid, index));
        }
        let runs = &runs[runs.partition_point(|run| run.rows.start < part.start)..];
        let runs = &runs[..runs.partition_point(|run| run.rows.start < part.end)];
        for runs in runs.chunk_by(|a, b| a.is_folded && b.is_folded) {
            let (all, first) = (runs[0].rows.start..runs[runs.len() - 1].rows.end, &rows[runs[0].rows.start]);
            let totals = figures(&sum(first.weights.len(), runs.iter().map(|run| &run.weights)));
            if runs[0].is_folded {
                let (blocks, size) =
                    (counted(runs.len() as u64, "cold block"), counted(all.len() as u64, "instruction"));
                let text = format!("{}… {blocks}, {size}", self.gutter(all, true, true));
                grid.push(totals, vec![text_of(&first.keys[5]), text, String::new()]);
                continue;
            }
            if first.keys[BLOCK] != Value::Missing {
                let label = Some(text_of(&first.keys[10])).filter(|label| !label.is_empty());
                let text = format!(
                    "{}{}:",
                    self.gutter(all.start..all.start + 1, true, false),
                    label.as_deref().unwrap_or("block")
                );
                let is_new_loop =
                    all.start == part.start || rows[all.start - 1].keys[LOOP] != first.keys[LOOP];
                let name = Some(text_of(&first.keys[LOOP])).filter(|name| is_new_loop && !name.is_empty());
                grid.push(
                    totals,
                    vec![String::new(), text, name.map_or(String::new(), |name| format!("loop {name}"))],
                );
            }
            all.for_each(|index| instruction(grid, index));
        }
    }
}
