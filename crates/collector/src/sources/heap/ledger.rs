//! One process's live blocks, added up by where they were allocated.
//!
//! Invariant: a site's live amount is the sum of its blocks, so its size and that of the whole
//! ledger follow the live blocks and the distinct sites, and not the number of calls.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, Hash, Hasher};
use std::ops::Range;

use farprof_shm::heap::CALL_BYTES;
use farprof_wire::ThreadId;
use rustc_hash::FxHashMap;

use super::peak_error::Bounds;
use crate::MILLISECOND;
use crate::memory::labels::{BlockKind, Task};
use crate::preloaded::stacks::Node;

/// What an allocator typically adds to a block, in its header and by rounding.
const BLOCK_OVERHEAD: u64 = 24;

/// The key that a block's figures are added up by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub stack: Node,
    pub thread: ThreadId,
    pub task: Task,
    pub kind: BlockKind,
    /// The size is at most two to this power.
    pub size_class: u8,
}

/// Each call takes one, so it is kept short.
impl Hash for Origin {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.stack.hash(state);
        state.write_u64(
            u64::from(self.thread.0) << 32 ^ u64::from(self.task.0) << 8 ^ u64::from(self.size_class),
        );
    }
}

/// The number of blocks that one sampled at `interval` stands for.
#[inline]
fn stands_for(size: u64, interval: u32) -> f64 {
    if interval == 0 { 1.0 } else { -1.0 / (-((size + CALL_BYTES) as f64) / f64::from(interval)).exp_m1() }
}

/// An estimate of bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub bytes: u64,
    pub variance: u64,
}

impl Amount {
    #[inline]
    fn of(size: u64, interval: u32) -> Self {
        if interval == 0 {
            return Self { bytes: size, variance: 0 };
        }
        let bytes = size as f64 * stands_for(size, interval);
        Self { bytes: bytes.round() as u64, variance: (bytes * (bytes - size as f64)) as u64 }
    }

    #[inline]
    fn change(&mut self, by: Self, operation: fn(u64, u64) -> u64) {
        *self =
            Self { bytes: operation(self.bytes, by.bytes), variance: operation(self.variance, by.variance) };
    }
}

/// What one site allocated in one interval. The three figures are bytes, calls, and blocks that
/// were freed at once.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    pub origin: Origin,
    pub time: u64,
    pub certain: [u64; 3],
    pub estimated: [f64; 3],
    pub variance: [f64; 3],
}

impl Row {
    #[inline]
    fn add(&mut self, amounts: [u64; 3], size: u64, interval: u32) {
        if interval == 0 {
            for (sum, amount) in self.certain.iter_mut().zip(amounts) {
                *sum = sum.wrapping_add(amount);
            }
            return;
        }
        let weight = stands_for(size, interval);
        for (index, amount) in amounts.into_iter().map(|amount| amount as f64).enumerate() {
            self.estimated[index] += amount * weight;
            self.variance[index] += amount * amount * weight * (weight - 1.0);
        }
    }
}

struct Site {
    origin: Origin,
    blocks: u64,
    live: Amount,
    /// What `live` was at the peak numbered `peak`. It has not changed between then and any later peak.
    at_peak: Amount,
    peak: u64,
    /// Its latest row, if that is still there.
    row: usize,
}

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    site: u32,
    interval: u32,
    /// Twice the millisecond of its allocation, plus one if it is in the first half of the samples.
    birth: u64,
}

/// Puts neighbouring blocks in neighbouring slots. Programs tend to allocate and free them
/// together, so this spares most of a large table's cache misses.
#[derive(Default)]
struct NearHasher(u64);

impl Hasher for NearHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |address, byte| address.rotate_left(8) ^ u64::from(*byte));
    }

    #[inline]
    fn write_u64(&mut self, address: u64) {
        self.0 = address;
    }

    /// The table takes a slot from the low bits, and a tag from the high ones.
    #[inline]
    fn finish(&self) -> u64 {
        let scatter = |number: u64| number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        scatter(self.0) & 0x7f << 57 | ((scatter(self.0 >> 11) >> 30) + (self.0 >> 5 & 63))
    }
}

/// A block that was just freed, kept so that a failed `realloc` can restore it.
pub struct Freed(Origin, Block);

/// A level, with the highest that it has been since that was last asked.
#[derive(Default)]
pub struct Level {
    pub now: u64,
    highest: u64,
}

impl Level {
    pub fn take_highest(&mut self) -> u64 {
        std::mem::replace(&mut self.highest, self.now)
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The time of the calls being entered, and the start of the interval that they fall in.
    pub now: u64,
    pub interval_start: u64,
    sites: Vec<Site>,
    site_numbers: FxHashMap<Origin, u32>,
    unused_sites: Vec<u32>,
    blocks: HashMap<u64, Block, BuildHasherDefault<NearHasher>>,
    mappings: BTreeMap<u64, Block>,
    pub rows: Vec<Row>,
    /// The sampled blocks behind the rows.
    pub samples: u64,
    pub heap: Level,
    pub mapped: Level,
    /// What the live blocks of the heap take up, roughly, and the most that they ever did.
    footprint: u64,
    pub largest_footprint: u64,
    pub most_mapped: u64,
    peak_bytes: u64,
    pub peak_time: u64,
    peaks: u64,
    /// When the total grew by a sampled block, and that block's address, until the peak has been checked.
    unchecked: Option<(u64, u64)>,
    bounds: Bounds,
    /// Whether any block has come or gone since this was last cleared.
    pub has_changed: bool,
}

impl Ledger {
    #[inline]
    pub fn allocate(&mut self, address: u64, origin: Origin, size: u64, interval: u32) {
        let block = self.new_block(origin, size, interval);
        self.row(block.site).add([size, 1, 0], size, interval);
        self.samples += u64::from(interval != 0);
        self.keep(address, block);
    }

    pub fn restore(&mut self, address: u64, Freed(origin, old): Freed) {
        let site = self.new_block(origin, old.size, old.interval).site;
        self.keep(address, Block { site, ..old });
    }

    #[inline]
    fn keep(&mut self, address: u64, block: Block) {
        // The old one went in a way that is not seen, or its record was lost.
        if let Some(old) = self.blocks.insert(address, block) {
            self.leave(old);
        }
        if block.interval == 0 {
            return self.enter(block);
        }
        self.add(block);
        self.unchecked = Some((self.now, address));
    }

    /// `None` for a block that is not known, such as one from before a fork.
    #[inline]
    pub fn free(&mut self, address: u64, at_once: bool) -> Option<Freed> {
        let block = self.blocks.remove(&address)?;
        if at_once && self.unchecked.take_if(|(_, last)| *last == address).is_some() {
            // The blocks that it stands for came one after another, so it counts as itself in the peak.
            let alone = Block { interval: 0, ..block };
            self.leave(block);
            self.enter(alone);
            self.leave(alone);
        } else {
            self.leave(block);
        }
        if at_once {
            self.row(block.site).add([0, 0, 1], block.size, block.interval);
        }
        Some(Freed(self.sites[block.site as usize].origin, block))
    }

    /// `is_new` is false for a mapping that only goes back to where it was.
    pub fn map(&mut self, start: u64, origin: Origin, length: u64, is_new: bool) {
        self.unmap(start..start.saturating_add(length));
        let block = self.new_block(origin, length, 0);
        if is_new {
            self.row(block.site).add([length, 1, 0], length, 0);
        }
        self.mappings.insert(start, block);
        self.enter(block);
    }

    /// Gives the origin of a mapping that was there, if any was.
    pub fn unmap(&mut self, range: Range<u64>) -> Option<Origin> {
        let mut origin = None;
        while let Some((&start, &block)) = self.mappings.range(..range.end).next_back()
            && let end = start.saturating_add(block.size)
            && end > range.start
            && !range.is_empty()
        {
            self.mappings.remove(&start);
            self.leave(block);
            for rest in [start..range.start, range.end..end].into_iter().filter(|rest| !rest.is_empty()) {
                let rest_block = Block { size: rest.end - rest.start, ..block };
                self.mappings.insert(rest.start, rest_block);
                self.enter(rest_block);
            }
            origin = Some(self.sites[block.site as usize].origin);
        }
        origin
    }

    #[inline]
    fn new_block(&mut self, origin: Origin, size: u64, interval: u32) -> Block {
        let site = *self.site_numbers.entry(origin).or_insert_with(|| {
            let (live, at_peak) = Default::default();
            let site = Site { origin, blocks: 0, live, at_peak, peak: self.peaks, row: usize::MAX };
            let Some(number) = self.unused_sites.pop() else {
                self.sites.push(site);
                return self.sites.len() as u32 - 1;
            };
            self.sites[number as usize] = site;
            number
        });
        let half = u64::from(interval != 0 && fastrand::bool());
        Block { size, site, interval, birth: self.interval_start / MILLISECOND * 2 + half }
    }

    #[inline]
    fn row(&mut self, site: u32) -> &mut Row {
        let site = &mut self.sites[site as usize];
        if self
            .rows
            .get(site.row)
            .is_none_or(|row| row.origin != site.origin || row.time < self.interval_start)
        {
            site.row = self.rows.len();
            let (certain, estimated, variance) = Default::default();
            self.rows.push(Row { origin: site.origin, time: self.now, certain, estimated, variance });
        }
        &mut self.rows[site.row]
    }

    #[inline]
    fn enter(&mut self, block: Block) {
        self.add(block);
        self.unchecked = None;
        self.check_peak(self.now);
    }

    #[inline]
    fn add(&mut self, block: Block) {
        self.change(block, u64::wrapping_add);
        self.bounds.grown_to(self.total());
        self.largest_footprint = self.largest_footprint.max(self.footprint);
        self.most_mapped = self.most_mapped.max(self.mapped.now);
    }

    #[inline]
    fn total(&self) -> u64 {
        self.heap.now.wrapping_add(self.mapped.now)
    }

    #[inline]
    fn check_peak(&mut self, time: u64) {
        if self.total() > self.peak_bytes {
            (self.peak_bytes, self.peak_time, self.peaks) = (self.total(), time, self.peaks + 1);
        }
        for level in [&mut self.heap, &mut self.mapped] {
            level.highest = level.highest.max(level.now);
        }
    }

    /// Call it before reading the peak or a level.
    #[inline]
    pub fn catch_up(&mut self) {
        if let Some((time, _)) = self.unchecked.take() {
            self.check_peak(time);
        }
    }

    /// See [`Bounds::around`].
    pub fn peak_gaps(&self) -> [f64; 2] {
        self.bounds.around(self.peak_bytes, self.total())
    }

    #[inline]
    fn leave(&mut self, block: Block) {
        self.catch_up();
        self.change(block, u64::wrapping_sub);
    }

    #[inline(always)]
    fn change(&mut self, block: Block, operation: fn(u64, u64) -> u64) {
        let (site, amount) = (&mut self.sites[block.site as usize], Amount::of(block.size, block.interval));
        if site.peak != self.peaks {
            (site.at_peak, site.peak) = (site.live, self.peaks);
        }
        site.live.change(amount, operation);
        site.blocks = operation(site.blocks, 1);
        let level = if site.origin.kind == BlockKind::Heap {
            let blocks = if block.interval == 0 { 1 } else { amount.bytes / block.size.max(1) };
            self.footprint = operation(self.footprint, amount.bytes.wrapping_add(BLOCK_OVERHEAD * blocks));
            &mut self.heap
        } else {
            &mut self.mapped
        };
        level.now = operation(level.now, amount.bytes);
        if block.interval != 0 {
            self.bounds.change(block.birth % 2 == 1, operation(0, amount.bytes) as i64);
        }
        self.has_changed = true;
    }

    fn share_of_peak(site: &Site, peaks: u64) -> Amount {
        if site.peak == peaks { site.at_peak } else { site.live }
    }

    /// What each site held when the total was highest.
    pub fn at_peak(&self) -> impl Iterator<Item = (Origin, Amount)> {
        let shares = self.sites.iter().map(|site| (site.origin, Self::share_of_peak(site, self.peaks)));
        shares.filter(|(_, amount)| amount.bytes > 0)
    }

    pub fn live(&self) -> impl Iterator<Item = (Origin, Amount)> {
        self.sites.iter().map(|site| (site.origin, site.live)).filter(|(_, amount)| amount.bytes > 0)
    }

    /// The same, apart by the interval that it was allocated in.
    pub fn live_by_birth(&self) -> impl Iterator<Item = (Origin, u64, Amount)> {
        let mut sums = FxHashMap::<(u32, u64), Amount>::default();
        for block in self.blocks.values().chain(self.mappings.values()).filter(|block| block.size > 0) {
            let amount = Amount::of(block.size, block.interval);
            sums.entry((block.site, block.birth / 2)).or_default().change(amount, u64::wrapping_add);
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_unstable_by_key(|((site, born), _)| (*born, *site));
        sums.into_iter()
            .map(|((site, born), sum)| (self.sites[site as usize].origin, born * MILLISECOND, sum))
    }

    /// Forgets the sites that have no part in any figure, as those of threads long gone.
    pub fn sweep(&mut self) {
        self.site_numbers.retain(|_, number| {
            let site = &self.sites[*number as usize];
            let is_needed = site.blocks > 0 || Self::share_of_peak(site, self.peaks).bytes > 0;
            self.unused_sites.extend((!is_needed).then_some(*number));
            is_needed
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::peak_error::PeakError;
    use super::*;

    fn origin(site: u32, kind: BlockKind) -> Origin {
        Origin { stack: Node::default(), thread: ThreadId(site), task: Task::default(), kind, size_class: 4 }
    }

    fn by_site(amounts: impl Iterator<Item = (Origin, Amount)>) -> [u64; 4] {
        let mut sums = [0; 4];
        for (origin, amount) in amounts {
            sums[origin.thread.0 as usize] += amount.bytes;
        }
        sums
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_peak_and_the_leaks_are_those_of_a_full_recount(
            steps in prop::collection::vec((0..5, 0..30u64, 0..4u32, 1..12u64), 0..80),
        ) {
            // Each block by its address, and each mapped byte by its own.
            let (mut blocks, mut bytes) = (BTreeMap::new(), BTreeMap::new());
            let (mut ledger, mut peak, mut live) = (Ledger::default(), [0; 4], [0; 4]);
            for (action, address, site, size) in steps {
                let range = address..address + size;
                match action {
                    0 => {
                        ledger.allocate(address, origin(site, BlockKind::Heap), size, 0);
                        blocks.insert(address, (site, size));
                    }
                    1 => prop_assert_eq!(ledger.free(address, false).is_some(), blocks.remove(&address).is_some()),
                    2 => {
                        ledger.map(address, origin(site, BlockKind::Mapped), size, true);
                        bytes.extend(range.map(|byte| (byte, (site, 1))));
                    }
                    3 => {
                        ledger.unmap(range.clone());
                        bytes.retain(|byte, _| !range.contains(byte));
                    }
                    _ => ledger.sweep(),
                }
                live = [0; 4];
                for (site, size) in blocks.values().chain(bytes.values()) { live[*site as usize] += size; }
                if live.iter().sum::<u64>() > peak.iter().sum() {
                    peak = live;
                }
            }
            prop_assert_eq!(by_site(ledger.at_peak()), peak);
            prop_assert_eq!(by_site(ledger.live()), live);
            prop_assert_eq!(by_site(ledger.live_by_birth().map(|(origin, _, amount)| (origin, amount))), live);
        }
    }

    /// The true peak of a process that holds `held` blocks and churns `churned` at a time, and its sampled ledger.
    fn sampled_process(random: &mut fastrand::Rng, held: u64, churned: u64, interval: u32) -> (u64, Ledger) {
        const SIZE: u64 = 200;
        let mut ledger = Ledger::default();
        let mut allocate = |ledger: &mut Ledger, address: u64| {
            if random.f64() * stands_for(SIZE, interval) < 1.0 {
                ledger.allocate(address, origin(0, BlockKind::Heap), SIZE, interval);
            }
        };
        for address in 0..held {
            allocate(&mut ledger, address);
        }
        for _ in 0..3000_u64.checked_div(churned).unwrap_or(0) {
            for address in held..held + churned {
                allocate(&mut ledger, address);
            }
            for address in held..held + churned {
                let _ = ledger.free(address, churned == 1);
            }
        }
        for address in 0..held {
            let _ = ledger.free(address, false);
        }
        ((held + churned) * SIZE, ledger)
    }

    #[test]
    fn the_stated_error_covers_the_peak_of_one_process_or_of_many() {
        fastrand::seed(1);
        let mut random = fastrand::Rng::with_seed(2);
        for (processes, interval, trials) in [(1, 4096, 400), (60, 65_536, 5)] {
            for (held, churned) in [(1000, 0), (1000, 1), (1000, 30), (300, 1000), (0, 30)] {
                let mut misses = 0;
                for _ in 0..trials {
                    let (mut error, mut truth, mut bytes, mut variance) = (PeakError::default(), 0, 0, 0);
                    for _ in 0..processes {
                        let (peak, ledger) = sampled_process(&mut random, held, churned, interval);
                        truth += peak;
                        variance += error.add(ledger.peak_gaps());
                        for (_, amount) in ledger.at_peak() {
                            (bytes, variance) = (bytes + amount.bytes, variance + amount.variance);
                        }
                    }
                    misses += u32::from(bytes.abs_diff(truth) as f64 > 1.96 * (variance as f64).sqrt());
                    // Blocks that are freed at once must not add an interval to each process.
                    assert!(churned != 1 || processes == 1 || bytes.abs_diff(truth) < truth / 4);
                }
                assert!(
                    misses <= 1 + trials * 7 / 100,
                    "{misses} of {trials}: {processes} x {held}, {churned}"
                );
            }
        }
    }

    #[test]
    fn a_site_has_one_row_an_interval_however_often_it_allocates() {
        let mut ledger = Ledger::default();
        for call in 0..3000 {
            (ledger.now, ledger.interval_start) = (call, call / 1000 * 1000);
            ledger.allocate(8, origin(call as u32 % 2, BlockKind::Heap), 10, 0);
            ledger.free(8, true);
        }
        assert_eq!(ledger.rows.iter().map(|row| row.certain).collect::<Vec<_>>(), [[5000, 500, 500]; 6]);
    }
}
