//! Two rings for each CPU, read in time order.
//!
//! Task records have a ring of their own, so that a flood of samples cannot lose a mapping, and
//! so that they can wake us at once, while the mapped file is still there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use anyhow::{Result, bail};
use farprof_capture::perf::{Layout, Record};
use farprof_sys::perf::{Event, Watch};
use farprof_sys::ring::Ring;

use super::abilities::{Abilities, idle_attr};

/// The most that a record's 16-bit length allows.
const MAX_COPY_BYTES: usize = 65528;
/// Every sample takes the whole copy's size in the ring, however shallow its stack.
const MIN_SAMPLES_A_RING: usize = 8;
/// How long a ring should last while we are kept from it.
const RING_MILLISECONDS: usize = 64;
const MAX_RING_BYTES: usize = 32 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;
const MAX_TASK_RING_BYTES: usize = 256 << 10;

pub struct CpuRings {
    pub cpu: u32,
    pub samples: Ring,
    pub tasks: Ring,
}

pub struct Rings {
    pub cpus: Vec<CpuRings>,
    /// How much stack each sample should copy.
    pub copy_bytes: u32,
    /// For a record that wraps around its ring's end.
    joined: Vec<u8>,
    /// The time of each ring's next record, with the ring's number.
    next: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Rings {
    /// Takes the largest rings that the user may lock, up to what `rate` samples a second need.
    pub fn map(cpus: &[u32], rate: u32, abilities: &Abilities) -> Result<Self> {
        let page = rustix::param::page_size();
        let wanted =
            (rate as usize * RING_MILLISECONDS).div_ceil(1000).max(MIN_SAMPLES_A_RING) * MAX_COPY_BYTES;
        let share = 1 << (MAX_TOTAL_BYTES / cpus.len().max(1)).ilog2();
        let mut size = wanted.next_power_of_two().min(MAX_RING_BYTES).min(share);
        loop {
            let task_size = (size / 8).clamp(page, MAX_TASK_RING_BYTES.max(page));
            let rings = cpus.iter().map(|&cpu| {
                // Small rings wake us early, since they leave little time to answer.
                let samples = map_one(cpu, size, size / if size > 2 << 20 { 3 } else { 4 }, abilities)?;
                Ok(CpuRings { cpu, samples, tasks: map_one(cpu, task_size, 1, abilities)? })
            });
            match rings.collect::<io::Result<_>>() {
                Ok(cpus) => {
                    let copy_bytes = (size / MIN_SAMPLES_A_RING - 8).min(MAX_COPY_BYTES) as u32;
                    return Ok(Self { cpus, copy_bytes, joined: Vec::new(), next: BinaryHeap::new() });
                }
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                    bail!("cannot map the sample buffers: {error}\nRun `farprof doctor` for the cause.")
                }
                Err(_) if size > 4 * page => size /= 2,
                Err(_) => bail!(
                    "cannot map the sample buffers: this user's locked memory is used up\n\
                     Stop other profilers, raise `ulimit -l`, or add --sudo."
                ),
            }
        }
    }

    fn ring(cpus: &mut [CpuRings], number: usize) -> &mut Ring {
        let rings = &mut cpus[number / 2];
        if is_task_ring(number) { &mut rings.tasks } else { &mut rings.samples }
    }

    /// The time of the newest record that can be read now.
    ///
    /// Whatever caused that record was written before it, and so can be read after this returns.
    pub fn newest(&mut self, layout: &Layout) -> Option<u64> {
        let mut newest = None;
        for ring in self.cpus.iter().flat_map(|rings| [&rings.tasks, &rings.samples]) {
            let (mut position, mut last, head) = (ring.tail(), None, ring.head());
            while let Some(record) = ring.record_at(position).filter(|_| position < head) {
                position += (record.0.len() + record.1.len()) as u64;
                last = Some(record);
            }
            newest = newest.max(last.and_then(|record| time_of(layout, record, &mut self.joined)));
        }
        newest
    }

    /// Hands over each record up to `limit`, oldest first, with whether it is from a task ring.
    pub fn drain(&mut self, layout: &Layout, limit: u64, mut take: impl FnMut(&[u8], bool)) {
        let Self { cpus, joined, next, .. } = self;
        let queue = |next: &mut BinaryHeap<_>, ring: &Ring, number, joined: &mut Vec<u8>| {
            let time = ring.record_at(ring.tail()).map(|record| time_of(layout, record, joined).unwrap_or(0));
            next.extend(time.filter(|time| *time <= limit).map(|time| Reverse((time, number))));
        };
        for number in 0..2 * cpus.len() {
            queue(next, Self::ring(cpus, number), number, joined);
        }
        while let Some(Reverse((_, number))) = next.pop() {
            let ring = Self::ring(cpus, number);
            let Some(record) = ring.record_at(ring.tail()) else { continue };
            let record = join(record, joined);
            let end = ring.tail() + record.len() as u64;
            take(record, is_task_ring(number));
            ring.release(end);
            queue(next, ring, number, joined);
        }
    }
}

/// At equal times, task records go first.
fn is_task_ring(number: usize) -> bool {
    number.is_multiple_of(2)
}

/// The ring belongs to an event of our own, since one on the subject would signal a hang-up for
/// ever once its thread ends.
fn map_one(cpu: u32, size: usize, wake_bytes: usize, abilities: &Abilities) -> io::Result<Ring> {
    let mut attr = idle_attr();
    abilities.limit(&mut attr);
    attr.set_disabled(1);
    attr.set_watermark(1);
    attr.wakeup_watermark = wake_bytes as u32;
    Ring::map(Event::open(&attr, Watch::ThisThread, Some(cpu))?, size)
}

fn join<'a>((first, second): (&'a [u8], &[u8]), joined: &'a mut Vec<u8>) -> &'a [u8] {
    if second.is_empty() {
        return first;
    }
    joined.clear();
    joined.extend_from_slice(first);
    joined.extend_from_slice(second);
    joined
}

fn time_of(layout: &Layout, record: (&[u8], &[u8]), joined: &mut Vec<u8>) -> Option<u64> {
    // A sample's time is near its start, so its stack need not be copied.
    let start_will_do = record.0.len() >= 64 && Record::is_sample(record.0);
    Record::time(layout, if start_will_do { record.0 } else { join(record, joined) })
}
