//! Decodes a ring's records, each by the layout of its own event, onto the recording's clock.

use farprof_capture::perf::{Body, Layout, PerfSample, Record};
use farprof_capture::{Batch, Moment};

use super::follow::Followed;
use super::rings::{CpuRings, SAMPLE_RING};
use crate::sink::Keep;
use farprof_sys::clock::{Monotonic, RunClock};

/// Where a sample has its event's id: after its header, address, task and time. The address of a fault
/// goes before it, and no page that can be touched lies as low as the ids.
const SAMPLE_ID_OFFSET: usize = 32;

pub struct Decoder<'a> {
    /// What all records share.
    pub layout: &'a Layout,
    /// Of each event's samples.
    pub sample_layouts: &'a [Layout],
    pub followed: &'a Followed,
    /// Added to a record's time to get the monotonic clock's.
    pub clock_offset: i64,
    pub clock: RunClock,
}

impl Decoder<'_> {
    /// Also gives the place of the record's event in the plan.
    #[inline]
    pub fn decode<'b>(&self, bytes: &'b [u8]) -> Option<(Record<'b>, Option<usize>)> {
        let number_at =
            |offset: usize| self.followed.number_of(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?));
        let number = Record::is_sample(bytes)
            .then(|| number_at(SAMPLE_ID_OFFSET).or_else(|| number_at(SAMPLE_ID_OFFSET + 8)))
            .flatten();
        let mut record =
            Record::parse(number.map_or(self.layout, |number| &self.sample_layouts[number]), bytes)?;
        record.at.time = self.clock.time_of(Monotonic(record.at.time.wrapping_add_signed(self.clock_offset)));
        Some((record, number.or_else(|| self.followed.number_of(record.event_id))))
    }
}

/// The samples that wait in the rings and that thinning will keep, as a batch with one part for each CPU.
pub struct Waiting<'a> {
    pub cpus: &'a [CpuRings],
    pub decoder: &'a Decoder<'a>,
    pub keep: Keep,
}

impl Batch for Waiting<'_> {
    fn parts(&self) -> usize {
        self.cpus.len()
    }

    fn each_sample(&self, part: usize, mut visit: impl FnMut(Moment, &PerfSample)) {
        // One that wraps around the ring's end is left for its turn.
        for (bytes, _) in self.cpus[part].rings[SAMPLE_RING].unread().filter(|(_, rest)| rest.is_empty()) {
            if let Some((Record { at, body: Body::Sample(sample), .. }, _)) = self.decoder.decode(bytes)
                && self.keep.keeps(at)
            {
                visit(at, &sample);
            }
        }
    }
}
