//! One of the kernel's records, after the four words of its layout.
#![no_main]

use farprof_capture::perf::{Body, Layout, Record, SampleScratch};
use farprof_fuzz::{recorded, sow};
use farprof_unwind::Arch;

/// A pipe starts with its header, then the record that holds the event's attributes.
fn seeds() -> Vec<Vec<u8>> {
    let pipe = recorded("-o - --call-graph dwarf,64 --switch-events --buildid-mmap");
    let layout = [24, 32, 72, 80].map(|at| &pipe[16 + 8 + at..][..8]).concat();
    let mut rest = &pipe[16..];
    let records = std::iter::from_fn(|| rest.split_off(..Record::length(rest.first_chunk()?)));
    records.map(|record| [&layout, record].concat()).collect()
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let Some((words, record)) = bytes.split_first_chunk::<32>() else { return };
    let [sample_type, read_format, branch_sample_type, sample_regs_user] =
        std::array::from_fn(|index| u64::from_le_bytes(words.as_chunks().0[index]));
    for (sample_id_all, arch) in [(true, Some(Arch::X86_64)), (true, Some(Arch::Aarch64)), (false, None)] {
        let layout = Layout {
            sample_type,
            read_format,
            branch_sample_type,
            sample_regs_user,
            sample_id_all,
            exclude_kernel: !sample_id_all,
        };
        Record::time(&layout, record);
        if let Some(Record { at, body: Body::Sample(sample), .. }) = Record::parse(&layout, record) {
            sample.stack_sample(at, arch, &mut SampleScratch::default());
        }
    }
});
