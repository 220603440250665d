//! `-help` with a topic: an action, an analysis or a report.

use std::fmt::Write;

use anyhow::Result;

use super::grammar::expand;
use super::options::{self, Action, Meaning, SPECS};
use super::{analyses, report};
use crate::collect::help::purpose;

const REPORTS: [(&str, &str); 6] = [
    ("summary", "Elapsed time, totals, the top functions, and how the result was collected."),
    ("hotspots", "A row for each function, or for each group of -group-by. With -source-object, a listing."),
    ("top-down", "The call tree from its roots, with each metric's total and self."),
    ("callstacks", "Each hot function, followed by the stacks that led to it."),
    ("gprof-cc", "Each function with its callers and callees."),
    ("hw-events", "As hotspots, with a column for each event that was sampled."),
];

/// `topic` is what followed `-help`.
pub fn text(topic: &str) -> Result<String> {
    let mut words = topic.split_whitespace().map(|word| word.trim_start_matches('-'));
    let Some(typed) = words.next() else { return Ok(options::help(None)) };
    let actions = SPECS.iter().filter(|spec| matches!(spec.meaning, Meaning::Starts(_)));
    let name =
        expand(typed, actions.clone().map(|spec| spec.name), &format!("there is no action `{typed}`"))?;
    let action = actions.filter(|spec| spec.name == name).find_map(|spec| match spec.meaning {
        Meaning::Starts(action) => Some(action),
        _ => None,
    });
    let mut text = String::new();
    match (action, words.next()) {
        (Some(action @ (Action::Collect | Action::CollectWith)), Some(subject)) => {
            let (subject, _, analysis) = analyses::find(action, subject)?;
            let _ = writeln!(
                text,
                "Usage: farprof -{name} {subject} [-knob NAME=VALUE]... [-OPTION]... [[--] PROGRAM [ARG]...]\n"
            );
            let _ = writeln!(
                text,
                "{}\nIt is `farprof collect {}`.\n\nKnobs:",
                purpose(analysis),
                analysis.name()
            );
            for (knob, meaning) in analyses::knobs_of(analysis) {
                let _ = writeln!(text, "  {knob:38}{meaning}");
            }
            let _ = writeln!(text, "\n`farprof -help {name}` lists the options.");
        }
        (Some(Action::Report), Some(subject)) => {
            let subject =
                expand(subject, report::NAMES.into_iter(), &format!("there is no report `{subject}`"))?;
            let about = REPORTS.iter().find(|report| report.0 == subject).map_or("", |report| report.1);
            let _ = write!(text, "{subject}: {about}\n\n{}", options::help(action));
        }
        _ => text = options::help(action),
    }
    Ok(text)
}
