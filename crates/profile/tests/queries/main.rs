//! Queries on results whose contents the tests spell out.

mod concurrency;
mod diff;
mod files;
mod filters;
mod latency;
mod levels;
mod model;
mod stacks;
mod summary;

use std::collections::BTreeMap;

use farprof_profile::{Profile, Query, Table};
use farprof_testkit::Recording;
use farprof_wire::ProgramEnd;

fn open_bytes(bytes: &[u8]) -> farprof_profile::Result<Profile> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Profile::open(&[file.path()])
}

fn open(recording: &mut Recording) -> Profile {
    open_bytes(&Recording::result_of([&*recording.end(ProgramEnd::Exited(0))])).unwrap()
}

/// From `option=value` words.
fn query(text: &str) -> Query {
    Query::from_pairs(text.split_whitespace().map(|word| word.split_once('=').unwrap())).unwrap()
}

/// Each row's own and total weight, by its first key.
fn weights(table: &Table) -> BTreeMap<String, (u64, u64)> {
    table
        .rows
        .iter()
        .map(|row| (row.keys[0].to_string(), (row.weights[0].own, row.weights[0].total)))
        .collect()
}

#[track_caller]
fn assert_rows(table: &Table, expected: &[(&str, u64, u64)]) {
    assert_eq!(
        weights(table),
        expected.iter().map(|&(name, own, total)| (name.to_owned(), (own, total))).collect()
    );
    assert_eq!(table.rows.len(), expected.len());
}
