//! What this machine's hardware breakpoints can do, and where one counts calls.

use std::hint::black_box;

use farprof_capture::LoadedModule;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::{clock, probe};

use crate::perf::counting_attr;

/// No architecture has more.
const MAX_SLOTS: usize = 16;

pub fn breakpoint(address: ProcessAddr) -> Attr {
    probe::breakpoint(counting_attr(0, 0), address.0)
}

/// Whether the function at `start` loops back to its own first instruction. A breakpoint there would count
/// each iteration as a call.
pub fn starts_with_loop(module: &LoadedModule, start: ElfAddr) -> bool {
    let loops = || {
        let (elf, bounds) = (module.elf()?, module.tables()?.function_bounds(start)?);
        let code = elf.bytes_from(start)?.get(..(bounds.end.0 - start.0) as usize)?;
        Some(farprof_patch::jumps_to_start(elf.machine, code))
    };
    loops().unwrap_or(false)
}

#[derive(Debug, Clone, Copy)]
pub struct Breakpoints {
    pub slots: usize,
    /// What a hit costs: about 1 µs on bare metal, and ten times that in a virtual machine.
    pub hit_ns: u64,
}

#[inline(never)]
fn trial_function() {
    black_box(0x5eed_u32);
}

impl Breakpoints {
    /// `None` unless they count: some hypervisors offer ones that never fire.
    pub fn measure() -> Option<Self> {
        const CALLS: u64 = 40;
        let (call, address) =
            (black_box(trial_function as fn()), ProcessAddr(trial_function as fn() as usize as u64));
        let open = |_| Event::open(&breakpoint(address), Watch::ThisThread, None).ok();
        let mut events: Vec<Event> = (0..MAX_SLOTS).map_while(open).collect();
        let slots = events.len();
        events.truncate(1);
        let mut rounds = [0; 5].map(|_| {
            let start = clock::own_thread_cpu();
            for _ in 0..CALLS {
                call();
            }
            clock::own_thread_cpu() - start
        });
        rounds.sort_unstable();
        let counts = events.first()?.counts().ok()?.value == CALLS * rounds.len() as u64;
        counts.then_some(Self { slots, hit_ns: rounds[rounds.len() / 2] / CALLS })
    }
}
