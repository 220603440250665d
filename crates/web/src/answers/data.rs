//! Data objects, and the cache lines of one of them or of all.

use farprof_profile::{CacheLine, LineUser, Profile};
use farprof_report::{Data, Result, describe_line, describe_sharing, line_user_cells};
use serde_json::{Value as Json, json};

use super::tables::sheet;
use crate::question::{Question, report_command};

const MAX_LINES: usize = 50;
const MAX_USERS: usize = 64;

pub fn answer(profile: &Profile, question: &Question) -> Result<Json> {
    let Data { objects, mut lines, shared } = Data::of(profile, &question.limited())?;
    // Not a filter, which would hide the other objects in the same line.
    if let Some(object) = question.text("object") {
        lines.retain(|line| line.users.iter().any(|user| user.data_object == object));
    }
    let (unit, total) = (objects.metrics[0].unit, objects.totals[0]);
    let user = |user: &LineUser| {
        let bytes = [user.first_byte, user.last_byte];
        json!({"cells": line_user_cells(user, unit), "bytes": bytes, "writes": user.writes, "tid": user.tid})
    };
    let line = |line: &CacheLine| {
        json!({
            "name": line.cache_line,
            "text": describe_line(line, unit, total),
            "sharing": line.sharing,
            "users": Vec::from_iter(line.users.iter().take(MAX_USERS).map(user)),
            "omitted": line.users.len().saturating_sub(MAX_USERS),
        })
    };
    Ok(json!({
        "sheet": sheet(&objects),
        "metric": objects.metrics[0].name,
        "findings": Vec::from_iter(shared.iter().map(|shared| describe_sharing(shared, unit))),
        "lines": Vec::from_iter(lines.iter().take(MAX_LINES).map(line)),
        "omitted": lines.len().saturating_sub(MAX_LINES),
        "command": report_command("data", profile, &question.query),
    }))
}
