//! 32-bit Arm and RISC-V.

use super::*;

const COMPILERS: [(&str, &str); 3] =
    [("arm-linux-gnueabihf", "-mthumb"), ("arm-linux-gnueabihf", "-marm"), ("riscv64-linux-gnu", "")];

#[test]
fn names_and_lines_start_at_the_first_byte_and_stripping_keeps_the_bounds() {
    let bench = Bench::new();
    for (tools, flags) in COMPILERS {
        bench.sh(&format!("{tools}-gcc -O2 -g -DSEED=1 {flags} app.c -o app; {tools}-strip app -o stripped"));
        let (mut named, stripped) =
            (bench.open("app", &bench.as_root()), bench.open("stripped", &this_machine()));
        let probe = bench.address("app", "probe");
        assert_eq!(chain(&mut named, probe), CHAIN, "{tools} {flags}");
        for name in ["main", "exported", "hidden"] {
            let start = bench.address("app", name) & !1;
            let symbol = named.symbol(start).unwrap();
            assert_eq!((symbol.start, symbol.name.as_deref()), (start, Some(name)), "{tools} {flags}");
            // Its size counts the literals after its code.
            let likely = stripped.function(start + 4).unwrap();
            assert!(
                likely.start == start
                    && (symbol.size.saturating_sub(8)..=symbol.size).contains(&(likely.end - start)),
                "{tools} {flags}: {name} is {symbol:x?}, not {likely:x?}"
            );
        }
    }
}
