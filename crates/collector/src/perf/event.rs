//! An event as a source asks for it.

use farprof_sys::perf::{Attr, abi};

/// An event that ran for more than this share of the time had a counter to itself.
pub const WHOLE_SHARE: f64 = 0.99;

/// An event that was added to the run, on whichever threads and CPUs it is open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventId(pub(crate) usize);

#[derive(Clone)]
pub struct PerfEvent {
    /// What to sample, and how often. The stream adds the fields, the stack copy and the flags.
    pub attr: Attr,
    /// The CPUs that have its PMU. `None` for all.
    pub cpus: Option<Vec<u32>>,
    /// More fields of `sample_type`, from `ADDR` and those that follow the id: `PERIOD` or `RAW`, say.
    pub fields: u64,
    /// Whether its samples have registers and stacks.
    pub stack: bool,
    /// Which side ring takes its records, in place of the samples' ring.
    pub side_ring: Option<usize>,
    /// Whether to hand over its samples whatever task they were taken in.
    pub from_any_task: bool,
    /// Its source opens it on threads of its own choice, each with a ring: see `PerfStream::add_thread_ring`.
    pub is_per_thread: bool,
    /// It is in the group of the event that was added before it.
    pub follows: bool,
    /// It has no records, so a thread needs only one for all CPUs.
    pub is_only_counted: bool,
}

impl PerfEvent {
    pub fn new(attr: Attr) -> Self {
        Self {
            attr,
            cpus: None,
            fields: 0,
            stack: true,
            side_ring: None,
            from_any_task: false,
            is_per_thread: false,
            follows: false,
            is_only_counted: false,
        }
    }

    pub fn is_cpu_clock(&self) -> bool {
        (self.attr.type_, self.attr.config) == (abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into())
    }

    /// Whether its samples have stacks, and come at a steady rate that could wake us for each.
    pub fn is_steady(&self) -> bool {
        let is_clock = self.attr.type_ == abi::PERF_TYPE_SOFTWARE
            && self.attr.config <= abi::PERF_COUNT_SW_TASK_CLOCK.into();
        let is_timer = is_clock || self.attr.type_ == abi::PERF_TYPE_HARDWARE;
        is_timer && self.stack && self.side_ring.is_none() && !self.is_per_thread
    }
}

/// How many events each counted one stands for, of an event that was on a counter for `ran` of the time that `passed`.
pub fn scale_of(ran: u64, passed: u64) -> f64 {
    if ran == 0 || ran as f64 >= WHOLE_SHARE * passed as f64 { 1.0 } else { passed as f64 / ran as f64 }
}
