//! How well a program used the CPUs: how many were busy, when only one was, and how evenly its
//! threads shared their work.

use std::cmp::Reverse;

use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::BUSY_CPUS;
use serde::Serialize;

use crate::imbalance::waits_of;
use crate::waits::is_openmp_runtime;
use crate::{Imbalance, Key, Profile, Query, Result, Timeline, Window};

/// Enough samples to tell one busy CPU from two.
const MIN_BIN_NS: u64 = 20_000_000;
const MAX_BINS: u64 = 2000;
/// Each thread gets this many bins at most, and there can be thousands of threads.
const OVERLAP_BINS: usize = 200;
const SERIAL_CPUS: std::ops::Range<f64> = 0.6..1.25;
const LISTED_PHASES: usize = 3;
/// Less than this share of the run is not worth pointing out.
const NOTABLE_SHARE: f64 = 0.05;
/// More CPUs than Linux supports.
const MAX_LEVEL: usize = 1 << 13;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Concurrency {
    /// The elapsed time with no CPU busy, with one, and so on. The times of several hosts add up.
    pub elapsed_by_busy_cpus: Vec<u64>,
    /// Set when that is not exact, but from averages over spans of this length.
    pub averaged_over: Option<u64>,
    /// The longest first.
    pub serial_phases: Vec<SerialPhase>,
    pub imbalance: Option<Imbalance>,
    /// CPU time in OpenMP's own code, which is mostly spinning at barriers.
    pub openmp_runtime_time: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct SerialPhase {
    #[serde(flatten)]
    pub window: Window,
    /// The hottest one.
    pub function: String,
}

impl Concurrency {
    /// How many CPUs were busy on average, and out of how many.
    pub fn mean_busy_cpus(&self) -> (f64, usize) {
        let times = self.elapsed_by_busy_cpus.iter().map(|time| *time as f64);
        let busy: f64 = times.clone().enumerate().map(|(level, time)| level as f64 * time).sum();
        (busy / times.sum::<f64>().max(1.0), self.elapsed_by_busy_cpus.len().saturating_sub(1))
    }
}

impl Profile {
    pub fn concurrency(&self, query: &Query) -> Result<Concurrency> {
        let query = &Query {
            metrics: vec![CPU_TIME.to_owned()],
            group_by: vec![Key::Host],
            limit: None,
            sort: None,
            ..query.clone()
        };
        let window = self.window(query)?;
        let timeline = self.timeline(query, (window.length() / MIN_BIN_NS).min(MAX_BINS) as usize)?;
        let mut answer = Concurrency::default();
        self.count_busy_cpus(query, &timeline, &mut answer)?;

        let modules = self.table_by(query, vec![Key::Module])?.rows.into_iter();
        let openmp = modules.filter(|row| is_openmp_runtime(&row.keys[0].to_string()));
        answer.openmp_runtime_time = openmp.fold(0, |sum, row| sum.saturating_add(row.weights[0].own));

        // Threads that spin at a barrier all look busy.
        let mut working = query.clone();
        for runtime in self.modules.iter().filter(|module| is_openmp_runtime(&module.name)) {
            working.set("filter", &format!("module!={}", runtime.name))?;
        }
        let kept_waiting = self.timeline(&waits_of(query, &["cpu"])?, timeline.bins.len())?.bins;

        // On a loaded machine the run takes longer, and the same work is a smaller part of it.
        let (threads, notable) =
            (self.table_by(&working, vec![Key::Tid])?, NOTABLE_SHARE * window.length() as f64);
        let (ran, waited) =
            (threads.totals[0] as f64, kept_waiting.iter().map(|time| *time as f64).sum::<f64>());
        let notable_work = (notable * ran / (ran + waited)) as u64;
        let beside_busiest = threads.totals[0] - threads.rows.first().map_or(0, |row| row.weights[0].own);
        if let ([source], true) = (&self.sources[..], beside_busiest > notable_work / 2) {
            if source.machine.as_ref().is_none_or(|machine| machine.cpus > 1) {
                // A thread that is kept from a CPU does not make the program serial.
                let mut demand = self.timeline(&working, timeline.bins.len())?;
                crate::weights::add_each(&mut demand.bins, &kept_waiting);
                answer.serial_phases = self.serial_phases(&working, &demand, notable as u64)?;
            }
            let bins = timeline.bins.len().min(OVERLAP_BINS);
            answer.imbalance = self.imbalance(query, &working, bins, notable_work)?;
        }
        Ok(answer)
    }

    fn count_busy_cpus(&self, query: &Query, timeline: &Timeline, answer: &mut Concurrency) -> Result<()> {
        let cpus =
            self.sources.iter().filter_map(|source| Some(source.machine.as_ref()?.cpus as usize)).max();
        let mut elapsed = vec![0_u64; cpus.unwrap_or(1).clamp(1, MAX_LEVEL) + 1];
        let top = elapsed.len() - 1;
        let mut add = |level: usize, time: u64| crate::weights::add(&mut elapsed[level.min(top)], time);
        if self.label_keys.iter().any(|key| key == BUSY_CPUS) {
            for row in self.table_by(query, vec![Key::named(BUSY_CPUS)])?.rows {
                if let Ok(level @ 1..) = row.keys[0].to_string().parse::<usize>() {
                    add(level, row.weights[0].own / level as u64);
                }
            }
        } else {
            answer.averaged_over = Some(timeline.bin_ns);
            for cpu_time in timeline.lanes.iter().flat_map(|lane| &lane.bins) {
                // Between the two nearest levels, so that the mean is kept.
                let (level, rest) = ((cpu_time / timeline.bin_ns) as usize, cpu_time % timeline.bin_ns);
                add(level, timeline.bin_ns - rest);
                add(level.saturating_add(1), rest);
            }
        }
        let window = timeline.window;
        let recorded = self
            .sources
            .iter()
            .map(|source| source.covered_time(window).saturating_sub(source.paused_time(window)));
        let recorded = recorded.fold(0, u64::saturating_add);
        elapsed[0] = elapsed[1..].iter().fold(recorded, |left, busy| left.saturating_sub(*busy));
        answer.elapsed_by_busy_cpus = elapsed;
        Ok(())
    }

    /// `demand` has the time that threads ran, or could have.
    fn serial_phases(&self, query: &Query, demand: &Timeline, notable: u64) -> Result<Vec<SerialPhase>> {
        let is_serial = |time: u64| SERIAL_CPUS.contains(&(time as f64 / demand.bin_ns as f64));
        let serial: Vec<bool> = demand.bins.iter().map(|time| is_serial(*time)).collect();
        let (mut windows, mut begin) = (Vec::<Window>::new(), demand.window.begin);
        for run in serial.chunk_by(|a, b| a == b) {
            let end = begin.saturating_add(demand.bin_ns.saturating_mul(run.len() as u64));
            // Some time is written in lumps, which leaves one bin short and its neighbour over.
            let is_blip = |last: &&mut Window| {
                (begin - last.end).saturating_mul(4)
                    <= last.length().saturating_add(end - begin).min(demand.bin_ns.saturating_mul(8))
            };
            match windows.last_mut().filter(is_blip) {
                _ if !run[0] => {}
                Some(last) => last.end = end,
                None => windows.push(Window { begin, end }),
            }
            begin = end;
        }
        windows.retain(|window| window.length() > demand.bin_ns && window.length() >= notable);
        windows.sort_by_key(|window| Reverse(window.length()));
        let phase = |window: Window| {
            let time_filter = Some(format!("{}:{}", window.begin as f64 / 1e9, window.end as f64 / 1e9));
            let hottest =
                self.table_by(&Query { time_filter, limit: Some(1), ..query.clone() }, vec![Key::Function])?;
            let function = hottest.rows.first().map(|row| row.keys[0].to_string()).unwrap_or_default();
            Ok(SerialPhase { window, function })
        };
        windows.into_iter().take(LISTED_PHASES).map(phase).collect()
    }
}
