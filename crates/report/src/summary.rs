//! The summary: one screen that says where the time went, and how far to trust that.

use std::io;

use farprof_profile::{
    HostSummary, HotFunction, Key, MissingSymbols, Profile, Query, Source, StackCounts, Summary, Trust,
    describe_end,
};
use farprof_wire::io::{IO_BYTES, IO_OBJECT};
use farprof_wire::memory::PEAK_BYTES;
use farprof_wire::system::BUSY_TIME;
use farprof_wire::{LossKind, Role, StackEnd, Unit};
use serde_json::json;

use crate::access::Accesses;
use crate::bandwidth::Bandwidth;
use crate::cells::marked;
use crate::counted::Extras;
use crate::gpu::Gpu;
use crate::io::Io;
use crate::latency::Findings;
use crate::memory::Memory;
use crate::performance_snapshot;
use crate::system::System;
use crate::text::{Grid, file_name, quoted, shorten};
use crate::threading::{self, Threading};
use crate::units::{count, counted, percent, quantity};
use crate::{Columns, Format, Output, Result};

const LISTED_HOSTS: usize = 6;
/// Even in a pipe, since one C++ name can fill a screen.
const WIDEST_FUNCTION: usize = 60;

pub fn write_summary(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let query = &threading::cpu_time_first(profile, query);
    let summary = profile.summary(query)?;
    if output.format == Format::Text {
        return write_text(profile, query, &summary, output);
    }
    let mut facts = json!(summary);
    if let Some(threading) = Threading::of(profile, query)? {
        facts["threading"] = json!(threading);
    }
    if let Some(gpu) = Gpu::of(profile, query)? {
        facts["gpu"] = json!(gpu);
    }
    facts["loops"] = json!(profile.limited_loops(&summary));
    if let Some(latency) = Findings::of(profile, query)? {
        facts["latency"] = json!(latency);
    }
    if let polls @ [_, ..] = &profile.polls(query)?[..] {
        facts["polling"] = json!(polls);
    }
    if let Some(hpc) = profile.hpc(query)? {
        facts["hpc"] = json!(hpc);
    }
    if profile.has_top_down() {
        facts["top-down"] = profile.pipelines(query, &[])?.iter().map(crate::pipeline_facts).collect();
    }
    if let bandwidth @ [_, ..] = &Bandwidth::of(profile, query)?[..] {
        facts["bandwidth"] = json!(bandwidth);
    }
    let totals = summary.metrics.iter().zip(&summary.total_weights);
    let lower_bounds = totals.filter(|(_, total)| total.trust == Trust::LowerBound);
    let lower_bounds: Vec<_> = lower_bounds.map(|(metric, _)| metric.name.clone()).collect();
    facts["metrics"] =
        crate::metric_facts(&summary.metrics, &summary.totals, &lower_bounds)["metrics"].take();
    facts
        .as_object_mut()
        .into_iter()
        .for_each(|facts| facts.retain(|name, _| !["hot-functions", "totals"].contains(&&**name)));
    if let Some(memory) = Memory::of(profile, query, &summary)? {
        facts["memory"] = json!(memory);
    }
    if let Some(io) = Io::of(profile, query)? {
        facts["io"] = json!(io);
    }
    if let Some(accesses) = Accesses::of(profile, query)? {
        facts["data"] = json!(accesses);
    }
    if let Some(system) = System::of(profile, query, &summary)? {
        facts["system"] = json!(system);
    }
    if let Some(advice) = performance_snapshot::advice(summary.sources) {
        return Ok(performance_snapshot::write_rows(output, facts, summary.sources, &advice)?);
    }
    let columns = Columns::default().plain(["function", "module", "source-file", "source-line"]);
    let functions =
        profile.table_by(&Query { limit: None, ..query.clone() }, vec![Key::Function, Key::Module])?;
    let rows = summary.hot_functions.iter().map(|hot| {
        let (file, line) = hot.hottest_line.unzip();
        let keys = [hot.function.into(), hot.module.into()];
        let total =
            functions.rows.iter().find(|row| row.keys == keys).map_or(hot.own, |row| row.weights[0].total);
        vec![
            json!(hot.function),
            json!(hot.module),
            json!(file),
            json!(line),
            json!({"self": hot.own, "total": total}),
        ]
    });
    Ok(output.rows(facts, &columns.with_parts(&summary.metrics[0].name, &["self", "total"]), rows)?)
}

/// The distinct values that the sources give, each followed by its hosts unless all agree.
fn agreed(sources: &[Source], values: impl Fn(&Source) -> Vec<String>) -> Vec<String> {
    let mut distinct = Vec::<(String, Vec<&str>)>::new();
    for source in sources {
        for value in values(source) {
            let place = distinct.iter().position(|known| known.0 == value).unwrap_or(distinct.len());
            distinct.extend((place == distinct.len()).then(|| (value, Vec::new())));
            distinct[place].1.push(&source.run.host);
        }
    }
    let phrase = |(value, hosts): (String, Vec<&str>)| match hosts.len() {
        all if all >= sources.len() => value,
        ..=3 => format!("{value} (on {})", hosts.join(", ")),
        many => format!("{value} (on {many} hosts)"),
    };
    distinct.into_iter().map(phrase).collect()
}

fn write_text(profile: &Profile, query: &Query, summary: &Summary, output: &mut Output) -> Result<()> {
    let advice = performance_snapshot::advice(summary.sources);
    let sources = summary.sources;
    let run = sources.first().map(|source| source.run.clone()).unwrap_or_default();
    let hosts = profile.host_count() as u64;
    let noun = if profile.has_hpc() && sources.iter().all(|source| source.job_ranks.is_some()) {
        "rank"
    } else {
        "host"
    };
    let place = if hosts > 1 { counted(hosts, noun) } else { run.host };
    let analysis = run.analysis.name();
    let room =
        output.width.map_or(usize::MAX, |width| width.saturating_sub(analysis.len() + place.len() + 8));
    output.heading(&format!("{analysis} of {} on {place}", shorten(&run.subject, room.max(20))))?;
    output.paragraph("Run", &describe_run(query, summary))?;
    let methods =
        agreed(sources, |source| source.method.iter().map(|method| method.description.clone()).collect());
    output.paragraph("Method", &methods.join("; "))?;
    if advice.is_none() {
        output.paragraph("Total", &describe_totals(profile, summary))?;
    }
    output.paragraph("Stacks", &describe_stacks(&summary.stacks))?;
    output.paragraph("Lost", &describe_losses(profile, summary))?;
    Bandwidth::of(profile, query)?.iter().try_for_each(|traffic| traffic.write(output, hosts > 1))?;
    performance_snapshot::write_counters(output, sources)?;
    crate::uarch::write_findings(profile, query, output)?;
    let memory = Memory::of(profile, query, summary)?;
    memory.iter().try_for_each(|memory| memory.write(output))?;
    let io = Io::of(profile, query)?;
    io.iter().try_for_each(|io| io.write(output))?;
    Accesses::of(profile, query)?.iter().try_for_each(|accesses| accesses.write(output))?;
    System::of(profile, query, summary)?.iter().try_for_each(|system| system.write(output))?;
    // It is the answer that was asked for, and the whole program's time would only crowd it out.
    let latency = Findings::of(profile, query)?;
    latency.iter().try_for_each(|latency| latency.write(output))?;
    let gpu = Gpu::of(profile, query)?;
    gpu.iter().try_for_each(|gpu| gpu.write(output))?;
    // The idle gaps have the CPU time and the waits that matter to a GPU.
    let threading = if latency.is_none() && gpu.is_none() { Threading::of(profile, query)? } else { None };
    if let Some(threading) = &threading {
        threading.write_delays(output)?;
    }
    if advice.is_none()
        && !profile.has_top_down()
        && gpu.is_none()
        && io.is_none()
        && latency.is_none()
        && memory.as_ref().is_none_or(|memory| !memory.has_sites())
    {
        write_hot_functions(output, profile, query, summary)?;
    }
    if let Some(threading) = threading {
        threading.write(output)?;
    }
    let hpc = profile.hpc(query)?;
    hpc.iter().try_for_each(|hpc| crate::hpc::write(hpc, output))?;
    if gpu.is_none() {
        crate::loops::write_findings(output, &profile.limited_loops(summary), summary)?;
    }
    crate::polls::write_polls(&profile.polls(query)?, output)?;
    // Under a launcher each rank is a host, and has its row already.
    if hpc.as_ref().and_then(|hpc| hpc.mpi.as_ref()).is_none_or(|mpi| mpi.ranks.is_empty()) {
        write_hosts(output, summary)?;
    }

    writeln!(output.out)?;
    for warning in summary.warnings.iter().chain(&notes(summary, true)) {
        output.paragraph("Warning", warning)?;
    }
    if run.analysis == farprof_wire::Analysis::HpcPerformance && hpc.is_none() {
        output.paragraph("Warning", crate::hpc::NOTHING_PARALLEL)?;
    }
    for missing in summary.missing_symbols.iter().take(3) {
        let (share, advice) = (percent(missing.hidden, summary.totals[0]), missing.advice.unwrap_or(""));
        output
            .paragraph("Symbols", &format!("{share} is in unnamed code of {}. {advice}", missing.module))?;
    }
    if summary.missing_symbols.len() > 3 {
        output.paragraph("Symbols", "More are missing: see `farprof report modules`.")?;
    }
    notes(summary, false).iter().try_for_each(|note| output.paragraph("Note", note))?;
    output.paragraph("Holds", match (summary.has_source, summary.has_code) {
        (true, _) => "source text of the hot functions. To share the result without it: farprof export --format farprof",
        (false, true) => "machine code of the hot functions, and no source text",
        (false, false) => "",
    })?;
    let (command, reason) = match advice {
        Some(advice) => (advice.command, advice.reason),
        None => match &hpc {
            Some(hpc) => (report_command(&crate::hpc::next_report(hpc), profile, summary), String::new()),
            None => match memory.and_then(|memory| memory.next_step(profile, summary)) {
                Some(step) => step,
                None => next_step(profile, query, summary)?,
            },
        },
    };
    output.command("Next", &command)?;
    Ok(output.paragraph("Why", &reason)?)
}

/// The notes that do, or that do not, limit trust. Each is given once, with its hosts unless all have it.
pub fn notes(summary: &Summary, limits_trust: bool) -> Vec<String> {
    let mut notes = agreed(summary.sources, |source| {
        let wanted = source.notes.iter().filter(|note| note.limits_trust() == limits_trust);
        wanted.map(|note| note.text.clone()).collect()
    });
    if let (Some((here, all)), true) = (summary.missing_ranks, limits_trust) {
        notes.push(format!(
            "This is {here} of the job's {all} ranks. Once all have ended, give -r what you gave to `collect` to read them as one."
        ));
    }
    notes
}

fn describe_run(query: &Query, summary: &Summary) -> String {
    let (window, seconds) = (summary.window, |time: u64| time as f64 / 1e9);
    let mut parts = vec![quantity(Unit::Nanoseconds, window.length())];
    if query.time_filter.is_some() || summary.sources.iter().any(|source| source.lacks_early_segments) {
        parts[0] += &format!(" (from {:.3} s to {:.3} s)", seconds(window.begin), seconds(window.end));
    }
    parts.retain(|_| window.length() > 0);
    if summary.paused > 0 {
        parts.push(format!("paused for {}", quantity(Unit::Nanoseconds, summary.paused)));
    }
    if query.is_filtered() {
        parts.push("filtered".to_owned());
    }
    if summary.threads > 0 {
        parts.push(format!(
            "{} in {}",
            counted(summary.threads, "thread"),
            counted(summary.processes, "process")
        ));
    }
    parts
        .extend(agreed(summary.sources, |source| source.program_end.map(describe_end).into_iter().collect()));
    parts.join(", ")
}

fn describe_totals(profile: &Profile, summary: &Summary) -> String {
    // A sum over the few functions that were counted is no total.
    let totals = summary.metrics.iter().zip(&summary.total_weights).enumerate();
    let mut parts: Vec<_> = totals
        .filter(|(place, (metric, _))| {
            *place == 0 || metric.role != Role::Sparse && !profile.is_node(&metric.name)
        })
        .map(|(_, (metric, total))| match total.trust {
            Trust::Uncounted => format!("{} not measured here", metric.name),
            _ => format!("{} {}", marked(metric.unit, total, true), metric.name),
        })
        .collect();
    if summary.unsampled > 0 {
        parts[0] += &format!(" ({} of it [unsampled])", percent(summary.unsampled, summary.totals[0]));
    }
    parts.join(", ")
}

/// Empty if no stack says how it ends.
pub fn describe_stacks(stacks: &StackCounts) -> String {
    let stated = stacks.stated();
    if stated == 0 {
        return String::new();
    }
    let mut text = format!("{} whole", percent(stacks.whole, stated));
    if stacks.inferred > 0 {
        text += &format!(" ({} with inferred outer frames)", count(stacks.inferred));
    }
    let mut cut: Vec<_> = stacks.cut.iter().collect();
    cut.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    for (index, (end, count)) in cut.into_iter().enumerate() {
        let reason = match end {
            StackEnd::CopyExhausted => "deeper than the stack copy",
            StackEnd::NoUnwindInfo => "no unwind tables",
            StackEnd::Unmapped => "a caller in no known code",
            StackEnd::BadUnwindInfo => "bad unwind tables",
            StackEnd::OtherStack => "callers on another stack",
            StackEnd::AbsentPage => "a stack page that was not in memory",
            StackEnd::NoStackPointer => "in a system call, where this kernel gives no stack pointer",
            StackEnd::TooDeep => "too many frames",
            StackEnd::NotUnwound | StackEnd::Complete | StackEnd::Unstated | StackEnd::Entry => "not unwound",
        };
        text += &format!("{}{} {reason}", if index == 0 { "; cut: " } else { ", " }, percent(*count, stated));
    }
    text
}

/// Empty if nothing was lost.
pub fn describe_losses(profile: &Profile, summary: &Summary) -> String {
    let kinds = [
        (LossKind::RingFull, "record", "lost to a full buffer"),
        (LossKind::Throttled, "burst", "throttled by the kernel"),
        (LossKind::Shed, "sample", "shed because the link or the agent was too slow"),
    ];
    let parts = kinds.into_iter().filter_map(|(kind, noun, fate)| {
        let lost = summary.losses.get(&kind).copied().unwrap_or(0);
        (lost > 0).then(|| format!("{} {fate}", counted(lost, noun)))
    });
    let text = parts.collect::<Vec<_>>().join(", ");
    // Live blocks are not sampled at a frequency, and their losses come with advice of their own.
    let has_blocks = profile.metric(PEAK_BYTES).is_some();
    if text.is_empty() || has_blocks || profile.metric(IO_BYTES).is_some() {
        text
    } else {
        text + ". A lower --frequency loses less."
    }
}

fn write_hot_functions(
    output: &mut Output,
    profile: &Profile,
    query: &Query,
    summary: &Summary,
) -> Result<()> {
    let (metric, hot) = (&summary.metrics[0], &summary.hot_functions);
    if hot.is_empty() {
        return Ok(());
    }
    let has_lines = hot.iter().any(|hot| hot.hottest_line.is_some());
    let names = ["Function", "Module"].into_iter().chain(has_lines.then_some("Hottest line"));
    let extras = Extras::of(profile, query, summary)?;
    let headings = [vec![metric.name.clone(), "%".to_owned()], extras.hot_headings()].concat();
    let mut grid = Grid::new(headings, names.map(str::to_owned).collect());
    let mark = if profile.trust(query)?[0].1 == Trust::Plain { "" } else { "~" };
    for hot in hot {
        let module = if hot.module == hot.function { "" } else { hot.module };
        let line = hot.hottest_line.map(|(file, line)| format!("{}:{line}", file_name(file)));
        let is_piped = output.width.is_none() && output.blocks.is_none();
        let function = shorten(hot.function, if is_piped { WIDEST_FUNCTION } else { usize::MAX });
        let names = [function, module.to_owned()].into_iter().chain(line).collect();
        let own =
            vec![format!("{mark}{}", quantity(metric.unit, hot.own)), percent(hot.own, summary.totals[0])];
        grid.push([own, extras.hot_cells(hot.function, hot.module)].concat(), names);
    }
    writeln!(output.out)?;
    grid.write(output)?;
    extras.write_counted(output, summary)
}

fn write_hosts(output: &mut Output, summary: &Summary) -> io::Result<()> {
    let (metric, hosts) = (&summary.metrics[0], &summary.hosts);
    let Some(oddest) = hosts.first() else { return Ok(()) };
    let names = ["Host", "Most above the median host in"].map(str::to_owned).to_vec();
    let mut grid = Grid::new(vec![metric.name.clone(), "%".to_owned()], names);
    let difference = |host: &HostSummary| {
        let (function, share, usual) = host.differs_in.filter(|(_, share, usual)| share - usual >= 0.01)?;
        Some(format!("{} ({:.0}% against {:.0}%)", shorten(function, 40), 100.0 * share, 100.0 * usual))
    };
    for host in hosts.iter().take(LISTED_HOSTS) {
        let numbers = vec![quantity(metric.unit, host.total), percent(host.total, summary.totals[0])];
        grid.push(numbers, vec![host.host.to_owned(), difference(host).unwrap_or_default()]);
    }
    writeln!(output.out)?;
    grid.write(output)?;
    if hosts.len() > LISTED_HOSTS {
        output.paragraph("", &format!("… and {} more like the median.", hosts.len() - LISTED_HOSTS))?;
    }
    match oddest.is_outlier {
        true => output.paragraph(
            "Outlier",
            &format!("{0}. To see it alone, add --filter host={1}", oddest.host, quoted(oddest.host)),
        ),
        false => Ok(()),
    }
}

/// A command, and why it is about a function that is not the hottest.
fn next_step(profile: &Profile, query: &Query, summary: &Summary) -> Result<(String, String)> {
    let hottest = summary.hot_functions.iter().find(|hot| hot.function != hot.module);
    let has_waits = threading::has_kinds_of_waits(profile);
    let of_its_own = match () {
        _ if profile.keys().contains(&IO_OBJECT) => {
            Some("hotspots --group-by io-object,function --stack-mode own --metric io-bytes,io-time")
        }
        _ if profile.has_accesses() => Some("data"),
        _ if profile.has_top_down() => Some("uarch"),
        _ if profile.metric(BUSY_TIME).is_some() => Some("timeline --group-by cpu,process"),
        _ => None,
    };
    // The user can change neither a library nor the kernel, but can change the calls to them.
    let is_foreign = hottest.is_some_and(|hot| !hot.is_own) && !has_waits && of_its_own.is_none();
    let caller = if is_foreign { profile.hottest_own(query)? } else { None };
    let reason = caller.as_ref().map(|caller| {
        format!(
            "{} is the program's own function with the most {}: {}, with the library and kernel code that it calls.",
            shorten(caller.function, WIDEST_FUNCTION),
            summary.metrics[0].name,
            percent(caller.own, summary.totals[0])
        )
    });
    let has_text = |hot: &HotFunction| {
        hot.hottest_line.is_some_and(|(file, line)| {
            let mut texts = profile.source_texts.iter().map(|(_, text)| text);
            texts.any(|text| text.path == file && text.numbered_lines().any(|(number, _)| number == line))
        })
    };
    let report = match caller.as_ref().or(hottest).filter(|hot| hot.function.len() <= 40) {
        _ if profile.has_spans() => "latency".to_owned(),
        _ if profile.metric(farprof_wire::gpu::GPU_TIME).is_some() => "top-down".to_owned(),
        _ if has_waits => "waits".to_owned(),
        _ if of_its_own.is_some() => of_its_own.unwrap_or_default().to_owned(),
        _ if summary.hot_functions.is_empty() && profile.has_levels() && summary.window != profile.extent => {
            "timeline".to_owned()
        }
        _ if summary.hot_functions.is_empty() => return Ok(("farprof doctor".to_owned(), String::new())),
        Some(hot) if has_text(hot) => format!("source --function {}", quoted(hot.function)),
        Some(hot) if caller.is_some() => format!("top-down --function {}", quoted(hot.function)),
        None if caller.is_some() => "hotspots --stack-mode own".to_owned(),
        Some(hot) => format!("callers --function {}", quoted(hot.function)),
        None => "top-down".to_owned(),
    };
    // Names come before anything else that could be said of the hottest code.
    let is_nameless = |missing: &&MissingSymbols| {
        missing.hidden > summary.totals[0] / 2
            && missing.advice.is_some_and(|advice| advice.contains("--search-dir"))
    };
    if let Some(missing) = summary.missing_symbols.first().filter(is_nameless) {
        let reason = format!(
            "Most of the profile is in unnamed code. DIR is where the debug file or an unstripped copy of {} is.",
            missing.module
        );
        return Ok((
            format!("farprof finalize {} --search-dir DIR", result_options(profile, summary)),
            reason,
        ));
    }
    let picks = |name: &str| {
        ["filter", "time-filter"].contains(&name) || name == "function" && !report.contains("--function")
    };
    let selection = query.pairs().into_iter().filter(|(name, _)| picks(name));
    let selection: String = selection.map(|(name, value)| format!(" --{name} {}", quoted(&value))).collect();
    let selection = selection + if query.no_inline { " --no-inline" } else { "" };
    Ok((report_command(&report, profile, summary) + &selection, reason.unwrap_or_default()))
}

pub(crate) fn report_command(report: &str, profile: &Profile, summary: &Summary) -> String {
    format!("farprof report {report} {}", result_options(profile, summary))
}

fn result_options(profile: &Profile, summary: &Summary) -> String {
    let mut names: Vec<_> =
        profile.files.iter().map(|file| file.path.to_string_lossy().into_owned()).collect();
    // The ranks of a job answer to one name.
    let job_of = |name: &str| {
        let (job, rank) = name.strip_suffix(".farprof")?.rsplit_once(".rank")?;
        rank.parse::<u32>().ok().map(|_| format!("{job}.farprof"))
    };
    if let [first, _, ..] = &names[..]
        && let Some(job) = job_of(first).filter(|_| summary.missing_ranks.is_none())
        && names.iter().all(|name| job_of(name).as_ref() == Some(&job))
    {
        names = vec![job];
    }
    let results: Vec<_> = names.iter().map(|name| format!("-r {}", quoted(name))).collect();
    results.join(" ")
}
