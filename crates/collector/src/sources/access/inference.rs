//! Gives [`Listing::accesses`] the code and the memory of a timer sample.

use farprof_access::{Accesses, Certainty, Listing, Value};
use farprof_capture::perf::PerfSample;
use farprof_capture::{AddressSpace, Moment};
use farprof_elf::{Machine, ProcessAddr};
use farprof_sys::memory::read_process;
use farprof_unwind::{Arch, Memory, Registers, StackCopy};
use farprof_wire::ModuleId;
use rustc_hash::FxHashMap;

use crate::MILLISECOND;
use crate::sink::Sink;

/// Of code with no known function, this much is read on each side of a sample.
const WINDOW_BYTES: u64 = 192;
/// Listings are kept for this much code.
const MAX_LISTED_BYTES: usize = 8 << 20;
/// While pointers are read from the live process, samples wait no longer than this.
const PROMPT_INTERVAL: u64 = 5 * MILLISECOND;
/// The summary explains what takes this share of the samples in user mode.
const NOTABLE: f64 = 0.05;

pub struct Found {
    pub accesses: Accesses,
    pub sp: u64,
}

/// A word of a live process, as it was read for a sample.
struct Reading {
    time: u64,
    value: Option<Value>,
}

pub struct Inference {
    /// By the module and the start of the function.
    listings: FxHashMap<(ModuleId, u64), Listing>,
    listed_bytes: usize,
    /// By the pid and the address.
    readings: FxHashMap<(u32, u64), Reading>,
    has_read: bool,
    pub next_wake: u64,
    samples: u64,
    in_shim: u64,
    unread: u64,
}

impl Default for Inference {
    fn default() -> Self {
        let (listings, listed_bytes, readings, has_read, samples, in_shim, unread) = Default::default();
        Self { listings, listed_bytes, readings, has_read, next_wake: u64::MAX, samples, in_shim, unread }
    }
}

impl Inference {
    /// For a sample in user mode.
    pub fn accesses(&mut self, at: Moment, sample: &PerfSample, space: &AddressSpace) -> Option<Found> {
        self.samples += 1;
        let module = space.find(ProcessAddr(sample.ip));
        if module.is_some_and(|(module, _)| module.definition.path.contains("libfarprof-")) {
            self.in_shim += 1;
            return None;
        }
        let found = self.follow(at, sample, space);
        self.unread += u64::from(found.is_none());
        found
    }

    fn follow(&mut self, at: Moment, sample: &PerfSample, space: &AddressSpace) -> Option<Found> {
        let (mut registers, pc) = (Registers::default(), sample.ip);
        sample.read_registers(Arch::NATIVE, &mut registers);
        let sp = registers.get(Arch::NATIVE.stack_pointer())?;
        let (module, address) = space.find(ProcessAddr(pc))?;
        // Generated code is as wide as the files around it.
        let elf = module.elf().or_else(|| space.modules().find_map(|piece| piece.1.elf()));
        elf.filter(|elf| elf.machine == Machine::X86_64)?;

        let mut stack = StackCopy { start: sp, bytes: sample.stack_copy() };
        let mut memory = |address: u64, may_read_live: bool| match stack.word(address) {
            None if may_read_live => {
                self.has_read = true;
                read_live(&mut self.readings, at, address)
            }
            word => word.map(Value::exact),
        };
        let in_function = module.tables().and_then(|tables| {
            let bounds = tables.function_bounds(address)?;
            let code =
                tables.elf().bytes_from(bounds.start)?.get(..(bounds.end.0 - bounds.start.0) as usize)?;
            Some((bounds.start.0, code)).filter(|_| code.len() <= MAX_LISTED_BYTES)
        });
        let accesses = in_function.and_then(|(start, code)| {
            let listing = self.listings.entry((module.id, start)).or_insert_with(|| {
                self.listed_bytes += code.len();
                Listing::new(code)
            });
            listing.accesses(code, pc.wrapping_sub(address.0 - start), pc, &registers, &mut memory)
        });
        let accesses = accesses.or_else(|| {
            let (start, mut code) = (pc.checked_sub(WINDOW_BYTES)?, [0; 2 * WINDOW_BYTES as usize]);
            let length = read_process(at.pid, start, &mut code).ok()?;
            let code = &code[..length];
            Listing::new(code).accesses(code, start, pc, &registers, &mut memory)
        });
        Some(Found { accesses: accesses?, sp })
    }

    pub fn end_turn(&mut self, now: u64) {
        if std::mem::take(&mut self.has_read) {
            self.next_wake = now + PROMPT_INTERVAL;
        } else if now >= self.next_wake {
            self.next_wake = u64::MAX;
        }
    }

    pub fn tick(&mut self) {
        self.readings.clear();
        if self.listed_bytes > MAX_LISTED_BYTES {
            (self.listings, self.listed_bytes) = Default::default();
        }
    }

    pub fn explain(&self, sink: &mut Sink) {
        let share = |part: u64| Some(part as f64 / self.samples as f64).filter(|share| *share >= NOTABLE);
        if let Some(share) = share(self.in_shim) {
            sink.explain(format!(
                "{:.0}% of the time in user mode went to noting heap blocks, and is not in access-time. \
                 `-k min-block-bytes=4096` names only large blocks, and costs far less.",
                100.0 * share
            ));
        }
        if let Some(share) = share(self.unread) {
            sink.warn(format!(
                "access-time lacks {:.0}% of the samples in user mode: their code is 32-bit, or could not be read.",
                100.0 * share
            ));
        }
    }
}

/// The process has run on since the sample, so a word is exact only if it is what it was for the sample before.
fn read_live(readings: &mut FxHashMap<(u32, u64), Reading>, at: Moment, address: u64) -> Option<Value> {
    let last = readings.entry((at.pid, address)).or_insert(Reading { time: u64::MAX, value: None });
    if last.time != at.time {
        let mut word = [0; 8];
        let read = read_process(at.pid, address, &mut word).ok().filter(|length| *length == word.len());
        let number = u64::from_le_bytes(word);
        let is_steady = last.value.is_some_and(|last| last.number == number);
        let certainty = if is_steady { Certainty::Exact } else { Certainty::Stale };
        *last = Reading { time: at.time, value: read.map(|_| Value { number, certainty }) };
    }
    last.value
}
