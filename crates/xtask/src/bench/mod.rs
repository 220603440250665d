//! Benchmarks of the release build, one module each, and what they share.

mod calls;
mod connect;
mod gate;
mod gpu;
mod hotspots;
mod hpc;
mod io;
mod joining;
mod ladder;
mod latency;
mod long_run;
mod many_cpus;
mod memory;
mod memory_access;
mod naming;
mod page;
mod python;
mod reports;
mod scripts;
mod sessions;
mod threading;
mod wide;

use std::fmt::Display;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use farprof_testkit::{Host, SshBuilder, SshTarget};

use crate::{command, target_directory};

type Benchmark = fn(&Bench) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    // One a line.
    ("call-counts", calls::run),
    ("connect", connect::run),
    ("session", sessions::overheads),
    ("many-targets", sessions::many_targets),
    ("attach", ladder::attach),
    ("ptrace", ladder::ptrace),
    ("memory", memory::overheads),
    ("memory-errors", memory::errors),
    ("memory-joined", joining::run),
    ("memory-access", memory_access::run),
    ("threading", threading::storm),
    ("itt", threading::itt_task),
    ("io", io::pgbench),
    ("latency", latency::run),
    ("hpc", hpc::overheads),
    ("many-ranks", hpc::many_ranks),
    ("gpu", gpu::run),
    ("naming", naming::run),
    ("python", python::run),
    ("scripts", scripts::run),
    ("reports", reports::run_beside_perf),
    ("import-perf", reports::import_perf),
    ("import-pprof", reports::import_pprof),
    ("large-results", reports::run_large),
    ("queries", reports::run_queries),
    ("gate", gate::run),
    ("page", page::run),
    ("many-cpus", many_cpus::run),
    ("hotspots", hotspots::rustc),
    ("wide", wide::run),
    ("churn", long_run::churn),
    (HOUR, long_run::hour),
];
/// Runs only when it is named.
const HOUR: &str = "hour";

pub const BITS_PER_SECOND: u64 = 20_000_000;
pub const ROUND_TRIP: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    /// The benchmarks to run [default: all but `hour`]
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    names: Vec<String>,
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Measure this binary, and neither install nor build anything
    #[arg(long, value_name = "PATH")]
    farprof: Option<PathBuf>,
}

pub fn run(options: Options) -> Result<()> {
    let Some(farprof) = options.farprof else {
        crate::setup::install_missing()?;
        crate::run(&mut command("cargo build --locked --release"))?;
        crate::run(&mut command("cargo build --locked --release -p farprof-symbols --example name"))?;
        crate::run(&mut command(many_cpus::BUILD))?;
        // Some benchmarks make or read large results in this process.
        crate::run(&mut command("cargo build --locked --release -p xtask"))?;
        // Only the measuring needs root.
        let mut measure = command(crate::as_root());
        measure.arg(target_directory().join("release/xtask")).args(std::env::args_os().skip(1));
        return crate::run(measure.arg("--farprof").arg(target_directory().join("release/farprof")));
    };
    crate::become_root()?;
    let bench = Bench { farprof: farprof.canonicalize()?, runs: options.runs };
    for (name, benchmark) in BENCHMARKS {
        if options.names.is_empty() && *name != HOUR || options.names.iter().any(|wanted| wanted == name) {
            println!("\n## {name}\n");
            benchmark(&bench)?;
        }
    }
    Ok(())
}

pub struct Bench {
    farprof: PathBuf,
    runs: u32,
}

impl Bench {
    pub fn host(&self) -> Host {
        Host::new(&self.farprof)
    }

    /// Starts a target behind the benchmarks' link.
    pub fn target(&self, builder: SshBuilder) -> SshTarget {
        let target = builder.start();
        target.link().shape(BITS_PER_SECOND, ROUND_TRIP);
        target
    }

    /// Repeats a run that measures several figures, and returns the median of each.
    pub fn medians<const N: usize>(&self, mut run: impl FnMut() -> [f64; N]) -> [f64; N] {
        let mut runs: Vec<_> = (0..self.runs).map(|_| run()).collect();
        std::array::from_fn(|figure| {
            runs.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
            runs[runs.len() / 2][figure]
        })
    }
}

/// The wall time of `work`, in seconds.
pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Prints a Markdown table, ready for docs/performance.md.
pub fn print_table<const N: usize>(header: [&str; N], rows: &[[impl Display; N]]) {
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows.iter().map(|row| row.each_ref().map(ToString::to_string)));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    for line in lines {
        let cells: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}
