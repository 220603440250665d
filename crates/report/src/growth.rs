//! The summary's answer to "what leaks?": the sites that grow steadily, or how to find them.

use farprof_profile::{GrowingSite, Pattern, Profile, Source, Summary};
use farprof_wire::memory::{LEAKED_BYTES, NOT_JOINED};
use farprof_wire::{Analysis, Unit};

use crate::memory::{site_cells, site_headings};
use crate::summary::report_command;
use crate::text::{Grid, quoted};
use crate::units::quantity;
use crate::{Output, Result};

pub(crate) fn write(sites: &[GrowingSite], output: &mut Output) -> Result<()> {
    writeln!(output.out)?;
    if sites.iter().all(|site| site.pattern != Pattern::Steady) {
        return Ok(output.paragraph("Growth", "No function's live memory grew all through the run.")?);
    }
    let has_lines = sites.iter().any(|site| site.line.is_some());
    let headings = ["Growth", "Live", "Median age"].map(str::to_owned).to_vec();
    // A terminal's rows have no room for it.
    let has_picture = output.blocks.is_some();
    let picture = has_picture.then(|| "Kept over time".to_owned());
    let mut grid = Grid::new(headings, site_headings(has_lines).into_iter().chain(picture).collect());
    for site in sites {
        let growth = match site.pattern {
            Pattern::Steady => format!("~{}/h", quantity(Unit::Bytes, site.bytes_an_hour)),
            Pattern::Stopped => "stopped".to_owned(),
            Pattern::Replaced => "replaced".to_owned(),
            Pattern::Uneven => "uneven".to_owned(),
        };
        let numbers = vec![
            growth,
            quantity(Unit::Bytes, site.live_bytes),
            quantity(Unit::Nanoseconds, site.median_age),
        ];
        let mut cells = site_cells(site.function, site.module, site.line);
        if has_picture {
            cells.resize(2 + usize::from(has_lines), String::new());
            cells.push(crate::timeline::bars(site.kept.iter().copied(), site.live_bytes));
        }
        grid.push(numbers, cells);
    }
    Ok(grid.write(output)?)
}

/// Whether it is of memory, but cannot say who keeps any.
pub(crate) fn is_without_frees(profile: &Profile) -> bool {
    profile.sources.iter().any(|source| source.run.analysis == Analysis::MemoryConsumption)
        && profile.metric(LEAKED_BYTES).is_none()
}

/// The command that finds the leak of a running process, if this result did not try to.
pub(crate) fn command_to_join(profile: &Profile) -> Option<String> {
    let was_not_tried = |source: &&Source| source.notes.iter().any(|note| note.text.starts_with(NOT_JOINED));
    let run = &profile.sources.iter().find(was_not_tried)?.run;
    let subject = match run.subject.split_once(' ')? {
        ("pid", pids) => format!("--pid {}", quoted(&pids.replace(' ', ""))),
        (option @ ("process" | "unit" | "cgroup"), name) => format!("--{option} {}", quoted(name)),
        _ => "--pid PID".to_owned(),
    };
    let target = if run.host == "localhost" { String::new() } else { format!("-t {} ", quoted(&run.host)) };
    Some(format!("farprof collect memory-consumption {target}{subject} --intrusive -d 60"))
}

/// The command that shows how a site comes to leak, if it does.
pub(crate) fn command_to_follow(profile: &Profile, summary: &Summary, site: &GrowingSite) -> Option<String> {
    let report = match site.function {
        _ if site.pattern != Pattern::Steady => return None,
        name if name == site.module || name.len() > 40 => "top-down".to_owned(),
        name => format!("callers --function {}", quoted(name)),
    };
    Some(report_command(&format!("{report} --metric {LEAKED_BYTES}"), profile, summary))
}
