//! The latency report, and the part of the summary that only a result with spans has.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use farprof_profile::{
    HeldUpBy, Latency, Profile, Query, SlowCause, SlowSpan, StoryStep, WaitFrame, rfc3339,
};
use farprof_wire::latency::length_class;
use farprof_wire::threading::NO_STACK_FOR_CPU;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::tables::say_omitted;
use crate::text::{Grid, shorten};
use crate::units::{count, counted, percent};
use crate::waits::{duration, line_of};
use crate::{Columns, Format, Output, Result};

const TEXT_SPANS: usize = 10;
/// Each has its stacks, and a result can hold millions.
const DATA_SPANS: usize = 100;
const LISTED_CAUSES: usize = 8;
const LISTED_STEPS: usize = 6;
const LISTED_CALLERS: usize = 5;
const HOLDERS_FRAMES: usize = 3;
const NAME_WIDTH: usize = 40;
/// Spans this many times the median are stalls too, though they may be more than the slowest 1%.
const STALL_FACTOR: u64 = 5;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Finding<'a> {
    #[serde(flatten)]
    latency: Latency,
    causes: Vec<SlowCause>,
    /// For each cause: who held up most of it in the slowest spans.
    held_up_by: Vec<Option<HeldUpBy<'a>>>,
    /// Where the slowest 1% are only some of the stalls.
    wider: Option<Wider>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Wider {
    slower_than: u64,
    slow_count: u64,
    /// Only those that the slowest 1% lack.
    causes: Vec<SlowCause>,
}

#[derive(Serialize)]
pub(crate) struct Findings<'a>(Vec<Finding<'a>>);

fn site_of(cause: &SlowCause) -> (&str, Option<&str>) {
    (&cause.state, cause.stack.get(cause.site).map(|frame| &*frame.function))
}

impl<'a> Findings<'a> {
    pub fn of(profile: &'a Profile, query: &Query) -> Result<Option<Self>> {
        profile.has_spans().then(|| Self::of_spans(profile, query)).transpose()
    }

    fn of_spans(profile: &'a Profile, query: &Query) -> Result<Self> {
        let latencies = profile.latencies(query)?;
        let causes = profile.slow_causes(query, &latencies)?;
        let (slowest, _) = profile.slowest_spans(&Query { limit: Some(DATA_SPANS), ..query.clone() })?;
        let finding = |(latency, causes): (Latency, Vec<SlowCause>)| {
            let wider = Wider::of(profile, query, &latency, &causes)?;
            let own: Vec<_> = slowest.iter().filter(|span| span.span == latency.span).collect();
            let held_up_by = causes.iter().map(|cause| holder_of(cause, &own)).collect();
            Ok(Finding { latency, causes, held_up_by, wider })
        };
        Ok(Self(latencies.into_iter().zip(causes).map(finding).collect::<Result<_>>()?))
    }

    pub fn write(&self, output: &mut Output) -> io::Result<()> {
        let headings = ["Spans", "p50", "p90", "p99", "p99.9", "Max"].map(str::to_owned).to_vec();
        let mut grid = Grid::new(headings, vec!["Span".to_owned()]);
        for Finding { latency, .. } in &self.0 {
            let about = if latency.estimate { "~" } else { "" };
            let time =
                |time: Option<u64>| time.map(|time| format!("{about}{}", duration(time))).unwrap_or_default();
            let spans = format!("{}{}", if latency.lower_bound { "≥" } else { about }, count(latency.count));
            let times = [latency.p50, latency.p90, latency.p99, latency.p999].map(time);
            let least = if latency.lower_bound || latency.estimate { "≥" } else { "" };
            let max = latency.max.map(|max| format!("{least}{}", duration(max))).unwrap_or_default();
            grid.push([spans].into_iter().chain(times).chain([max]).collect(), vec![latency.span.clone()]);
        }
        writeln!(output.out)?;
        grid.write(output)?;
        self.0.iter().try_for_each(|finding| finding.write_causes(output))
    }
}

impl Wider {
    fn of(profile: &Profile, query: &Query, latency: &Latency, known: &[SlowCause]) -> Result<Option<Self>> {
        let slower_than = length_class(latency.p50.unwrap_or(0).saturating_mul(STALL_FACTOR));
        let slow_count = latency.count_from(slower_than);
        if query.slower_than.is_some() || slow_count <= latency.slow_count {
            return Ok(None);
        }
        let query = Query { slower_than: Some(slower_than), ..query.clone() };
        let mut causes = profile.slow_causes(&query, &[Latency { slow_count, ..latency.clone() }])?.concat();
        causes.retain(|cause| known.iter().take(LISTED_CAUSES).all(|known| site_of(known) != site_of(cause)));
        Ok((!causes.is_empty()).then_some(Self { slower_than, slow_count, causes }))
    }
}

impl Finding<'_> {
    fn write_causes(&self, output: &mut Output) -> io::Result<()> {
        let Latency { span, timed, slow_count, .. } = &self.latency;
        let Some(limit) = self.latency.slower_than.filter(|_| *timed > 0) else { return Ok(()) };
        let share = |slow: u64| format!("{} of {} ({})", count(slow), count(*timed), percent(slow, *timed));
        writeln!(output.out)?;
        if self.causes.is_empty() {
            return output.paragraph(
                "Slow",
                &format!("{} of {span} took {} or more.", share(*slow_count), duration(limit)),
            );
        }
        let text = format!(
            "{} of {span} took {} or more. Beyond the usual ones, they spent:",
            share(*slow_count),
            duration(limit)
        );
        output.paragraph("Slow", &text)?;
        write_cause_grid(&self.causes, true, span, output)?;
        for (cause, holder) in self.causes.iter().zip(&self.held_up_by).take(LISTED_CAUSES) {
            if let ((state, Some(function)), Some(holder)) = (site_of(cause), holder) {
                let (function, holder) = (shorten(function, NAME_WIDTH), describe_holder(holder));
                output.paragraph("Held up", &format!("{state} in {function}, by {holder}"))?;
            }
        }
        if let Some(Wider { slower_than, slow_count, causes }) = &self.wider {
            let text = format!(
                "{} took over {STALL_FACTOR} times the median (--slower-than {}). They also spent:",
                share(*slow_count),
                duration(*slower_than).replace(' ', "").replace('µ', "u")
            );
            output.paragraph("Wider", &text)?;
            write_cause_grid(&causes[..causes.len().min(LISTED_CAUSES / 2)], false, span, output)?;
        }
        Ok(())
    }
}

fn write_cause_grid(
    causes: &[SlowCause],
    has_shares: bool,
    span: &str,
    output: &mut Output,
) -> io::Result<()> {
    let whole = causes.iter().fold(0_u64, |sum, cause| sum.saturating_add(cause.extra_time));
    let numbers = ["Extra", "%", "A slow span", "A usual one"].map(str::to_owned).to_vec();
    let mut grid = Grid::new(numbers, ["State", "Line", "Where"].map(str::to_owned).to_vec());
    for cause in causes.iter().take(LISTED_CAUSES) {
        let share = if has_shares { percent(cause.extra_time, whole) } else { String::new() };
        grid.push(
            vec![duration(cause.extra_time), share, duration(cause.slow_mean), duration(cause.usual_mean)],
            vec![
                describe_state(&cause.state).to_owned(),
                cause.stack.get(cause.site).and_then(line_of).unwrap_or_default(),
                distinct_chain(cause, causes, span),
            ],
        );
    }
    grid.write(output)
}

/// Beside `running`, `cpu` alone would be misread.
fn describe_state(state: &str) -> &str {
    if state == "cpu" { "no CPU" } else { state }
}

/// The innermost functions, as far out as the span's own. Callers with no name say nothing, and are left out.
fn names<'a>(stack: &'a [WaitFrame], span: &str) -> Vec<&'a str> {
    let own = stack
        .iter()
        .position(|frame| [span.strip_prefix("function:"), Some("main")].contains(&Some(&frame.function)));
    let is_named = |frame: &WaitFrame| {
        frame.function.strip_prefix(&frame.module).is_none_or(|rest| !rest.starts_with("+0x"))
    };
    let frames = stack.iter().take(own.map_or(usize::MAX, |depth| depth + 1)).enumerate();
    frames
        .filter(|(depth, frame)| *depth == 0 || is_named(frame))
        .map(|(_, frame)| &*frame.function)
        .collect()
}

fn join(names: &[&str]) -> Option<String> {
    let names: Vec<_> = names.iter().take(LISTED_CALLERS).map(|name| shorten(name, NAME_WIDTH)).collect();
    (!names.is_empty()).then(|| names.join(" ← "))
}

fn chain(stack: &[WaitFrame], span: &str) -> Option<String> {
    join(&names(stack, span))
}

/// A cause's chain, and if another's reads the same, the caller at which they part.
fn distinct_chain(cause: &SlowCause, all: &[SlowCause], span: &str) -> String {
    let own = names(&cause.stack, span);
    let others = all.iter().filter(|other| other.state == cause.state).map(|other| names(&other.stack, span));
    let shared = others
        .filter(|other| *other != own)
        .map(|other| other.iter().zip(&own).take_while(|(a, b)| a == b).count());
    let mut text = join(&own).unwrap_or_else(|| "many places".to_owned());
    if let Some(depth) = shared.max().filter(|depth| (LISTED_CALLERS..own.len()).contains(depth)) {
        text += &format!(
            " ← {}{}",
            if depth > LISTED_CALLERS { "… " } else { "" },
            shorten(own[depth], NAME_WIDTH)
        );
    }
    text
}

/// The part of the report that comes before the single spans.
pub fn write_slow_causes(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    Ok(Findings::of_spans(profile, query)?.write(output)?)
}

pub fn write_latency(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let findings = Findings::of_spans(profile, query)?;
    let limit = query.limit.or(Some(if output.format == Format::Text { TEXT_SPANS } else { DATA_SPANS }));
    let (slowest, omitted) = profile.slowest_spans(&Query { limit, ..query.clone() })?;
    if output.format == Format::Text {
        output.heading(&format!(
            "Latency of {}",
            counted(
                findings.0.iter().map(|found| found.latency.timed).fold(0, u64::saturating_add),
                "timed span"
            )
        ))?;
        findings.write(output)?;
        if !slowest.is_empty() {
            writeln!(output.out)?;
            output.heading("Slowest spans")?;
        }
        slowest.iter().try_for_each(|span| write_story(profile, span, output))?;
        say_omitted(output, omitted)?;
        return Ok(());
    }
    let mut names = vec!["span", "count", "p50", "p90", "p99", "p999", "max", "mean"];
    names.extend(["slower-than", "slow-count", "timed", "estimate", "lower-bound"]);
    if output.format == Format::Json {
        names.extend(["causes", "held-up-by", "wider", "histogram"]);
    }
    let cells = |finding: &Finding| {
        let mut whole = json!(finding);
        names.iter().map(|name| whole[*name].take()).collect::<Vec<Json>>()
    };
    let with_time = |span: &SlowSpan| {
        let mut facts = json!(span);
        (facts["begin"], facts["time"]) = (json!(span.begin as f64 / 1e9), json!(wall_clock(profile, span)));
        facts
    };
    let facts = json!({"slowest": slowest.iter().map(with_time).collect::<Vec<_>>(), "omitted": omitted});
    Ok(output.rows(facts, &Columns::default().plain(names.iter().copied()), findings.0.iter().map(cells))?)
}

fn wall_clock(profile: &Profile, span: &SlowSpan) -> Option<String> {
    profile.started_unix_ns.map(|started| rfc3339(started.saturating_add(span.begin)))
}

pub fn write_story(profile: &Profile, span: &SlowSpan, output: &mut Output) -> io::Result<()> {
    let mut text = format!("{} in {} ({})", span.span, span.thread.thread, span.thread.tid);
    if profile.sources.len() > 1 {
        text += &format!(" on {}", span.host);
    }
    text += &format!(", from {:.6} s", span.begin as f64 / 1e9);
    text.extend(wall_clock(profile, span).map(|time| format!(" ({time})")));
    output.paragraph(&duration(span.duration), &text)?;

    let mut steps: Vec<&StoryStep> = span.story.iter().collect();
    steps.sort_by_key(|step| Reverse(step.time));
    let notable = steps.iter().take(LISTED_STEPS).take_while(|step| step.time >= span.duration / 50).count();
    let (listed, rest) = steps.split_at_mut(notable);
    listed.sort_by_key(|step| step.offset);
    for step in listed {
        write_step(output, step.time, &describe_step(step, &span.span))?;
    }
    rest.sort_by_key(|step| &step.state);
    for alike in rest.chunk_by(|a, b| a.state == b.state) {
        let time = alike.iter().fold(0_u64, |sum, step| sum.saturating_add(step.time));
        if time >= span.duration / 50 {
            let mut text = format!(
                "{} in {}",
                describe_state(&alike[0].state),
                counted(alike.len() as u64, "other place")
            );
            text.extend(chain(common_callers(alike), &span.span).map(|chain| format!(", under {chain}")));
            write_step(output, time, &text)?;
        }
    }
    Ok(())
}

/// The outer frames that all the steps with callers have.
fn common_callers<'a>(steps: &[&'a StoryStep<'a>]) -> &'a [WaitFrame] {
    let stacks = steps.iter().map(|step| &step.stack[..]).filter(|stack| stack.len() > 1);
    let common = |a: &'a [WaitFrame], b: &'a [WaitFrame]| {
        let shared = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a.function == b.function).count();
        &a[a.len() - shared..]
    };
    stacks.reduce(common).unwrap_or_default()
}

fn write_step(output: &mut Output, time: u64, text: &str) -> io::Result<()> {
    output.paragraph(&format!("{:9}{:>7} ", "", duration(time)), text)
}

fn describe_step(step: &StoryStep, span: &str) -> String {
    let mut text = describe_state(&step.state).to_owned();
    match &step.stack[..] {
        [only] if only.function == NO_STACK_FOR_CPU => {}
        stack => text.extend(chain(stack, span).map(|chain| format!(" in {chain}"))),
    }
    text.extend(step.stack.get(step.site).and_then(line_of).map(|line| format!(" ({line})")));
    text.extend(step.wait_object.as_ref().map(|object| format!(", on {object}")));
    // The waker may be only a fellow waiter, who passed the lock on.
    match (&step.held_up_by, &step.waker) {
        (Some(holder), _) => text += &format!(", held up by {}", describe_holder(holder)),
        (None, Some(waker)) => text += &format!(", woken by {waker}"),
        (None, None) => {}
    }
    text
}

fn describe_holder(HeldUpBy { thread, stack, site }: &HeldUpBy) -> String {
    let mut text = format!("{} ({})", thread.thread, thread.tid);
    text.extend(
        chain(&stack[..stack.len().min(site + HOLDERS_FRAMES)], "").map(|chain| format!(" in {chain}")),
    );
    text.extend(stack.get(*site).and_then(line_of).map(|line| format!(" ({line})")));
    text
}

/// The holder of the most time, among the steps of these spans that belong to the cause.
fn holder_of<'a>(cause: &SlowCause, spans: &[&SlowSpan<'a>]) -> Option<HeldUpBy<'a>> {
    let is_of_cause = |step: &&StoryStep| {
        let mut pairs = cause.stack.iter().rev().zip(step.stack.iter().rev());
        step.state == cause.state
            && step.stack.len() >= cause.stack.len()
            && pairs.all(|(a, b)| a.function == b.function)
    };
    let (mut times, mut whole) = (BTreeMap::<_, (f64, &HeldUpBy)>::new(), 0.0);
    for step in spans.iter().flat_map(|span| &span.story).filter(is_of_cause) {
        whole += step.time as f64;
        if let Some(holder) = &step.held_up_by {
            times.entry(holder.stack.get(holder.site)).or_insert((0.0, holder)).0 += step.time as f64;
        }
    }
    times.into_values().find(|(time, _)| 2.0 * time > whole).map(|(_, holder)| holder.clone())
}
