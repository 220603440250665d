//! Lays out and writes the region that goes beside a binary: a few pointers, a trampoline for
//! each site, and then the counters.

use std::ops::Range;

use farprof_elf::ElfAddr;

use crate::instruction::{Flow, sweep};
use crate::plan::{Edit, Plan, Site};

/// Code of the caller's that a trampoline also calls. It must keep all registers and the flags.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// The dynamic loader has changed its list of libraries.
    Load,
    Execve,
    Prctl,
    Syscall,
}

/// The pointers at the region's start are the hooks' addresses, and then the counters'.
pub(crate) const COUNTERS_SLOT: usize = 4;
const FIRST_TRAMPOLINE: usize = 64;
const TRAMPOLINE_ALIGNMENT: usize = 16;
/// Processors fetch cache lines in pairs.
const SHARD_ALIGNMENT: usize = 128;
const MAX_SHARDS: usize = 64;
/// All counters are read each second, so a large binary gets fewer shards.
const MAX_COUNTER_BYTES: usize = 8 << 20;

/// Each function has a counter in every shard, so that threads do not share a cache line. The
/// additions are atomic, so two threads on one shard lose only time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sharding {
    /// Needs x86-64's `rdpid`.
    ByCpu,
    /// By a hash of the stack pointer or the thread pointer.
    ByThread,
}

/// The shape of a plan's region, wherever it lies.
pub struct Layout {
    sharding: Sharding,
    shards: usize,
    shard_bytes: usize,
    /// Where each site's trampoline starts.
    offsets: Vec<u32>,
    /// A whole number of pages, as is `bytes`. The counters follow.
    pub code_bytes: usize,
    pub bytes: usize,
}

/// Where a binary and its region lie in a process.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placement {
    /// What to add to the binary's addresses.
    pub bias: u64,
    pub region: u64,
    /// By [`Hook`].
    pub hooks: [u64; COUNTERS_SLOT],
}

#[derive(Clone, Copy)]
pub(crate) struct Counter {
    pub sharding: Sharding,
    pub shard_mask: u8,
    pub shard_bytes: u32,
    pub offset: u32,
    pub hook: Option<Hook>,
}

/// Collects one trampoline, and what each part of it stands for.
#[derive(Default)]
pub(crate) struct Emitter {
    placement: Placement,
    offset: u64,
    code: Vec<u8>,
    /// From each offset on: the address in the function, and how far the stack pointer has moved.
    origins: Vec<(usize, u64, u32)>,
}

impl Emitter {
    pub fn put(&mut self, bytes: &[u8]) {
        self.code.extend(bytes);
    }

    pub fn slot(&self, slot: usize) -> u64 {
        self.placement.region.wrapping_sub(self.placement.bias).wrapping_add(8 * slot as u64)
    }

    pub fn here(&self) -> u64 {
        self.slot(0).wrapping_add(self.offset + self.code.len() as u64)
    }

    pub fn in_process(&self, address: u64) -> u64 {
        address.wrapping_add(self.placement.bias)
    }

    fn stands_for(&mut self, address: u64) {
        self.origins.push((self.code.len(), address, 0));
    }

    pub fn pushed(&mut self, bytes: u32) {
        let address = self.origins.last().map_or(0, |origin| origin.1);
        self.origins.push((self.code.len(), address, bytes));
    }
}

impl Plan {
    /// Its length depends on neither the placement nor the number of shards.
    fn emit(&self, index: usize, layout: &Layout, out: &mut Emitter) {
        let site = &self.sites[index];
        out.offset = layout.offsets[index].into();
        out.code.clear();
        out.origins.clear();
        let counter = Counter {
            sharding: layout.sharding,
            shard_mask: (layout.shards - 1) as u8,
            shard_bytes: layout.shard_bytes as u32,
            offset: 8 * index as u32,
            hook: site.hook,
        };
        out.stands_for(site.start);
        (self.encoder.count)(out, counter);
        let (mut end, mut goes_on) = (site.start, true);
        for (address, instruction) in sweep(self.machine, &site.code[..site.moved.into()], site.start) {
            let Some(instruction) = instruction else { break };
            let bytes = &site.code[(address - site.start) as usize..][..instruction.length];
            end = address + instruction.length as u64;
            goes_on = instruction.falls_through() && !matches!(instruction.flow, Flow::Call(_));
            out.stands_for(address);
            (self.encoder.relocate)(out, &instruction, bytes, end);
        }
        if goes_on {
            out.stands_for(end);
            out.put(&(self.encoder.jump)(out.here(), end));
        }
    }

    /// With a shard for each of `cpus`, or fewer.
    pub fn layout(&self, sharding: Sharding, cpus: usize, page: usize) -> Layout {
        let shard_bytes = (8 * self.sites.len().max(1)).next_multiple_of(SHARD_ALIGNMENT);
        // Hashes collide, so they need more.
        let wanted = if sharding == Sharding::ByCpu || cpus == 1 { cpus } else { 8 * cpus };
        let affordable = 1 << (MAX_COUNTER_BYTES / shard_bytes).max(1).ilog2();
        let shards = wanted.next_power_of_two().min(MAX_SHARDS).min(affordable);
        let mut layout =
            Layout { sharding, shards, shard_bytes, offsets: Vec::new(), code_bytes: 0, bytes: 0 };
        let (mut end, mut out) = (FIRST_TRAMPOLINE, Emitter::default());
        for index in 0..self.sites.len() {
            layout.offsets.push(end as u32);
            self.emit(index, &layout, &mut out);
            end += out.code.len().next_multiple_of(TRAMPOLINE_ALIGNMENT);
        }
        layout.code_bytes = end.next_multiple_of(page);
        layout.bytes = layout.code_bytes + (shards * shard_bytes).next_multiple_of(page);
        layout
    }

    /// The process addresses that all of the region must lie within, for its jumps to reach.
    pub fn reach(&self, bias: u64) -> Range<u64> {
        let reach = self.encoder.reach;
        let (low, high) = (self.reached.start.saturating_add(bias), self.reached.end.saturating_add(bias));
        high.saturating_sub(reach)..low.saturating_add(reach)
    }

    /// What the region holds before its counters.
    pub fn code(&self, layout: &Layout, placement: Placement) -> Vec<u8> {
        let slots = placement.hooks.into_iter().chain([placement.region + layout.code_bytes as u64]);
        let mut code: Vec<u8> = slots.flat_map(u64::to_le_bytes).collect();
        let mut out = Emitter { placement, ..Emitter::default() };
        for index in 0..self.sites.len() {
            self.emit(index, layout, &mut out);
            code.resize(out.offset as usize, 0);
            code.extend(&out.code);
        }
        code
    }

    /// The jumps to the trampolines, sorted.
    pub fn edits(&self, layout: &Layout, placement: Placement) -> Vec<Edit> {
        let mut edits = Vec::with_capacity(self.sites.len());
        for (Site { start, code, moved, island, .. }, offset) in self.sites.iter().zip(&layout.offsets) {
            let trampoline = (placement.region + u64::from(*offset)).wrapping_sub(placement.bias);
            let bytes = match island.zip(self.encoder.short_jump) {
                Some((address, (short_jump, _))) => {
                    edits.push(Edit {
                        address,
                        bytes: (self.encoder.jump)(address, trampoline),
                        expected: Vec::new(),
                    });
                    short_jump(*start, address)
                }
                None => (self.encoder.jump)(*start, trampoline),
            };
            let expected = code[..bytes.len().max((*moved).into())].to_vec();
            edits.push(Edit { address: *start, bytes, expected });
        }
        edits.sort_by_key(|edit| edit.address);
        edits
    }

    /// For a thread at `offset` in the region: where it is in its function, and how many bytes
    /// the trampoline has on the stack.
    pub fn origin(&self, layout: &Layout, offset: u64) -> Option<(ElfAddr, u32)> {
        let index = layout.offsets.partition_point(|start| u64::from(*start) <= offset).checked_sub(1)?;
        let mut out = Emitter::default();
        self.emit(index, layout, &mut out);
        let within = Some((offset - out.offset) as usize).filter(|within| *within < out.code.len())?;
        out.origins.iter().rfind(|origin| origin.0 <= within).map(|origin| (ElfAddr(origin.1), origin.2))
    }
}

impl Layout {
    /// Where the counters of the function at `index` lie in the region, in words.
    pub fn counters(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        (self.code_bytes / 8 + index..).step_by(self.shard_bytes / 8).take(self.shards)
    }
}
