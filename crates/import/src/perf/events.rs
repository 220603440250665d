//! The events that were recorded, their metrics, and which of them a record belongs to.

use farprof_capture::perf::{Layout, Record, fields};
use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::{MAX_METRICS, Metric, Unit};
use rustc_hash::FxHashMap;

use super::{text, u32_at, u64_at};

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const TRACEPOINT: u32 = 2;
const HARDWARE_NAMES: &str = "cycles instructions cache-references cache-misses branches branch-misses bus-cycles \
                              stalled-cycles-frontend stalled-cycles-backend ref-cycles";
const SOFTWARE_NAMES: &str = "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults \
                              major-faults alignment-faults emulation-faults dummy bpf-output cgroup-switches";
const FLAG_EXCLUDE_KERNEL: u64 = 1 << 5;
const FLAG_FREQUENCY: u64 = 1 << 10;
const FLAG_SAMPLE_ID_ALL: u64 = 1 << 18;
const FLAG_COMM_EXEC: u64 = 1 << 24;
const BRANCH_CALL_STACK: u64 = 1 << 11;
const UPDATE_NAME: u64 = 2;

pub struct Event {
    pub name: String,
    pub layout: Layout,
    kind: u32,
    config: u64,
    /// The period, or the frequency.
    rate: u64,
    flags: u64,
}

#[derive(Default)]
pub struct Events {
    pub list: Vec<Event>,
    by_id: FxHashMap<u64, usize>,
    /// The first event that lists no ids.
    without_ids: Option<usize>,
}

fn generic_name(kind: u32, config: u64) -> Option<&'static str> {
    let names = match kind {
        HARDWARE => HARDWARE_NAMES,
        SOFTWARE => SOFTWARE_NAMES,
        _ => "",
    };
    names.split_whitespace().nth(config as u32 as usize)
}

impl Event {
    pub fn is_clock(&self) -> bool {
        self.kind == SOFTWARE && self.config <= 1
    }

    /// Whether its branches are the calls that have not returned, as with `--call-graph lbr`.
    pub fn has_branch_calls(&self) -> bool {
        self.has(fields::BRANCH_STACK) && self.layout.branch_sample_type & BRANCH_CALL_STACK != 0
    }

    /// Whether its samples say which data they touched. A timer's have the fields too, but empty.
    pub fn has_accesses(&self) -> bool {
        self.has(fields::ADDR) && self.has(fields::DATA_SRC) && !self.is_clock()
    }

    pub fn has(&self, field: u64) -> bool {
        self.layout.sample_type & field != 0
    }

    /// What a sample stands for, given the period in its record. `None` if that was not kept.
    pub fn weight(&self, period: u64) -> Option<u64> {
        match (self.has(fields::PERIOD), self.flags & FLAG_FREQUENCY != 0) {
            (true, _) => Some(period),
            (false, false) => Some(self.rate),
            (false, true) => 1_000_000_000u64.checked_div(self.rate).filter(|_| self.is_clock()),
        }
    }

    pub fn describe(&self) -> String {
        match self.flags & FLAG_FREQUENCY != 0 {
            true => format!("{} at {} Hz", self.name, self.rate),
            false => format!("{} every {}", self.name, self.rate),
        }
    }

    /// On a CPU with several kinds of core, perf opens a generic event once for each. Otherwise zero.
    fn core_kind(&self) -> u64 {
        if self.kind == HARDWARE { self.config >> 32 } else { 0 }
    }

    /// Without a kind of core or modifiers such as `:ppp`, unless it is a tracepoint's second part that looks like them.
    fn plain_name(&self) -> &str {
        if let Some(generic) = generic_name(self.kind, self.config).filter(|_| self.core_kind() != 0) {
            return generic;
        }
        let is_modifier =
            |end: &str| self.kind != TRACEPOINT && end.chars().all(|letter| "ukhpPGHSDIWe".contains(letter));
        self.name.rsplit_once(':').filter(|(_, end)| is_modifier(end)).map_or(&self.name, |(name, _)| name)
    }
}

impl Events {
    /// Each is a metric, and `samples` is one more.
    pub fn are_too_many(&self) -> bool {
        self.list.len() >= MAX_METRICS
    }

    /// `attr` is a `perf_event_attr` of any age: the fields that it lacks are zero.
    pub fn add(&mut self, attr: &[u8], ids: &[u8]) {
        if self.are_too_many() {
            return;
        }
        let word = |at| u64_at(attr, at).unwrap_or(0);
        let (kind, config, flags) = (u32_at(attr, 0).unwrap_or(0), word(8), word(40));
        let layout = Layout {
            sample_type: word(24),
            read_format: word(32),
            branch_sample_type: word(72),
            sample_regs_user: word(80),
            sample_id_all: flags & FLAG_SAMPLE_ID_ALL != 0,
            exclude_kernel: flags & FLAG_EXCLUDE_KERNEL != 0,
        };
        let name =
            generic_name(kind, config).map_or_else(|| format!("event-{kind}-{config:#x}"), str::to_owned);
        let index = self.list.len();
        self.by_id.extend(ids.as_chunks().0.iter().map(|id| (u64::from_le_bytes(*id), index)));
        self.without_ids = self.without_ids.or(ids.is_empty().then_some(index));
        self.list.push(Event { name, layout, kind, config, rate: word(16), flags });
    }

    /// Old pipes name an event by its configuration, just after they list all events.
    pub fn name_config(&mut self, config: u64, name: &[u8]) {
        let is_unnamed = |event: &&mut Event| event.config == config && event.name.starts_with("event-");
        if let Some(event) = self.list.iter_mut().find(is_unnamed) {
            event.name = String::from_utf8_lossy(text(name)).into_owned();
        }
    }

    pub fn update(&mut self, what: u64, id: u64, value: &[u8]) {
        if let Some(index) = self.by_id.get(&id).filter(|_| what == UPDATE_NAME) {
            self.list[*index].name = String::from_utf8_lossy(text(value)).into_owned();
        }
    }

    /// Before Linux 3.16 an exec looked like any other change of name.
    pub fn marks_execs(&self) -> bool {
        self.list.iter().any(|event| event.flags & FLAG_COMM_EXEC != 0)
    }

    /// perf sees to it that the id lies at one place in the records of all events.
    pub fn of(&self, record: &[u8]) -> Option<usize> {
        let [first, _, ..] = &self.list[..] else { return Some(0) };
        let bytes = |some: u64| 8 * (first.layout.sample_type & some).count_ones() as usize;
        let at = match (Record::is_sample(record), first.has(fields::IDENTIFIER)) {
            _ if !first.has(fields::IDENTIFIER | fields::ID) => return Some(0),
            (true, true) => 8,
            (true, false) => 8 + bytes(fields::IP | fields::TID | fields::TIME | fields::ADDR),
            (false, true) => record.len() - 8,
            (false, false) => record.len().saturating_sub(8 + bytes(fields::STREAM_ID | fields::CPU)),
        };
        let listed = u64_at(record, at).and_then(|id| self.by_id.get(&id).copied());
        // The records that perf makes up have no id, and the first event's layout.
        if Record::is_sample(record) { listed.or(self.without_ids) } else { listed.or(Some(0)) }
    }

    /// Each event's metric. Values add up by name, so only one event's forms for each kind of core share one.
    pub fn metrics(&self) -> Vec<Metric> {
        let mut uses = FxHashMap::<_, usize>::default();
        self.list
            .iter()
            .for_each(|event| *uses.entry((event.plain_name(), event.core_kind())).or_default() += 1);
        let mut taken = FxHashMap::from_iter([((SAMPLES.to_owned(), 0), 1)]);
        let clock = self.list.iter().position(Event::is_clock);
        let metric = |(index, event): (usize, &Event)| {
            let name = match uses[&(event.plain_name(), event.core_kind())] {
                1 if clock == Some(index) => CPU_TIME,
                1 => event.plain_name(),
                _ => &event.name,
            };
            // A comma separates the metrics of a query.
            let name = name.replace(',', "+");
            let count =
                *taken.entry((name.clone(), event.core_kind())).and_modify(|count| *count += 1).or_insert(1);
            let name = if count > 1 { format!("{name}-{count}") } else { name };
            Metric::new(&name, if event.is_clock() { Unit::Nanoseconds } else { Unit::Count })
        };
        self.list.iter().enumerate().map(metric).collect()
    }
}
