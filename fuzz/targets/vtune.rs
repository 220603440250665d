//! VTune's command line. The first line has its words, and the rest is the option file `options`.
#![no_main]
#![allow(dead_code, reason = "only farprof acts on what was read")]

// farprof has no library, so its grammar is compiled here again.
#[path = "../../crates/farprof/src/vtune/analyses.rs"]
mod analyses;
#[path = "../../crates/farprof/src/vtune/grammar.rs"]
mod grammar;
#[path = "../../crates/farprof/src/vtune/options.rs"]
mod options;
#[path = "../../crates/farprof/src/text_file.rs"]
mod text_file;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use farprof_fuzz::{SCRATCH, sow};

// What those modules take from the rest of farprof.
mod report {
    pub const NAMES: [&str; 0] = [];
}

mod collect {
    pub mod help {
        pub fn has_knob(_: farprof_wire::Analysis, _: &str) -> bool {
            true
        }
    }
}

mod terminal {
    pub fn say(_: &str) {}
}

fn refuse<T>(text: impl Into<String>) -> anyhow::Result<T> {
    anyhow::bail!(text.into())
}

fn seeds() -> impl Iterator<Item = String> {
    let lines = options::SPECS.iter().map(|spec| format!("-c hotspots -{}=1,2 -- app\n", spec.name));
    let knobs = analyses::knob_names().map(|knob| format!("-c hotspots -knob {knob}=1 app\n"));
    lines.chain(knobs).chain([
        "-option-file options -no-summary app\n# c\r\n-collect hotspots\nresult-dir = 'a b'\n".into(),
    ])
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    // Without a slash, no input can name a file outside the scratch directory.
    let bytes: Vec<_> = bytes.iter().copied().filter(|byte| *byte != b'/').collect();
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let words = parts.next().unwrap_or_default().split(|byte| *byte == b' ');
    std::env::set_current_dir(&*SCRATCH).unwrap();
    let _ = std::fs::remove_file("options");
    std::fs::write("options", parts.next().unwrap_or_default()).unwrap();
    if let Ok(line) = grammar::CommandLine::parse(&Vec::from_iter(words.map(|word| OsStr::from_bytes(word).into()))) {
        line.respelled();
        let _ = analyses::translate(&line);
    }
});
