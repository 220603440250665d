//! `farprof export`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::bail;
use clap::{Args, ValueEnum};

use super::{QueryOptions, ResultOptions, failure, warn, write_output};
use crate::UsageError;
use crate::terminal::say;

#[derive(Args)]
pub struct Export {
    /// The format to write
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
    /// For `clang -fprofile-sample-use`, and rustc's option of that name
    LlvmSample,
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
        if matches!(self.format, ExportFormat::Folded) {
            let caveats =
                farprof_report::caveats(profile, &profile.first_metric_only(&query)).map_err(failure)?;
            caveats.iter().for_each(|caveat| say(format_args!("note: {caveat}")));
        }
        write_output(self.output.as_deref(), |out| match self.format {
            ExportFormat::Folded => farprof_report::write_folded(profile, &query, out),
            ExportFormat::Html => farprof_web::write_html(profile, &query, out),
            ExportFormat::Svg => farprof_report::write_flame_graph(profile, &query, out),
            ExportFormat::Pprof => farprof_report::write_pprof(profile, &query, out),
            ExportFormat::Firefox => farprof_report::write_firefox(profile, &query, out),
            ExportFormat::Trace => farprof_report::write_trace(profile, &query, out),
            ExportFormat::Parquet => farprof_report::write_parquet(profile, &query, out),
            ExportFormat::LlvmSample => farprof_report::write_llvm_sample(profile, &query, out),
            ExportFormat::Farprof => profile.write_excerpt(&query, out),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
