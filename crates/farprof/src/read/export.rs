//! `farprof export`.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};

use super::{QueryOptions, ResultOptions, failure, is_result, warn};
use crate::UsageError;
use crate::terminal::say;

#[derive(Args)]
pub struct Export {
    #[arg(long, value_enum, ignore_case = true)]
    format: ExportFormat,
    #[command(flatten)]
    results: ResultOptions,
    /// The file to write, or for parquet a directory to add to [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    query: QueryOptions,
}

#[derive(ValueEnum, Clone, Copy)]
enum ExportFormat {
    /// One line for each stack, for flame graph tools
    Folded,
    /// One page with the summary, flame graph and top table, which needs no server
    Html,
    /// An interactive flame graph
    Svg,
    /// profile.proto, gzipped, for pprof and its kin
    Pprof,
    /// For profiler.firefox.com
    Firefox,
    /// Chrome's trace events, for Perfetto
    Trace,
    /// A row for each sample, for DuckDB, Spark and the like
    Parquet,
    /// A result without source, code or the program's arguments, for sharing
    Farprof,
}

impl Export {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (query, profile) = (self.query.query()?, self.results.open()?);
        warn(profile);
        let is_binary =
            matches!(self.format, ExportFormat::Pprof | ExportFormat::Parquet | ExportFormat::Farprof);
        if is_binary && self.output.is_none() && std::io::stdout().is_terminal() {
            bail!(UsageError(
                "this format is not text, so it is not printed\nName a file with -o.".to_owned()
            ));
        }
        let is_directory =
            |path: &&Path| path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
        if let Some(directory) = self.output.as_deref().filter(is_directory) {
            let name = directory.display();
            if !matches!(self.format, ExportFormat::Parquet) {
                bail!("{name} is a directory, and this format is one file\nName a file with -o.");
            }
            let files =
                farprof_report::write_parquet_data_set(profile, &query, directory).map_err(failure)?;
            say(format_args!("wrote {} in {name}", farprof_report::units::counted(files as u64, "file")));
            return Ok(ExitCode::SUCCESS);
        }
        write_output(self.output.as_deref(), |out| match self.format {
            ExportFormat::Folded => farprof_report::write_folded(profile, &query, out),
            ExportFormat::Html => farprof_web::write_html(profile, &query, out),
            ExportFormat::Svg => farprof_report::write_flame_graph(profile, &query, out),
            ExportFormat::Pprof => farprof_report::write_pprof(profile, &query, out),
            ExportFormat::Firefox => farprof_report::write_firefox(profile, &query, out),
            ExportFormat::Trace => farprof_report::write_trace(profile, &query, out),
            ExportFormat::Parquet => farprof_report::write_parquet(profile, &query, out),
            ExportFormat::Farprof => profile.write_excerpt(&query, out),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes to stdout, or to a file that appears whole or not at all. It never replaces a result.
pub fn write_output(
    path: Option<&Path>,
    write: impl FnOnce(&mut (dyn Write + Send)) -> farprof_report::Result<()>,
) -> anyhow::Result<()> {
    let buffered = |out: &mut (dyn Write + Send)| {
        let mut out = BufWriter::with_capacity(1 << 18, out);
        write(&mut out).map_err(failure)?;
        out.flush().map_err(failure)
    };
    let Some(path) = path.filter(|path| *path != Path::new("-") && *path != Path::new("/dev/stdout")) else {
        return buffered(&mut std::io::stdout());
    };
    let cannot_write = || format!("cannot write {}", path.display());
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        // A device or a pipe must not be renamed over.
        return buffered(&mut File::options().write(true).open(path).with_context(cannot_write)?);
    }
    if is_result(path) {
        bail!(
            "{} is a result, and results are never overwritten\nGive another name with -o.",
            path.display()
        );
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let directory = target.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(directory).with_context(cannot_write)?;
    buffered(file.as_file_mut())?;
    file.persist(&target).with_context(cannot_write)?;
    Ok(())
}
