//! The CPU time that samples have yet to explain, while one timer serves many tasks.
//!
//! A task that lives a tenth of a period then gets a whole sample, or none. Each is wrong, and their sum is
//! right. So what one lacks is set against what the others have too much, and only a sum that chance
//! cannot explain is `[unsampled]`.

use farprof_wire::ThreadId;

/// The sum may stray by so many standard deviations, taking samples to come at random.
const DEVIATIONS: f64 = 3.0;
/// Timers that miss more than this share of the time do not see all tasks.
const MUCH: f64 = 0.25;

pub struct Pool {
    period_ns: u64,
    used: u64,
    lacking: i64,
    written: u64,
    /// The last process that lacked some.
    debtor: Option<(u32, ThreadId)>,
}

impl Pool {
    pub fn new(period_ns: u64) -> Self {
        Self { period_ns, used: 0, lacking: 0, written: 0, debtor: None }
    }

    pub fn add_sampled(&mut self, cpu_ns: u64) {
        self.used += cpu_ns;
    }

    /// Takes what a process has `used` by the kernel's account, and what the result has of that.
    pub fn add(&mut self, pid: u32, used: u64, settled: u64, thread: impl FnOnce() -> Option<ThreadId>) {
        self.lacking += used as i64 - settled as i64;
        if used > settled && self.lacking > 0 {
            self.debtor = thread().map(|thread| (pid, thread)).or(self.debtor);
        }
    }

    /// What to write as `[unsampled]`, and to whom. At the end that is all that is lacking.
    pub fn take(&mut self, is_end: bool) -> Option<(u32, ThreadId, u64)> {
        let samples = (self.used / self.period_ns + 4) as f64;
        let chance = if is_end { 0.0 } else { DEVIATIONS * samples.sqrt() * self.period_ns as f64 };
        // A thread's id does not outlive the thread for long.
        let (pid, thread) = self.debtor.take().filter(|_| self.lacking as f64 > chance)?;
        let lacking = std::mem::take(&mut self.lacking) as u64;
        self.written += lacking;
        Some((pid, thread, lacking))
    }

    pub fn misses_much(&self) -> bool {
        self.written > 100 * self.period_ns && self.written as f64 > MUCH * (self.used + self.written) as f64
    }
}
