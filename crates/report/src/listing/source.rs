//! Joins the weights of a function's lines to the text that the result holds.

use std::collections::{BTreeMap, HashSet};

use farprof_profile::{Key, Place, Profile, Query, Row, Table, Value, Weight};
use farprof_wire::SourceText;

use super::{CHOOSE_ONE, Listing, focused, line_value, unarranged};
use crate::Result;

/// What is inlined or called at a line counts in its total, and with `no_inline` the inlined
/// code counts as its own.
pub fn source_listing(profile: &Profile, query: &Query) -> Result<Listing> {
    let query = focused(profile, query)?;
    let detail = profile.function_lines(&query)?;
    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    let mut parts: Vec<_> = detail
        .rows
        .chunk_by(|(a, _), (b, _)| (a.function, a.module, a.file) == (b.function, b.module, b.file))
        .collect();
    parts.sort_by_key(|part| std::cmp::Reverse(part.iter().map(|(_, weights)| weights[0].total).max()));
    for part in parts {
        let place = &part[0].0;
        let weights: BTreeMap<_, _> = part.iter().map(|(place, weights)| (place.line, weights)).collect();
        let texts = excerpts(profile, &query, place)?;
        if let Some(path) = SourceText::disputed_paths(texts.iter().copied()).iter().next() {
            notes.push(format!(
                "These samples are from several versions of {path}, and the text is of one. {CHOOSE_ONE}"
            ));
        }
        let mut lines = covering(&texts, &Vec::from_iter(weights.keys().copied()));
        notes.extend(lines.values().filter_map(|line| line.as_ref()?.1).map(|doubt| format!("{doubt}.")));
        if weights.keys().any(|line| !lines.contains_key(line) && (*line > 0 || place.file.is_none())) {
            notes.push(why_missing(place, &texts));
        }
        weights.keys().for_each(|line| _ = lines.entry(*line).or_default());
        for (line, text) in lines {
            let keys = vec![
                place.function.into(),
                place.module.into(),
                place.file.map_or(Value::Missing, Value::from),
                line_value(line),
                text.map_or("", |(text, _)| text).into(),
                text.and_then(|(_, doubt)| doubt).map_or(Value::Missing, Value::from),
            ];
            let none = || vec![Weight::default(); detail.metrics.len()];
            rows.push(Row {
                keys,
                weights: weights.get(&line).map_or_else(none, |weights| weights.to_vec()),
            });
        }
    }
    let table = Table { metrics: detail.metrics, totals: detail.totals, rows, ..Table::default() };
    Listing::new(&query, table, &["doubt"], Vec::new(), notes)
}

/// Those of the place's file. Where hosts have different versions of it, only those of the query's hosts.
fn excerpts<'a>(profile: &'a Profile, query: &Query, place: &Place<'_>) -> Result<Vec<&'a SourceText>> {
    let mut texts: Vec<_> =
        profile.source_texts.iter().filter(|(_, text)| Some(text.path.as_str()) == place.file).collect();
    if !SourceText::disputed_paths(texts.iter().map(|(_, text)| text)).is_empty() {
        let hosts = profile.table_by(&unarranged(query), vec![Key::Host])?.rows;
        let hosts: HashSet<_> = hosts.iter().map(|row| row.keys[0].to_string()).collect();
        texts.retain(|(source, _)| hosts.contains(&profile.sources[*source].run.host));
    }
    Ok(texts.into_iter().map(|(_, text)| text).collect())
}

/// A line's text, and why it is doubted.
type Line<'a> = Option<(&'a str, Option<&'a str>)>;

/// The lines of the excerpts that best cover `sampled`. A neighbour's excerpt may hold a few too.
fn covering<'a>(texts: &[&'a SourceText], sampled: &[u32]) -> BTreeMap<u32, Line<'a>> {
    let mut ranked: Vec<_> = texts
        .iter()
        .map(|text| {
            let count = text.text.lines().count();
            let held = sampled
                .iter()
                .filter(|line| line.checked_sub(text.first_line).is_some_and(|at| (at as usize) < count));
            (*text, held.copied().collect::<Vec<_>>(), count)
        })
        .collect();
    ranked.sort_by_key(|(text, held, count)| (text.doubt.is_none(), held.len(), *count));
    let mut lines = BTreeMap::new();
    for (text, held, _) in ranked.into_iter().rev() {
        if held.iter().any(|line| !lines.contains_key(line)) {
            for (number, line) in text.numbered_lines() {
                lines.entry(number).or_insert(Some((line, text.doubt.as_deref())));
            }
        }
    }
    lines
}

fn why_missing(place: &Place<'_>, texts: &[&SourceText]) -> String {
    let refusal = texts.iter().rev().find_map(|text| text.doubt.as_ref().filter(|_| text.text.is_empty()));
    match (place.file, refusal) {
        (None, _) => format!(
            "Some or all of {} has no line data. `farprof report modules` says what {} lacks, and `farprof report assembly` needs none.",
            place.function, place.module
        ),
        (_, Some(refusal)) => {
            format!("{refusal}. Give the version that was compiled with `farprof finalize --source-dir DIR`.")
        }
        (Some(file), None) => format!(
            "The result lacks these lines of {file}. Add them with `farprof finalize --source-dir DIR`. \
             Source is kept only for hot functions, and not with --no-sources."
        ),
    }
}
