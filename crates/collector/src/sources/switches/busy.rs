//! How many threads run at once, and the CPU time at each such level that has no row yet.

pub struct Busy {
    running: usize,
    since: u64,
    /// The CPU time with no row yet, for each number of running threads from one up to the number of CPUs.
    /// It is negative where samples have run ahead.
    unwritten: Vec<i64>,
}

impl Busy {
    pub fn new(cpus: usize) -> Self {
        Self { running: 0, since: 0, unwritten: vec![0; cpus.max(1)] }
    }

    /// For a thread that is running. Guesses and lost records can make the count too high.
    pub fn level(&self) -> usize {
        self.running.clamp(1, self.unwritten.len())
    }

    /// Some threads start running, or with a negative `change`, stop.
    pub fn change(&mut self, time: u64, change: isize) {
        let level = self.level();
        self.unwritten[level - 1] += time.saturating_sub(self.since) as i64 * self.running as i64;
        self.since = self.since.max(time);
        self.running = self.running.saturating_add_signed(change);
    }

    pub fn sample(&mut self, nanoseconds: u64) {
        let level = self.level();
        self.unwritten[level - 1] -= nanoseconds as i64;
    }

    /// The level for time that no sample saw: the one that samples have fallen furthest behind.
    pub fn unsampled(&mut self, nanoseconds: u64) -> usize {
        let index = (0..self.unwritten.len()).rev().max_by_key(|index| self.unwritten[*index]).unwrap_or(0);
        self.unwritten[index] -= nanoseconds as i64;
        index + 1
    }
}
