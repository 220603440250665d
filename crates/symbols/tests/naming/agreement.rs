//! Thousands of addresses in C, C++ and Rust programs are named as llvm-symbolizer names them.
//! docs/internals/testing.md explains the differences that are allowed for here.

use std::collections::HashMap;
use std::fmt::Write;

use object::SymbolKind;

use super::*;

const ADDRESSES: usize = 3000;

/// One spelling for the pieces and copies of a function.
fn stem(name: &str) -> String {
    farprof_demangle::function_name(name.trim_start_matches("__GI_"))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap()
}

/// `symbols` is the file with the symbol table of `binary`.
fn assert_agreement(bench: &Bench, binary: &str, symbols: &str) {
    let elf = bench.elf(symbols);
    let file = elf.object().unwrap();
    let functions: Vec<_> = file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text).collect();
    let mut aliases = HashMap::<_, Vec<_>>::new();
    functions
        .iter()
        .for_each(|symbol| aliases.entry(symbol.address()).or_default().push(stem(symbol.name().unwrap())));
    let mut addresses: Vec<_> =
        functions.iter().flat_map(|symbol| symbol.address()..symbol.address() + symbol.size()).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut addresses[..]);
    addresses.truncate(ADDRESSES);
    addresses.sort_unstable();
    addresses.dedup();
    assert!(addresses.len() > ADDRESSES * 2 / 3);
    fs::write(bench.path("addresses"), addresses.iter().map(|at| format!("{at:#x}\n")).collect::<String>())
        .unwrap();
    let theirs =
        bench.sh(&format!("llvm-symbolizer --no-demangle --output-style=JSON --obj {binary} < addresses"));

    let mut symbolizer = bench.open(binary, &this_machine());
    let lines: HashMap<_, _> =
        symbolizer.lines(&addresses).into_iter().map(|entry| (entry.address, entry.frames)).collect();
    let (mut differences, mut inlined) = (String::new(), 0);
    assert_eq!(theirs.lines().count(), addresses.len());
    for (address, theirs) in addresses.iter().zip(theirs.lines()) {
        let theirs: serde_json::Value = serde_json::from_str(theirs).unwrap();
        let theirs: Vec<_> = theirs["Symbol"].as_array().unwrap().iter().rev().collect();
        let ours = lines.get(address).cloned().unwrap_or(vec![Default::default()]);
        let symbol = symbolizer.symbol(*address).unwrap();
        let agrees = ours.len() == theirs.len()
            && ours.iter().zip(&theirs).enumerate().all(|(depth, (ours, theirs))| {
                let function = stem(theirs["FunctionName"].as_str().unwrap());
                let is_same_function = match &ours.function {
                    Some(name) => depth > 0 && stem(name) == function,
                    None if function.is_empty() => !lines.contains_key(address),
                    None => [
                        function,
                        stem(
                            symbol
                                .name
                                .as_ref()
                                .unwrap()
                                .split(farprof_wire::FOLDED_SEPARATOR)
                                .next()
                                .unwrap(),
                        ),
                    ]
                    .iter()
                    .all(|name| aliases[&symbol.start].contains(name)),
                };
                let is_same_file = ours.line == 0
                    || ours.file.as_deref().map(file_name) == theirs["FileName"].as_str().map(file_name);
                is_same_function && is_same_file && theirs["Line"] == ours.line
            });
        inlined += usize::from(ours.len() > 1);
        if !agrees && differences.len() < 5000 {
            let theirs: Vec<_> = theirs
                .iter()
                .map(|frame| format!("{} {}:{}", frame["FunctionName"], frame["FileName"], frame["Line"]))
                .collect();
            writeln!(
                differences,
                "{address:#x}: {}\n  llvm: {}",
                chain(&mut symbolizer, *address),
                theirs.join(" > ")
            )
            .unwrap();
        }
    }
    assert!(differences.is_empty(), "{differences}");
    assert!(inlined > 300, "only {inlined} addresses have inlined frames");
}

#[test]
fn on_debians_libc_and_its_debug_package() {
    let bench = Bench::new();
    let libc = bench.sh("realpath $(gcc -print-file-name=libc.so.6)");
    let status = bench.open(libc.trim(), &this_machine()).status();
    let debug = status.found[0].strip_prefix("target:").filter(|path| path.ends_with(".debug"));
    assert_agreement(&bench, libc.trim(), debug.expect("libc6-dbg is not installed"));
}

#[test]
fn on_cpp() {
    let bench = Bench::new();
    fs::write(bench.path("shapes.cpp"), include_str!("shapes.cpp")).unwrap();
    bench.sh("g++ -O2 -g shapes.cpp -o app");
    assert_agreement(&bench, "app", "app");
}

#[test]
fn on_rust() {
    let bench = Bench::new();
    bench.sh("echo 'fn main() { println!(\"{:?}\", std::env::args().collect::<std::collections::BTreeSet<_>>()) }' > app.rs");
    bench.sh("rustc -O -g app.rs");
    assert_agreement(&bench, "app", "app");
}
