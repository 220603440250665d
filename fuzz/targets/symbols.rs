//! An ELF file's symbols, stubs and DWARF.
#![no_main]

use farprof_elf::Elf;
use farprof_fuzz::{compiled, sow};
use farprof_symbols::*;

fn seeds() -> [Vec<u8>; 5] {
    [("gcc", ""), ("gcc", "-gdwarf-4"), ("gcc", "-gz"), ("g++", ""), ("aarch64-linux-gnu-gcc", "")]
        .map(|(compiler, flags)| std::fs::read(compiled("hotspots/split.c", compiler, flags)).unwrap())
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let Ok(elf) = Elf::from_bytes(bytes.to_vec()) else { return };
    let addresses: Vec<_> = (0x600..0xc00).step_by(23).collect();
    let places = Places::on_target(&Default::default(), 64 << 20);
    let mut symbolizer = ModuleSymbols::of_file(elf, "/nowhere/app", &places, Depth::Lines);
    let mut names = SegmentNames::new(1, 0);
    names.name(Default::default(), &mut symbolizer, &addresses);
    for &address in addresses.iter().step_by(8) {
        let Some(function) = symbolizer.function(address) else { continue };
        let code = symbolizer.code(function.clone()).unwrap_or_default();
        names.name_callees(Default::default(), &symbolizer, function.start, code);
        names.add_lines(Default::default(), &mut symbolizer, function, &addresses);
    }
});
