//! Hardware breakpoints on a few functions in a few threads, for a few milliseconds.

use std::hint::black_box;
use std::io;
use std::ops::Range;

use farprof_elf::ProcessAddr;
use farprof_sys::perf::{Attr, Counts, Event, Watch, abi};
use farprof_sys::{clock, probe};

use super::estimate::Glimpse;
use super::lines::line_of;
use crate::collector::MILLISECOND;
use crate::collector::events::scale_of;
use crate::collector::feed::{counting_attr, keep_apart};

/// When traps take more of a thread's time than this, too little is left to tell its true pace.
const SWAMPED_LOAD: f64 = 0.4;
/// A thread that ran only for a moment can look swamped by a call or two.
const SWAMPING_HITS: u64 = 16;
const MIN_RUNNING_NS: u64 = MILLISECOND / 2;
/// The standard error of a trap's cost in the program, as a share of its cost in the trial.
const COST_DOUBT: f64 = 0.2;
/// The most of its time that code beside a breakpoint loses. It may lose none.
pub const DRAG: f64 = 0.55;
/// So that two standard errors cover all of that.
const DRAG_DOUBT: f64 = 0.5;
const INSTRUCTIONS_DOUBT: f64 = 0.05;
/// No architecture has more.
const MAX_SLOTS: usize = 16;

pub fn breakpoint(address: ProcessAddr) -> Attr {
    let mut attr = probe::breakpoint(counting_attr(0, 0), address.0);
    attr.set_inherit(1);
    attr
}

pub fn user_instructions() -> Attr {
    let mut attr = counting_attr(abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_INSTRUCTIONS.into());
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr.set_inherit(1);
    attr
}

pub fn scaled(counts: Counts) -> f64 {
    counts.value as f64 * scale_of(counts.running_ns, counts.enabled_ns)
}

/// What this machine's breakpoints can do.
#[derive(Debug, Clone, Copy)]
pub struct Breakpoints {
    pub slots: usize,
    /// What a hit costs: about 1 µs on bare metal, and ten times that in a virtual machine.
    pub hit_ns: f64,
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
            (0..CALLS).for_each(|_| call());
            clock::own_thread_cpu() - start
        });
        rounds.sort_unstable();
        let counts = events.first()?.counts().ok()?.value == CALLS * rounds.len() as u64;
        counts.then_some(Self { slots, hit_ns: rounds[rounds.len() / 2] as f64 / CALLS as f64 })
    }
}

struct Thread {
    breakpoints: Vec<Event>,
    instructions: Option<Event>,
    _apart: Event,
}

pub struct Window {
    pub addresses: Vec<ProcessAddr>,
    threads: Vec<Thread>,
    /// The CPU time of the code that lies beside each address, and beside any.
    beside_ns: Vec<u64>,
    beside_any_ns: u64,
}

/// What a window has seen so far.
#[derive(Default)]
pub struct Seen {
    /// For each address.
    pub glimpses: Vec<Glimpse>,
    /// For each address, the largest share of any one thread's time that its traps took.
    pub loads: Vec<f64>,
    /// The time that hits took in all threads, and the most that code beside the breakpoints lost.
    pub trapped_ns: f64,
    pub dragged_ns: f64,
    /// Both of those in the thread that lost most.
    pub worst_ns: f64,
    pub running_threads: usize,
    running_ns: u64,
    swamped: bool,
}

/// The share of a window that may have been lost beside its breakpoints.
fn drag(beside_ns: u64, running_ns: u64) -> f64 {
    DRAG * (beside_ns as f64 / running_ns.max(1) as f64).min(1.0)
}

impl Window {
    /// With `by_instructions`, progress is in instructions, and otherwise in nanoseconds.
    pub fn open(tids: &[u32], addresses: Vec<ProcessAddr>, by_instructions: bool) -> io::Result<Self> {
        let open_on = |tid: u32| {
            let open = |attr| Event::open(&attr, Watch::Thread(tid), None);
            let _apart = keep_apart(tid)?;
            let breakpoints =
                addresses.iter().map(|address| open(breakpoint(*address))).collect::<io::Result<_>>()?;
            // Last, and read first: a thread that is not trapped runs many times more of them.
            Ok(Thread {
                _apart,
                breakpoints,
                instructions: by_instructions.then(|| open(user_instructions())).transpose()?,
            })
        };
        let has_ended = |thread: &io::Result<_>| {
            thread.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
        };
        let threads = tids
            .iter()
            .map(|tid| open_on(*tid))
            .filter(|thread| !has_ended(thread))
            .collect::<io::Result<_>>()?;
        Ok(Self { beside_ns: vec![0; addresses.len()], beside_any_ns: 0, addresses, threads })
    }

    /// Takes a sample of code that runs in these lines.
    pub fn sample(&mut self, lines: &Range<u64>, cpu_ns: u64) {
        let is_beside = |address: &ProcessAddr| lines.contains(&line_of(*address));
        for (address, beside_ns) in self.addresses.iter().zip(&mut self.beside_ns) {
            *beside_ns += if is_beside(address) { cpu_ns } else { 0 };
        }
        self.beside_any_ns += if self.addresses.iter().any(is_beside) { cpu_ns } else { 0 };
    }

    pub fn read(&self, hit_ns: f64) -> Seen {
        let counts = |event: &Event| event.counts().unwrap_or_default();
        let threads = self.threads.iter().map(|thread| {
            let instructions = thread.instructions.as_ref().map(|event| scaled(counts(event)));
            // Backwards, so that each address is watched for all of the time that the later ones are.
            let mut hits: Vec<_> = thread.breakpoints.iter().rev().map(counts).collect();
            hits.reverse();
            (hits, instructions)
        });
        let mut seen =
            Seen::of(&threads.collect::<Vec<_>>(), self.beside_any_ns, self.addresses.len(), hit_ns);
        for (load, beside_ns) in seen.loads.iter_mut().zip(&self.beside_ns) {
            *load += drag(*beside_ns, seen.running_ns);
        }
        seen
    }
}

impl Seen {
    /// `threads` has each thread's counts by address, and its instructions.
    fn of(threads: &[(Vec<Counts>, Option<f64>)], beside_ns: u64, addresses: usize, hit_ns: f64) -> Self {
        let mut seen = Self {
            glimpses: vec![Glimpse::default(); addresses],
            loads: vec![0.0; addresses],
            ..Self::default()
        };
        // For each address: the calls that an undisturbed thread would have made, and in how much progress.
        let mut paces = vec![(0.0, 0.0); addresses];
        let mut needs_bound = false;
        for (counts, instructions) in threads {
            let load_of =
                |counts: &Counts| (counts.value as f64 * hit_ns / counts.running_ns.max(1) as f64).min(1.0);
            let load = counts.iter().map(load_of).sum::<f64>().min(1.0);
            let ran = counts.iter().map(|counts| counts.running_ns).max().unwrap_or(0);
            let swamped =
                load > SWAMPED_LOAD && counts.iter().map(|counts| counts.value).sum::<u64>() >= SWAMPING_HITS;
            seen.running_ns += ran;
            seen.running_threads += usize::from(ran > 0);
            seen.trapped_ns += load * ran as f64;
            seen.worst_ns = seen.worst_ns.max(load * ran as f64);
            seen.swamped |= swamped;
            needs_bound |= swamped && instructions.is_none();
            // The cost of a trap is known too roughly to take all of a swamped thread's time away.
            let slowed = if instructions.is_some() { 0.0 } else { load.min(SWAMPED_LOAD) };
            for (place, counts) in counts.iter().enumerate() {
                let (glimpse, pace) = (&mut seen.glimpses[place], &mut paces[place]);
                let calls = counts.value as f64 / if needs_bound { 1.0 } else { 1.0 - slowed };
                let span = instructions.unwrap_or(counts.running_ns as f64);
                glimpse.hits += counts.value;
                glimpse.progress += instructions.unwrap_or(span * (1.0 - load));
                glimpse.doubt +=
                    calls * instructions.map_or(COST_DOUBT * slowed / (1.0 - slowed), |_| INSTRUCTIONS_DOUBT);
                *pace = (pace.0 + calls, pace.1 + span);
                if counts.running_ns >= MIN_RUNNING_NS || swamped {
                    seen.loads[place] = seen.loads[place].max(load_of(counts));
                }
            }
        }
        let drag = drag(beside_ns, seen.running_ns);
        seen.dragged_ns = drag * seen.running_ns as f64;
        seen.worst_ns += seen.dragged_ns / seen.running_threads.max(1) as f64;
        let is_by_time = threads.iter().any(|thread| thread.1.is_none());
        for (glimpse, (calls, span)) in seen.glimpses.iter_mut().zip(paces) {
            glimpse.rate =
                (span > 0.0 && (seen.running_ns >= MIN_RUNNING_NS || seen.swamped)).then(|| calls / span);
            glimpse.doubt /= f64::max(calls, 1.0);
            glimpse.doubt += if is_by_time { DRAG_DOUBT * drag / (1.0 - drag) } else { 0.0 };
            glimpse.swamped = needs_bound;
        }
        seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls a millisecond, or for each million instructions, that 10 ms with these hits show.
    fn rate(hits: u64, instructions: Option<f64>) -> (f64, bool) {
        let counts = Counts { value: hits, running_ns: 10 * MILLISECOND, ..Counts::default() };
        let glimpse = Seen::of(&[(vec![counts], instructions)], 0, 1, 10_000.0).glimpses[0];
        ((glimpse.rate.unwrap() * 1e6).round(), glimpse.swamped)
    }

    #[test]
    fn a_loop_beside_a_breakpoint_costs_and_widens_the_error_to_twice_the_rate() {
        let counts = Counts { value: 2, running_ns: 2 * MILLISECOND, ..Counts::default() };
        let seen = Seen::of(&[(vec![counts], None)], 2 * MILLISECOND, 1, 10_000.0);
        assert!(seen.worst_ns > 1e6 && 1.96 * seen.glimpses[0].doubt > 1.0);
    }

    #[test]
    fn the_rate_allows_for_the_time_in_traps_until_they_swamp_the_thread() {
        assert_eq!(rate(200, None), (25.0, false), "2 of the 10 ms went to traps");
        assert_eq!(rate(950, None), (95.0, true));
        assert_eq!(rate(950, Some(19_000.0)), (50_000.0, false), "a call every 20 instructions");
    }
}
