//! The rings of each CPU, read in time order.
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
const RING_MILLISECONDS: usize = 128;
const MAX_RING_BYTES: usize = 32 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;
const MAX_TASK_RING_BYTES: usize = 256 << 10;

/// The places of the rings that every CPU has. At equal times, the earlier ring goes first.
pub const TASK_RING: usize = 0;
pub const SAMPLE_RING: usize = 1;
pub const FIRST_SIDE_RING: usize = 2;

/// One more ring, for events that must neither crowd out the samples nor be crowded out.
#[derive(Clone, Copy)]
pub struct SideRing {
    /// A power of two. It shrinks along with the other rings.
    pub bytes: usize,
    /// Whether the profile lacks something when a record does not fit.
    pub reports_losses: bool,
}

pub struct CpuRings {
    pub cpu: u32,
    pub rings: Vec<Ring>,
}

pub struct Rings {
    pub cpus: Vec<CpuRings>,
    /// How much stack each sample should copy.
    pub copy_bytes: u32,
    /// How many samples with stacks fill a ring enough to wake us.
    pub batch_samples: u64,
    /// For a record that wraps around its ring's end.
    joined: Vec<u8>,
    /// The time of each ring's next record, with the ring's place and its CPU's.
    next: BinaryHeap<Reverse<(u64, usize, usize)>>,
}

impl Rings {
    /// Takes the largest rings that the user may lock, up to what `rate` samples a second need.
    pub fn map(cpus: &[u32], rate: u32, side_rings: &[SideRing], abilities: &Abilities) -> Result<Self> {
        Self::map_with(cpus, rate, side_rings, |cpu, size, wake_bytes| {
            map_one(cpu, size, wake_bytes, abilities)
        })
    }

    /// `map_one` takes a CPU, a size, and the bytes after which to wake us.
    pub fn map_with(
        cpus: &[u32],
        rate: u32,
        side_rings: &[SideRing],
        mut map_one: impl FnMut(u32, usize, usize) -> io::Result<Ring>,
    ) -> Result<Self> {
        let page = rustix::param::page_size();
        let wanted =
            (rate as usize * RING_MILLISECONDS).div_ceil(1000).max(MIN_SAMPLES_A_RING) * MAX_COPY_BYTES;
        let share = 1 << (MAX_TOTAL_BYTES / cpus.len().max(1)).ilog2();
        let wanted = wanted.next_power_of_two().min(MAX_RING_BYTES);
        let mut size = wanted.min(share);
        loop {
            let task_size = (size / 8).clamp(page, MAX_TASK_RING_BYTES.max(page));
            let rings = cpus.iter().map(|&cpu| {
                let mut rings = vec![map_one(cpu, task_size, 1)?];
                // The rest of the ring is our time to answer.
                let mut batched = |size| map_one(cpu, size, size / 4);
                rings.push(batched(size)?);
                for side in side_rings {
                    rings.push(batched((side.bytes / (wanted / size)).max(page))?);
                }
                Ok(CpuRings { cpu, rings })
            });
            match rings.collect::<io::Result<_>>() {
                Ok(cpus) => {
                    let copy_bytes = (size / MIN_SAMPLES_A_RING - 8).min(MAX_COPY_BYTES) as u32;
                    let batch_samples = (size / 4 / copy_bytes as usize) as u64;
                    return Ok(Self {
                        cpus,
                        copy_bytes,
                        batch_samples,
                        joined: Vec::new(),
                        next: BinaryHeap::new(),
                    });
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

    /// The time of the newest record that can be read now, and how many wait in the rings of samples.
    ///
    /// Whatever caused that record was written before it, and so can be read after this returns.
    pub fn newest(&mut self, layout: &Layout) -> Option<(u64, usize)> {
        let (mut newest, mut samples) = (None, 0);
        for (place, ring) in self.cpus.iter().flat_map(|cpu| cpu.rings.iter().enumerate()) {
            let last = ring.unread().inspect(|_| samples += usize::from(place == SAMPLE_RING)).last();
            newest = newest.max(last.and_then(|record| time_of(layout, record, &mut self.joined)));
        }
        Some((newest?, samples))
    }

    /// Hands over each record up to `limit`, oldest first, with the place of its ring.
    pub fn drain(&mut self, layout: &Layout, limit: u64, mut take: impl FnMut(&[u8], usize)) {
        let Self { cpus, joined, next, .. } = self;
        let queue = |next: &mut BinaryHeap<_>, ring: &Ring, place, cpu, joined: &mut Vec<u8>| {
            let time = ring.record_at(ring.tail()).map(|record| time_of(layout, record, joined).unwrap_or(0));
            next.extend(time.filter(|time| *time <= limit).map(|time| Reverse((time, place, cpu))));
        };
        for (cpu, CpuRings { rings, .. }) in cpus.iter().enumerate() {
            rings.iter().enumerate().for_each(|(place, ring)| queue(next, ring, place, cpu, joined));
        }
        while let Some(Reverse((_, place, cpu))) = next.pop() {
            let ring = &mut cpus[cpu].rings[place];
            let Some(record) = ring.record_at(ring.tail()) else { continue };
            let record = join(record, joined);
            let end = ring.tail() + record.len() as u64;
            take(record, place);
            ring.release(end);
            queue(next, ring, place, cpu, joined);
        }
    }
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
