//! The third rung: page faults by stack. They show who first touches memory, whatever allocated it.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::perf::{Body, Record, SampleScratch, fields};
use farprof_sys::perf::abi;
use farprof_unwind::Arch;
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::{SeriesId, Unit};

use super::rows::add_series;
use crate::collector::feed::{Abilities, Feed, FeedEvent, FeedPlan, checked_frequency, counting_attr};
use crate::collector::recording::{Recording, Row};

pub const METRIC: &str = farprof_wire::metrics::PAGE_FAULTS;
/// The kernel adjusts the period to this, so that a program with few faults has them all sampled.
const DEFAULT_FREQUENCY: u32 = 1999;

pub struct Faults {
    pub abilities: Abilities,
    pub feed: Feed,
    pub samples: FaultSamples,
}

#[derive(Default)]
pub struct FaultSamples {
    /// Defined at the first sample.
    pub series: Option<SeriesId>,
    scratch: SampleScratch,
}

impl FaultSamples {
    fn take(&mut self, record: &Record, recording: &mut Recording) {
        if let Body::Sample(sample) = &record.body {
            let series = *self
                .series
                .get_or_insert_with(|| add_series(METRIC, &[(METRIC, Unit::Count)], true, recording));
            let values = [sample.period, sample.period.saturating_mul(sample.period.saturating_sub(1))];
            let labels = recording.labels_at(record.at, None);
            if !recording.sheds(Row::new(series, record.at, labels, &values)) {
                let snapshot = sample.snapshot(record.at, Some(Arch::NATIVE), &mut self.scratch);
                recording.capture.sample(&snapshot, series, labels, &values);
            }
        }
    }
}

impl Faults {
    pub fn open(
        abilities: Abilities,
        plan: &Plan,
        subject: &Subject,
        recording: &mut Recording,
    ) -> Result<Self> {
        let rate = checked_frequency(plan.frequency, DEFAULT_FREQUENCY)?;
        let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_PAGE_FAULTS.into());
        attr.set_freq(1);
        attr.sample_freq = rate.into();
        let events = vec![FeedEvent { fields: fields::PERIOD, ..FeedEvent::new(attr) }];
        // The probes of the allocator need rings too.
        let _for_probes = recording.ring_budget.lease(recording.ring_budget.left() / 2);
        let feed = Feed::open(
            FeedPlan { abilities, events, rate, side_rings: Vec::new() },
            plan,
            subject,
            recording,
        )?;
        Ok(Self { abilities, feed, samples: FaultSamples::default() })
    }

    pub fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        self.feed
            .turn(recording, control, deadline, |record, _, recording| self.samples.take(record, recording))
    }

    pub fn drain(&mut self, recording: &mut Recording) {
        self.feed.drain(recording, |record, _, recording| self.samples.take(record, recording));
    }
}
