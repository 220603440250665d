//! What /proc says of one thread, and how much of its CPU time a sample may stand for.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use farprof_sys::procfs;

use crate::SECOND;
use crate::cpu_time::accounts::Accounts;
use crate::sink::Sink;

/// How many periods of CPU time a thread can save up for later samples.
pub const MAX_CREDIT_PERIODS: u64 = 16;
/// Two ticks of the slowest timer, by which the scheduler's account can be behind.
const ACCOUNT_LAG: u64 = SECOND / 50;

/// A file that is read again and again. It stays open where descriptors are to spare.
enum ProcFile {
    Open(File),
    Closed(String),
}

impl ProcFile {
    fn new(path: String, keep_open: bool) -> Self {
        keep_open.then(|| File::open(&path).ok()).flatten().map_or(Self::Closed(path), Self::Open)
    }

    fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = match self {
            Self::Open(file) => file.read_at(buffer, 0),
            Self::Closed(path) => File::open(path).and_then(|file| file.read_at(buffer, 0)),
        };
        buffer.get(..length.ok()?)
    }
}

fn number(field: &[u8]) -> Option<u64> {
    str::from_utf8(field).ok()?.trim().parse().ok()
}

/// Where a program's code and stack lie. An exec changes it.
pub type AddressLayout = [u64; 3];

pub struct Stat {
    pub name: Vec<u8>,
    pub state: u8,
    pub image: AddressLayout,
    pub cpu: u32,
    pub parent: u32,
    pub threads: u64,
    /// The page faults of the children that its process has waited for.
    children_faults: u64,
    /// Masks of the first 31 signals.
    pub blocked: u64,
    pub ignored: u64,
    pub caught: u64,
    cpu_ns: u64,
}

impl Stat {
    pub fn of(tid: u32) -> Option<Self> {
        Self::parse(&std::fs::read(format!("/proc/{tid}/task/{tid}/stat")).ok()?)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, b'Z' | b'X')
    }

    fn parse(stat: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = procfs::stat_fields(stat).collect();
        // Numbered as in proc(5).
        let field = |place: usize| number(fields.get(place - 3)?);
        let name =
            stat.iter().position(|byte| *byte == b'(')? + 1..stat.iter().rposition(|byte| *byte == b')')?;
        Some(Self {
            name: stat.get(name)?.to_vec(),
            state: *fields.first()?.first()?,
            image: [field(26)?, field(27)?, field(28)?],
            cpu: field(39)? as u32,
            parent: field(4)? as u32,
            threads: field(20)?,
            children_faults: field(11)?,
            blocked: field(32)?,
            ignored: field(33)?,
            caught: field(34)?,
            cpu_ns: (field(14)? + field(15)?) * (SECOND / rustix::param::clock_ticks_per_second()),
        })
    }
}

/// The scheduler's account. A running thread's time lags by up to a tick.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_ns: u64,
    /// How often it was given a CPU. `None` on a kernel without scheduler statistics.
    pub turns: Option<u64>,
}

pub struct Thread {
    pub pid: u32,
    pub name: Vec<u8>,
    stat: ProcFile,
    schedstat: ProcFile,
    pub usage: Usage,
    pub usage_at_stop: Usage,
    /// The CPU time that no later sample may stand for, and the part of that which is in no row yet.
    charged: u64,
    missed: u64,
    /// The CPU time that the process's account knows of.
    reported: u64,
    pub was_runnable: bool,
    /// When it was last seen to run.
    pub last_active: u64,
    scanned_at: u64,
    /// Our stops count as voluntary switches too.
    expected_switches: u64,
    children_faults: Option<u64>,
    had_child_at: Option<u64>,
    /// A stop has cut a call short that could not be finished, so it gets no more stops.
    pub is_spared: bool,
}

impl Thread {
    /// `is_new` if all its CPU time falls within the recording.
    pub fn new(pid: u32, tid: u32, is_new: bool, keep_open: bool, now: u64) -> Self {
        let file = |name| ProcFile::new(format!("/proc/{pid}/task/{tid}/{name}"), keep_open);
        let mut thread = Self {
            pid,
            name: Vec::new(),
            stat: file("stat"),
            schedstat: file("schedstat"),
            usage: Usage::default(),
            usage_at_stop: Usage::default(),
            charged: 0,
            missed: 0,
            reported: 0,
            was_runnable: true,
            last_active: now,
            scanned_at: now,
            expected_switches: 0,
            children_faults: None,
            had_child_at: None,
            is_spared: false,
        };
        if !is_new {
            thread.forget_credit();
        }
        thread
    }

    pub fn stat(&self) -> Option<Stat> {
        Stat::parse(self.stat.read(&mut [0; 1024])?)
    }

    pub fn read_usage(&self) -> Option<Usage> {
        let exact = || {
            let mut buffer = [0; 64];
            let mut fields = self.schedstat.read(&mut buffer)?.split(|byte| *byte == b' ').map(number);
            let (cpu_ns, turns) = (fields.next()??, fields.nth(1)??);
            (turns > 0).then_some(Usage { cpu_ns, turns: Some(turns) })
        };
        exact().or_else(|| Some(Usage { cpu_ns: self.stat()?.cpu_ns, turns: None }))
    }

    /// CPU time that it has used, and that no sample stands for yet.
    pub fn credit(&self) -> u64 {
        self.usage.cpu_ns.saturating_sub(self.charged)
    }

    pub fn forget_credit(&mut self) {
        self.usage = self.read_usage().unwrap_or(self.usage);
        self.reported += self.credit();
        self.charged = self.usage.cpu_ns;
    }

    /// A thread that calls exec takes the first thread's id, and brings time that is counted already.
    /// That shows as more CPU time than has passed. `usage` was read within `scan`.
    pub fn skip_time_brought_by_exec(&mut self, usage: Usage, scan: Range<u64>) {
        let passed = scan.end.saturating_sub(std::mem::replace(&mut self.scanned_at, scan.start));
        if self.usage != Usage::default() && usage.cpu_ns > self.usage.cpu_ns + passed + ACCOUNT_LAG {
            self.forget_credit();
        }
    }

    fn limit_credit(&mut self, most: u64) {
        let excess = self.credit().saturating_sub(most);
        self.charged += excess;
        self.missed += excess;
    }

    /// Writes the CPU time that no sample saw, but for `kept`, which later ones may stand for.
    pub fn settle(&mut self, tid: u32, kept: u64, accounts: &mut Accounts, sink: &mut Sink) {
        self.limit_credit(kept);
        let used = self.usage.cpu_ns.saturating_sub(self.reported);
        self.reported += used;
        accounts.add_cpu_time(self.pid, used);
        accounts.write_missed(self.pid, tid, std::mem::take(&mut self.missed), sink);
    }

    /// A sample's weight: the time since the last scan, as far as the thread has really run.
    ///
    /// All the time since its last sample would be wrong: work in short bursts, which most scans
    /// miss, would go to whatever is sampled next.
    pub fn charge(&mut self, elapsed: u64, period: u64) -> u64 {
        let weight = self.credit().min(elapsed);
        self.charged += weight;
        self.limit_credit(MAX_CREDIT_PERIODS * period);
        weight
    }

    pub fn note_stop(&mut self, usage: Usage) {
        self.usage_at_stop = usage;
        self.expected_switches += 1;
    }

    /// Whether it has a child, or had one in the last second and so may be about to start another.
    pub fn runs_children(&mut self, tid: u32, stat: &Stat, now: u64) -> bool {
        let children = procfs::read_text(format!("/proc/{}/task/{tid}/children", self.pid));
        // A brief child may come and go between scans, and some kernels have no list of children.
        let has_reaped =
            self.children_faults.replace(stat.children_faults).is_some_and(|old| old != stat.children_faults);
        if has_reaped || children.is_some_and(|children| !children.is_empty()) {
            self.had_child_at = Some(now);
        }
        self.had_child_at.is_some_and(|time| now < time + SECOND)
    }

    /// Whether it has blocked since this was last asked.
    pub fn has_slept(&mut self, tid: u32) -> bool {
        let status = procfs::read_text(format!("/proc/{}/task/{tid}/status", self.pid)).unwrap_or_default();
        let switches = procfs::field(&status, "voluntary_ctxt_switches").and_then(|count| count.parse().ok());
        switches.is_some_and(|switches| switches > std::mem::replace(&mut self.expected_switches, switches))
    }
}
