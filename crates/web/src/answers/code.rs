//! Source, assembly and loops.

use farprof_profile::{Key, Profile, Query, Row, Value};
use farprof_report::{LOOP_HEADINGS, Listing, Numbers, Result, assembly_listing, loop_cells, source_listing};
use serde_json::{Value as Json, json};

use super::tables::{Column, sheet, sheet_of};
use crate::question::{Question, report_command};

pub fn listing(profile: &Profile, question: &Question) -> Result<Json> {
    let query = profile.first_metric_only(&Query { limit: None, sort: None, ..question.query.clone() });
    let part = |listing: &Listing, report| {
        let command = report_command(report, profile, &question.query);
        json!({"sheet": sheet(&listing.table), "notes": listing.notes, "command": command})
    };
    let (source, assembly) = std::thread::scope(|scope| {
        let source = scope.spawn(|| source_listing(profile, &query));
        let assembly = assembly_listing(profile, &query);
        (source.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), assembly)
    });
    let (source, assembly) = (source?, assembly?);
    let (table, runs) = (&assembly.table, assembly.blocks());
    let totals: Vec<_> =
        runs.iter().map(|run| Row { keys: Vec::new(), weights: run.weights.clone() }).collect();
    let totals = sheet_of(
        &[],
        &table.metrics,
        table.totals[0],
        &Numbers::new(&table.metrics, table.totals[0], true),
        totals.iter(),
    );
    let blocks = runs
        .iter()
        .zip(totals.rows)
        .map(|(run, line)| json!({"rows": run.rows, "line": line, "isCold": run.is_folded}));
    Ok(json!({
        "source": part(&source, "source"),
        "assembly": part(&assembly, "assembly"),
        "blocks": Vec::from_iter(blocks),
        "loops": assembly.brackets,
    }))
}

pub fn loops(profile: &Profile, question: &Question) -> Result<Json> {
    let loops = profile.loops(&profile.first_metric_only(&question.limited()))?;
    let mut sheet = sheet(&loops.table);
    sheet.keys = LOOP_HEADINGS.map(|title| Column { name: None, title: title.to_owned() }).into();
    sheet.keys[0].name = Some(Key::Function.name().to_owned());
    let names: Vec<_> = sheet.rows.iter().map(|line| line.keys[0].clone()).collect();
    for (line, facts) in sheet.rows.iter_mut().zip(&loops.facts) {
        line.keys = loop_cells(facts).map(Value::Text).into();
    }
    Ok(json!({"sheet": sheet, "names": names, "command": report_command("loops", profile, &question.query)}))
}
