//! The rings of each CPU, read in time order.
//!
//! Task records have a ring of their own, so that a flood of samples cannot lose a mapping, and
//! so that they can wake us at once, while the mapped file is still there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use anyhow::{Result, bail};
use farprof_capture::perf::{Layout, Record};
use farprof_log::info;
use farprof_sys::perf::{Event, Watch};
use farprof_sys::ring::Ring;

use super::capabilities::{PerfCapabilities, idle_attr};
use crate::budget::pinned::{self, Lease, RingBudget};

/// The most that a record's 16-bit length allows.
const MAX_COPY_BYTES: usize = 65528;
/// On a small board, so that its ring still holds about a hundred samples.
const SCARCE_COPY_BYTES: usize = (16 << 10) - 8;
/// Every sample takes the whole copy's size in the ring, however shallow its stack.
const MIN_SAMPLES_A_RING: usize = 8;
/// How long a ring should last while we are kept from it.
const RING_MILLISECONDS: usize = 128;
const MAX_RING_BYTES: usize = 32 << 20;
const MAX_TASK_RING_BYTES: usize = 256 << 10;
/// A ring with less room than this cannot take a switch record and a record of the loss before it.
const FULL_MARGIN: u64 = 128;

/// The places of the rings that every CPU has. At equal times, the earlier ring goes first.
pub const TASK_RING: usize = 0;
pub const SAMPLE_RING: usize = 1;
pub const FIRST_SIDE_RING: usize = 2;
/// Stands for the place of a ring that belongs to a thread, and not to a CPU.
pub const THREAD_RING: usize = usize::MAX;

/// The key of such a ring.
#[derive(Clone, Copy)]
pub struct ThreadRing(usize);

/// One more ring, for events that must neither crowd out the samples nor be crowded out.
#[derive(Clone, Copy)]
pub struct SideRing {
    /// A power of two. It shrinks if the rings together are too large.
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
    threads: Vec<Option<Ring>>,
    /// Of each CPU's rings.
    sizes: Vec<usize>,
    _lease: Lease,
    /// How many samples with stacks fill a ring enough to wake us.
    pub batch_samples: u64,
    /// For a record that wraps around its ring's end.
    joined: Vec<u8>,
    /// The time of each ring's next record, with the ring's place and its CPU's.
    next: BinaryHeap<Reverse<(u64, usize, usize)>>,
    /// Where side rings were full: the CPU's place, the ring's, and the position in it.
    gaps: Vec<(usize, usize, u64)>,
}

impl Rings {
    /// Takes the largest rings that the budget and the kernel allow, up to what `rate` samples a second need.
    pub fn map(
        cpus: &[u32],
        rate: u32,
        side_rings: &[SideRing],
        capabilities: &PerfCapabilities,
        budget: &RingBudget,
    ) -> Result<Self> {
        Self::map_with(cpus, rate, side_rings, budget, |cpu, size, wake_bytes| {
            map_one(cpu, size, wake_bytes, capabilities)
        })
    }

    /// `map_one` takes a CPU, a size, and the bytes after which to wake us.
    pub fn map_with(
        cpus: &[u32],
        rate: u32,
        side_rings: &[SideRing],
        budget: &RingBudget,
        mut map_one: impl FnMut(u32, usize, usize) -> io::Result<Ring>,
    ) -> Result<Self> {
        let page = rustix::param::page_size();
        let samples = (rate as usize * RING_MILLISECONDS).div_ceil(1000).max(MIN_SAMPLES_A_RING);
        let for_samples = (samples * MAX_COPY_BYTES).next_power_of_two().min(MAX_RING_BYTES);
        let mut batched: Vec<_> =
            [for_samples].into_iter().chain(side_rings.iter().map(|side| side.bytes)).collect();
        let limit = budget.left() / cpus.len().max(1);
        loop {
            let for_tasks = (batched[0] / 8).clamp(page, MAX_TASK_RING_BYTES.max(page));
            let sizes = [&[for_tasks], &batched[..]].concat();
            let pinned = pinned::pinned(&sizes, page);
            info!("trying rings of {sizes:?} bytes on each of {} CPUs, within {limit} each", cpus.len());
            let problem = if pinned > limit {
                "the target has too little free memory\nFree some, or raise the memory limit of the login's control group."
            } else {
                let rings = cpus.iter().map(|&cpu| {
                    // Waking at a quarter leaves the other three quarters of the ring to fill while we get
                    // to it.
                    let wake_bytes = |place, size| if place == TASK_RING { 1 } else { size / 4 };
                    let rings = sizes
                        .iter()
                        .enumerate()
                        .map(|(place, &size)| map_one(cpu, size, wake_bytes(place, size)));
                    Ok(CpuRings { cpu, rings: rings.collect::<io::Result<_>>()? })
                });
                match rings.collect::<io::Result<Vec<_>>>() {
                    Ok(cpus) => return Ok(Self::of(cpus, sizes, budget)),
                    Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                        "this user's locked memory is used up\nStop other profilers, raise `ulimit -l`, or add --sudo."
                    }
                    Err(error) => {
                        bail!("cannot map the sample buffers: {error}\nRun `farprof doctor` for the cause.")
                    }
                }
            };
            info!("those rings are too large: {problem}");
            if !pinned::shrink(&mut batched, page) || batched[0] < 4 * page {
                bail!("cannot map the sample buffers: {problem}");
            }
        }
    }

    fn of(cpus: Vec<CpuRings>, sizes: Vec<usize>, budget: &RingBudget) -> Self {
        Self {
            _lease: budget.lease(cpus.len() * pinned::pinned(&sizes, rustix::param::page_size())),
            batch_samples: (sizes[SAMPLE_RING] / 4 / copy_bytes(sizes[SAMPLE_RING])) as u64,
            cpus,
            threads: Vec::new(),
            sizes,
            joined: Vec::new(),
            next: BinaryHeap::new(),
            gaps: Vec::new(),
        }
    }

    pub fn add_thread_ring(&mut self, ring: Ring) -> ThreadRing {
        let free = self.threads.iter().position(Option::is_none).unwrap_or(self.threads.len());
        self.threads.resize_with(self.threads.len().max(free + 1), || None);
        self.threads[free] = Some(ring);
        ThreadRing(free)
    }

    pub fn thread_ring(&self, key: ThreadRing) -> Option<&Ring> {
        self.threads[key.0].as_ref()
    }

    pub fn take_thread_ring(&mut self, key: ThreadRing) -> Option<Ring> {
        self.threads[key.0].take()
    }

    /// How much stack each sample in this ring should copy.
    pub fn copy_bytes(&self, place: usize) -> u32 {
        copy_bytes(self.sizes[place]) as u32
    }

    /// The time of the newest record that can be read now, and how many wait in the rings of samples.
    ///
    /// Whatever caused that record was written before it, and so can be read after this returns.
    pub fn newest(&mut self, layout: &Layout) -> Option<(u64, usize)> {
        let (mut newest, mut samples) = (None, 0);
        // Task records go last. If we are held up in between, the exits of that time then come with its losses.
        let rings = |of_tasks| {
            all_rings(&self.cpus, &self.threads).filter(move |ring| (ring.0 == TASK_RING) == of_tasks)
        };
        for (place, _, ring) in rings(false).chain(rings(true)) {
            let last = ring.unread().inspect(|_| samples += usize::from(place == SAMPLE_RING)).last();
            newest = newest.max(last.and_then(|record| time_of(layout, record, &mut self.joined)));
        }
        Some((newest?, samples))
    }

    /// Hands over each record up to `limit`, oldest first, with the place of its ring, and whether
    /// it is the last that fitted into a side ring.
    pub fn drain(&mut self, layout: &Layout, limit: u64, mut take: impl FnMut(&[u8], usize, bool)) {
        let Self { cpus, threads, joined, next, sizes, gaps, .. } = self;
        let queue = |next: &mut BinaryHeap<_>, ring: &Ring, place, cpu, joined: &mut Vec<u8>| {
            let time = ring.record_at(ring.tail()).map(|record| time_of(layout, record, joined).unwrap_or(0));
            next.extend(time.filter(|time| *time <= limit).map(|time| Reverse((time, place, cpu))));
        };
        for (place, cpu, ring) in all_rings(cpus, threads) {
            queue(next, ring, place, cpu, joined);
        }
        while let Some(Reverse((_, place, cpu))) = next.pop() {
            let ring =
                if place == THREAD_RING { threads[cpu].as_mut() } else { cpus[cpu].rings.get_mut(place) };
            let Some(ring) = ring else { continue };
            let Some(record) = ring.record_at(ring.tail()) else { continue };
            let record = join(record, joined);
            let end = ring.tail() + record.len() as u64;
            take(record, place, gaps.contains(&(cpu, place, end)));
            if (FIRST_SIDE_RING..THREAD_RING).contains(&place) {
                gaps.retain(|gap| *gap != (cpu, place, end));
                let head = ring.head();
                let gap = (cpu, place, head);
                if head - ring.tail() + FULL_MARGIN > sizes[place] as u64 && !gaps.contains(&gap) {
                    gaps.push(gap);
                }
            }
            ring.release(end);
            queue(next, ring, place, cpu, joined);
        }
    }
}

/// Each ring with its place, and its CPU's or its key.
fn all_rings<'a>(
    cpus: &'a [CpuRings],
    threads: &'a [Option<Ring>],
) -> impl Iterator<Item = (usize, usize, &'a Ring)> {
    let of_cpus = cpus
        .iter()
        .enumerate()
        .flat_map(|(cpu, own)| own.rings.iter().enumerate().map(move |(place, ring)| (place, cpu, ring)));
    let of_threads =
        threads.iter().enumerate().filter_map(|(key, ring)| Some((THREAD_RING, key, ring.as_ref()?)));
    of_cpus.chain(of_threads)
}

fn copy_bytes(ring_size: usize) -> usize {
    let most = if farprof_sys::scarce_memory().is_some() { SCARCE_COPY_BYTES } else { MAX_COPY_BYTES };
    (ring_size / MIN_SAMPLES_A_RING - 8).min(most)
}

/// The ring belongs to an event of our own, since one on the subject would signal a hang-up for
/// ever once its thread ends.
fn map_one(cpu: u32, size: usize, wake_bytes: usize, capabilities: &PerfCapabilities) -> io::Result<Ring> {
    let mut attr = idle_attr();
    capabilities.limit(&mut attr);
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
