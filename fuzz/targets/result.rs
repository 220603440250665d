//! The records, stacks, samples and names of a result, through to every report and export.
#![no_main]

use farprof_fuzz::loose::{loosen, tighten};
use farprof_fuzz::{READERS, open, read, sow, stored};
use farprof_testkit::{Recording, Taken};
use farprof_wire::ProgramEnd;

/// Has two sources and two segments, in few bytes, so that a change is likely to matter.
fn small_result() -> Vec<u8> {
    let [mut one, mut other] = ["one", "other"].map(Recording::on);
    one.samples("main early@1|inlined@2", 3).unsampled(5).flush(true).samples("main late", 2);
    other.add(&Taken { wait: Some(7_000), task: Some("load"), ..Taken::of("main sleep") });
    Recording::result_of([&*one.end(ProgramEnd::Exited(0)), &*other.flush(false)])
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    stored("farprof").into_iter().chain([small_result()]).flat_map(|result| {
        let loose = loosen(&result);
        read(&open(&tighten(&loose)).unwrap(), 0, 0, &mut std::io::sink()).unwrap();
        (0..READERS.len() as u8).map(move |reader| [&[reader, 0], &loose[..]].concat())
    })
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    if let [reader, manner, loose @ ..] = bytes
        && let Ok(profile) = open(&tighten(loose))
    {
        let _ = read(&profile, *reader, *manner, &mut std::io::sink());
    }
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, max_size: usize, seed: u32| {
    farprof_fuzz::numbers::mutate(bytes, size, max_size, seed)
});
