//! What the fuzz targets share. Each target makes its own seeds, from the project's fixtures.

pub mod loose;
pub mod numbers;
mod readers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use farprof_testkit::{Program, output};
use farprof_wire::{Analysis, FORMAT_VERSION};

pub use self::readers::{READERS, import, open, read};

/// A directory for the files of this target. It is used again by its next run.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| own_directory("target/scratch"));

fn own_directory(parent: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap();
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(parent).join(program.file_name().unwrap());
    fs::create_dir_all(&directory).unwrap();
    directory
}

/// Starts this target's corpus, where cargo fuzz keeps it, unless an earlier run has.
pub fn sow<Seeds: IntoIterator<Item: AsRef<[u8]>>>(seeds: fn() -> Seeds) {
    let corpus = own_directory("corpus");
    if corpus.join("seed-0").exists() {
        return;
    }
    for (number, seed) in seeds().into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

pub fn fixture(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/farprof/tests/fixtures").join(file)
}

/// The stored files that have this extension, in the order of the formats and analyses.
pub fn stored(extension: &str) -> Vec<Vec<u8>> {
    let of_format = |format| {
        Analysis::ALL.map(|analysis| fixture(&format!("format-{format}/{}.{extension}", analysis.name())))
    };
    let paths = (1..=FORMAT_VERSION).flat_map(of_format).filter(|path| path.exists());
    paths.map(|path| fs::read(path).unwrap()).collect()
}

/// A fixture, compiled with as little padding as linkers allow.
pub fn compiled(file: &str, compiler: &str, flags: &str) -> PathBuf {
    let program = Program::new(fixture(file)).compiler(compiler).flags(flags);
    program.flags("-Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=4096").build_in(&SCRATCH)
}

/// What the real perf records of a fixture, as a file, or as a pipe with `-o -`.
pub fn recorded(options: &str) -> Vec<u8> {
    // Naming the system's C library would take most of each input's time.
    let program = compiled("hotspots/split.c", "musl-gcc", "-static");
    let perf = "perf record -q -N --no-bpf-event -F 20 -e cpu-clock -o perf.data";
    let script = format!("{perf} {options} -- \"$0\" >pipe; [ ! -s pipe ] || mv pipe perf.data");
    output(Command::new("sh").args(["-ec", &script]).arg(program).current_dir(&*SCRATCH));
    fs::read(SCRATCH.join("perf.data")).unwrap()
}
