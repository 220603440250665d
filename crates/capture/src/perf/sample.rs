//! A sample record, and its stacks as a [`StackSample`].

use farprof_unwind::{Arch, Registers};
use farprof_wire::{StackEnd, UNKNOWN_CPU};

use super::arch::dwarf_number;
use super::{Body, Fields, Layout, Record, fields, read_fields};
use crate::{Moment, StackSample, UserStack};

const MODE_MASK: u16 = 7;
const MODE_KERNEL: u16 = 1;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_COUNTERS: u64 = 1 << 19;
const ABI_64: u64 = 2;
/// Entries of a call chain from here up are markers.
const FIRST_CONTEXT: u64 = -4095i64 as u64;
const CONTEXT_KERNEL: u64 = -128i64 as u64;
const CONTEXT_USER: u64 = -512i64 as u64;

/// What the record lacks is zero or empty.
#[derive(Debug, Clone, Copy, Default)]
pub struct PerfSample<'a> {
    pub in_kernel: bool,
    pub ip: u64,
    pub addr: u64,
    pub period: u64,
    /// Of a memory access: its latency, and a `perf_mem_data_src`.
    pub weight: u64,
    pub data_source: u64,
    pub call_chain: &'a [[u8; 8]],
    pub raw: &'a [u8],
    /// The source, target and flags of each branch, newest first.
    pub branches: &'a [[[u8; 8]; 3]],
    /// The event excludes the kernel, but its interrupt came late, when the thread had entered it.
    skidded: bool,
    /// `None` when the event takes no user registers, and zero for a kernel thread.
    abi: Option<u64>,
    register_mask: u64,
    registers: &'a [[u8; 8]],
    /// `None` when the event copies none.
    stack: Option<&'a [u8]>,
}

/// What a [`StackSample`] borrows, kept between samples.
#[derive(Default)]
pub struct SampleScratch {
    kernel: Vec<u64>,
    user: Vec<u64>,
    registers: Registers,
}

impl<'a> PerfSample<'a> {
    pub(super) fn parse(layout: &Layout, misc: u16, mut body: Fields<'a>) -> Option<Record<'a>> {
        let has = |field: u64| layout.sample_type & field != 0;
        let mut next = |field: u64| body.u64_if(has(field));
        let (identifier, ip, task) = (next(fields::IDENTIFIER)?, next(fields::IP)?, next(fields::TID)?);
        let (time, addr, id) = (next(fields::TIME)?, next(fields::ADDR)?, next(fields::ID)?);
        let (_, cpu, period) = (next(fields::STREAM_ID)?, next(fields::CPU)?, next(fields::PERIOD)?);
        let in_kernel = misc & MODE_MASK == MODE_KERNEL;
        let skidded = in_kernel && layout.exclude_kernel;
        let mut sample = Self { in_kernel, ip, addr, period, skidded, ..Self::default() };

        if has(fields::READ) {
            let words = |some: u64| u64::from((layout.read_format & some).count_ones());
            let values = if layout.read_format & read_fields::GROUP != 0 { body.u64()? } else { 1 };
            body.words(words(read_fields::TIME_ENABLED | read_fields::TIME_RUNNING))?;
            body.words(values.checked_mul(1 + words(read_fields::ID | read_fields::LOST))?)?;
        }
        let entries = body.u64_if(has(fields::CALLCHAIN))?;
        sample.call_chain = body.words(entries)?;
        if has(fields::RAW) {
            let length = body.u32()?;
            sample.raw = body.bytes(length.into())?;
        }
        if has(fields::BRANCH_STACK) {
            let branches = body.u64()?;
            body.u64_if(layout.branch_sample_type & BRANCH_HW_INDEX != 0)?;
            sample.branches = body.words(branches.checked_mul(3)?)?.as_chunks().0;
            body.words(if layout.branch_sample_type & BRANCH_COUNTERS != 0 { branches } else { 0 })?;
        }
        if has(fields::REGS_USER) {
            let abi = *sample.abi.insert(body.u64()?);
            sample.register_mask = if abi == 0 { 0 } else { layout.sample_regs_user };
            sample.registers = body.words(sample.register_mask.count_ones().into())?;
        }
        if let reserved @ 1.. = body.u64_if(has(fields::STACK_USER))? {
            // Past the length that follows it, the space holds older records.
            sample.stack = Some(Fields(body.bytes(reserved)?).bytes(body.u64()?)?);
        }
        let weight = body.u64_if(has(fields::WEIGHT | fields::WEIGHT_STRUCT))?;
        sample.weight = if has(fields::WEIGHT_STRUCT) { weight as u32 as u64 } else { weight };
        sample.data_source = body.u64_if(has(fields::DATA_SRC))?;

        let cpu = if has(fields::CPU) { cpu as u32 } else { UNKNOWN_CPU };
        let at = Moment { time, pid: task as u32, tid: (task >> 32) as u32, cpu };
        Some(Record { at, event_id: id.max(identifier), body: Body::Sample(sample) })
    }

    /// Whether its event takes user registers.
    pub fn has_registers(&self) -> bool {
        self.abi.is_some()
    }

    /// The bytes from the user's stack pointer up.
    pub fn stack_copy(&self) -> &'a [u8] {
        self.stack.unwrap_or_default()
    }

    /// `arch` is `None` for an architecture that cannot be unwound.
    pub fn stack_sample<'s>(
        &self,
        at: Moment,
        arch: Option<Arch>,
        scratch: &'s mut SampleScratch,
    ) -> StackSample<'s>
    where
        'a: 's,
    {
        let SampleScratch { kernel, user, registers } = scratch;
        kernel.clear();
        user.clear();
        let mut context = if self.in_kernel { CONTEXT_KERNEL } else { CONTEXT_USER };
        for entry in self.call_chain.iter().map(|entry| u64::from_le_bytes(*entry)) {
            match context {
                _ if entry >= FIRST_CONTEXT => context = entry,
                CONTEXT_KERNEL => kernel.push(entry),
                CONTEXT_USER => user.push(entry),
                _ => {}
            }
        }
        let has_user_chain = !user.is_empty();
        let leaf_side = if self.in_kernel { &mut *kernel } else { &mut *user };
        if leaf_side.is_empty() {
            leaf_side.push(self.ip);
        }
        // The event happened in user mode, near where the thread left it. Without registers or a
        // chain that place is unknown, as address zero is.
        if self.skidded {
            kernel.clear();
            if user.is_empty() && self.registers.is_empty() {
                user.push(0);
            }
        }

        let stack = match (self.abi, arch) {
            (Some(0), _) if user.is_empty() => UserStack::None,
            (Some(abi @ 1..), Some(arch)) if !has_user_chain || self.stack.is_some() => {
                self.read_registers(arch, registers);
                if abi == ABI_64 || arch.narrow().is_some() || arch.word_bytes() == 4 {
                    UserStack::Copied { registers, bytes: self.stack.unwrap_or_default() }
                } else {
                    user.clear();
                    user.extend(registers.get(arch.program_counter()));
                    UserStack::Chain(user, StackEnd::NotUnwound)
                }
            }
            _ if self.call_chain.is_empty() => UserStack::Chain(user, StackEnd::NotUnwound),
            _ => UserStack::Chain(user, StackEnd::Unstated),
        };
        StackSample { at, kernel, user: stack, user_chain: user }
    }

    /// The user registers, which hold the arguments when the sample is at a system call.
    pub fn read_registers(&self, arch: Arch, registers: &mut Registers) {
        *registers = Registers::default();
        let mut mask = self.register_mask;
        for value in self.registers {
            let index = mask.trailing_zeros() as u16;
            mask &= mask.wrapping_sub(1);
            registers.set(dwarf_number(arch, index), Some(u64::from_le_bytes(*value)));
        }
    }
}
