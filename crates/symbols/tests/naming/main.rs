//! Naming, on files from real compilers and linkers.

mod agreement;
mod boards;
mod damage;
mod finding;
mod kernel;
mod sources;
mod stubs;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use farprof_elf::Elf;
use farprof_symbols::*;
use object::{Object, ObjectSymbol};

/// What app.c says of the instruction at `probe`.
const CHAIN: &str = "hidden app.c:19 > step app.c:10 > mix app.c:5";

/// A directory in which app.c is built. It stands for a target's root.
struct Bench(tempfile::TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        fs::write(bench.path("app.c"), include_str!("app.c")).unwrap();
        bench
    }

    /// Builds `app`, and gives the address of `probe` in it.
    fn build(&self, flags: &str) -> u64 {
        self.sh(&format!("gcc -O2 -g -DSEED=1 -fno-toplevel-reorder {flags} app.c -o app"));
        self.address("app", "probe")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .env_remove("DEBUGINFOD_URLS")
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn elf(&self, name: &str) -> Elf {
        Elf::open(&File::open(self.path(name)).unwrap()).unwrap()
    }

    fn address(&self, file: &str, symbol: &str) -> u64 {
        self.elf(file).object().unwrap().symbol_by_name(symbol).unwrap().address()
    }

    /// The places of a target whose root is this directory.
    fn as_root(&self) -> Places {
        Places::on_host(vec![Root::system(self.0.path())], Vec::new(), Vec::new())
    }

    fn search_dir(&self, name: &str) -> Places {
        Places::on_host(Vec::new(), vec![self.path(name)], Vec::new())
    }

    fn open(&self, name: &str, places: &Places) -> ModuleSymbols {
        ModuleSymbols::of_file(self.elf(name), &format!("/{name}"), places, Depth::Lines)
    }
}

fn this_machine() -> Places {
    Places::on_target(&Default::default(), 1 << 30)
}

/// All that is known of an address, in the form of [`CHAIN`].
fn chain(lookup: &mut dyn Lookup, address: u64) -> String {
    lookup.prepare(&[address]);
    let symbol = lookup.symbol(address).and_then(|symbol| symbol.name).unwrap_or("?".into());
    let Some(entry) = lookup.lines(&[address]).pop() else { return symbol.to_string() };
    let frames = entry.frames.iter().enumerate().map(|(depth, frame)| {
        let function = frame.function.as_deref().unwrap_or(if depth == 0 { &symbol } else { "?" });
        let file = frame.file.as_deref().and_then(|file| file.rsplit('/').next()).unwrap_or("?");
        format!("{function} {file}:{}", frame.line)
    });
    Vec::from_iter(frames).join(" > ")
}
