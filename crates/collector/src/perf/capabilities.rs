//! Finds out what perf_event_open allows here, by trying: distributions backport features, so a
//! kernel's version says little.

use anyhow::{Result, bail};
use farprof_capture::perf::{fields, register_mask};
use farprof_log::info;
use farprof_sys::perf::{Attr, Event, Watch, abi};
use farprof_sys::procfs;
use farprof_unwind::Arch;
use farprof_wire::doctor::Obstacle;

use crate::obstacles;

/// The kernel's timers go no faster.
const MAX_FREQUENCY: u32 = 100_000;

#[derive(Debug, Clone, Copy)]
pub struct PerfCapabilities {
    pub kernel: bool,
    pub counts_losses: bool,
    pub build_ids: bool,
    pub monotonic_clock: bool,
    /// Mapping records identify their file, and name records mark an exec.
    pub mmap2: bool,
}

/// perf_event_open does not work for this user at all.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot use perf events: {}\n{}", .0.text, .0.remedy)]
pub struct PerfRefused(pub Obstacle);

/// An event that reports its id and how long it ran.
pub fn counting_attr(kind: u32, config: u64) -> Attr {
    let read_format =
        abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING | abi::PERF_FORMAT_ID;
    Attr { type_: kind, config, read_format: read_format.into(), ..Attr::default() }
}

/// An event that is there only for its ring or its records. The dummy event needs Linux 3.12.
pub fn idle_attr() -> Attr {
    counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into())
}

impl PerfCapabilities {
    pub fn probe() -> Result<Self, PerfRefused> {
        let mut found =
            Self { kernel: true, counts_losses: true, build_ids: true, monotonic_clock: true, mmap2: true };
        loop {
            let mut attr = found.task_records_attr();
            attr.set_disabled(1);
            // Nothing can be unwound without these, and some kernels that have perf events lack them.
            attr.sample_type = fields::REGS_USER | fields::STACK_USER;
            (attr.sample_regs_user, attr.sample_stack_user) = (register_mask(Arch::NATIVE), 8);
            info!("trying perf events with {found:?}");
            let Err(error) = Event::open(&attr, Watch::ThisThread, None) else { return Ok(found) };
            let candidates = match error.raw_os_error() {
                Some(libc::EACCES | libc::EPERM) => vec![&mut found.kernel],
                // Newest first.
                Some(libc::EINVAL | libc::E2BIG) => {
                    vec![
                        &mut found.counts_losses,
                        &mut found.build_ids,
                        &mut found.monotonic_clock,
                        &mut found.mmap2,
                    ]
                }
                _ => Vec::new(),
            };
            *candidates
                .into_iter()
                .find(|has| **has)
                .ok_or_else(|| PerfRefused(obstacles::to_perf(&error, 2)))? = false;
        }
    }

    /// Sets what all the events of a recording must share.
    pub fn limit(&self, attr: &mut Attr) {
        attr.set_exclude_hv((!self.kernel).into());
        if !self.kernel {
            attr.set_exclude_kernel(1);
            attr.set_exclude_callchain_kernel(1);
        }
        if self.counts_losses {
            attr.read_format |= u64::from(abi::PERF_FORMAT_LOST);
        }
        if self.monotonic_clock {
            attr.set_use_clockid(1);
            attr.clockid = libc::CLOCK_MONOTONIC;
        }
    }

    /// An event that reports forks, execs, mappings and exits, and each thread's time at its end.
    pub fn task_records_attr(&self) -> Attr {
        let mut attr = idle_attr();
        attr.set_task(1);
        attr.set_comm(1);
        attr.set_mmap(1);
        attr.set_mmap2(self.mmap2.into());
        attr.set_comm_exec(self.mmap2.into());
        attr.set_build_id(self.build_ids.into());
        attr.set_inherit_stat(1);
        self.limit(&mut attr);
        attr
    }
}

/// The kernel throttles what is faster than its limit, which it lowers by itself on slow machines.
pub fn max_frequency() -> u32 {
    let limit =
        procfs::read_text("/proc/sys/kernel/perf_event_max_sample_rate").and_then(|text| text.parse().ok());
    limit.unwrap_or(MAX_FREQUENCY).clamp(1, MAX_FREQUENCY)
}

pub fn checked_frequency(asked: Option<u32>, default: u32) -> Result<u32> {
    let limit = max_frequency();
    match asked {
        Some(asked) if asked == 0 || asked > limit => bail!(
            "cannot sample at {asked} Hz: the target's kernel.perf_event_max_sample_rate allows {limit}\n\
             Give a --frequency from 1 to {limit}."
        ),
        // The limit is applied to each tick, so a rate close to it is throttled too.
        _ => Ok(asked.unwrap_or(default.min(limit.div_ceil(2)))),
    }
}
