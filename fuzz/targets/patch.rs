//! An ELF file, in which call counts look for the functions that can be patched.
#![no_main]

use farprof_elf::Elf;
use farprof_fuzz::{compiled, sow};
use farprof_patch::{Plan, Symbols, Wanted};
use farprof_unwind::ElfTables;

fn seeds() -> [Vec<u8>; 3] {
    [("hotspots/awkward.c", "gcc"), ("stacks/assembly.c", "gcc"), ("hotspots/arm.c", "aarch64-linux-gnu-gcc")]
        .map(|(file, compiler)| std::fs::read(compiled(file, compiler, "-s")).unwrap())
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let Ok(elf) = Elf::from_bytes(bytes.to_vec()) else { return };
    elf.usdt_probes();
    let Some(tables) = ElfTables::new(elf.into()) else { return };
    let wanted = Wanted { function: &|_| true, hooks: &[], moves_faults: true };
    if let Some(plan) = Plan::new(&tables, Symbols { entries: &[], labels: &[] }, &wanted) {
        assert!(plan.entries().all(|entry| plan.counts(entry)));
    }
});
