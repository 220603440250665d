//! Unwinding a batch on several threads must give the stacks that one thread gives.

use std::sync::Arc;

use farprof_capture::perf::{Body, Layout, PerfSample, Record, SampleScratch, fields};
use farprof_capture::*;
use farprof_elf::{FileOffset, ProcessAddr};
use farprof_unwind::{Arch, Walker};
use farprof_wire::{Module, ModuleKind, ResultWriter};
use proptest::prelude::*;

const PAGE: u64 = 0x1000;
const STACK: u64 = 0x70_0000;
const CPUS: u32 = 5;
const LAYOUT: Layout = Layout {
    sample_type: fields::TID | fields::TIME | fields::REGS_USER | fields::STACK_USER,
    read_format: 0,
    branch_sample_type: 0,
    // BP, SP and IP.
    sample_regs_user: 0b1_1100_0000,
    sample_id_all: false,
    exclude_kernel: false,
};

#[derive(Debug, Clone)]
enum Step {
    Map {
        pid: u32,
        page: u64,
    },
    Exec {
        pid: u32,
    },
    Fork {
        pid: u32,
        parent_pid: u32,
    },
    /// A chain of frame pointers through code in these pages.
    Sample {
        pid: u32,
        pages: Vec<u64>,
    },
}

struct NoFiles;

impl Loader for NoFiles {
    fn load(&mut self, _pid: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule> {
        LoadedModule::new(mapped, None, writer)
    }
}

fn with_sample(time: u64, step: &Step, visit: impl FnOnce(Moment, &PerfSample)) {
    let Step::Sample { pid, pages } = step else { return };
    let frames = (1..).zip(&pages[1..]).flat_map(|(depth, page)| [STACK + 16 * depth, page * PAGE + 8]);
    let (stack, task): (Vec<u64>, _) = (frames.collect(), u64::from(*pid) * 0x1_0000_0001);
    let length = 8 * stack.len() as u64;
    let words = [&[9, task, time, 2, STACK, STACK, pages[0] * PAGE, length], &stack[..], &[length]].concat();
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let Some(Record { at, body: Body::Sample(sample), .. }) = Record::parse(&LAYOUT, &bytes) else {
        panic!("no sample")
    };
    visit(at, &sample);
}

struct Steps<'a>(&'a [Step]);

impl Batch for Steps<'_> {
    fn parts(&self) -> usize {
        CPUS as usize
    }

    fn each_sample(&self, part: usize, mut visit: impl FnMut(Moment, &PerfSample)) {
        let own = (0..).zip(self.0).skip(part).step_by(CPUS as usize);
        own.for_each(|(time, step)| with_sample(time, step, &mut visit));
    }
}

fn stacks(batches: &[Vec<Step>], threads: Option<usize>) -> Vec<Unwound> {
    let kernel = Module { kind: ModuleKind::Kernel, path: String::new(), build_id: Vec::new() };
    let mut capture = Capture::new(Walker::new(Arch::X86_64, 100), kernel, false);
    let (mut stacks, mut scratch) = (Vec::new(), SampleScratch::default());
    for steps in batches {
        threads.into_iter().for_each(|threads| capture.unwind_ahead(threads, &Steps(steps)));
        for (time, step) in (0..).zip(steps) {
            let event = match *step {
                Step::Map { pid, page } => {
                    let (start, offset, identity) =
                        (ProcessAddr(page * PAGE), FileOffset(0), FileIdentity::Unknown);
                    TaskEvent::Map {
                        pid,
                        mapped: MappedFile { start, length: PAGE, offset, path: b"/a", identity },
                    }
                }
                Step::Exec { pid } => TaskEvent::Name { pid, tid: pid, name: b"a", exec: true },
                Step::Fork { pid, parent_pid } => {
                    TaskEvent::Fork { pid, tid: pid, parent_pid, parent_tid: parent_pid }
                }
                Step::Sample { .. } => {
                    with_sample(time, step, |at, sample| {
                        let stack = capture
                            .unwind(&sample.stack_sample(at, Some(Arch::X86_64), &mut scratch))
                            .clone();
                        stacks.push(stack);
                    });
                    continue;
                }
            };
            capture.apply(&event, &mut NoFiles);
        }
        capture.end_batch();
    }
    stacks
}

fn step() -> impl Strategy<Value = Step> {
    let (pid, page) = (1..5u32, 1..4u64);
    prop_oneof![
        3 => (pid.clone(), page.clone()).prop_map(|(pid, page)| Step::Map { pid, page }),
        1 => pid.clone().prop_map(|pid| Step::Exec { pid }),
        1 => (pid.clone(), pid.clone()).prop_map(|(pid, parent_pid)| Step::Fork { pid, parent_pid }),
        20 => (pid, prop::collection::vec(page, 2..6)).prop_map(|(pid, pages)| Step::Sample { pid, pages }),
    ]
}

#[test]
fn a_mapping_within_the_batch_reaches_the_samples_after_it() {
    let (map, sample) = (|page| Step::Map { pid: 1, page }, Step::Sample { pid: 1, pages: vec![1, 1, 2] });
    let found = stacks(&[vec![map(1)], vec![sample.clone(), map(2), sample]], Some(2));
    assert_eq!(Vec::from_iter(found.iter().map(|stack| stack.frames.len())), [2, 3]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn any_number_of_threads_gives_the_same_stacks(
        batches in prop::collection::vec(prop::collection::vec(step(), 0..30), 1..8),
        threads in 1..4usize,
    ) {
        prop_assert_eq!(stacks(&batches, Some(threads)), stacks(&batches, None));
    }
}
