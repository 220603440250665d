//! The answer to each question of the page. `types.d.ts` has their shapes.

mod code;
mod compare;
mod data;
pub mod flame;
mod launches;
mod spans;
pub mod tables;
mod timeline;
mod uarch;

use farprof_profile::{Key, Profile, Query};
use farprof_report::{Result, key_headings};
use serde_json::{Value as Json, json};

use crate::library::{Library, Opened};
use crate::question::{Question, report_command};

#[derive(Clone, Copy)]
pub enum Answer {
    About,
    OfProfile(fn(&Profile, &Question) -> Result<Json>),
    OfTwo(fn([&Profile; 2], &Question) -> Result<Json>),
}

pub fn named(name: &str) -> Option<Answer> {
    Some(match name {
        "about" => Answer::About,
        "choices" => Answer::OfProfile(choices),
        "summary" => Answer::OfProfile(summary),
        "flame" => Answer::OfProfile(flame::answer),
        "table" => Answer::OfProfile(tables::table),
        "tree" => Answer::OfProfile(tables::tree),
        "callers" => Answer::OfProfile(tables::callers),
        "listing" => Answer::OfProfile(code::listing),
        "loops" => Answer::OfProfile(code::loops),
        "modules" => Answer::OfProfile(tables::modules),
        "waits" => Answer::OfProfile(tables::waits),
        "span-lengths" => Answer::OfProfile(spans::lengths),
        "slow-causes" => Answer::OfProfile(spans::causes),
        "slow-flame" => Answer::OfProfile(spans::flame),
        "slowest-spans" => Answer::OfProfile(spans::slowest),
        "data" => Answer::OfProfile(data::answer),
        "launches" => Answer::OfProfile(launches::launches),
        "uarch" => Answer::OfProfile(uarch::tree),
        "overview" => Answer::OfProfile(timeline::overview),
        "lanes" => Answer::OfProfile(timeline::lanes),
        "changes" => Answer::OfTwo(compare::changes),
        "changed-flame" => Answer::OfTwo(compare::flame),
        _ => return None,
    })
}

impl Answer {
    pub fn to(self, question: &Question, library: &Library) -> Result<Json> {
        let open = |name| library.open(&question.results(name));
        match self {
            Self::About => Ok(about(&*open("r")?)),
            Self::OfProfile(answer) => answer(&open("r")?.profile, question),
            Self::OfTwo(answer) => answer([&open("before")?.profile, &open("after")?.profile], question),
        }
    }
}

/// What holds whatever is selected.
fn about(opened: &Opened) -> Json {
    let profile = &opened.profile;
    let keys: Vec<_> = profile.keys().into_iter().map(Key::named).collect();
    let described = keys
        .iter()
        .zip(key_headings(&keys))
        .map(|(key, title)| json!({"name": key, "title": title, "ofFrames": key.is_of_frames()}));
    let run = profile.sources.first().map(|source| &source.run);
    json!({
        "subject": run.map(|run| &run.subject),
        "metrics": profile.metrics,
        "keys": Vec::from_iter(described),
        "labels": profile.label_keys,
        "hosts": profile.sources.len(),
        "hasWaits": profile.has_waits(),
        "hasSpans": profile.has_spans(),
        "hasTopDown": profile.has_top_down(),
        "hasCode": profile.modules.iter().any(|module| !module.code.is_empty()),
        "waitKeys": timeline::WAIT_KEYS,
        "warnings": profile.warnings(),
        "stamps": opened.stamps,
    })
}

/// The values of one key that a filter could pick, the heaviest first.
fn choices(profile: &Profile, question: &Question) -> Result<Json> {
    // A thread that only waits has no weight in the default metric, so all metrics count.
    let query =
        Query { limit: Some(question.row_limit()), ..tables::with_all_metrics(profile, &question.query) };
    Ok(json!({"sheet": tables::sheet(&profile.table(&query)?)}))
}

fn summary(profile: &Profile, question: &Question) -> Result<Json> {
    let query = &tables::with_all_metrics(profile, &question.query);
    let blocks = farprof_report::blocks(|output| farprof_report::write_summary(profile, query, output))?;
    Ok(json!({"blocks": blocks, "command": report_command("summary", profile, query)}))
}
