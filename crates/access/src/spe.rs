//! Reads the packets of Arm's Statistical Profiling Extension. Each record is one sampled operation.

use farprof_capture::perf::PerfSample;

use crate::precise::{LEVEL_MISS, LEVEL_NUMBER_SHIFT, LOAD, REMOTE, STORE, TLB_HIT, TLB_MISS};

// Headers, from the Arm Architecture Reference Manual. Bits 4 and 5 give the size of the payload.
const PADDING: u8 = 0x00;
const END: u8 = 0x01;
const TIMESTAMP: u8 = 0x71;
const INSTRUCTION: u8 = 0xb0;
const DATA_ADDRESS: u8 = 0xb2;
const TOTAL_LATENCY: u8 = 0x98;
const LOAD_OR_STORE: u8 = 0x49;
/// The id of the thread, by the kernel's exception level.
const CONTEXTS: [u8; 2] = [0x64, 0x65];
const EVENTS: [u8; 4] = [0x42, 0x52, 0x62, 0x72];
/// These put two more bits of an index before another header.
const EXTENDED: std::ops::RangeInclusive<u8> = 0x20..=0x23;
/// An address's top byte has its exception level or its tag.
const ADDRESS_BITS: u64 = (1 << 56) - 1;

// Bits of the events packet.
const RETIRED: u64 = 1 << 1;
const L1_ACCESS: u64 = 1 << 2;
const L1_REFILL: u64 = 1 << 3;
const TLB_ACCESS: u64 = 1 << 4;
const TLB_WALK: u64 = 1 << 5;
const LAST_LEVEL_ACCESS: u64 = 1 << 8;
const LAST_LEVEL_MISS: u64 = 1 << 9;
const REMOTE_ACCESS: u64 = 1 << 10;

/// A load or a store that retired.
#[derive(Debug, Default)]
pub struct SpeRecord {
    /// By the virtual counter.
    pub ticks: u64,
    /// `None` unless the kernel was built with `CONFIG_PID_IN_CONTEXTIDR`.
    pub tid: Option<u32>,
    pub sample: PerfSample<'static>,
}

/// As a `perf_mem_data_src`. The packet of that name differs from core to core, so only events are used.
fn data_source(events: u64) -> u64 {
    let has = |event: u64| events & event != 0;
    let flag = |event: u64, bit: u64| if has(event) { bit } else { 0 };
    let level = match () {
        _ if has(LAST_LEVEL_ACCESS | LAST_LEVEL_MISS) => {
            3 << LEVEL_NUMBER_SHIFT | flag(LAST_LEVEL_MISS, LEVEL_MISS) | flag(REMOTE_ACCESS, REMOTE)
        }
        _ if has(L1_ACCESS | L1_REFILL) => 1 << LEVEL_NUMBER_SHIFT | flag(L1_REFILL, LEVEL_MISS),
        _ => 0,
    };
    level | flag(TLB_ACCESS, TLB_HIT) | flag(TLB_WALK, TLB_MISS)
}

/// The header of the first packet, and its payload. One whose index is beyond the usual eight reads as padding.
fn packet(bytes: &mut &[u8]) -> Option<(u8, u64)> {
    let first = *bytes.split_off_first()?;
    let header = if EXTENDED.contains(&first) { *bytes.split_off_first()? } else { first };
    let payload = bytes.split_off(..if header < 0x40 { 0 } else { 1 << (header >> 4 & 3) })?;
    let is_known = !EXTENDED.contains(&first) || first & 3 == 0;
    Some((if is_known { header } else { PADDING }, farprof_elf::little_endian(payload)))
}

/// A record that is cut short at the end is left out.
pub fn spe_records(mut bytes: &[u8]) -> impl Iterator<Item = SpeRecord> {
    std::iter::from_fn(move || {
        let (mut record, mut operation, mut events) = (SpeRecord::default(), 0, 0);
        loop {
            match packet(&mut bytes)? {
                (INSTRUCTION, address) => record.sample.ip = address & ADDRESS_BITS,
                (DATA_ADDRESS, address) => record.sample.addr = address & ADDRESS_BITS,
                (TOTAL_LATENCY, cycles) => record.sample.weight = cycles,
                (LOAD_OR_STORE, class) => operation = if class & 1 == 1 { STORE } else { LOAD },
                (header, id) if CONTEXTS.contains(&header) => record.tid = Some(id as u32),
                (header, bits) if EVENTS.contains(&header) => events = bits,
                (TIMESTAMP | END, ticks) if operation != 0 && events & RETIRED != 0 => {
                    (record.ticks, record.sample.data_source) = (ticks, operation | data_source(events));
                    return Some(record);
                }
                (TIMESTAMP | END, _) => (record, operation, events) = Default::default(),
                _ => {}
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Access, source_labels};

    /// In the order that Neoverse writes, with the packets that are passed over.
    fn record(class: [u8; 2], events: u16, ticks: u8) -> Vec<u8> {
        let [low, high] = events.to_le_bytes();
        let packets: [&[u8]; 11] = [
            &[0xb0, 0x34, 0x12, 0x40, 0, 0, 0, 0, 0x80],
            &[0x65, 0x39, 0x30, 0, 0],
            &[0x99, 7, 0],
            &[0x98, 0x2c, 1],
            &[0x21, 0x98, 9, 9],
            &[0x52, low, high],
            &class,
            &[0xb2, 0x08, 0x10, 0, 0, 0xaa, 0xaa, 0, 0x5f],
            &[0x43, 0x0e],
            &[0, 0, 0],
            &[0x71, ticks, 0, 0, 0, 0, 0, 0, 0],
        ];
        packets.concat()
    }

    #[test]
    fn only_whole_records_of_retired_accesses_are_samples() {
        let (load, store, branch) = ([0x49, 0], [0x49, 1], [0x4a, 1]);
        let all = [(load, 0x33e), (branch, 2), (load, 4), (store, 0x16), (load, 0xe), (load, 2)];
        let bytes =
            Vec::from_iter(all.into_iter().zip(1..).flat_map(|(own, ticks)| record(own.0, own.1, ticks)));
        let describe = |SpeRecord { ticks, tid, sample }| {
            assert_eq!(
                (tid, sample.ip, sample.addr, sample.weight),
                (Some(12345), 0x40_1234, 0xaaaa_0000_1008, 300)
            );
            let labels = Vec::from_iter(source_labels(sample.data_source).map(|label| label.1));
            (ticks, Access::of_precise(&sample).unwrap().writes.unwrap(), labels.join(", "))
        };
        let expected = [(1, false, "L3 miss, miss"), (4, true, "L1, hit"), (5, false, "L1 miss")];
        assert_eq!(
            Vec::from_iter(spe_records(&bytes[..bytes.len() - 1]).map(describe)),
            expected.map(|(ticks, writes, labels)| (ticks, writes, labels.to_owned()))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn padding_ends_any_damage(damage in prop::collection::vec(any::<u8>(), 0..200)) {
            let bytes = [damage, vec![0; 10], vec![END], record([0x49, 0], 2, 77)].concat();
            prop_assert_eq!(spe_records(&bytes).last().map(|last| last.ticks), Some(77));
        }
    }
}
