//! PLT stubs, and the functions that code calls.

use super::*;

#[test]
fn names_the_stubs_of_each_linker_and_architecture() {
    let bench = Bench::new();
    for (tools, flags) in [
        ("", ""),
        ("", "-fcf-protection -Wl,-z,ibtplt"),
        ("", "-fuse-ld=lld"),
        ("", "-fuse-ld=gold"),
        ("", "-fuse-ld=mold"),
        ("aarch64-linux-gnu-", ""),
        ("aarch64-linux-gnu-", "-no-pie -Wl,-z,force-bti,-z,pac-plt"),
        ("arm-linux-gnueabihf-", "-mthumb"),
        ("arm-linux-gnueabihf-", "-marm -Wl,--long-plt"),
        ("riscv64-linux-gnu-", ""),
        ("", "-fno-plt"),
    ] {
        bench.sh(&format!("{tools}gcc -O2 -DSEED=1 {flags} app.c -o app"));
        let symbolizer = bench.open("app", &bench.as_root());
        let function = symbolizer.function(bench.address("app", "exported")).unwrap();
        let callees = symbolizer.callees(function.start, symbolizer.code(function).unwrap());
        let suffix = if flags == "-fno-plt" { "" } else { "@plt" };
        let names: Vec<_> = callees.iter().map(|callee| callee.name.as_deref().unwrap()).collect();
        assert_eq!(names, [format!("getenv{suffix}"), format!("strlen{suffix}")], "{tools}gcc {flags}");
        for stub in callees.iter().filter(|_| !suffix.is_empty()) {
            assert_eq!(
                symbolizer.symbol(stub.start + stub.size - 1).as_ref(),
                Some(stub),
                "{tools}gcc {flags}"
            );
        }
    }
}
