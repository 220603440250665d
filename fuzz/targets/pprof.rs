//! pprof profiles, gzipped or not, through to a summary.
#![no_main]

use std::io::Read;

use farprof_fuzz::{import, open, sow, stored};

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    stored("farprof").into_iter().flat_map(|result| {
        let (mut zipped, mut plain) = (Vec::new(), Vec::new());
        farprof_report::write_pprof(&open(&result).unwrap(), &Default::default(), &mut zipped).unwrap();
        flate2::read::GzDecoder::new(&zipped[..]).read_to_end(&mut plain).unwrap();
        [zipped, plain]
    })
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| import(bytes));

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, max_size: usize, seed: u32| {
    farprof_fuzz::numbers::mutate(bytes, size, max_size, seed)
});
