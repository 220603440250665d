//! A profiler for programs on another Linux machine.
//!
//! This file only dispatches: each command's options and work are in its own module.

mod cache;
mod collect;
mod control;
mod conversation;
mod debug_log;
mod doctor;
mod embedded;
mod finalize;
mod generate;
mod import;
mod progress;
mod quantity;
mod read;
mod targets;
mod terminal;
mod text_file;
mod truncation;
mod view;
mod vtune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Profile a program on another Linux machine, or on this one.
#[derive(Parser)]
#[command(
    name = "farprof",
    version,
    after_help = "Start with:\n  farprof collect -t user@host -- ./app\n  farprof report hotspots\n\n\
                  VTune's spelling works too: see `farprof -help`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a program, or attach to a running one
    Collect(Box<collect::Options>),
    /// Pause, resume, mark, snapshot or stop a running collection
    Control(control::Options),
    /// Try each analysis on a target, and say what stands in the way
    Doctor(doctor::Options),
    /// Write the agent to a file, to install it on a target for --agent
    Agent(embedded::Options),
    /// Add names and source to a result, from new directories, debuginfod or the target
    Finalize(finalize::Options),
    /// Print a report on a result
    Report(read::report::Report),
    /// Compare results, or two parts of one
    Diff(read::diff::Options),
    /// Show results in a web browser, or collect from there
    View(view::Options),
    /// Write a result in another tool's format
    Export(read::export::Export),
    /// Make a result of a perf.data, a pprof profile or folded stacks
    Import(import::Options),
    /// Print a shell's completion script
    Completions(generate::Completions),
    /// Write a man page for each command
    ManPages(generate::ManPages),
}

/// A fault in the command line that clap cannot see. It ends farprof with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

fn start_debug_log(command: &Command) -> anyhow::Result<()> {
    let (name, targets, settings) = match command {
        Command::Collect(options) => ("collect", &options.targets, &options.launch.env[..]),
        Command::Control(options) => ("control", &options.targets, &[][..]),
        Command::Doctor(options) => ("doctor", &options.targets, &[][..]),
        Command::Finalize(options) => ("finalize", &options.targets, &[][..]),
        _ => return Ok(()),
    };
    if let Some(path) = &targets.debug_log {
        debug_log::start(path, debug_log::Redactor::new(settings))?;
        farprof_log::info!("running `farprof {name}` on {}", std::env::consts::OS);
    }
    Ok(())
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    start_debug_log(&command)?;
    match command {
        Command::Collect(options) => collect::run(&options),
        Command::Control(options) => control::run(&options),
        Command::Doctor(options) => doctor::run(options),
        Command::Agent(options) => embedded::write_agent(options),
        Command::Finalize(options) => finalize::run(&options),
        Command::Report(report) => report.run(),
        Command::Diff(options) => options.run(),
        Command::View(options) => view::run(options),
        Command::Export(export) => export.run(),
        Command::Import(options) => import::run(&options),
        Command::Completions(completions) => completions.run(),
        Command::ManPages(pages) => pages.run(),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    let outcome = truncation::guard(|| {
        if vtune::is_meant(&arguments) { vtune::run(&arguments) } else { run(Cli::parse().command) }
    });
    let status = outcome.unwrap_or_else(|error| {
        // A reader such as `head` has all that it wants.
        let closed = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
        if error.downcast_ref().is_some_and(closed) {
            return ExitCode::SUCCESS;
        }
        terminal::say(format_args!("error: {error:#}"));
        ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
    });
    debug_log::finish(if status == ExitCode::SUCCESS {
        "ended with success"
    } else {
        "ended with a failure"
    });
    status
}
