//! VTune's command line, translated into farprof's own (docs/guide/vtune.md).
//!
//! Invariant: no figure is printed that farprof did not measure. What cannot be honoured is
//! refused, with the nearest alternative.

mod analyses;
mod collect;
mod grammar;
mod help;
mod options;
mod query;
mod report;
mod results;
mod sheet;
mod summary;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;

use self::grammar::CommandLine;
use self::options::Action;
pub use self::results::is_result_name;
use crate::{Cli, UsageError};

const PROGRAM_NAMES: [&str; 2] = ["vtune", "amplxe-cl"];
const OWN_FLAGS: [&str; 4] = ["-h", "--help", "-V", "--version"];

/// `arguments` starts with the program's name. Our own command lines go on with a subcommand.
pub fn is_meant(arguments: &[OsString]) -> bool {
    let called = arguments.first().and_then(|name| Path::new(name).file_stem());
    let is_option = |first: &OsString| {
        first.as_encoded_bytes().starts_with(b"-") && !OWN_FLAGS.iter().any(|own| first == own)
    };
    called.is_some_and(|called| PROGRAM_NAMES.iter().any(|name| called == *name))
        || arguments.get(1).is_some_and(is_option)
}

pub fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let line = CommandLine::parse(arguments.get(1..).unwrap_or_default())?;
    let status = act(&line)?;
    line.tell_of_unread();
    Ok(status)
}

fn act(line: &CommandLine) -> Result<ExitCode> {
    match line.action {
        Action::Collect | Action::CollectWith => collect::run(line),
        Action::Report => report::run(line),
        Action::Finalize => run_own(line, &["finalize"], results::named(line)?),
        Action::Import => {
            results::create(line, "", |directory| run_own(line, &["import", &line.subject], vec![directory]))
        }
        Action::Command => match line.subject.as_str() {
            command @ ("pause" | "resume" | "stop" | "status" | "mark") => {
                run_own(line, &["control", command], results::named(line)?)
            }
            other => refuse(format!(
                "farprof has no command `{other}`\n\
                 Use pause, resume, stop, status or mark. `stop` leaves a process that was attached to running."
            )),
        },
        Action::Archive => {
            line.notice("-archive changes nothing: a result is one file that holds its names already");
            Ok(ExitCode::SUCCESS)
        }
        Action::Version => print(&format!("farprof {}\n", env!("CARGO_PKG_VERSION"))),
        Action::Help => print(&help::text(&line.subject)?),
    }
}

fn refuse<T>(text: impl Into<String>) -> Result<T> {
    bail!(UsageError(text.into()))
}

fn print(text: &str) -> Result<ExitCode> {
    crate::read::print_text(text)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs one of our own commands on `results`, with the options that only need another spelling.
fn run_own(line: &CommandLine, command: &[&str], results: Vec<std::path::PathBuf>) -> Result<ExitCode> {
    let mut words: Vec<OsString> = ["farprof"].iter().chain(command).map(OsString::from).collect();
    words.extend(line.respelled().into_iter().map(OsString::from));
    for result in results {
        words.push("--result=".into());
        words.last_mut().into_iter().for_each(|word| word.push(&result));
    }
    if !line.program.is_empty() {
        words.extend(["--".into()].into_iter().chain(line.program.iter().cloned()));
    }
    match Cli::try_parse_from(words) {
        Ok(cli) => crate::run(cli.command),
        Err(error) => {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            refuse(format!("{cause}\n`farprof -help` gives the option that each of VTune's stands for."))
        }
    }
}
