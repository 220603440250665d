//! One HTML file that needs no server: the page's own modules, with a few answers beside them.

use std::collections::BTreeMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use farprof_profile::{Profile, Query, TreeOptions};
use farprof_report::{Block, Result};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::answers::{flame, tables};
use crate::assets;
use crate::question::Question;

const ENTRY: &str = "shared.js";
const TABLE_ROWS: usize = 1000;
/// With no server to ask for more, the graph holds enough to zoom in about fifty times.
const MIN_SHARE: f64 = 0.00002;
/// An inverted graph repeats the outer callers under every function.
const INVERTED_LEVELS: usize = 24;

fn text(name: &str) -> String {
    String::from_utf8_lossy(&assets::get(name).expect("the page's files import only each other").0)
        .into_owned()
}

/// The entry module and all that it imports, as data URLs. Those have no directory to be relative
/// to, so each import becomes a bare name, for an import map.
fn modules() -> BTreeMap<String, String> {
    const IMPORT: &str = " from \"./";
    let (mut modules, mut waiting) = (BTreeMap::new(), vec![ENTRY.to_owned()]);
    while let Some(name) = waiting.pop() {
        modules.entry(name).or_insert_with_key(|name| {
            let source = text(name);
            let imports = source.split(IMPORT).skip(1).filter_map(|rest| rest.split_once('"'));
            waiting.extend(imports.map(|(name, _)| name.to_owned()));
            format!(
                "data:text/javascript;base64,{}",
                BASE64_STANDARD.encode(source.replace(IMPORT, " from \""))
            )
        });
    }
    modules
}

/// The summary, the flame graph and the top table. It has no source text and no arguments.
pub fn write_html(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let mut summary = farprof_report::blocks(|output| {
        farprof_report::write_summary(profile, &Query { limit: None, ..query.clone() }, output)
    })?;
    // These are about the result's file, and a suggested command can repeat the program's arguments.
    summary.retain(|block| match block {
        Block::Command { .. } => false,
        Block::Paragraph { label, .. } => label != "Holds" && label != "Why",
        _ => true,
    });
    let graph = |inverted: bool| {
        let levels = inverted.then_some(INVERTED_LEVELS);
        let options = TreeOptions { inverted, levels, min_share: MIN_SHARE, ..TreeOptions::default() };
        flame::graph(profile, &Query { limit: Some(flame::MAX_NODES), sort: None, ..query.clone() }, &options)
    };
    let rows = Question::of(Query { limit: query.limit.or(Some(TABLE_ROWS)), ..query.clone() });
    let selection = Vec::from_iter(crate::question::query_words(query)).join(" ");
    let data = json!({
        "summary": summary,
        "selection": selection,
        "flame": graph(false)?,
        "inverted": graph(true)?,
        "table": tables::sheet(&profile.table(&rows.limited())?),
    });
    // Only `<` could end the element early.
    let data = data.to_string().replace('<', "\\u003c");

    let style = ["theme.css", "page.css", "views.css"].map(text).concat().replace('\r', "");
    let (map, start) = (json!({"imports": modules()}).to_string(), format!("import \"{ENTRY}\";"));
    let [style_hash, map_hash, start_hash] = [&style, &map, &start]
        .map(|text| format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text))));
    Ok(write!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src {style_hash}; script-src data: {map_hash} {start_hash}; img-src data:; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>farprof</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<script type="application/json" id="data">{data}</script>
<script type="importmap">{map}</script>
<script type="module">{start}</script>
<body><noscript>This profile needs JavaScript.</noscript></body>
</html>
"#
    )?)
}
