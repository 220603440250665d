//! What the processor says of an access that it has sampled, as `perf_mem_data_src` in `linux/perf_event.h` has it.

use farprof_capture::perf::PerfSample;
use farprof_wire::access::{MEMORY_LEVEL, SNOOP, TLB};

use crate::{Access, Area, Value};

pub(crate) const LOAD: u64 = 1 << 1;
pub(crate) const STORE: u64 = 1 << 2;
pub(crate) const LEVEL_MISS: u64 = 1 << 7;
const FIRST_LEVEL_BIT: u32 = 8;
const SNOOP_HIT_MODIFIED: u64 = 1 << 23;
pub(crate) const TLB_HIT: u64 = 1 << 27;
pub(crate) const TLB_MISS: u64 = 1 << 28;
pub(crate) const LEVEL_NUMBER_SHIFT: u32 = 33;
pub(crate) const REMOTE: u64 = 1 << 37;

/// By `mem_lvl_num`.
const NUMBERED_LEVELS: [&str; 16] = [
    "", "L1", "L2", "L3", "L4", "L2 MHB", "MSC", "L0", "uncached", "CXL", "I/O", "cache", "LFB", "RAM",
    "PMEM", "",
];
/// By the bits of `mem_lvl`, which is all that older kernels fill in.
const FLAGGED_LEVELS: [&str; 11] = [
    "L1",
    "LFB",
    "L2",
    "L3",
    "RAM",
    "remote RAM",
    "remote RAM",
    "remote cache",
    "remote cache",
    "I/O",
    "uncached",
];

impl Access {
    /// `None` for a sample of an instruction that touches no memory. The size is not known, so it is one byte.
    pub fn of_precise(sample: &PerfSample) -> Option<Self> {
        let writes = (sample.data_source & (LOAD | STORE) != 0).then_some(sample.data_source & STORE != 0);
        let address = (sample.addr != 0).then_some(Value::exact(sample.addr));
        let access =
            Self { instruction: sample.ip, area: Area::Any, address, bytes: 1, writes, pointer: None };
        (writes.is_some() || address.is_some()).then_some(access)
    }
}

/// Where the data came from.
pub fn source_labels(source: u64) -> impl Iterator<Item = (String, String)> {
    let has = |bit: u64| source & bit != 0;
    let level = match NUMBERED_LEVELS[(source >> LEVEL_NUMBER_SHIFT & 15) as usize] {
        "" => FLAGGED_LEVELS
            .get((source >> FIRST_LEVEL_BIT).trailing_zeros() as usize)
            .map(|name| name.to_string()),
        name => Some(format!("{}{name}", if has(REMOTE) { "remote " } else { "" })),
    };
    let tlb = if has(TLB_MISS) { Some("miss") } else { has(TLB_HIT).then_some("hit") };
    let labels = [
        (MEMORY_LEVEL, level.map(|level| level + if has(LEVEL_MISS) { " miss" } else { "" })),
        (SNOOP, has(SNOOP_HIT_MODIFIED).then(|| "hitm".to_owned())),
        (TLB, tlb.map(str::to_owned)),
    ];
    labels.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_come_from_the_number_or_else_the_flags() {
        let values = |source| Vec::from_iter(source_labels(source).map(|label| label.1)).join(", ");
        assert_eq!(values(0x118_6810_0242), "LFB, hit");
        assert_eq!(values(0x106_5010_0842), "L3, miss");
        assert_eq!(values(REMOTE | 13 << LEVEL_NUMBER_SHIFT | SNOOP_HIT_MODIFIED), "remote RAM, hitm");
        assert_eq!(values(STORE | LEVEL_MISS | 1 << FIRST_LEVEL_BIT), "L1 miss");
        // `PERF_MEM_NA`, as software events give it.
        assert_eq!(values(0x1e_0508_0021), "");
    }
}
