//! Damage anywhere in a file costs names, and nothing else.

use super::*;

#[test]
fn damaged_files_never_panic() {
    let (bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(7));
    for flags in ["", "-gz", "-gdwarf-4 -gsplit-dwarf", "-r"] {
        let probe = bench.build(flags);
        let (sound, places) = (fs::read(bench.path("app")).unwrap(), this_machine());
        // Most of a small file is padding, where damage would show nothing.
        let busy: Vec<_> = (1..sound.len() - 1).filter(|at| sound[at - 1..=at + 1] != [0; 3]).collect();
        let mut still_named = 0;
        for _ in 0..300 {
            let mut bytes = sound.clone();
            for _ in 0..random.usize(1..12) {
                let at = busy[random.usize(..busy.len())];
                let length = [1, 1, 4, 8][random.usize(..4)].min(bytes.len() - at);
                bytes[at..at + length].fill([0, 0xff, random.u8(..)][random.usize(..3)]);
            }
            let Ok(elf) = Elf::from_bytes(bytes) else { continue };
            let mut symbolizer = ModuleSymbols::of_file(elf, "/app", &places, Depth::Lines);
            let addresses: Vec<_> = (0x1000..0x1200).step_by(13).collect();
            let mut names = SegmentNames::new(1, 0);
            names.name(Default::default(), &mut symbolizer, &addresses);
            if let Some(function) = symbolizer.function(probe) {
                names.name_callees(
                    Default::default(),
                    &symbolizer,
                    function.start,
                    symbolizer.code(function.clone()).unwrap_or_default(),
                );
                names.add_lines(Default::default(), &mut symbolizer, function, &addresses);
                still_named += 1;
            }
        }
        assert!(still_named > 100 || flags == "-r", "{flags}: {still_named}");
    }
}
