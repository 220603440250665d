//! The time that a recording may take besides its samples. Each limit is set here and nowhere else.
//!
//! A [`Chore`] costs the collector, which rests in proportion after it. An [`Allowance`] is for what
//! costs the profiled program, or the link.

use farprof_sys::clock::{MILLISECOND, SECOND};

/// All chores together take at most this percentage of one CPU, whichever sources run.
const MAX_CHORES_PERCENT: u64 = 40;

/// Work that the collector repeats as often as it can afford to, as a percentage of one CPU.
#[derive(Clone, Copy)]
pub struct Chore(u64);

impl Chore {
    /// Reading blocked threads' stacks.
    pub const INSPECT_WAITS: Self = Self(10);
    /// Finding new threads and processes in /proc.
    pub const SCAN: Self = Self(5);
    /// Reading a process's mappings, or its threads' states, before a ptrace stop.
    pub const BEFORE_STOP: Self = Self(5);
    /// Turning perf events off and on.
    pub const TOGGLE: Self = Self(2);
    /// Reading resident sizes, or for `system-overview` the whole machine's totals.
    pub const RESIDENT_SIZE: Self = Self(2);
    /// Reading each thread's figures for `performance-snapshot`.
    pub const CENSUS: Self = Self(1);
    /// Looking for DPDK programs.
    pub const POLLS: Self = Self(1);
    /// Listing the members of a cgroup.
    pub const MEMBERS: Self = Self(1);

    /// Reading the owners of locks that have waiters.
    pub const LOCK_OWNERS: Self = Self(2);
    /// Reading where asyncio's tasks are suspended.
    pub const AWAITS: Self = Self(4);
    /// Reading the mappings of a process that touched memory in none that is known.
    pub const DATA_MAPPINGS: Self = Self(1);
    /// Reading the titles of processes.
    pub const TITLES: Self = Self(1);
    /// Reading the counters of a top-down tree, and again those of memory controllers.
    pub const COUNTERS: Self = Self(2);

    /// How long after a round that took `cost` the next may begin.
    pub const fn interval_after(self, cost: u64) -> u64 {
        cost * 100 / self.0
    }
}

const _: () = assert!(
    Chore::INSPECT_WAITS.0
        + Chore::SCAN.0
        + Chore::BEFORE_STOP.0
        + Chore::TOGGLE.0
        + Chore::RESIDENT_SIZE.0
        + Chore::CENSUS.0
        + Chore::POLLS.0
        + Chore::MEMBERS.0
        + Chore::LOCK_OWNERS.0
        + Chore::AWAITS.0
        + Chore::DATA_MAPPINGS.0
        + Chore::TITLES.0
        + 2 * Chore::COUNTERS.0
        <= MAX_CHORES_PERCENT
);

/// A token bucket: it earns at a steady rate, up to a limit. It starts full, and can be overdrawn.
#[derive(Debug, Clone, Copy, Default)]
pub struct Allowance {
    a_second: u64,
    most: u64,
    balance: f64,
    updated: u64,
}

impl Allowance {
    /// Stacks that the kernel copies as a thread leaves its CPU. Each takes the thread up to 10 µs.
    pub const SWITCH_STACKS: Self = Self::new(2000, 1000);
    /// Nanoseconds that a process spends in uprobes: about 4%. A short program is seen whole.
    pub const PROBES: Self = Self::new(SECOND / 28, 100 * MILLISECOND);
    /// Nanoseconds that a thread spends on one hardware breakpoint: 2%, and it can have four.
    pub const BREAKPOINT: Self = Self::new(SECOND / 50, 5 * MILLISECOND);
    /// Nanoseconds in the probes of spans, for each second of the program's time. A short program is timed whole.
    pub const SPAN_PROBES: Self = Self::new(SECOND / 10, 40 * MILLISECOND);
    /// Short ITT spans that get a row each.
    pub const SINGLE_SPANS: Self = Self::new(10_000, 20_000);
    /// The first stack of each place that makes I/O. Each takes the thread up to 10 µs.
    pub const FIRST_IO_STACKS: Self = Self::new(500, 5000);
    /// Later stacks of those places.
    pub const IO_STACKS: Self = Self::new(300, 1000);

    /// For BPF, which keeps the bucket itself: the time to earn one, and to fill up.
    pub const fn as_times(self) -> (u64, u64) {
        (SECOND / self.a_second, self.most * SECOND / self.a_second)
    }

    pub const fn new(a_second: u64, most: u64) -> Self {
        Self { a_second, most, balance: most as f64, updated: 0 }
    }

    /// Adds what it has earned up to `now`.
    pub fn earn(&mut self, now: u64) {
        let elapsed = now.saturating_sub(self.updated);
        self.updated = self.updated.max(now);
        self.balance =
            (self.balance + elapsed as f64 * self.a_second as f64 / SECOND as f64).min(self.most as f64);
    }

    #[inline]
    pub fn spend(&mut self, amount: u64) {
        self.balance -= amount as f64;
    }

    /// Gives up all but `amount`.
    pub fn keep_only(&mut self, amount: u64) {
        self.balance = self.balance.min(amount as f64);
    }

    #[inline]
    pub fn has(&self, amount: u64) -> bool {
        self.balance >= amount as f64
    }

    pub fn is_full(&self) -> bool {
        self.has(self.most)
    }

    /// When it will have `amount`, if it spends nothing.
    pub fn time_to_have(&self, amount: u64) -> u64 {
        let lacking = (amount as f64 - self.balance).max(0.0);
        self.updated.saturating_add((lacking * SECOND as f64 / self.a_second as f64).ceil() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allowance_saves_up_to_its_limit_and_pays_off_its_debt() {
        let mut allowance = Allowance::new(1000, 100);
        allowance.earn(60 * SECOND);
        assert!(allowance.has(100) && !allowance.has(101));
        allowance.spend(600);
        assert_eq!(allowance.time_to_have(10), 60 * SECOND + 510 * MILLISECOND);
        allowance.earn(allowance.time_to_have(10));
        assert!(allowance.has(10) && !allowance.has(11));
    }
}
