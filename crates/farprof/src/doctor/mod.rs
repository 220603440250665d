//! `farprof doctor`: says what a target can do, from trying it there.

mod text;

use std::process::ExitCode;

use anyhow::{Result, bail};
use farprof_remote::Target;
use farprof_report::Format;
use farprof_wire::Analysis;
use farprof_wire::doctor::{Findings, RunningProcess};
use farprof_wire::session::{FromSupervisor, Request, ToSupervisor};
use serde::Serialize;

use crate::collect::password;
use crate::conversation::Conversation;
use crate::progress::while_slow;
use crate::read::print;
use crate::targets::TargetOptions;
use crate::terminal::say;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Style {
    Text,
    /// One object, on one line, for each target
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    /// How to print the findings
    #[arg(long, value_enum, default_value_t = Style::Text)]
    format: Style,
    /// Try the analyses as `collect --sudo` would run them
    #[arg(long)]
    sudo: bool,
    /// Only list the target's processes, the busiest first
    #[arg(long, conflicts_with = "sudo")]
    processes: bool,
    #[command(flatten)]
    pub targets: TargetOptions,
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub target: String,
    /// Whether the default analysis works.
    pub ready: bool,
    #[serde(flatten)]
    pub findings: Findings,
}

fn examine(target: &Target, options: &TargetOptions, sudo: bool) -> Result<Diagnosis> {
    let agent = Conversation::start(target, options, &Request::Doctor { sudo })?;
    let mut tries = 0;
    loop {
        let answer = while_slow(|step| {
            step(Some("trying each analysis on"), target.to_string());
            agent.next()
        });
        match answer? {
            FromSupervisor::NeedPassword => {
                agent.link.send(ToSupervisor::Password(password::ask(&target.to_string(), tries)?));
                tries += 1;
            }
            FromSupervisor::Findings(findings) => {
                let mut trials = findings.analyses.iter();
                let ready = trials.any(|trial| trial.ready && trial.analysis == Analysis::default().name());
                return Ok(Diagnosis { target: target.to_string(), ready, findings: *findings });
            }
            _ => bail!("the agent sent no findings"),
        }
    }
}

fn list_processes(target: &Target, options: &TargetOptions) -> Result<Vec<RunningProcess>> {
    match Conversation::start(target, options, &Request::Processes)?.next()? {
        FromSupervisor::Processes(processes) => Ok(processes),
        _ => bail!("the agent sent no list of processes"),
    }
}

/// Returns whether the target is ready.
fn report_on(target: &Target, options: &Options) -> Result<bool> {
    let (stdout, json) = (std::io::stdout(), options.format == Style::Json);
    if options.processes {
        let processes = list_processes(target, &options.targets)?;
        print(stdout, Format::Text, |output| match json {
            true => {
                Ok(output.json(&serde_json::json!({"target": target.to_string(), "processes": processes}))?)
            }
            false => Ok(text::write_processes(&processes, output)?),
        })?;
        return Ok(true);
    }
    let diagnosis = examine(target, &options.targets, options.sudo)?;
    print(stdout, Format::Text, |output| match json {
        true => Ok(output.json(&diagnosis)?),
        false => Ok(text::write_diagnosis(&diagnosis, output)?),
    })?;
    Ok(diagnosis.ready)
}

pub fn run(options: Options) -> Result<ExitCode> {
    let (targets, mut all_ready) = (options.targets.list()?, true);
    for target in &targets {
        match report_on(target, &options) {
            Ok(ready) => all_ready &= ready,
            Err(error) if targets.len() == 1 => return Err(error),
            Err(error) => {
                all_ready = false;
                say(format_args!("error: {target}: {error:#}"));
            }
        }
    }
    Ok(if all_ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
