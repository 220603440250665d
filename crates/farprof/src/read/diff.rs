//! `farprof diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use clap::{Args, ValueEnum};
use farprof_profile::{Comparison, Diff, MAX_SUGGESTED_RUNS, Profile, Query, Side, Verdict};
use farprof_report::{Format, Output};

use super::{QueryOptions, failure, leak, print, runs_in, write_output};
use crate::{UsageError, terminal};

const REGRESSION: u8 = 3;
const TEXT_ROWS: usize = 30;
/// A flame graph leaves out the frames that are under this share of every run.
const MIN_DRAWN_SHARE: f64 = 1e-4;

#[derive(Args)]
pub struct Options {
    /// BEFORE and AFTER: each a result, or a directory of runs of the same job. One result alone is compared with itself
    #[arg(value_name = "RESULT", num_args = 0..=2)]
    results: Vec<PathBuf>,
    /// Runs from before the change, in place of BEFORE
    #[arg(long, value_name = "RESULT", num_args = 1.., requires = "after", conflicts_with = "results")]
    before: Vec<PathBuf>,
    /// Runs from after the change, in place of AFTER
    #[arg(long, value_name = "RESULT", num_args = 1.., requires = "before")]
    after: Vec<PathBuf>,
    /// A time filter for the first side only
    #[arg(long, value_name = "BEGIN:END", conflicts_with = "time_filter")]
    before_time: Option<String>,
    /// A time filter for the second side only
    #[arg(long, value_name = "BEGIN:END", conflicts_with = "time_filter")]
    after_time: Option<String>,
    /// A filter for the first side only
    #[arg(long, value_name = "KEY=VALUE")]
    before_filter: Vec<String>,
    /// A filter for the second side only
    #[arg(long, value_name = "KEY=VALUE")]
    after_filter: Vec<String>,
    /// Exit with status 3 if the total grew by more than this and by more than noise, or 1 if noise leaves it open or the runs cannot be compared
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    fail_above: Option<f64>,
    /// How to lay out the changes
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: DiffFormat,
    /// The file to write [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    query: QueryOptions,
}

#[derive(ValueEnum, Clone, Copy, Default, PartialEq, Eq)]
enum DiffFormat {
    #[default]
    Text,
    Csv,
    Json,
    /// A differential flame graph
    Svg,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse::<f64>().ok();
    let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.map(|percent| percent / 100.0).ok_or("give a percentage, such as 5%")
}

fn side(
    paths: &[PathBuf],
    mut query: Query,
    time: Option<&String>,
    filters: &[String],
) -> anyhow::Result<Side<'static>> {
    let options = time
        .map(|time| ("time-filter", time))
        .into_iter()
        .chain(filters.iter().map(|filter| ("filter", filter)));
    options.into_iter().try_for_each(|(option, value)| query.set(option, value)).map_err(failure)?;
    let mut runs = Vec::new();
    for path in paths {
        let files = runs_in(path)?;
        if files.is_empty() {
            bail!("there is no result in {}\nCollect some there with `farprof collect -r`.", path.display());
        }
        for file in files {
            runs.push(leak(Profile::open(&file).map_err(failure)?));
        }
    }
    Ok(Side { runs, query })
}

impl Options {
    fn comparison(&self) -> anyhow::Result<Comparison<'static>> {
        let has_own_options = self.before_time.is_some()
            || self.after_time.is_some()
            || !self.before_filter.is_empty()
            || !self.after_filter.is_empty();
        let (before, after) = match self.results.len() {
            2 => self.results.split_at(1),
            1 if has_own_options => (&self.results[..], &self.results[..]),
            0 if !self.before.is_empty() => (&self.before[..], &self.after[..]),
            _ => bail!(UsageError(
                "diff needs two sides\nGive BEFORE AFTER, or one result with --before-time and --after-time."
                    .to_owned()
            )),
        };
        let mut query = self.query.query()?;
        query.limit = query.limit.or((self.format == DiffFormat::Text).then_some(TEXT_ROWS));
        let before = side(before, query.clone(), self.before_time.as_ref(), &self.before_filter)?;
        Comparison::new(before, side(after, query, self.after_time.as_ref(), &self.after_filter)?)
            .map_err(failure)
    }

    pub fn run(self) -> anyhow::Result<ExitCode> {
        let comparison = self.comparison()?;
        let diff = comparison.table().map_err(failure)?;
        let table = |format| {
            let write = |output: &mut Output| Ok(farprof_report::write_diff(&diff, output)?);
            match self.output.as_deref() {
                None => print(std::io::stdout().lock(), format, write),
                path => write_output(path, |out| write(&mut Output::plain(out, format))),
            }
        };
        let printed = match self.format {
            DiffFormat::Text => table(Format::Text),
            DiffFormat::Csv => table(Format::Csv),
            DiffFormat::Json => table(Format::Json),
            DiffFormat::Svg => write_output(self.output.as_deref(), |out| {
                farprof_report::write_diff_flame_graph(&comparison.tree(MIN_DRAWN_SHARE)?, out)
            }),
        };
        if self.format != DiffFormat::Text || self.output.is_some() {
            diff.notes.iter().for_each(|note| terminal::say(format_args!("note: {note}")));
        }
        // A closed pipe must not turn a failed gate into a pass.
        match self.fail_above {
            Some(share) if !passes(&diff, share)? => return Ok(ExitCode::from(REGRESSION)),
            Some(_) => {}
            None => {
                diff.obstacles.iter().for_each(|obstacle| terminal::say(format_args!("warning: {obstacle}")))
            }
        }
        printed.map(|()| ExitCode::SUCCESS)
    }
}

fn passes(diff: &Diff, share: f64) -> anyhow::Result<bool> {
    if !diff.obstacles.is_empty() {
        bail!(
            "these runs cannot be compared\n{}\nPut that right, and collect them again, alike and to their end.",
            diff.obstacles.join("\n")
        );
    }
    if diff.total.before == 0 && diff.total.after == 0 {
        bail!("no samples match on either side, so nothing was compared\nCheck the filters.");
    }
    if !diff.total.is_known() {
        bail!("{}\nGate another metric, or another function.", farprof_report::describe_total(diff));
    }
    let (limit, total) = (format!("{}%", (share * 1e6).round() / 1e4), farprof_report::describe_total(diff));
    let verdict = diff.verdict(share);
    match verdict {
        Verdict::Regression => terminal::say(format_args!("regression of more than {limit}: {total}")),
        Verdict::Pass if diff.is_spread_measured() => {
            terminal::say(format_args!("passed, within {limit}: {total}"))
        }
        Verdict::Pass => terminal::say(format_args!(
            "passed on the measured growth alone, within {limit}: {total}\n\
             So few runs cannot show how much runs differ. Give 3 runs a side to rule out a regression."
        )),
        Verdict::Open { runs_needed: Some(runs) } => bail!(
            "noise leaves it open whether the growth is above {limit}: {total}\n\
             About {runs} runs a side would settle it. Give them with --before and --after."
        ),
        Verdict::Open { runs_needed: None } => bail!(
            "noise leaves it open whether the growth is above {limit}: {total}\n\
             It would take over {MAX_SUGGESTED_RUNS} runs a side to settle it. Use longer runs, or another limit."
        ),
    }
    Ok(verdict == Verdict::Pass)
}
