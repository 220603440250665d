//! Go's own tables. A program is too large to be an input, so the input is changes to its tables.
#![no_main]

use std::process::Command;
use std::sync::{Arc, LazyLock};

use farprof_elf::{Elf, ElfAddr, GoTable};
use farprof_fuzz::{SCRATCH, fixture, sow};
use farprof_testkit::{go_prefix, output};
use farprof_unwind::ElfTables;

/// One for each format of the tables.
static PROGRAMS: LazyLock<[Elf; 2]> = LazyLock::new(|| {
    ["go".into(), go_prefix().join("bin/go")].map(|go| {
        let (mut build, program) = (Command::new(go), SCRATCH.join("program"));
        build.args(["build", "-ldflags=-s -w", "-o"]).arg(&program).arg(fixture("runtimes/split.go"));
        output(build.env("CGO_ENABLED", "0").env_remove("GOROOT"));
        Elf::from_bytes(std::fs::read(program).unwrap()).unwrap()
    })
});

/// Any bytes will do as changes.
fn seeds() -> impl Iterator<Item = &'static [u8]> {
    PROGRAMS.iter().flat_map(|program| program.bytes().chunks(4096).step_by(40))
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&PROGRAMS); sow(seeds) }, |bytes: &[u8]| {
    let [which, skipped, changes @ ..] = bytes else { return };
    let program = &PROGRAMS[usize::from(*which) % PROGRAMS.len()];
    let [table, text] = [".gopclntab", ".text"].map(|name| program.section(name).unwrap());
    let mut changed = program.bytes().to_vec();
    for &[low, middle, high, ref value @ ..] in changes.as_chunks::<7>().0 {
        let at = u32::from_le_bytes([low, middle, high, 0]) as usize % (table.stored.len() - value.len());
        changed[table.stored.start + at / 4 * 4..][..value.len()].copy_from_slice(value);
    }
    let elf = Arc::new(Elf::from_bytes(changed).unwrap());
    let (Some(go), Some(tables)) = (GoTable::find(&elf), ElfTables::new(elf)) else { return };
    for address in (text.address.0..text.address.0 + text.size).skip(8 * usize::from(*skipped)).step_by(2039) {
        tables.rule(ElfAddr(address));
        go.function(address).and_then(|function| function.frames(address));
    }
});
