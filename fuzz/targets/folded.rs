//! Folded text, through to a summary.
#![no_main]

use farprof_fuzz::{import, sow, stored};

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let utf16 = "\u{feff}main;é 3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let extremes = b"_ZN2ns4Grid4stepEd;_RNvCs15kBYyAo9fc_7mycrate7example 18446744073709551615\na 1.0\n";
    stored("txt").into_iter().chain([utf16, extremes.to_vec()])
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| import(bytes));
