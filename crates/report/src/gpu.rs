//! The part of the summary that only a result with work on a GPU has.

use std::io;

use farprof_profile::{GpuSite, GpuUse, Key, Profile, Query, Trust};
use farprof_wire::Unit;
use farprof_wire::gpu::{GPU_BYTES, GPU_COUNT, GPU_TASK, GPU_TIME};
use serde::Serialize;

use crate::text::{Grid, file_name, shorten};
use crate::units::{count, counted, percent, quantity};
use crate::waits::duration;
use crate::{Output, Result};

const LISTED: usize = 5;
const LISTED_IN_JSON: usize = 100;
const NAME_WIDTH: usize = 60;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Task {
    gpu_task: String,
    gpu_time: u64,
    gpu_count: u64,
    gpu_bytes: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Gpu {
    gpu_time: u64,
    elapsed: u64,
    #[serde(flatten)]
    usage: GpuUse,
    kernels: Vec<Task>,
    copies: Vec<Task>,
    #[serde(skip)]
    is_lower_bound: bool,
}

impl Gpu {
    pub fn of(profile: &Profile, query: &Query) -> Result<Option<Self>> {
        let metrics = [GPU_TIME, GPU_COUNT, GPU_BYTES].map(str::to_owned).to_vec();
        let query = &Query { metrics, limit: None, sort: None, ..query.clone() };
        let Some(mut usage) = profile.gpu_use(query)? else { return Ok(None) };
        let table = profile.table_by(query, vec![Key::named(GPU_TASK)])?;
        let tasks = table.rows.iter().filter(|row| row.weights[1].own > 0).map(|row| Task {
            gpu_task: row.keys[0].to_string(),
            gpu_time: row.weights[0].own,
            gpu_count: row.weights[1].own,
            gpu_bytes: row.weights[2].own,
        });
        let (copies, mut kernels): (Vec<_>, Vec<_>) = tasks.partition(|task| task.gpu_bytes > 0);
        kernels.truncate(LISTED_IN_JSON);
        usage.launch_sites.truncate(LISTED_IN_JSON);
        usage.idle_causes.truncate(LISTED_IN_JSON);
        let (elapsed, is_lower_bound) =
            (profile.window(query)?.length(), profile.trust(query)?[0].1 == Trust::LowerBound);
        Ok(Some(Self { gpu_time: table.totals[0], elapsed, usage, kernels, copies, is_lower_bound }))
    }

    pub fn write(&self, output: &mut Output) -> io::Result<()> {
        writeln!(output.out)?;
        let has_one_host = self.usage.devices.iter().all(|device| device.host == self.usage.devices[0].host);
        for device in self.usage.devices.iter().take(2 * LISTED) {
            let host = if has_one_host { String::new() } else { format!(" on {}", device.host) };
            let text = format!(
                "{}{host} is busy for {}{} of the run, and {} from its first work to its last. {}, the longest of {}.",
                shorten(&device.device, 40),
                if self.is_lower_bound { "at least " } else { "" },
                percent(device.busy_time, self.elapsed),
                percent(device.busy_time, device.busy_time + device.idle_time),
                counted(device.gaps as u64, "idle gap"),
                duration(device.longest_gap),
            );
            output.paragraph("GPU", &text)?;
        }
        let time = |task: &Task| {
            vec![duration(task.gpu_time), percent(task.gpu_time, self.gpu_time), count(task.gpu_count)]
        };
        let kernels = self.kernels.iter().map(|task| (time(task), vec![shorten(&task.gpu_task, NAME_WIDTH)]));
        write_table(output, &[GPU_TIME, "%", "Count"], &["Kernel"], kernels)?;
        let copies = self.copies.iter().map(|task| {
            let rate = task.gpu_bytes as f64 * 1e9 / task.gpu_time.max(1) as f64;
            let bytes = vec![
                quantity(Unit::Bytes, task.gpu_bytes),
                format!("{}/s", quantity(Unit::Bytes, rate as u64)),
            ];
            ([time(task), bytes].concat(), vec![task.gpu_task.trim_matches(['[', ']']).to_owned()])
        });
        write_table(output, &[GPU_TIME, "%", "Count", "Bytes", "Rate"], &["Transfer"], copies)?;
        let sites = self.usage.launch_sites.iter().map(|site| site_row(site, self.gpu_time));
        write_table(output, &[GPU_TIME, "%"], &["Launched by", "Line"], sites)?;
        let idle = self.usage.idle_causes.iter().fold(0, |sum: u64, site| sum.saturating_add(site.time));
        let causes = self.usage.idle_causes.iter().map(|site| site_row(site, idle));
        write_table(output, &["GPU idle", "%"], &["While its launcher is in", "Line", "State"], causes)
    }
}

fn site_row(site: &GpuSite, whole: u64) -> (Vec<String>, Vec<String>) {
    let line = site
        .source_file
        .as_ref()
        .zip(site.source_line)
        .map(|(file, line)| format!("{}:{line}", file_name(file)));
    let names =
        [shorten(&site.function, NAME_WIDTH), line.unwrap_or_default()].into_iter().chain(site.state.clone());
    (vec![duration(site.time), percent(site.time, whole)], names.collect())
}

fn write_table(
    output: &mut Output,
    numbers: &[&str],
    names: &[&str],
    rows: impl ExactSizeIterator<Item = (Vec<String>, Vec<String>)>,
) -> io::Result<()> {
    if rows.len() == 0 {
        return Ok(());
    }
    let owned = |headings: &[&str]| headings.iter().map(|heading| (*heading).to_owned()).collect();
    let mut grid = Grid::new(owned(numbers), owned(names));
    rows.take(LISTED).for_each(|(numbers, names)| grid.push(numbers, names));
    writeln!(output.out)?;
    grid.write(output)
}
