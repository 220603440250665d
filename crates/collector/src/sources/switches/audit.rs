//! Corrects one thread's running time, as its switch records give it, against the scheduler's `schedstat`.
//!
//! The scheduler charges a thread from the moment that it is picked, and its switch record comes
//! a few microseconds later. A thread that switches fast spends a quarter of its time in that gap.
//! So each of its runs is taken to begin earlier, by as much as the account shows to be missing.

/// The account is read after this many runs, which makes its cost small beside theirs.
const RUNS_A_READING: u64 = 64;
/// What is missing beyond this for each run has another cause than switching.
const MAX_LEAD: u64 = 50_000;

/// The scheduler's figure for a thread's running time, and a time just after it was read.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub time: u64,
    pub ran: u64,
}

#[derive(Default)]
pub struct Audit {
    /// What the account should say, by the records so far. `None` until it is first known.
    expected: Option<u64>,
    /// It is compared once the records have caught up with it.
    pub reading: Option<Reading>,
    runs: u64,
    missing: u64,
    lead: u64,
}

impl Audit {
    pub fn starting_at(ran: Option<u64>) -> Self {
        Self { expected: ran, ..Self::default() }
    }

    pub fn add(&mut self, nanoseconds: u64) {
        if let Some(expected) = &mut self.expected {
            *expected += nanoseconds;
        }
    }

    /// Counts a run, and gives how much of the wait before it belongs to it.
    pub fn lead_after(&mut self, wait: u64) -> u64 {
        let lead = self.lead.min(self.missing).min(wait - wait / 4);
        self.runs += 1;
        self.missing -= lead;
        lead
    }

    /// Whether the run that was just counted calls for a reading.
    pub fn has_become_due(&self) -> bool {
        self.runs.is_multiple_of(RUNS_A_READING)
    }

    /// `unadded` is the running time before the reading that has not been added yet.
    pub fn compare(&mut self, reading: Reading, unadded: u64) {
        let (ran, runs) = (reading.ran.saturating_sub(unadded), std::mem::take(&mut self.runs).max(1));
        let expected = self.expected.get_or_insert(ran);
        let missing = ran.saturating_sub(*expected);
        self.missing = missing.min(runs * MAX_LEAD);
        self.lead = self.missing.div_ceil(runs);
        *expected += missing - self.missing;
    }

    /// After records were lost: gives the running time that they held, and starts afresh.
    pub fn restart(&mut self, ran: u64) -> u64 {
        let missing = ran.saturating_sub(self.expected.unwrap_or(ran));
        *self = Self::starting_at(Some(ran));
        missing
    }
}
