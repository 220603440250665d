//! The events that the kernel names alike on every machine, as perf spells them.

use farprof_sys::perf::abi::{PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_SOFTWARE};

/// Each list is in the order of its `config` in `perf_event.h`. An entry holds an event's spellings.
const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles CPU_CLK_UNHALTED.THREAD",
    "instructions INST_RETIRED.ANY",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles CPU_CLK_UNHALTED.REF_TSC",
];
const SOFTWARE: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const OPERATIONS: [(&str, &str); 3] = [("loads", "load"), ("stores", "store"), ("prefetches", "prefetch")];

/// Each name, with its `type` and `config`.
pub fn all() -> impl Iterator<Item = (String, u32, u64)> {
    let listed = |kind, list: &'static [&str]| {
        let events = (0..).zip(list);
        events.flat_map(move |(config, names)| {
            names.split(' ').map(move |name| (name.to_owned(), kind, config))
        })
    };
    let caches = (0..).zip(CACHES).flat_map(|(cache, name)| {
        (0..).zip(OPERATIONS).flat_map(move |(operation, (many, one))| {
            let config = cache | operation << 8;
            [
                (format!("{name}-{many}"), PERF_TYPE_HW_CACHE, config),
                (format!("{name}-{one}-misses"), PERF_TYPE_HW_CACHE, config | 1 << 16),
            ]
        })
    });
    listed(PERF_TYPE_HARDWARE, &HARDWARE).chain(listed(PERF_TYPE_SOFTWARE, &SOFTWARE)).chain(caches)
}

pub fn find(name: &str) -> Option<(u32, u64)> {
    all().find(|known| known.0.eq_ignore_ascii_case(name)).map(|(_, kind, config)| (kind, config))
}
