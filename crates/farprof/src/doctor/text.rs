//! The doctor's findings, for a person to read.

use std::io;

use farprof_report::Output;
use farprof_report::text::printable;
use farprof_report::units::{counted, quantity};
use farprof_wire::Unit;
use farprof_wire::doctor::{Ability, Findings, Rights, RunningProcess, Trial};

use super::Diagnosis;

/// The widths of the column of names, and of the verdicts after them.
const NAMES: usize = 28;
const VERDICTS: usize = 11;

fn listed(items: &[impl ToString], separator: &str) -> String {
    match items {
        [] => "none".to_owned(),
        _ => items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator),
    }
}

fn describe_rights(rights: &Rights) -> String {
    let settings = [
        ("perf_event_paranoid", rights.perf_event_paranoid),
        ("ptrace_scope", rights.ptrace_scope),
        ("kptr_restrict", rights.kptr_restrict),
    ];
    let mut facts =
        vec![format!("uid {}", rights.uid), format!("capabilities: {}", listed(&rights.capabilities, " "))];
    facts.extend(settings.iter().filter_map(|(name, value)| Some(format!("{name} {}", (*value)?))));
    facts.extend(rights.seccomp_filter.then(|| "a seccomp filter".to_owned()));
    facts.extend(rights.security_context.iter().map(|context| format!("confined as {context}")));
    facts.extend(rights.locked_memory_bytes.map(|bytes| format!("{} KiB of locked memory", bytes >> 10)));
    facts.extend(rights.open_files.map(|files| counted(files, "open file")));
    facts.join(", ")
}

fn write_machine(findings: &Findings, output: &mut Output) -> io::Result<()> {
    let Findings { machine, numa_nodes, isolated_cpus, .. } = findings;
    let mut cpu = format!("{}, {}", machine.cpu_model, counted(machine.cpus.into(), "CPU"));
    if !isolated_cpus.is_empty() {
        cpu += &format!(", isolated: {}", listed(isolated_cpus, ","));
    }
    let nodes = match numa_nodes.len() {
        0 | 1 => "1 node".to_owned(),
        count => format!("{count} nodes, with CPUs {}", numa_nodes.join("; ")),
    };
    let found = |name: &Option<String>| name.clone().unwrap_or_else(|| "none found".to_owned());
    let facts = [
        ("Host", machine.hostname.clone()),
        ("OS", machine.os.clone()),
        ("Kernel", format!("{} on {}", machine.kernel, machine.architecture)),
        ("CPU", cpu),
        ("NUMA", nodes),
        ("Hypervisor", found(&findings.hypervisor)),
        ("Container", found(&findings.container)),
        ("PMUs", listed(&findings.pmus, ", ")),
        ("GPUs", listed(&findings.gpus, "; ")),
        ("Rights", describe_rights(&findings.rights)),
    ];
    facts.iter().try_for_each(|(label, text)| output.paragraph(&format!("  {label:10}"), text))
}

/// A name and a verdict, then each line of `details` beside them.
fn write_row(name: &str, verdict: &str, details: &[&str], output: &mut Output) -> io::Result<()> {
    let mut label = format!("  {:NAMES$}{verdict:VERDICTS$}", printable(name));
    if details.is_empty() {
        return writeln!(output.out, "{}", label.trim_end());
    }
    label.pop();
    for line in details.iter().flat_map(|detail| detail.lines()) {
        output.paragraph(&label, line)?;
        label = " ".repeat(label.len());
    }
    Ok(())
}

fn write_trials(trials: &[Trial], output: &mut Output) -> io::Result<()> {
    for trial in trials {
        let details = trial.description.iter().chain(&trial.failure).chain(&trial.notes);
        let details: Vec<_> = details.map(String::as_str).collect();
        write_row(&trial.analysis, if trial.ready { "ready" } else { "not ready" }, &details, output)?;
    }
    Ok(())
}

fn write_abilities(abilities: &[Ability], output: &mut Output) -> io::Result<()> {
    for Ability { name, available, detail, obstacle } in abilities {
        let obstacle = obstacle.iter().flat_map(|obstacle| [&obstacle.text, &obstacle.remedy]);
        let details: Vec<_> = detail.iter().chain(obstacle).map(String::as_str).collect();
        write_row(name, if *available { "yes" } else { "no" }, &details, output)?;
    }
    Ok(())
}

pub fn write_diagnosis(diagnosis: &Diagnosis, output: &mut Output) -> io::Result<()> {
    let Diagnosis { target, findings, .. } = diagnosis;
    output.heading(&format!("Target {target}"))?;
    write_machine(findings, output)?;
    writeln!(output.out)?;
    output.heading("Analyses, each tried on a small workload")?;
    write_trials(&findings.analyses, output)?;
    writeln!(output.out)?;
    output.heading("Abilities of the login user")?;
    write_abilities(&findings.abilities, output)?;
    if !findings.recordings.is_empty() {
        writeln!(output.out)?;
        output.heading("Detached recordings")?;
        for recording in &findings.recordings {
            writeln!(output.out, "  {}", printable(&crate::control::detached::describe(recording)))?;
        }
    }
    writeln!(output.out)
}

pub fn write_processes(processes: &[RunningProcess], output: &mut Output) -> io::Result<()> {
    output.heading(&format!(
        "{:>8} {:12} {:>6} {:>10} {:>7}  COMMAND",
        "PID", "USER", "CPU", "MEMORY", "THREADS"
    ))?;
    for RunningProcess { pid, user, cpu_percent, resident_bytes, threads, command, .. } in processes {
        let memory = quantity(Unit::Bytes, *resident_bytes);
        let line = format!("{pid:8} {user:12} {cpu_percent:5.0}% {memory:>10} {threads:7}  {command}");
        writeln!(output.out, "{}", printable(&line))?;
    }
    Ok(())
}
