//! The summary's part for the whole machine: who used each CPU, and what else took time from it.

use farprof_profile::{AllocationSite, Key, Place, Profile, Query, Summary, Value};
use farprof_wire::Unit;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::system::*;
use serde::Serialize;

use crate::figures::{Figures, only, write_sites};
use crate::text::Grid;
use crate::timeline::bars;
use crate::units::{percent, quantity};
use crate::{Output, Result};

const LISTED_CPUS: usize = 16;
const LISTED: usize = 5;
const BINS: usize = 30;
/// A disturbance is named once it takes one part in this many of the time.
const NOTABLE: u64 = 100;
/// Parts of the names of the kernel's functions that take a lock, or trace that.
const LOCKING: [&str; 11] = [
    "_spin_",
    "mutex_lock",
    "rwsem_",
    "down_read",
    "down_write",
    "__down",
    "_read_lock",
    "_write_lock",
    "contention_",
    "rt_mutex",
    "rtlock_",
];

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct System<'a> {
    /// What took a notable share of the time from programs, in words.
    findings: Vec<String>,
    cpus: Figures,
    processes: Figures,
    cgroups: Figures,
    interrupts: Figures,
    kernel_locks: Figures,
    lock_sites: Vec<AllocationSite<'a>>,
    #[serde(skip)]
    busy_over_time: Vec<(Value, String)>,
    #[serde(skip)]
    elapsed: u64,
}

fn is_locking(place: &Place) -> bool {
    LOCKING.iter().any(|part| place.function.contains(part))
}

impl<'a> System<'a> {
    pub fn of(profile: &'a Profile, query: &Query, summary: &Summary) -> Result<Option<Self>> {
        if profile.metric(BUSY_TIME).is_none() {
            return Ok(None);
        }
        let by = |keys: &[&str], metrics: &[&str]| Figures::of(profile, query, keys, metrics);
        let elapsed = summary.window.length().saturating_sub(summary.paused).max(1);
        // The CPUs of several hosts share their numbers.
        let elapsed = elapsed.saturating_mul(profile.host_count().max(1) as u64);
        let by_cpu = Query { group_by: vec![Key::Cpu], limit: Some(0), ..only(query, &[BUSY_TIME]) };
        let timeline = profile.timeline(&by_cpu, (elapsed / 200_000_000).clamp(1, BINS as u64) as usize)?;
        let full = timeline.bin_ns.saturating_mul(profile.host_count().max(1) as u64);
        let lanes = timeline
            .lanes
            .into_iter()
            .filter_map(|lane| Some((lane.keys.first()?.clone(), bars(lane.bins, full))));
        let mut lock_sites = match profile.metric(LOCK_TIME) {
            Some(_) => profile.sites_outside(&only(query, &[LOCK_TIME]), is_locking)?,
            None => Vec::new(),
        };
        lock_sites.truncate(LISTED);
        let mut system = Self {
            findings: Vec::new(),
            cpus: by(&["cpu"], &[BUSY_TIME, INTERRUPT_TIME, STEAL_TIME, LOCK_TIME])?
                .keep_leading(LISTED_CPUS),
            processes: by(&["process", "pid"], &[CPU_TIME])?.keep_leading(LISTED),
            cgroups: by(&[CGROUP], &[CPU_TIME, THROTTLED_TIME, CGROUP_STALL_TIME])?.keep_leading(LISTED),
            interrupts: by(&[INTERRUPT], &[INTERRUPT_TIME, INTERRUPT_COUNT])?.keep_leading(LISTED),
            kernel_locks: by(&[KERNEL_LOCK], &[LOCK_TIME, LOCK_COUNT])?,
            lock_sites,
            busy_over_time: lanes.collect(),
            elapsed,
        };
        system.cpus.rows.sort();
        system.findings = system.find(&by(&["host"], &[MEMORY_STALL_TIME, RECLAIMED_BYTES])?);
        Ok(Some(system))
    }

    fn find(&self, memory: &Figures) -> Vec<String> {
        let is_notable = |time: u64| time > self.elapsed / NOTABLE;
        let worst = |figures: &Figures, metric| {
            let times = figures
                .rows
                .iter()
                .map(|(keys, values)| (figures.value(values, metric), keys[0].to_string()));
            times.max().filter(|(time, _)| is_notable(*time))
        };
        let (share, duration) =
            (|time| percent(time, self.elapsed), |time| quantity(Unit::Nanoseconds, time));
        let (stalled, reclaimed) = (memory.total(MEMORY_STALL_TIME), memory.total(RECLAIMED_BYTES));
        let findings = [
            worst(&self.cpus, STEAL_TIME)
                .map(|(time, cpu)| format!("The hypervisor stole {} of CPU {cpu}.", share(time))),
            worst(&self.cgroups, THROTTLED_TIME).map(|(time, group)| {
                format!("The cgroup {group} was throttled for {} by its CPU limit.", duration(time))
            }),
            worst(&self.cpus, INTERRUPT_TIME)
                .map(|(time, cpu)| format!("Interrupts took {} of CPU {cpu}.", share(time))),
            is_notable(stalled)
                .then(|| format!("Some task stalled for memory during {} of the time.", share(stalled))),
            worst(&self.cgroups, CGROUP_STALL_TIME).map(|(time, group)| {
                format!("The cgroup {group} stalled for memory for {}.", duration(time))
            }),
            (reclaimed > 0)
                .then(|| format!("The kernel reclaimed {} of memory.", quantity(Unit::Bytes, reclaimed))),
            self.lock_sites.first().filter(|site| is_notable(site.weight.own)).map(|site| {
                format!(
                    "Threads waited {} for a kernel lock in {}.",
                    duration(site.weight.own),
                    site.function
                )
            }),
        ];
        findings.into_iter().flatten().collect()
    }

    pub fn write(&self, output: &mut Output) -> Result<()> {
        self.findings.iter().try_for_each(|finding| output.paragraph("Found", finding))?;
        let headings = ["CPU", "Busy", "Interrupts", "Stolen"].map(str::to_owned).to_vec();
        let mut grid = Grid::new(headings, vec!["Busy over time".to_owned()]);
        for (keys, values) in &self.cpus.rows {
            let share = |metric| percent(self.cpus.value(values, metric).min(self.elapsed), self.elapsed);
            let lane = self.busy_over_time.iter().find(|lane| lane.0 == keys[0]).map(|lane| lane.1.clone());
            let numbers =
                vec![keys[0].to_string(), share(BUSY_TIME), share(INTERRUPT_TIME), share(STEAL_TIME)];
            grid.push(numbers, vec![lane.unwrap_or_default()]);
        }
        writeln!(output.out)?;
        grid.write(output)?;
        self.processes.write(output, &["Process", "Pid"])?;
        self.cgroups.write(output, &["Cgroup"])?;
        self.interrupts.write(output, &["Interrupt"])?;
        let waited = self.kernel_locks.total(LOCK_TIME);
        write_sites(output, [LOCK_TIME, "Kernel lock taken in"], Unit::Nanoseconds, waited, &self.lock_sites)
    }
}
