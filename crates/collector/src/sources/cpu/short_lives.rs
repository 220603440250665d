//! Decides when to sample on each CPU, in place of in each task.
//!
//! An inherited timer starts each new task on a whole period, so it never sees one that lives less, and
//! misses half a period of any other. A timer on each CPU has no such loss. But it needs rights, and it
//! interrupts other programs too, so it runs only while many tasks end.

use crate::SECOND;

/// It starts once so many tasks have ended, with fewer than so many samples for each. Half a period is
/// then over 1% of their time. A compiler's two dozen threads do not start it.
const EXITS: u32 = 32;
const SAMPLES_AN_EXIT: u32 = 48;
/// It stops once no task has ended for so long.
const QUIET: u64 = 2 * SECOND;
/// After it has failed to start, or has missed much, it is not tried for so long.
const REST: u64 = 30 * SECOND;

#[derive(Default)]
pub struct ShortLives {
    exits: u32,
    samples: u32,
    last_exit: u64,
    is_wanted: bool,
    rests_until: u64,
}

impl ShortLives {
    pub fn sampled(&mut self) {
        self.samples += 1;
        if self.samples >= EXITS * SAMPLES_AN_EXIT {
            (self.exits, self.samples) = (0, 0);
        }
    }

    pub fn exited(&mut self, time: u64) {
        self.exits += 1;
        if self.exits >= EXITS {
            (self.exits, self.samples, self.is_wanted) = (0, 0, true);
        }
        self.last_exit = time;
    }

    pub fn wants_per_cpu(&mut self, now: u64) -> bool {
        self.is_wanted &= now < self.last_exit + QUIET && now >= self.rests_until;
        self.is_wanted
    }

    pub fn rest(&mut self, now: u64) {
        self.rests_until = now + REST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_tasks_of(samples: u32) -> ShortLives {
        let mut lives = ShortLives::default();
        for _ in 0..200 {
            (0..samples).for_each(|_| lives.sampled());
            lives.exited(0);
        }
        lives
    }

    #[test]
    fn only_a_run_of_short_tasks_needs_timers_on_each_cpu() {
        assert!(!after_tasks_of(100).wants_per_cpu(0));
        let mut lives = after_tasks_of(20);
        assert!(lives.wants_per_cpu(SECOND));
        assert!(!lives.wants_per_cpu(3 * SECOND));
    }
}
