//! Works out the figures of `performance-snapshot`. One that cannot be had gives the reason, and never a
//! zero.

use farprof_wire::collector::Usage;
use farprof_wire::metrics;
use farprof_wire::{Counter, measures};

use super::census::Totals;
use super::groups::{ENERGY, SLOT_EVENTS, TOP_DOWN};

/// With fewer scans than this, threads' states say little.
const MIN_SCANS: u32 = 5;

pub type Figure = Result<f64, String>;

pub struct Evidence<'a> {
    /// Less the pauses.
    pub elapsed_ns: u64,
    pub cpus: usize,
    pub whole_system: bool,
    /// The kernel's account of a launched program, where it covers just the recording.
    pub reaped: Option<Usage>,
    pub census: &'a Totals,
    /// An event's count. `None` if the target does not list it.
    pub count: &'a dyn Fn(&str) -> Option<Figure>,
    /// Why the target has no hardware events at all, if so.
    pub no_hardware: Option<&'a str>,
}

fn ratio(part: &Figure, whole: &Figure, scale: f64) -> Figure {
    match (part.clone()?, whole.clone()?) {
        (_, 0.0) => Err("the subject did nothing to measure it by".to_owned()),
        (part, whole) => Ok(scale * part / whole),
    }
}

impl Evidence<'_> {
    fn event(&self, name: &str, unlisted: &str) -> Figure {
        (self.count)(name).unwrap_or_else(|| Err(self.no_hardware.unwrap_or(unlisted).to_owned()))
    }

    /// The best of three sources: /proc misses what ends between two scans.
    fn software(&self, event: &str, of: fn(&Usage) -> u64) -> f64 {
        let counted = || (self.count)(event)?.ok().filter(|_| !self.whole_system);
        self.reaped.map(|usage| of(&usage) as f64).or_else(counted).unwrap_or(of(&self.census.usage) as f64)
    }

    /// What has a count that adds up over time, under the names of its metrics.
    pub fn sums(&self) -> [(&'static str, f64); 3] {
        [
            (metrics::CPU_TIME, self.software("task-clock", Usage::cpu_ns)),
            (
                metrics::PAGE_FAULTS,
                self.software("page-faults", |usage| usage.minor_faults + usage.major_faults),
            ),
            ("context-switches", self.software("context-switches", |usage| usage.switches)),
        ]
    }

    /// The shares of pipeline slots that retired, were wasted, and stalled in the front and back ends.
    fn top_down(&self) -> Result<[f64; 4], String> {
        let all = |names: &[&str]| {
            let counts =
                names.iter().map(|name| self.event(name, "the target's kernel lists no top-down events"));
            counts.collect::<Result<Vec<f64>, _>>()
        };
        let slots = if (self.count)(SLOT_EVENTS[0]).is_some() {
            let [total, issued, retired, fetch, recovery] = all(&SLOT_EVENTS)?.try_into().unwrap_or_default();
            let wasted = (issued - retired + recovery).max(0.0);
            [retired, wasted, fetch, (total - retired - wasted - fetch).max(0.0)]
        } else {
            all(&TOP_DOWN)?.try_into().unwrap_or_default()
        };
        let percent = ratio(&Ok(1.0), &Ok(slots.iter().sum()), 100.0)?;
        Ok(slots.map(|slots| slots * percent))
    }

    pub fn figures(&self) -> Vec<Counter> {
        let [cpu, faults, switches] = self.sums().map(|(_, sum)| Ok(sum));
        let (usage, elapsed) = (self.reaped.unwrap_or(self.census.usage), Ok(self.elapsed_ns as f64));
        let generic = |name| self.event(name, "the target does not have the event");
        let (cycles, instructions) = (generic("cycles"), generic("instructions"));
        let top_down = self.top_down();
        let share = |place: usize| top_down.clone().map(|shares| shares[place]);
        let watched = |figure: Figure| match self.census.scans {
            ..MIN_SCANS if !self.whole_system => Err("the run was too short to watch its threads".to_owned()),
            _ => figure,
        };
        let cpu_wait = self.census.cpu_wait_ns.map(|time| time as f64);
        let no_wait = if self.whole_system {
            "it is kept by thread"
        } else {
            "the target's kernel keeps no such account"
        };
        let energy = |name| {
            let unlisted = || Err("the target's kernel lists no RAPL counter for it".to_owned());
            (self.count)(name).unwrap_or_else(unlisted)
        };
        let figures = [
            (measures::CPU_TIME, "ns", cpu.clone()),
            (measures::BUSY_CPUS, "", ratio(&cpu, &elapsed, 1.0)),
            (measures::UTILISATION, "%", ratio(&cpu, &elapsed, 100.0 / self.cpus as f64)),
            (
                measures::KERNEL_SHARE,
                "%",
                ratio(&Ok(usage.system_ns as f64), &Ok(usage.cpu_ns() as f64), 100.0),
            ),
            ("cycles", "", cycles.clone()),
            ("instructions", "", instructions.clone()),
            (measures::IPC, "", ratio(&instructions, &cycles, 1.0)),
            (
                measures::CACHE_MISS_RATE,
                "%",
                ratio(&generic("cache-misses"), &generic("cache-references"), 100.0),
            ),
            (measures::BRANCH_MISS_RATE, "%", ratio(&generic("branch-misses"), &generic("branches"), 100.0)),
            ("retiring", "%", share(0)),
            (measures::BAD_SPECULATION, "%", share(1)),
            (measures::FRONT_END, "%", share(2)),
            (measures::BACK_END, "%", share(3)),
            (measures::PAGE_FAULTS, "", faults),
            (measures::MAJOR_FAULTS, "", Ok(usage.major_faults as f64)),
            (measures::SWITCHES, "", switches),
            (measures::IO_WAIT, "ns", watched(Ok(self.census.io_wait_ns as f64))),
            (measures::CPU_WAIT, "ns", watched(cpu_wait.ok_or(no_wait.to_owned()))),
            (measures::PEAK_MEMORY, "bytes", Ok(usage.peak_bytes.max(self.census.usage.peak_bytes) as f64)),
            ("package energy", "J", energy(ENERGY[0])),
            ("DRAM energy", "J", energy(ENERGY[1])),
        ];
        figures
            .map(|(name, unit, value)| Counter { name: name.to_owned(), unit: unit.to_owned(), value })
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(counts: &[(&str, f64)], name: &str) -> Figure {
        let count = |name: &str| counts.iter().find(|count| count.0 == name).map(|count| Ok(count.1));
        let evidence = Evidence {
            elapsed_ns: 1000,
            cpus: 4,
            whole_system: false,
            reaped: None,
            census: &Totals::default(),
            count: &count,
            no_hardware: None,
        };
        evidence.figures().into_iter().find(|figure| figure.name == name).unwrap().value
    }

    #[test]
    fn both_sets_of_top_down_events_give_the_four_shares() {
        let newer: Vec<_> = TOP_DOWN.into_iter().zip([400.0, 150.0, 200.0, 250.0]).collect();
        let older: Vec<_> = SLOT_EVENTS.into_iter().zip([1000.0, 500.0, 400.0, 200.0, 50.0]).collect();
        for counts in [newer, older] {
            let names = ["retiring", measures::BAD_SPECULATION, measures::FRONT_END, measures::BACK_END];
            assert_eq!(names.map(|name| figure(&counts, name).unwrap().round()), [40.0, 15.0, 20.0, 25.0]);
        }
    }

    #[test]
    fn a_ratio_needs_both_of_its_counts() {
        let counts =
            [("task-clock", 2000.0), ("cycles", 800.0), ("instructions", 1200.0), ("cache-misses", 5.0)];
        assert_eq!(figure(&counts, measures::IPC), Ok(1.5));
        assert_eq!(figure(&counts, measures::UTILISATION), Ok(50.0));
        for name in [measures::CACHE_MISS_RATE, measures::BACK_END, measures::IO_WAIT, "package energy"] {
            assert!(figure(&counts, name).is_err(), "{name}");
        }
    }
}
