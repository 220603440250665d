//! What a node means, and what to try when it is the largest.

const MEMORY: &str = "`farprof collect memory-access` names the data.";

/// Each with the names that the vendors have for it.
const ADVICE: &[(&str, &str, &str)] = &[
    (
        "frontend-bound frontend-stalled-cycles frontend-core-bound",
        "The core waits for instructions.",
        "Make the hot code smaller and straighter: profile-guided optimisation (`farprof export --format llvm-sample`) does both.",
    ),
    (
        "fetch-latency ifetch-latency icache-misses frontend-mem-bound frontend-mem-cache-bound",
        "Instructions come late from the caches.",
        "Keep hot code together with profile-guided or link-time optimisation, and inline less of the cold code.",
    ),
    (
        "itlb-misses frontend-mem-tlb-bound",
        "The hot code lies on more pages than the instruction TLB holds.",
        "Order functions by their use, or put the program's text on huge pages.",
    ),
    (
        "fetch-bandwidth ifetch-bandwidth mite dsb dsb-switches lcp",
        "Instructions are decoded more slowly than they could run.",
        "Unroll less, so that hot loops fit the µop cache, and take fewer branches in them.",
    ),
    (
        "bad-speculation branch-mispredicts branch-resteers frontend-core-flush-bound",
        "Work is thrown away after branches that the core guessed wrongly.",
        "Sort or partition the data, use conditional moves or tables in place of branches, or make fewer indirect calls.",
    ),
    (
        "machine-clears",
        "The pipeline restarts, mostly when another core writes what this one has just read.",
        "Look for cache lines that threads share with `farprof collect memory-access`, and for code that rewrites itself.",
    ),
    (
        "backend-bound backend-stalled-cycles",
        "The core has instructions, and waits for data or for a unit to run them.",
        "Data is the usual cause: `farprof collect memory-access` names it.",
    ),
    (
        "memory-bound backend-mem-bound backend-mem-cache-bound",
        "The core waits for loads and stores.",
        MEMORY,
    ),
    (
        "l1-bound store-fwd-blk split-loads",
        "Loads wait although their data is in the first cache.",
        "Shorten chains of dependent loads, align the data, and do not read a value wider than it was just written.",
    ),
    (
        "dtlb-load dtlb-store backend-mem-tlb-bound",
        "The data lies on more pages than the TLB holds.",
        "Use huge pages (madvise with MADV_HUGEPAGE), or visit the data in order.",
    ),
    (
        "l2-bound l3-bound backend-cache-l1d-bound",
        "The data in use does not fit the nearer caches.",
        "Work on blocks that fit, or make the data smaller.",
    ),
    (
        "contested-accesses data-sharing false-sharing lock-latency remote-cache",
        "Threads pass cache lines between them.",
        "Give each thread its own copy, or pad what they write: `farprof collect memory-access` names the lines.",
    ),
    ("dram-bound l3-miss-bound backend-cache-l2d-bound", "Loads miss the caches.", MEMORY),
    (
        "mem-bandwidth fb-full sq-full",
        "More is asked of memory than it can deliver.",
        "Move fewer bytes: use smaller types, join passes over the same data, and keep unused fields apart.",
    ),
    (
        "mem-latency",
        "Each load waits for memory alone, as when following pointers.",
        "Lay the data out in the order of its use, prefetch it, or do several look-ups at once.",
    ),
    (
        "remote-mem",
        "The data is in another socket's memory.",
        "Pin the threads, and have each be the first to touch its own data.",
    ),
    (
        "store-bound backend-mem-store-bound",
        "Stores queue up behind lines that are not in the cache.",
        "Write less, in order, and with streaming stores where the data is not read soon.",
    ),
    (
        "core-bound backend-core-bound ports-utilization",
        "Instructions wait for each other's results, or for one busy unit.",
        "Break long chains with several accumulators, and vectorise: `farprof report loops` shows which loops are scalar.",
    ),
    (
        "divider",
        "Divisions and square roots keep the divider busy.",
        "Multiply by a reciprocal, or divide by constants.",
    ),
    (
        "serializing-operation slow-pause",
        "Pauses and fences hold the core, as in a spinning lock.",
        "`farprof collect threading` shows what the threads wait for.",
    ),
    (
        "retiring light-operations",
        "The core is doing useful work, so only fewer instructions can make it faster.",
        "Use a better algorithm, or vectorise: `farprof report loops` shows which loops are scalar.",
    ),
    (
        "heavy-operations microcode-sequencer assists",
        "Many instructions take several µops or microcode.",
        "Look for denormal numbers, gathers, and `rep` on short strings in `farprof report assembly`.",
    ),
    (
        "smt-contention",
        "The other thread of the core takes the slots.",
        "Run one thread on each core, if its own speed matters more than throughput.",
    ),
];

/// What the node means, and what to try.
pub fn advice(node: &str) -> Option<(&'static str, &'static str)> {
    let known = ADVICE.iter().find(|(names, ..)| names.split(' ').any(|name| name == node));
    known.map(|(_, meaning, remedy)| (*meaning, *remedy))
}
