//! The kernel's running totals, which anyone may read. Each round writes how much they have grown.

use std::fs::read_to_string;
use std::path::Path;

use farprof_sys::clock::{self, SECOND};
use farprof_sys::procfs;
use farprof_wire::system::*;
use farprof_wire::{Frame, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use super::{Figure, ROUND, series};
use crate::budget::overhead::Chore;
use crate::sink::Sink;
use crate::source::{Context, End, Setup, Source};
use crate::subject::groups_under;

const MICROSECOND: u64 = 1000;
/// Version 1's hierarchy for CPU time, then the places of version 2's.
const CGROUP_ROOTS: [&str; 3] = ["/sys/fs/cgroup/cpu", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

/// A metric, a CPU, and perhaps a label.
type Counter = (&'static str, u32, Option<(&'static str, String)>);
type Reading = Vec<(Counter, u64)>;

fn read(path: impl AsRef<Path>) -> String {
    read_to_string(path).unwrap_or_default()
}

/// The number on the line that starts with this word.
fn number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// The nanoseconds in which at least one task stalled, from a file of pressure stall information.
fn stalled(text: &str) -> Option<u64> {
    let (_, total) = text.lines().find(|line| line.starts_with("some "))?.rsplit_once("total=")?;
    total.parse::<u64>().ok().map(|microseconds| microseconds * MICROSECOND)
}

/// From /proc/stat: each CPU with its nanoseconds busy, in hard and in soft interrupts, and stolen.
fn cpu_times(stat: &str) -> impl Iterator<Item = (u32, [u64; 4])> {
    let tick = SECOND / rustix::param::clock_ticks_per_second();
    stat.lines().filter_map(move |line| {
        let mut words = line.strip_prefix("cpu")?.split(' ');
        let cpu = words.next()?.parse().ok()?;
        let [user, nice, system, _idle, _io_wait, hard, soft, steal] =
            std::array::from_fn(|_| words.next().and_then(|word| word.parse().ok()).unwrap_or(0) * tick);
        Some((cpu, [user + nice + system + hard + soft, hard, soft, steal]))
    })
}

/// Of all CPUs since the machine started.
pub fn busy_time() -> u64 {
    cpu_times(&read("/proc/stat")).map(|(_, [busy, ..])| busy).sum()
}

/// From /proc/interrupts or /proc/softirqs, which have a column for each CPU.
fn interrupt_counts(text: &str, are_soft: bool) -> Reading {
    let heading = text.lines().next().unwrap_or_default().split_whitespace();
    let cpus: Vec<u32> = heading.filter_map(|word| word.strip_prefix("CPU")?.parse().ok()).collect();
    let mut reading = Vec::new();
    for (id, rest) in text.lines().skip(1).filter_map(|line| line.trim_start().split_once(':')) {
        let words: Vec<_> = rest.split_whitespace().collect();
        let name = match words.get(cpus.len()..) {
            Some(_) if are_soft => format!("softirq {id}"),
            Some([.., handler]) if id.parse::<u32>().is_ok() => format!("irq {id} {handler}"),
            Some(description @ [_, ..]) => description.join(" "),
            // Errors are counted for the whole machine.
            _ => continue,
        };
        let counts = cpus
            .iter()
            .zip(words)
            .filter_map(|(cpu, word)| Some((*cpu, word.parse().ok().filter(|count| *count > 0)?)));
        reading.extend(
            counts.map(|(cpu, count)| ((INTERRUPT_COUNT, cpu, Some((INTERRUPT, name.clone()))), count)),
        );
    }
    reading
}

fn read_cgroups(reading: &mut Reading) {
    for root in CGROUP_ROOTS.map(Path::new).into_iter().filter(|root| root.join("cgroup.procs").exists()) {
        for group in groups_under(root).into_iter().skip(1) {
            let path = format!("/{}", group.strip_prefix(root).unwrap_or(&group).display());
            let stat = read(group.join("cpu.stat"));
            let throttled = number(&stat, "throttled_usec").map(|time| time * MICROSECOND);
            // A group's stalls include those of the groups below it, so only those with processes are read.
            let has_processes = || read(group.join("cgroup.subtree_control")).trim().is_empty();
            let stall =
                stalled(&read(group.join("memory.pressure"))).filter(|time| *time > 0 && has_processes());
            let totals =
                [(THROTTLED_TIME, throttled.or(number(&stat, "throttled_time"))), (CGROUP_STALL_TIME, stall)];
            for (metric, total) in totals {
                reading
                    .extend(total.map(|total| ((metric, UNKNOWN_CPU, Some((CGROUP, path.clone()))), total)));
            }
        }
    }
}

pub struct Counters {
    /// Whether to give interrupts too, since no tracepoint does.
    with_interrupts: bool,
    /// Empty means all.
    cpus: Vec<u32>,
    last: FxHashMap<Counter, u64>,
    frames: FxHashMap<&'static str, Frame>,
    machine: ThreadId,
    paused: bool,
    last_round: u64,
    next_round: u64,
}

impl Counters {
    pub fn start(
        machine: ThreadId,
        with_interrupts: bool,
        Setup { plan, sink, paused, .. }: &mut Setup,
    ) -> Self {
        let (cpus, (last, frames, last_round, next_round)) = (plan.cpus.clone(), Default::default());
        let mut counters =
            Self { with_interrupts, cpus, last, frames, machine, paused: true, last_round, next_round };
        counters.end_round(sink);
        counters.paused = *paused;
        if !counters.last.contains_key(&(MEMORY_STALL_TIME, UNKNOWN_CPU, None)) {
            sink.explain(
                "Stalls for memory are not timed: that needs a kernel with CONFIG_PSI, booted with psi=1."
                    .into(),
            );
        }
        counters
    }

    fn read(&self) -> Reading {
        let mut reading = Vec::new();
        for (cpu, [busy, hard, soft, steal]) in cpu_times(&read("/proc/stat")) {
            reading.extend([((BUSY_TIME, cpu, None), busy), ((STEAL_TIME, cpu, None), steal)]);
            let kinds = [("[hard interrupts]", hard), ("[soft interrupts]", soft)].into_iter();
            let kinds =
                kinds.map(|(name, time)| ((INTERRUPT_TIME, cpu, Some((INTERRUPT, name.to_owned()))), time));
            reading.extend(kinds.filter(|_| self.with_interrupts));
        }
        if self.with_interrupts {
            reading.extend(interrupt_counts(&read("/proc/interrupts"), false));
            reading.extend(interrupt_counts(&read("/proc/softirqs"), true));
        }
        reading.retain(|((_, cpu, _), _)| self.cpus.is_empty() || self.cpus.contains(cpu));

        let memory = procfs::read_text("/proc/vmstat").unwrap_or_default();
        let pages = |keys: [&str; 2]| Some(number(&memory, keys[0])? + number(&memory, keys[1])?);
        // Only the first pair, from Linux 5.8, includes what a cgroup's limit reclaims.
        let reclaimed =
            pages(["pgsteal_anon", "pgsteal_file"]).or(pages(["pgsteal_kswapd", "pgsteal_direct"]));
        let reclaimed = reclaimed.map(|pages| pages * rustix::param::page_size() as u64);
        for (metric, total) in
            [(MEMORY_STALL_TIME, stalled(&read("/proc/pressure/memory"))), (RECLAIMED_BYTES, reclaimed)]
        {
            reading.extend(total.map(|total| ((metric, UNKNOWN_CPU, None), total)));
        }
        read_cgroups(&mut reading);
        reading
    }

    fn end_round(&mut self, sink: &mut Sink) {
        let (began, used, reading) = (sink.now(), clock::own_thread_cpu(), self.read());
        let since = std::mem::replace(&mut self.last_round, began);
        for (counter @ (metric, cpu, label), total) in &reading {
            // One that is new has started from zero.
            let growth = total.saturating_sub(self.last.get(counter).copied().unwrap_or(0));
            // The first row may be zero, so that the result says that the metric was measured.
            if self.paused || growth == 0 && self.frames.contains_key(metric) {
                continue;
            }
            let (unit, frame) = describe(metric);
            let frame = *self.frames.entry(metric).or_insert_with(|| sink.marker(frame));
            let (series, label) =
                (series(&[(metric, unit)], sink), label.as_ref().map(|(key, value)| (*key, &**value)));
            Figure { series, frame, thread: self.machine, cpu: *cpu, label }.spread(
                since..began,
                growth,
                sink,
            );
        }
        self.last = reading.into_iter().collect();
        self.next_round = began
            + Chore::RESIDENT_SIZE.interval_after(clock::own_thread_cpu() - used).clamp(ROUND, 2 * SECOND);
    }
}

/// A metric's unit, and the frame of its rows.
fn describe(metric: &str) -> (Unit, &'static str) {
    match metric {
        BUSY_TIME => (Unit::Nanoseconds, "[busy]"),
        STEAL_TIME => (Unit::Nanoseconds, "[stolen]"),
        THROTTLED_TIME => (Unit::Nanoseconds, "[throttled]"),
        INTERRUPT_TIME => (Unit::Nanoseconds, "[interrupt]"),
        INTERRUPT_COUNT => (Unit::Count, "[interrupt]"),
        RECLAIMED_BYTES => (Unit::Bytes, "[reclaim]"),
        _ => (Unit::Nanoseconds, "[stalled for memory]"),
    }
}

impl Source for Counters {
    fn deadline(&self) -> u64 {
        self.next_round
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_round {
            self.end_round(cx.sink);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.end_round(cx.sink);
        self.paused = paused;
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.end_round(cx.sink);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steal_is_the_eighth_column_and_no_part_of_busy_time() {
        let stat = "cpu  9 9 9 9 9 9 9 9\ncpu3 1 2 3 400 500 6 7 80 1 0\nintr 5 5\n";
        let ticks = |(cpu, times): (u32, [u64; 4])| {
            (cpu, times.map(|time| time * rustix::param::clock_ticks_per_second() / SECOND))
        };
        assert_eq!(cpu_times(stat).map(ticks).collect::<Vec<_>>(), [(3, [19, 6, 7, 80])]);
    }

    #[test]
    fn interrupts_are_named_and_cpus_may_have_holes() {
        let text = "     CPU0  CPU2\n 24:  5  0  PCI-MSI 1-edge  eth0\nLOC:  0  7  Local timer interrupts\nERR:  3\n";
        let counts: Vec<_> = interrupt_counts(text, false)
            .into_iter()
            .map(|((_, cpu, label), count)| (cpu, label.unwrap().1, count))
            .collect();
        assert_eq!(counts, [(0, "irq 24 eth0".to_owned(), 5), (2, "Local timer interrupts".to_owned(), 7)]);
    }
}
