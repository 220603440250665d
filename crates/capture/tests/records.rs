//! Perf records built by hand from the kernel's header.

use farprof_capture::perf::{Body, Layout, Record, SampleScratch, fields, read_fields};
use farprof_capture::{FileIdentity, Moment, TaskEvent, UserStack};
use farprof_unwind::Arch;
use proptest::prelude::*;

fn record(kind: u32, misc: u16, words: &[u64]) -> Vec<u8> {
    let header = u64::from(kind) | u64::from(misc) << 32 | (8 + 8 * words.len() as u64) << 48;
    [header].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect()
}

const TASK: u64 = 41 | 42 << 32;

#[test]
fn a_kernel_sample_gives_both_stacks_and_leaves_out_stale_bytes() {
    let layout = Layout {
        sample_type: fields::IP
            | fields::TID
            | fields::TIME
            | fields::CPU
            | fields::READ
            | fields::CALLCHAIN
            | fields::REGS_USER
            | fields::STACK_USER,
        read_format: read_fields::GROUP | read_fields::ID | read_fields::TIME_RUNNING,
        // BP, SP and IP.
        sample_regs_user: 0b1_1100_0000,
        ..Layout::default()
    };
    let parts: [&[u64]; 5] = [
        &[0xff10, TASK, 900, 3],
        &[2, 55, 10, 1, 20, 2],
        &[3, -128i64 as u64, 0xff10, 0xff20],
        &[2, 0x7010, 0x7000, 0x4000],
        &[16, 0xaaaa, 0xdead, 8],
    ];
    let bytes = record(9, 1, &parts.concat());
    assert_eq!(Record::time(&layout, &bytes), Some(900));
    let Some(Record { at, body: Body::Sample(sample), .. }) = Record::parse(&layout, &bytes) else {
        panic!("no sample")
    };
    assert_eq!(at, Moment { time: 900, pid: 41, tid: 42, cpu: 3 });

    let mut scratch = SampleScratch::default();
    let stack_sample = sample.stack_sample(at, Some(Arch::X86_64), &mut scratch);
    assert_eq!(stack_sample.kernel, [0xff10, 0xff20]);
    let UserStack::Copied { registers, bytes } = stack_sample.user else { panic!("no stack copy") };
    assert_eq!(
        [6, 7, 16, 3].map(|number| registers.get(number)),
        [Some(0x7010), Some(0x7000), Some(0x4000), None]
    );
    assert_eq!(bytes, 0xaaaa_u64.to_le_bytes());
}

#[test]
fn a_sample_that_skids_into_the_kernel_has_only_its_user_stack() {
    let user_only = |sample_type| Layout {
        sample_type,
        sample_regs_user: 1 << 8,
        exclude_kernel: true,
        ..Layout::default()
    };
    let with_stack = user_only(fields::IP | fields::CALLCHAIN | fields::REGS_USER | fields::STACK_USER);
    let cases: [(Layout, &[u64], u64); 3] = [
        (with_stack, &[0xff10, 2, -128i64 as u64, 0xff10, 2, 0x4000, 8, 0xaaaa, 8], 0x4000),
        (user_only(fields::IP | fields::CALLCHAIN), &[0xff10, 2, -512i64 as u64, 0x4000], 0x4000),
        (user_only(fields::IP), &[0xff10], 0),
    ];
    for (layout, words, leaf) in cases {
        let (bytes, mut scratch) = (record(9, 1, words), SampleScratch::default());
        let Some(Record { at, body: Body::Sample(sample), .. }) = Record::parse(&layout, &bytes) else {
            panic!("no sample")
        };
        let stack_sample = sample.stack_sample(at, Some(Arch::X86_64), &mut scratch);
        let found = match stack_sample.user {
            UserStack::Copied { registers, .. } => registers.get(16),
            UserStack::Chain(chain, _) => chain.first().copied(),
            UserStack::None => None,
        };
        assert_eq!((stack_sample.kernel, found), (&[][..], Some(leaf)));
    }
}

#[test]
fn a_mapping_has_a_build_id_or_an_inode() {
    let layout = Layout {
        sample_type: fields::TID | fields::TIME | fields::CPU,
        sample_id_all: true,
        ..Layout::default()
    };
    let words = [
        TASK,
        0x1000,
        0x2000,
        0x3000,
        2 | 0xcdab << 32,
        77,
        0,
        5,
        u64::from_le_bytes(*b"/a.so\0\0\0"),
        TASK,
        900,
        1,
    ];
    for (misc, identity) in [(0, FileIdentity::Inode(77)), (1 << 14, FileIdentity::BuildId(&[0xab, 0xcd]))] {
        let bytes = record(10, misc, &words);
        assert_eq!(Record::time(&layout, &bytes), Some(900));
        let Some(Body::Task(TaskEvent::Map { pid, mapped })) =
            Record::parse(&layout, &bytes).map(|record| record.body)
        else {
            panic!("no mapping")
        };
        assert_eq!((pid, mapped.length, mapped.path, mapped.identity), (41, 0x2000, &b"/a.so"[..], identity));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn the_quick_time_is_the_parsed_time_whatever_the_bytes(
        (sample_type, read_format, branch_sample_type, sample_regs_user, sample_id_all) in any::<(u64, u64, u64, u64, bool)>(),
        (kind, misc, exclude_kernel) in (0..17u32, any::<u16>(), any::<bool>()),
        words in prop::collection::vec(prop_oneof![0..4u64, any::<u64>()], 0..40),
    ) {
        let layout = Layout { sample_type, read_format, branch_sample_type, sample_regs_user, sample_id_all, exclude_kernel };
        let bytes = record(kind, misc, &words);
        if let Some(parsed) = Record::parse(&layout, &bytes) {
            prop_assert_eq!(Record::time(&layout, &bytes).unwrap_or(0), parsed.at.time);
            if let Body::Sample(sample) = parsed.body {
                let kernel_frames = sample.stack_sample(parsed.at, Some(Arch::X86_64), &mut SampleScratch::default()).kernel.len();
                prop_assert!(kernel_frames <= words.len() + 1);
            }
        }
    }
}
