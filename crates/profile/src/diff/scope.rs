//! Makes the filters on threads, processes and time mean the same in every run.

use std::collections::BTreeSet;

use super::{Side, name_of};
use crate::{Error, Filter, Key, Profile, Query, Result};

/// The names that a run has for the thread or process that `filter` gives by id.
fn names_for<'a>(run: &'a Profile, filter: &Filter) -> BTreeSet<&'a str> {
    let mut names = BTreeSet::new();
    let Ok(id) = filter.value.parse::<u32>() else { return names };
    for source in &run.sources {
        for thread in source.threads.keys().map(|id| source.thread(*id)) {
            match filter.key {
                Key::Thread | Key::Tid if thread.tid == id => names.insert(thread.thread),
                Key::Process | Key::Pid if thread.pid == id => names.insert(thread.process),
                _ => false,
            };
        }
    }
    names
}

/// Ids differ between runs, so a filter by an id that they do not share becomes one by its name.
/// Gives a note for each.
pub fn match_ids_by_name(sides: &mut [Side; 2]) -> Vec<String> {
    let mut notes = Vec::new();
    let filters: Vec<_> = sides.iter().flat_map(|side| side.query.filters.clone()).collect();
    for filter in filters {
        let users = sides.iter().filter(|side| side.query.filters.contains(&filter));
        let known: Vec<_> = users.flat_map(|side| &side.runs).map(|run| names_for(run, &filter)).collect();
        let Some(names) = known.iter().rfind(|names| !names.is_empty()) else { continue };
        if known.iter().all(|other| other == names) {
            continue;
        }
        let (key, kind) = match filter.key {
            Key::Tid => (Key::ThreadName, "thread"),
            Key::Pid => (Key::ProcessName, "process"),
            Key::Thread => (Key::Thread, "thread"),
            _ => (Key::Process, "process"),
        };
        let by_name = |name: &&str| Filter { key: key.clone(), value: (*name).to_owned(), ..filter };
        for side in sides.iter_mut().filter(|side| side.query.filters.contains(&filter)) {
            side.query.filters.retain(|other| *other != filter);
            side.query.filters.extend(names.iter().map(by_name));
        }
        notes.push(format!(
            "Ids differ between runs, so {kind} {} stands for every {kind} named {}.",
            filter.value,
            Vec::from_iter(names.iter().copied()).join(" or ")
        ));
    }
    notes
}

/// Refuses a run in which the filters on samples match nothing, as all its functions would seem to be gone.
pub fn check_matches(run: &Profile, query: &Query) -> Result<()> {
    let filters = query.filters.iter().filter(|filter| !filter.key.is_of_frames()).cloned().collect();
    let scope = Query { filters, function: None, ..query.clone() };
    if !scope.is_filtered() || run.count_samples(&scope)? > 0 {
        return Ok(());
    }
    let time = scope.time_filter.iter().map(|time| format!("the time {time}"));
    let terms: Vec<_> = scope.filters.iter().map(|filter| format!("`{filter}`")).chain(time).collect();
    let hint = match run.window(&scope)?.length() {
        0 => format!("It ends at {:.2} s. Choose a time that every run has.", run.extent.end as f64 / 1e9),
        _ => "Choose what every run has, or give each side a filter of its own.".to_owned(),
    };
    Err(Error::NoMatch { selection: terms.join(" with "), result: name_of(run), hint })
}
