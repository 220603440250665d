//! Naming 10,000 addresses in a file with over 200 MB of DWARF, beside the two usual tools.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use farprof_testkit::output;

use super::{Bench, print_table, seconds};
use crate::workspace;

const ADDRESSES: u64 = 10_000;
const DWARF_BYTES: u64 = 210 << 20;

/// Links copies of one unit, each with its own symbols, since compiling as many would take long.
const BUILD: &str = r#"cd "$0"
g++ -O2 -g -std=c++17 -fPIC -c "$1" -o unit.o
dwarf=$(size -A unit.o | awk '/^.debug/ && !/^.debug_str/ { sum += $2 } END { print sum }')
for copy in $(seq $(($2 / dwarf + 1))); do objcopy --prefix-symbols=c$copy unit.o copy$copy.o; done
ld.lld -shared -z notext --unresolved-symbols=ignore-all --noinhibit-exec copy*.o -o large 2>/dev/null
rm copy*.o"#;

/// `FARPROF_BENCH_ELF` names a file to use in place of the generated one, such as a vmlinux.
pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let directory = host.directory();
    let file = std::env::var_os("FARPROF_BENCH_ELF").map(PathBuf::from).unwrap_or_else(|| {
        let source = workspace().join("crates/xtask/workloads/containers.cc");
        output(
            Command::new("sh").args(["-ec", BUILD]).args([directory, &source]).arg(DWARF_BYTES.to_string()),
        );
        directory.join("large")
    });
    let sections = output(Command::new("size").arg("-A").arg(&file));
    let sections: Vec<(&str, u64, u64)> = (sections
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace())))
    .filter_map(|words| Some((*words.first()?, words.get(1)?.parse().ok()?, words.get(2)?.parse().ok()?)))
    .collect();
    let dwarf: u64 =
        sections.iter().filter(|section| section.0.starts_with(".debug")).map(|section| section.1).sum();
    let (_, size, start) = sections.iter().find(|section| section.0 == ".text").expect("a .text section");
    let addresses = (0..ADDRESSES).map(|index| format!("{:#x}\n", start + size * index / ADDRESSES));
    fs::write(directory.join("addresses"), addresses.collect::<String>())?;
    println!("{ADDRESSES} addresses spread over the code of a file with {} MB of DWARF\n", dwarf >> 20);

    let ours = bench.farprof.with_file_name("examples/name");
    let tools: [(&str, &Path, &[&str]); 3] = [
        ("farprof", &ours, &[]),
        ("llvm-symbolizer", "llvm-symbolizer".as_ref(), &["--no-demangle", "--obj"]),
        ("GNU addr2line", "addr2line".as_ref(), &["-f", "-i", "-e"]),
    ];
    let rows = tools.map(|(name, program, arguments)| {
        let [time, megabytes] = bench.medians(|| {
            let mut command = Command::new("/usr/bin/time");
            command.args(["-f", "%M", "-o", "memory"]).arg(program).args(arguments).arg(&file);
            command.current_dir(directory).env_remove("DEBUGINFOD_URLS").stdout(Stdio::null());
            let time = seconds(|| output(command.stdin(File::open(directory.join("addresses")).unwrap())));
            [
                time,
                fs::read_to_string(directory.join("memory")).unwrap().trim().parse::<f64>().unwrap() / 1024.0,
            ]
        });
        [name.to_owned(), format!("{time:.2} s"), format!("{megabytes:.0} MB")]
    });
    print_table(["", "Time", "Peak resident memory"], &rows);
    Ok(())
}
