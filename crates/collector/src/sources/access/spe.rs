//! Samples accesses with Arm's SPE, on whole CPUs.
//!
//! The processor writes its records with no interrupt, so they are fetched in rounds, and wait here until the
//! records of tasks and mappings have caught up with them.

use std::collections::VecDeque;

use anyhow::{Context, Result, anyhow, ensure};
use farprof_access::{SpeRecord, spe_records};
use farprof_capture::Moment;
use farprof_capture::perf::PerfSample;
use farprof_sys::aux_ring::AuxRing;
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::{clock, procfs};
use farprof_wire::LossKind;

use crate::budget::pinned::Lease;
use crate::perf::catalog::Catalog;
use crate::perf::pmu::{Pmu, Pmus};
use crate::sink::Sink;
use crate::{MILLISECOND, SECOND};

const TERMS: [&str; 4] = ["ts_enable", "load_filter", "store_filter", "jitter"];
/// In operations. Loads and stores are about a third of them, which gives about 1 kHz.
const PERIOD: u64 = 2_000_000;
const ROUND: u64 = 100 * MILLISECOND;
/// About 2,000 records.
const AREA_BYTES: usize = 128 << 10;

pub struct Spe {
    rings: Vec<(u32, AuxRing)>,
    _lease: Lease,
    is_paused: bool,
    /// In order of time. Their pids are looked up when they leave.
    waiting: VecDeque<(Moment, PerfSample<'static>)>,
    fetched_at: u64,
}

/// One for each kind of core that has it.
pub fn units(pmus: &Pmus) -> impl Iterator<Item = &Pmu> {
    pmus.all().iter().filter(|pmu| pmu.name.starts_with("arm_spe"))
}

fn attr_for(pmu: &Pmu) -> Result<Attr> {
    let mut attr = Attr { sample_period: PERIOD, ..pmu.encode(&TERMS)? };
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    Ok(attr)
}

/// The time of a record, by one reading of both clocks.
fn time_of(ticks: u64, now: u64, [ticks_now, rate]: [u64; 2]) -> u64 {
    let age = u128::from(ticks_now.saturating_sub(ticks)) * u128::from(SECOND) / u128::from(rate.max(1));
    now.saturating_sub(age.try_into().unwrap_or(u64::MAX))
}

impl Spe {
    pub fn open(catalog: &Catalog, cpus: &[u32], is_paused: bool, sink: &Sink) -> Result<Self> {
        ensure!(
            procfs::is_in_first_pid_namespace(),
            "its records do not number threads as this container does"
        );
        let (mut rings, online) = (Vec::new(), procfs::online_cpus());
        for pmu in units(&catalog.pmus) {
            let attr = attr_for(pmu)?;
            // Its `cpumask` lists every CPU that has it.
            let own = pmu.packages.iter().flatten().filter(|cpu| online.contains(cpu));
            for &cpu in own.filter(|cpu| cpus.is_empty() || cpus.contains(cpu)) {
                let event = Event::open(&attr, Watch::Everything, Some(cpu));
                let event = event.map_err(|error| anyhow!(catalog.cause(&error)))?;
                rings.push((cpu, AuxRing::map(event, AREA_BYTES).context("cannot map its buffer")?));
            }
        }
        let _lease = sink.ring_budget().lease(rings.len() * (AREA_BYTES + 2 * rustix::param::page_size()));
        rings.iter().try_for_each(|(_, ring)| ring.owner().set_enabled(!is_paused))?;
        Ok(Self { rings, _lease, is_paused, waiting: VecDeque::new(), fetched_at: 0 })
    }

    pub fn next_round(&self) -> u64 {
        if self.is_paused { u64::MAX } else { self.fetched_at + ROUND }
    }

    /// No sample is still to come from before this time.
    pub fn complete_until(&self) -> u64 {
        let unfetched = if self.is_paused { u64::MAX } else { self.fetched_at };
        self.waiting.front().map_or(unfetched, |(at, _)| at.time.min(unfetched))
    }

    pub fn set_paused(&mut self, paused: bool, sink: &mut Sink) {
        self.is_paused = paused;
        self.fetch(sink);
    }

    fn fetch(&mut self, sink: &mut Sink) {
        let (now, counter) = (sink.now(), clock::virtual_counter().unwrap_or_default());
        let (earliest, mut lacks_threads) = (std::mem::replace(&mut self.fetched_at, now), false);
        for (cpu, ring) in &mut self.rings {
            if ring.owner().set_enabled(false).is_ok() {
                ring.drain(|piece, is_cut| {
                    sink.lose(LossKind::RingFull, is_cut.into());
                    for SpeRecord { ticks, tid, sample } in spe_records(piece) {
                        let time = time_of(ticks, now, counter).max(earliest);
                        lacks_threads |= tid.is_none();
                        self.waiting.extend(tid.map(|tid| (Moment { time, pid: 0, tid, cpu: *cpu }, sample)));
                    }
                });
            }
            let _ = ring.owner().set_enabled(!self.is_paused);
        }
        self.waiting.make_contiguous().sort_by_key(|(at, _)| at.time);
        if lacks_threads {
            let text = "SPE's samples are left out, since they do not say which thread they are of. \
                        That needs --sudo, and a kernel with CONFIG_PID_IN_CONTEXTIDR.";
            sink.warn(text.to_owned());
        }
    }

    /// The subject's next sample from before `time`.
    pub fn next_until(&mut self, time: u64, sink: &mut Sink) -> Option<(Moment, PerfSample<'static>)> {
        if time > self.fetched_at && !self.is_paused {
            self.fetch(sink);
        }
        std::iter::from_fn(|| self.waiting.pop_front_if(|(at, _)| at.time < time))
            .find_map(|(at, sample)| Some((Moment { pid: sink.tasks().process_of(at.tid)?, ..at }, sample)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::trees;

    #[test]
    fn loads_and_stores_are_asked_for_by_the_formats_in_sysfs() {
        let tree = trees::tree(&[
            ("armv8_pmuv3_0/type", "8"),
            ("arm_spe_0/type", "9"),
            ("arm_spe_0/cpumask", "0-3"),
            ("arm_spe_0/format/ts_enable", "config:0"),
            ("arm_spe_0/format/jitter", "config:16"),
            ("arm_spe_0/format/load_filter", "config:33"),
            ("arm_spe_0/format/store_filter", "config:34"),
        ]);
        let attrs = Vec::from_iter(units(&Pmus::read(tree.path())).map(|pmu| attr_for(pmu).unwrap()));
        assert_eq!((attrs.len(), attrs[0].type_, attrs[0].config), (1, 9, 0x6_0001_0001));
    }

    #[test]
    fn a_record_is_as_old_as_its_ticks_and_never_from_the_future() {
        let counter = [1 << 50, 25_000_000];
        assert_eq!(time_of((1 << 50) - 25_000, SECOND, counter), SECOND - MILLISECOND);
        assert_eq!([time_of(u64::MAX, SECOND, counter), time_of(0, SECOND, counter)], [SECOND, 0]);
    }
}
