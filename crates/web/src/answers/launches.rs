//! Single pieces of work on GPUs, each with its launch.

use farprof_profile::{Profile, Query};
use farprof_report::Result;
use farprof_wire::gpu::GPU_TIME;
use serde_json::{Value as Json, json};

use crate::question::{Question, report_command};

/// More lines would hide each other.
const MAX_LAUNCHES: usize = 2000;

pub fn launches(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query { metrics: vec![GPU_TIME.to_owned()], ..question.query.clone() };
    let (work, omitted) = profile.longest_gpu_work(&query, MAX_LAUNCHES)?;
    Ok(json!({"work": work, "omitted": omitted, "command": report_command("timeline", profile, &query)}))
}
