//! `farprof import`.

pub mod remote_perf;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use farprof_import::{Import, Input};
use farprof_wire::{Analysis, Metric, Run, Unit};

use crate::UsageError;
use crate::collect::paths;
use crate::finalize::{self, PlaceOptions};
use crate::terminal::say;

#[derive(clap::Args)]
pub struct Options {
    /// A perf.data, a pprof profile or folded text, gzipped or not. `-` is stdin
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    /// The file to write, or a directory for it [default: r000hs.farprof, counting up]
    #[arg(short, long, value_name = "PATH")]
    result: Option<PathBuf>,
    /// What the weights of folded text are. A name that ends in -time takes nanoseconds, and in -bytes, bytes [default: samples]
    #[arg(long, value_name = "NAME", value_parser = metric)]
    metric: Option<Metric>,
    /// Leave source text and machine code out of the result
    #[arg(long)]
    no_sources: bool,
    #[command(flatten)]
    places: PlaceOptions,
}

fn metric(name: &str) -> Result<Metric, &'static str> {
    let unit = match name.rsplit('-').next() {
        Some("time") => Unit::Nanoseconds,
        Some("bytes") => Unit::Bytes,
        _ => Unit::Count,
    };
    if name.is_empty() || name.contains(',') {
        Err("give one name, such as cpu-time")
    } else {
        Ok(Metric::new(name, unit))
    }
}

/// Writes a result that appears whole or not at all. Gives its path, and what limits trust in it.
fn save(
    result: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> Result<farprof_import::Imported>,
) -> Result<(PathBuf, Vec<String>)> {
    // Only the directory is settled now, so that another import can take this number meanwhile.
    let (wanted, file) = paths::create(result, Analysis::Hotspots, None, |path| {
        Ok((paths::unless_taken(path)?, tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?))
    })?;
    let mut out = BufWriter::new(file.as_file());
    let imported = write(&mut out)?;
    crate::truncation::check()?;
    out.into_inner().map_err(|error| paths::cannot_write(&wanted, error.error()))?;
    let mut waiting = Some(file);
    let path = paths::create(result, Analysis::Hotspots, None, |path| {
        let kept = waiting.take().expect("a failure gives the file back").persist_noclobber(path);
        kept.map(|_| path.to_owned()).map_err(|failure| {
            waiting = Some(failure.file);
            failure.error
        })
    })?;
    Ok((path, imported.warnings))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.places.check()?;
    if options.places.naming() != Default::default() {
        return Err(UsageError("an import has no target\nLeave out `target:`.".to_owned()).into());
    }
    let is_stdin = options.file == Path::new("-");
    let (name, subject) = match options.file.file_name().filter(|_| !is_stdin) {
        Some(name) => (options.file.display().to_string(), name.display().to_string()),
        None => (options.file.display().to_string(), "stdin".to_owned()),
    };
    let cannot = |error| match error {
        farprof_import::Error::Io(error) => {
            anyhow!(
                "cannot import {name}: {error}\nCheck its path, and that there is room here and in the temporary directory."
            )
        }
        other => anyhow!("cannot import {name}: {other}"),
    };
    let (path, warnings) = save(options.result.as_deref(), |out| {
        let input =
            if is_stdin { Input::of_stream(std::io::stdin().lock()) } else { Input::open(&options.file) };
        let import = Import {
            run: Run { farprof_version: env!("CARGO_PKG_VERSION").into(), subject, ..Run::default() },
            started: None,
            records: Vec::new(),
            places: options.places.host_places(),
            origin: None,
            no_sources: options.no_sources,
            folded_metric: options.metric.clone(),
        };
        input.and_then(|input| import.write(input, out)).map_err(cannot)
    })?;
    finalize::after_collect(&path, &options.places);
    warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let quoted = farprof_report::text::quoted(&path.to_string_lossy());
    say(format_args!("wrote {}\nRead it with `farprof report -r {quoted}`.", path.display()));
    Ok(ExitCode::SUCCESS)
}
