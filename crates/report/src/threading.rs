//! The part of the summary that only a result with waits has.

use std::collections::BTreeMap;
use std::io;

use farprof_profile::{AwaitSite, Concurrency, Holder, Key, Profile, Query, WaitSite};
use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::threading::{AWAIT_TIME, WAIT_KIND, WAIT_TIME};
use serde::Serialize;

use crate::holders::write_holders;
use crate::text::{Grid, shorten};
use crate::units::{count, percent};
use crate::waits::{duration, line_of};
use crate::{Output, Result};

const LISTED_SITES: usize = 5;
const LISTED_IDLE_SITES: usize = 3;
const LISTED_HOLDERS: usize = 4;
const HISTOGRAM_ROWS: usize = 8;
const BAR_WIDTH: f64 = 30.0;
const NAME_WIDTH: usize = 60;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Threading {
    wait_time: u64,
    wait_time_by_kind: BTreeMap<String, u64>,
    /// Of short waits, whose stacks are those of others like them.
    wait_time_with_estimated_stack: u64,
    /// Of waits that are not for a CPU.
    wait_time_with_no_stack: u64,
    /// Of the waits that are known to have delayed work.
    delay_time: u64,
    /// Those that delayed work come first.
    wait_sites: Vec<WaitSite>,
    #[serde(serialize_with = "serialize_holders")]
    holders: Vec<Holder>,
    await_time: u64,
    await_sites: Vec<AwaitSite>,
    #[serde(flatten)]
    concurrency: Concurrency,
}

fn serialize_holders<S: serde::Serializer>(holders: &[Holder], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(holders.iter().take(2 * LISTED_HOLDERS))
}

fn is_delay(site: &WaitSite) -> bool {
    site.idle == Some(false)
}

pub(crate) fn has_kinds_of_waits(profile: &Profile) -> bool {
    profile.has_waits() && profile.keys().contains(&WAIT_KIND)
}

/// Waits have a part of their own, so the rest of a summary is of CPU time, unless a metric is asked for.
pub(crate) fn cpu_time_first(profile: &Profile, query: &Query) -> Query {
    let mut query = query.clone();
    if query.metrics.is_empty() && profile.keys().contains(&WAIT_KIND) {
        query.metrics = profile.metrics.iter().map(|metric| metric.name.clone()).collect();
        query.metrics.sort_by_key(|name| !matches!(&**name, CPU_TIME | SAMPLES));
    }
    query
}

impl Threading {
    pub fn of(profile: &Profile, query: &Query) -> Result<Option<Self>> {
        // Regions and ranks tell exactly what this part would guess at.
        if !has_kinds_of_waits(profile) || profile.has_hpc() {
            return Ok(None);
        }
        let waits = &Query { limit: None, sort: None, ..profile.waits_query(query)? };
        let kinds = profile.table_by(waits, vec![Key::named(WAIT_KIND)])?;
        let (mut wait_sites, others): (Vec<_>, Vec<_>) =
            profile.wait_sites(waits)?.into_iter().partition(is_delay);
        let delay_time = wait_sites.iter().fold(0, |sum: u64, site| sum.saturating_add(site.wait_time));
        let (wait_time_with_estimated_stack, wait_time_with_no_stack) = profile.doubted_wait_time(waits)?;
        wait_sites.truncate(LISTED_SITES);
        let room = LISTED_IDLE_SITES.max(LISTED_SITES + 1 - wait_sites.len());
        wait_sites.extend(others.into_iter().take(room));
        let mut await_sites = profile.await_sites(waits)?;
        let await_time = await_sites.iter().fold(0, |sum: u64, site| sum.saturating_add(site.await_time));
        await_sites.truncate(LISTED_SITES);
        Ok(Some(Self {
            await_time,
            await_sites,
            wait_time: kinds.totals[0],
            wait_time_by_kind: kinds
                .rows
                .iter()
                .filter(|row| row.weights[0].own > 0)
                .map(|row| (row.keys[0].to_string(), row.weights[0].own))
                .collect(),
            wait_time_with_estimated_stack,
            wait_time_with_no_stack,
            delay_time,
            wait_sites,
            holders: profile.holders(waits)?,
            concurrency: profile.concurrency(query)?,
        }))
    }

    /// What leads the summary: the waits that delayed work, and who held them up.
    pub fn write_delays(&self, output: &mut Output) -> io::Result<()> {
        let delays: Vec<_> = self.wait_sites.iter().filter(|site| is_delay(site)).collect();
        write_sites("Work waits in", &delays, self.delay_time, output)?;
        write_holders(&self.holders, LISTED_HOLDERS, output)?;
        if self.await_sites.is_empty() {
            return Ok(());
        }
        let names = ["Tasks await in", "Line"].map(str::to_owned).to_vec();
        let mut grid = Grid::new([AWAIT_TIME, "%"].map(str::to_owned).to_vec(), names);
        for AwaitSite { frame, await_time } in &self.await_sites {
            let numbers = vec![duration(*await_time), percent(*await_time, self.await_time)];
            grid.push(numbers, vec![frame.function.clone(), line_of(frame).unwrap_or_default()]);
        }
        writeln!(output.out)?;
        grid.write(output)
    }

    pub fn write(&self, output: &mut Output) -> io::Result<()> {
        self.write_waits(output)?;
        self.write_histogram(output)?;
        let Concurrency { serial_phases, imbalance, openmp_runtime_time, .. } = &self.concurrency;
        let seconds = |time: u64| time as f64 / 1e9;
        for phase in serial_phases {
            let (window, function) = (phase.window, shorten(&phase.function, NAME_WIDTH));
            let (length, begin, end) =
                (duration(window.length()), seconds(window.begin), seconds(window.end));
            output.paragraph(
                "Serial",
                &format!("{length} on one CPU, mostly in {function}: --metric cpu-time --time-filter {begin:.2}:{end:.2}"),
            )?;
        }
        if let Some(found) = imbalance {
            let (function, slowest, mean) =
                (shorten(&found.function, NAME_WIDTH), duration(found.slowest), duration(found.mean));
            let text = format!(
                "{function} ran for {slowest} in thread {}, against a mean of {mean} in {} threads. An even split could save {}.",
                found.slowest_tid,
                found.threads,
                duration(found.saving)
            );
            output.paragraph("Imbalance", &text)?;
        }
        if *openmp_runtime_time > 0 {
            let text = format!(
                "{} of CPU time is in the OpenMP runtime. A thread that spins there counts as busy.",
                duration(*openmp_runtime_time)
            );
            output.paragraph("OpenMP", &text)?;
        }
        Ok(())
    }

    fn write_waits(&self, output: &mut Output) -> io::Result<()> {
        if self.wait_sites.is_empty() {
            return Ok(());
        }
        let others: Vec<_> = self.wait_sites.iter().filter(|site| !is_delay(site)).collect();
        // An older result does not say which waits are idle.
        let heading = if others.iter().any(|site| site.idle.is_some()) { "Idle in" } else { "Waits in" };
        write_sites(heading, &others, self.wait_time.saturating_sub(self.delay_time), output)?;
        let mut kinds: Vec<_> = self.wait_time_by_kind.iter().collect();
        kinds.sort_by_key(|(_, time)| std::cmp::Reverse(**time));
        let kinds: Vec<_> =
            kinds.iter().map(|(kind, time)| format!("{} {kind}", percent(**time, self.wait_time))).collect();
        output.paragraph("Waiting", &kinds.join(", "))?;
        let doubts = [
            (
                self.wait_time_with_estimated_stack,
                "is in short waits whose stacks are estimated from a sample of them",
            ),
            (self.wait_time_with_no_stack, "is in waits whose callers are not known"),
        ];
        let doubts = doubts.iter().filter(|(time, _)| *time > self.wait_time / 100);
        let doubts: Vec<_> =
            doubts.map(|(time, doubt)| format!("{} {doubt}", percent(*time, self.wait_time))).collect();
        output.paragraph("Of that", &doubts.join("; "))
    }

    fn write_histogram(&self, output: &mut Output) -> io::Result<()> {
        let elapsed = &self.concurrency.elapsed_by_busy_cpus;
        let sum = |times: &[u64]| times.iter().fold(0_u64, |sum, time| sum.saturating_add(*time));
        let (whole, (busy, cpus)) = (sum(elapsed), self.concurrency.mean_busy_cpus());
        if whole == 0 {
            return Ok(());
        }
        let mut title = format!("Busy CPUs: {busy:.2} of {cpus} on average");
        title.extend(self.concurrency.averaged_over.map(|span| format!(", in spans of {}", duration(span))));
        let mut grid = Grid::new(["Elapsed", "%", "CPUs"].map(str::to_owned).to_vec(), vec![title]);
        let highest = elapsed.iter().rposition(|time| *time > 0).unwrap_or(0).max(1);
        // None and one always have rows of their own.
        let step = (highest - 1).div_ceil(HISTOGRAM_ROWS - 2).max(1);
        for (first, last) in [(0, 0), (1, 1)]
            .into_iter()
            .chain((2..=highest).step_by(step).map(|first| (first, highest.min(first + step - 1))))
        {
            let time = sum(&elapsed[first..=last]);
            let levels = if first == last { first.to_string() } else { format!("{first}-{last}") };
            let bar = "█".repeat((BAR_WIDTH * time as f64 / whole as f64).round() as usize);
            grid.push(vec![duration(time), percent(time, whole), levels], vec![bar]);
        }
        writeln!(output.out)?;
        grid.write(output)
    }
}

fn write_sites(heading: &str, sites: &[&WaitSite], total: u64, output: &mut Output) -> io::Result<()> {
    if sites.is_empty() {
        return Ok(());
    }
    let names = [heading, "Kind", "Line"].map(str::to_owned).to_vec();
    let mut grid = Grid::new([WAIT_TIME, "%", "Waits"].map(str::to_owned).to_vec(), names);
    for site in sites {
        let numbers = vec![duration(site.wait_time), percent(site.wait_time, total), count(site.wait_count)];
        grid.push(
            numbers,
            vec![
                site.frame.function.clone(),
                site.wait_kind.to_string(),
                line_of(&site.frame).unwrap_or_default(),
            ],
        );
    }
    writeln!(output.out)?;
    grid.write(output)
}
