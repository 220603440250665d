//! perf.data in its file, pipe and compressed forms, through to a summary.
#![no_main]

use farprof_fuzz::{import, recorded, sow};

const OPTIONS: [&str; 5] =
    ["-g", "-g -z", "-o - -g -e page-faults", "-o - --call-graph dwarf,256 --buildid-mmap", "-o - -z"];

libfuzzer_sys::fuzz_target!(init: sow(|| OPTIONS.map(recorded)), |bytes: &[u8]| import(bytes));
